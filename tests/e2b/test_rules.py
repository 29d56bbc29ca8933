"""A client's network rules, on the pure policy."""

from contextlib import suppress

from hypothesis import given, settings, strategies as st

from smolpack.e2b.network import Rules, ceiling_of, network_for
from smolpack.e2b.wire import Refusal
from smolpack.machine.choices import Flags
from smolpack.network.addresses import parse_address
from smolpack.network.policy import Policy

NAMES = ["example.com", "a.example.com", "b.a.example.com", "badexample.com", "example.org"]
HOSTS = [*NAMES, "*.example.com", "*.a.example.com", "*.com", "EXAMPLE.com."]
RANGES = [
    "0.0.0.0/0",
    "8.0.0.0/5",
    "8.8.8.0/24",
    "8.8.8.8",
    "10.0.0.0/8",
    "10.1.0.0/16",
    "10.1.1.1",
]
ADDRESSES = list(map(parse_address, ["8.8.8.8", "8.8.8.9", "9.9.9.9", "10.1.1.1", "10.2.2.2"]))


def some(values):
    return st.lists(st.sampled_from(values), max_size=3)


def allowed(network):
    policy, ports = Policy(network), (53, 80, 443)
    names = {
        (each, port) for each in NAMES for port in ports if not policy.name_refusal(each, port)
    }
    return names | {
        (protocol, address, port)
        for protocol in ("tcp", "udp")
        for address in ADDRESSES
        for port in ports
        if not policy.refusal(protocol, address, port)
    }


@settings(max_examples=1500)
@given(
    st.tuples(some([*HOSTS, "example.com:443"]), some(RANGES), st.sampled_from([None, True])),
    st.builds(Rules, some(HOSTS + RANGES), some(RANGES), st.sampled_from([None, False])),
)
def test_no_rules_allow_more_than_the_ceiling(owners, rules):
    ceiling = ceiling_of(Flags(allow_hosts=owners[0], allow_cidrs=owners[1], net=owners[2]))
    with suppress(Refusal):
        assert allowed(network_for(rules, ceiling)) <= allowed(ceiling)


def test_an_allowed_range_beats_a_denied_one():
    policy = Policy(network_for(Rules(["8.8.8.8"], ["8.8.8.0/24"]), ceiling_of(Flags(net=True))))
    assert [not policy.refusal("tcp", each, 443) for each in ADDRESSES[:3]] == [True, False, True]
