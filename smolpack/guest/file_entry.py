"""Types that describe files and search results, and utilities for path names."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from smolpack.errors import UsageError
from smolpack.fs.kinds import Kind

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class Entry(msgspec.Struct, frozen=True):
    """A file, folder or other entry in a filesystem.

    Attributes:
        name: The entry's name. Bytes that are not UTF-8 become surrogates, as in `os.listdir`.
        kind: "file", "folder", "symlink", or "special" for a device, FIFO or socket.
        size: The size in bytes.
        mode: The permission bits.
        uid: The owner's user id.
        gid: The group id.
        mtime_ns: The modification time, in nanoseconds since the Unix epoch.
        target: The target of a symlink, or None for other kinds.
    """

    name: str
    kind: Kind
    size: int
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    target: str | None = None


class Match(msgspec.Struct, frozen=True):
    """A line that `grep` matched.

    Attributes:
        path: The path of the file in the machine.
        line_number: The line's number, starting at 1.
        line: The text, without its line ending. A very long line is cut to the part near the match.
    """

    path: str
    line_number: int
    line: str


class Item(NamedTuple):
    """An entry in a tree. `names` is its path from the top, and is empty for the top itself."""

    names: tuple[str, ...]
    entry: Entry


def is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def to_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def to_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def path_text(path: AnyPath) -> str:
    name = os.fspath(path)
    text = to_text(name) if isinstance(name, bytes) else name
    if not text or "\0" in text:
        raise UsageError("the path is empty or contains a NUL character")
    return text


def path_texts(paths: "AnyPath | Sequence[AnyPath]") -> list[str]:
    return list(map(path_text, [paths] if isinstance(paths, str | bytes | os.PathLike) else paths))
