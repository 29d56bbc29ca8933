"""From smolvm's manifest to our settings. A rule that we cannot express narrows the network."""

import ipaddress
import re
from functools import lru_cache

from smolpack.errors import DamagedError
from smolpack.interop.manifest import Egress, EgressRule, Manifest, Ports
from smolpack.limits import GIB, MAX_DISK_GIB, MAX_SMOLVM_RULES
from smolpack.network.policy import is_private_range
from smolpack.smolfile import syntax
from smolpack.smolfile.settings import Network, Requests, Secret, Settings, overlay_settings
from smolpack.support import report
from smolpack_registry import oci

# Of a checkpoint's network. Any other key might be a limit.
_HARMLESS = {"enabled", "ports", "udp_ports", "backend", "dns", "dns_options", "guest_subnet"}
_DNS_PORTS = (Ports(53, 53), Ports(853, 853))


def read_settings(manifest: Manifest, what: str) -> Settings:
    try:
        network, secrets = _network(manifest, what), _secrets(manifest)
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
    for name, places in sorted((manifest.secret_refs or {}).items()):
        for source in ("env", "file", "keychain"):
            if key := places.get(f"from_{source}"):
                secrets.append(Secret(syntax.check_variable_name(name), source, key))
    return tuple(secrets)


def _network(manifest: Manifest, what: str) -> Network | None:
    stated = manifest.checkpoint.network if manifest.checkpoint else None
    if stated is None:
        return _limited(manifest, what) if manifest.network else None
    if stated.get("enabled") is not True:
        return None
    keys = Egress.__struct_fields__
    if unknown := sorted(key for key in stated.keys() - {*keys, *_HARMLESS} if stated[key]):
        report.note(f"{what} has no network here, since smolpack lacks its {unknown[0][:80]!r}")
        return None
    limits = oci.convert(stated, Egress, f"the network of {what}")
    for key in keys:
        if getattr(limits, key) is None:
            setattr(limits, key, getattr(manifest, key))
    return _limited(limits, what)


def _limited(egress: Egress, what: str) -> Network | None:
    cidrs, denied, udp = egress.allowed_cidrs, [], []
    names, no_udp = egress.dns_filter_hosts, list[EgressRule]()
    rules = egress.egress_rules or ()
    blocked = egress.block_private
    private = tuple(map(syntax.check_cidr, blocked)) if isinstance(blocked, tuple) else ()
    if max(len(rules), len(private), len(cidrs or ()) if private else 0) > MAX_SMOLVM_RULES:
        raise ValueError(f"it has more than {MAX_SMOLVM_RULES} egress rules")
    for rule in rules:  # the first that matches decides
        if rule.action != "allow":
            if names is not None and rule.ports in _DNS_PORTS:
                continue  # beside a list of names, we refuse these anyway
            if rule.transport == "udp" and (names, cidrs) != (None, None):
                no_udp.append(rule)  # beside a list, we pass only the UDP that is allowed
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
            report.note(f"a rule in {what} is left out, so less is allowed than it says")

    cidrs = None if cidrs is None else tuple(map(syntax.check_cidr, cidrs))
    if private and cidrs:
        cidrs = tuple(e for e in cidrs if not is_private_range(e) or _is_within(e, private))
    hosts = [syntax.check_host_name(each) for each in names or () if each[:1] not in ("=", "*")]
    patterns = [
        syntax.check_host_pattern(each.removeprefix("="))
        for each in names or ()
        if each[:1] in ("=", "*")
    ]
    return Network(
        allow_hosts=None if names is None else tuple(hosts),
        allow_host_patterns=tuple(patterns) or None,
        allow_cidrs=cidrs,
        deny_cidrs=tuple(dict.fromkeys(denied)),
        allow_udp=tuple(dict.fromkeys(udp)),
        allow_private=private,
        block_private=blocked in (True, ()),
    )


def _overlap(one: EgressRule, other: EgressRule) -> bool:
    if (
        one.ports
        and other.ports
        and (one.ports.end < other.ports.start or other.ports.end < one.ports.start)
    ):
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
