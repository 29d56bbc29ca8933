"""The filter that keeps QEMU from punching holes in saved RAM. Python stands in for QEMU."""

import errno
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from smolpack.launcher import ram_guard
from smolpack.support.holes import punch_hole

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has seccomp")

PUNCH = """
import sys
from smolpack.support.holes import punch_hole
for name in sys.stdin:
    try:
        with open(name.strip(), "r+b") as file:
            punch_hole(file.fileno(), 0, 65536)
        print(0, flush=True)
    except OSError as error:
        print(error.errno, flush=True)
"""
DATA = b"x" * 65536


def test_only_an_overlay_is_punched_and_nothing_once_the_guard_is_gone():
    assert ram_guard.is_available()
    for name in ("ram", "top.qcow2", "other-ram", "ours"):
        Path(name).write_bytes(DATA)
    pipe = subprocess.PIPE
    start = partial(subprocess.Popen, [sys.executable, "-c", PUNCH], stdin=pipe, stdout=pipe)

    def punch(name):
        child.stdin.write(name.encode() + b"\n")
        child.stdin.flush()
        return int(child.stdout.readline()), Path(name).read_bytes() == DATA

    with open("ram") as ram, ExitStack() as stack:
        guard = ram_guard.RamGuard(ram.fileno())
        child = guard.start(start, stack)
        with child:
            assert not guard.dropped()
            assert punch("ram") == (0, True)
            assert guard.dropped() == [(0, len(DATA))]
            assert punch("top.qcow2") == (0, False)
            assert punch("other-ram") == (errno.EOPNOTSUPP, True)
            with open("ours", "r+b") as file:  # the caller's own thread has no filter
                punch_hole(file.fileno(), 0, len(DATA))
            stack.close()
            assert punch("ram") == (errno.ENOSYS, True)
    assert not any(Path("ours").read_bytes())


def test_a_failure_to_start_reaches_the_caller():
    with open("ram", "w") as ram, ExitStack() as stack, pytest.raises(FileNotFoundError):
        ram_guard.RamGuard(ram.fileno()).start(partial(subprocess.Popen, ["./none"]), stack)
