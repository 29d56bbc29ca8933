"""Checkpoints of a 4 KiB edit, beside 500 MB of data and beside 5 GB."""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from bench.machines import created, must_run
from bench.measurements import FROM_PYTHON, MB, TENFOLD, USUAL, Measurement
from bench.peers import Restic
from bench.registry import Link, registry
from bench.running import SMOLPACK, run

_FILES = {USUAL: 1, TENFOLD: 10}
_FILE_BYTES = 500 * MB
_EDIT_BYTES = 4096
# Making and copying bytes is slow under emulation, so each 64 KiB of spaces gets only a few random
# ones, and they go straight to the disk.
_FILL = """import mmap, os, sys
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o644)
block = mmap.mmap(-1, 1 << 20)
block.write(b" " * len(block))
for _ in range(int(sys.argv[2]) // len(block)):
    for at in range(0, len(block), 65536):
        block[at : at + 16] = os.urandom(16)
    assert os.write(file, block) == len(block)
"""


def measure(bench):
    bench.usual.use_library()
    with ExitStack() as stack:
        address = stack.enter_context(registry())
        link = stack.enter_context(Link(address))
        machines = [stack.enter_context(created(size)) for size in _FILES]
        restics = [_fill(machine, address, bench.amount(_FILE_BYTES)) for machine in machines]
        os.sync()
        waits = []
        for _ in bench.rounds(9):
            for machine in machines:
                yield from _from_python(machine, address, waits)
        yield Measurement("longest wait of writes", USUAL, FROM_PYTHON, max(waits))
        for machine in machines:
            _command(machine, link)  # to smolpack the link is a new registry, until it has pushed
        for _ in bench.rounds(3):
            for machine, restic in zip(machines, restics, strict=True):
                yield _command(machine, link)
                yield _backup(machine.name, restic)


def _fill(machine, address, file_bytes):
    """The machine, and a folder on the host. Returns a repository that has the folder."""
    size = machine.name
    Path(size).mkdir()
    for number in range(_FILES[size]):
        must_run(machine, "python3", "-c", _FILL, f"/workspace/{number}", str(file_bytes))
        run(sys.executable, "-c", _FILL, f"{size}/{number}", str(file_bytes))
    machine.checkpoint(push=f"{address}/{size}")
    restic = Restic.create(f"restic-{size}")
    restic.back_up(size)
    return restic


def _from_python(machine, address, waits):
    machine.write_file("/workspace/edited", os.urandom(_EDIT_BYTES))
    started = time.perf_counter()
    taken = machine.checkpoint()
    stored = time.perf_counter()
    sent = taken.push(f"{address}/{machine.name}").bytes_moved
    pushed = time.perf_counter()
    waits.append(taken.held_ms / 1000)
    yield Measurement("taking a checkpoint", machine.name, FROM_PYTHON, stored - started)
    yield Measurement("pushing a checkpoint", machine.name, FROM_PYTHON, pushed - stored, sent)


def _command(machine, link):
    machine.write_file("/workspace/edited", os.urandom(_EDIT_BYTES))
    size = machine.name
    command = run(SMOLPACK, "checkpoint", size, "--push", f"{link.address}/{size}:latest")
    return command.measurement("checkpoint", size, "smolpack", link.take_count())


def _backup(size, restic):
    Path(size, "edited").write_bytes(os.urandom(_EDIT_BYTES))
    before = restic.stored_bytes()
    backup = restic.back_up(size)
    return backup.measurement("checkpoint", size, "restic backup", restic.stored_bytes() - before)
