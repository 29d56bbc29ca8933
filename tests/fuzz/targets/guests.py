"""Messages: from a guest's init and file server, QEMU's NBD client, a supervisor and a handoff."""

import io
import os
import shutil
import socket
import stat
import struct
from contextlib import suppress
from pathlib import Path

from fuzz.target import CUT, sections, target
from helpers import digest, noise
from smolpack import NotFoundError
from smolpack.guest import containers, file_client, ssh_agent as agent_relay, stream_disk
from smolpack.guest.accounts import find_account
from smolpack.guest.file_client import FileClient
from smolpack.guest.protocol import LANE, EventDecoder, encode_request
from smolpack.launcher import nbd as nbd_server
from smolpack.launcher.vm_config import Export
from smolpack.machine.copy import host, rules
from smolpack.machine.supervisor import messages as named_messages
from smolpack.remote import protocol, protocol as handoff_messages
from smolpack.remote.stream import greeting as greeting_for, read_greeting
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import Settings
from smolpack.support import documents

_DISK = noise(5000)


def _event(kind, status, data=b""):
    return struct.pack("<IIIi", len(data), kind, 7, status) + data


@target(lambda: [_event(1, -2) + _event(2, 0, b"output") + _event(4, 256, bytes(8))], rounds=300)
def guest_events(data):
    decoder = EventDecoder()
    events = [*decoder.feed(data[:21]), *decoder.feed(data[21:])]
    assert events == list(EventDecoder().feed(data))


@target(lambda: [_event(2, 70_000, bytes(4)) + _event(3, 4096, struct.pack("<I", LANE - 4096))])
def lane_events(data):
    """Output on the stream disk comes only from the lane that its process was lent."""
    if stream_disk.is_available():
        disk = stream_disk.StreamDisk()
        os.pwrite(disk.file.fileno(), b"x" * LANE, LANE)
        for event in EventDecoder().feed(data):
            assert disk.output_of(event, LANE) == b"x" * event.status


class _Server:
    """It says what it was given, whatever it is asked."""

    def __init__(self, data):
        self._pieces = iter([data[:50], data[50:]])

    def write(self, data):
        pass

    def read(self):
        return next(self._pieces, b""), b""

    def wait(self):
        return 0


def _conversations():
    def record(name, kind, size=0, link=b""):
        return (
            file_client.RECORD.pack(size, 5, 6, kind | 0o755, 0, 0, len(name), len(link))
            + name
            + link
        )

    def reply(data, status=0):
        return file_client.REPLY.pack(len(data), status) + data

    top = [
        record(b"d", stat.S_IFDIR),
        record(b"e", stat.S_IFLNK, link=b"../.."),
        record(b"p", stat.S_IFIFO),
    ]
    listings = (
        reply(b"".join(top), file_client.MORE) + reply(b"") + reply(record(b"f", stat.S_IFREG, 3))
    )
    return [reply(record(b"", stat.S_IFDIR)) + listings + reply(b"abc")]


@target(_conversations, rounds=100)
def file_replies(data):
    """A copy out of a guest makes nothing beside its destination, and no setuid file."""
    os.makedirs("outer/inner", exist_ok=True)
    try:
        source = rules.GuestPath(FileClient(_Server(data)), "/top")
        rules.copy(source, host.HostPath("outer/inner/copy"))
    finally:
        assert os.listdir("outer") == ["inner"]
        assert set(os.listdir("outer/inner")) <= {"copy"}
        for folder, folders, files in os.walk("outer"):
            for path in (Path(folder, name) for name in folders + files):
                assert not path.lstat().st_mode & (stat.S_ISUID | stat.S_ISGID)
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree("outer")


@target(lambda: [CUT.join([b"me:staff", b"me:x:1:2::/home/me:/bin/sh\n", b"staff:x:3:me,you\n"])])
def accounts(data):
    user, passwd, group = sections(data, 3)
    for name in (os.fsdecode(user), "me", "1"):
        with suppress(NotFoundError):
            found = find_account(name, passwd, group)
            assert all(0 <= each < (1 << 32) - 1 for each in (found.uid, found.gid, *found.groups))
            assert "\0" not in found.home


