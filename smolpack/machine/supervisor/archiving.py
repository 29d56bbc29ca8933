"""Keeps a running machine's schedule: starts the archiver when it is due, and records each step.

The archiver is a process of its own, so that a slow or failing push cannot hold up the machine.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from smolpack.errors import Error
from smolpack.format.config import Step
from smolpack.guest.process import FIND_BASH, IN_SHELL, SHELL
from smolpack.limits import MAX_STEP_COMMAND, MAX_STEP_HOSTS
from smolpack.machine.host_values import current_value
from smolpack.machine.record import Frozen, StoredMachine
from smolpack.machine.running import RunningMachine
from smolpack.machine.schedule import Schedule, ScheduleStore
from smolpack.machine.supervisor.lifetime import Lifetime
from smolpack.support.failures import translated_errors
from smolpack.support.streams import redact

_GATHER = 5.0  # seconds between pushes of steps, so that one process sends several
_LOCK_POLL = 0.01
_CUT = "..."
_OWN_PROBES = ((SHELL, "-c", FIND_BASH), (SHELL, "-c", ""))
_URL_PASSWORD = re.compile(r"(://[^/:@\s]{0,256}:)[^/@\s]{1,4096}@")


class Archiving:
    def __init__(
        self,
        stored: StoredMachine,
        lifetime: Lifetime,
        freeze: Callable[[RunningMachine], Frozen | None],
        on_error: Callable[[str | None], None],
    ) -> None:
        self._stored, self._store, self._lifetime = stored, ScheduleStore(stored), lifetime
        self._freeze, self._on_error = freeze, on_error
        self._schedule: Schedule | None = None
        self._variables: dict[str, str] = {}
        self._thread: threading.Thread | None = None
        self._has_news = self._has_failed = False

    def reload(self, variables: Mapping[str, str]) -> None:
        self._variables = dict(variables) or self._variables
        with suppress(Error):  # `ps` reports a damaged schedule
            self._schedule = self._store.schedule()
        self._has_news = bool(self._schedule and self._store.queue())
        if self._schedule and not self._thread:
            self._thread = threading.Thread(target=self._keep_time, daemon=True)
            self._thread.start()
        self._lifetime.poke()

    def finish(self) -> None:
        """Start the last run. Call this once the machine has stopped."""
        if self._store.is_on:
            with suppress(OSError):  # `ps` shows that the archive is behind
                self._store.start_archiver(self._variables, takes_checkpoint=True, is_last=True)

    def record(self, running: RunningMachine, step: Step) -> None:
        """Take a checkpoint after a command or a tool call, if the schedule asks for that."""
        if not (self._schedule and self._schedule.each_exec) or step.command in _OWN_PROBES:
            return
        from smolpack.machine.checkpoint.take import take  # a start need not import it

        def freeze(_: object) -> Frozen:
            if frozen := self._freeze(running):
                return frozen
            raise _StoppingError

        try:
            with translated_errors(), self._stored.library.in_use(), ExitStack() as stack:
                self._lock_layers(stack)
                hosts = running.link.take_reached() if running.link else []
                step = recordable(step, hosts, self._secrets(running))
                take(self._stored, freeze, None, automatic=True, step=step)
        except _StoppingError:
            return  # the last run saves what the command did
        except Error as error:
            self._has_failed = True
            self._on_error(f"cannot take a checkpoint after a command: {error.message}")
            return
        if self._has_failed:
            self._on_error(None)
        self._has_news, self._has_failed = True, False
        self._lifetime.poke()

    def _secrets(self, running: RunningMachine) -> list[str]:
        values, grants = running.host_values, running.setup.grants
        found = [*values.secrets.values(), *values.injected.values()]
        for each in grants.credentials:
            with suppress(Error):  # its file has been removed, to revoke it
                found.append(current_value(self._stored.library, each, grants.volumes, values))
        return found

    def _lock_layers(self, stack: ExitStack) -> None:
        """Whoever holds the lock may be waiting for this machine to stop."""
        while not self._lifetime.ending:
            with suppress(BlockingIOError):
                stack.enter_context(self._stored.layers_lock(wait=False))
                return
            time.sleep(_LOCK_POLL)
        raise _StoppingError

    def _keep_time(self) -> None:
        lifetime, failures, is_due = self._lifetime, 0, False
        # The wall clock also counts the time for which a laptop slept.
        last_checkpoint = last_run = time.time()
        while not lifetime.ending:
            state = schedule, has_news = self._schedule, self._has_news
            every = schedule.every if schedule else float("inf")
            pause = retry_delay(failures) if failures else _GATHER if has_news else float("inf")
            since_checkpoint, since_run = (
                abs(time.time() - e) for e in (last_checkpoint, last_run)
            )
            left = min(every - since_checkpoint, pause - since_run) if schedule else float("inf")
            if left > 0:
                lifetime.wait_for(
                    lambda: lifetime.ending or (self._schedule, self._has_news) != state,  # noqa: B023
                    min(left, 30),
                )
                continue
            if since_checkpoint >= every:
                last_checkpoint, is_due = time.time(), True
            self._has_news, failures = False, failures + 1
            with suppress(OSError):
                if not self._store.start_archiver(self._variables, takes_checkpoint=is_due).wait():
                    failures, is_due = 0, False  # or else the retry does all of it again
            last_run = time.time()


class _StoppingError(Exception):
    pass


def retry_delay(failures: int) -> float:
    return min(_GATHER * 2 ** min(failures - 1, 10), 300.0)


def recordable(step: Step, hosts: list[str], secrets: list[str]) -> Step:
    """Mask the secrets in a step, and then cut it to the limits."""

    def masked(text: str, secrets: list[str] = secrets) -> str:
        shown = redact(os.fsencode(text), secrets).decode(errors="replace")
        return _URL_PASSWORD.sub(r"\1[secret]@", shown)

    words, room, command = [], MAX_STEP_COMMAND, step.command
    for word in map(masked, (SHELL, "-c", command[-1]) if command[:-1] == IN_SHELL else command):
        words.append(word if len(word) <= room else word[: max(room, 0)] + _CUT)
        if (room := room - len(word) - 1) < -1:
            break
    lowered = [each.lower() for each in secrets]  # as in a name that was looked up
    names = [masked(each, lowered) for each in hosts[:MAX_STEP_HOSTS]]
    names += [_CUT] * (len(hosts) > MAX_STEP_HOSTS)
    return Step(tuple(words), step.exit_code, tuple(names), step.tool)
