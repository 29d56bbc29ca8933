"""Runs a named machine's workload, checks its health, and restarts it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from smolpack.errors import Error
from smolpack.guest.process import Call, Process
from smolpack.guest.protocol import workload_tag
from smolpack.machine.running import RunningMachine
from smolpack.machine.supervisor.activity import Activity
from smolpack.machine.supervisor.logs import Log, Logger
from smolpack.smolfile.settings import Health, Restart

_FIRST_BACKOFF, _DEFAULT_MAX_BACKOFF = 0.5, 60.0
_STEADY = 60  # a run of this many seconds resets the backoff
_DEFAULT_INTERVAL, _LEAST_INTERVAL, _DEFAULT_TIMEOUT, _DEFAULT_RETRIES = 30.0, 0.2, 30.0, 3
_FIRST_CHECK = 1.0
_CANNOT_START = 125


class Restarts:
    """The restart policy, shared by the workload and by VM crashes."""

    def __init__(self) -> None:
        self.count = 0
        self._backoff = _FIRST_BACKOFF

    def would_restart(self, rules: Restart | None, *, failed: bool) -> bool:
        if rules is None or (rules.max_retries and self.count >= rules.max_retries):
            return False
        return failed if rules.policy == "on-failure" else rules.policy != "never"

    def next_delay(self, rules: Restart | None, *, failed: bool, ran_for: float) -> float | None:
        """Count a restart and return its delay, or return None if there is no restart."""
        if rules is None or not self.would_restart(rules, failed=failed):
            return None
        longest = _DEFAULT_MAX_BACKOFF if rules.max_backoff is None else rules.max_backoff
        delay = min(_FIRST_BACKOFF if ran_for >= _STEADY else self._backoff, longest)
        self.count, self._backoff = self.count + 1, 2 * delay
        return delay


class Workload:
    """A machine's entrypoint and cmd, running in the background.

    `publish` receives status fields. `on_end` is called when the workload exits and will not be
    restarted.
    """

    def __init__(
        self,
        running: RunningMachine,
        logger: Logger,
        log: Log,
        restarts: Restarts,
        publish: Callable[..., None],
        on_end: Callable[[], None],
    ) -> None:
        self._running, self._log, self._restarts = running, log, restarts
        self._logger, self._publish, self._on_end = logger, publish, on_end
        self._is_attached = threading.Event()
        self._is_attached.set()
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._process: Process | None = None
        self._started = time.monotonic()
        self._is_unhealthy, self._stop_signal = False, 0
        self._runner: threading.Thread | None = None

    def start(self, exit_code: int | None = None) -> None:
        """Run the workload, or follow it if the guest was resumed with it.

        `exit_code` is given if it had ended before the machine was suspended.
        """
        if command := self._running.settings.workload():
            if self._running.restored and exit_code is None:
                self._is_attached.clear()
            arguments = Call(command), exit_code
            self._runner = threading.Thread(target=self._keep_up, args=arguments, daemon=True)
            self._runner.start()
            if exit_code is None:
                self._running.await_workload()

    def watch_health(self, activity: Activity) -> None:
        if (health := self._running.settings.health) and health.exec:
            self._publish(health="starting")
            threading.Thread(target=self._watch, args=(health, activity), daemon=True).start()

    def stop(self, signal: int, is_late: Callable[[], bool]) -> None:
        self._is_attached.wait()  # or a resumed workload would never get the signal
        self._stop_signal = signal
        self._stopping.set()
        self._end_process(signal, is_late)

    def join(self, timeout: float) -> None:
        if self._runner:
            self._runner.join(timeout)

    def _end_process(self, signal: int, is_late: Callable[[], bool]) -> None:
        with self._lock:
            if process := self._process:
                process.send_signal(signal)
        while process and self._process is process:
            if is_late():
                process.kill()
                return
            time.sleep(0.01)

    def _keep_up(self, call: Call, exit_code: int | None) -> None:
        code = self._run(call) if exit_code is None else exit_code
        while code is not None:
            if self._stopping.is_set():
                # Ending by the signal that asked it to is a normal stop, and not a result.
                self._publish(exit_code=None if code == 128 + self._stop_signal else code)
                return
            self._publish(exit_code=code)
            delay = self._restarts.next_delay(
                self._running.settings.restart,
                failed=code != 0 or self._is_unhealthy,
                ran_for=time.monotonic() - self._started,
            )
            if delay is None:
                self._on_end()
            if delay is None or self._stopping.wait(delay):
                return
            self._publish(exit_code=None, restarts=self._restarts.count)
            code = self._run(call)

    def _run(self, call: Call) -> int | None:
        """Run the workload once. Return its exit code, or None if the machine has stopped."""
        try:
            with self._lock:
                if self._stopping.is_set():
                    return None
                self._started, self._is_unhealthy = time.monotonic(), False
                self._process = process = self._running.spawn(call)
            self._is_attached.set()
            return self._logger.copy(process, workload_tag(call.command), self._log)
        except Error as error:
            if self._running.channel.is_broken():
                return None
            self._log.write(f"smolpack: {error.message}\n".encode(errors="replace"))
            return _CANNOT_START
        finally:
            self._process = None
            self._is_attached.set()

    def _watch(self, health: Health, activity: Activity) -> None:
        interval = max(health.interval or _DEFAULT_INTERVAL, _LEAST_INTERVAL)
        early = max(health.startup_interval or interval, _LEAST_INTERVAL)
        delay, failures = min(interval, _FIRST_CHECK), 0
        with suppress(Error):
            while not self._stopping.wait(min(delay, threading.TIMEOUT_MAX)):
                delay = interval
                with activity.excused():
                    passed = self._check(health)
                if passed:
                    failures, early = 0, interval
                    self._publish(health="healthy")
                elif time.monotonic() - self._started >= (health.startup_grace or 0):
                    failures += 1
                else:
                    delay = early
                if failures >= (health.retries or _DEFAULT_RETRIES):
                    failures = 0
                    self._mark_unhealthy()

    def _check(self, health: Health) -> bool:
        try:
            call = Call(health.exec, timeout=health.timeout or _DEFAULT_TIMEOUT)
            return self._running.spawn(call).communicate(None, len, len) == 0
        except Error:
            if self._running.channel.is_broken():
                raise
            return False

    def _mark_unhealthy(self) -> None:
        self._publish(health="unhealthy")
        settings = self._running.settings
        if self._restarts.would_restart(settings.restart, failed=True):
            self._is_unhealthy = True
            signal, seconds = self._running.how_to_stop()
            deadline = time.monotonic() + seconds
            self._end_process(signal, lambda: time.monotonic() >= deadline)
