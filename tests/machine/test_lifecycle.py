import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, SMOLPACK, cli, cli_json, eventually, need, run
from helpers.processes import children, process_table, qemu_of
from smolpack.library.library import Library
from smolpack.machine.record import find_machine

pytestmark = pytest.mark.usefixtures("named")


@pytest.fixture
def machine(named):
    return smolpack.Machine.create("busybox", name="agent")


def check_disks(name):
    need("qemu-img", "e2fsck")
    stored = find_machine(Library.default(), name)
    for chain in stored.record().disks.values():
        node = {
            "driver": "raw",
            "file": {"driver": "file", "filename": str(stored.folder / chain.base)},
        }
        for overlay in reversed(chain.overlays):
            file = {"driver": "file", "filename": str(stored.folder / overlay)}
            node = {"driver": "qcow2", "file": file, "backing": node}
        run("qemu-img", "convert", "-O", "raw", f"json:{json.dumps(node)}", "flat")
        assert b"needs_recovery" not in run("dumpe2fs", "-h", "flat")
        assert b"?" not in run("e2fsck", "-fn", "flat")


def test_a_stop_keeps_the_disks_and_nothing_else():
    assert cli("create", "busybox", "--name", "agent").stdout == b"agent\n"
    assert [(each["name"], each["state"]) for each in cli_json("ps")] == [("agent", "stopped")]
    places = "/kept /workspace/kept /tmp/lost /run/lost /dev/shm/lost"
    cli("exec", "agent", "--", "sh", "-c", f"touch {places}; sleep 600 &")
    (listed,) = cli_json("ps")
    assert (listed["state"], listed["bundle"]) == ("running", smolpack.open("busybox").id)
    started = {listed["pid"], *children(listed["pid"])}
    assert os.getsid(listed["pid"]) != os.getsid(0)  # so it outlives the terminal

    cli("stop", "agent")
    eventually(lambda: not started & process_table().keys())
    assert b"agent  stopped  busybox" in cli("ps").stdout
    check_disks("agent")
    seen = cli(
        "exec",
        "agent",
        "--",
        "sh",
        "-c",
        f"ls {places}; hostname -i; hostname; pidof sleep",
        code=1,
    )
    assert seen.stdout.split() == [b"/kept", b"/workspace/kept", b"127.0.1.1", b"agent"]

    assert b"is running" in cli("rm", "agent", code=1).stderr
    cli("rm", "-f", "agent")
    assert cli_json("ps") == []
    assert not os.listdir(Library.default().folder("machines"))


@pytest.mark.parametrize("victim", ["qemu", "supervisor", "both"])
def test_what_was_synced_survives_a_kill(machine, victim):
    machine.exec("echo one > /kept; echo two > /workspace/kept; sync")
    supervisor = machine.info().pid
    qemu = qemu_of(supervisor)
    waiting = machine.spawn(["sleep", "600"])
    for pid in {"qemu": [qemu], "supervisor": [supervisor], "both": [qemu, supervisor]}[victim]:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(smolpack.LaunchError):
        waiting.wait()
    assert machine.wait(timeout=60)
    assert (machine.info().state, machine.info().stop_reason) == ("stopped", "crashed")
    assert machine.exec(["cat", "/kept", "/workspace/kept"]).stdout == b"one\ntwo\n"
    assert qemu not in process_table()


def test_a_qemu_that_lingers_keeps_another_off_its_disks(machine, monkeypatch):
    machine.start()
    supervisor = machine.info().pid
    qemu = qemu_of(supervisor)
    (watchdog,) = children(supervisor).keys() - {qemu}
    try:
        for pid in (watchdog, supervisor):
            os.kill(pid, signal.SIGKILL)
        assert machine.wait(timeout=60)
        monkeypatch.setattr("smolpack.machine.supervisor.link._LOCK_WAIT", 0.2)
        with pytest.raises(smolpack.LaunchError, match="is still using the disks"):
            machine.start()
    finally:
        os.kill(qemu, signal.SIGKILL)


