"""Threads: runs jobs on a pool with results in order, and lets one thread cancel another's."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar, copy_context
from typing import Self, TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

# Each thread holds a few chunks in memory, and with more threads the GIL is the bottleneck.
_MAX_THREADS = 12
_AHEAD_PER_THREAD = 4

_current: "ContextVar[Cancellation | None]" = ContextVar("cancellation", default=None)


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def map_ordered(
    work: Callable[[Job], Outcome],
    jobs: Iterable[Job],
    threads: int | None = None,
    *,
    abandon: bool = False,
) -> Generator[Outcome, None, None]:
    """Run `work` on each job in parallel, and yield the results in order.

    With `abandon`, Ctrl-C does not wait for running jobs, which may be stuck on a server.
    """
    from concurrent.futures import Future, ThreadPoolExecutor  # slow to import; a boot needs none

    # one thread may be waiting on the disk
    threads = threads or min(usable_cores() + 1, _MAX_THREADS)
    pending: deque[Future[Outcome]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) >= threads * _AHEAD_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        interrupted = isinstance(sys.exception(), KeyboardInterrupt)
        pool.shutdown(wait=not (abandon and interrupted), cancel_futures=True)


def in_background(job: Callable[[], Outcome]) -> Callable[[], Outcome]:
    """Start a job, and return a function that waits for its result. An exit does not wait."""
    outcomes: list[Outcome | BaseException] = []

    def run() -> None:
        try:
            outcomes.append(job())
        except BaseException as error:
            outcomes.append(error)

    def result() -> Outcome:
        thread.join()
        if isinstance(outcome := outcomes[0], BaseException):
            raise outcome
        return outcome

    thread = threading.Thread(target=copy_context().run, args=[run], daemon=True)
    thread.start()
    return result


def batches(
    items: Iterable[Job], weigh: Callable[[Job], int], weight: int
) -> Generator[list[Job], None, None]:
    """Group items in order, closing each group once it reaches `weight`."""
    batch: list[Job] = []
    total = 0
    for item in items:
        batch.append(item)
        total += weigh(item)
        if total >= weight:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


class Cancellation:
    """A cancellation scope, entered by the thread that does the work.

    Any thread may cancel the scope, even before it is entered.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] | None = []  # None once cancelled

    def cancel(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in callbacks:
            callback()

    @property
    def is_cancelled(self) -> bool:
        return self._callbacks is None

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def is_cancelled() -> bool:
    cancellation = _current.get()
    return cancellation is not None and cancellation.is_cancelled


def on_cancel(callback: Callable[[], object]) -> None:
    if cancellation := _current.get():
        cancellation.add(callback)
