"""Serves one SSH connection on standard input and output, as a ProxyCommand."""

import os
import signal
import socket
import threading
from contextlib import suppress

from smolpack.api.machine import Machine
from smolpack.errors import Error
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.limits import MAX_SSH_CHANNELS
from smolpack.support.processes import NO_SIGNAL, allow_open_files, hang_up, wide_pair


def serve_stdio(machine: Machine) -> None:
    """Serve until the client leaves. The process must then exit, which ends what is left.

    Standard output stays open, so an error is printed before ssh notices the end.
    """
    try:
        from smolpack.ssh.server import serve
    except ModuleNotFoundError as error:
        if error.name != "asyncssh":
            raise
        raise Error(
            "connecting with ssh needs the `asyncssh` package",
            "In your clone of smolpack, run: pipx install --force '.[ssh]'",
        ) from None
    allow_open_files(5 * MAX_SSH_CHANNELS)  # macOS allows 256 by default, and a channel takes four
    # These signals are meant for ssh, which may outlive them. Its end closes our input.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    ours, theirs = wide_pair()  # asyncssh needs a socket, and ssh gives us pipes
    for job in (_copy_input, _copy_output):
        threading.Thread(target=job, args=(ours,), daemon=True).start()
    serve(machine, theirs)


def _copy_input(connection: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, MAX_BLOCK):
            connection.sendall(data, NO_SIGNAL)
    hang_up(connection, socket.SHUT_WR)


def _copy_output(connection: socket.socket) -> None:
    with suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := connection.recv(MAX_BLOCK):
            output.write(data)
            output.flush()
    hang_up(connection)
