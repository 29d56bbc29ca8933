"""Takes the usual `exec` and `stop` straight to a running supervisor.

Importing click, msgspec and the API takes several times as long as these commands do. So this
module imports none of them, and leaves whatever it does not recognise to the whole command line.
"""

import json
import os
import select
import signal
import socket
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import smolpack
from smolpack.cli import streams
from smolpack.library.paths import ARCHIVE, DATABASE, SOCKET, SUSPENDED, Folder, default_home
from smolpack.support.processes import NO_SIGNAL, connect_to, hang_up, wide_pair

_BLOCK = 1 << 20
_DONE = b'{"type": "Done"}\n'

Request = dict[str, object]  # a message of machine/supervisor/messages.py


def run(arguments: list[str]) -> int | None:
    """Return the exit code, or None if the command has yet to be carried out."""
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    verb, *words = arguments
    try:
        name, request, interactive = parse_exec(words) if verb == "exec" else _parse_name(words)
    except ValueError:
        if verb == "stop" or not words or not _is_name(words[0]):
            return None
        verb, name, request, interactive = "start", words[0], {}, False  # it may need a spare
    try:
        return _carry_out(verb, name, request, interactive)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        from smolpack.cli.main import print_failed

        return print_failed(verb, error)


def parse_exec(words: list[str]) -> tuple[str, Request, bool]:
    """Return the name, the request, and whether to pass input. Raise ValueError for other flags."""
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
    if not command or "" in env or call.get("workdir") == "":
        raise ValueError
    request = {"type": "Run", "call": call, "stop_after": stop_after}
    return _parse_name(names)[0], request, interactive


def _parse_name(words: list[str]) -> tuple[str, Request, bool]:
    (name,) = words
    if not _is_name(name):
        raise ValueError
    return name, {"type": "Stop"}, False


def _is_name(word: str) -> bool:
    return word.isascii() and not word.startswith("-")


def _carry_out(verb: str, name: str, request: Request, interactive: bool) -> int | None:
    try:
        if (folder := _folder_of(name)) is None:
            return None
        connection = connect_to(folder / SOCKET)
    except (OSError, sqlite3.Error):
        return None
    if connection is None:
        if verb != "stop" and (os.cpu_count() or 1) > 1:
            from smolpack.machine.supervisor import spawning

            spawning.keep_spare(name, folder)  # its imports then run beside ours
        return None
    with connection, closing(_Supervisor(connection)) as supervisor:
        if verb == "exec":
            return _exec(supervisor, name, request, interactive)
        return _stop(supervisor, name, folder, request) if verb == "stop" else None


def _folder_of(name: str) -> Path | None:
    if not (database := default_home() / DATABASE).exists():
        return None
    with closing(sqlite3.connect(database)) as connection:
        row = connection.execute("SELECT folder FROM machines WHERE name = ?", [name]).fetchone()
    return database.parent / Folder.MACHINES / str(row[0]) if row else None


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

    def expect(self, kind: str) -> Request:
        line = self.next_line()
        if line.endswith(b"\n") and (answer := dict(json.loads(line)))["type"] == kind:
            return answer
        from smolpack.machine.supervisor import messages

        if line.endswith(b"\n"):
            messages.decode(line)  # which raises the supervisor's error
        raise messages.stopped_early()

    def close(self) -> None:
        hang_up(self._socket)  # which kills a command, and wakes a thread that is reading
        self._lines.close()


def _stop(supervisor: _Supervisor, name: str, folder: Path, request: Request) -> int | None:
    supervisor.send(request)
    if (answers := list(iter(supervisor.next_line, b""))) != [_DONE]:
        from smolpack.machine.supervisor import messages

        stopped = smolpack.Machine.get(name)._named("be stopped")
        stopped.check_stop(list(map(messages.decode, answers)))
    is_unfinished = (folder / SUSPENDED).exists() or (folder / ARCHIVE).exists()
    return None if is_unfinished else 0


def _exec(supervisor: _Supervisor, name: str, request: Request, interactive: bool) -> int | None:
    ours, theirs = zip(*(wide_pair() for _ in range(3)), strict=True)
    supervisor.send(request, theirs)
    for each in theirs:
        each.close()
    if b'"Accepted"' not in supervisor.next_line():  # it is stopping, so nothing has run
        for each in ours:
            each.close()
        return None
    supervisor.expect("Done")
    command = _Command(supervisor, ours)
    return streams.carry(command, lambda: smolpack.Machine.get(name), interactive=interactive)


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
        writers, outputs = {1: stdout, 2: stderr}, list(self._sockets[1:])
        while outputs:
            for output in select.select(outputs, [], [])[0]:
                data, stream = b"", self._sockets.index(output)
                with suppress(ConnectionError):
                    data = output.recv(_BLOCK)
                try:
                    if not data:
                        outputs.remove(output)
                    elif stream in writers:
                        writers[stream](data)
                except BrokenPipeError:
                    del writers[stream]
                    self._supervisor.send({"type": "CloseStream", "stream": stream})
        code = self._supervisor.expect("Exited")["code"]
        assert isinstance(code, int)
        return code

    def _feed(self, read: Callable[[int], bytes]) -> None:
        with suppress(OSError):
            while block := read(_BLOCK):
                self._sockets[0].sendall(block, NO_SIGNAL)
        hang_up(self._sockets[0], socket.SHUT_WR)
