"""The host's end of a copy, which confines an untrusted tree to one folder."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from smolpack.errors import DamagedError, Error, NotFoundError, UnsupportedError, UsageError
from smolpack.fs.kinds import kind_of
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import Entry, Item, is_plain_name, to_bytes, to_text
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.limits import KIB, MAX_COPY_DEPTH, MIB
from smolpack.machine.copy.rules import KEPT_MODE, Contents, draft_name, own_path
from smolpack.support.files import is_zero, ranges_to_read, write_at

RESERVED_SPACE = 256 * MIB  # left free (or 1% of a small disk), so a guest cannot fill the host
_ENTRY_SPACE = 4 * KIB
_LATEST_NS = (1 << 63) - 1  # the latest time that macOS can store

Names = tuple[str, ...]


@contextmanager
def naming(top: str, names: Names = ()) -> Iterator[None]:
    """Add the full, escaped path to any OSError, which names at most the last component."""
    try:
        yield
    except OSError as error:
        kind = NotFoundError if error.errno == errno.ENOENT else Error
        raise kind(f"{shown(os.path.join(top, *names))}: {error.strerror}") from error


class Folders:
    """Opens folders below `top`, using only two descriptors at any depth."""

    def __init__(self, top: str, descriptor: int | None = None) -> None:
        """If the caller has already opened `top`, it passes the descriptor and keeps it."""
        with naming(top):
            path = top if descriptor is None else ""
            self._top = os.open(path or ".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=descriptor)
        self._names: Names = ()
        self._open = os.dup(self._top)

    def open(self, names: Names) -> int:
        """Open a folder. The descriptor is valid until the next call."""
        if names[: len(self._names)] != self._names:
            self._move((), os.dup(self._top))
        for name in names[len(self._names) :]:
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            self._move((*self._names, name), os.open(to_bytes(name), flags, dir_fd=self._open))
        return self._open

    def close(self) -> None:
        os.close(self._open)
        os.close(self._top)

    def _move(self, names: Names, descriptor: int) -> None:
        os.close(self._open)
        self._names, self._open = names, descriptor


class TreeWriter:
    """Writes a tree. Add each folder before its contents, then call `finish`. Always close it.

    Every operation is relative to an open folder and follows no symlink. This guards against links
    in the tree, links from an earlier copy, and links that a guest creates in a volume during the
    copy.
    """

    def __init__(self, top: str, descriptor: int | None = None, draft: str | None = None) -> None:
        self._top = top
        self._folders = Folders(top, descriptor)
        self._made: list[tuple[Names, Entry]] = []
        self._written: set[tuple[int, int]] = set()
        self._draft = to_bytes(draft or draft_name())
        self._room = 0

    def add(
        self,
        names: Names,
        entry: Entry,
        blocks: Iterable[bytes | int] = (),
        check: Callable[[], None] | None = None,
    ) -> None:
        """Add an entry. Folders are merged, and files and symlinks are replaced atomically.

        An integer in `blocks` stands for that many zero bytes. `check` is called just before the
        entry takes its place, and may raise to prevent that.
        """
        if not names or not all(map(is_plain_name, names)) or entry.kind == "special":
            raise DamagedError(f"'{shown('/'.join(names))}' cannot be written to the host")
        with naming(self._top, names):
            folder, name = self._folders.open(names[:-1]), to_bytes(names[-1])
            self._claim_space(folder, _ENTRY_SPACE)
            old = self._occupant(folder, name, entry)
            if entry.kind != "folder":
                self._replace(folder, name, entry, blocks, check, sync=old is not None)
            elif old is not None and check:
                check()
            elif old is None:
                os.mkdir(name, 0o700, dir_fd=folder)
                self._made.append((names, entry))
            new = os.lstat(name, dir_fd=folder)
            self._written.add((new.st_dev, new.st_ino))

    def finish(self) -> None:
        """Set the modes and times of the new folders. Existing folders keep theirs."""
        while self._made:
            names, entry = self._made.pop()
            with naming(self._top, names):
                _set_attributes(self._folders.open(names), entry)

    def close(self) -> None:
        self._folders.close()

    def _occupant(self, folder: int, name: bytes, entry: Entry) -> os.stat_result | None:
        try:
            old = os.lstat(name, dir_fd=folder)
        except FileNotFoundError:
            return None
        if (old.st_dev, old.st_ino) in self._written:
            raise OSError(errno.EEXIST, "The copy has two names that are the same on this disk")
        if entry.kind == "folder" and not stat.S_ISDIR(old.st_mode):
            raise OSError(errno.ENOTDIR, "A folder cannot replace a file or a symlink")
        if entry.kind != "folder" and not (stat.S_ISREG(old.st_mode) or stat.S_ISLNK(old.st_mode)):
            raise OSError(errno.EISDIR, "A file cannot replace a folder or a device")
        return old

    def _replace(
        self,
        folder: int,
        name: bytes,
        entry: Entry,
        blocks: Iterable[bytes | int],
        check: Callable[[], None] | None,
        *,
        sync: bool,
    ) -> None:
        try:
            if entry.kind == "symlink":
                os.symlink(to_bytes(entry.target or ""), self._draft, dir_fd=folder)
                os.utime(self._draft, ns=_times(entry), dir_fd=folder, follow_symlinks=False)
            else:
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
                file = os.open(self._draft, flags, 0o600, dir_fd=folder)
                try:
                    self._fill(file, blocks)
                    _set_attributes(file, entry)
                    if sync:
                        os.fsync(file)
                finally:
                    os.close(file)
            if check:
                check()
            os.rename(self._draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(self._draft, dir_fd=folder)
            raise

    def _fill(self, file: int, blocks: Iterable[bytes | int]) -> None:
        size = 0
        for block in blocks:
            if isinstance(block, int):
                size += block
                continue
            if not is_zero(block):
                # Between holes, even two bytes can take two of the disk's blocks.
                self._claim_space(file, len(block) + 2 * _ENTRY_SPACE)
                write_at(file, block, size)
            size += len(block)
        os.ftruncate(file, size)

    def _claim_space(self, descriptor: int, size: int) -> None:
        if self._room < size:
            disk = os.fstatvfs(descriptor)
            reserved = min(RESERVED_SPACE, disk.f_blocks * disk.f_frsize // 100)
            # Other processes write too, so check again soon. Some network filesystems report no
            # size.
            free = disk.f_bavail * disk.f_frsize - reserved if disk.f_blocks else RESERVED_SPACE
            self._room = min(free, RESERVED_SPACE // 4)
            if free < size:
                raise OSError(errno.ENOSPC, "The disk is nearly full")
        self._room -= size


def _set_attributes(descriptor: int, entry: Entry) -> None:
    os.utime(descriptor, ns=_times(entry))
    os.fchmod(descriptor, entry.mode & KEPT_MODE)


def _times(entry: Entry) -> tuple[int, int]:
    time = max(-_LATEST_NS, min(entry.mtime_ns, _LATEST_NS))
    return time, time


class HostPath:
    def __init__(self, path: str) -> None:
        if not path or "\0" in path:
            raise UsageError(f"'{shown(path)}' is not a path")
        self.path = path
        # Follow symlinks in the folders that the user named, but not below them.
        self._start, name = os.path.split(path)
        self._first: Names = (name,)
        if name in ("", ".", ".."):
            self._start, self._first = path, ()

    def scan(self) -> list[Item]:
        with closing(Folders(self._start)) as folders:
            with naming(self.path):
                pending = [Item((), describe(folders.open(()), "".join(self._first) or "."))]
            items = []
            while pending:
                items.append(item := pending.pop())
                if item.entry.kind == "folder":
                    pending += reversed(self._list(folders, item.names))
            return items

    def read(self, files: Sequence[Item]) -> Contents:
        with closing(Folders(self._start)) as folders:
            for item in files:
                yield self._blocks(folders, item.names)

    def is_folder(self) -> bool | None:
        with naming(self.path):
            try:
                status = os.lstat(self.path)
            except FileNotFoundError:
                return None
        if not stat.S_ISLNK(status.st_mode):
            return stat.S_ISDIR(status.st_mode)
        # An earlier copy may have left this link, unless it is root's, as /tmp is on macOS.
        is_folder = os.path.isdir(self.path)
        if is_folder and status.st_uid == 0 and os.geteuid() != 0:
            return True
        raise Error(
            f"{shown(self.path)} is a symlink to {shown(os.readlink(self.path))}",
            "To copy into that folder, end the destination with a slash."
            if is_folder
            else "Remove the symlink, or give the path of its target.",
        )

    def write(self, inside: Names | None, items: Sequence[Item], contents: Contents) -> None:
        start, first = self.path, inside
        if first is None:
            start, name = os.path.split(own_path(self.path))
            first = (name,)
        with closing(TreeWriter(start)) as writer:
            for names, entry in items:
                if first or names:
                    blocks = next(contents) if entry.kind == "file" else ()
                    writer.add((*first, *names), entry, blocks)
            writer.finish()

    def _list(self, folders: Folders, names: Names) -> list[Item]:
        if len(names) > MAX_COPY_DEPTH:
            raise UnsupportedError(
                f"{shown(self.path)} has folders more than {MAX_COPY_DEPTH} deep"
            )
        with naming(self.path, names):
            folder = folders.open((*self._first, *names))
            children = sorted(to_text(os.fsencode(each)) for each in os.listdir(folder))
            return [Item((*names, each), describe(folder, each)) for each in children]

    def _blocks(self, folders: Folders, names: Names) -> Iterator[bytes | int]:
        *parents, name = *self._first, *names
        with naming(self.path, names), _opened(folders.open(tuple(parents)), name) as file:
            if (size := os.fstat(file).st_size) > MAX_BLOCK:
                yield from _read_sparsely(file, size)
            yield from _rest(file)  # a small file, one in /proc, or what a file has grown by


def read_blocks(folder: int, name: str) -> Iterator[bytes]:
    with _opened(folder, name) as file:
        yield from _rest(file)


def _read_sparsely(file: int, size: int) -> Iterator[bytes | int]:
    """Read the first `size` bytes, and leave the file's position after them."""
    position = 0
    for start, end in ranges_to_read(file, 0, size):
        if position < start:
            yield start - position
        position = start
        while block := os.pread(file, min(MAX_BLOCK, end - position), position):
            yield block
            position += len(block)
        if position < end:  # the file shrank
            size = position
            break
    if position < size:
        yield size - position
    os.lseek(file, size, os.SEEK_SET)


def _rest(file: int) -> Iterator[bytes]:
    while block := os.read(file, MAX_BLOCK):
        yield block


@contextmanager
def _opened(folder: int, name: str) -> Iterator[int]:
    # The file may have become a symlink since it was listed, or a FIFO that would block.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    file = os.open(to_bytes(name), flags, dir_fd=folder)
    try:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "It is no longer a regular file")
        yield file
    finally:
        os.close(file)


def describe(folder: int, name: str) -> Entry:
    status = os.lstat(to_bytes(name), dir_fd=folder)
    kind, mode = kind_of(status.st_mode), stat.S_IMODE(status.st_mode)
    target = to_text(os.readlink(to_bytes(name), dir_fd=folder)) if kind == "symlink" else None
    owner = status.st_uid, status.st_gid
    return Entry(name, kind, status.st_size, mode, *owner, status.st_mtime_ns, target)
