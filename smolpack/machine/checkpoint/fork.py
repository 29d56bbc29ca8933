"""Forks a machine. Each fork shares the frozen layers, and optionally the saved memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from smolpack.bundle.signatures.admission import Admitted, admit
from smolpack.errors import UsageError
from smolpack.launcher.vm_config import Memory
from smolpack.machine.ephemeral import EphemeralMachine, EphemeralStore
from smolpack.machine.host_values import HostValues, check_host_values, read_host_values
from smolpack.machine.layers import open_disks, record_growth, share_file, with_new_overlay
from smolpack.machine.provisioning import initialise, prepare_workload
from smolpack.machine.record import MachineStore, Record, add_machine, check_free
from smolpack.machine.running import RunningMachine, SupervisorHooks
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.supervisor.messages import SavedMemory
from smolpack.machine.volumes import over_9p
from smolpack.support import report
from smolpack.support.text import timestamp
from smolpack.support.threads import map_ordered
from smolpack_registry.durable import random_name

Fork = TypeVar("Fork")

Backend = NamedMachine | EphemeralMachine


def named_forks(
    source: MachineStore,
    frozen: Record,
    names: Sequence[str],
    memory: SavedMemory | None,
    *,
    start: bool,
) -> list[NamedMachine]:
    """Create a named fork for each name. If any fork fails, delete them all."""
    with ExitStack() as on_failure:

        def make(name: str) -> NamedMachine:
            fork = NamedMachine(add_machine(source.library, name, partial(_share, source, frozen)))
            on_failure.callback(fork.delete, force=True)
            if start:
                fork.start(memory=memory).close()
            return fork

        forks = _in_parallel(make, names)
        on_failure.pop_all()
    return forks


def ephemeral_forks(
    source: MachineStore,
    frozen: Record,
    admitted: Admitted,
    count: int,
    memory: Memory | None,
    host_values: HostValues,
) -> list[EphemeralMachine]:
    library, bundle = source.library, admitted.bundle
    with ExitStack() as on_failure:

        def make(name: str) -> EphemeralMachine:
            with ExitStack() as stack:
                folder = stack.enter_context(library.scratch())
                record = _share(source, frozen, folder)
                store, setup = EphemeralStore(library, name, folder, record), record.setup
                disks = open_disks(store, bundle, setup.over(bundle.config.settings))
                running = stack.enter_context(
                    RunningMachine(
                        bundle,
                        setup,
                        host_values,
                        disks,
                        memory=memory,
                        hooks=SupervisorHooks(name),
                    )
                )
                if not record.initialised:
                    initialise(running, record.init_ran)
                prepare_workload(running)
                record_growth(store)
                store.change(lambda record: replace(record, initialised=True))
                fork = EphemeralMachine(running, stack.pop_all(), store)
            on_failure.callback(fork.close)
            return fork

        forks = _in_parallel(
            make, [f"{source.name[:54]}-{random_name()[:8]}" for _ in range(count)]
        )
        on_failure.pop_all()
    return forks


def _in_parallel(make: Callable[[str], Fork], names: Sequence[str]) -> list[Fork]:
    reporter = report.current()

    def reported(name: str) -> Fork:
        with report.reporting(reporter):
            return make(name)

    return list(map_ordered(reported, names))


def _share(source: MachineStore, frozen: Record, folder: Path) -> Record:
    disks = {}
    for name, chain in frozen.disks.items():
        for layer in (*chain.overlays, chain.base):
            share_file(source.folder / layer, folder / layer)
        disks[name] = with_new_overlay(folder, name, chain)
    setup = replace(frozen.setup, grants=replace(frozen.setup.grants, ports=()))
    return replace(frozen, created=timestamp(), setup=setup, disks=disks, handed_off=None)


def fork(source: Backend, forks: int | Sequence[str], *, with_memory: bool) -> Sequence[Backend]:
    """Create named forks, or a number of ephemeral forks. The caller must block `gc`."""
    store = source.store
    library, grants = store.library, store.record().setup.grants
    wanted = _checked(forks)
    for name in () if isinstance(wanted, int) else wanted:
        check_free(library, name)
    admitted = admit(library, store.bundle())
    is_running = source.is_running() or (with_memory and store.record().suspended is not None)
    if isinstance(source, EphemeralMachine):
        host_values = source.running.host_values
    elif isinstance(wanted, int):
        host_values = read_host_values(library, grants)
    elif is_running:
        check_host_values(library, grants)
    if grants.ports:
        report.note("a fork publishes no ports, because the source machine uses them")
    has_9p = bool(over_9p(grants.volumes, admitted.bundle))
    if has_9p and is_running and with_memory:
        report.note("QEMU cannot copy the memory of a machine that uses 9p, so the forks boot cold")
    with library.scratch() as folder, store.layers_lock():
        frozen = source.freeze(folder if with_memory and not has_9p else None)
        needs = frozen.memory
        if is_running and with_memory and not (needs or has_9p):
            report.note(f"{store.name} stopped during the fork, so the forks boot cold")
        if isinstance(wanted, int):
            memory = Memory.in_folder(folder, needs, frozen.held_secrets) if needs else None
            return ephemeral_forks(store, frozen.record, admitted, wanted, memory, host_values)
        saved = SavedMemory(str(folder), needs, frozen.held_secrets) if needs else None
        return named_forks(store, frozen.record, wanted, saved, start=is_running)


def _checked(forks: int | Sequence[str]) -> int | Sequence[str]:
    if isinstance(forks, int):
        if forks < 1:
            raise UsageError("the number of forks must be at least 1")
        return forks
    names = [forks] if isinstance(forks, str) else list(forks)
    if not names or len(set(names)) < len(names):
        raise UsageError("each fork needs a unique name")
    return names
