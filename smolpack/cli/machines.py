"""The commands that manage and use named machines."""

import contextvars
import re
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import smolpack
from smolpack.api.arguments import is_remote
from smolpack.api.files import copy_between, stream_in, stream_out
from smolpack.cli import options
from smolpack.cli.machine_options import Sectioned, machine_options
from smolpack.cli.options import repeatable
from smolpack.cli.output import print_json, print_log
from smolpack.limits import MIB
from smolpack.mcp.server import serve_mcp
from smolpack.support.text import parse_duration

if TYPE_CHECKING:
    from smolpack.machine.supervisor.logs import Source


_LAST_OUTPUT = 10  # seconds to wait for a reader that has stalled

_names = click.argument("names", nargs=-1, required=True, metavar="NAME...")


def _all_of(names: Iterable[str]) -> "list[smolpack.Machine]":
    """Look up all the machines first, so that a wrong name fails before anything is done."""
    return [smolpack.Machine.get(name) for name in dict.fromkeys(names)]


@click.command()
@_names
@click.option(
    "--foreground",
    is_flag=True,
    help="Show the machine's output, and stop the machine when this command exits.",
)
@options.cold_option
@options.debug_option
def start(names: tuple[str, ...], foreground: bool, cold: bool) -> None:
    """Start machines, and run their workloads in the background.

    A machine's workload is its entrypoint and cmd. Use `smolpack logs` to see the output.

    \b
    smolpack start agent
    smolpack start agent --foreground
    """
    machines = _all_of(names)
    if not foreground:
        for machine in machines:
            machine.start(cold=cold)
        return
    if len(machines) > 1:
        raise click.UsageError("--foreground takes one machine.")
    _attend(machines[0], cold)


def _attend(machine: "smolpack.Machine", cold: bool) -> None:
    """Print from another thread, so that what the workload says as it shuts down is shown too."""
    failures: list[BaseException] = []
    is_over = threading.Event()

    def show() -> None:
        try:
            print_log(machine.start_attached(cold=cold))
        except BaseException as error:
            failures.append(error)
        is_over.set()

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(show,), daemon=True).start()
        is_over.wait()
    except KeyboardInterrupt:  # or SIGTERM, which is how a service is meant to end
        machine.stop()
        while not is_over.wait(1) and machine.running:  # the stop came before the start
            machine.stop()
        is_over.wait(_LAST_OUTPUT)
        return
    for failure in failures:
        raise failure


@click.command()
@_names
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="DURATION",
    help="Kill processes that are still running after this long. Default: the machine's "
    "stop_timeout.",
)
@options.debug_option
def stop(names: tuple[str, ...], timeout: float | None) -> None:
    """Stop machines. Their disks are kept, but their processes are lost.

    A suspended machine is resumed first, so that its programs can shut down, unless you pass
    --timeout 0.

    \b
    smolpack stop agent --timeout 1m
    """
    from smolpack.support.threads import map_ordered

    machines = _all_of(names)
    list(map_ordered(lambda each: each.stop(timeout=timeout), machines, len(machines)))


@click.command()
@_names
@options.debug_option
def suspend(names: tuple[str, ...]) -> None:
    """Suspend machines, keeping their processes and /tmp.

    A suspended machine has no process on the host, and its memory is saved in the library. The next
    start, exec or cp resumes it.

    \b
    smolpack suspend agent
    """
    for machine in _all_of(names):
        machine.suspend()


@click.command()
@click.argument("name")
@click.option(
    "--timeout",
    type=parse_duration,
    metavar="DURATION",
    help="Fail if the machine is still running after this long.",
)
@options.json_option
@options.debug_option
def wait(name: str, timeout: float | None, as_json: bool) -> None:
    """Wait until a machine stops, or is suspended.

    If the machine's workload exited by itself, print its exit code.

    \b
    smolpack wait agent --timeout 1h
    """
    machine = smolpack.Machine.get(name)
    if not machine.wait(timeout=timeout):
        raise smolpack.Error(f"{name} is still running")
    info = machine.info()
    if as_json:
        print_json(info)
    elif info.exit_code is not None:
        print(info.exit_code)


@click.command()
@_names
@click.option(
    "-f",
    "--force",
    is_flag=True,
    help="Remove the machines even if they are running, or have edits that are not synced.",
)
@click.option("--checkpoints", is_flag=True, help="Also remove the machines' checkpoints.")
@options.debug_option
def rm(names: tuple[str, ...], force: bool, checkpoints: bool) -> None:
    """Remove machines and delete their disks.

    \b
    smolpack rm -f agent
    """
    machines = _all_of(names)
    for machine in machines if len(machines) > 1 and not force else ():
        machine._check_removable()  # so that a refusal comes before anything has been removed
    for machine in sorted(machines, key=lambda each: not each.running):
        machine.delete(force=force, checkpoints=checkpoints)


