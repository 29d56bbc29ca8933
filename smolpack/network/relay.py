"""The thread that relays one QEMU's frames through the packet filter.

QEMU has no other path from the guest to the outside, so if this thread stops, nothing passes.
"""

import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from smolpack.network import dns
from smolpack.network.gate import Gate
from smolpack.network.host import Resolver
from smolpack.network.rules import Done, Rules
from smolpack.network.stream import FrameStream

_READ_SIZE = 256 << 10


class Relay:
    """The relay thread, which owns both sockets. `lock` guards `gate`, and the shared `rules`."""

    def __init__(
        self,
        guest: socket.socket,
        outside: socket.socket,
        rules: Rules,
        listen: Callable[[], int],
        lock: threading.RLock,
    ) -> None:
        self._lock, self._resolver = lock, Resolver()
        self._guest, self._outside = guest, outside
        self._streams = {guest: FrameStream(), outside: FrameStream()}
        self.gate = Gate(
            rules, self._streams[guest].send, self._streams[outside].send, self.look_up, listen
        )
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._sockets = (guest, outside, self._wakeup, self._wakeup_writer)
        for each in self._sockets:
            each.setblocking(False)
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="network", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._is_closing

    @contextmanager
    def changing(self) -> Iterator[Gate]:
        """Let another thread use the gate, and then send the frames that this has queued."""
        with self._lock:
            yield self.gate
            with suppress(OSError):  # a wake-up is already pending, or the relay has stopped
                self._wakeup_writer.send(b"!")

    def close(self) -> None:
        with self.changing():
            self._is_closing = True
        # A finalizer can run in any thread, including the relay's own.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def look_up(self, name: str, kind: int, done: Done) -> None:
        def deliver(found: dns.Found | None) -> None:
            with self.changing():
                if not self._is_closing:
                    done(found)

        self._resolver.look_up(name, kind, deliver)

    def _run(self) -> None:
        try:
            with suppress(ConnectionError, ValueError):
                self._carry()
        finally:
            with self._lock:
                self._is_closing = True
                for each in self._sockets:
                    each.close()

    def _carry(self) -> None:
        receivers = {self._guest: self.gate.from_guest, self._outside: self.gate.from_outside}
        poll = select.poll()
        for each in (*receivers, self._wakeup):
            poll.register(each, select.POLLIN)
        while not self._is_closing:
            readable = {fd for fd, events in poll.poll() if events != select.POLLOUT}
            if self._wakeup.fileno() in readable:
                self._wakeup.recv(_READ_SIZE)
            with self._lock:
                for side, receive in receivers.items():
                    if side.fileno() in readable:
                        data = side.recv(_READ_SIZE)
                        if not data:
                            return
                        for frame in self._streams[side].receive(data):
                            receive(frame)
                for side, stream in self._streams.items():
                    if stream.unsent:
                        with suppress(BlockingIOError):
                            del stream.unsent[: side.send(stream.unsent)]
                    poll.modify(side, select.POLLIN | (select.POLLOUT if stream.unsent else 0))
