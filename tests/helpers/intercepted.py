"""The real interceptor with no guest or filter. Every address leads to one server on loopback."""

import os
import socket
import ssl
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import trustme

from helpers.api_server import ApiServer, server_context
from smolpack.network import host
from smolpack.network.addresses import parse_address
from smolpack.network.interceptor import upstream
from smolpack.network.interceptor.authority import Authority
from smolpack.network.interceptor.server import Interceptor
from smolpack.network.interceptor.sessions import Services
from smolpack.network.policy import Policy
from smolpack.network.refusals import RefusalLog
from smolpack.network.rules import Route, Rules
from smolpack.smolfile.credentials import Credential
from smolpack.smolfile.settings import Network

API, ADDRESS = "api.example.com", parse_address("192.0.2.7")
VALUE = b"sk-0123456789/abcdefghij"
KEY = Credential("api", "KEY", (API,))
BOUND = Route(ADDRESS, 443, may_be_bound=True)


class Intercepted:
    def __init__(self, stack, credentials, network, proxy, *, is_secure):
        self.lines, self.routes, self.dialed, self.names = [], {}, [], {}
        self.values, self._stack, ca = {}, stack, trustme.CA()
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        context = server_context(ca, API, "*.example.org") if is_secure else None
        self.server, port = ApiServer(listener, context), listener.getsockname()[1]

        def open_loopback(real, addresses, wanted):
            self.dialed.append((list(addresses), wanted))
            return real([parse_address("127.0.0.1")], port)

        stack.enter_context(
            mock.patch.object(upstream, "_open", partial(open_loopback, upstream._open))
        )
        stack.enter_context(mock.patch.object(host, "addresses_of", self._look_up))
        hosts = [each for credential in credentials for each in credential.hosts]
        policy = Policy(network, (), proxy, hosts)
        self.rules = Rules(policy, lambda _: False, RefusalLog(self.lines.append))
        self.authority = Authority(b"secret", b"seed", hosts or [API], Path())
        self.trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ca.configure_trust(self.trusting)
        services = Services(
            self.rules,
            lambda token: self.routes.pop(token, None),
            None,
            self.authority.context_for,
            lambda: self.trusting,
            self.rules.log,
            self.lines.append,
        )
        self.interceptor = stack.enter_context(closing(Interceptor(services)))
        self.grant(credentials)

    def _look_up(self, name):
        return list(map(parse_address, self.names.get(name, ["192.0.2.7"])))

    def grant(self, credentials):
        self.interceptor.update(credentials, lambda each: self.values.get(each.name, VALUE)).wait()

    def connect(self, route=BOUND):
        self.routes[token := os.urandom(16)] = route
        connection = socket.create_connection(("127.0.0.1", self.interceptor.port), timeout=30)
        connection.sendall(token)
        return self._stack.enter_context(connection)

    def secure(self, name=API, route=BOUND):
        context = ssl.create_default_context(cadata=self.authority.certificate.decode())
        return self._stack.enter_context(
            context.wrap_socket(self.connect(route), server_hostname=name)
        )


@contextmanager
def intercepted(credentials=(KEY,), network=Network(), proxy=None, *, is_secure=True):  # noqa: B008
    with ExitStack() as stack:
        yield Intercepted(stack, credentials, network, proxy, is_secure=is_secure)


def client_hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    try:
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return sent.read()


def name_for_openssl(data):
    names, context = [None], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _, name, __: names.append(name and name.lower().removesuffix("."))
    (received := ssl.MemoryBIO()).write(data)
    with suppress(ssl.SSLError), mock.patch("sys.unraisablehook"):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[-1]


def in_records(hello, size):
    """Split a hello into many TLS records."""
    pieces = (hello[at : at + size] for at in range(5, len(hello), size))
    return b"".join(hello[:3] + len(each).to_bytes(2) + each for each in pieces)


def frame(payload, opcode=1, *, is_final=True):
    size = len(payload)
    length = bytes([size]) if size < 126 else b"\x7e" + size.to_bytes(2)
    return bytes([opcode | 0x80 * is_final]) + length + payload
