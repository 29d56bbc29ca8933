"""A company's HTTP proxy: its URL, and the hosts that NO_PROXY exempts. This module does no I/O."""

import base64
import re
from contextlib import suppress
from ipaddress import IPv4Address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from smolpack.smolfile.syntax import is_host_name

_PORTS = {"http": 80, "https": 443}


class Proxy(NamedTuple):
    host: str
    port: int
    uses_tls: bool = False
    authorization: bytes | None = None
    exempt: tuple[str, ...] = ()  # the entries of NO_PROXY
    addresses: tuple[int, ...] = ()  # its own, once they have been looked up

    def serves(self, host: str, port: int | None = None) -> bool:
        """Return whether it is used for a name or an address. With no port, any port counts."""
        return not any(_exempts(entry, host.lower(), port) for entry in self.exempt)

    def __repr__(self) -> str:
        return f"<Proxy {self.host}:{self.port}>"  # never the password


def parse_proxy(url: str, no_proxy: str = "") -> Proxy:
    """Parse a proxy's URL, or raise a ValueError that does not quote it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port
        is_bare = parts.path in ("", "/") and not (parts.query or parts.fragment)
        is_valid = is_bare and url.isprintable() and is_host_name(host)
    except ValueError:
        is_valid = False
    if not is_valid or parts.scheme not in _PORTS or port == 0:
        raise ValueError(
            "a proxy is given as http[s]://[USER:PASSWORD@]HOST[:PORT]; "
            "in a password, write /, ? and # as %2F, %3F and %23"
        )
    login = b":".join(unquote_to_bytes(each or "") for each in (parts.username, parts.password))
    return Proxy(
        host.removesuffix("."),
        port or _PORTS[parts.scheme],
        parts.scheme == "https",
        b"Basic " + base64.b64encode(login) if login != b":" else None,
        tuple(no_proxy.lower().replace(",", " ").split()),
    )


def without_password(url: str) -> str:
    return re.sub(r"\A((?:.*?://)?+(?:[^:@]*:)?).*@", r"\1[secret]@", url)


def _exempts(entry: str, host: str, port: int | None) -> bool:
    """As in curl and Go, a name covers its subdomains, and a range only matches an address."""
    entry, _, only_port = entry.partition(":")
    if only_port not in ("", str(port)):
        return False
    with suppress(ValueError):
        address = IPv4Address(host)
        with suppress(ValueError):
            return address in ip_network(entry, strict=False)
        return entry == "*"
    domain = entry.removeprefix("*").strip(".")
    return entry == "*" or (bool(domain) and f".{host}".endswith(f".{domain}"))
