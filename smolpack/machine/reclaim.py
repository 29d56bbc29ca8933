"""Decides when a running machine returns disk space and memory to the host.

It watches only the host's side, which is the overlays' times and QEMU's use of CPU and memory, so a
guest that has done nothing is never woken.
"""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from smolpack.errors import Error
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest import lifecycle, reclaim
from smolpack.launcher.qcow2 import CLUSTER, open_overlays, runs, visible
from smolpack.launcher.vm import Vm
from smolpack.limits import MIB

# Ext4 remembers which of its block groups have had nothing freed since they were last trimmed.
GROUP = 128 * MIB
WORTH_A_TRIM = MIB  # in one group
_GROUPS_AT_ONCE = 8  # init answers nothing else during a trim
_SMALL_DISK = 8 * MIB

_PERIOD = 5.0
_REST = 20  # times the CPU time of a round, so that a huge disk gets fewer rounds
_QUIET_ROUNDS, _QUIET_CPU = 12, 0.05  # the share of a core that a quiet guest may use
_GROWTH = 32 * MIB
_KEPT_CACHE, _CACHE_STEP = 64 * MIB, 64 * MIB


class _Usage(NamedTuple):
    at: float
    cpu_seconds: float
    private_bytes: int


class Reclaimer:
    def __init__(self, vm: Vm) -> None:
        # Set by a machine that may have frozen overlays. It returns False to be called again.
        self.free_frozen: Callable[[], bool] = lambda: True
        # Surrounds the work in the guest, which must not count as the machine's own activity.
        self.excused: Callable[[], AbstractContextManager[object]] = nullcontext
        self._vm, self._closed = vm, threading.Event()
        self._written: dict[str, tuple[Path, int]] = {}
        self._frozen_stamps: list[int] = []
        self._is_unflushed = self._is_reporting = False
        self._recent: deque[_Usage] = deque(maxlen=_QUIET_ROUNDS + 1)
        self._least_memory = 0
        self._was_busy = False
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        took = 0.0
        while not self._closed.wait(max(_PERIOD, _REST * took)):
            began = time.thread_time()
            for job in (self._return_memory, self._return_space):
                with suppress(Error, OSError):  # the machine is stopping, or its layers changed
                    job()
            took = time.thread_time() - began

    def _return_space(self) -> None:
        disks = {name: self._vm.layers.overlays(name) for name in WRITABLE_DISKS}
        written = {
            name: (each[0], each[0].stat().st_mtime_ns) for name, each in disks.items() if each
        }
        changed = [name for name in written if written[name] != self._written.get(name)]
        frozen = [path.stat() for each in disks.values() for path in each[1:]]
        is_worthwhile = sum(each.st_blocks * 512 for each in frozen) >= _SMALL_DISK
        for name in changed:
            if groups := _groups_with_data(disks[name]):
                with self.excused():
                    for _ in trim_groups(self._vm, name, groups):
                        if self._closed.is_set():
                            return
        self._written = written
        stamps = [each.st_ctime_ns for each in frozen]  # these change when a fork is removed
        if is_worthwhile and (changed or self._is_unflushed or stamps != self._frozen_stamps):
            # QEMU records a trim at the next flush, which only a busy guest asks for by itself.
            if self._is_unflushed and not changed:
                with self.excused():
                    lifecycle.sync(self._vm.channel)
            self._is_unflushed = bool(changed)
            self._frozen_stamps = stamps if self.free_frozen() else []

    def _return_memory(self) -> None:
        if not self._vm.hardware.balloon:
            return
        now = _usage(self._vm.pid)
        self._recent.append(now)
        self._least_memory = min(self._least_memory, now.private_bytes)
        if not self._is_reporting:
            with self.excused():
                reclaim.start_reporting(self._vm.channel)
            self._is_reporting = True
        first = self._recent[0]
        if now.cpu_seconds - first.cpu_seconds > _QUIET_CPU * (now.at - first.at):
            self._was_busy = True
        elif len(self._recent) > _QUIET_ROUNDS and (
            self._was_busy or now.private_bytes > self._least_memory + _GROWTH
        ):
            with self.excused():
                self.shrink_cache()
            self._recent.clear()
            self._least_memory, self._was_busy = now.private_bytes, False

    def shrink_cache(self) -> None:
        """Free the guest's page cache but for its newest part, in steps, as init waits for each."""
        channel = self._vm.channel
        spare = min(reclaim.spare_cache(channel), self._vm.hardware.memory_mib * MIB)
        for left in range(spare - _KEPT_CACHE, 0, -_CACHE_STEP):
            if self._closed.is_set() or not reclaim.drop_cache(channel, min(left, _CACHE_STEP)):
                return


def trim_groups(vm: Vm, disk: str, groups: Iterable[int]) -> Iterator[None]:
    """Trim block groups, given in order, and yield after each request."""
    spans: list[range] = []
    for group in groups:
        if spans and spans[-1].stop == group and len(spans[-1]) < _GROUPS_AT_ONCE:
            spans[-1] = range(spans[-1].start, group + 1)
        else:
            spans.append(range(group, group + 1))
    for span in spans:
        reclaim.trim(vm.channel, disk, span.start * GROUP, len(span) * GROUP, CLUSTER)
        yield


def data_by_group(overlays: Iterable[Path]) -> Iterator[tuple[int, range]]:
    """Yield each run of clusters that the overlays have data for, with its block group."""
    per_group = GROUP // CLUSTER
    with open_overlays(overlays) as opened:
        for table, contents in visible(opened):
            for run in runs(table, contents.data):
                for group in range(run.start // per_group, -(-run.stop // per_group)):
                    first = group * per_group
                    yield group, range(max(run.start, first), min(run.stop, first + per_group))


def _groups_with_data(overlays: Iterable[Path]) -> list[int]:
    """Return the groups to trim. A trim of any other would only add tables to the top overlay."""
    held: Counter[int] = Counter()
    for group, run in data_by_group(overlays):
        held[group] += len(run) * CLUSTER
    if held.total() < _SMALL_DISK:
        return []
    return [group for group, size in held.items() if size >= WORTH_A_TRIM]


def _usage(pid: int) -> _Usage:
    folder = Path("/proc", str(pid))
    ticks = (folder / "stat").read_bytes().rpartition(b")")[2].split()[11:13]
    resident, shared = map(int, (folder / "statm").read_bytes().split()[1:3])
    return _Usage(
        time.monotonic(),
        sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"),
        (resident - shared) * os.sysconf("SC_PAGE_SIZE"),
    )
