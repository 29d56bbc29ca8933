"""Read the ext4 format of spec/machine.md lazily, fetching only the blocks that are needed."""

import itertools
import stat
import struct
from collections.abc import Iterator

from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.htree import half_md4, leaf_for
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, INODE_SIZE, INODES_PER_GROUP, Run
from smolpack.fs.ext4.xattrs import decode_xattrs
from smolpack.fs.inode_read import DataRun, Disk, Filesystem, Inode, Status, decode_device

_INODE = struct.Struct("<HHI8xI4xHH4xI4x60s4xII8xHH4xH6xI")
_ENTRY = struct.Struct("<IHBx")
_GROUP = BLOCKS_PER_GROUP * BLOCK
_ROOM_OFFSET = 40
_INDEXED = 0x1000
_UNSIGNED_HASH = 2
_DEEPEST_TREE = 5
_DIRECT_BLOCKS = 12


class Ext4(Filesystem):
    block_size, inode_size = BLOCK, INODE_SIZE
    uses_indexes = True
    reads_reserved = False  # whether unwritten extents count as data instead of holes

    def __init__(self, disk: Disk, label: str) -> None:
        super().__init__(disk, label)
        superblock = self.read(layout.SUPERBLOCK_OFFSET, 1024)
        self._read_geometry(superblock)
        self._inode_count = int.from_bytes(superblock[:4], "little")
        self._hash_seed = superblock[0xEC:0xFC]
        self._hash_is_signed = not superblock[0x160] & _UNSIGNED_HASH
        self.root = self.open_root(layout.ROOT_INODE)

    def _read_geometry(self, superblock: bytes) -> None:
        # A journal that still needs replaying shows as one more incompatible feature.
        shape = struct.unpack_from("<I4xI4xI12xH30xH6xI", superblock, 0x18)
        if shape != (
            2,
            BLOCKS_PER_GROUP,
            INODES_PER_GROUP,
            layout.MAGIC,
            INODE_SIZE,
            layout.INCOMPAT,
        ):
            raise self.damaged(
                "it was not cleanly stopped, or is not in the ext4 format that bundles use"
            )

    def locate(self, number: int) -> int:
        if number != layout.ROOT_INODE and not layout.FIRST_INODE <= number <= self._inode_count:
            raise self.damaged(f"inode {number} is out of range")
        group, index = divmod(number - 1, INODES_PER_GROUP)
        offset = self.descriptor(group)[2] * BLOCK + index * INODE_SIZE
        self.check_range(offset, INODE_SIZE)
        return offset

    @property
    def group_count(self) -> int:
        return min(self._inode_count // INODES_PER_GROUP, -(-self.disk.size // _GROUP))

    def descriptor(self, group: int) -> tuple[int, ...]:
        position = group % layout.GROUPS_PER_DESCRIPTOR_BLOCK
        start = (
            layout.descriptor_block(group - position) * BLOCK + position * layout.DESCRIPTOR_SIZE
        )
        return layout.DESCRIPTOR.unpack(self.read(start, layout.DESCRIPTOR.size))

    def _read_inode(self, number: int) -> Inode:
        return Ext4Inode(self, number)

    def hash_name(self, name: bytes) -> int:
        return half_md4(name, self._hash_seed, signed=self._hash_is_signed)


class Ext4Inode(Inode):
    filesystem: Ext4

    def __init__(self, filesystem: Ext4, number: int) -> None:
        self._offset = filesystem.locate(number)
        self._raw = filesystem.read(self._offset, filesystem.inode_size).ljust(INODE_SIZE, b"\0")
        self._block, self._map_blocks = filesystem.block_size, set[int]()
        fields = _INODE.unpack_from(self._raw)
        mode, uid, size, seconds, gid, links, self._flags, self._room = fields[:8]
        self.xattr_block, high_size, high_uid, high_gid, self._extra_size, fine_time = fields[8:]
        if not links:
            raise filesystem.damaged(f"a folder refers to inode {number}, which is deleted")
        if self._extra_size < 12:
            fine_time = 0
        seconds += ((fine_time & 3) - (seconds >> 31)) << 32
        device = (0, 0)
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            short, long = struct.unpack_from("<II", self._room)
            device = decode_device(short & 0xFFFF or long)
        owner = high_uid << 16 | uid, high_gid << 16 | gid
        mtime_ns = seconds * 10**9 + (fine_time >> 2)
        status = Status(mode, *owner, mtime_ns, high_size << 32 | size, device)
        super().__init__(filesystem, number, status, links)

    @property
    def raw_ctime(self) -> bytes:
        """The seconds and nanoseconds of the inode's last change, to be compared."""
        return self._raw[0xC:0x10] + self._raw[0x84:0x88]

    def xattrs(self) -> dict[bytes, bytes]:
        spare = self._raw[layout.OLD_INODE_SIZE + self._extra_size :]
        start = self.xattr_block * self._block
        block = self.filesystem.read(start, self._block) if start else b""
        try:
            return decode_xattrs(spare, block)
        except (ValueError, struct.error):
            raise self.filesystem.damaged(f"inode {self.number} has malformed attributes") from None

    def blocks(self) -> list[Run]:
        """Return the blocks of the file's data and of its map, including any past its end."""
        _ = self.content  # this checks the runs
        # Only a short symlink's run is smaller than a block, and that one is inside the inode.
        data = [
            Run(start // BLOCK, size // BLOCK) for _, size, start in self._runs() if size >= BLOCK
        ]
        return data + [Run(block, 1) for block in sorted(self._map_blocks)]

    def find(self, name: bytes) -> int | None:
        """Look up a name, using a large folder's index to avoid fetching a chunk per block."""
        if self._flags & _INDEXED and self.filesystem.uses_indexes and "entries" not in vars(self):
            leaf = leaf_for(self.filesystem.hash_name(name), self._folder_block)
            if leaf is not None:
                return dict(self.entries_in(self._folder_block(leaf))).get(name)
        return super().find(name)

    def parent(self) -> int:
        """Return the inode number of a folder's parent."""
        return dict(itertools.islice(self.entries_in(self._folder_block(0)), 2)).get(b"..", 0)

    def _folder_block(self, position: int) -> bytes:
        return self.content.read(position * BLOCK, BLOCK)

    def entries_in(self, block: bytes) -> Iterator[tuple[bytes, int]]:
        """Yield a block's entries. Index blocks look like unused entries, so they are skipped."""
        at = 0
        while at < len(block):
            fits = at + _ENTRY.size <= len(block)
            number, length, name_size = _ENTRY.unpack_from(block, at) if fits else (0, 0, 0)
            if length % 4 or not _ENTRY.size + name_size <= length <= len(block) - at:
                raise self.filesystem.damaged(f"folder {self.number} is malformed")
            if number:
                yield block[at + _ENTRY.size : at + _ENTRY.size + name_size], number
            at += length

    def _runs(self) -> Iterator[DataRun]:
        mode = self.status.mode
        if stat.S_ISLNK(mode) and self.status.size < layout.INODE_ROOM:
            yield 0, self.status.size, self._offset + _ROOM_OFFSET
        elif self._flags & layout.USES_EXTENTS:
            yield from self._extents(self._room, None, ())
        elif stat.S_ISREG(mode) or stat.S_ISLNK(mode) or self.is_folder:  # after `chattr -e`
            position = 0
            for slot, block in enumerate(struct.unpack("<15I", self._room)):
                depth = max(slot - _DIRECT_BLOCKS + 1, 0)
                yield from self._mapped(block, depth, position)
                position += (self._block // 4) ** depth

    def _extents(self, node: bytes, wanted: int | None, way: tuple[int, ...]) -> Iterator[DataRun]:
        magic, count, _, depth = layout.EXTENT_HEADER.unpack_from(node)
        end = (count + 1) * layout.EXTENT.size
        is_sound = magic == layout.EXTENT_MAGIC and end <= len(node) and depth <= _DEEPEST_TREE
        if not is_sound or wanted not in (None, depth):
            raise self.filesystem.damaged(f"inode {self.number} has a malformed extent tree")
        entries = node[layout.EXTENT.size : end]
        if depth == 0:
            for position, length, high, low in layout.EXTENT.iter_unpack(entries):
                is_reserved, size = length > layout.LONGEST_EXTENT, self._block
                if self.filesystem.reads_reserved or not is_reserved:
                    length -= layout.LONGEST_EXTENT * is_reserved
                    yield position * size, length * size, (high << 32 | low) * size
            return
        for slot, (low, high) in enumerate(struct.iter_unpack("<4xIH2x", entries)):
            below = self._tree_block(high << 32 | low, (*way, slot))
            yield from self._extents(below, depth - 1, (*way, slot))

    def _mapped(self, block: int, depth: int, position: int) -> Iterator[DataRun]:
        if block and depth == 0:
            yield position * self._block, self._block, block * self._block
        elif block:
            pointers = struct.iter_unpack("<I", self._tree_block(block, (depth, position)))
            step = (self._block // 4) ** (depth - 1)
            for slot, (below,) in enumerate(pointers):
                yield from self._mapped(below, depth - 1, position + slot * step)

    def _tree_block(self, block: int, place: tuple[int, ...]) -> bytes:
        self.filesystem.claim("block of a file's map", block, (self.number, place))
        self._map_blocks.add(block)
        return self.filesystem.read(block * self._block, self._block)
