"""Combines a bundle's settings, a local Smolfile and the flags into a machine's setup."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.format.config import Config
from smolpack.launcher.vm_config import Accel
from smolpack.library.library import Library
from smolpack.machine.credentials import check_reachable, completed, without_values
from smolpack.machine.grants import grant, note_withheld, refuse_buckets, without_private
from smolpack.machine.host_paths import is_within
from smolpack.machine.host_values import (
    check_host_values,
    credential_secrets,
    no_proxy,
    note_withheld_secrets,
)
from smolpack.machine.setup import Grants, Setup
from smolpack.smolfile.settings import Network, Requests, Settings, overlay_settings
from smolpack.support import report

if TYPE_CHECKING:
    from smolpack.smolfile.resolve import Smolfile


class Flags(NamedTuple):
    """A command's machine flags, after validation."""

    settings: Settings = Settings()
    allow_hosts: tuple[str, ...] = ()
    allow_cidrs: tuple[str, ...] = ()
    allow_loopback: tuple[int, ...] = ()
    net: bool | None = None
    ssh_agent: bool | None = None
    accel: Accel | None = None
    grant: bool = False
    docker_socket: bool | None = None
    proxy: str | None = None
    ca: str | None = None
    check_sni: bool | None = None


class Choices:
    """Applies a Smolfile and flags to a machine's setup.

    The constructor validates them, so that mistakes are reported before any slow work. Nothing is
    stored until `commit`, so a command that is refused grants nothing.
    """

    def __init__(
        self,
        library: Library,
        file: "Smolfile | None",
        flags: Flags,
        *,
        dev: bool = True,
    ) -> None:
        self._library, self.file, self.flags = library, file, flags
        self.local = file.settings(dev=dev) if file else Settings()
        self._approvals = None
        if file:
            from smolpack.machine.approvals import Approvals

            self._approvals = Approvals(library, file, grant=flags.grant)
        elif flags.grant:
            report.note(
                "--grant applies only to a local Smolfile; use flags to grant a bundle's requests"
            )

    def commit(self) -> None:
        """Store the Smolfile's approvals."""
        if self._approvals:
            self._approvals.save()

    def for_build(self) -> Setup:
        """Return the setup in which a build runs its `init` steps."""
        return self._apply(Setup(), None, is_build=True)[0]

    def for_new(self, config: Config) -> Setup:
        """Return the setup of a new machine, and print a note for each request not granted."""
        refuse_buckets(overlay_settings(self.local, self.flags.settings).requests)
        asked = overlay_settings(config.settings, self.local)
        start = Setup(Settings(network=without_private(config.settings.network)))
        setup, withheld = self._apply(start, config)
        note_withheld(_without_secrets(asked, withheld), setup.settings.network, setup.grants)
        if setup.settings.init == config.init_ran:
            return replace(setup, settings=replace(setup.settings, init=()))
        return setup

    def apply(self, setup: Setup, config: Config | None) -> Setup:
        """Return `setup` with these choices applied. `config` is the bundle's, if it is known."""
        refuse_buckets(overlay_settings(self.local, self.flags.settings).requests)
        return self._apply(setup, config)[0]

    def _apply(
        self, setup: Setup, config: Config | None, *, is_build: bool = False
    ) -> tuple[Setup, set[str]]:
        """Return the new setup, and the names of the secrets that are withheld."""
        lower, flags = config.settings if config else Settings(), self.flags
        grants, bound = self._with_approved(setup.grants), flags.settings.requests.credentials
        bound = tuple(completed(e, grants.credentials, lower.requests.credentials) for e in bound)
        grants = self._grants(grants, replace(flags.settings.requests, credentials=bound))
        added = [each for each in grants.credentials if each not in setup.grants.credentials]
        network = self._network(setup.settings.network, lower)
        is_offline = flags.net is False or bool(self.file and self.file.refuses_network)
        if added and network is None and not (is_offline or is_build or bound):
            hosts = (host for each in added for host in each.hosts)  # the Smolfile asks for no more
            network = Network(allow_host_patterns=tuple(dict.fromkeys(hosts)))
        check_reachable(added, network)
        # A checkpoint repeats the requests, so it must not learn a credential's source.
        bare = tuple(replace(each, source=None) for each in bound)
        given = replace(flags.settings, requests=replace(flags.settings.requests, credentials=bare))
        settings = overlay_settings(overlay_settings(setup.settings, self.local), given)
        settings = without_values(replace(settings, network=network), grants, given)
        withheld = {each.name for each in grants.secrets + lower.requests.secrets}
        if withheld:
            withheld &= credential_secrets(config, self.file.text if self.file else None)
            note_withheld_secrets(withheld & {each.name for each in grants.secrets})
        if withheld:
            kept = tuple(each for each in grants.secrets if each.name not in withheld)
            grants, settings = replace(grants, secrets=kept), _without_secrets(settings, withheld)
        accel = flags.accel or setup.accel
        return replace(setup, settings=settings, grants=grants, accel=accel), withheld

    def _with_approved(self, grants: Grants) -> Grants:
        if not self._approvals:
            return grants
        approved = self._approvals.requests(self.local.requests)
        asked, allowed, flagged = (
            {each.name for each in requests.credentials}
            for requests in (self.local.requests, approved, self.flags.settings.requests)
        )
        # The flag would grant it without the limits that the file used to have.
        if names := (asked - allowed) & flagged:
            raise UsageError(
                f"the Smolfile's request for the credential {min(names)} has changed",
                "Check it, and pass --grant to allow this.",
            )
        return grant(self._library, grants, approved)

    def _grants(self, grants: Grants, given: Requests) -> Grants:
        flags = self.flags
        grants = grant(self._library, grants, given)
        loopback = tuple(dict.fromkeys(grants.loopback_ports + flags.allow_loopback))
        grants = replace(grants, loopback_ports=() if flags.net is False else loopback)
        if flags.ssh_agent is False:
            grants = replace(grants, ssh_agent=False)
        if flags.docker_socket is False:
            grants = replace(grants, docker_socket=False)
        if flags.proxy:
            grants = replace(grants, proxy=flags.proxy, no_proxy=no_proxy())
        if flags.ca:
            check_host_values(self._library, Grants(grants.volumes, ca=flags.ca))
            grants = replace(grants, ca=flags.ca)
        home = str(self._library.home.resolve())
        if any(is_within(home, each.host) and not each.read_only for each in grants.volumes):
            report.note(
                "a writable volume contains SMOLPACK_HOME, so the guest can change its grants"
            )
        return grants

    def _network(self, network: Network | None, lower: Settings) -> Network | None:
        if self.file and self._approvals and (self.local.network or self.file.refuses_network):
            private = self._approvals.private_ranges(self.local)
            network = without_private(self.local.network, private)
        asked = self.local.network or lower.network or Network()
        return self._with_check(self._with_rules(network, asked.allow_private))

    def _with_check(self, network: Network | None) -> Network | None:
        wanted = self.flags.check_sni
        lists = (network.allow_hosts, network.allow_host_patterns) if network else (None, None)
        if wanted and lists == (None, None):
            raise UsageError("--check-sni needs a list of names to check", "Add --allow-host.")
        return network if network is None or wanted is None else replace(network, check_sni=wanted)

    def _with_rules(self, network: Network | None, private: Sequence[str]) -> Network | None:
        """Add the flags' network rules to `network`.

        A range listed in `private` goes into `allow_private`, which does not restrict other traffic
        as `allow_cidrs` would.
        """
        wanted, hosts, cidrs = self.flags.net, self.flags.allow_hosts, self.flags.allow_cidrs
        if wanted is False or not (wanted or network or hosts or cidrs):
            return None
        network, private = (network, private) if network else (Network(), ())
        patterns = tuple(each for each in hosts if each.startswith("*"))
        added: dict[str, Any] = {
            "allow_hosts": tuple(each for each in hosts if each not in patterns),
            "allow_host_patterns": patterns,
            "allow_cidrs": tuple(each for each in cidrs if each not in private),
            "allow_private": tuple(each for each in cidrs if each in private),
        }
        lists = {
            key: tuple(dict.fromkeys((getattr(network, key) or ()) + rules))
            for key, rules in added.items()
            if rules
        }
        return replace(network, **lists)


def _without_secrets(settings: Settings, names: set[str]) -> Settings:
    kept = tuple(each for each in settings.requests.secrets if each.name not in names)
    return replace(settings, requests=replace(settings.requests, secrets=kept))
