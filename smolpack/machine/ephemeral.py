"""Ephemeral machines, which have no name and run inside this process.

An ephemeral machine can start before its bundle has been fully downloaded.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from smolpack.bundle.disk_cache import cached_path
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import Admitted
from smolpack.errors import Error, LaunchError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest.lifecycle import COMMON_FILES, DISKS
from smolpack.guest.spawn import program_paths
from smolpack.launcher.vm_config import Disk, Export
from smolpack.library.library import Library
from smolpack.machine.host_values import HostValues
from smolpack.machine.layers import bundle_disks, saved_memory, share_file, stored_layer
from smolpack.machine.record import Chain, Frozen, MachineStore, Record
from smolpack.machine.running import RunningMachine
from smolpack.machine.setup import DEFAULT_HOST_NAME, Setup
from smolpack.smolfile.settings import Settings
from smolpack_registry.durable import locked

if TYPE_CHECKING:
    from smolpack.transfer.lazy import LazyBundle
    from smolpack.transfer.read_hints import Recording


def start_machine(
    admitted: Admitted,
    setup: Setup,
    host_values: HostValues,
    *,
    cold: bool,
    resume: bool,
    recording: "Recording | None" = None,
) -> RunningMachine:
    bundle = admitted.bundle
    with ExitStack() as stack:
        settings = setup.over(bundle.config.settings)
        lazy = None if recording else _fetch_lazily(bundle, settings)
        if lazy:
            stack.callback(lazy.close)
        disks = bundle_disks(bundle, settings, lazy)
        if recording:
            for name in disks.keys() & bundle.config.parts.keys():
                disks[name] = _recorded(disks[name], partial(recording.note, name))
        memory = saved_memory(bundle) if resume else None
        try:
            machine = RunningMachine(
                bundle, setup, host_values, disks, cold=cold, memory=memory, lazy=lazy
            )
        except LaunchError:
            if lazy:
                lazy.raise_failure()  # report the real cause; the guest saw only an I/O error
            raise
        stack.pop_all()
    return machine


def _recorded(disk: Disk, note: Callable[[int, int], None]) -> Disk:
    """Serve a disk as a lazy boot would, so that each of the guest's reads is seen."""
    descriptor = os.open(disk.path, os.O_RDONLY)

    def read(offset: int, size: int) -> bytes | None:
        with suppress(Error, OSError):
            note(offset, size)
            return os.pread(descriptor, size, offset)
        return None

    weakref.finalize(read, os.close, descriptor)
    return disk._replace(export=Export(disk.stored_size, read, lambda: False))


def _fetch_lazily(bundle: OpenedBundle, settings: Settings) -> "LazyBundle | None":
    if bundle.remote is None or bundle.library.has(bundle.id):
        bundle.pull()
        return None
    # A local boot need not import these.
    from smolpack.transfer.lazy import LazyBundle
    from smolpack.transfer.lazy_files import TooManyExtentsError

    disks = [name for name in DISKS if name in bundle.config.parts]
    uncached = [name for name in disks if not cached_path(bundle, name).exists()]
    first_files = [*COMMON_FILES, *program_paths(settings.workload(), settings.search_path)]
    try:
        return LazyBundle(bundle, bundle.remote, uncached, first_files)
    except TooManyExtentsError:
        bundle.pull()
        return None


class EphemeralStore(MachineStore):
    def __init__(self, library: Library, name: str, folder: Path, record: Record) -> None:
        super().__init__(library, name, folder)
        self._record = record

    def record(self) -> Record:
        return self._record

    def change(self, edit: Callable[[Record], Record]) -> Record:
        self._record = edit(self._record)
        return self._record

    def layers_lock(self, *, wait: bool = True) -> AbstractContextManager[object]:
        (self.folder / "layers.lock").touch()
        return locked(self.folder / "layers.lock", wait=wait)


class EphemeralMachine:
    def __init__(
        self, running: RunningMachine, resources: ExitStack, store: MachineStore | None = None
    ) -> None:
        """Wrap a running machine. Closing `resources` ends the machine."""
        self.running, self._store = running, store
        self.close = resources.close
        self.is_running = running.is_running
        self._opening = threading.Lock()
        running.reclaimer.free_frozen = self._free_frozen

    @property
    def store(self) -> MachineStore:
        """Return the store, which is created on first use. The caller must block `gc`."""
        with self._opening:
            self._store = self._store or self._open_store()
            return self._store

    def freeze(self, memory: Path | None) -> Frozen:
        from smolpack.machine.checkpoint.freeze import freeze_running  # rarely needed

        return freeze_running(self.store, self.running, memory)

    def _free_frozen(self) -> bool:
        from smolpack.machine.dead_clusters import free_dead_clusters  # rarely needed

        return self._store is None or free_dead_clusters(self._store)

    def _open_store(self) -> MachineStore:
        running, bundle = self.running, self.running.bundle
        if not running.is_running():
            raise running.channel.await_end()
        bundle.pull()
        disks, chains = bundle_disks(bundle, running.settings), {}
        for name in WRITABLE_DISKS:
            base, top = f"{name}.raw", running.vm.layers.first_overlay(name).name
            (running.folder / base).unlink(missing_ok=True)
            share_file(disks[name].path, running.folder / base)
            chains[name] = Chain(
                (top,), base, disks[name].size, disks[name].size, stored=stored_layer(bundle, base)
            )
        record = replace(Record.of(bundle, running.setup, chains), initialised=True)
        return EphemeralStore(bundle.library, DEFAULT_HOST_NAME, running.folder, record)
