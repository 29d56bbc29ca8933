"""The public types for a machine's ports."""

import threading
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec

from smolpack.api.arguments import parsed
from smolpack.errors import Error, NotFoundError, UsageError
from smolpack.guest.sockets import Spawn
from smolpack.smolfile.syntax import PortMapping, parse_ports
from smolpack.support import report


class Port(msgspec.Struct, frozen=True):
    """A port of the host's that leads to one of the guest's.

    Attributes:
        address: The host's address that it listens on.
        host: The port's number on the host.
        guest: The port's number in the guest.
        protocol: Whether it is for TCP or UDP.
    """

    address: str
    host: int
    guest: int
    protocol: Literal["tcp", "udp"] = "tcp"


def ports_of(mappings: Iterable[PortMapping]) -> list[Port]:
    return [
        Port(each.address, host, guest, "udp" if each.protocol == "udp" else "tcp")
        for each in mappings
        for host, guest in zip(each.host, each.guest, strict=True)
    ]


class Forwarding:
    """Ports that this process forwards to a machine. Leaving a `with` block closes them.

    Get one from `Machine.forward`.
    """

    def __init__(self, mappings: Sequence[PortMapping], spawn: Spawn) -> None:
        from smolpack.machine.ports import forward  # slow to import

        self._reporter, self._is_over = report.current(), threading.Event()
        self._failure: Error | None = None
        self._bridge, self._mappings = forward(mappings, spawn, self._note)

    @property
    def ports(self) -> list[Port]:
        """The ports, with the free port that was chosen for each 0."""
        return ports_of(self._mappings)

    def wait(self) -> None:
        """Wait until another thread calls `close`.

        Raises:
            NotFoundError: A connection found that the machine has been removed.
        """
        self._is_over.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Stop listening, and end the open connections."""
        self._bridge.close()
        self._is_over.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note(self, error: Error) -> None:
        if isinstance(error, NotFoundError):
            self._failure = error
            self._is_over.set()
        else:
            self._reporter.note(error.message)


def forwardable(ports: Sequence[str]) -> Sequence[PortMapping]:
    from smolpack.network.host import check_ports_are_free

    mappings = parsed(parse_ports, ports)
    if not mappings:
        raise UsageError("there is no port to forward", "Give each as [ADDRESS:]HOST:GUEST.")
    if any(each.protocol != "tcp" for each in mappings):
        raise UsageError("only TCP can be forwarded", "Publish a UDP port with -p.")
    check_ports_are_free(mappings)
    return mappings
