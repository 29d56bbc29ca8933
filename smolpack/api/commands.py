"""The methods of `Machine` that run commands, and their results."""

import io
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from smolpack.api.arguments import checked_env, parsed
from smolpack.api.env_files import EnvFiles, with_env_files
from smolpack.api.files import FileTools
from smolpack.errors import UsageError
from smolpack.guest.process import SHELL, Call, Process
from smolpack.guest.protocol import Program
from smolpack.limits import MAX_CAPTURED_OUTPUT
from smolpack.smolfile.settings import Seconds
from smolpack.smolfile.syntax import check_user
from smolpack.support.failures import translated_errors
from smolpack.support.streams import Tail

Command = Sequence[str] | str
OnOutput = Callable[[bytes], object]

Cells = Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
_TerminalSize = tuple[Cells, Cells]


class Timing(msgspec.Struct, frozen=True):
    """How long a command took.

    Attributes:
        queue_ms: The milliseconds until the command started, including any boot.
        execute_ms: The milliseconds for which the command ran.
    """

    queue_ms: float
    execute_ms: float


class Result(msgspec.Struct, frozen=True):
    """The result of `Machine.exec`.

    Attributes:
        exit_code: The exit code, as for `Process.wait`.
        stdout: The last 16 MiB of the standard output.
        stderr: The last 16 MiB of the standard error.
        truncated: Whether the start of either stream was dropped.
        timed_out: Whether the command was killed because its timeout expired.
        timing: How long the command waited and ran.
    """

    exit_code: int
    stdout: bytes
    stderr: bytes
    truncated: bool
    timed_out: bool
    timing: Timing


def words_of(command: Command) -> tuple[str, ...]:
    words = (SHELL, "-c", command) if isinstance(command, str) else tuple(map(os.fspath, command))
    if any("\0" in word for word in words):
        raise UsageError("a command cannot contain a NUL character")
    return words


