"""A session channel, which runs a shell, a command, or a transfer of files."""

import asyncio
import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import cast

from asyncssh import EXTENDED_DATA_STDERR, SSHServerChannel
from asyncssh.stream import SSHServerStreamSession

from smolpack.errors import Error
from smolpack.guest.process import STDERR, STDIN, STDOUT, Process
from smolpack.smolfile.syntax import parse_signal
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
from smolpack.ssh.transfers import is_scp_server, serve_scp, serve_sftp
from smolpack.support.text import printable

HANG_UP_GRACE = 2.0  # how long a command has to exit after its client has left
_OWN_FAILURE = 255  # as for ssh itself
_MAX_CELLS = (1 << 16) - 1
# Most clients send these unasked, and an image rarely has the locale that they name.
_LOCALE = re.compile(r"LANG|LC_\w+")


class Session(SSHServerStreamSession[bytes]):
    def __init__(self, channels: Channels) -> None:
        super().__init__(None)
        self._channels = channels
        self._process: asyncio.Future[Process] = asyncio.Future()

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        assert self._chan is not None
        # asyncssh has no callback for this request, but finds a channel's handlers by name.
        vars(self._chan)["_process_eow_at_openssh_dot_com_request"] = self._output_closed
        stdin, stdout = Reader(self, self._chan), Writer(self, self._chan)
        stderr = Writer(self, self._chan, EXTENDED_DATA_STDERR)
        self._channels.start(self._serve(stdin, stdout, stderr))

    def _output_closed(self, _: object) -> bool:
        """Give the command a broken pipe, or `ssh host yes | head` would never end."""
        self._process.add_done_callback(lambda done: done.result().close_stream(STDOUT))
        return True

    # asyncssh would queue these three behind any input that the command has not read.

    def terminal_size_changed(self, width: int, height: int, *_: int) -> None:
        self._process.add_done_callback(lambda done: done.result().resize(*_size(width, height)))

    def signal_received(self, signal: str) -> None:
        with suppress(ValueError):
            number = parse_signal(signal)
            self._process.add_done_callback(lambda done: done.result().send_signal(number))

    def break_received(self, msec: int) -> bool:
        return False

    async def _serve(self, stdin: Reader, stdout: Writer, stderr: Writer) -> None:
        channel = cast("SSHServerChannel[bytes]", stdout.channel)
        login, line = self._channels.login, channel.get_command()
        try:
            async with self._channels.room():
                if channel.get_subsystem():
                    await self._transfer(channel, serve_sftp(login, stdin, stdout))
                elif line and is_scp_server(line):
                    await self._transfer(channel, serve_scp(login, line, stdin, stdout, stderr))
                else:
                    code = await self._run(channel, stdin, stdout, stderr)
                    channel.write_eof()
                    channel.exit(code)
        except Error as error:
            newline = "\n" if channel.get_terminal_type() is None else "\r\n"
            with suppress(*GONE):
                stderr.write(printable(f"smolpack: {error}\n").replace("\n", newline).encode())
        finally:
            channel.exit(_OWN_FAILURE)  # unless it has been given a code
            channel.close()  # which drops any unread input
        await channel.wait_closed()

    async def _transfer(self, channel: "SSHServerChannel[bytes]", job: Awaitable[None]) -> None:
        """A transfer waits for its client, so it would not notice that the machine has stopped."""
        await first_of(transfer := asyncio.ensure_future(job), self._channels.ending)
        if not transfer.done():
            channel.exit(_OWN_FAILURE)
        with suppress(*GONE):
            await transfer

    async def _run(
        self, channel: "SSHServerChannel[bytes]", stdin: Reader, *outputs: Writer
    ) -> int:
        login, kind = self._channels.login, channel.get_terminal_type()
        sent = channel.get_environment().items()
        variables = {name: value for name, value in sent if not _LOCALE.fullmatch(name)}
        process = await asyncio.to_thread(
            login.machine.spawn,
            login.command(channel.get_command()),
            env=variables | ({"TERM": kind} if kind else {}),
            user=login.user,
            terminal=None if kind is None else _size(*channel.get_terminal_size()[:2]),
        )
        self._process.set_result(process)
        feeding = asyncio.create_task(copy_input(stdin, process))
        closed = asyncio.create_task(until_closed(outputs[0]))
        output = asyncio.create_task(copy_output(process, outputs, closed))
        try:
            await first_of(output, closed)
            if not output.done():
                process.send_signal(parse_signal("HUP"))
                for stream in (STDIN, STDOUT, STDERR):
                    process.close_stream(stream)
                await asyncio.wait([output], timeout=HANG_UP_GRACE)
                process.kill()
            await output
            return process.wait()
        finally:
            feeding.cancel()
            closed.cancel()


def _size(columns: int, rows: int) -> tuple[int, int]:
    return min(rows, _MAX_CELLS), min(columns, _MAX_CELLS)
