"""Stores a frozen machine's disks and memory as a bundle."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.errors import DamagedError
from smolpack.format.config import (
    DEVICES,
    KIT_PARTS,
    MEMORY,
    Config,
    Lineage,
    PartRef,
    Step,
    encode_config,
)
from smolpack.format.index import HOLE, Change, Extent, MisfitError, build_index, patch_index
from smolpack.format.part import Part
from smolpack.fs.ext4.layout import BLOCK
from smolpack.fs.ext4.scrub import ScrubbedDisk
from smolpack.fs.ext4.watched import Watched
from smolpack.launcher.vm_config import Memory
from smolpack.library.chunk_store import ChunkWriter
from smolpack.library.ingest import DISK_CHUNK, disk_spans, kit_spans, store_part
from smolpack.library.library import Library
from smolpack.library.trust_store import record_made
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.record import Chain, Frozen, MachineStore, Record
from smolpack.machine.setup import common_start
from smolpack.smolfile.private_paths import hide_in_settings
from smolpack.smolfile.settings import Settings
from smolpack.support import report
from smolpack.support.files import is_zero
from smolpack.support.text import precise_timestamp
from smolpack.support.threads import batches, map_ordered

_BLOCKS = DISK_CHUNK // BLOCK
_CHUNKS_A_JOB = 32


class DiskStorer:
    def __init__(self, library: Library, writer: ChunkWriter, *, for_resume: bool) -> None:
        self._library, self._writer, self._for_resume = library, writer, for_resume

    def store(self, folder: Path, chain: Chain, earlier: PartRef | None) -> tuple[PartRef, Watched]:
        """Store a disk. `earlier` is the part with `chain.stored` and the layers below it."""
        with Stack(folder, chain) as stack:
            if earlier and chain.stored:
                # The layers have all the data, so if the earlier part is unusable, store the whole
                # disk.
                with suppress(DamagedError, MisfitError):
                    return self._store_changes(stack, chain, chain.stored, earlier)
            disk = ScrubbedDisk(stack.read, chain.size, for_resume=self._for_resume)
            changes = self._chunks(disk, stack.clusters_above(None))
            root = build_index(_with_holes(changes, chain.size), self._store_page)
            return PartRef.of(root), disk.watched

    def _store_changes(
        self, stack: Stack, chain: Chain, stored: str, earlier: PartRef
    ) -> tuple[PartRef, Watched]:
        written, old = stack.clusters_above(stored), Part(earlier.root, self._read)
        zeroed = stack.zeros_above(stored)

        def was_written(block: int) -> bool:
            cluster = block // _BLOCKS
            after = bisect_right(zeroed, cluster, key=lambda run: run.start)
            return cluster in written or (after > 0 and cluster in zeroed[after - 1])

        disk = ScrubbedDisk(
            stack.read,
            chain.size,
            was_written=was_written,
            watched=chain.watched,
            for_resume=self._for_resume,
        )
        stale = set(written)
        held = sorted(stack.clusters_above(None)) if disk.revived else []
        for start, count in disk.revived:
            first, end = start // _BLOCKS, -(-(start + count) // _BLOCKS)
            stale.update(held[bisect_left(held, first) : bisect_left(held, end)])
        # Most zeroed clusters are free space that was trimmed, and never had data to replace.
        emptied = [(run.start * _BLOCKS, len(run) * _BLOCKS) for run in zeroed]
        for start, count in (*emptied, *disk.dropped_since(old.read)):
            for offset, extent in old.extents(start * BLOCK, (start + count) * BLOCK):
                stale.update(range(offset // DISK_CHUNK, -(-(offset + extent.size) // DISK_CHUNK)))
        changes = self._chunks(disk, stale)
        root = patch_index(earlier.root, chain.size, changes, self._read, self._store_page)
        return PartRef.of(root), disk.watched

    def _chunks(self, disk: ScrubbedDisk, numbers: set[int]) -> Iterator[Change]:
        offsets = [number * DISK_CHUNK for number in sorted(numbers)]
        with report.progress("Storing changes", len(offsets) * DISK_CHUNK) as advance:
            jobs = batches(offsets, lambda _: 1, _CHUNKS_A_JOB)
            for changes in map_ordered(partial(self._store_some, disk), jobs):
                advance(len(changes) * DISK_CHUNK)
                yield from changes

    def _store_some(self, disk: ScrubbedDisk, offsets: list[int]) -> list[Change]:
        chunks = ((offset, disk.read(offset, DISK_CHUNK)) for offset in offsets)
        data = {offset: chunk for offset, chunk in chunks if not is_zero(chunk)}
        names = dict(zip(data, self._writer.store(list(data.values())), strict=True))
        return [(offset, Extent(DISK_CHUNK, names.get(offset, HOLE))) for offset in offsets]

    def _store_page(self, page: bytes) -> bytes:
        return self._writer.store([page])[0]

    def _read(self, name: bytes) -> bytes:
        return self._library.chunks.read(name) or b""  # the caller reports empty data as damage


def _with_holes(changes: Iterator[Change], size: int) -> Iterator[Extent]:
    position = 0
    for offset, extent in changes:
        yield from (Extent(offset - position, HOLE), extent)
        position = offset + extent.size
    yield Extent(size - position, HOLE)


class Captured(NamedTuple):
    """A checkpoint whose chunks are stored. `keep` adds the bundle itself to the library."""

    config: Config
    frozen: Frozen
    head: OpenedBundle | None  # the machine's last checkpoint, or the bundle that it came from
    watched: dict[str, Watched]


def checkpoint_settings(record: Record, base: Config) -> tuple[Settings, tuple[str, ...]]:
    """Return the settings that a checkpoint publishes, and the `init` steps that have run."""
    settings = record.setup.over(base.settings)
    done = settings.init if record.initialised else common_start(settings.init, record.init_ran)
    settings = replace(settings, init=settings.init[len(done) :])
    return _with_utf8_volumes(hide_in_settings(settings)), done


def capture(
    store: MachineStore,
    frozen: Frozen,
    memory_folder: Path | None,
    message: str | None,
    *,
    confidential: bool = False,
    automatic: bool = False,
    step: Step | None = None,
) -> Captured:
    library, record = store.library, frozen.record
    base = open_record(library, record.bundle).config
    head = open_record(library, record.head) if record.head and library.has(record.head) else None
    parts = {name: base.parts[name] for name in (*KIT_PARTS, "rootfs")}
    watched = {}
    with library.chunks.writer() as writer:
        storer = DiskStorer(library, writer, for_resume=frozen.memory is not None)
        for name, chain in record.disks.items():
            earlier = head.config.parts.get(name) if head else None
            parts[name], watched[name] = storer.store(store.folder, chain, earlier)
    settings, done = checkpoint_settings(record, base)
    if frozen.memory and memory_folder:
        parts |= _store_memory(library, Memory.in_folder(memory_folder, frozen.memory, False))
        # Record the actual values, because the defaults depend on the host.
        shape = {key: int(frozen.memory[key]) for key in ("cpus", "memory")}
        settings = replace(settings, **shape)
    before = head.config.checkpoint if head else None
    lineage = Lineage(
        precise_timestamp(),
        record.head,
        message or None,
        store.history_name,
        frozen.memory,
        confidential,
        bool(frozen.memory) and frozen.held_secrets,
        automatic,
        bool(head) and not (before and before.machine == store.history_name),
        step,
    )
    config = replace(
        base,
        kind="checkpoint",
        parts=parts,
        settings=settings,
        init_ran=done or base.init_ran,
        checkpoint=lineage,
    )
    return Captured(config, frozen, head, watched)


def keep(store: MachineStore, captured: Captured) -> OpenedBundle:
    """Add the checkpoint to the library, and make it the base of the machine's next checkpoint."""
    bundle = add_local_bundle(store.library, captured.config, captured.frozen.record.bundle)
    # Each has a mark of its own, since a prune may delete those in between.
    if captured.head and store.library.is_marked_decrypted(captured.head.id):
        store.library.mark_decrypted(bundle.id)

    def advance(record: Record) -> Record:
        frozen = captured.frozen.record.disks
        disks = {
            name: replace(chain, stored=frozen[name].overlays[0], watched=captured.watched[name])
            for name, chain in record.disks.items()
        }
        return replace(record, head=bundle.id, disks=disks)

    store.change(advance)
    return bundle


def add_local_bundle(library: Library, config: Config, kit_from: str) -> OpenedBundle:
    bundle = OpenedBundle(library, encode_config(config))
    record_made(library, bundle.id, kit_from)
    library.add(bundle.config_data, origin=None)
    return bundle


def _with_utf8_volumes(settings: Settings) -> Settings:
    """Replace invalid UTF-8 in volume requests, whose host paths are only for display."""
    given = settings.requests.volumes
    volumes = tuple(each.encode(errors="replace").decode() for each in given)
    if volumes == given:
        return settings
    return replace(settings, requests=replace(settings.requests, volumes=volumes))


def _store_memory(library: Library, memory: Memory) -> dict[str, PartRef]:
    ram, devices = memory.files()
    with ram.open("rb") as file, report.progress("Storing memory", None) as advance:
        spans = disk_spans(
            file.fileno(), ram.stat().st_size, lambda at, size: os.pread(file.fileno(), size, at)
        )
        return {
            MEMORY: store_part(library.chunks, spans, advance),
            DEVICES: store_part(library.chunks, kit_spans(devices.read_bytes())),
        }
