"""The host's side of a sync: lists a volume's folder, and applies untrusted changes to it."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from time import time_ns
from typing import Self

from msgspec.structs import replace

from smolpack.errors import Error, NotFoundError, UnsupportedError
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import Entry, to_bytes, to_text
from smolpack.limits import MAX_COPY_DEPTH
from smolpack.machine.copy.host import Folders, Names, TreeWriter, describe, naming, read_blocks
from smolpack.machine.host_paths import check_volume_path
from smolpack.machine.setup import Mount
from smolpack.machine.sync.merge import FOLDER, UNTOUCHABLE, Listing
from smolpack.machine.sync.versions import DRAFT, Scope, version_of
from smolpack.support.files import open_without_symlinks
from smolpack.support.threads import batches, map_ordered

_SYNCS_AT_ONCE = 16  # a filesystem commits these together


class HostFolder:
    """A volume's folder, or its single file. No operation follows a symlink."""

    def __init__(self, mount: Mount, scope: Scope) -> None:
        check_volume_path(mount)
        self._host, self._scope = mount.host, scope
        self._start, self._first = mount.host, Names()
        if not os.path.isdir(mount.host):
            self._start, name = os.path.split(mount.host)
            self._first = (name,)
        with naming(self._start):
            found = open_without_symlinks(self._start)
            try:
                top = os.open(".", os.O_RDONLY, dir_fd=found)
            finally:
                os.close(found)
        try:
            self._folders = Folders(self._start, top)
            self._writer = TreeWriter(self._start, top, DRAFT)
        finally:
            os.close(top)
        self._with_drafts: list[Names] = []
        self._written: set[Names] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folders.close()
        self._writer.close()

    def scan(self, is_wanted: Callable[[str], bool] = lambda _: True) -> dict[str, Entry]:
        """Describe the wanted paths, each folder before its contents. Skipped ones are special."""
        entries: dict[str, Entry] = {}
        pending = [""]
        while pending:
            path = pending.pop()
            with suppress(NotFoundError), naming(self._start, self._names(path)):
                entry = describe(*self._locate(path))
                if self._scope.skips(path):
                    entry = replace(entry, kind="special")
                elif entry.kind == "folder":
                    pending += filter(is_wanted, self._children(path))
                entries[path] = entry
        return entries

    def listing(self, entries: dict[str, Entry]) -> Listing:
        return {path: self._version(path, entry) for path, entry in entries.items()}

    def read(self, path: str) -> Iterator[bytes]:
        with naming(self._start, self._names(path)):
            yield from read_blocks(*self._locate(path))

    def remove_drafts(self) -> None:
        """Delete the temporary files that a killed sync left in the folders that were scanned."""
        for names in {(), *self._with_drafts}:
            with suppress(OSError):
                os.unlink(DRAFT, dir_fd=self._folders.open(names))

    def remove(self, path: str, expected: str) -> None:
        with naming(self._start, self._names(path)):
            self._check(path, expected)
            folder, name = self._locate(path)
            (os.rmdir if expected == FOLDER else os.unlink)(to_bytes(name), dir_fd=folder)
        self._written.add(self._names(path)[:-1])

    def write(self, path: str, entry: Entry, blocks: Iterable[bytes], expected: str | None) -> None:
        """Write an entry, unless the path is no longer at the version `expected`."""
        names = self._names(path)
        with naming(self._start, names):
            old = self._status(path)
        # The time is now, so that build tools on the host see the change.
        entry = replace(entry, mode=_mode_for(entry, old), mtime_ns=time_ns())
        self._writer.add(names, entry, blocks, partial(self._check, path, expected))
        self._writer.finish()
        self._written.update([names[:-1], names] if entry.kind == "file" else [names[:-1]])

    def flush(self) -> None:
        """Sync what was written. Otherwise a power cut could look like an edit by the host."""
        for batch in batches(sorted(self._written), lambda _: 1, _SYNCS_AT_ONCE * 4):
            with ExitStack() as stack:
                descriptors = []
                for names in batch:
                    with suppress(OSError):  # it has since been removed, or become a symlink
                        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                        name = to_bytes(names[-1] if names else ".")
                        descriptors.append(
                            os.open(name, flags, dir_fd=self._folders.open(names[:-1]))
                        )
                        stack.callback(os.close, descriptors[-1])
                list(map_ordered(os.fsync, descriptors, _SYNCS_AT_ONCE))

    def _names(self, path: str) -> Names:
        return (*self._first, *path.split("/")) if path else self._first

    def _locate(self, path: str) -> tuple[int, str]:
        names = self._names(path)
        return self._folders.open(names[:-1]), names[-1] if names else "."

    def _children(self, path: str) -> Iterator[str]:
        names = self._names(path)
        if len(names) > MAX_COPY_DEPTH:
            raise UnsupportedError(
                f"{shown(self._host)} has folders more than {MAX_COPY_DEPTH} deep"
            )
        for name in sorted(os.listdir(self._folders.open(names)), reverse=True):
            if name == DRAFT:
                self._with_drafts.append(names)
            else:
                yield f"{path}/{to_text(os.fsencode(name))}".removeprefix("/")

    def _version(self, path: str, entry: Entry) -> str:
        if entry.kind != "special":
            with suppress(Error):
                return version_of(path, entry, self.read(path))
        return UNTOUCHABLE

    def _status(self, path: str) -> os.stat_result | None:
        folder, name = self._locate(path)
        try:
            return os.lstat(to_bytes(name), dir_fd=folder)
        except FileNotFoundError:
            return None

    def _check(self, path: str, expected: str | None) -> None:
        """This also catches a new name that differs from an existing one only in case."""
        before = self._status(path)
        if before and expected is None:
            raise OSError(errno.EEXIST, "Another file has that name")
        version = before and self._version(path, describe(*self._locate(path)))
        if version != expected or _stamp(before) != _stamp(self._status(path)):
            raise OSError(errno.EBUSY, "It changed during the sync")


def _stamp(status: os.stat_result | None) -> object:
    return status and (status.st_ino, status.st_size, status.st_ctime_ns)


def _mode_for(entry: Entry, old: os.stat_result | None) -> int:
    """A file keeps the host's permissions, apart from whether it is executable."""
    if old is None or not stat.S_ISREG(old.st_mode):
        return entry.mode & 0o755 | (0o700 if entry.kind == "folder" else 0o400)
    mode = old.st_mode & 0o777
    if (mode ^ entry.mode) & 0o100:
        return mode | 0o100 | (mode & 0o044) >> 2 if entry.mode & 0o100 else mode & 0o666
    return mode
