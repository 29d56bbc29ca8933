"""Connects to a named machine's supervisor, and starts a supervisor if none is running.

Two locks keep a second QEMU off the disks. The supervisor and its QEMU hold the disks lock (the
file `lock`) while either is alive. A process must take the start lock (on the machine's folder)
before the disks lock, so that it never waits behind a supervisor that has just started.
"""

import fcntl
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from smolpack.errors import Error, LaunchError
from smolpack.machine.host_values import HostValues, read_host_values
from smolpack.machine.record import StoredMachine
from smolpack.machine.schedule import ScheduleStore, login_variables
from smolpack.machine.supervisor import messages, spawning
from smolpack.machine.supervisor.messages import Connection, Message
from smolpack.support import documents, report
from smolpack.support.processes import NO_SIGNAL, connect_to, hang_up, listen_at
from smolpack.support.threads import on_cancel
from smolpack_registry.durable import locked

_LOCK_WAIT = 30  # a killed supervisor's QEMU exits much sooner
_LOCK_POLL = 0.001
WAKE_ATTEMPTS = 100  # each can fail because another client stops the machine first
_USUAL_START = messages.Begin(HostValues())


class RunningError(Error):
    pass


class SupervisorLink:
    def __init__(self, stored: StoredMachine) -> None:
        self.stored = self.store = stored
        self.starts = 0  # of supervisors, by this object

    def is_running(self) -> bool:
        connection = self._connect()
        if connection:
            connection.close()
        return connection is not None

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
        for _ in range(WAKE_ATTEMPTS):
            with ExitStack() as on_failure:
                connection, starting = self._connect(), None
                if connection is None:
                    with self._start_lock(), suppress(RunningError):
                        connection, starting = self._start_supervisor(begin)
                        begin = replace(begin, memory=None)  # saved memory is valid only once
                        if self.starts > 1 and getattr(request, "stop_after", False):
                            # It is one of a loop of calls, each with its own start.
                            spawning.keep_spare(self.stored.name, str(self.stored.folder))
                if connection is None:
                    continue
                on_failure.enter_context(connection)
                connection.send(request, attach)
                if starting:
                    with starting:
                        self.follow_start(starting)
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
                        raise RunningError(f"{self.stored.name} is running") from None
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
            values = read_host_values(stored.library, record.setup.grants)
            begin = replace(begin, credentials=values)
        if ScheduleStore(stored).is_on:
            begin = replace(begin, logins=login_variables())
        if record.handed_off and not begin.to_stop:
            report.note(
                f"{stored.name} was handed off to {record.handed_off.to}; this is its old copy"
            )
        with ExitStack() as handed_over:
            lock = handed_over.enter_context(self._disks_locked())
            listener = handed_over.enter_context(listen_at(stored.socket))
            connection = self._connect()
            assert connection is not None
            descriptors = (lock, listener.fileno())
            starting = Connection(spawning.start(stored.name, str(stored.folder), descriptors))
        self.starts += 1
        starting.send(begin)
        return connection, starting

    def take_over(self, starter: Connection) -> tuple[Message | None, list[int]]:
        """As a new supervisor, take what a client would hand over, and await its Begin."""
        stored = self.stored
        with self._start_lock():
            if not spawning.is_plain(documents.dump(stored.record()), str(stored.folder)):
                return None, []
            with self._disks_locked() as lock, listen_at(stored.socket) as listener:
                stored.supervisor_log.write_bytes(b"")
                starter.socket.sendall(b" ", NO_SIGNAL)
                return starter.receive(), [os.dup(lock), os.dup(listener.fileno())]

    def follow_start(self, starting: Iterable[Message]) -> None:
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
