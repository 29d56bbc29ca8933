"""Turns a client's network rules into a machine's, which never allow more than the owner's."""

import re
from collections.abc import Iterator, Sequence
from ipaddress import IPv4Network, ip_network
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from smolpack.e2b.wire import Refusal, unsupported
from smolpack.errors import UsageError
from smolpack.limits import MAX_API_RULES
from smolpack.machine.choices import Flags
from smolpack.network.policy import is_private_range
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import check_host_pattern, matches_host

_EVERYTHING = IPv4Network("0.0.0.0/0")
_Entries = Annotated[list[str], Meta(max_length=MAX_API_RULES)]


class Rules(Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An unknown field might be a restriction, so it is refused and not ignored."""

    allow_out: _Entries | None = None
    deny_out: _Entries | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    rules: Any = None
    egress_proxy: Any = None
    dns_servers: Any = None
    # These are for a sandbox's public URLs, of which there are none.
    allow_public_traffic: Any = None
    expose_localhost_ports: Any = None
    mask_request_host: Any = None
    https_ports: Any = None


def ceiling_of(flags: Flags) -> Network | None:
    hosts, cidrs = flags.allow_hosts, flags.allow_cidrs
    if not (flags.net or hosts or cidrs):
        return None
    if flags.check_sni and not hosts:
        raise UsageError("--check-sni needs a list of names to check", "Add --allow-host.")
    patterns = tuple(each for each in hosts if each.startswith("*"))
    names = tuple(each for each in hosts if each not in patterns)
    return Network(names or None, patterns or None, cidrs or None, check_sni=bool(flags.check_sni))


def network_for(rules: Rules, ceiling: Network | None) -> Network | None:
    """As in E2B, what is not denied is allowed, and an allowed range beats a denied one."""
    if rules.rules or rules.egress_proxy or rules.dns_servers is not None:
        raise unsupported("network.rules, egressProxy or dnsServers")
    entries = [(each, _range(each)) for each in rules.allow_out or ()]
    cidrs = [cidr for _, cidr in entries if cidr]
    patterns = [rule for text, cidr in entries if not cidr for rule in _name_rules(text, ceiling)]
    for cidr in cidrs:
        if not _covers(ceiling, cidr):
            raise _above_the_ceiling(str(cidr))
    denied = [_range(each) or _not_a_range(each) for each in rules.deny_out or ()]
    if ceiling is None:
        return None
    if rules.allow_internet_access is False or _EVERYTHING in denied:
        ranges = tuple(map(str, cidrs))
        return replace(
            ceiling, allow_hosts=(), allow_host_patterns=(*patterns,), allow_cidrs=ranges
        )
    for allowed in cidrs:
        denied = [part for each in denied for part in _without(each, allowed)]
        if len(denied) > 8 * MAX_API_RULES:
            raise Refusal(400, "allowOut cuts denyOut into too many ranges")
    return replace(ceiling, deny_cidrs=tuple(map(str, denied)))


def _range(text: str) -> IPv4Network | None:
    if not re.fullmatch(r"[0-9./]+|.*:.*:.*", text):
        return None
    try:
        return IPv4Network(text, strict=False)
    except ValueError:
        raise Refusal(400, f"{text[:80]!r} is not an IPv4 address or range") from None


def _not_a_range(text: str) -> IPv4Network:
    raise Refusal(400, f"denyOut takes addresses and ranges, and not {text[:80]!r}")


def _covers(ceiling: Network | None, cidr: IPv4Network) -> bool:
    """A range that is wholly private is a grant, which a wider range such as 0.0.0.0/0 is not."""
    if ceiling is None:
        return False
    is_private = is_private_range(str(cidr))
    listed = [str(_EVERYTHING)] if ceiling.is_open else ceiling.allow_cidrs or ()
    ranges = [
        ip_network(each, strict=False) for each in listed if is_private_range(each) >= is_private
    ]
    return any(isinstance(each, IPv4Network) and cidr.subnet_of(each) for each in ranges)


def _name_rules(text: str, ceiling: Network | None) -> list[str]:
    name = text.lower().removesuffix(".")
    try:
        if ":" in check_host_pattern(name) or _range(name):
            raise ValueError
    except ValueError:
        raise Refusal(400, f"{text[:80]!r} is not a host name, an address or a range") from None
    if ceiling and ceiling.is_open:
        return [name]
    hosts = (ceiling.allow_hosts or ()) if ceiling else ()
    owners = [*hosts, *(f"*.{each}" for each in hosts)]
    owners += (ceiling.allow_host_patterns or ()) if ceiling else ()
    if found := list(_narrowed(name, owners)):
        return found
    raise _above_the_ceiling(name)


def _narrowed(name: str, owners: Sequence[str]) -> Iterator[str]:
    """Yield the name with the port, if any, of each of the owner's rules that covers it."""
    for rule in owners:
        pattern, colon, port = rule.lower().partition(":")
        if matches_host(pattern.removesuffix("."), name):
            yield f"{name}{colon}{port}"


def _without(denied: IPv4Network, allowed: IPv4Network) -> list[IPv4Network]:
    if denied.subnet_of(allowed):
        return []
    return list(denied.address_exclude(allowed)) if allowed.subnet_of(denied) else [denied]


def _above_the_ceiling(what: str) -> Refusal:
    return Refusal(403, f"the owner of this server does not allow sandboxes to reach {what}")
