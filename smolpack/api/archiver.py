"""Runs a machine's schedule once: takes a checkpoint, pushes what is waiting, and prunes.

A supervisor starts this as a program. It is an ordinary client of the machine.
"""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from smolpack.api.archive import prune_checkpoints
from smolpack.api.checkpoints import Checkpoint, push_checkpoint
from smolpack.api.keys import read_recipients
from smolpack.api.transfers import PushOptions
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.catalog.retention import make_policy
from smolpack.errors import Error
from smolpack.library import gc
from smolpack.library.library import Library
from smolpack.library.machines import checkpoints_of, drop_checkpoints
from smolpack.machine.checkpoint.take import take
from smolpack.machine.record import StoredMachine
from smolpack.machine.schedule import Orders, Retention, Schedule, ScheduleStore, stop_mark
from smolpack.machine.supervisor.archiving import retry_delay
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.stores import open_store, parse_destination
from smolpack.support import documents
from smolpack.support.failures import translated_errors
from smolpack.transfer.data_keys import keep_own_key, with_kept_keys
from smolpack.trust.keys import decode_unlocked

_SWEEP_EVERY = 6 * 3600  # seconds; it holds up every other user of the library
_GIVE_UP_AFTER = 86400  # for a stopped machine, whose next start tries again
_NICENESS = 10


class Run:
    """One run. The caller holds the schedule's lock."""

    def __init__(self, stored: StoredMachine, schedule: Schedule) -> None:
        self._stored, self._library, self._schedule = stored, stored.library, schedule
        self._store = ScheduleStore(stored)
        self._progress = self._store.progress()
        address = parse_destination(schedule.destination)
        self._address = address.caching_in(self._library.manifest_cache)

    def complete(self, *, takes_checkpoint: bool) -> None:
        """An earlier failure stays on record until every stage has worked."""
        self._checkpoint_and_push(takes_checkpoint)
        if takes_checkpoint or self._progress.error:
            self._prune_if_needed()
        if self._progress.error:
            self._update(error=None)

    def _checkpoint_and_push(self, takes_checkpoint: bool) -> None:
        machine, began = NamedMachine(self._stored), time.time()
        mark = stop_mark(self._stored)
        stop = None if machine.is_running() else mark
        with self._library.in_use():
            if takes_checkpoint:
                with self._stored.layers_lock():
                    taken = take(
                        self._stored, machine.freeze, None, if_changed=True, automatic=True
                    )
                if taken.bundle.id != self._progress.checkpoint:
                    self._store.enqueue(taken.bundle.id)
            self._push_queue()
        if takes_checkpoint:
            self._update(archived=began, stop=stop)

    def _prune_if_needed(self) -> None:
        if not (self._schedule.keep and self._progress.needs_prune):
            return
        try:
            with translated_errors():
                self._prune(self._schedule.keep)
        except Error as error:
            error.message = f"cannot prune: {error.message}"
            raise
        self._update(needs_prune=False)

    def _push_queue(self) -> None:
        """Push in the order that they were taken, so that an interruption leaves no gap."""
        head, queue = self._stored.record().head, self._store.queue()
        history = checkpoints_of(self._library, self._stored.name)
        waiting = [each for each in history if each in queue and each != head]
        # After a rollback, the head is not the newest, but it must still end up as `latest`.
        waiting += [head] if queue and head and head in history else []
        for each in queue.difference(waiting):  # it has been pruned
            self._store.dequeue(each)
        schedule = self._schedule
        if recipients := read_recipients(schedule.recipients):
            keep_own_key(self._library, self._address.identity, recipients)
        how = PushOptions(
            sign_key=decode_unlocked(schedule.key),
            encrypt_to=schedule.recipients,
            no_encrypt=schedule.no_encrypt,
            plain_http=schedule.plain_http,
        )
        for bundle_id in waiting:
            if self._store.schedule() != schedule:
                return
            bundle = open_record(self._library, bundle_id)
            if self._may_push(bundle):
                taken = Checkpoint(bundle, changed=True, held_ms=0)
                push_checkpoint(taken, self._address, how, is_latest=bundle_id == head)
                made = datetime.fromisoformat(taken.created).timestamp()
                self._update(
                    checkpoint=bundle_id,
                    reference=taken.reference,
                    archived=max(made, self._progress.archived),
                    needs_prune=True,
                )
            self._store.dequeue(bundle_id)

    def _may_push(self, bundle: OpenedBundle) -> bool:
        """Memory that held secrets was saved for this host, and not for a plain archive."""
        lineage = bundle.config.checkpoint
        return lineage is not None and not (lineage.held_secrets and not self._schedule.recipients)

    def _prune(self, keep: Retention) -> None:
        library, name, address = self._library, self._stored.name, self._address
        policy = make_policy(keep.last, keep.daily, keep.monthly, keep.within)
        store = open_store(address, write=True, plain_http=self._schedule.plain_http)
        unwrap = with_kept_keys(library, address.identity)
        pruned = prune_checkpoints(library, store, address.name, policy, unwrap, machine=name)
        # The library only follows the archive, since it has the one copy of anything else.
        gone = {each.id for each in pruned.removed if each.id} - self._store.queue()
        drop_checkpoints(library, name, gone)
        gc.forget_unless_needed(library, gone)
        if pruned.removed and abs(time.time() - self._progress.swept) > _SWEEP_EVERY:
            with suppress(BlockingIOError):
                gc.delete_unused_chunks_if_idle(library)
                self._update(swept=time.time())

    def _update(self, **fields: object) -> None:
        self._progress = replace(self._progress, **fields)
        self._store.set_progress(self._progress)


def _attempt(stored: StoredMachine, orders: Orders) -> bool:
    """Run the schedule, and return whether that worked. A failure is recorded for `ps`."""
    store = ScheduleStore(stored)
    with store.lock():
        try:
            with translated_errors():
                if schedule := store.schedule():
                    os.environ.update(schedule.variables)
                    Run(stored, schedule).complete(takes_checkpoint=orders.takes_checkpoint)
        except Exception as error:
            unexpected = f"unexpected {type(error).__name__}"
            message = error.message if isinstance(error, Error) else unexpected
            store.set_progress(replace(store.progress(), error=message))
            return False
    return True


def main(name: str, folder: Path) -> bool:
    orders: Orders = documents.load(sys.stdin.buffer.read(), Orders)
    os.environ.update(orders.variables, SMOLPACK_HOME=str(folder.parents[1]))
    if not folder.exists():
        return False
    stored = StoredMachine(Library.default(), name, folder.name)
    if orders.lock is None:
        os.nice(_NICENESS)
        return _attempt(stored, orders)
    store, mark, began = ScheduleStore(stored), stop_mark(stored), time.monotonic()
    has_worked, failures = _attempt(stored, orders), 0
    os.close(orders.lock)
    while not has_worked and time.monotonic() - began < _GIVE_UP_AFTER:
        for _ in range(int(retry_delay(failures := failures + 1))):
            time.sleep(1)
            progress = store.progress()  # a run that only pushes clears the error, but is no help
            is_archived = progress.stop == mark and not progress.error
            if is_archived or not store.is_on or stop_mark(stored) != mark:
                return True  # it was started, removed or archived meanwhile
        has_worked = _attempt(stored, orders)
    return has_worked


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], Path(sys.argv[2])))
