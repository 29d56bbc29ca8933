"""Schedules a lazy boot's downloads: which thread fetches a chunk, how much, and when to retry."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from smolpack.bundle.remote_chunks import FrameLocation
from smolpack.errors import TransferError
from smolpack.limits import KIB, MIB
from smolpack.support import report
from smolpack_registry.errors import UnreachableError

_STALLED = 1.0  # how long a read waits for a chunk that another thread is fetching

_SLICE = 0.1  # seconds of download in each background request
_SMALLEST, _LARGEST = 128 * KIB, 4 * MIB

TIMEOUT = 120.0

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Claims:
    """Tracks which thread is fetching each chunk. `absent` lists the chunks still to fetch."""

    def __init__(self, absent: Iterable[FrameLocation]) -> None:
        self._changed = threading.Condition()
        self._absent = {location.name: location for location in absent}
        self._in_flight: set[bytes] = set()
        self._waiting_reads = 0
        self._last_read = time.monotonic()

    def absent(self, among: Iterable[bytes] | None = None) -> list[FrameLocation]:
        with self._changed:
            names = self._absent if among is None else among
            return [self._absent[name] for name in names if name in self._absent]

    def arrived(self, name: bytes) -> None:
        with self._changed:
            self._absent.pop(name, None)
            self._release([name])  # a read need not wait for the rest of a large claim

    def is_read_waiting(self) -> bool:
        return self._waiting_reads > 0

    def was_read_within(self, seconds: float) -> bool:
        return self.is_read_waiting() or time.monotonic() - self._last_read < seconds

    def note_read(self) -> None:
        self._last_read = time.monotonic()

    @contextmanager
    def waiting_read(self) -> Iterator[None]:
        with self._changed:
            self._waiting_reads += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting_reads -= 1
                self.note_read()

    @contextmanager
    def claim(
        self, names: list[bytes], still_needed: Callable[[list[bytes]], list[bytes]]
    ) -> Iterator[list[bytes]]:
        """Claim chunks to fetch.

        Wait for another thread that is fetching them, unless it stalls.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight.isdisjoint(names), _STALLED)
            claimed = still_needed(names)
            self._in_flight.update(claimed)
        try:
            yield claimed
        finally:
            self._release(claimed)

    @contextmanager
    def claim_next(self, queue: deque[FrameLocation], room: float) -> Iterator[list[FrameLocation]]:
        """Claim about `room` bytes from the queue, dropping chunks that are fetched or claimed."""
        locations = []
        with self._changed:
            while queue and room > 0:
                location = queue.popleft()
                if location.name in self._absent and location.name not in self._in_flight:
                    self._in_flight.add(location.name)
                    locations.append(location)
                    room -= location.size
        try:
            yield locations
        finally:
            self._release(location.name for location in locations)

    def _release(self, names: Iterable[bytes]) -> None:
        with self._changed:
            self._in_flight.difference_update(names)
            self._changed.notify_all()


class RateEstimate:
    def __init__(self) -> None:
        self.bytes_per_second = _SMALLEST / _SLICE
        self._round_trip = math.inf

    def observe(self, size: int, seconds: float) -> None:
        seconds = max(seconds, 1e-3)
        self._round_trip = min(self._round_trip, seconds)
        self.bytes_per_second = min(size / seconds, 4 * self.bytes_per_second)

    def room(self) -> float:
        # With high latency, a short slice would be all waiting and the ranges would keep shrinking.
        seconds = max(_SLICE, 3 * self._round_trip) if self._round_trip < math.inf else _SLICE
        return min(max(self.bytes_per_second * seconds, _SMALLEST), _LARGEST)


class Outage:
    def __init__(self, closing: threading.Event) -> None:
        self._closing = closing
        self._reporter = report.current()
        self._lock = threading.Lock()
        self._error: TransferError | None = None
        self._since = self._retry_at = 0.0

    def retry(self, attempt: Callable[[], None], *, forever: bool) -> None:
        """Call `attempt` until it succeeds or, unless `forever` is set, until the timeout.

        Only an unreachable store is retried. Any other error is raised immediately.
        """
        while True:
            with self._lock:
                error, pause = self._error, self._retry_at - time.monotonic()
                is_too_late = not forever and self._retry_at > self._since + TIMEOUT
            # A guest retries a failed read many times, and must not wait again for each retry.
            if error and pause > 0 and (is_too_late or self._closing.wait(pause)):
                raise error
            try:
                attempt()
            except TransferError as failure:
                if not isinstance(failure.__cause__, UnreachableError):
                    raise
                self._failed(failure, failure.__cause__.retry_after)
            else:
                with self._lock:
                    self._error = None
                return

    def _failed(self, error: TransferError, retry_after: float) -> None:
        now = time.monotonic()
        with self._lock:
            if self._error is None:
                self._since = now
                self._reporter.note(f"{error.message}; reads of missing data will wait")
            self._error = error
            backoff = min(max((now - self._since) / 4, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._retry_at = now + max(backoff, retry_after)
