"""Read, write, list, remove, glob and grep files in the guest. Patterns are matched on the host."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from smolpack.errors import UnsupportedError, UsageError
from smolpack.guest.file_client import (
    KEEP_MODE,
    KEEP_TIME,
    Do,
    FileClient,
    Request,
    parse_status,
    shown,
)
from smolpack.guest.file_entry import Entry, Item, Match
from smolpack.guest.protocol import EEXIST, MAX_BLOCK
from smolpack.limits import (
    MAX_COPY_DEPTH,
    MAX_READ,
    MAX_SEARCHED_FILE,
    MAX_SEARCHED_LINE,
    MAX_SHOWN_LINE,
    MIB,
)
from smolpack.support.globs import ANY_DEPTH, Glob, expand_braces, has_wildcard
from smolpack.support.text import format_size

_MAX_OFFSET = 1 << 62

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")  # huge, and some of their files never end
_PIECE = 4 * MIB


def read_file(client: FileClient, path: str, offset: int, size: int | None) -> bytes:
    if not 0 <= offset <= _MAX_OFFSET or (size is not None and size < 0):
        raise UsageError("the offset or the size is out of range")
    wanted = MAX_READ + 1 if size is None else min(size, MAX_READ + 1)
    data = bytearray()
    for block in client.ask(Request(Do.FETCH, path, (offset, wanted))).content():
        data += block
    if len(data) > MAX_READ:
        raise UnsupportedError(
            f"{shown(path)} in the machine is larger than {format_size(MAX_READ)}",
            "Read it in pieces, or copy it out.",
        )
    return bytes(data)


def read_blocks(client: FileClient, path: str) -> Iterator[bytes]:
    return client.ask(Request(Do.FETCH, path, (0, _MAX_OFFSET))).content()


def write_file(client: FileClient, path: str, blocks: Iterable[bytes], mode: int | None) -> None:
    if mode is not None and not 0 <= mode <= 0o7777:
        raise UsageError(f"{mode:#o} is not a valid file mode")
    if posixpath.basename(path) in ("", ".", ".."):
        raise UsageError(f"'{shown(path)}' is not a valid file path")
    make_parents(client, path)

    def orders() -> Iterator[Request]:
        yield Request(Do.OPEN, path, (0o666 if mode is None else mode,))
        for data in blocks:
            for start in range(0, len(data), MAX_BLOCK):
                yield Request(Do.APPEND, path, data=data[start : start + MAX_BLOCK])
        yield Request(Do.FINISH, path, (KEEP_MODE if mode is None else mode, *KEEP_TIME))

    client.order(orders())


def make_parents(client: FileClient, path: str) -> None:
    parents = itertools.accumulate(f"{name}/" for name in path.split("/")[:-1])
    for answer in client.ask_each(Request(Do.FOLDER, each, (0o777,)) for each in parents):
        if answer.outcome() != EEXIST:
            answer.check()


def list_folder(client: FileClient, path: str) -> list[Entry]:
    listing = client.ask(Request(Do.LIST, path))
    entries = client.entries(listing)
    listing.check()
    return entries


def remove(client: FileClient, path: str, recursive: bool) -> None:
    name = path.rstrip("/")  # a trailing slash would follow a symlink
    if posixpath.basename(name) in ("", ".", ".."):
        raise UsageError(
            f"'{shown(path)}' cannot be removed", "Use a path that ends in the folder's name."
        )
    top = client.status(name, follow=False)
    items = walk(client, name, top) if recursive else [Item((), top)]
    client.order(
        Request(Do.UNLINK, below(name, names), (entry.kind == "folder",))
        for names, entry in reversed(items)
    )


def walk(
    client: FileClient,
    path: str,
    top: Entry,
    enter: Callable[[tuple[str, ...]], bool] | None = None,
) -> list[Item]:
    """List `top` and everything below it, each folder before its contents.

    Symlinks are not followed. With `enter`, list only the folders that it accepts, and skip folders
    that cannot be listed.
    """
    level = [Item((), top)]
    items = level.copy()
    while folders := [
        names
        for names, entry in level
        if entry.kind == "folder" and (not enter or not names or enter(names))
    ]:
        if len(folders[0]) > MAX_COPY_DEPTH:
            raise UnsupportedError(
                f"{shown(path)} in the machine has folders more than {MAX_COPY_DEPTH} deep"
            )
        level = []
        listings = client.ask_each(Request(Do.LIST, below(path, names)) for names in folders)
        for listing, names in zip(listings, folders, strict=True):
            level += [Item((*names, entry.name), entry) for entry in client.entries(listing)]
            if not enter:
                listing.check()
        items += level
    return sorted(items, key=lambda item: item.names)


def below(path: str, names: tuple[str, ...]) -> str:
    return posixpath.join(path, "/".join(names)) if names else path


def glob(client: FileClient, pattern: str) -> list[str]:
    by_start: defaultdict[str, list[tuple[Glob, bool]]] = defaultdict(list)
    for each in expand_braces(pattern):
        pieces = [piece for piece in each.split("/") if piece]
        fixed = list(itertools.takewhile(lambda piece: not has_wildcard(piece), pieces))
        start = "/" * each.startswith("/") + "/".join(fixed)
        if each:
            by_start[start].append((Glob(pieces[len(fixed) :]), each.endswith("/")))
    found = (_glob_from(client, start, globs) for start, globs in by_start.items())
    return sorted(set(itertools.chain.from_iterable(found)))


def _glob_from(client: FileClient, start: str, globs: list[tuple[Glob, bool]]) -> Iterator[str]:
    """Yield the matches under `start`. Each pattern's flag says if it matches only folders."""

    def enter(names: tuple[str, ...]) -> bool:
        wanted = any(each.may_match_below(names) for each, _ in globs)
        return wanted and below(start, names) not in _KERNEL_FOLDERS

    goes_below = any(each.may_match_below(()) for each, _ in globs)
    follow = goes_below or any(folders for _, folders in globs)
    answer = client.ask(Request(Do.STATUS, start or ".", (follow,)))
    status = b"".join(answer.blocks)
    if answer.outcome():
        return
    top = parse_status(status)
    items = walk(client, start or ".", top, enter) if goes_below else [Item((), top)]
    for names, entry in items:
        for each, folders in globs:
            if each.matches(names) and (entry.kind == "folder" or not folders):
                yield below(start, names)


