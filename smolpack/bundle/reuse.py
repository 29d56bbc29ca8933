"""Which of a destination's packs and tables a push lists again. These rules do no I/O.

Dropping a pack means sending what is still needed of it again. That is compaction.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from smolpack.chunks.table import Frame, PackListing
from smolpack.limits import KIB, MAX_TABLES

_WELL_USED = 0.25
_LEAST_BUDGET = 64 * KIB
_MERGE_WIDTH = 8
_SIMILAR = 4


class Use(NamedTuple):
    """A pack, and the frames that a bundle would take from it."""

    pack: PackListing
    frames: list[Frame]
    size: int


def share_out(packs: Iterable[PackListing], needed: Collection[bytes]) -> list[Use]:
    """Gives each chunk to one pack, the most useful first. Keeps the order of those it uses."""
    packs = list(packs)
    left, uses = set(needed), {}
    for pack in sorted(
        packs, key=lambda pack: -sum(size for name, size in pack.frames if name in left)
    ):
        if frames := [frame for frame in dict(pack.frames).items() if frame[0] in left]:
            left.difference_update(name for name, _ in frames)
            uses[pack.digest] = Use(pack, frames, sum(size for _, size in frames))
    return [uses[pack.digest] for pack in packs if pack.digest in uses]


def without_poorly_used(uses: Sequence[Use], new_bytes: int) -> list[Use]:
    """Spends at most half of what the push must send anyway, so a small change stays cheap."""
    budget = max(_LEAST_BUDGET, new_bytes // 2)
    dropped = set()
    for use in sorted(uses, key=lambda use: use.size):
        if use.size < _WELL_USED * use.pack.size and use.size <= budget:
            budget -= use.size
            dropped.add(use.pack.digest)
    return [use for use in uses if use.pack.digest not in dropped]


def without_smallest_tier(uses: Sequence[Use]) -> list[Use]:
    """Makes room in a full manifest.

    It merges packs of like size, so each byte is sent again only a few times, however many pushes
    follow. Merging simply the smallest would resend an ever larger pack at each push.
    """
    ranked = sorted(uses, key=lambda use: use.size)
    runs = (ranked[at : at + _MERGE_WIDTH] for at in range(len(ranked) - _MERGE_WIDTH + 1))
    tier = next(
        (run for run in runs if run[-1].size <= _SIMILAR * run[0].size), ranked[:_MERGE_WIDTH]
    )
    dropped = {use.pack.digest for use in tier}
    return [use for use in uses if use.pack.digest not in dropped]


def tables_to_keep(
    tables: dict[str, list[PackListing]], packs: Collection[str], *, adding: bool, exact: bool
) -> list[str]:
    """What the others say of `packs` goes into the push's own table.

    `adding` says that there will be one anyway. With `exact`, no table may list any other pack.
    """
    live = {
        digest: sum(len(each.frames) for each in listings if each.digest in packs)
        for digest, listings in tables.items()
    }
    kept = []
    for digest, listings in tables.items():
        total = sum(len(each.frames) for each in listings)
        if live[digest] and (
            live[digest] == total if exact else 2 * live[digest] >= total or not adding
        ):
            kept.append(digest)
    if len(kept) + (adding or len(kept) < sum(map(bool, live.values()))) > MAX_TABLES:
        # By like size again.
        merged = 0
        for digest in sorted(kept, key=live.__getitem__):
            if len(kept) < MAX_TABLES and live[digest] > 2 * merged:
                break
            merged += live[digest]
            kept.remove(digest)
    return kept