def test_racing_calls_each_run_once_and_the_last_stops_it(machine):
    def call(number):
        if number % 5 == 4:
            return smolpack.Machine.get("agent").start() or 0
        return machine.exec(f"echo {number} >> /log", stop_after=True).exit_code

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(call, range(15))) == {0}
    command = [*SMOLPACK, "exec", "agent", "--stop-after", "--", "sh", "-c", "echo x >> /log"]
    assert [each.wait() for each in [subprocess.Popen(command) for _ in range(4)]] == [0] * 4
    machine.wait(timeout=60)
    lines = machine.exec(["cat", "/log"], stop_after=True).stdout.decode().split()
    assert sorted(lines) == sorted([*(str(n) for n in range(15) if n % 5 != 4), *"xxxx"])
    assert not machine.running
    check_disks("agent")


def test_stop_after_waits_for_other_calls_and_commits_meanwhile(machine):
    other = machine.spawn(["cat"])
    machine.exec("echo committed > /workspace/file", stop_after=True)
    assert machine.running
    os.kill(qemu_of(machine.info().pid), signal.SIGKILL)
    machine.wait()
    other = machine.spawn(["cat"])
    assert machine.exec("cat /workspace/file", stop_after=True).stdout == b"committed\n"
    other.close_stdin()
    assert other.wait() == 0
    assert (machine.running, machine.info().stop_reason) == (False, "stop-after")


def test_exec_as_json_with_its_flags_and_codes(machine):
    script = "cat; echo $A $PWD $(id -u); printf 'e\\377' >&2; exit 3"
    flags = ["-i", "-e", "A=b", "-w", "/tmp", "-u", "7", "--json"]
    result = json.loads(
        cli("exec", "agent", *flags, "--", "sh", "-c", script, stdin=b"in ", code=3).stdout
    )
    timing = result.pop("timing")
    assert result == {
        "exit_code": 3,
        "stdout": "in b /tmp 7\n",
        "stderr": "e\ufffd",
        "truncated": False,
        "timed_out": False,
    }
    assert timing.keys() == {"queue_ms", "execute_ms"}
    assert min(timing.values()) > 0
    slow = ["--timeout", "0.5s", "--json", "--", "sh", "-c", "sleep 600 & sleep 600"]
    assert json.loads(cli("exec", "agent", *slow, code=124).stdout)["timed_out"]
    eventually(lambda: machine.exec(["pidof", "sleep"]).exit_code == 1)
    assert cli("exec", "agent", "-t", "--", "tty").stdout.startswith(b"/dev/pts/")
    cli("exec", "agent", "--", "absent", code=127)
    assert b"no user 'ghost'" in cli("exec", "agent", "-u", "ghost", "--", "id", code=125).stderr


def test_a_time_out_needs_no_client_and_leftovers_take_no_room(machine):
    command = [*SMOLPACK, "exec", "agent", "--timeout", "2s", "--", "sh", "-c", "echo; sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: machine.exec("ps | grep -c '[s]leep'").stdout == b"0\n")
        finally:
            client.send_signal(signal.SIGCONT)
    assert client.returncode == 124
    with pytest.raises(smolpack.UsageError, match="seconds"):
        machine.exec("true", timeout="5m")
    assert {machine.exec("read x < /dev/ptmx &").exit_code for _ in range(260)} == {0}


def test_a_command_ends_with_its_client(machine):
    command = [*SMOLPACK, "exec", "agent", "--", "sh", "-c", "echo; sleep 600 & sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.kill()
    eventually(lambda: machine.exec(["pidof", "sleep"]).exit_code == 1)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["exec", "absent", "--", "true"], 125, b"no machine called"),
        (["exec", "agent"], 125, b"Give a command"),
        (["start", "agent", "absent"], 4, b"no machine called"),
        (["create", "busybox", "--name", "agent"], 1, b"already a machine"),
        (["create", "busybox", "--name", "../x"], 2, b"not a valid machine name"),
        (["create", "busybox", "--name", "b", "-v", "absent:/x"], 4, b"not a folder"),
        (["create", "busybox", "--name", "b", "--idle-timeout", "soon"], 2, b"duration"),
        (["boot", "busybox", "-d"], 125, b"needs a name"),
        (["update", "agent", "--storage", "1"], 2, b"cannot shrink"),
        (["update", "agent", "--remove-allow-host", "example.com"], 4, b"no allowed host"),
    ],
)
def test_mistakes_change_nothing(machine, arguments, code, words):
    before = smolpack.machines()
    assert words in cli(*arguments, code=code).stderr
    assert smolpack.machines() == before


