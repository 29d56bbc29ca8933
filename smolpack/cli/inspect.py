import shlex
from collections.abc import Iterator
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table
from smolpack.cli.sections import Sectioned
from smolpack.limits import GIB
from smolpack.support.text import format_duration, format_size, short_id

_DURATIONS = ("idle_timeout", "stop_timeout", "interval", "timeout", "startup_grace", "max_backoff")


@click.command(cls=Sectioned)
@click.argument("bundle")
@options.bundle_options
@options.json_option
@options.debug_option
def inspect(bundle: str, as_json: bool, **rest: Any) -> None:
    """Show what a bundle holds, and what it asks of its host.

    Only its config and its signatures are read.

    \b
    smolpack inspect agent.smolmachine
    smolpack inspect registry.example.com/team/agent:v1 --json
    """
    facts = smolpack.open(bundle, **rest).inspect()
    if as_json:
        print_json(facts)
        return
    rows = [(key, str(facts[key])) for key in ("id", "kind", "platform", "kernel")]
    lineage = facts["checkpoint"] or {}
    rows += [
        (key, lineage[key])
        for key in ("created", "machine", "message", "parent")
        if lineage.get(key)
    ]
    rows += [("encrypted", "yes")] if facts["encrypted"] else []
    rows += _listed("parts", [f"{each['name']:<10} {_size(each):>9}" for each in facts["parts"]])
    for key, value in facts["settings"].items():
        rows += _listed(key, _lines(key, value))
    rows += [] if "network" in facts["settings"] else [("network", "none")]
    rows += _listed("requests", list(_requests(facts["requests"])) or ["none"])
    rows += _listed("signatures", list(map(_signature, facts["signatures"])) or ["none"])
    print_table(rows)


def _size(part: dict[str, Any]) -> str:
    """A disk or the RAM is shown as it was asked for. Most of it is holes."""
    if part["name"] in ("delta", "workspace", "memory"):
        return f"{part['size'] / GIB:.4g} GiB"
    return format_size(part["size"])


def _signature(facts: dict[str, Any]) -> str:
    if facts["trusted"]:
        signer = f"by the trusted key {short_id(facts['key'])}"
    else:
        signer = "unchecked" + (f", said to be by {short_id(facts['key'])}" if facts["key"] else "")
    return f"of {facts['digest'][:19]}, {signer}"


def _listed(key: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if position else key, line) for position, line in enumerate(lines)]


def _lines(key: str, value: Any) -> list[str]:
    if key in ("entrypoint", "cmd", "exec"):
        return [shlex.join(value)]
    if key in _DURATIONS:
        return [format_duration(value)]
    if isinstance(value, dict):
        pairs = (
            f"{name}: {', '.join(_lines(name, each)) or 'none'}" for name, each in value.items()
        )
        return list(pairs) or ["any public address" if key == "network" else "on"]
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    unit = {"memory": " MiB", "storage": " GiB", "overlay": " GiB"}.get(key, "")
    return value if isinstance(value, list) else [f"{value}{unit}"]


def _requests(requests: dict[str, Any]) -> Iterator[str]:
    yield from (f"volume {each}" for each in requests["volumes"])
    yield from (f"port {each}" for each in requests["ports"])
    yield from (
        f"secret {each['name']}, from {each['source']} {each['key']}"
        for each in requests["secrets"]
    )
    yield from (f"private range {each}" for each in requests["private_ranges"])
    if requests["ssh_agent"]:
        yield "the SSH agent"
