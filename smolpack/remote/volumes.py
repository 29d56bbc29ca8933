"""`--volumes copy` and `sync`: puts volumes on the disk of the machine that is sent."""

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.api.bundle import Bundle
from smolpack.api.create import boot
from smolpack.api.machine import Machine
from smolpack.api.resolve import opened_of
from smolpack.bundle.cleartext import inherit_decrypted_mark
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import beside_workspace, open_view
from smolpack.errors import Error, NotFoundError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.fs.overlay import SENT, STAGED
from smolpack.guest.accounts import Account
from smolpack.guest.file_client import FileClient, shown
from smolpack.guest.file_entry import Entry, Item, to_bytes
from smolpack.guest.file_operations import below, remove, walk, write_file
from smolpack.guest.lifecycle import WORKSPACE
from smolpack.guest.steps import adopt, make_folders, perform
from smolpack.launcher.host import fingerprint
from smolpack.machine.checkpoint.capture import add_local_bundle
from smolpack.machine.copy.host import HostPath
from smolpack.machine.ephemeral import EphemeralMachine
from smolpack.machine.grants import guest_path, valid_volumes
from smolpack.machine.host_paths import check_volume_path, is_within
from smolpack.machine.layers import wanted_size
from smolpack.machine.record import StoredMachine
from smolpack.machine.running import RunningMachine
from smolpack.machine.setup import Mount
from smolpack.machine.sync import staging, trips
from smolpack.machine.sync.copies import (
    Copy,
    names_of,
    remove_from_copy,
    without_special,
    write_to_copy,
)
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.merge import Listing, all_ancestors, ancestors
from smolpack.machine.sync.versions import Base, Scope
from smolpack.machine.volumes import kept_folders
from smolpack.remote.edits import record_sent
from smolpack.smolfile.settings import Requests, Settings
from smolpack.support import report
from smolpack.support.text import format_size
from smolpack_registry.durable import random_name

_MEMORY_MIB = 512


class Mirror(NamedTuple):
    """A volume that is sent to be synced, and what the disk already has at its path."""

    mount: Mount
    scope: Scope
    old_token: str | None
    token: str
    old: Listing
    versions: Listing  # filled in with what the disk has afterwards


def survey(mounts: Sequence[Mount], settings: Settings) -> tuple[dict[str, str], list[Error]]:
    """Return each volume's fingerprint by guest path, and errors for any that cannot be copied."""
    contents, obstacles = {}, []
    for mount in mounts:
        try:
            check_volume_path(mount)
            items = HostPath(mount.host).scan()
            _check_copyable(mount, items, settings)
            contents[mount.guest] = fingerprint(items)
        except Error as error:
            obstacles.append(error)
    return contents, obstacles


def _check_copyable(mount: Mount, items: Sequence[Item], settings: Settings) -> None:
    size = 0
    for names, entry in items:
        if entry.kind == "file":
            path = os.path.join(mount.host, *names)
            if not os.access(path, os.R_OK):
                raise Error(f"{shown(path)} cannot be read, so {mount.guest} cannot be copied")
            size += min(entry.size, 512 * os.lstat(path).st_blocks)
    disk = "workspace" if is_within(mount.guest, WORKSPACE) else "delta"
    if size > wanted_size(disk, settings):
        flag = "--storage" if disk == "workspace" else "--overlay"
        raise Error(
            f"the volume {mount.guest} contains {format_size(size)}, which does not fit on the "
            f"{disk} disk",
            f"Grow the source's disk with `smolpack update NAME {flag} GIB`.",
        )


def send(
    stored: StoredMachine, bundle: OpenedBundle, mounts: Sequence[Mount], sync: bool
) -> OpenedBundle:
    """Return the bundle with the volumes on its disks, and record what they held."""
    library, earlier = stored.library, trips.read_trips(stored)
    granted = stored.record().setup.grants.volumes
    others = kept_folders(bundle.config.settings.requests.volumes, granted)
    others += [each.guest for each in granted]
    mirrors = {}
    for mount in filter(trips.may_sync, mounts if sync else ()):
        scope, trip = Scope(library, mount, others), earlier.get(mount.guest)
        base = trip.base if trip and trips.has_token(bundle, trip) else Base()
        top = open_view(bundle).find(to_bytes(mount.guest))
        is_emptied = any(is_within(mount.guest, e.guest) for e in mounts if not trips.may_sync(e))
        old = Copy(top, scope, base).listing if top and not is_emptied else {}
        mirrors[mount.guest] = Mirror(
            mount, scope, trip.token if trip else None, random_name(), old, {}
        )
    filled = with_folders(bundle, {each.guest: each.host for each in mounts}, mirrors)
    sent = {path: trip for path, trip in earlier.items() if path not in {e.guest for e in mounts}}
    for path, (mount, scope, _, token, _, versions) in mirrors.items():
        copy = Copy(open_view(filled).get(to_bytes(path)), scope, Base(versions), is_new=True)
        sent[path] = trips.Trip(mount.host, token, copy.base_with(versions), others)
    record_sent(stored, filled, [each for each in mounts if each.guest not in mirrors])
    trips.write_trips(stored, sent)
    return filled


