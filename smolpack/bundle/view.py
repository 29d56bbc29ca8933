"""Reads a bundle's files as its guest would see them, fetching only the chunks that are needed."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UsageError
from smolpack.format.config import Config
from smolpack.format.index import Extent
from smolpack.format.part import Part
from smolpack.fs.content import Sparse
from smolpack.fs.erofs_read import Erofs
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.inode_read import BLOCK, Inode, Range
from smolpack.fs.overlay import WORKSPACE, File, View
from smolpack.limits import MIB
from smolpack.support.threads import batches

BATCH = 32 * MIB  # enough to keep several connections busy
_CACHED_CHUNKS = 16
_CACHED_BLOCKS = 2048


class PartDisk:
    def __init__(self, bundle: OpenedBundle, name: str, instead: Part | None = None) -> None:
        """`instead` is a machine's own version of the part."""
        self._bundle = bundle
        self.is_local = instead is not None or bundle.library.has_whole(bundle.id)
        read_chunk = lru_cache(_CACHED_CHUNKS)(self._read_chunk)
        self.part = instead or Part(bundle.config.parts[name].root, read_chunk)
        self.root, self.size = self.part.root, self.part.size
        self._block = lru_cache(_CACHED_BLOCKS)(lambda at: self.part.read(at * BLOCK, BLOCK))

    def read(self, offset: int, size: int) -> bytes:
        number, start = divmod(offset, BLOCK)
        if size and start + size <= BLOCK:  # metadata, which is read again and again
            return self._block(number)[start : start + size]
        return self.part.read(offset, size) if size else b""

    def prefetch(self, ranges: Iterable[Range]) -> None:
        if not self.is_local:
            self.fetch(
                extent
                for start, size in ranges
                for _, extent in self.part.extents(start, start + size)
            )

    def fetch(self, extents: Iterable[Extent]) -> None:
        library = self._bundle.library
        for batch in batches(
            () if self.is_local else extents, lambda each: max(each.size, BLOCK), 4 * BATCH
        ):
            names = {extent.name for extent in batch}
            if absent := names - library.chunks.frame_sizes(names).keys():
                with library.in_use():
                    self._bundle.fetch_chunks(absent)

    def _read_chunk(self, name: bytes) -> bytes:
        library = self._bundle.library
        chunk = library.chunks.read(name)
        if chunk is None:
            with library.in_use():
                self._bundle.fetch_chunks([name])
                chunk = library.chunks.read(name)
        if chunk is None:
            raise self._bundle.damaged()
        return chunk


class Piece(NamedTuple):
    """A contiguous range of a file that is stored in one chunk."""

    offset: int  # in the file
    size: int
    disk: PartDisk
    chunk: Extent
    start: int  # in the chunk

    def read(self) -> bytes:
        return self.disk.part.read_extent(self.chunk)[self.start : self.start + self.size]

    def cut(self, offset: int, end: int) -> "Piece":
        start = self.start + offset - self.offset
        return Piece(offset, end - offset, self.disk, self.chunk, start)


def pieces_of(content: Sparse, begin: int = 0, end: int = 1 << 63) -> Iterator[Piece]:
    """Yield a file's pieces in order, reading only the index. Gaps between pieces are zeros."""
    disk = content.stored
    for offset, size, address in content.runs:
        assert isinstance(disk, PartDisk)
        shift = address - offset
        first, last = max(offset, begin) + shift, min(offset + size, end) + shift
        for at, chunk in disk.part.extents(first, last) if first < last else ():
            start, stop = max(at, first), min(at + chunk.size, last)
            yield Piece(start - shift, stop - start, disk, chunk, start - at)


def fetch_pieces(pieces: Iterable[Piece]) -> None:
    by_disk: dict[PartDisk, set[Extent]] = {}
    for piece in pieces:
        by_disk.setdefault(piece.disk, set()).add(piece.chunk)
    for disk, chunks in by_disk.items():
        disk.fetch(chunks)


def read_sparsely(content: Sparse, begin: int, end: int) -> Iterator[bytes | int]:
    """Yield the bytes of a range. An integer stands for that many zeros."""
    position = begin
    for batch in batches(pieces_of(content, begin, end), lambda each: max(each.size, BLOCK), BATCH):
        fetch_pieces(batch)
        for piece in batch:
            if piece.offset > position:
                yield piece.offset - position
            yield piece.read()
            position = piece.offset + piece.size
    if end > position:
        yield end - position


def open_view(
    bundle: OpenedBundle, *, image_only: bool = False, instead: Mapping[str, Part] | None = None
) -> View:
    """Open the bundle's merged filesystem.

    `image_only` ignores the delta and the workspace, and `instead` replaces them with a machine's.
    """

    def top_of(part: str, name: bytes) -> Inode | None:
        own = instead.get(part) if instead else None
        if image_only or not (own or part in bundle.config.parts):
            return None
        filesystem = Ext4(PartDisk(bundle, part, own), part)
        top = filesystem.root.child(name)
        if top is None or not top.is_folder:
            raise filesystem.damaged(f"it has no folder {name.decode()}")
        return top

    lower = Erofs(PartDisk(bundle, "rootfs"), "rootfs").root
    return View(lower, top_of("delta", b"upper"), lambda: top_of("workspace", WORKSPACE))


def beside_workspace(bundle: OpenedBundle, name: bytes) -> File | None:
    """Return an entry in the root of the workspace disk, which the merged view does not show."""
    if "workspace" not in bundle.config.parts:
        return None
    return disk_root(Ext4(PartDisk(bundle, "workspace"), "workspace")).child(name)


def disk_root(filesystem: Ext4) -> File:
    view = View(filesystem.root, None, lambda: None)
    view.mounts.clear()
    return view.root


class _Configured(Protocol):
    config: Config


def absolute(bundle: _Configured, path: str) -> bytes:
    """Make a guest path absolute. A relative path starts at the workdir, as in a machine."""
    whole = posixpath.join("/", bundle.config.settings.workdir or "", path)
    try:
        return whole.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise UsageError(f"{whole!a} is not a valid path") from None
