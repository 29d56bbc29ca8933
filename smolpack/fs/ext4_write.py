"""Formats an ext4 disk that holds a tree. The same tree and size always give the same bytes.

Groups that hold nothing are marked unused and never written, so a blank disk of any size is tiny.
"""

import hashlib
import os
import stat
import struct
from collections import Counter
from collections.abc import Iterator, Sequence

from smolpack.errors import BuildError
from smolpack.fs import ext4_layout as ext4
from smolpack.fs.content import Content, InMemory, Sparse
from smolpack.fs.ext4_layout import BLOCK, BLOCKS_PER_GROUP, INODES_PER_GROUP, Run
from smolpack.fs.ext4_write_xattrs import encode_xattrs
from smolpack.fs.tree import (
    FIXED_TIME,
    SECOND,
    Node,
    count_links,
    device_number,
    entry_type,
    new_folder,
    storable_xattrs,
    walk,
)
from smolpack.limits import MIB
from smolpack.support.files import is_zero, write_at

_ROOT_INODE = 2
_JOURNAL_BLOCKS = 16384
_JOURNAL_MAGIC = 0xC03B3998
_OLD_INODE_SIZE = 128
_EXTRA_INODE_SIZE = 32
_INODE_ROOM = 60  # for extents, a short link's target or a device's number
_MAX_LINKS = 65000
_INODE = struct.Struct("<HHIIIIIHHII4x60s4xII4xHHHH4xH2xIII")
_ENTRY = struct.Struct("<IHBB")


