from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import smolpack
from helpers import eventually
from helpers.processes import children, process_table
from smolpack.machine.supervisor.activity import Counters, is_busy, parse_counters, parse_memory


def test_an_idle_machine_leaves_no_process_and_the_next_command_wakes_it(named):
    Path("Smolfile").write_text('health = { exec = ["sh", "-c", "ls -R /bin"], interval = "0.3s" }')
    machine = smolpack.Machine.create("busybox", name="a", smolfile=".", command=["sleep", "600"])
    machine.exec("echo unsynced > /workspace/file")
    pid = machine.info().pid
    started = {pid, *children(pid)}
    machine.update(idle_timeout="1s")
    assert machine.wait(timeout=60)
    assert machine.info().stop_reason == "idle"
    eventually(lambda: not started & process_table().keys())
    assert machine.exec(["cat", "/workspace/file"]).stdout == b"unsynced\n"


@pytest.mark.parametrize(
    "work",
    [
        "sleep 7; touch /finished",
        "(timeout 7 sh -c 'while :; do :; done'; touch /finished) &",
    ],
    ids=["a quiet command", "busy in the background"],
)
def test_a_busy_machine_is_not_stopped(named, work):
    Path("Smolfile").write_text('health = { exec = ["sleep", "9"], interval = "0.2s" }')
    machine = smolpack.Machine.create("busybox", name="a", smolfile=".", idle_timeout=3)
    assert machine.exec(work).exit_code == 0
    assert machine.wait(timeout=60)
    assert machine.exec(["ls", "/finished"]).exit_code == 0


def test_disks_count_and_next_to_nothing_does_not():
    stat = b"cpu  100 1 50 9999 7 0 3 0 0 0\ncpu0 100 1 50 9999"
    disks = b" 254 0 vda 9 0 8 5 9 0 2 4 0\n 254 16 vdb 1 0 0 0 1 0 10 0 0\n 7 0 loop0 1 0 99 0 1 0 99 0"
    assert parse_counters(stat, disks) == (1.51, 20 * 512)
    assert not is_busy(Counters(0.05, 100_000), 30)
    assert is_busy(Counters(1, 0), 30)
    assert is_busy(Counters(0, 1_000_000), 30)


@given(st.binary(), st.text(" vda0123456789\n").map(str.encode))
def test_no_report_of_a_guest_breaks_the_timer(stat, disks):
    assert min(parse_counters(stat, disks)) >= 0
    assert parse_memory(stat) >= 0
