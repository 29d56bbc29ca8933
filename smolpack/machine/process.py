"""One command in the guest, and its streams."""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from smolpack.errors import GuestError, LaunchError
from smolpack.launcher.channel import Channel, Inbox
from smolpack.launcher.protocol import ENOENT, MAX_BLOCK, Ask, Request, describe_errno
from smolpack.machine.accounts import Account
from smolpack.support.text import printable

KILL = 9
TIMED_OUT = 124

Read = Callable[[int], bytes]
Write = Callable[[bytes], object]

_STEP_USER, _STEP_WORKDIR = 1, 2
_END_OF_INPUT = b"\x04"


class Launch(NamedTuple):
    command: Sequence[str]
    environment: Mapping[str, str]
    workdir: str
    account: Account
    terminal: tuple[int, int] | None = None  # rows and columns


class Process:
    """Signals are Linux's numbers, and go to the command's whole process group."""

    def __init__(self, channel: Channel, launch: Launch, after: Callable[[], None]) -> None:
        """`after` may raise, if the host has failed the command in a way that it cannot know."""
        self.timed_out = False
        self._after = after
        self._channel = channel
        self._launch = launch
        self._inbox = Inbox()
        (reply,) = channel.call([_spawn_request(launch)], self._inbox)
        if reply.status:
            raise GuestError(f"the guest cannot start a process: {describe_errno(-reply.status)}")
        self._id = reply.id

    def send_signal(self, number: int) -> None:
        self._tell(Ask.SIGNAL, number)

    def resize(self, rows: int, columns: int) -> None:
        self._tell(Ask.RESIZE, rows, columns)

    def communicate(
        self, stdin: Read | None, stdout: Write, stderr: Write, timeout: float | None = None
    ) -> int:
        """Carries the streams until the command ends, and returns its exit code, as a shell's."""
        if stdin is None:
            self._tell(Ask.CLOSE_STREAM, 0)
        else:
            # Never joined: it may be waiting on input that will not come.
            threading.Thread(target=self._feed, args=(stdin,), daemon=True).start()
        timer = threading.Timer(min(timeout or 0, threading.TIMEOUT_MAX), self._time_out)
        if timeout is not None:
            timer.start()
        try:
            self._drain({1: stdout, 2: stderr})
        except BaseException:
            self.send_signal(KILL)
            raise
        finally:
            timer.cancel()
        self._after()
        return self._exit_code(stderr)

    def _tell(self, kind: Ask, *numbers: int) -> None:
        self._channel.tell(Request(kind, (self._id, *numbers)))

    def _time_out(self) -> None:
        if self._inbox.exit is None:
            self.timed_out = True
            self.send_signal(KILL)

    def _feed(self, read: Read) -> None:
        def give(data: bytes) -> bool:
            return self._channel.call([Request(Ask.INPUT, (self._id,), (), data)])[0].status == 0

        last = b"\n"
        try:
            with suppress(LaunchError, OSError):
                while (block := read(MAX_BLOCK)) and give(block):
                    last = block[-1:]
                if self._launch.terminal:
                    # The first of two only hands over an unfinished line.
                    give(_END_OF_INPUT * (1 if last == b"\n" else 2))
        finally:
            self._tell(Ask.CLOSE_STREAM, 0)

    def _drain(self, writers: dict[int, Write]) -> None:
        while any(output := self._channel.take_output(self._inbox)):
            for stream, data in enumerate(output, start=1):
                try:
                    if data and stream in writers:
                        writers[stream](data)
                except BrokenPipeError:
                    # Nobody is reading. Let the command find that out as it would on the host.
                    del writers[stream]
                    self._tell(Ask.CLOSE_STREAM, stream)
                    if self._launch.terminal:
                        self._tell(Ask.CLOSE_STREAM, 0)
            if self._inbox.exit is None:
                self._tell(Ask.CONSUMED, sum(map(len, output)))

    def _exit_code(self, stderr: Write) -> int:
        ended = self._inbox.exit
        assert ended is not None
        if len(ended.data) == 8:
            step, errno = struct.unpack("<ii", ended.data)
            if step == _STEP_USER:
                raise LaunchError(f"cannot become the user: {describe_errno(errno)}")
            if step == _STEP_WORKDIR:
                raise LaunchError(f"cannot work in {self._launch.workdir}: {describe_errno(errno)}")
            problem = "command not found" if errno == ENOENT else describe_errno(errno)
            stderr(f"smolpack: {printable(self._launch.command[0])}: {problem}\n".encode())
            return 127 if errno == ENOENT else 126
        if self.timed_out:
            return TIMED_OUT
        signal = ended.status & 0x7F
        return 128 + signal if signal else ended.status >> 8 & 0xFF


def _spawn_request(launch: Launch) -> Request:
    program, account = launch.command[0], launch.account
    folders = launch.environment.get("PATH", "").split(":")
    paths = (
        [program]
        if "/" in program or not program
        else [f"{each or '.'}/{program}" for each in folders]
    )
    environment = [f"{name}={value}" for name, value in launch.environment.items()]
    return Request(
        Ask.SPAWN,
        (
            *(launch.terminal is not None, *(launch.terminal or (0, 0)), account.uid, account.gid),
            *(len(paths), len(launch.command), len(environment), *account.groups),
        ),
        (launch.workdir, *paths, *launch.command, *environment),
    )
