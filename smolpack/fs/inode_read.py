"""Base classes for the EROFS and ext4 readers. Everything that they read is untrusted."""

import stat
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

from smolpack.errors import DamagedError, UnsupportedError
from smolpack.fs.content import Sparse
from smolpack.limits import (
    MAX_FILE_EXTENTS,
    MAX_FILES,
    MAX_FOLDER,
    MAX_LINK_TARGET,
    MAX_METADATA_BLOCKS,
    MAX_NAME,
    MAX_PART,
)

BLOCK = 4096
_CACHED_INODES = 4096  # so that a folder shared by many paths is decoded once
_FEW_NAMES = 16  # looking these up one by one is quicker than reading a large folder

_TYPES = {
    *(stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK),
    *(stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK),
}

Range = tuple[int, int]  # offset and size
DataRun = tuple[int, int, int]  # offset in the file, size, offset on the disk


class Disk(Protocol):
    size: int

    def read(self, offset: int, size: int) -> bytes:
        """Read a range, which must be within the disk."""

    def prefetch(self, ranges: Iterable[Range]) -> None:
        """Announce ranges that will be read soon, so that a remote disk can batch them."""


class Status(NamedTuple):
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int = 0
    device: tuple[int, int] = (0, 0)


class Filesystem(ABC):
    def __init__(self, disk: Disk, label: str) -> None:
        self.disk = disk
        self.label = label
        self.inode = lru_cache(_CACHED_INODES)(self._read_inode)
        self._owners: dict[Hashable, Hashable] = {}
        self._claimed: Counter[str] = Counter()
        self._folders_read: set[int] = set()
        self._names_read = 0

    @abstractmethod
    def locate(self, number: int) -> int:
        """Return an inode's offset on the disk."""

    @abstractmethod
    def _read_inode(self, number: int) -> "Inode": ...

    def read(self, offset: int, size: int) -> bytes:
        self.check_range(offset, size)
        return self.disk.read(offset, size)

    def check_range(self, offset: int, size: int) -> None:
        if offset + size > self.disk.size:
            raise self.damaged("an offset points outside the disk")

    def claim(self, what: str, number: int, owner: Hashable) -> None:
        """Record the only owner of a folder or metadata block, so no walk can loop or multiply."""
        self._claimed[what] += (what, number) not in self._owners
        if self._claimed[what] > self._claimed["folder"] + MAX_METADATA_BLOCKS:
            raise self.damaged("it has more metadata than any real disk")
        if self._owners.setdefault((what, number), owner) != owner:
            raise self.damaged(f"a {what} is used twice, or is part of a loop")

    def count_names(self, folder: int, count: int) -> None:
        """Limit the total number of names read.

        Folders stay cached, and symlinks can lead a single path through thousands of folders.
        """
        if folder not in self._folders_read:
            self._folders_read.add(folder)
            self._names_read += count
        if self._names_read > MAX_FILES:
            raise UnsupportedError(f"the bundle's {self.label} has more than {MAX_FILES} files")

    def open_root(self, number: int) -> "Inode":
        root = self.inode(number)
        if not root.is_folder:
            raise self.damaged("its root is not a folder")
        self.claim("folder", number, None)
        return root

    def damaged(self, problem: str) -> DamagedError:
        return DamagedError(f"the bundle's {self.label} is damaged: {problem}")


class Inode(ABC):
    def __init__(self, filesystem: Filesystem, number: int, status: Status, links: int) -> None:
        self.filesystem = filesystem
        self.number = number
        self.links = links
        self.status = status
        kind = stat.S_IFMT(status.mode)
        self.is_folder = kind == stat.S_IFDIR
        limit = MAX_FOLDER if self.is_folder else MAX_LINK_TARGET if kind == stat.S_IFLNK else None
        if kind not in _TYPES or status.size > (limit or MAX_PART):
            raise filesystem.damaged(f"inode {number} has an impossible type or size")

    @abstractmethod
    def xattrs(self) -> dict[bytes, bytes]: ...

    @abstractmethod
    def _runs(self) -> Iterable[DataRun]: ...

    @abstractmethod
    def entries_in(self, block: bytes) -> Iterable[tuple[bytes, int]]: ...

    @cached_property
    def content(self) -> Sparse:
        """The file's data. Its runs are in order, and within both the file and the disk."""
        runs: list[DataRun] = []
        end = stored = 0
        for offset, size, start in self._runs():
            self.filesystem.check_range(start, size)
            stored += size
            if offset < end or stored > self.filesystem.disk.size:
                raise self.filesystem.damaged(f"the blocks of inode {self.number} overlap")
            if len(runs) == MAX_FILE_EXTENTS:
                raise self.filesystem.damaged(f"inode {self.number} has too many extents")
            end = offset + size
            if size and offset < self.status.size:
                runs.append((offset, min(size, self.status.size - offset), start))
        return Sparse(self.filesystem.disk, runs)

    def ranges(self) -> list[Range]:
        return [(start, size) for _, size, start in self.content.runs]

    def target(self) -> bytes:
        target = self.content.read(0, self.status.size)
        if not target or b"\0" in target:
            raise self.filesystem.damaged(f"symlink {self.number} has an invalid target")
        return target

    @cached_property
    def entries(self) -> Mapping[bytes, int]:
        """A folder's inode numbers, by name."""
        filesystem, entries = self.filesystem, dict[bytes, int]()
        for block in self.folder_blocks():
            for name, number in self.entries_in(block):
                if name in entries or not _is_name(name) or len(entries) > MAX_FILES:
                    raise filesystem.damaged(f"folder {self.number} has a bad or repeated name")
                entries[name] = number
        entries = {name: number for name, number in entries.items() if name not in (b".", b"..")}
        filesystem.count_names(self.number, len(entries))
        return entries

    def folder_addresses(self) -> Iterator[int]:
        return (start + at for _, size, start in self.content.runs for at in range(0, size, BLOCK))

    def folder_blocks(self, but: Collection[int] = ()) -> Iterator[bytes]:
        """Yield a folder's blocks, except those at the addresses in `but`."""
        filesystem = self.filesystem
        wanted = ((each, 1) for each in self.folder_addresses() if each not in but)
        filesystem.disk.prefetch(wanted if but else self.ranges())
        for offset, size, start in self.content.runs:
            for at in range(0, size, BLOCK):
                filesystem.claim("folder's block", start + at, (self.number, offset + at))
                if start + at not in but:
                    yield filesystem.read(start + at, min(BLOCK, size - at))

    def find(self, name: bytes) -> int | None:
        return self.entries.get(name)

    def child(self, name: bytes) -> "Inode | None":
        number = self.find(name)
        if number is None:
            return None
        child = self.filesystem.inode(number)
        if child.is_folder:
            self.filesystem.claim("folder", number, (self.number, name))
        return child

    def prefetch_children(self, names: Collection[bytes]) -> None:
        find = self.find if len(names) <= _FEW_NAMES else self.entries.get
        numbers = [number for number in map(find, names) if number is not None]
        self.filesystem.disk.prefetch((self.filesystem.locate(each), 1) for each in numbers)


def decode_device(number: int) -> tuple[int, int]:
    return number >> 8 & 0xFFF, number & 0xFF | number >> 12 & ~0xFF


def _is_name(name: bytes) -> bool:
    return 0 < len(name) <= MAX_NAME and b"/" not in name and b"\0" not in name
