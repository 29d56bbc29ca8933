import json
import shlex
from collections.abc import Iterator
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table, short_id
from smolpack.support.text import format_size


@click.command()
@click.argument("bundle")
@options.bundle_options
@options.json_option
@options.debug_option
def inspect(bundle: str, as_json: bool, **rest: Any) -> None:
    """Show what a bundle holds, and what it asks of its host.

    Only its config and its signatures are read.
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
    rows += _listed(
        "parts", [f"{each['name']:<10} {format_size(each['size']):>9}" for each in facts["parts"]]
    )
    for key, value in facts["settings"].items():
        rows += _listed(key, _lines(key, value))
    rows += _listed("requests", list(_requests(facts["requests"])) or ["none"])
    rows += _listed("signatures", list(map(_signature, facts["signatures"])) or ["none"])
    print_table(rows)


def _signature(facts: dict[str, Any]) -> str:
    if facts["trusted"]:
        signer = f"by the trusted key {short_id(facts['key'])}"
    else:
        signer = "unchecked" + (f", said to be by {short_id(facts['key'])}" if facts["key"] else "")
    return f"of {facts['digest'][:19]}, {signer}"


def _listed(key: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if position else key, line) for position, line in enumerate(lines)]


def _lines(key: str, value: Any) -> list[str]:
    if key in ("entrypoint", "cmd"):
        return [shlex.join(value)]
    if isinstance(value, dict):
        return [f"{name} = {json.dumps(each)}" for name, each in value.items()] or ["on"]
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
