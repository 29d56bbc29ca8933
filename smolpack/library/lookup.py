"""Answers two questions without opening the library, whose code is slow to import."""

import os
import sqlite3
from contextlib import closing, suppress

from smolpack.library.paths import DATABASE, NEWEST_VERSION, Folder, home_name


def look_up(name: str) -> tuple[str, bytes]:
    """Return a machine's folder and record. Raise LookupError if `Library` would have to help."""
    for folder, record in _ask("SELECT folder, record FROM machines WHERE name = ?", name):
        with suppress(TypeError):
            return os.path.join(home_name(), Folder.MACHINES, folder), record
    raise LookupError(name)


def requires_trust() -> bool:
    """Return False only if the library surely lets any bundle boot."""
    with suppress(LookupError):
        return bool(_ask("SELECT rule, 0 FROM policy"))
    return True


def _ask(statement: str, *values: str) -> list[tuple[str, bytes]]:
    database = os.path.join(home_name(), DATABASE)
    with suppress(OSError, ValueError, sqlite3.Error):
        os.stat(database)  # or SQLite would create it
        with closing(sqlite3.connect(database)) as connection:
            if connection.execute("PRAGMA user_version").fetchone()[0] <= NEWEST_VERSION:
                return connection.execute(statement, values).fetchall()
    raise LookupError(statement)
