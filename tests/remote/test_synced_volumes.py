"""`--volumes sync`, there and back through a real sshd."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import cli, noise
from helpers.trees import make_tree, read_tree
from smolpack.bundle.view import beside_workspace
from smolpack.machine.sync import trips
from smolpack.remote import preflight, protocol, source
from smolpack.remote.driver import handoff

THERE = "ssh://server/agent"


def test_edits_come_back_on_every_trip(cloud):
    make_tree("code", {"edit": "1", "gone/a": "1", "both": "1", "ours": "1", "modules/host": "1"})
    Path("code/big").write_text(noise(1 << 20).hex())
    make_tree("docs", {"a": "1"})
    Path("config").write_text("1")
    volumes = ["code:/code", "/code/modules", "docs:/code/docs:ro", "config:/etc/app.conf"]
    agent = smolpack.Machine.create("busybox", name="agent", user="1000", volumes=volumes)
    assert handoff("agent", THERE, volume_contents="sync").synced is None
    script = "cd /code; rm -r gone; printf 2 | tee edit both new modules/guest /etc/app.conf"
    cloud.sh("agent", script, stop_after=True)
    make_tree("code", {"both": "host", "ours": "host"})
    before = read_tree("code")
    cli("handoff", THERE, "agent", "--volumes", "sync", "--dry-run")
    assert read_tree("code") == before

    back = cli("handoff", THERE, "agent", code=1)
    assert b"conflict /code/both" in back.stdout
    assert b"removed  /code/gone/\n" in back.stdout
    del before["gone/a"]
    assert read_tree("code") == before | {"edit": "2", "new": "2"}
    assert Path("config").read_text() == "2"
    assert agent.bundle.read_file("/code/both") == b"2"
    refusal = cli("handoff", "agent", THERE, "--volumes", "sync", code=1).stderr
    assert b"not synced, to 1 file: /code/both" in refusal

    Path("code/both").write_text("merged")
    assert agent.sync(prefer="host") == smolpack.Synced()
    os.remove("code/edit")
    assert handoff("agent", THERE, volume_contents="sync").bytes_moved < 1 << 19
    script = "cd /code; cat both ours docs/a modules/*; test ! -e edit; printf 3 | tee both docs/a"
    assert cloud.sh("agent", script, stop_after=True) == b"mergedhost123"
    back = handoff(THERE, "agent", volume_contents="sync")
    assert back.synced == smolpack.Synced([smolpack.SyncChange("/code/both", "changed", "file")])
    assert read_tree("docs") == {"a": "1"}
    with pytest.raises(smolpack.Error, match="came back with edits to 1 file"):
        handoff("agent", THERE, volume_contents="sync")


def test_a_staged_volume_travels_and_an_interrupted_return_is_finished(cloud, monkeypatch):
    make_tree("code", {"a": "1", "b": "1"})
    agent = smolpack.boot("busybox", name="agent", volumes=["code:/workspace/app:staged"])
    agent.write_file("/workspace/app/a", "2")
    for choice in ("copy", "omit"):
        with pytest.raises(smolpack.Error, match="not synced"):
            handoff("agent", THERE, volume_contents=choice)
    handoff("agent", THERE, volume_contents="sync")
    assert read_tree("code") == {"a": "2", "b": "1"}
    assert cloud.sh("agent", "cd /workspace/app; cat a; rm b") == b"2"

    def fail(*_):
        raise smolpack.Error("cut")

    with monkeypatch.context() as patch:
        patch.setattr(trips, "apply_to_host", fail)
        with pytest.raises(smolpack.Error, match="edits are not applied: cut"):
            handoff(THERE, "agent")
    assert not agent.running
    assert [each.status for each in handoff(THERE, "agent").synced.changes] == ["removed"]
    assert read_tree("code") == {"a": "2"}
    assert agent.running
    assert [each.name for each in agent.list_dir("/workspace/app")] == ["a"]

    # Nothing of an omitted volume is sent, and nothing comes back to it.
    handoff("agent", THERE, volume_contents="omit")
    with cloud.there():
        assert beside_workspace(cloud.machine("agent").bundle._opened, b"staged") is None
    cloud.sh("agent", "mkdir -p /workspace/app; echo planted > /workspace/app/a", stop_after=True)
    with pytest.raises(smolpack.UsageError, match="was not sent with --volumes sync"):
        handoff(THERE, "agent", volume_contents="sync")
    assert handoff(THERE, "agent").synced is None
    assert read_tree("code") == {"a": "2"}


def test_edits_return_from_another_bundle_but_a_copy_that_was_not_sent_deletes_nothing(named):
    make_tree("code", {"a": "1", "b": "1"})
    Path("config").write_text("1")
    volumes = ["code:/code", "config:/opt/app/config:ro"]
    agent = smolpack.Machine.create("busybox", name="agent", volumes=volumes)
    handoff("agent", "away", volume_contents="sync", onto="busybox")
    away = smolpack.Machine.get("away")
    away.exec("cp /opt/app/config /code/c", stop_after=True)
    handoff("away", "agent", onto="busybox")
    assert read_tree("code") == {"a": "1", "b": "1", "c": "1"}

    os.remove("code/c")
    handoff("agent", "away", volume_contents="sync")
    away.rollback("busybox")
    away.exec("mkdir /code; printf 2 > /code/a", stop_after=True)
    synced = handoff("away", "agent").synced
    assert (synced.changes, [each.path for each in synced.conflicts]) == ([], ["/code/a"])
    assert read_tree("code") == {"a": "1", "b": "1"}
    agent.sync(prefer="machine")
    assert read_tree("code") == {"a": "2", "b": "1"}


def test_an_end_that_cannot_sync_is_named(tiny, monkeypatch):
    os.mkdir("code")
    smolpack.Machine.create(tiny(), name="agent", volumes=["code:/code"])
    smolpack.Machine.create(tiny(), name="plain")
    describe = source.describe
    monkeypatch.setattr(
        source, "describe", lambda *given: replace(describe(*given), can_sync=False)
    )
    monkeypatch.setattr(preflight, "check", lambda *_: protocol.Verdict())
    with pytest.raises(smolpack.UnsupportedError, match="at agent is too old"):
        handoff("agent", "second", volume_contents="sync")
    with pytest.raises(smolpack.UnsupportedError, match="at second is too old"):
        handoff("plain", "second", volume_contents="sync")


def test_a_long_list_is_cut_to_fit_a_message(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_MESSAGE", 1000)
    many = [smolpack.SyncChange(f"/code/{number}", "added", "file") for number in range(100)]
    cut = protocol.shortened(protocol.Applied(smolpack.Synced(many, many)))
    assert len(protocol.encode(cut)) < 1010
    assert cut.synced.conflicts == many[: len(cut.synced.conflicts)] != []
