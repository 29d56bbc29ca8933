"""Read a clean ext4 disk with the contents of deleted files zeroed.

A guest wrote the disk, so it is untrusted. False metadata can only zero the wrong blocks of it.
"""

import re
import stat
import struct
from collections.abc import Callable, Iterator

from smolpack.errors import DamagedError
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, INODES_PER_GROUP, Run
from smolpack.fs.ext4.watched import Watched

ReadAt = Callable[[int, int], bytes]  # takes an offset and a size; reads zeros past the end

_ZERO_BLOCK = bytes(BLOCK)
_INODE = struct.Struct("<HH20xHH4xI4x60s20xI")
_INODES_PER_BLOCK = BLOCK // layout.INODE_SIZE


def needs_recovery(read: ReadAt) -> bool:
    return bool(read(0, BLOCK)[layout.SUPERBLOCK_OFFSET + 0x60] & layout.NEEDS_RECOVERY)


class ScrubbedDisk:
    """A disk whose free blocks, unwritten extents, orphans and journal body read as zeros.

    For an incremental scrub, pass the earlier scrub's `watched`, and a `was_written` that reports
    the blocks written since. `for_resume` keeps orphans and unwritten extents, which may be swap.
    """

    def __init__(
        self,
        read: ReadAt,
        size: int,
        *,
        was_written: Callable[[int], bool] = lambda _: True,
        watched: Watched | None = None,
        for_resume: bool = False,
    ) -> None:
        self._read, self._was_written, self._for_resume = read, was_written, for_resume
        superblock = self._block(0)[layout.SUPERBLOCK_OFFSET :]
        (block_count,) = struct.unpack_from("<I", superblock, 0x04)
        geometry = struct.unpack_from("<I4xI4xI12xH", superblock, 0x18)
        # A journal that still needs replaying shows as one more incompatible feature.
        features = struct.unpack_from("<II", superblock, 0x60)
        if (
            geometry != (2, BLOCKS_PER_GROUP, INODES_PER_GROUP, layout.MAGIC)
            or features != (layout.INCOMPAT, layout.RO_COMPAT)
            or not 0 < block_count * BLOCK <= size
        ):
            raise DamagedError("a disk was not stopped cleanly, or is no longer smolpack's ext4")
        self._groups = list(self._descriptors(-(-block_count // BLOCKS_PER_GROUP)))
        self._kept: dict[int, bytearray] = {}
        self._tree_blocks: set[int] = set()
        self._file_count = 0
        self._all_are_plain_folders = True
        self._earlier = watched or Watched()
        self._reserving: set[int] = set()
        self._orphans: set[int] = set()
        self._dropped: list[Run] = []
        # blocks that the earlier scrub may have zeroed, but this scrub keeps
        self.revived: list[Run] = []
        for number, inode in self._inodes():
            self._examine(number, inode)
        self.watched = Watched(tuple(sorted(self._reserving)), tuple(sorted(self._orphans)))

    def holds_only_folders(self, count: int) -> bool:
        """Return whether the disk has only `count` plain folders, besides root and lost+found."""
        return self._file_count == count and self._all_are_plain_folders

    def read(self, offset: int, size: int) -> bytes:
        """Read scrubbed data. `offset` and `size` must be multiples of the block size."""
        data = bytearray(self._read(offset, size))
        for start in range(0, len(data), BLOCK):
            if not self._is_kept((offset + start) // BLOCK):
                data[start : start + BLOCK] = _ZERO_BLOCK
        return bytes(data)

    def keeps_all(self, offset: int, size: int) -> bool:
        """Return whether `read` changes nothing in a range of whole bytes of one bitmap."""
        group, index = divmod(offset // BLOCK, BLOCKS_PER_GROUP)
        bits = slice(index // 8, (index + size // BLOCK) // 8)
        return group < len(self._groups) and not self._bitmap(group)[bits].strip(b"\xff")

    def dropped_since(self, read_earlier: ReadAt) -> Iterator[Run]:
        """Yield at least every run that the earlier scrub may have kept and this scrub drops."""
        yield from self._dropped
        for group, (bitmap, *_) in enumerate(self._groups):
            if self._was_written(bitmap):
                before = int.from_bytes(read_earlier(bitmap * BLOCK, BLOCK), "little")
                freed = before & ~int.from_bytes(self._block(bitmap), "little")
                for match in re.finditer(rb"[^\0]+", freed.to_bytes(BLOCK, "little")):
                    yield Run(group * BLOCKS_PER_GROUP + 8 * match.start(), 8 * len(match[0]))

    def _block(self, number: int) -> bytes:
        return self._read(number * BLOCK, BLOCK)

    def _descriptors(self, count: int) -> Iterator[tuple[int, ...]]:
        for first in range(0, count, layout.GROUPS_PER_DESCRIPTOR_BLOCK):
            block = self._block(layout.descriptor_block(first))
            for index in range(min(count - first, layout.GROUPS_PER_DESCRIPTOR_BLOCK)):
                yield layout.DESCRIPTOR.unpack_from(block, index * layout.DESCRIPTOR_SIZE)

    def _inodes(self) -> Iterator[tuple[int, bytes]]:
        """Yield the used inodes from table blocks that were written or hold a watched inode."""
        watched = (layout.JOURNAL_INODE, *self._earlier.reserving, *self._earlier.orphans)
        watched_blocks = {(number - 1) // _INODES_PER_BLOCK for number in watched}
        for group, (_, bitmap, table, _, _, _, flags, _) in enumerate(self._groups):
            if flags & layout.INODES_UNUSED:
                continue
            words = struct.iter_unpack("<H", self._block(bitmap)[: INODES_PER_GROUP // 8])
            for index, (used,) in enumerate(words):  # one bitmap word covers one table block
                serial = group * layout.INODE_TABLE_BLOCKS + index
                if used and (serial in watched_blocks or self._was_written(table + index)):
                    block = self._block(table + index)
                    for slot in range(_INODES_PER_BLOCK):
                        if used >> slot & 1:
                            number = serial * _INODES_PER_BLOCK + slot + 1
                            yield number, block[slot * layout.INODE_SIZE :]

    def _examine(self, number: int, inode: bytes) -> None:
        mode, uid, gid, links, flags, root, high_ids = _INODE.unpack_from(inode)
        if number > layout.FIRST_INODE:
            self._file_count += 1
            self._all_are_plain_folders &= mode == stat.S_IFDIR | 0o755 and not uid | gid | high_ids
        if not (stat.S_ISREG(mode) and flags & layout.USES_EXTENTS):
            return
        for position, length, _, start in self._extents(root):
            # An unwritten extent is preallocated, and still holds old data.
            is_unwritten = length > layout.LONGEST_EXTENT
            length -= layout.LONGEST_EXTENT * is_unwritten
            if number == layout.JOURNAL_INODE:  # keep the journal's first block, its header
                self._drop(start + (position == 0), start + length)
                continue
            if is_unwritten:
                self._reserving.add(number)
            if links == 0:
                self._orphans.add(number)
            if (is_unwritten or links == 0) and not self._for_resume:
                self._drop(start, start + length)
            elif is_unwritten or number in self._earlier.orphans:
                self.revived.append(Run(start, length))

    def _extents(self, root: bytes) -> Iterator[tuple[int, ...]]:
        pending = [root]
        while pending:
            node = pending.pop()
            magic, count, _, depth = layout.EXTENT_HEADER.unpack_from(node)
            if magic != layout.EXTENT_MAGIC or (count + 1) * layout.EXTENT.size > len(node):
                raise DamagedError("a disk has a malformed extent tree")
            entries = node[layout.EXTENT.size : (count + 1) * layout.EXTENT.size]
            if depth == 0:
                yield from layout.EXTENT.iter_unpack(entries)
                continue
            for (block,) in struct.iter_unpack("<4xI4x", entries):
                if block in self._tree_blocks:
                    raise DamagedError("a disk's extent trees have a loop")
                self._tree_blocks.add(block)
                pending.append(self._block(block))

    def _bitmap(self, group: int) -> bytearray:
        if group not in self._kept:
            bitmap, _, _, _, _, _, flags, _ = self._groups[group]
            # A group that was never used has no bitmap, and no deleted files either.
            unused = flags & layout.BLOCKS_UNUSED
            self._kept[group] = bytearray(b"\xff" * BLOCK if unused else self._block(bitmap))
        return self._kept[group]

    def _drop(self, start: int, end: int) -> None:
        end = min(end, len(self._groups) * BLOCKS_PER_GROUP)
        if start < end:
            self._dropped.append(Run(start, end - start))
        while start < end:
            group, index = divmod(start, BLOCKS_PER_GROUP)
            count = min(end - start, BLOCKS_PER_GROUP - index)
            bitmap = self._bitmap(group)
            bits = int.from_bytes(bitmap, "little") & ~(((1 << count) - 1) << index)
            bitmap[:] = bits.to_bytes(BLOCK, "little")
            start += count

    def _is_kept(self, block: int) -> bool:
        group, index = divmod(block, BLOCKS_PER_GROUP)
        return group < len(self._groups) and bool(
            self._bitmap(group)[index >> 3] >> (index & 7) & 1
        )
