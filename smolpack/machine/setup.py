"""The settings and grants that a user has chosen for a machine, on top of its bundle's."""

import json
from collections.abc import Collection, Iterator

import msgspec
from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.format.config import Config
from smolpack.launcher.vm_config import Accel
from smolpack.limits import KIB, MAX_CONFIG, MAX_LABELS
from smolpack.smolfile.credentials import Credential, Secret
from smolpack.smolfile.settings import DECLARED, Settings, overlay_settings
from smolpack.smolfile.values import Texts, Value
from smolpack.support.text import format_size

DEFAULT_HOST_NAME = "smolpack"

_CHECKPOINT_ROOM = 8 * KIB  # reserved in a config for a checkpoint's own parts and lineage


class Mount(Value, frozen=True, omit_defaults=False):
    """A host folder or file that is shared with a machine as a volume.

    Attributes:
        host: The absolute path on the host, with symlinks resolved.
        guest: The path at which the guest mounts it.
        read_only: Whether the guest is prevented from writing to the host's files. This is true
            for a staged volume.
        staged: Whether the guest has a private, writable copy, whose changes `sync` applies.
        use_9p: Whether QEMU serves it with 9p, instead of smolpack's own file server.
        uid: The owner of its files in the guest, or None for the machine's user.
        gid: The group of its files in the guest, or None for the default.
    """

    host: str
    guest: str
    read_only: bool = False
    staged: bool = False
    use_9p: bool = False
    uid: int | None = None
    gid: int | None = None


class Grants(Value, frozen=True, omit_defaults=False):
    """What a machine may use on the host. Grants come from the user, and never from a bundle.

    Attributes:
        volumes: The shared folders.
        ports: The published ports.
        loopback_ports: The ports of the host's loopback address that the guest may reach.
        secrets: The secrets that are passed in.
        ssh_agent: Whether the guest may use the host's SSH agent.
        docker_socket: Whether a Unix socket on the host leads to the guest's Docker daemon.
        credentials: The credentials that are added to its HTTPS requests.
        proxy: The HTTP proxy that its connections go through, as a URL or a source for one.
        no_proxy: The value of NO_PROXY when the proxy was granted, for a start that has none.
        ca: The path of a file of CA certificates that the guest trusts.
    """

    volumes: tuple[Mount, ...] = ()
    ports: Texts = ()
    loopback_ports: tuple[int, ...] = ()
    secrets: tuple[Secret, ...] = ()
    ssh_agent: bool = False
    docker_socket: bool = False
    credentials: tuple[Credential, ...] = ()
    proxy: str | None = None
    no_proxy: str = ""
    ca: str | None = None


class Setup(Value, frozen=True):
    # `settings.network` is the whole policy, since a bundle may request ungranted ranges.
    settings: Settings = Settings()
    grants: Grants = Grants()
    accel: Accel = "auto"
    removed_labels: Texts = ()  # by key; the bundle may still have them

    def over(self, lower: Settings) -> Settings:
        lower = without_labels(lower, self.removed_labels)
        return replace(overlay_settings(lower, self.settings), network=self.settings.network)

    def fixed_changes(self, new: "Setup", lower: Settings, *, has_nic: bool) -> Iterator[str]:
        """Yield the changes in `new` that a machine started with this setup must restart for."""
        before, after = self.over(lower), new.over(lower)
        keys = (name for name, setting in DECLARED.items() if setting.needs_restart)
        yield from (key for key in keys if getattr(before, key) != getattr(after, key))
        for key in ("volumes", "secrets"):
            if getattr(self.grants, key) != getattr(new.grants, key):
                yield key
        if new.grants.ssh_agent > self.grants.ssh_agent:
            yield "the SSH agent"
        if self.accel != new.accel:
            yield "accel"
        udp = tuple(each for each in new.grants.ports if each.endswith("/udp"))
        if not has_nic and replace(new, grants=replace(new.grants, ports=udp)).needs_nic:
            yield "the network, since it has no device for one"

    @property
    def needs_nic(self) -> bool:
        grants = self.grants
        return self.settings.network is not None or bool(grants.ports or grants.loopback_ports)


def without_labels(settings: Settings, keys: Collection[str]) -> Settings:
    kept = tuple(each for each in settings.labels if each.partition("=")[0] not in keys)
    return replace(settings, labels=kept)


def common_start(steps: tuple[str, ...], done: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `init` steps that need not run again."""
    return max(
        (steps[:count] for count in range(len(steps) + 1) if steps[:count] == done[:count]), key=len
    )


def config_size(config: Config, setup: Setup, message: str = "") -> int:
    """Return an upper bound on the size of the config in a checkpoint of this machine."""
    settings = setup.over(config.settings)
    values = msgspec.to_builtins([replace(config, settings=settings), message])
    text = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode(errors="replace")) + _CHECKPOINT_ROOM


def check_labels(settings: Settings) -> None:
    if sum(len(each.encode(errors="replace")) for each in settings.labels) > MAX_LABELS:
        raise UsageError(
            f"the labels take more than {format_size(MAX_LABELS)}", "Put long values in files."
        )


def check_recordable(config: Config, setup: Setup, message: str = "") -> None:
    """Reject a setup that would make every later checkpoint, rollback and handoff fail."""
    check_labels(setup.over(config.settings))
    if (size := config_size(config, setup, message)) > MAX_CONFIG:
        what = "the machine's settings and the message" if message else "the machine's settings"
        raise UsageError(
            f"{what} take {format_size(size)}, but a checkpoint can record only "
            f"{format_size(MAX_CONFIG)}",
            "Put large values in files, not in variables or arguments.",
        )
