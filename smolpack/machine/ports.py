"""A running machine's published ports, and ports that are forwarded without its network."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from smolpack.errors import Error, LaunchError
from smolpack.guest import sockets
from smolpack.launcher.vm import Vm
from smolpack.machine.bridge import Bridge
from smolpack.network.host import bind, check_ports_are_free
from smolpack.smolfile.syntax import PortMapping, format_ports, parse_ports
from smolpack.support import report, subnet

if TYPE_CHECKING:
    from smolpack.machine.network_link import Link


def forward(
    mappings: Iterable[PortMapping], spawn: sockets.Spawn, on_failure: Callable[[Error], None]
) -> tuple[Bridge, list[PortMapping]]:
    """Listen on TCP ports of the host's. Also return the mappings, with each 0 replaced."""
    listeners, opened = {}, []
    with ExitStack() as stack:
        for mapping in mappings:
            for host, guest in zip(mapping.host, mapping.guest, strict=True):
                listener = stack.enter_context(bind(mapping.address, host, "tcp"))
                listener.listen()  # until then, the same port can be bound again
                listeners[listener] = partial(_connect, spawn, guest)
            last = listener.getsockname()[1]
            opened.append(mapping._replace(host=range(last + 1 - len(mapping.host), last + 1)))
        bridge = Bridge(listeners, lambda _, error: on_failure(error))
        stack.pop_all()
    return bridge, opened


def _connect(spawn: sockets.Spawn, port: int) -> sockets.Connection:
    try:
        return sockets.connect(spawn, ("localhost", port), user="0")
    except sockets.SocketError:
        with suppress(sockets.SocketError):
            return sockets.connect(spawn, (subnet.GUEST, port), user="0")
        raise


class Ports:
    """QEMU serves the ports of a machine that has a network device, and bridges serve the rest."""

    def __init__(self, granted: Sequence[str], link: "Link | None") -> None:
        self._link = link
        self._open = dict(zip(granted, _choose(granted), strict=True))
        self._bridges: dict[str, Bridge] = {}
        self._tell_link()

    @property
    def published(self) -> tuple[str, ...]:
        return tuple(map(format_ports, self._open.values()))

    def was_used(self) -> bool:
        return any([each.was_used() for each in list(self._bridges.values())])  # noqa: C419

    def change(
        self, granted: Sequence[str], vm: Vm, spawn: sockets.Spawn, log: Callable[[str], None]
    ) -> None:
        """Open and close ports. If one cannot be opened, raise after the others have been."""
        for text in [each for each in self._open if each not in granted]:
            mapping = self._open.pop(text)
            if bridge := self._bridges.pop(text, None):
                bridge.close()
            else:
                vm.close_ports(mapping)
        failure = None
        for text in granted:
            try:
                if text not in self._open:
                    self._add(text, vm, spawn, log)
            except LaunchError as error:
                failure = failure or error
        self._tell_link()
        if failure:
            raise failure

    def close(self) -> None:
        for each in self._bridges.values():
            each.close()

    def _add(self, text: str, vm: Vm, spawn: sockets.Spawn, log: Callable[[str], None]) -> None:
        if self._link:
            (mapping,) = _choose([text])
            vm.open_ports(mapping)
            self._open[text] = mapping
        elif parse_ports(text).protocol == "tcp":
            self._bridges[text], (self._open[text],) = forward(
                _choose([text]), spawn, lambda error: log(f"refused {text}: {error.message}")
            )

    def _tell_link(self) -> None:
        if self._link:
            self._link.publish(list(self._open.values()))


def _choose(granted: Sequence[str]) -> list[PortMapping]:
    asked = list(map(parse_ports, granted))
    chosen = check_ports_are_free(asked)
    for before, each in zip(asked, chosen, strict=True):
        if before != each:
            report.note(f"port {each.guest[0]} is published at {each.address}:{each.host[0]}")
    return chosen
