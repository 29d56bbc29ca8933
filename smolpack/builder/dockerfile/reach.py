"""Holds the host to a build's network rules while it fetches what ADD names."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from ipaddress import IPv4Address
from urllib.parse import unquote

from smolpack.builder.dockerfile.urls import Location
from smolpack.errors import BuildError, UnsupportedError
from smolpack.limits import MAX_DOWNLOAD
from smolpack.machine.host_values import HostValues
from smolpack.machine.network_link import proxy_of
from smolpack.network.addresses import GATEWAY, format_address
from smolpack.network.host import addresses_of, is_hosts_address
from smolpack.network.policy import Policy
from smolpack.smolfile.settings import Network
from smolpack.support import subnet
from smolpack_registry.client.answers import Site
from smolpack_registry.client.connections import Connections, proxies_for
from smolpack_registry.client.retries import NoConnectionError

LOGIN_HINT = "ADD uses none of the host's logins. Put one in the URL, or fetch it in a RUN step."

_LOOPBACK = "127.0.0.1"


class Reach:
    """Decides where a connection may go, as the packet filter would for a RUN step."""

    def __init__(
        self,
        network: Network | None,
        loopback_ports: Sequence[int],
        look_up: Callable[[str], Sequence[int] | None] = addresses_of,
        is_hosts: Callable[[int], bool] = is_hosts_address,
        values: HostValues = HostValues(),  # noqa: B008
    ) -> None:
        self._policy, self._look_up = Policy(network, loopback_ports, proxy_of(values)), look_up
        self._values = values
        self._is_hosts, self._is_offline = is_hosts, network is None
        self._lists_names = bool(network and (network.allow_hosts or network.allow_host_patterns))

    def addresses(self, host: str, port: int, *, is_proxied: bool = False) -> list[str]:
        """Return the addresses to connect to, or none if a proxy is to be given the name."""
        name = host.lower().removesuffix(".")
        if name in (_LOOPBACK, "localhost", subnet.GATEWAY):
            if reason := self._policy.refusal("tcp", GATEWAY, port):
                hint = None if self._is_offline else f"Pass --allow-loopback {port}."
                raise self._refusal(host, port, reason, hint)
            return [_LOOPBACK]
        if ":" in name:
            raise self._refusal(host, port, "a build has no IPv6")
        try:
            found, is_name = [int(IPv4Address(name))], False
        except ValueError:
            # A refused name is not even looked up, since that too would send data out.
            if reason := self._policy.name_refusal(name, port):
                hint = None if self._is_offline else f"Pass --allow-host {name}."
                raise self._refusal(host, port, reason, hint) from None
            found, is_name = list(self._look_up(name) or ()), True
        if not found:
            if not is_proxied:
                raise NoConnectionError(f"cannot find the address of {host}")
            is_accepted = self._policy.proxy and not self._policy.unresolved_refusal(name)
            if not (self._lists_names or is_accepted):
                reason = "only the proxy can look it up, so its address cannot be checked"
                raise self._refusal(host, port, reason, f"Pass --allow-host {name} to accept that.")
        reasons = {each: self._reason(each, port, is_name=is_name) for each in found}
        allowed = [format_address(each) for each in found if not reasons[each]]
        for address, reason in reasons.items():
            if reason and (is_proxied or not allowed):  # a proxy may choose any of them
                where = f"{host} at {format_address(address)}" if is_name else host
                raise self._refusal(where, port, reason)
        return [] if is_proxied else allowed

    def connections(self, location: Location) -> Connections:
        def choose(site: Site, is_proxied: bool) -> list[str]:
            return self.addresses(site.hostname, site.port, is_proxied=is_proxied)

        def proxies(site: Site) -> dict[str, str]:
            if not ((proxy := self._policy.proxy) and (url := self._values.proxy)):
                return proxies_for(site)
            is_served = proxy.serves(site.hostname, site.port)
            return {site.scheme: url if "://" in url else f"http://{url}"} if is_served else {}

        return Connections(location.site, choose, proxies, self._values.ca)

    def _reason(self, address: int, port: int, *, is_name: bool) -> str | None:
        is_hosts = self._is_hosts(address)
        if is_name:
            return self._policy.resolved_refusal(address, port, is_hosts=is_hosts)
        return self._policy.refusal("tcp", address, port, is_hosts=is_hosts)

    def _refusal(self, host: str, port: int, reason: str, hint: str | None = None) -> BuildError:
        if self._is_offline:
            reason, hint = "the build has no network", "Pass --net."
        return BuildError(
            f"ADD may not connect to {host}, port {port}: {reason}",
            hint or "ADD follows the same network rules as RUN.",
        )


def authorization_of(location: Location) -> str | None:
    """Return the header that sends a URL's own user and password."""
    user, _, password = map(unquote, location.login.partition(":"))
    encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
    return f"Basic {encoded}" if location.login else None


def check_size(size: int, location: Location) -> None:
    if size > MAX_DOWNLOAD:
        raise UnsupportedError(
            f"{location} is larger than {MAX_DOWNLOAD} bytes", "Download it in a RUN step."
        )


def limited(blocks: Iterable[bytes], location: Location) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        check_size(size := size + len(block), location)
        yield block
