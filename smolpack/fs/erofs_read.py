"""Read the EROFS format of spec/machine.md lazily, fetching only the blocks that are needed."""

import stat
import struct
from collections.abc import Iterator

from smolpack.fs.erofs import MAGIC, SLOT, SUPERBLOCK_OFFSET, XATTR
from smolpack.fs.inode_read import BLOCK, DataRun, Disk, Filesystem, Inode, Status, decode_device
from smolpack.fs.tree import XATTR_PREFIXES

# Magic, the block size's logarithm, the root, the inodes' first block, incompatible features.
_SUPERBLOCK = struct.Struct("<I8xBxH24xI36xI")
_INODE = struct.Struct("<HHH2xQI4xIIqII16x")
_ENTRY = struct.Struct("<QH2x")
_XATTR_HEADER_SIZE = 12
_PLAIN, _INLINE = 1, 1 | 2 << 1  # both use the extended inode form


class Erofs(Filesystem):
    def __init__(self, disk: Disk, label: str) -> None:
        super().__init__(disk, label)
        superblock = self.read(SUPERBLOCK_OFFSET, _SUPERBLOCK.size)
        magic, block_bits, root, first_block, features = _SUPERBLOCK.unpack(superblock)
        if (magic, 1 << block_bits, features) != (MAGIC, BLOCK, 0):
            raise self.damaged("it is not in the EROFS format that bundles use")
        self._start: int = first_block * BLOCK
        self.root = self.open_root(root)

    def locate(self, number: int) -> int:
        offset = self._start + number * SLOT
        self.check_range(offset, _INODE.size)
        return offset

    def _read_inode(self, number: int) -> Inode:
        return _ErofsInode(self, number)


class _ErofsInode(Inode):
    def __init__(self, filesystem: Erofs, number: int) -> None:
        offset = filesystem.locate(number)
        fields = _INODE.unpack(filesystem.read(offset, _INODE.size))
        form, xattr_count, mode, size, address, uid, gid, seconds, nanoseconds, links = fields
        if form not in (_PLAIN, _INLINE):
            raise filesystem.damaged(f"inode {number} has a layout that bundles do not use")
        is_device = stat.S_ISCHR(mode) or stat.S_ISBLK(mode)
        device = decode_device(address) if is_device else (0, 0)
        status = Status(mode, uid, gid, seconds * 10**9 + nanoseconds, size, device)
        super().__init__(filesystem, number, status, links)
        self._is_inline: bool = form == _INLINE
        self._address: int = address * BLOCK
        self._xattr_start = offset + _INODE.size
        self._xattr_size: int = xattr_count and _XATTR_HEADER_SIZE + 4 * (xattr_count - 1)

    def xattrs(self) -> dict[bytes, bytes]:
        data = self.filesystem.read(self._xattr_start, self._xattr_size)
        xattrs, at = {}, _XATTR_HEADER_SIZE
        if data and data[4]:
            raise self.filesystem.damaged(f"inode {self.number} has shared attributes")
        while at < len(data):
            name_size, namespace, value_size = XATTR.unpack_from(data, at)
            name_at = at + XATTR.size
            value_at = name_at + name_size
            end = value_at + value_size
            if end > len(data):
                raise self.filesystem.damaged(f"inode {self.number} has malformed attributes")
            if namespace in XATTR_PREFIXES:
                xattrs[XATTR_PREFIXES[namespace] + data[name_at:value_at]] = data[value_at:end]
            at = end + -end % 4
        return xattrs

    def _runs(self) -> Iterator[DataRun]:
        size = self.status.size
        if self._is_inline and size > BLOCK:
            raise self.filesystem.damaged(f"inode {self.number} is too large to be inline")
        if size:
            inline = self._xattr_start + self._xattr_size
            yield 0, size, inline if self._is_inline else self._address

    def entries_in(self, block: bytes) -> Iterator[tuple[bytes, int]]:
        # The names follow the entries, so the first name's offset gives the number of entries.
        table_size = _ENTRY.unpack_from(block)[1] if len(block) >= _ENTRY.size else 0
        if not 0 < table_size < len(block) or table_size % _ENTRY.size:
            raise self.filesystem.damaged(f"folder {self.number} is malformed")
        entries = list(_ENTRY.iter_unpack(block[:table_size]))
        ends = [start for _, start in entries[1:]] + [len(block.rstrip(b"\0"))]
        for (number, start), end in zip(entries, ends, strict=True):
            yield block[start:end], number
