"""Decides when a named machine stops, by tracking its clients and its idle time."""

import threading
import time
from collections.abc import Callable

from smolpack.errors import Error
from smolpack.machine.running import RunningMachine
from smolpack.support.threads import Cancellation


class Lifetime:
    def __init__(self) -> None:
        self.ending: str | None = None  # the reason
        self.grace: float | None = None
        self.has_been_up = self.is_suspended = False
        self.starting = Cancellation()
        self.last_used = time.monotonic()
        self._changed = threading.Condition()
        self._running: RunningMachine | None = None
        self._calls = 0
        self._when_unused: str | None = None
        self._is_over = False
        self._failure: Error | None = None

    @property
    def is_shutting_down(self) -> bool:
        return self.ending not in (None, "crashed") and not self.is_suspended

    def offer(self, running: RunningMachine | None) -> None:
        """Make the machine available to calls. Pass None to hold new calls for a while."""
        with self._changed:
            self._running, self.last_used = running, time.monotonic()
            self.has_been_up = True
            self._changed.notify_all()

    def enter(self, *, stop_after: bool = False) -> RunningMachine | None:
        """Wait for the machine, and keep it up until `leave`. Return None if it is stopping."""
        with self._changed:
            if self.ending is None:
                self.hold(stop_after=stop_after)
                self._changed.wait_for(lambda: self._is_up() or self.ending)
                if self.ending is None:
                    return self._running
                self._calls -= 1
                self._changed.wait_for(lambda: self.has_been_up or self._is_over)
                if not self.has_been_up:
                    self.await_over()  # raise the failed start's error instead of retrying
            return None

    def hold(self, *, stop_after: bool) -> None:
        """Keep the machine up until `leave`, without waiting for it."""
        with self._changed:
            self._calls += 1
            if stop_after:
                self._when_unused = "stop-after"

    def leave(self, *, was_use: bool = True) -> bool:
        """End a call, and return whether the machine stops as a result."""
        with self._changed:
            self._calls -= 1
            if was_use:
                self.last_used = time.monotonic()
            self._changed.notify_all()
            return self._end_if_unused()

    def end_when_unused(self, reason: str) -> None:
        with self._changed:
            self._when_unused = reason
            self._end_if_unused()

    def stay_up(self) -> None:
        with self._changed:
            if self._when_unused == "stop-after":
                self._when_unused = None

    def withdraw_if_unused_for(self, seconds: float) -> bool:
        """Hold new calls if there has been none for that long, and return whether there has not."""
        with self._changed:
            if self._calls or time.monotonic() - self.last_used < seconds:
                return False
            self._running = None
            return True

    def end(self, reason: str, grace: float | None = None) -> None:
        with self._changed:
            self.ending = self.ending or reason
            if grace is not None:  # a later stop can shorten the grace period
                self.grace = grace if self.grace is None else min(grace, self.grace)
            self._changed.notify_all()
            is_starting = self._running is None
        if is_starting:
            self.starting.cancel()

    def poke(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], object], timeout: float | None) -> None:
        """Wait for `condition`, which is checked again after each state change and each `poke`."""
        with self._changed:
            self._changed.wait_for(condition, timeout)

    def finish(self, failure: Error | None) -> None:
        with self._changed:
            self.end("failed")
            self._is_over, self._failure = True, failure
            self._changed.notify_all()

    def await_over(self) -> None:
        """Wait until the machine has stopped. Raise if it did not stop cleanly."""
        self.wait_for(lambda: self._is_over, None)
        if self._failure:
            raise self._failure

    def _is_up(self) -> bool:
        return self._running is not None and self._running.is_running()

    def _end_if_unused(self) -> bool:
        if self._calls or self._when_unused is None or self.ending:
            return False
        self.end(self._when_unused)
        return True
