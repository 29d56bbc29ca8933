"""Remembers the volumes that a handoff took away, and merges their edits when the machine returns.

The base and the folder's path never leave this host, so the other host can choose neither.
"""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.bundle.view import beside_workspace, open_view
from smolpack.errors import DamagedError, Error
from smolpack.fs.overlay import SENT
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import to_bytes
from smolpack.machine.record import StoredMachine
from smolpack.machine.setup import Mount
from smolpack.machine.sync.apply import Options, SyncChange, apply_to_host
from smolpack.machine.sync.copies import Copy
from smolpack.machine.sync.merge import UNKNOWN
from smolpack.machine.sync.versions import Base, Scope
from smolpack.support import documents, report
from smolpack_registry.durable import atomic_write


class Trip(Struct, frozen=True, omit_defaults=True):
    """A volume that was sent to be synced."""

    host: str
    token: str  # also a file on the disk that was sent, to recognise that disk
    base: Base
    others: list[str] = []  # the guest paths of the machine's other volumes at the time
    returned: str | None = None  # the bundle that last came back
    is_merged: bool = False  # that bundle has no edit that is still waiting
    is_closed: bool = False  # the machine has left again, and its edits are not wanted


def read_trips(stored: StoredMachine) -> dict[str, Trip]:
    """Return the latest trip of each volume, by guest path."""
    try:
        trips: dict[str, Trip] = documents.load(_path(stored).read_bytes(), dict[str, Trip])
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise DamagedError(
            f"{_path(stored)} is damaged: {error}",
            "Delete it, and get any edits to the machine's volumes with `smolpack extract`.",
        ) from None
    return trips


def write_trips(stored: StoredMachine, trips: dict[str, Trip]) -> None:
    if trips != read_trips(stored):
        with atomic_write(_path(stored)) as file:
            file.write(documents.dump(trips))


def may_sync(mount: Mount) -> bool:
    return mount.staged or not mount.read_only


def synced_volumes(stored: StoredMachine) -> list[Mount]:
    """Return the volumes that were sent to be synced, and still have the grant to be written."""
    trips = {path: trip.host for path, trip in read_trips(stored).items() if not trip.is_closed}
    mounts = stored.record().setup.grants.volumes
    return [each for each in mounts if may_sync(each) and trips.get(each.guest) == each.host]


def record_return(stored: StoredMachine, bundle_id: str) -> None:
    trips = {
        path: trip if trip.is_closed else replace(trip, returned=bundle_id, is_merged=False)
        for path, trip in read_trips(stored).items()
    }
    write_trips(stored, trips)


def close_returned(stored: StoredMachine) -> None:
    """End the trips that have returned. Only another `--volumes sync` allows further writes."""
    trips = {
        path: replace(trip, is_closed=True) if trip.is_merged else trip
        for path, trip in read_trips(stored).items()
    }
    write_trips(stored, trips)


def sync_returned(stored: StoredMachine, options: Options) -> list[SyncChange]:
    """Merge the edits that have come back and are still waiting. The caller must block `gc`."""
    changes = []
    with stored.layers_lock():
        for mount in synced_volumes(stored):
            trip = read_trips(stored)[mount.guest]
            if trip.returned and not trip.is_merged:
                made, trip = _merge(stored, mount, trip, options)
                changes += made
                if not options.dry_run:
                    write_trips(stored, read_trips(stored) | {mount.guest: trip})
    return changes


def _merge(
    stored: StoredMachine, mount: Mount, trip: Trip, options: Options
) -> tuple[list[SyncChange], Trip]:
    library = stored.library
    assert trip.returned is not None
    if not library.has(trip.returned):
        if options.prefer == "host":
            return [], replace(trip, is_merged=True)
        raise Error(
            f"the checkpoint with the edits to {shown(mount.guest)} has been deleted",
            f"Run `smolpack sync {stored.name} --prefer host` to go on without them.",
        )
    bundle, scope = open_record(library, trip.returned), Scope(library, mount, trip.others)
    top = open_view(bundle).find(to_bytes(mount.guest))
    if top is None:
        report.note(f"the machine has no {shown(mount.guest)}, so {shown(mount.host)} is unchanged")
        return [], replace(trip, is_merged=True)
    is_known = has_token(bundle, trip)
    copy = Copy(top, scope, trip.base if is_known else Base())
    # Against the wrong base, a file that the copy never had would look deleted.
    base = trip.base.versions if is_known else dict.fromkeys(copy.listing, UNKNOWN)
    changes, versions = apply_to_host(library, mount, scope, copy, base, options)
    is_merged = not any(each.conflict for each in changes)
    new_base = copy.base_with(versions) if is_known else trip.base
    return changes, replace(trip, base=new_base, is_merged=is_merged)


def has_token(bundle: OpenedBundle, trip: Trip) -> bool:
    folder = beside_workspace(bundle, SENT)
    return folder is not None and folder.child(trip.token.encode()) is not None


def _path(stored: StoredMachine) -> Path:
    return stored.folder / "synced-volumes.json"
