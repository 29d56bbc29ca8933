"""The commands that list what is running: ps and jobs."""

import shlex
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table
from smolpack.smolfile.syntax import PortMapping, format_ports
from smolpack.support.text import format_age, format_duration, format_size, short_id

_JOB_ENDINGS = {"stopped": "the machine was stopped", "crashed": "the machine crashed"}


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@options.repeatable(
    "--label", "labels", metavar="K[=V]", help="List only the machines that have this label."
)
@options.json_option
@options.debug_option
def ps(names: tuple[str, ...], labels: tuple[str, ...], as_json: bool) -> None:
    """List the machines, with their state and what they use.

    CPU is a percentage of one core, MEMORY is what the guest's programs use, and DISK is the size
    of the machine's folder on the host.

    \b
    smolpack ps agent --json
    smolpack ps --label team=search
    """
    parts = (each.partition("=") for each in labels)
    wanted = {key: value if has_value else None for key, has_value, value in parts}
    if len(wanted) < len(set(labels)):
        raise click.UsageError("Give each label's key only once.")
    machines = smolpack.machines(names, labels=wanted, usage=True)
    if as_json:
        print_json(machines)
        return
    rows = [
        (
            each.name,
            each.state,
            next(iter(each.bundle_names), short_id(each.bundle)),
            _age(each.stopped or each.started or each.created),
            "-" if each.cpu_percent is None else f"{each.cpu_percent:.0f}%",
            "-" if each.memory_bytes is None else format_size(each.memory_bytes),
            format_size(each.disk_bytes or 0),
            _detail(each),
        )
        for each in machines
    ]
    print_table([("NAME", "STATE", "BUNDLE", "SINCE", "CPU", "MEMORY", "DISK", "DETAIL"), *rows])


def _detail(info: "smolpack.MachineInfo") -> str:
    details = [
        info.health,
        f"handed off to {info.handed_off_to}" if info.handed_off_to else None,
        info.stop_reason if info.stop_reason != info.state else None,
        info.error,
        f"exit code {info.exit_code}" if info.exit_code is not None else None,
        f"restarts: {info.restarts}" if info.restarts else None,
        *_port_ranges(info.ports),
        f"needs a restart for {' and '.join(info.pending)}" if info.pending else None,
        archive_summary(info.archive) if info.archive else None,
        *info.settings.labels,
    ]
    return ", ".join(filter(None, details))


def archive_summary(archive: "smolpack.ArchiveInfo") -> str:
    seconds = int(archive.lag_seconds)
    unit = next((each for each in (86400, 3600, 60) if seconds >= each), 1)
    lag = format_duration(seconds - seconds % unit)
    if archive.behind:
        return f"archive behind by {lag}" + (f": {archive.error}" if archive.error else "")
    return f"archived {lag} ago" if archive.lag_seconds else "archived"


def _port_ranges(ports: "list[smolpack.Port]") -> Iterator[str]:
    runs = groupby(
        enumerate(ports),
        lambda e: (e[1].host - e[0], e[1].guest - e[0], e[1].protocol, e[1].address),
    )
    for (_, _, protocol, address), run in runs:
        first, *others = (port for _, port in run)
        host, guest = (range(at, at + 1 + len(others)) for at in (first.host, first.guest))
        yield format_ports(PortMapping(host, guest, protocol, address))


@click.command()
@click.argument("name")
@click.option(
    "--kill",
    type=int,
    metavar="ID",
    help="End this job with SIGTERM, or with SIGKILL after the machine's stop_timeout.",
)
@options.json_option
@options.debug_option
def jobs(name: str, kill: int | None, as_json: bool) -> None:
    """List a machine's background jobs, or end one.

    Start a job with `smolpack exec -d`, and read its output with `smolpack logs --job`.

    \b
    smolpack jobs agent
    smolpack jobs agent --kill 3
    """
    machine = smolpack.Machine.get(name)
    listed = machine.jobs() if kill is None else [machine.kill_job(kill)]
    if as_json:
        print_json(listed)
        return
    rows = [
        (
            str(each.id),
            each.state,
            _age(each.ended or each.started),
            _job_detail(each),
            shlex.join(each.command),
        )
        for each in listed
    ]
    print_table([("ID", "STATE", "SINCE", "DETAIL", "COMMAND"), *rows])


def _job_detail(job: "smolpack.Job") -> str:
    if job.state != "exited":
        return _JOB_ENDINGS.get(job.state, "")
    return "timed out" if job.timed_out else f"exit code {job.exit_code}"


def _age(when: str) -> str:
    return format_age(time.time() - datetime.fromisoformat(when).timestamp())
