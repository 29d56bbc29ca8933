"""The packet filter and its DNS. Frames go to lists, and never to a socket."""

import itertools
import json
import struct

from fuzz.target import CUT, target
from helpers.smolvm_files import manifest_of
from smolpack.interop.export_pack import egress_fields
from smolpack.interop.manifest import Manifest
from smolpack.interop.settings import read_settings
from smolpack.machine.grants import without_private
from smolpack.network import dns as our_dns
from smolpack.network.addresses import GATEWAY, GUEST, RESOLVER, parse_address
from smolpack.network.gate import Gate
from smolpack.network.policy import Policy
from smolpack.network.refusals import RefusalLog
from smolpack.network.rules import Rules
from smolpack.network.stream import FrameStream
from smolpack.smolfile.settings import Network
from smolpack_registry import oci

_LISTED, _NAMED, _OTHER = map(parse_address, ("192.0.2.1", "198.51.100.1", "203.0.113.1"))
_NETWORK = Network(
    allow_hosts=("example.com",), allow_cidrs=("192.0.2.1",), allow_udp=("192.0.2.1:9",)
)
_QUERY = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + b"\3www\7example\3com\0\0\1\0\1"
_ICMP, _TCP, _UDP = 1, 6, 17
_INTERCEPTOR = 9999


def _ip(protocol, source, destination, body, fragment=0):
    header = 0x45, 0, 20 + len(body), 1, fragment, 64, protocol, 0, source, destination
    return bytes(12) + b"\x08\0" + struct.pack("!BBHHHBBHII", *header) + body


def _tcp(source, destination, ports, flags):
    return _ip(
        _TCP, source, destination, struct.pack("!HHIIBB6x", *ports, 1, 1, 0x50, flags) + b"x"
    )


def _udp(source, destination, ports, data, fragment=0):
    return _ip(
        _UDP, source, destination, struct.pack("!4H", *ports, 8 + len(data), 0) + data, fragment
    )


def _traffic():
    """Each frame comes after `<` if the guest sends it, or else after `>`."""
    arp = bytes(12) + bytes.fromhex("08060001080006040001") + struct.pack("!6xI6xI", GUEST, GATEWAY)
    web = [
        b"<" + _udp(GUEST, RESOLVER, (5, 53), _QUERY),
        b"<" + _tcp(GUEST, _NAMED, (5, 80), 0x02),
        b">" + _tcp(_NAMED, GUEST, (80, 5), 0x12),
        b"<" + _tcp(GUEST, _NAMED, (5, 80), 0x11),
        b"<" + _tcp(GUEST, _OTHER, (5, 80), 0x02),
    ]
    others = [
        b"<" + arp,
        b"<" + _ip(_ICMP, GUEST, _LISTED, b"\x08" + bytes(9)),
        b"<" + _udp(GUEST, _LISTED, (5, 9), b"x"),
        b">" + _udp(_LISTED, GUEST, (9, 5), b"x", fragment=0x2000),
        b"<" + _udp(GUEST, _OTHER, (5, 9), b"x"),
    ]
    diverted = [
        b"<" + _tcp(GUEST, RESOLVER, (5, 53), 0x02),
        b">" + _tcp(GATEWAY, GUEST, (_INTERCEPTOR, 1), 0x12),
        b"<" + _tcp(GUEST, RESOLVER, (5, 53), 0x14),
    ]
    return [CUT.join(web), CUT.join(others), CUT.join(diverted)]


@target(_traffic, rounds=300, refusals=())
def packets(data):
    """Whatever the guest gets out is plain IPv4, to where the rules allow."""
    lines, sent, names = [], [], []

    def look_up(name, kind, found):
        names.append(name)
        found([_NAMED] if kind == our_dns.ADDRESS else our_dns.Records(0))

    rules = Rules(Policy(_NETWORK), lambda _: False, RefusalLog(lines.append))
    gate = Gate(rules, lambda _: None, sent.append, look_up, lambda: _INTERCEPTOR)
    for frame in data.split(CUT):
        if not frame.startswith(b"<"):
            gate.from_outside(frame[1:])
            continue
        sent.clear()
        gate.from_guest(frame[1:])
        for each in sent:
            kind, fragment, protocol, source, to, port = struct.unpack_from(
                "!12x3s5xHxB2xII2xH", each
            )
            assert (kind, fragment & 0x3FFF, source) == (b"\x08\0\x45", 0, GUEST)
            if protocol == _UDP:
                assert (to, port) == (_LISTED, 9)
            elif protocol == _ICMP or each[47] & 0x12 == 0x02:
                assert (
                    to == _LISTED
                    or (to == _NAMED and names)
                    or (to, port) == (GATEWAY, _INTERCEPTOR)
                )
    assert all(f".{name}".lower().endswith(".example.com") for name in names)
    assert all(line.isprintable() for line in lines)


@target(lambda: [_QUERY], rounds=300, refusals=(ValueError,))
def dns(data):
    query = our_dns.parse_query(data)
    labels = query.name.encode().split(b".")
    assert data[12:].startswith(b"".join(bytes([len(each)]) + each for each in labels) + b"\0")
    assert len(our_dns.encode_answer(query, 0, [_NAMED] * our_dns.MAX_ADDRESSES)) <= 512


@target(lambda: [b"\0\0\0\3abc\0\0\0\0\0\0\0\1d"], refusals=(ValueError,))
def frame_stream(data):
    reader, writer = FrameStream(), FrameStream()
    for frame in reader.receive(data[:5]) + reader.receive(data[5:]):
        writer.send(frame)
    assert data.startswith(writer.unsent)


def _rules():
    lists = {
        "allow_hosts": ["example.com", "example.net:443"],
        "allow_host_patterns": ["*.example.org"],
    }
    ranges = {"allow_cidrs": ["192.0.2.0/24", "10.0.0.0/8"], "allow_udp": ["192.0.2.1:9-10"]}
    others = {"deny_cidrs": ["203.0.113.0/24"], "allow_private": ["10.1.0.0/16"]}
    return [json.dumps(each).encode() for each in (lists | ranges | others, ranges, others)]


@target(_rules, rounds=60)
def network_rules(data):
    """A bundle's own open nothing private, and allow no more once exported and read back."""
    network = without_private(oci.decode(data, Network, "it"))
    pack = oci.convert(manifest_of(**egress_fields(network)), Manifest, "it")
    before, after = Policy(network), Policy(read_settings(pack, "it").network)
    assert before.refusal("tcp", parse_address("10.1.0.1"), 80, is_admitted=True)
    for protocol, address, port in itertools.product(("tcp", "udp"), (_LISTED, _OTHER), (9, 53)):
        assert after.refusal(protocol, address, port) or not before.refusal(protocol, address, port)
    for name in ("example.com", "a.example.com", "example.org", "a.example.org", "example.net"):
        assert after.name_refusal(name) or not before.name_refusal(name)
