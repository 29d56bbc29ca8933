"""The short path of `start`, `exec` and `stop`, and spare supervisors."""

import os
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import psutil
import pytest
from hypothesis import given, settings, strategies as st

import smolpack
from helpers import cli, eventually
from smolpack.api.commands import checked_call
from smolpack.cli import main, run, shortcut
from smolpack.machine.supervisor import messages, spawning
from smolpack.support import documents

WORDS = st.sampled_from(
    [
        *(["-i"], ["--interactive"], ["--stop-after"], ["-t"], ["-e"], ["-w"], ["other"], [""]),
        *(["-e", each] for each in ("A=1", "A=", "A=b=c", "é=\n", "=x", "PATH", "A B=-i")),
        *(["--workdir", each] for each in ("/a b", "relative", "", "-i", " ")),
    ]
)


@settings(max_examples=300)
@given(st.lists(WORDS, max_size=3), st.lists(WORDS, max_size=2), st.lists(WORDS, max_size=2))
def test_it_reads_a_command_line_as_the_full_parser_does_or_not_at_all(before, after, command):
    words = [word for some in (*before, ["agent"], *after, ["--"], *command) for word in some]
    try:
        name, request, interactive = vars(shortcut.parse_exec(words)).values()
    except ValueError:
        return
    with (
        mock.patch.object(smolpack.Machine, "get") as get,
        mock.patch.object(run, "attach") as attach,
    ):
        attach.return_value.exit_code = 0
        assert main.run(["exec", *words]) == 0
    (_, command, how), flags = attach.call_args
    assert not how["env_file"]
    call = checked_call(command, how["env"], how["workdir"], how["user"], how["timeout"])
    assert messages.decode(documents.dump(request)) == messages.Run(call, how["stop_after"])
    assert (name, interactive, False) == (*get.call_args.args, flags["interactive"], flags["tty"])


@pytest.fixture
def agent(named):
    return smolpack.Machine.create("busybox", name="agent")


def test_the_usual_commands_import_nothing_large(agent):
    agent.exec("true", stop_after=True)  # a first start has notes to print
    script = "cat; echo $A $PWD; exit 3"
    for words, code, output in (
        (
            ["exec", "-i", "agent", "-e", "A=b", "-w", "/tmp", "--", "sh", "-c", script],
            3,
            b"in b /tmp\n",
        ),
        (["stop", "agent"], 0, b""),
        (["start", "agent"], 0, b""),
        (["start", "agent"], 0, b""),
        (["stop", "agent"], 0, b""),
        (["exec", "agent", "--stop-after", "--", "echo"], 0, b"\n"),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "smolpack", *words]
        done = subprocess.run(command, input=b"in ", capture_output=True)
        imported = {line.rpartition(b"|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, done.stdout, b"smolpack.cli.shortcut" in imported) == (
            code,
            output,
            True,
        )
        assert not imported & {b"click", b"msgspec", b"lazy_loader", b"smolpack.api"}
        assert not imported & {b"typing", b"pathlib"}
    assert not agent.running


def test_its_failures_read_as_usual(agent):
    agent.start()
    words = ("-w", "/missing", "--", "true")
    short, full = (cli("exec", "agent", *more, *words, code=125) for more in ((), ("-u", "0")))
    assert short.stderr == full.stderr
    assert b"cannot change directory to /missing" in short.stderr


def test_a_start_shows_its_steps_and_their_failure(named):
    smolpack.Machine.create("busybox", name="agent", on_start=["printf said; exit 3"])
    short, full = (cli("start", *names, code=1) for names in (["agent"], ["agent"] * 2))
    assert (short.stderr, b"said\nerror: " in short.stderr) == (full.stderr, True)


def test_a_supervisor_takes_no_lock_if_the_start_needs_a_secret(named, monkeypatch):
    monkeypatch.setenv("KEY", "private")
    machine = smolpack.Machine.create("busybox", name="agent", secrets=["A=env:KEY"])
    assert spawning.start_unaided("agent", machine._backend.stored.folder) is None
    assert cli("exec", "agent", "--", "sh", "-c", "echo $A").stdout == b"private\n"


def spares():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):  # a zombie too, such as the last call's supervisor
            found += [child] * (child.cmdline()[-3:-1] == ["smolpack.machine.supervisor", "agent"])
    return found


def test_a_loop_of_calls_keeps_one_spare_which_holds_nothing(agent, monkeypatch):
    def call():
        parent = agent.exec("echo x >> /workspace/count; wc -l < /workspace/count", stop_after=True)
        return int(parent.stdout)

    assert (call(), spares()) == (1, [])
    assert call() == 2
    (spare,) = spares()
    assert cli("exec", "agent", "--stop-after", "--", "echo", "up").stdout == b"up\n"
    agent.start()
    assert agent.info().pid == spare.pid
    agent.stop()

    assert call() == 3
    eventually(lambda: len(spares()) == 1)
    (killed := spares()[0]).kill()
    eventually(lambda: not psutil.pid_exists(killed.pid))
    assert call() == 4
    eventually(lambda: len(spares()) == 1)
    (stale,) = spares()
    monkeypatch.setenv("SMOLPACK_GUEST_TIMEOUT", "99s")
    agent.start()
    assert psutil.Process(agent.info().pid).environ()["SMOLPACK_GUEST_TIMEOUT"] == "99s"
    agent.stop()
    eventually(lambda: not psutil.pid_exists(stale.pid))

    monkeypatch.setattr(spawning, "_KEPT_FOR", 0.1)
    assert call() == 5
    eventually(lambda: not spares())
    assert os.path.getsize(agent._backend.stored.supervisor_log) == 0
