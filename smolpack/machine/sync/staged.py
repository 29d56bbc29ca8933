"""Syncs or discards a machine's staged volumes, whether the machine is running or stopped."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from smolpack.bundle.view import PartDisk, disk_root
from smolpack.errors import DamagedError, Error
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.overlay import File
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel
from smolpack.guest.file_client import FileClient, shown
from smolpack.guest.lifecycle import INIT_FOLDER
from smolpack.guest.process import Call
from smolpack.guest.protocol import Program
from smolpack.limits import MAX_COPY_DEPTH, MAX_SYNC_BASE
from smolpack.machine.checkpoint.freeze import disks_mounted
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.ephemeral import EphemeralMachine
from smolpack.machine.record import MachineStore
from smolpack.machine.setup import Mount
from smolpack.machine.state import LayersPart
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.sync import staging
from smolpack.machine.sync.apply import (
    Options,
    SyncChange,
    apply_to_host,
    describe_edits,
)
from smolpack.machine.sync.copies import Copy
from smolpack.machine.sync.merge import Listing, parent_of
from smolpack.machine.sync.staging import BASE, COPY, STAGED
from smolpack.machine.sync.two_way import Connect, apply_to_copy
from smolpack.machine.sync.versions import Base, Scope
from smolpack.machine.volumes import kept_folders
from smolpack.support import documents

Backend = NamedMachine | EphemeralMachine


class _Staged(NamedTuple):
    mount: Mount
    scope: Scope
    base: Base
    copy: Copy


def scope_in(store: MachineStore, mount: Mount) -> Scope:
    setup = store.record().setup
    mounts = setup.grants.volumes
    kept = kept_folders(setup.over(store.bundle().config.settings).requests.volumes, mounts)
    return Scope(store.library, mount, [*kept, *(each.guest for each in mounts)])


def staged_volumes(store: MachineStore) -> list[Mount]:
    return [each for each in store.record().setup.grants.volumes if each.staged]


def sync_staged(machine: Backend, options: Options, *, two_way: bool) -> list[SyncChange]:
    """Sync each staged volume, and store its new base. The caller must block `gc`."""
    store, changes = machine.store, []
    if store.record().resumes and not options.dry_run:
        raise Error(
            f"{store.name} has saved memory to resume, which a change to its disks would discard",
            f"Run `smolpack start {store.name}` first.",
        )
    with _frozen_copies(machine, staged_volumes(store)) as copies, ExitStack() as stack:
        guest = _Guest(machine, stack)
        for staged in copies:
            mount, scope, base, copy = staged
            made, versions = apply_to_host(
                store.library, mount, scope, copy, base.versions, options
            )
            changes += made
            connect = None if options.dry_run else guest.connector(staged)
            if two_way:
                made, versions = apply_to_copy(mount, scope, copy, versions, made, connect)
                changes += made
            if connect and (new := copy.base_with(versions)) != base:
                with connect() as client:
                    staging.write_base(client, new)
    return changes


def staged_edits(machine: Backend, mounts: Sequence[Mount], options: Options) -> list[SyncChange]:
    """Apply or list the edits to copies that are about to be dropped, and so need no new base."""
    library = machine.store.library
    with _frozen_copies(machine, mounts) as copies:
        return [
            change
            for mount, scope, base, copy in copies
            for change in apply_to_host(library, mount, scope, copy, base.versions, options).changes
        ]


def refuse_unsynced(machine: NamedMachine, mounts: Sequence[Mount], override: str) -> None:
    """Raise if the copies have edits that the host lacks, or if that cannot be checked."""
    name = machine.stored.name
    try:
        edits = staged_edits(machine, mounts, Options(dry_run=True))
    except Error as error:
        raise Error(
            f"cannot tell whether {name} has edits that are not synced: {error.message}",
            f"Pass {override} to discard any edits.",
        ) from None
    if edits:
        raise Error(
            f"{name} has edits that are not synced, to {describe_edits(edits)}",
            f"Apply them with `smolpack sync {name}`, or pass {override} to discard them.",
        )


def discard_copies(machine: NamedMachine, mounts: Iterable[Mount]) -> None:
    """Delete copies from a stopped machine's disk."""
    with _frozen_disk(machine) as top:
        keys = [key for key in map(staging.key_of, mounts) if top and top.child(key.encode())]
    if keys:
        with machine.while_stopped() as lock, disks_mounted(machine.stored, lock) as channel:
            staging.discard(channel, keys)


