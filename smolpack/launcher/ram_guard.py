"""Lets QEMU drop a guest's free pages without damaging the saved RAM that the guest resumed from.

QEMU drops a page by punching a hole in the RAM's file and then calling madvise. It does so even for
a private mapping, whose file other guests share, and it skips the madvise if the punch fails. So a
seccomp filter sends each punch to a thread here, which reports success and leaves the file alone.
If that thread is gone, every punch fails.
"""

import errno
import fcntl
import os
import re
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import TypeVar

from smolpack.guest.channel import wait_readable
from smolpack.support.threads import in_background

Started = TypeVar("Started")

# For each CPU: its name in a filter, and the numbers of seccomp and fallocate.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 317, 285), "aarch64": (0xC00000B7, 277, 47)}
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
# SPEC_ALLOW, NEW_LISTENER and TSYNC_ESRCH. The last has no effect here, but Linux before 5.7
# rejects it, and so rules out the kernels that cannot let a call continue.
_FILTER_FLAGS = 4 | 8 | 16
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _CPU, _MODE = 0, 4, 24  # offsets in what the filter sees
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_PUNCH_HOLE = 2

_RECEIVE, _ANSWER, _CONTINUE = 0xC0502100, 0xC0182101, 1
_QUESTION = struct.Struct("=QI20xi12xQQ16x")  # its id, the thread, a descriptor, start and size
_REPLY = struct.Struct("=QqiI")  # the id, the result, -errno and flags
_PIECE = 64 << 10  # the least that a guest reports


@cache
def is_available() -> bool:
    """Return whether this host allows the filter. Some sandboxes and WSL2 setups do not."""
    if sys.platform != "linux" or sys.maxsize < 1 << 32 or os.uname().machine not in _SYSTEM_CALLS:
        return False
    with suppress(OSError):
        os.close(_in_new_thread(_install_filter))
        return os.path.isdir("/proc/self/fd")
    return False


class RamGuard:
    def __init__(self, ram_file: int) -> None:
        self._ram = os.fstat(ram_file)
        self._dropped = bytearray(self._ram.st_size // _PIECE)

    def start(self, launch: Callable[[], Started], stack: ExitStack) -> Started:
        """Call `launch`, and answer the process that it starts until `stack` closes."""
        stopping, stop = os.pipe()
        for descriptor in (stopping, stop):
            stack.callback(os.close, descriptor)

        def launch_filtered() -> Started:
            listener = _install_filter()
            stack.callback(os.close, listener)
            server = threading.Thread(target=self._serve, args=(listener, stopping), daemon=True)
            server.start()
            stack.callback(server.join)
            stack.callback(os.write, stop, b"\0")
            return launch()

        return _in_new_thread(launch_filtered)

    def dropped(self) -> list[tuple[int, int]]:
        """Return the offset and size of each part of the file that the guest no longer needs."""
        runs = re.finditer(b"\1+", bytes(self._dropped))
        return [(run.start() * _PIECE, len(run[0]) * _PIECE) for run in runs]

    def _serve(self, listener: int, stopping: int) -> None:
        while stopping not in wait_readable([listener, stopping], None):
            with suppress(OSError):  # the call was interrupted, or QEMU has exited
                question = bytearray(_QUESTION.size)
                fcntl.ioctl(listener, _RECEIVE, question)
                call, thread, descriptor, start, size = _QUESTION.unpack(question)
                error, flags = self._answer(f"/proc/{thread}/fd/{descriptor}", start, size)
                fcntl.ioctl(listener, _ANSWER, _REPLY.pack(call, 0, -error, flags))

    def _answer(self, link: str, start: int, size: int) -> tuple[int, int]:
        """Return the errno and flags for a punch. Only an overlay is ever really punched."""
        with suppress(OSError):
            if os.path.samestat(os.stat(link), self._ram):
                pieces = slice(-(-start // _PIECE), (start + size) // _PIECE)
                self._dropped[pieces] = b"\1" * len(self._dropped[pieces])
                return 0, 0
            if os.readlink(link).endswith(".qcow2"):
                return 0, _CONTINUE
        return errno.EOPNOTSUPP, 0


def _in_new_thread(job: Callable[[], Started]) -> Started:
    """Run `job` in a thread that then ends, because a thread can never remove its filter."""
    return in_background(job)()


def _install_filter() -> int:
    """Filter this thread and its future children, and return the descriptor that hears of calls."""
    import ctypes  # slow to import, and only a boot needs it

    cpu, seccomp, fallocate = _SYSTEM_CALLS[os.uname().machine]
    # Each instruction has a code, how far to jump if true and if false, and an operand.
    program = [
        (_LOAD, 0, 0, _CPU),
        (_IF_EQUAL, 1, 0, cpu),
        (_RETURN, 0, 0, _FAIL | errno.ENOSYS),  # another CPU's calls have other numbers
        (_LOAD, 0, 0, _NUMBER),
        (_IF_EQUAL, 0, 3, fallocate),
        (_LOAD, 0, 0, _MODE),
        (_IF_SET, 0, 1, _PUNCH_HOLE),
        (_RETURN, 0, 0, _NOTIFY),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc, long = ctypes.CDLL(None, use_errno=True), ctypes.c_long
    libc.prctl(_NO_NEW_PRIVILEGES, *map(long, (1, 0, 0, 0)))
    listener: int = libc.syscall(*map(long, (seccomp, _SET_FILTER, _FILTER_FLAGS)), header)
    if listener < 0:
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")
    return listener
