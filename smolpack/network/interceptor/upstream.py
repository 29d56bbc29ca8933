"""Connects to a server on a guest's behalf, directly or through the proxy, within the rules."""

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

import h11

from smolpack.limits import MAX_ADMISSIONS, MAX_HTTP_HEAD
from smolpack.network import dns
from smolpack.network.addresses import format_address
from smolpack.network.host import Resolver
from smolpack.network.interceptor.streams import SocketStream, Stream, TlsStream
from smolpack.network.proxy import Proxy
from smolpack.network.refusals import RefusedError
from smolpack.network.rules import Rules

BAD_GATEWAY = 502
_CONNECT_SECONDS, _SETUP_SECONDS = 10, 60
# Behind a proxy, the host's name servers may never answer for an outside name.
_PROXIED_LOOK_UP_SECONDS, _REMEMBER_SECONDS = 2, 60


class Peer:
    """One side of an HTTP conversation. h11's errors quote messages, so they never get out."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream, self.http = stream, h11.Connection(role, MAX_HTTP_HEAD)

    async def receive(self) -> object:
        try:
            while (event := self.http.next_event()) is h11.NEED_DATA:
                self.http.receive_data(await self.stream.receive())
        except h11.RemoteProtocolError as error:
            if self.http.trailing_data[1]:
                raise ConnectionResetError from None
            if self.http.our_role is h11.CLIENT:
                raise RefusedError("the answer is not valid HTTP", BAD_GATEWAY) from None
            raise RefusedError(
                "the request is not valid HTTP/1.1", error.error_status_hint
            ) from None
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self.http.send(event) or b"")


class Upstream(NamedTuple):
    stream: Stream
    socket: SocketStream  # at the bottom of the stream
    proxy: Proxy | None  # set if requests must be addressed to this proxy
    is_allowed: Callable[[], bool]  # by the present rules, proxy and CAs


class Dialer:
    """`trust` returns the context that verifies servers."""

    def __init__(self, rules: Rules, trust: Callable[[], ssl.SSLContext]) -> None:
        self._rules, self._trust, self._resolver = rules, trust, Resolver()
        self._unresolved: dict[str, float] = {}  # when each lookup timed out

    async def connect(self, host: str, port: int, *, scheme: str = "tcp") -> Upstream:
        """Connect to a name, or to an address that the filter has allowed, or raise RefusedError.

        A name is looked up here, so the guest has no say in the address.
        """
        way, proxy = self._way(host, port, scheme), self._proxy_for(host, port)
        addresses, obeys_rules = await self._check(host, port, is_proxied=proxy is not None)

        def is_allowed() -> bool:
            with suppress(RefusedError):
                return obeys_rules() and self._way(host, port, scheme) == way
            return False

        whom, below = "the proxy" if proxy else "the server", None
        try:
            async with asyncio.timeout(_SETUP_SECONDS):
                if proxy:
                    addresses = await self._look_up(proxy.host) or proxy.addresses
                stream: Stream
                stream = below = await _open(addresses, proxy.port if proxy else port)
                if proxy and proxy.uses_tls:
                    stream = await self._secure(stream, proxy.host)
                # Most proxies allow a tunnel only to port 443, so plain HTTP is addressed to them.
                if proxy and scheme != "http":
                    stream, whom = await _tunnel(stream, proxy, f"{host}:{port}"), "the server"
                if scheme == "https":
                    stream = await self._secure(stream, host)
        except BaseException as error:
            if below:
                below.close()
            if isinstance(error, OSError):
                raise RefusedError(_explain(error, whom), BAD_GATEWAY) from None
            raise
        if not is_allowed():  # an update came while it was connecting
            below.close()
            raise RefusedError("the machine's network settings have just changed", BAD_GATEWAY)
        return Upstream(stream, below, proxy if scheme == "http" else None, is_allowed)

    def _proxy_for(self, host: str, port: int) -> Proxy | None:
        proxy = self._rules.policy.proxy
        return proxy if proxy and proxy.serves(host, port) else None

    def _way(self, host: str, port: int, scheme: str) -> object:
        """Return the proxy and the CAs that a connection depends on, to compare them later."""
        proxy = self._proxy_for(host, port)
        uses_tls = scheme == "https" or (proxy and proxy.uses_tls)
        return proxy and proxy._replace(
            exempt=(), addresses=()
        ), self._trust() if uses_tls else None

    async def _check(
        self, host: str, port: int, *, is_proxied: bool
    ) -> tuple[Sequence[int], Callable[[], bool]]:
        rules, is_name = self._rules, True
        with suppress(ValueError):
            found: Sequence[int] = [int(IPv4Address(host))]
            is_name = False

        def reason_for(address: int) -> str | None:
            reason = rules.policy.resolved_refusal(address, port, is_hosts=rules.is_hosts(address))
            return reason and f"it is at {format_address(address)}, and {reason}"

        def refusal() -> str | None:
            reasons = map(reason_for, found) if found else [rules.policy.unresolved_refusal(host)]
            return name_refusal() or next(filter(None, reasons), None)

        def name_refusal() -> str | None:
            return rules.policy.name_refusal(host, port) if is_name else None

        if reason := name_refusal():
            raise RefusedError(reason)
        if is_name:
            found = await (self._look_up_briefly(host) if is_proxied else self._look_up(host))
        if not is_proxied:  # a proxy may choose any of them
            if not found:
                raise RefusedError("the host cannot find its address", BAD_GATEWAY)
            found = [each for each in found if not reason_for(each)] or found
        if reason := refusal():
            raise RefusedError(reason)
        return found, lambda: not refusal()

    async def _look_up(self, name: str) -> Sequence[int]:
        loop, is_done, results = asyncio.get_running_loop(), asyncio.Event(), []

        def done(found: dns.Found | None) -> None:
            results.append(() if found is None or isinstance(found, dns.Records) else found)
            with suppress(RuntimeError):  # the machine has stopped
                loop.call_soon_threadsafe(is_done.set)

        while not self._resolver.look_up(name, dns.ADDRESS, done):
            await asyncio.sleep(0.05)
        await is_done.wait()
        return results[0]

    async def _look_up_briefly(self, name: str) -> Sequence[int]:
        if (
            name in self._unresolved
            and time.monotonic() - self._unresolved[name] < _REMEMBER_SECONDS
        ):
            return ()
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._look_up(name), _PROXIED_LOOK_UP_SECONDS)
        if len(self._unresolved) >= MAX_ADMISSIONS:
            self._unresolved.clear()
        self._unresolved[name] = time.monotonic()
        return ()

    async def _secure(self, stream: Stream, name: str) -> Stream:
        secured = TlsStream(stream, self._trust(), name)
        await secured.handshake()
        return secured


async def _open(addresses: Sequence[int], port: int) -> SocketStream:
    failure = OSError(0, "the host cannot find its address")
    for address in addresses:
        stream = SocketStream(connection := socket.socket())
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(
                    connection, (format_address(address), port)
                )
        except BaseException as error:
            stream.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return stream
    raise failure


def proxy_headers(proxy: Proxy) -> list[tuple[bytes, bytes]]:
    return [(b"Proxy-Authorization", proxy.authorization)] if proxy.authorization else []


def proxy_refusal(proxy: Proxy, status: int) -> RefusedError:
    reason = f"the proxy answered {status}"
    if status == 407:
        reason += ", so it rejects the login" if proxy.authorization else ", so it needs a login"
    return RefusedError(reason, BAD_GATEWAY)


async def _tunnel(stream: Stream, proxy: Proxy, authority: str) -> Stream:
    peer, headers = Peer(stream, h11.CLIENT), [(b"Host", authority.encode()), *proxy_headers(proxy)]
    await peer.send(h11.Request(method="CONNECT", target=authority, headers=headers))
    await peer.send(h11.EndOfMessage())
    while isinstance(answer := await peer.receive(), h11.InformationalResponse):
        pass
    if not isinstance(answer, h11.Response):
        raise ConnectionResetError
    if peer.http.their_state is not h11.SWITCHED_PROTOCOL:
        raise proxy_refusal(proxy, answer.status_code)
    stream.unread = peer.http.trailing_data[0]  # the server may speak first
    return stream


def _explain(error: OSError, whom: str) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the certificate of {whom} is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"cannot make a TLS connection to {whom}: {error.reason}"
    if isinstance(error, TimeoutError):
        return f"{whom} does not answer"
    cause = os.strerror(error.errno) if error.errno else error.strerror or "it hung up"
    return f"cannot connect to {whom}: {cause.lower()}"
