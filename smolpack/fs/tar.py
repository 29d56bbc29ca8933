"""List the entries of an uncompressed tar: ustar, GNU or PAX.

`tarfile` is not used, because it treats truncation or a bad header as the end of the archive, and
would take half of a build's time.
"""

import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from smolpack.errors import BuildError, DamagedError, UnsupportedError
from smolpack.fs.content import InMemory, InOpenFile, Sparse
from smolpack.fs.tree import SECOND, Node
from smolpack.limits import (
    MAX_LINK_TARGET,
    MAX_NAME,
    MAX_OWNER,
    MAX_PART,
    MAX_TAR_DEFAULTS,
    MAX_TAR_METADATA,
)
from smolpack.support.text import printable

BLOCK = 512

# With a read for each header, the GIL is released too briefly for another thread to ever get it.
_READ_AHEAD = 128 << 10
_END = bytes(BLOCK)
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s8s64x8s8s155s12x")
_POSIX_MAGIC = b"ustar\x0000"
_XATTR = b"SCHILY.xattr."
_HARD_LINK, _OLD_SPARSE = b"1", b"S"
_PAX, _GLOBAL, _LONG_NAME, _LONG_LINK, _LABEL = b"x", b"g", b"L", b"K", b"V"
_EXTENSIONS = (_PAX, _GLOBAL, _LONG_NAME, _LONG_LINK, _LABEL)
_FILE_TYPES = {
    **dict.fromkeys((b"0", b"\0", b"7", _OLD_SPARSE, _HARD_LINK), stat.S_IFREG),
    b"2": stat.S_IFLNK,
    b"3": stat.S_IFCHR,
    b"4": stat.S_IFBLK,
    b"5": stat.S_IFDIR,
    b"D": stat.S_IFDIR,
    b"6": stat.S_IFIFO,
}


class Entry(NamedTuple):
    name: bytes
    node: Node
    link_to: bytes | None = None  # the target of a hard link, whose own node is ignored


def is_tar(header: bytes) -> bool:
    try:
        return len(header) == BLOCK and (header == _END or _checksum_holds(header))
    except ValueError:
        return False


def scan(descriptor: int, start: int, end: int, what: str, *, whole: bool) -> Iterator[Entry]:
    """List the tar between `start` and `end`.

    Some writers omit the end marker. The marker is required unless `whole` says that another check,
    such as a digest, has shown the tar to be complete.
    """
    try:
        yield from _Scanner(descriptor, start, end).entries(whole)
    except ValueError as error:
        raise DamagedError(f"{what} is not a valid tar archive: {error}") from None


class _Scanner:
    def __init__(self, descriptor: int, start: int, end: int) -> None:
        self._descriptor = descriptor
        self._position = start
        self._end = end
        self._read, self._read_at = b"", start
        self._taken = 0  # header bytes read since the last entry

    def entries(self, whole: bool) -> Iterator[Entry]:
        defaults: dict[bytes, bytes] = {}
        records: dict[bytes, bytes] = {}
        header = b""
        while self._position < self._end and (header := self._take(BLOCK)) != _END:
            if not _checksum_holds(header):
                raise ValueError("a header's checksum is wrong")
            kind = header[156:157]
            if kind not in _EXTENSIONS:
                yield self._entry(header, defaults | records)
                records, self._taken = {}, 0
                continue
            data = self._take(_number(header[124:136]))
            if kind == _LONG_NAME:
                records[b"path"] = _text(data)
            elif kind == _LONG_LINK:
                records[b"linkpath"] = _text(data)
            elif kind == _GLOBAL:
                defaults |= _parse_pax(data)
                if sum(len(key) + len(value) for key, value in defaults.items()) > MAX_TAR_DEFAULTS:
                    raise ValueError(f"its global headers hold over {MAX_TAR_DEFAULTS} bytes")
            elif kind == _PAX:
                records |= _parse_pax(data)
        if records or not (whole or header == _END):
            raise ValueError("it is truncated")

    def _skip(self, size: int) -> int:
        """Skip `size` bytes, and return their starting offset."""
        start = self._position
        if not 0 <= size <= self._end - start:
            raise ValueError("it is truncated")
        self._position += size + -size % BLOCK
        return start

    def _take(self, size: int) -> bytes:
        self._taken += size
        if self._taken > MAX_TAR_METADATA:
            raise ValueError(f"an entry has over {MAX_TAR_METADATA} bytes of headers")
        start = self._skip(size)
        if start + size > self._read_at + len(self._read):
            wanted = min(max(size, _READ_AHEAD), self._end - start)
            self._read, self._read_at = os.pread(self._descriptor, wanted, start), start
        return self._read[start - self._read_at : start - self._read_at + size]

    def _entry(self, header: bytes, records: dict[bytes, bytes]) -> Entry:
        name, mode, uid, gid, size, mtime, _, kind, link, magic, major, minor, prefix = (
            _HEADER.unpack(header)
        )
        name = _text(name)
        if magic == _POSIX_MAGIC and prefix[0]:
            name = _text(prefix) + b"/" + name
        name = records.get(b"GNU.sparse.name") or records.get(b"path") or name
        if kind not in _FILE_TYPES:
            raise UnsupportedError(f"{printable(name)} has the unknown tar type {kind!r}")
        file_type = stat.S_IFDIR if kind in b"0\0" and name[-1:] == b"/" else _FILE_TYPES[kind]
        node = Node(
            file_type | _number(mode) & 0o7777,
            int(records.get(b"uid") or _number(uid)),
            int(records.get(b"gid") or _number(gid)),
            _parse_time(records[b"mtime"]) if records.get(b"mtime") else _number(mtime) * SECOND,
        )
        if names := [key for key in records if key.startswith(_XATTR)]:
            node.xattrs = {key.removeprefix(_XATTR): records[key] for key in names}
        link = records.get(b"linkpath") or _text(link)
        stored_size = int(records.get(b"size") or _number(size))

        if kind == _HARD_LINK:
            return Entry(name, node, link)
        if file_type == stat.S_IFREG:
            self._attach_data(node, header, records, stored_size)
        elif file_type == stat.S_IFLNK:
            node.mode |= 0o777
            node.size, node.content = len(link), InMemory(link)
        elif file_type in (stat.S_IFCHR, stat.S_IFBLK):
            node.device = (_number(major), _number(minor))
        elif kind == b"D":
            self._skip(stored_size)
        if problem := _what_linux_cannot_hold(node):
            raise BuildError(f"{printable(name)} has {problem}, which Linux does not allow")
        return Entry(name, node)

    def _attach_data(
        self, node: Node, header: bytes, records: dict[bytes, bytes], stored_size: int
    ) -> None:
        pairs: list[int] | None = None
        node.size = stored_size
        if header[156:157] == _OLD_SPARSE:
            node.size, pairs = _number(header[483:495]), self._old_sparse_map(header)
        elif records.get(b"GNU.sparse.major") == b"1":
            map_start = self._position
            node.size, pairs = int(records.get(b"GNU.sparse.realsize", b"")), self._sparse_map()
            stored_size -= self._position - map_start
        elif b"GNU.sparse.size" in records:
            node.size = int(records[b"GNU.sparse.size"])
            pairs = [int(each) for each in records.get(b"GNU.sparse.map", b"").split(b",") if each]
        node.content = InOpenFile(self._descriptor, self._skip(stored_size))
        if pairs is not None:
            node.content = Sparse(node.content, _sparse_runs(pairs, node.size, stored_size))

    def _old_sparse_map(self, header: bytes) -> list[int]:
        fields, continued = bytearray(header[386:482]), header[482]
        while continued:
            block = self._take(BLOCK)
            fields += block[:504]
            continued = block[504]
        used = [bytes(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at]]
        return list(map(_number, used))

    def _sparse_map(self) -> list[int]:
        text = bytearray(self._take(BLOCK))
        wanted, lines = 1 + 2 * int(text.partition(b"\n")[0]), text.count(b"\n")
        while lines < wanted:
            text += (block := self._take(BLOCK))
            lines += block.count(b"\n")
        return [int(line) for line in text.split(b"\n")[1:wanted]]


