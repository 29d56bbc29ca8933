"""The library of a user's bundles, names and chunks. spec/library.md describes the layout."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Self

from smolpack.errors import DamagedError, UsageError
from smolpack.library.attestation_store import forget_bundles
from smolpack.library.chunk_store import ChunkStore
from smolpack.library.database import Database
from smolpack.library.paths import Folder, default_home
from smolpack.stores import has_prefix
from smolpack.support.files import RANDOM_NAME, own_entries, remove_abandoned, scratch_folder
from smolpack.support.text import parse_size
from smolpack_registry import oci
from smolpack_registry.durable import locked, make_folder
from smolpack_registry.reference import names_a_host

_REFERENCED = """SELECT id FROM names UNION SELECT id FROM history UNION SELECT bundle FROM machines
UNION SELECT head FROM machines WHERE head IS NOT NULL"""
_SIZE_VARIABLE, _DEFAULT_SIZE = "SMOLPACK_CACHE_SIZE", "10GB"
_RECORDS = "SELECT id, config, added, origin FROM bundles"
_NEWEST_FIRST = "ORDER BY added DESC, rowid DESC"
_HOLD = "holds-"
_CONFIDENTIAL = "confidential:"  # before an id in the `decrypted` table
_ID_PREFIX = r"(?:sha256:)?([0-9a-f]{6,64})"
_NAME = r"[A-Za-z0-9][A-Za-z0-9_./-]{0,127}(?::[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?"


class Record(NamedTuple):
    id: str
    config: bytes
    added: int
    origin: str | None  # where it was pulled from; None if it was made here


def _checked_record(row: tuple[str, bytes, int, bytes | None]) -> Record:
    bundle_id, config, added, origin = row
    if oci.digest_of(config) != bundle_id:
        raise DamagedError(
            f"the library's config of {bundle_id[:19]} does not match its id",
            "Pull or build the bundle again.",
        )
    return Record(bundle_id, config, added, os.fsdecode(origin) if origin else None)


class Tag(NamedTuple):
    """The registry reference that a bundle was found by, and the digest that it had then."""

    name: str
    digest: str
    offered: tuple[str, ...]  # the architectures in its index; empty for a single bundle


def cache_limit() -> int:
    """Return the size that the step cache may have, and so may the cached disks."""
    try:
        return parse_size(os.environ.get(_SIZE_VARIABLE) or _DEFAULT_SIZE)
    except ValueError as error:
        raise UsageError(f"{_SIZE_VARIABLE}: {error}") from None


def check_name(name: str) -> str:
    """Validate a local name. It must not look like a registry reference, a layout or an id."""
    if names_a_host(name):
        raise UsageError(
            f"{name!r} looks like a registry reference, so it cannot be a local name",
            f"Choose a short name, and then run: smolpack push NAME {name}",
        )
    is_id = re.fullmatch(r"sha256:.*|[0-9a-f]{64}", name)
    if is_id or has_prefix(name) or not re.fullmatch(_NAME, name):
        raise UsageError(
            f"{name!r} is not a valid bundle name", "Use a name such as agent or agent:v1."
        )
    return name


class Library:
    def __init__(self, home: Path) -> None:
        self.home = home
        make_folder(self.home, 0o700)
        self.database = Database(self.home)
        self.chunks = ChunkStore(self.folder(Folder.PACKS), self.database)
        self.manifest_cache = home / Folder.MANIFEST_CACHE

    @classmethod
    def default(cls) -> Self:
        """Open the user's library. Only entry points call this, and they pass it down."""
        return cls(default_home())

    def folder(self, name: Folder) -> Path:
        make_folder(path := self.home / name, 0o700)
        return path

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder(self.folder(Folder.SCRATCH))

    def in_use(self) -> AbstractContextManager[None]:
        """Return a context manager that blocks `gc`."""
        return locked(self.chunks.folder, shared=True)

    def hold(self, scratch: Path, bundle_id: str) -> None:
        """Protect a bundle from `gc` while the scratch folder exists. Call this in `in_use`."""
        (scratch / (_HOLD + bundle_id.removeprefix("sha256:"))).touch()

    def held(self) -> set[str]:
        """Return the bundles that a name, a history, a machine or a running process needs."""
        remove_abandoned(scratch := self.folder(Folder.SCRATCH))
        holds = [
            "sha256:" + path.name.removeprefix(_HOLD)
            for folder in own_entries(scratch, RANDOM_NAME)
            for path in own_entries(folder, _HOLD + "[0-9a-f]{64}")
        ]
        return {*holds, *(bundle_id for (bundle_id,) in self.database.run(_REFERENCED))}

    def add(self, config: bytes, origin: str | None) -> None:
        """Add a bundle. The library must have its chunks, except as `has_whole` describes."""
        self.database.run(
            """INSERT INTO bundles (id, config, added, origin) VALUES (?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET config = excluded.config,
                origin = CASE WHEN origin IS NOT NULL THEN excluded.origin END
            WHERE config != excluded.config
                OR (origin IS NOT NULL AND origin IS NOT excluded.origin)""",
            *(oci.digest_of(config), config, int(time.time()), origin and os.fsencode(origin)),
        )

    def mark_decrypted(self, bundle_id: str) -> None:
        """Record that a bundle arrived encrypted. The mark outlives it, for its descendants."""
        self.database.run("INSERT OR IGNORE INTO decrypted VALUES (?)", bundle_id)

    def is_marked_decrypted(self, bundle_id: str) -> bool:
        return bool(self.database.run("SELECT 1 FROM decrypted WHERE id = ?", bundle_id))

    def decrypted(self) -> set[str]:
        return {bundle_id for (bundle_id,) in self.database.run("SELECT id FROM decrypted")}

    def mark_confidential(self, bundle_id: str) -> None:
        """Record that a bundle was built on a confidential checkpoint."""
        self.mark_decrypted(_CONFIDENTIAL + bundle_id)

    def is_marked_confidential(self, bundle_id: str) -> bool:
        return self.is_marked_decrypted(_CONFIDENTIAL + bundle_id)

    def builds_of(self, start: str) -> list[str]:
        """Return the recorded fingerprints that start with this hash."""
        statement = "SELECT inputs FROM builds WHERE inputs GLOB ?"
        return [inputs for (inputs,) in self.database.run(statement, f"{start}*")]

    def find_build(self, inputs: str) -> str | None:
        """Return the id of the bundle that was made from inputs with this fingerprint."""
        statement = "SELECT id FROM builds JOIN bundles USING (id) WHERE inputs = ?"
        return next((bundle_id for (bundle_id,) in self.database.run(statement, inputs)), None)

    def record_build(self, inputs: str, bundle_id: str) -> None:
        self.database.run("INSERT OR REPLACE INTO builds VALUES (?, ?)", inputs, bundle_id)

    def pin(self, bundle_id: str) -> None:
        """Protect a bundle that has no name from `gc`."""
        self.database.run("UPDATE bundles SET pinned = 1 WHERE id = ? AND NOT pinned", bundle_id)

    def set_name(self, name: str, ids: Mapping[str, str], tag: Tag | None = None) -> None:
        """Point a name at bundles, given their ids by architecture.

        The name keeps its other platforms only if they were pulled from the same digest.
        """
        digest, offered = (tag.digest, " ".join(tag.offered)) if tag else (None, None)
        rows = {(name, architecture, each, digest, offered) for architecture, each in ids.items()}
        if digest and rows <= set(self.database.run("SELECT * FROM names WHERE name = ?", name)):
            return
        with self.database.transaction() as connection:
            connection.execute(
                "DELETE FROM names WHERE name = ? AND (? IS NULL OR digest IS NOT ?)",
                (name, digest, digest),
            )
            connection.executemany("INSERT OR REPLACE INTO names VALUES (?, ?, ?, ?, ?)", rows)

    def has(self, bundle_id: str) -> bool:
        return bool(self.database.run("SELECT 1 FROM bundles WHERE id = ?", bundle_id))

    def has_whole(self, bundle_id: str) -> bool:
        """Like `has`, but false for a build that left chunks in the cache that it imported."""
        statement = """SELECT 1 FROM bundles WHERE id = ?
        AND (origin IS NULL OR id NOT IN (SELECT id FROM made))"""
        return bool(self.database.run(statement, bundle_id))

    def record(self, bundle_id: str) -> Record | None:
        statement = f"{_RECORDS} WHERE id = ?"
        return next(map(_checked_record, self.database.run(statement, bundle_id)), None)

    def records(self) -> list[Record]:
        return list(map(_checked_record, self.database.run(f"{_RECORDS} {_NEWEST_FIRST}")))

    def ids(self) -> list[str]:
        """List the ids of all bundles, newest first."""
        return [each for (each,) in self.database.run(f"SELECT id FROM bundles {_NEWEST_FIRST}")]

    def names(self) -> list[str]:
        return [name for (name,) in self.database.run("SELECT DISTINCT name FROM names ORDER BY 1")]

    def names_of(self, bundle_id: str) -> list[str]:
        rows = self.database.run("SELECT name FROM names WHERE id = ? ORDER BY name", bundle_id)
        return [name for (name,) in rows]

    def names_by_id(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for bundle_id, name in self.database.run("SELECT id, name FROM names ORDER BY name"):
            names.setdefault(bundle_id, []).append(name)
        return names

    def tag(self, name: str) -> Tag | None:
        """Return the name's tag, or None if the name is not a registry reference."""
        rows = self.database.run(
            "SELECT digest, offered FROM names WHERE name = ? AND digest IS NOT NULL", name
        )
        return Tag(name, rows[0][0], tuple(rows[0][1].split())) if rows else None

    def find(self, text: str) -> list[str]:
        """Return a name's ids, one for each platform, or else the one id with this prefix."""
        if not text.isascii():
            return []
        rows = self.database.run("SELECT id FROM names WHERE name = ? ORDER BY architecture", text)
        if not rows and (match := re.fullmatch(_ID_PREFIX, text)):
            rows = self.database.run(
                "SELECT id FROM bundles WHERE id LIKE ?", f"sha256:{match[1]}%"
            )
            if len(rows) > 1:
                raise UsageError(
                    f"several bundles have an id that starts with {text}", "Give more digits."
                )
        return [bundle_id for (bundle_id,) in rows]

    def remove(self, text: str) -> None:
        """Remove a name, and its bundles unless something else needs them.

        Given an id, remove all of that bundle's names.
        """
        with self.database.transaction() as connection:
            ids = self.find(text)
            if not connection.execute("DELETE FROM names WHERE name = ?", (text,)).rowcount:
                connection.executemany("DELETE FROM names WHERE id = ?", zip(ids))
                connection.executemany("DELETE FROM history WHERE id = ?", zip(ids))
            connection.executemany(
                "UPDATE bundles SET pinned = 0 WHERE id = ? AND id NOT IN (SELECT id FROM names)",
                zip(ids),
            )
            connection.executemany("DELETE FROM bundles WHERE id = ?", zip(set(ids) - self.held()))
            gone = [(each,) for each in ids if not self.has(each)]
            connection.executemany("DELETE FROM builds WHERE id = ?", gone)
            connection.executemany("DELETE FROM made WHERE id = ?", gone)
            connection.executemany(
                "DELETE FROM signatures WHERE id = ? AND id NOT IN (SELECT kit_from FROM made)",
                gone,
            )
        forget_bundles(self.home, {each for (each,) in gone})
