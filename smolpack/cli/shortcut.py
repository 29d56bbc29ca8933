"""Takes the usual `start`, `exec` and `stop` straight to a supervisor.

Importing click, msgspec and the API takes several times as long as these commands do. So this
module imports none of them, nor typing or pathlib. It leaves whatever it does not recognise to the
whole command line.
"""

import itertools
import json
import os
import selectors
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress

import smolpack
from smolpack.cli import streams
from smolpack.library.lookup import look_up
from smolpack.library.paths import ARCHIVE, SOCKET, SUSPENDED
from smolpack.support.processes import NO_SIGNAL, connect_to, hang_up, wide_pair

TYPE_CHECKING = False
if TYPE_CHECKING:
    from smolpack.machine.supervisor.client import NamedMachine
    from smolpack.machine.supervisor.messages import Message

_BLOCK = 1 << 20
_DONE = b'{"type": "Done"}\n'

Request = dict[str, object]  # a message of machine/supervisor/messages.py


class Order:
    def __init__(self, name: str, request: Request | None, *, interactive: bool = False) -> None:
        """`request` is None if the whole command line must read the flags."""
        self.name, self.request, self.interactive = name, request, interactive


def run(arguments: list[str]) -> int | None:
    """Return the exit code, or None if the command has yet to be carried out."""
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    verb, *words = arguments
    order = Order(words[0] if words else "", None)
    if verb == "exec":
        with suppress(ValueError):
            order = parse_exec(words)
    elif len(words) == 1:
        order = Order(words[0], {"type": verb.title()})
    try:
        return _carry_out(verb, order)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        from smolpack.cli.main import print_failed

        return print_failed(verb, error)


def parse_exec(words: list[str]) -> Order:
    """Read the words after `exec`. Raise ValueError for a flag that is not one of the usual."""
    split = words.index("--")
    flags, command, names = iter(words[:split]), words[split + 1 :], []
    env: dict[str, str] = {}
    call: Request = {"command": command, "env": env}
    interactive = stop_after = False
    for flag in flags:
        if flag in ("-i", "--interactive"):
            interactive = True
        elif flag == "--stop-after":
            stop_after = True
        elif flag in ("-w", "--workdir"):
            call["workdir"] = next(flags, "")
        elif flag in ("-e", "--env"):
            key, value = next(flags, "").split("=", 1)
            env[key] = value
        else:
            names.append(flag)
    (name,) = names
    if not command or "" in env or call.get("workdir") == "" or name.startswith("-"):
        raise ValueError
    return Order(
        name, {"type": "Run", "call": call, "stop_after": stop_after}, interactive=interactive
    )


def _carry_out(verb: str, order: Order) -> int | None:
    try:
        folder, record = look_up(order.name)
        connection = connect_to(f"{folder}/{SOCKET}")
    except (OSError, LookupError):
        return None
    with ExitStack() as stack:
        starter = None
        if connection is None and verb != "stop" and (started := _start(order, folder, record)):
            starter = stack.enter_context(closing(_Supervisor(started)))
            connection = connect_to(f"{folder}/{SOCKET}")
        if connection is None:
            return None
        supervisor = stack.enter_context(closing(_Supervisor(connection)))
        if order.request is None or (verb == "stop" and os.path.exists(f"{folder}/{ARCHIVE}")):
            return None  # such a stop also waits for the last push
        pairs = [wide_pair() for _ in range(3 if verb == "exec" else 0)]
        ours = [stack.enter_context(pair[0]) for pair in pairs]
        supervisor.send(order.request, [pair[1] for pair in pairs])
        for pair in pairs:
            pair[1].close()
        if verb == "stop":
            return _stop(supervisor, order, folder)
        if starter:
            _follow_start(starter, order.name)
        if supervisor.receive() is None:  # it is stopping, so nothing has run
            return None
        return _exec(supervisor, ours, order) if verb == "exec" else 0


def _start(order: Order, folder: str, record: bytes) -> socket.socket | None:
    from smolpack.machine.supervisor import spawning

    with suppress(OSError, LookupError, ValueError, TypeError, AttributeError):  # a damaged record
        if order.request and spawning.is_plain(record, folder):
            return spawning.start_unaided(order.name, folder)
        if (os.cpu_count() or 1) > 1:
            spawning.keep_spare(order.name, folder)  # its imports then run beside ours
    return None


