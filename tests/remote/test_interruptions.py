"""Cut at any moment, a handoff loses nothing, and the same command finishes it."""

import errno
import itertools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import smolpack
from helpers import need_qemu, noise
from smolpack.library.library import Library
from smolpack.machine.record import StoredMachine, find_machine
from smolpack.remote import destination, driver, source
from smolpack.remote.driver import handoff
from smolpack.remote.peer import LocalEnd
from smolpack.remote.state import HandoffState, read_state, write_state

THERE = "ssh://server/agent"


class Killed(BaseException):
    pass


@contextmanager
def cut_at(when):
    with pytest.MonkeyPatch.context() as patch:
        relay = f"{sys.executable} -S {Path(__file__).with_name('relay.py')}"
        patch.setenv("SMOLPACK_SSH", f"{relay} '{when}' {os.environ['SMOLPACK_SSH']}")
        with pytest.raises(smolpack.TransferError):
            yield


def mark(name):
    return find_machine(Library.default(), name).record().handed_off


@pytest.fixture
def fuse(server, monkeypatch):
    """Puts the peer in this process, which is "killed" after `fuse.left` more steps."""
    need_qemu()

    class Peer(LocalEnd):
        left = -1

        def __init__(self, *_):
            with server.there():
                super().__init__()

        def ask(self, *arguments):
            with server.there():
                return super().ask(*arguments)

    def burning(step):
        def run(*arguments, **options):
            outcome = step(*arguments, **options)
            Peer.left -= 1
            if Peer.left == 0:
                raise Killed
            return outcome

        return run

    monkeypatch.setattr(driver, "RemoteEnd", Peer)
    for owner, name in [
        *((LocalEnd, "ask"), (LocalEnd, "put"), (StoredMachine, "change")),
        *((destination, "write_state"), (source, "write_state"), (smolpack.Machine, "create")),
    ]:
        monkeypatch.setattr(owner, name, burning(getattr(owner, name)))
    return Peer


def test_a_kill_after_every_step_there_and_back(server, tiny, fuse):
    def is_killed(steps, *places):
        fuse.left = steps
        try:
            handoff(*places)
        except Killed:
            handoff(*places)
            return True
        fuse.left = -1
        return False

    for steps in itertools.count(1):
        name, content = f"m{steps}", noise(1000, steps)
        small = {"storage": 1, "overlay": 1}
        machine = smolpack.Machine.create(tiny({"file": content}), name=name, **small)
        going = is_killed(steps, name, f"ssh://server/{name}")
        assert mark(name)
        with server.there():
            assert server.machine(name).bundle.read_file("/file") == content
            server.machine(name).update(env={"WORK": name})
        returning = is_killed(steps, f"ssh://server/{name}", name)
        assert f"WORK={name}" in machine.info().settings.env
        with server.there():
            assert mark(name)
        if not (going or returning):
            break
    assert steps > 15
    assert smolpack.check().chunks
    with server.there():
        assert smolpack.check().chunks


def test_a_transfer_goes_on_from_where_its_link_was_cut(server, tiny):
    need_qemu()
    content = noise(6 << 20)
    smolpack.Machine.create(tiny({"file": content}), name="agent")
    for places in (("agent", THERE), (THERE, "back")):
        for count in (30, 2_500_000, 2_500_000):
            with cut_at(count):
                handoff(*places)
        assert 0 < handoff(*places).bytes_moved < len(content) - (1 << 20)
        if places[0] == "agent":
            smolpack.Machine.get("agent").delete()
            smolpack.remove_bundles(*(each.id for each in smolpack.bundles()))
            smolpack.gc()
    assert smolpack.Machine.get("back").bundle.read_file("/file") == content


def test_a_running_machine_is_cut_at_each_stage(cloud):
    agent = smolpack.boot("busybox", name="agent")
    for number, stage in enumerate(['"Arrive"', '"Arrived"']):
        agent.exec(f"echo {number} >> /workspace/log")
        with cut_at(stage):
            handoff("agent", THERE)
        assert agent.running
        assert mark("agent") is None
    agent.exec("echo 2 >> /workspace/log")
    with cut_at('"Start"'):
        handoff("agent", THERE)
    assert handoff("agent", THERE).started
    assert (agent.running, cloud.machine("agent").running) == (False, True)

    cloud.sh("agent", "echo 3 >> /workspace/log")
    for stage in ('"Mark"', '"Finish"'):
        with cut_at(stage):
            handoff(THERE, "agent")
        assert not cloud.machine("agent").running
    handoff(THERE, "agent")
    assert agent.running
    assert agent.read_file("/workspace/log") == b"0\n1\n2\n3\n"


def test_a_source_is_told_of_a_failure_in_the_middle_of_its_frames(server, tiny, monkeypatch):
    need_qemu()
    with server.there():
        smolpack.Machine.create(tiny({"file": noise(12 << 20)}), name="agent")
        stored = find_machine(Library.default(), "agent")
        write_state(
            stored.library, "agent", HandoffState(stored.folder.name, interrupted="earlier")
        )

    def put_until_full(end, frames):
        if sum(len(frame) for _, frame in frames.frames) > 500_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        end._inbox.take(frames)

    monkeypatch.setattr(LocalEnd, "put", put_until_full)
    with pytest.raises(smolpack.Error, match=r"space|full"):
        handoff(THERE, "agent")
    assert read_state(stored).interrupted is None  # by the step that would start it again
