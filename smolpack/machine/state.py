"""Opens a machine's current state for reading, straight from its layers, without storing it."""

import os
import weakref
from bisect import bisect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.resolve import open_record
from smolpack.errors import DamagedError
from smolpack.format.config import KIT_PARTS, Lineage
from smolpack.format.index import Extent
from smolpack.format.part import Part
from smolpack.fs.content import pieces
from smolpack.fs.ext4.scrub import needs_recovery
from smolpack.launcher.qcow2 import CLUSTER
from smolpack.machine.checkpoint.capture import checkpoint_settings
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.record import Chain, Record, StoredMachine
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.volumes import kept_folders
from smolpack.support.text import precise_timestamp


class MachineState:
    """A machine at one instant. `config` is as for a checkpoint, but has no index of `disks`."""

    def __init__(self, stored: StoredMachine, record: Record) -> None:
        self.name, self.library, self.record = stored.name, stored.library, record
        self.bundle = open_record(stored.library, record.bundle)
        base = self.bundle.config
        self.config = replace(
            base,
            kind="checkpoint",
            parts={name: base.parts[name] for name in (*KIT_PARTS, "rootfs")},
            settings=checkpoint_settings(record, base)[0],
            checkpoint=Lineage(precise_timestamp(), record.head, machine=stored.name),
        )
        self.volumes = record.setup.grants.volumes
        requested = record.setup.over(base.settings).requests.volumes
        self.kept_folders = kept_folders(requested, self.volumes)
        self.disks: dict[str, Part] = {}


Readable = OpenedBundle | MachineState


def open_state(stored: StoredMachine) -> MachineState:
    """Freeze the machine's disks, and keep their layers open for as long as the result lives.

    A frozen layer is never written again, and can be read even after a merge has deleted it. So
    a slow reader holds no lock.
    """
    with ExitStack() as files, stored.layers_lock():
        machine = NamedMachine(stored)
        record = _already_frozen(machine) or machine.freeze(None).record
        state, library = MachineState(stored, record), stored.library
        head = record.head
        earlier = open_record(library, head).config.parts if head and library.has(head) else {}
        for name, chain in record.disks.items():
            stack, part = files.enter_context(Stack(stored.folder, chain)), None
            if chain.stored and name in earlier:
                part = Part(earlier[name].root, lambda page: library.chunks.read(page) or b"")
            state.disks[name] = LayersPart(stack, chain, part)
        weakref.finalize(state, files.pop_all().close)
    return state


def _already_frozen(machine: NamedMachine) -> Record | None:
    """Return the record without its top overlays, if a stopped machine has not written to them."""
    if machine.is_running():
        return None
    record = machine.stored.record()
    frozen = {
        name: replace(each, overlays=each.overlays[1:]) for name, each in record.disks.items()
    }
    for chain in record.disks.values():
        with Stack(machine.stored.folder, chain) as stack:
            below = (*chain.overlays, chain.base)[1]
            if (
                stack.clusters_above(below)
                or stack.zeros_above(below)
                or needs_recovery(stack.read)
            ):
                return None
    return replace(record, disks=frozen)


class _Cluster(Extent):
    """It equals the checkpoint's chunk if it was not written since, so `diff` need not read it."""

    number: int


class LayersPart(Part):
    """Frozen layers, as a part with a chunk for each cluster. The names are not hashes."""

    def __init__(self, stack: Stack, chain: Chain, earlier: Part | None = None) -> None:
        super().__init__(Extent(chain.size, os.urandom(32)), bytes)
        self._stack, self._chain, self._earlier = stack, chain, earlier

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(
            self._stack.read(number * CLUSTER + start, count)
            for number, start, count in pieces(offset, min(size, self.size - offset), CLUSTER)
        )

    def extents(self, start: int = 0, end: int | None = None) -> Iterator[tuple[int, Extent]]:
        for number, _, _ in pieces(start, (self.size if end is None else end) - start, CLUSTER):
            cluster = _Cluster(CLUSTER, self._name_of(number))
            cluster.number = number
            yield number * CLUSTER, cluster

    def read_extent(self, extent: Extent) -> bytes:
        assert isinstance(extent, _Cluster)
        return self._stack.read(extent.number * CLUSTER, CLUSTER)

    def changes_since(self) -> tuple[Part, list[tuple[int, int]]] | None:
        if self._earlier is None:
            return None
        written, zeroed = self._changes
        runs = (*zeroed, *(range(each, each + 1) for each in written))
        return self._earlier, [(run.start * CLUSTER, len(run) * CLUSTER) for run in runs]

    @cached_property
    def _changes(self) -> tuple[set[int], list[range]]:
        stored = self._chain.stored
        assert stored is not None
        return self._stack.clusters_above(stored), self._stack.zeros_above(stored)

    def _has_changed(self, number: int) -> bool:
        written, zeroed = self._changes
        at = bisect(zeroed, number, key=lambda run: run.start)
        return number in written or (at > 0 and number in zeroed[at - 1])

    def _name_of(self, number: int) -> bytes:
        offset = number * CLUSTER
        if self._earlier and not self._has_changed(number):
            with suppress(DamagedError):  # the layers have all the data
                for at, chunk in self._earlier.extents(offset, offset + 1):
                    if (at, chunk.size) == (offset, CLUSTER):
                        return chunk.name
        return self.root.name + number.to_bytes(8)
