"""Read a part (a kernel, initramfs or disk) through its index. All readers use `Part`."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.format.index import HOLE, Extent, Page, ReadChunk, decode_page
from smolpack.limits import MAX_EXTENTS

Prefetch = Callable[[Collection[bytes]], None]

_DATA = -1  # the level below the lowest pages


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

    def survey(self, prefetch: Prefetch = lambda _: None, known: Container[bytes] = ()) -> Survey:
        """Check the whole index, except below the `known` pages."""
        (survey,) = survey_together([self], prefetch, known)
        return survey

    def _survey_levels(self, survey: Survey, known: Container[bytes]) -> Iterator[Iterable[bytes]]:
        """Fill in the survey, yielding the names of each level's pages before reading them."""
        uses = Counter([self.root])
        level: int | None = None
        while names := dict.fromkeys(each.name for each in uses if each.name not in known):
            yield names
            survey.pages.extend(names)
            below: Counter[Extent] = Counter()
            entry_count = 0
            for extent, count in ((each, uses[each]) for each in uses if each.name in names):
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
                return
            uses, level = below, page.level - 1

    def differences(self, other: "Part") -> Iterator[tuple[int, int]]:
        """Yield the offset and size of each range that may differ, in order.

        A page that both parts have at the same offset is not read.
        """
        if self.size != other.size:
            yield 0, max(self.size, other.size)
            return
        parts, position = (self, other), 0
        # Each entry has the level of the page that it names, None for the root, or _DATA.
        stacks: list[list[tuple[Extent, int | None]]] = [[(each.root, None)] for each in parts]
        for _ in range(4 * MAX_EXTENTS):
            if not stacks[0]:
                return
            tops = [stack[-1] for stack in stacks]
            pages = [side for side in (0, 1) if tops[side][1] != _DATA]
            is_same = tops[0][0] == tops[1][0] and len(pages) != 1
            if pages and not is_same:
                side = max(pages, key=lambda each: (tops[each][0].size, tops[each][1] or 0))
                page = parts[side]._page(*stacks[side].pop())
                below = (page.level - 1 if each.name != HOLE else _DATA for each in page.extents)
                stacks[side] += reversed([*zip(page.extents, below, strict=True)])
                continue
            size = min(extent.size for extent, _ in tops)
            if not is_same and any(extent.name != HOLE for extent, _ in tops):
                yield position, size
            position += size
            for side, stack in enumerate(stacks):
                (left, name), _ = stack.pop()
                if left > size:  # the rest of a chunk equals nothing
                    stack.append(
                        (Extent(left - size, name if name == HOLE else b"%d" % side), _DATA)
                    )
        raise DamagedError(f"an index has more than {MAX_EXTENTS} entries")

    def changes_since(self) -> "tuple[Part, list[tuple[int, int]]] | None":
        """Return a part that has an index, and the ranges in which this one may differ from it."""
        return self, []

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


def survey_together(
    parts: Sequence[Part], prefetch: Prefetch, known: Container[bytes] = ()
) -> list[Survey]:
    """Survey parts side by side, calling `prefetch` once before each round of pages is read."""
    surveys = [Survey([], {}) for _ in parts]
    levels = (part._survey_levels(each, known) for part, each in zip(parts, surveys, strict=True))
    for names in itertools.zip_longest(*levels, fillvalue=()):
        prefetch(dict.fromkeys(itertools.chain(*names)))
    return surveys
