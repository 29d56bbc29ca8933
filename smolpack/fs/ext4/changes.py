"""Find which names differ between two versions of an ext4 disk, from the blocks that changed.

Only the inodes in those blocks are read, and the folders that lead to them. If any other block that
is in use has changed, the result is unknown, and the caller must compare every file.
"""

import itertools
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import cast

from smolpack.errors import DamagedError
from smolpack.fs.content import pieces
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, INODE_SIZE, INODES_PER_GROUP, Run
from smolpack.fs.ext4.read import Ext4, Ext4Inode
from smolpack.fs.inode_read import Disk, Range
from smolpack.limits import MAX_FILES

Names = dict[int, set[bytes]]  # by the inode number of their folder

_FEW = 16  # searching a block for more inodes than this is slower than parsing it
_FOLDERS_AT_ONCE = 256
_LINKS = slice(0x1A, 0x1C)
_IS_FOLDER = re.compile(rb"[\x40-\x4f]")  # the high byte of a mode


def changed_names(old: Disk, new: Disk, ranges: Iterable[Range]) -> Names | None:
    """Return the names in each folder that lead to a change, or None if they cannot be told.

    The disks must be equal outside `ranges`.
    """
    with suppress(DamagedError):  # a full comparison reports it, if it matters
        return _Comparison(_Side(old), _Side(new)).run(ranges) if old.size == new.size else None
    return None


