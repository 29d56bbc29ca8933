"""The destination's steps: unpack the disks early, then create or replace the machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from smolpack.api.bundle import Bundle
from smolpack.api.create import BootOptions
from smolpack.api.machine import Machine
from smolpack.api.update import UpdateOptions
from smolpack.builder.rebase.assemble import rebase
from smolpack.bundle.cleartext import inherit_decrypted_mark
from smolpack.bundle.disk_cache import cached_path, part_file
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import admit
from smolpack.bundle.view import open_view
from smolpack.errors import UnsupportedError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.format.index import Extent
from smolpack.format.part import Part
from smolpack.guest.file_entry import to_bytes
from smolpack.guest.lifecycle import WORKSPACE
from smolpack.library.library import Library
from smolpack.library.machines import add_checkpoint
from smolpack.limits import MAX_SEEN, MIB
from smolpack.machine.checkpoint.capture import add_local_bundle
from smolpack.machine.copy.from_bundle import extract
from smolpack.machine.host_paths import is_within
from smolpack.machine.record import StoredMachine, find_machine
from smolpack.machine.sync import trips
from smolpack.machine.sync.apply import Options, summarise
from smolpack.remote import preflight
from smolpack.remote.chunks import Inbox
from smolpack.remote.protocol import Applied, Arrive, Arrived, Plan
from smolpack.remote.source import current_checkpoint
from smolpack.remote.state import (
    Arrival,
    HandoffState,
    existing,
    handoff_lock,
    identity_of,
    read_state,
    write_state,
)
from smolpack.remote.volumes import with_folders
from smolpack.smolfile.settings import overlay_settings
from smolpack.support.files import write_at
from smolpack.support.threads import batches, map_ordered
from smolpack_registry.durable import publish


def arrive(library: Library, inbox: Inbox, request: Arrive) -> Arrived:
    plan = request.plan
    bundle = received = inbox.keep(request.bundle)
    if received.config.architecture != plan.source.architecture:
        raise UnsupportedError("the machine's architecture has changed since it was checked")
    admit(library, received)
    left_behind: list[str] = []
    if plan.onto:
        bundle, left_behind = _onto(library, inbox.keep(plan.onto.id), received, plan)
    with handoff_lock(library):
        old = existing(library, plan.name)
        if old:
            # Check again, since the copy took a while.
            preflight.check_replaceable(old, plan.source)
        arrival = Arrival(plan.source.identity, bundle.id, old.status().started if old else None)
        state = read_state(old) if old else HandoffState()
        write_state(library, plan.name, replace(state, arriving=arrival))
        if old:
            _replace(old, bundle, plan)
        else:
            options = cast(BootOptions, preflight.options_for(plan, None))
            Machine.create(Bundle(bundle), name=plan.name, **options)
        _record_arrival(find_machine(library, plan.name), request, received)
    return Arrived(left_behind)


def _onto(
    library: Library, base: OpenedBundle, source: OpenedBundle, plan: Plan
) -> tuple[OpenedBundle, list[str]]:
    admit(library, base)
    rebased = rebase(base, source, source)
    config, own = rebased.bundle.config, plan.source.settings
    # Keep the settings that the user chose. In particular, never turn on a network unasked.
    settings = replace(overlay_settings(config.settings, own), network=own.network)
    bundle = add_local_bundle(library, replace(config, settings=settings), base.id)
    inherit_decrypted_mark(bundle, base, source)
    copied = [each for each in plan.copied if not is_within(each, WORKSPACE)]
    if copied:
        with library.scratch() as scratch:
            folders = {}
            for number, path in enumerate(copied):
                top = open_view(source).get(to_bytes(path))
                extract(top, str(number), str(scratch))
                folders[path] = str(scratch / str(number))
            bundle = with_folders(bundle, folders)
    left = (path for path in rebased.left_behind if not any(is_within(path, c) for c in copied))
    return bundle, list(left)


def _replace(old: StoredMachine, bundle: OpenedBundle, plan: Plan) -> None:
    machine, before = Machine.get(old.name), old.record().setup
    machine.rollback(Bundle(bundle))
    options = cast(UpdateOptions, preflight.options_for(plan, before.grants))
    held = {each.name for each in before.grants.secrets}
    options["remove_secrets"] = [each for each in plan.remove_secrets if each in held]
    options["remove_ports"] = [each for each in plan.remove_ports if each in before.grants.ports]
    bound = {each.name for each in before.grants.credentials}
    options["remove_credentials"] = [each for each in plan.remove_credentials if each in bound]
    machine.update(**options)


def _record_arrival(stored: StoredMachine, request: Arrive, received: OpenedBundle) -> None:
    source = request.plan.source
    if received.config.kind == "checkpoint":
        add_checkpoint(stored.library, stored.name, received.id)
    earlier = [(key, value) for key, value in source.seen.items() if key != source.identity]
    seen = dict([*earlier, (source.identity, request.checkpoint)][-MAX_SEEN:])
    trips.record_return(stored, received.id)
    landed = current_checkpoint(stored, "arrived by a handoff").id
    state = HandoffState(
        identity_of(stored),
        seen,
        landed=landed,
        sender=source.identity,
        bundle=stored.record().bundle,
        copied={each: source.contents.get(each, "") for each in request.plan.copied},
        onto=request.plan.onto.id if request.plan.onto else None,
    )
    write_state(stored.library, stored.name, state)


def apply_edits(library: Library, name: str) -> Applied:
    return Applied(summarise(trips.sync_returned(find_machine(library, name), Options())))


class Drafts:
    """Unpacks disks early. Writable disks will change again, so only `finish` caches them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts: dict[str, Part] = {}

    def begin(self, bundle: OpenedBundle, names: Sequence[str]) -> None:
        for name in bundle.config.parts.keys() & names:
            if name not in WRITABLE_DISKS:
                part_file(bundle, name)
            elif not cached_path(bundle, name).exists():
                self._update(name, bundle.part(name))

    def finish(self, bundle: OpenedBundle) -> None:
        for name in bundle.config.parts.keys() & self._parts:
            if not cached_path(bundle, name).exists():
                self._update(name, bundle.part(name))
                del self._parts[name]
                (self._folder / name).chmod(0o400)
                publish(self._folder / name, cached_path(bundle, name))

    def _update(self, name: str, part: Part) -> None:
        earlier = self._parts.pop(name, None)  # so that a failure leaves no draft
        old, new = set(earlier.extents() if earlier else ()), set(part.extents())
        with (self._folder / name).open("r+b" if earlier else "wb") as file:

            def write(extents: list[tuple[int, Extent]]) -> None:
                for offset, extent in extents:
                    write_at(file.fileno(), part.read_extent(extent), offset)

            for offset, extent in old - new:
                write_at(file.fileno(), bytes(extent.size), offset)
            list(map_ordered(write, batches(sorted(new - old), lambda at: at[1].size, 2 * MIB)))
            file.truncate(part.size)
            os.fsync(file.fileno())
        self._parts[name] = part
