"""Checkpoints and forks, from Python, with the default CPUs and memory."""

import os
import statistics
import time
from contextlib import ExitStack

import smolpack
from bench import network
from bench.harness import Row
from bench.machines import cold_boot, create, median_seconds
from tests.downloads import DEBIAN

_EDITS, _FORKS = 9, 8
_PIECE = 500 * 10**6
# Random bytes are slow to make under emulation, so each 64 KiB of zeros gets only a few.
_FILL = """import os, sys
with open(sys.argv[1], "wb") as file:
    for _ in range(int(sys.argv[2]) >> 20):
        file.write(b"".join(os.urandom(16).ljust(65536) for _ in range(16)))
"""


def measure(bench):
    bench.fresh_library()
    smolpack.build(image=DEBIAN, name="debian")
    yield from _checkpoints(bench)
    yield from _forks()


def _checkpoints(bench):
    with ExitStack() as stack:
        registry = f"127.0.0.1:{stack.enter_context(network.registry(bench.folder))}"
        machines = [_filled(stack, name, pieces) for name, pieces in (("small", 1), ("large", 10))]
        for machine in machines:
            machine.checkpoint(push=f"{registry}/{machine.name}")
        os.sync()
        rounds = [[_edit(each, registry) for each in machines] for _ in range(_EDITS)]
    small, large = (list(zip(*samples, strict=True)) for samples in zip(*rounds, strict=True))
    sent, held = (max(small[at] + large[at]) for at in (2, 3))
    what = "Checkpoint of a 4 KiB edit"
    yield Row(f"{what}: sent", f"{sent / 1024:.0f} KiB", "", "", "256 KiB", sent <= 256 << 10)
    yield Row(f"{what}: writes wait", f"{held:.0f} ms", "", "", "200 ms", held <= 200)
    for at, label in enumerate((what, "Its push")):
        ours, peer = statistics.median(large[at]), statistics.median(small[at])
        yield Row(
            f"{label}, beside 5 GB",
            f"{ours * 1000:.0f} ms",
            f"beside 500 MB: {peer * 1000:.0f} ms",
            f"{ours / peer:.2f}x",
            "1.5x",
            ours <= 1.5 * peer,
        )


def _filled(stack, name, pieces):
    machine = create(stack, name)
    for piece in range(pieces):
        if machine.exec(["python3", "-c", _FILL, f"/workspace/{piece}", str(_PIECE)]).exit_code:
            raise SystemExit("cannot fill the disk")
    return machine


def _edit(machine, registry):
    """The seconds to take it and to push it, the bytes sent, and the milliseconds of waiting."""
    machine.write_file("/workspace/edited", os.urandom(4096))
    started = time.monotonic()
    taken = machine.checkpoint()
    stored = time.monotonic()
    sent = taken.push(f"{registry}/{machine.name}").bytes_moved
    return stored - started, time.monotonic() - stored, sent, taken.held_ms


def _forks():
    names = [f"fork{number}" for number in range(_FORKS)]
    with ExitStack() as stack:
        source = create(stack, "source")
        source.exec("sleep 9999 &")

        def fork(which):
            started = time.monotonic()
            forks = source.fork(which)
            seconds = time.monotonic() - started
            for each in forks:
                if not each.resumed or each.exec(["pidof", "sleep"]).exit_code:
                    raise SystemExit("a fork has lost its processes")
                each.delete(force=True) if each.name else each.close()
            return seconds

        cold = median_seconds(cold_boot, 3)
        for label, which in (("named", names), ("thrown away", _FORKS)):
            ours = statistics.median(fork(which) for _ in range(3))
            yield Row(
                f"{_FORKS} forks, {label}",
                f"{ours * 1000:.0f} ms",
                f"one cold boot: {cold * 1000:.0f} ms",
                f"{ours / cold:.2f}x",
                "1x",
                ours < cold,
            )
