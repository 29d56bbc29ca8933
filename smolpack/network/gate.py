"""The packet filter: forward, answer or drop each frame between a guest and the outside.

The outside is slirp, QEMU's user-mode network, which turns packets into sockets on the host. This
module does no I/O.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from smolpack.network import dns, packets
from smolpack.network.addresses import (
    GATEWAY,
    GATEWAY_MAC,
    GUEST,
    GUEST_MAC,
    NEVER_REACHABLE,
    RESOLVER,
    any_holds,
    format_address,
)
from smolpack.network.diversions import Diversions
from smolpack.network.flows import Connections, Ends, Exchanges
from smolpack.network.packets import ACK, RST, SYN, TCP, UDP, ArpRequest, Fragment, Packet
from smolpack.network.rules import LookUp, Route, Rules
from smolpack.smolfile.syntax import LOOPBACK, PortMapping

Send = Callable[[bytes], None]

_SLIRP_SERVICES = (67, 69)  # DHCP and TFTP, at the gateway


class Gate:
    """The filter for one guest. `listen` starts the interceptor, and returns its port."""

    def __init__(
        self,
        rules: Rules,
        to_guest: Send,
        to_outside: Send,
        look_up: LookUp,
        listen: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.traffic = 0  # counts allowed packets that carried new data
        self.diversions = Diversions(listen, to_outside)
        self.connections = Connections(self._reset)
        self._rules, self._look_up = rules, look_up
        self._to_guest, self._to_outside = to_guest, to_outside
        self._udp_servers, self._udp_clients = Exchanges(clock), Exchanges(clock)
        self._published_udp: set[int] = set()
        self._public_udp: set[int] = set()  # those that other hosts can reach
        self._datagram_in_pieces: int | None = None

    def from_guest(self, frame: bytes) -> None:
        try:
            packet = packets.parse_frame(frame)
        except ValueError as error:
            self._rules.log("a packet", str(error))
            return
        if isinstance(packet, Packet):
            if packet.source != GUEST:
                self._rules.log("a packet", f"it is not from {format_address(GUEST)}")
            elif packet.protocol == TCP:
                self._tcp_from_guest(frame, packet)
            elif packet.protocol == UDP:
                self._udp_from_guest(frame, packet)
            else:
                self._icmp_from_guest(frame, packet)
        elif isinstance(packet, Fragment):
            self._rules.log("a packet", "it is a fragment")
        elif packet and packet.wanted not in (GUEST, packet.sender):
            # Answer ARP for every address, so that packets to it can be refused at once.
            self._to_guest(packets.arp_reply(packet, GATEWAY_MAC))

    def from_outside(self, frame: bytes) -> None:
        packet = None
        with suppress(ValueError):
            packet = packets.parse_frame(frame)
        if isinstance(packet, Packet):
            if packet.protocol == TCP:
                self._tcp_from_outside(frame, packet)
            elif packet.protocol != UDP:
                self._to_guest(frame)  # slirp sends ICMP only in reply to allowed packets
            elif self._expects(packet):
                self._pass(self._to_guest, frame, packet.size > 0)
        elif isinstance(packet, Fragment):
            # slirp sends the fragments of a large datagram consecutively.
            if packet.start:
                self._datagram_in_pieces = packet.datagram if self._expects(packet.start) else None
            if packet.datagram == self._datagram_in_pieces:
                self._pass(self._to_guest, frame, True)
        elif isinstance(packet, ArpRequest) and packet.wanted == GUEST:
            self._to_outside(packets.arp_reply(packet, GUEST_MAC))

    def publish(self, mappings: Iterable[PortMapping]) -> None:
        """Replace the published ports, and close the inbound flows of the others."""
        ports = [(port, each) for each in mappings for port in each.guest]
        tcp = {port for port, each in ports if each.protocol == "tcp"}
        udp = [(port, each.address) for port, each in ports if each.protocol == "udp"]
        self._published_udp = {port for port, _ in udp}
        self._public_udp = {port for port, address in udp if address != LOOPBACK}
        self.connections.withdraw(lambda ends: ends.guest_port not in tcp, is_published=True)
        self._udp_clients.withdraw(lambda ends: not self._is_published_for(ends))

    def apply_rules(self) -> None:
        """Close the flows that the rules no longer allow."""
        refusal = self._rules.refusal
        self._udp_servers.withdraw(lambda ends: refusal("udp", ends.address, ends.port))
        for _, address, port in self.connections.withdraw(self._is_withdrawn, is_published=False):
            self._rules.log_destination("tcp", address, port, "its rule was removed")

    def _is_withdrawn(self, ends: Ends) -> bool:
        before, now = self.diversions.route_of(ends), self._rules.route(ends.address, ends.port)
        if not isinstance(now, Route):
            return now is not None
        if before is None:
            return bool(now.refusal or now.checks_name)
        return bool(now.refusal) > bool(before.refusal) or now.checks_name > before.checks_name

    def _tcp_from_guest(self, frame: bytes, packet: Packet) -> None:
        ends = Ends(packet.source_port, packet.destination, packet.destination_port)
        # Check a SYN even on a known connection: if slirp has dropped it, slirp would open another.
        if packet.flags & (SYN | ACK) == SYN and not self._connect(ends, packet):
            self._to_guest(packets.reset_reply(packet))
            return
        if packet.flags & RST and self.connections.is_unanswered(ends):
            self._rules.log(
                f"a connection to the published port {ends.guest_port}",
                "nothing in the guest listens on 0.0.0.0 there; to reach a server on the guest's "
                "127.0.0.1, use `smolpack forward`",
            )
        is_new = self.connections.track(ends, packet, from_guest=True)
        if is_new is not None:
            self._pass(self._to_outside, self.diversions.outward(ends, frame, packet), is_new)
        elif not packet.flags & RST:
            self._to_guest(packets.reset_reply(packet))
        if packet.flags & RST:
            self.diversions.close(ends)

    def _connect(self, ends: Ends, syn: Packet) -> bool:
        route = self._rules.route(ends.address, ends.port)
        if not isinstance(route, str) and not self.diversions.is_repeat(ends, syn):
            self.diversions.close(ends)
            try:
                if route:
                    self.diversions.open(ends, syn, route)
            except OSError as error:
                route = f"the interceptor cannot start: {error.strerror}"
        if isinstance(route, str):
            self._rules.log_destination("tcp", ends.address, ends.port, route)
            return False
        self.connections.open(ends, is_published=False)
        self._rules.note_reached(ends.address)
        return True

    def _tcp_from_outside(self, frame: bytes, packet: Packet) -> None:
        frame, packet = self.diversions.inward(frame, packet) or (frame, packet)
        ends = Ends(packet.destination_port, packet.source, packet.source_port)
        if packet.flags & (SYN | ACK) == SYN:  # slirp opens a connection only for a published port
            self.diversions.close(ends)
            self.connections.open(ends, is_published=True)
        is_new = self.connections.track(ends, packet, from_guest=False)
        if is_new is not None:
            self._pass(self._to_guest, frame, is_new)
        elif not packet.flags & RST:
            self._to_outside(packets.reset_reply(packet))
        if packet.flags & RST:
            self.diversions.close(ends)

    def _udp_from_guest(self, frame: bytes, packet: Packet) -> None:
        ends = Ends(packet.source_port, packet.destination, packet.destination_port)
        if (ends.address, ends.port) == (RESOLVER, dns.PORT):
            self._resolve(packet, packets.udp_payload(frame, packet))
        elif ends in self._udp_clients:
            self._pass(self._to_outside, frame, packet.size > 0)
        elif self._rules.allows("udp", ends.address, ends.port):
            self._udp_servers.note(ends)
            self._rules.note_reached(ends.address)
            self._pass(self._to_outside, frame, packet.size > 0)
        else:
            self._to_guest(packets.prohibited_reply(frame, packet))

    def _expects(self, datagram: Packet) -> bool:
        """slirp's sockets accept datagrams from anyone, so check who sent this one."""
        ends = Ends(datagram.destination_port, datagram.source, datagram.source_port)
        if ends in self._udp_servers:
            self._udp_servers.note(ends)
        elif self._is_published_for(ends):
            self._udp_clients.note(ends)
        else:
            return False
        return True

    def _is_published_for(self, client: Ends) -> bool:
        if client.address == GATEWAY:  # as a client on the host's loopback appears
            return client.port not in _SLIRP_SERVICES and client.guest_port in self._published_udp
        is_forged = any(any_holds(each, client.address) for each in NEVER_REACHABLE.values())
        return client.guest_port in self._public_udp and not is_forged

    def _icmp_from_guest(self, frame: bytes, packet: Packet) -> None:
        if packet.flags != packets.ECHO_REQUEST:
            return  # slirp would not forward any other type
        if self._rules.allows("icmp", packet.destination, 0):
            self._pass(self._to_outside, frame, packet.size > 0)
        else:
            self._to_guest(packets.prohibited_reply(frame, packet))

    def _resolve(self, packet: Packet, message: bytes) -> None:
        def reply(answer: bytes) -> None:
            self._to_guest(packets.udp_reply(packet, answer))

        try:
            query = dns.parse_query(message)
        except ValueError as error:
            self._rules.log("a dns query", str(error))
            return
        self.traffic += self._rules.resolve(query, self._look_up, reply)

    def _pass(self, send: Send, frame: bytes, is_traffic: bool) -> None:
        self.traffic += is_traffic
        send(frame)

    def _reset(self, ends: Ends, for_guest: Packet, for_peer: Packet) -> None:
        self._to_guest(packets.tcp_frame(for_guest))
        self._to_outside(self.diversions.outward(ends, packets.tcp_frame(for_peer), for_peer))
        self.diversions.close(ends)
