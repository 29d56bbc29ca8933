"""What the channels of one connection share, and how a channel's data reaches a process."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from asyncssh import Error as SshError, SSHReader, SSHWriter

from smolpack.errors import Error, LaunchError
from smolpack.guest.process import Process
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.limits import MAX_SSH_CHANNELS
from smolpack.ssh.login import Login

Reader = SSHReader[bytes]
Writer = SSHWriter[bytes]

GONE = (OSError, SshError)  # what a closed channel or connection raises
_CLOSE_POLL = 1.0


class Channels:
    def __init__(self, login: Login) -> None:
        self.login = login
        self.ending: asyncio.Future[None] = asyncio.Future()  # the machine stops or the client goes
        self.tasks: set[asyncio.Task[Any]] = set()
        self._room = asyncio.Semaphore(MAX_SSH_CHANNELS)

    def start(self, job: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(job)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    @asynccontextmanager
    async def room(self) -> AsyncIterator[None]:
        """Wait until the connection may have another process in the guest."""
        async with self._room:
            if self.ending.done():  # a new process would start the machine again
                raise LaunchError(f"{self.login.machine.name} has stopped")
            yield


async def first_of(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


async def copy_input(reader: Reader, process: Process) -> None:
    with suppress(Error, *GONE):
        while data := await reader.read(MAX_BLOCK):
            await asyncio.to_thread(process.write, data)
    process.close_stdin()


async def copy_output(
    process: Process, writers: Sequence[Writer], closed: asyncio.Task[None]
) -> None:
    """Copy stdout and stderr until they end. Once the channel has closed, drop them."""
    while any(output := await asyncio.to_thread(process.read)):
        for writer, data in zip(writers, output, strict=False):
            if data and not writer.is_closing():
                writer.write(data)
                drained = asyncio.create_task(_drain(writer))
                await first_of(drained, closed)
                drained.cancel()


async def until_closed(writer: Writer) -> None:
    """Wait until nothing more can be written. asyncssh tells of a close only after all input."""
    while not writer.is_closing():
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_POLL):
                await writer.wait_closed()


async def _drain(writer: Writer) -> None:
    with suppress(*GONE):
        await writer.drain()
