"""Replaces a named machine's disks, after saving the old disks as a checkpoint."""

from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import Admitted
from smolpack.format.config import Config
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.machine.checkpoint.freeze import freeze_stopped
from smolpack.machine.checkpoint.rewind import rewound
from smolpack.machine.checkpoint.take import Taken, take
from smolpack.machine.dead_clusters import free_dead_clusters
from smolpack.machine.host_values import check_host_values
from smolpack.machine.layers import new_chains, sweep, wanted_size
from smolpack.machine.record import Record, StoredMachine
from smolpack.machine.setup import Setup
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.suspension import clear_up
from smolpack.support import report
from smolpack.support.text import short_id

# Changes a machine's record, given the config of the machine's new bundle.
Edit = Callable[[Record, Config], Record]


def replace_disks(
    machine: NamedMachine,
    message: str | None,
    choose: Callable[[OpenedBundle | None], Admitted],
    setup: Setup,
    *,
    resumes: bool = False,
    edit: Edit = lambda record, _: record,
) -> Taken | None:
    """Replace the disks with those of the bundle that `choose` returns.

    The old disks are first saved as a checkpoint with `message`, unless that is None. A running
    machine is restarted, and a suspended one is stopped. `setup` is the setup that the machine
    will have after `edit`.
    """
    stored, saved = machine.stored, None
    with ExitStack() as afterwards, stored.layers_lock():
        if machine.is_running():
            check_host_values(
                stored.library, setup.grants
            )  # fail now if the machine could not restart
            afterwards.callback(lambda: machine.start().close())
        elif message and stored.record().suspended:
            machine.stop()  # so that the checkpoint has what its programs had yet to write
        with machine.kept_stopped(discard=message is None) as lock:
            if message:
                saved = take(stored, lambda _: freeze_stopped(stored, lock), message)
                report.note(
                    f"the previous state of {stored.name} is saved in the checkpoint "
                    f"{short_id(saved.bundle.id)}"
                )
            present = saved.bundle if saved else None
            _install(stored, present, choose(present), setup, resumes, edit)
    free_dead_clusters(stored)
    return saved


def _install(
    stored: StoredMachine,
    present: OpenedBundle | None,
    target: Admitted,
    setup: Setup,
    resumes: bool,
    edit: Edit,
) -> None:
    bundle = target.bundle
    bundle.pull()
    settings, folder = setup.over(bundle.config.settings), stored.folder
    patched = {
        name: chain
        for name, old in (stored.record().disks.items() if present else ())
        if present
        and (chain := rewound(folder, name, old, present, bundle, wanted_size(name, settings)))
    }
    others = [name for name in WRITABLE_DISKS if name not in patched]
    disks = dict(sorted((patched | new_chains(folder, bundle, settings, others)).items()))

    def install(old: Record) -> Record:
        # Steps that were given for the old disks must not run on these.
        kept = replace(old.setup, settings=replace(old.setup.settings, init=()))
        record = Record.of(bundle, kept, disks, resumes=resumes)
        return edit(replace(record, created=old.created), bundle.config)

    was_suspended = stored.record().suspended
    try:
        stored.change(install)
        if was_suspended:
            clear_up(stored)
    finally:
        sweep(stored)
