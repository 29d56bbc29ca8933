"""Runs a command in a named machine: the client's process object, and the supervisor's relay."""

import socket
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from smolpack.errors import Error
from smolpack.guest.channel import wait_readable
from smolpack.guest.process import MAX_INPUT, STDERR, STDIN, STDOUT, Call, Process
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.machine.supervisor import messages
from smolpack.machine.supervisor.messages import Connection
from smolpack.support.processes import NO_SIGNAL, hang_up

# Closing a command's connection kills it, so garbage collection must not close one that is running.
_unfinished: set["RemoteProcess"] = set()


class _Link:
    """A command's sockets. Each stream has its own, so that a full stream cannot delay a signal.

    The sockets close when the last reference to this object is dropped. If they closed sooner, a
    descriptor could be reused just before another thread uses it.
    """

    def __init__(self, connection: Connection, streams: Sequence[socket.socket]) -> None:
        self.connection, self.streams = connection, streams
        connection.attached += streams
        weakref.finalize(self, connection.close).atexit = False

    def answer(self) -> messages.Message:
        if answer := self.connection.receive():
            return answer
        raise messages.stopped_early()


class RemoteProcess(Process):
    """A command run through a supervisor. It releases its sockets when the command ends."""

    def __init__(
        self, call: Call, connection: Connection, streams: Sequence[socket.socket]
    ) -> None:
        link = _Link(connection, streams)
        started = link.answer()
        super().__init__(call, started.pid if isinstance(started, messages.Done) else None)
        self._link: _Link | None = link
        self._open = {streams[each].fileno(): each for each in (STDOUT, STDERR)}
        _unfinished.add(self)

    def send_signal(self, number: int) -> None:
        self._send(messages.Signal(number))

    def resize(self, rows: int, columns: int) -> None:
        self._send(messages.Resize(rows, columns))

    def close_stream(self, stream: int) -> None:
        self._send(messages.CloseStream(stream))

    def close_stdin(self) -> None:
        if link := self._link:
            hang_up(link.streams[STDIN], socket.SHUT_WR)

    def kill(self) -> None:
        super().kill()
        _unfinished.discard(self)

    def _abandon(self) -> None:
        _unfinished.discard(self)
        if link := self._link:
            for each in (link.connection.socket, *link.streams):
                hang_up(each)

    def _send(self, message: messages.Message) -> None:
        if link := self._link:
            link.connection.send(message)

    def _give(self, block: bytes) -> None:
        if link := self._link:
            with suppress(ConnectionError):
                link.streams[STDIN].sendall(block, NO_SIGNAL)
                return
        raise BrokenPipeError("the command takes no more input")

    def _take(self) -> tuple[bytes, bytes] | int:
        link = self._link
        assert link is not None
        while self._open:
            output = {STDOUT: b"", STDERR: b""}
            for descriptor in wait_readable(list(self._open), None):
                stream = self._open[descriptor]
                with suppress(ConnectionError):
                    output[stream] = link.streams[stream].recv(8 * MAX_BLOCK)
                if not output[stream]:
                    del self._open[descriptor]
            if any(output.values()):
                return output[STDOUT], output[STDERR]
        self.ended_at = time.monotonic()  # the answer may wait for the machine to stop
        _unfinished.discard(self)
        ending = link.answer()
        assert isinstance(ending, messages.Exited)
        self.timed_out, self._link = ending.timed_out, None
        return ending.code


def relay(
    process: Process, connection: Connection, *, outlives_client: bool = False
) -> messages.Exited:
    """Connect `process` to a client's RemoteProcess until the command ends."""
    stdin, stdout, stderr = connection.attached

    def feed() -> None:
        with suppress(Error, OSError):
            while block := stdin.recv(MAX_INPUT):
                process.write(block)
        hang_up(stdin)
        process.close_stdin()

    def obey() -> None:
        with suppress(Error, OSError), nullcontext() if outlives_client else process:
            for message in connection:
                match message:
                    case messages.Signal(number):
                        process.send_signal(number)
                    case messages.Resize(rows, columns):
                        process.resize(rows, columns)
                    case messages.CloseStream(stream):
                        process.close_stream(stream)

    connection.send(messages.Done(pid=process._pid))
    for job in (feed, obey):
        threading.Thread(target=job, daemon=True).start()
    try:
        for stream, data in process:
            with suppress(OSError):  # the client has gone
                (stdout if stream == "stdout" else stderr).sendall(data)
        return messages.Exited(process.wait(), process.timed_out)
    finally:
        for each in connection.attached:
            hang_up(each)
