"""Resolves a BUNDLE that is only read, and so may be the name of a machine."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from smolpack import stores
from smolpack.api.resolve import BundleHandle, BundleLike, Finder, state_of
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import ALL, open_record
from smolpack.errors import NotFoundError, UntrustedError, UsageError
from smolpack.format.manifest import no_such_platform
from smolpack.library.library import Library
from smolpack.library.machines import folder_of
from smolpack.machine.record import MACHINE_NAME, StoredMachine, find_machine
from smolpack.stores import files
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import short_id

if TYPE_CHECKING:
    from smolpack.machine.state import MachineState, Readable


@translated_errors()
def find_state(
    finder: Finder, given: BundleLike, *, with_files: bool = True
) -> "MachineState | None":
    """Return a machine's state, or None if `given` does not mean one."""
    state = state_of(given) if isinstance(given, BundleHandle) else None
    stored = _machine_meant(finder.library, given) if isinstance(given, str) else None
    if stored:
        from smolpack.machine.state import MachineState, open_state  # slow to import

        state = MachineState(stored, stored.record())
    if state is None:
        return None
    if finder.key:
        raise UntrustedError(
            f"{state.name} is a machine, whose current state has no signature",
            f"Sign a checkpoint with `smolpack checkpoint {state.name} --sign-key KEY`.",
        )
    wanted = finder.options.architecture
    if wanted and wanted not in (ALL, state.config.architecture):
        raise no_such_platform(f"the machine {state.name}", [str(state.config.platform)], wanted)
    return open_state(stored) if stored and with_files else state


def find_readable(finder: Finder, given: BundleLike, *, with_files: bool = True) -> "Readable":
    return find_state(finder, given, with_files=with_files) or finder.one(given)


def _machine_meant(library: Library, text: str) -> StoredMachine | None:
    """A bundle wins over a machine of the same name, unless the name ends in a colon."""
    name = text.removesuffix(":")
    if not re.fullmatch(MACHINE_NAME, name) or stores.has_prefix(text):
        return None
    is_bundle = _is_bundle_path(text)
    if name != text and not is_bundle:
        return find_machine(library, name)
    if not folder_of(library, name):
        return None
    if is_bundle or library.find(text):
        report.note(f"{text} names both a bundle and a machine; for the machine, write {name}:")
        return None
    return find_machine(library, name)


def _is_bundle_path(text: str) -> bool:
    try:
        return files.looks_like_a_store(Path(text)) or files.is_smolvm(Path(text))
    except PermissionError:  # a guest's path may also be one of the host's private files
        return False


def parent_of(source: "Readable") -> OpenedBundle:
    """Return the checkpoint or bundle that came before a checkpoint or a machine's state."""
    lineage = source.config.checkpoint
    if not (lineage and lineage.parent):
        raise UsageError(
            "only a machine or a checkpoint has an earlier state to compare with",
            "Give a second bundle.",
        )
    if not source.library.has(lineage.parent):
        raise NotFoundError(
            f"the library does not have the earlier state, {short_id(lineage.parent)}",
            "Give both of the bundles to compare.",
        )
    return open_record(source.library, lineage.parent)


@translated_errors()
def lone_machine(first: str, second: str | None) -> str | None:
    """Return `NAME:` if the arguments of `diff` are a machine, and at most a guest path."""
    name = first.removesuffix(":")
    if second is not None and (not second.startswith("/") or _is_bundle_path(second)):
        return None
    library = Library.default()
    if not (re.fullmatch(MACHINE_NAME, name) and folder_of(library, name)):
        return None
    # An ordinary bundle of the same name has no earlier state, so it cannot be what was meant.
    named = [open_record(library, each) for each in library.find(first)]
    if _is_bundle_path(first) or any(each.config.checkpoint for each in named):
        return None
    return f"{name}:"
