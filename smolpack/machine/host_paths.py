"""Guards against symlinks that a guest left in a volume to redirect us to other host paths."""

import os
from collections.abc import Iterable, Iterator

from smolpack.errors import NotFoundError, UsageError
from smolpack.library.library import Library
from smolpack.library.machines import add_exposed_folder, exposed_folders
from smolpack.limits import MAX_SYMLINK_HOPS
from smolpack.machine.setup import Mount

_CLOCK_TICK = 0.01  # the resolution of file timestamps
_SYMLINK_HINT = "If you want the symlink's target, give that path instead."


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def record_exposure(library: Library, volumes: Iterable[Mount]) -> None:
    """Record the writable volumes, because a guest's files outlast its machine."""
    for folder in _writable(volumes).difference(exposed_folders(library)):
        add_exposed_folder(library, folder)


def guest_may_have_written(library: Library, path: str) -> bool:
    """Return whether `path` changed after its folder was first shared as a writable volume.

    Only the last component of `path` may be a symlink. The check uses ctime, which a guest cannot
    set back.
    """
    changed = max(os.lstat(path).st_ctime, os.stat(path).st_ctime)
    return any(
        is_within(place, folder) and since < changed + _CLOCK_TICK
        for folder, since in exposed_folders(library).items()
        for place in (path, os.path.realpath(path))
    )


def check_no_guest_symlink(library: Library, path: str, volumes: Iterable[Mount]) -> None:
    """Reject a path that follows a symlink out of a folder that any guest could have written."""
    for link in _symlinks_on(path):
        for folder in _writable(volumes).union(exposed_folders(library)):
            if is_within(link, folder) and not is_within(os.path.realpath(path), folder):
                raise UsageError(
                    f"{path} leads through {link}, a symlink that a guest could have made",
                    _SYMLINK_HINT,
                )


def _writable(volumes: Iterable[Mount]) -> set[str]:
    return {each.host for each in volumes if not each.read_only}


def check_volume_path(volume: Mount) -> None:
    if os.path.realpath(volume.host) != volume.host:
        raise UsageError(f"the volume {volume.host} has become a symlink", _SYMLINK_HINT)
    if os.path.isdir(volume.host):
        return
    if not os.path.isfile(volume.host):
        raise NotFoundError(
            f"the volume {volume.host} does not exist, or is not a folder or a regular file"
        )
    if volume.use_9p:
        raise UsageError(
            f"the volume {volume.host} is a file, and 9p can share only a folder",
            "Leave out :9p, or share the file's folder.",
        )


def _symlinks_on(path: str) -> Iterator[str]:
    here, pending, hops = "/", os.path.join(os.getcwd(), path).split("/")[::-1], 0
    while pending and hops <= MAX_SYMLINK_HOPS:
        step = os.path.normpath(os.path.join(here, pending.pop()))
        if not os.path.islink(step):
            here = step
            continue
        yield step
        hops += 1
        here, pending = "/", pending + os.path.join(here, os.readlink(step)).split("/")[::-1]
