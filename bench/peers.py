"""The tools that take more than one command to set up: restic and smolvm."""

import json
import os
import shutil
from pathlib import Path

from bench.running import run, run_settled
from helpers.smolvm import Smolvm

_SPARE_DISK = 128 << 20


def folder_bytes(folder):
    return sum(path.lstat().st_size for path in Path(folder).rglob("*") if path.is_file())


class Restic:
    """A repository in a local folder, so it needs no cache, and pays for no HTTP."""

    def __init__(self, repository):
        self._repository = Path(repository).absolute()

    @classmethod
    def create(cls, repository):
        restic = cls(repository)
        restic._run("init")
        return restic

    def copy(self, repository):
        shutil.copytree(self._repository, repository, copy_function=os.link)
        return Restic(repository)

    def back_up(self, folder):
        return self._run("backup", ".", cwd=folder)

    def restore(self, folder):
        return self._run("restore", "latest", "--target", folder)

    def diff_last_two(self):
        snapshots = json.loads(self._run("snapshots", "--json").output)
        return self._run("diff", *(each["id"] for each in snapshots[-2:]))

    def stored_bytes(self):
        return folder_bytes(self._repository)

    def _run(self, *arguments, **options):
        command = ("restic", "--quiet", "--no-cache", "--repo", self._repository, *arguments)
        environment = {"PATH": os.environ["PATH"], "RESTIC_PASSWORD": "bench"}
        return run_settled(*command, env=environment, **options)


class PackingSmolvm(Smolvm):
    """With no hypervisor it cannot pack an image, but it can pack a stopped machine's disks."""

    def timed(self, *arguments):
        return run_settled(self._program, *arguments, env=self._environment)

    def pack(self, upper, launcher):
        """Returns the run and its file. `upper` is alone in its folder, which becomes the disk."""
        name = f"m{os.urandom(4).hex()}"
        Path("empty-disk").mkdir(exist_ok=True)
        data = self.machine(name, "empty-disk", "empty-disk")
        megabytes = (folder_bytes(upper) * 5 // 4 + _SPARE_DISK) >> 20
        (data / "overlay.raw").unlink()
        run("mkfs.ext4", "-qb4096", "-d", upper.parent, data / "overlay.raw", f"{megabytes}M")
        pack = launcher.with_suffix(".smolmachine")
        pack.unlink(missing_ok=True)
        packing = self.timed("pack", "create", "--from-vm", name, "-o", launcher)
        shutil.rmtree(data)
        return packing, pack

    def forget_pulls(self):
        """Else the next pull would be a copy from its cache."""
        shutil.rmtree(self.home / ".cache/smolvm-registry")
