"""Stores the library's chunks as frames in append-only pack files, indexed by a table."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import xxhash

from smolpack.errors import DamagedError
from smolpack.format.packs import compress, expand, name_of
from smolpack.library.database import Database, queries_for_chunks
from smolpack.limits import MIB
from smolpack.support.files import write_at
from smolpack.support.threads import batches, map_ordered
from smolpack_registry.durable import random_name, sync_path

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

_PACK_SIZE = 8 * MIB  # a crash loses up to this much for each thread
_UNSYNCED_PACKS = 32  # the backlog allowed on a slow disk; a crash loses these packs


class ChunkStore:
    """The library's chunks. A damaged chunk counts as missing, so a build or pull replaces it."""

    def __init__(self, folder: Path, database: Database) -> None:
        self.folder = folder
        self._database = database

    def frames(self, names: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the compressed frames that are present and still match their checksums."""
        by_pack: dict[str, list[tuple[bytes, int, int, int]]] = defaultdict(list)
        for name, pack, start, size, checksum in self._rows(names):
            by_pack[pack].append((name, start, size, checksum))
        frames = {}
        for pack, locations in by_pack.items():
            with suppress(FileNotFoundError), open(f"{self.folder}/{pack}", "rb", 0) as file:
                for name, start, size, checksum in locations:
                    frame = os.pread(file.fileno(), size, start)
                    if len(frame) == size and frame_checksum(frame) == checksum:
                        frames[name] = frame
        return frames

    def absent(self, names: Collection[bytes]) -> list[bytes]:
        """Return the chunks that are missing or damaged. This reads every frame to check it."""
        sizes = self.frame_sizes(names)
        groups = batches(sizes, sizes.__getitem__, MIB)
        whole = {
            name
            for some in map_ordered(lambda each: list(self.frames(each)), groups)
            for name in some
        }
        return [name for name in names if name not in whole]

    def read(self, name: bytes) -> bytes | None:
        frame = self.frames([name]).get(name)
        try:
            return None if frame is None else expand(name, frame)
        except DamagedError:
            self._database.run("DELETE FROM chunks WHERE name = ?", name)
            return None

    def frame_sizes(self, names: Iterable[bytes]) -> dict[bytes, int]:
        """Return the frame size of each chunk that the table lists, without reading the frames."""
        return {name: size for name, _, _, size, _ in self._rows(list(names))}

    def _rows(self, names: Sequence[bytes]) -> Iterator[tuple[bytes, str, int, int, int]]:
        for query, some in queries_for_chunks(names):
            yield from self._database.run(query, *some)

    @contextmanager
    def writer(self) -> Iterator["ChunkWriter"]:
        """Open a writer. Added chunks are kept even on failure, so that a retry has less to do."""
        writer = ChunkWriter(self, self._database)
        try:
            yield writer
        except BaseException:
            with suppress(Exception):
                writer.commit()
            raise
        writer.commit()


class ChunkWriter:
    """Adds chunks from any thread. A chunk becomes readable when its pack is committed."""

    def __init__(self, store: ChunkStore, database: Database) -> None:
        self._store = store
        self._database = database
        self._lock = threading.Lock()
        self._idle: list[_OpenPack] = []
        self._closed: deque[_OpenPack] = deque()
        self._committer: Executor | None = None
        self._commits: deque[Future[None]] = deque()

    def store(self, chunks: Sequence[bytes]) -> list[bytes]:
        """Add the chunks that the library lacks, and return the names of all the chunks."""
        names = list(map(name_of, chunks))
        held = self._store.frames(names)
        for name, chunk in dict(zip(names, chunks, strict=True)).items():
            if name not in held:
                self.add(name, compress(chunk))
        return names

    def add_missing(self, frames: Mapping[bytes, bytes]) -> None:
        """Like `add`, for those of the named frames that the library lacks."""
        held = self._store.frames(list(frames))
        for name, frame in frames.items():
            if name not in held:
                self.add(name, frame)

    def add(self, name: bytes, frame: bytes | memoryview) -> None:
        """Add a frame. The caller must have verified that it holds the named chunk."""
        # Each writing thread gets its own pack, because writes to one file block each other.
        with self._lock:
            pack = self._idle.pop() if self._idle else _OpenPack(self._store.folder / random_name())
        try:
            pack.append(name, frame)
        finally:
            with self._lock:
                if pack.size < _PACK_SIZE:
                    self._idle.append(pack)
                else:
                    self._closed.append(pack)
                    self._commit_in_background()

    def commit(self) -> None:
        """Wait until every added chunk is readable and would survive a crash."""
        with self._lock:
            self._closed += self._idle
            self._idle.clear()
            try:
                while self._commits:
                    self._commits.popleft().result()
            finally:
                if self._committer is not None:
                    self._committer.shutdown()
                    self._committer = None
                self._commit()

    def _commit_in_background(self) -> None:
        from concurrent.futures import ThreadPoolExecutor  # slow to import; a boot needs none

        self._committer = self._committer or ThreadPoolExecutor(1)
        self._commits.append(self._committer.submit(self._commit))
        if len(self._commits) > _UNSYNCED_PACKS:
            self._commits.popleft().result()

    def _commit(self) -> None:
        """Commit all the waiting packs together, so that a slow disk needs fewer syncs."""
        packs = [self._closed.popleft() for _ in range(len(self._closed))]
        if not packs:
            return
        with ExitStack() as stack:
            for file in [stack.enter_context(pack.file) for pack in packs]:
                os.fsync(file.fileno())
        sync_path(self._store.folder)
        with self._database.transaction() as connection:
            rows = (row for pack in packs for row in pack.rows.values())
            connection.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?, ?, ?)", rows)


class _OpenPack:
    """A pack being written. Frames are listed only after a sync, so an unlisted pack is garbage."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._path = path
        self.file: BinaryIO = path.open("xb", buffering=0)
        self.rows: dict[bytes, tuple[bytes, str, int, int, int]] = {}

    def append(self, name: bytes, frame: bytes | memoryview) -> None:
        if name not in self.rows:
            write_at(self.file.fileno(), frame, self.size)
            self.rows[name] = (name, self._path.name, self.size, len(frame), frame_checksum(frame))
            self.size += len(frame)


def frame_checksum(frame: bytes | memoryview) -> int:
    """Return a checksum that detects accidental damage only.

    It is several times faster than a CRC, and fits in an SQLite integer.
    """
    return xxhash.xxh3_64_intdigest(frame) >> 1
