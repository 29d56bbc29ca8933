"""Makes and finds holes in files, on Linux and macOS."""

import errno
import fcntl
import os
import struct
import sys

from smolpack.support.files import SEEK_DATA

_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_MAC_PUNCH_HOLE = 99


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    """Free a range of whole blocks, which then reads as zeros."""
    if sys.platform == "darwin":
        fcntl.fcntl(descriptor, _MAC_PUNCH_HOLE, struct.pack("8xqq", offset, size))
        return
    import ctypes  # slow to import

    span = map(ctypes.c_int64, (offset, size))
    if ctypes.CDLL(None, use_errno=True).fallocate(descriptor, _KEEP_SIZE | _PUNCH_HOLE, *span):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def has_data(descriptor: int, start: int, end: int) -> bool:
    try:
        return os.lseek(descriptor, start, SEEK_DATA) < end
    except OSError as error:
        if error.errno == errno.ENXIO:
            return False
        raise
