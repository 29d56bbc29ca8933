"""Decide which names and addresses a guest may reach. This module does no I/O."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from smolpack.network.addresses import (
    GATEWAY,
    NEVER_REACHABLE,
    PRIVATE,
    Range,
    any_holds,
    parse_ranges,
)
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import check_cidr, matches_host

if TYPE_CHECKING:
    from smolpack.network.proxy import Proxy

Protocol = Literal["tcp", "udp", "icmp"]

HTTP, HTTPS = 80, 443
NO_RULE = "no rule allows it"
_IS_PROXY = "it is the proxy, which would bypass the rules"
_OTHER_DNS = "another DNS server would bypass the list of allowed names"
_LOCAL_NAME = re.compile(r"[^.]*|.*\.(localhost|localdomain|local|internal|arpa)")
_NO_NETWORK = "the machine has no outbound network"
_DNS_PORTS = (53, 853)
_EVERY_PORT = range(1 << 16)


class HostRules:
    """Names, each for one port or for all. `pattern` is a name, or `*.` and a domain."""

    def __init__(self, rules: Iterable[tuple[str, int | None]]) -> None:
        self._ports: dict[str, set[int | None]] = {}
        for pattern, port in rules:
            self._ports.setdefault(pattern, set()).add(port)

    def ports_of(self, name: str) -> set[int | None]:
        labels = name.lower().split(".")
        domains = ("*." + ".".join(labels[at:]) for at in range(1, len(labels)))
        return {port for each in (name.lower(), *domains) for port in self._ports.get(each, ())}


class UdpRule(NamedTuple):
    addresses: tuple[Range, ...]
    ports: range


def is_private_range(cidr: str) -> bool:
    """Return whether this `allow_cidrs` entry allows private addresses. 0.0.0.0/0 does not."""
    return any(
        private.holds(listed.first) and private.holds(listed.last)
        for listed in parse_ranges([cidr])
        for private in PRIVATE
    )


class Policy:
    """A network policy. Each `*refusal` method returns the reason to refuse, or None to allow."""

    def __init__(
        self,
        network: Network | None,
        loopback_ports: Iterable[int] = (),
        proxy: "Proxy | None" = None,
        bound_hosts: Iterable[str] = (),
    ) -> None:
        """`bound_hosts` are the patterns of the hosts whose HTTPS requests may get a credential."""
        self.has_outbound, self.proxy = network is not None, proxy
        self._loopback_ports = frozenset(loopback_ports)
        self._bound_hosts = tuple(bound_hosts)
        network = network or Network()
        hosts = _with_ports(network.allow_hosts)
        patterns = _with_ports(network.allow_host_patterns)
        cidrs = network.allow_cidrs or ()
        self._lists_names = (network.allow_hosts, network.allow_host_patterns) != (None, None)
        self._has_list = self._lists_names or network.allow_cidrs is not None
        self._checks_names = network.check_sni and self._lists_names
        self._hosts = HostRules([*hosts, *((f"*.{name}", port) for name, port in hosts), *patterns])
        # Programs do not look up a host that is given as an address.
        literal = [(name, port) for name, port in hosts + patterns if _is_address(name)]
        self._allowed: dict[int | None, tuple[Range, ...]] = {None: parse_ranges(cidrs)}
        for name, port in literal:
            self._allowed[port] = self._allowed.get(port, ()) + parse_ranges([name])
        self._denied = parse_ranges(network.deny_cidrs)
        self._private = parse_ranges([*network.allow_private, *filter(is_private_range, cidrs)])
        self._blocks_private = network.block_private
        self._udp_rules = [_parse_udp_rule(rule) for rule in network.allow_udp]
        self.intercepts = bool(proxy or self._bound_hosts or self._checks_names)

    def name_refusal(self, name: str, port: int | None = None) -> str | None:
        """Check a host name, given without a trailing dot. With no port, any one will do."""
        if not self.has_outbound:
            return _NO_NETWORK
        if self.proxy and (name.lower(), port) == self.proxy[:2]:
            return _IS_PROXY
        if not self._has_list:
            return None
        if port in _DNS_PORTS:
            return _OTHER_DNS
        is_listed = self._hosts.ports_of(name) if port is None else self.allows_port(name, port)
        return None if is_listed else NO_RULE

    def allows_port(self, name: str, port: int) -> bool:
        return not self._hosts.ports_of(name).isdisjoint((None, port))

    def names_port(self, name: str, port: int) -> bool:
        """Return whether a rule has this very port, and so expects what is usually served there."""
        return port != HTTPS and port in self._hosts.ports_of(name)

    def unresolved_refusal(self, name: str) -> str | None:
        """Check an allowed name that only the proxy can look up."""
        is_limited = self._denied or self._blocks_private or _LOCAL_NAME.fullmatch(name.lower())
        if self._lists_names or not is_limited:
            return None
        return "only the proxy can look it up, so its address cannot be checked"

    def resolved_refusal(self, address: int, port: int, *, is_hosts: bool) -> str | None:
        """Check an address of an allowed name, which the host is about to connect to."""
        # The first check keeps a name from standing for the gateway.
        return self.address_refusal(address, is_hosts=is_hosts) or self.refusal(
            "tcp", address, port, is_hosts=is_hosts, is_admitted=True
        )

    def binds(self, names: Collection[str] | None) -> bool:
        """Return whether a credential is bound to one of the names. None stands for any name."""
        return any(
            names is None or any(matches_host(pattern, name) for name in names)
            for pattern in self._bound_hosts
        )

    def is_proxied(self, hosts: Collection[str], port: int) -> bool:
        return self.proxy is not None and all(self.proxy.serves(each, port) for each in hosts)

    def checks_name(self, address: int | None, port: int) -> bool:
        """Return whether an allowed connection must show that it is for an allowed name."""
        return self._checks_names and (address is None or not self._is_listed(address, port))

    def address_refusal(self, address: int, *, is_hosts: bool = False) -> str | None:
        """Check the rules that block an address even if an allowed name resolves to it."""
        for reason, ranges in NEVER_REACHABLE.items():
            if any_holds(ranges, address):
                return reason
        if is_hosts:
            return "it is the host's own address"
        if not self.has_outbound:
            return _NO_NETWORK
        if any_holds(self._denied, address):
            return "deny_cidrs lists it"
        if any_holds(PRIVATE, address):
            if self._blocks_private:
                return "it is private, and block_private is set"
            if not any_holds(self._private, address):
                return "it is private, and is not listed"
        return None

    def refusal(
        self,
        protocol: Protocol,
        address: int,
        port: int,
        *,
        is_hosts: bool = False,
        is_admitted: bool = False,
    ) -> str | None:
        """Check a destination. `is_admitted` means that an allowed name resolved to `address`."""
        if address == GATEWAY:
            if protocol != "tcp":
                return "only TCP can reach the host's loopback"
            return None if port in self._loopback_ports else "that loopback port is not allowed"
        if reason := self.address_refusal(address, is_hosts=is_hosts):
            return reason
        if self.proxy and port == self.proxy.port and address in self.proxy.addresses:
            return _IS_PROXY
        if not self._has_list:
            return None
        if self._lists_names and port in _DNS_PORTS:
            return _OTHER_DNS
        if protocol == "udp":
            rules = (rule for rule in self._udp_rules if port in rule.ports)
            is_listed = any(any_holds(rule.addresses, address) for rule in rules)
            return None if is_listed else "allow_udp does not list it"
        return None if is_admitted or self._is_listed(address, port) else NO_RULE

    def _is_listed(self, address: int, port: int) -> bool:
        """A private address that `address_refusal` accepts is listed."""
        ranges = (*self._allowed[None], *self._allowed.get(port, ()), *PRIVATE)
        return any_holds(ranges, address)


def _with_ports(rules: Iterable[str] | None) -> list[tuple[str, int | None]]:
    """Split rules into names and ports. A bundle's invalid rule matches nothing."""
    matches = (re.fullmatch(r"([^:]*?)\.?(?::([0-9]{1,5}))?", each.lower()) for each in rules or ())
    return [(each[1], int(each[2]) if each[2] else None) for each in matches if each]


def _is_address(name: str) -> bool:
    try:
        check_cidr(name)
    except ValueError:
        return False
    return "/" not in name


def _parse_udp_rule(rule: str) -> UdpRule:
    match = re.fullmatch(r"([0-9.]+|.*/[0-9]+):([0-9]{1,5})(?:-([0-9]{1,5}))?", rule)
    if match is None:
        return UdpRule(parse_ranges([rule]), _EVERY_PORT)
    return UdpRule(parse_ranges([match[1]]), range(int(match[2]), int(match[3] or match[2]) + 1))
