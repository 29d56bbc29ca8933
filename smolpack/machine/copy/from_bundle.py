"""Lists, reads and extracts a bundle's files, without booting a machine."""

import os
from collections.abc import Iterator
from contextlib import closing

from smolpack.bundle.view import BATCH, fetch_pieces, pieces_of, read_sparsely
from smolpack.errors import Error, UnsupportedError, UsageError
from smolpack.fs.inode_read import BLOCK
from smolpack.fs.kinds import kind_of
from smolpack.fs.overlay import File, shown_path, walk
from smolpack.guest.file_entry import Entry, Item, to_text
from smolpack.limits import MAX_COPY_DEPTH, MAX_READ, MIB
from smolpack.machine.copy.host import TreeWriter, naming
from smolpack.machine.copy.rules import without_special
from smolpack.support import report
from smolpack.support.text import format_size
from smolpack.support.threads import batches


def entry_of(file: File) -> Entry:
    mode, uid, gid, mtime_ns, size, _ = file.status
    name, target = to_text(file.path[-1]) if file.path else "/", file.target()
    link = None if target is None else to_text(target)
    return Entry(name, kind_of(mode), size, mode & 0o7777, uid, gid, mtime_ns, link)


def path_of(file: File) -> str:
    return to_text(b"/" + b"/".join(file.path))


def list_folder(folder: File) -> list[Entry]:
    if not folder.is_folder:
        raise Error(f"{shown_path(folder.path)} in the bundle is not a folder")
    return sorted(map(entry_of, folder.children().values()), key=lambda entry: entry.name)


def read_file(file: File, offset: int, size: int | None) -> bytes:
    if len(_span(file, offset, size)) > MAX_READ:
        raise UnsupportedError(
            f"{shown_path(file.path)} in the bundle is larger than {format_size(MAX_READ)}",
            "Read it in pieces, or extract it.",
        )
    return b"".join(read_blocks(file, offset, size))


def read_blocks(file: File, offset: int, size: int | None) -> Iterator[bytes]:
    """Return a file's blocks. A bad file or range raises now, not at the first block."""
    span = _span(file, offset, size)
    return _with_zeros(read_sparsely(file.content, span.start, span.stop))


def _span(file: File, offset: int, size: int | None) -> range:
    if offset < 0 or (size is not None and size < 0):
        raise UsageError("the offset or the size is out of range")
    if not file.is_file:
        what = "a folder" if file.is_folder else "a device, a FIFO or a socket"
        raise Error(f"{shown_path(file.path)} in the bundle is {what}")
    end = file.status.size
    return range(min(offset, end), end if size is None else min(offset + size, end))


def _with_zeros(blocks: Iterator[bytes | int]) -> Iterator[bytes]:
    for block in blocks:
        if isinstance(block, int):
            yield from (bytes(min(MIB, block - done)) for done in range(0, block, MIB))
        else:
            yield block


def items_below(top: File, *, with_top: bool) -> tuple[list[Item], dict[tuple[str, ...], File]]:
    if kind_of(top.status.mode) == "special":
        raise Error(f"{shown_path(top.path)} is a device, a FIFO or a socket, and cannot be copied")
    # Listed first, so that a damaged tree fails before anything is written.
    files = {tuple(map(to_text, file.path[len(top.path) :])): file for file in walk(top)}
    if max(map(len, files)) > MAX_COPY_DEPTH:
        raise UnsupportedError(
            f"{shown_path(top.path)} has folders more than {MAX_COPY_DEPTH} deep"
        )
    items = [Item(names, entry_of(file)) for names, file in files.items() if names or with_top]
    return without_special(path_of(top), items), files


def extract(top: File, name: str | None, folder: str) -> None:
    """Write `top` into the host's `folder` as `name`. With no name, write only its contents."""
    items, files = items_below(top, with_top=bool(name))
    with naming(folder):
        os.makedirs(folder, exist_ok=True)
    total = sum(map(_weight, items))
    with closing(TreeWriter(folder)) as writer, report.progress("Extracting", total) as advance:

        def blocks(file: File) -> Iterator[bytes | int]:
            for block in read_sparsely(file.content, 0, file.status.size):
                advance(block if isinstance(block, int) else len(block))
                yield block

        for batch in batches(items, lambda item: max(_weight(item), BLOCK), BATCH):
            # A large file fetches its own chunks as it is read.
            small = (files[item.names] for item in batch if 0 < _weight(item) <= BATCH)
            fetch_pieces(piece for file in small for piece in pieces_of(file.content))
            for names, entry in batch:
                writer.add((name, *names) if name else names, entry, blocks(files[names]))
        writer.finish()


def _weight(item: Item) -> int:
    return item.entry.size if item.entry.kind == "file" else 0
