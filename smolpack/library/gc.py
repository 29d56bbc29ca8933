"""Deletes caches, and the bundles and chunks that the library no longer needs.

References are deleted before the data that they point to, so a crash at any point is safe.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from smolpack.errors import DamagedError
from smolpack.format.config import PartRef, decode_outline
from smolpack.library import attestation_store, recovery
from smolpack.library.backup import remove_machine_folder
from smolpack.library.kits import library_kits
from smolpack.library.library import Library
from smolpack.library.paths import DISK_CACHE_NAME, PUSH_CACHE_NAME, SAVED_GUEST_NAME, Folder
from smolpack.library.reach import chunk_names
from smolpack.support import report
from smolpack.support.files import RANDOM_NAME, own_entries
from smolpack_registry.client import manifest_cache
from smolpack_registry.durable import locked, remove_partials

# A lazy boot stores a bundle's signatures long before the bundle itself is added.
_SIGNATURE_GRACE = 30 * 86400


def collect_garbage(library: Library) -> int:
    """Collect garbage, and return the number of bundles deleted. Check the database first."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(library.chunks.folder, wait=False))
        except BlockingIOError:
            report.step("Waiting for other smolpack commands to finish with the library")
            stack.enter_context(locked(library.chunks.folder))
        # The disk may be full, so start with what can be deleted without using any space.
        _remove_partials(library)
        _drop_caches(library)
        _resolve_unlisted_machines(library)
        _require_machines_bundles(library)
        with library.database.transaction() as connection:
            unpinned = connection.execute("SELECT id FROM bundles WHERE NOT pinned").fetchall()
            unused = {bundle_id for (bundle_id,) in unpinned} - library.held()
            connection.executemany("DELETE FROM bundles WHERE id = ?", zip(unused))
        _sweep(library)
        return len(unused)


def delete_unused_chunks(library: Library) -> None:
    """Delete the chunks that no bundle needs. The caller must hold the packs' exclusive lock."""
    _resolve_unlisted_machines(library)
    _require_machines_bundles(library)
    _sweep(library)


def delete_unused_chunks_if_idle(library: Library) -> None:
    """Raise BlockingIOError if another command is using the library."""
    with locked(library.chunks.folder, wait=False):
        delete_unused_chunks(library)


def forget_unless_needed(library: Library, ids: Iterable[str]) -> None:
    """Delete the rows of these bundles, except those that `gc` would keep."""
    with library.database.transaction() as connection:
        statement = "DELETE FROM bundles WHERE id = ? AND NOT pinned"
        connection.executemany(statement, zip(set(ids) - library.held()))


def _sweep(library: Library) -> None:
    _delete_orphaned_rows(library)
    _keep_only(library, _indexed_needed_chunks(library))
    library.database.rewrite_backup()


def _remove_partials(library: Library) -> None:
    """Delete partial files left by commands that were killed or ran out of space."""
    machines = own_entries(library.home / Folder.MACHINES, RANDOM_NAME)
    for folder in filter(Path.is_dir, (library.home, *library.home.iterdir(), *machines)):
        with suppress(FileNotFoundError):
            remove_partials(folder)


def _drop_caches(library: Library) -> None:
    """Delete the caches. This is safe for a running QEMU, which keeps its files open."""
    for folder, pattern in (
        (Folder.DISK_CACHE, DISK_CACHE_NAME),
        (Folder.PUSH_CACHE, PUSH_CACHE_NAME),
        (Folder.MANIFEST_CACHE, manifest_cache.FILE_NAME),
    ):
        for path in own_entries(library.home / folder, pattern):
            path.unlink(missing_ok=True)
    # A saved guest is several files, so rename its folder to delete it atomically.
    with library.scratch() as scratch:
        for path in own_entries(library.home / Folder.SAVED_GUESTS, SAVED_GUEST_NAME):
            with suppress(FileNotFoundError):
                path.rename(scratch / path.name)


