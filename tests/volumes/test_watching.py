"""How the server learns of the host's changes: from inotify, by scanning, and from watchfiles."""

import os
import struct
import time
from pathlib import Path

import pytest

from helpers.relay import READ_WRITE, Relay, changes, export, fill
from smolpack.guest.channel import wait_readable
from smolpack.volumes import changes as noticing
from smolpack.volumes.protocol import Op
from smolpack.volumes.watch import TreeWatcher


@pytest.fixture(params=["inotify", "scanning"])
def relay(request, monkeypatch):
    fill("shared/inner")
    time.sleep(0.03)  # a scan needs the filesystem's clock to have moved
    monkeypatch.setattr(noticing, "_FINE_TICK", 0)
    with Relay(export("shared"), inotify=request.param == "inotify") as relay:
        relay.find("0/inner/file")
        relay.find("0/inner/folder")
        yield relay


def events(relay):
    relay.server.changes.scan(relay.server.changes.unwatched)
    return relay.events()


def test_each_change_on_the_host_is_replayed_once(relay):
    Path("shared/inner/file").write_text("edited")
    assert events(relay) == [("CLOSE_WRITE", "0/inner/file")]
    os.chmod("shared/inner/file", 0o600)
    time.sleep(0.03)
    os.chmod("shared/inner/file", 0o640)
    assert events(relay) == [("TOUCH", "0/inner/file")]
    Path("shared/inner/new").write_text("new")
    assert events(relay) == [("CREATE", "0/inner/new"), ("CLOSE_WRITE", "0/inner/new")]
    relay.find("0/inner/new")  # as the replay does
    time.sleep(0.03)
    os.rmdir("shared/inner/folder")
    assert events(relay) == [("DELETE", "0/inner/folder")]
    assert events(relay) == []


def test_an_editors_save_is_a_write_to_the_same_name(relay):
    old = relay.find("0/inner/file")
    Path("shared/inner/draft").write_text("saved")
    os.rename("shared/inner/draft", "shared/inner/file")
    assert events(relay)[-1] == ("CLOSE_WRITE", "0/inner/file")
    assert relay.find("0/inner/file") != old
    assert relay.read_file("0/inner/file") == b"saved"


def test_the_guests_own_changes_are_not_replayed(relay):
    file = relay.find("0/inner/file")
    handle = relay.open(file, READ_WRITE)
    for request in changes(relay.find("0/inner"), file, handle):
        relay.call(*request)
        assert events(relay) == [], request[0]
    relay.send(Op.RELEASE, file, struct.pack("<Q16x", handle))
    assert events(relay) == []


@pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="it needs inotify")
def test_a_folder_that_the_host_renames_stays_usable_and_an_overflow_loses_nothing():
    fill("shared/inner")
    with Relay(export("shared")) as relay:
        folder, file = relay.find("0/inner"), relay.find("0/inner/file")
        os.rename("shared/inner", "shared/renamed")
        assert relay.events() == [("RENAME", "0/renamed")]
        assert (relay.find("0/renamed"), relay.find("0/renamed/file")) == (folder, file)
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())):
            os.utime("shared/renamed/folder" if number % 2 else "shared")
        Path("shared/renamed/file").write_text("after the queue was full")
        assert ("CLOSE_WRITE", "0/renamed/file") in relay.events()


def test_the_watcher_for_macos_names_the_folder_that_changed():
    folder = fill("shared/inner").absolute()
    watcher = TreeWatcher([str(folder.parent)])
    while not wait_readable([watcher.descriptor], 0.1):
        (folder / "file").write_text("edited")
    assert str(folder) in watcher.read()


def test_a_renamed_folder_is_the_same_node_at_its_new_name(relay):
    folder = relay.find("0/inner")
    os.rename("shared/inner", "shared/renamed")
    events(relay)
    assert relay.find("0/renamed") == folder
