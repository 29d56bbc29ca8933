"""Runs a command or a function, for its time or for its memory."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import smolpack
from bench.measurements import Measurement

SMOLPACK = Path(sys.executable).with_name("smolpack")

_STOPWATCH = Path(__file__).with_name("stopwatch.py")
_SAMPLE_EVERY = 0.005


class Run(NamedTuple):
    seconds: float
    peak_memory: int  # of its largest process
    output: str = ""

    def then(self, other):
        return Run(self.seconds + other.seconds, max(self.peak_memory, other.peak_memory))

    def measurement(self, operation, size, tool, byte_count=None):
        return Measurement(operation, size, tool, self.seconds, byte_count, self.peak_memory)


def run(*command, **options):
    done = subprocess.run(
        [sys.executable, "-S", _STOPWATCH, *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}\n{done.stderr}")
    output, _, figures = done.stdout.rpartition("\n")
    seconds, peak = figures.split()
    return Run(float(seconds), int(peak), output)


def run_settled(*command, **options):
    """For a command that writes, so that it does not wait for what the last one left unsynced."""
    os.sync()
    return run(*command, **options)


def seconds_of(job, *arguments, **options):
    started = time.perf_counter()
    job(*arguments, **options)
    return time.perf_counter() - started


def peak_with_machines(*command, machines=(), proportional=False):
    """The most memory that a command, its children and the named `machines` have at once.

    Sampling slows the command, so this run is not timed. `proportional` counts shared pages once.
    """
    peak = 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, *command)
        while True:
            is_over = bool(wait([running], _SAMPLE_EVERY).done)
            processes = {*_under_stopwatch(), *processes_of(machines)}
            peak = max(peak, sum(_memory(each, proportional) for each in processes))
            if is_over:
                return max(peak, running.result().peak_memory)


def processes_of(names):
    """The supervisor and QEMU of each of those machines that is running."""
    for machine in smolpack.machines() if names else ():
        if machine.name in names and machine.pid:
            supervisor = psutil.Process(machine.pid)
            yield from (supervisor, *supervisor.children(recursive=True))


def _under_stopwatch():
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if str(_STOPWATCH) in child.cmdline():
                yield from child.children(recursive=True)


def _memory(process, proportional):
    with suppress(psutil.Error):
        return process.memory_full_info().pss if proportional else process.memory_info().rss
    return 0
