"""Connects to a named machine's supervisor, and starts a supervisor if none is running.

Two locks keep a second QEMU off the disks. The supervisor and its QEMU hold the disks lock (the
file `lock`) while either is alive. A process must take the start lock (on the machine's folder)
before the disks lock, so that it never waits behind a supervisor that has just started.
"""

import fcntl
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from smolpack.errors import Error, LaunchError
from smolpack.guest.process import Call, Process
from smolpack.machine import suspension
from smolpack.machine.credentials import Credentials, read_credentials
from smolpack.machine.record import Frozen, StoredMachine
from smolpack.machine.supervisor import messages
from smolpack.machine.supervisor.messages import Connection, Message
from smolpack.machine.supervisor.remote_process import RemoteProcess
from smolpack.support import report
from smolpack.support.processes import bare_environment, connect_to, hang_up, listen_at, wide_pair
from smolpack.support.threads import on_cancel
from smolpack_registry.durable import locked

_LOCK_WAIT = 30  # a killed supervisor's QEMU exits much sooner
_LOCK_POLL = 0.005
_MEASURE_WAIT = 2.0
# Each attempt can fail because another client stops the machine first.
_FREEZE_ATTEMPTS, _WAKE_ATTEMPTS = 10, 100
_USUAL_START = messages.Begin(Credentials())


class _RunningError(Error):
    pass


