"""An image at one size, and what each tool makes of it."""

import io
import re
import shutil
import tarfile
from functools import cached_property

import smolpack
from bench.measurements import TENFOLD
from bench.peers import Restic
from bench.running import SMOLPACK, run, run_settled
from helpers import save_part

# Without these, a shell and Python still run.
_LEFT_OUT_WHEN_QUICK = re.compile(r"/(share|var|gconv|dist-packages)/|perl|git|apt|ssl|crypto|tls")


class Image:
    """`build`, `back_up` and `pack` start afresh, and their results serve later benchmarks."""

    def __init__(self, bench, size, source, folder):
        self.size = size
        self.library, self.bundle_file = folder / "home", folder / "app.smolmachine"
        self._bench, self._source, self._folder = bench, source, folder
        self._restic = self._smolvm_pack = None
        folder.mkdir()

    def build(self):
        self.bundle_file.unlink(missing_ok=True)
        self._bench.fresh_library(self.library)
        return run_settled(
            SMOLPACK, "build", "--image", self.tar, "-t", "app", "-o", self.bundle_file
        )

    def use_library(self):
        """Moves to a library where this is the bundle `app`."""
        if not self.bundle_file.exists():
            self.build()
        self._bench.use_library(self.library)

    def back_up(self):
        shutil.rmtree(self._folder / "restic", ignore_errors=True)
        self._restic, restic = None, Restic.create(self._folder / "restic")
        backup = restic.back_up(self.tree)
        self._restic = restic
        return backup

    @property
    def restic(self):
        if not self._restic:
            self.back_up()
        return self._restic

    def pack(self):
        packing, self._smolvm_pack = self._bench.smolvm.pack(self.tree, self._folder / "theirs")
        return packing

    @property
    def smolvm_pack(self):
        if not self._smolvm_pack:
            self.pack()
        return self._smolvm_pack

    @cached_property
    def tar(self):
        quick = self._bench.quick
        copies = 1 if self.size != TENFOLD else 2 if quick else 10
        if copies == 1 and not quick:
            return self._source
        _write_copies(self._source, self._folder / "image.tar", copies, quick)
        return self._folder / "image.tar"

    @cached_property
    def tree(self):
        """Unpacked, but for the devices, which only root could make."""
        tree = self._folder / "overlay/upper"  # as smolvm's disk has it
        tree.mkdir(parents=True, exist_ok=True)
        run("tar", "-xf", self.tar, "-C", tree, "--exclude=./dev/*")
        return tree

    @cached_property
    def rootfs(self):
        """The bundle's own EROFS, as a raw disk."""
        self.use_library()
        return save_part(smolpack.open("app"), "rootfs", self._folder / "rootfs.erofs")


def _write_copies(source, path, copies, quick):
    """Each file is followed by copies of it with the bytes renumbered, so that no chunk repeats."""
    renumberings = [bytes((byte + shift) % 256 for byte in range(256)) for shift in range(copies)]
    with tarfile.open(source) as original, tarfile.open(path, "w") as larger:
        for member in original:
            if quick and not member.isdir() and _LEFT_OUT_WHEN_QUICK.search(_content_name(member)):
                continue
            data = original.extractfile(member).read() if member.isreg() else b""
            member.size = copies * len(data)
            larger.addfile(member, io.BytesIO(b"".join(map(data.translate, renumberings))))


def _content_name(member):
    return member.linkname if member.islnk() else member.name
