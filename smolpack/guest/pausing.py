"""Freeze a guest so that its state can be copied, and resume the original or the copy."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from smolpack.errors import LaunchError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest import lifecycle
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import EINVAL, Ask, Request
from smolpack.guest.steps import Step, ioctl, perform, set_clock, write

_THAW = 0xC0045878


@contextmanager
def disks_frozen(channel: Channel) -> Iterator[None]:
    """Freeze both writable disks in a clean state.

    Other requests wait too, because init would block on any request that writes.
    """
    with channel.exclusive():
        try:
            perform(channel, lifecycle.freezes())
            yield
        finally:
            with suppress(LaunchError):
                thaw_disks(channel)


def thaw_disks(channel: Channel) -> None:
    thaws = [ioctl(f"thaw its {each}", f"disks/{each}", _THAW) for each in WRITABLE_DISKS]
    perform(channel, [step.tolerating(EINVAL) for step in thaws])


@contextmanager
def processes_frozen(channel: Channel) -> Iterator[None]:
    """Freeze all processes, so that none runs in a copy before its clock and RNG are reset."""
    with channel.exclusive():
        try:
            leave = write(f"{lifecycle.CGROUPS}/cgroup.procs", b"1")
            # A process that is not frozen yet may make a new cgroup, so go round twice.
            perform(channel, [leave, *_freezing("1"), *_freezing("1")])
            yield
        finally:
            with suppress(LaunchError):
                perform(channel, [set_clock()])
                thaw_processes(channel)


def thaw_processes(channel: Channel) -> None:
    perform(channel, [*_freezing("0"), write(f"{lifecycle.OUR_CGROUP}/cgroup.procs", b"1")])


def _freezing(value: str) -> list[Step]:
    # The first release's init cannot list the other cgroups.
    others = Step("freeze its cgroups", Request(Ask.FREEZE_CGROUPS, (0,), (value,))).optional()
    return [write(f"{lifecycle.OUR_CGROUP}/cgroup.freeze", value.encode()), others]


@contextmanager
def init_silent(channel: Channel) -> Iterator[None]:
    """Silence init until its next request, so that a copy holds no partial message."""
    perform(channel, [Step("pause its init", Request(Ask.HOLD))])
    excuse, channel.is_excused = channel.is_excused, lambda: True
    try:
        yield
    finally:
        channel.is_excused = excuse


def rejoin(channel: Channel) -> None:
    """In a copy, detach the old commands and thaw the disks. Processes stay frozen."""
    perform(channel, [Step("detach its commands", Request(Ask.DETACH_ALL))])
    thaw_disks(channel)
