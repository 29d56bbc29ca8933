"""Lets a machine run before its bundle has arrived.

A read fetches the chunks that it needs. In between, one thread fetches the rest, beginning with
the files that the first command will want.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from smolpack.bundle import part_files
from smolpack.bundle.config import KIT_PARTS
from smolpack.bundle.lazy.filling import FillingFiles
from smolpack.bundle.lazy.foresight import file_ranges
from smolpack.bundle.lazy.outage import Outage
from smolpack.bundle.lazy.pace import Pace
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.origin import Origin, Place
from smolpack.errors import Error
from smolpack.support import report
from smolpack.support.failures import translated_errors

_STALLED = 1.0  # how long a read waits for a chunk that another thread is fetching
_QUIET = 0.25  # a program that is starting will soon read again
_POLL = 0.01
_WORTH_FINISHING = 1.0  # at the end, a download that needs no more seconds than this is finished


class LazyBundle:
    """Holds `gc` off until the disks are whole."""

    def __init__(
        self,
        bundle: OpenedBundle,
        origin: Origin,
        disks: Sequence[str],
        first_files: Sequence[str] = (),
    ) -> None:
        self.disks = disks
        self._bundle, self._origin = bundle, origin
        self._reporter = report.current()
        self._changed = threading.Condition()
        self._in_flight: set[bytes] = set()
        self._waiting_reads = 0
        self._last_read = time.monotonic()
        self._failure: Error | None = None
        self._closing = threading.Event()
        self._arrived = threading.Event()
        self._outage = Outage(self._closing)
        self._pace = Pace()
        self._tag_at_start = bundle.tag and bundle.library.tag(bundle.tag.name)
        self._writing = threading.Lock()

        library = bundle.library
        surveys = bundle.surveys([*disks, *bundle.config.part_names()])
        names = list({name: None for survey in surveys.values() for name in survey.chunks})
        held = library.chunks.frame_sizes(names)
        # Nothing can run without the kit, so it has the link to itself.
        kit = {name for part in KIT_PARTS for name in surveys[part].chunks}
        bundle.fetch_chunks(kit - held.keys(), "Pulling the kit")
        self._absent = {
            name: origin.place(name) for name in names if name not in held and name not in kit
        }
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

    def read(self, disk: str, offset: int, size: int) -> bytes | None:
        """None if a chunk cannot be had. Never zeros in its place."""
        try:
            with translated_errors():
                names = self._files.chunks_in(disk, offset, size)
                if self._files.unfilled(names):
                    with self._taking_priority():
                        self._obtain(names)
                return self._files.read(disk, offset, size)
        except Error as error:
            self._failure = self._failure or error
            return None

    def is_waiting(self) -> bool:
        return self._waiting_reads > 0

    def raise_failure(self) -> None:
        """Raises, once, what has made a read fail."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        """What has arrived stays in the library, for the next boot or pull to go on from."""
        with self._changed:
            left = sum(place.end - place.start for place in self._absent.values())
        if left < self._pace.bytes_per_second * _WORTH_FINISHING:
            self._arrived.wait(2 * _WORTH_FINISHING)
        self._closing.set()
        self._resources.close()

    @contextmanager
    def _taking_priority(self) -> Iterator[None]:
        with self._changed:
            self._waiting_reads += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting_reads -= 1
                self._last_read = time.monotonic()

    def _obtain(self, names: list[bytes]) -> None:
        # Let another thread finish what it has begun, but not hold us up if it has stalled.
        with self._changed:
            self._changed.wait_for(lambda: self._in_flight.isdisjoint(names), _STALLED)
            self._in_flight.update(wanted := self._files.unfilled(names))
        with self._releasing(wanted):
            for name in wanted:
                if name not in self._absent and (chunk := self._bundle.library.chunks.read(name)):
                    self._files.fill(name, chunk)
            if self._files.unfilled(wanted):
                self._outage.outlast(
                    lambda: self._fetch(self._files.unfilled(wanted)), for_ever=False
                )

    @contextmanager
    def _releasing(self, names: list[bytes]) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changed:
                self._in_flight.difference_update(names)
                self._changed.notify_all()

    def _fetch(self, names: list[bytes]) -> None:
        with translated_errors():
            for places in self._origin.plan(names):
                self._origin.fetch_range(places, self._take)

    def _take(self, name: bytes, frame: memoryview, chunk: bytes) -> None:
        self._files.fill(name, chunk)
        with self._writing:
            if self._in_library:
                self._writer.add(name, frame)
        with self._changed:
            self._absent.pop(name, None)

    def _leave_library(self) -> None:
        with self._writing:
            self._in_library = False
            self._library_use.close()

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
                        self._files.publish(disk, part_files.cached_path(self._bundle, disk))
                finally:
                    self._arrived.set()
                    self._leave_library()
        except Error as error:
            if not self._closing.is_set():
                self._reporter.note(f"some of the bundle cannot be fetched: {error.message}")

    def _record(self) -> None:
        tag = self._bundle.tag
        with self._writing:
            if self._closing.is_set():
                raise Error("the machine has stopped")
            self._writer.seal()
            # A pull may have moved the name on to a newer bundle since we began.
            self._bundle.record(
                name=not tag or self._bundle.library.tag(tag.name) == self._tag_at_start
            )
        self._arrived.set()

    def _fetch_files(self, paths: Sequence[str]) -> None:
        """While the guest wakes and mounts its disks, it needs little of the link."""
        if not paths or "rootfs" not in self.disks:
            return

        def read(offset: int, size: int) -> bytes:
            self._obtain(self._files.chunks_in("rootfs", offset, size))
            return self._files.read("rootfs", offset, size)

        for offset, size in file_ranges(paths, self._bundle.config.parts["rootfs"].size, read):
            names = self._files.chunks_in("rootfs", offset, size)
            queue = deque(filter(None, map(self._absent.get, names)))
            while queue and not self._closing.is_set():
                self._fetch_next(queue, quiet=0)

    def _fetch_absent(self) -> None:
        """Gets all that it can, and then raises if there is anything that it could not."""
        queue: deque[Place] = deque()
        failure: Error | None = None
        while not self._closing.is_set():
            if not queue and failure:
                raise failure
            with self._changed:
                # Again at the end, for those that a read had claimed and then could not get.
                queue = queue or deque(sorted(self._absent.values()))
            if not queue:
                return
            try:
                self._fetch_next(queue, _QUIET)
            except Error as error:
                failure = failure or error

    def _fetch_next(self, queue: deque[Place], quiet: float) -> None:
        is_busy = self.is_waiting() or time.monotonic() - self._last_read < quiet
        if is_busy or not (places := self._claim_range(queue)):
            self._closing.wait(_POLL)
            return
        with self._releasing([place.name for place in places]):
            self._outage.outlast(partial(self._fetch_timed, places), for_ever=True)

    def _fetch_timed(self, places: list[Place]) -> None:
        started = time.monotonic()
        self._fetch([place.name for place in places])
        size = sum(each.end - each.start for each in places)
        self._pace.observe(size, time.monotonic() - started)

    def _claim_range(self, queue: deque[Place]) -> list[Place]:
        room = self._pace.room()
        places = []
        with self._changed:
            while queue and room > 0:
                place = queue.popleft()
                if place.name in self._absent and place.name not in self._in_flight:
                    self._in_flight.add(place.name)
                    places.append(place)
                    room -= place.end - place.start
        return places
