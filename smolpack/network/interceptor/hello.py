"""Finds the server's name in a TLS client's first bytes. This module does no I/O.

Python's `ssl` could parse them, but it prints a traceback for each name that is not ASCII.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from smolpack.limits import MAX_CLIENT_HELLO
from smolpack.network.refusals import RefusedError

# Any kind of record counts as TLS, since a server may skip those that come before a hello.
_RECORD = re.compile(rb"[\x14-\x17](\x03|\Z)")
_RECORD_HEADER, _MESSAGE_HEADER = 5, 4
_HANDSHAKE, _CLIENT_HELLO = 0x16, 1
_VERSION_AND_RANDOM = 34
_SERVER_NAME, _HOST_NAME = b"\0\0", b"\0"


class Hello(NamedTuple):
    is_tls: bool
    name: str | None = None  # the server's, as the client asks for it


class HelloReader:
    def __init__(self) -> None:
        self.seen, self._parsed, self._message = bytearray(), 0, bytearray()

    def feed(self, data: bytes) -> Hello | None:
        """Return the hello, or None if it needs more bytes. No bytes mean the end."""
        seen, message = self.seen, self._message
        seen += data
        if not _RECORD.match(seen):
            return Hello(False)
        while len(header := seen[self._parsed : self._parsed + _RECORD_HEADER]) == _RECORD_HEADER:
            if header[0] != _HANDSHAKE:
                return Hello(True)
            end = self._parsed + _RECORD_HEADER + int.from_bytes(header[3:])
            if end > len(seen):
                break
            message += seen[self._parsed + _RECORD_HEADER : end]
            self._parsed = end
            if message and message[0] != _CLIENT_HELLO:
                return Hello(True)
            if len(message) >= _MESSAGE_HEADER + int.from_bytes(message[1:_MESSAGE_HEADER]):
                return Hello(True, _server_name(bytes(message[1:])))
        if len(seen) > MAX_CLIENT_HELLO:
            raise RefusedError("its TLS hello is too long")
        return None if data else Hello(True)


def _server_name(message: bytes) -> str | None:
    """Return the name only if there is exactly one, since servers may choose among several."""
    with suppress(ValueError):
        rest = _vector(message, 3)[0][_VERSION_AND_RANDOM:]
        for width in (1, 2, 1):  # the session, the ciphers and the compressions
            rest = _vector(rest, width)[1]
        extensions, lists = _vector(rest, 2)[0], []
        while extensions:
            kind, (content, extensions) = extensions[:2], _vector(extensions[2:], 2)
            lists += [content] * (kind == _SERVER_NAME)
        (content,) = lists
        names, after_list = _vector(content, 2)
        name, after_name = _vector(names[1:], 2)
        if names.startswith(_HOST_NAME) and not (after_list or after_name):
            return name.decode("ascii").lower().removesuffix(".")
    return None


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off the bytes that follow a length of `width` bytes."""
    end = width + int.from_bytes(data[:width])
    if end > len(data):
        raise ValueError("the hello is cut short")
    return data[width:end], data[end:]