def _resolve_unlisted_machines(library: Library) -> None:
    """Delete or recover the machine folders that the database does not list.

    Raises DamagedError if a machine cannot be recovered, since the chunks it needs are then
    unknown.
    """
    listed = {folder for (folder,) in library.database.run("SELECT folder FROM machines")}
    for folder in filter(Path.is_dir, own_entries(library.home / Folder.MACHINES, RANDOM_NAME)):
        if folder.name in listed:
            continue
        if recovery.is_abandoned(folder):
            remove_machine_folder(folder)
        else:
            with library.database.transaction() as connection:
                recovery.restore_machine(folder, connection)
            report.note(f"the machine in {folder} was not in the database, and is now recovered")


def _require_machines_bundles(library: Library) -> None:
    """Fail if a machine's bundle has lost its row, since its chunks would look unused."""
    lost = "SELECT name, bundle FROM machines WHERE bundle NOT IN (SELECT id FROM bundles)"
    for name, bundle_id in library.database.run(lost):
        raise DamagedError(
            f"the machine {name} needs the bundle {bundle_id[:19]}, which the library has lost",
            f"Pull or build that bundle again, or delete the machine with `smolpack rm {name}`.",
        )


def _delete_orphaned_rows(library: Library) -> None:
    library.database.run("DELETE FROM builds WHERE id NOT IN (SELECT id FROM bundles)")
    library.database.run("DELETE FROM made WHERE id NOT IN (SELECT id FROM bundles)")
    library.database.run(
        """DELETE FROM signatures WHERE seen < ?
        AND id NOT IN (SELECT id FROM bundles UNION SELECT kit_from FROM made)""",
        time.time() - _SIGNATURE_GRACE,
    )
    attestation_store.forget_others(library.home, set(library.ids()), _SIGNATURE_GRACE)


def _indexed_needed_chunks(library: Library) -> set[bytes]:
    """Return the needed chunks. If the table has lost one, reindex before deleting any pack."""
    with suppress(DamagedError):
        needed = _needed_chunks(library)
        packs = {path.name for path in own_entries(library.chunks.folder, RANDOM_NAME)}
        rows = library.database.run("SELECT name, pack FROM chunks")
        if needed <= {name for name, pack in rows if pack in packs}:
            return needed
    with library.database.transaction() as connection:
        recovery.index_packs(library.home, connection)
    return _needed_chunks(library)


def _needed_chunks(library: Library) -> set[bytes]:
    needed: set[bytes] = set()
    for kit in library_kits(library).values():
        with suppress(DamagedError):  # the next build recreates the kit
            needed |= chunk_names(library, *kit.parts)

    def parts_of(rows: Iterable[tuple[str, bytes]]) -> set[PartRef]:
        return {part for _, config in rows for part in decode_outline(config).parts.values()}

    rows = library.database.run("SELECT id, config FROM bundles")
    with suppress(DamagedError):
        return needed | chunk_names(library, *parts_of(rows))
    for row in rows:  # find the one to blame
        try:
            needed |= chunk_names(library, *parts_of([row]))
        except DamagedError:
            raise DamagedError(
                f"the index of {row[0][:19]} is damaged, so gc cannot tell what it needs",
                "Pull or build it again, or remove it with `smolpack bundles rm`.",
            ) from None
    return needed


def _keep_only(library: Library, needed: set[bytes]) -> None:
    chunks = library.chunks
    packs = own_entries(chunks.folder, RANDOM_NAME)
    listed = {pack for (pack,) in library.database.run("SELECT DISTINCT pack FROM chunks")}
    for path in packs:  # first, since deleting these needs no free space
        if path.name not in listed:
            path.unlink()
    packs = [path for path in packs if path.name in listed]
    live: dict[str, list[bytes]] = defaultdict(list)
    live_size: dict[str, int] = defaultdict(int)
    with library.database.transaction() as connection:
        rows = connection.execute("SELECT name, pack, size FROM chunks ORDER BY pack, start")
        for name, pack, size in rows.fetchall():
            if name in needed:
                live[pack].append(name)
                live_size[pack] += size
            else:
                connection.execute("DELETE FROM chunks WHERE name = ?", (name,))

    # Start with the emptiest pack, so that a full disk has room for the chunks that must be copied.
    for path in sorted(packs, key=lambda path: live_size[path.name]):
        if path.stat().st_size > live_size[path.name] or not live[path.name]:
            with chunks.writer() as writer:
                for name in live[path.name]:
                    if frame := chunks.frames([name]).get(name):
                        writer.add(name, frame)
            path.unlink()
