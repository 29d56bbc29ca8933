"""References to file contents, so that a tree does not hold the bytes in memory."""

import bisect
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from smolpack.errors import BuildError
from smolpack.limits import KIB
from smolpack.support.files import is_zero, ranges_to_read

_TOO_SHORT_TO_SEARCH = 128 * KIB  # reading this much costs little more than looking for holes


class Content(Protocol):
    """Bytes to read. A class that knows its holes also has a method like `Sparse.data_between`."""

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes, or raise. Any thread may call this."""


def data_between(content: Content, start: int, end: int) -> Iterable[tuple[int, int]]:
    """Return the start and end of each range that may hold data, in order. The rest is zeros."""
    if end - start > _TOO_SHORT_TO_SEARCH and hasattr(content, "data_between"):
        ranges: Iterable[tuple[int, int]] = content.data_between(start, end)
        return ranges
    return [(start, end)] if start < end else []


def windows_with_data(content: Content, size: int, step: int) -> Iterator[int]:
    """Divide the content into windows of `step` bytes. Yield each offset that is not all hole."""
    position = 0
    for start, end in data_between(content, 0, size):
        position = max(position, start - start % step)
        while position < end:
            yield position
            position += step


def nonzero_windows(content: Content, size: int, step: int) -> Iterator[tuple[int, bytes]]:
    """Yield each window that is not all zeros, with its offset. Holes are not read."""
    for offset in windows_with_data(content, size, step):
        if not is_zero(data := content.read(offset, min(step, size - offset))):
            yield offset, data


def read_exactly(descriptor: int, offset: int, size: int, what: str) -> bytes:
    data = os.pread(descriptor, size, offset)
    if len(data) != size:
        raise BuildError(f"{what} shrank while it was read", "Run the build again.")
    return data


def pieces(offset: int, size: int, unit: int) -> Iterator[tuple[int, int, int]]:
    """Split a range at unit boundaries. Yield each unit's number, an offset in it, and a size."""
    end = offset + size
    while offset < end:
        number, within = divmod(offset, unit)
        count = min(unit - within, end - offset)
        yield number, within, count
        offset += count


class InMemory(NamedTuple):
    data: bytes

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]


class InOpenFile(NamedTuple):
    descriptor: int
    start: int

    def read(self, offset: int, size: int) -> bytes:
        return read_exactly(self.descriptor, self.start + offset, size, "the image")


class OnHost(NamedTuple):
    path: bytes

    def read(self, offset: int, size: int) -> bytes:
        descriptor = self._open()
        try:
            return read_exactly(descriptor, offset, size, os.fsdecode(self.path))
        finally:
            os.close(descriptor)

    def data_between(self, start: int, end: int) -> list[tuple[int, int]]:
        descriptor = self._open()
        try:
            return list(ranges_to_read(descriptor, start, end))
        finally:
            os.close(descriptor)

    def _open(self) -> int:
        # The path was a regular file when listed. Do not follow or block on a replacement.
        return os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


class Sparse(NamedTuple):
    """Runs of data with zeros between them."""

    stored: Content
    runs: list[tuple[int, int, int]]  # offset in the file, size, offset in `stored`

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        for start, end, shift in self._overlaps(offset, offset + size):
            data[start - offset : end - offset] = self.stored.read(start + shift, end - start)
        return bytes(data)

    def data_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for first, last, shift in self._overlaps(start, end):
            # What is stored can have holes of its own, as a file in a rootfs part does.
            for low, high in data_between(self.stored, first + shift, last + shift):
                yield low - shift, high - shift

    def _overlaps(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Yield each run's share of a range, and what to add to find it in `stored`."""
        first = max(bisect.bisect_left(self.runs, (start,)) - 1, 0)
        for offset, size, stored_offset in self.runs[first : bisect.bisect_left(self.runs, (end,))]:
            low, high = max(start, offset), min(end, offset + size)
            if low < high:
                yield low, high, stored_offset - offset
