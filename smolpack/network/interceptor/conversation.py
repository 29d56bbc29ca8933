"""Relays the HTTP requests of one connection, with their bodies streamed in both directions."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from smolpack.limits import MAX_FORM
from smolpack.network.interceptor import messages
from smolpack.network.interceptor.injection import Headers, Injection, Vault
from smolpack.network.interceptor.scrubbing import FrameScrubber, Scrubber, forms_of
from smolpack.network.interceptor.streams import Stream, copy, together
from smolpack.network.interceptor.upstream import (
    BAD_GATEWAY,
    Dialer,
    Peer,
    Upstream,
    proxy_headers,
    proxy_refusal,
)
from smolpack.network.policy import HTTP, HTTPS
from smolpack.network.refusals import RefusedError
from smolpack.smolfile.credentials import Credential

# Every request line has this. A server that ignores a body reads it as the next request, which
# could then capture the headers that follow it, so such a connection is not used again.
_REQUEST_MARK = b"http/"
_ECHOING_METHODS = (b"TRACE", b"TRACK")
_LINGER_SECONDS = 30


class Conversation:
    """Requests for a bound host if there is a `vault`, and otherwise plain HTTP on port 80.

    `choose_host` is given the name in a request's Host header, and returns the host to connect to.
    """

    def __init__(
        self,
        guest: Stream,
        dialer: Dialer,
        choose_host: Callable[[str | None], str],
        vault: Vault | None,
        log_use: Callable[[str], None],
    ) -> None:
        self._guest, self._dialer = Peer(guest, h11.SERVER), dialer
        self._choose_host, self._vault, self._log_use = choose_host, vault, log_use
        self._upstream: Upstream | None = None
        self._server: Peer | None = None
        self._host, self._is_reusable = "", False
        self._used: list[Credential] = []

    def is_allowed(self) -> bool:
        is_granted = not self._vault or set(self._used).issubset(self._vault.credentials)
        return is_granted and (self._upstream is None or self._upstream.is_allowed())

    async def run(self, on_refusal: Callable[[str], None]) -> None:
        http = self._guest.http
        try:
            while isinstance(request := await self._guest.receive(), h11.Request):
                await self._exchange(request)
                if {*http.states.values()} != {h11.DONE}:
                    break
                http.start_next_cycle()
        except RefusedError as error:
            if http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
                raise
            on_refusal(error.reason)
            await self._refuse(error)
        finally:
            self._disconnect()
        await self._guest.stream.end()
        # Closing a socket with unread bytes resets it, and the client might lose the answer.
        with suppress(TimeoutError, OSError):
            while await asyncio.wait_for(self._guest.stream.receive(), _LINGER_SECONDS):
                pass

    async def _refuse(self, error: RefusedError) -> None:
        body, status = f"smolpack: {error.reason}\n".encode(), HTTPStatus(error.status)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nConnection: close\r\n"
        head += f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n\r\n"
        await self._guest.stream.send(head.encode() + body)

    async def _exchange(self, request: h11.Request) -> None:
        named = messages.check_request(request, HTTPS if self._vault else HTTP)
        host = self._choose_host(named)
        headers, start = messages.request_headers(request, host), b""
        scrubber, self._used = None, []
        if self._vault:
            injection = Injection(self._vault, host, request.method, headers)
            injection.check_target(request.target)
            if injection.wants_form:
                headers, start = await self._read_form(headers)
        server, was_open = await self._connect(host)
        # Nothing waits between here and the send, so a revoked credential is never used.
        if self._vault:
            injection = Injection(self._vault, host, request.method, headers)
            if injection.wants_form and self._guest.http.their_state is not h11.SEND_BODY:
                start = injection.fill_form(start)
                headers = messages.with_length(headers, len(start))
            headers, scrubber = injection.fill_headers(headers), self._vault.scrubber(host)
            self._used = list(injection.used)
        target, outcome = request.target, ["no answer"]
        if self._upstream and (proxy := self._upstream.proxy):
            if request.method.upper() in _ECHOING_METHODS:
                raise RefusedError("that method could show the proxy's login", 405)
            target = f"http://{host}".encode() + target.removeprefix(b"*")
            headers = messages.closing(headers) + proxy_headers(proxy)

        def log(status: int | None) -> None:
            for each in self._used if outcome else ():
                result = status or outcome[0]
                self._log_use(f"used {each.name}: {request.method.decode()} {host} {result}")
            outcome.clear()

        head = h11.Request(method=request.method, target=target, headers=headers)
        answers = messages.ResponseFilter(request.method, scrubber)
        try:
            await together(
                self._relay_response(server, answers, log, was_open=was_open),
                self._relay_request(server, head, start),
            )
        finally:
            log(None)
        if server.http.their_state is h11.SWITCHED_PROTOCOL:
            await self._relay_frames(
                server, FrameScrubber(answers.scrubber).feed if scrubber else bytes
            )
        self._used = []

    async def _read_form(self, headers: Headers) -> tuple[Headers, bytes]:
        """Read a whole form, or the start of one that is too long to be filled in."""
        if self._guest.http.they_are_waiting_for_100_continue:
            await self._guest.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while len(body) <= MAX_FORM and isinstance(event := await self._guest.receive(), h11.Data):
            body += event.data
        return [each for each in headers if each[0].lower() != b"expect"], bytes(body)

    async def _connect(self, host: str) -> tuple[Peer, bool]:
        """Return a connection to the host, and whether it has been used before."""
        server, upstream, is_reusable = self._server, self._upstream, self._is_reusable
        self._is_reusable = False
        if (
            server
            and upstream
            and not upstream.proxy  # some relay a later request unread, with its login
            and is_reusable
            and host == self._host
            and upstream.socket.is_quiet()
        ):
            is_done = {*server.http.states.values()} == {h11.DONE}
            if is_done and server.http.trailing_data == (b"", False):
                server.http.start_next_cycle()
                return server, True
        self._disconnect()
        port, scheme = (HTTPS, "https") if self._vault else (HTTP, "http")
        self._upstream = await self._dialer.connect(host, port, scheme=scheme)
        self._server, self._host = Peer(self._upstream.stream, h11.CLIENT), host
        return self._server, False

    def _disconnect(self) -> None:
        if self._upstream:
            self._upstream.stream.close()
        self._upstream = self._server = None

    async def _relay_request(self, server: Peer, head: h11.Request, start: bytes) -> None:
        guest, is_heard, is_plain, tail = self._guest, True, True, b""

        async def send(event: h11.Event) -> None:
            nonlocal is_heard
            try:
                if is_heard:
                    await server.send(event)
            except OSError:  # it may have answered early, and that answer is still wanted
                is_heard = False

        await send(head)
        data = start
        while data or guest.http.their_state is h11.SEND_BODY:
            if data:
                is_plain = is_plain and _REQUEST_MARK not in (tail := tail[-4:] + data).lower()
                await send(h11.Data(data))
            event = await guest.receive() if guest.http.their_state is h11.SEND_BODY else None
            data = bytes(event.data) if isinstance(event, h11.Data) else b""
        await send(h11.EndOfMessage())  # without trailers, which could repeat any header
        self._is_reusable = is_heard and is_plain
        if guest.http.trailing_data == (b"", False):
            guest.http.receive_data(data := await guest.stream.receive())
            if self._vault and not data:  # a server should not go on working for nobody
                raise ConnectionResetError

    async def _relay_response(
        self,
        server: Peer,
        answers: messages.ResponseFilter,
        log: Callable[[int], None],
        *,
        was_open: bool,
    ) -> None:
        guest = self._guest
        while isinstance(
            head := await self._next_head(server, was_open), h11.InformationalResponse
        ):
            if head.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                log(head.status_code)
                return await guest.send(answers.interim(head))
            if guest.http.their_http_version == b"1.1":
                await guest.send(answers.interim(head))
        log(status := head.status_code)
        if self._upstream and (proxy := self._upstream.proxy):
            if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                raise proxy_refusal(proxy, status)
            if status >= HTTPStatus.BAD_REQUEST and proxy.authorization:
                # Some proxies quote the request in their error pages.
                answers.scrubber = Scrubber(forms_of(proxy.authorization))
        await guest.send(answers.final(head, closes=guest.http.their_state is h11.SEND_BODY))
        while isinstance(event := await server.receive(), h11.Data):
            for block in filter(None, answers.body(bytes(event.data))):
                await guest.send(h11.Data(block))
        if rest := answers.end():
            await guest.send(h11.Data(rest))
        return await guest.send(h11.EndOfMessage())

    async def _next_head(
        self, server: Peer, was_open: bool
    ) -> h11.Response | h11.InformationalResponse:
        with suppress(OSError):
            if isinstance(head := await server.receive(), h11.Response | h11.InformationalResponse):
                return head
        if was_open:  # clients expect an idle connection to close, and try again on a new one
            raise ConnectionResetError
        raise RefusedError("the server closed the connection without answering", BAD_GATEWAY)

    async def _relay_frames(self, server: Peer, scrub: Callable[[bytes], bytes]) -> None:
        guest = self._guest
        for each in (guest, server):
            each.stream.unread = each.http.trailing_data[0]
        await together(copy(server.stream, guest.stream, scrub), copy(guest.stream, server.stream))
