"""Joins a machine's network device to the packet filter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from smolpack.launcher.nic import Nic
from smolpack.smolfile.settings import Network
from smolpack.smolfile.syntax import PortMapping


class Link:
    def __init__(
        self,
        network: Network | None,
        loopback_ports: Sequence[int],
        ports: Sequence[PortMapping],
        on_refusal: Callable[[str], None],
    ) -> None:
        self.traffic = 0

    @contextmanager
    def plug(self) -> Iterator[Nic]:
        yield Nic()

    def update(self, network: Network | None, loopback_ports: Sequence[int]) -> None:
        pass

    def close(self) -> None:
        pass
