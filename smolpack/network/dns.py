"""Minimal DNS for a stub resolver: parse one question, and encode its answer."""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

PORT = 53
NO_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3
ADDRESS, SERVICE_BINDINGS = 1, (64, 65)
LONGEST_MESSAGE = 65535

_HEADER = struct.Struct("!HHHHHH")
_RECORD = struct.Struct("!HHHIHI")
_RESPONSE, _OPCODE, _RECURSION_DESIRED, _RECURSION_AVAILABLE = 0x8000, 0x7800, 0x0100, 0x0080
_TRUNCATED = 0x0200
_INTERNET, _IPV6_ADDRESS = 1, 28
_EDNS = struct.Struct("!3sH")  # a record of type OPT for the root, and the size that it offers
_OPT = b"\0\0\x29"
_NOT_RECORDS = {0, 41, *range(128, 256)}  # such as ANY, and zone transfers
_PLAIN_DATAGRAM, _LONGEST_DATAGRAM = 512, 1472
_NAME_IN_QUESTION = 0xC000 | _HEADER.size
_MAX_NAME = 253
_SECONDS_TO_LIVE = 30  # getaddrinfo does not report the real TTL
# A dot or NUL inside a label would make the host look up a different name from the one checked.
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")

# This many addresses fit in 512 bytes with the longest name, so no client falls back to TCP.
MAX_ADDRESSES = 15


class Query(NamedTuple):
    id: int
    flags: int
    question: bytes
    name: str  # keeps its original case, so that a secret can be found in a log
    type: int  # 0 for another class than the Internet
    room: int = _PLAIN_DATAGRAM  # the longest answer that the client accepts

    @property
    def can_be_answered(self) -> bool:
        """The guest has no IPv6, so it gets none of those addresses."""
        return self.type != _IPV6_ADDRESS and self.type not in _NOT_RECORDS


class Records(NamedTuple):
    code: int
    encoded: tuple[bytes, ...] = ()


Found = Sequence[int] | Records  # addresses, or records of another type


def parse_query(message: bytes) -> Query:
    """Parse a DNS query, or raise ValueError."""
    if len(message) <= _HEADER.size:
        raise ValueError("it is truncated")
    query_id, flags, questions, *_ = _HEADER.unpack_from(message)
    if flags & (_RESPONSE | _OPCODE) or questions != 1:
        raise ValueError("it is not one plain question")
    labels, at = [], _HEADER.size
    while at < len(message) and (length := message[at]):
        labels.append(message[at + 1 : at + 1 + length])
        at += 1 + length
    end = at + 5
    if end > len(message):
        raise ValueError("it is truncated")
    name = b".".join(labels)
    if not 0 < len(name) <= _MAX_NAME or not all(map(_LABEL.fullmatch, labels)):
        raise ValueError("it does not ask about a host name")
    kind, family = struct.unpack_from("!HH", message, at + 1)
    first, offered = _EDNS.unpack_from(message[end:].ljust(_EDNS.size, b"\0"))
    room = min(max(offered if first == _OPT else 0, _PLAIN_DATAGRAM), _LONGEST_DATAGRAM)
    question = message[_HEADER.size : end]
    return Query(query_id, flags, question, name.decode(), kind * (family == _INTERNET), room)


def encode_answer(query: Query, code: int, addresses: Sequence[int] = ()) -> bytes:
    records = (
        _RECORD.pack(_NAME_IN_QUESTION, ADDRESS, _INTERNET, _SECONDS_TO_LIVE, 4, address)
        for address in addresses
    )
    return encode_records(query, Records(code, tuple(records)))


def encode_records(query: Query, records: Records) -> bytes:
    """Encode an answer. If it is too long, the client is told to ask again over TCP."""
    code, encoded = records
    flags = _RESPONSE | _RECURSION_AVAILABLE | query.flags & _RECURSION_DESIRED | code
    if _HEADER.size + len(query.question) + sum(map(len, encoded)) > query.room:
        flags, encoded = flags | _TRUNCATED, ()
    return b"".join(
        [_HEADER.pack(query.id, flags, 1, len(encoded), 0, 0), query.question, *encoded]
    )