def grep(
    client: FileClient, pattern: str, path: str, include: str | None, ignore_case: bool
) -> Iterator[Match]:
    try:
        regex = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"the pattern is not a valid regular expression: {error}") from None
    top = client.status(path, follow=True)
    if top.kind != "folder":
        yield from _search(regex, path, _read_in_pieces(client, path, strict=True))
        return
    client.status(below(path, (".",)), follow=True)  # fail on a folder that cannot be entered
    files = _files_below(client, path, top, include)
    # Small files are fetched in batches. A large file is abandoned as soon as it proves binary.
    for small, group in itertools.groupby(files, lambda file: file[1] <= MAX_BLOCK):
        if small:
            requests = (Request(Do.FETCH, name, (0, size)) for name, size in group)
            for answer in client.ask_each(requests):
                yield from _search(regex, answer.path, answer.blocks)
        else:
            for name, _ in group:
                yield from _search(regex, name, _read_in_pieces(client, name, strict=False))


def _files_below(
    client: FileClient, path: str, top: Entry, include: str | None
) -> Iterator[tuple[str, int]]:
    def enter(names: tuple[str, ...]) -> bool:
        wanted = any(each.may_match_below(names) for each in globs)
        return wanted and names[-1] != ".git" and below(path, names) not in _KERNEL_FOLDERS

    globs = [
        Glob(each.removeprefix("./").split("/") if "/" in each else [ANY_DEPTH, each])
        for each in expand_braces(include or "*")
    ]
    for names, entry in walk(client, path, top, enter):
        if entry.kind == "file" and entry.size and any(each.matches(names) for each in globs):
            yield below("" if path == "." else path, names), entry.size


def _read_in_pieces(client: FileClient, path: str, *, strict: bool) -> Iterator[bytes]:
    """Read a file with one request per piece, so that the caller can stop after any piece."""
    offset, size = 0, MAX_BLOCK // 4
    while offset < MAX_SEARCHED_FILE:
        answer = client.ask(Request(Do.FETCH, path, (offset, size)))
        piece = b"".join(answer.content() if strict else answer.blocks)
        yield piece
        if len(piece) < size:
            return
        offset, size = offset + size, _PIECE


def _search(regex: re.Pattern[str], path: str, blocks: Iterable[bytes]) -> Iterator[Match]:
    for number, data in enumerate(_lines(blocks), start=1):
        line = data[:MAX_SEARCHED_LINE].removesuffix(b"\r").decode(errors="replace")
        if found := regex.search(line):
            start = 0 if found.end() <= MAX_SHOWN_LINE else max(found.start() - 100, 0)
            yield Match(path, number, line[start : start + MAX_SHOWN_LINE])


def _lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Split blocks into lines, stopping at a block with a NUL, which marks a binary file."""
    rest = b""
    for block in blocks:
        if b"\0" in block:
            return
        *lines, rest = (rest[:MAX_SEARCHED_LINE] + block).split(b"\n")
        yield from lines
    if rest:
        yield rest
