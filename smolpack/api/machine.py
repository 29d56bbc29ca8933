"""A running machine."""

import io
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Self

import msgspec

from smolpack.api.bundle import Bundle
from smolpack.api.machine_files import FileTools
from smolpack.launcher.protocol import Program
from smolpack.limits import MAX_CAPTURED_OUTPUT
from smolpack.machine.process import Call, Process
from smolpack.machine.running import SHELL, RunningMachine
from smolpack.smolfile.settings import DEFAULT_STOP_TIMEOUT
from smolpack.support.cancel import on_cancel
from smolpack.support.tail import Tail

_SIGTERM = 15

Command = Sequence[str] | str


class Timing(msgspec.Struct, frozen=True):
    queue_ms: float  # until the command had started
    execute_ms: float


class Result(msgspec.Struct, frozen=True):
    exit_code: int
    stdout: bytes
    stderr: bytes
    truncated: bool  # only the end of a long stream is kept
    timed_out: bool
    timing: Timing


class Machine(FileTools):
    """`smolpack.boot` makes one. Closing it throws it away, with all that it wrote."""

    def __init__(self, running: RunningMachine, bundle: Bundle) -> None:
        self.bundle = bundle
        self._running = running
        self._close = weakref.finalize(self, _close_in, os.getpid(), running)

    @property
    def accelerator(self) -> str:
        """`kvm`, `hvf` or `whpx`; or `tcg`, which is emulation."""
        return self._running.accelerator

    @property
    def warm(self) -> bool:
        """Whether it was resumed from a saved guest."""
        return self._running.resumed

    @property
    def stop_signal(self) -> int:
        return self._running.settings.stop_signal or _SIGTERM

    @property
    def stop_timeout(self) -> int:
        timeout = self._running.settings.stop_timeout
        return DEFAULT_STOP_TIMEOUT if timeout is None else timeout

    def workload(self, arguments: Sequence[str] = ()) -> list[str]:
        """The bundle's entrypoint and cmd, which may be nothing. `arguments` replace the cmd."""
        settings = self._running.settings
        return [*(settings.entrypoint or ()), *(arguments or settings.cmd or ())]

    def exec(
        self,
        command: Command,
        *,
        stdin: bytes | None = None,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs a command to its end. A string goes to `sh -c`. Any thread may call this."""
        stdout, stderr = Tail(MAX_CAPTURED_OUTPUT), Tail(MAX_CAPTURED_OUTPUT)
        called = time.monotonic()
        process = self.spawn(command, env=env, workdir=workdir, user=user)
        started = time.monotonic()
        read = None if stdin is None else io.BytesIO(stdin).read
        code = process.communicate(read, stdout.write, stderr.write, timeout)
        timing = Timing((started - called) * 1000, (time.monotonic() - started) * 1000)
        truncated = stdout.truncated or stderr.truncated
        return Result(code, stdout.value(), stderr.value(), truncated, process.timed_out, timing)

    def spawn(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Starts a command, for streaming. `terminal` gives it one, of so many rows and columns."""
        words = (
            [SHELL, "-c", command] if isinstance(command, str) else list(map(os.fspath, command))
        )
        return self._spawn(Call(tuple(words), dict(env or {}), workdir, user, terminal))

    def _file_server(self, user: str | None) -> Process:
        return self._spawn(Call(user=user, program=Program.FILE_SERVER))

    def _spawn(self, call: Call) -> Process:
        process = self._running.spawn(call)
        on_cancel(process.kill)
        return process

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close_in(owner: int, running: RunningMachine) -> None:
    """A forked child that exits must leave its parent's machine alone."""
    if os.getpid() == owner:
        running.close()
