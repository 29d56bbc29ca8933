"""Takes a checkpoint of a machine, or packs it as an ordinary bundle."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.bundle.cleartext import inherit_decrypted_mark
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import DamagedError, UnsupportedError, UsageError
from smolpack.format.config import MEMORY, Config, Step, encode_config
from smolpack.library import machines
from smolpack.library.library import Library
from smolpack.machine.checkpoint.capture import Captured, add_local_bundle, capture, keep
from smolpack.machine.record import Frozen, MachineStore, find_machine
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.smolfile.private_paths import hide_in_settings
from smolpack.support import report

Freeze = Callable[[Path | None], Frozen]


def pack_machine(
    library: Library, name: str, trim: Callable[[OpenedBundle], Config]
) -> OpenedBundle:
    """Pack what `trim` leaves of a machine, without changing its history. Block `gc` first."""
    machine = NamedMachine(find_machine(library, name))
    with machine.stored.layers_lock():
        frozen = machine.freeze(None)
        captured = capture(machine.stored, frozen, None, None)
    config = replace(captured.config, kind="machine", checkpoint=None)
    config = trim(OpenedBundle(library, encode_config(config)))
    packed = add_local_bundle(library, config, frozen.record.bundle)
    inherit_decrypted_mark(packed, machine.stored.bundle())
    return packed


def unchanged_checkpoint(store: MachineStore, freeze: Freeze) -> str | None:
    """Return the last checkpoint's id if the machine still matches it, without taking another."""
    with store.layers_lock():
        earlier = _same_earlier(capture(store, freeze(None), None, None))
    return earlier.id if earlier else None


class Taken(NamedTuple):
    bundle: OpenedBundle
    changed: bool
    held_ms: float


def take(
    store: MachineStore,
    freeze: Freeze,
    message: str | None,
    *,
    with_memory: bool = False,
    allow_secrets: bool = False,
    will_encrypt: bool = False,
    if_changed: bool = False,
    automatic: bool = False,
    step: Step | None = None,
) -> Taken:
    """Take a checkpoint. The caller holds the layers lock, and must block `gc`."""
    is_guarded = with_memory and not allow_secrets
    if is_guarded and store.record().setup.grants.secrets:
        _require_encryption(will_encrypt)  # fail early if possible
    with store.library.scratch() as folder:
        frozen = freeze(folder if with_memory else None)
        if with_memory and frozen.memory is None:
            report.note(f"{store.name} is stopped, so it has no memory to save")
        confidential = is_guarded and frozen.held_secrets
        if confidential:
            _require_encryption(will_encrypt)
        captured = capture(
            store,
            frozen,
            folder,
            message,
            confidential=confidential,
            automatic=automatic,
            step=step,
        )
    earlier = _same_earlier(captured) if if_changed else None
    opened = earlier or keep(store, captured)
    if store.history_name:
        machines.add_checkpoint(store.library, store.history_name, opened.id)
        if earlier is None:
            ScheduleStore(store).enqueue(opened.id)
    else:
        store.library.pin(opened.id)
    return Taken(opened, earlier is None, frozen.held_ms)


def _require_encryption(will_encrypt: bool) -> None:
    if not will_encrypt:
        raise UsageError(
            "the machine has been given secrets, which its memory may still contain",
            "Pass --encrypt-to, or pass --allow-secrets to save them unencrypted.",
        )


def _same_earlier(captured: Captured) -> OpenedBundle | None:
    """Return the last checkpoint if nothing has changed since, and otherwise None.

    Files are compared as well as blocks, because mounting or freezing a disk rewrites some blocks.
    """
    head, config = captured.head, captured.config
    if head is None or head.config.checkpoint is None:
        return None
    if config.settings != hide_in_settings(head.config.settings):  # older releases hid nothing
        return None
    # Never substitute a checkpoint with memory for one without, which the user may intend to share.
    if MEMORY in config.parts or MEMORY in head.config.parts:
        return None
    if config.parts == head.config.parts:
        return head
    from smolpack.bundle.diff import changes, differ_beside_workspace  # slow to import

    now = OpenedBundle(head.library, encode_config(config))
    try:
        return None if any(changes(head, now)) or differ_beside_workspace(head, now) else head
    except (DamagedError, UnsupportedError):  # a guest can create trees that we cannot read
        return None
