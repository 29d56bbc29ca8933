"""Run a command in the guest over a channel."""

import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from smolpack.errors import GuestError, LaunchError, NotFoundError
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel, Inbox
from smolpack.guest.pid1 import hint_for
from smolpack.guest.process import KILL, TIMED_OUT, Call, Process
from smolpack.guest.protocol import (
    EAGAIN,
    ENOENT,
    Ask,
    Event,
    Program,
    Request,
    describe_errno,
    spawn_request,
)
from smolpack.support.text import printable

_STEP_USER, _STEP_WORKDIR = 1, 2
_QUEUE_POLL, _START_POLL = 0.25, 0.005
_OLD_INIT_WAIT = 1.0
_MAX_IDLE_RETRIES = 40  # if none of our commands is running, the guest is out of processes


class _StartFailure(NamedTuple):
    text: str
    exit_code: int | None = None  # if a shell would report the failure as one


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
        self._hint = None if call.program == Program.PID1 else hint_for(call.command)
        reply = self._start(_request_for(call, account)) if account else self._attach()
        if reply.status:
            raise GuestError(f"the guest cannot start a process: {describe_errno(-reply.status)}")
        self._id = reply.id
        super().__init__(call, int.from_bytes(reply.data[:4], "little") or None)
        self._timer = threading.Timer(min(call.timeout or 0, threading.TIMEOUT_MAX), self._time_out)
        self._timer.daemon = True
        if call.timeout is not None:
            self._timer.start()

    @property
    def has_exited(self) -> bool:
        return self._inbox.exit is not None

    def await_start(self) -> None:
        """Wait until the program has been executed. Raise LaunchError if it could not be."""
        request, began = Request(Ask.HAS_STARTED, (self._id,)), time.monotonic()
        while (status := self._channel.call([request])[0].status) and not self.has_exited:
            # The first release's init cannot tell, but reports a failure promptly.
            if status != -EAGAIN and time.monotonic() - began > _OLD_INIT_WAIT:
                break
            time.sleep(_START_POLL)
        if (ended := self._inbox.exit) and (problem := self._start_failure(ended)):
            raise LaunchError(problem.text)

    def send_signal(self, number: int) -> None:
        self._tell(Ask.SIGNAL, number)

    def resize(self, rows: int, columns: int) -> None:
        self._tell(Ask.RESIZE, rows, columns)

    def _give(self, block: bytes) -> None:
        if not self._channel.give_input(self._id, block):
            raise BrokenPipeError("the command accepts no more input")

    def close_stream(self, stream: int) -> None:
        self._tell(Ask.CLOSE_STREAM, stream)

    def _take(self) -> tuple[bytes, bytes] | int:
        output = self._channel.take_output(self._id, self._inbox)
        if not any(output):
            assert self._inbox.exit is not None
            self._timer.cancel()
            self._after()
            return self._ending(self._inbox.exit)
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
        if (problem := self._start_failure(ended)) is None:
            signal = ended.status & 0x7F
            self.timed_out &= signal == KILL  # otherwise it exited before the kill arrived
            if self.timed_out:
                return TIMED_OUT
            if ended.status and not signal and (hint := self._hint):
                self._hint = None
                return b"", f"smolpack: {hint}\n".encode()
            return 128 + signal if signal else ended.status >> 8 & 0xFF
        if problem.exit_code is None:
            raise LaunchError(problem.text)
        if self._has_reported_failure:
            return problem.exit_code
        self._has_reported_failure = True
        return b"", f"smolpack: {problem.text}\n".encode()

    def _start_failure(self, ended: Event) -> _StartFailure | None:
        if len(ended.data) != 8:
            return None
        step, errno = struct.unpack("<ii", ended.data)
        reason = describe_errno(errno)
        if step == _STEP_USER:
            return _StartFailure(f"cannot switch to the user: {reason}")
        if step == _STEP_WORKDIR:
            return _StartFailure(f"cannot change directory to {self._call.workdir}: {reason}")
        program = printable("".join(self._call.command[:1]))
        if errno == ENOENT:
            return _StartFailure(f"{program}: command not found", 127)
        return _StartFailure(f"{program}: {reason}", 126)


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
