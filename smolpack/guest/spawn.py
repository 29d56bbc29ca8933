"""Run a command in the guest over a channel."""

import struct
import threading
from collections.abc import Callable, Sequence

from smolpack.errors import GuestError, LaunchError, NotFoundError
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel, Inbox
from smolpack.guest.process import KILL, TIMED_OUT, Call, Process
from smolpack.guest.protocol import (
    EAGAIN,
    ENOENT,
    Ask,
    Event,
    Request,
    describe_errno,
    spawn_request,
)
from smolpack.support.text import printable

_STEP_USER, _STEP_WORKDIR = 1, 2
_QUEUE_POLL = 0.25
_MAX_IDLE_RETRIES = 40  # if none of our commands is running, the guest is out of processes


class GuestProcess(Process):
    def __init__(
        self, channel: Channel, call: Call, account: Account | None, after: Callable[[], None]
    ) -> None:
        """Start `call`, which must already have its defaults filled in.

        With no `account`, attach to a restored guest's process with the call's tag, or raise
        NotFoundError. `after` runs when the command ends, and may raise to report a failure on the
        host's side.
        """
        self._channel, self._call, self._after = channel, call, after
        self._inbox = Inbox()
        self._has_reported_failure = False
        reply = self._start(_request_for(call, account)) if account else self._attach()
        if reply.status:
            raise GuestError(f"the guest cannot start a process: {describe_errno(-reply.status)}")
        self._id = reply.id
        super().__init__(call)
        self._timer = threading.Timer(min(call.timeout or 0, threading.TIMEOUT_MAX), self._time_out)
        self._timer.daemon = True
        if call.timeout is not None:
            self._timer.start()

    @property
    def has_exited(self) -> bool:
        return self._inbox.exit is not None

    def send_signal(self, number: int) -> None:
        self._tell(Ask.SIGNAL, number)

    def resize(self, rows: int, columns: int) -> None:
        self._tell(Ask.RESIZE, rows, columns)

    def _give(self, block: bytes) -> None:
        if self._channel.call([Request(Ask.INPUT, (self._id,), (), block)])[0].status:
            raise BrokenPipeError("the command accepts no more input")

    def close_stream(self, stream: int) -> None:
        self._tell(Ask.CLOSE_STREAM, stream)

    def _take(self) -> tuple[bytes, bytes] | int:
        output = self._channel.take_output(self._inbox)
        if not any(output):
            assert self._inbox.exit is not None
            self._timer.cancel()
            self._after()
            return self._ending(self._inbox.exit)
        if self._inbox.exit is None:
            self._tell(Ask.CONSUMED, sum(map(len, output)))
        return output

    def _attach(self) -> Event:
        (reply,) = self._channel.call([Request(Ask.ATTACH, (self._call.tag,))], self._inbox)
        if reply.status:
            raise NotFoundError("the command is no longer running")
        return reply

    def _start(self, request: Request) -> Event:
        channel, tries = self._channel, 0
        # The guest limits how many commands run at once, so wait for one to exit.
        while (reply := channel.call([request], self._inbox)[0]).status == -EAGAIN:
            tries = 0 if channel.await_an_exit(_QUEUE_POLL) else tries + 1
            if tries > _MAX_IDLE_RETRIES:
                break
        return reply

    def _time_out(self) -> None:
        if self._inbox.exit is None:
            self.timed_out = True
            self.send_signal(KILL)

    def _tell(self, kind: Ask, *numbers: int) -> None:
        self._channel.tell(Request(kind, (self._id, *numbers)))

    def _ending(self, ended: Event) -> tuple[bytes, bytes] | int:
        if len(ended.data) != 8:
            signal = ended.status & 0x7F
            self.timed_out &= signal == KILL  # otherwise it exited before the kill arrived
            if self.timed_out:
                return TIMED_OUT
            return 128 + signal if signal else ended.status >> 8 & 0xFF
        step, errno = struct.unpack("<ii", ended.data)
        if step == _STEP_USER:
            raise LaunchError(f"cannot switch to the user: {describe_errno(errno)}")
        if step == _STEP_WORKDIR:
            raise LaunchError(
                f"cannot change directory to {self._call.workdir}: {describe_errno(errno)}"
            )
        if self._has_reported_failure:
            return 127 if errno == ENOENT else 126
        self._has_reported_failure = True
        problem = "command not found" if errno == ENOENT else describe_errno(errno)
        return b"", f"smolpack: {printable(''.join(self._call.command[:1]))}: {problem}\n".encode()


def program_paths(command: Sequence[str], search_path: str) -> list[str]:
    name = "".join(command[:1])
    if "/" in name or not name:
        return [name]
    return [f"{folder or '.'}/{name}" for folder in search_path.split(":")]


def _request_for(call: Call, account: Account) -> Request:
    return spawn_request(
        program_paths(call.command, call.env.get("PATH", "")),
        call.command,
        [f"{key}={value}" for key, value in call.env.items()],
        program=call.program,
        tag=call.tag,
        folder=call.workdir or "/",
        terminal=call.terminal,
        user=(account.uid, account.gid),
        groups=account.groups,
    )
