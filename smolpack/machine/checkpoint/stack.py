"""Reads a disk through its frozen layers, and merges layers to keep the chain short."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from smolpack.launcher.qcow2 import CLUSTER, Contents, Overlay, runs, visible
from smolpack.machine.layers import new_overlay
from smolpack.machine.record import Chain
from smolpack.support.files import data_ranges

_FEW = 4  # merging is not worthwhile with this many frozen overlays or fewer


class Stack:
    """A reader for a chain of layers, none of which may still be written."""

    def __init__(self, folder: Path, chain: Chain) -> None:
        self._chain = chain
        with ExitStack() as stack:
            *overlays, self._base = (
                stack.enter_context((folder / name).open("rb", 0)).fileno()
                for name in (*chain.overlays, chain.base)
            )
            for overlay in overlays:  # which stops `dead_clusters` from changing them
                fcntl.flock(overlay, fcntl.LOCK_SH)
            self._overlays = list(map(Overlay, overlays))
            self._files = stack.pop_all()

    def read(self, offset: int, size: int) -> bytes:
        """Read a range that lies within one cluster."""
        cluster, start = divmod(offset, CLUSTER)
        for overlay in self._overlays:
            if (data := overlay.read(cluster, start, size)) is not None:
                return data
        return os.pread(self._base, size, offset).ljust(size, b"\0")

    def clusters_above(self, layer: str | None) -> set[int]:
        """Return the clusters with data in the layers above `layer`, or in all if it is None."""
        clusters: set[int] = set()
        for table, contents in self._above(layer):
            clusters.update(*runs(table, contents.data))
        for start, end in data_ranges(self._base) if layer is None else ():
            clusters.update(range(start // CLUSTER, -(-end // CLUSTER)))
        return clusters

    def zeros_above(self, layer: str) -> list[range]:
        """Return, in order, the clusters that the layers above `layer` have zeroed or discarded."""
        return [run for table, each in self._above(layer) for run in runs(table, each.zeros)]

    def _above(self, layer: str | None) -> Iterator[tuple[int, Contents]]:
        names = (*self._chain.overlays, self._chain.base, None)
        return visible(self._overlays[: names.index(layer)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()


def shortened(folder: Path, disk: str, chain: Chain) -> Chain:
    """Merge frozen overlays of similar size, so that each byte is copied only a few times.

    Stored and unstored layers are never merged together, because a checkpoint could then not tell
    which data is new.
    """
    top, *frozen = chain.overlays
    if len(frozen) <= _FEW:
        return chain
    split = frozen.index(chain.stored) if chain.stored in frozen else len(frozen)
    newer, older = (_merged(folder, disk, chain, run) for run in (frozen[:split], frozen[split:]))
    return replace(
        chain, overlays=(top, *newer, *older), stored=older[0] if older else chain.stored
    )


def _merged(folder: Path, disk: str, chain: Chain, run: list[str]) -> list[str]:
    count = total = 0
    for name in run:
        size = (folder / name).stat().st_size
        if count and size > 2 * total:
            break
        count, total = count + 1, total + size
    if count < 2:
        return run
    with Stack(folder, replace(chain, overlays=tuple(run[:count]))) as stack:
        data, zeros = stack.clusters_above(chain.base), stack.zeros_above(chain.base)
        marks = {number for each in zeros for number in each}
        # Zeros that hide nothing can go, unless the next checkpoint has yet to learn of them.
        if marks and run[0] == chain.stored:
            with Stack(folder, replace(chain, overlays=tuple(run[count:]))) as below:
                marks &= below.clusters_above(None)

        def read(number: int) -> bytes:
            return stack.read(number * CLUSTER, CLUSTER) if number in data else b""

        merged = new_overlay(folder, disk, chain.size, sorted(data | marks), read)
    return [merged, *run[count:]]
