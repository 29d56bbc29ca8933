"""What `smolpack ps` shows."""

from contextlib import suppress
from typing import Literal

import msgspec

from smolpack.bundle.library import Library
from smolpack.errors import NotFoundError
from smolpack.machine.named.client import NamedMachine
from smolpack.machine.named.stored import all_machines
from smolpack.machine.setup import Grants
from smolpack.smolfile.settings import Settings
from smolpack.support.failures import translated_errors


class MachineInfo(msgspec.Struct, frozen=True):
    name: str
    state: Literal["running", "stopped"]
    bundle: str  # its id
    bundle_names: list[str]
    platform: str
    created: str
    started: str | None
    stopped: str | None
    stop_reason: str | None  # stopped, idle, stop-after, exited, failed or crashed
    error: str | None
    exit_code: int | None  # of the workload, once it has ended
    health: str | None  # starting, healthy or unhealthy
    restarts: int
    pid: int | None  # of the supervisor
    head: str | None  # the checkpoint that it was last saved as, or the bundle that it came from
    handed_off_to: str | None
    settings: Settings
    grants: Grants


@translated_errors()
def machines() -> list[MachineInfo]:
    """Every named machine, by name."""
    listing = []
    for stored in all_machines(Library()):
        with suppress(NotFoundError):  # it has just been removed
            listing.append(describe(NamedMachine(stored)))
    return listing


def describe(machine: NamedMachine) -> MachineInfo:
    stored = machine.stored
    is_running = machine.is_running()
    record, status, config = stored.record(), stored.status(), stored.bundle().config
    has_died = status.pid is not None and not is_running
    return MachineInfo(
        stored.name,
        "running" if is_running else "stopped",
        record.bundle,
        stored.library.names_of(record.bundle),
        str(config.platform),
        record.created,
        status.started,
        None if is_running else status.stopped,
        None if is_running else "crashed" if has_died else status.stop_reason,
        "its supervisor was killed, or the host went down" if has_died else status.error,
        status.exit_code,
        status.health if is_running else None,
        status.restarts,
        status.pid if is_running else None,
        record.head,
        record.handed_off.to if record.handed_off else None,
        record.setup.over(config.settings),
        record.setup.grants,
    )
