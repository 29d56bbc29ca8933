"""Turns a machine's disk into another bundle's, by adding one overlay with what differs."""

from pathlib import Path

from msgspec.structs import replace

from smolpack.bundle.disk_cache import cached_path
from smolpack.bundle.opened import OpenedBundle
from smolpack.fs.ext4.scrub import ScrubbedDisk
from smolpack.fs.ext4.watched import Watched
from smolpack.launcher.qcow2 import CLUSTER
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.layers import new_overlay, stored_layer, with_new_overlay
from smolpack.machine.record import Chain


def rewound(
    folder: Path, name: str, chain: Chain, saved: OpenedBundle, target: OpenedBundle, size: int
) -> Chain | None:
    """Return a chain that reads as the target's disk, or None if a whole new base is cheaper.

    `saved` is a checkpoint of `chain` as it is now.
    """
    wanted = target.config.parts.get(name)
    if not (wanted and wanted.size == chain.size >= size) or cached_path(target, name).exists():
        return None
    part, frozen = target.part(name), replace(chain, overlays=chain.overlays[1:])
    with Stack(folder, frozen) as stack:
        held, differing = stack.clusters_above(None), set[int]()
        for start, length in saved.part(name).differences(part):
            differing.update(range(start // CLUSTER, -(-(start + length) // CLUSTER)))
            if len(differing) > len(held) // 2:
                return None
        # The layers still have what the checkpoint zeroed, and the target may use those blocks.
        disk = ScrubbedDisk(
            stack.read, chain.size, was_written=lambda _: False, watched=chain.watched
        )
        differing.update(each for each in held if not disk.keeps_all(each * CLUSTER, CLUSTER))

        def read(number: int) -> bytes:
            return part.read(number * CLUSTER, CLUSTER)

        needed = [
            each for each in sorted(differing) if read(each) != stack.read(each * CLUSTER, CLUSTER)
        ]
    patch = new_overlay(folder, name, chain.size, needed, read)
    patched = replace(
        frozen,
        overlays=(patch, *frozen.overlays),
        stored=stored_layer(target, patch),
        watched=Watched(),
    )
    return with_new_overlay(folder, name, patched)
