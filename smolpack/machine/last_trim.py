"""Returns the space of what a named machine deleted just before it stopped."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from smolpack.errors import Error
from smolpack.fs.ext4 import layout
from smolpack.fs.ext4.layout import BLOCK
from smolpack.launcher.qcow2 import CLUSTER
from smolpack.launcher.vm import Vm
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.reclaim import GROUP, WORTH_A_TRIM, data_by_group, trim_groups
from smolpack.machine.record import Chain, MachineStore

_LONGEST = 5.0  # seconds; the next start trims the rest
_BYTES_A_CLUSTER = CLUSTER // BLOCK // 8  # in a block bitmap


def trim_frozen_disks(store: MachineStore, vm: Vm) -> None:
    """Trim the deleted data of a guest whose filesystems are frozen.

    Their bitmaps are then up to date, so a stop that has nothing to return asks the guest nothing.
    """
    deadline = time.monotonic() + _LONGEST
    with suppress(Error, OSError):  # the disks are already safe
        chains = store.record().disks
        groups = {name: _with_deleted(store.folder, each) for name, each in chains.items()}
        if any(groups.values()):
            trims = (each for name in groups for each in trim_groups(vm, name, groups[name]))
            for _ in trims:
                if time.monotonic() > deadline:
                    break
            vm.flush_disks()


def _with_deleted(folder: Path, chain: Chain) -> list[int]:
    """Return the groups with data in free clusters. A false bitmap only causes a useless trim."""
    deleted: Counter[int] = Counter()
    with Stack(folder, chain) as stack:
        bitmap = b""
        for group, run in data_by_group(folder / name for name in chain.overlays):
            if group not in deleted:
                bitmap = _bitmap(stack, group)
            first = (run.start - group * GROUP // CLUSTER) * _BYTES_A_CLUSTER
            bits = memoryview(bitmap)[first : first + len(run) * _BYTES_A_CLUSTER]
            deleted[group] += bits.cast("H").tolist().count(0) * CLUSTER
    return [group for group, size in deleted.items() if size >= WORTH_A_TRIM]


def _bitmap(stack: Stack, group: int) -> bytes:
    index = group % layout.GROUPS_PER_DESCRIPTOR_BLOCK
    descriptors = stack.read(layout.descriptor_block(group - index) * BLOCK, BLOCK)
    block, *_ = layout.DESCRIPTOR.unpack_from(descriptors, index * layout.DESCRIPTOR_SIZE)
    return stack.read(block * BLOCK, BLOCK)
