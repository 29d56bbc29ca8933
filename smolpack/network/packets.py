"""Parse and build Ethernet frames: ARP, and TCP, UDP and ICMP over IPv4."""

import struct
from typing import NamedTuple

from smolpack.network.addresses import GATEWAY_MAC, GUEST, GUEST_MAC

ICMP, TCP, UDP = 1, 6, 17
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
ECHO_REQUEST = 8
MAX_FRAME = 1514
SEQUENCE_MASK = 0xFFFFFFFF

_IPV4, _ARP = b"\x08\x00", b"\x08\x06"
_TYPE = slice(12, 14)
_ETHERNET_SIZE = 14
_IP = struct.Struct("!BBHHHBBHII")
_IP_END = _ETHERNET_SIZE + _IP.size
_PLAIN_HEADER = 0x45  # version 4, and no options
_MORE_FRAGMENTS, _FRAGMENT_OFFSET = 0x2000, 0x1FFF
_TCP = struct.Struct("!HHIIBBHHH")
# From the IP checksum to the TCP checksum, which are adjacent because no packet has IP options.
_IP_CHECKSUM, _REWRITTEN = _ETHERNET_SIZE + 10, struct.Struct("!HIIHHIIIH")
_WINDOW = 1 << 13  # less than a guest offers, until its own next packet says how much
_UDP = struct.Struct("!HHHH")
_ICMP_SIZE = 8
_ARP_BODY = struct.Struct("!6sH6sI6sI")
_ARP_FOR_IPV4 = bytes.fromhex("000108000604")
_ARP_REQUEST, _ARP_REPLY = 1, 2


class Packet(NamedTuple):
    protocol: int
    source: int
    destination: int
    source_port: int
    destination_port: int
    size: int  # of the payload
    flags: int = 0  # the TCP flags, or the ICMP type
    sequence: int = 0
    acknowledged: int = 0

    @property
    def next_sequence(self) -> int:
        controls = bool(self.flags & SYN) + bool(self.flags & FIN)
        return (self.sequence + self.size + controls) & SEQUENCE_MASK


class ArpRequest(NamedTuple):
    sender_mac: bytes
    sender: int
    wanted: int


class Fragment(NamedTuple):
    datagram: int
    start: Packet | None  # the first fragment of a UDP datagram has its ports


def parse_frame(frame: bytes) -> Packet | ArpRequest | Fragment | None:
    """Parse a frame. Return None for an irrelevant one; raise ValueError for unsupported IPv4."""
    kind = frame[_TYPE]
    try:
        if kind == _IPV4:
            return _parse_ipv4(frame)
        if kind == _ARP:
            form, operation, mac, sender, _, wanted = _ARP_BODY.unpack_from(frame, _ETHERNET_SIZE)
            if (form, operation) == (_ARP_FOR_IPV4, _ARP_REQUEST):
                return ArpRequest(mac, sender, wanted)
    except struct.error:
        raise ValueError("it is truncated") from None
    return None


def udp_payload(frame: bytes, packet: Packet) -> bytes:
    return frame[_IP_END + _UDP.size :][: packet.size]


def arp_reply(request: ArpRequest, mac: bytes) -> bytes:
    body = _ARP_BODY.pack(
        _ARP_FOR_IPV4, _ARP_REPLY, mac, request.wanted, request.sender_mac, request.sender
    )
    return request.sender_mac + mac + _ARP + body


def tcp_frame(packet: Packet, payload: bytes = b"") -> bytes:
    ports, window = (packet.source_port, packet.destination_port), _WINDOW if payload else 0
    numbers = packet.sequence, packet.acknowledged, _TCP.size << 2, packet.flags, window
    checksum = _transport_checksum(packet, _TCP.pack(*ports, *numbers, 0, 0) + payload)
    return _ipv4_frame(packet, _TCP.pack(*ports, *numbers, checksum, 0) + payload)


def readdressed(
    frame: bytes,
    packet: Packet,
    addressing: tuple[int, int, int, int],
    sequence: int,
    acknowledged: int,
) -> bytes:
    """Give a TCP frame new addresses, ports and numbers, without summing its payload again."""
    source, destination, source_port, destination_port = addressing
    ip_sum, *_, middle, tcp_sum = _REWRITTEN.unpack_from(frame, _IP_CHECKSUM)
    moved = packet.source + packet.destination - source - destination
    tcp_sum += moved + packet.source_port + packet.destination_port - source_port - destination_port
    tcp_sum += packet.sequence + packet.acknowledged - sequence - acknowledged
    fields = _REWRITTEN.pack(
        (ip_sum + moved) % 0xFFFF, *addressing, sequence, acknowledged, middle, tcp_sum % 0xFFFF
    )
    return frame[:_IP_CHECKSUM] + fields + frame[_IP_CHECKSUM + _REWRITTEN.size :]


