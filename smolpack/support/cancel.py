"""Lets one thread end the guest processes that another has started."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

_current: "ContextVar[Cancellation | None]" = ContextVar("cancellation", default=None)


class Cancellation:
    """Enter it in the thread that does the work. Any thread may cancel it, even beforehand."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._undoings: list[Callable[[], object]] | None = []  # None once it is cancelled

    def cancel(self) -> None:
        with self._lock:
            undoings, self._undoings = self._undoings or [], None
        for undo in undoings:
            undo()

    @property
    def is_cancelled(self) -> bool:
        return self._undoings is None

    def add(self, undo: Callable[[], object]) -> None:
        with self._lock:
            if self._undoings is not None:
                self._undoings.append(undo)
                return
        undo()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def is_cancelled() -> bool:
    cancellation = _current.get()
    return cancellation is not None and cancellation.is_cancelled


def on_cancel(undo: Callable[[], object]) -> None:
    if cancellation := _current.get():
        cancellation.add(undo)