class _Side(Ext4):
    def __init__(self, disk: Disk) -> None:
        super().__init__(disk, "disk")
        self.descriptor = cache(self.descriptor)  # type: ignore[method-assign]

    def table(self, group: int) -> int:
        bitmap = layout.first_own_block(group)
        if self.descriptor(group)[:3] != (bitmap, bitmap + 1, bitmap + 2):
            raise self.damaged("its inode tables are not where ext4 puts them")
        return bitmap + 2

    def used_blocks(self, group: int) -> int:
        bitmap, _, _, _, _, _, flags, _ = self.descriptor(group)
        is_unused = flags & layout.BLOCKS_UNUSED
        return 0 if is_unused else int.from_bytes(self.read(bitmap * BLOCK, BLOCK), "little")

    def journal(self) -> list[Run]:
        offset = self.table(0) * BLOCK + (layout.JOURNAL_INODE - 1) * INODE_SIZE + 40
        root = self.read(offset, layout.INODE_ROOM)
        _, count, _, depth = layout.EXTENT_HEADER.unpack_from(root)
        extents = itertools.islice(layout.EXTENT.iter_unpack(root), 1, 0 if depth else count + 1)
        return [Run(start, length) for _, length, _, start in extents]

    def open(self, number: int) -> Ext4Inode:
        return cast(Ext4Inode, self.inode(number))

    def folders_near(self, numbers: Collection[int]) -> Iterator[int]:
        """Yield every folder. ext4 puts a file soon after its folder, so those come first."""
        firsts = {(each - 1) // INODES_PER_GROUP: each for each in sorted(numbers, reverse=True)}
        last = max(firsts)
        others = [*range(last, -1, -1), *range(last + 1, self.group_count)]
        for group in dict.fromkeys([*firsts, *others]):
            _, _, _, _, _, folder_count, flags, unused = self.descriptor(group)
            if folder_count and not flags & layout.INODES_UNUSED:
                size = max(INODES_PER_GROUP - unused, 0) * INODE_SIZE
                self.disk.prefetch([(self.table(group) * BLOCK, size)])
                table = self.read(self.table(group) * BLOCK, size)
                folders = [
                    group * INODES_PER_GROUP + match.start() + 1
                    for match in _IS_FOLDER.finditer(table[1::INODE_SIZE])
                    if any(memoryview(table)[match.start() * INODE_SIZE :][_LINKS])
                ]
                first = firsts.get(group, (group + 1) * INODES_PER_GROUP)
                yield from sorted(folders, key=lambda each: (first - each) % INODES_PER_GROUP)

    def search(self, folder: Ext4Inode, wanted: Collection[int]) -> Iterator[tuple[bytes, int]]:
        """Yield the folder's entries for these inodes."""
        patterns = [struct.pack("<I", each) for each in wanted] if len(wanted) <= _FEW else [b""]
        for block in folder.folder_blocks():
            if any(each in block for each in patterns):
                yield from (each for each in _named(folder, block) if each[1] in wanted)


class _Comparison:
    def __init__(self, old: _Side, new: _Side) -> None:
        self._sides = self._old, self._new = old, new
        self._touched: dict[int, int] = defaultdict(int)  # a mask of blocks for each group
        self._names: Names = defaultdict(set)
        self._found: set[tuple[int, bytes]] = set()
        self._unfound: Counter[int] = Counter()  # the links of changed files that have no path yet

    def run(self, ranges: Iterable[Range]) -> Names | None:
        if self._old.group_count != self._new.group_count:
            return None
        for start, size in ranges:
            blocks = Run(start // BLOCK, -(-(start + size) // BLOCK) - start // BLOCK)
            for group, mask in self._masks([blocks]):
                self._touched[group] |= mask
        changed = list(itertools.islice(self._changed_inodes(), MAX_FILES + 1))
        if len(changed) > MAX_FILES or not self._explains_every_block(changed):
            return None
        present = [(old, new) for old, new in changed if new]
        self._unfound.update({new.number: new.links for _, new in present if not new.is_folder})
        for old, new in present:
            if new.is_folder:
                self._compare_folders(old if old and old.is_folder else None, new)
        self._find_files()
        self._find_ancestors()
        return self._names

    def _masks(self, runs: Iterable[Run]) -> Iterator[tuple[int, int]]:
        end = self._new.group_count * BLOCKS_PER_GROUP
        for start, length in runs:
            for group, first, count in pieces(start, min(length, end - start), BLOCKS_PER_GROUP):
                yield group, ((1 << count) - 1) << first

    def _differing(self, blocks: list[int]) -> Iterator[tuple[int, bytes, bytes]]:
        for side in self._sides:
            side.disk.prefetch((each * BLOCK, BLOCK) for each in blocks)
        for number in blocks:
            old, new = (side.read(number * BLOCK, BLOCK) for side in self._sides)
            if old != new:
                yield number, old, new

    def _changed_inodes(self) -> Iterator[tuple[Ext4Inode | None, Ext4Inode | None]]:
        blocks = []
        for group, mask in self._touched.items():
            (table,) = {side.table(group) for side in self._sides}
            in_table = mask >> table % BLOCKS_PER_GROUP & (1 << layout.INODE_TABLE_BLOCKS) - 1
            blocks += [table + each for each in _set_bits(in_table)]
        for block, *versions in self._differing(blocks):
            group = block // BLOCKS_PER_GROUP
            first = (
                group * INODES_PER_GROUP + (block - self._new.table(group)) * BLOCK // INODE_SIZE
            )
            for number, at in enumerate(range(0, BLOCK, INODE_SIZE), first + 1):
                was, now = (_without_atime(each[at : at + INODE_SIZE]) for each in versions)
                if was != now and _is_a_file(number):
                    yield (
                        self._old.open(number) if any(was[_LINKS]) else None,
                        self._new.open(number) if any(now[_LINKS]) else None,
                    )

    def _explains_every_block(self, changed: Iterable[tuple[Ext4Inode | None, ...]]) -> bool:
        """Return whether the data of every file with an unchanged inode is unchanged too."""
        suspects = dict(self._touched)
        runs = self._old.journal()
        for inode in filter(None, itertools.chain(*changed)):
            runs += [*inode.blocks(), Run(inode.xattr_block, 1)]
        for group in suspects:
            start = group * BLOCKS_PER_GROUP
            runs.append(Run(start, self._new.table(group) + layout.INODE_TABLE_BLOCKS - start))
        for group, mask in self._masks(runs):
            suspects[group] = suspects.get(group, 0) & ~mask
        old, new = self._sides
        blocks = [
            group * BLOCKS_PER_GROUP + each
            for group, mask in suspects.items()
            if mask
            for each in _set_bits(mask & old.used_blocks(group) & new.used_blocks(group))
        ]
        return not any(self._differing(blocks))

    def _compare_folders(self, old: Ext4Inode | None, new: Ext4Inode) -> None:
        def is_touched(address: int) -> bool:
            group, index = divmod(address // BLOCK, BLOCKS_PER_GROUP)
            return bool(self._touched.get(group, 0) >> index & 1)

        was, now = ({*each.folder_addresses()} if each else set[int]() for each in (old, new))
        same = set(itertools.filterfalse(is_touched, was & now))
        before, after = (
            {entry for block in each.folder_blocks(but=same) for entry in _named(each, block)}
            if each
            else set()
            for each in (old, new)
        )
        self._names[new.number].update(name for name, _ in before ^ after)
        self._note_files(new.number, after)

    def _note_files(self, folder: int, entries: Iterable[tuple[bytes, int]]) -> None:
        for name, number in entries:
            if number in self._unfound and (folder, name) not in self._found:
                self._found.add((folder, name))
                self._names[folder].add(name)
                self._unfound[number] -= 1
                if not self._unfound[number]:
                    del self._unfound[number]

    def _find_files(self) -> None:
        """Search folders for the files that were edited in place. An inode has no way back."""
        side, count = self._new, 1
        candidates = filter(_is_a_file, side.folders_near(self._unfound) if self._unfound else ())
        while self._unfound and (some := [*map(side.open, itertools.islice(candidates, count))]):
            side.disk.prefetch(each for folder in some for each in folder.ranges())
            for folder in some:
                if self._unfound:
                    self._note_files(folder.number, list(side.search(folder, self._unfound)))
            count = min(2 * count, _FOLDERS_AT_ONCE)

    def _find_ancestors(self) -> None:
        side, seen = self._new, {layout.ROOT_INODE}
        while level := self._names.keys() - seen:
            seen |= level
            by_parent = defaultdict(set)
            for number in level:
                by_parent[side.open(number).parent()].add(number)
            for parent, children in by_parent.items():
                found = dict(side.search(side.open(parent), children))
                if set(found.values()) != children:
                    raise side.damaged("a folder is not in its parent")
                self._names[parent].update(found)


def _is_a_file(number: int) -> bool:
    return number == layout.ROOT_INODE or number >= layout.FIRST_INODE


def _named(folder: Ext4Inode, block: bytes) -> Iterator[tuple[bytes, int]]:
    return (each for each in folder.entries_in(block) if each[0] not in (b".", b".."))


def _without_atime(inode: bytes) -> bytes:
    return inode[:0x8] + bytes(4) + inode[0xC:0x8C] + inode[0x90:]


def _set_bits(mask: int) -> list[int]:
    return [match.start() for match in re.finditer("1", f"{mask:b}"[::-1])]
