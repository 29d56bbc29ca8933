"""Checks an HTTP request's framing and host, and prepares the headers to pass on. It does no I/O.

Every message is parsed and written again, so a server never sees the guest's own framing.
"""

import re
import zlib
from collections.abc import Iterator

import h11

from smolpack.network.interceptor.injection import Headers, header_key
from smolpack.network.interceptor.scrubbing import Scrubber
from smolpack.network.refusals import RefusedError
from smolpack.smolfile.syntax import is_host_name

_FRAMING = (b"content-length", b"transfer-encoding")
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"upgrade", b"te", b"trailer", b"http2-settings"),
    *(b"proxy-connection", b"proxy-authorization", b"proxy-authenticate"),
}
_NOT_OFFERED = (b"alt-svc", b"accept-ranges")
_WEBSOCKET: Headers = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BLOCK = 256 << 10


def values_of(
    message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes
) -> list[bytes]:
    return [value for key, value in message.headers if key == name]


def check_request(request: h11.Request, port: int) -> str | None:
    """Refuse a request that servers may read differently. Return the host that it names."""
    if request.method == b"CONNECT" or not re.fullmatch(rb"/.*|\*", request.target):
        raise RefusedError("a request's target must be a path", 400)
    if request.http_version not in (b"1.0", b"1.1"):
        raise RefusedError("only HTTP/1.1 is supported", 505)
    names = [name for name, _ in request.headers]
    framing = [name for name in names if header_key(name) in _FRAMING]
    is_old = request.http_version == b"1.0" and b"transfer-encoding" in framing
    if len(framing) > 1 or is_old or any(b"_" in name for name in framing):
        raise RefusedError("the request's length is ambiguous", 400)
    for value in values_of(request, b"host"):  # h11 allows at most one
        host = value.decode("latin-1").lower().removesuffix(f":{port}").removesuffix(".")
        if not is_host_name(host):
            raise RefusedError("the Host header is not a name for this port", 400)
        return host
    return None


def request_headers(request: h11.Request, authority: str) -> Headers:
    """Return the headers to pass on. Only a WebSocket is let through as an upgrade."""
    kept = [
        (name, value)
        for name, value in request.headers.raw_items()
        if header_key(name) not in (b"host", *_HOP_BY_HOP)
    ]
    has_body = any(values_of(request, name) not in ([], [b"0"]) for name in _FRAMING)
    upgrades = [each.lower() for each in values_of(request, b"upgrade")]
    is_websocket = upgrades == [b"websocket"] and not has_body
    return [(b"Host", authority.encode()), *kept, *_WEBSOCKET * is_websocket]


def closing(headers: Headers) -> Headers:
    """Ask for the connection to end after the response, unless it is to be a WebSocket."""
    return headers if _WEBSOCKET[0] in headers else [*headers, (b"Connection", b"close")]


def with_length(headers: Headers, length: int) -> Headers:
    kept = [each for each in headers if each[0].lower() not in (*_FRAMING, b"expect")]
    return [*kept, (b"Content-Length", b"%d" % length)]


class ResponseFilter:
    """Passes on one response. With a scrubber, it refuses any that the scrubber cannot search."""

    def __init__(self, method: bytes, scrubber: Scrubber | None) -> None:
        self._method, self._is_scrubbed = method, scrubber is not None
        self.scrubber = scrubber or Scrubber(())
        self._inflater: zlib._Decompress | None = None
        self._is_empty = True

    def interim(self, response: h11.InformationalResponse) -> h11.InformationalResponse:
        headers = self._headers(response)
        if response.status_code == 101:
            upgrades = [each.lower() for each in values_of(response, b"upgrade")]
            has_extension = self._is_scrubbed and values_of(response, b"sec-websocket-extensions")
            if upgrades != [b"websocket"] or has_extension:
                raise RefusedError("the server switched to a protocol that cannot be checked", 502)
            headers += _WEBSOCKET
        reason = self.scrubber.whole(response.reason)
        return h11.InformationalResponse(
            status_code=response.status_code, headers=headers, reason=reason
        )

    def final(self, response: h11.Response, *, closes: bool) -> h11.Response:
        headers, status = self._headers(response), response.status_code
        encodings = [each.lower() for each in values_of(response, b"content-encoding")]
        has_body = self._method != b"HEAD" and status not in (204, 304)
        if self._is_scrubbed and has_body:
            if status == 206:
                raise RefusedError("a partial response cannot be checked for credentials", 502)
            if encodings in ([b"gzip"], [b"x-gzip"], [b"deflate"]):
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                stale = (b"content-encoding", *_FRAMING)
                headers = [each for each in headers if each[0].lower() not in stale]
            elif set(encodings) - {b"identity", b"none", b"utf-8"}:  # some servers misuse it
                raise RefusedError("the response's encoding cannot be checked for credentials", 502)
        headers += [(b"Connection", b"close")] * closes
        reason = self.scrubber.whole(response.reason)
        return h11.Response(status_code=status, headers=headers, reason=reason)

    def body(self, data: bytes) -> Iterator[bytes]:
        self._is_empty = False
        if self._inflater is None:
            yield self.scrubber.feed(data)
        while self._inflater:
            if self._inflater.eof and data:  # gzip allows several members
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                block = self._inflater.decompress(data, _BLOCK)
            except zlib.error:
                raise RefusedError("the response cannot be decompressed", 502) from None
            yield self.scrubber.feed(block)
            data = self._inflater.unused_data or self._inflater.unconsumed_tail
            if not data and (self._inflater.eof or len(block) < _BLOCK):
                return

    def end(self) -> bytes:
        if self._inflater and not (self._inflater.eof or self._is_empty):
            raise RefusedError("the response cannot be decompressed", 502)
        return self.scrubber.feed(b"", is_last=True)

    def _headers(self, response: h11.Response | h11.InformationalResponse) -> Headers:
        mask, dropped = self.scrubber.whole, {*_HOP_BY_HOP, *_NOT_OFFERED * self._is_scrubbed}
        return [
            (name, value) if name.lower() in _FRAMING else (mask(name), mask(value))
            for name, value in response.headers.raw_items()
            if name.lower() not in dropped
        ]
