"""A named machine's archive: its schedule, and how far it has got. See spec/library.md."""

import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, BinaryIO

from msgspec import Struct

from smolpack.errors import DamagedError
from smolpack.library.paths import ARCHIVE
from smolpack.machine.record import MachineStore, StoredMachine
from smolpack.support import documents, report
from smolpack.support.files import own_entries
from smolpack.support.processes import bare_environment
from smolpack_registry.durable import atomic_write, locked, make_folder

_STOP_WAIT, _POLL = 60, 0.02
# Besides these, the archiver has the variables that were recorded with the schedule.
_LOGIN_VARIABLES = (
    *("AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SESSION_TOKEN=", "AWS_CONTAINER_"),
    *("DBUS_SESSION_BUS_ADDRESS=", "XDG_RUNTIME_DIR=", "GNUPGHOME=", "PASSWORD_STORE_DIR="),
    *(f"{name}_proxy=" for name in ("http", "https", "all", "no")),
    *(f"{name}_PROXY=" for name in ("HTTP", "HTTPS", "ALL", "NO")),
)


class Retention(Struct, frozen=True):
    last: int | None = None
    daily: int | None = None
    monthly: int | None = None
    within: float | None = None


class Schedule(Struct, frozen=True, omit_defaults=True):
    destination: str
    every: float
    key: bytes  # the signing key, as unencrypted PKCS #8
    signer: str  # its fingerprint
    each_exec: bool = False
    recipients: tuple[str, ...] = ()
    no_encrypt: bool = False
    keep: Retention | None = None
    plain_http: bool = False
    variables: dict[str, str] = {}  # those that choose the service, none of which is a secret


class Progress(Struct, frozen=True, omit_defaults=True):
    checkpoint: str | None = None  # the last one that was pushed
    reference: str | None = None
    archived: float = 0  # the archive has the machine's state as of this time
    stop: int | None = None  # the `stop_mark` of a stop whose final state it has
    error: str | None = None
    needs_prune: bool = False
    swept: float = 0  # when the library's unused chunks were last deleted


class Origin(Struct, frozen=True):
    """The archive that a machine was recovered from."""

    repository: str
    machine: str | None
    created: str
    plain_http: bool


class Orders(Struct, frozen=True):
    """Sent to an archiver on its stdin, where `ps` cannot show the variables."""

    variables: dict[str, str]
    takes_checkpoint: bool
    lock: int | None = None  # after a stop: release this after the first try, and keep trying


def login_variables() -> dict[str, str]:
    return {n: value for n, value in os.environ.items() if f"{n}=".startswith(_LOGIN_VARIABLES)}


class ScheduleStore:
    def __init__(self, machine: MachineStore) -> None:
        self._machine, self._folder = machine, machine.folder / ARCHIVE

    def schedule(self) -> Schedule | None:
        try:
            schedule: Schedule | None = self._read("schedule.json", Schedule)
        except ValueError:
            name = self._machine.name
            raise DamagedError(
                f"the schedule of {name} is damaged", f"Run `smolpack archive {name} DEST` again."
            ) from None
        return schedule

    @property
    def is_on(self) -> bool:
        return (self._folder / "schedule.json").exists()

    def set_schedule(self, schedule: Schedule | None) -> None:
        if schedule:
            return self._write("schedule.json", schedule)
        for name in ("schedule.json", "progress.json"):
            (self._folder / name).unlink(missing_ok=True)
        for each in self.queue():
            self.dequeue(each)
        return None

    def progress(self) -> Progress:
        with suppress(ValueError):  # the next run replaces it
            return self._read("progress.json", Progress) or Progress()
        return Progress()

    def set_progress(self, progress: Progress) -> None:
        if self.is_on:
            self._write("progress.json", progress)

    def origin(self) -> Origin | None:
        with suppress(ValueError):
            return self._read("origin.json", Origin) or None
        return None

    def set_origin(self, origin: Origin) -> None:
        self._write("origin.json", origin)

    def queue(self) -> set[str]:
        """Return the ids of the checkpoints that have yet to be pushed."""
        return {f"sha256:{each.name}" for each in own_entries(self._folder, "[0-9a-f]{64}")}

    def enqueue(self, bundle_id: str) -> None:
        if self.is_on:
            (self._folder / bundle_id.removeprefix("sha256:")).touch()

    def dequeue(self, bundle_id: str) -> None:
        (self._folder / bundle_id.removeprefix("sha256:")).unlink(missing_ok=True)

    def lock(self) -> AbstractContextManager[None]:
        """Return the lock that is held for a whole run."""
        if not self._folder.exists():
            self._folder.mkdir(0o700, exist_ok=True)  # this fails if the machine was removed
        return locked(self._folder)

    def start_archiver(
        self, variables: Mapping[str, str], *, takes_checkpoint: bool, is_last: bool = False
    ) -> "subprocess.Popen[bytes]":
        """Run the schedule once, in a process that can outlive this one."""
        # Use -P, because a guest may be able to write to the current folder.
        program = [sys.executable, "-P", "-m", "smolpack.api.archiver"]
        with self._open_stop_lock() as file:
            if is_last:
                fcntl.flock(file, fcntl.LOCK_SH)
            process = subprocess.Popen(
                [*program, self._machine.name, self._machine.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[file.fileno()] * is_last,
                cwd="/",
                env=bare_environment("PYTHON", "SMOLPACK_GUEST_", "LANG", "LC_"),
                start_new_session=True,
            )
            orders = Orders(dict(variables), takes_checkpoint, file.fileno() if is_last else None)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin as stdin:
            stdin.write(documents.dump(orders))
        return process

    def await_last_run(self) -> bool:
        """Wait for the run that follows a stop to try once. Return False if it is still at work."""
        deadline = time.monotonic() + _STOP_WAIT
        with suppress(FileNotFoundError), self._open_stop_lock() as file:
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                time.sleep(_POLL)
        return False

    def note_if_behind(self) -> None:
        """Wait for the run that follows a stop, and say so if it has not succeeded."""
        name = self._machine.name
        if self.is_on and not self.await_last_run():
            report.note(f"{name} is still being archived, in the background")
        elif error := self.progress().error:
            report.note(f"the archive of {name} is behind, and is being retried: {error}")

    def _open_stop_lock(self) -> BinaryIO:
        return (self._folder / "stop.lock").open("ab")

    def _read(self, name: str, kind: type) -> Any:
        with suppress(FileNotFoundError):
            return documents.load((self._folder / name).read_bytes(), kind)
        return None

    def _write(self, name: str, value: object) -> None:
        if self._machine.folder.exists():
            make_folder(self._folder, 0o700)
        with atomic_write(self._folder / name, mode=0o600) as file:
            file.write(documents.dump(value))


def stop_mark(machine: StoredMachine) -> int:
    """Return a number that changes whenever the machine starts or stops."""
    with suppress(FileNotFoundError):
        return (machine.folder / "status.json").stat().st_mtime_ns
    return 0
