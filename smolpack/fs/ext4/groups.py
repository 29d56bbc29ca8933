"""Allocate blocks on a new ext4 disk, and write its bitmaps, descriptors and superblocks.

Empty groups are marked unused and never written, so a blank disk of any size is tiny.
"""

import hashlib
import struct
from collections import Counter

from smolpack.errors import BuildError
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, INODES_PER_GROUP, Run
from smolpack.fs.tree import FIXED_TIME, SECOND
from smolpack.support.files import is_zero, write_at

EXTRA_INODE_SIZE = 32


class Groups:
    """The block groups of a disk. Each group's blocks and inodes are allocated from the front."""

    def __init__(self, descriptor: int, group_count: int, label: str) -> None:
        self._descriptor = descriptor
        self._label = label
        self.uuid = hashlib.sha256(f"smolpack {label}".encode()).digest()[:16]
        self._used_blocks = [
            self._inode_table(group) + layout.INODE_TABLE_BLOCKS - group * BLOCKS_PER_GROUP
            for group in range(group_count)
        ]
        self._group = 0  # the group being filled
        self._folder_counts: Counter[int] = Counter()

    def check_room(self, inode_count: int) -> None:
        if inode_count > len(self._used_blocks) * INODES_PER_GROUP:
            raise self._too_small()

    def put_inode(self, number: int, inode: bytes, *, is_folder: bool) -> None:
        group, index = divmod(number - 1, INODES_PER_GROUP)
        self.put(self._inode_table(group), inode, index * layout.INODE_SIZE)
        self._folder_counts[group] += is_folder

    def put(self, block: int, data: bytes, offset: int = 0) -> None:
        if not is_zero(data):
            write_at(self._descriptor, data, block * BLOCK + offset)

    def clear(self, offset: int, size: int) -> None:
        """Do nothing, because a new disk is already zeros."""

    def allocate(self, count: int) -> list[Run]:
        runs = []
        while count:
            if self._group == len(self._used_blocks):
                raise self._too_small()
            used = self._used_blocks[self._group]
            if length := min(count, BLOCKS_PER_GROUP - used):
                runs.append(Run(self._group * BLOCKS_PER_GROUP + used, length))
                self._used_blocks[self._group] += length
                count -= length
            else:
                self._group += 1
        return runs

    def store_block(self, data: bytes) -> int:
        block = self.allocate(1)[0].start
        self.put(block, data)
        return block

    def finish(self, inode_count: int) -> None:
        group_count = len(self._used_blocks)
        descriptors = [self._write_bitmaps(group, inode_count) for group in range(group_count)]
        for group in range(group_count):
            if layout.has_superblock(group):
                offset = 0 if group else layout.SUPERBLOCK_OFFSET
                self.put(group * BLOCKS_PER_GROUP, self._superblock(group, inode_count), offset)
            if layout.has_descriptors(group):
                first = group - group % layout.GROUPS_PER_DESCRIPTOR_BLOCK
                block = b"".join(descriptors[first : first + layout.GROUPS_PER_DESCRIPTOR_BLOCK])
                self.put(layout.descriptor_block(group), block)

    def _too_small(self) -> BuildError:
        return BuildError(
            f"the files do not fit on the {self._label} disk", "Raise `storage` in the Smolfile."
        )

    @staticmethod
    def _inode_table(group: int) -> int:
        return layout.first_own_block(group) + 2  # after the two bitmaps

    def _write_bitmaps(self, group: int, inode_count: int) -> bytes:
        """Write a group's bitmaps, and return its descriptor."""
        bitmap = layout.first_own_block(group)
        blocks = self._used_blocks[group]
        inodes = min(max(inode_count - group * INODES_PER_GROUP, 0), INODES_PER_GROUP)
        flags = layout.TABLE_ZEROED
        if inodes:
            self.put(bitmap + 1, _bits(inodes, INODES_PER_GROUP).ljust(BLOCK, b"\xff"))
        else:
            flags |= layout.INODES_UNUSED
        # e2fsck requires the last group's bitmap to be initialised.
        if inodes or group <= self._group or group == len(self._used_blocks) - 1:
            self.put(bitmap, _bits(blocks, BLOCKS_PER_GROUP))
        else:
            flags |= layout.BLOCKS_UNUSED
        free_inodes = INODES_PER_GROUP - inodes
        descriptor = layout.DESCRIPTOR.pack(
            *(bitmap, bitmap + 1, bitmap + 2, BLOCKS_PER_GROUP - blocks, free_inodes),
            *(self._folder_counts[group], flags, free_inodes),
        )
        return with_checksum(self.uuid, group, descriptor)

    def _superblock(self, group: int, inode_count: int) -> bytes:
        groups = len(self._used_blocks)
        blocks, inodes = groups * BLOCKS_PER_GROUP, groups * INODES_PER_GROUP
        made = FIXED_TIME // SECOND
        superblock = bytearray(1024)
        for offset, form, *values in (
            (0x00, "III", inodes, blocks, 0),  # no blocks are reserved for root
            (0x0C, "II", blocks - sum(self._used_blocks), inodes - inode_count),
            (0x18, "II", 2, 2),  # blocks and clusters are 1024 << 2
            (0x20, "III", BLOCKS_PER_GROUP, BLOCKS_PER_GROUP, INODES_PER_GROUP),
            (0x30, "IHh", made, 0, -1),  # never due for a check
            (0x38, "HHH", layout.MAGIC, 1, 2),  # clean; on errors, remount read-only
            (0x40, "I", made),
            (0x4C, "I4xIHH", 1, layout.FIRST_INODE, layout.INODE_SIZE, group),  # revision 1
            (0x5C, "III", layout.COMPAT, layout.INCOMPAT, layout.RO_COMPAT),
            (0x68, "16s16s", self.uuid, self._label.encode()),
            (0xE0, "I", layout.JOURNAL_INODE),
            (0xEC, "16sB", self.uuid, 1),  # folders hash with this seed, by half MD4
            (0x15C, "HHI", EXTRA_INODE_SIZE, EXTRA_INODE_SIZE, 1),  # signed hashes, on any CPU
        ):
            struct.pack_into(f"<{form}", superblock, offset, *values)
        return bytes(superblock)


def with_checksum(uuid: bytes, group: int, descriptor: bytes) -> bytes:
    return descriptor + struct.pack("<H", _crc16(uuid + struct.pack("<I", group) + descriptor))


def _bits(count: int, total: int) -> bytes:
    return ((1 << count) - 1).to_bytes(total // 8, "little")


def _crc16_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0xA001 if crc & 1 else 0)
    return crc


_CRC16 = [_crc16_of_byte(byte) for byte in range(256)]


def _crc16(data: bytes) -> int:
    crc = 0xFFFF
    for byte in data:
        crc = crc >> 8 ^ _CRC16[(crc ^ byte) & 0xFF]
    return crc
