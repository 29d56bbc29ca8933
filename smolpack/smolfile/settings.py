"""How a machine runs, once precedence is settled. A bundle's config holds one of these."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from smolpack.limits import MAX_DISK_GIB

DEFAULT_STORAGE_GIB = 20
DEFAULT_OVERLAY_GIB = 10

_DEFAULT_STOP_TIMEOUT = 10
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SIGTERM = 15

Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
Texts = tuple[Text, ...]
Assignment = Annotated[str, Meta(pattern=r"^[^\x00=]+=[^\x00]*\Z")]
Cpus = Annotated[int, Meta(ge=1, le=255)]
Mebibytes = Annotated[int, Meta(ge=64, le=(1 << 32) - 1)]
Gibibytes = Annotated[int, Meta(ge=1, le=MAX_DISK_GIB)]
Count = Annotated[int, Meta(ge=0, le=(1 << 32) - 1)]
StopTimeout = Annotated[int, Meta(ge=0, le=300)]
Seconds = Annotated[float, Meta(ge=0)]
RestartPolicy = Literal["never", "always", "on-failure", "unless-stopped"]


class Value(Struct, frozen=True, omit_defaults=True):
    pass


class Network(Value, frozen=True):
    """With an allow list, only what it lists can be reached. With none, any public address."""

    allow_hosts: Texts | None = None
    allow_host_patterns: Texts | None = None
    allow_cidrs: Texts | None = None
    deny_cidrs: Texts = ()
    allow_udp: Texts = ()
    allow_private: Texts = ()
    block_private: bool = False

    @property
    def is_open(self) -> bool:
        return (self.allow_hosts, self.allow_host_patterns, self.allow_cidrs) == (None, None, None)


class Secret(Value, frozen=True):
    """Where a value is to be found. Never the value."""

    name: Text
    source: Literal["env", "file", "keychain"]
    key: Text


class Requests(Value, frozen=True):
    """What the machine would like of its host. A bundle cannot grant these to itself."""

    volumes: Texts = ()
    ports: Texts = ()
    secrets: tuple[Secret, ...] = ()
    ssh_agent: bool = False


NO_REQUESTS = Requests()


class Health(Value, frozen=True):
    exec: Texts = ()
    interval: Seconds | None = None
    timeout: Seconds | None = None
    startup_grace: Seconds | None = None
    retries: Count | None = None


class Restart(Value, frozen=True):
    policy: RestartPolicy = "never"
    max_retries: Count | None = None
    max_backoff: Seconds | None = None


class Settings(Value, frozen=True):
    """None means that nothing was said, so a lower layer or the default applies."""

    entrypoint: Texts | None = None
    cmd: Texts | None = None
    env: tuple[Assignment, ...] = ()
    workdir: Text | None = None
    user: Text | None = None
    cpus: Cpus | None = None
    memory: Mebibytes | None = None
    storage: Gibibytes | None = None
    overlay: Gibibytes | None = None
    init: Texts = ()  # the steps that have yet to run
    on_start: Texts = ()
    idle_timeout: Seconds | None = None
    stop_on_exit: bool | None = None
    stop_signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    stop_timeout: StopTimeout | None = None
    network: Network | None = None
    health: Health | None = None
    restart: Restart | None = None
    requests: Requests = NO_REQUESTS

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
    def search_path(self) -> str:
        return self.variables.get("PATH", _DEFAULT_PATH)

    def workload(self, arguments: Sequence[str] = ()) -> tuple[str, ...]:
        """`arguments` replace the cmd."""
        return (*(self.entrypoint or ()), *(arguments or self.cmd or ()))


def overlay_settings(lower: Settings, upper: Settings) -> Settings:
    """Lays a Smolfile over an image, or flags over a bundle."""
    fields = {
        name: getattr(lower if getattr(upper, name) is None else upper, name)
        for name in Settings.__struct_fields__
    }
    # As in Docker: the old arguments were meant for the old program.
    if upper.entrypoint is not None:
        fields["cmd"] = upper.cmd
    secrets = {each.name: each for each in lower.requests.secrets + upper.requests.secrets}
    fields.update(
        env=tuple({each.partition("=")[0]: each for each in lower.env + upper.env}.values()),
        init=upper.init or lower.init,
        on_start=upper.on_start or lower.on_start,
        requests=Requests(
            tuple(dict.fromkeys(lower.requests.volumes + upper.requests.volumes)),
            tuple(dict.fromkeys(lower.requests.ports + upper.requests.ports)),
            tuple(secrets.values()),
            lower.requests.ssh_agent or upper.requests.ssh_agent,
        ),
    )
    if fields["requests"] == NO_REQUESTS:
        del fields["requests"]  # a config leaves out only the default itself, not its equal
    return Settings(**fields)
