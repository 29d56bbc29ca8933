"""Computes the version of a file, and says which paths of a volume are synced."""

import hashlib
import posixpath
import re
import struct
from collections.abc import Iterable, Iterator

from msgspec import Struct

from smolpack.guest.file_entry import Entry, to_bytes
from smolpack.library.library import Library
from smolpack.limits import MAX_GIT_INDEX
from smolpack.machine.host_paths import is_within
from smolpack.machine.setup import Mount
from smolpack.machine.sync.merge import FOLDER, Listing, ancestors

DRAFT = ".smolpack-sync.partial"

# Our own temporary files, and git's locks, which would block git on the side that received them.
_TRANSIENT = re.compile(
    rf"(?:.*/)?(?:{re.escape(DRAFT)}|\.smolpack-[0-9a-f]{{16}}|\.git/.*\.lock)", re.DOTALL
)
_INDEX_HEADER = struct.Struct(">4sII")
_INDEX_TIMES, _INDEX_STAT, _EXTENDED = 24, 40, 0x40


class Base(Struct, frozen=True):
    """What the host's folder and the machine's copy last had in common.

    `stamps` has the inode number, size and times that a file of the copy had at that version. A
    file with the same stamp is not read again.
    """

    versions: Listing = {}
    stamps: dict[str, str] = {}


class Scope:
    """The paths of a volume that are synced: all but those on which something else is mounted."""

    def __init__(self, library: Library, mount: Mount, guest_paths: Iterable[str]) -> None:
        inner = [(each, mount.guest) for each in guest_paths]
        inner.append((str(library.home.resolve()), mount.host))
        self.holes = {
            posixpath.relpath(path, top)
            for path, top in inner
            if path != top and is_within(path, top)
        }

    def skips(self, path: str) -> bool:
        """Return whether to skip a path whose folder is synced."""
        return path in self.holes or _TRANSIENT.fullmatch(path) is not None

    def of(self, listing: Listing) -> Listing:
        if not self.holes:
            return listing
        return {
            path: version
            for path, version in listing.items()
            if path not in self.holes and self.holes.isdisjoint(ancestors(path))
        }


class Hasher:
    """Computes a version from a file's content and executable bit, or a symlink's target."""

    def __init__(self, path: str, entry: Entry) -> None:
        is_executable = entry.kind == "file" and bool(entry.mode & 0o100)
        self._is_folder = entry.kind == "folder"
        self._digest = hashlib.sha256(to_bytes(f"{is_executable} {entry.target or ''}\0"))
        *folders, name = path.split("/")
        self._index = bytearray() if name == "index" and ".git" in folders else None

    def passing(self, blocks: Iterable[bytes]) -> Iterator[bytes]:
        for block in blocks:
            if self._index is None:
                self._digest.update(block)
            else:
                self._index += block
                if len(self._index) > MAX_GIT_INDEX:
                    self._digest.update(self._index)
                    self._index = None
            yield block

    def version(self) -> str:
        digest = self._digest.copy()
        if self._index:
            digest.update(staged_in_index(bytes(self._index)) or self._index)
        return FOLDER if self._is_folder else digest.hexdigest()[:32]


def version_of(path: str, entry: Entry, blocks: Iterable[bytes]) -> str:
    hasher = Hasher(path, entry)
    for _ in hasher.passing(blocks if entry.kind == "file" else ()):
        pass
    return hasher.version()


def staged_in_index(data: bytes) -> bytes | None:
    """Return what a git index says is staged, or None if it is not a complete index.

    `git status` rewrites the rest, which caches the inode numbers and times of one side's files.
    """
    for algorithm in (hashlib.sha1, hashlib.sha256):
        size = algorithm().digest_size
        if data[-size:] in (algorithm(data[:-size]).digest(), bytes(size)):
            try:
                return b"staged\0" + b"".join(_staged_pieces(data[:-size], size))
            except (ValueError, IndexError, struct.error):
                continue
    return None


def _staged_pieces(data: bytes, id_size: int) -> Iterator[bytes]:
    signature, version, count = _INDEX_HEADER.unpack_from(data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    at = _INDEX_HEADER.size
    for _ in range(count):
        flags = at + _INDEX_STAT + id_size
        name = flags + (4 if data[flags] & _EXTENDED else 2)
        if version == 4:  # a variable-length number comes before the name
            while data[name] & 0x80:
                name += 1
            name += 1
        end = data.index(b"\0", name) + 1
        yield data[at + _INDEX_TIMES : at + _INDEX_TIMES + 4] + data[at + _INDEX_STAT : end]
        at = end if version == 4 else end + (at - end) % 8
    while at < len(data):
        extension, size = struct.unpack_from(">4sI", data, at)
        if not extension[:1].isupper():  # git can ignore the others
            yield data[at : at + 8 + size]
        at += 8 + size
    if at != len(data):
        raise ValueError
