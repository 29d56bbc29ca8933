"""Reads and writes machines' database rows: records, checkpoints, approvals and exposed folders."""

import json
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from smolpack.library.library import Library


class MachineRow(NamedTuple):
    bundle: str
    head: str | None
    record: bytes


def machine_folders(library: Library) -> dict[str, str]:
    """Return each machine's folder by its name, in order of name."""
    return dict(library.database.run("SELECT name, folder FROM machines ORDER BY name"))


def folder_of(library: Library, name: str) -> str | None:
    statement = "SELECT folder FROM machines WHERE name = ?"
    rows = library.database.run(statement, name) if name.isascii() else []
    return next((folder for (folder,) in rows), None)


def read_machine(library: Library, folder: str) -> bytes | None:
    rows = library.database.run("SELECT record FROM machines WHERE folder = ?", folder)
    return next((record for (record,) in rows), None)


def insert_machine(library: Library, name: str, folder: str, row: MachineRow) -> None:
    _back_up_bundle(library, folder, row.bundle)
    library.database.run("INSERT INTO machines VALUES (?, ?, ?, ?, ?)", name, folder, *row)
    library.database.admit_record(row.record)


def update_machine(library: Library, folder: str, row: MachineRow) -> None:
    _back_up_bundle(library, folder, row.bundle)
    statement = "UPDATE machines SET bundle = ?, head = ?, record = ? WHERE folder = ?"
    library.database.run(statement, *row, folder)
    library.database.admit_record(row.record)


def _back_up_bundle(library: Library, folder: str, bundle_id: str) -> None:
    """Touch the row of a machine's new bundle, which an older release may not have backed up."""
    library.database.run(
        """UPDATE bundles SET pinned = pinned
        WHERE id = ? AND id NOT IN (SELECT bundle FROM machines WHERE folder = ?)""",
        *(bundle_id, folder),
    )


def delete_machine(library: Library, folder: str) -> None:
    library.database.run("DELETE FROM machines WHERE folder = ?", folder)


def bundle_of_head(library: Library, head: str) -> str | None:
    """Return the bundle of a machine whose last checkpoint is `head`."""
    rows = library.database.run("SELECT bundle FROM machines WHERE head = ?", head)
    return next((bundle for (bundle,) in rows), None)


def has_machine_or_history(library: Library, name: str) -> bool:
    """Return whether the name is in use. A history is kept by name, and outlives its machine."""
    return name.isascii() and bool(folder_of(library, name) or checkpoints_of(library, name))


def checkpoints_of(library: Library, machine: str) -> list[str]:
    """List the ids of a machine's checkpoints, oldest first."""
    rows = library.database.run("SELECT id FROM history WHERE machine = ? ORDER BY rowid", machine)
    return [bundle_id for (bundle_id,) in rows]


def add_checkpoint(library: Library, machine: str, bundle_id: str) -> None:
    library.database.run("INSERT OR IGNORE INTO history VALUES (?, ?)", machine, bundle_id)


def drop_checkpoints(library: Library, machine: str, ids: Iterable[str]) -> None:
    """Remove checkpoints from a history. `gc` then deletes those that nothing else needs."""
    with library.database.transaction() as connection:
        connection.executemany(
            "DELETE FROM history WHERE machine = ? AND id = ?", [(machine, each) for each in ids]
        )


def read_approvals(library: Library, smolfile: str) -> set[str] | None:
    """Return what the Smolfile at this path has been granted, or None if it was never used."""
    rows = library.database.run("SELECT granted FROM grants WHERE file = ?", os.fsencode(smolfile))
    return set(json.loads(rows[0][0])) if rows else None


def write_approvals(library: Library, smolfile: str, granted: Iterable[str]) -> None:
    statement = "INSERT OR REPLACE INTO grants VALUES (?, ?)"
    library.database.run(statement, os.fsencode(smolfile), json.dumps(sorted(granted)))


def exposed_folders(library: Library) -> dict[str, float]:
    """Return each host folder that has been a writable volume, and when it first became one."""
    rows = library.database.run("SELECT folder, since FROM exposed")
    return {os.fsdecode(folder): since for folder, since in rows}


def add_exposed_folder(library: Library, folder: str) -> None:
    statement = "INSERT OR IGNORE INTO exposed VALUES (?, ?)"
    library.database.run(statement, os.fsencode(folder), time.time())
