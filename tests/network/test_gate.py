"""The codecs and the filter, fed with frames that are made here. No frame is sent anywhere."""

import socket
import struct
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from smolpack.network import admissions, dns, flows, packets, refusals, stream
from smolpack.network.addresses import parse_address
from smolpack.network.gate import Gate
from smolpack.network.packets import ACK, FIN, RST, SYN
from smolpack.network.policy import Policy
from smolpack.network.proxy import parse_proxy
from smolpack.network.rules import Route, Rules
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import parse_ports

GUEST, GATEWAY, RESOLVER, SERVER = "10.0.2.15", "10.0.2.2", "10.0.2.3", "192.0.2.7"
NAMED = Network(allow_hosts=("example.com",))
PUBLISHED, INTERCEPTOR = 7000, 9999


def ip(protocol, source, destination, body, *, form=0x45, fragment=0):
    header = struct.pack("!BxHHHBBxx", form, 20 + len(body), 9, fragment, 64, protocol)
    return (
        bytes(12)
        + b"\x08\0"
        + header
        + b"".join(map(socket.inet_aton, (source, destination)))
        + body
    )


def tcp(source, destination, flags, sequence=100, data=b"", acked=500, **options):
    body = struct.pack("!HHIIBB6x", source[1], destination[1], sequence, acked, 0x50, flags) + data
    return ip(6, source[0], destination[0], body, **options)


def udp(source, destination, data=b"x", **options):
    body = struct.pack("!HHHxx", source[1], destination[1], 8 + len(data)) + data
    return ip(17, source[0], destination[0], body, **options)


def question(*labels, kind=1):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!HHH6x", 7, 0x100, 1) + name + struct.pack("!xHH", kind, 1)


def mutations(*samples):
    """Random bytes alone would rarely get past the first check."""

    def mutate(sample, changes, length):
        data = bytearray(sample)
        for position, byte in changes:
            data[position % len(data)] = byte
        return bytes(data[:length])

    changes = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 255)), max_size=3)
    lengths = st.none() | st.integers(0, 99)
    return st.binary() | st.builds(mutate, st.sampled_from(samples), changes, lengths)


class Bench:
    def __init__(self, network, loopback_ports=(), **options):
        self.now, self.guest, self.outside, self.lines, self.look_ups = 0, [], [], [], []
        log = refusals.RefusalLog(self.lines.append, lambda: self.now)
        self.rules = Rules(Policy(network, loopback_ports, **options), lambda address: False, log)
        self.gate = Gate(
            self.rules,
            self.guest.append,
            self.outside.append,
            lambda *call: self.look_ups.append(call),
            lambda: INTERCEPTOR,
            lambda: self.now,
        )
        self.gate.publish([parse_ports(f"{PUBLISHED}/udp")])

    def lets_out(self, frame):
        self.outside.clear()
        self.gate.from_guest(frame)
        return frame in self.outside

    def lets_in(self, frame):
        self.guest.clear()
        self.gate.from_outside(frame)
        return frame in self.guest

    def connects(self, address, port=443):
        return self.lets_out(tcp((GUEST, 40000), (address, port), SYN))

    def ask(self, *labels, kind=1):
        assert not self.lets_out(udp((GUEST, 40000), (RESOLVER, 53), question(*labels, kind=kind)))

    def find(self, *addresses):
        self.look_ups.pop()[2](list(map(parse_address, addresses)))

    def update(self, network):
        self.rules.replace(Policy(network))
        self.gate.apply_rules()


FRAMES = mutations(
    tcp((GUEST, 1), (SERVER, 80), SYN),
    tcp((GUEST, 1), (GATEWAY, 80), ACK, data=b"data"),
    udp((GUEST, 1), (RESOLVER, 53), question(b"example", b"com")),
    udp((GUEST, 1), (SERVER, 9), fragment=0x2000),
    ip(1, GUEST, SERVER, b"\x08" + bytes(11)),
    bytes(12) + bytes.fromhex("0806 0001 0800 0604 0001") + bytes(16) + socket.inet_aton(GATEWAY),
)


