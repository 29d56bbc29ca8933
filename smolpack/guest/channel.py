"""The connection to the guest's init, with hang detection. Everything received is untrusted."""

import itertools
import os
import select
import socket
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from smolpack.errors import GuestError, LaunchError
from smolpack.guest.protocol import (
    MAX_BLOCK,
    OUTPUT_WINDOW,
    Ask,
    Event,
    EventDecoder,
    Request,
    Told,
    encode_request,
)
from smolpack.guest.stream_disk import BULK, StreamDisk
from smolpack.support.processes import NO_SIGNAL, hang_up
from smolpack_registry.durable import sync_path

WrittenFiles = Callable[[], Iterable[Path]]

_HEARTBEAT_ID = 1
_HEARTBEATS = 4  # heartbeats per timeout; more would keep waking an idle machine
# One output window, plus what the two pipes can hold when the process exits.
_MAX_UNREAD = 4 * OUTPUT_WINDOW
_SMALLEST_KEPT = 1024  # smaller blocks are joined, since each has its own cost in memory


class Silence:
    """Measures how long the guest has been silent, in ticks, so that host sleep is not a hang."""

    def __init__(self, files: WrittenFiles) -> None:
        self.seconds = 0.0
        self._files = files
        self._stamps: dict[Path, int] = {}

    def exceeds(self, timeout: float, tick: float) -> bool:
        """Add a tick and check the timeout. A write to any of the files resets the count."""
        for path in self._files():
            with suppress(OSError):
                stamp = os.stat(path).st_mtime_ns
                if self._stamps.setdefault(path, stamp) != stamp:
                    self._stamps[path], self.seconds = stamp, 0
        before, self.seconds = self.seconds, self.seconds + tick
        if before < timeout / 2 <= self.seconds:
            # QEMU may be waiting for the host to flush these files. That time is not counted.
            for path in self._files():
                with suppress(OSError):
                    sync_path(path)
        return self.seconds >= timeout


class Inbox:
    """The output and exit status received for one process."""

    def __init__(self) -> None:
        self.output: dict[Told, list[bytes]] = {Told.STDOUT: [], Told.STDERR: []}
        self.unread = 0
        self.lane: int | None = None  # on the stream disk
        self.exit: Event | None = None


