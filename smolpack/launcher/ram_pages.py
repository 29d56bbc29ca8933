"""Copies a paused guest's RAM straight out of its QEMU, where the host's /proc allows.

A migration reads every page, and most of a guest's have never been touched.
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from smolpack.limits import MIB
from smolpack.support.files import write_at

_PAGE = os.sysconf("SC_PAGE_SIZE")
_ENTRY = 8
_PAGES_AT_ONCE = 1 << 18
# An entry's top byte says present, swapped, and still the file's own.
_PRIVATE_PAGES = re.compile(rb"[\x40-\x5f\x80-\x9f\xc0-\xdf]+")


class RamPages:
    """Raises OSError if this host does not show them."""

    def __init__(self, pid: int, size: int, stack: ExitStack) -> None:
        self._size = size
        folder = Path("/proc", str(pid))
        mappings = re.findall(rb"^(\w+)-(\w+) rw-p ", (folder / "maps").read_bytes(), re.M)
        starts = [
            int(start, 16) for start, end in mappings if int(end, 16) - int(start, 16) == size
        ]
        if len(starts) != 1:
            raise OSError("cannot tell which mapping is the guest's RAM")
        self._start = starts[0]
        self._map, self._memory = (
            stack.enter_context((folder / name).open("rb", 0)).fileno()
            for name in ("pagemap", "mem")
        )
        if next(self._written(), None) is None:  # some sandboxes report nothing
            raise OSError("the host does not say which pages have been written")

    def copy_written(self, descriptor: int) -> None:
        """To a file that already has what the guest's RAM was mapped from."""
        for start, end in self._written():
            while start < end:
                data = os.pread(self._memory, min(MIB, end - start), self._start + start)
                if not data:
                    raise OSError("QEMU has gone")
                write_at(descriptor, data, start)
                start += len(data)

    def _written(self) -> Iterator[tuple[int, int]]:
        count = self._size // _PAGE
        for first in range(0, count, _PAGES_AT_ONCE):
            size = min(_PAGES_AT_ONCE, count - first) * _ENTRY
            entries = os.pread(self._map, size, (self._start // _PAGE + first) * _ENTRY)
            if len(entries) != size:
                raise OSError("QEMU has gone")
            for run in _PRIVATE_PAGES.finditer(entries[_ENTRY - 1 :: _ENTRY]):
                yield (first + run.start()) * _PAGE, (first + run.end()) * _PAGE
