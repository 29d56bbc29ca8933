"""Format an ext4 disk that holds a tree. The same tree and size always give the same bytes."""

import bisect
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import Protocol

from smolpack.errors import BuildError
from smolpack.fs.content import Content, InMemory, Sparse, data_between
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.groups import EXTRA_INODE_SIZE, Groups
from smolpack.fs.ext4.layout import BLOCK, BLOCKS_PER_GROUP, Run
from smolpack.fs.ext4.xattrs import encode_xattrs
from smolpack.fs.tree import (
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

_JOURNAL_BLOCKS = 16384
_JOURNAL_MAGIC = 0xC03B3998
_MAX_LINKS = 65000
_INODE = struct.Struct("<HHIIIIIHHII4x60s4xII4xHHHH4xH2xIII")
_ENTRY = struct.Struct("<IHBB")


def write_ext4(
    descriptor: int, size: int, label: str, contents: dict[bytes, Node], *, verbatim: bool = False
) -> None:
    """Format an empty file as ext4, with `contents` in its root.

    `size` must be a whole number of GiB. With `verbatim`, overlayfs attributes are written too.
    """
    os.ftruncate(descriptor, size)
    root = new_folder()
    root.children = {b"lost+found": new_folder(0o700), **contents}
    _Formatter(Groups(descriptor, size // BLOCK // BLOCKS_PER_GROUP, label), verbatim).write(root)


class Space(Protocol):
    """The blocks and inodes of a disk."""

    def allocate(self, count: int) -> list[Run]: ...
    def put(self, block: int, data: bytes, offset: int = 0) -> None: ...
    def clear(self, offset: int, size: int) -> None: ...
    def store_block(self, data: bytes) -> int: ...
    def put_inode(self, number: int, inode: bytes, *, is_folder: bool) -> None: ...


class NodeWriter:
    def __init__(self, groups: Space, verbatim: bool) -> None:
        self._groups = groups
        self._verbatim = verbatim

    def write_node(self, number: int, node: Node, links: int, content: Content, size: int) -> None:
        if node.is_symlink and size < layout.INODE_ROOM:
            room, block_count = node.read(), None
        elif node.is_file or node.is_folder or node.is_symlink:
            room, block_count = self._extent_tree(list(self._write_data(content, size)))
        else:
            room, block_count = struct.pack("<4xI", device_number(node)), None
        self._write_inode(number, node, links, size, room, block_count)

    def _write_data(self, content: Content, size: int) -> Iterator[tuple[int, Run]]:
        """Write a file's data. Yield each run with its first block in the file.

        A hole in a host's file gets blocks, so that it gives the same disk as written zeros.
        """
        data = list(data_between(content, 0, size))
        for position, length in _used_blocks(content, size):
            for run in self._groups.allocate(length):
                begin, end = position * BLOCK, min((position + run.length) * BLOCK, size)
                done, address = begin, run.start * BLOCK - begin
                for start, stop in (*_clipped(data, begin, end), (end, end)):
                    if done < start:
                        self._groups.clear(address + done, start - done)
                    for offset in range(start, stop, MIB):
                        block = content.read(offset, min(MIB, stop - offset))
                        self._groups.put(run.start, block, offset - begin)
                    done = stop
                yield position, run
                position += run.length

    def _extent_tree(self, runs: Sequence[tuple[int, Run]]) -> tuple[bytes, int]:
        """Return the extent tree's root, and the number of blocks that data and tree use."""
        entries: list[bytes] = []
        block_count = depth = 0
        for position, run in runs:
            entries.append(layout.EXTENT.pack(position, run.length, 0, run.start))
            block_count += run.length
        in_inode, in_block = _extents_in(layout.INODE_ROOM), _extents_in(BLOCK)
        while len(entries) > in_inode:
            blocks = [entries[at : at + in_block] for at in range(0, len(entries), in_block)]
            entries = [
                block[0][:4]
                + struct.pack("<Q", self._groups.store_block(_extents(block, in_block, depth)))
                for block in blocks
            ]
            block_count += len(blocks)
            depth += 1
        return _extents(entries, in_inode, depth), block_count

    def _write_inode(
        self, number: int, node: Node, links: int, size: int, room: bytes, block_count: int | None
    ) -> None:
        """Write an inode. `block_count` is None if `room` holds something other than extents."""
        if links > _MAX_LINKS and not node.is_folder:
            raise BuildError(f"a file on a writable disk has more than {_MAX_LINKS} links")
        spare, xattrs = encode_xattrs(storable_xattrs(node, verbatim=self._verbatim))
        xattr_block = self._groups.store_block(xattrs) if xattrs else 0
        sectors = ((block_count or 0) + bool(xattrs)) * (BLOCK // 512)
        seconds, nanoseconds = divmod(node.mtime_ns, SECOND)
        seconds = max(-(1 << 31), min(seconds, (1 << 34) - (1 << 31) - 1))
        times = [seconds & 0xFFFFFFFF] * 3
        time_extensions = [nanoseconds << 2 | (seconds + (1 << 31)) >> 32] * 3
        inode = _INODE.pack(
            *(node.mode, node.uid & 0xFFFF, size & 0xFFFFFFFF, *times, 0, node.gid & 0xFFFF),
            links if links <= _MAX_LINKS else 1,
            sectors & 0xFFFFFFFF,
            0 if block_count is None else layout.USES_EXTENTS,
            *(room, xattr_block, size >> 32, sectors >> 32, 0, node.uid >> 16, node.gid >> 16),
            *(EXTRA_INODE_SIZE, *time_extensions),
        )
        inode = inode.ljust(layout.OLD_INODE_SIZE + EXTRA_INODE_SIZE, b"\0") + spare
        self._groups.put_inode(number, inode, is_folder=node.is_folder)


class _Formatter(NodeWriter):
    _groups: Groups

    def write(self, root: Node) -> None:
        links = count_links(root)
        others = [node for node in links if node is not root]
        numbers = {root: layout.ROOT_INODE} | {
            node: layout.FIRST_INODE + at for at, node in enumerate(others)
        }
        inode_count = layout.FIRST_INODE - 1 + len(others)
        self._groups.check_room(inode_count)
        parents = {node: parent for _, node, parent in walk(root) if node.is_folder}

        self._write_journal()
        for node, number in numbers.items():
            content, size = node.content, node.size
            if node.is_folder:
                entries = [(b".", node), (b"..", parents[node]), *sorted(node.children.items())]
                data = encode_folder([(numbers[each], name, each) for name, each in entries])
                content, size = InMemory(data), len(data)
            self.write_node(number, node, links[node], content, size)
        self._groups.finish(inode_count)

    def _write_journal(self) -> None:
        runs = self._groups.allocate(_JOURNAL_BLOCKS)
        header = struct.pack(
            ">II4x III I20x 16sI",
            *(_JOURNAL_MAGIC, 4),  # a superblock of version 2
            *(BLOCK, _JOURNAL_BLOCKS, 1),  # the log starts after this block
            1,  # the next transaction
            *(self._groups.uuid, 1),  # the journal's only user
        )
        self._groups.put(runs[0].start, header)
        extents, block_count = self._extent_tree([(0, run) for run in runs])
        node = Node(stat.S_IFREG | 0o600)
        size = _JOURNAL_BLOCKS * BLOCK
        self._write_inode(layout.JOURNAL_INODE, node, 1, size, extents, block_count)


def _clipped(ranges: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    first = bisect.bisect_right(ranges, start, key=lambda each: each[1])
    last = bisect.bisect_left(ranges, (end,))
    return [(max(low, start), min(high, end)) for low, high in ranges[first:last]]


def _used_blocks(content: Content, size: int) -> list[Run]:
    """Return the runs of a file's blocks that are not holes."""
    used: list[Run] = []
    for offset, length, _ in content.runs if isinstance(content, Sparse) else [(0, size, 0)]:
        first, end = offset // BLOCK, -(-min(offset + length, size) // BLOCK)
        if length and first < end:
            if used and first <= sum(used[-1]):
                last = used.pop()
                first, end = last.start, max(end, sum(last))
            used.append(Run(first, end - first))
    return used


def _extents_in(size: int) -> int:
    return (size - layout.EXTENT_HEADER.size) // layout.EXTENT.size


def _extents(entries: Sequence[bytes], room: int, depth: int) -> bytes:
    return layout.EXTENT_HEADER.pack(layout.EXTENT_MAGIC, len(entries), room, depth) + b"".join(
        entries
    )


def encode_folder(entries: Sequence[tuple[int, bytes, Node]]) -> bytes:
    lengths = [_ENTRY.size + len(name) + -len(name) % 4 for _, name, _ in entries]
    data = bytearray()
    for (number, name, node), length, following in zip(
        entries, lengths, [*lengths[1:], BLOCK], strict=True
    ):
        room = BLOCK - len(data) % BLOCK
        if length + following > room:  # the last entry in a block extends to the block's end
            length = room
        entry = _ENTRY.pack(number, length, len(name), entry_type(node)) + name
        data += entry.ljust(length, b"\0")
    return bytes(data)
