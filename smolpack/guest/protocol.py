"""Encode and decode the messages of the guest's init. guest/init/init.h is the other side.

This protocol is not part of the bundle format: the launcher supplies its own init at every boot.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from smolpack.errors import GuestError, UsageError
from smolpack.limits import MAX_REQUEST

MAX_BLOCK = 128 << 10
OUTPUT_WINDOW = 1 << 20
LANE = 3 << 20  # the part of the stream disk that one stream uses
LANE_COUNT = 8
MAX_BULK = 512 << 10  # in one disk request or one reply; each of those wakes several threads

_REQUEST = struct.Struct("<IIII")
_EVENT = struct.Struct("<IIIi")


class Ask(IntEnum):
    """Request types. Each comment lists the numbers; the strings; the data."""

    PING = 1
    SET_CLOCK = 2  # seconds, nanoseconds
    MOUNT = 3  # flags; source, target, type, options
    MAKE_FOLDER = 4  # mode; path
    MAKE_LINK = 5  # ; target, path
    ADOPT = 6  # uid, gid; path. Changes the owner only if root owns the path.
    READ = 7  # offset; path. The reply has up to MAX_BLOCK bytes.
    WRITE = 8  # mode to create it with, or 0; path; data
    IOCTL = 9  # command; path, or nothing for a socket; argument
    ENTER_ROOT = 10  # ; path
    # program, tag, terminal, rows, columns, uid, gid, counts of the three lists, groups;
    # folder, paths to try, arguments, environment. The request's id names the process.
    # The reply has its pid as 4 bytes, except from an older init.
    SPAWN = 11
    INPUT = 12  # process; ; data. The reply comes once all the data is delivered.
    CLOSE_STREAM = 13  # process, stream
    SIGNAL = 14  # process, signal
    RESIZE = 15  # process, rows, columns
    CONSUMED = 16  # process, bytes. Output stops while OUTPUT_WINDOW bytes are unconsumed.
    END_ALL = 17
    SIGNAL_ALL = 18  # signal. Fails with ECHILD if no process is left.
    SYNC = 19
    REMOVE = 20  # ; path
    HOLD = 21  # Init then sends nothing until its next request.
    # Processes lose their input. A tagged one's output and exit are held, and others' are dropped.
    DETACH_ALL = 22
    ATTACH = (
        23  # tag. If a held or detached process has it, the request's id now names that process.
    )
    SERVE_VOLUMES = 24  # descriptor for /dev/fuse; the window's disk, mount point, mount options
    RELEASE = 25  # a tag to spare. Other held processes are detached.
    IS_CURRENT = 26  # 0. Like each request after ATTACH, it fails in the first release's init.
    MAKE_DEVICE = 27  # mode, device number; path. It sets the mode of one that exists.
    WATCH = 28  # ; folder. Its new entries are then reported.
    FREEZE_CGROUPS = 29  # ; 1 or 0. Applies to every cgroup in the root one.
    HAS_STARTED = 30  # process. Fails with EAGAIN until its program has been executed.
    # flags, mode, most files, most bytes, whether to drop pid files;
    # folder, tmpfs options, a spare folder, overlay options for a folder that is too large to copy
    MOUNT_SEEDED = 31
    COPY_FOLDERS = 32  # most files to examine; source, destination, names to skip at the top
    # uid, gid; source, a folder, names below it to create. Mounts only on an empty overlay folder.
    MOUNT_STORAGE = 33
    CACHE_FILE = 34  # most bytes to read; a folder to take as the root, path
    OPEN_STREAM_DISK = 35  # ; device
    INPUT_FROM_DISK = 36  # process, offset, size. Otherwise like INPUT.
    OUTPUT_TO_DISK = 37  # process, the offset of its lane


class Program(IntEnum):
    """What a new process runs. All but COMMAND, TAGGED and PID1 are built into init."""

    COMMAND = 0
    TAGGED = 1  # a command that can be attached to in a copy of the guest
    FILE_SERVER = 2
    AGENT_RELAY = 3
    CONNECT = 4
    LISTEN = 5
    PID1 = 6  # a command in new namespaces, which later processes join, even those of this kind


class Told(IntEnum):
    REPLY = 1  # the status is 0 or -errno
    # With a status, the output has that size, and the data is its offset in the process's lane.
    STDOUT = 2
    STDERR = 3
    # the status is from wait(); if the process never started, the data is step and errno
    EXITED = 4
    APPEARED = 5  # the data is inotify's events, for the watched folders


class Request(NamedTuple):
    kind: Ask
    numbers: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()
    data: bytes = b""


class Event(NamedTuple):
    kind: Told
    id: int
    status: int
    data: bytes


# Linux errno values, which may differ from the host's `errno` module.
ENOENT, ENOEXEC, EAGAIN, EEXIST, ENODEV, ENOTDIR, EINVAL = 2, 8, 11, 17, 19, 20, 22
_ERRORS = {
    1: "Operation not permitted",
    ENOENT: "No such file or directory",
    5: "Input/output error",
    7: "Argument list too long",
    ENOEXEC: "Exec format error",
    EAGAIN: "Too many processes",
    12: "Out of memory",
    13: "Permission denied",
    EEXIST: "File exists",
    ENODEV: "No such device or filesystem",
    ENOTDIR: "Not a directory",
    21: "Is a directory",
    EINVAL: "Invalid argument",
    28: "No space left on device",
    30: "Read-only file system",
    40: "Too many levels of symbolic links",
    117: "The filesystem is damaged",
}


def describe_errno(number: int) -> str:
    return _ERRORS.get(number, f"error {number}")


def spawn_request(
    paths: Sequence[str],
    arguments: Sequence[str],
    environment: Sequence[str] = (),
    *,
    program: Program = Program.COMMAND,
    tag: int = 0,
    folder: str = "/",
    terminal: tuple[int, int] | None = None,
    user: tuple[int, int] = (0, 0),
    groups: Sequence[int] = (),
) -> Request:
    counts = map(len, (paths, arguments, environment))
    screen = (terminal is not None, *(terminal or (0, 0)))
    numbers = (
        program or (Program.TAGGED if tag else Program.COMMAND),
        tag,
        *screen,
        *user,
        *counts,
        *groups,
    )
    return Request(Ask.SPAWN, numbers, (folder, *paths, *arguments, *environment))


def workload_tag(arguments: Sequence[str]) -> int:
    """Identify a workload by its arguments. The result is never 0, which means no tag."""
    return zlib.crc32(ascii(tuple(arguments)).encode()) or 1


def encode_request(request: Request, request_id: int) -> bytes:
    """Encode a request. An id of 0 asks for no reply."""
    if any("\0" in string for string in request.strings):
        raise UsageError("a command, path or variable cannot contain a NUL character")
    payload = b"".join(
        [
            struct.pack(f"<{len(request.numbers)}q", *request.numbers),
            *(string.encode(errors="surrogateescape") + b"\0" for string in request.strings),
            request.data,
        ]
    )
    if len(payload) > MAX_REQUEST:
        raise UsageError(f"the command and its environment are longer than {MAX_REQUEST} bytes")
    return _REQUEST.pack(len(payload), request.kind, request_id, len(request.numbers)) + payload


class EventDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Event]:
        self._buffer += data
        while len(self._buffer) >= _EVENT.size:
            size, kind, event_id, status = _EVENT.unpack_from(self._buffer)
            if size > MAX_BLOCK or not Told.REPLY <= kind <= Told.APPEARED:
                raise GuestError("the guest sent a malformed message")
            end = _EVENT.size + size
            if len(self._buffer) < end:
                return
            event = Event(Told(kind), event_id, status, bytes(self._buffer[_EVENT.size : end]))
            del self._buffer[:end]
            yield event
