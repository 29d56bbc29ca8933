"""A machine's settings. Each is declared here once, with its Smolfile key and its flags."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from msgspec import Meta
from msgspec.structs import asdict, replace

from smolpack.limits import MAX_DISK_GIB
from smolpack.smolfile.credentials import Credential, Secret
from smolpack.smolfile.syntax import (
    check_absolute,
    check_assignment,
    check_label,
    check_user,
    parse_signal,
)
from smolpack.smolfile.values import Text, Texts, Value
from smolpack.support.text import parse_duration

DEFAULT_STORAGE_GIB = 20
DEFAULT_OVERLAY_GIB = 10

_DEFAULT_STOP_TIMEOUT = 10
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SIGTERM = 15

Assignment = Annotated[str, Meta(pattern=r"^[^\x00=]+=[^\x00]*\Z")]
Cpus = Annotated[int, Meta(ge=1, le=255)]
Mebibytes = Annotated[int, Meta(ge=64, le=(1 << 32) - 1)]
Gibibytes = Annotated[int, Meta(ge=1, le=MAX_DISK_GIB)]
Count = Annotated[int, Meta(ge=0, le=(1 << 32) - 1)]
StopTimeout = Annotated[int, Meta(ge=0, le=300)]
SignalNumber = Annotated[int, Meta(ge=1, le=64)]
Seconds = Annotated[float, Meta(ge=0)]
RestartPolicy = Literal["never", "always", "on-failure", "unless-stopped"]
IdleAction = Literal["stop", "suspend"]


class Network(Value, frozen=True):
    """A machine's network rules.

    The first three fields are the allow lists. If all of them are None, the guest can reach any
    public address. Otherwise, it can reach only what they list.

    Attributes:
        allow_hosts: Allowed hosts, including their subdomains. Each may end in `:PORT`.
        allow_host_patterns: Allowed exact names, or patterns such as `*.example.com`. Each may end
            in `:PORT`.
        allow_cidrs: Allowed address ranges.
        deny_cidrs: Address ranges that are denied even if another rule allows them.
        allow_udp: Allowed UDP destinations, each as `CIDR[:PORT[-END]]`.
        allow_private: Allowed private address ranges.
        block_private: Whether to deny all private addresses, even if another rule allows them.
        check_sni: Whether a connection that only a name's rule allows must ask for an allowed name.
    """

    allow_hosts: Texts | None = None
    allow_host_patterns: Texts | None = None
    allow_cidrs: Texts | None = None
    deny_cidrs: Texts = ()
    allow_udp: Texts = ()
    allow_private: Texts = ()
    block_private: bool = False
    check_sni: bool = False

    @property
    def is_open(self) -> bool:
        return (self.allow_hosts, self.allow_host_patterns, self.allow_cidrs) == (None, None, None)

    @property
    def names_ports(self) -> bool:
        """Whether a host's rule is limited to one port."""
        return any(
            ":" in each for each in (self.allow_hosts or ()) + (self.allow_host_patterns or ())
        )


class Requests(Value, frozen=True):
    """The host access that a bundle asks for. A bundle cannot grant this to itself.

    Attributes:
        volumes: The folders to share, in the Smolfile's syntax.
        ports: The ports to publish, in the Smolfile's syntax.
        secrets: The secrets to pass in.
        ssh_agent: Whether it asks for the SSH agent.
        docker_socket: Whether it asks for a socket on the host that leads to its Docker daemon.
        credentials: The credentials to add to its HTTPS requests.
    """

    volumes: Texts = ()
    ports: Texts = ()
    secrets: tuple[Secret, ...] = ()
    ssh_agent: bool = False
    docker_socket: bool = False
    credentials: tuple[Credential, ...] = ()


NO_REQUESTS = Requests()


class Health(Value, frozen=True):
    """The health check of a named machine. None means that the default applies.

    Attributes:
        exec: A command that exits with 0 if the machine is healthy.
        interval: The seconds between checks. The default is 30.
        timeout: The time limit for each check, in seconds. The default is 30.
        startup_grace: The seconds after the workload starts during which failures are ignored. The
            default is 0.
        retries: The number of consecutive failures that make the machine unhealthy. The default is
            3.
        startup_interval: The seconds between checks during `startup_grace`, until one passes. The
            default is `interval`.
    """

    exec: Texts = ()
    interval: Seconds | None = None
    timeout: Seconds | None = None
    startup_grace: Seconds | None = None
    retries: Count | None = None
    startup_interval: Seconds | None = None


class Restart(Value, frozen=True):
    """The restart policy of a named machine.

    Attributes:
        policy: `on-failure` restarts a failed or unhealthy workload, and a crashed VM. `always` and
            `unless-stopped` also restart a workload that succeeded.
        max_retries: The maximum number of restarts since the machine started, or None for no limit.
        max_backoff: The longest delay before a restart, in seconds. None means 60.
    """

    policy: RestartPolicy = "never"
    max_retries: Count | None = None
    max_backoff: Seconds | None = None