def checked(value: object, kind: Any, rule: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{rule}, not {value!r}") from None


def checked_call(
    command: Command,
    env: Mapping[str, str] | None,
    workdir: str | None,
    user: str | None,
    timeout: float | None,
    terminal: tuple[int, int] | None = None,
) -> Call:
    words = words_of(command)
    if not words:
        raise UsageError("the command is empty")
    parsed(check_user, user)
    variables = dict(each.split("=", 1) for each in checked_env(env))
    size = checked(terminal, _TerminalSize | None, "the terminal size must be (rows, columns)")
    seconds = checked(timeout, Seconds | None, "the timeout must be a number of seconds")
    return Call(words, variables, workdir and os.fspath(workdir), user, size, seconds)


class Commands(FileTools):
    @abstractmethod
    def _spawn(self, call: Call, *, stop_after: bool) -> Process: ...

    def exec(
        self,
        command: Command,
        *,
        stdin: bytes | str | None = None,
        env: Mapping[str, str] | None = None,
        env_file: EnvFiles | None = None,
        workdir: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stop_after: bool = False,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
    ) -> Result:
        """Run a command, wait for it to exit, and return its output.

        A non-zero exit code does not raise an error. Several threads may call this at once.

        Args:
            command: The program and its arguments, or a string to run with `sh -c`.
            stdin: The command's input. Text is encoded as UTF-8. The default is no input.
            env: Environment variables to add to the machine's.
            env_file: One or more files of variables on this host, in Docker's format. `env`
                overrides them.
            workdir: The working directory. The default is the machine's.
            user: A user name or `uid[:gid]`. The default is the machine's user.
            timeout: A time limit in seconds. When it expires, the process group is killed and the
                exit code is 124.
            stop_after: Finish only when the command's writes are on disk, and stop the machine if
                no other call is running. This needs a named machine.
            on_stdout: A function to call with each piece of stdout as it arrives. It receives the
                whole stream, even if the result is truncated.
            on_stderr: The same as `on_stdout`, for stderr.

        Returns:
            The exit code and the output.

        Raises:
            UsageError: The command is empty, or an argument is invalid.
            LaunchError: The machine could not start, the user or working directory could not be
                set, or the connection to the machine was lost.
        """
        called = time.monotonic()
        data = stdin.encode() if isinstance(stdin, str) else stdin
        read = None if data is None else io.BytesIO(data).read
        process = self.spawn(
            command,
            env=env,
            env_file=env_file,
            workdir=workdir,
            user=user,
            timeout=timeout,
            stop_after=stop_after,
        )
        capture = Capture(process, called, on_stdout, on_stderr)
        return capture.result(process.communicate(read, capture.stdout, capture.stderr))

    @translated_errors()
    def spawn(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        env_file: EnvFiles | None = None,
        workdir: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stop_after: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Start a command without waiting for it, so that you can stream its input and output.

        Args:
            command: The program and its arguments, or a string to run with `sh -c`.
            env: Environment variables to add to the machine's.
            env_file: One or more files of variables on this host, in Docker's format. `env`
                overrides them.
            workdir: The working directory. The default is the machine's.
            user: A user name or `uid[:gid]`. The default is the machine's user.
            timeout: A time limit in seconds. When it expires, the process group is killed and the
                exit code is 124.
            stop_after: Finish only when the command's writes are on disk, and stop the machine if
                no other call is running. This needs a named machine.
            terminal: Give the command a terminal of this size, as `(rows, columns)`.

        Returns:
            The running `Process`. Read its output or call `wait`, or the command may block.

        Raises:
            UsageError: The command is empty, or an argument is invalid.
            LaunchError: The machine could not start, or the connection to it was lost.
        """
        call = checked_call(
            command, with_env_files(env, env_file), workdir, user, timeout, terminal
        )
        return self._spawn(call, stop_after=stop_after)

    @translated_errors()
    def _file_server(self, user: str | None) -> Process:
        return self._spawn(Call(user=user, program=Program.FILE_SERVER), stop_after=False)


def stop_when_unused(machine: Commands) -> None:
    """Do what `stop_after` does, without running a program of the image."""
    with translated_errors():
        call = Call(user="0", workdir="/", program=Program.FILE_SERVER)
        machine._spawn(call, stop_after=True).communicate(None, len, len)


class Capture:
    """Collects the end of a command's stdout and stderr, and builds its `Result`."""

    def __init__(
        self,
        process: Process,
        called: float,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
    ) -> None:
        self._process, self._called = process, called
        self._tails = Tail(MAX_CAPTURED_OUTPUT), Tail(MAX_CAPTURED_OUTPUT)
        self._listeners = on_stdout, on_stderr

    def stdout(self, data: bytes) -> None:
        self._keep(0, data)

    def stderr(self, data: bytes) -> None:
        self._keep(1, data)

    def result(self, exit_code: int) -> Result:
        process, (stdout, stderr) = self._process, self._tails
        ended = process.ended_at or time.monotonic()
        spans = process.started_at - self._called, ended - process.started_at
        timing = Timing(*(round(1000 * seconds, 3) for seconds in spans))
        truncated = stdout.truncated or stderr.truncated
        return Result(
            exit_code, stdout.value(), stderr.value(), truncated, process.timed_out, timing
        )

    def _keep(self, stream: int, data: bytes) -> None:
        self._tails[stream].write(data)
        if listener := self._listeners[stream]:
            listener(data)


def spawn_workload(
    machine: Commands,
    command: Command,
    *,
    timeout: float | None,
    stop_after: bool,
    terminal: tuple[int, int] | None,
) -> Process:
    """Start a command in place of the machine's workload, even if the settings have another."""
    call = checked_call(command, None, None, None, timeout, terminal)
    with translated_errors():
        return machine._spawn(replace(call, is_workload=True), stop_after=stop_after)
