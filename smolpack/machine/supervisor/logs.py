"""Writes and follows a named machine's logs. Each log keeps one rotated file."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from smolpack.errors import Error
from smolpack.guest.process import Process
from smolpack.limits import MAX_LOG, MIB
from smolpack.support.streams import Redactor

Source = Literal["output", "console", "network"]

_POLL = 0.1


def _paths(folder: Path, source: Source) -> tuple[Path, Path]:
    return folder / f"{source}.old.log", folder / f"{source}.log"


class Log:
    """A thread-safe log. Data that cannot be written is dropped, so the machine keeps running.

    If `secrets` is None, they are unknown and cannot be masked, so everything is dropped.
    """

    def __init__(self, folder: Path, source: Source, secrets: Iterable[str] | None) -> None:
        self._older, self._path = _paths(folder, source)
        self._redactor, self._is_muted = Redactor(secrets or ()), secrets is None
        self._lock = threading.Lock()

    def write(self, data: bytes) -> None:
        with self._lock:
            self._append(self._redactor.feed(data))

    def close(self) -> None:
        with self._lock:
            self._append(self._redactor.finish())

    def _append(self, data: bytes) -> None:
        if data and not self._is_muted:
            with suppress(OSError), self._path.open("ab") as file:
                file.write(data)
                file.flush()
                if file.tell() >= MAX_LOG:
                    self._path.replace(self._older)


class Logger:
    """Copies processes' output to logs, masking secrets in each stream separately."""

    def __init__(self, secrets: Collection[str] | None) -> None:
        self.secrets = secrets
        # By tag: the end of each stream of a process that was cut off, if it may start a secret.
        self.held: dict[int, tuple[bytes, bytes]] = {}

    def copy(self, process: Process, tag: int, log: Log) -> int:
        """Log a process until it ends, and return its exit code."""
        out, err = (Redactor(self.secrets or ()) for _ in range(2))
        for redactor, data in zip((out, err), self.held.pop(tag, ()), strict=False):
            log.write(redactor.feed(data))
        try:
            code = process.communicate(
                None, lambda data: log.write(out.feed(data)), lambda data: log.write(err.feed(data))
            )
        except Error:
            self.held[tag] = out.finish(), err.finish()
            raise
        log.write(out.finish() + err.finish())
        return code


def read_log(
    folder: Path, source: Source, goes_on: Callable[[], bool], tail: int | None = None
) -> Iterator[bytes]:
    """Yield a log's contents, following it while `goes_on` returns true.

    With `tail`, start with only that many of the lines that were logged before this call.
    """
    older, path = _paths(folder, source)
    file = path.open("ab+")
    earlier: Iterable[bytes] = () if tail == 0 else _so_far(older, file)
    if tail:
        earlier = [last_lines(b"".join(earlier), tail)]
    return _follow(earlier, path, file, goes_on)


def last_lines(data: bytes, count: int) -> bytes:
    start = len(data) - data.endswith(b"\n")
    for _ in range(count):
        if (start := data.rfind(b"\n", 0, start)) < 0:
            break
    return data[start + 1 :]


def _so_far(older: Path, file: BinaryIO) -> Iterator[bytes]:
    if older.exists() and not _is_at(file, older):
        with older.open("rb") as first:
            yield from _rest(first)
    file.seek(0)
    yield from _rest(file)


def _follow(
    earlier: Iterable[bytes], path: Path, file: BinaryIO, goes_on: Callable[[], bool]
) -> Iterator[bytes]:
    with ExitStack() as stack:
        stack.enter_context(file)
        yield from filter(None, earlier)
        while True:
            is_last_round = not goes_on()
            is_replaced = path.exists() and not _is_at(file, path)
            yield from _rest(file)
            if is_replaced:
                stack.close()
                file = stack.enter_context(path.open("ab+"))
                file.seek(0)
            elif is_last_round:
                return
            else:
                time.sleep(_POLL)


def _rest(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(MIB), b"")


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
