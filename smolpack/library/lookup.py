"""Finds a machine without opening the library, whose code is slow to import."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from smolpack.library.paths import DATABASE, Folder, default_home


def look_up(name: str) -> tuple[Path, bytes]:
    """Return a machine's folder and record. Raise LookupError if `Library` would have to help."""
    database = default_home() / DATABASE
    with suppress(OSError, ValueError, TypeError, sqlite3.Error):
        database.stat()  # or SQLite would create it
        with closing(sqlite3.connect(database)) as connection:
            statement = "SELECT folder, record FROM machines WHERE name = ?"
            for folder, record in connection.execute(statement, [name]).fetchall():
                return database.parent / Folder.MACHINES / folder, record
    raise LookupError(name)
