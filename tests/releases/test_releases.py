"""The current code continues what each earlier release began, and that release can carry on."""

import hashlib
import re
from pathlib import Path

import psutil
import pytest

from helpers import SMALL_MACHINE, downloads, eventually, need, needs, run
from helpers.processes import process_table
from helpers.ssh_clients import Clients
from releases.programs import installed

pytestmark = pytest.mark.timeout(900)  # the first test also makes the library

NUMBERS = hashlib.sha256(b"".join(b"%d\n" % n for n in range(1, 200001))).hexdigest()
LOOK = "cat /etc/note; sha256sum < /workspace/numbers; ls /bin/yes 2>/dev/null || echo deleted; echo $SETTING; cat /workspace/note"
IDENTITY, KEY = ("--identity", "owner.key"), ("--verify-key", "signer.pub")


def holding(*notes):
    """What LOOK prints in a machine that descends from `stopped`."""
    return "\n".join(["root", f"{NUMBERS}  -", "deleted", "kept", *notes, ""])


def booted(program, bundle, *flags):
    return program("boot", bundle, *flags, "--", "sh", "-ec", LOOK).stdout.decode()


def beats(program, machine, token):
    pulse = f"{token} {machine}\n"
    program.sh(machine, "rm -f /workspace/pulse")
    eventually(lambda: program.sh(machine, "cat /workspace/pulse || true") == pulse, 120)


def check_resume(world, program, checkpoint, name):
    program("create", checkpoint, "--name", name)
    said = program("start", name).stderr.decode()
    assert program.sh(name, "cat /tmp/token || true").strip() == world.token, said
    beats(program, name, world.token)
    assert program.sh(name, "cat /workspace/born", "--stop-after") == f"{world.token}\n"


@pytest.mark.parametrize("process", ["command", "supervisor"])
def test_the_release_runs_its_own_code_whatever_pythonpath_says(world, process):
    files = re.findall(
        r"^# code object from '?(.*/smolpack/.*\.pyc?)'?$", world.imports[process], re.M
    )
    assert any("/machine/named/" in each for each in files)
    assert [each for each in files if not Path(each).is_relative_to(world.old.package.parent)] == []
    assert not world.new.package.is_relative_to(world.old.package.parent)


def test_its_supervisor_runs_commands_takes_checkpoints_and_stops_cleanly(world):
    new, supervisor = world.new, psutil.Process(world.supervisor)
    beats(new, "running", world.token)
    assert (
        new("exec", "running", "--", "sh", "-c", "echo out; exit 123", code=123).stdout == b"out\n"
    )
    new.sh("running", "echo before > /workspace/note")
    taken = new.json("checkpoint", "running", "--with-memory")
    assert taken["parent"] == world.memory
    assert new("cat", taken["id"], "/workspace/note").stdout == b"before\n"
    new.sh("running", "echo after > /workspace/note")
    assert new.machines()["running"]["pid"] == supervisor.pid

    assert new("stop", "running").stderr == b""
    eventually(lambda: supervisor.pid not in process_table())
    after = new.machines()["running"]
    assert (after["state"], after["stop_reason"], after["error"]) == ("stopped", "stopped", None)
    shown = new.sh("running", "cat /workspace/note /workspace/farewell", "--stop-after")
    assert shown == f"after\n{world.token}\n"
    # The memory is that of the release's guest, whoever asked for it to be saved.
    check_resume(world, world.old, taken["id"], "again")


def test_its_checkpoint_with_memory_resumes(world):
    check_resume(world, world.new, world.memory, "resumed")


def test_a_machine_with_its_kit_moves_to_one_that_has_bridges(world):
    new, bridge = world.new, ("--", "ip", "link", "add", "one", "type", "bridge")
    new("create", "app", "--name", "dated")
    new.sh("dated", "mkdir -p /usr/bin; echo kept > /usr/bin/dockerd", "--stop-after")
    assert b"kit is too old" in new("exec", "dated", *bridge, code=2).stderr
    new("stop", "dated")
    new("build", "--from", "dated", "-t", "dated-old")
    kernel = downloads.packages(downloads.NATIVE).kernel
    new("build", ".", "--image", "library:dated-old", "--kernel", kernel, "-t", "dated-new")
    new("update", "dated", "--bundle", "dated-new")
    assert b"too old" not in new("exec", "dated", *bridge).stderr
    assert new.sh("dated", "cat /usr/bin/dockerd") == "kept\n"
    new("rm", "--force", "--checkpoints", "dated")


