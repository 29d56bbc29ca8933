"""Freezes a machine's disks, by putting a new overlay on top of each.

The caller holds the layers lock. The record always lists layers that produce the correct data: a
new overlay is recorded before it is used, and a file is deleted only after it is unlisted.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from smolpack.bundle.signatures.admission import admit
from smolpack.errors import Error, UnsupportedError
from smolpack.fs.ext4.scrub import needs_recovery
from smolpack.guest import lifecycle, pausing
from smolpack.guest.channel import Channel
from smolpack.launcher.memory import saving_memory
from smolpack.launcher.vm_config import DEVICES, RAM
from smolpack.machine.checkpoint.stack import Stack, shortened
from smolpack.machine.host_values import HostValues
from smolpack.machine.layers import open_disks, record_growth, share_file, sweep, with_new_overlay
from smolpack.machine.record import Chain, Frozen, MachineStore
from smolpack.machine.running import RunningMachine, SupervisorHooks
from smolpack.machine.setup import Setup
from smolpack.machine.suspension import memory_folder
from smolpack.smolfile.settings import Settings
from smolpack.support import report


def freeze_stopped(store: MachineStore, lock: int, memory: Path | None = None) -> Frozen:
    """Freeze a stopped or suspended machine. `lock` is the disks lock, which the caller holds.

    If `memory` is a folder, a suspended machine's memory is linked there.
    """
    if not all(_is_clean(store.folder, chain) for chain in store.record().disks.values()):
        _recover(store, lock)
    record = store.record()
    chains = {name: shortened(store.folder, name, chain) for name, chain in record.disks.items()}
    _record(
        store, {name: with_new_overlay(store.folder, name, chain) for name, chain in chains.items()}
    )
    sweep(store)
    frozen = replace(record, disks=chains, suspended=None)
    if not (memory and record.suspended):
        return Frozen(frozen)
    for name in (RAM, DEVICES):
        share_file(memory_folder(store) / name, memory / name)
    return Frozen(frozen, 0, record.suspended.needs, record.suspended.held_secrets)


def freeze_running(store: MachineStore, running: RunningMachine, memory: Path | None) -> Frozen:
    """Freeze a running machine. If `memory` is a folder, save RAM there at the same instant."""
    vm, channel, folder = running.vm, running.channel, store.folder
    if memory and vm.has_shares:
        raise UnsupportedError(
            "QEMU cannot save the memory of a machine whose volumes use 9p",
            "Omit --with-memory to save only the disks, or give the volumes without `:9p`.",
        )
    record = store.record()
    chains = {name: with_new_overlay(folder, name, chain) for name, chain in record.disks.items()}
    switch = vm.layers.prepare({name: folder / each.overlays[0] for name, each in chains.items()})
    lifecycle.sync(channel)  # so that the freeze has little left to write
    with ExitStack() as stack:
        copy_memory = stack.enter_context(saving_memory(vm, memory)) if memory else None
        with ExitStack() as held, ExitStack() as unless_tried:
            unless_tried.callback(_record, store, record.disks)
            _record(store, chains)
            began = time.monotonic()
            held.enter_context(guest_held(running, for_memory=bool(memory)))
            unless_tried.pop_all()  # a switch that times out may still happen
            switch()
            if copy_memory:
                copy_memory()
        held_ms = round(1000 * (time.monotonic() - began), 3)
    # Only now is QEMU known to write to the top overlay. An earlier failure may have left one
    # unused.
    _shorten(store, running)
    frozen = {
        name: replace(chain, overlays=chain.overlays[1:])
        for name, chain in store.record().disks.items()
    }
    needs = dict(running.needs) if memory else None
    return Frozen(replace(record, disks=frozen), held_ms, needs, running.has_held_secrets)


@contextmanager
def guest_held(
    running: RunningMachine, *, for_memory: bool, on_frozen: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Keep the disks clean and unchanged. With `for_memory`, keep the whole guest still.

    `on_frozen` is called once the disks are frozen, while the guest still answers.
    """
    channel = running.channel
    with ExitStack() as held:
        if for_memory:
            held.enter_context(pausing.processes_frozen(channel))
            if running.volumes:  # or a copy would later write these pages over newer data
                lifecycle.sync(channel)
        held.enter_context(pausing.disks_frozen(channel))
        on_frozen()
        if for_memory:
            if running.volumes:  # last, as a write to a disk may be waiting for a volume
                held.enter_context(running.volumes.saved_in_guest())
            held.enter_context(pausing.init_silent(channel))
            held.enter_context(running.vm.paused())  # swap is written even when frozen
        yield


def _shorten(store: MachineStore, running: RunningMachine) -> None:
    folder = store.folder
    for name, chain in store.record().disks.items():
        if (short := shortened(folder, name, chain)) != chain:
            overlays = [folder / each for each in short.overlays[1:]]
            running.vm.layers.set_backing(name, overlays, folder / short.base)
            _record(store, {name: short})
    sweep(store)


def _record(store: MachineStore, chains: Mapping[str, Chain]) -> None:
    store.change(lambda record: replace(record, disks={**record.disks, **chains}))


def _is_clean(folder: Path, chain: Chain) -> bool:
    with Stack(folder, chain) as stack:
        return chain.filesystem_size == chain.size and not needs_recovery(stack.read)


def _recover(store: MachineStore, lock: int) -> None:
    """Replay the journals."""
    report.step(f"Mounting the disks of {store.name}, to leave them clean")
    with disks_mounted(store, lock):
        pass


@contextmanager
def disks_mounted(store: MachineStore, lock: int) -> Iterator[Channel]:
    """Boot a stopped machine's kernel, with no grants and no commands."""
    if store.record().suspended:
        raise Error(
            f"{store.name} is suspended, and a change to its disks would discard its processes",
            f"Run `smolpack stop {store.name}` first.",
        )
    bundle = admit(store.library, store.bundle()).bundle
    record = store.change(lambda record: replace(record, resumes=False))
    settings = record.setup.over(bundle.config.settings)
    setup = Setup(Settings(cpus=settings.cpus, memory=settings.memory), accel=record.setup.accel)
    disks = open_disks(store, bundle, settings)
    hooks = SupervisorHooks(store.name, [lock])
    with RunningMachine(bundle, setup, HostValues(), disks, hooks=hooks) as running:
        yield running.channel
        lifecycle.shut_down_disks(running.channel)
    record_growth(store)
