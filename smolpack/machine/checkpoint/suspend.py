"""Suspends a running machine: saves its memory beside its disks, and ends its QEMU."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from smolpack.errors import Error, LaunchError, UnsupportedError
from smolpack.guest import lifecycle
from smolpack.launcher.memory import saving_memory
from smolpack.machine.checkpoint.freeze import guest_held
from smolpack.machine.last_trim import trim_frozen_disks
from smolpack.machine.record import MachineStore, Suspension
from smolpack.machine.running import RunningMachine
from smolpack.machine.suspension import delete_memory, memory_folder, set_suspension
from smolpack.support.failures import translated_errors
from smolpack_registry.durable import sync_path


def suspend_running(
    store: MachineStore,
    running: RunningMachine,
    suspension: Suspension,
    on_saved: Callable[[], None],
) -> None:
    """Suspend the machine, and call `on_saved` just before its QEMU ends.

    After a failure the machine runs on. The disks are clean throughout, in case we are killed.
    """
    vm, channel, folder = running.vm, running.channel, memory_folder(store)
    if vm.has_shares:
        raise UnsupportedError(
            f"QEMU cannot save the memory of {store.name}, because its volumes use 9p",
            "Give the volumes without `:9p`, or stop the machine instead.",
        )
    with ExitStack() as unless_saved, ExitStack() as held, ExitStack() as saving:
        unless_saved.callback(delete_memory, store)
        delete_memory(store)
        folder.mkdir(mode=0o700)
        lifecycle.sync(channel)  # so that the freeze has little left to write
        copy_memory = saving.enter_context(saving_memory(vm, folder))
        trim = partial(trim_frozen_disks, store, vm)
        held.enter_context(guest_held(running, for_memory=True, on_frozen=trim))
        copy_memory()
        saving.close()
        for path in (*folder.iterdir(), folder, store.folder, *vm.layers.written_files()):
            sync_path(path)
        try:
            set_suspension(store, suspension)
        except BaseException:
            # A commit that failed may still be on disk. The memory must go before the guest writes.
            delete_memory(store)
            with suppress(Error), translated_errors():
                sync_path(store.folder)
                set_suspension(store, None)
            raise
        unless_saved.pop_all()
        on_saved()
        channel.fail("the machine was suspended")
        channel.await_end()
        with suppress(LaunchError):  # there is no guest left to release
            held.close()
