"""The interface to a command running in a machine, whichever process owns the machine's QEMU."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from smolpack.errors import LaunchError
from smolpack.guest.protocol import Program

SHELL = "/bin/sh"
FIND_BASH = "command -v bash >/dev/null"
# Runs a script in bash if there is one. The guest chooses each time, since bash may come and go.
IN_SHELL = (SHELL, "-c", f'{FIND_BASH} && exec bash -c "$1"; exec {SHELL} -c "$1"', "sh")
KILL = 9
TIMED_OUT = 124
STDIN, STDOUT, STDERR = range(3)
MAX_INPUT = 1 << 20  # at once

Read = Callable[[int], bytes]
Write = Callable[[bytes], object]

_END_OF_INPUT = b"\x04"


class Call(Struct, frozen=True):
    """A command to run. The machine's settings supply any missing values."""

    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    workdir: str | None = None
    user: str | None = None
    terminal: tuple[int, int] | None = None  # rows and columns
    timeout: float | None = None
    program: Program = Program.COMMAND
    tag: int = 0  # 32 bits by which a resumed guest finds the command again
    is_workload: bool | None = None  # by default, it is if the settings have the same command
    outlives_client: bool = False  # if its client goes, it loses its streams and is not killed


class Output(NamedTuple):
    """A piece of a command's output.

    Attributes:
        stream: The stream that the command wrote to, "stdout" or "stderr".
        data: The bytes, which need not end at a line or character boundary.
    """

    stream: Literal["stdout", "stderr"]
    data: bytes


class Process(ABC):
    """A command running in a machine.

    One thread may write while another reads, and any thread may send signals. Leaving a `with`
    block kills the command if it is still running.

    Attributes:
        timed_out (bool): Whether the command was killed because its timeout expired.
        started_at (float): When the command started, by `time.monotonic`.
        ended_at (float | None): When the command was seen to end, by `time.monotonic`, or None.
    """

    def __init__(self, call: Call, pid: int | None = None) -> None:
        self._pid = pid  # in the guest
        self.timed_out = False
        self.started_at = time.monotonic()
        self.ended_at: float | None = None
        self._has_terminal = call.terminal is not None
        self._line_is_open = False
        self._exit_code: int | None = None

    @abstractmethod
    def send_signal(self, number: int) -> None:
        """Send a signal to the command's whole process group.

        Args:
            number: The Linux signal number, which may differ from the host's.
        """

    @abstractmethod
    def resize(self, rows: int, columns: int) -> None:
        """Resize the command's terminal.

        Args:
            rows: The new height, in lines.
            columns: The new width, in characters.
        """

    @abstractmethod
    def close_stream(self, stream: int) -> None:
        """Immediately close the other end of one of the command's standard streams.

        Args:
            stream: 0 for stdin, 1 for stdout or 2 for stderr.
        """

    @abstractmethod
    def _give(self, block: bytes) -> None: ...

    @abstractmethod
    def _take(self) -> tuple[bytes, bytes] | int:
        """Return some output, or the exit code once all output has been taken."""

    def write(self, data: bytes) -> None:
        """Write to the command's stdin, blocking until there is room.

        Args:
            data: The bytes to write.

        Raises:
            BrokenPipeError: The command accepts no more input.
            LaunchError: The connection to the machine was lost.
        """
        for start in range(0, len(data), MAX_INPUT):
            self._give(data[start : start + MAX_INPUT])
            self._line_is_open = not data.endswith(b"\n")

    def close_stdin(self) -> None:
        """Signal the end of input. With a terminal, this also sends Ctrl-D."""
        if self._has_terminal:
            with suppress(LaunchError, OSError):
                # After an unfinished line, the first Ctrl-D only flushes that line.
                self._give(_END_OF_INPUT * (1 + self._line_is_open))
        self.close_stream(STDIN)

    def read(self) -> tuple[bytes, bytes]:
        """Wait for more output.

        Returns:
            The new stdout and stderr bytes. Both are empty once the command has ended.

        Raises:
            LaunchError: The command's user or working directory could not be set, or the connection
                to the machine was lost.
        """
        if self._exit_code is None:
            try:
                taken = self._take()
            except BaseException:
                self.kill()
                raise
            if not isinstance(taken, int):
                return taken
            self._exit_code, self.ended_at = taken, self.ended_at or time.monotonic()
        return b"", b""

    def __iter__(self) -> Iterator[Output]:
        """Iterate over the output until the command ends.

        Yields:
            Each piece of stdout or stderr, as it arrives.
        """
        while any(output := self.read()):
            both = Output("stdout", output[0]), Output("stderr", output[1])
            yield from (each for each in both if each.data)

    def wait(self) -> int:
        """Wait for the command to end, discarding any unread output.

        Returns:
            The exit code, as a shell reports it: 128 plus the number of a fatal signal, 124 after a
                timeout, 126 if the command could not be run, or 127 if it was not found.

        Raises:
            LaunchError: As for `read`.
        """
        while self._exit_code is None:
            self.read()
        return self._exit_code

    def kill(self) -> None:
        """Send SIGKILL to the command's process group, unless the command has ended."""
        if self._exit_code is None:
            self.send_signal(KILL)

    def communicate(self, stdin: Read | None, stdout: Write, stderr: Write) -> int:
        """Copy the command's input and output until it ends.

        Args:
            stdin: A function that takes a size and returns up to that many bytes, or empty bytes at
                the end. It runs on another thread. None closes stdin at once.
            stdout: A function to call with each piece of stdout.
            stderr: A function to call with each piece of stderr.

        Returns:
            The exit code, as for `wait`.

        Raises:
            LaunchError: As for `read`.
        """
        if stdin is None:
            self.close_stream(STDIN)
        else:
            # This thread is never joined, since it may be waiting for input that never comes.
            threading.Thread(target=self._feed, args=(stdin,), daemon=True).start()
        with self:
            self._drain({STDOUT: stdout, STDERR: stderr})
            return self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def _abandon(self) -> None:
        """Act as if the client had gone. A thread that is reading may get a `LaunchError`."""
        self.kill()

    def _feed(self, read: Read) -> None:
        try:
            with suppress(LaunchError, OSError):
                while block := read(MAX_INPUT):
                    self.write(block)
        finally:
            self.close_stdin()

    def _drain(self, writers: dict[int, Write]) -> None:
        while any(output := self.read()):
            for stream, data in enumerate(output, start=STDOUT):
                try:
                    if data and stream in writers:
                        writers[stream](data)
                except BrokenPipeError:
                    # The reader is gone. Close the stream, so the command sees a broken pipe.
                    del writers[stream]
                    self.close_stream(stream)
                    if self._has_terminal:
                        self.close_stream(STDIN)
