"""Handoffs of machines that boot, through a real sshd."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli, eventually, noise
from helpers.downloads import NATIVE, PROJECT
from helpers.guides import examples, run_shell
from smolpack.bundle.disk_cache import cached_path, matches
from smolpack.remote import source
from smolpack.remote.driver import handoff

THERE = "ssh://server/agent"
FOREIGN = "arm64" if NATIVE == "amd64" else "amd64"
UNAME = {"amd64": b"x86_64\n", "arm64": b"aarch64\n"}


def test_a_running_machine_goes_and_comes_back(cloud, monkeypatch):
    monkeypatch.setenv("TOKEN", "the laptop's")
    cloud.on_login("export TOKEN=servers")
    count = "while :; do echo $TOKEN >> /workspace/log; sleep 0.2; done"
    agent = smolpack.boot(
        "busybox", name="agent", detach=True, command=count, secrets=["TOKEN=env:TOKEN"]
    )
    agent.write_file("/big", noise(3 << 20))
    went = handoff("agent", THERE)
    assert went.bytes_moved_stopped < 1 << 20 < 3 << 20 < went.bytes_moved
    assert (agent.running, cloud.machine("agent").running) == (False, True)
    before = smolpack.open(went.checkpoint).read_file("/workspace/log")
    eventually(lambda: cloud.sh("agent", "cat /workspace/log").startswith(before + b"servers\n"))

    assert handoff(THERE, "agent").bytes_moved < 1 << 20
    assert (agent.running, cloud.machine("agent").running) == (True, False)
    assert agent.read_file("/big") == noise(3 << 20)
    eventually(lambda: b"servers\nthe laptop's\n" in agent.read_file("/workspace/log"))


def test_disks_that_were_unpacked_early_end_up_exact(cloud, monkeypatch):
    agent, save = smolpack.boot("busybox", name="agent"), source.save
    agent.write_file("/workspace/gone", noise(1 << 20, 1))

    def change_before_the_stop(library, request):
        if request.stop:
            agent.write_file("/workspace/new", noise(300_000, 2))
            agent.remove("/workspace/gone")
        return save(library, request)

    monkeypatch.setattr(source, "save", change_before_the_stop)
    went = handoff("agent", THERE)
    assert 300_000 < went.bytes_moved_stopped < 1 << 20
    with cloud.there():
        opened = smolpack.open(went.checkpoint)._opened
    assert matches(opened.part("workspace"), cached_path(opened, "workspace"))
    assert cloud.machine("agent").read_file("/workspace/new") == noise(300_000, 2)


def test_a_return_is_refused_for_a_changed_file_until_a_rollback(cloud):
    agent = smolpack.boot("busybox", name="agent")
    agent.stop()
    handoff("agent", THERE)
    cloud.sh("agent", "echo there > /workspace/note", stop_after=True)
    agent.exec("true")
    with pytest.raises(smolpack.Error, match="is running"):
        handoff(THERE, "agent")
    agent.exec("echo here > /workspace/note", stop_after=True)
    said = cli("handoff", THERE, "agent", code=1).stderr.decode()
    cli(*re.search(r"`smolpack (rollback .*?)`", said)[1].split())
    assert not handoff(THERE, "agent").started
    assert agent.read_file("/workspace/note") == b"there\n"


def test_a_source_that_is_woken_meanwhile_loses_nothing(cloud, monkeypatch):
    agent, mark = smolpack.boot("busybox", name="agent"), source.mark

    def wake_first(*arguments):
        monkeypatch.setattr(source, "mark", mark)
        agent.exec("echo late > /workspace/log")
        return mark(*arguments)

    monkeypatch.setattr(source, "mark", wake_first)
    handoff("agent", THERE)
    assert not agent.running
    assert cloud.sh("agent", "cat /workspace/log") == b"late\n"


def test_volumes_are_copied_and_the_source_is_left_alone(cloud):
    for path in ("code/inner", "inner", "cache"):
        os.makedirs(path)
    Path("code/main.py").write_text("ours")
    Path("code/link").symlink_to("/etc/hostname")
    Path("inner/deep").write_text("deep")
    Path("cache/kept").write_text("kept")
    agent = smolpack.Machine.create("busybox", name="agent", user="1000")
    agent.exec("mkdir /code; echo hidden > /code/hidden", user="0", stop_after=True)
    agent.update(volumes=["code:/code", "inner:/code/inner:ro", "cache:/tmp/cache"])
    went = handoff("agent", THERE, volume_contents="copy")
    assert [each.name for each in smolpack.open(went.checkpoint).list_dir("/code")] == ["hidden"]
    script = "ls /code; readlink /code/link; cat /code/inner/deep /tmp/cache/kept"
    shown = cloud.sh("agent", f"{script}; echo theirs > /code/main.py; touch /code/new")
    assert shown == b"inner\nlink\nmain.py\n/etc/hostname\ndeepkept"

    assert b"the volume at /code hides" in cli("handoff", THERE, "agent").stderr
    assert agent.read_file("/code/main.py") == Path("code/main.py").read_bytes() == b"ours"
    assert agent.bundle.read_file("/code/main.py") == b"theirs\n"


def test_edits_to_a_copied_volume_are_not_replaced_until_they_are_collected(cloud):
    def go(*flags, code=0):
        return cli(
            "handoff", "agent", THERE, "--volumes", "copy", *flags, code=code
        ).stderr.decode()

    def edit_there(script):
        cloud.sh("agent", f"cd /code; {script}", stop_after=True)
        handoff(THERE, "agent")

    os.mkdir("code")
    for name in ("edited", "deleted", "local"):
        Path("code", name).write_text("first\n")
    agent = smolpack.Machine.create("busybox", name="agent", volumes=["code:/code"])
    go()
    edit_there("echo theirs > edited; rm deleted; ln -s edited new")
    Path("code/local").write_text("ours\n")
    refusal = go(code=1)
    assert "/code/deleted (deleted), /code/edited, /code/new\n" in refusal
    assert go("--dry-run", code=1) == refusal

    cli(*shlex.split(re.search("`smolpack (extract .*?)`", refusal)[1]))
    shutil.copy("DIR/edited", "code")
    os.rename("DIR/new", "code/new")
    os.remove("code/deleted")
    go()
    assert cloud.sh("agent", "cat /code/*") == b"theirs\nours\ntheirs\n"

    edit_there("echo unwanted > local")
    assert "--discard-edits" in go(code=1)
    go("--discard-edits")
    assert cloud.sh("agent", "cat /code/local") == b"ours\n"
    assert not agent.running


def test_edits_stay_protected_when_another_volume_is_copied_first(cloud):
    for name in ("code", "data"):
        os.mkdir(name)
        Path(name, "file").write_text("first\n")
    smolpack.Machine.create("busybox", name="agent", volumes=["code:/code", "data:/data"])
    cli("handoff", "agent", THERE, "--volumes", "copy")
    cloud.sh("agent", "echo theirs > /code/file", stop_after=True)
    handoff(THERE, "agent")
    os.mkdir("there")
    cli("handoff", "agent", THERE, "--volumes", "copy", "-v", f"{Path('there').resolve()}:/code")
    refusal = cli("handoff", "agent", "ssh://server/other", "--volumes", "copy", code=1).stderr
    assert b"/code/file" in refusal


def test_to_another_architecture_and_back(cloud):
    Path("Smolfile").write_text(SMALL_MACHINE + "net = true\n")
    Path("code").mkdir()
    Path("code/main.py").write_text("code\n")
    smolpack.build(".", platform=NATIVE, output="native.smolmachine")
    foreign = smolpack.build(".", platform=FOREIGN)
    agent = smolpack.boot(foreign, name="agent", net=False, env={"A": "b"}, volumes=["code:/code"])
    agent.exec("echo work > /workspace/a; mkdir -p /root; echo home > /root/a; echo > /installed")
    with pytest.raises(smolpack.UnsupportedError, match="--onto"):
        handoff("agent", THERE, volume_contents="omit")
    assert handoff("agent", THERE, volume_contents="omit", emulate=True, dry_run=True).started

    went = handoff("agent", THERE, onto="native.smolmachine", volume_contents="copy")
    assert went.left_behind == ["/installed"]
    assert cloud.machines()["agent"].settings.network is None
    script = "uname -m; echo $A; cat /workspace/a /root/a /code/main.py"
    shown = cloud.sh("agent", f"{script}; echo more >> /workspace/a")
    assert shown == UNAME[NATIVE] + b"b\nwork\nhome\ncode\n"

    cli("handoff", THERE, "agent", "--onto", went.checkpoint)
    shown = agent.exec(f"{script}; ls /installed").stdout
    assert shown == UNAME[FOREIGN] + b"b\nwork\nmore\nhome\ncode\n/installed\n"


@pytest.fixture
def clone(cloud, monkeypatch):
    """A working folder that has the examples, and in which `ssh server` logs in."""
    smolfile = shutil.copytree(PROJECT / "examples", Path("examples")) / "agent/Smolfile"
    smolfile.write_text(SMALL_MACHINE + smolfile.read_text())  # so that its boots are warm
    Path("ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {cloud.sshd}/ssh_config "$@"')
    Path("ssh").chmod(0o755)
    monkeypatch.delenv("SMOLPACK_SSH")
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{Path(sys.executable).parent}", prepend=":")


def test_the_readmes_uses(clone, repository, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    uses = [each for each in examples("README.md", "sh") if each.test]
    shown = run_shell(*uses, replace={"registry.example.com/team": repository})
    assert re.search(rb"Passed on .*Running on .*Started on the laptop", shown, re.S)
    (removal,) = (each for each in smolpack.history("agent") if each.command)
    assert shown.endswith(f"{removal.id}\n".encode())


def test_the_guides_commands(clone, cloud, repository):
    direct, push, boot = examples("docs/handoff.md", "sh")
    ours = {"registry.example.com/team/agent": repository}
    notes = b"- [x] Began on the laptop\n- [x] Went on at the server\n"
    assert run_shell(direct).endswith(notes)
    run_shell(push, replace=ours)
    cloud.clear()
    with cloud.there():
        assert run_shell(boot, replace=ours).endswith(notes)
