"""The system calls that Python lacks, or that differ between Linux and macOS."""

import ctypes
import errno
import fcntl
import os
import struct
import sys
from typing import NamedTuple

from smolpack.volumes.protocol import failure

IS_LINUX = sys.platform == "linux"

if sys.platform == "linux":
    xattr = os
else:
    import xattr

__all__ = ["xattr"]

# Opens a folder only to reach what is in it.
SEARCH: int = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
NO_ATIME: int = getattr(os, "O_NOATIME", 0)
UNNAMED: int = getattr(os, "O_TMPFILE", 0)
NO_REPLACE, EXCHANGE = 1, 2  # Linux's flags for renameat2
READ_LOCK, WRITE_LOCK, UNLOCK = range(3)  # Linux's types of lock
LAST_OFFSET = (1 << 63) - 1

_LOCK_TYPES = (fcntl.F_RDLCK, fcntl.F_WRLCK, fcntl.F_UNLCK)
_SET_OFD_LOCK, _GET_OFD_LOCK = (37, 36) if IS_LINUX else (90, 92)
_EMPTY_PATH, _BIRTH_TIME = 0x1000, 0x800

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Call a function of the C library. One that this host lacks is an unsupported operation."""
    if not hasattr(_libc, name):
        raise failure(errno.EOPNOTSUPP)
    result: int = getattr(_libc, name)(*arguments)
    if result < 0:
        raise failure(ctypes.get_errno())
    return result


def own_path(descriptor: int) -> str:
    """Return a path that leads to an open file, even a deleted one. Only Linux has such paths."""
    if not IS_LINUX:
        raise failure(errno.ESTALE)
    return f"/proc/self/fd/{descriptor}"


def rename(old_folder: int, old: bytes, new_folder: int, new: bytes, flags: int) -> None:
    if not flags:
        os.rename(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)
    elif flags not in (NO_REPLACE, EXCHANGE):  # the third flag creates a device
        raise failure(errno.EINVAL)
    elif IS_LINUX:
        call("renameat2", old_folder, old, new_folder, new, flags)
    else:
        call("renameatx_np", old_folder, old, new_folder, new, 4 if flags == NO_REPLACE else 2)


def allocate(descriptor: int, mode: int, offset: int, size: int) -> None:
    call("fallocate", descriptor, mode, ctypes.c_int64(offset), ctypes.c_int64(size))


def copy_range(source: int, target: int, size: int, start: int, offset: int) -> int:
    if not hasattr(os, "copy_file_range"):
        raise failure(errno.ENOSYS)  # the guest then reads and writes
    return os.copy_file_range(source, target, size, start, offset)


def set_appending(descriptor: int, appends: bool) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_APPEND
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_APPEND if appends else flags)


def birth(descriptor: int) -> str:
    """Return what tells a file from a later one with the same inode number."""
    status = os.fstat(descriptor)
    if born := getattr(status, "st_birthtime", None):
        return repr(born)
    record = ctypes.create_string_buffer(256)
    try:
        call("statx", descriptor, b"", _EMPTY_PATH, _BIRTH_TIME, record)
    except OSError:
        return f"changed at {status.st_ctime_ns}"
    known, *born = struct.unpack_from("=I76xqI", record)
    return repr(born) if known & _BIRTH_TIME else f"changed at {status.st_ctime_ns}"


class Range(NamedTuple):
    kind: int
    start: int
    last: int  # inclusive


def set_lock(descriptor: int, wanted: Range) -> None:
    """Change a lock that belongs to the open file, not to this process. This never waits."""
    fcntl.fcntl(descriptor, _SET_OFD_LOCK, _pack_lock(wanted))


def conflicting_lock(descriptor: int, wanted: Range) -> Range | None:
    found = fcntl.fcntl(descriptor, _GET_OFD_LOCK, _pack_lock(wanted))
    if IS_LINUX:
        kind, start, size = struct.unpack("=h6xqq8x", found)
    else:
        start, size, kind = struct.unpack("=qq4xh2x", found)
    if kind == fcntl.F_UNLCK:
        return None
    return Range(_LOCK_TYPES.index(kind), start, start + size - 1 if size else LAST_OFFSET)


def _pack_lock(lock: Range) -> bytes:
    kind, size = (
        _LOCK_TYPES[lock.kind],
        0 if lock.last == LAST_OFFSET else lock.last - lock.start + 1,
    )
    if IS_LINUX:
        return struct.pack("=h6xqq8x", kind, lock.start, size)
    return struct.pack("=qq4xh2x", lock.start, size, kind)
