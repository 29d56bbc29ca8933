"""Reads and writes the list of files that a bundle shipped in /workspace (see spec/machine.md).

The list is on the workspace disk, so every checkpoint and fork has it. A rebase compares files with
the list, to tell the machine's changes from the new bundle's.
"""

import hashlib
import stat
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.fs.content import nonzero_windows
from smolpack.fs.inode_read import Inode
from smolpack.fs.tally import Tally
from smolpack.fs.tree import Node, new_file, new_folder, storable_xattrs, walk
from smolpack.limits import KIB, MAX_DEPTH, MAX_SHIPPED_LIST, MIB

FOLDER = b"shipped"

_MAGIC = b"shipped1"
_HEADER = struct.Struct("<8s32sI")  # the magic, the stamp, and the size of the records
_RECORD = struct.Struct("<HHII16s8sB")  # the depth, five fields of an entry, and its name's size
_PIECE = MIB  # the guest's init writes a file in one request
_WINDOW = 64 * KIB


class Entry(NamedTuple):
    mode: int
    uid: int
    gid: int
    content: bytes  # a hash that covers the type, and all the contents of a folder
    xattrs: bytes  # a hash
    children: dict[bytes, "Entry"]

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def is_same(self, other: "Entry | None") -> bool:
        return other is not None and self[:5] == other[:5]


def list_tree(root: Node, *, verbatim: bool = False) -> Entry:
    """Hash every file in a tree. `verbatim` has the same meaning as in `write_ext4`."""
    entries: dict[Node, Entry] = {}
    for node in reversed([node for _, node, _ in walk(root)]):
        if node not in entries:
            entries[node] = _entry(node, entries, verbatim=verbatim)
    return entries[root]


def list_merged(old: Entry | None, added: Node) -> Entry:
    """List a folder after `added` is merged into it. Its existing folders keep their attributes."""
    olds, entries = {added: old}, dict[Node, Entry]()
    for path, node, parent in walk(added):
        if path:
            olds[node] = above.children.get(path[-1]) if (above := olds[parent]) else None
    for node, before in reversed(olds.items()):
        if before and before.is_folder:
            children = before.children | {
                name: entries[each] for name, each in node.children.items()
            }
            children = dict(sorted(children.items()))
            content = _hash(_content(node, children))[:16]
            entries[node] = before._replace(content=content, children=children)
        else:
            entries[node] = _entry(node, entries, verbatim=True)
    return entries[added]


def _entry(node: Node, entries: dict[Node, Entry], *, verbatim: bool) -> Entry:
    children = {name: entries[node.children[name]] for name in sorted(node.children)}
    content, xattrs = _hash(_content(node, children))[:16], hash_xattrs(node, verbatim=verbatim)
    return Entry(node.mode, node.uid, node.gid, content, xattrs, children)


def hash_xattrs(node: Node, *, verbatim: bool = True) -> bytes:
    return _hash(
        struct.pack("<BII", space, len(name), len(value)) + name + value
        for space, name, value in storable_xattrs(node, verbatim=verbatim)
    )[:8]


def _hash(blocks: Iterable[bytes]) -> bytes:
    hasher = hashlib.sha256()
    for block in blocks:
        hasher.update(block)
    return hasher.digest()


def _content(node: Node, children: dict[bytes, Entry]) -> Iterator[bytes]:
    """Yield the bytes to hash. Zeros are skipped, so holes are free and hash the same as zeros."""
    size = node.size if node.is_file or node.is_symlink else 0
    yield struct.pack("<HQII", stat.S_IFMT(node.mode), size, *node.device)
    yield from (_record(0, name, entry) for name, entry in children.items())
    for offset, data in nonzero_windows(node.content, size, _WINDOW):
        yield from (struct.pack("<Q", offset), data)


def _record(depth: int, name: bytes, entry: Entry) -> bytes:
    return _RECORD.pack(depth, *entry[:5], len(name)) + name


def encode_list(top: Entry, stamp: bytes = b"") -> bytes:
    """Encode the list, or return empty bytes if it would exceed the size limit."""
    records = bytearray()
    pending = [(0, b"", top)]
    while pending:
        depth, name, entry = pending.pop()
        records += _record(depth, name, entry)
        if _HEADER.size + len(records) > MAX_SHIPPED_LIST:
            return b""
        pending += [(depth + 1, *each) for each in reversed(entry.children.items())]
    return _HEADER.pack(_MAGIC, stamp, len(records)) + records


def decode_list(data: bytes) -> Entry:
    """Decode the list. Its names are only looked up, so a forged list cannot create a file."""
    damaged = DamagedError("the list of shipped files is malformed")
    if len(data) <= _HEADER.size:
        raise damaged
    magic, _, size = _HEADER.unpack_from(data)
    if magic != _MAGIC or size != len(data) - _HEADER.size:
        raise damaged
    ancestors: list[Entry] = []
    at, tally = _HEADER.size, Tally()
    while at < len(data):
        if at + _RECORD.size > len(data):
            raise damaged
        depth, mode, uid, gid, content, xattrs, length = _RECORD.unpack_from(data, at)
        at += _RECORD.size + length
        name, entry = data[at - length : at], Entry(mode, uid, gid, content, xattrs, {})
        if at > len(data) or not bool(ancestors) <= depth <= min(len(ancestors), MAX_DEPTH):
            raise damaged
        if ancestors:
            parent = ancestors[depth - 1]
            if not parent.is_folder or parent.children.setdefault(name, entry) is not entry:
                raise damaged
        ancestors[depth:] = [entry]
        tally.add(1)
    return ancestors[0]


def pieces_of_list(data: bytes) -> dict[bytes, bytes]:
    """Split the list into the files of its folder, by name."""
    starts = range(0, len(data), _PIECE)
    return {b"%d" % number: data[at : at + _PIECE] for number, at in enumerate(starts)}


def list_folder(data: bytes) -> Node:
    folder = new_folder()
    folder.children = {name: new_file(piece) for name, piece in pieces_of_list(data).items()}
    return folder


def read_list(disk_root: Inode) -> bytes:
    """Read a disk's list, or return empty bytes if it has none."""
    folder = disk_root.child(FOLDER)
    if folder is None or not folder.is_folder:
        return b""
    pieces: list[Inode] = []
    while len(pieces) <= MAX_SHIPPED_LIST // _PIECE and (
        piece := folder.child(b"%d" % len(pieces))
    ):
        pieces.append(piece)
    if sum(piece.status.size for piece in pieces) > MAX_SHIPPED_LIST:
        raise DamagedError(f"the list of shipped files is larger than {MAX_SHIPPED_LIST} bytes")
    return b"".join(piece.content.read(0, piece.status.size) for piece in pieces)
