"""Encodes ext4's extended attributes."""

import itertools
import struct
from collections.abc import Sequence

from smolpack.errors import BuildError
from smolpack.fs.ext4_layout import BLOCK

_MAGIC = struct.pack("<I", 0xEA020000)
_BLOCK_HEADER = _MAGIC + struct.pack("<II20x", 1, 1)  # one user, one block
_ENTRY = struct.Struct("<BBHIII")
_END = 4  # zeros, after the last entry
_INODE_ROOM = 92  # of the inode's 256 bytes, after its fields and the magic number
_MOST_IN_INODE = (_INODE_ROOM - _END) // _ENTRY.size
_MAX_TRIES = 100_000

Xattr = tuple[int, bytes, bytes]  # namespace, rest of the name, value


def encode_xattrs(xattrs: Sequence[Xattr]) -> tuple[bytes, bytes]:
    """Returns the end of the inode, and a block. Either may be empty.

    The inode takes only what the block cannot, which a file that a guest wrote may need.
    """
    if not xattrs:
        return b"", b""
    stored = [
        (space, name, value if name else _compact_acl(value)) for space, name, value in xattrs
    ]
    stored.sort(key=lambda each: (each[0], len(each[1]), each[1]))  # as Linux expects
    excess = len(_BLOCK_HEADER) + sum(map(_size, stored)) + _END - BLOCK
    small = [each for each in stored if _size(each) + _END <= _INODE_ROOM]
    choices = (
        some for count in range(_MOST_IN_INODE + 1) for some in itertools.combinations(small, count)
    )
    for moved in itertools.islice(choices, _MAX_TRIES):
        if excess <= sum(map(_size, moved)) <= _INODE_ROOM - _END:
            spare = _MAGIC + _fill(b"", moved, _INODE_ROOM) if moved else b""
            return spare, _fill(_BLOCK_HEADER, [x for x in stored if x not in moved], BLOCK)
    raise BuildError("a file on a writable disk has more than 4 KiB of extended attributes")


def _size(xattr: Xattr) -> int:
    return _ENTRY.size + len(_padded(xattr[1])) + len(_padded(xattr[2]))


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _fill(front: bytes, xattrs: Sequence[Xattr], size: int) -> bytes:
    """Entries from the front, and values from the back."""
    back = b""
    for namespace, name, value in xattrs:
        back = _padded(value) + back
        offset = size - len(back) if value else 0
        checksum = _xattr_hash(name, _padded(value))
        front += _ENTRY.pack(len(name), namespace, offset, 0, len(value), checksum) + _padded(name)
    return front.ljust(size - len(back), b"\0") + back


def _compact_acl(acl: bytes) -> bytes:
    """ext4 keeps an id only in the entries for named users (2) and groups (8)."""
    entries = [acl[at : at + 8] for at in range(4, len(acl), 8)]
    return struct.pack("<I", 1) + b"".join(
        each if each[0] in (2, 8) else each[:4] for each in entries
    )


def _xattr_hash(name: bytes, padded_value: bytes) -> int:
    result = 0
    for byte in name:
        result = (result << 5 ^ result >> 27 ^ byte) & 0xFFFFFFFF
    for (word,) in struct.iter_unpack("<I", padded_value):
        result = (result << 16 ^ result >> 16 ^ word) & 0xFFFFFFFF
    return result
