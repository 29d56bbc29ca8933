"""Combines a bundle's settings, a local Smolfile and the flags into a machine's setup."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from smolpack.format.config import Config
from smolpack.launcher.vm_config import Accel
from smolpack.library.library import Library
from smolpack.machine.credentials import withheld_secrets
from smolpack.machine.grants import grant, note_withheld, refuse_buckets, without_private
from smolpack.machine.host_paths import is_within
from smolpack.machine.setup import Setup
from smolpack.smolfile.settings import Network, Settings, overlay_settings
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
        return self._apply(Setup(), None)[0]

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

    def _apply(self, setup: Setup, config: Config | None) -> tuple[Setup, set[str]]:
        """Return the new setup, and the names of the secrets that are withheld."""
        lower = config.settings if config else Settings()
        flags, grants, network = self.flags, setup.grants, setup.settings.network
        if self.file and self._approvals:
            grants = grant(self._library, grants, self._approvals.requests(self.local.requests))
            if self.local.network or self.file.refuses_network:
                private = self._approvals.private_ranges(self.local)
                network = without_private(self.local.network, private)
        grants = grant(self._library, grants, self.flags.settings.requests)
        loopback = tuple(dict.fromkeys(grants.loopback_ports + flags.allow_loopback))
        grants = replace(grants, loopback_ports=() if flags.net is False else loopback)
        if flags.ssh_agent is False:
            grants = replace(grants, ssh_agent=False)
        if flags.docker_socket is False:
            grants = replace(grants, docker_socket=False)
        home = str(self._library.home.resolve())
        if any(is_within(home, each.host) and not each.read_only for each in grants.volumes):
            report.note(
                "a writable volume contains SMOLPACK_HOME, so the guest can change its grants"
            )
        settings = overlay_settings(
            overlay_settings(setup.settings, self.local), self.flags.settings
        )
        asked = self.local.network or lower.network or Network()
        settings = replace(settings, network=self._with_rules(network, asked.allow_private))
        withheld = withheld_secrets(
            {each.name for each in grants.secrets + lower.requests.secrets},
            [config.smolfile if config else None, self.file.text if self.file else None],
        )
        if withheld:
            kept = tuple(each for each in grants.secrets if each.name not in withheld)
            grants, settings = replace(grants, secrets=kept), _without_secrets(settings, withheld)
        accel = flags.accel or setup.accel
        return replace(setup, settings=settings, grants=grants, accel=accel), withheld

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
