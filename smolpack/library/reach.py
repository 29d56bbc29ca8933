"""Finds the chunks that bundles need, reading each index page once however many share it."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.format.config import PartRef
from smolpack.format.index import names_in_page
from smolpack.format.packs import expand
from smolpack.library.library import Library
from smolpack.support.threads import batches

_PAGES_AT_ONCE, _BUNDLES_AT_ONCE = 4096, 256

_NO_NAMES = frozenset[bytes]()

_GainedAndLost = tuple[list[frozenset[bytes]], list[frozenset[bytes]]]


class _Page(NamedTuple):
    level: int
    names: frozenset[bytes]


def _read_pages(
    library: Library, roots: Iterable[bytes], known: Collection[bytes]
) -> Iterator[tuple[bytes, _Page | None]]:
    """Yield each page below the roots, except below those that are `known`. None means damage."""
    seen, level = set[bytes](), set(roots)
    while wanted := [name for name in level if name not in known and name not in seen]:
        seen.update(wanted)
        level = set()
        for some in batches(wanted, lambda _: 1, _PAGES_AT_ONCE):
            frames = library.chunks.frames(some)
            for name in some:
                page = None
                with suppress(DamagedError):
                    page = _Page(*names_in_page(expand(name, frames.get(name, b""))))
                    level.update(page.names if page.level else ())
                yield name, page


def chunk_names(library: Library, *parts: PartRef) -> set[bytes]:
    """Return the names of the parts' chunks and pages. Raise DamagedError for a missing page."""
    names = {part.root.name for part in parts}
    for _, page in _read_pages(library, list(names), ()):
        if page is None:
            raise DamagedError("an index page is missing or malformed")
        names |= page.names
    return names


def stored_sizes(library: Library, bundles: Sequence[Collection[PartRef]]) -> Iterator[int]:
    """Yield the compressed size of each bundle's distinct chunks, or 0 if its index is damaged.

    Each costs only its difference from the bundle before it.
    """
    tally = _Tally(library)
    for some in batches(bundles, lambda _: 1, _BUNDLES_AT_ONCE):
        roots = [frozenset(part.root.name for part in parts) for parts in some]
        tally.load(itertools.chain(*roots))
        steps = list(map(tally.move_to, roots))
        sizes = library.chunks.frame_sizes({name for step, _ in steps for name in step})
        for step, is_whole in steps:
            tally.size += sum(sizes.get(name, 0) * sign for name, sign in step.items())
            yield tally.size if is_whole else 0


class _Tally:
    """Counts the references to each page and chunk of one bundle at a time."""

    def __init__(self, library: Library) -> None:
        self.size = 0
        self._library, self._roots = library, frozenset[bytes]()
        self._pages: dict[bytes, _Page | None] = {}
        self._damaged: list[bytes] = []
        self._page_uses, self._uses = dict[bytes, int](), dict[bytes, int]()

    def load(self, roots: Iterable[bytes]) -> None:
        self._pages = {name: self._pages[name] for name in self._page_uses}
        self._pages |= dict(_read_pages(self._library, roots, self._pages))
        self._damaged = [name for name, page in self._pages.items() if page is None]

    def move_to(self, roots: frozenset[bytes]) -> tuple[dict[bytes, int], bool]:
        """Return 1 for each name that is gained and -1 for each lost, and whether it is whole."""
        step = dict[bytes, int]()
        pages = _difference([roots], [self._roots])
        chunks: _GainedAndLost = [], []
        while pages:
            _count(self._uses, pages, step)
            gained_or_lost = dict[bytes, int]()
            _count(self._page_uses, pages, gained_or_lost)
            below: _GainedAndLost = [], []
            for name, sign in gained_or_lost.items():
                if page := self._pages[name]:
                    (below if page.level else chunks)[sign < 0].append(page.names)
            pages = _difference(*below)
        _count(self._uses, _difference(*chunks), step)
        self._roots = roots
        return step, not any(name in self._page_uses for name in self._damaged)


def _difference(gained: list[frozenset[bytes]], lost: list[frozenset[bytes]]) -> dict[bytes, int]:
    """Return the change in the references to each name.

    A new page usually replaces one with almost the same names, so those cancel out first.
    """
    changes: dict[bytes, int] = {}
    if len(gained) > 1 or len(lost) > 1:
        gained, lost = sorted(gained, key=_likeness), sorted(lost, key=_likeness)
    for new, old in itertools.zip_longest(gained, lost, fillvalue=_NO_NAMES):
        for name in new - old:
            changes[name] = changes.get(name, 0) + 1
        for name in old - new:
            changes[name] = changes.get(name, 0) - 1
    return changes


def _likeness(names: frozenset[bytes]) -> bytes:
    """Similar sets usually start with the same name. A wrong pairing costs only time."""
    return next(iter(names), b"")


def _count(uses: dict[bytes, int], changes: dict[bytes, int], step: dict[bytes, int]) -> None:
    """Apply the changes, and note in `step` which names come into use or go out of it."""
    for name, change in changes.items():
        before = uses.pop(name, 0)
        if before + change:
            uses[name] = before + change
        if change and not (before and before + change):
            step[name] = step.get(name, 0) + (1 if change > 0 else -1)
