"""A guest's requests to the volume server, and the state that a resumed guest hands back."""

import os
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

from fuzz.target import target
from helpers.relay import (
    READ_WRITE,
    Relay,
    changes,
    check_harmless,
    done,
    export,
    fill,
    frame,
    lock_body,
    snapshot,
)
from smolpack.volumes import state
from smolpack.volumes.overrides import Override
from smolpack.volumes.protocol import FromGuest, Op

_LARGEST = 1 << 22  # a guest may fill the disk, which the fuzzer must not


@contextmanager
def _guarded():
    """Nothing changes beside the writable volumes, and they get nothing dangerous."""
    shutil.rmtree("area", ignore_errors=True)
    for name in ("outside", "read-only", "shared", "single"):
        fill(f"area/{name}")
    os.symlink("../outside", "area/shared/link")
    guarded = ("area/outside", "area/read-only", "area/single/folder")
    before = [snapshot(each) for each in guarded]
    exports = export("area/shared"), export("area/read-only", read_only=True)
    with Relay(*exports, export("area/single/file")) as relay:
        try:
            yield relay
        finally:
            assert [snapshot(each) for each in guarded] == before
            assert sorted(os.listdir("area/single")) == ["file", "folder"]
            assert len(os.listdir("area")) == 4
            assert not any(b"in area/outside" in each[1] for each in relay.replies.values())
            check_harmless("area")


def _use(relay):
    """Returns a folder, a file in it and its handle, for each volume."""
    found = []
    for folder, path, access in (("0", "0/file", READ_WRITE), ("1", "1/file", 0), ("2", "2", 2)):
        file = relay.find(path)
        found.append((relay.find(folder), file, relay.open(file, access)))
    relay.find("0/link")
    relay.find("0/folder")
    return found


def _reads(folder, file, handle):
    return [
        (Op.INIT, 0, bytes(64)),
        (Op.LOOKUP, folder, b"link\0"),
        (Op.READDIRPLUS, folder, struct.pack("<QQI20x", 0, 0, 4096)),
        (Op.READ, file, struct.pack("<QQI20x", handle, 0, 4096)),
        (Op.LSEEK, file, struct.pack("<QQI4x", handle, 0, 3)),
        *((each, file, lock_body(handle, 1)) for each in (Op.SETLKW, Op.GETLK)),
        (Op.SETLK, file, lock_body(handle, 0, flock=True)),
        (Op.GETXATTR, file, struct.pack("<I4x", 99) + b"user.a\0"),
        *((each, file, bytes(16)) for each in (Op.GETATTR, Op.LISTXATTR, Op.READLINK, Op.STATFS)),
        (Op.INTERRUPT, 0, struct.pack("<Q", 2)),
        *((each, file, struct.pack("<Q8xQ", handle, 1)) for each in (Op.FLUSH, Op.RELEASE)),
        (Op.BATCH_FORGET, 0, struct.pack("<I4xQQ", 1, file, 1)),
        (Op.FORGET, folder, struct.pack("<Q", 1)),
    ]


def _conversations():
    with _guarded() as relay:
        scripts = [make(*each) for each in _use(relay) for make in (changes, _reads)]
    return [
        b"".join(
            frame(*request, kind=kind) + done(at % 2) * (at % 3 == 0)
            for at, request in enumerate(each)
        )
        for each in scripts
        for kind in (FromGuest.REQUEST, FromGuest.REPLAYED)
    ]


@target(_conversations, rounds=300)
def volume_requests(data):
    with _guarded() as relay:
        _use(relay)
        Path("area/shared/file").write_text("so that an event is under way")
        allocate = relay.server._handlers[Op.FALLOCATE]
        relay.server._handlers[Op.FALLOCATE] = lambda request: (
            allocate(request) if request.fields("<16xQ")[0] <= _LARGEST else b""
        )
        for start in range(0, len(data), 97):
            relay.server.changes.catch_up()
            relay.server.flush()
            relay.server.feed(data[start : start + 97])
        relay.settle()
        state.Saved(state.save(relay.server))


def _states():
    with _guarded() as relay:
        for _, file, handle in _use(relay):
            relay.send(Op.SETLK, file, lock_body(handle, 0))
            relay.send(Op.SETLK, file, lock_body(handle, 0, flock=True))
        assert relay.server.locks.held()
        return [state.save(relay.server)]


@target(_states, rounds=200)
def volume_state(data):
    saved = state.Saved(data)
    with _guarded() as relay:
        saved.restore(relay.server, is_original=True)
        for node in list(relay.server.tree.nodes)[:12]:
            for request in changes(node, node, node % 4)[:-2]:
                relay.send(*request)


@target(lambda: [b"1000:1000:100644", b"::10600", b"0:0:"], refusals=())
def volume_override(data):
    found = Override.decode(data)
    assert Override.decode(found.encode()) == found