@given(st.lists(FRAMES, min_size=10))
def test_with_no_network_no_frame_gets_out(frames):
    bench = Bench(None)
    for frame in frames:
        bench.gate.from_guest(frame)
    assert (bench.outside, bench.look_ups, bench.gate.traffic) == ([], [], 0)
    assert all(line.isprintable() for line in bench.lines)


@given(st.lists(FRAMES, min_size=10))
def test_a_parsed_payload_lies_within_its_frame(frames):
    for frame in frames:
        with suppress(ValueError):
            packet = packets.parse_frame(frame)
            assert not isinstance(packet, packets.Packet) or 0 <= packet.size <= len(frame) - 42


@given(st.lists(mutations(question(b"A", b"example", b"com")), min_size=10))
def test_a_parsed_name_is_the_one_in_the_question(messages):
    for message in messages:
        with suppress(ValueError):
            query = dns.parse_query(message)
            assert question(*query.name.encode().split(b"."))[12:-4] == query.question[:-4]


@given(st.binary(max_size=99))
def test_checksums_are_right(payload):
    request = packets.parse_frame(udp((GUEST, 1), (RESOLVER, 53)))
    frame = packets.udp_reply(request, payload)
    pseudo = frame[26:34] + b"\0\x11" + frame[38:40]
    for covered in (frame[14:34], pseudo + frame[34:] + bytes(len(payload) % 2)):
        assert sum(struct.unpack(f"!{len(covered) // 2}H", covered)) % 0xFFFF == 0
    assert packets.udp_payload(frame, packets.parse_frame(frame)) == payload


@given(st.lists(st.binary()), st.integers(1, 50))
def test_a_stream_gives_its_frames_however_it_is_cut(frames, step):
    sender, receiver = stream.FrameStream(), stream.FrameStream()
    for frame in frames:
        sender.send(frame)
    pieces = (sender.unsent[at : at + step] for at in range(0, len(sender.unsent), step))
    assert [frame for piece in pieces for frame in receiver.receive(piece)] == frames


def test_a_stream_is_bounded_both_ways():
    frames = stream.FrameStream()
    for _ in range(5000):
        frames.send(bytes(1514))
    assert len(frames.unsent) < stream.MAX_BACKLOG + 2000
    with pytest.raises(ValueError, match="cannot have"):
        frames.receive(b"\xff" * 4)


def test_only_plain_ipv4_from_the_guests_address_passes():
    bench, ends = Bench(Network()), ((GUEST, 1), (SERVER, 80))
    odd = [
        tcp(*ends, SYN, form=0x46),
        tcp(*ends, SYN, fragment=0x2000),
        udp(*ends, fragment=1),
        tcp(("10.0.2.16", 1), ends[1], SYN),
        udp(*ends, bytes(1473)),
        ip(47, GUEST, SERVER, bytes(20)),
        ip(1, GUEST, SERVER, b"\x05" + bytes(11)),
        tcp(*ends, SYN).replace(b"\x08\0", b"\x86\xdd", 1),
        tcp(*ends, SYN).replace(b"\x08\0", b"\x81\0\0\1\x08\0", 1),
    ]
    assert not any(map(bench.lets_out, odd))
    assert bench.lets_out(tcp(*ends, SYN))


def test_slirps_own_services_are_out_of_reach():
    bench = Bench(Network(allow_private=("10.0.0.0/8",)), [53, 67, 69])
    assert not bench.connects(RESOLVER, 53)
    assert packets.parse_frame(bench.outside[0]).destination_port == INTERCEPTOR
    for port in (67, 69):
        bench.lets_in(udp((GATEWAY, port), (GUEST, PUBLISHED)))
        for address in (GATEWAY, RESOLVER, "255.255.255.255"):
            assert not bench.lets_out(udp((GUEST, PUBLISHED), (address, port)))


