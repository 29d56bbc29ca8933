"""Guards against symlinks that a guest has left in a volume, to lead us to other host paths."""

import os
from collections.abc import Iterable, Iterator

from smolpack.errors import NotFoundError, UsageError
from smolpack.limits import MAX_SYMLINK_HOPS
from smolpack.machine.setup import Mount

_NAME_IT = "If you mean the place that it leads to, name that."


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def guest_can_write(path: str, volumes: Iterable[Mount]) -> bool:
    return any(is_within(path, each.host) for each in volumes if not each.read_only)


def check_unplanted(path: str, volumes: Iterable[Mount]) -> None:
    """Refuses a path that leaves the writable volumes by a symlink inside one of them."""
    volumes = list(volumes)
    for link in _symlinks_on(path):
        holders = [each for each in volumes if guest_can_write(link, [each])]
        if holders and not guest_can_write(os.path.realpath(path), holders):
            raise UsageError(
                f"{path} leads through {link}, a symlink that the guest can change", _NAME_IT
            )


def check_unmoved(volume: Mount) -> None:
    if os.path.realpath(volume.host) != volume.host:
        raise UsageError(f"the volume {volume.host} has become a symlink", _NAME_IT)
    if not os.path.isdir(volume.host):
        raise NotFoundError(f"the volume {volume.host} is not a folder that exists")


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
