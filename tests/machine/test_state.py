"""A machine's name means its current state, wherever a bundle is only read."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import pytest

import smolpack
from helpers import cli, cli_json, noise
from helpers.guides import examples, run_shell
from helpers.machines import WORK, create, write_work
from smolpack import aio
from smolpack.library.library import Library
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.record import find_machine


def stored(name="agent"):
    return find_machine(Library.default(), name)


def is_open(status):
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), status):
                return True
    return False


def listed(changes):
    return [(each.status, each.path) for each in changes]


@pytest.fixture
def agent(tiny):
    machine = create(tiny(name="app"))
    write_work(b"one")
    return machine


def test_the_commands_read_a_stopped_machine_and_store_nothing(agent):
    packs, bundles = sorted(Library.default().chunks.folder.iterdir()), smolpack.bundles()
    assert cli("cat", "agent", WORK).stdout == b"one"
    record = stored().record()
    assert [each["path"] for each in cli_json("files", "agent", "/workspace")] == [WORK]
    cli("extract", "agent", WORK, "-o", "out")
    assert Path("out/work").read_bytes() == b"one"
    assert cli("diff", "app", "agent").stdout == b"added    /workspace/work\n"
    assert listed(smolpack.open("agent").diff("app")) == [("removed", WORK)]
    assert smolpack.open_all("agent")[0].read_file("/hello") == b"hello\n"

    assert stored().record() == record  # only the first read had anything to freeze
    assert sorted(Library.default().chunks.folder.iterdir()) == packs
    assert (smolpack.bundles(), smolpack.history("agent"), agent.running) == (bundles, [], False)


def test_the_manuals_example(agent):
    create("app", "other")
    shown = run_shell(examples("docs/files.md", "sh")[1], replace={"notes.md": "work"})
    assert shown == b"one" + b"added    /workspace/work\n" * 2 + b"removed  /workspace/work\n"


def test_inspect_shows_the_settings_of_now_and_freezes_nothing(agent):
    agent.update(memory=777)
    record, details = stored().record(), cli_json("inspect", "agent")
    assert details.keys() == smolpack.open("app").inspect().keys()
    assert (details["id"], details["kind"], details["settings"]["memory"]) == (None, "state", 777)
    assert details["checkpoint"]["parent"] == agent.bundle.id
    assert details["parts"][-1] == {"name": "workspace", "size": 1 << 30, "index": None}
    assert b"777 MiB" in cli("inspect", "agent").stdout
    assert stored().record() == record


def test_diff_alone_starts_at_the_last_checkpoint(agent):
    first = agent.checkpoint()
    assert smolpack.open("agent").diff() == []
    write_work(b"two")
    assert listed(smolpack.open("agent").diff()) == [("changed", WORK)]
    assert cli("diff", first.id).stdout == b"added    /workspace/work\n"
    assert b"second bundle" in cli("diff", "app", code=2).stderr
    assert b"/typo is not in agent" in cli("diff", "agent", "/typo", code=4).stderr
    first.save("first.smolcheckpoint")
    assert cli("diff", "agent", Path("first.smolcheckpoint").absolute()).stdout.startswith(b"chan")


def test_diff_does_not_read_what_was_not_written_since_the_checkpoint(tiny, monkeypatch):
    machine, sizes, read = create(tiny()), [], Stack.read
    write_work(noise(8_000_000))
    machine.checkpoint()
    monkeypatch.setattr(Stack, "read", lambda *given: sizes.append(given[2]) or read(*given))
    assert smolpack.open("agent").diff() == []
    assert 0 < sum(sizes) < 1_000_000


def test_a_bundle_wins_over_a_machine_of_its_name(agent, tiny):
    os.mkdir("agent")  # a folder that is not a layout is not a bundle
    assert smolpack.open("agent").kind == "state"
    bundle = tiny(name="agent")
    assert smolpack.open("agent").id == bundle.id
    assert b"write agent:" in cli("cat", "agent", WORK, code=4).stderr
    assert cli("cat", "agent:", WORK).stdout == b"one"
    assert cli("diff", "agent").stdout == b"added    /workspace/work\n"
    assert b"no machine called" in cli("cat", "app:", WORK, code=4).stderr


def test_a_state_can_only_be_read(agent):
    state = smolpack.open("agent")
    for misuse in (
        lambda: state.id,
        lambda: state.save("file"),
        lambda: state.push("oci:store"),
        lambda: smolpack.Machine.create(state, name="other"),
        lambda: agent.rollback(state),
    ):
        with pytest.raises(smolpack.UsageError, match="Take a checkpoint"):
            misuse()
    assert b"smolpack checkpoint agent" in cli("push", "agent", "oci:store", code=4).stderr
    keys = smolpack.keygen("key", password="")
    with pytest.raises(smolpack.UntrustedError):
        smolpack.open("agent", verify_key=keys.public)
    other = "linux/arm64" if state.platform == "linux/amd64" else "linux/amd64"
    with pytest.raises(smolpack.NotFoundError):
        smolpack.open("agent", platform=other)


def test_a_state_outlasts_its_layers_and_closes_them_with_its_last_reader(agent):
    async def read():
        return await (await aio.open("agent")).read_file(WORK)

    assert asyncio.run(read()) == b"one"
    layer = (stored().folder / stored().record().disks["workspace"].overlays[1]).stat()
    blocks = smolpack.open("agent").stream_file(WORK)
    agent.delete()
    assert is_open(layer)
    assert list(blocks) == [b"one"]
    assert not is_open(layer)


def test_a_running_machine_with_volumes(named):
    for folder in ("code", "data"):
        os.mkdir(folder)
        Path(folder, "a").write_text("host")
    volumes = ["code:/code:staged", "/code/cache", "/tmp/kept", "data:/data", "data/a:/etc/a"]
    machine = smolpack.boot("busybox", name="agent", volumes=volumes)
    machine.exec("echo 1 > /code/a; echo 2 > /code/cache/b; echo 3 > /tmp/c; echo 4 > /d")
    machine.write_file("/tmp/kept/e", b"5")
    first = smolpack.open("agent")
    assert first.read_file("/tmp/kept/e") == b"5"
    assert [first.read_file(each) for each in ("/code/a", "/code/cache/b")] == [b"1\n", b"2\n"]
    for path, reason in [
        ("/tmp", "in memory"),
        ("/tmp/c", "in memory"),
        ("/data", "on the host"),
        ("/data/a", "on the host"),
        ("/etc/a", "on the host"),
    ]:
        with pytest.raises(smolpack.NotFoundError, match=reason):
            list(first.walk(path))
    done = cli("diff", "agent")
    assert b"added    /d\n" in done.stdout
    assert b"/code/a" not in done.stdout
    assert b"sync agent --dry-run" in done.stderr

    machine.checkpoint()
    machine.exec("echo 5 > /code/a; rm /d")
    edits = [("changed", "/code/a"), ("removed", "/d")]
    assert listed(smolpack.open("agent").diff()) == listed(first.diff("agent")) == edits

    for number in range(10):
        machine.write_file("/workspace/n", b"%d" % number)
        assert smolpack.open("agent").read_file("/workspace/n") == b"%d" % number
    assert all(len(chain.overlays) < 8 for chain in stored().record().disks.values())
    assert first.read_file("/d") == b"4\n"

    machine.exec("echo 6 > /d")
    machine.suspend()
    assert smolpack.open("agent").read_file("/d") == b"6\n"
    assert machine.info().state == "suspended"
    assert machine.read_file("/tmp/c") == b"3\n"
    assert len(smolpack.history("agent")) == 1
