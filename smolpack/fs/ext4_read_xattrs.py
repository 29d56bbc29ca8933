"""Decodes ext4's extended attributes. Malformed ones raise ValueError or struct.error."""

import struct
from collections.abc import Iterator

from smolpack.fs.inode_read import XATTR_PREFIXES

_MAGIC = struct.pack("<I", 0xEA020000)
_BLOCK_HEADER_SIZE = 32
_ENTRY = struct.Struct("<BBHII4x")
_ACL_NAMESPACES = (2, 3)
_NAMED_USER, _NAMED_GROUP = 2, 8
_NO_ID = b"\xff" * 4


def decode_xattrs(spare: bytes, block: bytes) -> dict[bytes, bytes]:
    """`spare` is the inode's end, and `block` its block of attributes, if it has one."""
    if block and not block.startswith(_MAGIC):
        raise ValueError
    xattrs = dict(_decode(block, _BLOCK_HEADER_SIZE)) if block else {}
    if spare.startswith(_MAGIC):
        xattrs.update(_decode(spare[len(_MAGIC) :], 0))
    return xattrs


def _decode(area: bytes, at: int) -> Iterator[tuple[bytes, bytes]]:
    room = len(area)
    while any(area[at : at + 4]):
        name_size, namespace, start, value_inode, size = _ENTRY.unpack_from(area, at)
        at += _ENTRY.size
        name, value = area[at : at + name_size], area[start : start + size]
        room -= size  # values that overlap could add up to far more than a block
        if value_inode or (len(name), len(value)) != (name_size, size) or room < 0:
            raise ValueError
        if namespace in XATTR_PREFIXES:
            is_acl = namespace in _ACL_NAMESPACES
            yield XATTR_PREFIXES[namespace] + name, _full_acl(value) if is_acl else value
        at += name_size + -name_size % 4


def _full_acl(compact: bytes) -> bytes:
    """As a program sees it. ext4 keeps an id only in the entries for named users and groups."""
    entries, at = [struct.pack("<I", 2)], 4
    while at < len(compact):
        size = 8 if compact[at] in (_NAMED_USER, _NAMED_GROUP) else 4
        if at + size > len(compact):
            raise ValueError
        entries.append((compact[at : at + size] + _NO_ID)[:8])
        at += size
    return b"".join(entries)
