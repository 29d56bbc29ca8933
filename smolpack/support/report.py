"""Notes and progress reporting. Library code reports here, and the CLI chooses the display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

Advance = Callable[[int], None]


class Reporter:
    """Receives notes, steps, output and progress from smolpack calls.

    The default sends notes to the `smolpack` logger and ignores everything else. To show more,
    subclass it and pass an instance to `reporting`.
    """

    def note(self, message: str) -> None:
        """Report a warning or remark. The default logs it as a warning.

        Args:
            message: The text of the note.
        """
        import logging  # slow to import, and the CLI never needs it

        logging.getLogger("smolpack").warning("%s", message)

    def step(self, message: str) -> None:
        """Report that a slow step has started.

        Args:
            message: A description of the step.
        """

    def output(self, data: bytes) -> None:
        """Report output from an `init` step.

        Args:
            data: The bytes that the step wrote.
        """

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[Advance]:
        """Track the progress of one operation, as a context manager.

        Args:
            label: A description of the operation.
            total: The expected number of bytes, or None if it is unknown.

        Yields:
            A function that any thread may call with the number of bytes done since the last call.
        """
        yield lambda _: None


class _Quiet(Reporter):
    def note(self, message: str) -> None:
        pass


_DEFAULT = Reporter()
_current: ContextVar[Reporter] = ContextVar("reporter", default=_DEFAULT)


@contextmanager
def reporting(reporter: Reporter) -> Iterator[None]:
    """Send the notes and progress of calls made inside a `with` block to a reporter.

    Args:
        reporter: The reporter to use until the block ends.
    """
    token = _current.set(reporter)
    try:
        yield
    finally:
        _current.reset(token)


def quietly() -> AbstractContextManager[None]:
    return reporting(_Quiet())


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
