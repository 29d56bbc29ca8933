"""Compares the files of two bundles, at a cost roughly proportional to their differences."""

import stat
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

import msgspec

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import (
    BATCH,
    PartDisk,
    Piece,
    absolute,
    beside_workspace,
    fetch_pieces,
    open_view,
    pieces_of,
)
from smolpack.fs.content import Sparse
from smolpack.fs.ext4.changes import Names, changed_names
from smolpack.fs.inode_read import BLOCK, Disk, Inode
from smolpack.fs.kinds import Kind, kind_of
from smolpack.fs.overlay import CONTAINERS, STAGED, File, prefetch_folders
from smolpack.fs.tree import TreePath
from smolpack.support.files import is_zero

Aspect = Literal["type", "content", "mode", "owner", "xattrs", "links", "time"]

_QUICK_TO_LIST = 200  # files; so few are quicker to compare than to find from changed blocks
_ENTRY_SIZE = 32  # about what a name takes in a folder


class Change(msgspec.Struct, frozen=True):
    """One difference that `Bundle.diff` found.

    Attributes:
        path: The absolute path in the guest. Bytes that are not UTF-8 become surrogates.
        status: Whether the path was added, removed or changed.
        kind: The kind of file that it is now, or that it was before it was removed.
        aspects: What changed, if `status` is `changed`. `links` and `time` are reported only if
            nothing else changed.
    """

    path: str
    status: Literal["added", "removed", "changed"]
    kind: Kind
    aspects: tuple[Aspect, ...] = ()


class Compared(NamedTuple):
    change: Change
    old: File | None
    new: File | None


def compare(old: File | None, new: File | None) -> Iterator[Change]:
    return (each.change for each in compared(old, new))


def compared(old: File | None, new: File | None) -> Iterator[Compared]:
    top = new or old
    pending: list[tuple[TreePath, File | None, File | None]] = [(top.path, old, new)] if top else []
    links, guide = _Links(), _Guide()
    while pending:
        path, old, new = pending.pop()
        if change := _change(path, old, new, links):
            yield Compared(change, old, new)
        names = guide.names(old, new) if old and new else None
        before, after = old.children(names) if old else {}, new.children(names) if new else {}
        below = [
            ((*path, name), before.get(name), after.get(name))
            for name in sorted(before.keys() | after.keys(), reverse=True)
            if _identity(before.get(name)) != _identity(after.get(name))
        ]
        listed = (pair for _, *pair in below if not (all(pair) and guide.is_in_use))
        prefetch_folders(each for pair in listed for each in pair if each)
        pending += below


class _Links:
    """Detects changes in which paths are hard links to the same file."""

    def __init__(self) -> None:
        self._became: dict[object, object] = {}
        self._was: dict[object, object] = {}

    def differ(self, old: File, new: File) -> bool:
        if new.is_folder or not (old.inode and new.inode):
            return False
        if old.inode.links == new.inode.links == 1:
            return False
        one, other = _location(old.inode), _location(new.inode)
        partners = self._became.setdefault(one, other), self._was.setdefault(other, one)
        return old.inode.links != new.inode.links or partners != (other, one)


def _change(path: TreePath, old: File | None, new: File | None, links: _Links) -> Change | None:
    text = (b"/" + b"/".join(path)).decode(errors="surrogateescape")
    if old and new:
        aspects = _aspects(old, new, links)
        return Change(text, "changed", kind_of(new.status.mode), aspects) if aspects else None
    file = old or new
    assert file is not None
    return Change(text, "added" if new else "removed", kind_of(file.status.mode))


def _aspects(old: File, new: File, links: _Links) -> tuple[Aspect, ...]:
    was, now = old.status, new.status
    if stat.S_IFMT(was.mode) != stat.S_IFMT(now.mode):
        return ("type",)
    differs: dict[Aspect, bool] = {
        "content": not _same_content(old, new),
        "mode": was.mode != now.mode,
        "owner": (was.uid, was.gid) != (now.uid, now.gid),
        "xattrs": old.xattrs() != new.xattrs(),
    }
    differs["links"] = links.differ(old, new) and not any(differs.values())
    # Ignore a folder's time, which changes whenever a file or a mount point is added or removed.
    differs["time"] = not (any(differs.values()) or new.is_folder or was.mtime_ns == now.mtime_ns)
    return tuple(aspect for aspect, changed in differs.items() if changed)


