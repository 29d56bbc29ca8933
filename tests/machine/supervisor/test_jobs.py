import base64
import json
import os
import signal

import pytest

import smolpack
from helpers import cli, cli_json, eventually
from helpers.processes import qemu_of
from smolpack.library.library import Library
from smolpack.limits import MAX_ENDED_JOBS
from smolpack.machine.jobs import JobRecord, JobStore
from smolpack.machine.record import find_machine


def states(machine):
    return [(each.state, each.exit_code) for each in machine.jobs()]


def test_a_job_outlives_its_caller_and_its_result_outlives_the_machine(named, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter22")
    machine = smolpack.Machine.create("busybox", name="a", secrets=["TOKEN=env:TOKEN"])
    script = "echo one $TOKEN; until [ -e /go ]; do sleep 0.1; done; echo two >&2; exit 3"
    assert cli("exec", "-d", "a", "--", "sh", "-c", script, "hunter22").stdout == b"1\n"
    assert states(machine) == [("running", None)]
    followed = machine.stream_logs(job=1)
    assert next(followed) == b"one [secret]\n"
    machine.write_file("/go", b"")
    assert b"".join(followed) == b"two\n"

    for how, problem in [
        ({"command": ["absent"]}, "absent: command not found"),
        ({"command": ["/etc"]}, "Permission denied"),
        ({"command": ["true"], "workdir": "/absent"}, "cannot change directory"),
    ]:
        with pytest.raises(smolpack.LaunchError, match=problem):
            machine.start_job(**how)
    list(machine.stream_logs(job=machine.start_job("sleep 600", timeout=0.2).id))
    machine.start_job(["sleep", "600"])
    assert cli_json("jobs", "a", "--kill", "3")[0]["state"] == "killed"
    machine.start_job(["sleep", "600"])

    result = json.loads(cli("exec", "a", "--json", "--base64", "--", "printf", r"\377ok").stdout)
    assert (base64.b64decode(result["stdout"]), result["stderr"]) == (b"\xffok", "")

    machine.stop()
    assert states(machine) == [("exited", 3), ("exited", 124), ("killed", 143), ("stopped", 143)]
    table = cli("jobs", "a").stdout
    assert all(each in table for each in (b"exit code 3", b"timed out", b"machine was stopped"))
    assert b"hunter22" not in table
    assert cli("logs", "a", "--job", "1", "-f", "--tail", "1").stdout == b"two\n"
    assert machine.kill_job(1).state == "exited"
    with pytest.raises(smolpack.NotFoundError, match="a has no job 5"):
        machine.logs(job=5)
    assert not machine.running


def test_a_job_keeps_the_machine_up_and_a_crash_ends_it(named):
    machine = smolpack.Machine.create("busybox", name="a", idle_timeout=1)
    machine.start_job(["sleep", "3"])
    assert machine.wait(timeout=60)
    assert (machine.info().stop_reason, states(machine)) == ("idle", [("exited", 0)])

    machine.start_job(["sleep", "600"])
    os.kill(qemu_of(machine.info().pid), signal.SIGKILL)
    assert machine.wait(timeout=60)
    machine.start_job(["sleep", "600"])
    os.kill(machine.info().pid, signal.SIGKILL)
    eventually(lambda: not machine.running)
    assert states(machine)[1:] == [("crashed", None)] * 2

    machine.update(idle_timeout=0)
    machine.start_job(["true"], stop_after=True)
    assert machine.wait(timeout=60)
    assert states(machine)[1:] == [("crashed", None), ("crashed", None), ("exited", 0)]


def test_the_jobs_that_ended_first_are_pruned_and_no_id_returns(tiny):
    machine = smolpack.Machine.create(tiny(), name="a")
    store = JobStore(find_machine(Library.default(), "a"))
    last = MAX_ENDED_JOBS + 3
    for job in range(1, last + 1):
        ending, ended = None if job == 1 else "exited", "2030" if job == 2 else "2020"
        store.write(JobRecord(job, ("true",), "2020", job, ending=ending, ended=ended))
    store.prune()
    assert [each.id for each in machine.jobs()] == [1, 2, *range(5, last + 1)]
    assert store.next_id() == last + 1
    for wrong in (3, 0, -1, "../1", 10**30):
        with pytest.raises(smolpack.NotFoundError):
            machine.logs(job=wrong)