def test_ssh_to_its_resumed_guest_runs_commands_and_explains_what_needs_a_restart(world):
    world.new("create", world.memory, "--name", "reached")
    clients, host = Clients(), "reached.smolpack"
    clients.config.write_bytes(world.new("ssh-config").stdout)
    assert clients.ssh(host, "cat /tmp/token").stdout.decode().strip() == world.token
    download = "scp", f"{host}:/tmp/token", "note"
    assert b"older smolpack" in clients.run(*download, code=1).stderr
    assert b"older smolpack" in clients.ssh("-W", "localhost:1", host, code=255).stderr
    world.new("rm", "-f", "reached")


def test_its_stopped_machine_and_its_fork_go_on_apart(world):
    new = world.new
    assert new.sh("fork", f"{LOOK}; echo more >> /workspace/note", "--stop-after") == holding(
        "forked"
    )
    assert new.sh("stopped", LOOK, "--stop-after") == holding("unsaved")
    assert new.history("stopped")[-5:] == [each["id"] for each in reversed(world.saved.values())]
    replaced = new.json("rollback", "fork", world.saved["plain"]["id"])["replaced"]
    assert new.sh("fork", LOOK, "--stop-after") == holding("plain")
    assert new("cat", replaced, "/workspace/note").stdout == b"forked\nmore\n"


def test_its_checkpoint_files_verify_decrypt_and_boot(world, home):
    stranger = world.new.at(home)  # an empty library, so that every chunk comes from the file
    for name, flags in {"plain": (), "signed": KEY, "encrypted": IDENTITY}.items():
        file, saved = f"{name}.smolcheckpoint", world.saved[name]["id"]
        assert stranger.json("check", file, *flags)["ids"] == [saved]
        assert booted(world.new, file, *flags) == holding(name)
    stranger("check", "plain.smolcheckpoint", *KEY, code=3)
    stranger("check", "encrypted.smolcheckpoint", code=3)
    signed = world.saved["signed"]["id"]
    (kept,) = world.new.json("verify", signed, "--key", "signer.pub")
    assert kept["id"] == signed


def test_its_archive_is_restored_extended_and_pruned(world, home):
    old, new, archive = world.old, world.new, world.archive
    first, second = world.saved["first"], world.saved["second"]
    assert new.at(home).history(archive, *IDENTITY) == [second["id"], first["id"]]
    assert new.at(home).json("check", first["reference"], *IDENTITY, *KEY)["ids"] == [first["id"]]
    new("create", first["reference"], "--name", "restored", *IDENTITY, *KEY)
    assert new.sh("restored", f"{LOOK}; echo third > /workspace/note", "--stop-after") == holding(
        "first"
    )

    sealed = ("--sign-key", "signer.key", "--encrypt-to", "owner.pub")
    third = new.json("checkpoint", "restored", "--push", archive, *sealed)
    assert third["bytes_moved"] < first["bytes_moved"] / 10  # so the data key was reused
    pruned = new.json("prune", archive, "--keep-last", "1", *IDENTITY)
    assert [each["id"] for each in pruned["removed"]] == [first["id"]]
    reader = old.at(home.with_name("reader"))
    assert reader.history(archive, *IDENTITY) == [third["id"], second["id"]]
    assert reader.json("check", archive, *IDENTITY, *KEY)["ids"] == [third["id"]]
    assert reader("cat", archive, "/workspace/note", *IDENTITY).stdout == b"third\n"


