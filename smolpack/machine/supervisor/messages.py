"""The messages between a supervisor and its clients, each sent as a line of JSON.

A machine may keep running across an upgrade, so give new fields defaults, and never change an
existing field. cli/shortcut.py writes some of these messages by hand.
"""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self

from msgspec import Struct

from smolpack import errors
from smolpack.format.config import Step
from smolpack.guest.process import Call
from smolpack.machine.host_values import HostValues
from smolpack.machine.record import Frozen
from smolpack.support import documents
from smolpack.support.processes import NO_SIGNAL


class Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class SavedMemory(Struct, frozen=True):
    folder: str
    needs: dict[str, str]
    held_secrets: bool


class Begin(Message, frozen=True):
    """Sent to a new supervisor on its stdin. Reports follow, then Done or Failed."""

    credentials: HostValues
    cold: bool = False
    workload: bool = True
    memory: SavedMemory | None = None  # for a fork
    to_stop: bool = False  # resume a suspended machine only so that its programs can shut down
    logins: dict[str, str] = {}  # the variables that its archiver needs


class Report(Message, frozen=True):
    kind: str  # note, step or output
    text: str


# A client's first message is one of these. A supervisor that is stopping exits without an answer.


class Start(Message, frozen=True):
    tethered: bool = False  # the machine stops when this connection closes


class Stop(Message, frozen=True):
    """Answered by Done, with a note if the stop was not clean. Older supervisors only exit."""

    grace: float | None = None
    discard: bool = False  # the disks will be deleted, so skip the clean shutdown


class Suspend(Message, frozen=True):
    """Answered by Done, and the supervisor then exits."""


class Measure(Message, frozen=True):
    """Answered by Measured, unless the machine is starting or stopping."""


class Wait(Message, frozen=True):
    pass


class Reload(Message, frozen=True):
    values: HostValues | None = None  # for the network grants that have changed


class ReloadSchedule(Message, frozen=True):
    """Answered by Done."""

    logins: dict[str, str]


class RecordStep(Message, frozen=True):
    """Sent after a tool call that ran no command. Answered by Done."""

    step: Step


class Freeze(Message, frozen=True):
    """Answered by Froze. The client holds the layers lock."""

    memory: str | None = None  # the folder in which to save memory


class Run(Message, frozen=True):
    """Sent with sockets for stdin, stdout and stderr. Accepted, Done and Exited follow."""

    call: Call
    stop_after: bool = False


class StartJob(Message, frozen=True):
    """Accepted and JobStarted follow."""

    call: Call
    stop_after: bool = False


class KillJob(Message, frozen=True):
    """Answered by Done, once the job has ended."""

    job: int


# While a command runs.


class Signal(Message, frozen=True):
    number: int


class Resize(Message, frozen=True):
    rows: int
    columns: int


class CloseStream(Message, frozen=True):
    stream: int


# Answers.


class Accepted(Message, frozen=True):
    """The request has been taken. Until this arrives, the client can safely retry."""


class Done(Message, frozen=True):
    notes: tuple[str, ...] = ()
    pid: int | None = None  # of a command that has started


class Froze(Message, frozen=True):
    frozen: Frozen


class Measured(Message, frozen=True):
    cpu_percent: float
    memory_bytes: int


class JobStarted(Message, frozen=True):
    job: int


class Exited(Message, frozen=True):
    code: int
    timed_out: bool = False


class Failed(Message, frozen=True):
    kind: str
    message: str
    hint: str | None = None
    details: dict[str, str] = {}

    @classmethod
    def of(cls, error: errors.Error) -> Self:
        fields = dict(vars(error))
        return cls(errors.public_name(error), fields.pop("message"), fields.pop("hint"), fields)

    def error(self) -> errors.Error:
        error = errors.class_named(self.kind)(self.message, self.hint)
        vars(error).update(self.details)
        return error


_ANY_MESSAGE = (
    (Begin | Report | Start | Stop | Wait | Reload | Freeze | Run | StartJob | KillJob)
    | (Suspend | Measure | ReloadSchedule | RecordStep | Signal | Resize | CloseStream)
    | (Accepted | Done | Froze | Measured | JobStarted | Exited | Failed)
)


def decode(line: bytes) -> Message:
    """Return a message, or raise the error in a Failed one."""
    try:
        message: Message = documents.load(line, _ANY_MESSAGE)
    except ValueError:
        raise errors.UnsupportedError(
            "the machine was started by another version of smolpack", "Stop it, and try again."
        ) from None
    if isinstance(message, Failed):
        raise message.error()
    return message


def stopped_early() -> errors.Error:
    return errors.LaunchError("the machine stopped before the command had ended")


class Connection:
    """A connection for messages. Any thread may send, but only one may receive.

    If the peer has gone, `send` does nothing and `receive` returns None.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.attached: list[socket.socket] = []
        self._buffer = bytearray()
        self._sending = threading.Lock()

    def send(self, message: Message, attach: Sequence[socket.socket] = ()) -> None:
        line = documents.dump(message) + b"\n"
        with self._sending, suppress(OSError):
            if attach:
                socket.send_fds(self.socket, [b" "], [each.fileno() for each in attach])
            self.socket.sendall(line, NO_SIGNAL)

    def receive(self) -> Message | None:
        """Return the next message, or None at the end. Raise the error in a Failed message."""
        while b"\n" not in self._buffer:
            try:
                data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 3)
            except ConnectionError:
                return None
            self.attached += [socket.socket(fileno=each) for each in descriptors]
            if not data:
                return None
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return decode(bytes(line))

    def __iter__(self) -> Iterator[Message]:
        return iter(self.receive, None)

    def close(self) -> None:
        for each in (self.socket, *self.attached):
            each.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