def write_ext4(
    descriptor: int, size: int, label: str, contents: dict[bytes, Node], *, verbatim: bool = False
) -> None:
    """Fills an empty file. `size` is a whole number of GiB; `contents` is what the root holds.

    With `verbatim`, the overlay's own attributes are written too.
    """
    os.ftruncate(descriptor, size)
    root = new_folder()
    root.children = {b"lost+found": new_folder(0o700), **contents}
    _Formatter(descriptor, size // BLOCK // BLOCKS_PER_GROUP, label, verbatim).write(root)


class _Formatter:
    """Hands out blocks and inodes from the front, so each group's used ones are a prefix."""

    def __init__(self, descriptor: int, group_count: int, label: str, verbatim: bool) -> None:
        self._verbatim = verbatim
        self._descriptor = descriptor
        self._label = label
        self._uuid = hashlib.sha256(f"smolpack {label}".encode()).digest()[:16]
        self._used_blocks = [
            self._inode_table(group) + ext4.INODE_TABLE_BLOCKS - group * BLOCKS_PER_GROUP
            for group in range(group_count)
        ]
        self._group = 0  # the one being filled
        self._folder_counts: Counter[int] = Counter()

    def write(self, root: Node) -> None:
        links = count_links(root)
        others = [node for node in links if node is not root]
        numbers = {root: _ROOT_INODE} | {
            node: ext4.FIRST_INODE + at for at, node in enumerate(others)
        }
        inode_count = ext4.FIRST_INODE - 1 + len(others)
        if inode_count > len(self._used_blocks) * INODES_PER_GROUP:
            raise self._too_small()
        parents = {node: parent for _, node, parent in walk(root) if node.is_folder}

        self._write_journal()
        for node, number in numbers.items():
            content, size = node.content, node.size
            if node.is_folder:
                entries = [(b".", node), (b"..", parents[node]), *sorted(node.children.items())]
                data = _encode_folder([(numbers[each], name, each) for name, each in entries])
                content, size = InMemory(data), len(data)
                self._folder_counts[(number - 1) // INODES_PER_GROUP] += 1
            self._write_node(number, node, links[node], content, size)
        self._write_groups(inode_count)

    def _too_small(self) -> BuildError:
        return BuildError(
            f"the files do not fit on the {self._label} disk", "Raise `storage` in the Smolfile."
        )

    @staticmethod
    def _inode_table(group: int) -> int:
        return ext4.first_own_block(group) + 2  # after the two bitmaps

    def _put(self, block: int, data: bytes, offset: int = 0) -> None:
        if not is_zero(data):
            write_at(self._descriptor, data, block * BLOCK + offset)

    def _allocate(self, count: int) -> list[Run]:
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

    def _store_block(self, data: bytes) -> int:
        block = self._allocate(1)[0].start
        self._put(block, data)
        return block

    def _write_journal(self) -> None:
        runs = self._allocate(_JOURNAL_BLOCKS)
        header = struct.pack(
            ">III IIIII 16x 16sI",
            _JOURNAL_MAGIC,
            4,
            0,
            BLOCK,
            _JOURNAL_BLOCKS,
            1,
            1,
            0,
            self._uuid,
            1,
        )
        self._put(runs[0].start, header)
        extents, block_count = self._extent_tree([(0, run) for run in runs])
        node = Node(stat.S_IFREG | 0o600)
        size = _JOURNAL_BLOCKS * BLOCK
        self._write_inode(ext4.JOURNAL_INODE, node, 1, size, extents, block_count)

    def _write_node(self, number: int, node: Node, links: int, content: Content, size: int) -> None:
        if node.is_symlink and size < _INODE_ROOM:
            room, block_count = node.read(), None
        elif node.is_file or node.is_folder or node.is_symlink:
            room, block_count = self._extent_tree(list(self._write_data(content, size)))
        else:
            room, block_count = struct.pack("<4xI", device_number(node)), None
        self._write_inode(number, node, links, size, room, block_count)

    def _write_data(self, content: Content, size: int) -> Iterator[tuple[int, Run]]:
        """Yields each run with its first block in the file. Holes stay holes."""
        for position, length in _used_blocks(content, size):
            for run in self._allocate(length):
                for within in range(0, run.length * BLOCK, MIB):
                    offset = position * BLOCK + within
                    step = min(MIB, run.length * BLOCK - within, size - offset)
                    self._put(run.start, content.read(offset, step), within)
                yield position, run
                position += run.length

    def _extent_tree(self, runs: Sequence[tuple[int, Run]]) -> tuple[bytes, int]:
        """Returns the tree's root, and how many blocks the data and the tree take."""
        entries: list[bytes] = []
        block_count = depth = 0
        for position, run in runs:
            entries.append(ext4.EXTENT.pack(position, run.length, 0, run.start))
            block_count += run.length
        in_inode, in_block = _INODE_ROOM // 12 - 1, BLOCK // 12 - 1
        while len(entries) > in_inode:
            blocks = [entries[at : at + in_block] for at in range(0, len(entries), in_block)]
            entries = [
                block[0][:4]
                + struct.pack("<Q", self._store_block(_extents(block, in_block, depth)))
                for block in blocks
            ]
            block_count += len(blocks)
            depth += 1
        return _extents(entries, in_inode, depth), block_count

    def _write_inode(
        self, number: int, node: Node, links: int, size: int, room: bytes, block_count: int | None
    ) -> None:
        """`block_count` is None if `room` holds something other than extents."""
        if links > _MAX_LINKS and not node.is_folder:
            raise BuildError(f"a file on the {self._label} disk has more than {_MAX_LINKS} links")
        spare, xattrs = encode_xattrs(storable_xattrs(node, verbatim=self._verbatim))
        xattr_block = self._store_block(xattrs) if xattrs else 0
        sectors = ((block_count or 0) + bool(xattrs)) * (BLOCK // 512)
        seconds, nanoseconds = divmod(node.mtime_ns, SECOND)
        seconds = max(-(1 << 31), min(seconds, (1 << 34) - (1 << 31) - 1))
        times = [seconds & 0xFFFFFFFF] * 3
        time_extensions = [nanoseconds << 2 | (seconds + (1 << 31)) >> 32] * 3
        inode = _INODE.pack(
            *(node.mode, node.uid & 0xFFFF, size & 0xFFFFFFFF, *times, 0, node.gid & 0xFFFF),
            links if links <= _MAX_LINKS else 1,
            sectors & 0xFFFFFFFF,
            0 if block_count is None else ext4.USES_EXTENTS,
            *(room, xattr_block, size >> 32, sectors >> 32, 0, node.uid >> 16, node.gid >> 16),
            *(_EXTRA_INODE_SIZE, *time_extensions),
        )
        inode = inode.ljust(_OLD_INODE_SIZE + _EXTRA_INODE_SIZE, b"\0") + spare
        group, index = divmod(number - 1, INODES_PER_GROUP)
        self._put(self._inode_table(group), inode, index * ext4.INODE_SIZE)

    def _write_groups(self, inode_count: int) -> None:
        group_count = len(self._used_blocks)
        descriptors = [self._write_bitmaps(group, inode_count) for group in range(group_count)]
        for group in range(group_count):
            if ext4.has_superblock(group):
                offset = 0 if group else ext4.SUPERBLOCK_OFFSET
                self._put(group * BLOCKS_PER_GROUP, self._superblock(group, inode_count), offset)
            if ext4.has_descriptors(group):
                first = group - group % ext4.GROUPS_PER_DESCRIPTOR_BLOCK
                block = b"".join(descriptors[first : first + ext4.GROUPS_PER_DESCRIPTOR_BLOCK])
                self._put(ext4.descriptor_block(group), block)

    def _write_bitmaps(self, group: int, inode_count: int) -> bytes:
        """Returns the group's descriptor."""
        bitmap = ext4.first_own_block(group)
        blocks = self._used_blocks[group]
        inodes = min(max(inode_count - group * INODES_PER_GROUP, 0), INODES_PER_GROUP)
        flags = ext4.TABLE_ZEROED
        if inodes:
            self._put(bitmap + 1, _bits(inodes, INODES_PER_GROUP).ljust(BLOCK, b"\xff"))
        else:
            flags |= ext4.INODES_UNUSED
        # e2fsck wants the last group's bitmap to be real.
        if inodes or group <= self._group or group == len(self._used_blocks) - 1:
            self._put(bitmap, _bits(blocks, BLOCKS_PER_GROUP))
        else:
            flags |= ext4.BLOCKS_UNUSED
        free_inodes = INODES_PER_GROUP - inodes
        descriptor = ext4.DESCRIPTOR.pack(
            *(bitmap, bitmap + 1, bitmap + 2, BLOCKS_PER_GROUP - blocks, free_inodes),
            *(self._folder_counts[group], flags, free_inodes),
        )
        checksum = _crc16(self._uuid + struct.pack("<I", group) + descriptor)
        return descriptor + struct.pack("<H", checksum)

    def _superblock(self, group: int, inode_count: int) -> bytes:
        groups = len(self._used_blocks)
        blocks, inodes = groups * BLOCKS_PER_GROUP, groups * INODES_PER_GROUP
        made = FIXED_TIME // SECOND
        superblock = bytearray(1024)
        for offset, layout, *values in (
            (0x00, "III", inodes, blocks, 0),  # no blocks are kept back for root
            (0x0C, "II", blocks - sum(self._used_blocks), inodes - inode_count),
            (0x18, "II", 2, 2),  # blocks and clusters are 1024 << 2
            (0x20, "III", BLOCKS_PER_GROUP, BLOCKS_PER_GROUP, INODES_PER_GROUP),
            (0x30, "IHh", made, 0, -1),  # never due for a check
            (0x38, "HHH", ext4.MAGIC, 1, 2),  # clean; on errors, remount read-only
            (0x40, "I", made),
            (0x4C, "I4xIHH", 1, ext4.FIRST_INODE, ext4.INODE_SIZE, group),  # revision 1
            (0x5C, "III", ext4.COMPAT, ext4.INCOMPAT, ext4.RO_COMPAT),
            (0x68, "16s16s", self._uuid, self._label.encode()),
            (0xE0, "I", ext4.JOURNAL_INODE),
            (0xEC, "16sB", self._uuid, 1),  # folders hash with this seed, by half MD4
            (0x15C, "HHI", _EXTRA_INODE_SIZE, _EXTRA_INODE_SIZE, 1),  # signed, on either CPU
        ):
            struct.pack_into(f"<{layout}", superblock, offset, *values)
        return bytes(superblock)


def _used_blocks(content: Content, size: int) -> list[Run]:
    """The blocks of a file that are no holes."""
    used: list[Run] = []
    for offset, length, _ in content.runs if isinstance(content, Sparse) else [(0, size, 0)]:
        first, end = offset // BLOCK, -(-min(offset + length, size) // BLOCK)
        if length and first < end:
            if used and first <= sum(used[-1]):
                last = used.pop()
                first, end = last.start, max(end, sum(last))
            used.append(Run(first, end - first))
    return used


def _bits(count: int, total: int) -> bytes:
    return ((1 << count) - 1).to_bytes(total // 8, "little")


def _extents(entries: Sequence[bytes], room: int, depth: int) -> bytes:
    return ext4.EXTENT_HEADER.pack(ext4.EXTENT_MAGIC, len(entries), room, depth) + b"".join(entries)


def _encode_folder(entries: Sequence[tuple[int, bytes, Node]]) -> bytes:
    lengths = [_ENTRY.size + len(name) + -len(name) % 4 for _, name, _ in entries]
    data = bytearray()
    for (number, name, node), length, following in zip(
        entries, lengths, [*lengths[1:], BLOCK], strict=True
    ):
        room = BLOCK - len(data) % BLOCK
        if length + following > room:  # the last entry of a block reaches to its end
            length = room
        data += (_ENTRY.pack(number, length, len(name), entry_type(node)) + name).ljust(
            length, b"\0"
        )
    return bytes(data)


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
