"""The second half of a two-way sync, which merges the host's changes into a staged copy."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from smolpack.guest import file_operations
from smolpack.guest.file_client import Do, FileClient, Request, parse_status
from smolpack.guest.file_entry import Entry
from smolpack.machine.setup import Mount
from smolpack.machine.sync.apply import SyncChange, change_at
from smolpack.machine.sync.copies import Copy, in_guest, names_of, remove_from_copy, write_to_copy
from smolpack.machine.sync.folder import HostFolder
from smolpack.machine.sync.merge import (
    FOLDER,
    UNTOUCHABLE,
    Listing,
    all_ancestors,
    ancestors,
    merge,
    with_versions,
)
from smolpack.machine.sync.staging import COPY
from smolpack.machine.sync.versions import Hasher, Scope

Connect = Callable[[], AbstractContextManager[FileClient]]


def apply_to_copy(
    mount: Mount,
    scope: Scope,
    copy: Copy,
    base: Listing,
    reported: list[SyncChange],
    connect: Connect | None,
) -> tuple[list[SyncChange], Listing]:
    """Merge the host's changes into the copy. With no `connect`, only list them."""
    with HostFolder(mount, scope) as folder:
        entries = folder.scan()
        host, seen = folder.listing(entries), scope.of(base)
        # A path counts as unchanged if it cannot be read, or a dry run has left it unwritten.
        skipped = [path for path, version in host.items() if version == UNTOUCHABLE]
        written = {each.path for each in reported if not (each.conflict or connect)}
        skipped += [p for p in host.keys() | seen.keys() if in_guest(mount, p) in written]
        host = with_versions(host, seen, skipped)
        holes = dict.fromkeys(scope.holes, UNTOUCHABLE)
        merged = merge(seen, host, copy.listing | holes)
        # The first half of the sync has reported the paths that both sides changed.
        known = {each.path for each in reported if each.conflict}
        failures = {
            path: "the machine changed its folder"
            for path in merged.conflicts
            if known.isdisjoint(in_guest(mount, each) for each in (path, *ancestors(path)))
        }
        paths = merged.changes
        if connect and paths:
            with connect() as client:
                busy = _changed_since(client, paths, copy, host)
                failures |= dict.fromkeys(busy, "it changed during the sync")
                paths = [path for path in paths if path not in busy]
                host |= _write_copy(client, folder, paths, entries, copy)
    changes = [
        change_at(mount, p, copy.entries.get(p), entries.get(p), "machine", failures.get(p))
        for p in (*paths, *failures)
    ]
    return changes, with_versions(base, host, [*paths, *merged.settled])


def _changed_since(client: FileClient, paths: list[str], copy: Copy, host: Listing) -> set[str]:
    """Return the paths that the guest has changed since the freeze, and those that need them."""

    def state(entry: Entry | None) -> object:
        if entry is None or entry.kind == "folder":
            return entry and FOLDER
        return entry.kind, entry.size, entry.mode, entry.mtime_ns

    places = (file_operations.below(COPY, names_of(path)) for path in paths)
    answers = client.ask_each(Request(Do.STATUS, place, (False,)) for place in places)
    busy = set()
    for answer, path in zip(answers, paths, strict=True):
        status = b"".join(answer.blocks)
        now = None if answer.outcome() else parse_status(status)
        # A new folder's files may be behind a symlink that the folder is about to replace.
        is_hidden = any(
            each in copy.listing and copy.listing[each] != FOLDER for each in ancestors(path)
        )
        is_made = state(now) == host.get(path) == FOLDER
        if not (is_hidden or is_made) and state(now) != state(copy.entries.get(path)):
            busy.add(path)
    above = all_ancestors(busy)
    return {p for p in paths if p in busy or p in above or not busy.isdisjoint(ancestors(p))}


def _write_copy(
    client: FileClient, folder: HostFolder, paths: list[str], host: dict[str, Entry], copy: Copy
) -> Listing:
    if "" in paths:  # a single file is a mount point, which cannot be replaced
        hasher = Hasher("", host[""])
        mode = host[""].mode & 0o777
        file_operations.write_file(client, COPY, hasher.passing(folder.read("")), mode)
        return {"": hasher.version()}
    old = {path: copy.entries[path] for path in paths if path in copy.entries}
    new = {path: host[path] for path in paths if path in host}
    gone = {
        path: entry
        for path, entry in old.items()
        if path not in new or "folder" in (entry.kind, new[path].kind)
    }
    remove_from_copy(client, COPY, gone)
    return write_to_copy(client, COPY, folder, new)
