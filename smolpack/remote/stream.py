"""The byte stream to smolpack on another host, through ssh or kubectl. That host is not trusted."""

import io
import os
import re
import select
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol

from smolpack.errors import (
    DamagedError,
    Error,
    LaunchError,
    NotFoundError,
    TransferError,
    UnsupportedError,
    UsageError,
)
from smolpack.limits import KIB, MAX_BANNER
from smolpack.support import report
from smolpack.support.text import printable
from smolpack.support.threads import on_cancel

HANDOFF, MACHINES = VERSIONS = (1, 2)  # spec/handoff.md and spec/remote.md
HEARTBEAT = 10.0  # seconds between heartbeats
TIMEOUT = 180.0  # more than the two minutes that sshd allows for a login

_GREETING = re.compile(rb"smolpack-handoff((?: [0-9]{1,6})+)\n")
_TIME_TO_EXIT = 5
_SSH_FAILED, _NOT_RUNNABLE, _WRONG_USAGE = 255, (126, 127), 2
_ADVICE = {
    HANDOFF: "No data is lost. Run the same command again to continue.",
    MACHINES: "What ran in the foreground is ended, and everything else carries on. Try again once "
    "the host can be reached.",
}
# The terminal's signals are for the guest's command, and must not end the connection. ssh has to
# stay in the terminal's process group, to ask for a password.
_WITHOUT_SIGNALS = ("/bin/sh", "-c", 'trap "" HUP INT QUIT TERM USR1 USR2; exec "$@"', "sh")


class ConnectionLostError(TransferError, LaunchError):
    """It is also a `LaunchError`, which is how a `Process` reports a lost machine."""


class Reader(Protocol):
    def read(self, size: int, /) -> bytes:
        """Return `size` bytes, or fewer if the stream ends."""


class Stream(Reader, Protocol):
    def write(self, data: bytes, /) -> None: ...

    def lost(self) -> Error:
        """Return the error to raise when the stream has ended too early."""

    def close(self) -> None: ...


def greeting(*versions: int) -> bytes:
    """Return the greeting, after a newline in case a login script left a line unfinished."""
    return f"\nsmolpack-handoff {' '.join(map(str, versions))}\n".encode()


def read_greeting(stream: IO[bytes]) -> tuple[list[int], bytes]:
    """Return the offered versions (empty if there was no greeting), and any preceding output."""
    banner = b""
    while len(banner) < MAX_BANNER and (line := stream.readline(MAX_BANNER)):
        if match := _GREETING.fullmatch(line):
            return list(map(int, match[1].split())), banner
        banner += line
    return [], banner


def broken(how: str) -> DamagedError:
    return DamagedError(f"the other end violated the protocol: {how}")


def client_program(default: str, variable: str) -> list[str]:
    try:
        words = shlex.split(os.environ.get(variable, "")) or [default]
    except ValueError as error:
        raise UsageError(f"{variable} is not a command: {error}") from None
    if not shutil.which(words[0]):
        raise NotFoundError(
            f"{words[0]} is not installed", f"Install {default}, or set {variable}."
        )
    return words


