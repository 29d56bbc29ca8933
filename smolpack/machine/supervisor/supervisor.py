"""Supervises one named machine from start to stop, and restarts it after a crash."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from smolpack.errors import Error, LaunchError
from smolpack.format.config import Step
from smolpack.guest import lifecycle
from smolpack.guest.process import KILL, STDOUT, Call
from smolpack.machine import suspension
from smolpack.machine.dead_clusters import free_dead_clusters
from smolpack.machine.host_values import HostValues
from smolpack.machine.jobs import JobStore
from smolpack.machine.last_trim import trim_frozen_disks
from smolpack.machine.record import Frozen, Status, StoredMachine, Suspension
from smolpack.machine.running import RunningMachine, SupervisorHooks
from smolpack.machine.supervisor import messages
from smolpack.machine.supervisor.activity import Activity
from smolpack.machine.supervisor.archiving import Archiving
from smolpack.machine.supervisor.jobs import Jobs
from smolpack.machine.supervisor.lifetime import Lifetime
from smolpack.machine.supervisor.logs import Log, Logger
from smolpack.machine.supervisor.startup import Startup
from smolpack.machine.supervisor.workload import Restarts, Workload
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import timestamp

_SAMPLES = 4  # in each idle timeout
_SHORTEST_SAMPLE, _LONGEST_SAMPLE = 0.5, 30.0
_DRAIN_TIMEOUT = 2.0  # how long to wait for a killed workload's exit to be reported


class Supervisor:
    def __init__(self, stored: StoredMachine, begin: messages.Begin, lock: int, pid: int) -> None:
        self.stored, self._begin, self._lock = stored, begin, lock
        self.lifetime = Lifetime()
        self.unclean_stop: Error | None = None
        self.activity: Activity | None = None
        self.terminals: set[int] = set()  # the tags of the commands that have one
        self._workload: Workload | None = None
        self._startup = Startup(stored, begin, self.lifetime)
        self.runs_workload = begin.workload and not begin.to_stop
        secrets: Collection[str] | None = begin.credentials.secrets.values()
        if begin.to_stop and not secrets and stored.record().setup.grants.secrets:
            secrets = None
        self.output = Log(stored.folder, "output", secrets)
        self._console = Log(stored.folder, "console", secrets)
        self._network = Log(stored.folder, "network", secrets)
        self._logger = Logger(secrets)
        self.archiving = Archiving(
            stored,
            self.lifetime,
            lambda running: self.freeze(running, None),
            lambda error: self._publish(error=error),
        )
        self.jobs = Jobs(JobStore(stored), self.lifetime, self._logger, self._on_job_end)
        self._is_discarded = False
        self._restarts = Restarts()
        self._current: RunningMachine | None = None  # set before the init and on_start steps run
        self._reloading, self._freezing = threading.Lock(), threading.Lock()
        self._status = Status()
        self._publishing = threading.Lock()
        self._publish(pid=pid, started=timestamp(), ports=())

    def run(self, on_ready: Callable[[], None]) -> Error | None:
        """Run the machine until it stops. Return the error that stopped it, if any."""
        failure = None
        self.archiving.reload(self._begin.logins)
        try:
            with translated_errors():
                self._run_with_restarts(on_ready)
        except Exception as error:
            failure = self.explain(error)
        self.jobs.join(_DRAIN_TIMEOUT)
        for log in (self.output, self._console, self._network):
            log.close()
        reason = self.lifetime.ending or "failed"
        was_interrupted = self.lifetime.ending and not self.lifetime.has_been_up
        self.unclean_stop = None if was_interrupted else failure
        error_text = self.unclean_stop.message if self.unclean_stop else None
        self._publish(
            pid=None, health=None, stopped=timestamp(), stop_reason=reason, error=error_text
        )
        self.stored.socket.unlink(missing_ok=True)  # before any client learns of the stop
        if not self._is_discarded:
            self.archiving.finish()
        self.lifetime.finish(failure)
        return failure

    def explain(self, error: Exception) -> Error:
        """Convert an exception to an Error, logging the traceback if it was unexpected."""
        if isinstance(error, Error):
            return error
        import traceback  # slow to import

        with suppress(OSError):
            traceback.print_exception(error)
        return LaunchError(
            f"the supervisor of {self.stored.name} failed: unexpected {type(error).__name__}",
            self.stored.log_hint,
        )

    def reload(self, values: HostValues | None = None) -> list[str]:
        """Reload the record, and return the settings that cannot change until the next start."""
        with self._reloading:
            if values:
                self._startup.values = self._startup.values.updated(values)
            if self._current is None:
                return []
            running, setup = self._current, self.stored.record().setup
            if self._begin.to_stop:
                setup = replace(setup, grants=replace(setup.grants, ports=()))
            lower, has_nic = running.bundle.config.settings, running.link is not None
            pending = tuple(running.setup.fixed_changes(setup, lower, has_nic=has_nic))
            running.host_values = running.host_values.updated(self._startup.values)
            try:
                running.reconfigure(suspension.with_fixed_settings(setup, running.setup))
            finally:
                ports = running.ports.published if running.ports else ()
                self._publish(ports=ports, pending=pending)
            return list(pending)

    def freeze(self, running: RunningMachine, memory: Path | None) -> Frozen | None:
        """Freeze the machine. Return None if it is already stopping."""
        from smolpack.machine.checkpoint.freeze import freeze_running  # a start need not import it

        with self._freezing:
            return None if self.lifetime.ending else freeze_running(self.stored, running, memory)

    def suspend(self, running: RunningMachine, reason: str) -> None:
        """Suspend the machine, unless it is already stopping. After a failure, it runs on."""
        from smolpack.machine.checkpoint.suspend import suspend_running  # slow to import

        lifetime, workload = self.lifetime, self._workload
        assert workload is not None

        def on_saved() -> None:
            lifetime.is_suspended = True
            lifetime.end(reason)

        with self._freezing:
            if lifetime.ending:
                return
            lifetime.offer(None)
            state = Suspension(
                dict(running.needs),
                running.has_held_secrets,
                running.setup,
                self.runs_workload,
                self._status.exit_code,
                self._restarts.count,
                tuple(self.terminals),
            )
            try:
                suspend_running(self.stored, running, state, on_saved)
            except BaseException:
                lifetime.offer(running)
                raise
            workload.stop(KILL, lambda: True)
            self._await_output(workload)
            suspension.write_held_output(self.stored, self._logger.held)
            if self._status.exit_code != state.exit_code:  # it changed while the memory was saved
                state = replace(state, exit_code=self._status.exit_code)
                suspension.set_suspension(self.stored, state)
            free_dead_clusters(self.stored)

    def kill(self) -> None:
        self._is_discarded = True
        if self._current:
            self._current.channel.close()

    def _run_with_restarts(self, on_ready: Callable[[], None]) -> None:
        lifetime = self.lifetime
        while lifetime.ending is None:
            started = time.monotonic()
            with self._launch() as running:
                try:
                    self.reload()  # for an update that came during the boot
                except LaunchError as error:  # a port is not worth a resumed machine's processes
                    report.note(error.message)
                self._startup.prepare(running)
                self._serve(running, on_ready)
                if lifetime.is_suspended or not running.channel.is_broken():
                    return
                lifetime.offer(None)
                crash = running.channel.await_end()
            self.output.write(f"smolpack: {crash.message}\n".encode())
            ran_for = time.monotonic() - started
            delay = self._restarts.next_delay(
                running.settings.restart, failed=True, ran_for=ran_for
            )
            if delay is None or lifetime.ending:
                lifetime.end("crashed")
                raise crash
            self._publish(restarts=self._restarts.count)
            lifetime.wait_for(lambda: lifetime.ending, delay)

    def _launch(self) -> RunningMachine:
        stored = self.stored
        hooks = SupervisorHooks(
            stored.name,
            [self._lock],
            self._console.write,
            self._log_network,
            self._startup.use_up_memory,
            stored.folder,
        )
        running = self._current = self._startup.launch(hooks)
        self._publish(accelerator=running.accelerator, warm=running.warm, restored=running.restored)
        return running

    def _serve(self, running: RunningMachine, on_ready: Callable[[], None]) -> None:
        """Run the workload until the machine stops and its disks are flushed, or the VM dies."""
        lifetime, channel = self.lifetime, running.channel

        def on_end() -> None:
            if running.settings.stop_on_exit:
                lifetime.end_when_unused("exited")

        def watch_vm() -> None:
            channel.await_end()
            lifetime.poke()

        threading.Thread(target=watch_vm, daemon=True).start()
        activity = Activity(running)
        running.reclaimer.excused = activity.excused
        running.reclaimer.free_frozen = partial(free_dead_clusters, self.stored)
        workload = Workload(
            running, self._logger, self.output, self._restarts, self._publish, on_end
        )
        self._workload, self.activity = workload, activity
        try:
            self._start_processes(running, workload, activity)
            if self._begin.to_stop:
                lifetime.end("stopped")
            lifetime.offer(running)
            on_ready()
            self._await_ending(running, activity)
            with self._freezing:  # let a freeze in progress finish
                began = time.monotonic()
            signal, seconds = running.how_to_stop()

            def is_late() -> bool:
                grace = seconds if lifetime.grace is None else lifetime.grace
                return channel.is_broken() or time.monotonic() - began >= grace

            workload.stop(signal, is_late)
            running.stop_pid1(signal, is_late)
            lifecycle.ask_all_to_end(channel, is_late)
            lifecycle.shut_down_disks(channel)
            running.reclaimer.close()
            trim_frozen_disks(self.stored, running.vm)
            free_dead_clusters(self.stored)
        except LaunchError:
            with self._freezing:
                workload.stop(KILL, lambda: True)
            if not channel.is_broken():
                raise
        self.activity = None
        self._await_output(workload)

    def _start_processes(
        self, running: RunningMachine, workload: Workload, activity: Activity
    ) -> None:
        """Start the workload, or pick up the processes that the guest was resumed with."""
        self._logger.held = self._startup.held_output
        if state := self._startup.resumed:
            self._restarts.count = state.restarts
            self._publish(restarts=state.restarts, exit_code=state.exit_code)
            self.jobs.resume(running)
            for tag in state.terminals:
                if terminal := running.attach(Call(tag=tag)):
                    terminal.close_stream(STDOUT)  # which hangs it up
            self.runs_workload = state.runs_workload
        if running.restored:
            running.release_unattached(but_workload=self.runs_workload)
        if self.runs_workload:
            workload.start(state.exit_code if state else None)
            workload.watch_health(activity)

    def _await_output(self, workload: Workload) -> None:
        workload.join(_DRAIN_TIMEOUT)
        self.jobs.join(_DRAIN_TIMEOUT)

    def _await_ending(self, running: RunningMachine, activity: Activity) -> None:
        lifetime = self.lifetime

        def is_over() -> bool:
            return lifetime.ending is not None or running.channel.is_broken()

        while not is_over():
            running.correct_clock()
            timeout, span = running.settings.idle_timeout, _LONGEST_SAMPLE
            if timeout:
                span = min(max(timeout / _SAMPLES, _SHORTEST_SAMPLE), span)
                is_quiet = activity.quiet_for(min(1.5 * span, timeout / 2)) >= timeout
                if is_quiet and lifetime.withdraw_if_unused_for(timeout):
                    self._go_idle(running)
            lifetime.wait_for(lambda: is_over() or running.settings.idle_timeout != timeout, span)  # noqa: B023

    def _go_idle(self, running: RunningMachine) -> None:
        if running.settings.idle_action != "suspend":
            self.lifetime.end("idle")
            return
        try:
            with translated_errors():
                self.suspend(running, "idle")
        except Error as error:  # a stop would lose the processes that the user wants kept
            self._publish(error=f"cannot suspend: {error.message}")

    def _on_job_end(self, step: Step) -> None:
        if self._current:
            self.archiving.record(self._current, step)

    def _log_network(self, line: str) -> None:
        self._network.write(f"{timestamp()} {line}\n".encode())

    def _publish(self, **fields: object) -> None:
        with self._publishing:
            status = replace(self._status, **fields)
            if status != self._status:
                self._status = status
                self.stored.write_status(status)