def test_answering_a_published_tcp_port_opens_nothing_else():
    bench, client, server = Bench(None), (GATEWAY, 50000), (GUEST, 80)
    assert bench.lets_in(tcp(client, server, SYN))
    assert bench.lets_out(tcp(server, client, SYN | ACK))
    bench.update(None)
    assert bench.lets_out(tcp(server, client, ACK, 101, b"data"))
    assert not bench.lets_out(tcp(server, client, SYN))
    assert not any(bench.lets_out(tcp(server, (GATEWAY, 22), flags)) for flags in range(256))


def test_answering_a_published_udp_port_opens_nothing_else():
    bench, client, server = Bench(None), (GATEWAY, 50000), (GUEST, PUBLISHED)
    assert not bench.lets_out(udp(server, client))
    assert bench.lets_in(udp(client, server))
    assert bench.lets_out(udp(server, client))
    assert not bench.lets_out(udp(server, (GATEWAY, 50001)))
    assert not bench.lets_out(udp((GUEST, 7001), client))
    assert not bench.lets_in(udp(client, (GUEST, 7001)))
    bench.now += flows.UDP_SECONDS
    assert not bench.lets_out(udp(server, client))


def test_only_who_was_asked_may_answer_over_udp():
    bench, guest, server, stranger = Bench(Network()), (GUEST, 1), (SERVER, 9), ("192.0.2.8", 9)
    assert bench.lets_out(udp(guest, server))
    for sender in (server, stranger):
        frames = [udp(sender, guest, fragment=each) for each in (0, 0x2000, 185)]
        assert list(map(bench.lets_in, frames)) == [sender == server] * 3
    bench.update(NAMED)
    assert not bench.lets_in(udp(server, guest))


def test_only_an_allowed_name_is_looked_up():
    bench = Bench(NAMED)
    bench.ask(b"example", b"org")
    bench.ask(b"other.test\0", b"example", b"com")
    bench.ask(b"a.example", b"com")
    bench.ask(b"example", b"org", kind=16)
    for kind in (28, 252, 255):  # IPv6 addresses, a zone transfer, and everything
        bench.ask(b"example", b"com", kind=kind)
    bench.ask(b"example", b"com", kind=16)
    bench.ask(b"WWW", b"example", b"com")
    assert [each[:2] for each in bench.look_ups] == [("example.com", 16), ("WWW.example.com", 1)]
    assert bench.lines[0] == "refused dns example.org: no rule allows it"


def test_an_answer_has_and_admits_only_reachable_addresses():
    bench, others = Bench(NAMED), ["192.168.1.1", "169.254.169.254", "127.0.0.1", GATEWAY]
    bench.ask(b"example", b"com")
    bench.find(*others, SERVER)
    assert bench.guest[-1][42:].count(b"\xc0\x0c") == 1
    assert [each for each in (SERVER, *others) if bench.connects(each)] == [SERVER]


def test_the_longest_answer_fits_a_plain_datagram():
    bench = Bench(Network())
    bench.ask(*[b"a" * 63] * 3, b"a" * 61)
    bench.find(*(f"192.0.2.{number}" for number in range(100)))
    assert 490 < len(bench.guest[-1][42:]) <= 512


def test_a_name_withdrawn_during_its_look_up_admits_nothing():
    bench = Bench(NAMED)
    bench.ask(b"example", b"com")
    bench.update(Network(allow_hosts=()))
    bench.find(SERVER)
    assert not bench.connects(SERVER)


def test_an_address_stays_while_any_of_its_names_does():
    bench = Bench(Network(allow_hosts=("example.com", "example.org")))
    for last in (b"com", b"org"):
        bench.ask(b"example", last)
        bench.find(SERVER)
    assert bench.connects(SERVER)
    data = tcp((GUEST, 40000), (SERVER, 443), ACK, 101, b"data")
    bench.update(NAMED)
    assert bench.lets_out(data)
    bench.update(Network(allow_hosts=()))
    assert [packets.parse_frame(each[-1]).flags for each in (bench.guest, bench.outside)] == [
        RST | ACK
    ] * 2
    assert not bench.lets_out(data)
    assert not bench.lets_in(tcp((SERVER, 443), (GUEST, 40000), ACK, data=b"data"))


