"""Changes a named machine's settings, rules and grants."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import Admitted
from smolpack.errors import Error, NotFoundError, UsageError
from smolpack.format.config import Config
from smolpack.limits import GIB
from smolpack.machine.choices import Choices
from smolpack.machine.docker_socket import note_address, socket_path
from smolpack.machine.host_paths import check_volume_path, record_exposure
from smolpack.machine.host_values import HostValues, check_unshared, read_host_values
from smolpack.machine.layers import wanted_size
from smolpack.machine.record import Record
from smolpack.machine.setup import (
    Grants,
    Setup,
    check_recordable,
    common_start,
    config_size,
    without_labels,
)
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.network.addresses import parse_cidr
from smolpack.network.host import check_ports_are_free
from smolpack.network.policy import Policy
from smolpack.smolfile.settings import Network, overlay_settings
from smolpack.smolfile.syntax import parse_ports
from smolpack.support import report

Rule = TypeVar("Rule")


class Removals(NamedTuple):
    """The rules and grants that an update removes."""

    hosts: tuple[str, ...]
    cidrs: tuple[str, ...]
    loopback_ports: tuple[int, ...]
    volumes: tuple[str, ...]  # by guest path
    ports: tuple[str, ...]
    secrets: tuple[str, ...]
    discard_edits: bool = False
    labels: tuple[str, ...] = ()  # by key
    credentials: tuple[str, ...] = ()
    proxy: bool = False
    ca: bool = False


class Update:
    """One change to a machine. It is checked first, and then committed in one transaction."""

    def __init__(self, machine: NamedMachine, choices: Choices, removals: Removals) -> None:
        self._machine, self._stored = machine, machine.stored
        self._choices, self._removals = choices, removals

    def apply(self) -> None:
        self._drop_staged_copies(self._stored.bundle().config)
        values = self._prepare_running() if self._machine.is_running() else None
        self._stored.change(lambda record: self._edit(record, self._stored.bundle().config))
        self._finish(values)

    def apply_with_new_disks(
        self,
        base: Admitted | None,
        workspace: Admitted | None,
        combine: Callable[[OpenedBundle], Admitted],
    ) -> None:
        """Also replace the disks with what `combine` makes of a checkpoint of the machine.

        The caller must block `gc`.
        """
        from smolpack.machine.checkpoint.rollback import replace_disks  # slow to import

        config = (base.bundle if base else self._stored.bundle()).config
        with report.quietly():  # a dry run, before the machine is stopped
            setup = self._edit(self._stored.record(), config).setup
        for each in filter(None, (base, workspace)):
            each.bundle.pull()
        self._drop_staged_copies(config)

        def choose(saved: OpenedBundle | None) -> Admitted:
            assert saved is not None
            return combine(saved)

        replace_disks(self._machine, "before a change of bundle", choose, setup, edit=self._edit)
        self._finish()

    def _prepare_running(self) -> HostValues:
        """Check the new ports, and read the values of the network grants that this update names."""
        record, choices = self._stored.record(), self._choices
        with report.quietly():
            old, new = (
                record.setup.grants,
                self._edit(record, self._stored.bundle().config).setup.grants,
            )
        published = list(map(parse_ports, self._stored.status().ports or old.ports))
        ours = {(port, each.protocol) for each in published for port in each.host}
        added = [parse_ports(each) for each in new.ports if each not in old.ports]
        check_ports_are_free(
            [each for each in added if ours.isdisjoint((port, each.protocol) for port in each.host)]
        )
        given = overlay_settings(choices.local, choices.flags.settings).requests
        named = {each.secret_name for each in given.credentials} | {e.name for e in given.secrets}
        return read_host_values(
            self._stored.library,
            Grants(
                new.volumes,
                credentials=tuple(each for each in new.credentials if each.secret_name in named),
                proxy=choices.flags.proxy,
                ca=choices.flags.ca,
            ),
        )

    def _drop_staged_copies(self, config: Config) -> None:
        """Delete the copy of each staged volume that the update removes or replaces."""
        record, name = self._stored.record(), self._stored.name
        staged = [each for each in record.setup.grants.volumes if each.staged]
        if not staged:
            return
        from smolpack.machine.sync.staged import discard_copies, refuse_unsynced  # slow to import

        with report.quietly():
            kept = self._edit(record, config).setup.grants.volumes
        if not (dropped := [each for each in staged if each not in kept]):
            return
        if self._machine.is_running():
            raise Error(
                f"{name} is running, and could still edit its copy of {dropped[0].guest}",
                f"Run `smolpack stop {name}` before you remove or replace a staged volume.",
            )
        with self._stored.library.in_use():
            if not self._removals.discard_edits:
                refuse_unsynced(self._machine, dropped, "--discard-edits")
            discard_copies(self._machine, dropped)

    def _edit(self, record: Record, config: Config) -> Record:
        old, choices = record.setup, self._choices
        setup = choices.apply(_apply_removals(old, self._removals, config), config)
        for volume in set(setup.grants.volumes).difference(old.grants.volumes):
            check_volume_path(volume)
        for credential in setup.grants.credentials:
            check_unshared(credential, setup.grants.volumes)
        if config_size(config, setup) > config_size(config, old):  # so that it can always shrink
            check_recordable(config, setup)
        flags = choices.flags.settings
        asked = {"workspace": flags.storage, "delta": flags.overlay}
        for name, chain in record.disks.items():
            if asked[name] and wanted_size(name, setup.settings) < chain.size:
                raise UsageError(f"the {name} is {chain.size // GIB} GiB, and a disk cannot shrink")
        if choices.file:
            report.note(
                "removing a key from the Smolfile does not revoke it; use the --remove-* flags"
            )
        _note_surprises(old.settings.network, setup.settings.network, self._removals)
        return _with_init(replace(record, setup=setup), choices.local.init, config)

    def _finish(self, values: HostValues | None = None) -> None:
        self._choices.commit()
        record = self._stored.record()
        record_exposure(self._stored.library, record.setup.grants.volumes)
        self._machine.reload(values)
        if self._choices.flags.docker_socket or self._choices.local.requests.docker_socket:
            self._note_docker_socket(record)
        if self._choices.local.init and not record.initialised and self._machine.is_running():
            report.note(f"the new init steps will run when {self._stored.name} next starts")

    def _note_docker_socket(self, record: Record) -> None:
        if record.setup.grants.docker_socket:
            note_address(path := socket_path(self._stored.folder))
            if self._machine.is_running() and not path.exists():  # an older release started it
                report.note(f"the Docker socket will open when {self._stored.name} next starts")


def replace_network(machine: NamedMachine, network: Network | None) -> None:
    def edit(record: Record) -> Record:
        settings = replace(record.setup.settings, network=network)
        return replace(record, setup=replace(record.setup, settings=settings))

    machine.stored.change(edit)
    machine.reload()


def _with_init(record: Record, steps: tuple[str, ...], config: Config) -> Record:
    """Make the next start run the `steps` that have not run yet."""
    if not steps:
        return record
    histories = (record.init_ran, config.init_ran, config.init_ran + record.init_ran)
    # Keep the whole history, so that a step that is removed and put back does not run again.
    done = max(histories, key=lambda each: len(common_start(steps, each)))
    return replace(record, init_ran=done, initialised=common_start(steps, done) == steps)


def _note_surprises(before: Network | None, after: Network | None, removals: Removals) -> None:
    if after is None:
        return
    was_open = before is not None and before.is_open
    if after.is_open != was_open:
        reach = "any public address" if after.is_open else "only the addresses that are listed"
        report.note(f"the machine may now reach {reach}")
    for name in removals.hosts:
        host, _, port = _plain_name(name).partition(":")
        if Policy(after).name_refusal(host, int(port) if port else None) is None:
            report.note(f"another rule still allows {name}")
    for cidr in map(parse_cidr, removals.cidrs):
        others = (*(after.allow_cidrs or ()), *after.allow_private)
        if any(cidr.overlaps(parse_cidr(each)) for each in others):
            report.note(f"another rule still allows some of {cidr}")


def _apply_removals(setup: Setup, removals: Removals, config: Config) -> Setup:
    _keep_test("label", removals.labels, setup.over(config.settings).labels_by_key)
    settings = replace(setup.settings, network=_without_rules(setup.settings.network, removals))
    if removals.credentials:
        asked = (
            each for each in settings.requests.credentials if each.name not in removals.credentials
        )
        settings = replace(settings, requests=replace(settings.requests, credentials=tuple(asked)))
    return replace(
        setup,
        settings=without_labels(settings, removals.labels),
        grants=_without_grants(setup.grants, removals),
        removed_labels=tuple(dict.fromkeys(setup.removed_labels + removals.labels)),
    )


def _without_rules(network: Network | None, removals: Removals) -> Network | None:
    """Remove the rules. An allow list that becomes empty is kept, so it allows nothing."""
    hosts, cidrs = removals.hosts, removals.cidrs
    if not hosts and not cidrs:
        return network
    old = network or Network()
    names, patterns, ranges = old.allow_hosts, old.allow_host_patterns, old.allow_cidrs
    name_stays = _keep_test("allowed host", hosts, (names or ()) + (patterns or ()), _plain_name)
    range_stays = _keep_test("allowed range", cidrs, (ranges or ()) + old.allow_private, parse_cidr)
    return replace(
        old,
        allow_hosts=names and tuple(filter(name_stays, names)),
        allow_host_patterns=patterns and tuple(filter(name_stays, patterns)),
        allow_cidrs=ranges and tuple(filter(range_stays, ranges)),
        allow_private=tuple(filter(range_stays, old.allow_private)),
    )


def _without_grants(grants: Grants, removals: Removals) -> Grants:
    _, _, loopback, paths, ports, names, *_ = removals
    volume_stays = _keep_test("volume at", paths, (each.guest for each in grants.volumes))
    secret_stays = _keep_test("secret", names, (each.name for each in grants.secrets))
    loopback_stays = _keep_test("loopback port", loopback, grants.loopback_ports)
    port_stays = _keep_test("port", ports, grants.ports, parse_ports)
    bound_stays = _keep_test(
        "credential", removals.credentials, (e.name for e in grants.credentials)
    )
    for what, is_removed, held in (
        ("proxy", removals.proxy, grants.proxy),
        ("CA", removals.ca, grants.ca),
    ):
        if is_removed and not held:
            raise NotFoundError(f"the machine has no {what}")
    if removals.proxy:
        grants = replace(grants, proxy=None, no_proxy="")
    return replace(
        grants,
        ca=None if removals.ca else grants.ca,
        credentials=tuple(each for each in grants.credentials if bound_stays(each.name)),
        volumes=tuple(each for each in grants.volumes if volume_stays(each.guest)),
        secrets=tuple(each for each in grants.secrets if secret_stays(each.name)),
        loopback_ports=tuple(filter(loopback_stays, grants.loopback_ports)),
        ports=tuple(filter(port_stays, grants.ports)),
    )


def _keep_test(
    what: str, gone: Sequence[Rule], held: Iterable[Rule], key: Callable[[Rule], object] = str
) -> Callable[[Rule], bool]:
    """Return a predicate that is true for the rules to keep. Rules are compared by `key`.

    Removing a rule that the machine does not have is an error, because the user would wrongly
    believe that access had been revoked.
    """
    present, unwanted = set(map(key, held)), set(map(key, gone))
    for rule in gone:
        if key(rule) not in present:
            raise NotFoundError(
                f"the machine has no {what} {rule}",
                "Run `smolpack ps --json` to see its rules and grants.",
            )
    return lambda rule: key(rule) not in unwanted


def _plain_name(name: str) -> str:
    return name.lower().rstrip(".").replace(".:", ":")
