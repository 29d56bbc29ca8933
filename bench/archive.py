"""Bytes on the wire to look into a checkpoint in a registry, from an empty library."""

import random
import shutil
from pathlib import Path

from bench.machines import created
from bench.measurements import USUAL, Measurement
from bench.registry import Link, registry
from bench.running import SMOLPACK, run

_NOTES = "/workspace/project/notes.md"


def measure(bench):
    bench.fresh_library()
    _write_project(Path("project"), bench.amount(5000))
    copy = ("--copy", "project:/workspace/project")
    run(SMOLPACK, "build", "--image", bench.usual.tar, *copy, "-t", "app")
    shutil.rmtree("project")
    with registry() as address, Link(address) as link:
        with created("archived") as machine:
            for tag in ("old", "new"):
                machine.write_file(_NOTES, f"This is the {tag} one.\n")
                whole = machine.checkpoint().push(f"{address}/archive:{tag}").bytes_total
        yield Measurement("reading an archive", USUAL, "a pull", bytes=whole)

        old, new = (f"{link.address}/archive:{tag}" for tag in ("old", "new"))
        for tool, command in (
            ("cat in the workspace", ("cat", new, _NOTES)),
            ("cat in the rootfs", ("cat", new, "/etc/os-release")),
            ("diff", ("diff", old, new)),
        ):
            bench.fresh_library()
            reading = run(SMOLPACK, *command)
            yield reading.measurement("reading an archive", USUAL, tool, link.take_count())


def _write_project(top, files):
    """5,000 files make 1 GB, which does not compress."""
    noise = random.Random(0)
    for number in range(files):
        path = top / f"folder{number // 100}" / f"file{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noise.randbytes(19_800_000 if number % 100 == 0 else 2000))