class Setting(NamedTuple):
    """Declares how users set a field of `Settings`. The field's type gives its range."""

    key: str | None = None  # in a Smolfile, after its table and a dot; None if keys.py has rules
    parse: Callable[[str], object] | None = None  # checks a text and converts it; raises ValueError
    unit: str = ""
    overridden_in: tuple[Literal["dev", "artifact"], ...] = ()
    flags: tuple[str, ...] = ()  # with these, it is also a Python option
    metavar: str = ""
    help: str = ""
    default: object = None  # for the help
    needs_restart: bool = True  # a running machine cannot take up a change
    exported_to: tuple[Literal["image", "smolvm"], ...] = ()  # other exports note its loss


_EXPORTS: tuple[Literal["image", "smolvm"], ...] = ("image", "smolvm")


class Settings(Value, frozen=True):
    """The settings of a bundle or a machine.

    None means that a setting is not set, so the value from a lower layer or the default applies.

    Attributes:
        entrypoint: The workload's program and its fixed arguments.
        cmd: The rest of the workload's command, which follows `entrypoint`.
        env: Environment variables, each as `NAME=value`.
        workdir: The folder in which commands run.
        user: The user that commands run as, given as a name or `uid[:gid]`.
        cpus: The number of CPUs.
        memory: The size of the RAM, in MiB.
        storage: The size of `/workspace`, in GiB.
        overlay: The space for changes outside `/workspace`, in GiB.
        init: The setup commands that have not run yet.
        on_start: The commands that run at every start.
        idle_timeout: The seconds of idleness after which a named machine stops. 0 means never.
        stop_on_exit: Whether a named machine stops when its workload exits.
        stop_signal: The Linux number of the signal that asks the workload to stop.
        stop_timeout: The seconds that processes have to exit during a stop.
        network: The network rules, or None for no network.
        health: The health check.
        restart: The restart policy.
        requests: The host access that is requested.
        pid1: Whether the workload runs as PID 1, as an init system such as systemd must.
        idle_action: What happens to a named machine after `idle_timeout`. None means `stop`.
        labels: The machine's labels, each as `KEY=value`. They do not change how it runs.
    """

    entrypoint: Annotated[
        Texts | None, Setting("entrypoint", overridden_in=("artifact",), exported_to=_EXPORTS)
    ] = None
    cmd: Annotated[
        Texts | None, Setting("cmd", overridden_in=("artifact",), exported_to=_EXPORTS)
    ] = None
    env: Annotated[
        tuple[Assignment, ...],
        Setting(
            "env",
            check_assignment,
            overridden_in=("dev",),
            needs_restart=False,
            exported_to=_EXPORTS,
        ),
    ] = ()
    workdir: Annotated[
        Text | None,
        Setting(
            "workdir",
            check_absolute,
            overridden_in=("dev",),
            flags=("-w", "--workdir"),
            metavar="DIR",
            help="Run commands in this folder.",
            needs_restart=False,
            exported_to=_EXPORTS,
        ),
    ] = None
    user: Annotated[
        Text | None,
        Setting(
            "user",
            check_user,
            overridden_in=("dev",),
            flags=("-u", "--user"),
            metavar="USER",
            help="Run commands as this user: a name, or uid[:gid].",
            needs_restart=False,
            exported_to=_EXPORTS,
        ),
    ] = None
    cpus: Annotated[
        Cpus | None,
        Setting(
            "cpus",
            overridden_in=("artifact",),
            flags=("--cpus",),
            metavar="N",
            help="The number of CPUs.",
            default="the host's cores, up to 4",
            exported_to=("smolvm",),
        ),
    ] = None
    memory: Annotated[
        Mebibytes | None,
        Setting(
            "memory",
            unit="MiB",
            overridden_in=("artifact",),
            flags=("--memory",),
            metavar="MIB",
            help="The size of the RAM, in MiB.",
            default="half of the host's, up to 8192",
            exported_to=("smolvm",),
        ),
    ] = None
    storage: Annotated[
        Gibibytes | None,
        Setting(
            "storage",
            unit="GiB",
            flags=("--storage",),
            metavar="GIB",
            help="The size of /workspace, in GiB.",
            default=DEFAULT_STORAGE_GIB,
            exported_to=("image",),
        ),
    ] = None
    overlay: Annotated[
        Gibibytes | None,
        Setting(
            "overlay",
            unit="GiB",
            flags=("--overlay",),
            metavar="GIB",
            help="The space for changes outside /workspace, in GiB.",
            default=DEFAULT_OVERLAY_GIB,
            exported_to=("image",),
        ),
    ] = None
    # The steps that have yet to run. `export` and `update` each have their own rule for them.
    init: Annotated[
        Texts, Setting("init", overridden_in=("dev",), needs_restart=False, exported_to=_EXPORTS)
    ] = ()
    on_start: Annotated[Texts, Setting("smolpack.on_start")] = ()
    idle_timeout: Annotated[
        Seconds | None,
        Setting(
            "smolpack.idle_timeout",
            parse_duration,
            flags=("--idle-timeout",),
            metavar="DURATION",
            help="Stop a named machine after it has been idle this long, such as 10m. 0 is never.",
            needs_restart=False,
        ),
    ] = None
    stop_on_exit: Annotated[bool | None, Setting("stop_on_exit", needs_restart=False)] = None
    stop_signal: Annotated[
        SignalNumber | None,
        Setting("stop_signal", parse_signal, needs_restart=False, exported_to=("image",)),
    ] = None
    stop_timeout: Annotated[
        StopTimeout | None, Setting("stop_timeout", unit="seconds", needs_restart=False)
    ] = None
    network: Annotated[Network | None, Setting(needs_restart=False, exported_to=("smolvm",))] = None
    health: Annotated[Health | None, Setting(exported_to=("image",))] = None
    restart: Annotated[Restart | None, Setting(needs_restart=False)] = None
    requests: Annotated[Requests, Setting(needs_restart=False, exported_to=_EXPORTS)] = NO_REQUESTS
    pid1: Annotated[
        bool | None,
        Setting(
            "smolpack.pid1",
            flags=("--pid1/--no-pid1",),
            help="Run the workload as PID 1, as an init system such as systemd needs.",
        ),
    ] = None
    idle_action: Annotated[
        IdleAction | None,
        Setting(
            "smolpack.idle_action",
            flags=("--idle-action",),
            metavar="stop|suspend",
            help="Whether to stop or to suspend a named machine after its idle timeout.",
            default="stop",
            needs_restart=False,
        ),
    ] = None
    labels: Annotated[
        tuple[Assignment, ...],
        Setting("smolpack.labels", check_label, needs_restart=False, exported_to=("image",)),
    ] = ()

    @property
    def signal_to_stop(self) -> int:
        return self.stop_signal or _SIGTERM

    @property
    def time_to_stop(self) -> int:
        return _DEFAULT_STOP_TIMEOUT if self.stop_timeout is None else self.stop_timeout

    @property
    def variables(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.env)

    @property
    def labels_by_key(self) -> dict[str, str]:
        """The labels, as a value for each key."""
        return dict(each.split("=", 1) for each in self.labels)

    @property
    def search_path(self) -> str:
        return self.variables.get("PATH", _DEFAULT_PATH)

    def workload(self, arguments: Sequence[str] = ()) -> tuple[str, ...]:
        """Return the entrypoint and cmd as one command. `arguments` replace the cmd."""
        return (*(self.entrypoint or ()), *(arguments or self.cmd or ()))


