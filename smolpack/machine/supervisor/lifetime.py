"""Decides when a named machine stops, by tracking its clients and its idle time."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from smolpack.errors import Error
from smolpack.guest.steps import perform, read
from smolpack.limits import KIB
from smolpack.machine.running import RunningMachine
from smolpack.support.threads import Cancellation

_TICK = 0.01  # Linux's USER_HZ
_SECTOR = 512
# Each idle limit is a fixed allowance (for a clock tick or a last journal commit) and a rate per
# second.
_IDLE_CPU = 0.02, 0.01  # seconds
_IDLE_DISK = 64 * KIB, 8 * KIB
_MAX_CHECK_CPU = 0.5  # seconds of CPU for one health check; a slow check may hide real work


class Lifetime:
    def __init__(self) -> None:
        self.ending: str | None = None  # the reason
        self.grace: float | None = None
        self.has_been_up = self.is_suspended = False
        self.starting = Cancellation()
        self.last_used = time.monotonic()
        self._changed = threading.Condition()
        self._running: RunningMachine | None = None
        self._calls = 0
        self._when_unused: str | None = None
        self._is_over = False
        self._failure: Error | None = None

    @property
    def is_shutting_down(self) -> bool:
        return self.ending not in (None, "crashed")

    def offer(self, running: RunningMachine | None) -> None:
        """Make the machine available to calls. Pass None to hold new calls during a restart."""
        with self._changed:
            self._running, self.last_used = running, time.monotonic()
            self.has_been_up = True
            self._changed.notify_all()

    def enter(self, *, stop_after: bool = False) -> RunningMachine | None:
        """Wait for the machine, and keep it up until `leave`. Return None if it is stopping."""
        with self._changed:
            if self.ending is None:
                self.hold(stop_after=stop_after)
                self._changed.wait_for(lambda: self._is_up() or self.ending)
                if self.ending is None:
                    return self._running
                self._calls -= 1
                self._changed.wait_for(lambda: self.has_been_up or self._is_over)
                if not self.has_been_up:
                    self.await_over()  # raise the failed start's error instead of retrying
            return None

    def hold(self, *, stop_after: bool) -> None:
        """Keep the machine up until `leave`, without waiting for it."""
        with self._changed:
            self._calls += 1
            if stop_after:
                self._when_unused = "stop-after"

    def leave(self, *, was_use: bool = True) -> bool:
        """End a call, and return whether the machine stops as a result."""
        with self._changed:
            self._calls -= 1
            if was_use:
                self.last_used = time.monotonic()
            self._changed.notify_all()
            return self._end_if_unused()

    def end_when_unused(self, reason: str) -> None:
        with self._changed:
            self._when_unused = reason
            self._end_if_unused()

    def stay_up(self) -> None:
        with self._changed:
            if self._when_unused == "stop-after":
                self._when_unused = None

    def end_if_unused_for(self, seconds: float) -> None:
        with self._changed:
            if not self._calls and time.monotonic() - self.last_used >= seconds:
                self.end("idle")

    def end(self, reason: str, grace: float | None = None) -> None:
        with self._changed:
            self.ending = self.ending or reason
            if grace is not None:  # a later stop can shorten the grace period
                self.grace = grace if self.grace is None else min(grace, self.grace)
            self._changed.notify_all()
            is_starting = self._running is None
        if is_starting:
            self.starting.cancel()

    def poke(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Wait for `condition`, which is checked again after each state change and each `poke`."""
        with self._changed:
            self._changed.wait_for(condition, timeout)

    def finish(self, failure: Error | None) -> None:
        with self._changed:
            self.end("failed")
            self._is_over, self._failure = True, failure
            self._changed.notify_all()

    def await_over(self) -> None:
        """Wait until the machine has stopped. Raise if it did not stop cleanly."""
        self.wait_for(lambda: self._is_over, None)
        if self._failure:
            raise self._failure

    def _is_up(self) -> bool:
        return self._running is not None and self._running.is_running()

    def _end_if_unused(self) -> bool:
        if self._calls or self._when_unused is None or self.ending:
            return False
        self.end(self._when_unused)
        return True


class Counters(NamedTuple):
    cpu_seconds: float
    disk_bytes: int


def parse_counters(stat: bytes, diskstats: bytes) -> Counters:
    """Parse /proc/stat and /proc/diskstats. A guest that lies affects only its own idle stop."""
    ticks = [int(each) for each in re.findall(rb"\b\d{1,19}\b", stat.partition(b"\n")[0])]
    disks = re.findall(rb" vd[a-z] \d+ \d+ (\d{1,19}) \d+ \d+ \d+ (\d{1,19})", diskstats)
    sectors = sum(int(count) for disk in disks for count in disk)
    return Counters(sum(ticks[:3]) * _TICK, sectors * _SECTOR)  # user, nice and system


def is_busy(used: Counters, seconds: float) -> bool:
    limits = (floor + rate * seconds for floor, rate in (_IDLE_CPU, _IDLE_DISK))
    return any(amount > limit for amount, limit in zip(used, limits, strict=True))


class Activity:
    def __init__(self, running: RunningMachine) -> None:
        self._running = running
        self._lock = threading.Lock()
        self._last: Counters | None = None
        self._excuse = 0.0
        self._used = Counters(0, 0)
        self._since = time.monotonic()
        self._quiet: float | None = None
        self._traffic = 0

    def quiet_for(self, longest_gap: float) -> float:
        """Return how many seconds the machine has been idle, as sampled by calls to this method.

        Any network traffic counts as activity. Time beyond `longest_gap` since the last call is
        ignored, because the machine was suspended.
        """
        with self._lock:
            self._tally()
            link, now = self._running.link, time.monotonic()
            traffic = link.traffic if link else 0
            seconds = min(now - self._since, longest_gap)
            busy = traffic != self._traffic or is_busy(self._used, seconds)
            self._quiet = 0 if busy or self._quiet is None else self._quiet + seconds
            self._used, self._since, self._traffic = Counters(0, 0), now, traffic
            return self._quiet

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Discount the CPU time of a health check, which must not keep the machine awake."""
        with self._lock:
            self._tally()
            self._excuse = _MAX_CHECK_CPU
        try:
            yield
        finally:
            with self._lock:
                self._tally()
                self._excuse = 0

    def _tally(self) -> None:
        now = self._read()
        before, self._last = self._last or now, now
        cpu_seconds = max(now.cpu_seconds - before.cpu_seconds, 0)
        excused = min(cpu_seconds, self._excuse)
        self._excuse -= excused
        self._used = Counters(
            self._used.cpu_seconds + cpu_seconds - excused,
            self._used.disk_bytes + now.disk_bytes - before.disk_bytes,
        )

    def _read(self) -> Counters:
        steps = [read("/proc/stat"), read("/proc/diskstats")]
        return parse_counters(*perform(self._running.channel, steps))
