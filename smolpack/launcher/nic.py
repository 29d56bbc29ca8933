"""The guest's network device."""

from typing import NamedTuple

from smolpack.launcher.channel import Channel


class Nic(NamedTuple):
    descriptors: tuple[int, ...] = ()
    forwards: tuple[tuple[str, int, int], ...] = ()


def nic_options(nic: Nic) -> list[tuple[str, str]]:
    return [
        ("-netdev", "user,id=net,ipv6=off,restrict=on"),
        ("-device", "virtio-net-device,netdev=net"),
    ]


def configure_guest(channel: Channel) -> None:
    pass
