"""Asks a guest to give up the memory and the disk blocks that it does not need."""

import re
import struct

from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import CGROUPS
from smolpack.guest.steps import ioctl, perform, read, write

_DRIVER = "sys/bus/virtio/drivers/virtio_balloon"
_MOST_DEVICES = 32
# By default only free runs of 2 MiB are reported, and a guest that has been busy has few of those.
_REPORTING_ORDER = "sys/module/page_reporting/parameters/page_reporting_order", b"4"
_TRIM = 0xC0185879


def start_reporting(channel: Channel) -> None:
    """Make the guest report its free pages to QEMU. A kernel with no balloon driver does not."""
    _ask_driver(channel, "bind")
    perform(channel, [write(*_REPORTING_ORDER).optional()])


def stop_reporting(channel: Channel) -> None:
    _ask_driver(channel, "unbind")


def _ask_driver(channel: Channel, action: str) -> None:
    # Try every device. The driver refuses all but the balloon.
    names = (b"virtio%d" % number for number in range(_MOST_DEVICES))
    perform(channel, [write(f"{_DRIVER}/{action}", name).optional() for name in names])


def spare_cache(channel: Channel) -> int:
    """Return how many bytes of the page cache no process has mapped. The guest may be lying."""
    (text,) = perform(channel, [read("/proc/meminfo")])
    kib = dict(re.findall(rb"^(\S+): +(\d{1,15}) kB$", text, re.M))
    active, inactive, mapped = (
        int(kib.get(key, 0)) for key in (b"Active(file)", b"Inactive(file)", b"Mapped")
    )
    return max(active + inactive - mapped, 0) << 10


def drop_cache(channel: Channel, size: int) -> bool:
    """Free the `size` bytes of cache that were used longest ago, and return whether that worked."""
    (reply,) = channel.call([write(f"{CGROUPS}/memory.reclaim", b"%d" % size).request])
    return reply.status == 0


def trim(channel: Channel, disk: str, start: int, size: int, shortest: int) -> None:
    """Discard the free runs of at least `shortest` bytes in a range. Init waits meanwhile."""
    span = struct.pack("<QQQ", start, size, shortest)
    perform(channel, [ioctl(f"trim its {disk}", f"disks/{disk}", _TRIM, span).optional()])
