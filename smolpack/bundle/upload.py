"""Gets one bundle's blobs into a store, sending only the chunks that it lacks."""

import itertools
import sqlite3
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from smolpack.bundle import packs, reuse
from smolpack.bundle.bases import Base, BaseFinder
from smolpack.bundle.manifest import KEY_TYPE, bundle_manifest
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.receipt import Receipt
from smolpack.bundle.receipt_file import borrowed_file, new_file
from smolpack.bundle.sealing import CONFIG, PLAIN, TABLE, Sealing
from smolpack.bundle.stock import Stock, SurveyedStock
from smolpack.chunks.table import Frame, PackListing, encode_table
from smolpack.errors import DamagedError
from smolpack.limits import MAX_BLOBS, MAX_TABLES
from smolpack.support import report
from smolpack.support.parallel import map_ordered
from smolpack_registry import oci
from smolpack_registry.layout import LayoutFolder, blob_path
from smolpack_registry.store import Sink, ensure_blob

if TYPE_CHECKING:
    from smolpack_registry.remote import Repository

_MAX_PACKS = MAX_BLOBS - MAX_TABLES - 1


class _Plan(NamedTuple):
    kept: list[str]  # the packs to list again
    packs: list[list[Frame]]  # those to send
    compacted: set[bytes]  # chunks in them that the destination has already
    gone: list[str]  # if some of `kept` are not there after all, the plan is of no use


