"""Apply a policy using live state: resolved addresses and the host's own addresses."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from smolpack.limits import MAX_STEP_HOSTS
from smolpack.network import dns
from smolpack.network.addresses import GATEWAY, RESOLVER, STAND_INS, format_address
from smolpack.network.admissions import Admissions
from smolpack.network.policy import HTTPS, NO_RULE, Policy, Protocol
from smolpack.network.refusals import RefusalLog

Done = Callable[[dns.Found | None], None]
LookUp = Callable[[str, int, Done], None]  # takes a name and a record type, and returns at once


class Route(NamedTuple):
    """What the filter knows about a TCP connection that the interceptor is to handle."""

    address: int
    port: int
    name: str | None = None  # set if the address only stands for this name
    may_be_bound: bool = False  # it may be for a host that has a credential
    checks_name: bool = False  # the client must ask for an allowed name
    may_be_opaque: bool = False  # the check lets other protocols than TLS pass
    refusal: str | None = None  # applies unless it turns out to be for a bound host

    @property
    def host(self) -> str:
        return self.name or format_address(self.address)


class Rules:
    def __init__(self, policy: Policy, is_hosts: Callable[[int], bool], log: RefusalLog) -> None:
        self.policy, self.is_hosts, self._log = policy, is_hosts, log
        self.is_resumed = False  # the guest's programs may know addresses from an earlier run
        self._admissions, self._stand_ins = Admissions(), Admissions()
        self.reached: dict[str, None] = {}  # in order, with one more than a step can record

    def replace(self, policy: Policy) -> None:
        self.policy = policy
        for each in (self._admissions, self._stand_ins):
            each.withdraw(policy.name_refusal)
        self._log.forget()

    def refusal(self, protocol: Protocol, address: int, port: int) -> str | None:
        policy = self.policy
        for name in self._stand_ins.names_of(address):
            if protocol != "tcp":
                return "only TCP can go through the proxy"
            return policy.name_refusal(name, port)
        names = self._admissions.names_of(address)
        is_admitted = any(policy.allows_port(name, port) for name in names)
        return policy.refusal(
            protocol, address, port, is_hosts=self.is_hosts(address), is_admitted=is_admitted
        )

    def route(self, address: int, port: int) -> Route | str | None:
        """Return a TCP connection's route, the reason to refuse it, or None to let it pass."""
        policy = self.policy
        if (address, port) == (RESOLVER, dns.PORT) and policy.has_outbound:
            return Route(address, port)
        refusal = self.refusal("tcp", address, port)
        name = next(iter(self._stand_ins.names_of(address)), None)
        if address == GATEWAY or not (policy.intercepts or name):
            return refusal
        names = [name] if name else self._admissions.names_of(address)
        is_forgotten = self.is_resumed and not names and refusal in (None, NO_RULE)
        may_be_bound = port == HTTPS and policy.binds(None if is_forgotten else names)
        if refusal:
            is_open = may_be_bound and is_forgotten
            return Route(address, port, None, True, refusal=refusal) if is_open else refusal
        checks_name = policy.checks_name(None if name else address, port)
        is_proxied = policy.is_proxied(names or [format_address(address)], port)
        if not (name or may_be_bound or checks_name or is_proxied):
            return None
        may_be_opaque = checks_name and any(policy.names_port(each, port) for each in names)
        return Route(address, port, name, may_be_bound, checks_name, may_be_opaque)

    def allows(self, protocol: Protocol, address: int, port: int) -> bool:
        """Return whether a destination is allowed, and log the reason if it is not."""
        if reason := self.refusal(protocol, address, port):
            self.log_destination(protocol, address, port, reason)
        return reason is None

    def resolve(self, query: dns.Query, look_up: LookUp, reply: Callable[[bytes], None]) -> bool:
        """Answer a query, now or once it has been looked up. Return whether it counts as work."""
        if not self._allows_name(query.name):
            # Avoid REFUSED, which musl ignores until it times out.
            reply(dns.encode_answer(query, dns.NO_SUCH_NAME))
            return False
        # These two offer other addresses, QUIC and ways to hide the server's name.
        is_bypass = self.policy.intercepts and query.type in dns.SERVICE_BINDINGS
        if is_bypass or not query.can_be_answered:
            reply(dns.encode_answer(query, dns.NO_ERROR))
            return False
        name, proxy = query.name.lower(), self.policy.proxy
        if query.type == dns.ADDRESS and proxy and proxy.serves(name):
            reply(dns.encode_answer(query, dns.NO_ERROR, [self._stand_in(name)]))
        else:
            look_up(query.name, query.type, lambda found: reply(self._answer(query, found)))
        return True

    def note_reached(self, address: int) -> None:
        """Note an allowed destination, by the name that was last looked up for it."""
        if address != RESOLVER and len(self.reached) <= MAX_STEP_HOSTS:
            names = [*self._admissions.names_of(address), *self._stand_ins.names_of(address)]
            self.reached[names[-1] if names else format_address(address)] = None

    def log(self, subject: str, reason: str) -> None:
        self._log.add(f"refused {subject}: {reason}")

    def log_destination(self, protocol: Protocol, address: int, port: int, reason: str) -> None:
        host = next(iter(self._stand_ins.names_of(address)), None) or format_address(address)
        self.log(f"{protocol} {host}" + ("" if protocol == "icmp" else f":{port}"), reason)

    def _allows_name(self, name: str) -> bool:
        if reason := self.policy.name_refusal(name):
            self.log(f"dns {name}", reason)
        return reason is None

    def _answer(self, query: dns.Query, found: dns.Found | None) -> bytes:
        """Build a DNS answer and allow its addresses. `found` is None if the lookup failed."""
        # Check the name again, since the rules may have changed during the lookup.
        if not self._allows_name(query.name):
            return dns.encode_answer(query, dns.NO_SUCH_NAME)
        if found is None:
            return dns.encode_answer(query, dns.SERVER_FAILURE)
        if isinstance(found, dns.Records):
            return dns.encode_records(query, found)
        usable = self._admit(query.name, found)
        return dns.encode_answer(query, dns.NO_ERROR if usable else dns.NO_SUCH_NAME, usable)

    def _admit(self, name: str, found: Sequence[int]) -> list[int]:
        usable: list[int] = []
        for address in found:
            if reason := self.policy.address_refusal(address, is_hosts=self.is_hosts(address)):
                self.log(f"dns {name} at {format_address(address)}", reason)
            elif len(usable) < dns.MAX_ADDRESSES:
                usable.append(address)
                self._admissions.add(name.lower(), address)
        return usable

    def _stand_in(self, name: str) -> int:
        """Return an address that stands for a name, since only the proxy may know the real ones.

        It comes from a hash, so that an address from an earlier run rarely means another name.
        """
        # Some programs take an address that ends in 0 or 255 for a broadcast.
        attempt = zlib.crc32(name.encode())
        while True:
            address = STAND_INS.first + attempt % (STAND_INS.last - STAND_INS.first)
            if address & 0xFF not in (0, 0xFF) and {*self._stand_ins.names_of(address)} <= {name}:
                self._stand_ins.add(name, address)
                return address
            attempt += 1
