"""The interceptor, given raw requests by a client on loopback."""

import base64
import gzip
import http.client
import socket
import ssl
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace

from helpers import eventually
from helpers.intercepted import (
    ADDRESS,
    API,
    KEY,
    VALUE,
    client_hello,
    frame,
    in_records,
    intercepted,
)
from smolpack.network.addresses import parse_address
from smolpack.network.interceptor import injection
from smolpack.network.interceptor.authority import Authority
from smolpack.network.policy import Policy
from smolpack.network.proxy import parse_proxy
from smolpack.network.rules import Route
from smolpack.smolfile.credentials import Credential
from smolpack.smolfile.settings import Network

PLACEHOLDER, MASK = KEY.placeholder, b"*" * len(VALUE)
AUTH = f"Authorization: Bearer {PLACEHOLDER}"
ELSEWHERE = Credential("other", "OTHER", ("*.example.org",))
CHUNKED = "Transfer-Encoding: chunked"
FORM = "Content-Type: application/x-www-form-urlencoded"


@pytest.fixture
def world():
    with intercepted([KEY, ELSEWHERE]) as world:
        yield world


def request(start="GET /", *headers, body=b"", host=API):
    length = [f"Content-Length: {len(body)}"] * (bool(body) and CHUNKED not in headers)
    return (
        "\r\n".join([f"{start} HTTP/1.1", f"Host: {host}", *headers, *length, "\r\n"]).encode()
        + body
    )


def ask(connection, data, method="GET"):
    connection.sendall(data)
    answer = http.client.HTTPResponse(connection, method=method)
    answer.begin()
    answer.body = answer.read()
    return answer


def rest_of(connection):
    received = b""
    with suppress(OSError):
        while data := connection.recv(1 << 16):
            received += data
    return received


def test_one_connection_serves_many_requests_and_each_use_is_logged(world):
    guest, basic = world.secure(), base64.b64encode(f"{PLACEHOLDER}:".encode()).decode()
    for data in [
        request("GET /", AUTH, host="API.example.com.:443"),
        request("POST /digest", f"X-Key: {PLACEHOLDER}", body=PLACEHOLDER.encode()),
        request(
            "PUT /digest",
            f"Authorization: basic {basic}",
            CHUNKED,
            body=b"1\r\na\r\n0\r\nX-Late: 1\r\n\r\n",
        ),
        request("DELETE /"),
    ]:
        assert ask(guest, data).status == 200
    first, second, third, _ = world.server.seen
    assert (first.headers["Authorization"], first.headers["Host"]) == (
        f"Bearer {VALUE.decode()}",
        API,
    )
    assert (second.headers["X-Key"], second.body) == (VALUE.decode(), PLACEHOLDER.encode())
    assert third.headers["Authorization"] == "basic " + base64.b64encode(VALUE + b":").decode()
    assert world.server.connections == 1
    assert world.lines == [f"used api: {each} {API} 200" for each in ("GET", "POST", "PUT")]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (request("GET /", AUTH, host="a.example.org"), 421),
        (request("GET /", AUTH, host=f"{API}:444"), 400),
        (request("GET /", AUTH, host=f"{API}@a.example.org"), 400),
        (request("GET /", AUTH, "Host: a.example.org"), 400),
        (request("GET https://a.example.org/", AUTH), 400),
        (request("CONNECT a.example.org:443", AUTH), 400),
        (request("TRACE /", AUTH), 405),
        (request("get /", AUTH), 405),
        (request("POST /", AUTH, "X-HTTP-Method-Override: TRACE"), 405),
        (request("POST /", AUTH, CHUNKED, "Content-Length: 5", body=b"0\r\n\r\n"), 400),
        (request("POST /", AUTH, "Content-Length: 1", body=b"ab"), 400),
        (request("POST /", AUTH, "Transfer_Encoding: chunked", body=b"0\r\n\r\n"), 400),
        (request("POST /", AUTH, "Content_Length: 9"), 400),
        (request("POST /", AUTH, "Transfer-Encoding : chunked"), 400),
        (request("POST /", AUTH, "Transfer-Encoding: gzip, chunked"), 501),
        (request("POST /", AUTH, CHUNKED).replace(b"HTTP/1.1", b"HTTP/1.0"), 400),
        (request("GET /", AUTH).replace(b"HTTP/1.1", b"HTTP/2.0"), 505),
        (request("GET /", AUTH, "X-A: b\rHost: a.example.org"), 400),
        (request(f"GET /?key={PLACEHOLDER}"), 403),
        (request(f"GET /{PLACEHOLDER.replace('_', '%5F')}"), 403),
        (request("GET /", f"Cookie: a={PLACEHOLDER}"), 403),
        (request("GET /", f"User-Agent: {PLACEHOLDER}"), 403),
        (request("GET /", f"X_Forwarded_For: {PLACEHOLDER}"), 403),
        (request("GET /", AUTH, f"X-Key: {ELSEWHERE.placeholder}"), 403),
        (request("GET /", f"X-Key: {Credential('unknown').placeholder}"), 403),
    ],
)
def test_a_refused_request_never_reaches_the_server(world, data, status):
    answer = ask(world.secure(), data)
    assert (answer.status, answer.body[:10], world.server.seen) == (status, b"smolpack: ", [])
    assert [each.split(": ")[0] for each in world.lines] == [f"refused https {API}:443"]


