"""What people expect of any command."""

import importlib
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import smolpack
from helpers import SMOLPACK, cli, eventually, need, noise, run
from smolpack.cli.main import MODULES
from smolpack.support.text import format_age, format_duration, parse_duration


@pytest.mark.parametrize("name", MODULES)
def test_help_has_examples_and_their_flags_exist(name):
    command = getattr(
        importlib.import_module(f"smolpack.cli.{MODULES[name]}"), name.replace("-", "_")
    )
    examples = re.findall(rf"smolpack {name}\b(.*)", command.help.partition("\b")[2])
    assert examples
    commands = [command, *getattr(command, "commands", {}).values()]
    flags = {flag for each in commands for parameter in each.params for flag in parameter.opts}
    for example in examples:
        used = re.findall(r" (--[a-z-]+)", example.partition(" -- ")[0])
        assert set(used) <= flags


def test_bash_completes_commands_flags_machines_and_bundles(tiny, monkeypatch):
    need("bash")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    smolpack.Machine.create(tiny(name="app"), name="agent")

    def complete(line):
        words = line.split(" ")
        script = f"""eval "$(smolpack completion bash)"; COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}
            _smolpack_completion smolpack; echo "${{COMPREPLY[@]}}" """
        return run("bash", "-c", script).decode().split()

    assert complete("smolpack ch") == ["check", "checkpoint"]
    assert complete("smolpack build --pl") == ["--platform", "--plain-http"]
    assert complete("smolpack stop ") == complete("smolpack exec a") == ["agent"]
    assert complete("smolpack boot a") == ["app"]
    for line in ("inspect a", "files a", "cat a", "extract a", "diff a", "diff app a"):
        assert complete(f"smolpack {line}") == ["agent", "app"]
    assert complete("smolpack create app --name a") == []
    for shell in ("zsh", "fish"):
        assert f"{shell}_complete".encode() in cli("completion", shell).stdout


def on_a_terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
    shown = bytearray()
    with subprocess.Popen([*SMOLPACK, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return bytes(shown)


def test_colour_and_bars_are_for_a_terminal_and_no_color_is_obeyed(tiny):
    tiny(name="app")
    colour = rb"\x1b\[[0-9;]*[1-9][0-9;]*m"
    for number, arguments in enumerate(
        [["inspect", "absent"], ["bundles"], ["push", "app", "oci:{}"]]
    ):
        assert re.search(colour, on_a_terminal(*(each.format(f"a{number}") for each in arguments)))
        plain = on_a_terminal(*(each.format(f"b{number}") for each in arguments), NO_COLOR="1")
        assert not re.search(colour, plain)
    assert re.fullmatch(
        rb"Pushed oci:c: [\d.]+ k?B sent, 0 B reused\n", cli("push", "app", "oci:c").stderr
    )
    assert re.fullmatch(
        rb"Pushed oci:c: 0 B sent, [\d.]+ k?B reused\n", cli("push", "app", "oci:c").stderr
    )


def test_a_closed_pipe_ends_it_quietly(tiny):
    tiny({"big": noise(3_000_000)}, name="app")
    for arguments in (
        ["cat", "app", "/big"],
        ["inspect", "app"],
        ["bundles", "--json"],
        ["--help"],
    ):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run([*SMOLPACK, *arguments], stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        assert (done.returncode, done.stderr) == (141, b""), arguments


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_it_quietly_and_leaves_nothing(home, number):
    with subprocess.Popen(
        [*SMOLPACK, "build", "--image", "-", "-o", "out"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: list(home.glob("tmp/*/spool")))
        process.send_signal(number)
        assert (process.wait(), process.stderr.read().strip()) == (128 + number, b"")
    assert (os.listdir(home / "tmp"), os.listdir()) == ([], ["home"])


def test_inspect_and_ps_speak_in_the_units_that_people_use(tiny):
    Path("Smolfile").write_text(
        'net = true\nsmolpack.idle_timeout = "10m"\nhealth = { exec = ["a b"], interval = "90s" }'
    )
    tiny(smolfile=".", name="app")
    shown = re.sub(" +", " ", cli("inspect", "app").stdout.decode())
    for line in ("idle_timeout 10m", "network any public address", "exec: 'a b'", "interval: 90s"):
        assert f"{line}\n" in shown
    smolpack.Machine.create("app", name="agent")
    assert re.search(rb"agent +stopped +app +just now +- +- +[\d.]+ kB$", cli("ps").stdout.strip())
    assert [format_age(each) for each in (-5, 61, 7300, 200_000)] == [
        "just now",
        "1 minute ago",
        "2 hours ago",
        "2 days ago",
    ]


@given(st.integers(0, 99_999))
def test_a_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
