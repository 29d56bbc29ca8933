"""A kill, an I/O error, a full disk or a power cut, at each step of each operation."""

import io
import os
import socket
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

import smolpack
from faults.trials import at_home, try_every_step
from helpers import need_qemu, noise
from helpers.machines import WORK, create, disk_holds, history_holds, write_work
from smolpack.remote import service, stream

OLD, NEW = noise(20_000, 1), noise(20_000, 2)


def holds(bundle, content):
    return smolpack.check(bundle) and smolpack.open(bundle).read_file("/data") == content


@pytest.fixture
def agent(world, tiny):
    """It has OLD in a checkpoint, and NEW on its disk."""
    machine = create(tiny())
    write_work(OLD)
    machine.checkpoint()
    write_work(NEW)
    return lambda: smolpack.Machine.get("agent")  # each trial has another copy of the library


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


def test_the_first_build_in_a_library(world, tiny):
    file = world / "app.smolmachine"
    try_every_step(
        world,
        lambda: tiny({"data": NEW}, name="app", output=file),
        is_done=lambda: holds("app", NEW) and holds(file, NEW),
        is_safe=lambda: not file.exists() or holds(file, NEW),
    )


def test_pull(world, tiny, repository, no_pauses, tmp_path):
    tag = f"{repository}:v1"
    with at_home(tmp_path / "home"):
        old, new = tiny({"data": OLD}), tiny({"data": NEW})
        old.push(tag)
    smolpack.pull(tag)
    with at_home(tmp_path / "home"):
        new.push(tag)
    try_every_step(
        world,
        lambda: smolpack.pull(tag),
        is_done=lambda: smolpack.open(tag, pull="never").id == new.id,
        is_safe=lambda: smolpack.open(tag, pull="never").read_file("/data") in (OLD, NEW),
    )


def test_push_to_a_folder(world, tiny):
    folder = f"oci:{world}/folder"
    tiny({"data": OLD}).push(folder)
    tiny({"data": NEW}, name="app")
    try_every_step(
        world,
        lambda: smolpack.push("app", folder),
        is_done=lambda: holds(folder, NEW),
        is_safe=lambda: holds(folder, NEW) or holds(folder, OLD),
    )


def test_push_to_a_new_folder(world, tiny):
    folder = f"oci:{world}/new/folder"
    tiny({"data": NEW}, name="app")
    try_every_step(world, lambda: smolpack.push("app", folder), lambda: holds(folder, NEW))


def test_push_to_a_registry(world, tiny, repository, no_pauses):
    tiny({"data": NEW}, name="app")

    def destination():  # a registry cannot be put back, so each copy of the world has its own
        return f"{repository}-{world.stat().st_ino}"

    try_every_step(
        world, lambda: smolpack.push("app", destination()), lambda: holds(destination(), NEW)
    )


def test_checkpoint(world, agent):
    for _ in range(4):  # so that this one merges layers
        agent().checkpoint()
    write_work(latest := noise(20_000, 3))
    try_every_step(
        world,
        lambda: agent().checkpoint(),
        is_done=lambda: history_holds(latest),
        is_safe=lambda: disk_holds(latest),
    )


def test_rollback(world, agent):
    (first,) = smolpack.history("agent")
    try_every_step(
        world,
        lambda: agent().rollback(first.id),
        is_done=lambda: disk_holds(OLD),
        is_safe=lambda: disk_holds(NEW) or (disk_holds(OLD) and history_holds(NEW)),
    )


def test_fork(world, agent):
    def fork():
        if len(smolpack.machines()) == 1:
            agent().fork(["copy"])

    try_every_step(world, fork, lambda: disk_holds(NEW, "copy"), lambda: disk_holds(NEW))


@pytest.mark.parametrize("place", ["machine", "folder"])
def test_prune(world, agent, place):
    folder = f"oci:{world}/folder"
    agent().checkpoint(push=folder)
    write_work(latest := noise(20_000, 3))
    kept = agent().checkpoint(push=folder)
    source = "agent" if place == "machine" else folder
    blobs = len(list(world.glob("folder/blobs/*/*")))
    try_every_step(
        world,
        lambda: smolpack.prune(source, keep_last=1),
        is_done=lambda: (
            [each.id for each in smolpack.history(source)] == [kept.id]
            and (place == "machine" or len(list(world.glob("folder/blobs/*/*"))) < blobs)
        ),
        is_safe=lambda: (
            all(smolpack.check(each.reference) for each in smolpack.history(source))
            and smolpack.open(smolpack.history(source)[0].reference).read_file(WORK) == latest
        ),
    )


def test_gc(world, agent, tiny):
    shared = noise(600_000, 4)  # it lies in a pack of which only a part is garbage
    tiny({"shared": shared, "data": OLD}, name="app")
    tiny({"shared": shared, "data": NEW}, name="app")
    (world / "home/machines" / ("0" * 24)).mkdir()  # as a `create` that was killed leaves it
    try_every_step(
        world,
        smolpack.gc,
        is_done=lambda: len(smolpack.bundles()) == 3,
        is_safe=lambda: holds("app", NEW) and disk_holds(NEW) and history_holds(OLD),
    )


@pytest.fixture
def forked_peer(world, monkeypatch):
    """In ssh's place. Its steps are stopped too, and it starts in no time."""
    need_qemu()

    def start(*_, **__):
        (requests, theirs), (answers, back) = socket.socketpair(), socket.socketpair()
        if (child := os.fork()) == 0:
            try:
                requests.close()
                answers.close()
                os.environ["SMOLPACK_HOME"] = str(world / "home-there")
                service.serve(os.fdopen(theirs.detach(), "rb"), os.fdopen(back.detach(), "wb"))
            finally:
                os._exit(0)
        theirs.close()
        back.close()

        def wait(timeout=None):
            with suppress(ChildProcessError):
                os.waitpid(child, 0)

        return SimpleNamespace(
            stdin=open(requests.detach(), "wb"),
            stdout=open(answers.detach(), "rb"),
            stderr=io.BytesIO(),
            wait=wait,
            kill=lambda: None,
        )

    monkeypatch.setattr(
        stream, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start})
    )


@pytest.mark.parametrize("way", ["there", "back"])
def test_handoff(world, agent, forked_peer, way):
    places, homes = ["agent", "ssh://server/agent"], [world / "home", world / "home-there"]
    smolpack.handoff(*places, dry_run=True)  # which asks QEMU its version, once
    content = NEW
    if way == "back":
        smolpack.handoff(*places)
        with at_home(homes[1]):
            write_work(content := noise(20_000, 3))
        places.reverse()
        homes.reverse()

    def is_done():
        with at_home(homes[0]):
            is_marked = agent().info().handed_off_to
        with at_home(homes[1]):
            return is_marked and disk_holds(content)

    def is_safe():
        with at_home(homes[0]):
            return disk_holds(content) and (not agent().info().handed_off_to or is_done())

    try_every_step(world, lambda: smolpack.handoff(*places), is_done, is_safe)
