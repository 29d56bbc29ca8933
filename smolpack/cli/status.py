"""The commands that list what is running: ps and jobs."""

import shlex
import time
from datetime import datetime

import click

import smolpack
from smolpack.cli import options
from smolpack.cli.output import print_json, print_table
from smolpack.support.text import format_age

_JOB_ENDINGS = {"stopped": "the machine was stopped", "crashed": "the machine crashed"}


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
