"""File utilities for Linux and macOS: scratch folders, sparse files and folder walks."""

import errno
import fcntl
import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from smolpack_registry.durable import locked, random_name

RANDOM_NAME = "[0-9a-f]{24}"  # what `random_name` returns

_ZEROS = bytes(64 << 10)
# A Python built for an old Linux, such as conda-forge's 3.12.3, lacks these names.
SEEK_DATA, SEEK_HOLE = getattr(os, "SEEK_DATA", 3), getattr(os, "SEEK_HOLE", 4)


def own_entries(folder: Path, pattern: str) -> list[Path]:
    """List only the entries that smolpack named. Any other may be the user's, and must stay."""
    try:
        return [folder / name for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_zero(data: bytes | bytearray) -> bool:
    if len(data) <= len(_ZEROS):
        return _ZEROS.startswith(data)
    return data.startswith(_ZEROS) and data == bytes(len(data))


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Create a folder that is deleted on exit.

    The folder stays locked while in use, so one left by a killed process can be recognised.
    """
    remove_abandoned(parent)
    folder = parent / random_name()
    with locked(parent, shared=True):
        folder.mkdir(mode=0o700)
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def remove_abandoned(parent: Path) -> None:
    """Delete the scratch folders whose owners have died."""
    with locked(parent):
        for folder in own_entries(parent, RANDOM_NAME):
            with suppress(BlockingIOError, FileNotFoundError):
                if folder.lstat().st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
                    with locked(folder, wait=False):
                        shutil.rmtree(folder, ignore_errors=True)


def write_at(descriptor: int, data: bytes | bytearray | memoryview, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def data_ranges(descriptor: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each range of a sparse file that is not a hole."""
    if sys.platform != "linux":
        os.fsync(descriptor)  # APFS can report unwritten data as a hole
    end = offset
    while True:
        try:
            start = os.lseek(descriptor, end, SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, SEEK_HOLE)
        yield start, end


def ranges_to_read(descriptor: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges between two offsets that may hold data, on any kind of filesystem."""
    status = os.fstat(descriptor)
    if status.st_blocks * 512 < status.st_size:
        with suppress(OSError):  # the filesystem cannot find holes, so the rest is read
            for first, last in data_ranges(descriptor, start):
                if first >= end:
                    return
                if not start <= first < last:
                    break
                yield first, min(last, end)
                start = last
            else:
                # Past the end of a file is not a hole. The reader must notice that it shrank.
                start = max(start, os.fstat(descriptor).st_size)
    if start < end:
        yield start, end


def copy_data(source: int, destination: int) -> None:
    """Copy a file's data, skipping holes and blocks of zeros."""
    for start, end in data_ranges(source):
        for offset in range(start, end, len(_ZEROS)):
            block = os.pread(source, min(len(_ZEROS), end - offset), offset)
            if not is_zero(block):
                write_at(destination, block, offset)


def copy_sparse(source: Path, destination: Path) -> None:
    with source.open("rb") as reader, destination.open("wb") as writer:
        copy_data(reader.fileno(), writer.fileno())
        writer.truncate(source.stat().st_size)


HostFile = tuple[bytes, bytes, os.stat_result]  # host path, name relative to the top, and status


def walk_host(top: bytes, enters: Callable[[bytes], bool] | None = None) -> Iterator[HostFile]:
    """Walk a host folder, skipping sockets. `enters` decides by name which folders to list."""
    pending = [(os.path.realpath(top), b"")]
    while pending:
        path, name = pending.pop()
        status = os.lstat(path)
        if not stat.S_ISSOCK(status.st_mode):
            yield path, name, status
        if stat.S_ISDIR(status.st_mode) and (enters is None or enters(name)):
            children = sorted(os.listdir(path), reverse=True)
            pending += [(os.path.join(path, child), name + b"/" + child) for child in children]


def disk_usage(folder: Path) -> int:
    """Return the bytes that a folder uses, counting hard links once and ignoring deleted files."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def open_without_symlinks(path: str) -> int:
    """Open a folder by its absolute path. A guest that shares a parent could swap in a symlink."""
    search = getattr(os, "O_PATH", os.O_RDONLY)  # with O_PATH, a folder need not be readable
    descriptor = os.open("/", search)
    for name in filter(None, path.split("/")):
        try:
            inner = os.open(name, search | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor
