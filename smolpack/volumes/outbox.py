"""What the server sends to the relay: replies at once, and tasks one batch at a time.

A task may block in the guest until some request is answered. So the relay does tasks in a thread of
their own, and gets a new batch only when it has done the last, which keeps its reader free.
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


class Outbox:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self._buffer = bytearray()
        self._queue: deque[bytes | Callback] = deque()
        self._awaiting: list[Callback] | None = None  # set while the relay has a batch
        self._on_paused: Callback | None = None
        self.relay_is_paused = False

    def send(self, message: bytes, slot: int = 0) -> None:
        """Send a message that cannot block in the guest."""
        self._buffer += protocol.message_frame(message, slot)
        if len(self._buffer) > _BUFFERED:
            self._write_buffer()

    def notify(self, message: bytes) -> None:
        """Send a message after the tasks that are queued."""
        self.do(Task.NOTIFY, message)

    def do(self, kind: Task, data: bytes = b"") -> None:
        self._add(protocol.task(kind, data))

    def then(self, callback: Callback) -> None:
        """Call back once the relay has done the tasks that are queued."""
        self._add(callback)

    def _add(self, work: bytes | Callback) -> None:
        if len(self._queue) >= _MAX_TASKS:
            raise GuestError("the guest has stopped taking news of its volumes")
        self._queue.append(work)

    def batch_done(self) -> None:
        callbacks, self._awaiting = self._awaiting, None
        for callback in callbacks or ():
            callback()

    def flush(self, when_idle: Callable[[], bytes]) -> None:
        """Write what can be sent now. `when_idle` supplies a task if there is no other."""
        if self._awaiting is None and not self.relay_is_paused:
            while self._queue and not isinstance(first := self._queue[0], bytes):
                self._queue.popleft()
                first()
            batch, callbacks = bytearray(), []
            while self._queue and len(batch) < protocol.MAX_BATCH:
                if isinstance(work := self._queue.popleft(), bytes):
                    batch += work
                else:
                    callbacks.append(work)
            if not (batch or self.is_pausing):
                batch += when_idle()
            if batch:
                self._send_batch(bytes(batch), callbacks)
            elif self._on_paused:
                self.relay_is_paused = True
                self._send_batch(protocol.task(Task.PAUSE), [self._confirm_pause])
        self._write_buffer()

    @property
    def is_busy(self) -> bool:
        return bool(self._queue) or self._awaiting is not None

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
        if self._queue:  # the last requests made more tasks, which a paused relay may never finish
            self._release_relay()
        elif self._on_paused:
            # The relay reads in order, so its answer shows that it has had every reply.
            self._send_batch(protocol.task(Task.NOTIFY), [self._on_paused])

    def _release_relay(self) -> None:
        if self.relay_is_paused:
            self.relay_is_paused = False
            self._queue.appendleft(protocol.task(Task.CONTINUE))

    def _send_batch(self, tasks: bytes, callbacks: list[Callback]) -> None:
        self._awaiting = callbacks
        self._buffer += protocol.tasks_frame(tasks)

    def _write_buffer(self) -> None:
        if self._buffer:
            self._write(bytes(self._buffer))
            self._buffer.clear()
