"""The messages of one call to another host, which has a channel of its own. See spec/remote.md.

The ends may run different releases, so give new fields defaults, and never change an existing one.
"""

import os
import struct
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from smolpack import errors
from smolpack.api.arguments import parsed
from smolpack.errors import UnsupportedError, UsageError
from smolpack.limits import MAX_MESSAGE
from smolpack.machine.record import NoMachineError
from smolpack.remote.stream import Reader, broken
from smolpack.support import documents

HEADER = struct.Struct("<BI")  # 0 for JSON or else the number of a stream, and the size


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Request(Message, frozen=True):
    method: str
    name: str = ""
    arguments: dict[str, Any] = {}


class Report(Message, frozen=True):
    kind: str  # note, step or output
    text: str


class Value(Message, frozen=True):
    value: Any = None


class Done(Message, frozen=True):
    pass


class Failed(Message, frozen=True):
    kind: str
    message: str
    hint: str | None = None
    output: str = ""  # of a step, or of the console
    is_absent: bool = False  # what was not found is the machine

    @classmethod
    def of(cls, error: errors.Error) -> "Failed":
        is_absent = isinstance(error, NoMachineError)
        output = getattr(error, "output", "") or getattr(error, "console", "")
        return cls(errors.public_name(error), error.message, error.hint, output, is_absent)


class Data(NamedTuple):
    stream: int
    data: bytes


class Exited(Struct, frozen=True):
    code: int
    timed_out: bool
    seconds: float


class Control(Struct, frozen=True, omit_defaults=True):
    """An urgent message to a running command."""

    signal: int | None = None
    size: tuple[int, int] | None = None
    close: int | None = None


def encode(message: Message | Data) -> bytes:
    kind, body = message if isinstance(message, Data) else (0, documents.dump(message))
    if len(body) > MAX_MESSAGE:
        raise UnsupportedError(f"a message to another host can be at most {MAX_MESSAGE} bytes")
    return HEADER.pack(kind, len(body)) + body


def read(source: Reader) -> tuple[Message | Data | None, int]:
    """Return the next message, or None at the end, and its size."""
    if len(header := source.read(HEADER.size)) < HEADER.size:
        return None, 0
    kind, size = HEADER.unpack(header)
    if kind > 2 or not 0 < size <= MAX_MESSAGE:
        raise broken(f"it sent {header!r}")
    if len(body := source.read(size)) < size:
        return None, 0
    try:
        any_message = Request | Report | Value | Done | Failed
        return Data(kind, body) if kind else documents.load(body, any_message), size
    except ValueError as error:
        raise broken(ascii(str(error)[:200])) from None


def plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Serialise only the options that were set, so an older peer rejects a new one only if used."""
    said = {
        name: value.total_seconds() if isinstance(value, timedelta) else value
        for name, value in options.items()
        if value not in (None, (), [], {})
    }
    try:
        plain: dict[str, Any] = msgspec.to_builtins(
            said, enc_hook=lambda each: dict(each) if isinstance(each, Mapping) else os.fspath(each)
        )
    except TypeError as error:
        raise UsageError(f"an option cannot be sent to another host: {error}") from None
    for name in ("volumes", "ports", "secrets"):
        if name in plain:
            plain[name] = list(parsed(str, plain[name]))
    return plain
