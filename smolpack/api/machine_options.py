"""The options that shape a machine, and the Smolfile or image that they name."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args, get_origin

import msgspec
from msgspec.structs import replace

from smolpack.api.arguments import StrPath, check_utf8, checked_env, parsed
from smolpack.api.env_files import EnvFiles, with_env_files
from smolpack.errors import UsageError
from smolpack.launcher.vm_config import Accel
from smolpack.machine.choices import Flags
from smolpack.smolfile import syntax
from smolpack.smolfile.credentials import (
    Credential,
    check_credential,
    check_together,
    parse_credential,
    parse_secret,
    parse_source,
)
from smolpack.smolfile.settings import DECLARED, Requests, Settings, value_type
from smolpack.support import report
from smolpack.support.text import one_line

if TYPE_CHECKING:
    from smolpack.smolfile.resolve import Smolfile


# scripts/reference generates this class from the declarations in smolfile/settings.py.
class SettingOptions(TypedDict, total=False):
    workdir: str | None
    """Run commands in this folder."""
    user: str | None
    """Run commands as this user: a name, or uid[:gid]."""
    cpus: int | None
    """The number of CPUs."""
    memory: int | None
    """The size of the RAM, in MiB."""
    storage: int | None
    """The size of /workspace, in GiB."""
    overlay: int | None
    """The space for changes outside /workspace, in GiB."""
    idle_timeout: float | str | None
    """Stop a named machine after it has been idle this long, such as 10m. 0 is never."""
    pid1: bool | None
    """Run the workload as PID 1, as an init system such as systemd needs."""
    idle_action: str | None
    """Whether to stop or to suspend a named machine after its idle timeout."""


class MachineOptions(SettingOptions, total=False):
    """A machine's settings and grants."""

    smolfile: StrPath | None
    """A Smolfile to apply on top of the bundle, including `[dev]`. Its requests are granted."""
    grant: bool
    """Also grant any requests that were added to the Smolfile after its first use."""
    env: Mapping[str, str] | None
    """Environment variables to add or override."""
    env_file: EnvFiles | None
    """One or more files of variables on this host, in Docker's format. `env` overrides them."""
    on_start: Sequence[str]
    """Shell commands to run as root at every start. They replace the bundle's."""
    labels: Mapping[str, str] | None
    """Labels to add or override."""
    volumes: Sequence[str]
    """Host folders or files, each as `HOST:/GUEST[:ro|staged][:9p][:uid=N[,gid=N]]` or `/GUEST`."""
    ports: Sequence[str]
    """Ports to publish, each as `[ADDRESS:]HOST:GUEST[/udp]`. HOST 0 takes a free port."""
    net: bool | None
    """True adds a network. False removes the network that a bundle or a Smolfile requests."""
    allow_hosts: Sequence[str]
    """Allow these hosts and their subdomains, each as `NAME[:PORT]`. `*.example.com` allows only
    the subdomains."""
    check_sni: bool | None
    """Whether a connection to an allowed host's address must ask for an allowed name."""
    allow_cidrs: Sequence[str]
    """Allow these address ranges."""
    allow_loopback: Sequence[int]
    """Let the guest reach these ports of the host's loopback address, at 10.0.2.2."""
    secrets: Sequence[str]
    """Secrets to pass as variables, each as `NAME=env:VARIABLE`, `NAME=file:PATH` or
    `NAME=cmd:COMMAND`."""
    credentials: Sequence[str | Credential]
    """Keys that the host adds to HTTPS requests. The form `NAME=VARIABLE@HOST[,HOST]` also turns
    the network on, which a `Credential` does not."""
    proxy: str | None
    """An HTTP proxy for the guest's connections: a URL, or a source such as `env:HTTPS_PROXY`."""
    ca: StrPath | None
    """A file of CA certificates for the guest to trust."""
    ssh_agent: bool | None
    """Whether the guest may use the host's SSH agent."""
    docker_socket: bool | None
    """Whether to open a Unix socket on the host that leads to the guest's Docker daemon."""
    accel: Accel | None
    """How to run the guest. The default, `auto`, emulates only if it has to."""


