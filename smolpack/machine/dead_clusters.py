"""Frees the clusters of frozen overlays that no machine can read any more.

A cluster is dead for a machine once a higher overlay has replaced or discarded it. When it is dead
for every machine that links the file, a hole is punched in its place. The file's tables stay as
they are, so this copies nothing, changes no record, and is safe while the machines run.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from smolpack.errors import DamagedError, NotFoundError
from smolpack.launcher.qcow2 import CLUSTER, open_overlays, seen_through
from smolpack.machine.record import MachineStore, StoredMachine, all_machines
from smolpack.support.holes import has_data, punch_hole
from smolpack_registry.durable import locked, sync_path


def free_dead_clusters(store: MachineStore) -> bool:
    """Free what can be freed. Return False if a checkpoint, fork or reader was in the way."""
    try:
        with store.layers_lock(wait=False):
            for disk, chain in store.record().disks.items():
                for layer in chain.overlays[1:]:
                    _free(store, disk, layer)
    except BlockingIOError:
        return False
    except (OSError, DamagedError, NotFoundError):
        pass  # a machine is being removed, or its filesystem has no holes; this only saves space
    return True


def relatives(store: MachineStore) -> list[StoredMachine]:
    """Return the other named machines that share an overlay with this one."""
    with suppress(DamagedError, NotFoundError):
        layers = [each for chain in store.record().disks.values() for each in chain.overlays[1:]]
        return _others_with(store, layers)
    return []


def _others_with(store: MachineStore, layers: Sequence[str]) -> list[StoredMachine]:
    return [
        each
        for each in (all_machines(store.library) if layers else ())
        if each.folder != store.folder and any((each.folder / name).exists() for name in layers)
    ]


def _free(store: MachineStore, disk: str, layer: str) -> None:
    path, views = store.folder / layer, [_above(store, disk, layer)]
    if not (dead := _dead_ranges(path, views)):
        return
    with ExitStack() as locks:
        # Count the links first. A machine that is removed meanwhile then leaves one unexplained.
        status = path.stat()
        for other in _others_with(store, [layer]) if status.st_nlink > 1 else ():
            locks.enter_context(other.layers_lock(wait=False))
            if os.path.samestat((other.folder / layer).stat(), status):
                views.append(_above(other, disk, layer))
        if not len(views) == status.st_nlink == path.stat().st_nlink:
            return  # a new fork, a throw-away one or a backup has a link too
        if len(views) > 1 and not (dead := _dead_ranges(path, views)):
            return
        locks.enter_context(locked(path, wait=False))  # a `Stack` may be reading an older state
        for view in views:
            sync_path(view[0])  # what hides the clusters must survive a power cut
        with path.open("r+b", 0) as file:
            for start, end in dead:
                punch_hole(file.fileno(), start, end - start)
            os.fsync(file.fileno())


def _above(store: MachineStore, disk: str, layer: str) -> list[Path]:
    """Return the overlays above a layer, top first, or none if the machine does not list it."""
    overlays = store.record().disks[disk].overlays
    count = overlays.index(layer) if layer in overlays else 0
    return [store.folder / name for name in overlays[:count]]


def _dead_ranges(path: Path, views: Sequence[Sequence[Path]]) -> list[tuple[int, int]]:
    """Return the ranges of the file that still take space, and that every view hides."""
    with open_overlays([path]) as (overlay,), path.open("rb", 0) as file:
        dead = {table: overlay.contents(table).data for table in overlay.tables()}
        for view in views:
            with open_overlays(view) as above:
                for table in dead:
                    data, zeros = seen_through(above, table)
                    dead[table] &= data | zeros
        places = (at for table, mask in dead.items() if mask for at in overlay.places(table, mask))
        return [each for each in _joined(sorted(places)) if has_data(file.fileno(), *each)]


def _joined(places: Sequence[int]) -> Iterator[tuple[int, int]]:
    first = 0
    for count, place in enumerate(places, 1):
        if count == len(places) or places[count] != place + CLUSTER:
            yield places[first], place + CLUSTER
            first = count
