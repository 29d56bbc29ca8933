"""The library's chunks: frames in append-only files, and a table that says where each lies."""

import os
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from smolpack.bundle.database import Database
from smolpack.chunks.frames import compress, expand, name_of
from smolpack.errors import DamagedError
from smolpack.limits import MIB
from smolpack.support.files import write_at
from smolpack_registry.durable import random_name, sync_path

# How much work a kill can lose.
_PACK_SIZE = 16 * MIB


class ChunkStore:
    """A chunk that has been damaged counts as absent, so the next build or pull replaces it."""

    def __init__(self, folder: Path, database: Database) -> None:
        self.folder = folder
        self._database = database

    def frame(self, name: bytes) -> bytes | None:
        """For passing on. The CRC shows that it is still the frame that was checked on arrival."""
        rows = self._database.run("SELECT pack, start, size, crc FROM chunks WHERE name = ?", name)
        if not rows:
            return None
        pack, start, size, crc = rows[0]
        try:
            descriptor = os.open(f"{self.folder}/{pack}", os.O_RDONLY)
        except FileNotFoundError:
            return None
        try:
            frame = os.pread(descriptor, size, start)
        finally:
            os.close(descriptor)
        return frame if len(frame) == size and zlib.crc32(frame) == crc else None

    def read(self, name: bytes) -> bytes | None:
        frame = self.frame(name)
        try:
            return None if frame is None else expand(name, frame)
        except DamagedError:
            self._database.run("DELETE FROM chunks WHERE name = ?", name)
            return None

    def frame_sizes(self, names: Iterable[bytes]) -> dict[bytes, int]:
        """Of those that the table lists, without reading them."""
        wanted = list(names)
        sizes: dict[bytes, int] = {}
        for start in range(0, len(wanted), 500):
            some = wanted[start : start + 500]
            marks = ",".join("?" * len(some))
            sizes.update(
                self._database.run(f"SELECT name, size FROM chunks WHERE name IN ({marks})", *some)
            )
        return sizes

    @contextmanager
    def writer(self) -> Iterator["ChunkWriter"]:
        """What was added is kept even if the block fails, so that a rerun has less to do."""
        writer = ChunkWriter(self, self._database)
        try:
            yield writer
        except BaseException:
            with suppress(Exception):
                writer.seal()
            raise
        writer.seal()


class ChunkWriter:
    """Any thread may add. A chunk can be read once its pack is sealed."""

    def __init__(self, store: ChunkStore, database: Database) -> None:
        self._store = store
        self._database = database
        self._lock = threading.Lock()
        self._pack: _OpenPack | None = None

    def store(self, chunk: bytes) -> bytes:
        """Adds a chunk unless the library has it, and returns its name."""
        name = name_of(chunk)
        if self._store.frame(name) is None:
            self.add(name, compress(chunk))
        return name

    def add(self, name: bytes, frame: bytes) -> None:
        """The caller has checked that the frame holds that chunk."""
        crc = zlib.crc32(frame)
        with self._lock:
            pack = self._pack = self._pack or _OpenPack(self._store.folder / random_name())
            pack.append(name, frame, crc)
            if pack.size < _PACK_SIZE:
                return
            self._pack = None
        pack.commit(self._database)

    def seal(self) -> None:
        with self._lock:
            pack, self._pack = self._pack, None
        if pack is not None:
            pack.commit(self._database)


class _OpenPack:
    """The table names a frame only after it is synced. A file that it never names is garbage."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._path = path
        self._file: BinaryIO = path.open("xb", buffering=0)
        self._rows: dict[bytes, tuple[bytes, str, int, int, int]] = {}

    def append(self, name: bytes, frame: bytes, crc: int) -> None:
        if name not in self._rows:
            write_at(self._file.fileno(), frame, self.size)
            self._rows[name] = (name, self._path.name, self.size, len(frame), crc)
            self.size += len(frame)

    def commit(self, database: Database) -> None:
        with self._file:
            os.fsync(self._file.fileno())
        sync_path(self._path.parent)
        with database.transaction() as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?, ?)", self._rows.values()
            )
