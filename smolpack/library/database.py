"""Opens, migrates and repairs the library's SQLite database, shared by threads and processes."""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from smolpack.errors import DamagedError, UnsupportedError
from smolpack.library.backup import Backup, serial_of, unless_disk_is_full
from smolpack.library.paths import DATABASE, NEWEST_VERSION
from smolpack.limits import MIB
from smolpack.support import report
from smolpack.support.failures import is_database_damage
from smolpack_registry.durable import locked, random_name, sync_path

_LOCK_TIMEOUT = 120
_NAMES_PER_QUERY = 500
_IS_FOREIGN = "SELECT 1 FROM sqlite_master, pragma_user_version WHERE user_version = 0"
_PRAGMAS = (
    # The journal keeps its disk space, so `rm` and `gc` can commit on a full disk. A commit also
    # ends with a sync, instead of an unlink that a power cut could undo.
    "journal_mode = PERSIST",
    f"journal_size_limit = {MIB}",
    "temp_store = MEMORY",
    "fullfsync = ON",  # on macOS, only this flushes the drive's cache, for our other files too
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

# Version 2 has the same tables. A library reaches it only when a machine's record uses one of these
# fields, or is suspended, so that an older release can share the library until then.
_VOLUME_DEFAULTS = {"staged": False, "use_9p": False, "uid": None, "gid": None}
_NEWER_SETTINGS = ("pid1", "idle_action", "labels")
_NEWER_GRANTS = ("docker_socket", "credentials", "proxy", "ca")


def raise_version_for(connection: sqlite3.Connection, record: bytes) -> None:
    """Keep older releases away from a machine's record that they would misread."""
    fields = json.loads(record)
    setup = fields.get("setup", {})
    has_newer_volume = any(
        volume.get(field, default) is not default
        for volume in setup.get("grants", {}).get("volumes", ())
        for field, default in _VOLUME_DEFAULTS.items()
    )
    settings = setup.get("settings", {})
    has_newer_setting = any(settings.get(name) not in (None, []) for name in _NEWER_SETTINGS)
    has_newer_choice = setup.get("removed_labels") or fields.get("suspended")
    if has_newer_volume or has_newer_setting or has_newer_choice or _has_newer_access(setup):
        connection.execute(f"PRAGMA user_version = {NEWEST_VERSION}")


def _has_newer_access(setup: dict[str, Any]) -> bool:
    grants, settings = setup.get("grants", {}), setup.get("settings", {})
    network, requests = settings.get("network") or {}, settings.get("requests", {})
    hosts = (network.get("allow_hosts") or []) + (network.get("allow_host_patterns") or [])
    secrets = grants.get("secrets", []) + requests.get("secrets", [])
    return bool(
        any(map(grants.get, _NEWER_GRANTS))
        or network.get("check_sni")
        or any(":" in each for each in hosts)
        or any(each.count(":") > 1 or each.startswith("0:") for each in grants.get("ports", ()))
        or any(each.get("source") == "cmd" for each in secrets)
    )


def queries_for_chunks(names: Sequence[bytes]) -> Iterator[tuple[str, Sequence[bytes]]]:
    """Yield queries and their values in batches, since SQLite limits the number of values."""
    for start in range(0, len(names), _NAMES_PER_QUERY):
        some = names[start : start + _NAMES_PER_QUERY]
        yield f"SELECT * FROM chunks WHERE name IN ({','.join('?' * len(some))})", some


class Database:
    """The library's database. It is rebuilt on opening if missing, damaged or out of date."""

    def __init__(self, home: Path) -> None:
        self._home, self._path = home, home / DATABASE
        self._backup, self._lock = Backup(home), threading.RLock()
        self._is_watched = False
        self._open()
        if not self._backup.path.exists():  # an older release made this library
            with suppress(OSError, sqlite3.Error):
                self.rewrite_backup()

    def run(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            if self._connection.in_transaction or statement.startswith(("SELECT", "PRAGMA")):
                return self._current().execute(statement, values).fetchall()
            with self.transaction() as connection:
                return connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            connection = self._current()
            if not self._is_watched:
                self._backup.watch(connection)
                self._is_watched = True
            with self._begin():
                self._backup.forget_changes()
                yield connection
                self._backup.write_changes(connection)

    def admit_record(self, record: bytes) -> None:
        """Raise the version if the record needs it. Call this in the transaction that writes it."""
        raise_version_for(self._connection, record)

    def rewrite_backup(self) -> None:
        with self.transaction() as connection, unless_disk_is_full():
            self._backup.rewrite(connection)

    def back_up_machine(self, folder: str) -> None:
        """Update the record in a machine's folder, in case an older release changed the row."""
        with self._lock, self._begin() as connection, unless_disk_is_full():
            statement = "SELECT folder, name, record FROM machines WHERE folder = ?"
            for row in connection.execute(statement, (folder,)):
                self._backup.write_machine(*row)

    def repair(self) -> None:
        """Check the whole database, and rebuild it if it is damaged."""
        with self._lock:
            try:
                if self.run("PRAGMA integrity_check(1)") == [("ok",)]:
                    return
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if not is_database_damage(error):
                    raise
            with locked(self._home):
                if self._inode == _inode(self._path):
                    self._set_aside()
            self._open()

    def _current(self) -> sqlite3.Connection:
        """Return the connection, reopening it if another process has rebuilt the database."""
        if not self._connection.in_transaction and self._inode != _inode(self._path):
            self._open()
        return self._connection

    @contextmanager
    def _begin(self) -> Iterator[sqlite3.Connection]:
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            self._check_version()  # smolpack may have been upgraded since this process started
            yield self._connection

    def _open(self) -> None:
        # The slow path below diagnoses it.
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
            if self._path.exists():
                self._connect()
                if self._check_version() >= len(_MIGRATIONS) and not self._is_behind():
                    return
        with locked(self._home):
            try:
                self._prepare()
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                if not is_database_damage(error):
                    raise
                self._set_aside()
                self._prepare()

    def _connect(self) -> None:
        self._connection = sqlite3.connect(
            self._path, timeout=_LOCK_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        weakref.finalize(self, self._connection.close)
        self._inode, self._is_watched = _inode(self._path), False
        if self._connection.execute(_IS_FOREIGN).fetchone():
            raise self._unrecoverable("another program's")
        for pragma in _PRAGMAS:
            self._connection.execute(f"PRAGMA {pragma}")

    def _is_behind(self) -> bool:
        """Return whether the database is out of date. The backup may be one commit ahead."""
        return (self._backup.serial() or 0) > serial_of(self._connection) + 1

    def _prepare(self) -> None:
        """Create, migrate or rebuild the database in one transaction."""
        from smolpack.library.recovery import has_data, restore  # seldom needed

        has_backup, is_used = self._backup.is_usable(), has_data(self._home)
        if is_used and not has_backup and not (self._path.exists() and self._path.stat().st_size):
            raise self._unrecoverable("missing")
        self._connect()
        with self._begin() as connection:
            version = self._check_version()
            is_lost = has_backup and (not version or self._is_behind())
            for step in _MIGRATIONS[version:]:
                for statement in step:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {max(version, len(_MIGRATIONS))}")
            if is_lost:
                restore(self._home, connection)
        if is_lost:
            report.note(f"{self._path} was lost or out of date, and has been rebuilt")
        elif not has_backup:
            self.rewrite_backup()

    def _set_aside(self) -> None:
        """Rename a damaged database to preserve it. The caller must hold the library's lock."""
        if not self._backup.is_usable():
            raise self._unrecoverable("damaged")
        kept = f"{self._path}.damaged-{random_name()[:8]}"
        for suffix in ("-journal", ""):
            with suppress(FileNotFoundError):
                os.rename(f"{self._path}{suffix}", kept + suffix)
        sync_path(self._home)
        report.note(f"the library's database was damaged; it is kept as {kept}")

    def _unrecoverable(self, state: str) -> DamagedError:
        return DamagedError(
            f"{self._path} is {state}, and there is no backup to rebuild it from",
            "Nothing was changed. Restore a good copy, or set SMOLPACK_HOME to a new folder.",
        )

    def _check_version(self) -> int:
        version = int(self._connection.execute("PRAGMA user_version").fetchone()[0])
        if version > NEWEST_VERSION:
            raise UnsupportedError(
                f"the library in {self._home} has version {version}, "
                f"and this smolpack reads version {NEWEST_VERSION}",
                "Upgrade smolpack, or set SMOLPACK_HOME to another folder. "
                "A machine that was started before an upgrade needs a restart.",
            )
        return version


def _inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None
