"""The limits of credentials, and of the interceptor."""

import asyncio
import os
import select
import socket
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h11
import trustme

from fuzz.limits.case import limit
from helpers import eventually
from helpers.intercepted import KEY, VALUE, client_hello, frame, in_records, intercepted
from network.test_interceptor import FORM, ask, request
from smolpack import Credential, Error, Grants
from smolpack.api.machine_options import parse_flags
from smolpack.library.library import Library
from smolpack.machine.host_values import read_host_values
from smolpack.network.interceptor.hello import HelloReader
from smolpack.network.interceptor.injection import Injection, Vault
from smolpack.network.interceptor.scrubbing import FrameScrubber, Scrubber, forms_of
from smolpack.network.interceptor.upstream import Peer
from smolpack.network.refusals import RefusedError


@contextmanager
def as_error():
    try:
        yield
    except RefusedError as error:
        raise Error(error.reason) from None


@limit("MAX_INTERCEPTED", lowered=3)
def connections(count):
    with intercepted() as world:
        for _ in range(count):
            world.connect()
        eventually(lambda: len(world.interceptor._sessions) + len(world.lines) == count)
        return len(world.interceptor._sessions)


@limit("MAX_UNCLAIMED", lowered=3)
def silent_connections(count):
    with intercepted() as world, ExitStack() as stack:
        address = "127.0.0.1", world.interceptor.port
        silent = [stack.enter_context(socket.create_connection(address)) for _ in range(count)]
        time.sleep(0.5)  # nothing shows that a connection has been accepted
        kept = count - len(select.select(silent, [], [], 0)[0])
        assert ask(world.secure(), request()).status == 200
        return kept


@limit("MAX_PLACEHOLDERS", "too many placeholders")
@as_error()
def placeholders(count):
    (vault := Vault()).replace([KEY], lambda _: VALUE)
    headers = [(b"X-Key", f"{KEY.placeholder} ".encode() * count)]
    Injection(vault, KEY.hosts[0], b"GET", headers).fill_headers(headers)


@limit("MAX_CLIENT_HELLO", "too long", lowered=600)
@as_error()
def hello(size):
    HelloReader().feed(in_records(client_hello("example.com"), 1)[:size])


@limit("MAX_HTTP_HEAD", "not valid", lowered=999)
@as_error()
def head(size):
    blocks = [b"GET / HTTP/1.0\r\nA: ".ljust(size, b"a"), b"\r\n\r\n"]
    stream = SimpleNamespace(receive=mock.AsyncMock(side_effect=blocks))
    asyncio.run(Peer(stream, h11.SERVER).receive())


@limit("MAX_FORM", "not filled", lowered=999)
def form(size):
    body = KEY.placeholder.encode().ljust(size, b"&")
    with intercepted([Credential("api", "KEY", KEY.hosts, in_body=True)]) as world:
        ask(world.secure(), request("POST /digest", FORM, body=body))
        if world.server.seen[0].body == body:
            raise Error("it is passed on, but not filled in")


@limit("MAX_HELD_FRAMES", "too many frames")
@as_error()
def held_frames(count):
    frames = frame(b"word", is_final=False) + frame(b"", 9) * (count - 1)
    FrameScrubber(Scrubber(forms_of(VALUE))).feed(frames)


@limit("MAX_CREDENTIALS", "at most")
def credentials(count):
    parse_flags({"credentials": [f"n{each}=V{each}@example.com" for each in range(count)]})


@limit("MAX_CREDENTIAL", "too long")
def value(size):
    with mock.patch.dict(os.environ, KEY="x" * size):
        read_host_values(Library.default(), Grants(credentials=(KEY,)))


@limit("MAX_PAST_VALUES")
def past_values(count):
    vault, values = Vault(), [b"the-value-%03d" % each for each in range(count)]
    for each in values:
        vault.replace([KEY], lambda _, each=each: each)
    return sum(vault.scrubber(KEY.hosts[0]).whole(each) != each for each in values)


@limit("MAX_CA_FILE", "too long")
def ca_file(size):
    Path("ca.pem").write_bytes(trustme.CA().cert_pem.bytes().ljust(size, b"\n"))
    read_host_values(Library.default(), Grants(ca="ca.pem"))