DECLARED: dict[str, Setting] = {
    name: get_args(annotation)[-1] for name, annotation in Settings.__annotations__.items()
}


def value_type(name: str) -> Any:
    """Return the type of a setting's value, with its range and without None."""
    whole = get_args(Settings.__annotations__[name])[0]
    return get_args(whole)[0] if type(None) in get_args(whole) else whole


def plain_type(name: str) -> Any:
    kind = value_type(name)
    if get_origin(kind) is Literal:
        return str
    return get_args(kind)[0] if get_origin(kind) is Annotated else kind


def overlay_settings(lower: Settings, upper: Settings) -> Settings:
    """Apply `upper` on top of `lower`, such as a Smolfile on an image, or flags on a bundle."""
    fields = {
        name: getattr(lower if getattr(upper, name) == default else upper, name)
        for name, default in zip(DECLARED, Settings.__struct_defaults__, strict=True)
    }
    # As in Docker: the old arguments were meant for the old program.
    if upper.entrypoint is not None:
        fields["cmd"] = upper.cmd
    if lower.health and upper.health and not upper.health.exec and upper.health != Health():
        timings = {key: value for key, value in asdict(upper.health).items() if key != "exec"}
        given = {key: value for key, value in timings.items() if value is not None}
        fields["health"] = replace(lower.health, **given)
    secrets = {each.name: each for each in lower.requests.secrets + upper.requests.secrets}
    bound = {each.name: each for each in lower.requests.credentials + upper.requests.credentials}
    fields.update(
        env=_latest(lower.env + upper.env),
        labels=_latest(lower.labels + upper.labels),
        requests=Requests(
            tuple(dict.fromkeys(lower.requests.volumes + upper.requests.volumes)),
            tuple(dict.fromkeys(lower.requests.ports + upper.requests.ports)),
            tuple(secrets.values()),
            lower.requests.ssh_agent or upper.requests.ssh_agent,
            lower.requests.docker_socket or upper.requests.docker_socket,
            tuple(bound.values()),
        ),
    )
    if fields["requests"] == NO_REQUESTS:
        del fields["requests"]  # a config leaves out only the default itself, not its equal
    return Settings(**fields)


def _latest(assignments: Sequence[str]) -> tuple[str, ...]:
    return tuple({each.partition("=")[0]: each for each in assignments}.values())
