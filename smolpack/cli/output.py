"""Prints results to stdout, and notes, progress and errors to stderr."""

import codecs
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click
import msgspec

import smolpack
from smolpack.cli.options import Invocation
from smolpack.support.report import Advance, Reporter
from smolpack.support.text import format_size, one_line, printable

if TYPE_CHECKING:
    from smolpack import Change, Error, Transfer

# `boot` and `exec` return the guest command's exit code, so smolpack's failures need their own.
OWN_FAILURE = 125

_COLOURS = r"\x1b\[[0-9;]*[mK]"
_STATUS_COLOURS = {"added": "green", "removed": "red", "changed": "yellow"}


def print_json(value: object) -> None:
    import json  # unlike msgspec, json escapes every terminal control character

    text = json.dumps(msgspec.to_builtins(value), indent=2)
    if context := click.get_current_context(silent=True):
        context.ensure_object(Invocation).has_printed_json = True
    print(text, flush=True)


def print_manifests(address: str) -> None:
    print_json({"apiVersion": "v1", "kind": "List", "items": smolpack.manifests(address)})


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for position, row in enumerate(cells):
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        print(styled(line, sys.stdout, bold=True) if position == 0 and line.isupper() else line)


def print_changes(changes: "Iterable[Change]") -> None:
    for change in changes:
        name = change.path.rstrip("/") + "/" if change.kind == "folder" else change.path
        aspects = f"  ({', '.join(change.aspects)})" if change.aspects else ""
        status = styled(f"{change.status:<8}", sys.stdout, fg=_STATUS_COLOURS[change.status])
        print(f"{status} {one_line(name)}{aspects}")


def styled(text: str, stream: TextIO, **style: Any) -> str:
    """Style the text if the stream is a terminal and NO_COLOR is not set."""
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, **style) if is_wanted and stream.isatty() else text


def print_log(blocks: Iterable[bytes]) -> None:
    """Print a guest's output byte for byte, or without control codes on a terminal."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    for data in blocks:
        sys.stdout.buffer.write(
            _sanitised(decoder.decode(data)).encode() if sys.stdout.isatty() else data
        )
        sys.stdout.buffer.flush()


def _sanitised(text: str) -> str:
    return printable(re.sub(r"\r+\n?", "\n", re.sub(_COLOURS, "", text)))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_error(message: str, hint: str | None, console: str) -> None:
    if console:
        say(f"The guest's console ended with:\n{console}")
    label = styled("error:", sys.stderr, fg="red", bold=True)
    print(label, printable(message), file=sys.stderr, flush=True)
    if hint:
        say(hint)


def print_failure(what: str, error: "Error") -> None:
    """Print an error that does not end the command."""
    print_error(f"{what}: {error.message}", error.hint, "")


def transfer_summary(done: "Transfer", what: str, verb: str) -> str:
    reused = max(done.bytes_total - done.bytes_moved, 0)
    tidying = f" ({format_size(done.bytes_compacted)} to compact)" if done.bytes_compacted else ""
    return f"{what}: {format_size(done.bytes_moved)} {verb}{tidying}, {format_size(reused)} reused"


class TerminalReporter(Reporter):
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._mid_line = False
        self._notes: set[str] = set()

    def note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self.step(f"note: {message}")

    def step(self, message: str) -> None:
        self.end_line()
        say(message)

    def output(self, data: bytes) -> None:
        text = _sanitised(self._decoder.decode(data))
        print(text, end="", file=sys.stderr, flush=True)
        self._mid_line = not text.endswith("\n") if text else self._mid_line

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            say("")

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[Advance]:
        if not sys.stderr.isatty():
            yield lambda _: None
            return
        from rich import progress  # slow to import
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        # rich 13 would take an empty NO_COLOR as set.
        console = Console(stderr=True, no_color=bool(os.environ.get("NO_COLOR")))
        with progress.Progress(
            *columns, console=console, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(label, total=total)
            yield lambda size: bar.advance(task, size)
