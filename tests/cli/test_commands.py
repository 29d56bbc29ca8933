import os
import re
from pathlib import Path

import pytest

import smolpack
from helpers import cli, cli_json, need_qemu
from helpers.downloads import NATIVE, PROJECT


def test_help_groups_the_commands():
    shown = cli("--help").stdout.decode()
    commands = re.findall(r"^  (\w+)  ", shown.partition("Bundles:")[2], re.M)
    assert commands[:5] == ["build", "push", "pull", "boot", "inspect"]
    own, _, shared = cli("boot", "--help").stdout.partition(b"Machine flags:")
    assert (b"--cold" in own, b"--cpus" in own) == (True, False)
    assert re.search(rb"--cpus.*Bundle flags:.*--verify-key", shared, re.S)
    assert cli("--version").stdout.decode() == f"smolpack {smolpack.__version__}\n"


def test_every_public_name_loads():
    assert all(getattr(smolpack, name).__name__ == name for name in smolpack.__all__)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["frobnicate"], 2),
        (["push", "only-one"], 2),
        (["build", "typo"], 2),
        (["build", "--platform", "linux/sparc"], 2),
        (["build", "--image", "typo", "-o", "absent/out"], 2),
        (["build", "--image", "typo", "-o", "/dev/null"], 2),
        (["inspect", "example.com/UPPER"], 2),
        (["inspect", "typo"], 3),
        (["build"], 4),
        (["inspect", "absent"], 4),
        (["inspect", "absent.smolmachine"], 4),
        (["pull", "oci:absent"], 4),
        (["pull", "oci:~no-such-user/a"], 4),
        (["inspect", "\udcff"], 4),
    ],
)
def test_an_error_is_two_lines_at_most_with_its_exit_code(arguments, code):
    Path("typo").write_text("cpu = 2")
    done = cli(*arguments, code=code)
    assert done.stdout == b""
    assert done.stderr.startswith(b"error: ")
    assert len(done.stderr.splitlines()) <= 2


def test_debug_adds_the_traceback():
    assert b"Traceback" in cli("--debug", "inspect", "absent", code=4).stderr
    assert b"Traceback" in cli("inspect", "absent", "--debug", code=4).stderr


def test_inspect_shows_the_parts_and_the_requests(tiny):
    text = 'volumes = ["/etc:/host"]\n[auth]\nssh_agent = true\n[network]\nallow_private = ["10.0.0.0/8"]\n'
    Path("Smolfile").write_text(text)
    bundle = tiny(smolfile=".", name="app")
    facts = cli_json("inspect", "app")
    assert (facts["id"], facts["kind"], facts["platform"]) == (
        bundle.id,
        "machine",
        f"linux/{NATIVE}",
    )
    assert [(part["name"], part["size"] > 0) for part in facts["parts"]] == [
        ("kernel", True),
        ("initramfs", True),
        ("rootfs", True),
    ]
    assert (facts["smolfile"], facts["signatures"]) == (text.replace("/etc", "/hidden"), [])
    assert facts["requests"] == {
        "volumes": ["/hidden:/host"],
        "ports": [],
        "secrets": [],
        "credentials": [],
        "ssh_agent": True,
        "docker_socket": False,
        "private_ranges": ["10.0.0.0/8"],
    }
    assert re.search(
        r"requests +volume /hidden:/host\n +private range", cli("inspect", "app").stdout.decode()
    )


def test_doctor_says_what_works_and_how_to_mend_the_rest(monkeypatch):
    need_qemu()
    subjects = [each["subject"] for each in cli_json("doctor")]
    assert {"amd64 guests", "arm64 guests", "library"} <= set(subjects)
    monkeypatch.setenv("PATH", os.getcwd())
    assert re.search(rb"error .* is not installed\n +Install it", cli("doctor", code=1).stdout)
    monkeypatch.setenv("SMOLPACK_HOME", "/dev/null/home")
    assert b"set SMOLPACK_HOME" in cli("doctor", code=1).stdout


def test_the_host_code_makes_no_call_that_macos_lacks():
    linux_only = r"memfd_create|O_TMPFILE|prctl|pidfd|epoll|eventfd|fallocate|posix_fadvise|copy_file_range|fdatasync|pipe2|os\.splice"
    sources = [*(PROJECT / "smolpack").rglob("*.py"), *(PROJECT / "registry").rglob("*.py")]
    assert len(sources) > 50
    for name in (
        "volumes/system.py",
        "launcher/ram_guard.py",
        "support/holes.py",
        "guest/stream_disk.py",
    ):
        sources.remove(PROJECT / "smolpack" / name)  # each checks the platform first
    assert [path.name for path in sources if re.search(linux_only, path.read_text())] == []


def test_an_option_of_another_call_is_refused_and_not_ignored(tiny):
    bundle = tiny()
    for call in (
        lambda: smolpack.open(bundle, sign_key="release.key"),
        lambda: smolpack.check(bundle, encrypt_to="me.pub"),
        lambda: smolpack.export(bundle, "out", format="image", encrypt_to="me.pub"),
        lambda: smolpack.pull(bundle, base="v1"),
        lambda: bundle.save("out", leftovers=False),
    ):
        with pytest.raises(smolpack.UsageError, match="no option called"):
            call()
