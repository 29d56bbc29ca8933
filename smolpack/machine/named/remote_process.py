"""A command in a named machine: the client's end, and the supervisor's."""

import socket
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress

from smolpack.errors import Error, LaunchError
from smolpack.launcher.channel import wait_readable
from smolpack.launcher.protocol import MAX_BLOCK
from smolpack.machine.named import messages
from smolpack.machine.named.messages import Connection
from smolpack.machine.process import STDERR, STDIN, STDOUT, Call, Process
from smolpack.support.sockets import NO_SIGNAL, hang_up

# A command is killed when its connection closes, which must not depend on the collector.
_unfinished: set["RemoteProcess"] = set()


class RemoteProcess(Process):
    """Each stream has a socket of its own, so that a full one holds up no signal."""

    def __init__(
        self, call: Call, connection: Connection, streams: Sequence[socket.socket]
    ) -> None:
        self._connection, self._streams = connection, streams
        self._open = {streams[each].fileno(): each for each in (STDOUT, STDERR)}
        self._answer()
        super().__init__(call)
        connection.attached += streams
        weakref.finalize(self, connection.close).atexit = False
        _unfinished.add(self)

    def send_signal(self, number: int) -> None:
        self._connection.send(messages.Signal(number))

    def resize(self, rows: int, columns: int) -> None:
        self._connection.send(messages.Resize(rows, columns))

    def close_stream(self, stream: int) -> None:
        self._connection.send(messages.CloseStream(stream))

    def close_stdin(self) -> None:
        hang_up(self._streams[STDIN], socket.SHUT_WR)

    def kill(self) -> None:
        super().kill()
        _unfinished.discard(self)

    def _give(self, block: bytes) -> None:
        try:
            self._streams[STDIN].sendall(block, NO_SIGNAL)
        except ConnectionError:
            raise BrokenPipeError("the command takes no more input") from None

    def _take(self) -> tuple[bytes, bytes] | int:
        while self._open:
            output = {STDOUT: b"", STDERR: b""}
            for descriptor in wait_readable(list(self._open), None):
                stream = self._open[descriptor]
                with suppress(ConnectionError):
                    output[stream] = self._streams[stream].recv(8 * MAX_BLOCK)
                if not output[stream]:
                    del self._open[descriptor]
            if any(output.values()):
                return output[STDOUT], output[STDERR]
        self.ended_at = time.monotonic()  # the answer may wait for the machine to stop
        _unfinished.discard(self)
        ending = self._answer()
        assert isinstance(ending, messages.Exited)
        self.timed_out = ending.timed_out
        return ending.code

    def _answer(self) -> messages.Message:
        if answer := self._connection.receive():
            return answer
        raise LaunchError("the machine stopped before the command had ended")


def relay(process: Process, connection: Connection) -> messages.Exited:
    """Serves a RemoteProcess until the command ends."""
    stdin, stdout, stderr = connection.attached

    def feed() -> None:
        with suppress(Error, OSError):
            while block := stdin.recv(MAX_BLOCK):
                process.write(block)
        hang_up(stdin)
        process.close_stdin()

    def obey() -> None:
        with suppress(Error, OSError), process:
            for message in connection:
                match message:
                    case messages.Signal(number):
                        process.send_signal(number)
                    case messages.Resize(rows, columns):
                        process.resize(rows, columns)
                    case messages.CloseStream(stream):
                        process.close_stream(stream)

    connection.send(messages.Done())
    for job in (feed, obey):
        threading.Thread(target=job, daemon=True).start()
    try:
        for stream, data in process:
            with suppress(OSError):  # the client has gone, and `obey` is killing the command
                (stdout if stream == "stdout" else stderr).sendall(data)
        return messages.Exited(process.wait(), process.timed_out)
    finally:
        for each in connection.attached:
            hang_up(each)
