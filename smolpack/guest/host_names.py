"""Parse a guest's /etc/hosts, its /etc/resolv.conf and the answers of its DNS server."""

import itertools
import os
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

from smolpack.errors import UsageError
from smolpack.guest.file_client import shown
from smolpack.guest.file_entry import to_text

IpAddress = IPv4Address | IPv6Address

_MAX_ADDRESSES = 8  # each one that is tried costs a process in the guest
_MAX_SERVERS = 3  # as in glibc
_HOST_NAME = re.compile(r"(?=.{1,253}$)[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)
_HEADER = struct.Struct("!2sHHH4x")  # id, flags, questions, answers
_RECORD = struct.Struct("!HH4xH")  # type, class, the size of the data
_RECURSION_DESIRED = 0x0100
_ADDRESS = _INTERNET = 1
_POINTER = 0xC0


def in_hosts_file(text: bytes, name: str) -> list[IpAddress]:
    rows = (row for row in _rows(text) if name.lower() in row[1:])
    return _addresses((row[0] for row in rows), _MAX_ADDRESSES)


def name_servers(text: bytes) -> list[IpAddress]:
    return _addresses((row[1] for row in _rows(text) if row[0] == "nameserver"), _MAX_SERVERS)


def encode_query(name: str) -> bytes:
    """Ask for IPv4 addresses, since a machine's network has no IPv6."""
    if not _HOST_NAME.fullmatch(name := name.removesuffix(".")):
        raise UsageError(f"'{shown(name)}' is not a host name")
    labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
    question = labels + struct.pack("!xHH", _ADDRESS, _INTERNET)
    return _HEADER.pack(os.urandom(2), _RECURSION_DESIRED, 1, 0) + question


def parse_answer(message: bytes, query: bytes) -> list[IpAddress]:
    """Return the addresses in an answer, as far as it is well formed."""
    found: list[IpAddress] = []
    if message[:2] != query[:2]:
        return found
    at = len(query)  # an answer repeats the question
    with suppress(IndexError, struct.error):
        for _ in range(_HEADER.unpack_from(message)[3]):
            while 0 < message[at] < _POINTER:
                at += 1 + message[at]
            at += 2 if message[at] else 1
            kind, _, size = _RECORD.unpack_from(message, at)
            at += _RECORD.size + size
            if (kind, size) == (_ADDRESS, 4) and at <= len(message):
                found.append(IPv4Address(message[at - size : at]))
    return found[:_MAX_ADDRESSES]


def _rows(text: bytes) -> Iterator[list[str]]:
    rows = (line.partition("#")[0].lower().split() for line in to_text(text).split("\n"))
    return (row for row in rows if len(row) > 1)


def _addresses(words: Iterable[str], limit: int) -> list[IpAddress]:
    def valid() -> Iterator[IpAddress]:
        for word in words:
            with suppress(ValueError):
                yield ip_address(word)

    return list(itertools.islice(valid(), limit))
