"""Write a tree as an uncompressed EROFS image, already split into chunks.

The order is: superblock and inodes, long folders and symlinks, small files, large files. Data is
block-aligned and holds no addresses, so a file's chunks do not depend on its position.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from smolpack.errors import BuildError, UnsupportedError
from smolpack.fs.content import Content, InMemory, windows_with_data
from smolpack.fs.tree import (
    SECOND,
    Node,
    count_links,
    device_number,
    entry_type,
    storable_xattrs,
    walk,
)
from smolpack.limits import KIB, MAX_FILES, MAX_PART

BLOCK = 4096

# Larger chunks compress better; smaller ones resend less. docs/architecture.md has the figures.
LARGE_FILE = 64 * KIB
_LARGE_FILE_CHUNK = 512 * KIB
_AVERAGE_GROUP = 64 * KIB
_LARGEST_GROUP = 256 * KIB
_METADATA_CHUNK = 64 * KIB

MAGIC = 0xE0F5E1E2
_UUID = b"smolpack-rootfs."  # overlayfs needs a UUID that is not all zeros
_FEATURE_MTIME = 2
SUPERBLOCK_OFFSET = 1024
_SUPERBLOCK = struct.Struct("<IIIBBHQQIIII16s64x")
_INODE = struct.Struct("<HHH2xQIIIIqII16x")
_ENTRY = struct.Struct("<QHBx")
XATTR = struct.Struct("<BBH")
_XATTR_HEADER = bytes(12)
SLOT = 32  # an inode's number is its offset in these units
_EXTENDED, _INLINE = 1, 2 << 1

FolderBlock = list[tuple[bytes, Node]]


class Piece(NamedTuple):
    content: Content
    offset: int
    size: int


class Cut(NamedTuple):
    """One chunk of the image, not yet read, or a hole. Each piece is padded to a block."""

    pieces: list[Piece]
    hole: int = 0  # its size, which may be that of many chunks. A hole has no pieces.

    @property
    def size(self) -> int:
        return self.hole + sum(_padded(piece.size) for piece in self.pieces)

    def read(self) -> bytes:
        parts = [bytes(self.hole)] if self.hole else []
        for content, offset, size in self.pieces:
            parts.append(content.read(offset, size))
            if size % BLOCK:
                parts.append(bytes(-size % BLOCK))
        return b"".join(parts)


class Image:
    """The EROFS layout of a tree. The same tree always gives the same image."""

    def __init__(self, root: Node) -> None:
        self._links = count_links(root)
        if len(self._links) > MAX_FILES:
            raise UnsupportedError(f"the image has more than {MAX_FILES} files")
        self._folders: dict[Node, list[FolderBlock]] = {}
        self._small: dict[Node, bool] = {}  # the value says whether a chunk ends after the file
        self._large: dict[Node, None] = {}
        self._offsets: dict[Node, int] = {}  # of each inode
        self._addresses: dict[Node, int] = {}  # of each node's data, unless it is inline
        self._classify(root)
        self._metadata_size = self._place_metadata()
        self.size = self._metadata_size
        for node in (*self._small, *self._large):
            self._addresses[node] = self.size
            self.size += _padded(node.size)
        if self.size >= MAX_PART:
            raise UnsupportedError(f"the image is larger than {MAX_PART} bytes")

    def cuts(self) -> Iterator[Cut]:
        yield from _cut_evenly(InMemory(self._metadata()), self._metadata_size, _METADATA_CHUNK)
        group: list[Piece] = []
        group_size = 0
        for node, ends_group in self._small.items():
            group.append(Piece(node.content, 0, node.size))
            group_size += _padded(node.size)
            if ends_group or group_size >= _LARGEST_GROUP:
                yield Cut(group)
                group, group_size = [], 0
        if group:
            yield Cut(group)
        for node in self._large:
            yield from cut_large_file(node.content, node.size)

    def _classify(self, root: Node) -> None:
        for path, node, parent in walk(root):
            if node.is_folder:
                self._folders[node] = _fill_blocks({**node.children, b".": node, b"..": parent})
            elif node.is_file and node.size >= LARGE_FILE:
                self._large[node] = None
            elif node.is_file and node.size:
                # Cut by the file's own name and size, so that adding a file moves no other cut.
                draw = zlib.crc32(b"/".join(path)) % _AVERAGE_GROUP
                self._small.setdefault(node, draw < _padded(node.size))

    def _size(self, node: Node) -> int:
        if not node.is_folder:
            return node.size
        blocks = self._folders[node]
        return (len(blocks) - 1) * BLOCK + sum(_ENTRY.size + len(name) for name, _ in blocks[-1])

    def _place_metadata(self) -> int:
        position = SUPERBLOCK_OFFSET + _SUPERBLOCK.size
        outside = []
        for node in self._links:
            length = _INODE.size + len(_encode_xattrs(node))
            if node.is_folder or node.is_symlink:
                if length + self._size(node) <= BLOCK:
                    length += self._size(node)
                else:
                    outside.append(node)
            # Inline data may not cross a block.
            if position % BLOCK + length > BLOCK:
                position = _padded(position)
            self._offsets[node] = position
            position += length + -length % SLOT
        position = _padded(position)
        for node in outside:
            self._addresses[node] = position
            position += _padded(self._size(node))
        return position

    def _metadata(self) -> bytes:
        image = bytearray(self._metadata_size)
        root_number = next(iter(self._offsets.values())) // SLOT
        _SUPERBLOCK.pack_into(
            image,
            SUPERBLOCK_OFFSET,
            *(MAGIC, 0, _FEATURE_MTIME, BLOCK.bit_length() - 1, 0, root_number, len(self._links)),
            *(0, 0, self.size // BLOCK, 0, 0, _UUID),
        )
        for node, offset in self._offsets.items():
            data = self._data_in_metadata(node)
            inode = self._inode(node, data)
            if address := self._addresses.get(node):
                image[address : address + len(data)] = data
            else:
                inode += data
            image[offset : offset + len(inode)] = inode
        return bytes(image)

    def _data_in_metadata(self, node: Node) -> bytes:
        """Return a folder's entries, or a symlink's target."""
        if node.is_folder:
            return self._folder_data(node)
        return b"" if node.is_file else node.read()

    def _inode(self, node: Node, data: bytes) -> bytes:
        """Encode an inode with its extended attributes."""
        address, xattrs = self._addresses.get(node, 0), _encode_xattrs(node)
        fields = _INODE.pack(
            _EXTENDED | (_INLINE if data and not address else 0),
            (len(xattrs) - len(_XATTR_HEADER)) // 4 + 1 if xattrs else 0,
            node.mode,
            len(data) or node.size,
            address // BLOCK or device_number(node),
            0,  # an inode number for 32-bit programs, which Linux does not use
            node.uid,
            node.gid,
            *divmod(node.mtime_ns, SECOND),
            self._links[node],
        )
        return fields + xattrs

    def _folder_data(self, folder: Node) -> bytes:
        blocks = []
        for block in self._folders[folder]:
            name_offset = _ENTRY.size * len(block)
            entries = []
            for name, node in block:
                entries.append(
                    _ENTRY.pack(self._offsets[node] // SLOT, name_offset, entry_type(node))
                )
                name_offset += len(name)
            blocks.append(b"".join(entries + [name for name, _ in block]))
        return b"".join(block.ljust(BLOCK, b"\0") for block in blocks[:-1]) + blocks[-1]


def _padded(size: int) -> int:
    return size + -size % BLOCK


def cut_large_file(content: Content, size: int) -> Iterator[Cut]:
    return _cut_evenly(content, size, _LARGE_FILE_CHUNK)


def _cut_evenly(content: Content, size: int, step: int) -> Iterator[Cut]:
    position = 0
    for offset in windows_with_data(content, size, step):
        if position < offset:
            yield Cut([], offset - position)
        yield Cut([Piece(content, offset, min(step, size - offset))])
        position = offset + step
    if position < size:
        yield Cut([], _padded(size - position))


def _fill_blocks(entries: dict[bytes, Node]) -> list[FolderBlock]:
    """Sort entries into blocks by name, including `.` and `..`, for Linux's binary search."""
    blocks: list[FolderBlock] = []
    room = 0
    for name in sorted(entries):
        if _ENTRY.size + len(name) > room:
            blocks.append([])
            room = BLOCK
        blocks[-1].append((name, entries[name]))
        room -= _ENTRY.size + len(name)
    return blocks


def _encode_xattrs(node: Node) -> bytes:
    if not node.xattrs:
        return b""
    encoded = bytearray()
    for namespace, name, value in storable_xattrs(node):
        encoded += XATTR.pack(len(name), namespace, len(value)) + name + value
        encoded += bytes(-len(encoded) % 4)
    if len(encoded) // 4 >= 0xFFFF:
        raise BuildError("a file has more than 256 KiB of extended attributes")
    return _XATTR_HEADER + encoded if encoded else b""
