"""IPv4 addresses as integers, and the address ranges that the policy treats specially."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from smolpack.errors import DamagedError
from smolpack.support import subnet


class Range(NamedTuple):
    first: int
    last: int

    def holds(self, address: int) -> bool:
        return self.first <= address <= self.last


def parse_address(text: str) -> int:
    return int(IPv4Address(text))


def format_address(address: int) -> str:
    return str(IPv4Address(address))


def parse_cidr(cidr: str) -> IPv4Network | IPv6Network:
    """Parse a CIDR. Flags and Smolfiles are already validated, but a bundle's config is not."""
    try:
        return ip_network(cidr, strict=False)
    except ValueError:
        raise DamagedError(
            f"the bundle's network rules contain an invalid address: {cidr[:80]!r}"
        ) from None


def parse_ranges(cidrs: Iterable[str]) -> tuple[Range, ...]:
    """Parse CIDRs into ranges, skipping IPv6, which a guest does not have."""
    return tuple(
        Range(int(network.network_address), int(network.broadcast_address))
        for network in map(parse_cidr, cidrs)
        if network.version == 4
    )


def any_holds(ranges: Iterable[Range], address: int) -> bool:
    return any(first <= address <= last for first, last in ranges)


GATEWAY, RESOLVER, GUEST = map(parse_address, (subnet.GATEWAY, subnet.RESOLVER, subnet.GUEST))
GATEWAY_MAC = bytes.fromhex(subnet.GATEWAY_MAC.replace(":", ""))
GUEST_MAC = bytes.fromhex(subnet.GUEST_MAC.replace(":", ""))

# `ipaddress` counts more ranges as private, and its list differs between Python versions.
PRIVATE = parse_ranges(["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"])

# Reserved for benchmarks, so no real host has one.
(STAND_INS,) = parse_ranges(["198.18.0.0/15"])

NEVER_REACHABLE = {
    "it is in the machine's own subnet": parse_ranges([subnet.CIDR]),
    "it leads to the host's loopback": parse_ranges(["0.0.0.0/8", "127.0.0.0/8"]),
    "it is link-local": parse_ranges(["169.254.0.0/16"]),
    "it is a cloud's own service": parse_ranges(["168.63.129.16/32", "192.0.0.0/24"]),
    "it is multicast, broadcast or reserved": parse_ranges(["224.0.0.0/4", "240.0.0.0/4"]),
}
