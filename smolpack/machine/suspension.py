"""The memory that a suspended machine keeps in its folder, and the setup that it resumes with.

The record says whether the memory is valid. It stops saying so before anything changes the disks.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from smolpack.launcher.vm_config import NIC_NEED, Memory
from smolpack.library.paths import SUSPENDED
from smolpack.machine.jobs import JobStore
from smolpack.machine.record import MachineStore, StoredMachine, Suspension
from smolpack.machine.setup import Setup
from smolpack.smolfile.settings import DECLARED, Settings
from smolpack.support import documents, report

Held = dict[int, tuple[bytes, bytes]]

_HELD = "output.json"


def memory_folder(machine: MachineStore) -> Path:
    return machine.folder / SUSPENDED


def memory_of(machine: MachineStore, suspension: Suspension) -> Memory:
    memory = Memory.in_folder(memory_folder(machine), suspension.needs, suspension.held_secrets)
    return memory._replace(is_original=True)


def set_suspension(machine: MachineStore, suspension: Suspension | None) -> None:
    machine.change(lambda record: replace(record, suspended=suspension))


def delete_memory(machine: MachineStore) -> None:
    """Delete the files. A QEMU that has resumed from them keeps the RAM open."""
    shutil.rmtree(memory_folder(machine), ignore_errors=True)


@contextmanager
def resuming(machine: MachineStore, suspension: Suspension | None) -> Iterator[None]:
    """Delete the memory after a start, unless the start failed before the guest wrote anything."""

    def stamps() -> list[int]:
        tops = (machine.folder / each.overlays[0] for each in machine.record().disks.values())
        return [each.stat().st_mtime_ns for each in tops]

    before = stamps() if suspension else None
    try:
        yield
    except BaseException:
        if suspension and stamps() == before:
            set_suspension(machine, suspension)
        else:
            delete_memory(machine)
        raise
    delete_memory(machine)


def discard(machine: StoredMachine) -> None:
    """Turn a suspended machine into a stopped one. The caller holds the disks lock."""
    if machine.record().suspended:
        set_suspension(machine, None)
        clear_up(machine)


def clear_up(machine: StoredMachine) -> None:
    """Follow up on a change to the record that has dropped the suspension."""
    delete_memory(machine)
    JobStore(machine).end_unfinished("stopped")
    machine.write_status(replace(machine.status(), pid=None, stop_reason="stopped", error=None))


def write_held_output(machine: MachineStore, held: Held) -> None:
    """Keep output that may be the start of a secret, and so could not be logged yet."""
    with suppress(OSError):
        (memory_folder(machine) / _HELD).write_bytes(documents.dump(list(held.items())))


def read_held_output(machine: MachineStore) -> Held:
    with suppress(OSError, ValueError):
        data = (memory_folder(machine) / _HELD).read_bytes()
        return dict(documents.load(data, list[tuple[int, tuple[bytes, bytes]]]))
    return {}


def with_fixed_settings(wanted: Setup, started: Setup) -> Setup:
    """Return `wanted`, but with the settings that only a new boot can change as in `started`."""
    names = (name for name, setting in DECLARED.items() if setting.needs_restart)
    fixed = {name: getattr(started.settings, name) for name in names}
    return replace(wanted, settings=replace(wanted.settings, **fixed))


def setup_to_resume(suspension: Suspension, wanted: Setup) -> Setup:
    """Put off the changes that would cost the memory. Grants that were revoked stay revoked."""
    saved, grants = suspension.setup, wanted.grants
    settings = with_fixed_settings(wanted, saved).settings
    mounted = {(each.guest, each.staged, each.use_9p) for each in saved.grants.volumes}
    volumes = (each for each in grants.volumes if (each.guest, each.staged, each.use_9p) in mounted)
    grants = replace(grants, volumes=tuple(volumes))
    if suspension.needs.get(NIC_NEED) != "present":
        settings = replace(settings, network=None)
        grants = replace(grants, ports=(), loopback_ports=())
    return Setup(settings, grants, saved.accel)


def note_changes_put_off(name: str, suspension: Suspension, wanted: Setup, lower: Settings) -> None:
    has_nic = suspension.needs.get(NIC_NEED) == "present"
    changes = setup_to_resume(suspension, wanted).fixed_changes(wanted, lower, has_nic=has_nic)
    if later := ", ".join(changes):
        report.note(f"{name} keeps its memory, so these change only after a stop: {later}")
