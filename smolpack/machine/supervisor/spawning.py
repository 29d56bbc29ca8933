"""Starts a supervisor's process, now or ahead of need. Keep this module's imports few and quick.

A spare has done its imports, which are a fifth of a start, and waits for its two descriptors. It
holds no lock, and exits when its socket closes.
"""

import json
import os
import socket
import subprocess
import sys
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress

from smolpack.library.paths import ARCHIVE, SUPERVISOR_LOG
from smolpack.support.processes import NO_SIGNAL, bare_environment

UNAIDED = b"?"  # in place of the descriptors

_KEPT_FOR = 60  # seconds
_GRANTS_WITH_NO_VALUE = ("volumes", "ports", "loopback_ports", "docker_socket")

# There is at most one: its folder and environment, its socket, and the timer that ends it.
_spares: list[tuple[object, socket.socket, threading.Timer]] = []


def start(name: str, folder: str, descriptors: Sequence[int]) -> socket.socket:
    """Return the standard input of a new supervisor, which gets the disks lock and the listener."""
    open(os.path.join(folder, SUPERVISOR_LOG), "wb").close()
    with suppress(IndexError):
        purpose, spare, timer = _spares.pop()
        timer.cancel()
        with suppress(OSError):  # it has died
            if purpose == (folder, _environment()):
                # Not with `send_fds`, which drops its flags.
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))
                spare.sendmsg([b" "], [rights], NO_SIGNAL)
                return spare
        spare.close()
    return _spawn(name, folder, descriptors)


def is_plain(record: bytes, folder: str) -> bool:
    """Return whether a start needs nothing from its client, such as a secret, and has no note."""
    fields = json.loads(record)
    grants = fields["setup"].get("grants", {})
    has_values = any(value for name, value in grants.items() if name not in _GRANTS_WITH_NO_VALUE)
    return not (
        has_values or fields.get("handed_off") or os.path.exists(os.path.join(folder, ARCHIVE))
    )


def start_unaided(name: str, folder: str) -> socket.socket | None:
    """Start a supervisor that takes the locks itself. Return its standard input, if it has them."""
    supervisor = _spawn(name, folder, ())
    with suppress(OSError):
        supervisor.sendall(UNAIDED, NO_SIGNAL)
        if supervisor.recv(1):
            return supervisor
    supervisor.close()
    return None


def keep_spare(name: str, folder: str) -> None:
    drop_spare()
    with suppress(OSError):
        timer = threading.Timer(_KEPT_FOR, drop_spare)
        timer.daemon = True
        _spares.append(((folder, _environment()), _spawn(name, folder, ()), timer))
        timer.start()


def drop_spare() -> None:
    with suppress(IndexError):
        while True:
            _, spare, timer = _spares.pop()
            timer.cancel()
            spare.close()


def _forget_spares() -> None:
    """In a forked child, which must neither use the parent's spare nor keep it alive."""
    while _spares:
        _spares.pop()[1].close()


os.register_at_fork(after_in_child=_forget_spares)


def _environment() -> dict[str, str]:
    return bare_environment("PYTHON", "SMOLPACK_GUEST_", "LANG", "LC_")


def _spawn(name: str, folder: str, descriptors: Sequence[int]) -> socket.socket:
    # Use -P, because a guest may be able to write to the current folder.
    program = [sys.executable, "-P", "-m", "smolpack.machine.supervisor"]
    with open(os.path.join(folder, SUPERVISOR_LOG), "ab") as log:
        ours, theirs = socket.socketpair()
        with theirs:
            supervisor = subprocess.Popen(
                [*program, name, folder, *map(str, descriptors)],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                cwd="/",
                env=_environment(),
                start_new_session=True,
            )
    threading.Thread(target=supervisor.wait, daemon=True).start()  # so it leaves no zombie
    return ours
