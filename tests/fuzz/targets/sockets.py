"""What a guest says about its sockets and its host names."""

from types import SimpleNamespace

from fuzz.target import CUT, sections, target
from smolpack.guest import host_names, sockets
from smolpack.guest.process import Call
from smolpack.network import dns

_QUERY = b"id" + host_names.encode_query("example.com")[2:]


def _connections():
    record = sockets._RECORD.pack(*sockets._Record())
    return [CUT.join([record[:9], sockets._TOTAL.pack(6), record[9:] + b"abc", b"def"])]


@target(_connections)
def guest_socket(data):
    """A connection gives what followed the record, in order, or a part of it."""
    first, trailer, *rest = sections(data, 4)
    pieces = iter([(first, trailer), *((each, b"") for each in rest)])
    process = SimpleNamespace(read=lambda: next(pieces, (b"", b"")), wait=int, kill=int)
    received = b"".join(each.data for each in sockets.Connection(process, Call(), "a socket"))
    assert b"".join([first, *rest])[sockets._RECORD.size :].startswith(received)


def _name_sources():
    answer = dns.encode_answer(dns.parse_query(_QUERY), dns.NO_ERROR, [1, 2])
    return [CUT.join([b"::1 example.com # a\nnameserver 10.0.2.3\n", answer])]


@target(_name_sources, refusals=())
def guest_host_names(data):
    text, answer = sections(data, 2)
    assert len(host_names.in_hosts_file(text, "example.com") + host_names.name_servers(text)) <= 11
    assert all(each.packed in answer for each in host_names.parse_answer(answer, _QUERY))