def test_only_new_data_is_traffic():
    bench, guest, server = Bench(Network()), (GUEST, 1), (SERVER, 80)
    assert bench.lets_out(tcp(guest, server, SYN, 0xFFFFFFFE))
    assert bench.lets_in(tcp(server, guest, SYN | ACK, 7))
    assert bench.lets_out(tcp(guest, server, ACK, 0xFFFFFFFF))
    assert bench.lets_out(tcp(guest, server, ACK, 0xFFFFFFFE, b"?"))  # a keep-alive
    assert bench.gate.traffic == 0
    assert bench.lets_out(tcp(guest, server, ACK, 0xFFFFFFFF, b"data"))
    assert bench.lets_in(tcp(server, guest, ACK, 8, b"data"))
    assert bench.gate.traffic == 2


def test_full_tables_give_up_what_matters_least(monkeypatch):
    monkeypatch.setattr(flows, "MAX_FLOWS", 3)
    monkeypatch.setattr(admissions, "MAX_ADMISSIONS", 3)
    bench, server = Bench(NAMED), ("192.0.2.4", 80)
    for number in range(1, 5):
        bench.ask(b"%d" % number, b"example", b"com")
        bench.find(f"192.0.2.{number}")
    assert not bench.connects("192.0.2.1")
    assert bench.lets_out(tcp((GUEST, 1), server, SYN))
    for port in range(2, 10):
        assert bench.lets_out(tcp((GUEST, port), server, SYN))
        assert bench.lets_out(tcp((GUEST, port), server, FIN | ACK))
        assert bench.lets_in(tcp(server, (GUEST, port), FIN | ACK))
    assert bench.lets_out(tcp((GUEST, 1), server, ACK))
    for port in range(10, 13):
        assert bench.lets_out(tcp((GUEST, port), server, SYN))
    assert not bench.lets_out(tcp((GUEST, 1), server, ACK))


def test_a_guest_cannot_flood_the_log():
    bench = Bench(NAMED)
    for _ in range(3):
        bench.connects(SERVER)
    assert bench.lines == ["refused tcp 192.0.2.7:443: no rule allows it"]
    for port in range(1000, 2000):
        bench.connects(SERVER, port)
    assert len(bench.lines) == refusals.BURST + 1
    assert bench.lines[-1].startswith("too many refusals")
    bench.now += refusals.REPEAT_AFTER
    bench.connects(SERVER)
    assert bench.lines[-1] == bench.lines[0]


def test_another_host_reaches_only_a_udp_port_that_is_published_for_it():
    bench, server = Bench(None), (GUEST, PUBLISHED)
    assert not bench.lets_in(udp((SERVER, 9), server))
    bench.gate.publish([parse_ports(f"0.0.0.0:1:{PUBLISHED}/udp")])
    for address in (SERVER, RESOLVER, "169.254.169.254"):
        assert bench.lets_in(udp((address, 9), server)) == (address == SERVER)
        assert bench.lets_out(udp(server, (address, 9))) == (address == SERVER)
    bench.gate.publish([])
    assert not bench.lets_out(udp(server, (SERVER, 9)))


def test_an_answer_that_is_too_long_sends_the_client_to_tcp():
    plain, records = question(b"example", b"com", kind=16), dns.Records(0, (bytes(1000),))
    offers = (struct.pack("!xHH6x", 41, size) for size in (900, 1232))
    queries = map(dns.parse_query, (plain, *(plain + each for each in offers)))
    assert [bool(dns.encode_records(each, records)[2] & 2) for each in queries] == [
        True,
        True,
        False,
    ]


WORD, NUMBER = st.integers(0, 0xFFFF), st.integers(0, 0xFFFFFFFF)


