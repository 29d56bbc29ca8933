"""Add files to a clean ext4 disk, changing as few of its chunks as possible.

Everything that is already on the disk stays where it is. New inodes and blocks come from the disk's
far end, which is usually empty, so their places depend on little but the new files themselves.
"""

import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from smolpack.errors import BuildError
from smolpack.fs.content import InMemory, data_between, pieces
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.groups import with_checksum
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, INODE_SIZE, INODES_PER_GROUP, Run
from smolpack.fs.ext4.read import Ext4, Ext4Inode
from smolpack.fs.ext4.write import NodeWriter, encode_folder
from smolpack.fs.inode_read import Disk, Inode
from smolpack.fs.tree import Node, show, walk
from smolpack.fs.upper_tree import node_of
from smolpack.support.files import is_zero, ranges_to_read, write_at

_SLOT = 16  # blocks. Space is taken in aligned slots of this size, which is that of a disk's chunk.
_LINKS_OFFSET = 0x1A  # in an inode
_USERS_OFFSET = 4  # in a block of attributes, which several inodes may share
_FREE_COUNTS = layout.SUPERBLOCK_OFFSET + 0x0C


class EditedDisk:
    """A disk whose changed chunks are copied into an empty file, at the same offsets."""

    def __init__(self, original: Disk, descriptor: int) -> None:
        self.original, self._descriptor = original, descriptor
        self.changed: set[int] = set()  # offsets

    def read(self, offset: int, size: int) -> bytes:
        """Read a range that is within one chunk."""
        if offset - offset % (_SLOT * BLOCK) in self.changed:
            return os.pread(self._descriptor, size, offset).ljust(size, b"\0")
        return self.original.read(offset, size)

    def write(self, offset: int, data: bytes) -> None:
        done = 0
        for number, within, size in pieces(offset, len(data), _SLOT * BLOCK):
            start, piece = number * _SLOT * BLOCK, data[done : done + size]
            done += size
            if start not in self.changed:
                old = self.original.read(start, _SLOT * BLOCK)
                if old[within : within + size] == piece:
                    continue
                self.changed.add(start)
                if not is_zero(old):
                    write_at(self._descriptor, old, start)
            write_at(self._descriptor, piece, start + within)

    def clear(self, offset: int, size: int) -> None:
        """Fill a range with zeros, visiting only the chunks that may hold something else."""
        end = min(offset + size, os.fstat(self._descriptor).st_size)
        written = ranges_to_read(self._descriptor, offset, end)
        for start, stop in [*written, *data_between(self.original, offset, offset + size)]:
            for number, within, count in pieces(start, stop - start, _SLOT * BLOCK):
                self.write(number * _SLOT * BLOCK + within, bytes(count))


def merge_into(disk: EditedDisk, label: str, contents: dict[bytes, Node]) -> None:
    """Merge a tree that has no hard links into the disk's root.

    A folder that the disk already has keeps its attributes. Anything else is replaced.
    """
    filesystem = Ext4(disk.original, label)
    filesystem.reads_reserved = True  # so that a replaced file gives those blocks back too
    space = _Space(disk, filesystem)
    writer = NodeWriter(space, verbatim=True)
    top = Node(stat.S_IFDIR, children=contents)
    existing = {top: filesystem.inode(layout.ROOT_INODE)}
    numbers, folders = {top: layout.ROOT_INODE}, list[tuple[Node, Node]]()
    for path, node, parent in walk(top):
        old = existing[parent].child(path[-1]) if path and parent in existing else None
        if old and old.is_folder:
            if not node.is_folder:
                raise filesystem.damaged(f"{show(path)} is a folder")
            existing[node], numbers[node] = old, old.number
        elif path:
            numbers[node] = space.new_inode()
        if node.is_folder:
            folders.append((node, parent))
            continue
        # Chunks begin at files that are chosen by name and size, so a file that grows shifts only
        # its neighbours within their chunks.
        if zlib.crc32(b"/".join(path)) % _SLOT * BLOCK < node.size:
            space.start_chunk()
        writer.write_node(numbers[node], node, 1, node.content, node.size)

    space.start_chunk()  # folders hold inode numbers, which a new file shifts
    for node, parent in folders:
        entries = {name: (numbers[each], each) for name, each in node.children.items()}
        attributes = node
        if old := existing.get(node):
            if all(each in existing for each in node.children.values()):
                continue
            old.prefetch_children(old.entries)
            for name, number in old.entries.items():
                if name not in entries:
                    entries[name] = number, Node(filesystem.inode(number).status.mode)
                elif entries[name][0] != number:
                    space.unlink(filesystem.inode(number))
            attributes = node_of(old, old.xattrs())
            space.clear_inode(old)
        listed = [(number, name, each) for name, (number, each) in sorted(entries.items())]
        data = encode_folder([(numbers[node], b".", node), (numbers[parent], b"..", node), *listed])
        links = 2 + sum(each.is_folder for _, each in entries.values())
        writer.write_node(numbers[node], attributes, links, InMemory(data), len(data))
    space.finish()


