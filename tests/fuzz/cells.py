"""A large sparse disk as a short input: its cells that matter, each after its number."""

import os
import struct

from smolpack.limits import GIB

_CELL = 32
_RECORD = struct.Struct(f"<I{_CELL}s")
_BLOCK = 4096


class CellDisk:
    size = GIB

    def __init__(self, data):
        self._blocks = {}
        for number, cell in _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]):
            block, at = divmod(number * _CELL, _BLOCK)
            self._blocks.setdefault(block, bytearray(_BLOCK))[at : at + _CELL] = cell

    def read(self, offset, size):
        assert 0 <= offset <= offset + size <= self.size
        return self.read_anywhere(offset, size)

    def read_anywhere(self, offset, size):
        numbers = range(offset // _BLOCK, -(-(offset + size) // _BLOCK))
        data = b"".join(self._blocks.get(number, bytes(_BLOCK)) for number in numbers)
        return data[offset % _BLOCK :][:size]

    def blocks_unlike(self, other):
        numbers = sorted(self._blocks.keys() | other._blocks.keys())
        inside = (each for each in numbers if each < self.size // _BLOCK)
        return [each for each in inside if self._blocks.get(each) != other._blocks.get(each)]

    def prefetch(self, ranges):
        assert all(offset + size <= self.size for offset, size in ranges)


class _WatchedDisk(CellDisk):
    def __init__(self, descriptor):
        self._descriptor, self.cells = descriptor, set()

    def read_anywhere(self, offset, size):
        self.cells.update(range(offset // _CELL, -(-(offset + size) // _CELL)))
        return os.pread(self._descriptor, size, offset).ljust(size, b"\0")


def cells_of(path, read):
    """Those of the file that `read` looks at, when it is given the file as a disk."""
    with open(path, "rb") as file:
        read(disk := _WatchedDisk(file.fileno()))
        cells = {each: os.pread(file.fileno(), _CELL, each * _CELL) for each in sorted(disk.cells)}
    return b"".join(_RECORD.pack(number, cell) for number, cell in cells.items() if any(cell))
