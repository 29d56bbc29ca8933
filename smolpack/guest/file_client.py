"""The client for the guest's file server, guest/init/files.c. Every reply is untrusted.

A normal request gets any number of MORE replies, and then one with status 0 or -errno. A request
with the ORDER flag gets a reply only if it fails. That reply holds its path, and the server exits.
A FETCH that allows holes may also get HOLE replies. An older init sends the zeros instead.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from smolpack.errors import Error, GuestError, NotFoundError, UnsupportedError, UsageError
from smolpack.fs.kinds import kind_of
from smolpack.guest.file_entry import Entry, is_plain_name, to_bytes, to_text
from smolpack.guest.process import MAX_INPUT, Process
from smolpack.guest.protocol import ENOENT, MAX_BLOCK, MAX_BULK, describe_errno
from smolpack.limits import KIB, MAX_LINK_TARGET, MAX_LISTED, MAX_LISTED_NAME
from smolpack.support.text import printable
from smolpack.support.threads import batches

MAX_PATH = 4095  # Linux's PATH_MAX, less the NUL

ORDER, FLUSH = 1, 2
MORE, HOLE = 1, 2
KEEP_MODE = BY_PATH = -1
KEEP_TIME = (0, (1 << 30) - 2)  # UTIME_OMIT

REQUEST = struct.Struct("<IHH3q")  # the size of the rest, kind, flags, numbers
REPLY = struct.Struct("<Ii")  # the size of the data, status
HOLE_SIZE = struct.Struct("<q")  # the data of a HOLE reply
RECORD = struct.Struct("<qq6I")  # size, seconds, nanoseconds, mode, uid, gid, sizes of two strings
CHANGES = struct.Struct("<8q")  # size, uid, gid and mode, or -1 to keep each; atime, mtime
SPACE = struct.Struct("<8x6Q8x3Q32x")  # Linux's struct statfs, without the type and the id

# Linux errno values, which may differ from the host's `errno` module.
ENOTDIR, EISDIR, ENAMETOOLONG, ENOSYS, ENOTEMPTY = 20, 21, 36, 38, 39
_ERRORS = {
    6: "Not a regular file",
    11: "No data is available yet",
    16: "The file is in use, or is a mount point",
    18: "The paths are on different filesystems",
    26: "The file is a running program",
    27: "File too large",
    ENAMETOOLONG: "File name too long",
    ENOSYS: "An older smolpack started this guest. Stop the machine, and try again",
    ENOTEMPTY: "The folder is not empty",
    95: "Operation not supported",
    122: "Disk quota exceeded",
}

# bytes of memory per entry, excluding its strings and a pointer per path component
_ENTRY_COST = 400
# The guest's pipe always has room for this much. So the host never blocks writing while the server
# waits for it to read, and no second thread is needed.
_BATCH = 24 * KIB


class Do(IntEnum):
    """Request types. Each comment lists the numbers, then any other fields besides the path.

    A draft is a temporary file that FINISH renames to the path.
    """

    STATUS = 1  # whether to follow a symlink. Returns a record with no name.
    LIST = 2  # Returns records, none of which is split between replies.
    FETCH = 3  # offset, size, whether to allow holes. Only for a regular file.
    OPEN = 4  # mode for a new file; a draft to create, or nothing to truncate the path itself
    APPEND = 5  # ; data for the open file
    SKIP = 6  # the size of a hole to append to the open file
    LINK = 7  # ; a draft to create, and its target as data
    FINISH = 8  # mode, seconds, nanoseconds. Closes any file, and renames any draft to the path.
    FOLDER = 9  # mode
    UNLINK = 10  # whether it is a folder
    SETTLE = 11  # Does nothing. Its reply confirms that all earlier orders succeeded.
    # The first release's init lacks the rest. With a descriptor, the path is only for messages.
    HOLD = 12  # flags for open, mode. Returns a descriptor, as an int.
    READ = 13  # descriptor, offset, size
    WRITE = 14  # descriptor, offset; data
    SYNC = 15  # descriptor
    CLOSE = 16  # descriptor
    CHANGE = 17  # a descriptor or BY_PATH, whether to follow a symlink; CHANGES as data
    RENAME = 18  # ; the old path as data
    HARD_LINK = 19  # ; the existing path as data
    SYMLINK = 20  # ; the target as data
    SPACE = 21  # Returns SPACE.


class Request(NamedTuple):
    kind: Do
    path: str
    numbers: tuple[int, ...] = ()
    draft: str = ""
    data: bytes = b""


class Reply(NamedTuple):
    status: int
    data: bytes


def encode(request: Request, flags: int = 0) -> bytes:
    try:
        # An overlong path stays overlong, so that the guest rejects it in request order.
        path, draft = (to_bytes(each)[: MAX_PATH + 1] for each in (request.path, request.draft))
    except UnicodeEncodeError:
        raise UsageError(f"{shown(request.path)} is not a valid path") from None
    if b"\0" in path:
        raise UsageError("a path cannot contain a NUL character")
    paths, numbers = b"%s\0%s\0" % (path, draft), (*request.numbers, 0, 0, 0)[:3]
    header = REQUEST.pack(len(paths) + len(request.data), request.kind, flags, *numbers)
    return header + paths + request.data


def take_reply(buffer: bytearray) -> Reply | None:
    """Remove and return the first reply in the buffer, or return None if it is incomplete."""
    if len(buffer) < REPLY.size:
        return None
    size, status = REPLY.unpack_from(buffer)
    # An empty MORE reply could repeat forever without counting towards any limit.
    if size > MAX_BULK or status > HOLE or (status == MORE and not size):
        raise malformed()
    if status == HOLE and size != HOLE_SIZE.size:
        raise malformed()
    if len(buffer) < REPLY.size + size:
        return None
    data = bytes(memoryview(buffer)[REPLY.size : REPLY.size + size])
    del buffer[: REPLY.size + size]
    return Reply(status, data)


def parse_status(data: bytes) -> Entry:
    entries = list(_parse_records(data))
    if len(entries) != 1 or entries[0].name:
        raise malformed()
    return entries[0]


def parse_listing(data: bytes) -> Iterator[Entry]:
    for entry in _parse_records(data):
        if not is_plain_name(entry.name):
            raise GuestError(f"the guest listed an invalid name: '{shown(entry.name)}'")
        yield entry


def _parse_records(data: bytes) -> Iterator[Entry]:
    end = 0
    while end < len(data):
        start = end + RECORD.size
        if start > len(data):
            raise malformed()
        size, seconds, nanos, mode, uid, gid, name_size, target_size = RECORD.unpack_from(data, end)
        end = start + name_size + target_size
        name, target = data[start : start + name_size], data[start + name_size : end]
        too_long = name_size > MAX_LISTED_NAME or target_size > MAX_LINK_TARGET
        if too_long or end > len(data) or size < 0 or nanos >= 10**9 or b"\0" in target:
            raise malformed()
        kind, mtime_ns = kind_of(mode), seconds * 10**9 + nanos
        link = to_text(target) if kind == "symlink" else None
        yield Entry(to_text(name), kind, size, mode & 0o7777, uid, gid, mtime_ns, link)


def malformed() -> GuestError:
    return GuestError("the guest's file server sent a malformed reply")


def failure(path: str, errno: int, hint: str | None = None) -> Error:
    kind = NotFoundError if errno == ENOENT else Error
    return kind(
        f"{shown(path)} in the machine: {_ERRORS.get(errno) or describe_errno(errno)}", hint
    )


def shown(path: str) -> str:
    """Format a path for a message: printable, on one line, and shortened if long."""
    text = printable(path if len(path) <= 300 else f"{path[:150]}...{path[-150:]}")
    return text.replace("\n", "\\n")


class Answer:
    """The replies to one request. They can be read only until the next answer is taken."""

    def __init__(self, request: Request, replies: Iterator[Reply]) -> None:
        self.path = request.path
        self._errno = 0
        self._pieces = self._read(request, replies)
        self.blocks = (each for each in self._pieces if isinstance(each, bytes))

    def _read(self, request: Request, replies: Iterator[Reply]) -> Iterator[bytes | int]:
        _, second, third = (*request.numbers, 0, 0, 0)[:3]
        limits = {Do.FETCH: second, Do.READ: third, Do.LIST: MAX_LISTED}
        room = limits.get(request.kind, MAX_BLOCK)
        for status, data in replies:
            size = HOLE_SIZE.unpack(data)[0] if status == HOLE else len(data)
            if status == HOLE and not (request.kind == Do.FETCH and third and size > 0):
                raise malformed()
            if (room := room - size) < 0:
                raise GuestError(f"the guest sent more of {shown(self.path)} than was requested")
            if status < 0:
                self._errno = -status
            elif status == HOLE:
                yield size
            else:  # in blocks that fit a request, since they may go on to another machine
                yield from (data[at : at + MAX_BLOCK] for at in range(0, size, MAX_BLOCK))
            if status <= 0:
                return

    def content(self) -> Iterator[bytes]:
        yield from self.blocks
        self.check()

    def sparse_content(self) -> Iterator[bytes | int]:
        """Read a FETCH that allows holes. An integer stands for that many zeros."""
        yield from self._pieces
        self.check()

    def outcome(self) -> int:
        """Discard any unread blocks, and return the errno, or 0."""
        for _ in self.blocks:
            pass
        return self._errno

    def check(self) -> None:
        if errno := self.outcome():
            raise failure(self.path, errno)


class FileClient:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._received = bytearray()
        self._room = MAX_LISTED

    def ask(self, request: Request) -> Answer:
        self._send(encode(request, FLUSH))
        return Answer(request, self._replies())

    def ask_each(self, requests: Iterable[Request]) -> Iterator[Answer]:
        """Send requests in batches. Do not send anything else until the last one is answered."""
        for batch in batches(requests, lambda each: len(encode(each)), _BATCH):
            encoded = [
                *map(encode, batch[:-1]),
                encode(batch[-1], FLUSH),
            ]
            self._send(b"".join(encoded))
            for request in batch:
                yield (answer := Answer(request, self._replies()))
                answer.outcome()

    def order(self, requests: Iterable[Request]) -> None:
        """Stream the requests, and raise for the first that fails. Later ones are not run."""
        try:
            for batch in batches(map(partial(encode, flags=ORDER), requests), len, MAX_INPUT // 2):
                if not self._send(b"".join(batch)):
                    break
            else:
                self._send(encode(Request(Do.SETTLE, ""), FLUSH))
        except BaseException:
            # unlike a kill, this lets the server delete its temporary file
            with suppress(Error, OSError):
                self._process.close_stdin()
                self._process.read()
            raise
        status, path = next(self._replies())
        if status:
            raise failure(to_text(path), -status) if status < 0 else malformed()

    def status(self, path: str, *, follow: bool) -> Entry:
        answer = self.ask(Request(Do.STATUS, path, (follow,)))
        return parse_status(b"".join(answer.content()))

    def entries(self, listing: Answer) -> list[Entry]:
        """Return the entries sorted by name. The caller checks whether the listing failed."""
        entries: dict[str, Entry] = {}
        cost = _ENTRY_COST + len(listing.path) + 8 * listing.path.count("/")
        for block in listing.blocks:
            for entry in parse_listing(block):
                self._room -= cost + len(entry.name) + len(entry.target or "")
                if self._room < 0:
                    raise UnsupportedError(
                        f"there are too many files at {shown(listing.path)} in the machine",
                        "Choose a folder with fewer files.",
                    )
                entries[entry.name] = entry  # a changing folder may list a name twice
        return [entries[name] for name in sorted(entries)]

    def _send(self, data: bytes) -> bool:
        try:
            self._process.write(data)
        except BrokenPipeError:
            return False  # the server's last reply or exit code gives the reason
        return True

    def _replies(self) -> Iterator[Reply]:
        while True:
            while (reply := take_reply(self._received)) is None:
                data, stderr = self._process.read()
                if stderr:
                    raise malformed()
                if not data:
                    code = self._process.wait()
                    raise GuestError(f"the guest's file server ended early, with exit code {code}")
                self._received += data
            yield reply