def test_headers_that_reroute_or_hide_a_response_are_dropped(world):
    dropped = [
        "X-Forwarded-Host",
        "Forwarded",
        "X-Original-URL",
        "Range",
        "If-Range",
        "x-ms-range",
        "TE",
    ]
    others = [
        "Accept-Encoding: br",
        "Upgrade: h2c",
        "Connection: Authorization, Upgrade",
        "Content-Range: bytes 0-1/2",
    ]
    ask(world.secure(), request("GET /", AUTH, *(f"{each}: x" for each in dropped), *others))
    assert world.server.seen[0].headers.keys() == [
        "Host",
        "Authorization",
        "Content-Range",
        "Accept-Encoding",
    ]
    assert world.server.header("Accept-Encoding") == "identity"


def test_a_request_hidden_in_a_body_cannot_capture_the_next_one(world):
    guest, hidden = (
        world.secure(),
        b"POST /digest HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n",
    )
    assert ask(guest, request("POST /ignore", body=hidden)).status == 200
    assert ask(guest, request("GET /", AUTH)).body == b"hello\n"
    eventually(lambda: len(world.server.seen) == 3)
    assert world.server.connections == 2
    assert all(VALUE not in each.body for each in world.server.seen)


def test_the_address_comes_from_the_name_and_obeys_the_rules(world):
    elsewhere = Route(parse_address("192.0.2.66"), 443, may_be_bound=True)
    assert ask(world.secure(route=elsewhere), request("GET /", AUTH)).status == 200
    assert world.dialed == [([ADDRESS], 443)]
    for address in ("127.0.0.1", "10.0.2.2", "169.254.169.254", "192.168.1.1"):
        world.names[API] = [address]
        assert f"it is at {address}".encode() in ask(world.secure(), request("GET /", AUTH)).body
    assert len(world.dialed) == 1


def test_a_certificate_for_another_name_gets_nothing():
    wanted = replace(KEY, hosts=("www.example.com",))
    with intercepted([wanted]) as world:
        answer = ask(
            world.secure("www.example.com"), request("GET /", AUTH, host="www.example.com")
        )
    assert (answer.status, world.server.seen) == (502, [])
    assert b"Hostname mismatch" in answer.body


def chunks(*pieces):
    return b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in (*pieces, b""))


