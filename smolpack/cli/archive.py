from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table, say
from smolpack.support.text import format_size, short_id

if TYPE_CHECKING:
    from smolpack import CheckpointInfo, Pruned

_MESSAGE_WIDTH = 50

_source_argument = click.argument("source", metavar="NAME|REPOSITORY")


@click.command()
@_source_argument
@click.option(
    "--since",
    metavar="DATE",
    help="From this time: 2026-01-02, 2026-01-02T15:04, or 3d for three days ago.",
)
@click.option("--until", metavar="DATE", help="Up to this time, or to the end of this day.")
@click.option("--path", metavar="PATH", help="Only those in which this file or folder changed.")
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def history(source: str, as_json: bool, **rest: Any) -> None:
    """List the checkpoints of a machine or a repository.

    The newest comes first, and times are in UTC. A REPOSITORY is HOST/NAME or oci:DIR.

    \b
    smolpack history agent --path /workspace/plan.md
    smolpack history registry.example.com/team/agent --since 2026-01-01
    """
    found = smolpack.history(source, **rest)
    if as_json:
        print_json(found)
    elif found:
        columns = _columns(found)
        if any(each.has_memory for each in found):
            columns["MEMORY"] = ["yes" if each.has_memory else "-" for each in found]
        if found[0].tags:  # a machine's are booted by their ids
            columns["REFERENCE"] = [each.reference for each in found]
        _print_columns(columns)
    else:
        say("No checkpoints")


@click.command()
@_source_argument
@click.option("--keep-last", type=int, metavar="N", help="Keep the newest N. Alone, 0 removes all.")
@click.option("--keep-daily", type=int, metavar="N", help="Keep the last of each of N days.")
@click.option("--keep-monthly", type=int, metavar="N", help="Keep the last of each of N months.")
@click.option(
    "--keep-within",
    metavar="DURATION",
    help="Keep those made within this long of the newest, such as 30d.",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@click.option(
    "--by-tag",
    is_flag=True,
    help="With no identity, take encrypted checkpoints as one machine's, dated by their tags.",
)
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def prune(source: str, as_json: bool, **rest: Any) -> None:
    """Remove the checkpoints that no rule keeps.

    Each machine's are counted apart. Days and months are in UTC, and count only if they have a
    checkpoint. In a repository, one with a tag that you chose always stays.

    \b
    smolpack prune agent --keep-last 10 --keep-daily 7 --dry-run
    """
    pruned = smolpack.prune(source, **rest)
    if as_json:
        print_json(pruned)
        return
    verdicts = {each.reference: f"keep: {', '.join(each.reasons)}" for each in pruned.kept}
    every = sorted([*pruned.kept, *pruned.removed], key=lambda each: each.created, reverse=True)
    if every:
        actions = [verdicts.get(each.reference, "remove") for each in every]
        _print_columns(_columns(every) | {"ACTION": actions})
    print(_summary(pruned))


def _summary(pruned: "Pruned") -> str:
    kept, removed = len(pruned.kept), len(pruned.removed)
    if pruned.dry_run:
        return f"Would keep {kept} and remove {removed}"
    done = f"Kept {kept} and removed {removed}"
    if pruned.bytes_freed is not None:
        return f"{done}; freed {format_size(pruned.bytes_freed)}"
    if not removed:
        return done
    collector = "the registry's collector" if pruned.removed[0].tags else "`smolpack gc`"
    return f"{done}; {collector} frees their space"


def _columns(found: Sequence["CheckpointInfo"]) -> dict[str, list[str]]:
    columns = {
        "TIME (UTC)": [each.created[:19].replace("T", " ") for each in found],
        "ID": [short_id(each.id or "-") for each in found],
    }
    if len({each.machine for each in found}) > 1:
        columns["MACHINE"] = [_shortened(each.machine) for each in found]
    messages = [_shortened(each.message) if each.id else "(encrypted)" for each in found]
    return columns | {"MESSAGE": messages}


def _shortened(text: str | None) -> str:
    whole = (text or "").strip() or "-"
    line = whole.splitlines()[0][:_MESSAGE_WIDTH].replace("\t", " ")
    return line if len(line) == len(whole) else f"{line}..."


def _print_columns(columns: dict[str, list[str]]) -> None:
    print_table([tuple(columns), *zip(*columns.values(), strict=True)])
