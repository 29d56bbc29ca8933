"""Byte streams for asyncio: a socket, and TLS over any stream.

asyncio's own streams would not do. They drop what a server has sent if a write then fails, and
cannot start TLS after the client's hello has been read.
"""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from smolpack.network.interceptor.hello import Hello, HelloReader

Outcome = TypeVar("Outcome")

_BLOCK = 256 << 10
_TLS_RECORD = 16 << 10


class Stream(Protocol):
    unread: bytes  # `receive` returns these first

    async def receive(self) -> bytes:
        """Return some bytes, or none at the end. If this is cancelled, no byte is lost."""

    async def send(self, data: bytes) -> None: ...

    async def end(self) -> None:
        """End this direction only."""

    def close(self) -> None: ...


class SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._loop = connection, asyncio.get_running_loop()
        self.unread = b""
        connection.setblocking(False)
        with suppress(OSError):  # macOS refuses this once the peer has gone
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    async def receive(self) -> bytes:
        while not self.unread:
            readable = asyncio.Event()
            self._loop.add_reader(self._socket, readable.set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(self._socket)
            with suppress(BlockingIOError):
                return self._socket.recv(_BLOCK)
        data, self.unread = self.unread, b""
        return data

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def end(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def reset(self) -> None:
        """Close it so that the peer cannot mistake what it has received for the whole."""
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def is_quiet(self) -> bool:
        """Return whether it is open, and has nothing to read."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not self.unread
        return False


class TlsStream:
    """TLS as a client of `server_name`, or as a server if that is None."""

    def __init__(self, below: Stream, context: ssl.SSLContext, server_name: str | None) -> None:
        self._below, self._in, self._out = below, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_name is None, server_name)
        self.unread, self._has_ended = b"", False

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                if not (data := await self._below.receive()):
                    raise ConnectionResetError from None
                self._in.write(data)
            except ssl.SSLError:
                with suppress(OSError):
                    await self._flush()  # the alert tells the peer why
                raise
            else:
                return await self._flush()

    async def receive(self) -> bytes:
        records, self.unread = [self.unread] if self.unread else [], b""
        while not (records or self._has_ended):
            try:
                while record := self._tls.read(_TLS_RECORD):
                    records.append(record)
                self._has_ended = True
            except ssl.SSLZeroReturnError:
                self._has_ended = True
            except ssl.SSLWantReadError:
                if not records:
                    # Many peers close without an alert. HTTP's own framing shows a cut.
                    self._has_ended = not self._in.write(await self._below.receive())
        return b"".join(records)

    async def send(self, data: bytes) -> None:
        if data:
            self._tls.write(data)
            await self._flush()

    async def end(self) -> None:
        with suppress(ssl.SSLError):  # it would wait for the peer's alert
            self._tls.unwrap()
        with suppress(OSError):
            await self._flush()
        await self._below.end()

    def close(self) -> None:
        self._below.close()

    async def _flush(self) -> None:
        if self._out.pending:
            await self._below.send(self._out.read())


async def peek_hello(stream: SocketStream) -> Hello:
    reader = HelloReader()
    while (hello := reader.feed(await stream.receive())) is None:
        pass
    stream.unread = bytes(reader.seen)
    return hello


async def read_exactly(stream: Stream, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (block := await stream.receive()):
            raise EOFError
        data += block
    stream.unread = bytes(data[size:])
    return bytes(data[:size])


async def copy(source: Stream, target: Stream, change: Callable[[bytes], bytes] = bytes) -> None:
    while data := await source.receive():
        await target.send(change(data))
    await target.end()


async def together(
    main: Coroutine[Any, Any, Outcome], other: Coroutine[Any, Any, object], *, both: bool = False
) -> Outcome:
    """Run two jobs until `main` ends, or until `both` do. If one fails, the other is cancelled."""
    second, first = asyncio.create_task(other), asyncio.create_task(main)
    try:
        await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        if not first.done():
            second.result()
        outcome = await first
        if both:
            await second
        return outcome
    finally:
        first.cancel()
        second.cancel()
        await asyncio.gather(first, second, return_exceptions=True)
