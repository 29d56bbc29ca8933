"""The library's SQLite file, shared by threads and by processes."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from smolpack.errors import UnsupportedError
from smolpack.limits import MIB

_LOCK_WAIT = 120
_NAMES_PER_QUERY = 500
_PRAGMAS = (
    # The journal keeps its room, so `rm` and `gc` can commit on a full disk. And a commit ends
    # with a sync, and not with an unlink that a power cut could undo.
    "journal_mode = PERSIST",
    f"journal_size_limit = {MIB}",
    "fullfsync = ON",  # on macOS, only this empties the drive's cache, of our other files too
)

# Step N takes a library from version N to N + 1. A released step never changes.
_MIGRATIONS = (
    (
        """CREATE TABLE chunks (
            name BLOB PRIMARY KEY, pack TEXT NOT NULL, start INTEGER NOT NULL,
            size INTEGER NOT NULL, checksum INTEGER NOT NULL) WITHOUT ROWID""",
        """CREATE TABLE bundles (
            id TEXT PRIMARY KEY, config BLOB NOT NULL, added INTEGER NOT NULL,
            origin BLOB, pinned INTEGER NOT NULL DEFAULT 0)""",
        """CREATE TABLE names (
            name TEXT NOT NULL, architecture TEXT NOT NULL, id TEXT NOT NULL, digest TEXT,
            offered TEXT, PRIMARY KEY (name, architecture))""",
        "CREATE TABLE kits (name TEXT PRIMARY KEY, kit BLOB NOT NULL)",
        "CREATE TABLE builds (inputs TEXT PRIMARY KEY, id TEXT NOT NULL)",
        """CREATE TABLE signatures (
            id TEXT NOT NULL, name TEXT NOT NULL, signature BLOB NOT NULL, signer TEXT,
            seen REAL NOT NULL, PRIMARY KEY (id, name))""",
        """CREATE TABLE made (
            id TEXT NOT NULL, kit_from TEXT NOT NULL, PRIMARY KEY (id, kit_from))""",
        """CREATE TABLE trusted_keys (
            fingerprint TEXT PRIMARY KEY, name TEXT NOT NULL, key BLOB NOT NULL)""",
        "CREATE TABLE decrypted (id TEXT PRIMARY KEY) WITHOUT ROWID",
        "CREATE TABLE policy (rule TEXT PRIMARY KEY)",
        "CREATE TABLE grants (file BLOB PRIMARY KEY, granted TEXT NOT NULL)",
        "CREATE TABLE exposed (folder BLOB PRIMARY KEY, since REAL NOT NULL)",
        """CREATE TABLE machines (
            name TEXT PRIMARY KEY, folder TEXT NOT NULL UNIQUE, bundle TEXT NOT NULL,
            head TEXT, record BLOB NOT NULL)""",
        "CREATE TABLE history (machine TEXT NOT NULL, id TEXT NOT NULL, UNIQUE (machine, id))",
    ),
)


def queries_for_chunks(names: Sequence[bytes]) -> Iterator[tuple[str, Sequence[bytes]]]:
    """Each statement with its values, of which SQLite takes only so many at once."""
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        yield f"SELECT * FROM chunks WHERE name IN ({','.join('?' * len(some))})", some


class Database:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._connection = sqlite3.connect(
            path, timeout=_LOCK_WAIT, isolation_level=None, check_same_thread=False
        )
        weakref.finalize(self, self._connection.close)
        for pragma in _PRAGMAS:
            self.run(f"PRAGMA {pragma}")
        if self._version() != len(_MIGRATIONS):
            self._migrate()

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                self._refuse_newer()  # this process may have outlived an upgrade
                yield self._connection

    def _version(self) -> int:
        return int(self.run("PRAGMA user_version")[0][0])

    def _refuse_newer(self) -> None:
        if (version := self._version()) > len(_MIGRATIONS):
            raise UnsupportedError(
                f"the library in {self._path.parent} has version {version}, "
                f"and this smolpack reads version {len(_MIGRATIONS)}",
                "Upgrade smolpack, or set SMOLPACK_HOME to another folder. "
                "A machine that was started before an upgrade needs a restart.",
            )

    def _migrate(self) -> None:
        with self.transaction():
            for step in _MIGRATIONS[self._version() :]:
                for statement in step:
                    self.run(statement)
            self.run(f"PRAGMA user_version = {len(_MIGRATIONS)}")
