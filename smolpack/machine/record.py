"""A named machine's stored state: its database row and its folder. See spec/library.md."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.errors import DamagedError, Error, NotFoundError, UsageError
from smolpack.fs.ext4.watched import Watched
from smolpack.library import machines
from smolpack.library.backup import remove_machine_folder, unless_disk_is_full
from smolpack.library.library import Library
from smolpack.library.paths import INCOMPLETE, SOCKET, SUPERVISOR_LOG, Folder
from smolpack.machine.setup import Setup
from smolpack.support import documents
from smolpack.support.text import timestamp
from smolpack_registry.durable import locked, random_name, sync_path

MACHINE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"  # also used as the guest's host name


class NoMachineError(NotFoundError):
    """The machine itself does not exist, as opposed to something that is needed to reach it."""


class Chain(Struct, frozen=True):
    """A writable disk, as files in the machine's folder. Only the first overlay is written."""

    overlays: tuple[str, ...]
    base: str
    size: int
    filesystem_size: int
    stored: str | None = None  # the head checkpoint contains this layer and those below it
    watched: Watched = Watched()


class HandOff(Struct, frozen=True):
    to: str
    checkpoint: str
    at: str


class Suspension(Struct, frozen=True, omit_defaults=True):
    """What is needed to resume the memory in a suspended machine's folder."""

    needs: dict[str, str]
    held_secrets: bool
    setup: Setup  # as the VM was started
    runs_workload: bool = True
    exit_code: int | None = None
    restarts: int = 0
    terminals: tuple[int, ...] = ()  # the tags of the commands whose terminals were cut off


class Record(Struct, frozen=True, omit_defaults=True):
    bundle: str
    created: str
    setup: Setup
    disks: dict[str, Chain]
    init_ran: tuple[str, ...] = ()
    initialised: bool = False
    head: str | None = None  # the latest checkpoint, or the bundle that the machine came from
    handed_off: HandOff | None = None
    resumes: bool = False  # the next start resumes the bundle's saved memory
    suspended: Suspension | None = None

    @classmethod
    def of(
        cls, bundle: OpenedBundle, setup: Setup, disks: dict[str, Chain], *, resumes: bool = False
    ) -> Self:
        """Return the record of a machine whose disks still match the bundle's."""
        return cls(
            bundle=bundle.id,
            created=timestamp(),
            setup=setup,
            disks=disks,
            initialised=not setup.over(bundle.config.settings).init,
            head=bundle.id,
            resumes=resumes,
        )

    @property
    def layers(self) -> set[str]:
        return {name for chain in self.disks.values() for name in (*chain.overlays, chain.base)}


class Frozen(Struct, frozen=True):
    """A snapshot of a machine. The layers that its record lists are never written again."""

    record: Record
    held_ms: float = 0  # how long the guest's writes had to wait
    memory: dict[str, str] | None = None  # what the saved memory needs, if memory was saved
    held_secrets: bool = False


class Status(Struct, omit_defaults=True):
    """The last status that a supervisor reported. The supervisor may have died since."""

    pid: int | None = None
    started: str | None = None
    stopped: str | None = None
    stop_reason: str | None = None
    error: str | None = None
    exit_code: int | None = None
    health: str | None = None
    restarts: int = 0
    accelerator: str | None = None
    warm: bool = False
    restored: bool = False
    ports: tuple[str, ...] | None = None  # as they are published; None from an older supervisor
    pending: tuple[str, ...] = ()  # the changes that wait for a restart


class MachineStore(ABC):
    """A machine's record, and the folder of the layers that it lists."""

    history_name: str | None = None

    def __init__(self, library: Library, name: str, folder: Path) -> None:
        self.library, self.name, self.folder = library, name, folder

    @abstractmethod
    def record(self) -> Record: ...

    @abstractmethod
    def change(self, edit: Callable[[Record], Record]) -> Record: ...

    @abstractmethod
    def layers_lock(self, *, wait: bool = True) -> AbstractContextManager[object]:
        """Return the lock to hold while freezing layers, reading frozen ones or replacing any.

        Without `wait`, a held lock raises BlockingIOError.
        """

    def bundle(self) -> OpenedBundle:
        return open_record(self.library, self.record().bundle)


