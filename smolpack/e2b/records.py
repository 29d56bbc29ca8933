"""What the server remembers across a restart: a file for each sandbox and each snapshot."""

import fcntl
import hashlib
import os
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from smolpack.e2b.network import Rules
from smolpack.errors import DamagedError, Error
from smolpack.library.library import Library
from smolpack.library.paths import Folder
from smolpack.smolfile.settings import Network
from smolpack.support import documents
from smolpack_registry.durable import atomic_write, make_folder


class SandboxRecord(Struct):
    id: str
    token: str
    template: str
    cpus: int
    memory: int
    started: float
    ends: float
    timeout: int  # the lifetime that an automatic resume gives
    state: Literal["starting", "running", "paused"] = "starting"
    metadata: dict[str, str] = {}
    rules: Rules = Rules()
    network: Network | None = None  # what the rules came to, under the ceiling of that time
    on_timeout: Literal["kill", "suspend", "stop"] = "kill"
    auto_resume: bool = False
    workdir: str = "/"
    user: str | None = None
    disk: int = 0  # MiB
    request: tuple[str, str] | None = None  # its idempotency key, and the hash of its body
    # The commands that may still be running, and whose streams a pause or a restart has cut.
    detached: dict[str, dict[str, Any]] = {}


class SnapshotRecord(Struct):
    id: str
    name: str | None
    sandbox: str
    created: float
    cpus: int
    memory: int
    has_memory: bool

    @property
    def bundle(self) -> str:
        """Its name in the library, which keeps it from `gc`."""
        return f"api-snapshot:{self.id}"


Record = TypeVar("Record", SandboxRecord, SnapshotRecord)


class Records(Generic[Record]):
    def __init__(self, folder: Path, kind: type[Record]) -> None:
        make_folder(folder, 0o700)
        self._folder = folder
        self._kind: type[Record] = kind

    def all(self) -> list[Record]:
        return list(map(self._read, sorted(self._folder.glob("*.json"))))

    def save(self, record: Record) -> None:
        with atomic_write(self._folder / f"{record.id}.json", mode=0o600) as file:
            file.write(documents.dump(record))

    def delete(self, record: Record) -> None:
        (self._folder / f"{record.id}.json").unlink(missing_ok=True)

    def _read(self, path: Path) -> Record:
        try:
            record: Record = documents.load(path.read_bytes(), self._kind)
        except ValueError as error:
            raise DamagedError(f"{path} is damaged: {error}", "Delete it, to forget it.") from None
        return record


def claim_folder(library: Library, place: str) -> tuple[Path, int]:
    """Return the folder for the sandboxes of one place, and the descriptor that locks it."""
    name = hashlib.sha256(place.encode()).hexdigest()[:16] if place else "local"
    make_folder(folder := library.folder(Folder.API) / name, 0o700)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise Error(
            "another `smolpack api` is already serving these sandboxes",
            "Stop it, or give this one another SMOLPACK_HOME.",
        ) from None
    return folder, lock
