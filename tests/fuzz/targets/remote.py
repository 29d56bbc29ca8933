"""What another host, a client of the API, or a cluster's configuration file can say."""

import gzip
import io
import json
from contextlib import suppress

from fuzz.target import CUT, sections, target
from smolpack import Error
from smolpack.e2b import network, uploads, wire
from smolpack.e2b.commands import Start
from smolpack.e2b.control import NewSandbox
from smolpack.remote import calls, channels
from smolpack.remote.endpoints import parse_endpoint
from smolpack.remote.kubernetes import manifests
from smolpack.smolfile.settings import Network


def _frames():
    def frame(kind, data=b""):
        return channels.HEADER.pack(kind, 1, len(data)) + data

    said = [
        calls.Report("note", "a"),
        calls.Value([1]),
        calls.Data(1, b"a"),
        calls.Failed("Error", "no"),
    ]
    ending = frame(channels.PING) + frame(channels.CREDIT) + frame(channels.CLOSE)
    return [frame(channels.DATA, calls.encode(each)) + ending for each in said]


@target(_frames, rounds=300)
def remote_call(data):
    multiplexer = channels.Multiplexer(io.BytesIO(data), len)
    channel = multiplexer.open()
    multiplexer.run(lambda: Error("lost"))
    while message := calls.read(channel)[0]:
        assert type(calls.read(io.BytesIO(calls.encode(message)))[0]) is type(message)


@target(
    lambda: [
        b'image = "a/b:1"\nlinger = "1m"\n[resources]\nlimits = {cpu = 2}\n[node_selector]\na = "b"'
    ]
)
def cluster_config(data):
    job = manifests.job(parse_endpoint("k8s://a/b"), manifests.parse_config(data, "file"))
    assert json.loads(json.dumps(job, allow_nan=False)) == job


def _requests():
    rules = {"allowOut": ["*.example.com", "8.8.8.8"], "denyOut": ["8.0.0.0/8"]}
    start = {"process": {"cmd": "sh", "envs": {"A": "b"}}, "pty": {"size": {"rows": 1}}}
    return [CUT.join([json.dumps({"timeout": 5, "network": rules}).encode(), wire.frame(start)])]


@target(_requests, rounds=300, refusals=(wire.Refusal,))
def api_request(data):
    body, frames = sections(data, 2)
    with suppress(wire.Refusal):
        wire.decode(wire.take_frame(bytearray(frames)) or b"", Start)
    made = network.network_for(wire.decode(body, NewSandbox).network or network.Rules(), Network())
    assert made.allow_private == ()


def _uploads():
    form = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ndata\r\n--b--\r\n'
    )
    kind = b"multipart/form-data; boundary=b"
    return [
        CUT.join([kind, b"identity", form]),
        CUT.join([kind, b"gzip", gzip.compress(form, mtime=0)]),
    ]


@target(_uploads, rounds=300, refusals=(wire.Refusal,))
def api_upload(data):
    kind, encoding, body = sections(data, 3)
    headers = {
        "content-type": kind.decode("latin-1"),
        "content-encoding": encoding.decode("latin-1"),
    }
    whole, in_pieces = (
        [(name, b"".join(content)) for name, content in uploads.files_in(headers, blocks, None)]
        for blocks in ([body], [body[at : at + 7] for at in range(0, len(body), 7)])
    )
    assert whole == in_pieces
