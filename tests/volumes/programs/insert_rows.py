"""Adds rows to a SQLite file, each in a transaction that depends on the rows before it.

The arguments are the file, this writer's name, its number of rows, the number of writers, and the
journal mode.
"""

import sqlite3
import sys
import time

path, name, rows, writers = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
database = sqlite3.connect(path, timeout=120, isolation_level=None)


def value(query, *parameters):
    return database.execute(query, parameters).fetchall()[0][0]


print(value(f"PRAGMA journal_mode = {sys.argv[5]}"))
deadline = time.monotonic() + 200
for turn in range(rows):
    # No writer gets far ahead, or a quick one would finish before a slow one had started.
    while turn % 5 == 1 and value("SELECT count(*) FROM rows WHERE turn = ?", turn - 1) < writers:
        assert time.monotonic() < deadline, "another writer has stopped"
        time.sleep(0.01)
    database.execute("BEGIN IMMEDIATE")
    row = value("SELECT count(*) FROM rows"), name, turn
    database.execute("INSERT INTO rows VALUES (?, ?, ?, randomblob(1500))", row)
    database.execute("COMMIT")
database.close()
