"""The `handoff` command, and the hidden commands that another host's smolpack runs here."""

from typing import Any

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, setup_options
from smolpack.cli.options import repeatable
from smolpack.cli.output import print_json, print_manifests, say
from smolpack.cli.sync import conflict_error, print_changes
from smolpack.support.text import format_size, parse_duration


def _serve(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from smolpack.remote.service import serve_standard_streams

        serve_standard_streams()
        context.exit()


@click.command(cls=Sectioned)
@click.argument("source", metavar="FROM")
@click.argument("destination", metavar="TO")
@click.option(
    "--volumes",
    "volume_contents",
    type=click.Choice(["copy", "sync", "omit"]),
    help="Copy the contents of the machine's volumes to its own disk, also apply the edits "
    "when it returns (sync), or omit them.",
)
@click.option(
    "--discard-edits",
    is_flag=True,
    help="Let --volumes copy or sync overwrite the edits to an earlier copy of a volume.",
)
@click.option(
    "--onto",
    metavar="BUNDLE",
    help="Move only the workspace and home folders, and put them on this bundle.",
)
@click.option(
    "--emulate",
    is_flag=True,
    help="If the destination has another architecture, run the machine unchanged under emulation.",
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Only check for problems. For a cluster, also print the manifests.",
)
@setup_options
@repeatable(
    "--remove-secret", "remove_secrets", metavar="NAME", help="Drop this secret at the destination."
)
@repeatable(
    "--remove-credential",
    "remove_credentials",
    metavar="NAME",
    help="Drop this credential at the destination.",
)
@repeatable(
    "--remove-port",
    "remove_ports",
    metavar="HOST:GUEST",
    help="Drop this published port at the destination.",
)
@options.sign_key_option
@options.plain_http_option
@options.json_option
@options.debug_option
@click.option("--peer", is_flag=True, hidden=True, expose_value=False, callback=_serve)
def handoff(source: str, destination: str, as_json: bool, **rest: Any) -> None:
    """Move a machine to another host or to a cluster, or bring it back.

    FROM and TO are each the name of a local machine, ssh://[USER@]HOST[:PORT]/NAME or
    k8s://NAMESPACE/NAME. The source machine is stopped, but not deleted. If the source was running,
    the destination is started.

    Machine flags apply at the destination, so their paths and variables refer to that host. Only
    --env-file is read here. If the connection is lost, run the same command again.

    \b
    smolpack handoff agent ssh://server/agent --secret TOKEN=file:~/token
    smolpack handoff ssh://server/agent agent
    """
    done = smolpack.handoff(source, destination, **rest)
    if as_json:
        print_json(done)
    elif done.checkpoint is None and destination.startswith("k8s://"):
        print_manifests(destination)
    elif done.checkpoint is None:
        print(f"No problems found: {source} can be handed off to {destination}")
    else:
        for line in done.left_behind:
            say(f"note: left behind: {line}")
        started = ", which has been started" if done.started else ""
        print(f"{source} is now {destination}{started}; {format_size(done.bytes_moved)} moved")
        if done.synced:
            print_changes(done.synced)
    if done.synced and done.synced.conflicts:
        raise conflict_error(done.synced, destination)


@click.group(hidden=True)
def pod() -> None:
    """What smolpack runs in a machine's pod."""


@pod.command()
@click.argument("name")
@click.option("--linger", type=parse_duration, required=True)
def run(name: str, linger: float) -> int:
    from smolpack.remote.kubernetes import pod

    return pod.run(name, linger)


@pod.command()
@click.argument("name")
def peer(name: str) -> None:
    from smolpack.remote.kubernetes.pod import serve_peer

    serve_peer(name)
