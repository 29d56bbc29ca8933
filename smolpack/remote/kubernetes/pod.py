"""What runs in a machine's pod: the main process, which decides when the pod ends, and peers."""

import fcntl
import os
import signal
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from smolpack.errors import Error
from smolpack.library.library import Library
from smolpack.library.paths import default_home
from smolpack.machine.record import find_machine
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.remote.service import Tenancy, serve_standard_streams
from smolpack.support import report
from smolpack.support.failures import translated_errors

_POLL = 0.25
_FIRST_CLIENT = 30  # seconds that the client who asked for the pod has to connect
_UNUSED = 1  # seconds after which a connection stops holding up a pod whose machine has stopped
_REPLACE_ME = 128 + signal.SIGTERM

_held = ExitStack()  # never closed, so that no client starts the machine in a pod that is ending


def _use_file() -> Path:
    """Each peer holds a shared lock on this file, and writes to it at each call."""
    return Path(tempfile.gettempdir(), "smolpack-in-use")


def _running(name: str) -> NamedMachine | None:
    with suppress(Error), translated_errors():
        machine = NamedMachine(find_machine(Library.default(), name))
        return machine if machine.is_running() else None
    return None


def run(name: str, linger: float) -> int:
    """Return once the machine is stopped and unused, or after stopping it on SIGTERM."""
    is_ending, volume = threading.Event(), default_home().parent
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=is_ending.set).start())
    was_running, began = volume / "running", time.time()
    # The files stay open, so that the locks last until the container has gone.
    use = os.open(_use_file(), os.O_RDONLY | os.O_CREAT, 0o600)
    # A pod that was deleted by force may still be stopping the machine.
    owner = os.open(volume / "pod.lock", os.O_RDWR | os.O_CREAT, 0o600)
    while not _try_lock(owner):
        if is_ending.wait(_POLL):
            return _REPLACE_ME
    if was_running.exists():
        _start_again(name)
    while not is_ending.wait(_POLL):
        if _running(name):
            if not was_running.exists():
                was_running.touch()
            continue
        was_running.unlink(missing_ok=True)
        used = os.fstat(use)
        deadline = used.st_mtime + linger if used.st_size else began + max(linger, _FIRST_CLIENT)
        if time.time() > deadline:
            _await_archive(name)
            if _try_lock(use) and not _running(name):
                return 0
            fcntl.flock(use, fcntl.LOCK_UN)
    if (machine := _running(name)) is None:
        return 0
    was_running.touch()
    with suppress(Error), translated_errors():
        _held.enter_context(machine.kept_stopped())
    _await_archive(name)
    return _REPLACE_ME


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _start_again(name: str) -> None:
    try:
        with translated_errors():
            NamedMachine(find_machine(Library.default(), name)).start().close()
    except Error as error:
        report.note(f"cannot start {name} again: {error}")


def _await_archive(name: str) -> None:
    with suppress(Error), translated_errors():
        ScheduleStore(find_machine(Library.default(), name)).note_if_behind()


class _InPod(Tenancy):
    def __init__(self, name: str) -> None:
        self._name = name

    def on_call(self, method: str) -> bool:
        if method == "machines":  # or `watch smolpack ps` would keep every pod
            return False
        _use_file().write_bytes(b"used")
        return True

    def should_leave(self, unused_for: float) -> bool:
        has_stopped = unused_for > _UNUSED and not _running(self._name)
        return has_stopped or super().should_leave(unused_for)


def serve_peer(name: str) -> None:
    with _use_file().open("ab") as use:
        fcntl.flock(use, fcntl.LOCK_SH)  # in a pod that is ending, this waits to be killed
        serve_standard_streams(_InPod(name))