class StoredMachine(MachineStore):
    """A named machine's store. It is keyed by folder, so reusing the name does not affect it."""

    def __init__(self, library: Library, name: str, folder: str) -> None:
        super().__init__(library, name, library.home / Folder.MACHINES / folder)
        self.history_name = name
        self.socket = self.folder / SOCKET
        self.supervisor_log = self.folder / SUPERVISOR_LOG
        self.log_hint = f"See {self.supervisor_log} for details."

    def record(self) -> Record:
        data = machines.read_machine(self.library, self.folder.name)
        if data is None:
            raise NoMachineError(f"the machine {self.name} has been removed")
        try:
            record: Record = documents.load(data, Record)
        except ValueError as error:
            raise DamagedError(f"the record of {self.name} is damaged: {error}") from None
        return record

    def change(self, edit: Callable[[Record], Record]) -> Record:
        with self.library.database.transaction():
            record = edit(self.record())
            (self.folder / INCOMPLETE).unlink(missing_ok=True)  # from a `create` that was killed
            machines.update_machine(self.library, self.folder.name, _row(record))
        return record

    def layers_lock(self, *, wait: bool = True) -> AbstractContextManager[object]:
        self.record()  # raises if the machine has been removed
        (self.folder / "layers.lock").touch()
        return locked(self.folder / "layers.lock", wait=wait)

    def status(self) -> Status:
        try:
            status: Status = documents.load((self.folder / "status.json").read_bytes(), Status)
        except (FileNotFoundError, ValueError):
            return Status()
        return status

    def write_status(self, status: Status) -> None:
        """Write the status unsynced, and ignore errors: a full disk must not stop a machine."""
        with suppress(OSError):
            (self.folder / "status.new").write_bytes(documents.dump(status))
            (self.folder / "status.new").replace(self.folder / "status.json")

    def erase(self) -> None:
        """Delete the machine, marking its folder first so that `gc` can finish if we are killed."""
        with self.library.database.transaction():
            with suppress(FileNotFoundError), unless_disk_is_full():
                (self.folder / INCOMPLETE).touch()
            machines.delete_machine(self.library, self.folder.name)
        remove_machine_folder(self.folder)


def check_free(library: Library, name: str) -> None:
    if not re.fullmatch(MACHINE_NAME, name):
        raise UsageError(
            f"{name!r} is not a valid machine name", "Use up to 63 letters, digits and - _ or ."
        )
    if machines.folder_of(library, name):
        raise Error(
            f"there is already a machine called {name}",
            f"Use it with `smolpack exec {name}`, or remove it with `smolpack rm {name}`.",
        )


def add_machine(library: Library, name: str, fill: Callable[[Path], Record]) -> StoredMachine:
    """Create a named machine. `fill` writes and syncs its disks. The caller must block `gc`."""
    machine = StoredMachine(library, name, random_name())
    library.folder(Folder.MACHINES)
    machine.folder.mkdir(mode=0o700)
    try:
        (machine.folder / INCOMPLETE).touch()
        record = fill(machine.folder)
        for folder in (machine.folder, machine.folder.parent):
            sync_path(folder)
        with library.database.transaction():
            check_free(library, name)
            machines.insert_machine(library, name, machine.folder.name, _row(record))
    except BaseException:
        machine.erase()
        raise
    (machine.folder / INCOMPLETE).unlink(missing_ok=True)
    return machine


def all_machines(library: Library) -> list[StoredMachine]:
    return [StoredMachine(library, *row) for row in machines.machine_folders(library).items()]


def find_machine(library: Library, name: str) -> StoredMachine:
    if folder := machines.folder_of(library, name):
        return StoredMachine(library, name, folder)
    raise NoMachineError(
        f"there is no machine called {name!r}", "Run `smolpack ps` to list the machines."
    )


def _row(record: Record) -> machines.MachineRow:
    return machines.MachineRow(record.bundle, record.head, documents.dump(record))
