"""Refused traffic, and a rate limit for its log, so that a guest cannot flood it."""

import time
from collections.abc import Callable

BURST = 100
SECONDS_A_LINE = 10  # once the burst is spent; at most about 3 MB a day
REPEAT_AFTER = 60


class RefusedError(Exception):
    """An intercepted connection or request cannot go on. The guest and the log see the reason."""

    def __init__(self, reason: str, status: int = 403) -> None:
        super().__init__(reason)
        self.reason, self.status = reason, status


class RefusalLog:
    def __init__(
        self, write: Callable[[str], None], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._write, self._clock = write, clock
        self._allowance, self._counted_at = float(BURST), clock()
        self._written_at: dict[str, float] = {}
        self._is_flooded = False

    def add(self, line: str) -> None:
        now = self._clock()
        if line in self._written_at and now - self._written_at[line] < REPEAT_AFTER:
            return
        earned = (now - self._counted_at) / SECONDS_A_LINE
        self._allowance, self._counted_at = min(self._allowance + earned, BURST), now
        if self._allowance < 1:
            if not self._is_flooded:
                self._is_flooded = True
                self._write("too many refusals: some will not be logged from now on")
            return
        if self._allowance == BURST:
            self._is_flooded = False
        self._allowance -= 1
        recent = {each: at for each, at in self._written_at.items() if now - at < REPEAT_AFTER}
        self._written_at = {**recent, line: now}
        self._write(line)

    def forget(self) -> None:
        """Reset duplicate suppression, since a repeated refusal matters under new rules."""
        self._written_at.clear()