class Channel:
    """A thread-safe connection to init.

    `explain` turns the reason for a broken connection into the error to raise. The guest counts as
    hung after `timeout` seconds of silence, unless it is writing to the files in `disks`, or
    `is_excused` reports that it is waiting for the host.
    """

    def __init__(
        self,
        connection: socket.socket,
        timeout: float,
        explain: Callable[[str | None], LaunchError],
        disks: WrittenFiles = tuple,
        stream_disk: StreamDisk | None = None,
    ) -> None:
        self.timeout = timeout
        self.is_excused: Callable[[], bool] = lambda: False
        self.on_new_files: Callable[[bytes], None] = lambda _: None  # it must not block
        self._socket = connection
        self._explain, self._disks, self._stream_disk = explain, disks, stream_disk
        self._ids = itertools.count(_HEARTBEAT_ID + 1)
        self._sending = threading.RLock()
        self._changed = threading.Condition()
        self._replies: dict[int, Event | None] = {}
        self._inboxes: dict[int, Inbox] = {}
        self._broken = threading.Event()
        self._rescheduled = threading.Event()
        self._reason: str | None = None
        self._threads = [
            threading.Thread(target=job, daemon=True) for job in (self._listen, self._ping)
        ]
        for thread in self._threads:
            thread.start()

    def set_timeout(self, timeout: float) -> None:
        self.timeout = timeout
        self._rescheduled.set()

    def call(self, requests: Sequence[Request], inbox: Inbox | None = None) -> list[Event]:
        """Send the requests together and wait for the replies. `inbox` is for the last request."""
        with self._changed:
            ids = [next(self._ids) for _ in requests]
            message = b"".join(map(encode_request, requests, ids))
            self._replies.update(dict.fromkeys(ids))
            if inbox is not None:
                self._inboxes[ids[-1]] = inbox
        self._send(message)
        self._wait(lambda: all(self._replies[each] for each in ids))
        with self._changed:
            return [reply for each in ids if (reply := self._replies.pop(each))]

    def tell(self, request: Request) -> None:
        self._send(encode_request(request, 0))

    def give_input(self, process: int, data: bytes) -> bool:
        """Deliver at most LANE bytes to a process, and return whether it took them."""
        if self._stream_disk and len(data) >= BULK:
            with self._stream_disk.holding(data) as lane:
                if lane is not None:
                    request = Request(Ask.INPUT_FROM_DISK, (process, lane, len(data)))
                    return not self.call([request])[0].status
        blocks = (data[start : start + MAX_BLOCK] for start in range(0, len(data), MAX_BLOCK))
        requests = (Request(Ask.INPUT, (process,), (), block) for block in blocks)
        return not any(self.call([request])[0].status for request in requests)

    def take_output(self, process: int, inbox: Inbox) -> tuple[bytes, bytes]:
        """Wait for stdout or stderr. Both are empty once the process has exited and is drained."""
        self._wait(lambda: inbox.exit is not None or inbox.unread > 0)
        with self._changed:
            stdout, stderr = map(b"".join, inbox.output.values())
            for blocks in inbox.output.values():
                blocks.clear()
            size, inbox.unread, lane = inbox.unread, 0, None
            if self._stream_disk and size >= BULK and inbox.lane is None and inbox.exit is None:
                lane = inbox.lane = self._stream_disk.take_lane()
        if lane is not None:
            self.tell(Request(Ask.OUTPUT_TO_DISK, (process, lane)))
        if inbox.exit is None:
            self.tell(Request(Ask.CONSUMED, (process, size)))
        return stdout, stderr

    def exclusive(self) -> AbstractContextManager[object]:
        """Return a context manager that blocks other threads' requests."""
        return self._sending

    def is_broken(self) -> bool:
        return self._broken.is_set()

    def await_an_exit(self, timeout: float) -> bool:
        """Wait for any command to exit, and return whether any was running."""
        with self._changed:
            count = len(self._inboxes)
            self._changed.wait_for(lambda: len(self._inboxes) < count, timeout)
            return count > 0

    def await_end(self) -> LaunchError:
        """Wait until the channel breaks, and return the error that explains why."""
        self._broken.wait()
        return self._explain(self._reason)

    def fail(self, reason: str) -> None:
        """End the machine, because something that it depends on has failed."""
        self._break(reason)

    def close(self) -> None:
        self._break("the machine was stopped")
        for thread in self._threads:
            thread.join()
        self._socket.close()

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: ready() or self._broken.is_set())
            if ready():
                return
        raise self._explain(self._reason)

    def _send(self, message: bytes) -> None:
        # If the socket is broken, the listener thread notices and wakes the waiting threads.
        with self._sending, suppress(OSError):
            self._socket.sendall(message, NO_SIGNAL)

    def _break(self, reason: str | None) -> None:
        with self._changed:
            if not self._broken.is_set():
                self._reason = reason
                self._broken.set()
                self._rescheduled.set()
                self._changed.notify_all()
        hang_up(self._socket)

    def _ping(self) -> None:
        while True:
            self._rescheduled.wait(self.timeout / _HEARTBEATS)
            self._rescheduled.clear()
            if self._broken.is_set():
                return
            self._send(encode_request(Request(Ask.PING), _HEARTBEAT_ID))

    def _listen(self) -> None:
        decoder = EventDecoder()
        silence = Silence(self._disks)
        try:
            while True:
                tick = self.timeout / _HEARTBEATS / 2
                if not wait_readable([self._socket.fileno()], tick):
                    if self.is_excused():
                        silence.seconds = 0
                    elif silence.exceeds(self.timeout, tick):
                        raise GuestError(f"the guest has hung: no answer for {self.timeout:.0f} s")
                    continue
                data = self._socket.recv(2 * MAX_BLOCK)
                if not data:
                    break
                with self._changed:
                    for event in decoder.feed(data):
                        silence.seconds = 0
                        self._deliver(event)
                    self._changed.notify_all()
        except GuestError as error:
            self._break(error.message)
        except OSError:
            pass
        self._break(None)

    def _deliver(self, event: Event) -> None:
        inbox = self._inboxes.get(event.id)
        if event.kind == Told.REPLY and event.id in self._replies:
            self._replies[event.id] = event
            if event.status:
                self._inboxes.pop(event.id, None)
        elif event.kind == Told.EXITED and inbox:
            self._inboxes.pop(event.id).exit = event
            if self._stream_disk and inbox.lane is not None:
                self._stream_disk.give_back(inbox.lane)
        elif inbox and event.kind in inbox.output:
            data = event.data
            if self._stream_disk and event.status:
                data = self._stream_disk.output_of(event, inbox.lane)
            blocks = inbox.output[event.kind]
            if blocks and len(blocks[-1]) < _SMALLEST_KEPT:
                blocks[-1] += data
            else:
                blocks.append(data)
            inbox.unread += len(data)
            if inbox.unread > _MAX_UNREAD:
                raise GuestError("the guest sent more output than flow control allows")
        elif event.kind == Told.APPEARED:
            self.on_new_files(event.data)
        elif event.id != _HEARTBEAT_ID:
            raise GuestError("the guest sent an unexpected message")


def wait_readable(descriptors: Sequence[int], timeout: float | None) -> list[int]:
    poll = select.poll()  # select() cannot handle descriptors above 1023
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(None if timeout is None else timeout * 1000)]
