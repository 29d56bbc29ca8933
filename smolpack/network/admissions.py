"""Track the addresses that allowed host names have resolved to."""

from collections import OrderedDict
from collections.abc import Callable, Collection

from smolpack.limits import MAX_ADMISSIONS


class Admissions:
    """Resolved addresses. They outlive the DNS TTL, because programs cache addresses for longer."""

    def __init__(self) -> None:
        self._oldest_first: OrderedDict[tuple[str, int], None] = OrderedDict()
        self._names: dict[int, dict[str, None]] = {}  # the last to be added comes last

    def names_of(self, address: int) -> Collection[str]:
        return self._names.get(address, ())

    def add(self, name: str, address: int) -> None:
        self._oldest_first[name, address] = None
        self._oldest_first.move_to_end((name, address))
        names = self._names.setdefault(address, {})
        names[name] = names.pop(name, None)
        if len(self._oldest_first) > MAX_ADMISSIONS:
            self._remove(*next(iter(self._oldest_first)))

    def withdraw(self, is_withdrawn: Callable[[str], object]) -> None:
        for name, address in list(self._oldest_first):
            if is_withdrawn(name):
                self._remove(name, address)

    def _remove(self, name: str, address: int) -> None:
        del self._oldest_first[name, address]
        del self._names[address][name]
        if not self._names[address]:
            del self._names[address]
