"""The rules alone. Nothing here has a socket, so any address may be named."""

import pytest

from smolpack.network.addresses import parse_address
from smolpack.network.policy import Policy, is_private_range
from smolpack.network.proxy import parse_proxy, without_password
from smolpack.smolfile.settings import Network

EVERYTHING = ("0.0.0.0/0",)
PRIVATE = [
    "10.0.0.0",
    "10.255.255.255",
    "172.16.0.1",
    "172.31.255.255",
    "192.168.1.1",
    "100.64.0.1",
]


def allows(address, port=443, protocol="tcp", *, admitted=False, hosts=False, **rules):
    policy = Policy(Network(**rules))
    facts = {"is_admitted": admitted, "is_hosts": hosts}
    return policy.refusal(protocol, parse_address(address), port, **facts) is None


@pytest.mark.parametrize("protocol", ["tcp", "udp", "icmp"])
def test_with_no_list_any_public_address(protocol):
    beside_private = ["9.255.255.255", "11.0.0.0", "172.32.0.0", "100.128.0.0", "192.0.2.7"]
    assert all(allows(address, protocol=protocol) for address in beside_private)
    assert not any(allows(address, protocol=protocol) for address in PRIVATE)


@pytest.mark.parametrize("key", ["allow_hosts", "allow_host_patterns", "allow_cidrs"])
def test_an_empty_list_allows_nothing(key):
    assert not any(
        allows("192.0.2.7", protocol=each, **{key: ()}) for each in ("tcp", "udp", "icmp")
    )
    assert Policy(Network(**{key: ()})).name_refusal("example.com")


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "0.1.2.3", "127.0.0.1", "127.255.0.9", "169.254.169.254", "224.0.0.251"),
        *("240.0.0.1", "255.255.255.255", "10.0.2.0", "10.0.2.2", "10.0.2.3", "10.0.2.255"),
    ],
)
def test_no_rule_opens_these(address):
    listed = (address, "10.0.0.0/8", *EVERYTHING)
    generous = {"allow_cidrs": listed, "allow_private": listed, "allow_udp": listed}
    for rules in ({}, generous, {"allow_hosts": (address,)}):
        for protocol in ("tcp", "udp", "icmp"):
            assert not allows(address, protocol=protocol, admitted=True, **rules)
        assert Policy(Network(**rules)).address_refusal(parse_address(address))


def test_no_rule_opens_the_hosts_own_address():
    assert not allows("192.0.2.7", hosts=True, admitted=True, allow_cidrs=("192.0.2.7",))
    assert not allows("192.168.1.1", hosts=True, allow_private=("192.168.0.0/16",))


def test_denial_comes_first():
    denied = {"deny_cidrs": ("192.0.2.0/25", "10.1.0.0/16")}
    assert not allows("192.0.2.7", **denied)
    assert allows("192.0.2.128", **denied)
    assert not allows("192.0.2.7", admitted=True, allow_cidrs=("192.0.2.7",), **denied)
    assert not allows("192.0.2.7", 123, "udp", allow_cidrs=(), allow_udp=EVERYTHING, **denied)
    assert not allows("10.1.0.1", allow_private=("10.0.0.0/8",), **denied)


def test_private_addresses_have_to_be_listed():
    assert allows("10.1.0.1", allow_private=("10.1.0.0/16",))
    assert allows("10.1.0.1", allow_private=("10.1.0.0/16",), allow_hosts=())
    assert allows("10.1.0.1", allow_cidrs=("10.1.0.9/16",))
    assert not allows("10.2.0.1", allow_private=("10.1.0.0/16",))
    assert not allows("10.1.0.1", admitted=True, allow_cidrs=("0.0.0.0/0", "10.0.0.0/7"))
    assert allows("10.1.0.1", allow_private=EVERYTHING, allow_cidrs=())
    assert not allows("192.0.2.7", allow_private=EVERYTHING, allow_cidrs=())
    assert not allows("10.1.0.1", allow_hosts=("10.1.0.1",))
    assert not allows("10.1.0.1", 123, "udp", allow_cidrs=(), allow_udp=("10.1.0.1",))
    listed = {"allow_private": ("10.0.0.0/8",), "allow_cidrs": ("10.0.0.0/8",)}
    assert not allows("10.1.0.1", block_private=True, **listed)


def test_which_ranges_are_private():
    assert all(map(is_private_range, ["10.0.0.0/8", "192.168.1.1", "100.127.0.0/16"]))
    assert not any(map(is_private_range, ["0.0.0.0/0", "10.0.0.0/7", "192.0.2.0/24", "fd00::/8"]))


def test_names():
    policy = Policy(
        Network(allow_hosts=("Example.com.",), allow_host_patterns=("example.org", "*.example.net"))
    )
    allowed = ["example.com", "a.b.example.com", "example.org", "a.example.net", "a.b.example.net"]
    refused = ["notexample.com", "example.com.test", "com", "a.example.org", "example.net"]
    assert [name for name in allowed + refused if policy.name_refusal(name)] == refused
    assert Policy(Network()).name_refusal("anything.test") is None
    assert Policy(Network(allow_cidrs=EVERYTHING)).name_refusal("anything.test")


