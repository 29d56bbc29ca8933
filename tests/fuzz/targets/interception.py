"""What the interceptor parses, from a guest or from a server, and the flags that set it up."""

import base64
import gzip
import os
from contextlib import suppress

import h11

from fuzz.target import target
from helpers.intercepted import API, KEY, VALUE, client_hello, frame, in_records, name_for_openssl
from smolpack.machine.grants import credential_flag
from smolpack.network.interceptor import messages
from smolpack.network.interceptor.hello import HelloReader
from smolpack.network.interceptor.injection import Injection, Vault
from smolpack.network.interceptor.scrubbing import FrameScrubber, Scrubber, forms_of
from smolpack.network.proxy import parse_proxy, without_password
from smolpack.network.refusals import RefusedError
from smolpack.smolfile.credentials import Credential, may_carry_credential, parse_credential
from smolpack.smolfile.syntax import format_ports, parse_ports

_REFUSALS = (RefusedError, h11.RemoteProtocolError)
_OTHER = Credential("other", "OTHER", ("example.org",))
_FORMS = forms_of(VALUE)


def _events(role, data, first=None):
    connection = h11.Connection(role)
    if first:
        connection.send(first)
    connection.receive_data(data)
    connection.receive_data(b"")
    while isinstance(event := connection.next_event(), h11.Request | h11.Response | h11.Data):
        yield event


def _requests():
    basic = base64.b64encode(f"me:{KEY.placeholder}".encode()).decode()
    starts = [
        f"GET /a?b HTTP/1.1\r\nAuthorization: Basic {basic}\r\nUpgrade: websocket",
        f"POST / HTTP/1.1\r\nX-Key: {KEY.placeholder}\r\nTransfer-Encoding: chunked",
        f"PUT /%41 HTTP/1.0\r\nContent-Length: 0\r\nA: b\r\n {KEY.placeholder}\r\nRange: bytes=1-",
    ]
    return [f"{each}\r\nHost: {API}\r\n\r\n0\r\n\r\n".encode() for each in starts]


@target(_requests, rounds=400, refusals=_REFUSALS)
def http_request(data):
    """What is sent on is one request for the bound host, with the value only in a safe header."""
    for request in _events(h11.SERVER, data):
        messages.check_request(request, 443)
        vault = Vault()
        vault.replace([KEY, _OTHER], lambda each: VALUE if each is KEY else b"the-other-value")
        headers = messages.request_headers(request, API)
        injection = Injection(vault, API, request.method, headers)
        injection.check_target(request.target)
        head = h11.Request(
            method=request.method, target=request.target, headers=injection.fill_headers(headers)
        )
        start, *lines = h11.Connection(h11.CLIENT).send(head).decode("latin-1").split("\r\n")[:-2]
        names = [each.partition(":")[0].lower().replace("_", "-") for each in lines]
        assert (names.count("host"), lines[0], start.count(" ")) == (1, f"Host: {API}", 2)
        assert names.count("content-length") + names.count("transfer-encoding") <= 1
        assert not any(mark in each for each in (start, *lines) for mark in ("\r", "\n"))
        assert _OTHER not in injection.used
        for name, line in zip(names, lines, strict=True):
            assert may_carry_credential(name) or VALUE.decode() not in line or VALUE in data
        return


def _responses():
    chunked = b"Transfer-Encoding: chunked\r\n\r\n3\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n"
    ends = [
        chunked % (VALUE[:3], len(VALUE) - 3, VALUE[3:]),
        b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(VALUE * 2, mtime=0),
        b"A: " + VALUE + b"\r\n\r\n" + VALUE,
    ]
    return [b"HTTP/1.1 200 OK\r\n" + each for each in ends]


@target(_responses, rounds=400, refusals=_REFUSALS)
def http_response(data):
    answers, body = messages.ResponseFilter(b"GET", Scrubber(_FORMS)), b""
    asked = h11.Request(method="GET", target="/", headers=[("Host", API)])
    for event in _events(h11.CLIENT, data, asked):
        if isinstance(event, h11.Response):
            head = answers.final(event, closes=False)
            assert VALUE not in b" ".join([head.reason, *map(b" ".join, head.headers.raw_items())])
        for block in answers.body(bytes(event.data)) if isinstance(event, h11.Data) else ():
            assert VALUE not in (body := body[-len(VALUE) :] + block)
    assert VALUE not in body + answers.end()


def _frames():
    return [frame(VALUE[:4], is_final=False) + frame(VALUE, 9) + frame(VALUE[4:] + bytes(200), 0)]


@target(_frames, rounds=400, refusals=_REFUSALS)
def websocket_frames(data):
    """Bytes are only ever masked, and it makes no difference how they arrive."""
    whole, split = (FrameScrubber(Scrubber(_FORMS)) for _ in range(2))
    passed = whole.feed(data)
    assert all(ours in (theirs, ord("*")) for ours, theirs in zip(passed, data, strict=False))
    in_pieces = b"".join(split.feed(data[at : at + 3]) for at in range(0, len(data), 3))
    assert passed.startswith(in_pieces) or in_pieces.startswith(passed)


@target(lambda: [client_hello(API), in_records(client_hello(API), 99)], refusals=_REFUSALS)
def tls_hello(data):
    hello = (reader := HelloReader()).feed(data) or reader.feed(b"")
    assert hello.is_tls or not data.startswith(b"\x16\3")
    assert name_for_openssl(data) in (None, hello.name) or hello.name is None
    assert set((hello.name or "").encode()) <= set(data.lower())


def _flags():
    texts = [
        "git-hub=TOKEN@example.com,*.example.org:body:set-header=x-key",
        "https://me:hunter2@proxy.example.com:8443/ .example.com,192.0.2.0/24,a:80",
        "192.0.2.7:80-81:90-91/udp",
        "0:80",
    ]
    return list(map(str.encode, texts))


@target(_flags, rounds=400, refusals=())
def network_flags(data):
    text = os.fsdecode(data)
    with suppress(ValueError):
        credential = parse_credential(text)
        assert parse_credential(credential_flag(credential)) == credential
    with suppress(ValueError):
        mapping = parse_ports(text)
        assert parse_ports(format_ports(mapping)) == mapping
    url, _, no_proxy = text.partition(" ")
    try:
        proxy = parse_proxy(url, no_proxy)
    except ValueError as error:
        assert "hunter2" not in str(error)  # noqa: PT017
        return
    password = base64.b64decode((proxy.authorization or b"")[6:]).partition(b":")[2]
    assert password != b"hunter2" or url.count("hunter2") > without_password(url).count("hunter2")
    assert {proxy.serves(each, 80) for each in ("a.example.com", "192.0.2.7")} <= {True, False}
