"""Makes calls to another host, over a connection that stays open for the next call."""

import os
import re
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from smolpack import errors
from smolpack.errors import Error, GuestError, StepError, UnsupportedError
from smolpack.guest.process import STDOUT, Call, Process
from smolpack.limits import MAX_REMOTE_ANSWER
from smolpack.machine.record import NoMachineError
from smolpack.remote import calls, stream
from smolpack.remote.calls import Control, Data, Done, Failed, Report, Request, Value
from smolpack.remote.channels import Channel, Multiplexer, NotStartedError
from smolpack.remote.endpoints import VARIABLES, Endpoint, connect
from smolpack.remote.stream import broken
from smolpack.support import documents, report
from smolpack.support.failures import translated_errors
from smolpack.support.text import format_size, printable
from smolpack.support.threads import is_cancelled, on_cancel

Kind = TypeVar("Kind")

_ATTEMPTS = 5  # each can meet a peer that is just leaving

_connections: dict[object, "_Connection"] = {}
_connecting: defaultdict[object, threading.Lock] = defaultdict(threading.Lock)
os.register_at_fork(after_in_child=_connections.clear)
os.register_at_fork(after_in_child=_connecting.clear)

# Closing a command's channel kills it, so garbage collection must not close one that is running.
_unfinished: set["PeerCommand"] = set()