@given(st.tuples(NUMBER, NUMBER, WORD, WORD), NUMBER, NUMBER, st.binary(max_size=9))
def test_a_readdressed_frame_has_the_right_checksums(addressing, sequence, acked, data):
    before = packets.Packet(packets.TCP, 1, 2, 3, 4, len(data), ACK, 5, 6)
    frame = packets.readdressed(
        packets.tcp_frame(before, data), before, addressing, sequence, acked
    )
    after = packets.Packet(packets.TCP, *addressing, len(data), ACK, sequence, acked)
    assert frame[14:] == packets.tcp_frame(after, data)[14:]


def bound_bench(network=NAMED):
    bench = Bench(network, bound_hosts=["api.example.com"])
    bench.ask(b"API", b"example", b"com")
    bench.find(SERVER)
    return bench


@pytest.mark.parametrize("first", [100, 3, 0xFFFFFFFF])
def test_a_diverted_connection_starts_with_a_token_that_the_guest_never_sees(first):
    bench, guest, server = bound_bench(), (GUEST, 40000), (SERVER, 443)
    for _ in range(2):  # a SYN may be sent again
        bench.gate.from_guest(tcp(guest, server, SYN, first))
    syn, again = map(packets.parse_frame, bench.outside)
    assert (syn, syn.destination, syn.destination_port) == (
        again,
        parse_address(GATEWAY),
        INTERCEPTOR,
    )
    ends = (GATEWAY, INTERCEPTOR), (GUEST, syn.source_port)
    for flags in (SYN | ACK, ACK):  # so may the token
        bench.outside.clear()
        bench.gate.from_outside(tcp(*ends, flags, acked=syn.next_sequence))
        sent, answer = packets.parse_frame(bench.outside[0]), packets.parse_frame(bench.guest[-1])
        assert sent.next_sequence == answer.acknowledged == (first + 1) % (1 << 32)
        assert (answer.source, answer.source_port) == (parse_address(SERVER), 443)
    token = bench.outside[0][-sent.size :]
    assert all(token not in each for each in bench.guest)
    claims = [bench.gate.diversions.claim(token) for _ in range(2)]
    assert claims == [Route(parse_address(SERVER), 443, may_be_bound=True), None]

    assert not bench.connects(GATEWAY, INTERCEPTOR)
    bench.update(Network(allow_hosts=()))
    reset = packets.parse_frame(bench.outside[-1])
    assert (reset.flags, reset.source_port, reset.destination_port) == (
        RST | ACK,
        syn.source_port,
        INTERCEPTOR,
    )


def test_only_a_bound_hosts_https_is_diverted():
    bench = bound_bench(Network())
    assert [
        bench.connects(*each) for each in ((SERVER, 443), (SERVER, 22), ("192.0.2.8", 443))
    ] == [False, True, True]


def test_a_resumed_guest_may_use_an_address_that_it_knew_only_for_a_bound_host():
    bench = Bench(NAMED, bound_hosts=["api.example.com"])
    bench.rules.is_resumed = True
    routes = [
        bench.rules.route(parse_address(at), port)
        for at, port in ((SERVER, 443), (SERVER, 80), ("10.1.1.1", 443))
    ]
    assert routes[0].refusal == routes[1] == "no rule allows it"
    assert routes[2] == "it is private, and is not listed"


def test_behind_a_proxy_an_address_stands_for_one_name():
    def address_of(*labels):
        bench.ask(*labels)
        return int.from_bytes(bench.guest[-1][-4:])

    bench = Bench(NAMED, proxy=parse_proxy("proxy.test:3128", "direct.example.com"))
    addresses = {address_of(b"%d" % each, b"example", b"com"): each for each in range(2000)}
    assert (len(addresses), bench.look_ups) == (2000, [])
    address = address_of(b"7", b"EXAMPLE", b"com")
    assert (addresses[address], bench.rules.route(address, 22).name) == (7, "7.example.com")
    assert bench.rules.refusal("udp", address, 443)
    bench.update(Network(allow_hosts=()))
    assert bench.rules.route(address, 22) == "no rule allows it"

    bench = Bench(NAMED, proxy=parse_proxy("proxy.test:3128", "direct.example.com"))
    bench.ask(b"direct", b"example", b"com")
    bench.find(SERVER)
    assert bench.connects(SERVER)
