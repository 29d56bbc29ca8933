"""Boots or resumes a named machine for its supervisor, and runs the steps before its workload."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import admit
from smolpack.errors import Error, LaunchError
from smolpack.guest import lifecycle
from smolpack.launcher.vm_config import Memory
from smolpack.machine import suspension
from smolpack.machine.jobs import JobStore
from smolpack.machine.layers import open_disks, record_growth, saved_memory
from smolpack.machine.provisioning import initialise, prepare_workload
from smolpack.machine.record import Record, StoredMachine, Suspension
from smolpack.machine.running import RunningMachine, SupervisorHooks
from smolpack.machine.supervisor import messages
from smolpack.machine.supervisor.lifetime import Lifetime
from smolpack.smolfile.settings import Settings


class Startup:
    def __init__(self, stored: StoredMachine, begin: messages.Begin, lifetime: Lifetime) -> None:
        self._stored, self._begin, self._lifetime = stored, begin, lifetime
        self.values = begin.credentials  # an update may add to them
        self.resumed: Suspension | None = None  # if the latest launch ended a suspension
        self.held_output: suspension.Held = {}

    def launch(self, hooks: SupervisorHooks) -> RunningMachine:
        stored, begin = self._stored, self._begin
        if begin.cold:
            suspension.discard(stored)
        with stored.library.in_use():
            stored.library.database.back_up_machine(stored.folder.name)
            bundle = admit(stored.library, stored.bundle()).bundle
            record, lower = stored.record(), bundle.config.settings
            setup, memory, state = record.setup, self._take_memory(bundle), record.suspended
            if state:
                setup = suspension.setup_to_resume(state, setup)
                memory = suspension.memory_of(stored, state)
            else:
                JobStore(stored).end_unfinished("crashed")
            if begin.to_stop:  # another machine may have taken them
                setup = replace(setup, grants=replace(setup.grants, ports=()))
            elif state:
                suspension.note_changes_put_off(stored.name, state, record.setup, lower)
            disks = open_disks(stored, bundle, setup.over(lower))
            held = suspension.read_held_output(stored) if state else {}
            with suspension.resuming(stored, state):
                running = RunningMachine(
                    bundle, setup, self.values, disks, cold=begin.cold, memory=memory, hooks=hooks
                )
        self.resumed, self.held_output = (state, held) if running.restored else (None, {})
        if state and not running.restored:
            JobStore(stored).end_unfinished("stopped" if begin.to_stop else "crashed")
        return running

    def use_up_memory(self) -> None:
        """Record that the saved memory no longer matches the disks, before they can change."""
        if (record := self._stored.record()).resumes or record.suspended:
            self._stored.change(lambda record: replace(record, resumes=False, suspended=None))

    def prepare(self, running: RunningMachine) -> None:
        stored = self._stored
        record = stored.record()
        try:
            if any(chain.filesystem_size < chain.size for chain in record.disks.values()):
                lifecycle.sync(running.channel)
                record_growth(stored)
            if self._begin.to_stop:
                return
            with self._lifetime.starting:
                # New steps wait for a boot, because one that failed would cost the processes.
                if not (record.initialised or self.resumed):
                    initialise(running, record.init_ran, partial(self._record_init, running))
                    stored.change(partial(_after_init, running.bundle.config.settings))
                prepare_workload(running)
        except Error:
            with suppress(Error):
                lifecycle.shut_down_disks(running.channel)
            if self._lifetime.ending:
                raise LaunchError(f"{stored.name} was stopped while it was starting") from None
            raise

    def _take_memory(self, bundle: OpenedBundle) -> Memory | None:
        """Return the saved memory to resume, only once: it is invalid after the disks change."""
        given, self._begin = self._begin.memory, replace(self._begin, memory=None)
        if given:
            return Memory.in_folder(Path(given.folder), given.needs, given.held_secrets)
        return saved_memory(bundle) if self._stored.record().resumes else None

    def _record_init(self, running: RunningMachine, done: tuple[str, ...]) -> None:
        lifecycle.sync(running.channel)
        self._stored.change(lambda record: replace(record, init_ran=done))


def _after_init(lower: Settings, record: Record) -> Record:
    """Mark the record as initialised, unless an update added steps while `init` was running."""
    steps = record.setup.over(lower).init
    return replace(record, initialised=steps == record.init_ran[: len(steps)])
