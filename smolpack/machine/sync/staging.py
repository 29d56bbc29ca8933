"""Creates, mounts and deletes the copies of staged volumes. spec/machine.md has their layout.

A copy and its base are together on the workspace disk, so a fork or a rollback keeps them in step.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from smolpack.errors import Error, NotFoundError
from smolpack.fs import overlay
from smolpack.guest import file_operations, lifecycle
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel
from smolpack.guest.file_client import Do, FileClient, Request as FileRequest, shown
from smolpack.guest.file_entry import Entry, Item
from smolpack.guest.process import Call
from smolpack.guest.protocol import ENOENT, MAX_BLOCK, Program
from smolpack.guest.spawn import GuestProcess
from smolpack.guest.steps import adopt, make_folder, perform, read
from smolpack.limits import MAX_SYNC_BASE
from smolpack.machine.copy.rules import GuestPath
from smolpack.machine.setup import Mount
from smolpack.machine.sync.copies import without_special, write_to_copy
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.versions import Base, Scope
from smolpack.support import documents, report
from smolpack.support.text import format_size

if TYPE_CHECKING:
    from smolpack.machine.running import RunningMachine

DISK = "disks/workspace"  # as the guest's init sees it
STAGED, COPY, BASE = overlay.STAGED.decode(), "copy", "base"
ROOT = Account(0, 0, (0,), "/")

_PAST_THE_END = 1 << 40


def key_of(mount: Mount) -> str:
    """Name a volume's copy. A grant of another folder, or for another owner, gets a new copy."""
    return hashlib.sha256(
        documents.dump([mount.host, mount.guest, mount.uid, mount.gid])
    ).hexdigest()[:32]


def folder_of(mount: Mount) -> str:
    return f"{DISK}/{STAGED}/{key_of(mount)}"


def copy_of(mount: Mount) -> str:
    return f"{folder_of(mount)}/{COPY}"


@contextmanager
def files_in(channel: Channel, folder: str, account: Account = ROOT) -> Iterator[FileClient]:
    """Serve the files in one of init's folders, which need not be visible in the machine."""
    call = Call(workdir=folder, program=Program.FILE_SERVER)
    with GuestProcess(channel, call, account, lambda: None) as process:
        yield FileClient(process)


def stage_volumes(machine: "RunningMachine") -> None:
    mounts = machine.setup.grants.volumes
    others = [*machine.kept_folders, *(each.guest for each in mounts)]
    for mount in (each for each in mounts if each.staged):
        try:
            owner = _owner(machine, mount)
        except NotFoundError:  # `init` has yet to create the user
            owner = ROOT
        _stage(machine.channel, mount, Scope(machine.bundle.library, mount, others), owner)


def _owner(machine: "RunningMachine", mount: Mount) -> Account:
    if mount.uid is None:
        return machine.account(machine.settings.user or "0")
    return machine.account(f"{mount.uid}:{'' if mount.gid is None else mount.gid}")


def _stage(channel: Channel, mount: Mount, scope: Scope, owner: Account) -> None:
    """Copy the volume to the machine's disk, unless an earlier start has done so."""
    place = folder_of(mount)
    if channel.call([read(f"{place}/{BASE}", _PAST_THE_END).request])[0].status != -ENOENT:
        return
    report.step(f"Copying {shown(mount.host)} to {shown(mount.guest)}")
    discard(channel, [key_of(mount)])  # the base is written last, so this copy is incomplete
    perform(channel, [make_folder(f"{DISK}/{STAGED}", 0o700), make_folder(place, 0o777)])
    try:
        with HostFolder(mount, scope) as folder, files_in(channel, place, owner) as client:
            versions = write_to_copy(client, COPY, folder, without_special(folder.scan()))
            lifecycle.sync(channel)
            write_base(client, Base(versions))
    except Error as error:
        if type(error) not in (Error, NotFoundError):
            raise
        raise type(error)(
            f"cannot stage {shown(mount.guest)}: {error.message}",
            f"To leave out a folder, add -v {shown(mount.guest)}/FOLDER. If the machine's disk is "
            "full, raise --storage.",
        ) from None
    lifecycle.sync(channel)


def write_base(client: FileClient, base: Base) -> None:
    data = documents.dump(base)
    if len(data) > MAX_SYNC_BASE:
        raise Error(f"the list of the volume's files is larger than {format_size(MAX_SYNC_BASE)}")
    blocks = (data[at : at + MAX_BLOCK] for at in range(0, len(data), MAX_BLOCK))
    entry = Entry(BASE, "file", len(data), 0o600, 0, 0, 0)
    GuestPath(client, BASE).write(None, [Item((), entry)], iter([blocks]))


def adopt_copies(machine: "RunningMachine") -> None:
    """Give the machine's user each copy that is root's, as it is if `init` created the user."""
    for mount in machine.setup.grants.volumes:
        if mount.staged and mount.uid is None:
            _give_to(machine.channel, mount, _owner(machine, mount))


def _give_to(channel: Channel, mount: Mount, owner: Account) -> None:
    with files_in(channel, folder_of(mount)) as client:
        top = client.status(COPY, follow=False)
        items = [] if top.uid else file_operations.walk(client, COPY, top)
    # The top is last, so that the next start finishes the job if this one is interrupted.
    paths = (
        file_operations.below(copy_of(mount), names)
        for names, entry in reversed(items)
        if entry.kind != "symlink"
    )
    perform(channel, [adopt(path, owner.uid, owner.gid) for path in paths])


def discard(channel: Channel, keys: Sequence[str] | None = None) -> None:
    """Delete the copies with these keys, or else every copy."""
    paths = [STAGED] if keys is None else [f"{STAGED}/{key}" for key in keys]
    with files_in(channel, DISK) as client:
        # A base goes first, so that a copy which is half deleted is never synced.
        bases = (FileRequest(Do.UNLINK, f"{path}/{BASE}") for path in paths)
        list(client.ask_each(bases))
        for path in _existing(client, paths):
            file_operations.remove(client, path, recursive=True)


def _existing(client: FileClient, paths: Iterable[str]) -> list[str]:
    answers = client.ask_each(FileRequest(Do.STATUS, path, (False,)) for path in paths)
    return [answer.path for answer in answers if answer.outcome() != ENOENT]