def with_folders(
    bundle: OpenedBundle, folders: Mapping[str, str], mirrors: Mapping[str, Mirror] = {}
) -> OpenedBundle:
    """Return a new bundle in which each guest path has exactly its host folder's contents.

    It has no staged copies, which would be out of date when the machine returns.
    """
    library, config = bundle.library, bundle.config
    settings, paths = config.settings, tuple(sorted(folders))
    kept = tuple(path for path in paths if os.path.isdir(folders[path]))
    # This machine runs no workload. A volume with no host folder is created on the machine's own
    # disk, and owned by its user.
    quiet = Settings(
        user=None if settings.init else settings.user,
        cpus=1,
        memory=_MEMORY_MIB,
        storage=settings.storage,
        overlay=settings.overlay,
        requests=Requests(kept),
    )
    with boot(
        Bundle(add_local_bundle(library, replace(config, settings=quiet), bundle.id))
    ) as machine:
        assert isinstance(machine._backend, EphemeralMachine)
        running = machine._backend.running
        if beside_workspace(bundle, STAGED):
            staging.discard(running.channel)
        for path in paths:
            report.step(f"Copying the volume {path}")
            if path in mirrors:
                _mirror(running, mirrors[path])
                _write_token(running, mirrors[path])
            elif path in kept:
                _empty(machine, path)
                machine.copy_in(os.path.join(folders[path], "."), path)
            else:
                _copy_file(running, path, partial(machine.copy_in, folders[path], path, user="0"))
        filled = opened_of(machine.checkpoint())
    library.remove(filled.id)  # only its chunks are needed, and `gc` is blocked
    parts = config.parts | {name: filled.config.parts[name] for name in WRITABLE_DISKS}
    others = tuple(
        text
        for text in settings.requests.volumes
        if not any(guest_path(each) in folders for each in valid_volumes([text]))
    )
    settings = replace(settings, requests=replace(settings.requests, volumes=others + kept))
    made = add_local_bundle(library, replace(config, parts=parts, settings=settings), bundle.id)
    inherit_decrypted_mark(made, bundle)
    return made


def _empty(machine: Machine, folder: str) -> None:
    """Delete the files that the volume was hiding, such as an earlier copy."""
    try:
        machine.list_dir(folder, user="0")
    except NotFoundError:  # it was inside a volume that has just been emptied
        machine.write_file(posixpath.join(folder, "placeholder"), b"")
    for entry in machine.list_dir(folder, user="0"):
        machine.remove(posixpath.join(folder, entry.name), recursive=True, user="0")


def _copy_file(running: RunningMachine, path: str, write: Callable[[], object]) -> None:
    """Write a single file as root, since its folder need not be the user's."""
    owner = running.account(running.settings.user or "0")
    perform(running.channel, make_folders(posixpath.dirname(path)))
    write()
    perform(running.channel, [adopt(path, owner.uid, owner.gid)])


def _mirror(running: RunningMachine, mirror: Mirror) -> None:
    """Make the disk's copy like the host's folder, writing only what differs."""
    mount, scope, _, _, old, versions = mirror
    channel, top = running.channel, mount.guest
    owner = running.account(running.settings.user or "0")
    with HostFolder(mount, scope) as folder, staging.files_in(channel, "/") as as_root:
        entries = without_special(folder.scan())
        if entries[""].kind != "folder":
            _copy_file(
                running, top, lambda: versions.update(write_to_copy(as_root, top, folder, entries))
            )
            return
        present = {"/".join(names): entry for names, entry in _walk(as_root, top, scope)}
        host = folder.listing({p: entries[p] for p in entries.keys() & old.keys()})
        stale = {
            path
            for path, entry in present.items()
            if path not in host or host[path] != old[path] or not _is_usable(entry, owner)
        }
        ways = {"", *all_ancestors(scope.holes & present.keys())}
        inside = scope.of(dict.fromkeys(present, "")).keys() - ways
        stale -= ways
        stale = {path for path in inside if not stale.isdisjoint([path, *ancestors(path)])}
        remove_from_copy(as_root, top, {path: present[path] for path in stale})
        versions.update({path: host[path] for path in inside - stale})
        perform(
            channel,
            [
                *make_folders(top),
                *(adopt(below(top, names_of(each)), owner.uid, owner.gid) for each in sorted(ways)),
            ],
        )
        with staging.files_in(channel, "/", owner) as client:
            wanted = {path: entry for path, entry in entries.items() if path not in versions}
            versions.update(write_to_copy(client, top, folder, wanted))


def _walk(client: FileClient, top: str, scope: Scope) -> list[Item]:
    try:
        status = client.status(top, follow=True)
    except NotFoundError:
        return []
    return walk(client, top, status, lambda names: "/".join(names) not in scope.holes)


def _is_usable(entry: Entry, owner: Account) -> bool:
    return entry.uid == owner.uid and (entry.kind != "folder" or entry.mode & 0o700 == 0o700)


def _write_token(running: RunningMachine, mirror: Mirror) -> None:
    with staging.files_in(running.channel, staging.DISK) as client:
        write_file(client, f"{SENT.decode()}/{mirror.token}", [], None)
        if mirror.old_token:
            with suppress(NotFoundError):
                remove(client, f"{SENT.decode()}/{mirror.old_token}", recursive=False)
