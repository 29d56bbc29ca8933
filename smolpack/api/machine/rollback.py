"""Replacing a named machine's disks, having first checkpointed them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from smolpack.api.bundle.finding import BundleLike, OpenOptions, located_of
from smolpack.api.machine.checkpoints import Checkpoint, take
from smolpack.api.machine.restoring import find_admitted, find_donor, with_workspace_of
from smolpack.bundle.signatures.admission import Admitted, admit
from smolpack.machine.credentials import look_up
from smolpack.machine.named.chains import new_chains, sweep
from smolpack.machine.named.client import NamedMachine
from smolpack.machine.named.stored import Record, StoredMachine
from smolpack.machine.state.freezing import freeze_stopped
from smolpack.support import report
from smolpack.support.options import check_options
from smolpack.support.text import short_id


class RollbackOptions(OpenOptions, total=False):
    trust_memory: bool
    discard: bool
    """Takes no checkpoint first. For disks that are too damaged for one."""


def rollback(
    machine: NamedMachine, bundle: BundleLike, options: RollbackOptions
) -> Checkpoint | None:
    check_options(options, RollbackOptions)
    with machine.stored.library.in_use():
        target, resumes = find_admitted(bundle, options)
        target.bundle.pull()
        message = None
        if not options.get("discard"):
            message = f"before a rollback to {short_id(target.bundle.id)}"
        return _swap(machine, message, lambda _: target, resumes=resumes)


def change_bundle(machine: NamedMachine, options: Mapping[str, Any]) -> None:
    """Gives it another `bundle`, or the workspace and homes of another (`workspace_from`)."""
    library = machine.stored.library
    bundle, donor = options.get("bundle"), options.get("workspace_from")
    with library.in_use():
        base = None if bundle is None else find_admitted(bundle, options, would_resume=False)[0]
        if base:
            base.bundle.pull()

        giver = None if donor is None else find_donor(donor, options)

        def choose(saved: Checkpoint | None) -> Admitted:
            assert saved is not None
            own = admit(library, located_of(saved))
            return with_workspace_of(base or own, giver or own)

        _swap(machine, "before a change of bundle", choose, resumes=False)


def _swap(
    machine: NamedMachine,
    message: str | None,
    choose: Callable[[Checkpoint | None], Admitted],
    *,
    resumes: bool,
) -> Checkpoint | None:
    """With no `message`, what is replaced is not saved. A machine that was running is restarted."""
    stored, saved = machine.stored, None
    with ExitStack() as afterwards, stored.turn():
        if machine.is_running():
            look_up(stored.library, stored.record().setup.grants)  # or it could not start again
            afterwards.callback(lambda: machine.start().close())
        with machine.kept_stopped() as lock:
            if message:
                saved = take(stored, lambda _: freeze_stopped(stored, lock), {"message": message})
                report.note(f"what {stored.name} had is in the checkpoint {short_id(saved.id)}")
            _install(stored, choose(saved), resumes)
    return saved


def _install(stored: StoredMachine, target: Admitted, resumes: bool) -> None:
    bundle = target.bundle
    bundle.pull()
    settings = bundle.config.settings
    disks = new_chains(stored.folder, bundle, stored.record().setup.over(settings))

    def edit(old: Record) -> Record:
        # Steps that were given for the old disks must not run on these.
        setup = replace(old.setup, settings=replace(old.setup.settings, init=()))
        return replace(Record.of(bundle, setup, disks, resumes=resumes), created=old.created)

    stored.change(edit)
    sweep(stored)
