"""Writes that survive a crash, and locks between processes."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


def random_name() -> str:
    return os.urandom(12).hex()


def sync_path(path: Path) -> None:
    """Flushes a file, or the names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: Path, path: Path) -> None:
    """Gives a finished file its name. After a crash, the name is absent or the file is whole."""
    sync_path(temporary)
    temporary.replace(path)
    sync_path(path.parent)


@contextmanager
def atomic_write(path: Path, staging: Path | None = None) -> Iterator[BinaryIO]:
    temporary = (staging or path.parent) / f".{random_name()}{PARTIAL_SUFFIX}"
    try:
        with temporary.open("xb") as file:
            yield file
        publish(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Locks an existing file or folder. Without `wait`, a held lock raises BlockingIOError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
