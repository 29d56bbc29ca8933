"""Frees what the library no longer needs. Names go first and data last, so a kill harms nothing."""

import shutil
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from smolpack.bundle.config import decode_config
from smolpack.bundle.kit import chunk_names, library_kits
from smolpack.bundle.library import HELD, Library
from smolpack.errors import DamagedError
from smolpack.support import report
from smolpack_registry.durable import locked, remove_partials

# A machine that booted lazily has its signatures kept long before its bundle is added.
_SIGNATURE_GRACE = 30 * 86400


def collect_garbage(library: Library) -> int:
    """Returns how many bundles were removed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(library.chunks.folder, wait=False))
        except BlockingIOError:
            report.step("Waiting for other smolpack commands to finish with the library")
            stack.enter_context(locked(library.chunks.folder))
        # First what needs no room to remove, since the disk may be full.
        _remove_litter(library)
        _remove_unnamed_machines(library)
        _drop_caches(library)
        with library.database.transaction() as connection:
            removed = connection.execute(
                f"DELETE FROM bundles WHERE NOT pinned AND id NOT IN ({HELD})"
            ).rowcount
        _forget_absent(library)
        _keep_only(library, _needed_chunks(library))
        return removed


def _remove_litter(library: Library) -> None:
    """What commands that were killed, or ran out of room, have left."""
    for folder in filter(Path.is_dir, (library.home, *library.home.iterdir())):
        remove_partials(folder)
    named = {pack for (pack,) in library.database.run("SELECT DISTINCT pack FROM chunks")}
    for path in library.chunks.folder.iterdir():
        if path.name not in named:
            path.unlink()


def _drop_caches(library: Library) -> None:
    """QEMU keeps open the files that it uses."""
    for path in [*library.home.glob("parts/*"), *library.home.glob("receipts/*")]:
        path.unlink(missing_ok=True)
    # A saved guest is several files, and half of one must never be found.
    with library.scratch() as scratch, suppress(FileNotFoundError):
        (library.home / "warm").rename(scratch / "warm")


def _remove_unnamed_machines(library: Library) -> None:
    """A `create` or an `rm` that was killed leaves one."""
    named = {folder for (folder,) in library.database.run("SELECT folder FROM machines")}
    for folder in library.home.glob("machines/*"):
        if folder.name not in named:
            shutil.rmtree(folder, ignore_errors=True)


def _forget_absent(library: Library) -> None:
    library.database.run("DELETE FROM builds WHERE id NOT IN (SELECT id FROM bundles)")
    library.database.run("DELETE FROM made WHERE id NOT IN (SELECT id FROM bundles)")
    library.database.run(
        """DELETE FROM signatures WHERE seen < ?
        AND id NOT IN (SELECT id FROM bundles UNION SELECT kit_from FROM made)""",
        time.time() - _SIGNATURE_GRACE,
    )


def _needed_chunks(library: Library) -> set[bytes]:
    needed: set[bytes] = set()
    for kit in library_kits(library).values():
        with suppress(DamagedError):  # the next build makes it again
            needed |= chunk_names(library, *kit.parts)
    for bundle_id, config in library.database.run("SELECT id, config FROM bundles"):
        try:
            needed |= chunk_names(library, *decode_config(config).parts.values())
        except DamagedError:
            raise DamagedError(
                f"the index of {bundle_id[:19]} is damaged, so gc cannot tell what it needs",
                "Pull or build it again, or remove it with `smolpack bundles rm`.",
            ) from None
    return needed


def _keep_only(library: Library, needed: set[bytes]) -> None:
    chunks = library.chunks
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

    # Emptiest first, so that on a full disk there is room for what must be copied.
    for path in sorted(chunks.folder.iterdir(), key=lambda path: live_size[path.name]):
        if path.stat().st_size > live_size[path.name] or not live[path.name]:
            with chunks.writer() as writer:
                for name in live[path.name]:
                    if frame := chunks.frames([name]).get(name):
                        writer.add(name, frame)
            path.unlink()
