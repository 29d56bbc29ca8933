"""A small disk in the host's memory, through which bulk input and output cross.

The serial port takes a system call and an interrupt for every 4 KiB of input, and makes the guest
copy its output. QEMU moves a disk's data straight into and out of init's buffers.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from smolpack.errors import GuestError
from smolpack.guest.protocol import LANE, LANE_COUNT, MAX_BULK, Event
from smolpack.support.files import write_at

BULK = 64 << 10  # less than this is quicker through the serial port
SIZE = LANE_COUNT * LANE


def is_available() -> bool:
    """Only Linux has a file that is sure to stay off the host's disk."""
    return hasattr(os, "memfd_create")


class StreamDisk:
    """Lends out the disk's lanes to any thread. A stream that gets none uses the serial port."""

    def __init__(self) -> None:
        # It is closed with the last reference, since a thread may write to it as the VM ends.
        self.file = open(os.memfd_create("streams"), "r+b", 0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(SIZE)
        self._free = list(range(0, SIZE, LANE))

    def take_lane(self) -> int | None:
        with suppress(IndexError):
            return self._free.pop()
        return None

    def give_back(self, lane: int) -> None:
        self._free.append(lane)

    @contextmanager
    def holding(self, data: bytes) -> Iterator[int | None]:
        """Put at most LANE bytes in a lane, and yield its offset."""
        if (lane := self.take_lane()) is not None:
            write_at(self.file.fileno(), data, lane)
        yield lane
        # Not after an interruption, when the guest may have yet to read it.
        if lane is not None:
            self.give_back(lane)

    def output_of(self, event: Event, lane: int | None) -> bytes:
        start, size = int.from_bytes(event.data[:4], "little"), event.status
        if lane is None or not 0 < size <= min(MAX_BULK, LANE - start):
            raise GuestError("the guest sent a malformed message")
        return os.pread(self.file.fileno(), size, lane + start)