def _sparse_runs(pairs: list[int], size: int, stored_size: int) -> list[tuple[int, int, int]]:
    runs, end, stored = [], 0, 0
    for offset, length in zip(pairs[::2], pairs[1::2], strict=True):
        if offset < end or length < 0:
            raise ValueError("a sparse map is out of order")
        runs.append((offset, length, stored))
        end, stored = offset + length, stored + length
    if end > size or stored != stored_size:
        raise ValueError("a sparse map does not fit its file")
    return runs


def _what_linux_cannot_hold(node: Node) -> str | None:
    if not (0 <= node.uid <= MAX_OWNER and 0 <= node.gid <= MAX_OWNER):
        return f"the owner {node.uid}:{node.gid}"
    if node.size > MAX_PART or abs(node.mtime_ns) >= SECOND << 63:
        return "an impossible size or time"
    if not (0 <= node.device[0] < 1 << 12 and 0 <= node.device[1] < 1 << 20):
        return f"the device number {node.device}"
    if node.is_symlink and (not 0 < node.size <= MAX_LINK_TARGET or b"\0" in node.read()):
        return f"a link target that is empty, contains a NUL or is over {MAX_LINK_TARGET} bytes"
    if node.xattrs and any(
        len(name) > MAX_NAME or len(value) >> 16 for name, value in node.xattrs.items()
    ):
        return "an oversized extended attribute"
    return None


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] < 0x80:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    # GNU's binary forms.
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int.from_bytes(field, signed=True)


def _checksum_holds(header: bytes) -> bool:
    # Adler-32 seeded with 0 gives the exact sum of up to 256 bytes, and is far faster than sum().
    total = (zlib.adler32(header[:256], 0) & 0xFFFF) + (zlib.adler32(header[256:], 0) & 0xFFFF)
    field = header[148:156]
    expected = total - sum(field) + 8 * ord(" ")
    stated = _number(field)
    # Some old writers summed signed bytes.
    return stated == expected or stated == expected - 256 * sum(byte > 127 for byte in header)


def _parse_time(text: bytes) -> int:
    match = re.fullmatch(rb"(-?)([0-9]+)(?:\.([0-9]*))?", text)
    if not match:
        raise ValueError("a time is malformed")
    nanoseconds = int(match[2]) * SECOND + int((match[3] or b"").ljust(9, b"0")[:9])
    return -nanoseconds if match[1] else nanoseconds


def _parse_pax(data: bytes) -> dict[bytes, bytes]:
    records: dict[bytes, bytes] = {}
    sparse_map, position = [], 0
    while position < len(data):
        space = data.index(b" ", position)
        end = position + int(data[position:space])
        key, equals, value = data[space + 1 : end - 1].partition(b"=")
        if end <= space or not equals or data[end - 1 : end] != b"\n":
            raise ValueError("a PAX record is malformed")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # the oldest form repeats these
            sparse_map.append(value)
        records[key] = value
        position = end
    if sparse_map:
        records[b"GNU.sparse.map"] = b",".join(sparse_map)
    return records
