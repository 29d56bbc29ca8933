"""Reads a guest's CPU, memory and disk counters, for the idle timeout and for `ps`."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from smolpack.guest.steps import perform, read
from smolpack.limits import KIB
from smolpack.machine.running import RunningMachine

_TICK = 0.01  # Linux's USER_HZ
_SECTOR = 512
# Each idle limit is a fixed allowance (for a clock tick or a last journal commit) and a rate per
# second.
_IDLE_CPU = 0.02, 0.01  # seconds
_IDLE_DISK = 64 * KIB, 8 * KIB
_MAX_CHECK_CPU = 0.5  # seconds of CPU for one health check; a slow check may hide real work
_MEASURE_FOR = 0.25  # seconds; the guest counts in ticks, so less would be too coarse
_MEASURE_CPU = _TICK  # what a measurement may cost the guest, without keeping it awake


class Counters(NamedTuple):
    cpu_seconds: float
    disk_bytes: int


def parse_counters(stat: bytes, diskstats: bytes) -> Counters:
    """Parse /proc/stat and /proc/diskstats. A guest that lies affects only its own idle stop."""
    ticks = [int(each) for each in re.findall(rb"\b\d{1,19}\b", stat.partition(b"\n")[0])]
    disks = re.findall(rb" vd[a-z] \d+ \d+ (\d{1,19}) \d+ \d+ \d+ (\d{1,19})", diskstats)
    sectors = sum(int(count) for disk in disks for count in disk)
    return Counters(sum(ticks[:3]) * _TICK, sectors * _SECTOR)  # user, nice and system


def parse_memory(meminfo: bytes) -> int:
    """Return the bytes that a guest uses, not counting caches that it could drop."""
    sizes = dict(re.findall(rb"^Mem(Total|Available): +(\d{1,15}) kB", meminfo, re.M))
    return max(int(sizes.get(b"Total", 0)) - int(sizes.get(b"Available", 0)), 0) * KIB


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
        self._traffic = self._measurements = 0

    def quiet_for(self, longest_gap: float) -> float:
        """Return how many seconds the machine has been idle, as sampled by calls to this method.

        Any network traffic or inbound connection counts as activity. Time beyond `longest_gap`
        since the last call is ignored, because the host was asleep.
        """
        with self._lock:
            self._tally()
            link, now = self._running.link, time.monotonic()
            traffic = link.traffic if link else 0
            seconds = min(now - self._since, longest_gap)
            cpu_seconds = self._used.cpu_seconds - self._measurements * _MEASURE_CPU
            used = self._used._replace(cpu_seconds=cpu_seconds)
            busy = traffic != self._traffic or is_busy(used, seconds)
            busy |= self._running.was_reached()
            self._quiet = 0 if busy or self._quiet is None else self._quiet + seconds
            self._used, self._since, self._traffic = Counters(0, 0), now, traffic
            self._measurements = 0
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

    def measure(self) -> tuple[float, int]:
        """Return the percentage of a core that the guest is using, and its bytes of memory."""
        before, began = self._read(), time.monotonic()
        time.sleep(_MEASURE_FOR)
        used, seconds = self._read().cpu_seconds - before.cpu_seconds, time.monotonic() - began
        (meminfo,) = perform(self._running.channel, [read("/proc/meminfo")])
        with self._lock:
            self._measurements += 1
        return round(100 * max(used, 0) / seconds, 1), parse_memory(meminfo)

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
