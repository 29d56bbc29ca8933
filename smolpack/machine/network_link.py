"""Connects a machine to the network, with a packet filter for each QEMU that it starts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from smolpack.errors import Error
from smolpack.launcher.vm_config import Nic
from smolpack.library.library import Library
from smolpack.machine.host_values import HostValues, current_value
from smolpack.machine.setup import Grants
from smolpack.network import dns
from smolpack.network.host import addresses_of, is_hosts_address
from smolpack.network.policy import Policy
from smolpack.network.refusals import RefusalLog, RefusedError
from smolpack.network.relay import Relay
from smolpack.network.rules import Route, Rules
from smolpack.smolfile.credentials import Credential
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import PortMapping
from smolpack.support.processes import wide_pair

if TYPE_CHECKING:
    import ssl

    from smolpack.network.interceptor.authority import Authority
    from smolpack.network.interceptor.server import Interceptor
    from smolpack.network.proxy import Proxy

Log = Callable[[str], None]

_UNAVAILABLE = 502


def proxy_of(values: HostValues) -> "Proxy | None":
    if not values.proxy:
        return None
    from smolpack.network.proxy import parse_proxy  # few machines have one

    proxy = parse_proxy(values.proxy, values.no_proxy)
    return proxy._replace(addresses=tuple(addresses_of(proxy.host) or ()))


class Link:
    """A machine's network rules, its packet filters, and its interceptor once it needs one.

    The guest can reach nothing until `update` is called. The two logs are called from other
    threads, and block all frames until they return.
    """

    def __init__(self, library: Library, on_refusal: Log, on_use: Log) -> None:
        self._library, self._on_use = library, _ignoring_errors(on_use)
        log = RefusalLog(_ignoring_errors(on_refusal))
        self.rules = Rules(Policy(None), is_hosts_address, log)
        self.authority: Authority | None = None
        # A host stays here after its credential is revoked, because it may still repeat the value.
        self.bound_hosts: frozenset[str] = frozenset()
        self._grants, self._values = Grants(), HostValues()
        self._ports: tuple[PortMapping, ...] = ()
        self._lock = threading.RLock()
        self._relays: list[Relay] = []
        self._interceptor: Interceptor | None = None

    @property
    def traffic(self) -> int:
        """Return a counter that grows whenever a payload passes in either direction."""
        return sum(relay.gate.traffic for relay in self._relays)

    @property
    def has_inbound_connection(self) -> bool:
        with self._lock:
            return any(
                each.is_running and each.gate.connections.has_inbound for each in self._relays
            )

    @contextmanager
    def plug(self) -> Iterator[Nic]:
        """Yield a NIC for one QEMU, which must be started inside the block.

        The NIC's filter runs until that QEMU exits, or until `close` is called.
        """
        with ExitStack() as handed_over:
            with ExitStack() as on_failure:
                ours, theirs = [], []
                for _ in range(2):
                    our_end, their_end = wide_pair()
                    ours.append(on_failure.enter_context(our_end))
                    theirs.append(handed_over.enter_context(their_end).fileno())
                with self._lock:
                    self._relays.append(
                        Relay(ours[0], ours[1], self.rules, self._listen, self._lock)
                    )
                    self._relays[-1].gate.publish(self._ports)
                on_failure.pop_all()
            yield Nic(tuple(theirs), self._ports)

    def publish(self, ports: Sequence[PortMapping]) -> None:
        """Tell the filters which ports QEMU listens on, and close connections to the others."""
        self._ports = tuple(ports)
        for relay in self._relays:
            with relay.changing() as gate:
                gate.publish(ports)

    def update(self, network: Network | None, grants: Grants, values: HostValues) -> None:
        """Replace the rules, and close connections that they no longer allow. Thread-safe."""
        hosts = self.bound_hosts.union(*(each.hosts for each in grants.credentials))
        proxy = proxy_of(values) if grants.proxy else None
        policy = Policy(network, grants.loopback_ports, proxy, hosts)
        with self._lock:
            self._grants, self._values, self.bound_hosts = grants, values, hosts
            self.rules.replace(policy)
            for relay in self._relays:
                with relay.changing() as gate:
                    gate.apply_rules()
            interceptor = self._interceptor
        if interceptor:
            interceptor.update(grants.credentials, self._read).wait()

    def take_reached(self) -> list[str]:
        """Return the hosts that the guest has connected to since the last call."""
        with self._lock:
            reached, self.rules.reached = self.rules.reached, {}
        return list(reached)

    def close(self) -> None:
        for relay in self._relays:
            relay.close()
        if self._interceptor:
            self._interceptor.close()

    def _listen(self) -> int:
        if self._interceptor is None:
            # These are slow to import.
            from smolpack.network.interceptor.server import Interceptor
            from smolpack.network.interceptor.sessions import Services

            self._interceptor = Interceptor(
                Services(
                    self.rules,
                    self._claim,
                    self._resolve,
                    self._server_context,
                    self._client_context,
                    self._log_refusal,
                    self._on_use,
                )
            )
            self._interceptor.update(self._grants.credentials, self._read)
        return self._interceptor.port

    def _claim(self, token: bytes) -> Route | None:
        with self._lock:
            routes = (each.gate.diversions.claim(token) for each in self._relays)
            return next(filter(None, routes), None)

    def _resolve(self, query: dns.Query, reply: Callable[[bytes], None]) -> None:
        with self._lock:
            self.rules.resolve(query, self._relays[-1].look_up, reply)

    def _log_refusal(self, subject: str, reason: str) -> None:
        with self._lock:
            self.rules.log(subject, reason)

    def _read(self, credential: Credential) -> bytes:
        try:
            volumes = self._grants.volumes
            return current_value(self._library, credential, volumes, self._values).encode()
        except (Error, OSError) as error:
            # The guest is not told the host's paths.
            cause = error.message if isinstance(error, Error) else str(error.strerror)
            self._log_refusal(f"the credential {credential.name}", cause)
            reason = f"the host cannot read the credential {credential.name}"
            raise RefusedError(reason, _UNAVAILABLE) from None

    def _server_context(self, host: str) -> "ssl.SSLContext":
        if self.authority is None:
            raise RefusedError("the machine is still starting")
        return self.authority.context_for(host)

    def _client_context(self) -> "ssl.SSLContext":
        return _trusting(self._values.roots, self._values.ca if self._grants.ca else "")


@lru_cache(4)
def _trusting(roots: tuple[str, ...], ca: str) -> "ssl.SSLContext":
    from smolpack_registry.client.certificates import trusting  # slow to import
    from smolpack_registry.errors import StoreError

    try:
        context = trusting(roots, ca)
    except StoreError:
        raise RefusedError("the host cannot read its CA certificates", _UNAVAILABLE) from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _ignoring_errors(log: Log) -> Log:
    def write(line: str) -> None:
        with suppress(OSError):  # a full disk is no reason to lose the network
            log(line)

    return write
