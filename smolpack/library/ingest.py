"""Creates parts: splits bytes into chunks and stores them with their index, using all cores."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from smolpack.format.config import PartRef
from smolpack.format.index import HOLE, Extent, build_index
from smolpack.library.chunk_store import ChunkStore
from smolpack.limits import KIB, MIB
from smolpack.support.files import data_ranges, is_zero
from smolpack.support.report import Advance
from smolpack.support.threads import batches, map_ordered

DISK_CHUNK = 64 * KIB  # a qcow2 cluster, so that a changed cluster is one changed chunk
_KIT_CHUNK = 1 * MIB  # a kit is always read whole


class Span(NamedTuple):
    """One chunk that has not been read yet. With no `read`, it is the chunk `name`, or a hole."""

    size: int
    read: Callable[[], bytes] | None = None
    name: bytes = HOLE
    frame: bytes | None = None  # if the named chunk may not be in the library yet


def store_part(
    chunks: ChunkStore, spans: Iterable[Span], advance: Advance = lambda _: None
) -> PartRef:
    with chunks.writer() as writer:

        def store(job: list[Span]) -> list[Extent]:
            read = {at: span.read() for at, span in enumerate(job) if span.read}
            data = {at: chunk for at, chunk in read.items() if not is_zero(chunk)}
            names = dict(zip(data, writer.store(list(data.values())), strict=True))
            writer.add_missing({span.name: span.frame for span in job if span.frame})
            advance(sum(map(len, read.values())))
            return [Extent(span.size, names.get(at, span.name)) for at, span in enumerate(job)]

        done = map_ordered(store, batches(spans, lambda span: span.size, 2 * MIB))
        extents = (extent for some in done for extent in some)
        return PartRef.of(build_index(extents, lambda page: writer.store([page])[0]))


def kit_spans(data: bytes) -> Iterator[Span]:
    for start in range(0, len(data), _KIT_CHUNK):
        piece = memoryview(data)[start : start + _KIT_CHUNK]
        yield Span(len(piece), piece.tobytes)


def disk_spans(descriptor: int, size: int, read: Callable[[int, int], bytes]) -> Iterator[Span]:
    """Split a sparse file into fixed-size chunks, without reading its holes."""
    position = 0
    for start, end in data_ranges(descriptor):
        start = max(start - start % DISK_CHUNK, position)
        yield Span(start - position)
        position = start
        while position < end:
            yield Span(DISK_CHUNK, partial(read, position, DISK_CHUNK))
            position += DISK_CHUNK
    yield Span(size - position)