class _Supervisor:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._lines = connection, connection.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Request, attach: Sequence[socket.socket] = ()) -> None:
        with self._sending, suppress(OSError):
            if attach:
                socket.send_fds(self._socket, [b" "], [each.fileno() for each in attach])
            self._socket.sendall(json.dumps(message).encode() + b"\n", NO_SIGNAL)

    def next_line(self) -> bytes:
        with suppress(ConnectionError):
            return self._lines.readline()
        return b""

    def receive(self) -> Request | None:
        """Return the next message, or None at the end. Raise the error in a Failed message."""
        if not (line := self.next_line()).endswith(b"\n"):
            return None
        if (answer := dict(json.loads(line)))["type"] == "Failed":
            from smolpack.machine.supervisor.messages import decode

            decode(line)
        return answer

    def answer(self) -> Request:
        if (answer := self.receive()) is None:
            from smolpack.machine.supervisor.messages import stopped_early

            raise stopped_early()
        return answer

    def messages(self, first: bytes) -> "Iterator[Message]":
        """Decode a line and the rest, when something needs the code that is slow to import."""
        from smolpack.machine.supervisor.messages import decode

        lines = itertools.chain([first], iter(self.next_line, b""))
        return (decode(line) for line in lines if line.endswith(b"\n"))

    def close(self) -> None:
        hang_up(self._socket)  # which kills a command, and wakes a thread that is reading
        self._lines.close()
        self._socket.close()


def _named(name: str) -> "NamedMachine":
    return smolpack.Machine.get(name)._named("be started or stopped")


def _follow_start(starter: _Supervisor, name: str) -> None:
    starter.send({"type": "Begin", "credentials": {}})
    if (line := starter.next_line()) != _DONE:
        from smolpack.cli.output import TerminalReporter

        try:
            with smolpack.reporting(reporter := TerminalReporter()):
                _named(name).follow_start(starter.messages(line))
        except smolpack.Error:
            reporter.end_line()
            raise


def _stop(supervisor: _Supervisor, order: Order, folder: str) -> int | None:
    if (line := supervisor.next_line()) != _DONE:
        _named(order.name).check_stop(list(supervisor.messages(line)))
    supervisor.next_line()  # which ends when the supervisor has exited
    return None if os.path.exists(f"{folder}/{SUSPENDED}") else 0


def _exec(supervisor: _Supervisor, sockets: Sequence[socket.socket], order: Order) -> int:
    supervisor.answer()  # the command has started
    command, name = _Command(supervisor, sockets), order.name
    return streams.carry(command, lambda: smolpack.Machine.get(name), interactive=order.interactive)


class _Command:
    """The part of `RemoteProcess` that a command with no terminal needs."""

    def __init__(self, supervisor: _Supervisor, sockets: Sequence[socket.socket]) -> None:
        self._supervisor, self._sockets = supervisor, sockets

    def send_signal(self, number: int) -> None:
        self._supervisor.send({"type": "Signal", "number": number})

    def communicate(
        self, stdin: Callable[[int], bytes] | None, stdout: streams.Write, stderr: streams.Write
    ) -> int:
        if stdin is None:
            self._supervisor.send({"type": "CloseStream", "stream": 0})
        else:
            threading.Thread(target=self._feed, args=(stdin,), daemon=True).start()
        writers = {1: stdout, 2: stderr}
        with selectors.PollSelector() as selector:
            for stream in writers:
                selector.register(self._sockets[stream], selectors.EVENT_READ, stream)
            while selector.get_map():
                for key, _ in selector.select():
                    data, stream = b"", key.data
                    with suppress(ConnectionError):
                        data = self._sockets[stream].recv(_BLOCK)
                    try:
                        if not data:
                            selector.unregister(key.fileobj)
                        elif stream in writers:
                            writers[stream](data)
                    except BrokenPipeError:
                        del writers[stream]
                        self._supervisor.send({"type": "CloseStream", "stream": stream})
        code = self._supervisor.answer()["code"]
        assert isinstance(code, int)
        return code

    def _feed(self, read: Callable[[int], bytes]) -> None:
        with suppress(OSError):
            while block := read(_BLOCK):
                self._sockets[0].sendall(block, NO_SIGNAL)
        hang_up(self._sockets[0], socket.SHUT_WR)
