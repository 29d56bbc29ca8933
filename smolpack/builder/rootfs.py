"""Stores a tree as a rootfs part, and reads one back. Unchanged chunks are reused unread."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate

from smolpack.builder.lookahead import take_packed
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import PartDisk, fetch_pieces, pieces_of
from smolpack.format.config import PartRef
from smolpack.format.index import Extent
from smolpack.fs import erofs
from smolpack.fs.content import Sparse
from smolpack.fs.erofs_read import Erofs
from smolpack.fs.tree import Node, walk
from smolpack.fs.upper_tree import read_tree
from smolpack.library.ingest import Span, store_part
from smolpack.library.library import Library
from smolpack.limits import MIB
from smolpack.support import report
from smolpack.support.files import is_zero, write_at
from smolpack.support.threads import batches, map_ordered


class SparseDisk(PartDisk):
    """A part that tells `data_between` where its holes are."""

    def data_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for offset, chunk in self.part.extents(start, end):
            yield max(offset, start), min(offset + chunk.size, end)


class _Rootfs(SparseDisk):
    def __init__(self, bundle: OpenedBundle, name: str) -> None:
        super().__init__(bundle, name)
        self.bundle = bundle

    @cached_property
    def chunks(self) -> dict[int, Extent]:
        return dict(self.part.extents())


_Same = tuple[_Rootfs, Extent]  # a stored chunk that equals a cut


def read(bundle: OpenedBundle, name: str = "rootfs") -> Node:
    """Read a rootfs part's names and attributes. Its files' contents are fetched when needed."""
    bundle.survey(name)
    return read_tree(Erofs(_Rootfs(bundle, name), name).root)


def store(library: Library, root: Node, leave_remote: OpenedBundle | None = None) -> PartRef:
    """Store a tree. Reused chunks of the bundle `leave_remote` are not fetched."""
    image = erofs.Image(root)
    cuts = _with_chunks(image, leave_remote)
    spans = [Span(cut.size, name=same[1].name) if same else _span_of(cut) for cut, same in cuts]
    total = sum(each.size for each in spans if each.read)
    with report.progress("Packing the rootfs", total) as advance:
        return store_part(library.chunks, spans, advance)


def _span_of(cut: erofs.Cut) -> Span:
    if packed := take_packed(cut):
        return Span(cut.size, None, *packed)
    return Span(cut.size, None if cut.hole else cut.read)


def write(root: Node, descriptor: int) -> int:
    """Write a tree's rootfs to a file, and return its size."""
    image = erofs.Image(root)
    cuts = _with_chunks(image)
    offsets = accumulate((cut.size for cut, _ in cuts), initial=0)
    placed = [(at, cut, same) for (cut, same), at in zip(cuts, offsets, strict=False) if cut.pieces]

    def contents(job: list[tuple[int, erofs.Cut, _Same | None]]) -> list[tuple[int, bytes]]:
        return [
            (at, same[0].part.read_extent(same[1]) if same else cut.read()) for at, cut, same in job
        ]

    for done in map_ordered(contents, batches(placed, lambda each: each[1].size, 2 * MIB)):
        for offset, data in done:
            if not is_zero(data):
                write_at(descriptor, data, offset)
    os.ftruncate(descriptor, image.size)
    return image.size


def prefetch(top: Node) -> None:
    """Fetch a tree's remote contents together, instead of a chunk at a time."""
    _fetch(erofs.Piece(node.content, 0, node.size) for _, node, _ in walk(top))


def _fetch(pieces: Iterable[erofs.Piece]) -> None:
    fetch_pieces(
        each
        for content, offset, size in pieces
        if isinstance(content, Sparse)
        and isinstance(content.stored, PartDisk)
        and not content.stored.is_local
        for each in pieces_of(content, offset, offset + size)
    )


def _with_chunks(
    image: erofs.Image, leave_remote: OpenedBundle | None = None
) -> list[tuple[erofs.Cut, _Same | None]]:
    """Pair each cut with the stored chunk that equals it, and fetch what will be needed."""
    cuts = [(cut, None if cut.hole else _same_chunk(cut)) for cut in image.cuts()]

    def needed() -> Iterator[erofs.Piece]:
        for cut, same in cuts:
            yield from () if same and same[0].bundle is leave_remote else cut.pieces

    _fetch(needed())
    return cuts


def _same_chunk(cut: erofs.Cut) -> _Same | None:
    """Find a stored chunk that holds exactly these pieces, in this order."""
    places = []
    for content, offset, size in cut.pieces:
        if not (isinstance(content, Sparse) and isinstance(content.stored, _Rootfs)):
            return None
        ((_, _, address),) = content.runs
        places.append((content.stored, address + offset, size + -size % erofs.BLOCK))
    disk, start, _ = places[0]
    end = start
    for other, address, size in places:
        if other is not disk or address != end:
            return None
        end += size
    chunk = disk.chunks.get(start)
    return (disk, chunk) if chunk and chunk.size == end - start else None
