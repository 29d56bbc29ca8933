"""The three-way merge of two trees and their base. It decides what to write, and does no I/O."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

# The version of each path in a tree. The top is "", and the rest are like "src/main.py". The
# version of a file or a symlink is a digest.
Listing = dict[str, str]

FOLDER = "folder"
UNTOUCHABLE = "untouchable"  # a device, a mount point or an unreadable file in the target
UNKNOWN = "unknown"  # in a base, this makes any difference a conflict


class Merge(NamedTuple):
    """The outcome of a merge. In each list, a folder comes before its contents."""

    changes: list[str]  # the paths at which the target must become like the source
    conflicts: list[str]
    settled: list[str]  # the paths that changed in the source, but need no write


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def ancestors(path: str) -> Iterator[str]:
    while path:
        yield (path := parent_of(path))


def all_ancestors(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path and (path := parent_of(path)) not in found:
            found.add(path)
    return found


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(path for path in one.keys() | other.keys() if one.get(path) != other.get(path))


def merge(base: Listing, source: Listing, target: Listing) -> Merge:
    """Find which of the source's changes since `base` can be made in the target.

    `target` needs only the paths that changed, their ancestors, and everything in a folder that the
    source has removed.
    """
    changes, conflicts, settled = set[str](), set[str](), set[str]()
    for path in differences(base, source):
        old, new, now = base.get(path), source.get(path), target.get(path)
        parent = parent_of(path)
        has_parent = new is None or parent in changes or target.get(parent) == FOLDER or not path
        if now == new:
            settled.add(path)
        elif has_parent and now != UNTOUCHABLE and (now == old or _is_half_done(old, new, now)):
            changes.add(path)
        else:
            conflicts.add(path)
    # As in git, a deleted folder stays if it has other files, and that alone is not a conflict.
    occupied = changes & all_ancestors(target.keys() - changes)
    disputed = all_ancestors(conflicts)
    for path in occupied:
        if source.get(path) != FOLDER:
            changes.remove(path)
            if path in source:
                conflicts.add(path)
            elif path not in disputed:
                settled.add(path)
    return Merge(sorted(changes), sorted(conflicts), sorted(settled))


def _is_half_done(old: str | None, new: str | None, now: str | None) -> bool:
    """A change between a file and a folder takes two steps, and may have stopped after one."""
    return now is None and old not in (None, UNKNOWN) and (old == FOLDER) != (new == FOLDER)


def with_versions(base: Listing, side: Listing, paths: Iterable[str]) -> Listing:
    """Return the base with one side's versions of `paths`, so that it has not changed them."""
    updated = dict(base)
    for path in paths:
        if path in side:
            updated[path] = side[path]
        else:
            updated.pop(path, None)
    return updated


def favouring_source(base: Listing, source: Listing, target: Listing) -> Listing:
    """Return a base with which the source's side of each conflict replaces the target's."""
    conflicts = set(merge(base, source, target).conflicts)
    removed = {path for path in conflicts if source.get(path) != FOLDER}
    inside = (path for path in target if not removed.isdisjoint(ancestors(path)))
    needed = all_ancestors(path for path in conflicts if path in source)
    return with_versions(base, target, [*conflicts, *inside, *needed])


def favouring_target(base: Listing, source: Listing, target: Listing) -> Listing:
    """Return a base with which each conflict counts as a change in the target alone."""
    return with_versions(base, source, merge(base, source, target).conflicts)