@dataclass
class _Group:
    offset: int  # of its descriptor
    bitmaps: tuple[int, int]  # the blocks that hold them
    table: int
    folders: int
    flags: int
    blocks: int  # a bit for each used block
    inodes: int
    were_free: tuple[int, int]

    @property
    def free(self) -> tuple[int, int]:
        return (
            BLOCKS_PER_GROUP - self.blocks.bit_count(),
            INODES_PER_GROUP - self.inodes.bit_count(),
        )


class _Space:
    """Allocates and frees blocks and inodes. A guest wrote the disk, so addresses are checked."""

    def __init__(self, disk: EditedDisk, filesystem: Ext4) -> None:
        self._disk, self._filesystem = disk, filesystem
        (block_count,) = struct.unpack("<I", filesystem.read(layout.SUPERBLOCK_OFFSET + 4, 4))
        filesystem.check_range(0, block_count * BLOCK)
        self._group_count = block_count // BLOCKS_PER_GROUP
        self._groups: dict[int, _Group] = {}
        self._slots, self._inodes = self._free_slots(), self._free_inodes()
        self._room = Run(0, 0)  # the rest of the current slot
        self._ahead = Run(0, 0)  # the free slots that directly follow it

    def start_chunk(self) -> None:
        self._room = Run(0, 0)

    def allocate(self, count: int) -> list[Run]:
        runs: list[Run] = []
        while count:
            start, room = self._room if self._room.length else self._take_slots(count)
            length = min(count, room)
            self._room, count = Run(start + length, room - length), count - length
            group, index = divmod(start, BLOCKS_PER_GROUP)
            self._group(group).blocks |= (1 << length) - 1 << index
            if runs and sum(runs[-1]) == start and index:  # an extent is at most a group long
                start, length = runs[-1].start, runs.pop().length + length
            runs.append(Run(start, length))
        return runs

    def put(self, block: int, data: bytes, offset: int = 0) -> None:
        self._filesystem.check_range(block * BLOCK + offset, len(data))
        self._disk.write(block * BLOCK + offset, data)

    def clear(self, offset: int, size: int) -> None:
        self._filesystem.check_range(offset, size)
        self._disk.clear(offset, size)

    def store_block(self, data: bytes) -> int:
        block = self.allocate(1)[0].start
        self.put(block, data)
        return block

    def new_inode(self) -> int:
        return next(self._inodes)

    def put_inode(self, number: int, inode: bytes, *, is_folder: bool) -> None:
        self._group((number - 1) // INODES_PER_GROUP).folders += is_folder
        self.put(0, inode.ljust(INODE_SIZE, b"\0"), self._filesystem.locate(number))

    def unlink(self, inode: Inode) -> None:
        if self._count_down(self._filesystem.locate(inode.number) + _LINKS_OFFSET, "<H"):
            self.clear_inode(inode)
            group, index = divmod(inode.number - 1, INODES_PER_GROUP)
            self._group(group).inodes &= ~(1 << index)

    def clear_inode(self, inode: Inode) -> None:
        """Free an inode's blocks. They are zeroed, so that a replaced file does not travel."""
        assert isinstance(inode, Ext4Inode)
        runs, shared = inode.blocks(), inode.xattr_block
        if shared and self._count_down(shared * BLOCK + _USERS_OFFSET, "<I"):
            runs.append(Run(shared, 1))
        for run in runs:
            for group, index, count in pieces(*run, BLOCKS_PER_GROUP):
                self._group(group).blocks &= ~((1 << count) - 1 << index)
            self.clear(run.start * BLOCK, run.length * BLOCK)
        self._group((inode.number - 1) // INODES_PER_GROUP).folders -= inode.is_folder
        self.put(0, bytes(INODE_SIZE), self._filesystem.locate(inode.number))

    def finish(self) -> None:
        """Write the bitmaps, the descriptors and the superblock's counts."""
        uuid = self._filesystem.read(layout.SUPERBLOCK_OFFSET + 0x68, 16)
        blocks, inodes = struct.unpack("<II", self._filesystem.read(_FREE_COUNTS, 8))
        for number, group in self._groups.items():
            flags = group.flags & ~layout.BLOCKS_UNUSED
            self.put(group.bitmaps[0], group.blocks.to_bytes(BLOCK, "little"))
            if group.inodes or not flags & layout.INODES_UNUSED:
                flags &= ~layout.INODES_UNUSED
                used = group.inodes.to_bytes(INODES_PER_GROUP // 8, "little")
                self.put(group.bitmaps[1], used.ljust(BLOCK, b"\xff"))
            never_used = INODES_PER_GROUP - group.inodes.bit_length()
            fields = *group.bitmaps, group.table, *group.free, group.folders & 0xFFFF, flags
            descriptor = layout.DESCRIPTOR.pack(*fields, never_used)
            self.put(0, with_checksum(uuid, number, descriptor), group.offset)
            blocks += group.free[0] - group.were_free[0]
            inodes += group.free[1] - group.were_free[1]
        self.put(0, struct.pack("<II", blocks & 0xFFFFFFFF, inodes & 0xFFFFFFFF), _FREE_COUNTS)

    def _count_down(self, offset: int, form: str) -> bool:
        """Take one from a count of references, and return whether that was the last."""
        self._filesystem.check_range(offset, struct.calcsize(form))
        (count,) = struct.unpack(form, self._disk.read(offset, struct.calcsize(form)))
        self.put(0, struct.pack(form, max(count - 1, 0)), offset)
        return bool(count == 1)

    def _take_slots(self, count: int) -> Run:
        """Take adjacent slots, but no more than `count` blocks need."""
        start, free = self._ahead if self._ahead.length else next(self._slots)
        length = min(count + -count % _SLOT, free)
        self._ahead = Run(start + length, free - length)
        return Run(start, length)

    def _free_slots(self) -> Iterator[Run]:
        for number in reversed(range(self._group_count)):
            bitmap = self._group(number).blocks.to_bytes(BLOCK, "little")
            for zeros in re.finditer(rb"\0+", bitmap):
                first, end = -(-zeros.start() * 8 // _SLOT), zeros.end() * 8 // _SLOT
                if first < end:
                    yield Run(number * BLOCKS_PER_GROUP + first * _SLOT, (end - first) * _SLOT)
        raise self._too_small()

    def _free_inodes(self) -> Iterator[int]:
        for number in reversed(range(self._group_count)):
            group = self._group(number)
            for index in range(INODES_PER_GROUP):
                if not group.inodes >> index & 1:
                    group.inodes |= 1 << index
                    yield number * INODES_PER_GROUP + index + 1
        raise self._too_small()

    def _group(self, number: int) -> _Group:
        if number not in self._groups:
            read = self._filesystem.read
            if number >= self._group_count:
                raise self._filesystem.damaged("a file is outside its filesystem")
            position = number % layout.GROUPS_PER_DESCRIPTOR_BLOCK
            offset = layout.descriptor_block(number - position) * BLOCK
            offset += position * layout.DESCRIPTOR_SIZE
            fields = layout.DESCRIPTOR.unpack(read(offset, layout.DESCRIPTOR.size))
            block_map, inode_map, table, free_blocks, free_inodes, folders, flags, _ = fields
            blocks = int.from_bytes(read(block_map * BLOCK, BLOCK), "little")
            inodes = int.from_bytes(read(inode_map * BLOCK, INODES_PER_GROUP // 8), "little")
            if flags & layout.BLOCKS_UNUSED:  # it has only its own metadata, at its start
                blocks = (1 << max(BLOCKS_PER_GROUP - free_blocks, 0)) - 1
            if flags & layout.INODES_UNUSED:
                inodes = 0
            bitmaps, free = (block_map, inode_map), (free_blocks, free_inodes)
            self._groups[number] = _Group(
                offset, bitmaps, table, folders, flags, blocks, inodes, free
            )
        return self._groups[number]

    def _too_small(self) -> BuildError:
        label = self._filesystem.label
        return BuildError(
            f"the files do not fit on the {label} disk",
            f"Raise `{'overlay' if label == 'delta' else 'storage'}` in the Smolfile.",
        )
