"""With --json, stdout is one JSON document, however the command ends."""

import json
import os
import signal
import subprocess
import sys

import pytest

import smolpack
from helpers import SMOLPACK, eventually
from smolpack.cli import main


@pytest.fixture
def failure(capfd):
    def run(*arguments, code):
        assert main.run(list(arguments)) == code
        shown = capfd.readouterr()
        if not shown.out:
            return None
        ((key, error),) = json.loads(shown.out).items()
        assert (key, list(error)) == ("error", ["type", "message", "hint"])
        assert shown.err.startswith("error: ")
        return error

    return run


def test_every_command_reports_a_usage_error(failure):
    for name in [*main.MODULES, "trust add", "nonsense"]:
        code = 125 if name in main._RUN_GUEST_COMMANDS else 2
        error = failure(*name.split(), "--unheard-of", "--json", code=code)
        assert error["type"] == "UsageError", name


def test_an_error_keeps_its_class_hint_and_exit_code(failure):
    with pytest.raises(smolpack.NotFoundError) as raised:
        smolpack.Machine.get("absent")
    error = {"type": "NotFoundError", "message": raised.value.message, "hint": raised.value.hint}
    assert failure("wait", "absent", "--json", code=4) == error
    assert failure("exec", "--json", "absent", "--", "true", code=125) == error
    assert "\udcff\x1b" in failure("inspect", "./\udcff\x1b", "--json", code=4)["message"]


def test_a_json_that_is_not_our_flag_does_not_count(failure):
    assert failure("exec", "absent", "--", "tool", "--json", code=125) is None
    assert failure("checkpoint", "absent", "-m", "--json", code=4) is None
    assert failure("trust", "add", "absent", "--name", "--json", code=4) is None
    assert failure("checkpoint", "absent", "-m", "-m", "--json", code=4)


class _PrivateError(smolpack.LaunchError):
    pass


@pytest.mark.parametrize(
    ("raised", "kind"),
    [(KeyError("a"), "Error"), (OSError("a"), "Error"), (_PrivateError("a"), "LaunchError")],
)
def test_the_type_is_always_a_public_class(failure, monkeypatch, raised, kind):
    def gc():
        raise raised

    monkeypatch.setattr(smolpack, "gc", gc)
    assert failure("gc", "--json", code=1)["type"] == kind


@pytest.mark.parametrize("flags", [["--json"], []])
def test_a_result_that_comes_before_a_failure_is_printed_alone(monkeypatch, flags):
    program = """
import smolpack, types
from smolpack.cli.main import main
from smolpack.machine.sync.apply import SyncChange, Synced
done = Synced([], [SyncChange("/code/a", "changed", "file", "host", "both changed")])
smolpack.Machine.get = lambda _: types.SimpleNamespace(sync=lambda **_: done)
main()
"""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = subprocess.run([sys.executable, "-c", program, "sync", "a", *flags], capture_output=True)
    assert (done.returncode, b"/code/a" in done.stdout) == (1, True), done.stderr
    if flags:
        assert list(json.loads(done.stdout)) == ["changes", "conflicts"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt(home, number):
    with subprocess.Popen(
        [*SMOLPACK, "build", "--image", "-", "--json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        eventually(lambda: list(home.glob("tmp/*/spool")))
        process.send_signal(number)
        assert json.load(process.stdout)["error"]["type"] == "Interrupted"
        assert process.wait() == 128 + number


def test_a_closed_stdout_does_not_hide_the_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [*SMOLPACK, "inspect", "absent", "--json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr[:6]) == (4, b"error:")