def test_update_applies_what_it_can_at_once_and_says_what_must_wait(machine):
    machine.exec("echo kept > /workspace/file")
    changes = ["-e", "A=new", "-w", "/made", "--storage", "24", "--allow-host", "example.com"]
    said = cli("update", "agent", *changes).stderr
    assert b"next start: storage, the network" in said
    assert machine.exec("echo $A $PWD").stdout == b"new /made\n"
    machine.update(remove_allow_hosts=["Example.com."])
    assert machine.info().settings.network == smolpack.Network(allow_hosts=())
    machine.update(net=False)
    machine.stop()
    for _ in range(2):
        seen = machine.exec("cat /workspace/file; stat -f -c %b /workspace", stop_after=True)
        kept, blocks = seen.stdout.split()
        assert (kept, round(int(blocks) * 4096 / 2**30 / 0.98)) == (b"kept", 24)
    check_disks("agent")


def test_boot_with_a_name_keeps_the_machine():
    done = cli("boot", "busybox", "--name", "kept", "--", "sh", "-c", "echo 1 > /x; exit 4", code=4)
    assert b"still running" in done.stderr
    assert cli("exec", "kept", "--", "cat", "/x").stdout == b"1\n"
    cli("boot", "busybox", "--name", "broken", "-u", "ghost", "--", "true", code=125)
    assert [each.name for each in smolpack.machines()] == ["kept"]


def test_a_machine_needs_neither_its_bundles_name_nor_the_caches(kit_template, new_home):
    shutil.copytree(kit_template, new_home())
    Path("Smolfile").write_text(SMALL_MACHINE + 'init = ["echo once >> /log"]')
    smolpack.build(name="gone", init=False)
    with smolpack.Machine.create("gone", name="agent") as machine:
        machine.start(cold=True)
        smolpack.remove_bundles("gone")
        (Library.default().folder("machines") / ("0" * 24)).mkdir()
        smolpack.gc()
        assert len(os.listdir(Library.default().folder("machines"))) == 1
        machine.stop()
        machine.start(cold=True)
        assert machine.exec(["cat", "/log"]).stdout == b"once\n"
    assert machine.running
    machine.delete(force=True)
    assert smolpack.gc().bundles_removed == 1
    with pytest.raises(smolpack.NotFoundError, match="removed"):
        machine.start()


def test_new_init_steps_run_once_at_the_next_start(named):
    def write_steps(*words):
        steps = [f"echo {word} >> /steps" for word in words]
        Path("Smolfile").write_text(SMALL_MACHINE + f"init = {json.dumps(steps)}")

    write_steps("built")
    machine = smolpack.boot(smolpack.build("."), name="a")
    assert b"init" not in cli("update", "a", "-s", "Smolfile").stderr
    write_steps("built", "added")
    assert b"will run when a next starts" in cli("update", "a", "-s", "Smolfile").stderr
    machine.stop()
    assert machine.exec("cat /steps", stop_after=True).stdout == b"built\nadded\n"
    for words in (["built"], ["built", "added"]):
        write_steps(*words)
        machine.update(smolfile=".")
    assert machine.exec("cat /steps").stdout == b"built\nadded\n"
    write_steps("on-the-new-bundle")
    machine.update(smolfile=".", bundle="busybox")
    assert machine.read_file("/steps") == b"on-the-new-bundle\n"
