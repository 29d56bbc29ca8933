"""Carries many byte streams over one, each with its own flow control. See spec/remote.md."""

import queue
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from smolpack.errors import Error
from smolpack.limits import CHANNEL_WINDOW, KIB, MAX_CHANNELS
from smolpack.remote import stream
from smolpack.remote.stream import Reader, broken

HEADER = struct.Struct("<cQI")  # the kind, the channel, and the size of the data or of the credit
OPEN, DATA, URGENT, CREDIT, END, REFUSE, CLOSE, PING, LEAVE = (bytes([e]) for e in b"ODUCERXPL")
BLOCK = 64 * KIB


class NotStartedError(Error):
    """The peer left without accepting a channel, so its call can safely be made again."""


class _Frame(NamedTuple):
    kind: bytes
    channel: "Channel | None" = None
    data: bytes = b""
    credit: int = 0


class Channel:
    """A byte stream in both directions. `close` and `send_urgent` never block."""

    def __init__(self, owner: "Multiplexer", number: int) -> None:
        self.number, self._owner = number, owner
        self.on_urgent: Callable[[bytes], object] = lambda _: None
        self.on_close: Callable[[], object] = lambda: None
        self._changed = threading.Condition()
        self._received = bytearray()
        self._room, self._in_flight, self._owed = CHANNEL_WINDOW, 0, 0
        self._has_ended = self._is_refused = self._is_closed = False
        self._failure: Error | None = None

    def read(self, size: int) -> bytes:
        data = self.read_some(size) if size else b""
        if len(data) == size:
            return data
        whole = bytearray(data)
        while data and len(whole) < size:
            whole += (data := self.read_some(size - len(whole)))
        return bytes(whole)

    def read_some(self, size: int) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._received or self._has_ended or self._failure)
            if self._failure and not (self._received or self._has_ended):
                raise self._own_failure()
            data = bytes(self._received[:size])
            del self._received[:size]
            self._owed += len(data)
            if self._owed >= CHANNEL_WINDOW // 4:
                self._send(CREDIT, credit=self._owed)
                self._owed = 0
            return data

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            with self._changed:
                self._changed.wait_for(lambda: self._room or self._is_refused or self._failure)
                if self._is_refused:
                    raise BrokenPipeError("the other end takes no more input")
                if self._failure:
                    raise self._own_failure()
                size = min(len(view), self._room, BLOCK)
                self._room -= size
                self._send(DATA, bytes(view[:size]))
            view = view[size:]

    def send_urgent(self, data: bytes) -> None:
        """Send a short message that overtakes any data that the other end has yet to read."""
        self._send(URGENT, data)

    def end(self) -> None:
        """Say that nothing more will be written."""
        self._send(END)

    def refuse(self) -> None:
        """Say that nothing more will be read."""
        self._send(REFUSE)

    def close(self) -> None:
        with self._changed:
            self._send(CLOSE)
            self._is_closed = self._has_ended = self._is_refused = True
            self._changed.notify_all()

    def lost(self) -> Error:
        return broken("it ended a call without an answer")

    def _own_failure(self) -> Error:
        """An exception that many threads raise would gather all their tracebacks."""
        assert self._failure is not None
        return type(self._failure)(self._failure.message, self._failure.hint)

    def _send(self, kind: bytes, data: bytes = b"", credit: int = 0) -> None:
        if not (self._is_closed or self._failure):
            self._owner.outgoing.put(_Frame(kind, self, data, credit))

    def leaving(self, size: int) -> None:
        with self._changed:
            self._in_flight += size

    def take(self, kind: bytes, data: bytes, credit: int) -> None:
        with self._changed:
            if kind == DATA:
                if len(self._received) + self._owed + len(data) > CHANNEL_WINDOW:
                    raise broken("it sent more than it had room for")
                self._received += data
            elif kind == CREDIT:
                if credit > self._in_flight:
                    raise broken("it confirmed data that was never sent")
                self._in_flight, self._room = self._in_flight - credit, self._room + credit
            self._has_ended |= kind in (END, CLOSE)
            self._is_refused |= kind in (REFUSE, CLOSE)
            self._changed.notify_all()
        if kind == URGENT:
            self.on_urgent(data)
        elif kind == CLOSE:
            self.on_close()

    def fail(self, failure: Error) -> None:
        with self._changed:
            self._failure = failure
            self._changed.notify_all()
        self.on_close()


