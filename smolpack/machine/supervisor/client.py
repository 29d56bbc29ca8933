"""A named machine as its clients see it: the requests that they make of its supervisor."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from smolpack.errors import Error, LaunchError
from smolpack.format.config import Step
from smolpack.guest.process import Call, Process
from smolpack.machine import suspension
from smolpack.machine.host_values import HostValues
from smolpack.machine.record import Frozen
from smolpack.machine.schedule import ScheduleStore, login_variables
from smolpack.machine.supervisor import messages, spawning
from smolpack.machine.supervisor.link import WAKE_ATTEMPTS, RunningError, SupervisorLink
from smolpack.machine.supervisor.messages import Connection, Message
from smolpack.machine.supervisor.remote_process import RemoteProcess
from smolpack.support import report
from smolpack.support.processes import wide_pair
from smolpack.support.threads import on_cancel

_FREEZE_ATTEMPTS = 10  # each can fail because another client starts or stops the machine first
_MEASURE_WAIT = 2.0


class NamedMachine(SupervisorLink):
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
            messages.Start(tethered), begin=messages.Begin(HostValues(), cold, workload, memory)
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
        for _ in range(WAKE_ATTEMPTS):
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

    def reload(self, values: HostValues | None = None) -> None:
        """Make a running machine reload its record."""
        if connection := self._connect():
            with connection:
                connection.send(messages.Reload(values))
                answer = connection.receive()
            for note in answer.notes if isinstance(answer, messages.Done) else ():
                report.note(note)
        elif (record := self.stored.record()).suspended:
            lower = self.stored.bundle().config.settings
            suspension.note_changes_put_off(self.stored.name, record.suspended, record.setup, lower)

    def reload_schedule(self) -> None:
        self._tell(messages.ReloadSchedule(login_variables()))

    def record_step(self, step: Step) -> None:
        """Have a running machine take a checkpoint of a step, if its schedule asks for that."""
        if (schedule := ScheduleStore(self.stored).schedule()) and schedule.each_exec:
            self._tell(messages.RecordStep(step))

    def _tell(self, request: Message) -> None:
        if connection := self._connect():
            with connection:
                connection.send(request)
                connection.receive()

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

                with self._start_lock(), suppress(RunningError), self._disks_locked() as lock:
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
        spawning.drop_spare()
        with self._start_lock():
            if self.is_running():
                if not force:
                    name = self.stored.name
                    raise Error(f"{name} is running", "Stop it first, or remove it with -f.")
                self._until_stopped(messages.Stop(0, discard=True), None)
            from smolpack.machine.dead_clusters import free_dead_clusters, relatives  # for `rm`

            others = relatives(self.stored)
            with self._disks_locked():
                self.stored.erase()
        for other in others:
            free_dead_clusters(other)

    def _stop_running(self, grace: float | None) -> None:
        if (answers := self._until_stopped(messages.Stop(grace), None)) is not None:
            self.check_stop(answers)

    def _stop_suspended(self, grace: float | None) -> None:
        """Resume the machine for as long as its programs take to shut down."""
        with ExitStack() as stack, suppress(RunningError):
            try:
                with self._start_lock():
                    if grace == 0 or not self.stored.record().suspended:
                        with self._disks_locked():
                            suspension.discard(self.stored)
                        return
                    started = self._start_supervisor(messages.Begin(HostValues(), to_stop=True))
                connection, starting = map(stack.enter_context, started)
                self.follow_start(starting)
            except RunningError:
                raise
            except Error as error:
                name = self.stored.name
                raise LaunchError(
                    f"cannot resume {name} to let its programs shut down: {error.message}",
                    f"Run `smolpack stop {name} --timeout 0` to drop its processes. Its disks are "
                    "kept.",
                ) from None
            connection.send(messages.Stop(grace))
            self.check_stop(list(connection))

    def check_stop(self, answers: Sequence[Message]) -> None:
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
