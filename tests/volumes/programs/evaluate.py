"""Runs each line of its input as Python, and prints the value or the name of the errno.

It runs in guests and on the host. The lines may use everything that is defined here.
"""

import ast
import ctypes
import errno
import fcntl
import mmap
import os
import select
import signal
import struct
import sys
import time
from pathlib import Path  # noqa: F401

EVENTS = {
    "modify": 0x2,
    "attrib": 0x4,
    "close_write": 0x8,
    "moved_from": 0x40,
    "moved_to": 0x80,
    "create": 0x100,
    "delete": 0x200,
}
libc = ctypes.CDLL(None, use_errno=True)


def rw(name):
    return os.open(name, os.O_RDWR | os.O_CREAT, 0o644)


def lock(kind, fd, mode="exclusive", start=0, length=0, *, wait=False):
    """`kind` is flock, fcntl or ofd. `mode` is exclusive, shared or unlock."""
    position = ("exclusive", "shared", "unlock").index(mode)
    if kind == "flock":
        operation = (fcntl.LOCK_EX, fcntl.LOCK_SH, fcntl.LOCK_UN)[position]
        fcntl.flock(fd, operation | (0 if wait else fcntl.LOCK_NB))
    else:
        name = f"F_{'OFD_' if kind == 'ofd' else ''}SETLK{'W' if wait else ''}"
        operation = (fcntl.F_WRLCK, fcntl.F_RDLCK, fcntl.F_UNLCK)[position]
        fcntl.fcntl(
            fd, getattr(fcntl, name), struct.pack("hhqqi4x", operation, 0, start, length, 0)
        )
    return "done"


def conflict(fd):
    """Return the start and length of a lock that another process holds."""
    query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
    kind, _, start, length, _ = struct.unpack("hhqqi4x", fcntl.fcntl(fd, fcntl.F_GETLK, query))
    return None if kind == fcntl.F_UNLCK else (start, length)


def interrupt_after(seconds):
    def interrupt(*_):
        raise OSError(errno.EINTR, "interrupted")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def watch(path):
    fd = libc.inotify_init()
    if libc.inotify_add_watch(fd, os.fsencode(path), sum(EVENTS.values())) < 0:
        raise OSError(ctypes.get_errno(), "inotify_add_watch")
    return fd


def missing_events(fd, *wanted):
    """Wait for events such as "create name", and return those that never came."""
    missing, deadline = set(wanted), time.monotonic() + 20
    while missing and select.select([fd], [], [], max(deadline - time.monotonic(), 0))[0]:
        data = os.read(fd, 65536)
        while data:
            _, mask, _, size = struct.unpack_from("iIII", data)
            name, data = os.fsdecode(data[16 : 16 + size].rstrip(b"\0")), data[16 + size :]
            missing -= {f"{event} {name}".strip() for event, bit in EVENTS.items() if mask & bit}
    return sorted(missing)


def close_all():
    for name, value in list(globals().items()):
        if isinstance(value, mmap.mmap):
            del globals()[name]
    os.closerange(3, 256)


def evaluate(line):
    *statements, last = ast.parse(line).body
    if not isinstance(last, ast.Expr):
        return exec(line, globals())
    exec(compile(ast.Module(statements, []), "line", "exec"), globals())
    return eval(compile(ast.Expression(last.value), "line", "eval"), globals())


for line in sys.stdin:
    try:
        answer = True, evaluate(line)
    except OSError as error:
        answer = False, errno.errorcode[error.errno]
    print(ascii(answer), flush=True)