class Multiplexer:
    """One end of the stream. Only the client opens channels, and only the server has `accept`.

    The thread that calls `run` never waits for a channel's reader, so a slow one holds up no other.
    """

    def __init__(
        self,
        reader: Reader,
        write: Callable[[bytes], None],
        accept: Callable[[Channel], None] | None = None,
    ) -> None:
        self._reader, self._write, self._accept = reader, write, accept
        self.outgoing: queue.SimpleQueue[_Frame | None] = queue.SimpleQueue()
        self.last_heard = time.time()  # unlike the monotonic clock, this counts a laptop's sleep
        self.failure: Error | None = None
        self._channels: dict[int, Channel] = {}
        self._lock, self._last_number = threading.Lock(), 0
        self._writer = threading.Thread(target=self._write_frames, daemon=True)

    @property
    def has_room(self) -> bool:
        return len(self._channels) < MAX_CHANNELS

    def open(self) -> Channel:
        with self._lock:
            if self.failure:
                raise NotStartedError(self.failure.message, self.failure.hint)
            self._last_number += 1
            channel = self._channels[self._last_number] = Channel(self, self._last_number)
            self.outgoing.put(_Frame(OPEN, channel))
            return channel

    def leave_if_unused(self) -> bool:
        """End the connection, unless a channel is open. Later channels are never started."""
        with self._lock:
            if self._channels:
                return False
            self.failure = NotStartedError("the connection was closed")
            self.outgoing.put(_Frame(LEAVE))
            self.outgoing.put(None)
        self._writer.join(stream.HEARTBEAT)
        return True

    def run(self, lost: Callable[[], Error]) -> None:
        """Deliver frames until the stream ends, and then fail the channels that are open."""
        self._writer.start()
        try:
            while self._read_frame():
                self.last_heard = time.time()
            self.fail(lost())
        except Error as error:
            self.fail(error)
        except OSError:
            self.fail(lost())

    def fail(self, failure: Error) -> None:
        with self._lock:
            self.failure = failure
            channels, self._channels = self._channels, {}
        self.outgoing.put(None)
        for channel in channels.values():
            channel.fail(failure)

    def await_writer(self) -> None:
        self._writer.join()

    def _read_frame(self) -> bool:
        if len(header := self._reader.read(HEADER.size)) < HEADER.size:
            return False
        kind, number, size = HEADER.unpack(header)
        has_data = kind in (DATA, URGENT)
        if has_data and size > BLOCK:
            raise broken("it sent a frame that is too large")
        data = self._reader.read(size) if has_data else b""
        if has_data and len(data) < size:
            return False
        if kind == OPEN and self._accept:
            self._open_for_client(number, self._accept)
        elif kind == LEAVE:
            raise NotStartedError("the other host keeps closing the connection")
        elif kind in (DATA, URGENT, CREDIT, END, REFUSE, CLOSE):
            with self._lock:
                channel = (self._channels.pop if kind == CLOSE else self._channels.get)(
                    number, None
                )
            if channel:  # or else this end has closed it
                channel.take(kind, data, size)
        elif kind != PING:
            raise broken(f"it sent {header!r}")
        return True

    def _open_for_client(self, number: int, accept: Callable[[Channel], None]) -> None:
        with self._lock:
            if self.failure:
                return
            if number <= self._last_number or not self.has_room:
                raise broken("it opened a channel twice, or opened too many")
            self._last_number = number
            channel = self._channels[number] = Channel(self, number)
        accept(channel)

    def _write_frames(self) -> None:
        with suppress(OSError, ValueError, Error):  # the reader finds out why
            while True:
                try:
                    frames = [self.outgoing.get(timeout=stream.HEARTBEAT)]
                except queue.Empty:
                    frames = [_Frame(PING)]
                while len(frames) < 16 and not self.outgoing.empty():
                    frames.append(self.outgoing.get())
                self._write(b"".join(map(self._encode, filter(None, frames))))
                if None in frames:
                    return

    def _encode(self, frame: _Frame) -> bytes:
        kind, channel, data, credit = frame
        if channel and kind == DATA:
            channel.leaving(len(data))
        elif channel and kind == CLOSE:
            with self._lock:
                self._channels.pop(channel.number, None)
        return HEADER.pack(kind, channel.number if channel else 0, len(data) or credit) + data