OK = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("script", "body"),
    [
        (OK + CHUNKED.encode() + b"\r\n\r\n" + chunks(b"a " + VALUE[:9], VALUE[9:]), b"a " + MASK),
        (b"HTTP/1.0 200 " + VALUE + b"\r\nLocation: /" + VALUE + b"\r\n\r\n" + VALUE, MASK),
        (b"HTTP/1.1 103 Hints\r\nLink: " + VALUE + b"\r\n\r\n" + OK + b"\r\n.", b"."),
        (OK + CHUNKED.encode() + b"\r\n\r\n1\r\n.\r\n0\r\nX-Late: " + VALUE + b"\r\n\r\n", b"."),
        (
            OK
            + b"Content-Encoding: gzip\r\n\r\n"
            + gzip.compress(VALUE[:5], mtime=0)
            + gzip.compress(VALUE[5:], mtime=0),
            MASK,
        ),
        (OK + b"Content-Encoding: deflate\r\n\r\n" + zlib.compress(bytes(1 << 20) + VALUE), MASK),
        (OK + b"Content-Encoding: br\r\n\r\n" + VALUE, b"cannot be checked"),
        (OK + b"Content-Encoding: gzip\r\nContent-Encoding: gzip\r\n\r\n", b"cannot be checked"),
        (b"HTTP/1.1 206 Partial\r\n\r\n" + VALUE[:9], b"cannot be checked"),
        (b"nonsense " + VALUE + b"\r\n\r\n", b"not valid HTTP"),
        (b"", b"without answering"),
    ],
    ids=lambda each: repr(each[9:50]),
)
def test_no_response_shows_the_value(world, script, body):
    world.server.script, guest = [script], world.secure()
    guest.sendall(request("GET /raw", AUTH).replace(b"HTTP/1.1", b"HTTP/1.0"))
    received = rest_of(guest)
    assert body in received.partition(b"\r\n\r\n")[2]
    assert VALUE[:9] not in received + "".join(world.lines).encode()
    assert world.lines[0].startswith("used api: GET")


def test_an_empty_body_needs_no_decompression(world):
    world.server.script = [b"HTTP/1.1 302 -\r\nContent-Encoding: gzip\r\nContent-Length: 0\r\n\r\n"]
    assert ask(world.secure(), request("GET /raw")).body == b""


def test_a_response_that_is_cut_short_does_not_look_whole(world):
    world.server.script = [OK + CHUNKED.encode() + b"\r\n\r\n5\r\nhello\r\n"]
    with pytest.raises((http.client.HTTPException, OSError)):
        ask(world.secure(), request("GET /raw", AUTH))


def test_earlier_values_stay_masked(world):
    world.values["api"] = b"the-rotated-value"
    echo = request("POST /echo", body=VALUE + b" the-rotated-value")
    assert MASK + b" " + b"*" * 17 in ask(world.secure(), echo).body
    world.grant([])
    assert MASK + b" " + b"*" * 17 in ask(world.secure(), echo).body


def test_an_early_answer_reaches_a_client_that_is_still_sending(world):
    assert ask(world.secure(), request("PUT /early", AUTH, body=bytes(20 << 20))).status == 413


def test_continue_and_head_pass(world):
    guest = world.secure()
    guest.sendall(request("PUT /digest", AUTH, "Expect: 100-continue", "Content-Length: 1"))
    assert guest.recv(99).startswith(b"HTTP/1.1 100 ")
    assert ask(guest, b"x").status == 200
    assert ask(guest, request("HEAD /", AUTH), "HEAD").headers["Content-Length"] == "6"


def test_a_server_learns_that_the_client_has_gone(world):
    with world.secure() as guest:
        guest.sendall(request("GET /events?wait=1", AUTH))
        eventually(lambda: b"data: one" in guest.recv(999))
    assert world.server.hung_up.wait(30)


