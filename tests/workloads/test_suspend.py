"""Suspends machines with real programs in them, and beside the other commands."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import eventually
from helpers.machines import shell
from smolpack.library.library import Library
from smolpack.machine.record import find_machine

pytestmark = pytest.mark.usefixtures("named")


def test_tmux_and_a_database_in_memory_survive_several_cycles(build_debian):
    bundle = build_debian("suspend", ["tmux", "redis-server"])
    command = ["redis-server", "--save", "3600 1", "--dir", "/workspace"]
    machine = smolpack.Machine.create(bundle, name="a", command=command)
    shell(machine, "tmux new -d sh; until redis-cli ping; do sleep 0.2; done")
    client = machine.spawn(["tmux", "attach"], terminal=(24, 80))
    eventually(lambda: shell(machine, "tmux list-clients"), 60)
    for count in range(1, 4):
        shell(machine, "tmux send-keys 'n=$((n + 1)); echo count $n' Enter")
        assert shell(machine, "redis-cli incr n") == str(count)
        machine.suspend()
    with pytest.raises(smolpack.LaunchError):
        client.wait()
    eventually(lambda: "count 3" in shell(machine, "tmux capture-pane -p"), 60)
    assert shell(machine, "tmux list-clients") == ""

    machine.suspend()
    machine.stop()  # only a clean shutdown makes Redis save
    assert shell(machine, "until redis-cli get n | grep -x 3; do sleep 0.2; done") == "3"
    assert not machine.resumed


def test_no_output_is_lost_while_suspends_and_commands_race():
    machine = smolpack.Machine.create("busybox", name="a")
    count = 'n=0; until [ -e /tmp/end ]; do echo $((n += 1)); usleep 2000; done; echo "$n" > /tmp/n'
    job = machine.start_job(count)

    def wake():
        for _ in range(15):
            machine.start()
            time.sleep(0.3)

    with ThreadPoolExecutor() as pool:
        waking = pool.submit(wake)
        while not waking.done():
            machine.suspend()
        waking.result()
    shell(machine, "touch /tmp/end")
    lines = b"".join(machine.stream_logs(job=job.id)).split()
    assert list(map(int, lines)) == list(range(1, int(shell(machine, "cat /tmp/n")) + 1))
    assert machine.jobs()[0].exit_code == 0


@pytest.mark.parametrize("sign", ["suspended", "suspended/devices"])
def test_a_supervisor_that_is_killed_while_it_suspends_loses_no_data(sign):
    machine = smolpack.Machine.create("busybox", name="a")
    shell(machine, "dd if=/dev/zero of=/tmp/big bs=1M count=150; echo kept > /file")
    folder, pid = find_machine(Library.default(), "a").folder, machine.info().pid
    if sign == "suspended":  # nothing has been flushed by then
        shell(machine, "sync")
    with ThreadPoolExecutor() as pool:
        suspending = pool.submit(machine.suspend)
        while not (folder / sign).exists():
            time.sleep(0.001)
        os.kill(pid, signal.SIGKILL)
        assert isinstance(suspending.exception(), smolpack.LaunchError)
    assert machine.info().state == "stopped"
    eventually(lambda: smolpack.gc() and not (folder / "suspended").exists())
    assert shell(machine, "cat /file") == "kept"


def test_a_sync_wakes_the_machine_and_a_handoff_stops_it_cleanly():
    Path("code").mkdir()
    service = "trap 'touch /workspace/bye; exit' TERM; sleep 600 & wait"
    options = {"command": service, "volumes": ["code:/code:staged"]}
    machine = smolpack.Machine.create("busybox", name="a", **options)
    shell(machine, "touch /code/new /tmp/kept")
    machine.suspend()
    with pytest.raises(smolpack.Error, match="not synced"):
        machine.delete()
    machine.sync()
    assert Path("code/new").exists()
    machine.suspend()
    with pytest.raises(smolpack.Error, match="is suspended"):
        machine.update(remove_volumes=["/code"])
    shell(machine, "ls /tmp/kept")

    machine.suspend()
    smolpack.handoff("a", "b", volume_contents="copy")
    assert machine.info().state == "stopped"
    moved = smolpack.Machine.get("b")
    assert moved.running
    shell(moved, "ls /workspace/bye")


def test_a_machine_with_9p_refuses_and_runs_on():
    Path("shared").mkdir()
    machine = smolpack.boot("busybox", name="a", volumes=["shared:/shared:9p"])
    with pytest.raises(smolpack.UnsupportedError, match="9p"):
        machine.suspend()
    machine.update(idle_action="suspend", idle_timeout=0.5)
    eventually(lambda: "cannot suspend" in (machine.info().error or ""), 60)
    assert machine.running


def test_an_idle_machine_suspends_and_its_memory_can_be_forked_and_saved():
    machine = smolpack.Machine.create("busybox", name="a", command="echo once; exit 4")
    shell(machine, "touch /tmp/kept")
    eventually(lambda: machine.info().exit_code == 4)
    machine.update(idle_action="suspend", idle_timeout=1)
    eventually(lambda: machine.info(usage=True).state == "suspended", 60)
    assert machine.wait(timeout=60)
    assert machine.info().stop_reason == "idle"
    machine.update(idle_timeout=0)

    (fork,) = machine.fork(["b"])
    shell(fork, "rm /tmp/kept")
    saved = machine.checkpoint(with_memory=True)
    shell(machine, "rm /tmp/kept")
    assert (machine.logs(), machine.info().exit_code) == (b"once\n", 4)

    machine.start_job(["sleep", "600"])
    machine.suspend()
    machine.rollback(saved)
    assert (machine.info().state, machine.jobs()[0].state) == ("stopped", "stopped")
    shell(machine, "ls /tmp/kept")
