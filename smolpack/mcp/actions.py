"""Carry out the MCP tools for commands and files. Run as a program, it performs one grep."""

import json
import re
import signal
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from smolpack.api.machine import Machine
from smolpack.errors import Error, UnsupportedError, UsageError
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import Entry
from smolpack.guest.process import FIND_BASH, IN_SHELL
from smolpack.limits import (
    MAX_SHOWN_LINE,
    MAX_TOOL_FILE,
    MAX_TOOL_IMAGE,
    MAX_TOOL_MATCHES,
    MAX_TOOL_RESULT,
    MIB,
)
from smolpack.support.text import format_count, format_size, one_line

GREP_TIMEOUT = 120  # seconds

_SHELL_FAILURES = (2, 127)  # a syntax error, and an unknown command

# The formats that models accept, by how their files start.
_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.*\0",
    "image/webp": rb"RIFF....WEBPVP8",
}
_BRIEF = 200  # characters of a command or a message in a list
_PIECE = 1 * MIB
_USE_A_COMMAND = "Use run_command for this file."


class Picture(NamedTuple):
    data: bytes
    media_type: str


def run(machine: Machine, command: str, timeout: float, workdir: str, stdin: str) -> str:
    words = [*IN_SHELL, command]
    result = machine.exec(words, stdin=stdin.encode() or None, workdir=workdir, timeout=timeout)
    killed = f" (killed after the timeout of {timeout:g} s)" if result.timed_out else ""
    parts = [f"exit code: {result.exit_code}{killed}"]
    if result.truncated:
        parts.append("[The start of the output was cut.]")
    for label, data in (("stdout", result.stdout), ("stderr", result.stderr)):
        if data:
            parts.append(f"{label}:\n{_both_ends(data, MAX_TOOL_RESULT // 2)}".removesuffix("\n"))
    if result.exit_code in _SHELL_FAILURES and machine.exec(FIND_BASH, workdir="/").exit_code:
        parts.append("[The machine has no bash, so sh ran this command.]")
    return "\n".join(parts)


def read(machine: Machine, path: str, offset: int, limit: int) -> str | Picture:
    start = machine.read_file(path, size=_PIECE)
    for media_type, pattern in _IMAGES.items():
        if re.match(pattern, start, re.DOTALL):
            return Picture(_read_image(machine, path), media_type)
    rows: list[str] = []
    room, number = MAX_TOOL_RESULT, 0
    for number, data in enumerate(_lines(machine, path, start), start=1):
        if number >= offset:
            row = f"{number}\t{_shortened(data.decode(errors='replace'))}"
            if len(rows) == limit or (room := room - len(row) - 1) < 0:
                return "\n".join([*rows, f"[There is more. Continue from offset {number}.]"])
            rows.append(row)
    return "\n".join(rows) or (
        f"[The file ends at line {number}.]" if number else "[The file is empty.]"
    )


def write(machine: Machine, path: str, content: str) -> str:
    machine.write_file(path, data := content.encode())
    return f"Wrote {len(data)} bytes to {shown(path)}."


def edit(machine: Machine, path: str, old_text: str, new_text: str, replace_all: bool) -> str:
    data = machine.read_file(path, size=MAX_TOOL_FILE + 1)
    old, new = old_text.encode(), new_text.encode()
    count = data.count(old)
    if max(len(data), len(data) + count * (len(new) - len(old))) > MAX_TOOL_FILE:
        raise _too_long(path)
    if not count:
        hint = (
            "The file's lines end in \\r\\n." if b"\r\n" in data else "Whitespace must match too."
        )
        raise UsageError(f"old_string is not in {shown(path)}", hint)
    if count > 1 and not replace_all:
        raise UsageError(
            f"old_string occurs {count} times in {shown(path)}",
            "Include more of the surrounding text, or set replace_all.",
        )
    machine.write_file(path, data.replace(old, new))
    return f"Made {format_count(count, 'replacement')} in {shown(path)}."


def list_dir(machine: Machine, path: str) -> str:
    return listed(map(_describe, machine.list_dir(path))) or "[The folder is empty.]"


def glob(machine: Machine, pattern: str) -> str:
    return listed(map(one_line, machine.glob(pattern))) or "[Nothing matches.]"


def grep(machine: Machine, pattern: str, path: str, include: str, ignore_case: bool) -> str:
    matches = machine.grep(
        pattern, path, include=include, ignore_case=ignore_case, max_matches=MAX_TOOL_MATCHES + 1
    )
    rows = (f"{one_line(each.path)}:{each.line_number}:{each.line}" for each in matches)
    return listed(rows, MAX_TOOL_MATCHES) or "[Nothing matches.]"


def _read_image(machine: Machine, path: str) -> bytes:
    data = machine.read_file(path, size=MAX_TOOL_IMAGE + 1)
    if len(data) > MAX_TOOL_IMAGE:
        raise UnsupportedError(
            f"{shown(path)} exceeds this tool's limit of {format_size(MAX_TOOL_IMAGE)}",
            "Make a smaller copy of the image with run_command, and read that.",
        )
    return data


def _lines(machine: Machine, path: str, start: bytes) -> Iterator[bytes]:
    rest = b""
    for offset in range(0, MAX_TOOL_FILE, _PIECE):
        piece = machine.read_file(path, offset, _PIECE) if offset else start
        if b"\0" in piece:
            raise UnsupportedError(
                f"{shown(path)} is not text, or a PNG, JPEG, GIF or WebP image", _USE_A_COMMAND
            )
        *lines, rest = (rest + piece).split(b"\n")
        yield from lines
        if len(piece) < _PIECE:
            yield from filter(None, [rest])
            return
    raise _too_long(path)


def _shortened(line: str) -> str:
    excess = len(line) - MAX_SHOWN_LINE
    return f"{line[:MAX_SHOWN_LINE]}[{excess} more characters were cut]" if excess > 0 else line


def _too_long(path: str) -> Error:
    size = format_size(MAX_TOOL_FILE)
    return UnsupportedError(f"{shown(path)} exceeds this tool's limit of {size}", _USE_A_COMMAND)


def _both_ends(data: bytes, room: int) -> str:
    if len(data) > room:
        note = f"\n[{len(data) - room} bytes were cut here]\n".encode()
        data = data[: room // 2] + note + data[-room // 2 :]
    return data.decode(errors="replace")


def listed(rows: Iterable[str], most: int | None = None) -> str:
    kept: list[str] = []
    room = MAX_TOOL_RESULT
    for row in rows:
        if len(kept) == most or (room := room - len(row) - 1) < 0:
            return "\n".join([*kept, f"[The list was cut after {len(kept)}. Narrow the request.]"])
        kept.append(row)
    return "\n".join(kept)


def brief(text: str) -> str:
    return one_line(text[:_BRIEF]) + "..." * (len(text) > _BRIEF)


def _describe(entry: Entry) -> str:
    ending = {"folder": "/", "symlink": f" -> {one_line(entry.target or '')}"}.get(entry.kind, "")
    return f"{stat.filemode(entry.mode)[1:]} {entry.size} {one_line(entry.name)}{ending}"


if __name__ == "__main__":
    signal.alarm(GREP_TIMEOUT)  # fires even inside a regex, or after the server was killed
    name, *arguments = json.load(sys.stdin)
    try:
        sys.stdout.buffer.write(grep(Machine.get(name), *arguments).encode())
    except Error as error:
        sys.exit(str(error))