def test_a_websocket_is_masked_and_cannot_be_compressed(world):
    upgrade = request(
        "GET /raw", AUTH, "Upgrade: websocket", "Connection: upgrade", "Sec-WebSocket-Extensions: x"
    )
    switch = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n"
    world.server.script = [switch, b"\r\n", frame(VALUE[:5], is_final=False), frame(VALUE[5:], 0)]
    (guest := world.secure()).sendall(upgrade)
    assert rest_of(guest).endswith(frame(MASK[:5], is_final=False) + frame(MASK[5:], 0))
    assert world.server.header("Sec-WebSocket-Extensions") is None
    world.server.script = [switch, b"Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"]
    assert ask(world.secure(), upgrade).status == 502


def test_forms_are_filled_only_when_that_is_granted():
    body = f"token={PLACEHOLDER}".encode()
    with intercepted([replace(KEY, in_header=False, in_body=True)]) as world:
        guest = world.secure()
        ask(guest, request("POST /digest", FORM, CHUNKED, body=chunks(body[:20], body[20:])))
        ask(guest, request("POST /digest", "Content-Type: application/json", body=body))
        assert [each.body for each in world.server.seen] == [
            b"token=" + VALUE.replace(b"/", b"%2F"),
            body,
        ]
        assert (
            ask(guest, request("POST /", FORM, body=b"GET /?" + body + b" HTTP/1.1\r\n")).status
            == 400
        )
        assert ask(world.secure(), request("GET /", AUTH)).status == 403
    with intercepted() as world:
        ask(world.secure(), request("POST /digest", FORM, body=body))
        assert world.server.seen[0].body == body


def test_set_header_replaces_the_guests_own():
    with intercepted([replace(KEY, set_header="x-key", methods=("GET",))]) as world:
        ask(guest := world.secure(), request("GET /", "X-Key: mine", "x_key: mine"))
        assert "mine" not in str(world.server.seen[0].headers)
        assert world.server.header("X-Key") == VALUE.decode()
        ask(guest, request("POST /", "X-Key: mine"))
        assert world.server.header("X-Key") == "mine"


def test_an_unexpected_error_is_logged_without_its_text(world, monkeypatch, capfd):
    monkeypatch.setattr(injection.Injection, "fill_headers", lambda *_: int(VALUE))
    (guest := world.secure()).sendall(request("GET /", AUTH))
    assert rest_of(guest) == b""
    assert world.lines[0].endswith("unexpected ValueError")
    assert capfd.readouterr() == ("", "")


def test_another_user_of_the_host_gets_nothing(world):
    world.secure()
    with socket.create_connection(("127.0.0.1", world.interceptor.port), timeout=30) as stranger:
        stranger.sendall(bytes(16) + client_hello(API))
        assert rest_of(stranger) == b""
    assert world.dialed == []


def test_the_ca_can_vouch_for_no_other_domain(world):
    outsider = Authority(b"secret", b"seed", ["example.net"], Path())  # with the same key
    context = ssl.create_default_context(cadata=outsider.certificate.decode())
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree"):
        context.wrap_socket(world.connect(), server_hostname=API)
    other = Authority(b"secret", b"another seed", [API], Path())
    context = ssl.create_default_context(cadata=other.certificate.decode())
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        context.wrap_socket(world.connect(), server_hostname=API)


LISTED = Network(allow_hosts=("example.org", "example.org:22"), check_sni=True)


