"""Read a part (a kernel, initramfs or disk) through its index. All readers use `Part`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.format.index import HOLE, Extent, Page, ReadChunk, decode_page
from smolpack.limits import MAX_EXTENTS


class Survey(NamedTuple):
    """The distinct pages and chunks of a part, in order of first use."""

    pages: list[bytes]
    chunks: dict[bytes, int]  # the size of each chunk, by name


class Part:
    """A read-only view of a part. `read_chunk` must verify each chunk against its name."""

    def __init__(self, root: Extent, read_chunk: ReadChunk) -> None:
        self.size = root.size
        self.root = root
        self._read_chunk = read_chunk
        self._pages: dict[bytes, Page] = {}

    def survey(self, prefetch: Callable[[Collection[bytes]], None] = lambda _: None) -> Survey:
        """Check the whole index, calling `prefetch` before reading each level's pages."""
        survey = Survey([], {})
        uses = Counter([self.root])
        level: int | None = None
        while uses:
            names = dict.fromkeys(extent.name for extent in uses)
            prefetch(names)
            survey.pages.extend(names)
            below: Counter[Extent] = Counter()
            entry_count = 0
            for extent, count in uses.items():
                page = self._page(extent, level)
                entry_count += count * len(page.extents)
                if entry_count > MAX_EXTENTS:
                    raise DamagedError(f"an index has more than {MAX_EXTENTS} entries")
                for child in page.extents:
                    if child.name != HOLE:
                        below[child] += count
            if page.level == 0:
                for size, name in below:
                    if survey.chunks.setdefault(name, size) != size:
                        raise DamagedError("an index gives one chunk two sizes")
                break
            uses, level = below, page.level - 1
        return survey

    def extents(self, start: int = 0, end: int | None = None) -> Iterator[tuple[int, Extent]]:
        """Yield each chunk that overlaps the range, with its offset. Holes are skipped."""
        return self._walk(self.root, None, 0, start, self.size if end is None else end)

    def read_extent(self, extent: Extent) -> bytes:
        chunk = self._read_chunk(extent.name)
        if len(chunk) != extent.size:
            raise DamagedError(
                f"chunk {extent.name.hex()[:12]} does not have the size listed in its index"
            )
        return chunk

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes at `offset`, or fewer at the end of the part."""
        end = min(offset + size, self.size)
        data = bytearray(max(end - offset, 0))
        for start, extent in self.extents(offset, end):
            piece = self.read_extent(extent)[max(offset - start, 0) : end - start]
            position = max(start - offset, 0)
            data[position : position + len(piece)] = piece
        return bytes(data)

    def _walk(
        self, parent: Extent, level: int | None, offset: int, start: int, end: int
    ) -> Iterator[tuple[int, Extent]]:
        page = self._page(parent, level)
        for extent in page.extents:
            if offset >= end:
                return
            if extent.name != HOLE and offset + extent.size > start:
                if page.level == 0:
                    yield offset, extent
                else:
                    yield from self._walk(extent, page.level - 1, offset, start, end)
            offset += extent.size

    def _page(self, extent: Extent, level: int | None) -> Page:
        page = self._pages.get(extent.name)
        if page is None:
            page = self._pages[extent.name] = decode_page(self._read_chunk(extent.name))
        if page.size != extent.size or level not in (None, page.level):
            raise DamagedError("an index page has the wrong size or level for its position")
        return page
