"""Locates, downloads and verifies a bundle's chunks in the packs of a store."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from smolpack.bundle.cipher import CONFIG, FRAME, PLAIN, TABLE, Cipher, Unwrap
from smolpack.errors import DamagedError
from smolpack.format.manifest import ID_ANNOTATION, blobs_of, key_blob, total_size
from smolpack.format.packs import PackListing, decode_table, expand
from smolpack.limits import KIB, MAX_CONFIG, MAX_TABLE, MAX_TABLES, MAX_WRAPPED_KEY, MIB
from smolpack.support.report import Advance
from smolpack.support.threads import map_ordered
from smolpack_registry import oci
from smolpack_registry.errors import MissingError
from smolpack_registry.store import Source, fetch_blob

_CONNECTIONS, _DISTANT_CONNECTIONS = 4, 16
_LONGEST_RANGE = 32 * MIB  # so that a large pack is still shared among the connections
_WIDEST_GAP = 8 * KIB  # downloading this many unneeded bytes is cheaper than another request
_DISTANT = 0.02  # seconds for a request, above which round trips cost more than bytes
# One more request delays one connection by a round trip, which is worth its share of this speed.
_USUAL_SPEED = 25 * MIB
_MAX_GAP = 512 * KIB
_WASTE = 8  # at most one byte in this many is downloaded to save requests

# Receives a verified chunk: its name, its frame and its decompressed bytes.
Take = Callable[[bytes, memoryview, bytes], None]


class FrameLocation(NamedTuple):
    pack: int  # its position in the manifest
    start: int
    end: int
    name: bytes

    @property
    def size(self) -> int:
        return self.end - self.start


class RemoteChunks:
    """A bundle's chunks in a store. `address` can be used to open the store again."""

    def __init__(
        self, source: Source, manifest: oci.Manifest, address: str, cipher: Cipher = PLAIN
    ) -> None:
        self.cipher = cipher
        self.source = source
        self.manifest = manifest
        self.address = address
        self.bytes_moved = 0
        self._packs = blobs_of(manifest, cipher.types.pack)
        self._locations: dict[bytes, FrameLocation] | None = None
        self._lock, self._locating = threading.Lock(), threading.Lock()
        self._round_trip: float | None = None  # the quickest so far
        self._small_packs: dict[int, bytes] = {}

    @property
    def bytes_total(self) -> int:
        return total_size(self.manifest)

    def unlocked(self, unwrap: Unwrap) -> "RemoteChunks":
        """Return a reader that can decrypt the bundle, or this one if it is not encrypted."""
        if (blob := key_blob(self.manifest)) is None:
            return self
        from smolpack.bundle.encrypted import Encrypted  # slow to import

        wrapped = self._read_whole(blob, MAX_WRAPPED_KEY)
        cipher = Encrypted(unwrap(wrapped, self.address), wrapped)
        remote = RemoteChunks(self.source, self.manifest, self.address, cipher)
        remote.bytes_moved, remote._round_trip = self.bytes_moved, self._round_trip
        return remote

    def read_config(self) -> bytes:
        config = self._read_decrypted(CONFIG, self.manifest.config, MAX_CONFIG)
        shown = (self.manifest.annotations or {}).get(ID_ANNOTATION)
        if shown != self.cipher.shown_id(oci.digest_of(config)):
            raise DamagedError(
                f"the manifest of {self.address} is not annotated with its bundle's id"
            )
        return config

    @property
    def _worth_of_a_request(self) -> int:
        """The bytes that cost as much time as another request, or 0 if the store is near."""
        seconds = self._round_trip or 0
        worth = min(seconds * _USUAL_SPEED / _DISTANT_CONNECTIONS, _MAX_GAP)
        return int(worth) if seconds > _DISTANT else 0

    @property
    def _worth_of_a_wait(self) -> int:
        """The same for a request that nothing else runs beside, as for an index's root."""
        seconds = self._round_trip or 0
        return int(min(seconds * _USUAL_SPEED, _MAX_GAP)) // 2 if seconds > _DISTANT / 2 else 0

    def plan(self, names: Iterable[bytes]) -> list[list[FrameLocation]]:
        """Group the chunks' locations into ranges that each take one request."""
        ranges: list[list[FrameLocation]] = []
        locations = sorted(map(self.location, names))
        gap = self._widest_gap(locations)
        for location in locations:
            last = ranges[-1] if ranges else None
            if (
                last
                and last[0].pack == location.pack
                and location.start - last[-1].end <= gap
                and location.end - last[0].start <= _LONGEST_RANGE
            ):
                last.append(location)
            else:
                ranges.append([location])
        return ranges

    def _widest_gap(self, locations: list[FrameLocation]) -> int:
        """Bridge the smallest gaps first, within a budget, since the link may also be slow."""
        widest, budget = _WIDEST_GAP, sum(each.size for each in locations) // _WASTE
        pairs = itertools.pairwise(locations if self._worth_of_a_request else ())
        for gap in sorted(b.start - a.end for a, b in pairs if a.pack == b.pack):
            if gap > self._worth_of_a_request or (budget := budget - gap) < 0:
                break
            widest = max(widest, gap)
        return widest

    def fetch(
        self,
        ranges: list[list[FrameLocation]],
        take: Take,
        advance: Advance = lambda _: None,
    ) -> None:
        """Download the ranges, and call `take` for each chunk from several threads."""
        fetch = partial(self.fetch_range, take=take, advance=advance)
        connections = _CONNECTIONS
        if len(ranges) == 1:
            self._keep_if_small(ranges[0][0].pack, self._worth_of_a_wait)
        if self._worth_of_a_request:  # the longest go first, so that none is left to run alone
            connections, ranges = _DISTANT_CONNECTIONS, sorted(ranges, key=range_size, reverse=True)
        for _ in map_ordered(fetch, ranges, connections, abandon=True):
            pass

    def fetch_range(
        self, locations: list[FrameLocation], take: Take, advance: Advance = lambda _: None
    ) -> None:
        """Download one range, keeping only one frame in memory at a time."""
        position, size = locations[0].start, range_size(locations)
        with self.blobs_required():
            blocks = self._read_range(locations[0].pack, position, position + size)
            pending = memoryview(b"")
            for _, start, end, name in locations:
                pieces, held = [pending], len(pending)
                while held < end - position:
                    pieces.append(memoryview(next(blocks)))
                    held += len(pieces[-1])
                data = memoryview(b"".join(pieces)) if len(pieces) > 1 else pending
                frame, pending = data[start - position : end - position], data[end - position :]
                take(name, *self._expand(name, frame))
                advance(end - position)
                position = end
            next(blocks, None)  # read to the end, so that the connection can be reused

    def _read_range(self, position: int, start: int, end: int) -> Iterator[bytes]:
        pack = self._packs[position]
        self._keep_if_small(position, self._worth_of_a_request)
        if position in self._small_packs:
            yield self._small_packs[position][start:end]
            return
        for block in self.source.read_blob(pack, start, end):
            self._count(len(block))
            yield block

    def _keep_if_small(self, position: int, limit: int) -> None:
        """Download a small, distant pack whole, since its other chunks are read next."""
        pack = self._packs[position]
        if position not in self._small_packs and pack.size <= limit:
            with self.blobs_required():
                self._small_packs[position] = b"".join(self.source.read_blob(pack, 0, pack.size))
            self._count(pack.size)

    def _expand(self, name: bytes, stored: memoryview) -> tuple[memoryview, bytes]:
        try:
            frame = self.cipher.decrypt(FRAME + name, stored)
            if frame is None:
                raise DamagedError(f"chunk {name.hex()[:12]} failed authentication")
            return memoryview(frame), expand(name, frame)
        except DamagedError as error:
            raise DamagedError(
                f"{self.address} is damaged: {error.message}",
                "Push it again from an intact copy, with --no-leftovers.",
            ) from None

    @contextmanager
    def blobs_required(self) -> Iterator[None]:
        """Report a missing blob as damage, since the bundle itself was found."""
        try:
            yield
        except MissingError as error:
            raise DamagedError(f"the bundle is incomplete: {error}") from None

    def location(self, name: bytes) -> FrameLocation:
        with self._locating:
            if self._locations is None:
                self._locations = self._find_locations()
        if name not in self._locations:
            raise DamagedError(f"{self.address} is damaged: no table lists chunk {name.hex()[:12]}")
        return self._locations[name]

    def read_tables(self) -> dict[str, list[PackListing]]:
        """Return the tables by digest. A table may list packs that the manifest no longer has."""
        sizes = {pack.digest: pack.size for pack in self._packs}

        def read(table: oci.Descriptor) -> tuple[str, list[PackListing]]:
            return table.digest, list(decode_table(self._read_decrypted(TABLE, table, MAX_TABLE)))

        blobs = blobs_of(self.manifest, self.cipher.types.table)
        tables = dict(map_ordered(read, blobs, MAX_TABLES, abandon=True))
        if any(
            sizes.get(each.digest, each.size) != each.size
            for table in tables.values()
            for each in table
        ):
            raise DamagedError(f"{self.address} is damaged: a table does not match its pack")
        return tables

    def _find_locations(self) -> dict[bytes, FrameLocation]:
        positions = {pack.digest: position for position, pack in enumerate(self._packs)}
        locations: dict[bytes, FrameLocation] = {}
        for listing in itertools.chain(*self.read_tables().values()):
            start = 0
            for name, size in listing.frames if listing.digest in positions else ():
                locations.setdefault(
                    name, FrameLocation(positions[listing.digest], start, start + size, name)
                )
                start += size
        return locations

    def _read_decrypted(self, label: bytes, blob: oci.Descriptor, limit: int) -> bytes:
        data = self.cipher.decrypt(label, self._read_whole(blob, limit + self.cipher.overhead))
        if data is None:
            raise DamagedError(
                f"{self.address} is damaged: its {label.decode()} failed authentication"
            )
        return bytes(data)

    def _read_whole(self, blob: oci.Descriptor, limit: int) -> bytes:
        started = time.monotonic()
        with self.blobs_required():
            data = fetch_blob(self.source, blob, limit)
        took = time.monotonic() - started
        if blob.size <= 2 * _WIDEST_GAP:  # a larger one would measure the link's speed too
            self._round_trip = min(took, self._round_trip or took)
        self._count(len(data))
        return data

    def _count(self, size: int) -> None:
        with self._lock:
            self.bytes_moved += size


def range_size(locations: list[FrameLocation]) -> int:
    return locations[-1].end - locations[0].start
