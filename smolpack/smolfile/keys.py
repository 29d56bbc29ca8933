"""Every key that a Smolfile may have, and what its value must be."""

from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from msgspec import inspect

from smolpack.errors import UsageError
from smolpack.limits import MAX_PORTS
from smolpack.platforms import parse_platform
from smolpack.smolfile import credentials, syntax
from smolpack.smolfile.settings import DECLARED, RestartPolicy, Setting, value_type
from smolpack.support.text import parse_duration

Check = Callable[[Any], object]  # raises ValueError


class ListOf(NamedTuple):
    item: "Rule"
    whole: Check | None = None
    each: Check | None = None  # checks each item as a whole


class Named(NamedTuple):
    """A table whose keys the user chooses."""

    key: Check
    value: "Rule"
    whole: Check | None = None  # checks each value as a whole


Rule = Check | ListOf | Named | dict[str, "Rule"]

_U16, _U32, _I64 = (1 << 16) - 1, (1 << 32) - 1, (1 << 63) - 1


def describe(value: object) -> str:
    kinds = {bool: "true or false", str: "a string", list: "a list", dict: "a table"}
    return kinds.get(type(value), str(value))


def _text(check: Callable[[str], object] = str) -> Check:
    def check_text(value: Any) -> None:
        if not isinstance(value, str):
            raise ValueError(f"expected a string in quotes, found {describe(value)}")
        if "\0" in value:
            raise ValueError("it has a NUL character")
        check(value)

    return check_text


def _integer(lowest: int, highest: int, unit: str = "") -> Check:
    def check_integer(value: Any) -> None:
        if type(value) is not int or not lowest <= value <= highest:
            expected = f"a whole number{unit} from {lowest} to {highest}"
            raise ValueError(f"expected {expected}, found {describe(value)}")

    return check_integer


def _flag(value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, found {describe(value)}")


def _one_of(*choices: str) -> Check:
    def check_choice(text: str) -> None:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}")

    return _text(check_choice)


def _not_empty(text: str) -> None:
    if not text.strip():
        raise ValueError("it is empty")


def _platform(text: str) -> None:
    try:
        parse_platform(text)
    except UsageError:
        raise ValueError(f"{text!r} is not linux/amd64 or linux/arm64") from None


def _few_enough_ports(items: list[str]) -> None:
    if sum(len(syntax.parse_ports(item).host) for item in items) > MAX_PORTS:
        raise ValueError(f"it maps more than {MAX_PORTS} ports")


def _one_source(table: dict[str, str]) -> None:
    if len(table) != 1:
        raise ValueError("give exactly one of from_env, from_file and from_keychain")


_TEXTS = ListOf(_text())
_DURATION = _text(parse_duration)
_CIDRS = ListOf(_text(syntax.check_cidr))


def _rule_for(setting: Setting, kind: Any) -> Rule:
    if isinstance(kind, inspect.VarTupleType):
        return ListOf(_rule_for(setting, kind.item_type))
    if setting.parse or isinstance(kind, inspect.StrType):
        return _text(setting.parse or str)
    if isinstance(kind, inspect.BoolType):
        return _flag
    if isinstance(kind, inspect.LiteralType):
        return _one_of(*map(str, kind.values))
    lowest, highest = kind.ge or 0, _I64 if kind.le is None else kind.le
    return _integer(lowest, highest, setting.unit and f" of {setting.unit}")


def _declared(table: str) -> dict[str, Rule]:
    """Return the rules for the declared settings that a table may have. The top level is ''."""
    rules = {}
    for name, setting in DECLARED.items():
        home, _, key = (setting.key or "").rpartition(".")
        if key and table in (home, *setting.overridden_in):
            rules[key] = _rule_for(setting, inspect.type_info(value_type(name)))
    return rules


_ARTIFACT: dict[str, Rule] = {**_declared("artifact"), "oci_platform": _text(_platform)}
_REQUESTS: dict[str, Rule] = {
    "volumes": ListOf(_text(syntax.parse_volume)),
    "ports": ListOf(_text(syntax.check_requested_ports), _few_enough_ports),
}
_BRANCH: dict[str, Rule] = {
    "enabled": _flag,
    "pool_size": _integer(0, _U32),
    "cuda_vram_limit_mib": _integer(0, _I64),
}

KEYS: dict[str, Rule] = {
    "image": _text(_not_empty),
    **_declared(""),
    **_REQUESTS,
    "net": _flag,
    "net_backend": _one_of("tsi", "virtio-net"),
    "auto_ports": _flag,
    "auto_ports_exclude": ListOf(_integer(0, _U16)),
    "gpu": _flag,
    "gpu_vram": _integer(0, _U32, " of MiB"),
    "cuda": _flag,
    "auto_graph": _flag,
    "rosetta": _flag,
    "docker_socket": _flag,
    "block_io": _one_of("sync", "async"),
    "disk_durability": _one_of("full", "deferred"),
    "dev": {**_declared("dev"), **_REQUESTS},
    "artifact": _ARTIFACT,
    "pack": _ARTIFACT,
    "network": {
        "allow_hosts": ListOf(_text(syntax.check_host_name)),
        "allow_host_patterns": ListOf(_text(syntax.check_host_pattern)),
        "allow_cidrs": _CIDRS,
        "deny_cidrs": _CIDRS,
        "allow_udp": ListOf(_text(syntax.check_udp_rule)),
        "allow_private": _CIDRS,
        "block_private": _flag,
        "credentials": ListOf(
            {
                "name": _text(),
                "environment_variable": _text(),
                "allowed_hosts": ListOf(_text(credentials.check_bound_host)),
                "injection_location": {"header": _flag, "body": _flag},
                "methods": ListOf(_text(credentials.check_method)),
                "set_header": _text(),
            },
            lambda tables: credentials.check_together(list(map(credentials.credential_of, tables))),
            credentials.credential_of,
        ),
    },
    "secrets": Named(
        syntax.check_variable_name,
        {
            "from_env": _text(_not_empty),
            "from_file": _text(syntax.check_absolute),
            "from_keychain": _text(_not_empty),
        },
        _one_source,
    ),
    "auth": {"ssh_agent": _flag},
    "health": {
        "exec": _TEXTS,
        "interval": _DURATION,
        "timeout": _DURATION,
        "startup_grace": _DURATION,
        "retries": _integer(0, _U32),
    },
    "restart": {
        "policy": _one_of(*get_args(RestartPolicy)),
        "max_retries": _integer(0, _U32),
        "max_backoff": _DURATION,
    },
    "branch": _BRANCH,
    "fork": _BRANCH,
    "service": {"port": _integer(0, _U16), "listen": _integer(0, _U16), "protocol": _text()},
    "smolpack": {
        "copy": ListOf(_text(syntax.parse_copy)),
        "copy_after_init": ListOf(_text(syntax.parse_copy)),
        "exclude": ListOf(_text(syntax.parse_exclusion)),
        "kernel": _text(_not_empty),
        "dockerfile": _text(_not_empty),
        "build_args": Named(syntax.check_variable_name, _text()),
        "check_sni": _flag,
        **_declared("smolpack"),
    },
}

# These keys are accepted with a note, and have no effect. Ignoring one never gives a guest more
# access to the host.
IGNORED = (
    "net_backend",
    "auto_ports",
    "auto_ports_exclude",
    "gpu",
    "gpu_vram",
    "cuda",
    "auto_graph",
    "rosetta",
    "block_io",
    "disk_durability",
    "branch",
    "fork",
    "service",
)