def test_handoffs_go_both_ways_whichever_end_drives(world):
    new, far, name = world.new, world.far, "traveller"
    remote, notes = f"ssh://server/{name}", ["unsaved", "far"]
    assert new.machines()[name]["handed_off_to"] == remote
    # Each of these replaces an old self, which only the record of the handoff before allows.
    for driver, peer, source, destination, arrival in [
        (new, far, remote, name, new),
        (new, far, name, remote, far),
        (far, new, name, remote, new),
        (far, new, remote, name, far),
    ]:
        went = world.hand_off(driver, peer, source, destination)
        assert went["started"] == (len(notes) > 2)  # since the `exec` below leaves it running
        assert went["bytes_moved"] < 1 << 20
        assert arrival.sh(name, f"{LOOK}; echo {len(notes)} >> /workspace/note") == holding(*notes)
        notes.append(str(len(notes)))
    far("stop", name)


def test_a_volume_is_synced_with_the_release_as_the_other_host(world, tmp_path):
    new, far, remote = world.new, world.far, "ssh://server/coder"
    (note := tmp_path / "code/note").parent.mkdir()
    note.write_text("first\n")
    new("create", "app", "--name", "coder", "-v", f"{note.parent}:/code")
    world.hand_off(new, far, "coder", remote, "--volumes", "sync")
    far.sh("coder", "echo second >> /code/note", "--stop-after")
    world.hand_off(far, new, "coder", remote)
    assert note.read_text() == "first\n"  # the release does not know to ask for the edits
    new("sync", "coder")
    assert note.read_text() == "first\nsecond\n"
    for program in (new, far):
        program("rm", "coder", "--checkpoints")


def test_it_boots_a_new_bundle_that_uses_no_new_feature(world, kits, tmp_path):
    (tmp_path / "copied").write_text("copied\n")
    (tmp_path / "Smolfile").write_text(
        SMALL_MACHINE
        + """env = ["SETTING=new"]
        cmd = ["sh", "-c", "cat /copied /workspace/copied; echo $SETTING; exit 123"]
        [smolpack]
        copy = ["copied:/copied", "copied:/workspace/copied"]"""
    )
    file = tmp_path / "new.smolmachine"
    world.new.at(kits)("build", tmp_path, "-o", file, "--sign-key", "signer.key")
    assert world.far("boot", file, *KEY, code=123).stdout == b"copied\ncopied\nnew\n"


def test_gc_loses_nothing_and_the_release_can_still_use_the_library(world):
    old, new = world.old, world.new
    new("fork", "stopped", "young")
    new.sh("young", "echo young > /workspace/note")
    taken = new.json("checkpoint", "young")["id"]
    new.sh("young", "echo unsaved >> /workspace/note", "--stop-after")

    def contents(program):
        machines = {name: program.history(name) for name in program.machines()}
        return machines, {each["id"] for each in program.json("bundles") if each["names"]}

    before = contents(old)
    saved = {each["id"] for each in world.saved.values()} | {world.memory, taken}
    for program in (new, old):
        program("gc")
        assert contents(program) == before
        assert set(program.json("check")["ids"]) >= saved
    for name, each in world.saved.items():
        assert old("cat", each["id"], "/workspace/note").stdout == f"{name}\n".encode()
    old("verify", world.saved["signed"]["id"], "--key", "signer.pub")
    assert old.sh("stopped", LOOK, "--stop-after") == holding("unsaved")
    assert old.sh("young", LOOK, "--stop-after") == holding("young", "unsaved")
    old("rollback", "young", taken)
    assert old.sh("young", LOOK, "--stop-after") == holding("young")


@pytest.mark.parametrize(
    ("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)]
)
def test_a_shallow_clone_skips_for_a_user_and_fails_in_ci(monkeypatch, tmp_path, ci, outcome):
    need("git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", "whole"]
    run("git", "init", "-q", "whole")
    for message in ("release", "later"):
        run(*git, "commit", "-q", "--allow-empty", "-m", message)
    release = run(*git, "rev-parse", "HEAD~").decode().strip()
    run("git", "clone", "-q", "--depth", "1", (tmp_path / "whole").as_uri(), "shallow")
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(needs.current, "is_fast", False)
    for checkout, remedy in {"shallow": "--unshallow", "whole": "scripts/test"}.items():
        # Both are caught, since a skip that escaped would pass for a success.
        with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=remedy) as raised:
            installed(release, checkout)
        assert raised.type is outcome
