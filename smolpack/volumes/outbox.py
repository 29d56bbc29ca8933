"""What the server sends to the relay: replies at once, and tasks one batch at a time.

A task may block in the guest until some request is answered. So the relay does tasks in other
threads than its reader, and each of them gets a new batch only when it has done the last.
"""

from collections import deque
from collections.abc import Callable

from smolpack.errors import GuestError
from smolpack.limits import KIB, MAX_VOLUME_NODES
from smolpack.volumes import protocol
from smolpack.volumes.protocol import Task

Callback = Callable[[], None]

_BUFFERED = 256 * KIB
_MAX_TASKS = 8 * MAX_VOLUME_NODES  # a few for each node, if everything has changed


class Lane:
    """The tasks for one of the relay's threads, in order."""

    def __init__(self) -> None:
        self.queue: deque[bytes | Callback] = deque()
        self.awaiting: list[Callback] | None = None  # set while the relay has a batch

    @property
    def is_busy(self) -> bool:
        return bool(self.queue) or self.awaiting is not None

    def notify(self, message: bytes) -> None:
        """Send a message after the tasks that are queued."""
        self.do(Task.NOTIFY, message)

    def do(self, kind: Task, data: bytes = b"") -> None:
        self._add(protocol.task(kind, data))

    def then(self, callback: Callback) -> None:
        """Call back once the relay has done the tasks that are queued."""
        self._add(callback)

    def batch_done(self) -> None:
        callbacks, self.awaiting = self.awaiting, None
        for callback in callbacks or ():
            callback()

    def take_batch(self) -> tuple[bytes, list[Callback]]:
        while self.queue and not isinstance(first := self.queue[0], bytes):
            self.queue.popleft()
            first()
        batch, callbacks = bytearray(), []
        while self.queue and len(batch) < protocol.MAX_BATCH:
            if isinstance(work := self.queue.popleft(), bytes):
                batch += work
            else:
                callbacks.append(work)
        return bytes(batch), callbacks

    def _add(self, work: bytes | Callback) -> None:
        if len(self.queue) >= _MAX_TASKS:
            raise GuestError("the guest has stopped taking news of its volumes")
        self.queue.append(work)


class Outbox(Lane):
    """The main lane, and the replies.

    A task in the main lane may wait for the lock that a writer holds on its file. So what a write
    itself waits for goes in a second lane, `for_writes`.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        super().__init__()
        self.for_writes = Lane()
        self.lanes = self, self.for_writes
        self._write = write
        self._buffer = bytearray()
        self._on_paused: Callback | None = None
        self.relay_is_paused = False

    def send(self, message: bytes, slot: int = 0) -> None:
        """Send a message that cannot block in the guest."""
        self._buffer += protocol.message_frame(message, slot)
        if len(self._buffer) > _BUFFERED:
            self._write_buffer()

    def flush(self, when_idle: Callable[[], bytes]) -> None:
        """Write what can be sent now. `when_idle` supplies a task if there is no other."""
        for lane in () if self.relay_is_paused else self.lanes:
            if lane.awaiting is None:
                self._send_batch(lane, *lane.take_batch())
        if not (self.is_busy or self.relay_is_paused):
            if not self._on_paused:
                self._send_batch(self, when_idle(), [])
            elif not self.for_writes.is_busy:
                self.relay_is_paused = True
                self._send_batch(self, protocol.task(Task.PAUSE), [self._confirm_pause])
        self._write_buffer()

    @property
    def is_pausing(self) -> bool:
        return self._on_paused is not None

    def pause(self, on_paused: Callback) -> None:
        """Stop the relay, and call back when nothing is in transit in either direction."""
        self._on_paused = on_paused

    def resume(self) -> None:
        self._on_paused = None
        self._release_relay()

    def _confirm_pause(self) -> None:
        if any(each.is_busy for each in self.lanes):
            self._release_relay()  # the last requests made tasks that a paused relay may not finish
        elif self._on_paused:
            # The relay reads in order, so its answer shows that it has had every reply.
            self._send_batch(self, protocol.task(Task.NOTIFY), [self._on_paused])

    def _release_relay(self) -> None:
        if self.relay_is_paused:
            self.relay_is_paused = False
            self.queue.appendleft(protocol.task(Task.CONTINUE))

    def _send_batch(self, lane: Lane, tasks: bytes, callbacks: list[Callback]) -> None:
        if tasks:
            lane.awaiting = callbacks
            self._buffer += protocol.tasks_frame(tasks, self.lanes.index(lane))

    def _write_buffer(self) -> None:
        if self._buffer:
            self._write(bytes(self._buffer))
            self._buffer.clear()
