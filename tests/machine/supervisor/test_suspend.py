import socket
import time

import pytest
import requests
from msgspec.structs import replace

import smolpack
from helpers import cli, eventually, free_port
from helpers.machines import shell
from helpers.processes import children, process_table
from smolpack.library.library import Library
from smolpack.machine.record import find_machine

pytestmark = pytest.mark.usefixtures("named")

SERVICE = "trap 'echo bye > /workspace/bye; exit' TERM; echo up; while :; do sleep 600 & wait; done"
AWAIT_GO = "until [ -e /tmp/go ]; do sleep 0.1; done"


def stored(name="a"):
    return find_machine(Library.default(), name)


def test_processes_jobs_and_ports_continue_and_a_stop_is_still_clean(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter22")
    port = free_port()
    options = {"secrets": ["TOKEN=env:TOKEN"], "ports": [f"{port}:80"]}
    machine = smolpack.Machine.create("busybox", name="a", command=SERVICE, **options)
    shell(machine, "echo kept > /tmp/index.html; httpd -h /tmp")
    machine.start_job(f"printf 'before hun'; touch /tmp/began; {AWAIT_GO}; echo ter22; exit 7")
    terminal = machine.spawn(
        "trap 'touch /tmp/hup; exit' HUP; echo; sleep 9 & wait", terminal=(9, 9)
    )
    terminal.read()
    eventually(lambda: machine.logs(job=1) == b"before ")
    pid = machine.info().pid
    started = {pid, *children(pid)}

    cli("suspend", "a")
    eventually(lambda: not started & process_table().keys())
    with pytest.raises(smolpack.LaunchError, match="suspended"):
        terminal.wait()
    assert b"a     suspended" in cli("ps", "a").stdout
    assert machine.jobs()[0].state == "suspended"
    machine.suspend()
    smolpack.gc()
    machine.checkpoint()
    assert b"only after a stop: cpus" in cli("update", "a", "--cpus", "2").stderr
    with socket.create_server(("127.0.0.1", port)), pytest.raises(smolpack.Error, match=str(port)):
        machine.start()

    for _ in range(2):
        assert machine.info().state == "suspended"
        before = time.time()
        assert before - 1 <= int(shell(machine, "date +%s")) <= time.time()
        assert machine.resumed
        assert requests.get(f"http://127.0.0.1:{port}", timeout=30).text == "kept\n"
        machine.suspend()
    shell(machine, "touch /tmp/go; until [ -e /tmp/hup ]; do sleep 0.1; done")
    assert b"".join(machine.stream_logs(job=1)) == b"before [secret]\n"
    assert (machine.jobs()[0].state, machine.jobs()[0].exit_code) == ("exited", 7)

    machine.update(remove_secrets=["TOKEN"])
    machine.suspend()
    with pytest.raises(smolpack.UsageError, match="secrets"):
        machine.checkpoint(with_memory=True)
    machine.update(secrets=["TOKEN=env:TOKEN"])
    monkeypatch.delenv("TOKEN")
    machine.stop()
    assert machine.info().state == "stopped"
    assert not (stored().folder / "suspended").exists()
    assert machine.checkpoint().read_file("/workspace/bye") == b"bye\n"
    assert machine.logs() == b"up\n"


def test_a_suspend_or_a_resume_that_fails_loses_no_data():
    machine = smolpack.Machine.create("busybox", name="a")
    shell(machine, "touch /tmp/kept")
    (stored().folder / "suspended").touch()  # so that the memory has nowhere to go
    with pytest.raises(smolpack.Error, match="exists"):
        machine.suspend()
    shell(machine, "ls /tmp/kept; echo unsynced > /file")
    (stored().folder / "suspended").unlink()
    machine.start_job(["sleep", "600"])
    machine.suspend()

    def upgrade_qemu(record):
        needs = {**record.suspended.needs, "QEMU": "1.0"}
        return replace(record, suspended=replace(record.suspended, needs=needs))

    stored().change(upgrade_qemu)
    woken = cli("exec", "a", "--", "sh", "-c", "cat /file; ls /tmp")
    assert woken.stdout == b"unsynced\n"
    assert b"boots from its disks only: its QEMU was 1.0" in woken.stderr
    assert machine.jobs()[0].state == "crashed"

    machine.update(idle_action="suspend", idle_timeout=0.5)
    assert machine.wait(timeout=60)
    assert (machine.info().state, machine.info().stop_reason) == ("suspended", "idle")
    machine.stop(timeout=0)
    assert machine.info().state == "stopped"
    assert b"is stopped" in cli("suspend", "a").stderr