def test_a_name_opens_only_the_addresses_that_it_admitted():
    assert allows("192.0.2.7", admitted=True, allow_hosts=("example.com",))
    assert not allows("192.0.2.7", allow_hosts=("example.com",))
    assert allows("192.0.2.7", allow_hosts=("192.0.2.7",))


def test_under_a_list_udp_needs_a_rule_of_its_own():
    rules = {
        "allow_cidrs": EVERYTHING,
        "allow_udp": ("192.0.2.0/24:5000-5002", "198.51.100.1:123", "203.0.113.1", "2001:db8::1"),
    }
    ports = [123, 4999, 5000, 5002, 5003]
    assert {
        address: [port for port in ports if allows(address, port, "udp", admitted=True, **rules)]
        for address in ("192.0.2.7", "198.51.100.1", "203.0.113.1", "203.0.113.2")
    } == {"192.0.2.7": [5000, 5002], "198.51.100.1": [123], "203.0.113.1": ports, "203.0.113.2": []}
    assert not allows("192.0.2.7", 5000, allow_cidrs=(), allow_udp=EVERYTHING)


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
@pytest.mark.parametrize("port", [53, 853])
def test_other_dns_servers_are_refused_beside_a_list_of_names(protocol, port):
    rules = {"allow_cidrs": EVERYTHING, "allow_udp": EVERYTHING}
    assert allows("192.0.2.7", port, protocol, **rules)
    assert not allows("192.0.2.7", port, protocol, admitted=True, allow_hosts=("a.test",), **rules)


def test_with_no_network_only_loopback_ports_are_open():
    policy, gateway = Policy(None, [5432]), parse_address("10.0.2.2")
    assert policy.refusal("tcp", gateway, 5432) is None
    assert policy.refusal("tcp", gateway, 5433)
    assert policy.refusal("udp", gateway, 5432)
    for address in ("127.0.0.1", "10.0.2.3", "192.0.2.7"):
        assert policy.refusal("tcp", parse_address(address), 5432, is_admitted=True)
    assert policy.name_refusal("example.com")


def test_a_rule_with_a_port_allows_only_that_port():
    rules = Network(
        allow_hosts=("Example.com.:443", "192.0.2.7:22"), allow_host_patterns=("*.example.org:53",)
    )
    policy = Policy(rules)
    asked = [
        ("a.example.com", 443),
        ("example.com", None),
        ("example.com", 80),
        ("a.example.org", 53),
    ]
    assert [policy.name_refusal(*each) is None for each in asked] == [True, True, False, False]
    assert [allows("192.0.2.7", port, allow_hosts=rules.allow_hosts) for port in (22, 23)] == [
        True,
        False,
    ]


def test_the_proxy_itself_is_out_of_reach():
    proxy = parse_proxy("proxy.example.com:3128")._replace(addresses=(parse_address("10.1.1.1"),))
    policy = Policy(Network(allow_hosts=("example.com",), allow_cidrs=("10.0.0.0/8",)), (), proxy)
    for port in (3128, 443):
        refusals = (
            policy.name_refusal("proxy.example.com", port),
            policy.refusal("tcp", proxy.addresses[0], port),
        )
        assert list(map(bool, refusals)) == [port == 3128] * 2


def test_a_ban_on_addresses_needs_a_name_that_the_host_can_look_up_or_a_list():
    banned = {"deny_cidrs": ("192.0.2.0/24",)}
    networks = Network(), Network(**banned), Network(allow_hosts=("example.com",), **banned)
    assert [bool(Policy(each).unresolved_refusal("example.com")) for each in networks] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "served"),
    [
        ("Example.com", "a.example.com", "notexample.com"),
        ("a, .example.com", "example.com", "example.org"),
        ("*.example.com", "a.b.example.com", "com"),
        ("::1,192.0.2.0/24", "192.0.2.7", "192.0.3.7"),
        ("2.7 192.0.2.8", "192.0.2.8", "192.0.2.7"),
        ("a:443,b:80,.", "a", "b"),
        ("*", "192.0.2.7", None),
    ],
)
def test_no_proxy(no_proxy, exempt, served):
    proxy = parse_proxy("proxy.test", no_proxy)
    assert not proxy.serves(exempt, 443)
    assert served is None or proxy.serves(served, 443)


@pytest.mark.parametrize(
    "url", ["socks5://a:pw@b", "http://a:pw/x@b", "http://a:pw@b:0", "http://a:pw@", "a:pw@b/c"]
)
def test_a_bad_proxy_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="a proxy is given as") as caught:
        parse_proxy(url)
    assert "pw" not in str(caught.value)


def test_a_proxys_password_is_masked():
    masked = list(
        map(without_password, ["http://me:p@ss@b:1", "me:pass@b", "http://b:1", "http://token@b"])
    )
    assert masked == ["http://me:[secret]@b:1", "me:[secret]@b", "http://b:1", "http://[secret]@b"]
