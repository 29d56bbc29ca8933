"""The sockets, limits and environment of processes. Keep this module's imports few and quick."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The program that imports smolpack may have made SIGPIPE fatal.
NO_SIGNAL: int = getattr(socket, "MSG_NOSIGNAL", 0)

_LONGEST_PATH = 100
_BUFFER = 1 << 20

_ALWAYS = ("PATH=", "HOME=", "TMPDIR=", "LD_", "DYLD_", "QEMU_")


def wide_pair() -> tuple[socket.socket, socket.socket]:
    """Create a socket pair with large buffers.

    The macOS default of 8 KiB costs a context switch for every two pages.
    """
    pair = socket.socketpair()
    for end in pair:
        with suppress(OSError):  # Linux caps the size; macOS rejects one above its cap
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
    return pair


def listen_at(path: str | os.PathLike[str]) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    with _short(path) as address:
        return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def connect_to(path: str | os.PathLike[str]) -> socket.socket | None:
    """Connect to a Unix socket, or return None if nothing is listening."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _short(path) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            return None
        raise
    return connection


def hang_up(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut down a socket. Unlike `close`, this wakes the threads that are waiting on it."""
    with suppress(OSError):
        connection.shutdown(how)


@contextmanager
def _short(path: str | os.PathLike[str]) -> Iterator[str]:
    if len(os.fsencode(path)) <= _LONGEST_PATH:
        yield os.fspath(path)
        return
    import tempfile

    # Avoid $TMPDIR, which may itself be a long path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        parent, name = os.path.split(path)
        os.symlink(parent, f"{folder}/to")
        yield f"{folder}/to/{name}"


def allow_open_files(wanted: int) -> int:
    """Raise this process's limit on descriptors towards `wanted`, and return how far it got."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    while limit > soft != resource.RLIM_INFINITY:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            break
        except (OSError, ValueError):  # macOS has a lower limit than it reports
            limit = max(limit // 2, soft)
    return limit


def bare_environment(*prefixes: str) -> dict[str, str]:
    """Return only the essential variables, and those that start with one of `prefixes`.

    Other variables may hold secrets, which `ps` can show.
    """
    wanted = (*_ALWAYS, *prefixes)
    return {name: value for name, value in os.environ.items() if f"{name}=".startswith(wanted)}