class _Guide:
    """Tells which names of two folders may differ, so that most files need not be compared."""

    def __init__(self) -> None:
        self._by_disks: dict[tuple[Disk, Disk], Names | None] = {}

    @property
    def is_in_use(self) -> bool:
        return any(each is not None for each in self._by_disks.values())

    def names(self, old: File, new: File) -> set[bytes] | None:
        """Return the names that may differ, or None for all."""
        if not (old.is_folder and new.is_folder) or _below(old) != _below(new):
            same_lower = old.lower and _location(old.lower) == _location(new.lower)
            return old.upper_names() | new.upper_names() if same_lower else None
        if old.upper and new.upper and old.upper.number == new.upper.number:
            disks = old.upper.filesystem.disk, new.upper.filesystem.disk
            listed = new.view.listed + new.status.size // _ENTRY_SIZE
            if disks not in self._by_disks and listed > _QUICK_TO_LIST:
                self._by_disks[disks] = _changed_names(*disks)
            if (changed := self._by_disks.get(disks)) is not None:
                ways = old.ways_to_mounts() | new.ways_to_mounts()
                return ways.union(changed.get(new.upper.number, ()))
        # On top of the same rootfs folder, only the names in the deltas can differ.
        return old.upper_names() | new.upper_names() if old.lower else None


def _changed_names(old: Disk, new: Disk) -> Names | None:
    if not (isinstance(old, PartDisk) and isinstance(new, PartDisk)):
        return None
    before, after = old.part.changes_since(), new.part.changes_since()
    if not (before and after):
        return None
    return changed_names(old, new, chain(before[1], after[1], before[0].differences(after[0])))


def _below(file: File) -> object:
    """Return what decides a folder's contents, besides its own inode on a writable disk."""
    # Any folder in the delta may contain a renamed folder, which points into the rootfs.
    rootfs = _location(file.view.root.lower) if file.is_in_overlay else None
    return _location(file.lower), file.mount, rootfs


def _identity(file: File | None) -> object:
    """Return a key that is equal only for identical files, including a folder's contents."""
    if file is None:
        return None
    if file.is_folder and file.ways_to_mounts():
        return file
    return _location(file.upper), _below(file)


def _location(inode: Inode | None) -> object:
    if inode is None:
        return None
    disk = inode.filesystem.disk
    return disk.root if isinstance(disk, PartDisk) else disk, inode.number


def _same_content(old: File, new: File) -> bool:
    if not new.is_file:
        return (old.target(), old.status.device) == (new.target(), new.status.device)
    if old.status.size != new.status.size:
        return False
    # The first range that may differ usually does, so batches start small.
    batch: list[tuple[Piece | None, Piece | None]] = []
    size, enough = 0, 1
    for pair in _ranges_to_compare(old.content, new.content):
        batch.append(pair)
        size += max(BLOCK, *(piece.size for piece in pair if piece))
        if size >= enough:
            if not _all_match(batch):
                return False
            batch, size, enough = [], 0, min(4 * size, BATCH)
    return _all_match(batch)


def _all_match(pairs: list[tuple[Piece | None, Piece | None]]) -> bool:
    fetch_pieces(piece for pair in pairs for piece in pair if piece)
    sides = ([piece.read() for piece in pair if piece] for pair in pairs)
    return all(data[0] == data[1] if len(data) == 2 else is_zero(data[0]) for data in sides)


def _ranges_to_compare(old: Sparse, new: Sparse) -> Iterator[tuple[Piece | None, Piece | None]]:
    """Yield the pairs of ranges that are not the same bytes of the same chunk. None means zeros."""
    streams = pieces_of(old), pieces_of(new)
    heads = [next(stream, None) for stream in streams]
    position = 0
    while any(heads):
        position = max(position, min(head.offset for head in heads if head))
        end = min(
            head.offset + (head.size if head.offset <= position else 0) for head in heads if head
        )
        one, other = (
            head.cut(position, end) if head and head.offset <= position else None for head in heads
        )
        if not (one and other and (one.chunk, one.start) == (other.chunk, other.start)):
            yield one, other
        position = end
        heads = [
            next(stream, None) if head and head.offset + head.size <= end else head
            for head, stream in zip(heads, streams, strict=True)
        ]


def changes(old: OpenedBundle, new: OpenedBundle, path: str = "/") -> Iterator[Change]:
    """Yield the changes at `path` and below, in order, reading only as far as the caller does.

    If `path` is a symlink, the link itself is compared, unless the path ends in `/`. A path that
    exists in neither bundle yields nothing.
    """
    return (each.change for each in compared_at(old, new, path))


def compared_at(old: OpenedBundle, new: OpenedBundle, path: str) -> Iterator[Compared]:
    places = absolute(old, path), absolute(new, path)
    disks = ("rootfs", "delta", "workspace")
    if places[0] == places[1] and all(
        old.config.parts.get(name) == new.config.parts.get(name) for name in disks
    ):
        return
    yield from compared(
        open_view(old).find(places[0], follow=False), open_view(new).find(places[1], follow=False)
    )


def differ_beside_workspace(old: OpenedBundle, new: OpenedBundle) -> bool:
    """Compare what `changes` does not show: containers' data, and the copies of staged volumes."""

    def changes_in(name: bytes) -> Iterator[Change]:
        return compare(beside_workspace(old, name), beside_workspace(new, name))

    # A sync that only rewrites a base changes no copy.
    has_edit = any(each.path.split("/")[3:4] == ["copy"] for each in changes_in(STAGED))
    return has_edit or any(changes_in(CONTAINERS))
