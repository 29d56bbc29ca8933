"""Reads the current state of a machine on another host, as `files`, `cat` and `diff` do."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from smolpack.api.arguments import is_remote
from smolpack.api.bundle import Bundle
from smolpack.api.readable import find_readable
from smolpack.api.resolve import BundleHandle, BundleLike, OpenOptions, finder_for, state_of
from smolpack.bundle.diff import Change
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import NotFoundError, UntrustedError, UsageError
from smolpack.guest.file_entry import AnyPath, Entry, Item, path_text, path_texts
from smolpack.limits import MAX_COPY_DEPTH
from smolpack.machine.copy.host import TreeWriter, naming
from smolpack.remote.calls import Data, Value
from smolpack.remote.client import Client, converted
from smolpack.remote.endpoints import parse_endpoint
from smolpack.remote.stream import broken
from smolpack.support.failures import translated_errors

_TWO_LIBRARIES = (
    "machines in two libraries cannot be compared directly",
    "Write a checkpoint of each to a file with `smolpack checkpoint NAME -o FILE`, and compare "
    "those.",
)


class RemoteState(Bundle):
    """Unlike a local machine's state, each call sees the machine as it is at that time."""

    def __init__(self, address: str, options: OpenOptions) -> None:
        self._client = Client(parse_endpoint(address.removesuffix(":")))
        self.name, self._platform = self._client.endpoint.text, options.get("platform")
        if options.get("verify_key") is not None:
            raise UntrustedError(
                f"{self.name} is a machine, whose current state has no signature",
                f"Sign a checkpoint with `smolpack checkpoint {self.name} --sign-key KEY`.",
            )
        self._opened: Any = self  # which makes `opened_of` refuse it, as it does a local state
        self.inspect()

    @property
    def platform(self) -> str:
        return str(self.inspect()["platform"])

    def inspect(self) -> dict[str, Any]:
        return self._client.call(dict[str, Any], "inspect", platform=self._platform)

    def read_file(self, path: AnyPath, offset: int = 0, size: int | None = None) -> bytes:
        span = {"path": path_text(path), "offset": offset, "size": size}
        return b"".join(self._client.blocks("read_file", is_held=True, **span))

    def stream_file(
        self, path: AnyPath, offset: int = 0, size: int | None = None
    ) -> Iterator[bytes]:
        return self._client.blocks("stream_file", path=path_text(path), offset=offset, size=size)

    def list_dir(self, path: AnyPath = ".") -> list[Entry]:
        return list(self._client.items(Entry, "list_dir", path=path_text(path)))

    def walk(self, path: AnyPath = ".", *, recursive: bool = True) -> Iterator[tuple[str, Entry]]:
        kind = tuple[str, Entry]
        return self._client.items(kind, "walk", path=path_text(path), recursive=recursive)

    @translated_errors()
    def extract(self, path: AnyPath, output: AnyPath) -> None:
        # Take the name from the caller's path, because the other host is untrusted.
        name, folder = posixpath.basename(path_text(path).rstrip("/")), path_text(output)
        top = () if name in ("", ".", "..") else (name,)
        parts = self._client.parts("extract", {"path": path_text(path), "with_top": bool(top)})
        part = next(parts, None)
        with naming(folder):
            os.makedirs(folder, exist_ok=True)
        with closing(TreeWriter(folder)) as writer:
            while part:
                item: Item = converted(part, Item)
                if len(item.names) > MAX_COPY_DEPTH:
                    raise broken("its folders are nested too deeply")
                blocks = _content(parts, item.entry.size) if item.entry.kind == "file" else ()
                writer.add((*top, *item.names), item.entry, blocks)
                part = next(parts, None)
            writer.finish()


def _content(parts: Iterator[Value | Data], size: int) -> Iterator[bytes | int]:
    for part in parts:
        block: bytes | int | None = (
            part.data if isinstance(part, Data) else converted(part, int | None)
        )
        if block is None:
            break
        length = block if isinstance(block, int) else len(block)
        if not 0 <= length <= size:
            raise broken("it sent more of a file than it listed")
        size -= length
        yield block
    if size:
        raise broken("it sent less of a file than it listed")


def _address_or_same(side: BundleLike | None) -> BundleLike | None:
    state = state_of(side) if isinstance(side, BundleHandle) else None
    return state.name if isinstance(state, RemoteState) else side


def _known_there(side: BundleLike, options: OpenOptions) -> object:
    """A name or a path means what it does here. Only an id is left for the other host to find."""
    try:
        found = find_readable(finder_for(options), side, with_files=False)
    except NotFoundError:
        if isinstance(side, str) and re.fullmatch("(sha256:)?[0-9a-f]{6,64}", side):
            return side
        raise
    if not isinstance(found, OpenedBundle):
        raise UsageError(*_TWO_LIBRARIES)
    return {"id": found.id}


class Comparison:
    """A comparison of which one side is a remote machine. That host must have the other side."""

    def __init__(
        self,
        first: BundleLike,
        second: BundleLike | None,
        path: AnyPath | Sequence[AnyPath],
        options: OpenOptions,
    ) -> None:
        if options.get("verify_key") is not None:
            raise UntrustedError("a machine's current state has no signature")
        sides = [_address_or_same(each) for each in (first, second)]
        endpoints = {e: parse_endpoint(e.removesuffix(":")) for e in sides if is_remote(e)}
        if len({each.library for each in endpoints.values()}) > 1:
            raise UsageError(*_TWO_LIBRARIES)
        self._client = Client(next(iter(endpoints.values())))

        def there(side: BundleLike | None) -> object:
            if is_remote(side):
                return f"{endpoints[side].name}:"
            return None if side is None else _known_there(side, options)

        first_there, second_there = map(there, sides)
        self._arguments = {"first": first_there, "second": second_there, "paths": path_texts(path)}

    def changes(self) -> list[Change]:
        return list(self._client.items(Change, "diff", **self._arguments))

    def patch(self, relative: AnyPath | None) -> Iterator[bytes]:
        folder = None if relative is None else path_text(relative)
        return self._client.blocks("patch", is_held=True, relative=folder, **self._arguments)
