"""The limits of Smolfiles, of grants, and of what a guest sends."""

import io
import os
import stat
import struct
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from fuzz.limits.case import limit
from helpers import digest
from smolpack.api.handoff import messages, wire
from smolpack.api.machine.files import FileTools
from smolpack.api.mcp import actions as mcp_actions
from smolpack.bundle.library import Library
from smolpack.launcher.protocol import MAX_BLOCK, Ask, Request, encode_request
from smolpack.machine.credentials import look_up
from smolpack.machine.files import copy_host, protocol
from smolpack.machine.files.protocol import RECORD, REPLY, REQUEST, Do
from smolpack.machine.grants import grant
from smolpack.machine.setup import Grants
from smolpack.smolfile.parse import parse_smolfile
from smolpack.smolfile.settings import Requests, Secret
from smolpack.support.globs import expand_braces


def _smolfile(text):
    parse_smolfile(text.encode(), Path("Smolfile"))


limit("MAX_SMOLFILE", "larger")(lambda size: _smolfile("#" * size))
limit("MAX_PORTS", "ports")(lambda count: _smolfile(f"ports = ['1-{count}']"))
limit("MAX_DISK_GIB", "GiB")(lambda size: _smolfile(f"storage = {size}"))
limit("MAX_REQUEST", "longer")(lambda size: encode_request(Request(Ask.SPAWN, data=bytes(size)), 1))


@limit("MAX_VOLUMES", "at most")
def volumes(count):
    os.makedirs("shared", exist_ok=True)
    grant(Library(), Grants(), Requests(volumes=tuple(f"./shared:/v{n}" for n in range(count))))


@limit("MAX_SECRET", "too long")
def secret(size):
    Path("secret").write_text("x" * size)
    look_up(Library(), Grants(secrets=(Secret("A", "file", os.path.abspath("secret")),)))


@limit("MAX_COPY_DEPTH", "deep", lowered=9)
def copy_depth(count):
    os.makedirs("top/" + "a/" * count, exist_ok=True)
    copy_host.HostPlace("top").scan()


@limit("MAX_LISTED_NAME", "malformed")
def listed_name(size):
    list(protocol.parse_listing(RECORD.pack(0, 0, 0, stat.S_IFREG, 0, 0, size, 0) + b"a" * size))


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
        replies = (REPLY.pack(len(each), protocol.MORE) + each for each in blocks)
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


@limit("MAX_TOOL_FILE", "beyond this tool", lowered=999)
def tool_file(size):
    mcp_actions.edit(_Guest(b"x" * size), "a", "y", "z", replace_all=False)


@limit("MAX_TOOL_MATCHES")
def tool_matches(count):
    return mcp_actions.grep(_Guest(b"x\n" * count), "x", "a", "*", ignore_case=False).count(":x")


@limit("MAX_TOOL_RESULT")
def tool_result(size):
    machine = SimpleNamespace(glob=lambda _: ["x"] * -(-size // 2))  # each has a line's end too
    return 2 * mcp_actions.glob(machine, "*").split("\n").count("x")


limit("MAX_ALTERNATIVES", "alternatives")(
    lambda count: expand_braces("{" + "," * (count - 1) + "}")
)
limit("MAX_MESSAGE", "broke")(lambda size: wire.read(io.BytesIO(struct.pack("<cI", b"J", size))))
limit("MAX_BANNER")(lambda size: len(wire.read_greeting(io.BytesIO(bytes(size)))[1]))


@limit("MAX_NAMES", "<= ")
def names(count):
    wire.read(io.BytesIO(wire.encode(messages.Lacking([bytes(32)] * count))))


@limit("MAX_SEEN", "<= ")
def seen(count):
    machines = dict.fromkeys(map(str, range(count)), digest(b""))
    wire.read(io.BytesIO(wire.encode(messages.Description("id", "host", "arm64", True, machines))))
