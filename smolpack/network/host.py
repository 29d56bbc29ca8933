"""Query the host's network: its own addresses, its free ports and its DNS resolver."""

import errno
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from smolpack.errors import LaunchError, UsageError
from smolpack.limits import MAX_LOOK_UPS, MAX_PORTS
from smolpack.network import dns
from smolpack.network.addresses import format_address, parse_address
from smolpack.smolfile.syntax import PortMapping

_NOT_OURS = (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL)
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)


def is_hosts_address(address: int) -> bool:
    """Return whether the host owns an address. No packet is sent.

    The kernel is asked every time, since addresses can change.
    """
    text = format_address(address)
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.bind((text, 0))
            # A host may allow binding to any address, but it routes only from its own.
            probe.connect(probe.getsockname())
    except OSError as error:
        return error.errno not in _NOT_OURS  # if in doubt, block the address
    return True


def check_ports_are_free(mappings: Sequence[PortMapping]) -> list[PortMapping]:
    """Raise if a host port cannot be published, with a clearer message than QEMU would give.

    Return the mappings, with a free port in place of each 0.
    """
    if sum(len(mapping.host) for mapping in mappings) > MAX_PORTS:
        raise UsageError(f"a machine can publish at most {MAX_PORTS} ports")
    chosen = {}
    with ExitStack() as held:  # so that no free port is chosen twice
        for at, mapping in enumerate(mappings):
            for port in mapping.host:
                trial = held.enter_context(bind(mapping.address, port, mapping.protocol))
                if port:
                    trial.close()
                else:
                    port = trial.getsockname()[1]
                    chosen[at] = mapping._replace(host=range(port, port + 1))
    return [chosen.get(at, mapping) for at, mapping in enumerate(mappings)]


def bind(address: str, port: int, protocol: str) -> socket.socket:
    """Return a socket that is bound to a port of the host's, or raise a LaunchError."""
    is_tcp = protocol == "tcp"
    bound = socket.socket(socket.AF_INET, socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM)
    try:
        # Match QEMU, so that closed connections from the last run do not block the port.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, is_tcp)
        bound.bind((address, port))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRNOTAVAIL:
            raise LaunchError(
                f"cannot publish port {port}/{protocol}: this host has no address {address}",
                "Give one of its own addresses, or 0.0.0.0 for all of them.",
            ) from None
        is_taken = error.errno == errno.EADDRINUSE
        raise LaunchError(
            f"cannot publish port {port}/{protocol}: "
            + ("it is already in use" if is_taken else str(error.strerror).lower()),
            "Choose another host port, or 0 for any free one.",
        ) from None
    return bound


class Resolver:
    def __init__(self) -> None:
        self._places = threading.BoundedSemaphore(MAX_LOOK_UPS)

    def look_up(self, name: str, kind: int, done: Callable[[dns.Found | None], None]) -> bool:
        """Look up a name's records of one type, and call `done` from another thread.

        When too many lookups are running, return False and drop the request. A guest retries.
        """
        if not self._places.acquire(blocking=False):
            return False
        try:
            threading.Thread(target=self._run, args=(name, kind, done), daemon=True).start()
        except RuntimeError:
            self._places.release()
            return False
        return True

    def _run(self, name: str, kind: int, done: Callable[[dns.Found | None], None]) -> None:
        try:
            if kind == dns.ADDRESS:
                done(addresses_of(name))
            else:
                from smolpack.network.records import records_of  # slow to import

                done(records_of(name, kind))
        finally:
            self._places.release()


def addresses_of(name: str) -> list[int] | None:
    """Look up a name's IPv4 addresses. None means that the lookup itself failed."""
    try:
        entries = socket.getaddrinfo(name.encode(), None, socket.AF_INET, socket.SOCK_STREAM)
    except OSError as error:
        return [] if error.errno in _NO_SUCH_NAME else None
    return list(dict.fromkeys(parse_address(str(entry[4][0])) for entry in entries))
