"""Encodes and decodes FUSE messages, and the frames of the relay in guest/init/volumes.c.

The layouts and numbers are those of Linux's <linux/fuse.h>, whatever the host is.
"""

import errno
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from smolpack.errors import GuestError
from smolpack.limits import KIB, MIB

# Large reads and writes cross through a disk, the window, because the serial port takes a system
# call for every 4 KiB. The guest chooses a slot of the window for each such request.
SLOT_SIZE, SLOTS = MIB, 16
WINDOW_SIZE = SLOT_SIZE * SLOTS
LANES = 2  # threads of the relay that do tasks
MAX_BATCH = 32 * KIB  # of tasks; the relay has room for one more task beyond it

ROOT = 1
CACHE_SECONDS = 24 * 3600  # the server says when something changes, so this is only a backstop
MAX_NAME = 255
LONGEST_PATH = 4095

_FRAME = struct.Struct("<IHH")
_REQUEST = struct.Struct("<IIQQIII4x")
_REPLY = struct.Struct("<IiQ")
_MAX_FRAME = SLOT_SIZE + 4 * KIB


class FromGuest(IntEnum):
    REQUEST = 0
    REPLAYED = 1  # a request that one of our tasks caused
    DONE = 2  # the last batch of tasks


class Task(IntEnum):
    """Work for the relay that may block. A path is a folder's path and a name."""

    NOTIFY = 0  # a message for /dev/fuse
    CREATE = 1  # path
    MODIFY = 2  # path
    CLOSE_WRITE = 3  # path; it also raises MODIFY
    TOUCH = 4  # path
    DELETE = 5  # path
    RENAME = 6  # new path, old path
    FLUSH = 7  # waits for the requests that the kernel has queued
    PAUSE = 8  # the relay then forwards no request until CONTINUE
    CONTINUE = 9
    WRITE_PAGES = 10  # starts to write every dirty mapped page
    DROP_CACHES = 11  # of names, which makes the guest forget the nodes that it is not using


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    SETXATTR = 21
    GETXATTR = 22
    LISTXATTR = 23
    REMOVEXATTR = 24
    FLUSH = 25
    INIT = 26
    FSYNCDIR = 30
    GETLK = 31
    SETLK = 32
    SETLKW = 33
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    RENAME2 = 45
    LSEEK = 46
    COPY_FILE_RANGE = 47
    TMPFILE = 51


# The kernel expects no reply to the first three, and the relay has answered the others.
UNANSWERED = frozenset({Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT, Op.FLUSH, Op.RELEASE})

O_ACCMODE, O_EXCL, O_TRUNC, O_APPEND, O_DSYNC = 0o3, 0o200, 0o1000, 0o2000, 0o10000
DIRECT, KEEP_CACHE, NO_FLUSH = 1, 1 << 1, 1 << 5  # flags in the reply to an open

# There is no write-back cache, so the guest writes only the bytes that a program wrote.
_FEATURES = sum(
    1 << bit
    for bit in {
        "asynchronous reads": 0,
        "fcntl locks": 1,
        "truncation at open": 3,
        "large writes": 5,
        "flock": 10,
        "listings with attributes": 13,
        "parallel lookups": 18,
        "a choice of request size": 22,
        "cached symlinks": 23,
        "the server clears setuid bits": 28,
    }.values()
)
_MINOR_VERSION = 37
# With no practical limit, no write is held back behind a later FLUSH task.
_MAX_BACKGROUND, _CONGESTED = 0xFFFF, SLOTS

_LINUX_ERRNO = {
    getattr(errno, name): number
    for name, number in {
        "EPERM": 1,
        "ENOENT": 2,
        "EINTR": 4,
        "ENXIO": 6,
        "E2BIG": 7,
        "EBADF": 9,
        "EAGAIN": 11,
        "ENOMEM": 12,
        "EACCES": 13,
        "EBUSY": 16,
        "EEXIST": 17,
        "EXDEV": 18,
        "ENOTDIR": 20,
        "EISDIR": 21,
        "EINVAL": 22,
        "ENFILE": 23,
        "EMFILE": 24,
        "ETXTBSY": 26,
        "EFBIG": 27,
        "ENOSPC": 28,
        "EROFS": 30,
        "EMLINK": 31,
        "ERANGE": 34,
        "ENAMETOOLONG": 36,
        "ENOLCK": 37,
        "ENOSYS": 38,
        "ENOTEMPTY": 39,
        "ELOOP": 40,
        "ENODATA": 61,
        "ENOATTR": 61,
        "EOVERFLOW": 75,
        "EILSEQ": 84,
        "ENOTSUP": 95,
        "EOPNOTSUPP": 95,
        "ESTALE": 116,
        "EDQUOT": 122,
    }.items()
    if hasattr(errno, name)
}
_EIO = 5


def failure(number: int) -> OSError:
    return OSError(number, errno.errorcode[number])


class Request(NamedTuple):
    opcode: int
    unique: int
    node: int
    uid: int
    gid: int
    body: bytes
    slot: int = 0
    thread: int = 0

    def fields(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.body)

    def strings(self, start: int, count: int) -> list[bytes]:
        """Return `count` strings from `start`, and then whatever follows them."""
        pieces = self.body[start:].split(b"\0", count)
        if len(pieces) <= count:
            raise failure(errno.EINVAL)
        return pieces

    def name(self, start: int = 0) -> bytes:
        return checked_name(self.strings(start, 1)[0])


