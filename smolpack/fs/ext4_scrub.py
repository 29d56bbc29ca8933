"""Reads a cleanly stopped ext4 disk without the contents of deleted files.

A guest wrote the disk, so nothing in it is trusted: a lie can only zero the wrong blocks of it.
"""

import os
import stat
import struct
from collections.abc import Iterator

from smolpack.errors import DamagedError
from smolpack.fs import ext4_layout as ext4
from smolpack.fs.ext4_layout import BLOCK, BLOCKS_PER_GROUP, INODES_PER_GROUP

_ZERO_BLOCK = bytes(BLOCK)
_INODE = struct.Struct("<HH20xH6xI4x60s20xI")
_LONGEST_EXTENT = 32768


class ScrubbedDisk:
    """Free blocks, unwritten extents and the body of the journal read as zeros."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        superblock = self._block(0)[ext4.SUPERBLOCK_OFFSET :]
        (block_count,) = struct.unpack_from("<I", superblock, 0x04)
        geometry = struct.unpack_from("<I4xI4xI12xH", superblock, 0x18)
        # A journal that still needs replaying shows as one more incompatible feature.
        features = struct.unpack_from("<II", superblock, 0x60)
        if (
            geometry != (2, BLOCKS_PER_GROUP, INODES_PER_GROUP, ext4.MAGIC)
            or features != (ext4.INCOMPAT, ext4.RO_COMPAT)
            or not 0 < block_count * BLOCK <= os.fstat(descriptor).st_size
        ):
            raise DamagedError("a disk was not stopped cleanly, or is no longer smolpack's ext4")
        self._group_count: int = -(-block_count // BLOCKS_PER_GROUP)
        self._kept: dict[int, bytearray] = {}
        self._tree_blocks: set[int] = set()
        self._file_count = 0
        self._all_are_plain_folders = True
        for number, inode in self._inodes():
            self._examine(number, inode)

    def holds_only_folders(self, count: int) -> bool:
        """Whether, the root and lost+found aside, it has just so many, as a blank disk does."""
        return self._file_count == count and self._all_are_plain_folders

    def read(self, offset: int, size: int) -> bytes:
        """Both are whole blocks."""
        data = bytearray(os.pread(self._descriptor, size, offset))
        for start in range(0, len(data), BLOCK):
            if not self._is_kept((offset + start) // BLOCK):
                data[start : start + BLOCK] = _ZERO_BLOCK
        return bytes(data)

    def _block(self, number: int) -> bytes:
        return os.pread(self._descriptor, BLOCK, number * BLOCK).ljust(BLOCK, b"\0")

    def _describe(self, group: int) -> tuple[int, ...]:
        index = group % ext4.GROUPS_PER_DESCRIPTOR_BLOCK
        block = self._block(ext4.descriptor_block(group - index))
        return ext4.DESCRIPTOR.unpack_from(block, index * ext4.DESCRIPTOR_SIZE)

    def _inodes(self) -> Iterator[tuple[int, bytes]]:
        """Those in use."""
        for group in range(self._group_count):
            _, bitmap, table, _, _, _, flags, _ = self._describe(group)
            if flags & ext4.INODES_UNUSED:
                continue
            used = int.from_bytes(self._block(bitmap)[: INODES_PER_GROUP // 8], "little")
            size = used.bit_length() * ext4.INODE_SIZE
            inodes = os.pread(self._descriptor, size, table * BLOCK).ljust(size, b"\0")
            for index in range(used.bit_length()):
                if used >> index & 1:
                    start = index * ext4.INODE_SIZE
                    yield (
                        group * INODES_PER_GROUP + index + 1,
                        inodes[start : start + ext4.INODE_SIZE],
                    )

    def _examine(self, number: int, inode: bytes) -> None:
        mode, uid, gid, flags, root, high_ids = _INODE.unpack_from(inode)
        if number > ext4.FIRST_INODE:
            self._file_count += 1
            self._all_are_plain_folders &= (mode, uid, gid, high_ids) == (
                stat.S_IFDIR | 0o755,
                0,
                0,
                0,
            )
        if not (stat.S_ISREG(mode) and flags & ext4.USES_EXTENTS):
            return
        for position, length, _, start in self._extents(root):
            if length > _LONGEST_EXTENT:  # reserved ahead, and still holding what was there
                self._drop(start, start + length - _LONGEST_EXTENT)
            elif number == ext4.JOURNAL_INODE:  # its first block is a header, and stays
                self._drop(start + (position == 0), start + length)

    def _extents(self, root: bytes) -> Iterator[tuple[int, ...]]:
        pending = [root]
        while pending:
            node = pending.pop()
            magic, count, _, depth = ext4.EXTENT_HEADER.unpack_from(node)
            if magic != ext4.EXTENT_MAGIC or (count + 1) * ext4.EXTENT.size > len(node):
                raise DamagedError("a disk has a malformed extent tree")
            entries = node[ext4.EXTENT.size : (count + 1) * ext4.EXTENT.size]
            if depth == 0:
                yield from ext4.EXTENT.iter_unpack(entries)
                continue
            for (block,) in struct.iter_unpack("<4xI4x", entries):
                if block in self._tree_blocks:
                    raise DamagedError("a disk's extent trees have a loop")
                self._tree_blocks.add(block)
                pending.append(self._block(block))

    def _bitmap(self, group: int) -> bytearray:
        if group not in self._kept:
            bitmap, _, _, _, _, _, flags, _ = self._describe(group)
            # A group that was never used has no bitmap, and no deleted files either.
            unused = flags & ext4.BLOCKS_UNUSED
            self._kept[group] = bytearray(b"\xff" * BLOCK if unused else self._block(bitmap))
        return self._kept[group]

    def _drop(self, start: int, end: int) -> None:
        end = min(end, self._group_count * BLOCKS_PER_GROUP)
        while start < end:
            group, index = divmod(start, BLOCKS_PER_GROUP)
            count = min(end - start, BLOCKS_PER_GROUP - index)
            bitmap = self._bitmap(group)
            bits = int.from_bytes(bitmap, "little") & ~(((1 << count) - 1) << index)
            bitmap[:] = bits.to_bytes(BLOCK, "little")
            start += count

    def _is_kept(self, block: int) -> bool:
        group, index = divmod(block, BLOCKS_PER_GROUP)
        return group < self._group_count and bool(
            self._bitmap(group)[index >> 3] >> (index & 7) & 1
        )
