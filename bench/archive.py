"""Bytes on the wire to look into a checkpoint in a registry, from an empty library."""

import random
import shutil

import smolpack
from bench.harness import MB, SMOLPACK, Row
from bench.network import Link, registry
from tests.downloads import DEBIAN

NOTES = "/workspace/project/notes.md"
TARGET_MB = 3


def measure(bench):
    bench.fresh_library()
    _write_project(bench.folder / "project")
    copy = ("--copy", "project:/workspace/project")
    bench.run(SMOLPACK, "build", "--image", DEBIAN, *copy, "-t", "app")
    shutil.rmtree(bench.folder / "project")
    with registry(bench.folder) as port:
        link = Link(port)
        old, new = (f"{link.address}/archive:{tag}" for tag in ("old", "new"))
        machine = smolpack.Machine.create("app", name="archived")
        try:
            for reference in (old, new):
                machine.write_file(NOTES, f"This is {reference}.\n")
                whole = machine.checkpoint().push(reference).bytes_total / MB
        finally:
            machine.delete(force=True)

        for what, command in (
            ("`cat` of a small file in the workspace", ("cat", new, NOTES)),
            ("`cat` of a small file in the rootfs", ("cat", new, "/etc/os-release")),
            ("`diff` with the checkpoint before a small edit", ("diff", old, new)),
        ):
            bench.fresh_library()
            before = link.bytes
            bench.run(SMOLPACK, *command)
            ours = (link.bytes - before) / MB
            has_target = command[0] == "cat"
            yield Row(
                f"{what}, from an archived checkpoint",
                f"{ours:.2f} MB",
                f"a pull: {whole:.0f} MB",
                f"{whole / ours:.0f}x less",
                f"{TARGET_MB} MB" if has_target else "",
                ours < TARGET_MB or not has_target,
            )


def _write_project(top):
    """1 GB that does not compress, in 5,000 files."""
    noise = random.Random(0)
    for number in range(5000):
        path = top / f"folder{number // 100}" / f"file{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise.randbytes(19_800_000 if number % 100 == 0 else 2000))
