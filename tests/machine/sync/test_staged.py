"""Staged volumes, in machines that boot."""

import json
import os
import stat
from pathlib import Path

import pytest

import smolpack
from helpers import cli, noise
from helpers.trees import make_tree, read_tree
from smolpack.bundle.view import beside_workspace
from smolpack.machine.sync import staging

ODD = os.fsdecode(b"caf\xe9\n")


def sh(machine, script, **options):
    done = machine.exec(script, **options)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode()


def paths(changes):
    return {each.path: each.status for each in changes}


def test_edits_stay_private_until_they_are_synced(named):
    first = {"edit": "1", "gone/file": "1", "to-folder": "1", "to-file/a": "1", "run": "1"}
    first |= {"both": "1", "ours": "1", ODD: "1", "modules/host": "1", "inner/hidden": "1"}
    make_tree("code", first)
    make_tree("inner", {"seen": "1"})
    Path("config").write_text("1")
    volumes = ["code:/app:staged", "/app/modules", "inner:/app/inner:ro", "/app/way/to/cache"]
    volumes.append("config:/etc/app.conf:staged:uid=7,gid=8")
    agent = smolpack.boot("busybox", name="agent", user="1000", volumes=volumes)
    shown = sh(agent, "stat -c %u:%g /app/edit /etc/app.conf; ls /app/modules /app/inner")
    assert shown.split() == ["1000:0", "7:8", "/app/inner:", "seen", "/app/modules:"]
    assert agent.sync() == smolpack.Synced()

    sh(
        agent,
        'cd /app; for f in edit both caf*; do printf 2 > "$f"; done; rm -r gone to-folder to-file;'
        "mkdir to-folder empty; printf 2 | tee to-folder/a to-file modules/guest; chmod 6755 run;"
        "ln -s /etc/passwd link; mkfifo fifo",
    )
    sh(agent, "printf 2 > /etc/app.conf; mknod /app/device c 1 3", user="0")
    make_tree("code", {"both": "host", "ours": "host"})
    before = read_tree("code")
    planned = cli("sync", "agent", "--dry-run", code=1).stdout
    assert b"conflict /app/both  (changed in the machine; changed on the host)\n" in planned
    assert (read_tree("code"), Path("config").read_text()) == (before, "1")

    assert cli("sync", "agent", code=1).stdout == planned
    assert read_tree("code") == {
        "edit": "2",
        ODD: "2",
        "to-folder/a": "2",
        "to-file": "2",
        "run": "1",
        "empty": {},
        "both": "host",
        "ours": "host",
        "link": "-> /etc/passwd",
        "modules/host": "1",
        "inner/hidden": "1",
    }
    assert stat.S_IMODE(os.stat("code/run").st_mode) == 0o755
    assert Path("config").read_text() == "2"
    assert sh(agent, "cat /app/both /app/ours") == "21"

    make_tree("code", {"both": "2", "new/file": "host"})
    os.remove("code/edit")
    Path("config").write_text("3")
    done = agent.sync(two_way=True)
    assert ({each.to for each in done.changes}, done.conflicts) == ({"machine"}, [])
    shown = sh(agent, "cd /app; cat ours new/file /etc/app.conf; test ! -e edit; touch new/file")
    assert shown == "hosthost3"
    assert cli("sync", "agent", "--two-way").stdout == b"Nothing to sync\n"


def test_forks_and_rollbacks_keep_their_own_base(named):
    make_tree("code", {"a": "1", "b": "1"})
    agent = smolpack.boot("busybox", name="agent", volumes=["code:/workspace:staged"])
    start = agent.checkpoint()
    sh(agent, "cd /workspace; printf 2 > a; printf 2 > new")
    assert agent.checkpoint(if_changed=True).changed
    (fork,) = agent.fork(["fork"])
    assert fork.resumed
    agent.stop()
    assert paths(agent.sync().changes) == {"/workspace/a": "changed", "/workspace/new": "added"}
    assert not agent.running
    assert not agent.checkpoint(if_changed=True).changed

    # The same size and time must not hide an edit.
    assert fork.sync() == smolpack.Synced()
    sh(fork, "cd /workspace; cp -p b /tmp/b; printf 3 > b; touch -r /tmp/b b")
    assert paths(fork.sync().changes) == {"/workspace/b": "changed"}

    agent.rollback(start)
    assert agent.sync() == smolpack.Synced()
    assert read_tree("code") == {"a": "2", "b": "3", "new": "2"}
    sh(agent, "cd /workspace; printf 4 > a; printf 4 > b", stop_after=True)
    result = json.loads(cli("sync", "agent", "--json", code=1).stdout)
    assert [each["path"] for each in result["conflicts"]] == ["/workspace/a", "/workspace/b"]
    Path("code/b").write_text("4")
    cli("sync", "agent", "--prefer", "host", "--two-way")
    assert sh(agent, "cd /workspace; cat a b new") == "242"