@pytest.mark.parametrize(
    ("first", "port", "refusal"),
    [
        (client_hello("a.example.org"), 443, None),
        (in_records(client_hello("A.example.org"), 7), 8443, None),
        (client_hello("example.net"), 443, "no rule allows it"),
        (in_records(client_hello("example.net"), 7), 443, "no rule allows it"),
        (client_hello(None), 443, "no server name"),
        (b"\x16\3\1\0\1x" * 9, 443, "no server name"),
        (b"SSH-2.0-x\r\n", 443, "not TLS"),
        (client_hello("example.net"), 22, "no rule allows it"),
        (b"\x15\3\1\0\2\1\x5a" + client_hello("example.net"), 22, "no server name"),
        (client_hello("aa.example.org").replace(b"aa.e", b"\xff\xff.e"), 443, "no server name"),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_the_check_of_names(first, port, refusal):
    with intercepted([], LISTED) as world:
        guest = world.connect(Route(ADDRESS, port, checks_name=True, may_be_opaque=port == 22))
        guest.sendall(first)
        if refusal:
            assert rest_of(guest) == b""
            assert refusal in world.lines[0]
        else:
            assert guest.recv(1) == b"\x16"
            world.rules.replace(Policy(Network(allow_hosts=())))
            world.grant([])
            rest_of(guest)
            assert "was removed" in world.lines[0]


def test_a_rule_with_a_port_lets_another_protocol_pass():
    with intercepted([], LISTED, is_secure=False) as world:
        guest = world.connect(Route(ADDRESS, 22, checks_name=True, may_be_opaque=True))
        assert ask(guest, request()).body == b"hello\n"


@pytest.mark.parametrize(
    ("name", "found", "is_allowed"),
    [
        ("example.com", [], True),
        ("example.com", ["192.0.2.7"], True),
        ("example.com", ["192.0.2.7", "10.1.1.1"], False),
        ("169.254.169.254", [], False),
        ("intranet", [], False),
        ("metadata.cloud.internal", [], False),
    ],
)
def test_what_a_proxy_is_asked_for(name, found, is_allowed):
    proxy = parse_proxy("http://me:p%40ss@proxy.example.com:3128")
    with intercepted([], Network(), proxy, is_secure=False) as world:
        world.names[name] = found
        answer = ask(
            world.connect(Route(1, 80, name)), request("GET /a?b", "Range: bytes=1-", host=name)
        )
    assert answer.status == (200 if is_allowed else 403)
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    sent = [
        (each.path, each.headers["Proxy-Authorization"], each.headers["Range"])
        for each in world.server.seen
    ]
    assert sent == [(f"http://{name}/a?b", login, "bytes=1-")] * is_allowed


LOGIN = base64.b64encode(b"me:the password")
PROXY, PLAIN = parse_proxy("me:the%20password@proxy.example.com"), Route(1, 80, API)


def test_a_proxys_login_reaches_neither_a_server_nor_the_guest():
    with intercepted([], Network(), PROXY, is_secure=False) as world:
        guest = world.connect(PLAIN)
        assert [ask(guest, request()).status for _ in range(2)] == [200, 200]
        assert (world.server.connections, world.server.header("Connection")) == (2, "close")
        assert ask(guest, request("TRACE /")).status == 405
        world.server.script = [b"HTTP/1.1 503 -\r\n\r\nYou sent Basic " + LOGIN]
        page = ask(world.connect(PLAIN), request("GET /raw")).body
        assert (page[:10], LOGIN[:8] in page) == (b"You sent *", False)


def test_removing_a_ca_closes_what_depends_on_it(world):
    assert ask(guest := world.secure(), request("GET /", AUTH)).status == 200
    world.grant([KEY])
    assert ask(guest, request("GET /", AUTH)).status == 200
    world.trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    world.grant([KEY])
    assert rest_of(guest) == b""


def test_removing_a_proxy_closes_what_depends_on_it():
    with intercepted([], Network(), PROXY, is_secure=False) as proxied:
        assert ask(guest := proxied.connect(PLAIN), request()).status == 200
        proxied.rules.replace(Policy(Network()))
        proxied.grant([])
        assert rest_of(guest) == b""


def test_a_proxy_that_uses_tls_must_be_trusted_too():
    for name, seen in (("proxy.example.org", 1), ("proxy.example.net", 0)):
        with intercepted([], Network(), parse_proxy(f"https://me:x@{name}")) as world:
            answer = ask(world.connect(PLAIN), request())
        assert (answer.status, len(world.server.seen)) == (200 if seen else 502, seen)
