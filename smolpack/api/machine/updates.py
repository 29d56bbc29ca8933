"""Changing a named machine's setup."""

import ipaddress
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from smolpack.api.arguments import parsed, read_smolfile
from smolpack.api.bundle import BundleLike, OpenOptions
from smolpack.api.machine_options import Choices, MachineOptions, checked_ports
from smolpack.errors import NotFoundError, UsageError
from smolpack.limits import GIB
from smolpack.machine.disks import wanted_size
from smolpack.machine.host_paths import check_unmoved
from smolpack.machine.named.client import NamedMachine
from smolpack.machine.named.stored import Record
from smolpack.machine.setup import Grants, Setup
from smolpack.network.policy import Policy
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import check_cidr, parse_ports
from smolpack.support import report
from smolpack.support.options import check_options

Rule = TypeVar("Rule")


class UpdateOptions(MachineOptions, OpenOptions, total=False):
    bundle: BundleLike | None
    """The machine moves onto this, with its workspace and home folders. It is restarted."""
    workspace_from: BundleLike | None
    remove_allow_hosts: Sequence[str]
    remove_allow_cidrs: Sequence[str]
    remove_allow_loopback: Sequence[int]
    remove_volumes: Sequence[str]
    """By guest path."""
    remove_ports: Sequence[str]
    remove_secrets: Sequence[str]
    """By name."""


def update_machine(machine: NamedMachine, options: UpdateOptions) -> None:
    check_options(options, UpdateOptions)
    stored = machine.stored
    choices = Choices(stored.library, read_smolfile(options.get("smolfile"), needed=False), options)

    def edit(record: Record) -> Record:
        old = record.setup
        setup = choices.apply(_withdraw(old, options), stored.bundle().config.settings)
        for volume in set(setup.grants.volumes).difference(old.grants.volumes):
            check_unmoved(volume)
        asked = {"workspace": options.get("storage"), "delta": options.get("overlay")}
        for name, chain in record.disks.items():
            if asked[name] and wanted_size(name, setup.settings) < chain.size:
                raise UsageError(f"the {name} is {chain.size // GIB} GiB, and a disk cannot shrink")
        _note_surprises(old.settings.network, setup.settings.network, options)
        return replace(record, setup=setup)

    stored.change(edit)
    if options.get("bundle") is None and options.get("workspace_from") is None:
        machine.reload()
    else:
        from smolpack.api.machine.rollback import change_bundle  # slow to import

        try:
            change_bundle(machine, options)
        finally:
            machine.reload()


def _note_surprises(before: Network | None, after: Network | None, options: UpdateOptions) -> None:
    if options.get("smolfile"):
        report.note("-s withdraws nothing that the file has ceased to ask for; flags do that")
    if after is None:
        return
    was_open = before is not None and before.is_open
    if after.is_open != was_open:
        reach = "any public address" if after.is_open else "only the addresses that are listed"
        report.note(f"the machine may now reach {reach}")
    for name in parsed(str, options.get("remove_allow_hosts")):
        if Policy(after).name_refusal(name.rstrip(".")) is None:
            report.note(f"another rule still allows {name}")
    for cidr in map(_range, parsed(str, options.get("remove_allow_cidrs"))):
        others = (*(after.allow_cidrs or ()), *after.allow_private)
        if any(cidr.overlaps(_range(each)) for each in others):
            report.note(f"another rule still allows some of {cidr}")


def _range(cidr: str) -> Any:
    return ipaddress.ip_network(cidr, strict=False)


def _withdraw(setup: Setup, options: UpdateOptions) -> Setup:
    network = _withdraw_rules(setup.settings.network, options)
    return replace(
        setup,
        settings=replace(setup.settings, network=network),
        grants=_withdraw_grants(setup.grants, options),
    )


def _withdraw_rules(network: Network | None, options: UpdateOptions) -> Network | None:
    """A list that this empties stays a list, and so allows nothing."""
    hosts = parsed(str, options.get("remove_allow_hosts"))
    cidrs = parsed(check_cidr, options.get("remove_allow_cidrs"))
    if not hosts and not cidrs:
        return network
    old = network or Network()
    names, patterns = _remove(
        "allowed host",
        hosts,
        [old.allow_hosts, old.allow_host_patterns],
        lambda name: name.lower().rstrip("."),
    )
    ranges, private = _remove(
        "allowed range",
        cidrs,
        [old.allow_cidrs, old.allow_private],
        _range,
    )
    return replace(
        old,
        allow_hosts=names,
        allow_host_patterns=patterns,
        allow_cidrs=ranges,
        allow_private=private or (),
    )


def _withdraw_grants(grants: Grants, options: UpdateOptions) -> Grants:
    def kept(
        what: str, gone: Sequence[Rule], held: Sequence[Rule], key: Callable[[Rule], object] = str
    ) -> tuple[Rule, ...]:
        return _remove(what, gone, [held], key)[0] or ()

    loopback = checked_ports(options.get("remove_allow_loopback"))
    ports = parsed(str, options.get("remove_ports"))
    parsed(parse_ports, ports)
    paths = [each.rstrip("/") for each in parsed(str, options.get("remove_volumes"))]
    volumes = kept("volume at", paths, [each.guest for each in grants.volumes])
    names = parsed(str, options.get("remove_secrets"))
    secrets = kept("secret", names, [each.name for each in grants.secrets])
    return replace(
        grants,
        loopback_ports=kept("loopback port", loopback, grants.loopback_ports),
        ports=kept("port", ports, grants.ports, parse_ports),
        volumes=tuple(each for each in grants.volumes if each.guest in volumes),
        secrets=tuple(each for each in grants.secrets if each.name in secrets),
    )


def _remove(
    what: str,
    gone: Sequence[Rule],
    lists: Sequence[Sequence[Rule] | None],
    key: Callable[[Rule], object],
) -> list[tuple[Rule, ...] | None]:
    """A rule that is not there is an error, since the user believes that it has been closed."""
    held = {key(rule) for rules in lists for rule in rules or ()}
    for rule in gone:
        if key(rule) not in held:
            raise NotFoundError(
                f"the machine has no {what} {rule}", "`smolpack ps --json` shows what it has."
            )
    unwanted = set(map(key, gone))
    return [
        None if rules is None else tuple(rule for rule in rules if key(rule) not in unwanted)
        for rules in lists
    ]
