"""Chooses how each volume is served, and mounts the volumes in the guest."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from smolpack.bundle.disk_cache import part_file
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UnsupportedError
from smolpack.guest import lifecycle
from smolpack.guest.accounts import Account
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import ENOENT
from smolpack.guest.steps import (
    BIND,
    NODEV,
    READ_ONLY,
    REMOUNT,
    Step,
    make_folders,
    mount,
    perform,
    read,
    write,
)
from smolpack.launcher.boot_modes import note_not_resumed
from smolpack.launcher.vm_config import Memory, Share, share_tag
from smolpack.machine.grants import guest_path, valid_volumes
from smolpack.machine.host_paths import is_within
from smolpack.machine.setup import Mount
from smolpack.support import report

if TYPE_CHECKING:
    from smolpack.machine.running import RunningMachine
    from smolpack.machine.volume_link import VolumeLink

# Nothing is cached but mapped files, so each side sees the other's changes at once.
_9P_OPTIONS = "trans=virtio,version=9p2000.L,msize=512000,cache=mmap"
_STAGED_NEED = "staged volumes"


def over_9p(mounts: Iterable[Mount], bundle: OpenedBundle) -> list[Mount]:
    """Return the volumes that QEMU serves, by the user's choice or for lack of FUSE in the kit."""
    shared = [each for each in mounts if not each.staged]
    chosen = [each for each in shared if each.use_9p]
    return chosen if chosen == shared or _has_fuse(bundle) else shared


def _has_fuse(bundle: OpenedBundle) -> bool:
    if "fuse" in bundle.config.kit.modules:
        return True
    import mmap  # nearly every kit has the module

    with (
        part_file(bundle, "kernel").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as kernel,
    ):
        return kernel.find(b"fuse_inode\0") >= 0  # the name of the driver's slab cache


def as_9p_share(volume: Mount) -> Share:
    if os.path.isfile(volume.host):
        raise UnsupportedError(
            f"the kit has no FUSE, so the single file {volume.host} cannot be a volume",
            "Share its folder instead, or use a kernel that has FUSE_FS.",
        )
    if volume.uid is not None:
        report.note(f"with 9p, files in {volume.guest} keep the host's owners; uid= is ignored")
    return Share(volume.host, volume.read_only)


def with_staged(
    memory: Memory | None, mounts: Iterable[Mount]
) -> tuple[Memory | None, dict[str, str]]:
    """Return the memory to resume, unless its guest lacks a staged volume, and what to record."""
    needs = dict(memory.needs) if memory else {}
    saved, keys = needs.pop(_STAGED_NEED, "").split(), []
    for volume in (each for each in mounts if each.staged):
        from smolpack.machine.sync.staging import key_of  # few machines need it

        keys.append(key_of(volume))
        if memory and keys[-1] not in saved:
            note_not_resumed(f"it had no such volume at {volume.guest}")
            memory = None
    return memory and memory._replace(needs=needs), {_STAGED_NEED: " ".join(keys)} if keys else {}


def kept_folders(requested: Iterable[str], mounts: Sequence[Mount]) -> list[str]:
    """Return the volumes that have only a guest path. They stay on the machine's own disks."""
    lone = {guest_path(each) for each in valid_volumes(requested) if each.host is None}
    return sorted(lone - {"/", *(each.guest for each in mounts)})


def users_folders(machine: "RunningMachine") -> list[str]:
    """Return the kept folders that go to the machine's user. An image's VOLUME keeps its owner."""
    asked = kept_folders(machine.setup.settings.requests.volumes, ())
    images = set(machine.bundle.config.image_volumes).difference(asked)
    return [each for each in machine.kept_folders if each not in images]


def on_own_disk(path: str) -> str:
    """Return a path by which the guest's init can reach `path` underneath any mounts."""
    return (
        "disks/workspace" if is_within(path, lifecycle.WORKSPACE) else lifecycle.BARE_ROOT
    ) + path


def mount_volumes(
    channel: Channel, mounts: Sequence[Mount], kept: Sequence[str], link: "VolumeLink | None"
) -> None:
    steps: dict[str, list[Step]] = {}
    served = link.volumes if link else ()
    for number, volume in enumerate(e for e in mounts if not e.staged and e not in served):
        steps[volume.guest] = [
            mount(share_tag(number), volume.guest, "9p", _flags(volume), _9P_OPTIONS)
        ]
    for number, volume in enumerate(served):
        source = f"{lifecycle.VOLUMES}/{number}"
        steps[volume.guest] = [mount(source, volume.guest, "", BIND), remount(volume)]
    for volume in (each for each in mounts if each.staged):
        from smolpack.machine.sync.staging import copy_of  # few machines need it

        steps[volume.guest] = [mount(copy_of(volume), volume.guest, "", BIND)]
    covers = [*steps, *lifecycle.IN_MEMORY]
    for path in kept:
        steps[path] = make_folders(on_own_disk(path))
        if any(is_within(path, cover) for cover in covers):
            steps[path].append(mount(on_own_disk(path), path, "", BIND))
    files = {each.guest for each in mounts if os.path.isfile(each.host)}
    pending: list[Step] = []
    for path in sorted(steps):  # a folder sorts before those inside it
        if path in files:
            perform(channel, pending + make_folders(os.path.dirname(path)))
            # Creating a file also empties it, so do that only if there is none.
            is_missing = channel.call([read(path).request])[0].status == -ENOENT
            pending = [write(path, b"", 0o644)] if is_missing else []
        else:
            pending += make_folders(path)
        pending += steps[path]
    perform(channel, pending)


def remount(volume: Mount) -> Step:
    """Return the step that sets whether the guest takes a volume to be read-only."""
    return mount("", volume.guest, "", BIND | REMOUNT | _flags(volume))


def _flags(volume: Mount) -> int:
    return NODEV | (READ_ONLY if volume.read_only else 0)


def note_unwritable(mounts: Iterable[Mount], account: Account) -> None:
    """Print a note for each writable 9p volume whose host owner and mode keep `account` out."""
    for volume in mounts:
        folder = os.stat(volume.host)
        for_others = folder.st_mode & (0o020 if folder.st_gid in account.groups else 0o002)
        if not (volume.read_only or for_others or folder.st_uid == account.uid):
            report.note(
                f"{volume.guest} belongs to uid {folder.st_uid}, so the machine's user "
                f"({account.uid}) cannot write to it; pass -u {folder.st_uid} to run as the owner"
            )
