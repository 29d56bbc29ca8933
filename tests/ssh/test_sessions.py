"""Shells and commands, with OpenSSH's client and a real guest."""

import os
import pty
import select
import signal
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import cli, eventually, free_port, need, noise, run
from helpers.downloads import PROJECT
from helpers.guides import examples, run_shell
from helpers.ssh_clients import Clients
from smolpack.api.ssh_config import machine_at

ACCOUNTS = "root:x:0:0::/root:/bin/missing\ndev:x:1000:1000::/home/dev:/bin/ash\ndb:x:70:70::/:/bin/false\n"


def read_until(descriptor, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([descriptor], [], [], 60)[0], seen
        seen += os.read(descriptor, 4096)


def test_commands_and_terminals(named, monkeypatch):
    monkeypatch.setenv("SOURCE", "hunter2")
    machine = smolpack.Machine.create(
        "busybox",
        name="My.Box",
        user="1000",
        workdir="/workspace",
        env={"LANG": "C.UTF-8"},
        secrets=["TOKEN=env:SOURCE"],
    )
    clients, host = Clients(), "My.Box.smolpack"
    machine.write_file("/etc/passwd", ACCOUNTS, user="0")
    facts = "id; pwd; env | sort; echo $0"
    expected = machine.exec(["/bin/ash", "-c", facts]).stdout
    assert b"TOKEN=hunter2" in expected
    assert cli("ssh", "My.Box", "--", facts).stdout == expected
    assert cli("ssh", "db@My.Box", "--", "echo", "a  $b", code=0).stdout == b"a  $b\n"
    assert cli("ssh", "root@My.Box", stdin=b"id -u; exit 3", code=3).stdout == b"0\n"
    assert (
        clients.ssh(
            "-oSetEnv=LANG=de_DE A=b", "root@my.box.smolpack", "echo $(id -u) $0 $LANG $A"
        ).stdout
        == b"0 /bin/sh C.UTF-8 b\n"
    )
    assert b"has no user 'nemo'" in clients.ssh(f"nemo@{host}", "id", code=255).stderr

    with clients.sharing(host):
        assert clients.ssh(host, facts).stdout == expected
        done = clients.ssh(host, "cat; echo b >&2; exit 7", stdin=b"\0\xff", code=7)
        assert (done.stdout, done.stderr) == (b"\0\xff", b"b\n")
        clients.ssh(host, "kill $$", code=143)
        clients.ssh("-s", host, "unknown", code=255)

        def echo(seed):
            data = noise(5_000_000 if seed == 0 else 1000, seed)
            return clients.ssh(host, "cat", stdin=data).stdout == data

        with ThreadPoolExecutor(16) as pool:  # sshd would stop at ten
            assert all(pool.map(echo, range(16)))

        with clients.started(host, "yes") as client:  # as in `ssh host yes | head`
            client.stdout.close()
            assert client.wait(60) == 128 + 13

        # Neither end reads. Other channels still work, and the command hears when its client goes.
        stuck = "trap 'touch /tmp/hup; exit' HUP; yes & sleep 1000 & wait"
        with open("/dev/zero") as zero, clients.started(host, stuck, stdin=zero) as client:
            assert client.stdout.read(2) == b"y\n"
            assert clients.ssh(host, "echo alive").stdout == b"alive\n"
        eventually(lambda: machine.glob("/tmp/hup"))

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    monkeypatch.setenv("TERM", "vt100")
    with clients.started(host, stdin=theirs, stdout=theirs) as client:
        read_until(ours, b"$ ")
        os.write(ours, b"echo $TERM $(stty size)\n")
        read_until(ours, b"vt100 30 100")
        termios.tcsetwinsize(ours, (40, 120))
        client.send_signal(signal.SIGWINCH)
        os.write(ours, b"sh -c 'until stty size | grep ^40; do :; done; exec sleep 1000'\n")
        read_until(ours, b"40 120")
        os.write(ours, b"\x03")
        read_until(ours, b"$ ")
        os.write(ours, b"exit $?\n")
        assert client.wait() == 130
    os.close(ours)
    os.close(theirs)


def test_a_connection_wakes_a_machine_and_keeps_it_until_it_is_stopped(named, monkeypatch):
    machine = smolpack.Machine.create("busybox", name="m", idle_timeout=1)
    home = Path("it's 100% \"#$HOME").absolute()
    home.symlink_to(named)
    with monkeypatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", home.name)
        clients = Clients()
    elsewhere = {"env": {"PATH": os.environ["PATH"]}, "cwd": "/"}
    farewell = "trap '' HUP; trap 'sleep 1; echo bye; exit 5' TERM; echo up; while :; do sleep 1 & wait; done"
    with clients.started("-s", "m.smolpack", "sftp", **elsewhere) as quiet:
        os.write(quiet.stdin.fileno(), b"\0\0\0\5\1\0\0\0\3")  # SFTP's greeting
        assert quiet.stdout.read(5)[4] == 2
        assert not machine.wait(timeout=3)
        with clients.started("m.smolpack", farewell) as busy:
            assert busy.stdout.readline() == b"up\n"
            machine.stop()
            assert (busy.stdout.read(), busy.wait()) == (b"bye\n", 5)
        assert quiet.wait() == 255
    with clients.started("-NR", f"/tmp/up:127.0.0.1:{free_port()}", "m.smolpack") as quiet:
        eventually(lambda: machine.running and machine.glob("/tmp/up"), 120)
        machine.stop()
        assert b"m has stopped" in quiet.stderr.read()
        assert quiet.wait() == 255
    assert not machine.running
    clients.ssh("m.smolpack", "true")
    assert machine.wait(timeout=120)
    assert machine.info().stop_reason == "idle"


def test_the_manuals_example(named):
    need("ssh")
    os.symlink(PROJECT / "examples", "examples")
    assert run_shell(*examples("docs/ssh.md", "sh")).endswith(b"Linux\nbox\nbox\n")


def test_names_and_errors_without_a_guest(tiny, monkeypatch):
    bundle, clients = tiny(), Clients()
    assert cli("ssh-config").stdout.decode() == clients.config.read_text()
    for name in ("Dev", "dev", "a.smolpack"):
        smolpack.Machine.create(bundle, name=name)
    assert [machine_at(f"{name}.smolpack").name for name in ("Dev", "dev", "A.smolpack")] == [
        "Dev",
        "dev",
        "a.smolpack",
    ]
    assert b"no machine called 'DEV'" in clients.ssh("DEV.smolpack", code=255).stderr
    assert b"no machine" in cli("ssh", "none", code=125).stderr
    cli("ssh", "--stdio", "dev", "--", "true", code=125)

    without = "import sys; sys.modules['asyncssh'] = None; from smolpack.cli.main import run; run(sys.argv[1:])"
    script = f"import os; os.dup2(1, 2); {without}"
    assert b"'.[ssh]'" in run(sys.executable, "-c", script, "ssh", "--stdio", "dev")

    monkeypatch.setenv("SMOLPACK_HOME", "two\nlines")
    with pytest.raises(smolpack.UsageError, match="line break"):
        smolpack.ssh_config()
