"""The commands that take checkpoints, and fork a machine or take it back to one."""

from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, trust_memory_option
from smolpack.cli.output import print_changes, print_json, say, transfer_summary
from smolpack.support.text import short_id

_FIELDS = ("id", "created", "parent", "message", "has_memory", "changed", "held_ms", "reference")
_PUSH_FIELDS = ("digest", "bytes_total", "bytes_moved", "bytes_compacted")


@click.command()
@click.argument("name")
@click.option("-m", "--message", metavar="MESSAGE", help="Describe the checkpoint.")
@click.option("-o", "--output", metavar="FILE", help="Also write the checkpoint to a file.")
@click.option(
    "--push",
    metavar="DEST",
    help="Also push the checkpoint. If DEST has no tag, the tags are a timestamp and `latest`.",
)
@click.option(
    "--with-memory",
    is_flag=True,
    help="Also save the machine's RAM, so that its processes can resume.",
)
@click.option(
    "--allow-secrets",
    is_flag=True,
    help="Allow saving RAM that may contain secrets without --encrypt-to.",
)
@click.option(
    "--if-changed", is_flag=True, help="Reuse the last checkpoint if nothing has changed."
)
@options.sign_key_option
@options.encrypt_to_option
@options.no_encrypt_option
@options.identity_option
@options.plain_http_option
@options.json_option
@options.debug_option
def checkpoint(name: str, as_json: bool, **rest: Any) -> None:
    """Save a machine's state as a checkpoint, and print its id.

    The machine may be running or stopped.

    \b
    smolpack checkpoint agent -m "tests pass"
    smolpack checkpoint agent --if-changed --push registry.example.com/team/agent
    """
    taken = smolpack.Machine.get(name).checkpoint(**rest)
    transfer = taken.transfer
    if as_json:
        sent = {key: getattr(transfer, key, None) for key in _PUSH_FIELDS}
        print_json({key: getattr(taken, key) for key in _FIELDS} | sent | {"path": rest["output"]})
        return
    if not taken.changed:
        say(f"{name} has not changed since {short_id(taken.id)}")
    if transfer:
        say(transfer_summary(transfer, f"Pushed {taken.reference}", "sent"))
    print(taken.id)


@click.command()
@click.argument("name")
@click.argument("forks", nargs=-1, required=True, metavar="NEW...")
@click.option(
    "--cold",
    is_flag=True,
    help="Copy only the disks, and boot each fork without the running processes.",
)
@options.json_option
@options.debug_option
def fork(name: str, forks: tuple[str, ...], cold: bool, as_json: bool) -> None:
    """Make copies of a machine, including its running processes.

    \b
    smolpack fork agent try-1 try-2
    """
    made = smolpack.Machine.get(name).fork(forks, cold=cold)
    if as_json:
        print_json([each.info() for each in made])
    else:
        print(*(each.name for each in made), sep="\n")


@click.command(cls=Sectioned)
@click.argument("name")
@click.argument("bundle")
@click.option(
    "--discard", is_flag=True, help="Do not checkpoint the machine's current state first."
)
@trust_memory_option
@options.bundle_options
@options.json_option
@options.debug_option
def rollback(name: str, bundle: str, as_json: bool, **rest: Any) -> None:
    """Restore a machine to a checkpoint.

    smolpack first saves the machine's current state as a new checkpoint, and prints that
    checkpoint's id.

    \b
    smolpack rollback agent 3fa9c1
    """
    machine = smolpack.Machine.get(name)
    replaced = machine.rollback(bundle, **rest)
    if as_json:
        print_json({"id": machine.bundle.id, "replaced": replaced and replaced.id})
    elif replaced:
        print(replaced.id)


@click.command(cls=Sectioned)
@click.argument("name")
@click.argument("bundle")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.bundle_options
@options.json_option
@options.debug_option
def restore(name: str, bundle: str, paths: tuple[str, ...], as_json: bool, **rest: Any) -> None:
    """Put files or folders back as they are in a checkpoint.

    Files that were added to those folders since are removed. smolpack first saves the machine's
    current state as a checkpoint. Other files and running processes are left alone.

    \b
    smolpack restore agent 3fa9c1 /workspace/src /etc/hosts
    """
    restored = smolpack.Machine.get(name).restore(bundle, paths, **rest)
    if as_json:
        print_json(restored)
    elif restored.changes:
        print_changes(restored.changes)
    else:
        say("Nothing differs")
