"""Carries connections from a Unix socket on the host to the Docker daemon in the guest."""

import hashlib
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

from smolpack.errors import Error, LaunchError
from smolpack.guest import sockets
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.machine.bridge import Bridge
from smolpack.support import report

GUEST_SOCKET = "/var/run/docker.sock"

_LONGEST_PATH = 103  # macOS has room for 104 bytes, with the NUL
_SHORT_FOLDER = "/tmp"  # not TMPDIR, which is long on macOS, and may differ between commands


def socket_path(folder: Path) -> Path:
    """Return the socket's path for a machine's folder, short enough for Docker's client."""
    own = Path(os.path.realpath(folder), "docker.sock")
    if len(bytes(own)) <= _LONGEST_PATH:
        return own
    name = hashlib.sha256(bytes(own)).hexdigest()[:16]
    return Path(_SHORT_FOLDER, f"smolpack-{os.geteuid()}", f"docker-{name}.sock")


def note_address(path: Path) -> None:
    report.note(f"to use the machine's Docker daemon, set DOCKER_HOST=unix://{path}")


class DockerSocket(Bridge):
    def __init__(self, folder: Path, spawn: sockets.Spawn) -> None:
        self.path = socket_path(folder)
        if not self.path.parent.is_relative_to(os.path.realpath(folder)):
            _make_private(self.path.parent)
        self.path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.path))
        self.path.chmod(0o600)
        super().__init__({listener: lambda: sockets.connect(spawn, GUEST_SOCKET, "0")}, _refuse)

    def close(self) -> None:
        super().close()
        self.path.unlink(missing_ok=True)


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
