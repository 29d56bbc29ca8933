"""The limits of remote machines, and of the API server."""

import asyncio
import io
import json
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from types import SimpleNamespace

from fuzz.limits.case import limit
from smolpack import Error
from smolpack.e2b import network, uploads, wire
from smolpack.e2b.commands import Processes
from smolpack.e2b.control import Control, NewSandbox
from smolpack.e2b.sandboxes import Ceiling, Sandboxes, Template
from smolpack.remote import calls, channels
from smolpack.remote.client import Client
from smolpack.remote.endpoints import parse_endpoint
from smolpack.remote.kubernetes.manifests import parse_config


def _serve(frames):
    multiplexer = channels.Multiplexer(io.BytesIO(b"".join(frames)), len, lambda _: None)
    multiplexer.run(lambda: Error("it ended"))
    raise multiplexer.failure


@limit("MAX_CHANNELS", "opened too many")
def open_channels(count):
    _serve(channels.HEADER.pack(channels.OPEN, number + 1, 0) for number in range(count))


@limit("CHANNEL_WINDOW", "more than it had room for")
def unread_data(size):
    sizes = (min(channels.BLOCK, size - at) for at in range(0, size, channels.BLOCK))
    data = (channels.HEADER.pack(channels.DATA, 1, each) + bytes(each) for each in sizes)
    _serve([channels.HEADER.pack(channels.OPEN, 1, 0), *data])


@limit("MAX_REMOTE_ANSWER", "answered with more than", lowered=1000)
def answer(size):
    client, parts = Client(parse_endpoint("ssh://server/a")), [None, calls.Data(1, bytes(size))]
    client.begin = lambda _: SimpleNamespace(next=parts.pop, received=size, close=tuple)
    list(client.blocks("logs", is_held=True))


@limit("MAX_CLUSTER_CONFIG", "is larger than")
def cluster_config(size):
    parse_config(b'image = "a"'.ljust(size), "file")


@contextmanager
def _as_error():
    try:
        yield
    except wire.Refusal as refusal:
        raise Error(refusal.message) from None


def _sandboxes():
    ceiling = Ceiling("", {"base": Template("app", 1, 256)}, {}, 1, 256, None, 1)
    return Sandboxes(None, Path("records"), ceiling)


@limit("MAX_API_BODY", "a request can be at most")
@_as_error()
def frame(size):
    wire.take_frame(bytearray(b"\0" + size.to_bytes(4)))


@limit("MAX_API_METADATA", "metadata and envVars")
@_as_error()
def metadata(size):
    Control(_sandboxes())._new_record(
        NewSandbox(metadata={"": "a" * (size - len('[{"": ""}, null]'))})
    )


@limit("MAX_API_RULES", "length <=")
@_as_error()
def rules(count):
    wire.decode(json.dumps({"denyOut": ["8.8.8.8"] * count}).encode(), network.Rules)


@limit("MAX_SANDBOX_LIFETIME", "<=")
@_as_error()
def lifetime(seconds):
    wire.decode(b'{"timeout": %d}' % seconds, NewSandbox)


@limit("MAX_UPLOADED_FILES", "too many files", lowered=20)
@_as_error()
def uploaded_files(count):
    body = b'--b\r\nContent-Disposition: form-data; filename="a"\r\n\r\n\r\n' * count + b"--b--"
    for _, content in uploads.files_in(
        {"content-type": "multipart/form-data; boundary=b"}, [body], None
    ):
        list(content)


def _no_machine(*_, **__):
    raise Error("there is no machine")


@limit("MAX_API_COMMANDS", "commands at once")
@_as_error()
def commands(count):
    async def stream():
        yield wire.frame({"process": {"cmd": "true"}})

    @asynccontextmanager
    async def awake(_):
        yield

    sandbox = SimpleNamespace(
        commands=range(count - 1), machine=SimpleNamespace(_spawn=_no_machine)
    )
    request = SimpleNamespace(stream=stream, headers={})
    asyncio.run(Processes(SimpleNamespace(awake=awake)).start(request, sandbox, None))


@limit("MAX_SNAPSHOTS", "snapshots")
@_as_error()
def snapshots(count):
    sandboxes = _sandboxes()
    sandboxes.snapshots, sandboxes.changing = dict.fromkeys(range(count - 1)), _no_machine
    asyncio.run(sandboxes.snapshot(SimpleNamespace(record=None), None, True))
