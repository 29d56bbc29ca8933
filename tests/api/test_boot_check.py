"""`doctor --boot`."""

import asyncio
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import smolpack
import smolpack.aio
from helpers import cli, cli_json, make_tar, need_qemu, tar_file
from helpers.downloads import NATIVE
from helpers.quirky_registry import quirky_registry
from smolpack.launcher.argv import PROGRAMS

STEPS = [
    *("test bundle", "cold boot", "first boot", "warm boot", "command", "disk write"),
    *("memory checkpoint", "network", "volume"),
]


def steps_of(findings):
    return {each["subject"]: each for each in findings if each["seconds"] is not None}


def assert_nothing_is_left(home):
    assert smolpack.bundles() == smolpack.machines() == []
    assert not [*home.glob("tmp/*"), *home.glob("warm/*"), *home.glob("parts/*")]


def wrap_qemu(monkeypatch, script):
    """Put a script before the real QEMU, which runs if the script does not exit."""
    real, wrapper = shutil.which(PROGRAMS[NATIVE]), Path("bin", PROGRAMS[NATIVE]).absolute()
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\n{script}\nexec {shlex.quote(real)} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


def test_every_step_passes_under_any_policy_and_nothing_is_left(kits):
    smolpack.trust_require(True)
    findings = cli_json("doctor", "--boot")
    steps = steps_of(findings)
    assert {name: each["status"] for name, each in steps.items()} == dict.fromkeys(STEPS, "ok")
    assert steps["command"]["detail"].startswith("Linux 6.")
    assert any(each in steps["cold boot"]["detail"] for each in ("tcg", "kvm", "hvf"))
    details = {each["subject"]: each["detail"] for each in findings}
    assert details["smolpack"] == smolpack.__version__
    assert os.uname().release in details["system"]
    assert details["CPU"]
    assert_nothing_is_left(kits)


def test_missing_features_are_warnings(kits, new_home, monkeypatch, tmp_path):
    """The kit comes from a registry and has no busybox, and QEMU refuses to share folders."""
    wrap_qemu(monkeypatch, 'case "$*" in *id=relay*) echo "no second port" >&2; exit 1;; esac')
    with quirky_registry(tmp_path / "server") as server:
        smolpack.build(image=make_tar("a.tar", [tar_file("a")])).push(f"{server.address}/kit")
        home = new_home()
        monkeypatch.setenv("SMOLPACK_KIT", f"{server.address}/kit")
        steps = steps_of(cli_json("doctor", "--boot"))
    assert [name for name in STEPS if steps[name]["status"] != "ok"] == [
        "command",
        "network",
        "volume",
    ]
    assert "no static /bin/busybox" in steps["command"]["detail"]
    assert "no second port" in steps["volume"]["detail"]
    assert_nothing_is_left(home)


def test_a_failed_boot_shows_qemus_message_without_the_users_name(kits, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("LOGNAME", "alice")
    message = 'echo "cannot open $HOME/a or /var/alice/b" >&2; echo "second line" >&2'
    wrap_qemu(monkeypatch, f'case "$*" in *-kernel*) {message}; exit 1;; esac')
    shown = cli("doctor", "--boot", code=1).stdout.decode()
    error = (
        r"error +cold boot +[\d.]+ s: QEMU failed: cannot open ~/a or /var/USER/b\n +second line"
    )
    assert re.search(error, shown)
    assert "warm boot" not in shown
    assert os.getcwd() not in shown
    assert_nothing_is_left(kits)


def test_a_guest_that_panics_shows_its_console(kits, monkeypatch):
    """An initramfs with no init in it."""
    Path("empty").write_bytes(bytes(512))
    swap = f'for a; do shift; [ "$last" = -initrd ] && a={os.getcwd()}/empty; set -- "$@" "$a"; last=$a; done'
    wrap_qemu(monkeypatch, swap)
    failure = asyncio.run(smolpack.aio.doctor(boot=True))[-1]
    assert (failure.subject, failure.status) == ("cold boot", "error")
    assert "The console ended with:" in failure.detail
    assert "Kernel panic" in failure.detail


@pytest.mark.parametrize("variable", ["SMOLPACK_KIT", "SMOLPACK_SNAPSHOT_URL"])
def test_a_kit_that_cannot_be_had_is_an_error_without_its_login(variable, monkeypatch):
    need_qemu()
    scheme = "ftp://" if variable == "SMOLPACK_SNAPSHOT_URL" else ""
    monkeypatch.setenv(variable, f"{scheme}me:hunter2@127.0.0.1:1/kit")
    done = cli("doctor", "--boot", "--json", code=1)
    assert steps_of(json.loads(done.stdout))["test bundle"]["status"] == "error"
    assert b"hunter2" not in done.stdout + done.stderr


def test_without_qemu_no_kit_is_fetched(monkeypatch):
    monkeypatch.setenv("PATH", os.getcwd())
    findings = json.loads(cli("doctor", "--boot", "--json", code=1).stdout)
    assert not steps_of(findings)