class Upload:
    def __init__(
        self, bundle: OpenedBundle, sink: Sink, *, leftovers: bool, sealing: Sealing = PLAIN
    ) -> None:
        self.bytes_moved = self.bytes_compacted = 0
        self._bundle, self._sink, self._leftovers, self._sealing = bundle, sink, leftovers, sealing
        self._confirmed: set[str] = set()

    def run(self, finder: BaseFinder | None) -> oci.Manifest:
        """Returns the manifest that lists the blobs."""
        bundle, library = self._bundle, self._bundle.library
        bases = finder.bases(bundle, self._sealing) if finder else iter(())
        first = next(bases, None)
        # A receipt checks no index. One that is in the library has been checked.
        place = finder.place if finder and self._leftovers and library.has(bundle.id) else None
        with ExitStack() as stack:
            receipt = (
                self._follow(stack, place, first)
                if place and first and not first.repository
                else None
            )
            stock: Stock | None = receipt
            if stock is None or (plan := self._plan(stock)).gone:
                bases = itertools.chain([first] if first else [], bases)
                stock = SurveyedStock(bundle, bases, self._sealing, leftovers=self._leftovers)
                while (plan := self._plan(stock)).gone:
                    stock.do_without(plan.gone)
            sent = self._send_packs(plan, "Pushing" if finder else "Writing")
            tables, counts = self._send_tables(stock, plan.kept, sent)
            manifest = self._finish(tables, [stock.blobs[pack][0] for pack in plan.kept], sent)
            if place:
                with suppress(OSError, sqlite3.Error, DamagedError):  # the next push will survey
                    if receipt is None or stock is not receipt:
                        receipt = Receipt(stack.enter_context(new_file(library)), bundle)
                    receipt.record(stock, plan.kept, sent, counts)
                    receipt.file.publish(place, manifest)
        return manifest

    def _follow(self, stack: ExitStack, place: str, base: Base) -> Receipt | None:
        with suppress(OSError, sqlite3.Error, DamagedError):
            borrowed = borrowed_file(self._bundle.library, place, base.origin.manifest)
            if file := stack.enter_context(borrowed):
                receipt = Receipt(file, self._bundle, base)
                return receipt if receipt.is_best_base() else None
        return None

    def _plan(self, stock: Stock) -> _Plan:
        new, uses = self._frame_sizes(stock.lacking), stock.uses
        total = sum(use.size for use in uses) + sum(new.values())
        room = _MAX_PACKS - bool(self._sealing.wrapped_key)
        if new or not stock.has_this_bundle:
            uses = reuse.without_poorly_used(uses, sum(new.values()))
        if new:
            uses = reuse.without_crumbs(uses)
        while True:
            kept = [use.digest for use in uses]
            dropped = [use.digest for use in stock.uses if use.digest not in kept]
            again = dict(frame for pack in dropped for frame in stock.taken_from(pack))
            sizes = new | again
            planned = packs.plan_packs(stock.grouped(sizes), sizes, total)
            if len(uses) + len(planned) <= room or not uses:
                break
            uses = reuse.without_smallest_tier(uses)
        if not (gone := self._absent(stock, kept, by_size=self._leftovers)):
            self._frame_sizes(list(again))
        return _Plan(kept, planned, set(again), gone)

    def _frame_sizes(self, names: list[bytes]) -> dict[bytes, int]:
        """Fetches those that the library lacks. So a copy pulls only what it must send."""
        chunks = self._bundle.library.chunks
        sizes = chunks.frame_sizes(names)
        if absent := [name for name in names if name not in sizes]:
            self._bundle.fetch_chunks(absent, "Pulling")
            sizes |= chunks.frame_sizes(absent)
        return {name: sizes[name] + self._sealing.overhead for name in names}

    def _absent(self, stock: Stock, digests: list[str], *, by_size: bool = False) -> list[str]:
        """Those that the destination neither has nor can mount."""

        def confirm(digest: str) -> bool:
            blob, base = stock.blobs[digest]
            if isinstance(self._sink, LayoutFolder) and by_size:  # `has_blob` would read it through
                return self._sink.file_size(blob_path(digest)) == blob.size
            return self._sink.has_blob(blob) or (
                base.repository is not None
                and cast("Repository", self._sink).mount_blob(blob, base.repository)
            )

        unsure = [digest for digest in digests if digest not in self._confirmed]
        answers = map_ordered(confirm, unsure, self._sink.parallel_writes)
        self._confirmed.update(itertools.compress(unsure, list(answers)))
        return [digest for digest in unsure if digest not in self._confirmed]

    def _send_packs(self, plan: _Plan, label: str) -> list[PackListing]:
        listings = []
        with report.progress(
            label, sum(size for pack in plan.packs for _, size in pack)
        ) as advance:

            def send(listing: PackListing) -> tuple[PackListing, bool]:
                blob = packs.describe(listing, self._sealing)
                content = packs.PackContent(self._bundle, listing, self._sealing, advance)
                if not (was_sent := ensure_blob(self._sink, blob, content)):
                    advance(blob.size)
                return listing, was_sent

            measured = map_ordered(
                partial(packs.measure, self._bundle, sealing=self._sealing), plan.packs
            )
            for listing, was_sent in map_ordered(
                send, measured, self._sink.parallel_writes, abandon=True
            ):
                listings.append(listing)
                if was_sent:
                    self.bytes_moved += listing.size
                    self.bytes_compacted += sum(
                        size for name, size in listing.frames if name in plan.compacted
                    )
        return listings

    def _send_tables(
        self, stock: Stock, old: list[str], new: list[PackListing]
    ) -> tuple[list[oci.Descriptor], reuse.Tables]:
        """Returns the tables that describe those packs between them."""
        media_type = self._sealing.types.table
        kept = reuse.tables_to_keep(stock.tables, old, adding=bool(new), exact=not self._leftovers)
        gone = self._absent(stock, kept)
        counts = {digest: stock.tables[digest] for digest in kept if digest not in gone}
        blobs = [oci.Descriptor(media_type, each, stock.blobs[each][0].size) for each in counts]
        described = {pack for table in counts.values() for pack in table}
        listed = [stock.listing(pack) for pack in old if pack not in described] + new
        if listed:
            table = encode_table(listed)
            blob, was_sent = self._put(media_type, self._sealing.seal(TABLE, table))
            self.bytes_compacted += was_sent * (len(table) - len(encode_table(new)))
            blobs.append(blob)
            counts[blob.digest] = reuse.count_frames(listed)
        return blobs, counts

    def _finish(
        self, tables: list[oci.Descriptor], old: list[oci.Descriptor], new: list[PackListing]
    ) -> oci.Manifest:
        sealing = self._sealing
        config, _ = self._put(sealing.types.config, sealing.seal(CONFIG, self._bundle.config_data))
        keys = [self._put(KEY_TYPE, sealing.wrapped_key)[0]] if sealing.wrapped_key else []
        listed = [oci.Descriptor(sealing.types.pack, each.digest, each.size) for each in old]
        listed += [packs.describe(each, sealing) for each in new]
        return bundle_manifest(config, keys + tables + listed, sealing.shown_id(self._bundle.id))

    def _put(self, media_type: str, data: bytes) -> tuple[oci.Descriptor, bool]:
        """Also says whether it had to be sent."""
        blob = oci.describe(media_type, data)
        was_sent = ensure_blob(self._sink, blob, lambda: [data])
        self.bytes_moved += was_sent * len(data)
        return blob, was_sent