def decode_base(file: File) -> Base:
    try:
        if not file.is_file or file.status.size > MAX_SYNC_BASE:
            raise ValueError("it is too large, or is not a file")
        base: Base = documents.load(file.content.read(0, file.status.size), Base)
    except ValueError as error:
        raise DamagedError(
            f"the machine's record of a staged volume is damaged: {str(error)[:100]!a}",
            "Copy out the files that you need with `smolpack cp`. Then remove the volume with "
            "`smolpack update --remove-volume PATH --discard-edits`, and add it again.",
        ) from None
    # Real paths are of bounded depth and have their folders. Others could cost much more to merge.
    versions: Listing = {}
    for path in sorted(base.versions):
        if not path or (parent_of(path) in versions and path.count("/") < MAX_COPY_DEPTH):
            versions[path] = base.versions[path]
    return Base(versions, base.stamps)


@contextmanager
def _frozen_disk(machine: Backend) -> Iterator[File | None]:
    """Freeze the machine, and yield its folder of copies as it was at that instant."""
    store = machine.store
    with store.layers_lock():
        chain = machine.freeze(None).record.disks["workspace"]
        with Stack(store.folder, chain) as stack:
            disk = PartDisk(store.bundle(), "workspace", LayersPart(stack, chain))
            yield disk_root(Ext4(disk, "workspace")).child(STAGED.encode())


@contextmanager
def _frozen_copies(machine: Backend, mounts: Sequence[Mount]) -> Iterator[Iterator[_Staged]]:
    def copies(top: File) -> Iterator[_Staged]:
        for mount in mounts:
            place = top.child(staging.key_of(mount).encode())
            if not (place and (stored := place.child(BASE.encode()))):
                continue  # the next start will stage it
            if not (files := place.child(COPY.encode())):
                raise DamagedError(f"the machine has lost its copy of {shown(mount.guest)}")
            scope, base = scope_in(machine.store, mount), decode_base(stored)
            yield _Staged(mount, scope, base, Copy(files, scope, base))

    if not mounts:
        yield iter(())
        return
    with _frozen_disk(machine) as top:
        yield copies(top) if top else iter(())


class _Guest:
    """Writes to a machine's copies. A stopped machine boots with no grants, and runs nothing."""

    def __init__(self, machine: Backend, resources: ExitStack) -> None:
        self._machine, self._resources = machine, resources
        self._channel: Channel | None = None
        if isinstance(machine, EphemeralMachine):
            self._channel = machine.running.channel

    def connector(self, staged: _Staged) -> Connect:
        top = staged.copy.entries.get("")
        owner = Account(top.uid, top.gid, (top.gid,), "/") if top else staging.ROOT
        return lambda: self._files(staging.folder_of(staged.mount), owner)

    @contextmanager
    def _files(self, folder: str, owner: Account) -> Iterator[FileClient]:
        machine = self._machine
        if self._channel is None:
            assert isinstance(machine, NamedMachine)
            if machine.is_running() or machine.stored.record().suspended:
                user, workdir = f"{owner.uid}:{owner.gid}", f"{INIT_FOLDER}/{folder}"
                call = Call(workdir=workdir, user=user, program=Program.FILE_SERVER)
                with machine.spawn(call, stop_after=False) as process:
                    yield FileClient(process)
                return
            lock = self._resources.enter_context(machine.while_stopped())
            self._channel = self._resources.enter_context(disks_mounted(machine.stored, lock))
        with staging.files_in(self._channel, folder, owner) as client:
            yield client
