"""Reads a cleanly stopped ext4 disk without the contents of deleted files.

A guest wrote the disk, so nothing in it is trusted: a lie can only zero the wrong blocks of it.
"""

import os
import struct

from smolpack.errors import DamagedError
from smolpack.fs import ext4_layout as ext4
from smolpack.fs.ext4_layout import BLOCK, BLOCKS_PER_GROUP, INODES_PER_GROUP

_ZERO_BLOCK = bytes(BLOCK)


class ScrubbedDisk:
    """Free blocks, and the body of the journal, read as zeros."""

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
        self._kept: dict[int, bytes] = {}
        self._journal_body = self._find_journal_body()

    def count_files(self) -> int:
        """Folders count too, but for the root and lost+found."""
        free = sum(self._describe(group)[4] for group in range(self._group_count))
        return self._group_count * INODES_PER_GROUP - free - ext4.FIRST_INODE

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

    def _find_journal_body(self) -> range:
        """Our formatter makes the journal one run. Its first block is a header, and stays."""
        table = self._block(self._describe(0)[2])
        start = (ext4.JOURNAL_INODE - 1) * ext4.INODE_SIZE + ext4.INODE_EXTENTS_OFFSET
        magic, count, _, depth = ext4.EXTENT_HEADER.unpack_from(table, start)
        if (magic, count, depth) != (ext4.EXTENT_MAGIC, 1, 0):
            raise DamagedError("a disk's journal is not where smolpack put it")
        _, length, _, first = ext4.EXTENT.unpack_from(table, start + ext4.EXTENT_HEADER.size)
        return range(first + 1, first + length)

    def _is_kept(self, block: int) -> bool:
        group, index = divmod(block, BLOCKS_PER_GROUP)
        if group >= self._group_count or block in self._journal_body:
            return False
        if group not in self._kept:
            bitmap, _, _, _, _, _, flags, _ = self._describe(group)
            # A group that was never used has no bitmap, and no deleted files either.
            self._kept[group] = (
                b"\xff" * BLOCK if flags & ext4.BLOCKS_UNUSED else self._block(bitmap)
            )
        return bool(self._kept[group][index >> 3] >> (index & 7) & 1)