class TimedPipe(io.RawIOBase):
    """A pipe that raises TimeoutError if it stalls for too long. Closing it closes `pipe`."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        os.set_blocking(pipe.fileno(), False)

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._await(select.POLLIN)
        return os.readv(self._pipe.fileno(), [buffer])

    def write(self, data: Any) -> int:
        self._await(select.POLLOUT)
        return os.write(self._pipe.fileno(), data)

    def close(self) -> None:
        self._pipe.close()
        super().close()

    def _await(self, event: int) -> None:
        poller = select.poll()
        poller.register(self._pipe, event)
        if not poller.poll(1000 * TIMEOUT):
            raise TimeoutError


class PeerProcess:
    """A command whose standard streams lead to a peer, which has agreed to speak `version`.

    One thread may read while another writes.
    """

    def __init__(
        self,
        command: Sequence[str],
        host: str,
        version: int,
        *,
        program: str = "smolpack",
        is_quiet: bool = False,
    ) -> None:
        self._host, self._program, self._advice = host, program, _ADVICE[version]
        self._last_stderr, self._is_silent = "", False
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [*_WITHOUT_SIGNALS, *command], stdin=pipe, stdout=pipe, stderr=pipe
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._requests = TimedPipe(self._process.stdin)
        self._answers = io.BufferedReader(TimedPipe(self._process.stdout), 64 * KIB)
        reporter = report.Reporter() if is_quiet else report.current()
        self._listener = threading.Thread(
            target=self._listen, args=(self._process.stderr, reporter), daemon=True
        )
        self._listener.start()
        is_agreed = False
        on_cancel(lambda: None if is_agreed else self.kill())  # later, other calls may share it
        try:
            self._agree_on(version)
        except BaseException:
            self.kill()
            self.close()
            raise
        is_agreed = True

    def read(self, size: int) -> bytes:
        with self._in_time():
            return self._answers.read(size)

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        with self._in_time():
            while view:
                view = view[self._requests.write(view) :]

    def lost(self) -> Error:
        self._exit_code()
        message = f"the connection to {self._host} was lost{self._last_stderr}"
        return ConnectionLostError(message, self._advice)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Close the connection. The peer keeps what it has received, and exits."""
        for stream in (self._requests, self._answers):
            with suppress(OSError):
                stream.close()
        self._exit_code()

    def _agree_on(self, version: int) -> None:
        with self._in_time():
            offered, banner = read_greeting(self._answers)
        if not offered:
            raise self._why_no_peer(banner)
        if version > max(offered):
            raise self._too_old()
        if version not in offered:
            raise UnsupportedError(
                f"the smolpack on {self._host} needs version {min(offered)} of the protocol, "
                f"but this host has version {max(VERSIONS)}",
                "Upgrade smolpack here.",
            )
        with suppress(BrokenPipeError):  # the first read reports it
            self.write(greeting(version))

    def _too_old(self) -> Error:
        return UnsupportedError(
            f"the smolpack on {self._host} is too old for this command", "Upgrade smolpack there."
        )

    def _why_no_peer(self, banner: bytes) -> Error:
        if len(banner) < MAX_BANNER:
            code = self._exit_code()
            if code == _SSH_FAILED:
                return TransferError(
                    f"ssh could not log in to {self._host}{self._last_stderr}",
                    "Check that you can log in with plain `ssh`.",
                )
            if code in _NOT_RUNNABLE:
                return NotFoundError(
                    f"{self._host} cannot run {self._program}",
                    "Install smolpack there, or set SMOLPACK_REMOTE_PROGRAM to its path there.",
                )
            if code == _WRONG_USAGE:
                return self._too_old()
        said = f": {printable(banner.strip().splitlines()[0][:200])}" if banner.strip() else ""
        return TransferError(
            f"{self._host} answered, but not as smolpack{said or self._last_stderr}",
            "The account must be able to run a command. Check its shell and login scripts.",
        )

    @contextmanager
    def _in_time(self) -> Iterator[None]:
        if not self._is_silent:  # after a timeout, a late answer could be mistaken for the next
            with suppress(TimeoutError):
                yield
                return
        self._is_silent = True
        self.kill()
        message = f"{self._host} has stopped answering{self._last_stderr}"
        raise ConnectionLostError(message, self._advice)

    def _exit_code(self) -> int:
        try:
            self._process.wait(_TIME_TO_EXIT)
        except subprocess.TimeoutExpired:
            self.kill()
        self._listener.join(1)  # a master connection that persists keeps the pipe open
        return self._process.wait()

    def _listen(self, errors: IO[bytes], reporter: report.Reporter) -> None:
        """Show ssh's stderr immediately, since it may ask the user to touch a security key."""
        with errors:
            while line := errors.readline(KIB):
                if text := printable(line.strip()):
                    self._last_stderr = f": {text}"
                    reporter.step(f"{self._host}: {text}")
