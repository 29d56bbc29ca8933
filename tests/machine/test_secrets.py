import os
from pathlib import Path

import smolpack
from helpers import SMALL_MACHINE, cli, eventually, run
from helpers.processes import children
from helpers.ssh import agent as agent
from smolpack.guest import ssh_agent
from smolpack.support.files import data_ranges


def test_a_secret_reaches_commands_and_no_file_log_or_process_list(named, monkeypatch):
    first, second = (os.urandom(12).hex() for _ in range(2))
    monkeypatch.setenv("HOST_TOKEN", first)
    Path("key").write_text(f"{second}\n")
    Path("Smolfile").write_text('smolpack.on_start = ["echo step $A"]')
    secrets = ["--secret", "A=env:HOST_TOKEN", "--secret", "B=file:key"]
    script = "echo $A > /dev/console; echo $A and $B; exec sleep 600"
    started = cli(
        "boot", "busybox", "-s", ".", "--name", "a", "-d", *secrets, "--", "sh", "-c", script
    )
    assert b"step [secret]" in started.stderr
    machine = smolpack.Machine.get("a")
    assert machine.exec("echo $A $B").stdout.decode() == f"{first} {second}\n"
    eventually(lambda: machine.logs() == b"step [secret]\n[secret] and [secret]\n")
    eventually(lambda: b"[secret]" in machine.logs("console"))

    pid = machine.info().pid
    listed = run("ps", "eww", "-p", ",".join(map(str, [pid, *children(pid)])))
    assert b"PATH=" in listed
    assert first.encode() not in listed
    machine.stop()
    for path in filter(Path.is_file, named.rglob("*")):
        with path.open("rb") as file:
            for start, end in data_ranges(file.fileno()):
                data = os.pread(file.fileno(), end - start, start)
                assert first.encode() not in data, path
                assert second.encode() not in data, path

    monkeypatch.delenv("HOST_TOKEN")
    assert b"needs $HOST_TOKEN" in cli("start", "a", code=4).stderr
    monkeypatch.setenv("HOST_TOKEN", "rotated")
    monkeypatch.chdir("/")
    assert machine.exec("echo $A $B").stdout.decode() == f"rotated {second}\n"
    machine.update(remove_secrets=["B"])
    assert machine.exec("echo $A $B").stdout == b"rotated\n"


def test_the_guest_signs_with_the_hosts_agent_and_cannot_change_it(named, agent, debian):
    with smolpack.boot(debian, ssh_agent=True, user="nobody", workdir="/tmp") as machine:
        script = "ssh-add -L > key.pub & ssh-add -l; wait; echo text | ssh-keygen -q -Y sign -n test -f key.pub; ssh-add -D"
        done = machine.exec(script)
    listed, signature = done.stdout.split(b"\n", 1)
    assert (b"the-key" in listed, done.exit_code) == (True, 1)
    Path("signature").write_bytes(signature)
    run("ssh-keygen", "-Y", "check-novalidate", "-n", "test", "-s", "signature", input=b"text\n")
    assert b"the-key" in run("ssh-add", "-l")


def test_nonsense_for_the_agent_is_refused_and_a_split_request_is_answered(agent):
    connection = ssh_agent._Connection(agent)
    refused = [b"\0\0\0\x01\x05"]
    assert list(connection.answers(b"\0\0\0\0")) == refused
    assert list(connection.answers(b"\xff\xff\xff\xffx")) == refused
    assert list(connection.answers(b"\0\0\0")) == []
    assert b"the-key" in next(connection.answers(b"\x01\x0b"))
    connection.close()


def test_an_agent_that_was_granted_and_is_missing_is_an_error(named, monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    assert b"SSH_AUTH_SOCK" in cli("boot", "busybox", "--ssh-agent", code=125).stderr


CREDENTIAL = """
[secrets]
KEY = { from_env = "KEY" }
OTHER = { from_env = "OTHER" }

[[network.credentials]]
name = "api"
environment_variable = "KEY"
allowed_hosts = ["api.example.com"]
"""


def test_a_secret_that_a_credential_names_never_reaches_the_guest(named, monkeypatch):
    monkeypatch.setenv("KEY", "real-value")
    monkeypatch.setenv("OTHER", "other-value")
    Path("Smolfile").write_text(SMALL_MACHINE + 'init = ["env > /init-env"]' + CREDENTIAL)
    smolpack.build(".", output="built")
    for source in (
        [],
        ["busybox", "-s", "Smolfile"],
        ["built", "--secret", "KEY=env:KEY", "--secret", "OTHER=env:OTHER"],
    ):
        done = cli("boot", *source, "--", "sh", "-c", "env; cat /init-env")
        assert done.stdout.count(b"other-value") == 2
        assert b"real-value" not in done.stdout
        is_granted = "built" not in source
        assert done.stdout.count(b"KEY=SMOL_PLACEHOLDER_") == 1 + is_granted
        assert (b"KEY is withheld" in done.stderr) != is_granted
    assert b"--secret KEY" not in cli("create", "built", "--name", "a").stderr

    # This machine has the grant before it has the bundle, as one from an older release would.
    machine = smolpack.Machine.create("busybox", name="b", secrets=["KEY=env:KEY"])
    machine.rollback("built")
    assert b"KEY is withheld" in cli("start", "b").stderr
    assert b"real-value" not in machine.exec("env").stdout