@target(lambda: [CUT.join([b"me:x:1:2::/home/me:/bin/sh\n", b"me:100000:65536\n"])])
def container_folders(data):
    """A guest's files cannot lead a mount's source out of its folder on the workspace disk."""
    for owner, folder in containers._folders(*sections(data, 2)):
        for step in containers._mount_steps(owner, folder):
            assert not any(".." in each.split("/") for each in step.request.strings)
            encode_request(step.request, 1)


@target(lambda: [b"\1\0\0\0\x0b\0\0\0" + b"\0\0\0\1\x0b" + b"\0\0\0\2\x13x"], refusals=())
def ssh_agent(data):
    """The host's agent is sent only whole messages, and none that would change it."""
    asked, pieces = [], iter([data[:9], data[9:]])
    connection = agent_relay._Connection("")
    connection._ask = asked.append
    for _, payload in agent_relay._frames(lambda: next(pieces, b"")):
        list(connection.answers(payload))
    for message in asked:
        assert int.from_bytes(message[:4]) == len(message) - 4
        assert message[4] in (11, 13) or message[9:].startswith(b"session-bind@")


def _nbd_clients():
    def request(kind, offset, size):
        return struct.pack(">IHH8sQI", 0x25609513, 0, kind, b"a cookie", offset, size)

    options = [(8, b""), (7, bytes(6))]
    start = b"".join(
        b"IHAVEOPT" + struct.pack(">II", kind, len(body)) + body for kind, body in options
    )
    return [
        b"\0\0\0\1"
        + start
        + request(0, 9, 512)
        + request(3, 0, 0)
        + request(0, 4999, 2)
        + request(2, 0, 0)
    ]


@target(_nbd_clients, rounds=60)
def nbd(data):
    """The server asks for nothing outside the disk, and hangs up once its client has."""
    asked = []

    def read(offset, size):
        asked.append(offset + size)
        return _DISK[offset : offset + size]

    with nbd_server.serve(Export(len(_DISK), read, lambda: False)) as client:
        client.settimeout(60)
        with suppress(ConnectionError):
            client.sendall(data)
            with suppress(OSError):  # on macOS, if the server has gone
                client.shutdown(socket.SHUT_WR)
            while client.recv(1 << 16):
                pass
    assert all(end <= len(_DISK) for end in asked)


def _handoffs():
    kinds, bundle = handoff_messages, digest(b"")
    source = kinds.Description(
        "id", "host", "arm64", True, {"id": bundle}, bundle, volumes=["/v"],
        secrets=[Secret("A", "env", "B")], settings=Settings(cpus=2, env=("A=b",)),
        problems=[kinds.Failed("UsageError", "no", "hint")],
    )  # fmt: skip
    said = [
        kinds.Arrive(kinds.Plan("m", source, onto=kinds.Offer(b"{}")), bundle, bundle),
        kinds.Failed("DamagedError", "no"),
        kinds.Fetch(bundle, [bytes(32)]),
        kinds.Frames([(bytes(32), b"frame")] * 2),
    ]
    return [CUT.join([greeting_for(1), each[:1], each[5:]]) for each in map(protocol.encode, said)]


@target(_handoffs, rounds=200)
def handoff(data):
    """A greeting, a message's kind and its body, whose size is put between them."""
    greeting, kind, body = sections(data, 3)
    stream = io.BytesIO(greeting + kind + struct.pack("<I", len(body)) + body)
    read_greeting(stream)
    while message := protocol.read(stream):
        assert type(protocol.read(io.BytesIO(protocol.encode(message)))) is type(message)
        if isinstance(message, handoff_messages.Failed):
            assert "\x1b" not in str(message.error())


def _supervisor_lines():
    kinds = named_messages
    said = [
        kinds.Stop(1.5),
        kinds.Done(("note",)),
        kinds.Resize(1, 2),
        kinds.Exited(3),
        kinds.Freeze("a"),
    ]
    return list(map(documents.dump, said))


@target(_supervisor_lines)
def supervisor(data):
    ours, theirs = socket.socketpair()
    with named_messages.Connection(ours) as connection:
        with theirs:
            theirs.sendall(data[:4000] + b"\n")
        assert all(isinstance(each, named_messages.Message) for each in connection)
