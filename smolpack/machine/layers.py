"""Manages a machine's disk files: raw bases from its bundle, and qcow2 overlays for changes."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from smolpack.bundle.disk_cache import cached_file, cached_path, part_file
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import DamagedError, NotFoundError
from smolpack.format.config import DEVICES, MEMORY
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.launcher.qcow2 import create_overlay
from smolpack.launcher.vm_config import Disk, Export, Memory
from smolpack.library.paths import LAYER_NAME
from smolpack.limits import GIB
from smolpack.machine.record import Chain, MachineStore, Record, StoredMachine
from smolpack.machine.suspension import delete_memory
from smolpack.smolfile.settings import DEFAULT_OVERLAY_GIB, DEFAULT_STORAGE_GIB, Settings
from smolpack.support import report
from smolpack.support.files import copy_sparse, own_entries
from smolpack_registry.durable import locked, random_name, sync_path

if TYPE_CHECKING:
    from smolpack.transfer.lazy import LazyBundle


# The folders at the root of each writable disk.
DISK_FOLDERS = {"delta": (b"upper", b"work"), "workspace": (b"workspace",)}


def wanted_size(disk: str, settings: Settings) -> int:
    if disk == "delta":
        return (settings.overlay or DEFAULT_OVERLAY_GIB) * GIB
    return (settings.storage or DEFAULT_STORAGE_GIB) * GIB


def bundle_disks(
    bundle: OpenedBundle,
    settings: Settings,
    lazy: "LazyBundle | None" = None,
    writable: Sequence[str] = WRITABLE_DISKS,
) -> dict[str, Disk]:
    """Return the bundle's disks, adding a blank one for each that is missing.

    A disk from the bundle can grow to the size in `settings`, but cannot shrink.
    """

    def from_part(name: str, least_size: int = 0) -> Disk:
        size = bundle.config.parts[name].size
        if lazy and name in lazy.disks:
            export = Export(size, partial(lazy.read, name), lazy.is_waiting)
            return Disk(cached_path(bundle, name), max(size, least_size), export=export)
        return Disk(part_file(bundle, name), max(size, least_size))

    disks = {"rootfs": from_part("rootfs")}
    for name in writable:
        size = wanted_size(name, settings)
        if part := bundle.config.parts.get(name):
            if size < part.size:
                report.note(f"the {name} stays at {part.size // GIB} GiB: a disk cannot shrink")
            disks[name] = from_part(name, size)
        else:
            fill = partial(format_blank, name, size)
            disks[name] = Disk(cached_file(bundle.library, f"blank-{name}-{size}", fill), size)
    return disks


def saved_memory(bundle: OpenedBundle) -> Memory | None:
    lineage = bundle.config.checkpoint
    if not (lineage and lineage.memory and bundle.config.has_saved_memory):
        return None

    def files() -> tuple[Path, Path]:
        ram = part_file(bundle, MEMORY)
        ram.chmod(0o600)  # QEMU opens it for writing, even for a mapping that never writes to it
        return ram, part_file(bundle, DEVICES)

    return Memory(lineage.memory, files, lineage.held_secrets or lineage.confidential)


def format_blank(name: str, size: int, descriptor: int) -> None:
    # Slow to import, and needed once for each size.
    from smolpack.fs.ext4.write import write_ext4
    from smolpack.fs.tree import new_folder

    write_ext4(descriptor, size, name, {folder: new_folder() for folder in DISK_FOLDERS[name]})


def new_chains(
    folder: Path, bundle: OpenedBundle, settings: Settings, names: Sequence[str] = WRITABLE_DISKS
) -> dict[str, Chain]:
    disks = bundle_disks(bundle, settings, writable=names)
    chains = {}
    for name in names:
        disk, base = disks[name], f"{name}-{random_name()}.raw"
        # The machine keeps its own link, since `gc` drops the cache.
        share_file(disk.path, folder / base)
        chains[name] = Chain(
            (new_overlay(folder, name, disk.size),),
            base,
            disk.size,
            disk.stored_size,
            stored=stored_layer(bundle, base),
        )
    return chains


def stored_layer(bundle: OpenedBundle, base: str) -> str | None:
    """Return `base` if the next checkpoint can build on it, and otherwise None.

    The disks of a checkpoint with memory are not fully scrubbed, so nothing may build on them.
    """
    return None if MEMORY in bundle.config.parts else base


def share_file(source: Path, destination: Path) -> None:
    """Hard-link or copy a file that will never be written again."""
    try:
        os.link(source, destination)
    except OSError:
        copy_sparse(source, destination)
        sync_path(destination)


def new_overlay(
    folder: Path,
    disk: str,
    size: int,
    clusters: Sequence[int] = (),
    read: Callable[[int], bytes] = bytes,
) -> str:
    path = folder / f"{disk}-{random_name()}.qcow2"
    create_overlay(path, size, clusters, read)
    sync_path(path)
    sync_path(folder)
    return path.name


def with_new_overlay(folder: Path, disk: str, chain: Chain) -> Chain:
    """Return the chain with a new, empty overlay on top."""
    return replace(chain, overlays=(new_overlay(folder, disk, chain.size), *chain.overlays))


def open_disks(machine: MachineStore, bundle: OpenedBundle, settings: Settings) -> dict[str, Disk]:
    """Return the machine's disks, adding a larger overlay to any disk that must grow.

    The caller holds the disks lock.
    """
    chains = machine.record().disks
    grown = {
        name: with_new_overlay(machine.folder, name, replace(chain, size=size))
        for name, chain in chains.items()
        if (size := wanted_size(name, settings)) > chain.size
    }
    if grown:
        chains = machine.change(lambda record: replace(record, disks=chains | grown)).disks
    disks = {"rootfs": Disk(part_file(bundle, "rootfs"), bundle.config.parts["rootfs"].size)}
    for name, chain in chains.items():
        overlays = tuple(machine.folder / each for each in chain.overlays)
        disks[name] = Disk(
            machine.folder / chain.base,
            chain.size,
            overlays=overlays,
            filesystem_size=chain.filesystem_size,
        )
    return disks


def record_growth(machine: MachineStore) -> None:
    """Record that the guest has grown its filesystems and synced them."""

    def edit(record: Record) -> Record:
        disks = {
            name: replace(each, filesystem_size=each.size) for name, each in record.disks.items()
        }
        return replace(record, disks=disks)

    machine.change(edit)


def sweep(machine: MachineStore) -> None:
    """Delete the layers that the record no longer lists. The caller holds the layers lock."""
    listed = {machine.folder / name for name in machine.record().layers}
    present = set(own_entries(machine.folder, LAYER_NAME))
    if listed <= present:  # otherwise the record may be wrong, and the others needed
        for path in present - listed:
            path.unlink(missing_ok=True)


def sweep_if_idle(machine: StoredMachine) -> None:
    """Sweep the machine, unless its disks lock is held: the holder may have an unlisted layer."""
    with (
        suppress(BlockingIOError, FileNotFoundError, NotFoundError, DamagedError),
        locked(machine.folder / "lock", wait=False),
    ):
        sweep(machine)
        if not machine.record().suspended:  # a suspend or a resume was killed
            delete_memory(machine)


def is_whole(machine: StoredMachine) -> bool:
    """Return whether the record, bundle and layers all exist. A removed machine passes."""
    try:
        record = machine.record()
        has_layers = all((machine.folder / name).exists() for name in record.layers)
        return (has_layers and machine.library.has(record.bundle)) or machine.record() != record
    except NotFoundError:
        return True
    except DamagedError:
        return False