class NamedMachine:
    def __init__(self, stored: StoredMachine) -> None:
        self.stored = self.store = stored

    def is_running(self) -> bool:
        connection = self._connect()
        if connection:
            connection.close()
        return connection is not None

    def start(
        self,
        *,
        cold: bool = False,
        workload: bool = True,
        tethered: bool = False,
        memory: messages.SavedMemory | None = None,
    ) -> Connection:
        """Start the machine, and wait until it is ready.

        A `tethered` machine stops when the returned connection closes.
        """
        return self._wake(
            messages.Start(tethered), begin=messages.Begin(Credentials(), cold, workload, memory)
        )

    def spawn(self, call: Call, *, stop_after: bool) -> Process:
        with ExitStack() as handed_over, ExitStack() as on_failure:
            pairs = [wide_pair() for _ in range(3)]
            ours = [on_failure.enter_context(pair[0]) for pair in pairs]
            theirs = [handed_over.enter_context(pair[1]) for pair in pairs]
            connection = self._wake(messages.Run(call, stop_after), theirs)
            process = RemoteProcess(call, on_failure.enter_context(connection), ours)
            on_failure.pop_all()
        on_cancel(process.kill)
        return process

    def start_job(self, call: Call, *, stop_after: bool) -> int:
        with self._wake(messages.StartJob(call, stop_after)) as connection:
            if isinstance(answer := connection.receive(), messages.JobStarted):
                return answer.job
        raise self._no_answer()

    def kill_job(self, job: int) -> None:
        self._wake(messages.KillJob(job)).close()

    def stop(self, grace: float | None = None) -> None:
        """Stop the machine. Raise LaunchError if the guest could not flush its disks."""
        self._stop_running(grace)
        for _ in range(_WAKE_ATTEMPTS):
            if not self.stored.record().suspended:
                return
            self._stop_suspended(grace)
            self._stop_running(grace)  # another client may have woken it first
        raise self._no_answer()

    def suspend(self) -> None:
        name = self.stored.name
        answers = self._until_stopped(messages.Suspend(), None)
        if answers or self.stored.record().suspended:
            return
        if answers is not None:
            raise LaunchError(
                f"{name} stopped before it could be suspended",
                "Its disks are kept. Run `smolpack ps` to see why it stopped.",
            )
        report.note(f"{name} is stopped, so it has no processes to suspend")

    def measure(self) -> messages.Measured | None:
        """Return what a running machine is using, or None if it does not say in time."""
        if connection := self._connect():
            with connection, suppress(Error, OSError):
                connection.socket.settimeout(_MEASURE_WAIT)
                connection.send(messages.Measure())
                if isinstance(answer := connection.receive(), messages.Measured):
                    return answer
        return None

    def wait(self, timeout: float | None) -> bool:
        """Wait for the machine to stop, and return whether it did so within `timeout`."""
        try:
            self._until_stopped(messages.Wait(), timeout)
        except (TimeoutError, BlockingIOError):
            return False
        return True

    def reload(self) -> None:
        """Make a running machine reload its record."""
        if connection := self._connect():
            with connection:
                connection.send(messages.Reload())
                answer = connection.receive()
            for note in answer.notes if isinstance(answer, messages.Done) else ():
                report.note(note)
        elif (record := self.stored.record()).suspended:
            lower = self.stored.bundle().config.settings
            suspension.note_changes_put_off(self.stored.name, record.suspended, record.setup, lower)

    def freeze(self, memory: Path | None) -> Frozen:
        """Freeze the disks, and save any memory. The caller holds the layers lock."""
        for _ in range(_FREEZE_ATTEMPTS):
            if connection := self._connect():
                with connection:
                    connection.send(messages.Freeze(str(memory) if memory else None))
                    if isinstance(answer := connection.receive(), messages.Froze):
                        return answer.frozen
            else:
                from smolpack.machine.checkpoint.freeze import freeze_stopped  # slow to import

                with self._start_lock(), suppress(_RunningError), self._disks_locked() as lock:
                    return freeze_stopped(self.stored, lock, memory)
        raise self._no_answer()

    @contextmanager
    def kept_stopped(self, *, discard: bool = False) -> Iterator[int]:
        """Stop the machine, block other starts, and yield the descriptor of the disks lock.

        If the caller will `discard` the disks, an unclean stop is not an error.
        """
        with self._start_lock():
            try:
                self._stop_running(None)
            except LaunchError:
                if not discard:
                    raise
            with self._disks_locked() as lock:
                yield lock

    @contextmanager
    def while_stopped(self) -> Iterator[int]:
        """Like `kept_stopped`, but raise if the machine is running."""
        with self._start_lock(), self._disks_locked() as lock:
            yield lock

    def delete(self, *, force: bool) -> None:
        with self._start_lock():
            if self.is_running():
                if not force:
                    name = self.stored.name
                    raise Error(f"{name} is running", "Stop it first, or remove it with -f.")
                self._until_stopped(messages.Stop(0, discard=True), None)
            with self._disks_locked():
                self.stored.erase()

    def _stop_running(self, grace: float | None) -> None:
        if (answers := self._until_stopped(messages.Stop(grace), None)) is not None:
            self._check_stop(answers)

    def _stop_suspended(self, grace: float | None) -> None:
        """Resume the machine for as long as its programs take to shut down."""
        with ExitStack() as stack, suppress(_RunningError):
            try:
                with self._start_lock():
                    if grace == 0 or not self.stored.record().suspended:
                        with self._disks_locked():
                            suspension.discard(self.stored)
                        return
                    started = self._start_supervisor(messages.Begin(Credentials(), to_stop=True))
                connection, starting = map(stack.enter_context, started)
                self._follow_start(starting)
            except _RunningError:
                raise
            except Error as error:
                name = self.stored.name
                raise LaunchError(
                    f"cannot resume {name} to let its programs shut down: {error.message}",
                    f"Run `smolpack stop {name} --timeout 0` to drop its processes. Its disks are "
                    "kept.",
                ) from None
            connection.send(messages.Stop(grace))
            self._check_stop(list(connection))

    def _check_stop(self, answers: Sequence[Message]) -> None:
        if answers and isinstance(answers[0], messages.Done):
            problem = "".join(answers[0].notes)
        else:
            status = self.stored.status()
            problem = "its supervisor was killed" if status.pid else status.error or ""
        if problem:
            raise LaunchError(
                f"{self.stored.name} did not stop cleanly: {problem}",
                "Writes that were not synced may be lost. The disks will be repaired at the next "
                "start.",
            )

    def _connect(self) -> Connection | None:
        connection = connect_to(self.stored.socket)
        return Connection(connection) if connection else None

    def _until_stopped(self, request: Message, timeout: float | None) -> list[Message] | None:
        """Send `request`, and return the answers once the supervisor exits. None if not running."""
        if (connection := self._connect()) is None:
            return None
        with connection:
            on_cancel(lambda: hang_up(connection.socket))
            connection.send(request)
            connection.socket.settimeout(timeout)
            return list(connection)

    def _wake(
        self,
        request: Message,
        attach: Sequence[socket.socket] = (),
        *,
        begin: messages.Begin = _USUAL_START,
    ) -> Connection:
        for _ in range(_WAKE_ATTEMPTS):
            with ExitStack() as on_failure:
                connection, starting = self._connect(), None
                if connection is None:
                    with self._start_lock(), suppress(_RunningError):
                        connection, starting = self._start_supervisor(begin)
                        begin = replace(begin, memory=None)  # saved memory is valid only once
                if connection is None:
                    continue
                on_failure.enter_context(connection)
                connection.send(request, attach)
                if starting:
                    with starting:
                        self._follow_start(starting)
                if connection.receive():
                    on_failure.pop_all()
                    return connection
            # The supervisor was stopping. It has now exited, so another can start.
        raise self._no_answer()

    def _no_answer(self) -> LaunchError:
        # A supervisor imports some modules late, and an upgrade may have removed them.
        name = self.stored.name
        return LaunchError(
            f"the supervisor of {name} closed the connection without answering",
            "If smolpack was upgraded while the machine was running, restart the machine: "
            f"`smolpack stop {name}`, then `smolpack start {name}`. "
            f"Otherwise, see {self.stored.supervisor_log}.",
        )

    @contextmanager
    def _start_lock(self) -> Iterator[None]:
        self.stored.record()  # raises if the machine has been removed
        with locked(self.stored.folder):
            self.stored.record()
            yield

    @contextmanager
    def _disks_locked(self) -> Iterator[int]:
        deadline = time.monotonic() + _LOCK_WAIT
        with (self.stored.folder / "lock").open("ab") as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if self.is_running():
                        raise _RunningError(f"{self.stored.name} is running") from None
                    if time.monotonic() > deadline:
                        raise LaunchError(
                            "a QEMU process from an earlier start is still using the disks of "
                            f"{self.stored.name}",
                            f"Stop the process that has {file.name} open.",
                        ) from None
                    time.sleep(_LOCK_POLL)
            yield file.fileno()

    def _start_supervisor(self, begin: messages.Begin) -> tuple[Connection, Connection]:
        """Start a supervisor. Return one connection for a request, and one for startup reports."""
        stored = self.stored
        record = stored.record()
        with suppress(*([Error] if begin.to_stop else [])):  # a stop can do without secrets
            credentials = read_credentials(stored.library, record.setup.grants)
            begin = replace(begin, credentials=credentials)
        if record.handed_off and not begin.to_stop:
            report.note(
                f"{stored.name} was handed off to {record.handed_off.to}; this is its old copy"
            )
        with ExitStack() as handed_over:
            lock = handed_over.enter_context(self._disks_locked())
            listener = handed_over.enter_context(listen_at(stored.socket))
            log = handed_over.enter_context(stored.supervisor_log.open("wb"))
            ours, theirs = socket.socketpair()
            handed_over.enter_context(theirs)
            connection = self._connect()
            assert connection is not None
            descriptors = (lock, listener.fileno())
            # Use -P, because a guest may be able to write to the current folder.
            program = [sys.executable, "-P", "-m", "smolpack.machine.supervisor.main"]
            supervisor = subprocess.Popen(
                [*program, stored.name, stored.folder, *map(str, descriptors)],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                cwd="/",
                env=bare_environment("PYTHON", "SMOLPACK_GUEST_", "LANG", "LC_"),
                start_new_session=True,
            )
        threading.Thread(target=supervisor.wait, daemon=True).start()  # so it leaves no zombie
        starting = Connection(ours)
        starting.send(begin)
        return connection, starting

    def _follow_start(self, starting: Connection) -> None:
        reporter = report.current()
        for message in starting:
            match message:
                case messages.Report("output", text):
                    reporter.output(text.encode("latin-1"))
                case messages.Report(kind, text):
                    (reporter.note if kind == "note" else reporter.step)(text)
                case messages.Done():
                    return
        raise LaunchError(f"the supervisor of {self.stored.name} died", self.stored.log_hint)