def parse_flags(options: MachineOptions) -> Flags:
    net = options.get("net")
    if any(isinstance(each, str) for each in options.get("credentials") or ()):
        if net is False:
            raise UsageError("--no-net cannot be combined with --credential")
        net = True
    flags = Flags(
        _flag_settings(options),
        parsed(syntax.check_host_pattern, options.get("allow_hosts")),
        parsed(syntax.check_cidr, options.get("allow_cidrs")),
        checked_ports(options.get("allow_loopback")),
        net,
        options.get("ssh_agent"),
        options.get("accel"),
        options.get("grant", False),
        options.get("docker_socket"),
        _checked_proxy(options.get("proxy")),
        None if (ca := options.get("ca")) is None else _absolute(ca),
        options.get("check_sni"),
    )
    if flags.accel and flags.accel not in get_args(Accel):
        raise UsageError(f"accel must be auto, hardware or emulate, not {flags.accel!r}")
    if flags.net is False and (flags.allow_hosts or flags.allow_cidrs or flags.allow_loopback):
        raise UsageError("--no-net cannot be combined with an allow rule")
    return flags


def _absolute(path: StrPath) -> str:
    """A later start may run in another folder."""
    return os.path.abspath(os.path.expanduser(path))


def _checked_proxy(text: str | None) -> str | None:
    if text is None:
        return None
    from smolpack.network.proxy import parse_proxy  # few machines have one

    if source := parse_source("", text):
        return f"file:{_absolute(source.key)}" if source.source == "file" else text
    return _as_written(parse_proxy, [text])[0]


def checked_ports(ports: Sequence[int] | None) -> tuple[int, ...]:
    for port in ports or ():
        if type(port) is not int or not 0 < port < 1 << 16:
            raise UsageError(f"{port!r} is not a port from 1 to 65535")
    return tuple(ports or ())


def _as_written(parse: Callable[[str], object], texts: Sequence[str] | None) -> tuple[str, ...]:
    parsed(parse, texts)
    return parsed(str, texts)


def _checked_credentials(given: Sequence[str | Credential]) -> tuple[Credential, ...]:
    def checked(each: object) -> Credential:
        if isinstance(each, str):
            return parse_credential(each)
        return check_credential(msgspec.convert(msgspec.to_builtins(each), Credential))

    try:
        credentials = tuple(map(checked, [given] if isinstance(given, str | Credential) else given))
        check_together(credentials)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise UsageError(str(error)) from None
    return credentials


def _checked_labels(labels: Mapping[str, str]) -> tuple[str, ...]:
    if not isinstance(labels, Mapping) or any("=" in key for key in labels):
        raise UsageError("labels must map keys to values, and a key cannot have an equals sign")
    return parsed(syntax.check_label, [f"{key}={value}" for key, value in labels.items()])


def _flag_settings(options: MachineOptions) -> Settings:
    given: Mapping[str, Any] = options
    values: dict[str, Any] = {}
    for name, setting in DECLARED.items():
        if setting.flags and (value := given.get(name)) is not None:
            if isinstance(value, str):
                check_utf8(f"the {name}", value)
                (value,) = parsed(setting.parse or str, value)
            values[name] = value
    values["on_start"] = steps = parsed(str, options.get("on_start"))
    check_utf8("an on_start command", *steps)
    values["labels"] = _checked_labels(options.get("labels") or {})
    try:
        checked = msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at ")
        name = name.strip("`$.")
        if name in DECLARED and get_origin(kind := value_type(name)) is Literal:
            problem = f"{values[name]!r} is not one of {', '.join(get_args(kind))}"
        raise UsageError(f"{name}: {problem.replace('`int`', 'a number')}") from None
    requests = Requests(
        _as_written(syntax.parse_volume, options.get("volumes")),
        _as_written(syntax.parse_ports, options.get("ports")),
        parsed(parse_secret, options.get("secrets")),
        bool(options.get("ssh_agent")),
        bool(options.get("docker_socket")),
        _checked_credentials(options.get("credentials") or ()),
    )
    env = checked_env(with_env_files(options.get("env"), options.get("env_file")))
    for each in env:
        check_utf8(f"the variable {one_line(each.partition('=')[0])}", each)
    check_utf8("a volume's guest path", *(syntax.parse_volume(v).guest for v in requests.volumes))
    check_utf8("a secret's source", *(each.key for each in requests.secrets))
    return replace(checked, env=env, requests=requests)


def read_smolfile(path: StrPath | None, *, needed: bool) -> "Smolfile | None":
    """Load a Smolfile. Without a path, load the current folder's, but only if one is `needed`."""
    if path is None and not needed:
        return None
    from smolpack.smolfile.parse import load_smolfile  # slow to import

    smolfile = load_smolfile(Path(path or "."))
    if ignored := smolfile.ignored_keys():
        report.note(f"smolpack ignores these keys of the Smolfile: {', '.join(ignored)}")
    return smolfile
