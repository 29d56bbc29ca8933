"""Serves a machine's disks while their chunks are still downloading.

A read fetches the chunks that it needs. Between reads, a background thread fetches the rest,
starting with the files that the first command needs. Another follows the bundle's read hints.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from queue import SimpleQueue

from smolpack.bundle import disk_cache
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.remote_chunks import FrameLocation, RemoteChunks
from smolpack.errors import Error
from smolpack.format.config import KIT_PARTS
from smolpack.limits import KIB
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.threads import batches
from smolpack.transfer import read_hints
from smolpack.transfer.lazy_files import FillingFiles, file_ranges
from smolpack.transfer.lazy_schedule import Claims, Outage, RateEstimate

_QUIET = 0.25  # seconds to pause after a read, since a starting program soon reads again
_POLL = 0.01
_WORTH_FINISHING = 1.0  # on close, finish a download that needs at most this many seconds
# Enough to fill a distant link, but not so much that what is needed last delays what is needed now.
_HINT_CONNECTIONS, _HINT_SLICE = 12, 512 * KIB

_Hints = SimpleQueue[list[bytes] | None]


class LazyBundle:
    """A bundle whose disks are fetched on demand. It blocks `gc` until they are complete."""

    def __init__(
        self,
        bundle: OpenedBundle,
        remote: RemoteChunks,
        disks: Sequence[str],
        first_files: Sequence[str] = (),
    ) -> None:
        self.disks = disks
        self._bundle, self._remote = bundle, remote
        self._reporter = report.current()
        self._failure: Error | None = None
        self._closing = threading.Event()
        self._arrived = threading.Event()
        self._outage = Outage(self._closing)
        self._rate = RateEstimate()
        self._tag_at_start = bundle.tag and bundle.library.tag(bundle.tag.name)
        self._write_lock = threading.Lock()
        self._expected: set[bytes] = set()  # hinted, and not yet read

        hints: _Hints = SimpleQueue()
        threading.Thread(target=self._find_hints, args=[hints], daemon=True).start()

        library = bundle.library
        surveys = bundle.surveys([*disks, *bundle.config.part_names()])
        names = list({name: None for survey in surveys.values() for name in survey.chunks})
        held = library.chunks.frame_sizes(names)
        # Nothing can run without the kit, so it is downloaded first, with all the bandwidth.
        kit = {name for part in KIT_PARTS for name in surveys[part].chunks}
        bundle.fetch_chunks(kit - held.keys(), "Pulling the kit")
        self._claims = Claims(
            remote.location(name) for name in names if name not in held and name not in kit
        )
        with ExitStack() as stack:
            folder = stack.enter_context(library.scratch())
            self._files = FillingFiles({name: bundle.part(name) for name in disks}, folder)
            stack.callback(self._files.close)
            self._library_use = ExitStack()
            stack.callback(self._leave_library)
            self._library_use.enter_context(library.in_use())
            self._writer = self._library_use.enter_context(library.chunks.writer())
            self._in_library = True
            self._resources = stack.pop_all()
        threading.Thread(target=self._fetch_the_rest, args=[first_files], daemon=True).start()
        threading.Thread(target=self._follow_hints, args=[hints], daemon=True).start()

    def read(self, disk: str, offset: int, size: int) -> bytes | None:
        """Read from a disk. If a chunk cannot be fetched, return None and never zeros."""
        try:
            with translated_errors():
                names = self._files.chunks_in(disk, offset, size)
                if self._files.unfilled(names):
                    with self._claims.waiting_read():
                        self._obtain(names)
                if not self._expected.isdisjoint(names):  # the recorded command is still starting
                    self._expected.difference_update(names)
                    self._claims.note_read()
                return self._files.read(disk, offset, size)
        except Error as error:
            self._failure = self._failure or error
            return None

    def is_waiting(self) -> bool:
        return self._claims.is_read_waiting()

    def raise_failure(self) -> None:
        """Raise the error that made a read fail, if there is one, and clear it."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """Stop downloading. Fetched chunks stay in the library for the next boot or pull."""
        left = sum(location.size for location in self._claims.absent())
        if left < self._rate.bytes_per_second * _WORTH_FINISHING:
            self._arrived.wait(2 * _WORTH_FINISHING)
        self._closing.set()
        self._resources.close()

    def _obtain(self, names: list[bytes]) -> None:
        chunks = self._bundle.library.chunks
        with self._claims.claim(names, self._files.unfilled) as claimed:
            for name in claimed:
                if not self._claims.absent([name]) and (chunk := chunks.read(name)):
                    self._files.fill(name, chunk)
            if self._files.unfilled(claimed):
                self._outage.retry(
                    lambda: self._fetch(self._files.unfilled(claimed)), forever=False
                )

    def _fetch(self, names: list[bytes]) -> None:
        with translated_errors():
            for locations in self._remote.plan(names):
                self._remote.fetch_range(locations, self._take)

    def _take(self, name: bytes, frame: memoryview, chunk: bytes) -> None:
        self._files.fill(name, chunk)
        with self._write_lock:
            if self._in_library:
                self._writer.add(name, frame)
        self._claims.arrived(name)

    def _leave_library(self) -> None:
        with self._write_lock:
            self._in_library = False
            self._library_use.close()

    def _find_hints(self, hints: _Hints) -> None:
        try:
            # A registry that cannot list referrers is no news to someone who wants to boot.
            with suppress(Error), translated_errors(), report.quietly():
                for hint in (
                    read_hints.published(self._bundle.source) if self._bundle.source else ()
                ):
                    hints.put(hint)
        finally:
            hints.put(None)

    def _follow_hints(self, hints: _Hints) -> None:
        """Fetch the hinted chunks in the order in which they were read."""
        for hint in read_hints.within_limit(map(self._claims.absent, iter(hints.get, None))):
            self._expected.update(each.name for each in hint)
            slices = batches(hint, lambda each: each.size, _HINT_SLICE)
            ranges = deque(e for some in slices for e in self._remote.plan({e.name for e in some}))
            # They are not a pool's threads, which a program must wait for when it exits.
            threads = [
                threading.Thread(target=self._fetch_hinted, args=[ranges], daemon=True)
                for _ in range(_HINT_CONNECTIONS)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _fetch_hinted(self, ranges: deque[list[FrameLocation]]) -> None:
        """Give up at the first failure. A read that needs those chunks will retry, and say why."""
        with suppress(IndexError, Error), translated_errors():
            while not self._closing.is_set():
                with self._claims.claim_next(deque(ranges.popleft()), math.inf) as locations:
                    self._fetch([each.name for each in locations])

    def _fetch_the_rest(self, first_files: Sequence[str]) -> None:
        try:
            with translated_errors():
                try:
                    with suppress(Error):  # if it matters, the guest's own read will fail
                        self._fetch_files(first_files)
                    self._fetch_absent()
                    self._record()
                    for name in self._files.unfilled():
                        self._obtain([name])
                    for disk in self.disks:
                        self._files.publish(disk, disk_cache.cached_path(self._bundle, disk))
                finally:
                    self._arrived.set()
                    self._leave_library()
        except Error as error:
            if not self._closing.is_set():
                self._reporter.note(f"cannot fetch part of the bundle: {error.message}")

    def _record(self) -> None:
        tag = self._bundle.tag
        with self._write_lock:
            if self._closing.is_set():
                raise Error("the machine has stopped")
            self._writer.commit()
            # A pull may have moved the name to a newer bundle since the boot began.
            self._bundle.record(
                name=not tag or self._bundle.library.tag(tag.name) == self._tag_at_start
            )
        self._arrived.set()

    def _fetch_files(self, paths: Sequence[str]) -> None:
        """Prefetch files while the guest boots, since booting uses little bandwidth."""
        if not paths or "rootfs" not in self.disks:
            return

        def read(offset: int, size: int) -> bytes:
            self._obtain(self._files.chunks_in("rootfs", offset, size))
            return self._files.read("rootfs", offset, size)

        for offset, size in file_ranges(paths, self._bundle.config.parts["rootfs"].size, read):
            names = self._files.chunks_in("rootfs", offset, size)
            queue = deque(self._claims.absent(names))
            while queue and not self._closing.is_set():
                self._fetch_next(queue, quiet=0)

    def _fetch_absent(self) -> None:
        """Fetch as many of the missing chunks as possible, and then raise if any failed."""
        queue: deque[FrameLocation] = deque()
        failure: Error | None = None
        while not self._closing.is_set():
            if not queue and failure:
                raise failure
            # Refill the queue at the end, for chunks that a read claimed but failed to fetch.
            queue = queue or deque(sorted(self._claims.absent()))
            if not queue:
                return
            try:
                self._fetch_next(queue, _QUIET)
            except Error as error:
                failure = failure or error

    def _fetch_next(self, queue: deque[FrameLocation], quiet: float) -> None:
        if not self._claims.was_read_within(quiet):
            with self._claims.claim_next(queue, self._rate.room()) as locations:
                if locations:
                    self._outage.retry(partial(self._fetch_timed, locations), forever=True)
                    return
        self._closing.wait(_POLL)

    def _fetch_timed(self, locations: list[FrameLocation]) -> None:
        started = time.monotonic()
        self._fetch([location.name for location in locations])
        self._rate.observe(sum(location.size for location in locations), time.monotonic() - started)
