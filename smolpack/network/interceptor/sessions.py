"""Decides what to do with one diverted connection, from its route and the client's first bytes."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from smolpack.network import dns
from smolpack.network.addresses import RESOLVER
from smolpack.network.interceptor.conversation import Conversation
from smolpack.network.interceptor.hello import Hello
from smolpack.network.interceptor.injection import Vault
from smolpack.network.interceptor.streams import (
    SocketStream,
    TlsStream,
    copy,
    peek_hello,
    read_exactly,
    together,
)
from smolpack.network.interceptor.upstream import Dialer
from smolpack.network.policy import HTTP
from smolpack.network.refusals import RefusedError
from smolpack.network.rules import Route, Rules
from smolpack.smolfile.syntax import is_host_name

_HELLO_SECONDS = 60  # an emulated guest under load is slow
_DNS_SECONDS = 30


class Services(NamedTuple):
    """What sessions need from their machine. These may be called from the interceptor's thread."""

    rules: Rules
    claim: Callable[[bytes], Route | None]
    resolve: Callable[[dns.Query, Callable[[bytes], None]], None]
    server_context: Callable[[str], ssl.SSLContext]
    client_context: Callable[[], ssl.SSLContext]
    log_refusal: Callable[[str, str], None]
    log_use: Callable[[str], None]


class Session:
    def __init__(
        self, guest: SocketStream, route: Route, services: Services, dialer: Dialer, vault: Vault
    ) -> None:
        self._guest, self._route, self._services = guest, route, services
        self._dialer, self._vault, self._rules = dialer, vault, services.rules
        self._scheme, self._host = "tcp", route.host
        self.is_allowed: Callable[[], bool] = lambda: True

    def log(self, reason: str) -> None:
        self._services.log_refusal(f"{self._scheme} {self._host}:{self._route.port}", reason)

    async def run(self) -> None:
        """Serve the connection to its end. It must be reset if this raises."""
        route = self._route
        if route.address == RESOLVER:
            return await self._answer_queries()
        hello = None
        if (
            route.may_be_bound
            or route.port == HTTP
            or (route.checks_name and not route.may_be_opaque)
        ):
            hello = await self._await_hello()
            if not self._guest.unread:
                return None
        name = hello.name if hello and hello.name and is_host_name(hello.name) else None
        if name and route.may_be_bound and self._rules.policy.binds([name]):
            return await self._intercept(name)
        if route.refusal:
            raise RefusedError(route.refusal)
        if hello and not hello.is_tls and route.port == HTTP:
            return await self._converse(self._guest, self._host_of_plain_request, None)
        if hello and route.checks_name:
            self._host = self._checked_name(hello)
        return await self._tunnel(is_unchecked=route.checks_name and not hello)

    async def _await_hello(self) -> Hello:
        try:
            return await asyncio.wait_for(peek_hello(self._guest), _HELLO_SECONDS)
        except TimeoutError:
            raise RefusedError("the client did not say which server it wants") from None

    def _checked_name(self, hello: Hello) -> str:
        if not hello.is_tls:
            raise RefusedError("it is not TLS, so its rule must name the port")
        if not (hello.name and is_host_name(hello.name)):
            raise RefusedError("its TLS hello has no server name")
        self._check_name(hello.name, "its TLS server name")
        return hello.name

    def _check_name(self, name: str, what: str) -> None:
        # The dialer would take an address as already allowed.
        is_address = name.replace(".", "").isdigit()
        reason = self._rules.policy.name_refusal(name, self._route.port)
        if reason or is_address:
            raise RefusedError(f"{what} is {name}, and {reason or 'that is not a name'}")

    def _host_of_plain_request(self, named: str | None) -> str:
        if named and (self._route.checks_name or (self._route.name and named != self._route.name)):
            self._check_name(named, "its Host header")
            return named
        if self._route.checks_name:
            raise RefusedError("the request has no Host header", 400)
        return self._route.host

    async def _intercept(self, name: str) -> None:
        def choose_host(named: str | None) -> str:
            if named not in (None, name):
                raise RefusedError("the Host header differs from the TLS server name", 421)
            return name

        self._check_name(name, "its TLS server name")
        self._host = name
        guest = TlsStream(self._guest, self._services.server_context(name), None)
        try:
            await asyncio.wait_for(guest.handshake(), _HELLO_SECONDS)
        except (ssl.SSLError, ConnectionError) as error:
            why = error.reason if isinstance(error, ssl.SSLError) else "it hung up"
            self.log(f"the client ended the TLS handshake ({why}); it must trust $SSL_CERT_FILE")
            return
        await self._converse(guest, choose_host, self._vault)

    async def _converse(
        self,
        guest: SocketStream | TlsStream,
        choose_host: Callable[[str | None], str],
        vault: Vault | None,
    ) -> None:
        self._scheme = "https" if vault else "http"
        conversation = Conversation(guest, self._dialer, choose_host, vault, self._services.log_use)
        self.is_allowed = conversation.is_allowed
        await conversation.run(self.log)

    async def _tunnel(self, *, is_unchecked: bool) -> None:
        """Relay the bytes as they are. An unchecked client's server may have to speak first."""
        upstream = await self._dialer.connect(self._host, self._route.port)
        self.is_allowed = upstream.is_allowed

        async def send() -> None:
            if is_unchecked and (hello := await peek_hello(self._guest)).is_tls:
                self._checked_name(hello)
            await copy(self._guest, upstream.stream)

        with closing(upstream.stream):
            await together(copy(upstream.stream, self._guest), send(), both=True)

    async def _answer_queries(self) -> None:
        """Serve DNS over TCP, which clients use when an answer does not fit in a datagram."""
        loop, answers = asyncio.get_running_loop(), asyncio.Queue[bytes]()

        def reply(answer: bytes) -> None:
            with suppress(RuntimeError):  # the machine has stopped
                loop.call_soon_threadsafe(answers.put_nowait, answer)

        with suppress(TimeoutError, EOFError):
            while True:
                async with asyncio.timeout(_DNS_SECONDS):
                    size = int.from_bytes(await read_exactly(self._guest, 2))
                    try:
                        query = dns.parse_query(await read_exactly(self._guest, size))
                    except ValueError as error:
                        raise RefusedError(str(error)) from None
                    self._services.resolve(query._replace(room=dns.LONGEST_MESSAGE), reply)
                    answer = await answers.get()
                    await self._guest.send(len(answer).to_bytes(2) + answer)
