"""Carry out the MCP tools for jobs, which are commands that outlast a call."""

import shlex
import time
from typing import TYPE_CHECKING

from smolpack.api.machine import Machine
from smolpack.errors import NotFoundError
from smolpack.guest.process import IN_SHELL
from smolpack.limits import MAX_TOOL_RESULT
from smolpack.mcp.actions import brief, listed
from smolpack.support.threads import is_cancelled

if TYPE_CHECKING:
    from smolpack import Job

_POLL = 0.2  # seconds


def start(machine: Machine, command: str, workdir: str, timeout: float | None) -> str:
    job = machine.start_job([*IN_SHELL, command], workdir=workdir, timeout=timeout)
    return f"Started job {job.id}."


def describe_all(machine: Machine) -> str:
    rows = (f"{_status(each)}: {_command(each)}" for each in reversed(machine.jobs()))
    return listed(rows) or "[There are no jobs.]"


def read(machine: Machine, job_id: int, lines: int, wait: float) -> str:
    deadline = time.monotonic() + wait
    # The status comes first, so that a job that is shown as ended has all of its output.
    while (job := _find(machine, job_id)).state == "running":
        if time.monotonic() >= deadline or is_cancelled():
            break
        time.sleep(_POLL)
    data = machine.logs(job=job_id, tail=lines + 1)
    rows = data.removesuffix(b"\n").split(b"\n")
    shown = b"\n".join(rows[-lines:])
    is_cut = len(rows) > lines or len(shown) > MAX_TOOL_RESULT
    output = shown[-MAX_TOOL_RESULT:].decode(errors="replace") if data else "[There is no output.]"
    return "\n".join([_status(job), *["[Earlier output is not shown.]"] * is_cut, output])


def kill(machine: Machine, job_id: int) -> str:
    return _status(machine.kill_job(job_id))


def _find(machine: Machine, job_id: int) -> "Job":
    for job in machine.jobs():
        if job.id == job_id:
            return job
    raise NotFoundError(f"there is no job {job_id}", "Call list_jobs to see the jobs.")


def _status(job: "Job") -> str:
    state = "timed out" if job.timed_out else job.state
    code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    return f"job {job.id} ({state}{code})"


def _command(job: "Job") -> str:
    text = job.command[-1] if tuple(job.command[:-1]) == IN_SHELL else shlex.join(job.command)
    return brief(text)
