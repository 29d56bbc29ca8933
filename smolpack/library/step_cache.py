"""Keeps the step cache's entries in the library, and evicts those that were least recently used.

An entry is a bundle with no name or pin, so `gc` deletes it with the other caches.
"""

import time
from collections.abc import Iterable
from contextlib import suppress

from smolpack.errors import DamagedError, UnsupportedError
from smolpack.format.config import decode_config
from smolpack.library.gc import delete_unused_chunks
from smolpack.library.kits import library_kits
from smolpack.library.library import Library
from smolpack.library.reach import chunk_names
from smolpack.support.files import disk_usage
from smolpack_registry import oci
from smolpack_registry.durable import locked

_PREFIX = "step:"
_GROWN = "steps added since the last trim"
_ENTRIES = f"SELECT id FROM builds WHERE inputs LIKE '{_PREFIX}%'"


def find(library: Library, key: str) -> str | None:
    """Return the id of the key's entry, and mark it as used."""
    if bundle_id := library.find_build(_PREFIX + key):
        library.database.run(
            "UPDATE bundles SET added = ? WHERE id = ?", int(time.time()), bundle_id
        )
    return bundle_id


def add(library: Library, config: bytes, keys: Iterable[str]) -> None:
    library.add(config, origin=None)
    for name in (*(_PREFIX + key for key in keys), _GROWN):
        library.record_build(name, oci.digest_of(config))


def trim(library: Library, limit: int) -> None:
    """Evict entries until the chunks that only they need fit the limit.

    Nothing is evicted while another command uses the library. The next build tries again.
    """
    if not library.find_build(_GROWN) or disk_usage(library.chunks.folder) <= limit:
        return
    with (
        suppress(BlockingIOError, DamagedError, UnsupportedError),
        locked(library.chunks.folder, wait=False),
    ):
        if evicted := _over_limit(library, limit):
            with library.database.transaction() as connection:
                connection.executemany("DELETE FROM bundles WHERE id = ?", zip(evicted))
            delete_unused_chunks(library)
        library.database.run("DELETE FROM builds WHERE inputs = ?", _GROWN)


def _over_limit(library: Library, limit: int) -> list[str]:
    statement = "SELECT id, config, pinned FROM bundles ORDER BY added DESC, rowid DESC"
    current, held = {each for (each,) in library.database.run(_ENTRIES)}, library.held()
    others = [part for kit in library_kits(library).values() for part in kit.parts]
    entries = {}
    for bundle_id, data, is_pinned in library.database.run(statement):
        config = decode_config(data)
        if config.cache and not is_pinned and bundle_id not in held:
            entries[bundle_id] = config.parts.values()
        else:
            others += config.parts.values()
    counted = chunk_names(library, *others)
    evicted, size = [], 0
    for bundle_id, parts in entries.items():
        if bundle_id in current and size <= limit:
            own = chunk_names(library, *parts) - counted
            counted |= own
            size += sum(library.chunks.frame_sizes(own).values())
        if bundle_id not in current or size > limit:  # a newer result has taken its keys
            evicted.append(bundle_id)
    return evicted
