"""Makes parts: cuts bytes into chunks, and stores them with their index, on all cores."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from smolpack.bundle.chunk_store import ChunkStore
from smolpack.bundle.config import PartRef
from smolpack.chunks.index import HOLE, Extent, build_index
from smolpack.limits import KIB, MIB
from smolpack.support.files import data_ranges, is_zero
from smolpack.support.parallel import batches, map_ordered
from smolpack.support.report import Advance

DISK_CHUNK = 64 * KIB  # a qcow2 cluster, so that a changed cluster is one changed chunk
_KIT_CHUNK = 1 * MIB  # a kit is always read whole


class Span(NamedTuple):
    """One chunk, not yet read. With no way to read it, it is a hole, of any size."""

    size: int
    read: Callable[[], bytes] | None = None


def store_part(
    chunks: ChunkStore, spans: Iterable[Span], advance: Advance = lambda _: None
) -> PartRef:
    with chunks.writer() as writer:

        def store(span: Span) -> Extent:
            if span.read is None:
                return Extent(span.size, HOLE)
            chunk = span.read()
            advance(span.size)
            return Extent(span.size, HOLE if is_zero(chunk) else writer.store(chunk))

        jobs = batches(spans, lambda span: span.size, 2 * MIB)
        done = map_ordered(lambda job: [store(span) for span in job], jobs)
        return PartRef.of(build_index((each for some in done for each in some), writer.store))


def kit_spans(data: bytes) -> Iterator[Span]:
    for start in range(0, len(data), _KIT_CHUNK):
        end = min(start + _KIT_CHUNK, len(data))
        yield Span(end - start, partial(data.__getitem__, slice(start, end)))


def disk_spans(descriptor: int, size: int, read: Callable[[int, int], bytes]) -> Iterator[Span]:
    """Fixed chunks of a sparse file. Its holes are never read."""
    position = 0
    for start, end in data_ranges(descriptor):
        start = max(start - start % DISK_CHUNK, position)
        yield Span(start - position)
        position = start
        while position < end:
            yield Span(DISK_CHUNK, partial(read, position, DISK_CHUNK))
            position += DISK_CHUNK
    yield Span(size - position)
