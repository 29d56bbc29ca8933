"""The methods of `Machine` that run jobs in the background, and read logs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, get_args

import msgspec

from smolpack.api.commands import Command, checked, checked_call
from smolpack.api.env_files import EnvFiles, with_env_files
from smolpack.errors import Error, UsageError
from smolpack.machine.jobs import Ending, JobRecord, JobStore
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.supervisor.logs import Source, read_log
from smolpack.support.failures import translated_errors
from smolpack.support.threads import is_cancelled

_Count = Annotated[int, msgspec.Meta(ge=0)]


class Job(msgspec.Struct, frozen=True):
    """A command that runs in the background of a named machine. Times are in RFC 3339 format.

    Attributes:
        id: Its number, which the machine never uses again.
        command: The program and its arguments, with secrets masked.
        state: `running`, or `suspended` with its machine. After that, it is `exited`, `killed` by
            `Machine.kill_job`, `stopped` by a stop of the machine, or `crashed` with the machine.
        exit_code: The exit code, as for `Process.wait`, or None if there is none.
        timed_out: Whether it was killed because its timeout expired.
        started: When it started.
        ended: When it ended, or None if it has not, or if the time is unknown.
    """

    id: int
    command: list[str]
    state: Literal["running", "suspended", "exited", "killed", "stopped", "crashed"]
    exit_code: int | None
    timed_out: bool
    started: str
    ended: str | None


class Jobs(ABC):
    @abstractmethod
    def _named(self, what: str) -> NamedMachine: ...

    @translated_errors()
    def start_job(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        env_file: EnvFiles | None = None,
        workdir: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stop_after: bool = False,
    ) -> Job:
        """Start a command in a named machine, and leave it running after this process ends.

        The job has no input, and its output goes to its own log. While it runs, the machine is not
        idle.

        Args:
            command: The program and its arguments, or a string to run with `sh -c`.
            env: Environment variables to add to the machine's.
            env_file: One or more files of variables on this host, in Docker's format. `env`
                overrides them.
            workdir: The working directory. The default is the machine's.
            user: A user name or `uid[:gid]`. The default is the machine's user.
            timeout: A time limit in seconds. When it expires, the process group is killed and the
                exit code is 124.
            stop_after: Stop the machine once this job and every other call has ended.

        Returns:
            The job, which may already have ended.

        Raises:
            UsageError: The machine is ephemeral, the command is empty, or an argument is invalid.
            LaunchError: The machine or the command could not start.
            Error: The machine has too many running jobs.
        """
        machine = self._named("run jobs")
        call = checked_call(command, with_env_files(env, env_file), workdir, user, timeout)
        return _find(machine, machine.start_job(call, stop_after=stop_after))

    @translated_errors()
    def jobs(self) -> list[Job]:
        """List a named machine's jobs, oldest first, without starting the machine.

        Returns:
            The running jobs, and those that ended most recently.

        Raises:
            UsageError: The machine is ephemeral.
        """
        machine = self._named("run jobs")
        machine.stored.record()  # raises if the machine has been removed
        was_running = machine.is_running()
        return [_describe(machine, each, was_running) for each in JobStore(machine.stored).all()]

    @translated_errors()
    def kill_job(self, job: int) -> Job:
        """End a job, unless it has ended, and wait until it has.

        Its process group gets SIGTERM, and then SIGKILL after the machine's `stop_timeout`.

        Args:
            job: The job's id.

        Returns:
            The ended job.

        Raises:
            UsageError: The machine is ephemeral.
            NotFoundError: The machine has no such job.
            Error: The machine was suspended before the job ended.
        """
        machine = self._named("run jobs")
        if (found := _find(machine, job)).state in ("running", "suspended"):
            machine.kill_job(found.id)
            if (found := _find(machine, job)).state in ("running", "suspended"):
                raise Error(f"job {job} is still {found.state}", "Try again.")
        return found

    def logs(
        self, source: Source = "output", *, job: int | None = None, tail: int | None = None
    ) -> bytes:
        """Read one of a named machine's logs.

        Args:
            source: `output` for the steps and the workload, `console` for the kernel, or `network`
                for refused traffic.
            job: Read the stdout and stderr of the job with this id instead.
            tail: Read only this many lines, from the end.

        Returns:
            The log so far. Each log keeps only its most recent output.

        Raises:
            UsageError: The machine is ephemeral, or an argument is invalid.
            NotFoundError: The machine has no such job.
        """
        return b"".join(self.stream_logs(source, follow=False, job=job, tail=tail))

    def stream_logs(
        self,
        source: Source = "output",
        *,
        follow: bool = True,
        job: int | None = None,
        tail: int | None = None,
    ) -> Iterator[bytes]:
        """Stream one of a named machine's logs.

        Args:
            source: The log to read, as for `Machine.logs`.
            follow: Whether to keep waiting for more output until the machine stops or the job ends.
            job: Read the stdout and stderr of the job with this id instead.
            tail: Start with only this many of the lines that are already in the log.

        Yields:
            Each piece of the log, oldest first.

        Raises:
            UsageError: The machine is ephemeral, or an argument is invalid.
            NotFoundError: The machine has no such job.
        """
        if source not in get_args(Source):
            raise UsageError(f"the log must be output, console or network, not {source!r}")
        if job is not None and source != "output":
            raise UsageError(f"a job has no {source} log")
        lines = checked(tail, _Count | None, "the tail must be a number of lines")
        machine = self._named("have logs")

        def goes_on() -> bool:
            if not follow or is_cancelled():
                return False
            return machine.is_running() if job is None else _find(machine, job).state == "running"

        with translated_errors():
            machine.stored.record()
            folder = machine.stored.folder
            if job is not None:
                folder = JobStore(machine.stored).folder_of(_find(machine, job).id)
            yield from read_log(folder, source, goes_on, lines)


def _find(machine: NamedMachine, job: int) -> Job:
    was_running = machine.is_running()
    return _describe(machine, JobStore(machine.stored).get(job), was_running)


def _describe(machine: NamedMachine, record: JobRecord, was_running: bool) -> Job:
    """`was_running` is from before the record was read, since a stop may have followed."""
    state: Ending | Literal["running", "suspended"] = record.ending or "running"
    if not (record.ending or was_running or machine.is_running()):
        state = "suspended" if machine.stored.record().suspended else "crashed"
    command = list(record.command)
    return Job(
        record.id, command, state, record.exit_code, record.timed_out, record.started, record.ended
    )