@click.command(cls=Sectioned)
@click.argument("name")
@click.option(
    "--bundle",
    metavar="BUNDLE",
    help="Switch the machine to this bundle, keeping the workspace, home folders and volumes.",
)
@machine_options
@repeatable(
    "--remove-allow-host", "remove_allow_hosts", metavar="NAME", help="Remove an --allow-host rule."
)
@repeatable(
    "--remove-allow-cidr", "remove_allow_cidrs", metavar="CIDR", help="Remove an --allow-cidr rule."
)
@repeatable(
    "--remove-allow-loopback", type=int, metavar="PORT", help="Revoke access to this loopback port."
)
@repeatable(
    "--remove-volume",
    "remove_volumes",
    metavar="GUEST",
    help="Revoke the volume at this guest path.",
)
@repeatable(
    "--remove-port", "remove_ports", metavar="HOST:GUEST", help="Stop publishing this port."
)
@repeatable("--remove-secret", "remove_secrets", metavar="NAME", help="Revoke this secret.")
@repeatable(
    "--remove-credential", "remove_credentials", metavar="NAME", help="Revoke this credential."
)
@click.option("--remove-proxy", is_flag=True, help="Stop using the proxy.")
@click.option("--remove-ca", is_flag=True, help="Stop trusting the certificates of --ca.")
@repeatable("--remove-label", "remove_labels", metavar="KEY", help="Remove this label.")
@click.option(
    "--discard-edits",
    is_flag=True,
    help="Remove or replace a staged volume even if its copy has edits that are not synced.",
)
@options.bundle_options
@options.debug_option
def update(name: str, **changes: Any) -> None:
    """Change a machine's settings, network rules and grants.

    If the machine is running, network rules, ports, credentials and the idle timeout change
    immediately, and -e, -w and -u apply to later commands. smolpack lists any changes that must
    wait until the next start.

    \b
    smolpack update agent --allow-host example.com
    """
    smolpack.Machine.get(name).update(**changes)


@click.command()
@click.argument("name")
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep printing new output until the machine stops, or the job ends.",
)
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Start with the last N lines.")
@click.option("--job", type=int, metavar="ID", help="Show this job's output instead.")
@click.option("--console", is_flag=True, help="Show the kernel's console instead.")
@click.option(
    "--network", is_flag=True, help="Show blocked traffic and each use of a credential instead."
)
@options.debug_option
def logs(
    name: str, follow: bool, tail: int | None, job: int | None, console: bool, network: bool
) -> None:
    """Show a machine's output.

    The log contains the output of the machine's init steps, on_start steps and workload.

    \b
    smolpack logs agent -f --tail 20
    smolpack logs agent --job 3
    smolpack logs agent --network
    """
    if console + network + (job is not None) > 1:
        raise click.UsageError("Pass only one of --console, --network and --job.")
    source: Source = "console" if console else "network" if network else "output"
    print_log(smolpack.Machine.get(name).stream_logs(source, follow=follow, job=job, tail=tail))


@click.command()
@click.argument("name")
@click.argument("ports", nargs=-1, required=True, metavar="[ADDRESS:]HOST:GUEST...")
@options.json_option
@options.debug_option
def forward(name: str, ports: tuple[str, ...], as_json: bool) -> None:
    """Forward TCP ports to a machine, until you interrupt this command.

    The machine needs no network device, and its server may listen on the guest's 127.0.0.1. HOST 0
    takes a free port. For a port that lasts, use `smolpack update NAME -p HOST:GUEST`.

    \b
    smolpack forward agent 8080:3000
    """
    with smolpack.Machine.get(name).forward(ports) as forwarding, suppress(KeyboardInterrupt):
        if as_json:
            print_json(forwarding.ports)
        for each in () if as_json else forwarding.ports:
            print(f"Forwarding {each.address}:{each.host} to port {each.guest} of {name}")
        sys.stdout.flush()
        forwarding.wait()


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DEST")
@click.option(
    "-u",
    "--user",
    metavar="USER",
    help="Read and write guest files as this user. Default: the machine's user.",
)
@options.debug_option
def cp(source: str, destination: str, user: str | None) -> None:
    """Copy files and folders into or out of a machine.

    Write a path in a machine as NAME:PATH, and a host path that contains a colon as ./PATH. If DEST
    is a folder, the copy goes inside that folder. End SRC with /. to copy only a folder's contents.
    Use - as DEST to write a single file to stdout, or as SRC to read a single file from stdin.

    \b
    smolpack cp project agent:/workspace
    smolpack cp agent:/workspace/project/. results
    """
    (from_name, from_path), (to_name, to_path) = _split(source), _split(destination)
    if from_name and to_name:
        machines = smolpack.Machine.get(from_name), smolpack.Machine.get(to_name)
        copy_between(machines[0], from_path, machines[1], to_path, user)
    elif from_name and destination == "-":
        sys.stdout.buffer.writelines(stream_out(smolpack.Machine.get(from_name), from_path, user))
    elif to_name and source == "-":
        blocks = iter(lambda: sys.stdin.buffer.read(MIB), b"")
        stream_in(smolpack.Machine.get(to_name), to_path, blocks, user)
    elif from_name:
        smolpack.Machine.get(from_name).copy_out(from_path, to_path, user=user)
    elif to_name:
        smolpack.Machine.get(to_name).copy_in(from_path, to_path, user=user)
    else:
        raise smolpack.UsageError(
            "neither SRC nor DEST is in a machine", "Write a path in a machine as NAME:PATH."
        )


def _split(argument: str) -> tuple[str | None, str]:
    if is_remote(argument):
        if match := re.fullmatch(r"([a-z0-9]+://[^/]*/[^:/]+):(.*)", argument, re.DOTALL):
            return match[1], match[2] or "."
        raise smolpack.UsageError(f"{argument!r} has no path", "Write ADDRESS:PATH.")
    name, colon, path = argument.partition(":")
    if colon and name and "/" not in name and not name.startswith("."):
        return name, path or "."
    return None, argument


@click.command()
@click.argument("name")
@options.debug_option
def mcp(name: str) -> None:
    """Run an MCP server that gives a coding agent access to a machine.

    The agent starts this command, and talks to it over standard input and output. The agent can run
    commands and jobs, work with files, and take and restore checkpoints, but only in that machine.
    This command needs smolpack's `mcp` extra.

    \b
    smolpack mcp agent
    """
    serve_mcp(name)
