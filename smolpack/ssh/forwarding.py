"""Forwarded connections, in both directions. Their sockets are always in the guest."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import asyncssh
from asyncssh.stream import SSHTCPStreamSession

from smolpack.errors import Error
from smolpack.guest import sockets
from smolpack.guest.process import STDOUT
from smolpack.ssh.channels import (
    GONE,
    Channels,
    Reader,
    Writer,
    copy_input,
    copy_output,
    first_of,
    until_closed,
)
from smolpack.support import report

OpenChannel = Callable[[int], Awaitable[tuple[Reader, Writer]]]  # takes the listener's port


async def connect(channels: Channels, address: sockets.Address) -> SSHTCPStreamSession[bytes]:
    """Connect in the guest, and return the session for the channel that asked."""
    login = channels.login
    try:
        async with AsyncExitStack() as on_failure:
            await on_failure.enter_async_context(channels.room())
            connection = await asyncio.to_thread(sockets.connect, login.spawn, address, login.user)
            room = on_failure.pop_all()
    except Error as error:
        # The block's LogLevel hides the reason that goes to the client.
        report.note(error.message)
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, error.message) from None

    async def carry(reader: Reader, writer: Writer) -> None:
        async with room:
            await _carry(connection, reader, writer)

    def begin(reader: Reader, writer: Writer) -> None:
        channels.start(carry(reader, writer))

    return SSHTCPStreamSession(begin)


async def listen(
    channels: Channels, address: sockets.Address, open_channel: OpenChannel
) -> "_Listener | bool":
    """Listen in the guest, and open a channel for each connection. Return False on failure."""
    login = channels.login
    try:
        async with channels.room():
            listener = await asyncio.to_thread(sockets.listen, login.spawn, address, login.user)
    except Error as error:
        report.note(str(error))
        return False
    return _Listener(channels, listener, open_channel)


class _Listener(asyncssh.SSHListener):
    def __init__(
        self, channels: Channels, listener: sockets.Listener, open_channel: OpenChannel
    ) -> None:
        super().__init__()
        self._channels, self._listener, self._open_channel = channels, listener, open_channel
        self._is_closed = False
        channels.start(self._serve_next())

    def get_port(self) -> int:
        return self._listener.port

    def close(self) -> None:
        self._is_closed = True
        self._channels.start(asyncio.to_thread(self._listener.close))

    async def _serve_next(self) -> None:
        with suppress(Error, *GONE):
            async with self._channels.room():
                if self._is_closed:
                    return
                with await asyncio.to_thread(self._listener.accept) as connection:
                    self._channels.start(self._serve_next())
                    await _carry(connection, *await self._open_channel(self.get_port()))


async def _carry(connection: sockets.Connection, reader: Reader, writer: Writer) -> None:
    feeding = asyncio.create_task(copy_input(reader, connection))
    closed = asyncio.create_task(until_closed(writer))
    output = asyncio.create_task(copy_output(connection, [writer], closed))
    with connection, suppress(Error, *GONE):
        await first_of(output, closed)
        if not output.done():
            connection.close_stream(STDOUT)  # it still delivers what the client has sent
        await output
        writer.write_eof()
        await asyncio.to_thread(connection.finish)
    feeding.cancel()
    closed.cancel()
    writer.close()
    await writer.wait_closed()
