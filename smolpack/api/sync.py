"""Checks the arguments of `Machine.sync`, and finds what there is to sync."""

from typing import get_args

from smolpack.errors import UsageError
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.sync import trips
from smolpack.machine.sync.apply import Options, Side, Synced, summarise
from smolpack.machine.sync.staged import Backend, staged_volumes, sync_staged


def sync_machine(machine: Backend, dry_run: bool, two_way: bool, prefer: Side | None) -> Synced:
    """Sync the machine. The caller must block `gc`."""
    if prefer not in (None, *get_args(Side)):
        raise UsageError(f"prefer must be host or machine, not {prefer!r}")
    options, staged = Options(dry_run, prefer), staged_volumes(machine.store)
    stored = machine.stored if isinstance(machine, NamedMachine) else None
    if not (staged or (stored and trips.synced_volumes(stored))):
        raise UsageError(
            "the machine has no staged volume, and none that a handoff has synced",
            "Add one with -v FOLDER:PATH:staged. Edits to an ordinary volume need no sync.",
        )
    changes = trips.sync_returned(stored, options) if stored else []
    if staged:
        changes += sync_staged(machine, options, two_way=two_way)
    return summarise(changes)
