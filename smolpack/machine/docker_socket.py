"""Carries connections from a Unix socket on the host to the Docker daemon in the guest."""

import hashlib
import os
import socket
import stat
import threading
import time
from contextlib import suppress
from pathlib import Path

from smolpack.errors import Error, LaunchError
from smolpack.guest import sockets
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.limits import MAX_DOCKER_CONNECTIONS
from smolpack.support import report
from smolpack.support.processes import connect_to, hang_up

GUEST_SOCKET = "/var/run/docker.sock"

_LONGEST_PATH = 103  # macOS has room for 104 bytes, with the NUL
_SHORT_FOLDER = "/tmp"  # not TMPDIR, which is long on macOS, and may differ between commands
_CHECK_CLIENT = 1.0
_ACCEPT_AGAIN = 0.1


def socket_path(folder: Path) -> Path:
    """Return the socket's path for a machine's folder, short enough for Docker's client."""
    own = Path(os.path.realpath(folder), "docker.sock")
    if len(bytes(own)) <= _LONGEST_PATH:
        return own
    name = hashlib.sha256(bytes(own)).hexdigest()[:16]
    return Path(_SHORT_FOLDER, f"smolpack-{os.geteuid()}", f"docker-{name}.sock")


def note_address(path: Path) -> None:
    report.note(f"to use the machine's Docker daemon, set DOCKER_HOST=unix://{path}")


class DockerSocket:
    """Listens until it is closed. Closing it also ends the connections that are open."""

    def __init__(self, folder: Path, spawn: sockets.Spawn) -> None:
        self.path, self._spawn = socket_path(folder), spawn
        if not self.path.parent.is_relative_to(os.path.realpath(folder)):
            _make_private(self.path.parent)
        self.path.unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self.path.chmod(0o600)
        self._listener.listen(socket.SOMAXCONN)
        self._changed = threading.Condition()
        self._clients: set[socket.socket] = set()
        self._is_closed = self._was_used = False
        threading.Thread(target=self._accept, daemon=True).start()

    def was_used(self) -> bool:
        """Return whether a connection has been open since the last call."""
        with self._changed:
            was_used, self._was_used = self._was_used or bool(self._clients), False
            return was_used

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for client in self._clients:
                hang_up(client)
        # On macOS, shutting a listener down does not wake the thread that is accepting.
        with suppress(OSError):
            if waker := connect_to(self.path):
                waker.close()
        hang_up(self._listener)
        self.path.unlink(missing_ok=True)

    def _accept(self) -> None:
        with self._listener:
            while self._await_room():
                try:
                    client = self._listener.accept()[0]
                except OSError:  # closed, or out of descriptors for now
                    time.sleep(_ACCEPT_AGAIN)
                    continue
                with self._changed:
                    if self._is_closed:
                        client.close()
                        return
                    self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _await_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_closed or len(self._clients) < MAX_DOCKER_CONNECTIONS
            )
            return not self._is_closed

    def _serve(self, client: socket.socket) -> None:
        try:
            with suppress(Error, OSError):
                try:
                    daemon = sockets.connect(self._spawn, GUEST_SOCKET, user="0")
                except Error as error:
                    _refuse(client, error)
                else:
                    _carry(client, daemon)
        finally:
            with self._changed:
                self._clients.remove(client)
                self._was_used = True
                self._changed.notify_all()
            client.close()


def _make_private(folder: Path) -> None:
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise LaunchError(
            f"cannot put the Docker socket in {folder}, which is not a private folder of yours",
            "Remove that folder, or set SMOLPACK_HOME to a shorter path.",
        )


def _refuse(client: socket.socket, error: Error) -> None:
    """Answer in HTTP, so that Docker's client shows the reason instead of "EOF"."""
    body = f"smolpack cannot reach the machine's Docker daemon: {error.message}\n".encode()
    client.recv(MAX_BLOCK)  # a client drops an answer that comes before its request
    client.sendall(
        b"HTTP/1.1 502 Bad Gateway\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
    )


def _carry(client: socket.socket, daemon: sockets.Connection) -> None:
    """Copy both ways. Each direction ends by itself, which `docker run -i` relies on."""
    is_answered = threading.Event()
    sender = threading.Thread(target=_send, args=(client, daemon, is_answered), daemon=True)
    sender.start()
    try:
        with daemon:
            for output in daemon:
                client.sendall(output.data)
            hang_up(client, socket.SHUT_WR)
            is_answered.set()
            sender.join()
            daemon.finish()
    finally:
        hang_up(client)
        sender.join()


def _send(client: socket.socket, daemon: sockets.Connection, is_answered: threading.Event) -> None:
    with suppress(Error, OSError):
        while data := client.recv(MAX_BLOCK):
            daemon.write(data)
    daemon.close_stdin()
    # Only a write tells a client that has gone from one that has ended its input and still reads.
    try:
        while not is_answered.wait(_CHECK_CLIENT):
            client.send(b"")
    except OSError:
        daemon.kill()
