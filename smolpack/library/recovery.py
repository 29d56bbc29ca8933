"""Rebuilds the database's rows from the backup, the machines' folders and the packs."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import zstandard

from smolpack.errors import DamagedError
from smolpack.format.packs import name_of
from smolpack.library.backup import Backup
from smolpack.library.chunk_store import frame_checksum
from smolpack.library.database import raise_version_for
from smolpack.library.paths import INCOMPLETE, LAYER_NAME, MACHINE_FILE, Folder
from smolpack.limits import KIB, MAX_CHUNK
from smolpack.support import report
from smolpack.support.files import RANDOM_NAME, own_entries
from smolpack.support.threads import map_ordered

_PIECE = 64 * KIB


def has_data(home: Path) -> bool:
    return any(
        own_entries(home / folder, RANDOM_NAME) for folder in (Folder.PACKS, Folder.MACHINES)
    )


def restore(home: Path, connection: sqlite3.Connection) -> None:
    """Restore rows on top of the existing ones. Call this in a transaction."""
    report.step("Rebuilding the library's database")
    for statement in Backup(home).statements():
        connection.execute(statement)
    folders = own_entries(home / Folder.MACHINES, RANDOM_NAME)
    for (folder,) in connection.execute("SELECT folder FROM machines").fetchall():
        if home / Folder.MACHINES / folder not in folders:
            connection.execute("DELETE FROM machines WHERE folder = ?", (folder,))
    for folder in sorted(folders, key=lambda each: (each / INCOMPLETE).exists()):
        try:
            restore_machine(folder, connection)
        except DamagedError as error:
            if not is_abandoned(folder):
                # An outdated row could list old layers, and cause newer ones to be deleted.
                connection.execute("DELETE FROM machines WHERE folder = ?", (folder.name,))
                report.note(f"{error.message}; its disks are kept")
    index_packs(home, connection)


def is_abandoned(folder: Path) -> bool:
    """Return whether a folder with no row was left by an unfinished `create` or `rm`."""
    with suppress(FileNotFoundError):
        names = os.listdir(folder)
        return not names or INCOMPLETE in names
    return True


def restore_machine(folder: Path, connection: sqlite3.Connection) -> None:
    """Restore a machine's row. Raise DamagedError if its record does not match its disks."""
    try:
        name, record = _read_machine(folder)
        row = (record["bundle"], record.get("head"), json.dumps(record).encode())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        problem = "it has no record" if isinstance(error, FileNotFoundError) else error
        raise DamagedError(
            f"the machine in {folder} cannot be recovered: {problem}",
            "Restore the library.db that lists it, or delete the folder if you do not need it.",
        ) from None
    connection.execute("DELETE FROM machines WHERE folder = ?", (folder.name,))
    if connection.execute("SELECT 1 FROM machines WHERE name = ?", (name,)).fetchone():
        name = f"{name[:54]}-{folder.name[:8]}"
    connection.execute("INSERT INTO machines VALUES (?, ?, ?, ?, ?)", (name, folder.name, *row))
    raise_version_for(connection, row[2])


def _read_machine(folder: Path) -> tuple[str, Any]:
    path = folder / MACHINE_FILE
    document = json.loads(path.read_bytes())
    chains = document["record"]["disks"].values()
    listed = {folder / name for chain in chains for name in (*chain["overlays"], chain["base"])}
    present = set(own_entries(folder, LAYER_NAME))
    if missing := listed - present:
        raise ValueError(f"{min(missing).name} is missing")
    # An older release adds layers without updating this file.
    if newer := [each for each in present - listed if each.stat().st_mtime > path.stat().st_mtime]:
        raise ValueError(f"{min(newer).name} is newer than its record")
    return str(document["name"]), document["record"]


def index_packs(home: Path, connection: sqlite3.Connection) -> None:
    """Add every intact frame of every pack to the chunks table."""

    def rows_of(pack: Path) -> list[tuple[bytes, str, int, int, int]]:
        data = pack.read_bytes()
        return [
            (name, pack.name, start, end - start, frame_checksum(data[start:end]))
            for name, start, end in find_frames(data)
        ]

    for rows in map_ordered(rows_of, own_entries(home / Folder.PACKS, RANDOM_NAME)):
        connection.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?, ?)", rows)


def find_frames(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield each chunk's name, with the start and end of its frame, skipping damaged data."""
    decompressor, start = zstandard.ZstdDecompressor(), 0
    while (start := data.find(zstandard.FRAME_HEADER, start)) >= 0:
        stream, chunk, end = decompressor.decompressobj(), b"", start
        with suppress(zstandard.ZstdError):
            if 0 < zstandard.frame_content_size(data[start : start + _PIECE]) <= MAX_CHUNK:
                while end < len(data) and not stream.eof:
                    chunk += stream.decompress(piece := data[end : end + _PIECE])
                    end += len(piece)
        if stream.eof:
            end -= len(stream.unused_data)
            yield name_of(chunk), start, end
        start = end if stream.eof else start + 1