def test_edits_are_not_dropped_unasked(named):
    make_tree("code", {"a": "1"})
    agent = smolpack.Machine.create("busybox", name="agent")
    sh(agent, "echo own > /workspace/own", stop_after=True)
    with pytest.raises(smolpack.UsageError, match="no staged volume"):
        agent.sync()
    agent.update(volumes=["code:/workspace:staged"])
    assert sh(agent, "ls /workspace; printf 2 > /workspace/a") == "a\n"
    assert b"stop agent" in cli("update", "agent", "--remove-volume", "/workspace", code=1).stderr
    agent.stop()
    for line in ("update agent --remove-volume /workspace", "update agent -v code:/workspace"):
        assert b"not synced, to 1 file: /workspace/a" in cli(*line.split(), code=1).stderr
    assert b"not synced" in cli("rm", "agent", code=1).stderr

    agent.update(bundle="busybox")
    assert paths(agent.sync(dry_run=True).changes) == {"/workspace/a": "changed"}
    packed = smolpack.build(from_machine="agent")
    assert packed.read_file("/workspace/own") == b"own\n"
    assert staged_keys(packed) is None
    smolpack.remove_bundles(packed.id)

    cli("update", "agent", "--remove-volume", "/workspace", "--discard-edits")
    assert staged_keys(agent.checkpoint()) == set()
    assert sh(agent, "ls /workspace") == "own\n"
    assert read_tree("code") == {"a": "1"}


def staged_keys(bundle):
    folder = beside_workspace(bundle._opened, b"staged")
    return folder and folder.names()


def test_a_copy_that_was_cut_short_is_made_again(named):
    make_tree("code", {"a": "1", "gone": "1"})
    with smolpack.boot("busybox", volumes=["code:/app:staged"]) as machine:
        (mount,) = machine._backend.running.setup.grants.volumes
        # This is all that a start leaves if it is killed in the middle of the copy.
        sh(machine, f"cd /proc/1/cwd/{staging.folder_of(mount)}; rm base; : > copy/a")
        assert machine.sync() == smolpack.Synced()
        half = machine.checkpoint()
    os.remove("code/gone")
    with smolpack.boot(half, volumes=["code:/app:staged"]) as machine:
        assert sh(machine, "ls /app; cat /app/a; printf 2 > /app/a") == "a\n1"
        assert paths(machine.sync().changes) == {"/app/a": "changed"}
    assert read_tree("code") == {"a": "2"}
    smolpack.remove_bundles(half.id)


def test_memory_without_the_volume_is_not_resumed(named):
    make_tree("code", {"a": "1"})
    with smolpack.boot("busybox") as machine:
        saved = machine.checkpoint(with_memory=True)
    with smolpack.boot(saved, volumes=["code:/app:staged"]) as machine:
        assert (machine.resumed, machine.read_file("/app/a")) == (False, b"1")
    smolpack.remove_bundles(saved.id)


def test_init_sees_the_copy_and_a_build_does_not_keep_it(named):
    secret = noise(8192).hex()
    make_tree("code", {"sub/secret": secret})
    Path("one").write_text(secret)
    steps = ["wc -c < /app/sub/secret > /size", "echo dev:x:1234:99::/: >> /etc/passwd"]
    Path("Smolfile").write_text(
        f'user = "dev"\ninit = {json.dumps(steps)}\nvolumes = ["code:/app:staged", "one:/one:staged"]'
    )
    with smolpack.boot("busybox", smolfile="Smolfile") as machine:
        shown = sh(machine, "cat /size; stat -c %u:%g /app /app/sub/secret /one")
        assert shown.split() == ["16384", *["1234:99"] * 3]

    built = smolpack.build("Smolfile", image="library:busybox")
    assert built.read_file("/size").strip() == b"16384"
    for name in built._opened.config.parts.keys() & {"workspace", "delta"}:
        part = built._opened.part(name)
        assert not any(secret[:64].encode() in part.read_extent(e) for _, e in part.extents())
    smolpack.remove_bundles(built.id)
