"""The source's steps in a handoff. They may stop the machine, but never change its files."""

import os
import socket

from msgspec.structs import replace

from smolpack.api.machine import Machine
from smolpack.api.resolve import opened_of
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.bundle.signatures.signing import kept_signatures
from smolpack.library.library import Library
from smolpack.limits import MAX_SIGNATURES
from smolpack.machine.checkpoint.take import unchanged_checkpoint
from smolpack.machine.grants import private_ranges
from smolpack.machine.host_paths import check_volume_path, is_within
from smolpack.machine.record import HandOff, StoredMachine, find_machine
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.setup import Setup
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.sync import trips
from smolpack.machine.sync.apply import Options
from smolpack.remote import edits, volumes
from smolpack.remote.protocol import (
    CopyVolumes,
    Describe,
    Description,
    Failed,
    Finish,
    Mark,
    Marked,
    Save,
)
from smolpack.remote.state import handoff_lock, identity_of, read_state, write_state
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import NO_REQUESTS
from smolpack.smolfile.syntax import without_address
from smolpack.support import report
from smolpack.support.text import timestamp


def current_checkpoint(stored: StoredMachine, message: str = "found by a handoff") -> OpenedBundle:
    taken = Machine(NamedMachine(stored)).checkpoint(message=message, if_changed=True)
    return opened_of(taken)


def unchanged_as(stored: StoredMachine) -> str | None:
    """Return the checkpoint that the machine still matches, if any. A dry run may call it."""
    return unchanged_checkpoint(stored, NamedMachine(stored).freeze)


def describe(library: Library, request: Describe) -> Description:
    stored = find_machine(library, request.name)
    record, state, running = stored.record(), read_state(stored), _is_running(stored)
    grants, config = record.setup.grants, stored.bundle().config
    is_signed = record.head and kept_signatures(library, record.head)
    # In any other case, the destination has no use for the checkpoint's id.
    is_known = not running and (state.has_left or is_signed)
    checkpoint = unchanged_as(stored) if is_known else None
    copied = grants.volumes if request.volumes == "copy" else ()
    mounts = [each for each in copied if each.guest not in request.omitted]
    contents, obstacles = volumes.survey(mounts, record.setup.over(config.settings))
    if request.sync:  # an earlier run that only copied the volumes has not done the job
        contents = {path: f"{each} sync" for path, each in contents.items()}
    if not request.discard_edits and not obstacles:
        obstacles += edits.uncollected(stored, mounts)
        obstacles += edits.unsynced(stored, Options(dry_run=True), will_sync=request.sync)
    return Description(
        identity=identity_of(stored),
        host=socket.gethostname(),
        architecture=config.architecture,  # type: ignore[arg-type]
        running=running or _was_interrupted(stored),
        seen=state.seen,
        checkpoint=checkpoint,
        signatures=kept_signatures(library, checkpoint)[:MAX_SIGNATURES] if checkpoint else [],
        volumes=[each.guest for each in grants.volumes],
        secrets=list(map(_portable, grants.secrets)),
        ports=list(dict.fromkeys(map(without_address, grants.ports))),
        ssh_agent=grants.ssh_agent,
        neighbours=local_network_flags(record.setup),
        settings=replace(record.setup.settings, init=(), requests=NO_REQUESTS),
        problems=list(map(Failed.of, obstacles)),
        contents=contents,
        staged=[each.guest for each in grants.volumes if each.staged],
        can_sync=True,
        docker_socket=grants.docker_socket,
        credentials=[
            replace(each, source=each.source and _portable(each.source))
            for each in grants.credentials
        ],
    )


def save(library: Library, request: Save) -> OpenedBundle:
    with handoff_lock(library):
        stored = find_machine(library, request.name)
        machine = Machine(NamedMachine(stored))
        if request.stop:
            state = replace(read_state(stored), has_left=True)
            if was_running := _is_running(stored):
                state = replace(state, interrupted=stored.status().started)
                report.step(f"Stopping {stored.name}")
            write_state(library, stored.name, state)
            machine.stop()
            if was_running and state.interrupted != (started := stored.status().started):
                write_state(library, stored.name, replace(state, interrupted=started))  # it woke
            if not request.discard_edits:  # the guest could edit its staged copies until now
                options = Options(dry_run=not request.sync)
                for error in edits.unsynced(stored, options, will_sync=request.sync):
                    raise error
            trips.close_returned(stored)
        message = f"handoff to {request.to}"
        return current_checkpoint(stored, message)


def copy_volumes(library: Library, request: CopyVolumes) -> OpenedBundle:
    stored = find_machine(library, request.name)
    mounts = stored.record().setup.grants.volumes
    wanted = [each for each in mounts if each.guest in request.paths]
    for mount in wanted:
        check_volume_path(mount)
    return volumes.send(stored, open_record(library, request.checkpoint), wanted, request.sync)


def mark(library: Library, request: Mark) -> Marked:
    """Mark the source as handed off, unless it has changed.

    The mark is written before the check, so that a start which the check misses still sees it.
    """
    with handoff_lock(library):
        stored = find_machine(library, request.name)
        before = stored.record().handed_off
        handed_off = HandOff(request.to, request.checkpoint, timestamp())
        stored.change(lambda record: replace(record, handed_off=handed_off))
        if not _is_running(stored) and current_checkpoint(stored).id == request.checkpoint:
            if ScheduleStore(stored).is_on:
                report.note(
                    f"the schedule of {stored.name} does not move with it; "
                    "to archive it at the destination, run `smolpack archive` there"
                )
            return Marked(True)
        stored.change(lambda record: replace(record, handed_off=before))
        return Marked(False)


def finish(library: Library, request: Finish) -> None:
    with handoff_lock(library):
        stored = find_machine(library, request.name)
        if request.restart and _was_interrupted(stored):
            Machine(NamedMachine(stored)).start()
            report.note(f"the handoff failed, so {stored.name} has been started again")
        write_state(library, stored.name, replace(read_state(stored), interrupted=None))


def _is_running(stored: StoredMachine) -> bool:
    """A suspended machine counts, since it has processes that a handoff must stop and restart."""
    return NamedMachine(stored).is_running() or stored.record().suspended is not None


def _was_interrupted(stored: StoredMachine) -> bool:
    interrupted = read_state(stored).interrupted
    return interrupted is not None and interrupted == stored.status().started


def _portable(secret: Secret) -> Secret:
    """Rewrite a path in this user's home as `~/...`, so that it maps to the other host's home."""
    home = os.path.expanduser("~")
    if secret.source == "cmd":  # only a flag can name a command, so send a kind that never moves
        return Secret(secret.name, "keychain", secret.name)
    if secret.source == "file" and home != "/" and is_within(secret.key, home):
        return replace(secret, key=f"~/{os.path.relpath(secret.key, home)}")
    return secret


def local_network_flags(setup: Setup) -> list[str]:
    """Return the flags for the network's grants that are specific to one host."""
    return [
        *["--proxy"] * bool(setup.grants.proxy),
        *["--ca"] * bool(setup.grants.ca),
        *(f"-p {each}" for each in setup.grants.ports if each != without_address(each)),
        *(f"--allow-loopback {port}" for port in setup.grants.loopback_ports),
        *(f"--allow-cidr {each}" for each in private_ranges(setup.settings.network)),
    ]
