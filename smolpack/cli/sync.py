"""The `sync` command."""

import sys
from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, styled
from smolpack.support.text import format_count, one_line


@click.command()
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Only list the changes and the conflicts.")
@click.option(
    "--two-way", is_flag=True, help="Also apply the host's changes to the machine's staged copies."
)
@click.option(
    "--prefer",
    type=click.Choice(["host", "machine"]),
    help="Resolve every conflict in favour of this side.",
)
@options.json_option
@options.debug_option
def sync(name: str, as_json: bool, **rest: Any) -> None:
    """Apply a machine's edits to its staged volumes to the folders on the host.

    A file that both sides have changed is a conflict. It is listed, neither side is overwritten,
    and the exit code is 1. The machine may be running or stopped.

    \b
    smolpack sync agent --dry-run
    smolpack sync agent --two-way
    """
    done = smolpack.Machine.get(name).sync(**rest)
    if as_json:
        print_json(done)
    elif done.changes or done.conflicts:
        print_changes(done)
    else:
        print("Nothing to sync")
    if done.conflicts:
        raise conflict_error(done, name)


def print_changes(done: "smolpack.Synced") -> None:
    for each in (*done.changes, *done.conflicts):
        path = one_line(each.path) + "/" * (each.kind == "folder")
        if each.conflict:
            origin = "in the machine" if each.to == "host" else "on the host"
            label = styled("conflict", sys.stdout, fg="red")
            print(f"{label} {path}  ({each.status} {origin}; {one_line(each.conflict)})")
        else:
            print(f"{each.status:<8} {path}{'  (to the machine)' * (each.to == 'machine')}")


def conflict_error(done: "smolpack.Synced", name: str) -> smolpack.Error:
    return smolpack.Error(
        f"{format_count(len(done.conflicts), 'change')} cannot be applied",
        f"Make both sides equal, or choose one with `smolpack sync {name} --prefer host` or "
        "`--prefer machine`.",
    )
