"""Notes and progress. The library reports here, and the command decides how they look."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Reporter:
    """Sends notes to the `smolpack` logger and drops the rest. Subclass it to show more."""

    def note(self, message: str) -> None:
        import logging  # slow to import, and the command never needs it

        logging.getLogger("smolpack").warning("%s", message)

    def step(self, message: str) -> None:
        """Something slow has begun."""

    def output(self, data: bytes) -> None:
        """An `init` step wrote this."""

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[Advance]:
        """Gives a function that any thread may call with the count of further bytes done."""
        yield lambda _: None


_DEFAULT = Reporter()
_current: ContextVar[Reporter] = ContextVar("reporter", default=_DEFAULT)


@contextmanager
def reporting(reporter: Reporter) -> Iterator[None]:
    """Sends the notes and progress of calls made in this block to `reporter`."""
    token = _current.set(reporter)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Reporter:
    return _current.get()


def note(message: str) -> None:
    current().note(message)


def step(message: str) -> None:
    current().step(message)


def progress(label: str, total: int | None) -> AbstractContextManager[Advance]:
    return current().progress(label, total)


def counted(blocks: Iterable[bytes], advance: Advance) -> Iterator[bytes]:
    for block in blocks:
        advance(len(block))
        yield block
