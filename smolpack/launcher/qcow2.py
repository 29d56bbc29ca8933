"""Reads and writes the subset of qcow2 that our overlays use, so hosts need no `qemu-img`.

Overlays never name a backing file. The launcher tells QEMU which layer is underneath.
"""

import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.limits import MAX_PART
from smolpack.support.files import is_zero, write_at

_CLUSTER_BITS = 16
CLUSTER = 1 << _CLUSTER_BITS

_MAGIC = b"QFI\xfb"
_ENTRIES = CLUSTER // 8  # in an L2 table
_COUNTS = CLUSTER // 2  # in a block of reference counts
_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_ADDRESS, _READS_AS_ZERO, _COMPRESSED, _UNSHARED = (1 << 56) - 512, 1, 1 << 62, 1 << 63
_ZEROS = bytes(CLUSTER)
_AS_DIGIT = b"0" + b"1" * 255
_LOW_BIT_AS_DIGIT = b"01" * 128


class Contents(NamedTuple):
    """What one L2 table maps, as masks with a bit for each cluster."""

    data: int = 0  # has space in the file
    zeros: int = 0  # has none, but hides the layers below. A trim can leave millions of these.


def runs(table: int, mask: int) -> Iterator[range]:
    """Yield the numbers of the clusters in a table's mask."""
    for match in re.finditer("1+", f"{mask:b}"[::-1]):
        yield range(table * _ENTRIES + match.start(), table * _ENTRIES + match.end())


def create_overlay(
    path: Path, size: int, clusters: Sequence[int] = (), read: Callable[[int], bytes] = bytes
) -> None:
    """Create an overlay that contains `clusters`, a sorted list of cluster numbers."""
    l1 = [0] * -(-size // (_ENTRIES * CLUSTER))
    tables: dict[int, list[int]] = {}
    with path.open("wb") as file:
        end = CLUSTER

        def append(data: bytes) -> int:
            nonlocal end
            start, end = end, end + -(-len(data) // CLUSTER) * CLUSTER
            write_at(file.fileno(), data.rstrip(b"\0"), start)
            return start

        for number in clusters:
            if number // _ENTRIES not in tables:
                tables[number // _ENTRIES] = [0] * _ENTRIES
            data = read(number)
            entry = _READS_AS_ZERO if is_zero(data) else append(data) | _UNSHARED
            tables[number // _ENTRIES][number % _ENTRIES] = entry
        for index, table in tables.items():
            l1[index] = append(_pack(table)) | _UNSHARED
        l1_start = append(_pack(l1))

        # The reference counts must also cover their own blocks and table.
        used, blocks = end // CLUSTER, 1
        while (total := used + blocks + -(-blocks // _ENTRIES)) > blocks * _COUNTS:
            blocks += 1
        counts = append((b"\0\1" * total).ljust(blocks * CLUSTER, b"\0"))
        table_start = append(_pack(range(counts, end, CLUSTER)))
        header = _HEADER.pack(
            *(_MAGIC, 3, 0, 0, _CLUSTER_BITS, size, 0, len(l1), l1_start),
            *(table_start, (end - table_start) // CLUSTER),
            *(0, 0, 0, 0, 0),  # no snapshots, and no features
            *(4, _HEADER.size),  # reference counts have 2 ** 4 bits
        )
        write_at(file.fileno(), header, 0)
        file.truncate(end)


def _pack(entries: Sequence[int]) -> bytes:
    return struct.pack(f">{len(entries)}Q", *entries)


def seen_through(overlays: Sequence["Overlay"], table: int) -> Contents:
    """Return what a stack of overlays, top first, shows of a table."""
    data = zeros = 0
    for overlay in overlays:
        own = overlay.contents(table)
        data, zeros = data | own.data & ~zeros, zeros | own.zeros & ~data
    return Contents(data, zeros)


def visible(overlays: Sequence["Overlay"]) -> Iterator[tuple[int, Contents]]:
    """Yield the number of each table in a stack of overlays, and what the stack shows of it."""
    for table in sorted({table for overlay in overlays for table in overlay.tables()}):
        yield table, seen_through(overlays, table)


@contextmanager
def open_overlays(paths: Iterable[Path]) -> Iterator[list["Overlay"]]:
    with ExitStack() as stack:
        yield [Overlay(stack.enter_context(path.open("rb", 0)).fileno()) for path in paths]


class Overlay:
    """A thread-safe reader for an overlay that is no longer being written.

    `contents` also works while QEMU writes, since QEMU never unmaps a cluster or moves a table.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        header = _HEADER.unpack(self._bytes(0, _HEADER.size))
        if (header[0], header[4]) != (_MAGIC, _CLUSTER_BITS):
            raise DamagedError("one of a machine's overlays is not smolpack's qcow2")
        if header[13]:  # incompatible features, including QEMU's corrupt bit
            raise DamagedError("one of a machine's overlays is marked corrupt")
        if header[7] > MAX_PART // (_ENTRIES * CLUSTER) or header[8] > _ADDRESS:
            raise DamagedError("one of a machine's overlays has a malformed header")
        self._l1 = self._entries(header[8], header[7])
        addresses = [each & _ADDRESS for each in self._l1 if each & _ADDRESS]
        if len(set(addresses)) != len(addresses):
            raise DamagedError("one of a machine's overlays uses a table twice")
        self._tables: dict[int, tuple[int, ...]] = {}

    def tables(self) -> list[int]:
        return [index for index, entry in enumerate(self._l1) if entry & _ADDRESS]

    def contents(self, table: int) -> Contents:
        if table >= len(self._l1) or not (address := self._l1[table] & _ADDRESS):
            return Contents()
        # Reversed, the entries are little-endian, and the last cluster is the first digit.
        entries = self._bytes(address, CLUSTER)[::-1]
        data = 0
        for byte in range(2, 7):  # of a cluster's address
            data |= int(entries[byte::8].translate(_AS_DIGIT), 2)
        return Contents(data, int(entries[::8].translate(_LOW_BIT_AS_DIGIT), 2) & ~data)

    def places(self, table: int, mask: int) -> list[int]:
        """Return where in the file the clusters of a table's mask are. All must have data."""
        entries = self._entries(self._l1[table] & _ADDRESS, _ENTRIES)
        return [entries[each] & _ADDRESS for run in runs(0, mask) for each in run]

    def read(self, cluster: int, start: int, size: int) -> bytes | None:
        """Read from a cluster. Return None if this overlay does not contain the cluster."""
        table = self._table(cluster // _ENTRIES)
        entry = table[cluster % _ENTRIES] if table else 0
        if entry & _COMPRESSED:
            raise DamagedError("one of a machine's overlays has been compressed")
        if entry & _READS_AS_ZERO:
            return _ZEROS[:size]
        return self._bytes((entry & _ADDRESS) + start, size) if entry & _ADDRESS else None

    def _table(self, index: int) -> tuple[int, ...]:
        if index >= len(self._l1) or not (address := self._l1[index] & _ADDRESS):
            return ()
        if index not in self._tables:
            self._tables[index] = self._entries(address, _ENTRIES)
        return self._tables[index]

    def _entries(self, address: int, count: int) -> tuple[int, ...]:
        return struct.unpack(f">{count}Q", self._bytes(address, 8 * count))

    def _bytes(self, address: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, address)
        if not data and size:
            raise DamagedError("one of a machine's overlays is truncated")
        return data.ljust(size, b"\0")  # QEMU need not write the end of its last cluster
