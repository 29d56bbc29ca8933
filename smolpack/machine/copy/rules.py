"""Copies between two ends by the rules of `docker cp`, and provides the guest's end."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from smolpack.errors import Error, NotFoundError
from smolpack.guest.file_client import (
    ENOTDIR,
    KEEP_MODE,
    Do,
    FileClient,
    Request,
    failure,
    parse_status,
    shown,
)
from smolpack.guest.file_entry import Entry, Item, to_bytes
from smolpack.guest.file_operations import below, walk
from smolpack.guest.protocol import EEXIST, ENOENT, MAX_BLOCK
from smolpack.limits import MAX_UNSIZED_FILE
from smolpack.support import report
from smolpack.support.files import is_zero

_MAX_NOTES = 10  # about skipped files

# The blocks of each regular file in a list of items, in order. An integer is the size of a hole.
Contents = Iterator[Iterable[bytes | int]]

KEPT_MODE = 0o1777  # drop setuid and setgid, which would grant the new owner's rights


class CopyEnd(Protocol):
    """A path on the host, or in a guest."""

    path: str

    def scan(self) -> list[Item]:
        """List the path and everything below it, each folder before its contents."""

    def read(self, files: Sequence[Item]) -> Contents: ...

    def is_folder(self) -> bool | None:
        """Return whether the path is a folder, or None if it does not exist."""

    def write(
        self, inside: tuple[str, ...] | None, items: Sequence[Item], contents: Contents
    ) -> None:
        """Write the items at `inside` within this folder, or at the path itself if that is None."""


def copy(source: CopyEnd, destination: CopyEnd) -> None:
    items = source.scan()
    top = items[0].entry
    if top.kind == "special":
        raise Error(f"{shown(source.path)} is a device, a FIFO or a socket, and cannot be copied")
    inside = _landing(source.path, top, destination)
    items = without_special(source.path, items)
    files = [item for item in items if item.entry.kind == "file"]
    with report.progress("Copying", sum(each.entry.size for each in files)) as advance:
        contents = (_counted(blocks, advance) for blocks in source.read(files))
        destination.write(inside, items, contents)


def _counted(blocks: Iterable[bytes | int], advance: report.Advance) -> Iterator[bytes | int]:
    for block in blocks:
        advance(block if isinstance(block, int) else len(block))
        yield block


def _landing(source: str, top: Entry, destination: CopyEnd) -> tuple[str, ...] | None:
    is_folder = destination.is_folder()
    if is_folder:
        # Take the name from the user's argument, never from the guest.
        name = posixpath.basename(source.rstrip("/"))
        return () if name in ("", ".", "..") else (name,)
    if top.kind == "folder" and is_folder is not None:
        raise Error(f"cannot copy a folder onto {shown(destination.path)}, which is a file")
    if top.kind != "folder" and destination.path.endswith(("/", "/.")):
        raise NotFoundError(f"there is no folder {shown(destination.path)}")
    return None


def without_special(source: str, items: list[Item]) -> list[Item]:
    special = [item for item in items if item.entry.kind == "special"]
    for names, _ in special[:_MAX_NOTES]:
        path = shown(posixpath.join(source, *names))
        report.note(f"skipped {path}: it is a device, a FIFO or a socket")
    if len(special) > _MAX_NOTES:
        report.note(f"skipped {len(special) - _MAX_NOTES} more special files")
    return [item for item in items if item.entry.kind != "special"]


def own_path(path: str) -> str:
    """Strip any trailing `/` or `/.` from a path."""
    while path.endswith(("/", "/.")) and path != "/":
        path = path[:-1]
    return path


class GuestPath:
    def __init__(self, client: FileClient, path: str) -> None:
        self.path = path
        self._client = client

    def scan(self) -> list[Item]:
        return walk(self._client, self.path, self._client.status(self.path, follow=False))

    def read(self, files: Sequence[Item]) -> Contents:
        """Read the files. A file that has grown is read only up to the size that was listed."""
        requests = (
            Request(
                Do.FETCH,
                below(self.path, names),
                (
                    0,
                    entry.size if names or entry.size else MAX_UNSIZED_FILE,
                    entry.size > MAX_BLOCK,
                ),
            )
            for names, entry in files
        )
        return (answer.sparse_content() for answer in self._client.ask_each(requests))

    def is_folder(self) -> bool | None:
        answer = self._client.ask(Request(Do.STATUS, self.path, (True,)))
        status = b"".join(answer.blocks)
        if answer.outcome() == ENOENT:
            return None
        answer.check()
        return parse_status(status).kind == "folder"

    def write(
        self, inside: tuple[str, ...] | None, items: Sequence[Item], contents: Contents
    ) -> None:
        top = own_path(self.path) if inside is None else below(self.path, inside)
        placed = [(below(top, names), entry) for names, entry in items]
        made = self._make_folders({path: each for path, each in placed if each.kind == "folder"})
        self._client.order(_orders(placed, contents))
        # Last, since a folder may be read-only, and each new file changes its time.
        self._client.order(_finish(path, entry) for path, entry in reversed(made))

    def _make_folders(self, folders: dict[str, Entry]) -> list[tuple[str, Entry]]:
        """Create the folders, and return the new ones. Existing folders keep their modes."""
        made, present = [], []
        for answer in self._client.ask_each(Request(Do.FOLDER, each, (0o700,)) for each in folders):
            if answer.outcome() == EEXIST:
                present.append(answer.path)
            else:
                answer.check()
                made.append((answer.path, folders[answer.path]))
        for answer in self._client.ask_each(Request(Do.STATUS, each, (True,)) for each in present):
            if parse_status(b"".join(answer.content())).kind != "folder":
                raise failure(answer.path, ENOTDIR)
        return made


def _orders(placed: list[tuple[str, Entry]], contents: Contents) -> Iterator[Request]:
    name = draft_name()
    for path, entry in placed:
        draft = posixpath.join(posixpath.dirname(path), name)
        if entry.kind == "symlink":
            yield Request(Do.LINK, path, (), draft, to_bytes(entry.target or ""))
            yield _finish(path, entry)
        elif entry.kind == "file":
            yield Request(Do.OPEN, path, (0o600,), draft)
            for block in next(contents):
                if isinstance(block, int):
                    yield Request(Do.SKIP, path, (block,))
                elif is_zero(block):
                    yield Request(Do.SKIP, path, (len(block),))
                else:
                    yield Request(Do.APPEND, path, data=block)
            yield _finish(path, entry)


def _finish(path: str, entry: Entry) -> Request:
    mode = KEEP_MODE if entry.kind == "symlink" else entry.mode & KEPT_MODE
    return Request(Do.FINISH, path, (mode, *divmod(entry.mtime_ns, 10**9)))


def draft_name() -> str:
    return f".smolpack-{os.urandom(8).hex()}"
