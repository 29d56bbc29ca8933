"""Encode, build and patch a part's index, which is a tree of pages that list its chunks."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from smolpack.errors import DamagedError, UnsupportedError
from smolpack.limits import MAX_CHUNK, MAX_EXTENTS, MAX_INDEX_LEVEL, MAX_PAGE_ENTRIES, MAX_PART

HOLE = bytes(32)

_MAGIC = b"SPIX"
_HEADER = struct.Struct("<4sI")
_ENTRY = struct.Struct("<Q32s")
# One name in 64 ends a page. The cut depends on the name and not on its position, so an insertion
# leaves the other pages unchanged.
_CUT_BELOW = 4

ReadChunk = Callable[[bytes], bytes]


class Extent(NamedTuple):
    """A range of a part. `name` is the name of a chunk or a lower page, or HOLE for zeros."""

    size: int
    name: bytes


Change = tuple[int, Extent]  # an offset, and the new extent at that offset


class Page(NamedTuple):
    level: int
    extents: tuple[Extent, ...]

    @property
    def size(self) -> int:
        return sum(extent.size for extent in self.extents)


def encode_page(page: Page) -> bytes:
    return _HEADER.pack(_MAGIC, page.level) + b"".join(_ENTRY.pack(*each) for each in page.extents)


def decode_page(data: bytes) -> Page:
    _count_entries(data)
    level = _HEADER.unpack_from(data)[1]
    page = Page(level, tuple(map(Extent._make, _ENTRY.iter_unpack(data[_HEADER.size :]))))
    _check_page(page)
    return page


def _count_entries(data: bytes) -> int:
    count, spare = divmod(len(data) - _HEADER.size, _ENTRY.size)
    if spare or not 1 <= count <= MAX_PAGE_ENTRIES or not data.startswith(_MAGIC):
        raise DamagedError("an index page is malformed")
    return count


def names_in_page(data: bytes) -> tuple[int, frozenset[bytes]]:
    """Return a page's level and the names in it, without holes. This is quicker than decoding."""
    _, level, *names = _names_format(_count_entries(data)).unpack(data)
    found = frozenset(names)
    return level, found - {HOLE} if HOLE in found else found


@cache
def _names_format(count: int) -> struct.Struct:
    return struct.Struct(_HEADER.format + "8x32s" * count)


def _check_page(page: Page) -> None:
    if page.level > MAX_INDEX_LEVEL:
        raise DamagedError(f"an index is more than {MAX_INDEX_LEVEL} levels deep")
    for size, name in page.extents:
        if not 0 < size <= (MAX_CHUNK if page.level == 0 and name != HOLE else MAX_PART):
            raise DamagedError(f"an index page has an entry of {size} bytes")


def build_index(extents: Iterable[Extent], store: Callable[[bytes], bytes]) -> Extent:
    """Store the index pages for a part's extents, and return the root with the part's size."""
    entries = merge_holes(extents)
    if not entries or len(entries) > MAX_EXTENTS or sum(each.size for each in entries) > MAX_PART:
        raise UnsupportedError(
            f"a part must have 1 to {MAX_PART} bytes, in at most {MAX_EXTENTS} chunks"
        )
    return build_levels(entries, 0, store)


def build_levels(entries: list[Extent], level: int, store: Callable[[bytes], bytes]) -> Extent:
    """Store the pages of `level` and of every level above it, and return the root."""
    while True:
        pages = [Page(level, run) for run in cut(entries)]
        for page in pages:
            _check_page(page)
        entries = [Extent(page.size, store(encode_page(page))) for page in pages]
        if len(entries) == 1:
            return entries[0]
        level += 1


def merge_holes(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for extent in extents:
        if extent.name == HOLE and merged and merged[-1].name == HOLE:
            merged[-1] = Extent(merged[-1].size + extent.size, HOLE)
        elif extent.size:
            merged.append(extent)
    return merged


def cut(entries: list[Extent]) -> Iterable[tuple[Extent, ...]]:
    run: list[Extent] = []
    for entry in entries:
        run.append(entry)
        if ends_a_page(run):
            yield tuple(run)
            run = []
    if run:
        yield tuple(run)


def ends_a_page(run: Sequence[Extent]) -> bool:
    # A page needs at least two entries, so that every level is smaller than the one below.
    name = run[-1].name
    return len(run) == MAX_PAGE_ENTRIES or (len(run) >= 2 and name[0] < _CUT_BELOW and name != HOLE)


class MisfitError(Exception):
    """The index cannot be patched, for example because a change covers part of an old chunk."""


def patch_index(
    root: Extent,
    size: int,
    changes: Iterable[Change],
    read_page: ReadChunk,
    store: Callable[[bytes], bytes],
) -> Extent:
    """Apply changes to an index, and return the new root.

    `changes` must be in order, and none may span two old extents. A larger `size` appends zeros.
    """
    waiting = deque(changes)
    leaves = list(_leaves(root, read_page))
    entries: list[Extent] = []
    uncut: list[Extent] = []
    offset = 0
    for leaf in leaves:
        end = offset + leaf.size
        grows = end == root.size < size
        if uncut or grows or (waiting and waiting[0][0] < end):
            extents = [*decode_page(read_page(leaf.name)).extents]
            extents += [Extent(size - end, HOLE)] * grows
            runs = list(cut(merge_holes([*uncut, *_changed(extents, offset, waiting)])))
            # Once a cut falls where it did before, the following pages are unchanged.
            uncut = [] if end == root.size or ends_a_page(runs[-1]) else list(runs.pop())
            pages = [Page(0, run) for run in runs]
            entries += [Extent(page.size, store(encode_page(page))) for page in pages]
        else:
            entries.append(leaf)
        offset = end
    return build_levels(entries, 1, store) if len(entries) > 1 else entries[0]


def _leaves(extent: Extent, read_page: ReadChunk) -> Iterator[Extent]:
    page = decode_page(read_page(extent.name))
    if any(page.level and each.name == HOLE for each in page.extents):
        raise MisfitError
    if page.level <= 1:
        yield from page.extents if page.level else [extent]
    else:
        for child in page.extents:
            yield from _leaves(child, read_page)


def _changed(extents: list[Extent], offset: int, waiting: deque[Change]) -> Iterator[Extent]:
    for old in extents:
        end = offset + old.size
        while waiting and waiting[0][0] < end:
            start, new = waiting.popleft()
            is_whole = (start, new.size) == (offset, old.size)
            if not is_whole and (old.name != HOLE or start + new.size > end):
                raise MisfitError
            yield Extent(start - offset, HOLE)
            yield new
            offset = start + new.size
        yield Extent(end - offset, old.name)
        offset = end
