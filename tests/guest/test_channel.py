"""The host's end of the channel, against a guest that lies."""

import re
import socket
import struct
import threading
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from helpers.downloads import PROJECT
from smolpack import GuestError, NotFoundError
from smolpack.guest import protocol, stream_disk
from smolpack.guest.accounts import find_account
from smolpack.guest.channel import Channel, Inbox
from smolpack.guest.protocol import (
    LANE,
    MAX_BLOCK,
    MAX_BULK,
    Ask,
    Event,
    EventDecoder,
    Request,
    Told,
)


def encode(kind, event_id, status=0, data=b""):
    return struct.pack("<IIIi", len(data), kind, event_id, status) + data


events = st.builds(
    Event, st.sampled_from(Told), st.integers(0, 2**32 - 1), st.integers(-4095, 65535), st.binary()
)


@given(st.lists(events), st.integers(1, 40))
def test_events_survive_any_split(some, step):
    stream, decoder = b"".join(encode(*each) for each in some), EventDecoder()
    assert [
        each for at in range(0, len(stream), step) for each in decoder.feed(stream[at : at + step])
    ] == some


@given(st.binary(max_size=80))
def test_junk_is_refused_or_is_events(junk):
    with suppress(GuestError):
        assert junk.startswith(b"".join(encode(*each) for each in EventDecoder().feed(junk)))


def test_both_halves_agree_on_the_numbers():
    header = (PROJECT / "smolpack/guest/init/init.h").read_text()
    for name, kinds in [("request_kind", Ask), ("event_kind", Told)]:
        listed = re.findall(r"[A-Z_]+", re.search(rf"enum {name} {{(.*?)}}", header, re.S)[1])
        assert list(enumerate(listed, start=1)) == [(kind.value, kind.name) for kind in kinds]
    for name in ("MAX_REQUEST", "MAX_BLOCK", "OUTPUT_WINDOW", "LANE", "MAX_BULK"):
        count, shift = re.search(rf"#define {name} \((\d+) << (\d+)\)", header).groups()
        assert int(count) << int(shift) == getattr(protocol, name)
    assert f"#define LANE_COUNT {protocol.LANE_COUNT}\n" in header


@pytest.mark.parametrize(
    ("lie", "reason"),
    [
        (lambda _: struct.pack("<IIIi", 1 << 31, 1, 2, 0), "malformed"),
        (lambda _: encode(99, 2), "malformed"),
        (lambda _: encode(Told.REPLY, 12345), "unexpected message"),
        (lambda process: encode(Told.STDOUT, process, 0, bytes(MAX_BLOCK)) * 40, "more output"),
        (lambda _: b"", "hung"),
    ],
)
def test_a_guest_that_breaks_the_rules_is_cut_off(lie, reason):
    ours, theirs = socket.socketpair()
    channel = Channel(ours, 1, lambda why: GuestError(why))

    def guest():
        with suppress(OSError):
            theirs.sendall(lie(struct.unpack("<IIII", theirs.recv(16))[2]))

    threading.Thread(target=guest).start()
    with theirs, pytest.raises(GuestError, match=reason):
        channel.call([Request(Ask.SPAWN)], Inbox())
    channel.close()


@pytest.mark.skipif(not stream_disk.is_available(), reason="only Linux has the disk")
@pytest.mark.parametrize(
    ("lane", "start", "size"),
    [(None, 0, 1), (0, 0, -1), (0, 0, MAX_BULK + 1), (0, LANE - 1, 2), (0, 2**32 - 1, 1)],
)
def test_a_guest_cannot_name_output_outside_its_lane(lane, start, size):
    event = Event(Told.STDOUT, 2, size, struct.pack("<I", start))
    with pytest.raises(GuestError, match="malformed"):
        stream_disk.StreamDisk().output_of(event, lane)


PASSWD = b"junk\nroot:x:0:0::/root:/bin/sh\napp:x:500:600::/home/app:/bin/sh\nbad:x:9:nine::/:\n"
GROUP = b"app:x:600:\nwheel:x:10:other,app\n"


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ("app", (500, 600, (600, 10), "/home/app")),
        ("500", (500, 600, (600, 10), "/home/app")),
        ("app:wheel", (500, 10, (10,), "/home/app")),
        ("77:88", (77, 88, (88,), "/")),
        ("77", (77, 0, (0,), "/")),
    ],
)
def test_users_are_found_as_docker_finds_them(user, account):
    assert find_account(user, PASSWD, GROUP)[:4] == account


@given(st.binary(), st.binary())
def test_root_is_root_whatever_the_files_hold(passwd, group):
    assert find_account("0", passwd, group).uid == 0


@pytest.mark.parametrize("user", ["nobody", "app:nogroup", "bad", "4294967295"])
def test_an_unknown_user_is_an_error(user):
    with pytest.raises(NotFoundError):
        find_account(user, PASSWD, GROUP)