class _Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._peer = connect(endpoint, stream.MACHINES)
        self.channels = Multiplexer(self._peer, self._peer.write)
        self._reader = threading.Thread(target=self._run, daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        """After a laptop has slept, a new connection is quicker than finding out."""
        silence = time.time() - self.channels.last_heard
        return not self.channels.failure and silence < 3 * stream.HEARTBEAT

    def close(self) -> None:
        self._peer.kill()
        self._reader.join(stream.HEARTBEAT)

    def _run(self) -> None:
        self.channels.run(self._peer.lost)
        self._peer.kill()
        self.channels.await_writer()
        self._peer.close()


def _key(endpoint: Endpoint) -> object:
    return endpoint.library, *map(os.environ.get, VARIABLES)


def is_connected(endpoint: Endpoint) -> bool:
    return bool((connection := _connections.get(_key(endpoint))) and connection.is_alive)


def disconnect(endpoint: Endpoint | None = None) -> None:
    """Close the connection for one address, or all of them."""
    for key in [_key(endpoint)] if endpoint else list(_connections):
        if connection := _connections.pop(key, None):
            connection.close()


def _open_channel(endpoint: Endpoint) -> Channel:
    with _connecting[key := _key(endpoint)]:
        # A full connection carries on with its calls, and closes once it is unused.
        if not (is_connected(endpoint) and _connections[key].channels.has_room):
            _connections[key] = _Connection(endpoint)
        return _connections[key].channels.open()


class Exchange:
    """One call. Its first answer has arrived when the constructor returns."""

    def __init__(self, endpoint: Endpoint, method: str, arguments: dict[str, Any]) -> None:
        self._endpoint, self.received = endpoint, 0
        request = calls.encode(Request(method, endpoint.name, arguments))
        for attempt in reversed(range(_ATTEMPTS)):
            try:
                self._begin(request)
                return
            except NotStartedError:
                if not attempt:
                    raise

    def next(self) -> Value | Data | None:
        """Return the next part of the answer, or None at its end."""
        return self._first.pop() if self._first else self._receive()

    def value(self, kind: type[Kind] | Any) -> Kind:
        return converted(self.next(), kind)

    def close(self) -> None:
        self.channel.close()

    def _begin(self, request: bytes) -> None:
        self.channel = _open_channel(self._endpoint)
        on_cancel(self.channel.close)
        try:
            with suppress(BrokenPipeError):  # the answer says why
                self.channel.write(request)
            self._first = [self._receive()]
        except BaseException:
            self.close()
            raise

    def _receive(self) -> Value | Data | None:
        while True:
            message, size = calls.read(self.channel)
            self.received += size
            match message:
                case Value() | Data():
                    return message
                case Done():
                    return None
                case Report("output", text):
                    report.current().output(text.encode("latin-1", "replace"))
                case Report(kind, text):
                    (report.note if kind == "note" else report.step)(self._readdressed(text))
                case Failed():
                    raise self._error(message)
                case _:
                    raise Error("the call was cancelled") if is_cancelled() else self.channel.lost()

    def _error(self, failed: Failed) -> Error:
        kind = NoMachineError if failed.is_absent else errors.class_named(failed.kind)
        texts = self._readdressed(failed.message), failed.hint and self._readdressed(failed.hint)
        if issubclass(kind, StepError | GuestError):
            return kind(*texts, printable(failed.output))
        return kind(*texts)

    def _readdressed(self, text: str) -> str:
        """Put the address into suggested commands, since a local machine may have the same name."""
        name, address = re.escape(self._endpoint.name), self._endpoint.text
        text = text.replace("`smolpack ps`", f"`smolpack ps {address.rpartition('/')[0]}`")
        command = rf"(`smolpack [a-z-]+(?: -[a-z-]+)* ){name}(?=[ `])"
        return printable(re.sub(command, lambda match: match[1] + address, text))


def converted(part: Value | Data | None, kind: type[Kind] | Any) -> Kind:
    if not isinstance(part, Value):
        raise broken("an answer is missing")
    try:
        value: Kind = msgspec.convert(part.value, kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise broken(ascii(str(error)[:200])) from None
    return value


class Client:
    """Calls the methods of remote/methods.py for one address. Arguments must be plain values."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @translated_errors()
    def begin(self, method: str, /, **arguments: Any) -> Exchange:
        return Exchange(self.endpoint, method, arguments)

    def call(self, kind: type[Kind] | Any, method: str, /, **arguments: Any) -> Kind:
        with closing(self.begin(method, **arguments)) as exchange:
            return exchange.value(kind)

    def do(self, method: str, /, **arguments: Any) -> None:
        self.call(Any, method, **arguments)

    def items(self, kind: type[Kind] | Any, method: str, /, **arguments: Any) -> Iterator[Kind]:
        return (converted(part, kind) for part in self.parts(method, arguments))

    def blocks(self, method: str, /, *, is_held: bool = False, **arguments: Any) -> Iterator[bytes]:
        """Yield a stream of bytes. It has a limit only if it `is_held` in memory."""
        for part in self.parts(method, arguments, limits_data=is_held):
            if not isinstance(part, Data):
                raise broken("a value came in place of data")
            yield part.data

    def parts(
        self, method: str, arguments: dict[str, Any], *, limits_data: bool = False
    ) -> Iterator[Value | Data]:
        with closing(self.begin(method, **arguments)) as exchange:
            while part := exchange.next():
                if isinstance(part, Data) and not limits_data:
                    exchange.received -= len(part.data)
                if exchange.received > MAX_REMOTE_ANSWER:
                    limit = format_size(MAX_REMOTE_ANSWER)
                    raise UnsupportedError(f"{self.endpoint.label} answered with more than {limit}")
                yield part


class PeerCommand(Process):
    """A command in a machine on another host. The rest of its channel is its standard input."""

    def __init__(self, call: Call, exchange: Exchange) -> None:
        weakref.finalize(self, exchange.channel.close).atexit = False
        super().__init__(call, exchange.value(int | None))
        self._exchange, self._channel = exchange, exchange.channel
        _unfinished.add(self)

    def send_signal(self, number: int) -> None:
        self._channel.send_urgent(documents.dump(Control(signal=number)))

    def resize(self, rows: int, columns: int) -> None:
        self._channel.send_urgent(documents.dump(Control(size=(rows, columns))))

    def close_stream(self, stream: int) -> None:
        self._channel.send_urgent(documents.dump(Control(close=stream)))

    def close_stdin(self) -> None:
        self._channel.end()

    def kill(self) -> None:
        super().kill()
        _unfinished.discard(self)

    def _give(self, block: bytes) -> None:
        self._channel.write(block)

    def _take(self) -> tuple[bytes, bytes] | int:
        if isinstance(part := self._exchange.next(), Data):
            return (part.data, b"") if part.stream == STDOUT else (b"", part.data)
        self._channel.close()
        _unfinished.discard(self)
        ending: calls.Exited = converted(part, calls.Exited)
        self.timed_out = ending.timed_out
        self.ended_at = min(time.monotonic(), self.started_at + max(0, ending.seconds))
        return ending.code
