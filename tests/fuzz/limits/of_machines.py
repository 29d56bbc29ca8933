"""The limits of Smolfiles, of grants, and of what a guest sends."""

import io
import os
import socket
import stat
import struct
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import anyio
import pytest

from fuzz.limits.case import limit
from helpers import digest
from smolpack.api.commands import Capture
from smolpack.api.env_files import with_env_files
from smolpack.api.files import FileTools
from smolpack.errors import StepError
from smolpack.guest import containers, file_client
from smolpack.guest.file_client import RECORD, REPLY, REQUEST, Do
from smolpack.guest.protocol import MAX_BLOCK, Ask, Event, Request, Told, encode_request
from smolpack.library.library import Library
from smolpack.machine import provisioning, running
from smolpack.machine.copy import host
from smolpack.machine.grants import grant
from smolpack.machine.host_values import read_host_values
from smolpack.machine.setup import Grants
from smolpack.machine.supervisor.logs import Log
from smolpack.mcp import actions as mcp_actions, tools as mcp_tools
from smolpack.network.admissions import Admissions
from smolpack.network.flows import Connections, Ends, Exchanges
from smolpack.network.host import Resolver
from smolpack.network.stream import FrameStream
from smolpack.remote import protocol
from smolpack.remote.stream import read_greeting
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.parse import parse_smolfile
from smolpack.smolfile.settings import Requests
from smolpack.support.globs import expand_braces


def _smolfile(text):
    parse_smolfile(text.encode(), Path("Smolfile"))


limit("MAX_SMOLFILE", "larger")(lambda size: _smolfile("#" * size))
limit("MAX_PORTS", "ports")(lambda count: _smolfile(f"ports = ['1-{count}']"))
limit("MAX_DISK_GIB", "GiB")(lambda size: _smolfile(f"storage = {size}"))
limit("MAX_REQUEST", "longer")(lambda size: encode_request(Request(Ask.SPAWN, data=bytes(size)), 1))


def _env_file(text):
    Path("env").write_text(text)
    with_env_files(None, "env")


limit("MAX_ENV_FILE", "larger")(lambda size: _env_file("#" * size))
limit("MAX_ENV_LINE", "longer")(lambda size: _env_file("A=".ljust(size, "x")))


@limit("MAX_VOLUMES", "at most")
def volumes(count):
    os.makedirs("shared", exist_ok=True)
    grant(
        Library.default(),
        Grants(),
        Requests(volumes=tuple(f"./shared:/v{n}" for n in range(count))),
    )


@limit("MAX_SECRET", "too long")
def secret(size):
    Path("secret").write_text("x" * size)
    read_host_values(
        Library.default(), Grants(secrets=(Secret("A", "file", os.path.abspath("secret")),))
    )


@limit("MAX_COPY_DEPTH", "deep", lowered=9)
def copy_depth(count):
    os.makedirs("top/" + "a/" * count, exist_ok=True)
    host.HostPath("top").scan()


@limit("MAX_LISTED_NAME", "malformed")
def listed_name(size):
    list(file_client.parse_listing(RECORD.pack(0, 0, 0, stat.S_IFREG, 0, 0, size, 0) + b"a" * size))


@limit("MAX_LISTED", "too many files", lowered=999)
def listed(size):
    """Two listings of one entry each, which together take that much memory."""
    client, names = file_client.FileClient(None), max(size - 2 * file_client._ENTRY_COST, 2)
    for length in (1, names - 1):
        record = RECORD.pack(0, 0, 0, stat.S_IFREG, 0, 0, length, 0) + b"a" * length
        client.entries(SimpleNamespace(path="", blocks=[record]))


@limit("MAX_CAPTURED_OUTPUT", lowered=999)
def captured_output(size):
    capture = Capture(SimpleNamespace(started_at=1, ended_at=2, timed_out=False), 0)
    capture.stdout(bytes(size))
    capture.stderr(bytes(size))
    result = capture.result(0)
    return max(len(result.stdout), len(result.stderr))


@limit("MAX_ACCOUNT_FILE")
def account_file(_):
    """The guest's file never ends."""
    block = Event(Told.REPLY, 1, 0, bytes(MAX_BLOCK))
    endless = SimpleNamespace(call=lambda requests: [block] * len(requests))
    machine = mock.Mock(channel=endless)
    with mock.patch.object(running, "find_account", lambda _, passwd, group: len(passwd)):
        return running.RunningMachine.account(machine, "root")


@limit("MAX_ROOTLESS_USERS")
def rootless_users(count):
    passwd = b"".join(b"user:x:%d:1::/home/%d:\n" % (each + 1, each) for each in range(count))
    return len({owner for owner, *_ in containers._folders(passwd, b"user:1:1") if owner.uid})


@limit("CONSOLE_TAIL")
def failed_steps_output(size):
    machine = mock.Mock(run_logged=lambda _, show: show(b"x" * (size - 1) + b"y") or 1)
    machine.settings.variables = machine.trust.variables = {}
    with pytest.raises(StepError) as raised:
        provisioning.run_step(machine, "init", ["false"], 1)
    assert raised.value.output.endswith("y")
    return len(raised.value.output)


@limit("MAX_LOG", lowered=99)
def log(size):
    (folder := Path(f"logs-{size}")).mkdir()
    written = Log(folder, "output", [])
    for _ in range(size):
        written.write(b"x")
    return max(path.stat().st_size for path in folder.iterdir())


