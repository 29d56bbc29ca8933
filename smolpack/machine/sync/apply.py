"""Merges one volume's copy into the host's folder, and reports each change and conflict."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple

from msgspec import Struct

from smolpack.errors import Error
from smolpack.fs.kinds import Kind
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import Entry
from smolpack.library.library import Library
from smolpack.library.machines import add_exposed_folder
from smolpack.library.paths import Folder
from smolpack.machine.setup import Mount
from smolpack.machine.sync.copies import Copy, in_guest
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.merge import (
    FOLDER,
    UNKNOWN,
    UNTOUCHABLE,
    Listing,
    all_ancestors,
    ancestors,
    differences,
    favouring_source,
    favouring_target,
    merge,
    with_versions,
)
from smolpack.machine.sync.versions import Scope
from smolpack.support.text import format_count, one_line
from smolpack_registry.durable import locked

Side = Literal["host", "machine"]

_SHOWN = 10


class SyncChange(Struct, frozen=True):
    """One path that a sync changed, or could not change.

    Attributes:
        path: The absolute path in the guest. Bytes that are not UTF-8 become surrogates.
        status: Whether the path was added, removed or changed.
        kind: The kind of file that it is now, or that it was before it was removed.
        to: The side that receives the change: `host`, or `machine` in a two-way sync.
        conflict: Why the change was not applied, or None if it has no conflict.
    """

    path: str
    status: Literal["added", "removed", "changed"]
    kind: Kind
    to: Side = "host"
    conflict: str | None = None


class Synced(Struct, frozen=True):
    """The result of a sync.

    Attributes:
        changes: The changes that were applied, or that would be after a dry run.
        conflicts: The changes that were not applied. Both sides still have their own versions.
    """

    changes: list[SyncChange] = []
    conflicts: list[SyncChange] = []


def summarise(changes: Iterable[SyncChange]) -> Synced:
    ordered = sorted(changes, key=lambda each: (each.to, each.path))
    return Synced(
        [each for each in ordered if not each.conflict], [each for each in ordered if each.conflict]
    )


class Options(NamedTuple):
    dry_run: bool = False
    prefer: Side | None = None


class Outcome(NamedTuple):
    changes: list[SyncChange]
    base: Listing


def change_at(
    mount: Mount, path: str, old: Entry | None, new: Entry | None, to: Side, conflict: str | None
) -> SyncChange:
    entry = new or old
    status: Literal["added", "removed", "changed"] = (
        "removed" if new is None else "added" if old is None else "changed"
    )
    kind = entry.kind if entry else "file"
    return SyncChange(in_guest(mount, path), status, kind, to, conflict)


def apply_to_host(
    library: Library, mount: Mount, scope: Scope, copy: Copy, base: Listing, options: Options
) -> Outcome:
    """Apply the copy's changes since `base`. The caller stores the new base afterwards.

    If that never happens, the next sync finds the same changes already made on both sides.
    """
    unseen, base = base, scope.of(base)
    unseen = {path: version for path, version in unseen.items() if path not in base}
    changed = set(differences(base, copy.listing))
    if not changed:
        return Outcome([], unseen | base)
    with ExitStack() as stack:
        stack.enter_context(locked(library.folder(Folder.MACHINES)))  # forks share a folder
        folder = stack.enter_context(HostFolder(mount, scope))
        entries = _scan_changed(folder, changed, copy.listing)
        _check_same_kind(mount, entries.get(""), copy.entries.get(""))
        host = folder.listing(entries)
        if options.prefer:
            favour = favouring_source if options.prefer == "machine" else favouring_target
            base = favour(base, copy.listing, host)
        merged = merge(base, copy.listing, host)
        conflicts = {path: _reason(path, base, host) for path in merged.conflicts}
        if merged.changes and not options.dry_run:
            add_exposed_folder(library, mount.host)
            conflicts |= _write(folder, merged.changes, copy, host)
    done = [path for path in merged.changes if path not in conflicts]
    changes = [
        change_at(
            mount, path, entries.get(path), copy.entries.get(path), "host", conflicts.get(path)
        )
        for path in (*done, *conflicts)
    ]
    return Outcome(changes, unseen | with_versions(base, copy.listing, [*done, *merged.settled]))


def _scan_changed(folder: HostFolder, changed: set[str], copy: Listing) -> dict[str, Entry]:
    """Scan only what the merge needs, so that the cost follows what the machine changed."""
    wanted = changed | all_ancestors(changed)
    removed = {path for path in changed if copy.get(path) != FOLDER}
    return folder.scan(lambda path: path in wanted or not removed.isdisjoint(ancestors(path)))


def _check_same_kind(mount: Mount, ours: Entry | None, theirs: Entry | None) -> None:
    if not (ours and theirs and ours.kind == theirs.kind):
        raise Error(
            f"{shown(mount.host)} and the machine's copy at {shown(mount.guest)} are no longer "
            "both folders or both files, so they cannot be synced"
        )


def _reason(path: str, base: Listing, host: Listing) -> str:
    old, now = base.get(path), host.get(path)
    if now == UNTOUCHABLE:
        return "the host's file is unreadable or special"
    if old == UNKNOWN:
        return "the copy is not the one that was sent"
    if now != old:
        return f"{'added' if old is None else 'removed' if now is None else 'changed'} on the host"
    return "the host has other files in it" if now == FOLDER else "the host removed its folder"


def _write(folder: HostFolder, paths: list[str], copy: Copy, host: Listing) -> dict[str, str]:
    """Write the changes, and return the reason for each one that failed."""
    failures, present = dict[str, str](), dict(host)
    folder.remove_drafts()
    # Removals come first, since a new name may be an old one in another case.
    for path in reversed(paths):
        new = copy.listing.get(path)
        if path in host and (new is None or FOLDER in (new, host[path])):
            try:
                folder.remove(path, present.pop(path))
            except Error as error:
                failures[path] = _cause(error)
    for path in paths:
        if path not in copy.listing or path in failures:
            continue
        if not failures.keys().isdisjoint(ancestors(path)):
            failures[path] = "its folder could not be created"
            continue
        try:
            folder.write(path, copy.entries[path], copy.read(path), present.get(path))
        except Error as error:
            failures[path] = _cause(error)
    folder.flush()
    return failures


def _cause(error: Error) -> str:
    """Return why the host refused a write. Any other error, such as a damaged disk, is raised."""
    if not isinstance(error.__cause__, OSError):
        raise error
    reason = str(error.__cause__.strerror)
    return reason[:1].lower() + reason[1:]


def describe_edits(changes: Sequence[SyncChange]) -> str:
    names = name_some([(each.path, each.status == "removed") for each in changes])
    return f"{format_count(len(changes), 'file')}: {names}"


def name_some(paths: Sequence[tuple[str, bool]]) -> str:
    """Name a few paths for a message. Each comes with whether it was deleted."""
    names = [one_line(path) + " (deleted)" * is_gone for path, is_gone in sorted(paths)[:_SHOWN]]
    return ", ".join(names) + ", ..." * (len(paths) > _SHOWN)
