"""The limits of what a guest can make the volume server hold."""

import fcntl
import os
import shutil
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from fuzz.limits.case import limit
from helpers.relay import Relay, export, lock_body
from smolpack.machine import volume_link
from smolpack.volumes.protocol import Op


@contextmanager
def _relay():
    shutil.rmtree("shared", ignore_errors=True)
    os.mkdir("shared")
    Path("shared/file").touch()
    with Relay(export("shared")) as relay:
        yield relay


def _successes(count, attempt):
    for number in range(count):
        try:
            attempt(number)
        except OSError:
            return number
    return count


@limit("MAX_VOLUME_DESCRIPTORS", lowered=20)
def descriptors(count):
    with _relay() as relay:
        return _successes(count, lambda _: relay.open(relay.find("0/file")))


@limit("MAX_VOLUME_NODES", lowered=20)
def nodes(count):
    with _relay() as relay:
        for number in range(count - 1):
            Path(f"shared/{number}").touch()
        return 1 + _successes(count - 1, lambda number: relay.find(f"0/{number}"))


@limit("MAX_VOLUME_DEPTH", lowered=20)
def depth(count):
    with _relay() as relay:
        os.makedirs("shared" + "/d" * count)
        return _successes(count, lambda number: relay.find("0/d" + "/d" * number + "/absent"))


@limit("MAX_VOLUME_WATCHES", lowered=20)
def watches(count):
    with _relay() as relay:
        for number in range(count - 1):
            os.mkdir(f"shared/{number}")
            relay.find(f"0/{number}")
        return sum(map(relay.server.changes.is_watched, relay.server.tree.nodes.values()))


@limit("MAX_VOLUME_EVENTS", lowered=20)
def events(count):
    with _relay() as relay:
        relay.find("0")
        for number in range(count):
            os.mkdir(f"shared/{number}")
        return len(relay.events())


@limit("MAX_LOCK_WAITERS", lowered=20)
def lock_waiters(count):
    with _relay() as relay, open("shared/file") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        body = lock_body(relay.open(relay.find("0/file")), 0, flock=True)
        return sum(relay.send(Op.SETLKW, 0, body) not in relay.replies for _ in range(count))


@limit("MAX_VOLUME_STATE", "damaged", lowered=4 << 20)
def saved_state(size):
    pieces = [[zlib.compress(bytes(size))], [b""], [b""]]
    with mock.patch.object(volume_link.lifecycle, "read_files", side_effect=pieces):
        volume_link.take_state(mock.Mock())