@limit("MAX_FLOWS")
def flows(count):
    cut, all_ends = [], [Ends(port, 1, 80) for port in range(count)]
    tcp, udp = Connections(lambda *frames: cut.append(frames)), Exchanges(lambda: 0)
    for ends in all_ends:
        tcp.open(ends, is_published=False)
        udp.note(ends)
    assert sum(ends in udp for ends in all_ends) == count - len(cut)
    return count - len(cut)


@limit("MAX_ADMISSIONS")
def admissions(count):
    admitted = Admissions()
    for address in range(count):
        admitted.add("example.com", address)
    return sum(bool(admitted.names_of(address)) for address in range(count))


@limit("MAX_BACKLOG", lowered=1000)
def backlog(size):
    stream = FrameStream()
    for _ in range(0, size, 4):  # an empty frame is only its length
        stream.send(b"")
    return len(stream.unsent)


@limit("MAX_LOOK_UPS")
def look_ups(count):
    may_answer, answers = threading.Event(), []
    with mock.patch.object(socket, "getaddrinfo", side_effect=lambda *_: may_answer.wait() and []):
        resolver, before = Resolver(), set(threading.enumerate())
        for _ in range(count):
            resolver.look_up("example.com", 1, answers.append)
        threads = set(threading.enumerate()) - before
        may_answer.set()
        for thread in threads:
            thread.join()
    return len(answers)


class _Guest(FileTools):
    """It is its own file server. Every path is one file, which says that it is empty."""

    def __init__(self, content):
        self._content, self._replies = content, b""

    def _file_server(self, user):
        return nullcontext(self)

    def write(self, request):
        _, kind, _, offset, size, _ = REQUEST.unpack_from(request)
        status = RECORD.pack(0, 0, 0, stat.S_IFREG | 0o600, 0, 0, 0, 0)
        data = self._content[offset : offset + size] if kind == Do.FETCH else status
        blocks = (data[at : at + MAX_BLOCK] for at in range(0, len(data), MAX_BLOCK))
        replies = (REPLY.pack(len(each), file_client.MORE) + each for each in blocks)
        self._replies = b"".join(replies) + REPLY.pack(0, 0)

    def read(self):
        return self._replies, b""


limit("MAX_READ", "larger", lowered=999)(lambda size: _Guest(bytes(size)).read_file("a"))


@limit("MAX_UNSIZED_FILE", lowered=999)
def unsized_file(size):
    _Guest(b"x" * size).copy_out("a", "copy")
    return os.path.getsize("copy")


@limit("MAX_SEARCHED_FILE", lowered=MAX_BLOCK // 4)
def searched_file(size):
    return _Guest(b"\n" * (size - 1) + b"x").grep("^", "a", max_matches=size)[-1].line_number


@limit("MAX_SEARCHED_LINE", lowered=999)
def searched_line(size):
    return len(_Guest(b"x" * size).grep("x", "a")[0].line)


limit("MAX_SHOWN_LINE")(searched_line)


@limit("MAX_TOOL_FILE", "exceeds this tool", lowered=999)
def tool_file(size):
    mcp_actions.edit(_Guest(b"x" * size), "a", "y", "z", replace_all=False)


@limit("MAX_TOOL_IMAGE", "exceeds this tool", lowered=999)
def tool_image(size):
    mcp_actions.read(_Guest(b"\xff\xd8\xff".ljust(size)), "a", 1, 1)


@limit("MAX_TOOL_MATCHES")
def tool_matches(count):
    return mcp_actions.grep(_Guest(b"x\n" * count), "x", "a", "*", ignore_case=False).count(":x")


@limit("MAX_TOOL_RESULT")
def tool_result(size):
    machine = SimpleNamespace(glob=lambda _: ["x"] * -(-size // 2))  # each has a line's end too
    return 2 * mcp_actions.glob(machine, "*").split("\n").count("x")


@limit("MAX_TOOL_CALLS")
def tool_calls(count):
    """Returns how many run at once. The others must run afterwards."""
    entered, may_go = [], threading.Event()
    machine = SimpleNamespace(glob=lambda each: entered.append(each) or (may_go.wait(60) and []))
    machine._record_step = mock.Mock()

    async def call_all():
        tools = mcp_tools._Tools("machine")
        async with anyio.create_task_group() as calls:
            for _ in range(count):
                calls.start_soon(tools.glob, "*")
            while len(entered) + tools._threads.statistics().tasks_waiting < count:
                await anyio.sleep(0.01)
            at_once = len(entered)
            may_go.set()
        return at_once

    with mock.patch.object(mcp_tools.Machine, "get", return_value=machine):
        at_once = anyio.run(call_all)
    assert len(entered) == count
    return at_once


limit("MAX_ALTERNATIVES", "alternatives")(
    lambda count: expand_braces("{" + "," * (count - 1) + "}")
)
limit("MAX_MESSAGE", "violated")(
    lambda size: protocol.read(io.BytesIO(struct.pack("<cI", b"J", size)))
)
limit("MAX_BANNER")(lambda size: len(read_greeting(io.BytesIO(bytes(size)))[1]))


@limit("MAX_NAMES", "<= ")
def names(count):
    protocol.read(io.BytesIO(protocol.encode(protocol.Lacking([bytes(32)] * count))))


@limit("MAX_SEEN", "<= ")
def seen(count):
    machines = dict.fromkeys(map(str, range(count)), digest(b""))
    protocol.read(
        io.BytesIO(protocol.encode(protocol.Description("id", "host", "arm64", True, machines)))
    )
