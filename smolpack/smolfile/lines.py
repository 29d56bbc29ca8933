"""Finds the line of a key in valid TOML, which `tomllib` does not keep."""

import bisect
import tomllib
from collections.abc import Iterator
from typing import Any

KeyPath = tuple[str | int, ...]


def find_line(text: str, path: KeyPath) -> int:
    lines = text.split("\n")
    table: KeyPath = ()
    lengths: dict[KeyPath, int] = {}  # of the arrays of tables so far
    for start, end, value in _statements(lines):
        is_header = lines[start].lstrip().startswith("[")
        if is_header:
            table = _header_path(value, lengths)
            if table[: len(path)] == path:
                return start + 1
        elif path[: len(table)] == table and _holds(value, path[len(table) :]):
            return _narrow(lines, start, end, path[len(table) :]) + 1
    return 1


def _statements(lines: list[str]) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """A statement is the shortest run of lines that is TOML by itself."""
    start = 0
    for end, line in enumerate(lines, start=1):
        can_close = end == start + 1 or any(mark in line for mark in ("]", "}", '"""', "'''"))
        if can_close and (value := _parse(lines[start:end])) is not None:
            yield start, end, value
            start = end


def _narrow(lines: list[str], start: int, end: int, path: KeyPath) -> int:
    """In a list of many lines, finds the first line by which the item is there."""

    def holds_by(last: int) -> bool:
        # A cut inside an item does not parse, so go on to where the item ends.
        for stop in range(last + 1, end):
            if (value := _parse([*lines[start:stop], "]"])) is not None:
                return _holds(value, path)
        return True

    return bisect.bisect_left(range(end), True, lo=start, hi=end - 1, key=holds_by)


def _parse(lines: list[str]) -> dict[str, Any] | None:
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError:
        return None


def _header_path(value: Any, lengths: dict[KeyPath, int]) -> KeyPath:
    path: KeyPath = ()
    while isinstance(value, dict) and value:
        ((key, value),) = value.items()
        path += (key,)
        if isinstance(value, list):
            lengths[path] = lengths.get(path, 0) + 1
        if path in lengths:
            path += (lengths[path] - 1,)
    return path


def _holds(value: Any, path: KeyPath) -> bool:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return False
    return True