def checked_name(name: bytes) -> bytes:
    """Return a name that can only mean an entry of its own folder."""
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise failure(errno.EINVAL)
    if len(name) > 4 * MAX_NAME:  # the host has the exact limit, which macOS counts in characters
        raise failure(errno.ENAMETOOLONG)
    return name


class FrameDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[int, Request | int]]:
        """Yield the kind of each complete frame, with its request, or its lane for DONE."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _FRAME.size:
            size, kind, slot = _FRAME.unpack_from(buffer)
            is_request = kind < FromGuest.DONE and _REQUEST.size <= size <= _MAX_FRAME
            if slot > SLOTS or not (
                is_request or ((kind, size) == (FromGuest.DONE, 0) and slot < LANES)
            ):
                raise GuestError("the guest sent a malformed request for a volume")
            if len(buffer) < (end := _FRAME.size + size):
                return
            request: Request | int = slot
            if is_request:
                _, opcode, unique, node, uid, gid, thread = _REQUEST.unpack_from(
                    buffer, _FRAME.size
                )
                body = bytes(buffer[_FRAME.size + _REQUEST.size : end])
                request = Request(opcode, unique, node, uid, gid, body, slot, thread)
            del buffer[:end]
            yield kind, request


def reply(request: Request, body: bytes = b"", *, in_window: int = 0) -> bytes:
    return _REPLY.pack(_REPLY.size + len(body) + in_window, 0, request.unique) + body


def error_reply(request: Request, number: int | None) -> bytes:
    return _REPLY.pack(_REPLY.size, -_LINUX_ERRNO.get(number, _EIO), request.unique)


def message_frame(message: bytes, slot: int = 0) -> bytes:
    return _FRAME.pack(len(message), 0, slot) + message


def tasks_frame(tasks: bytes, lane: int) -> bytes:
    return _FRAME.pack(len(tasks), 1, lane) + tasks


def task(kind: Task, data: bytes = b"", mode: int = 0) -> bytes:
    return _FRAME.pack(len(data), kind, mode) + data


def init_body(offered: int) -> bytes:
    return struct.pack(
        "<IIIIHHIIH34x",
        *(7, _MINOR_VERSION, SLOT_SIZE, offered & _FEATURES, _MAX_BACKGROUND, _CONGESTED),
        *(SLOT_SIZE, 1, SLOT_SIZE // (4 * KIB)),
    )


class Attributes(NamedTuple):
    inode: int
    mode: int
    links: int = 1
    uid: int = 0
    gid: int = 0
    size: int = 0
    blocks: int = 0
    times: tuple[int, int, int] = (0, 0, 0)  # of access, modification and change, in nanoseconds

    def encode(self) -> bytes:
        seconds, nanoseconds = zip(*(divmod(each, 10**9) for each in self.times), strict=True)
        return struct.pack(
            "<3Q3q10I",
            *(self.inode, self.size, self.blocks, *seconds, *nanoseconds),
            *(self.mode, self.links, self.uid, self.gid, 0, 4 * KIB, 0),
        )


def attributes_body(attributes: Attributes) -> bytes:
    return struct.pack("<Q8x", CACHE_SECONDS) + attributes.encode()


def entry_body(node: int, attributes: Attributes, seconds: int = CACHE_SECONDS) -> bytes:
    return struct.pack("<Q8xQQ8x", node, seconds, seconds) + attributes.encode()


NO_ENTRY = entry_body(0, Attributes(0, 0))  # the guest caches that the name does not exist


def open_body(handle: int, flags: int) -> bytes:
    return struct.pack("<QI4x", handle, flags)


def listed_size(name: bytes) -> int:
    return len(NO_ENTRY) + 24 + len(name) + -len(name) % 8


def listed(node: int, attributes: Attributes, name: bytes, offset: int) -> bytes:
    """Return one entry of a listing. `offset` is where the listing continues after it."""
    head = struct.pack("<QQII", attributes.inode, offset, len(name), attributes.mode >> 12)
    return entry_body(node, attributes) + head + name + bytes(-len(name) % 8)


def _notification(code: int, body: bytes) -> bytes:
    return _REPLY.pack(_REPLY.size + len(body), code, 0) + body


def invalidate_node(node: int, *, pages: bool) -> bytes:
    """Drop a node's attributes. Dropping its pages too writes the dirty ones, and may block."""
    return _notification(2, struct.pack("<Qqq", node, 0 if pages else -1, 0))


def invalidate_range(node: int, start: int, size: int) -> bytes:
    return _notification(2, struct.pack("<Qqq", node, start, size))


def invalidate_name(folder: int, name: bytes, *, only_expire: bool = False) -> bytes:
    """Drop a cached name. This waits for the operations that are under way in the folder."""
    return _notification(3, struct.pack("<QII", folder, len(name), only_expire) + name + b"\0")


def store(node: int, data: bytes) -> bytes:
    """Put a file's contents in the guest's cache. This blocks while a read is under way."""
    return _notification(4, struct.pack("<QQI4x", node, 0, len(data)) + data)
