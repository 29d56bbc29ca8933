"""The supervisor's process, which serves each client on its own thread."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from smolpack.errors import Error
from smolpack.format.config import Step
from smolpack.guest import lifecycle
from smolpack.guest.protocol import Program
from smolpack.library.library import Library
from smolpack.machine.host_values import HostValues
from smolpack.machine.record import StoredMachine
from smolpack.machine.running import RunningMachine
from smolpack.machine.supervisor import messages
from smolpack.machine.supervisor.jobs import new_tag
from smolpack.machine.supervisor.link import SupervisorLink
from smolpack.machine.supervisor.logs import Log
from smolpack.machine.supervisor.messages import Connection
from smolpack.machine.supervisor.remote_process import relay
from smolpack.machine.supervisor.spawning import UNAIDED
from smolpack.machine.supervisor.supervisor import Supervisor
from smolpack.support.failures import translated_errors
from smolpack.support.processes import allow_open_files, hang_up
from smolpack.support.report import Reporter, reporting

_DRAIN_TIMEOUT = 2.0  # how long clients have to read their answers after a stop
_ACCEPT_AGAIN = 0.1

_OPEN_FILES = 10240  # four for each command; macOS allows no more


class Service:
    def __init__(self, supervisor: Supervisor, listener: socket.socket) -> None:
        self._supervisor, self._lifetime = supervisor, supervisor.lifetime
        self._answering: set[Connection] = set()
        # The clients of these connections wait for this process to exit.
        self._held: list[Connection] = []
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def finish(self) -> None:
        self._lifetime.wait_for(lambda: not self._answering, _DRAIN_TIMEOUT)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection = Connection(listener.accept()[0])
            except OSError:  # out of descriptors, for now
                time.sleep(_ACCEPT_AGAIN)
                continue
            self._answering.add(connection)
            threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: Connection) -> None:
        is_finished = True
        try:
            with translated_errors():
                is_finished = self._dispatch(connection)
        except Exception as error:
            connection.send(messages.Failed.of(self._supervisor.explain(error)))
        finally:
            if is_finished:
                for each in (connection.socket, *connection.attached):
                    hang_up(each)
            else:
                self._held.append(connection)
            self._answering.discard(connection)
            self._lifetime.poke()

    def _dispatch(self, connection: Connection) -> bool:
        """Handle one request. Return False if the client must wait for this process to exit."""
        match connection.receive():
            case messages.Run() as request:
                return self._run(connection, request)
            case messages.StartJob() as request:
                return self._start_job(connection, request)
            case messages.KillJob(job):
                return self._kill_job(connection, job)
            case messages.Start(tethered):
                return self._start(connection, tethered)
            case messages.Freeze(memory):
                return self._freeze(connection, memory)
            case messages.Suspend():
                return self._suspend(connection)
            case messages.Measure():
                if activity := self._supervisor.activity:
                    connection.send(messages.Measured(*activity.measure()))
            case messages.Reload(values):
                connection.send(self._reload(values))
            case messages.ReloadSchedule(logins):
                self._supervisor.archiving.reload(logins)
                connection.send(messages.Done())
            case messages.RecordStep(step):
                if running := self._lifetime.enter():
                    with self._leaving(running, commit=False):
                        self._supervisor.archiving.record(running, step)
                connection.send(messages.Done())
            case messages.Stop(grace, discard):
                self._lifetime.end("stopped", grace)
                if discard:
                    self._supervisor.kill()
                with suppress(Error):
                    self._lifetime.await_over()
                failure = None if discard else self._supervisor.unclean_stop
                connection.send(messages.Done((failure.message,) if failure else ()))
                return False
            case messages.Wait():
                return False
        return True

    def _start(self, connection: Connection, tethered: bool) -> bool:
        if self._lifetime.enter() is None:
            return False
        self._lifetime.stay_up()
        connection.send(messages.Done())
        self._lifetime.leave()
        if tethered:
            self._answering.discard(connection)
            connection.receive()
            self._lifetime.end("stopped")
        return True

    def _run(self, connection: Connection, request: messages.Run) -> bool:
        running = self._lifetime.enter(stop_after=request.stop_after)
        if running is None:
            return False
        connection.send(messages.Accepted())
        call, terminals = request.call, self._supervisor.terminals
        # A login shell is often the same command as the workload, and must not take its place.
        if call.is_workload is None and (call.terminal or self._supervisor.runs_workload):
            call = replace(call, is_workload=False)
        if call.terminal and not call.is_workload:  # the workload has its own tag
            call = replace(call, tag=new_tag())
            terminals.add(call.tag)
        try:
            with self._leaving(running, commit=request.stop_after):
                exited = relay(
                    running.spawn(call), connection, outlives_client=call.outlives_client
                )
                if call.program == Program.COMMAND:
                    self._supervisor.archiving.record(running, Step(call.command, exited.code))
        finally:
            terminals.discard(call.tag)
        connection.send(exited)
        return True

    def _suspend(self, connection: Connection) -> bool:
        if running := self._lifetime.enter():
            try:
                self._supervisor.suspend(running, "suspended")
            finally:
                self._lifetime.leave(was_use=False)
        with suppress(Error):
            self._lifetime.await_over()
        if self._lifetime.is_suspended:
            connection.send(messages.Done())
        return False

    def _start_job(self, connection: Connection, request: messages.StartJob) -> bool:
        running = self._lifetime.enter(stop_after=request.stop_after)
        if running is None:
            return False
        connection.send(messages.Accepted())
        with self._leaving(running, commit=False):
            job = self._supervisor.jobs.start(running, request.call, stop_after=request.stop_after)
            connection.send(messages.JobStarted(job))
        return True

    def _kill_job(self, connection: Connection, job: int) -> bool:
        running = self._lifetime.enter()
        if running is None:
            return False
        with self._leaving(running, commit=False):
            self._supervisor.jobs.kill(job, running.settings.time_to_stop)
        connection.send(messages.Done())
        return True

    @contextmanager
    def _leaving(self, running: RunningMachine, *, commit: bool) -> Iterator[None]:
        """End a call on exit. With `commit`, sync its writes even if the machine keeps running."""
        try:
            yield
        finally:
            if self._lifetime.leave():
                self._lifetime.await_over()
            elif commit:
                try:
                    lifecycle.sync(running.channel)
                except Error:
                    self._lifetime.await_over()  # a clean stop also syncs

    def _freeze(self, connection: Connection, memory: str | None) -> bool:
        running = self._lifetime.enter()
        if running is None:
            return False
        try:
            frozen = self._supervisor.freeze(running, Path(memory) if memory else None)
        finally:
            self._lifetime.leave(was_use=False)  # checkpoints from a timer must not keep it awake
        if frozen:
            connection.send(messages.Froze(frozen))
        return frozen is not None

    def _reload(self, values: HostValues | None) -> messages.Done:
        with reporting(notes := _Notes()):
            later = ", ".join(self._supervisor.reload(values))
        note = f"{self._supervisor.stored.name} is running, so these change at its next start"
        return messages.Done((*notes.taken, *[f"{note}: {later}"] * bool(later)))


class _Notes(Reporter):
    def __init__(self) -> None:
        self.taken: list[str] = []

    def note(self, message: str) -> None:
        self.taken.append(message)


class _StartReporter(Reporter):
    """Sends reports to the client that is starting the machine, and output to the log too."""

    def __init__(self, starter: Connection, log: Log) -> None:
        self._starter, self._log = starter, log

    def note(self, message: str) -> None:
        self._starter.send(messages.Report("note", message))

    def step(self, message: str) -> None:
        self._starter.send(messages.Report("step", message))

    def output(self, data: bytes) -> None:
        self._log.write(data)
        self._starter.send(messages.Report("output", data.decode("latin-1")))


def _stored(name: str, folder: Path) -> StoredMachine:
    return StoredMachine(Library(folder.parents[1]), name, folder.name)


def main(name: str, folder: Path, descriptors: list[int]) -> None:
    starter = Connection(socket.socket(fileno=0))
    word, stored = b"", None
    if not descriptors:
        word, descriptors, _, _ = socket.recv_fds(starter.socket, 1, 2)  # a spare waits here
    if word == UNAIDED:
        begin = None
        with suppress(Error), translated_errors():  # the client then starts one, and says why not
            stored = _stored(name, folder)
            begin, descriptors = SupervisorLink(stored).take_over(starter)
    else:
        begin = starter.receive()
    if not isinstance(begin, messages.Begin):
        return
    lock, listener = descriptors
    allow_open_files(_OPEN_FILES)
    supervisor = Supervisor(stored or _stored(name, folder), begin, lock, os.getpid())

    def stop(*_: object) -> None:
        # Use a thread, because the interrupted thread may hold a lock.
        threading.Thread(target=supervisor.lifetime.end, args=("stopped",)).start()

    def on_ready() -> None:
        starter.send(messages.Done())
        starter.close()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, stop)
    service = Service(supervisor, socket.socket(fileno=listener))
    with reporting(_StartReporter(starter, supervisor.output)):
        failure = supervisor.run(on_ready)
    starter.send(messages.Failed.of(failure) if failure else messages.Done())
    service.finish()
