"""Gets one bundle's blobs into a store, sending only the chunks that it lacks."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, cast

from smolpack.bundle import packs, reuse
from smolpack.bundle.bases import Base
from smolpack.bundle.manifest import KEY_TYPE, bundle_manifest
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.sealing import CONFIG, PLAIN, TABLE, Sealing
from smolpack.chunks.table import Frame, PackListing, encode_table
from smolpack.errors import DamagedError
from smolpack.limits import MAX_BLOBS, MAX_TABLES, MIB
from smolpack.support import report
from smolpack.support.parallel import map_ordered
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError
from smolpack_registry.store import Sink, ensure_blob

if TYPE_CHECKING:
    from smolpack_registry.remote import Repository

_MAX_PACKS = MAX_BLOBS - MAX_TABLES - 1
_WORTH_ANOTHER_BASE = 8 * MIB  # of plain chunks that no base has so far


class Upload:
    def __init__(
        self, bundle: OpenedBundle, sink: Sink, *, leftovers: bool, sealing: Sealing = PLAIN
    ) -> None:
        self._sealing = sealing
        self.bytes_moved = self.bytes_compacted = 0
        self._bundle, self._sink, self._leftovers = bundle, sink, leftovers
        self._groups = packs.group_chunks(bundle)
        self._needed = {name: size for group in self._groups for name, size in group.items()}
        self._packs: dict[str, PackListing] = {}  # that the destination has, or can mount
        self._tables: dict[str, list[PackListing]] = {}
        self._blobs: dict[str, tuple[oci.Descriptor, Base]] = {}  # of both
        self._has_this_bundle = False
        self._bases: Iterator[Base] = iter(())

    def consider(self, bases: Iterable[Base]) -> None:
        """Reads bases until little is lacking. The others wait, in case those packs have gone."""
        self._bases = iter(bases)
        for base in self._bases:
            try:
                tables = base.origin.read_tables()
            except (DamagedError, CorruptError) as error:
                report.note(f"not reusing {base.origin.address}: {error}")
                continue
            self._add_base(base, tables)
            offered = {name for pack in self._packs.values() for name, _ in pack.frames}
            lacking = sum(size for name, size in self._needed.items() if name not in offered)
            if lacking < _WORTH_ANOTHER_BASE:
                return

    def _add_base(self, base: Base, tables: dict[str, list[PackListing]]) -> None:
        manifest = base.origin.manifest
        self._has_this_bundle |= base.is_same
        self._tables |= tables
        listings = {each.digest: each for table in tables.values() for each in table}
        # In the manifest's order, so that the same bundle keeps its digest.
        for digest, blob in {each.digest: each for each in manifest.layers or ()}.items():
            if digest in tables:
                self._blobs.setdefault(digest, (blob, base))
            pack = listings.get(digest)
            if pack and digest not in self._packs and self._may_use(pack, base):
                self._packs[digest] = pack
                self._blobs[digest] = (blob, base)

    def run(self, label: str) -> oci.Manifest:
        """Returns the manifest that lists the blobs."""
        sealing, types = self._sealing, self._sealing.types
        uses, plan, covered = self._plan()
        new = self._send_packs(plan, covered, label)
        old = {use.pack.digest: use.pack for use in uses}
        kept = reuse.tables_to_keep(self._tables, old, adding=bool(new), exact=not self._leftovers)
        kept = [digest for digest in kept if self._is_there(digest)]
        tables = [
            oci.Descriptor(types.table, digest, self._blobs[digest][0].size) for digest in kept
        ]
        described = {each.digest for digest in kept for each in self._tables[digest]}
        moved = [pack for pack in old.values() if pack.digest not in described]
        if moved or new:
            table = encode_table([*moved, *new])
            blob, was_sent = self._put(types.table, sealing.seal(TABLE, table))
            self.bytes_compacted += was_sent * (len(table) - len(encode_table(new)))
            tables.append(blob)
        config, _ = self._put(types.config, sealing.seal(CONFIG, self._bundle.config_data))
        keys = [self._put(KEY_TYPE, sealing.wrapped_key)[0]] if sealing.wrapped_key else []
        listed = [packs.describe(each, sealing) for each in (*old.values(), *new)]
        return bundle_manifest(config, keys + tables + listed, sealing.shown_id(self._bundle.id))

    def _may_use(self, pack: PackListing, base: Base) -> bool:
        if self._leftovers and not base.whole_packs_only:
            return True
        if not all(name in self._needed for name, _ in pack.frames):
            return False
        # A table could hide something, so make the pack ourselves and see that it is the same.
        return self._leftovers or packs.measure(self._bundle, pack.frames, self._sealing) == pack

    def _plan(self) -> tuple[list[reuse.Use], list[list[Frame]], set[bytes]]:
        """The packs to list again, those to send, and the chunks that were there already."""
        confirmed: set[str] = set()
        room = _MAX_PACKS - bool(self._sealing.wrapped_key)
        while True:
            uses = reuse.share_out(self._packs.values(), self._needed)
            covered = {name: size for use in uses for name, size in use.frames}
            new = self._frame_sizes([name for name in self._needed if name not in covered])
            total = sum(covered.values()) + sum(new.values())
            if new or not self._has_this_bundle:
                uses = reuse.without_poorly_used(uses, sum(new.values()))
            while True:
                staying = {name for use in uses for name, _ in use.frames}
                again = {name: size for name, size in covered.items() if name not in staying}
                plan = packs.plan_packs(self._groups, new | again, total)
                if len(uses) + len(plan) <= room or not uses:
                    break
                uses = reuse.without_smallest_tier(uses)

            unsure = [use.pack.digest for use in uses if use.pack.digest not in confirmed]
            answers = list(map_ordered(self._is_there, unsure, self._sink.parallel_writes))
            if all(answers):
                self._frame_sizes(list(again))
                return uses, plan, set(covered)
            for digest, is_there in zip(unsure, answers, strict=True):
                if is_there:
                    confirmed.add(digest)
                else:
                    del self._packs[digest]
            self.consider(self._bases)

    def _frame_sizes(self, names: list[bytes]) -> dict[bytes, int]:
        """Fetches those that the library lacks. So a copy pulls only what it must send."""
        chunks = self._bundle.library.chunks
        sizes = chunks.frame_sizes(names)
        if absent := [name for name in names if name not in sizes]:
            self._bundle.fetch_chunks(absent, "Pulling")
            sizes |= chunks.frame_sizes(absent)
        return {name: sizes[name] + self._sealing.overhead for name in names}

    def _is_there(self, digest: str) -> bool:
        blob, base = self._blobs[digest]
        if self._sink.has_blob(blob):
            return True
        return base.repository is not None and cast("Repository", self._sink).mount_blob(
            blob, base.repository
        )

    def _send_packs(
        self, plan: list[list[Frame]], covered: set[bytes], label: str
    ) -> list[PackListing]:
        listings = []
        with report.progress(label, sum(size for pack in plan for _, size in pack)) as advance:

            def send(listing: PackListing) -> tuple[PackListing, bool]:
                blob = packs.describe(listing, self._sealing)
                content = packs.PackContent(self._bundle, listing, self._sealing, advance)
                if not (was_sent := ensure_blob(self._sink, blob, content)):
                    advance(blob.size)
                return listing, was_sent

            measured = map_ordered(
                partial(packs.measure, self._bundle, sealing=self._sealing), plan
            )
            for listing, was_sent in map_ordered(
                send, measured, self._sink.parallel_writes, abandon=True
            ):
                listings.append(listing)
                if was_sent:
                    self.bytes_moved += listing.size
                    self.bytes_compacted += sum(
                        size for name, size in listing.frames if name in covered
                    )
        return listings

    def _put(self, media_type: str, data: bytes) -> tuple[oci.Descriptor, bool]:
        """Also says whether it had to be sent."""
        blob = oci.describe(media_type, data)
        was_sent = ensure_blob(self._sink, blob, lambda: [data])
        self.bytes_moved += was_sent * len(data)
        return blob, was_sent
