"""Finds the edits to a volume's copy that the next handoff would lose."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import open_view
from smolpack.errors import Error
from smolpack.guest.file_entry import to_bytes
from smolpack.machine.record import StoredMachine
from smolpack.machine.setup import Mount
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.sync import trips
from smolpack.machine.sync.apply import Options, describe_edits, name_some
from smolpack.machine.sync.copies import Copy, in_guest
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.merge import FOLDER, Listing, all_ancestors, differences
from smolpack.machine.sync.staged import staged_edits, staged_volumes
from smolpack.machine.sync.versions import Base, Scope
from smolpack.remote.state import read_state
from smolpack.support import documents
from smolpack.support.text import format_count, one_line, short_id
from smolpack_registry.durable import atomic_write


class _Sent(Struct, frozen=True):
    bundle: str = ""  # the machine's bundle at the time, which changes when it comes back
    files: dict[str, str] = {}  # the version of each file and symlink, by its guest path


def unsynced(stored: StoredMachine, options: Options, *, will_sync: bool) -> Iterator[Error]:
    """Yield an error if `smolpack sync` has work left. With `will_sync`, only conflicts count."""
    staged = staged_edits(NamedMachine(stored), staged_volumes(stored), options)
    edits = trips.sync_returned(stored, options) + staged
    if edits := [each for each in edits if each.conflict or not will_sync]:
        yield Error(
            f"{stored.name} has edits that are not synced, to {describe_edits(edits)}",
            f"Run `smolpack sync {stored.name}`, and resolve any conflicts. To drop the edits, add "
            "--discard-edits to --volumes copy or --volumes sync.",
        )


def record_sent(stored: StoredMachine, filled: OpenedBundle, mounts: Sequence[Mount]) -> None:
    """Record what was copied. A volume that was not copied this time keeps its older record."""
    bundle_id, sent = stored.record().bundle, _read_sent(stored)
    for mount in mounts:
        files = _in_bundle(filled, mount, Scope(stored.library, mount, ()), Base())
        sent[mount.guest] = _Sent(bundle_id, {in_guest(mount, p): v for p, v in files.items()})
    with atomic_write(_path(stored)) as file:
        file.write(documents.dump(sent))


def uncollected(stored: StoredMachine, mounts: Sequence[Mount]) -> Iterator[Error]:
    """Yield an error for each volume whose hidden copy has edits that no sync will apply.

    When a machine comes back, its volume hides the copy, and the next copy would replace it.
    """
    if not mounts or read_state(stored).landed is None:
        return
    records, arrived, synced = _read_sent(stored), stored.bundle(), trips.read_trips(stored)
    for mount in mounts:
        sent, trip = records.get(mount.guest, _Sent()), synced.get(mount.guest)
        if mount in trips.synced_volumes(stored) or (not trip and sent.bundle == arrived.id):
            continue
        scope = Scope(stored.library, mount, trip.others if trip else [e.guest for e in mounts])
        base = trip.base if trip else Base(_relative(mount, sent.files))
        hidden = _in_bundle(arrived, mount, scope, base)
        edited = differences(hidden, _files(scope.of(base.versions))) if hidden else []
        wanted = {*edited, *all_ancestors(edited)}
        with HostFolder(mount, scope) as folder:
            on_host = _files(folder.listing(folder.scan(wanted.__contains__)))
        if lacking := [path for path in edited if hidden.get(path) != on_host.get(path)]:
            yield _refusal(arrived, mount, lacking, hidden)


def _refusal(arrived: OpenedBundle, mount: Mount, paths: list[str], hidden: Listing) -> Error:
    names = name_some([(in_guest(mount, path), path not in hidden) for path in paths])
    top = mount.guest if "" in hidden else f"{mount.guest}/."
    extract = ["smolpack", "extract", short_id(arrived.id), top, "-o", "DIR"]
    return Error(
        f"the machine came back with edits to {format_count(len(paths), 'file')} that "
        f"{one_line(mount.host)} lacks: {names}",
        f"Get them with `{one_line(shlex.join(extract))}`, and apply them to the folder. If you "
        "have merged them by hand, or do not want them, add --discard-edits.",
    )


def _in_bundle(bundle: OpenedBundle, mount: Mount, scope: Scope, base: Base) -> Listing:
    top = open_view(bundle).find(to_bytes(mount.guest))
    return _files(Copy(top, scope, base).listing) if top else {}


def _files(listing: Listing) -> Listing:
    return {path: version for path, version in listing.items() if version != FOLDER}


def _relative(mount: Mount, files: dict[str, str]) -> Listing:
    return {path.removeprefix(mount.guest)[1:]: version for path, version in files.items()}


def _read_sent(stored: StoredMachine) -> dict[str, _Sent]:
    """Read what was sent. With no record, every file missing from the folder counts as an edit."""
    try:
        sent: dict[str, _Sent] = documents.load(_path(stored).read_bytes(), dict[str, _Sent])
    except (FileNotFoundError, ValueError):
        return {}
    return sent


def _path(stored: StoredMachine) -> Path:
    return stored.folder / "sent-volumes.json"
