"""Readdress chosen TCP connections, so that slirp opens them to the interceptor on loopback.

Any user of the host can connect to that port, so each connection starts with a random token, which
also tells the interceptor the route. The SYN's sequence number is moved back by the token's length
to make room for it, so later packets need only new addresses and ports. This module does no I/O.
"""

import itertools
import os
from collections.abc import Callable

from smolpack.network import packets
from smolpack.network.addresses import GATEWAY, GUEST
from smolpack.network.flows import Ends
from smolpack.network.packets import ACK, RST, SEQUENCE_MASK, SYN, TCP, Packet
from smolpack.network.rules import Route

TOKEN_SIZE = 16


class _Diversion:
    def __init__(self, ends: Ends, route: Route, port: int, first_sequence: int) -> None:
        self.ends, self.route, self.port = ends, route, port  # the port is unique among them
        self.token = os.urandom(TOKEN_SIZE)
        self.first_sequence = first_sequence  # of the guest's data
        self.token_sequence: int | None = (first_sequence - TOKEN_SIZE) & SEQUENCE_MASK


class Diversions:
    """The diverted connections. `listen` starts the interceptor, and returns its port."""

    def __init__(self, listen: Callable[[], int], to_outside: Callable[[bytes], None]) -> None:
        self._listen, self._to_outside = listen, to_outside
        self._listener: int | None = None
        self._by_ends: dict[Ends, _Diversion] = {}
        self._by_port: dict[int, _Diversion] = {}
        self._by_token: dict[bytes, _Diversion] = {}
        self._ports = itertools.cycle(range(1, 1 << 16))

    def route_of(self, ends: Ends) -> Route | None:
        diversion = self._by_ends.get(ends)
        return diversion.route if diversion else None

    def claim(self, token: bytes) -> Route | None:
        """Return the route of the connection that has this token, which is valid only once."""
        diversion = self._by_token.pop(token, None)
        return diversion.route if diversion else None

    def is_repeat(self, ends: Ends, syn: Packet) -> bool:
        diversion = self._by_ends.get(ends)
        return diversion is not None and diversion.first_sequence == _after(syn)

    def open(self, ends: Ends, syn: Packet, route: Route) -> None:
        self._listener = self._listener or self._listen()
        port = next(each for each in self._ports if each not in self._by_port)
        diversion = _Diversion(ends, route, port, _after(syn))
        self._by_ends[ends] = self._by_port[port] = self._by_token[diversion.token] = diversion

    def close(self, ends: Ends) -> None:
        if diversion := self._by_ends.pop(ends, None):
            del self._by_port[diversion.port]
            self._by_token.pop(diversion.token, None)

    def outward(self, ends: Ends, frame: bytes, packet: Packet) -> bytes:
        """Return a frame of the guest's as slirp is to see it."""
        if (diversion := self._by_ends.get(ends)) is None:
            return frame
        assert self._listener
        sequence = packet.sequence
        if packet.flags & SYN:
            sequence = (sequence - TOKEN_SIZE) & SEQUENCE_MASK
        addressing = GUEST, GATEWAY, diversion.port, self._listener
        return packets.readdressed(frame, packet, addressing, sequence, packet.acknowledged)

    def inward(self, frame: bytes, packet: Packet) -> tuple[bytes, Packet] | None:
        """Return a frame of slirp's as the guest is to see it, or None if it is not diverted."""
        if (packet.source_port, packet.source) != (self._listener, GATEWAY):
            return None
        if (diversion := self._by_port.get(packet.destination_port)) is None:
            return None
        acknowledged = packet.acknowledged
        if acknowledged == diversion.token_sequence:
            acknowledged = diversion.first_sequence
            if not packet.flags & RST:  # this also replaces a token that was lost
                self._send_token(diversion, packet)
        elif packet.flags & ACK:
            diversion.token_sequence = None  # the numbers will wrap round to it
        guest_port, address, port = diversion.ends
        addressing = address, GUEST, port, guest_port
        frame = packets.readdressed(frame, packet, addressing, packet.sequence, acknowledged)
        return frame, Packet(TCP, *addressing, *packet[5:8], acknowledged)

    def _send_token(self, diversion: _Diversion, answer: Packet) -> None:
        ports, numbers = (
            (diversion.port, answer.source_port),
            (answer.acknowledged, answer.next_sequence),
        )
        packet = Packet(TCP, GUEST, GATEWAY, *ports, TOKEN_SIZE, ACK, *numbers)
        self._to_outside(packets.tcp_frame(packet, diversion.token))


def _after(syn: Packet) -> int:
    return (syn.sequence + 1) & SEQUENCE_MASK
