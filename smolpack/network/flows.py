"""Track allowed TCP connections and UDP exchanges, to recognise their later packets."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from smolpack.limits import MAX_FLOWS
from smolpack.network.addresses import GUEST
from smolpack.network.packets import ACK, FIN, RST, SEQUENCE_MASK, TCP, Packet

UDP_SECONDS = 120  # after this, another program on the host may own the client's port


class Ends(NamedTuple):
    guest_port: int
    address: int
    port: int


class Sender:
    """One direction of a TCP connection."""

    def __init__(self) -> None:
        self.next_sequence: int | None = None
        self.has_finished = False

    def advance(self, packet: Packet) -> bool:
        """Record a packet, and return whether it has new data, unlike a keep-alive or a resend."""
        if packet.flags & FIN:
            self.has_finished = True
        end, before = packet.next_sequence, self.next_sequence
        if before is not None and not 0 < (end - before) & SEQUENCE_MASK < 1 << 31:
            return False
        self.next_sequence = end
        return packet.size > 0


class Connection:
    def __init__(self, *, is_published: bool) -> None:
        self.is_published = is_published
        self.guest, self.peer = Sender(), Sender()

    @property
    def has_ended(self) -> bool:
        return self.guest.has_finished and self.peer.has_finished

    @property
    def is_established(self) -> bool:
        senders = self.guest, self.peer
        return all(each.next_sequence is not None and not each.has_finished for each in senders)


class Connections:
    """The tracked TCP connections. `reset` receives the RST packets for the guest and the peer."""

    def __init__(self, reset: Callable[[Ends, Packet, Packet], None]) -> None:
        self._reset = reset
        self._stalest_first: OrderedDict[Ends, Connection] = OrderedDict()

    @property
    def has_inbound(self) -> bool:
        connections = self._stalest_first.values()
        return any(each.is_published and each.is_established for each in connections)

    def is_unanswered(self, ends: Ends) -> bool:
        """Return whether this is an inbound connection that the guest has not accepted."""
        connection = self._stalest_first.get(ends)
        return bool(
            connection and connection.is_published and connection.guest.next_sequence is None
        )

    def open(self, ends: Ends, *, is_published: bool) -> None:
        self._stalest_first[ends] = Connection(is_published=is_published)
        if len(self._stalest_first) > MAX_FLOWS:
            self._cut(next(iter(self._stalest_first)))

    def track(self, ends: Ends, packet: Packet, *, from_guest: bool) -> bool | None:
        """Record a packet. Return whether it has new data, or None for an unknown connection."""
        connection = self._stalest_first.get(ends)
        if connection is None:
            return None
        is_new = (connection.guest if from_guest else connection.peer).advance(packet)
        if packet.flags & RST:
            del self._stalest_first[ends]
        else:
            # A closed connection stays for its last ACK, but is evicted first.
            self._stalest_first.move_to_end(ends, last=not connection.has_ended)
        return is_new

    def withdraw(self, is_withdrawn: Callable[[Ends], object], *, is_published: bool) -> list[Ends]:
        """Reset the matching connections, and return those that were still open."""
        interrupted = []
        for ends, connection in list(self._stalest_first.items()):
            if connection.is_published == is_published and is_withdrawn(ends):
                self._cut(ends)
                if not connection.has_ended:
                    interrupted.append(ends)
        return interrupted

    def _cut(self, ends: Ends) -> None:
        connection = self._stalest_first.pop(ends)
        guest_port, address, port = ends
        guest, peer = connection.guest.next_sequence or 0, connection.peer.next_sequence or 0
        self._reset(
            ends,
            Packet(TCP, address, GUEST, port, guest_port, 0, RST | ACK, peer, guest),
            Packet(TCP, GUEST, address, guest_port, port, 0, RST | ACK, guest, peer),
        )


class Exchanges:
    """The UDP endpoints whose replies are allowed."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last_heard: OrderedDict[Ends, float] = OrderedDict()

    def __contains__(self, ends: Ends) -> bool:
        heard = self._last_heard.get(ends)
        return heard is not None and self._clock() - heard < UDP_SECONDS

    def note(self, ends: Ends) -> None:
        self._last_heard[ends] = self._clock()
        self._last_heard.move_to_end(ends)
        if len(self._last_heard) > MAX_FLOWS:
            self._last_heard.popitem(last=False)

    def withdraw(self, is_withdrawn: Callable[[Ends], object]) -> None:
        for ends in list(filter(is_withdrawn, self._last_heard)):
            del self._last_heard[ends]
