"""Converts smolvm's settings and egress rules to smolpack's.

A rule that smolpack cannot express results in less network access, never more.
"""

import ipaddress
import re
from functools import lru_cache

from msgspec.structs import replace

from smolpack.errors import DamagedError
from smolpack.interop.manifest import Egress, EgressRule, Manifest, Ports
from smolpack.limits import GIB, MAX_DISK_GIB, MAX_SMOLVM_RULES
from smolpack.network.policy import is_private_range
from smolpack.smolfile import syntax
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import Network, Requests, Settings, overlay_settings
from smolpack.support import report
from smolpack_registry import oci

# The keys of a checkpoint's network that are safe to ignore. Any other key might be a limit.
_HARMLESS = {"enabled", "ports", "udp_ports", "backend", "dns", "dns_options", "guest_subnet"}
_DNS_PORTS = (Ports(53, 53), Ports(853, 853))


def read_network(manifest: Manifest, what: str) -> Network | None:
    stated = manifest.checkpoint.network if manifest.checkpoint else None
    if stated is None:
        return _limited(manifest, what) if manifest.network else None
    if stated.get("enabled") is not True:
        return None
    keys = Egress.__struct_fields__
    if unknown := sorted(key for key in stated.keys() - {*keys, *_HARMLESS} if stated[key]):
        report.note(
            f"{what} has no network here, since smolpack does not support its {unknown[0][:80]!r}"
        )
        return None
    limits = oci.convert(stated, Egress, f"the network of {what}")
    for key in keys:
        if getattr(limits, key) is None:
            setattr(limits, key, getattr(manifest, key))
    return _limited(limits, what)


def _limited(egress: Egress, what: str) -> Network | None:
    cidrs, blocked = egress.allowed_cidrs, egress.block_private
    private = tuple(map(syntax.check_cidr, blocked)) if isinstance(blocked, tuple) else ()
    compared = egress.egress_rules or (), private, (cidrs or ()) if private else ()
    if max(map(len, compared)) > MAX_SMOLVM_RULES:
        raise ValueError(f"it has more than {MAX_SMOLVM_RULES} egress rules")
    ruled = _from_rules(egress, what)
    if ruled is None:
        return None

    cidrs = ruled.allow_cidrs and tuple(map(syntax.check_cidr, ruled.allow_cidrs))
    if private and cidrs:
        cidrs = tuple(e for e in cidrs if not is_private_range(e) or _is_within(e, private))
    names = egress.dns_filter_hosts
    hosts, patterns = _hosts_and_patterns(names or ())
    return replace(
        ruled,
        allow_hosts=None if names is None else hosts,
        allow_host_patterns=patterns or None,
        allow_cidrs=cidrs,
        allow_private=private,
        block_private=blocked in (True, ()),
    )


def _from_rules(egress: Egress, what: str) -> Network | None:
    """Convert the rules that allow and deny addresses. In smolvm, the first matching rule wins."""
    names, cidrs = egress.dns_filter_hosts, egress.allowed_cidrs
    denied, udp = [], []
    no_udp: list[EgressRule] = []
    for rule in egress.egress_rules or ():
        if rule.action != "allow":
            if names is not None and rule.ports in _DNS_PORTS:
                continue  # with a list of names, smolpack blocks these anyway
            if rule.transport == "udp" and (names, cidrs) != (None, None):
                no_udp.append(rule)  # with an allow list, smolpack passes only listed UDP
                continue
            if rule.cidr is None:
                report.note(f"{what} has no network here: it denies a port or protocol everywhere")
                return None
            denied.append(syntax.check_cidr(rule.cidr))
        elif rule.transport == "udp" and rule.cidr and not any(_overlap(rule, e) for e in no_udp):
            ports = f":{rule.ports.start}-{rule.ports.end}" if rule.ports else ""
            udp.append(syntax.check_udp_rule(rule.cidr + ports))
        else:
            cidrs = cidrs or ()
            report.note(f"skipping an unsupported rule in {what}, so less traffic is allowed")
    return Network(
        allow_cidrs=cidrs,
        deny_cidrs=tuple(dict.fromkeys(denied)),
        allow_udp=tuple(dict.fromkeys(udp)),
    )


def _hosts_and_patterns(names: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split smolvm's names into hosts (`name`) and patterns (`=name` or `*.name`)."""
    hosts, patterns = [], []
    for name in names:
        if name.startswith(("=", "*")):
            patterns.append(syntax.check_host_pattern(name.removeprefix("=")))
        else:
            hosts.append(syntax.check_host_name(name))
    return tuple(hosts), tuple(patterns)


def _overlap(one: EgressRule, other: EgressRule) -> bool:
    ours, theirs = one.ports, other.ports
    if ours and theirs and (ours.end < theirs.start or theirs.end < ours.start):
        return False
    if one.cidr is None or other.cidr is None:
        return True
    return _range(one.cidr).overlaps(_range(other.cidr))


@lru_cache(4 * MAX_SMOLVM_RULES)  # rules are compared in pairs, and parsing is slow
def _range(cidr: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    return ipaddress.ip_network(syntax.check_cidr(cidr), strict=False)


def _is_within(cidr: str, ranges: tuple[str, ...]) -> bool:
    inner, outers = _range(cidr), map(_range, ranges)
    return any(inner[0] in outer and inner[-1] in outer for outer in outers)


def read_settings(manifest: Manifest, what: str) -> Settings:
    try:
        network, secrets = read_network(manifest, what), _secrets(manifest)
    except ValueError as error:
        raise DamagedError(f"the manifest of {what} is malformed: {error}") from None
    saved, assets = manifest.checkpoint, manifest.assets
    workload = saved.workload if saved else None
    settings = Settings(
        entrypoint=manifest.entrypoint or None,
        cmd=manifest.cmd or None,
        env=tuple(each for each in manifest.env or () if re.match(r"[^=]+=", each)),
        workdir=manifest.workdir or None,
        user=(workload.user if workload else None) or manifest.user or None,
        cpus=(saved.cpus if saved else None) or manifest.cpus,
        memory=(saved.memory_mib if saved else None) or manifest.mem,
        storage=saved.storage_gib if saved else _gibibytes(assets.storage_logical_size),
        overlay=saved.overlay_gib if saved else _gibibytes(assets.overlay_logical_size),
        network=network,
        requests=Requests(secrets=secrets),
    )
    return overlay_settings(Settings(), settings)


def _gibibytes(size: int | None) -> int | None:
    return min(-(-size // GIB), MAX_DISK_GIB) if size and size >= GIB else None


def _secrets(manifest: Manifest) -> tuple[Secret, ...]:
    secrets = []
    for name, sources in sorted((manifest.secret_refs or {}).items()):
        for source in ("env", "file", "keychain"):
            if key := sources.get(f"from_{source}"):
                secrets.append(Secret(syntax.check_variable_name(name), source, key))
    return tuple(secrets)