def reset_reply(packet: Packet) -> bytes:
    """Build the RST that a closed port would send (RFC 9293, 3.10.7.1)."""
    if packet.flags & ACK:
        return tcp_frame(_reversed(packet)._replace(flags=RST, sequence=packet.acknowledged))
    return tcp_frame(_reversed(packet)._replace(flags=RST | ACK, acknowledged=packet.next_sequence))


def udp_reply(packet: Packet, payload: bytes) -> bytes:
    reply = _reversed(packet)
    header = reply.source_port, reply.destination_port, _UDP.size + len(payload)
    checksum = _transport_checksum(reply, _UDP.pack(*header, 0) + payload) or 0xFFFF
    return _ipv4_frame(reply, _UDP.pack(*header, checksum) + payload)


def prohibited_reply(frame: bytes, packet: Packet) -> bytes:
    """Build an ICMP "administratively prohibited" reply, which fails a connected socket at once."""
    kind, rest = b"\x03\x0d", bytes(4) + frame[_ETHERNET_SIZE : _IP_END + 8]
    message = kind + _checksum(kind + rest).to_bytes(2) + rest
    return _ipv4_frame(_reversed(packet)._replace(protocol=ICMP), message)


def _parse_ipv4(frame: bytes) -> Packet | Fragment:
    form, _, length, datagram, fragment, _, protocol, _, source, destination = _IP.unpack_from(
        frame, _ETHERNET_SIZE
    )
    if form != _PLAIN_HEADER:
        raise ValueError("it has IP options")
    if not _ETHERNET_SIZE + length <= len(frame) <= MAX_FRAME:
        raise ValueError("it has the wrong length")
    room = length - _IP.size
    if fragment & (_MORE_FRAGMENTS | _FRAGMENT_OFFSET):
        if fragment & _FRAGMENT_OFFSET or protocol != UDP:
            return Fragment(datagram, None)
        ports = _UDP.unpack_from(frame, _IP_END)[:2]
        return Fragment(datagram, Packet(UDP, source, destination, ports[0], ports[1], room))
    if protocol == TCP:
        sender, receiver, sequence, acked, words, flags, _, _, _ = _TCP.unpack_from(frame, _IP_END)
        header = (words >> 4) * 4
        if _TCP.size <= header <= room:
            size = room - header
            return Packet(TCP, source, destination, sender, receiver, size, flags, sequence, acked)
    elif protocol == UDP:
        sender, receiver, stated, _ = _UDP.unpack_from(frame, _IP_END)
        if _UDP.size <= stated <= room:
            return Packet(UDP, source, destination, sender, receiver, stated - _UDP.size)
    elif protocol == ICMP:
        if room >= _ICMP_SIZE:
            return Packet(ICMP, source, destination, 0, 0, room - _ICMP_SIZE, frame[_IP_END])
    else:
        raise ValueError(f"IP protocol {protocol} is not supported")
    raise ValueError("it has the wrong length")


def _reversed(packet: Packet) -> Packet:
    protocol, source, destination, source_port, destination_port = packet[:5]
    return Packet(protocol, destination, source, destination_port, source_port, 0)


def _ipv4_frame(packet: Packet, body: bytes) -> bytes:
    start = _PLAIN_HEADER, 0, _IP.size + len(body), 0, 0, 64, packet.protocol
    addresses = packet.source, packet.destination
    header = _IP.pack(*start, _checksum(_IP.pack(*start, 0, *addresses)), *addresses)
    macs = GUEST_MAC + GATEWAY_MAC if packet.destination == GUEST else GATEWAY_MAC + GUEST_MAC
    return macs + _IPV4 + header + body


def _transport_checksum(packet: Packet, body: bytes) -> int:
    pseudo = struct.pack("!IIHH", packet.source, packet.destination, packet.protocol, len(body))
    return _checksum(pseudo + body)


def _checksum(data: bytes) -> int:
    # The ones' complement sum of 16-bit words equals the whole number modulo 0xFFFF.
    return -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
