"""Runs a named machine's jobs, which are commands that outlive their caller."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.errors import Error
from smolpack.format.config import Step
from smolpack.guest.process import KILL, Call
from smolpack.guest.spawn import GuestProcess
from smolpack.limits import MAX_RUNNING_JOBS
from smolpack.machine.jobs import Ending, JobRecord, JobStore
from smolpack.machine.running import RunningMachine
from smolpack.machine.supervisor.lifetime import Lifetime
from smolpack.machine.supervisor.logs import Log, Logger
from smolpack.support.streams import redact
from smolpack.support.text import timestamp

_TERMINATE = 15


class _Running(NamedTuple):
    process: GuestProcess
    thread: threading.Thread
    is_unwanted: threading.Event


def new_tag() -> int:
    """Tags are random, because a guest may still have tagged processes from another machine."""
    return int.from_bytes(os.urandom(4)) or 1


class Jobs:
    """Each running job holds the machine's lifetime, as a call does."""

    def __init__(
        self, store: JobStore, lifetime: Lifetime, logger: Logger, on_end: Callable[[Step], None]
    ) -> None:
        self._store, self._lifetime, self._logger, self._on_end = store, lifetime, logger, on_end
        self._lock = threading.Lock()
        self._running: dict[int, _Running] = {}
        self._places = threading.Semaphore(MAX_RUNNING_JOBS)

    def start(self, running: RunningMachine, call: Call, *, stop_after: bool) -> int:
        if not self._places.acquire(blocking=False):
            raise Error(
                f"the machine already has {MAX_RUNNING_JOBS} running jobs",
                "Wait for one to end, or end one with `smolpack jobs NAME --kill ID`.",
            )
        process, tag = None, new_tag()
        try:
            process = running.spawn(replace(call, tag=tag))
            process.await_start()
            secrets = running.host_values.secrets.values()
            command = tuple(
                os.fsdecode(redact(os.fsencode(word), secrets)) for word in call.command
            )
            with self._lock:
                job = self._store.next_id()
                record = JobRecord(job, command, timestamp(), tag, stop_after)
                record = replace(record, time_left=call.timeout)
                self._store.write(record)
                self._follow(record, process)
        except BaseException:
            self._places.release()
            if process:
                process.kill()
            raise
        return job

    def resume(self, running: RunningMachine) -> None:
        """Follow the jobs that were running when the machine was suspended."""
        with self._lock:
            for record in self._store.all():
                if record.ending:
                    continue
                call = Call(record.command, timeout=record.time_left, tag=record.tag)
                if process := running.attach(call):
                    self._places.acquire(blocking=False)
                    self._follow(record, process)
                else:
                    self._write(replace(record, ending="crashed"))

    def kill(self, job: int, grace: float) -> None:
        with self._lock:
            found = self._running.get(job)
        if found:
            found.is_unwanted.set()
            found.process.send_signal(_TERMINATE)
            found.thread.join(grace)
            if found.thread.is_alive():
                found.process.send_signal(KILL)
                found.thread.join()

    def join(self, timeout: float) -> None:
        """Wait for the jobs' endings to be recorded, once their processes have gone."""
        deadline = time.monotonic() + timeout
        with self._lock:
            threads = [each.thread for each in self._running.values()]
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _follow(self, record: JobRecord, process: GuestProcess) -> None:
        self._lifetime.hold(stop_after=record.stop_after)
        is_unwanted = threading.Event()
        thread = threading.Thread(target=self._run, args=(record, process, is_unwanted))
        self._running[record.id] = _Running(process, thread, is_unwanted)
        thread.start()

    def _run(self, record: JobRecord, process: GuestProcess, is_unwanted: threading.Event) -> None:
        log = Log(self._store.folder_of(record.id), "output", self._logger.secrets)
        ending: Ending | None = None
        try:
            code = self._logger.copy(process, record.tag, log)
            ending = "killed" if is_unwanted.is_set() else "exited"
            if self._lifetime.is_shutting_down and not process.timed_out:
                ending = "stopped"
            record = replace(record, exit_code=code, timed_out=process.timed_out)
            self._on_end(Step(record.command, code))
        except Error:
            if not self._lifetime.is_suspended:
                ending = "stopped" if self._lifetime.is_shutting_down else "crashed"
            elif record.time_left is not None:
                spent = time.monotonic() - process.started_at
                record = replace(record, time_left=max(record.time_left - spent, 0))
        finally:
            log.close()
            with self._lock:
                self._write(replace(record, ending=ending, ended=ending and timestamp()))
                del self._running[record.id]
                self._store.prune()
            self._places.release()
            self._lifetime.leave()

    def _write(self, record: JobRecord) -> None:
        with suppress(OSError):  # a full disk must not stop a machine
            self._store.write(record)
