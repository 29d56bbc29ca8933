"""Saves a running guest's RAM as a flat file, in the same format that warm starts resume."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from smolpack.errors import UnsupportedError
from smolpack.launcher.argv import Devices, Drive, RamFile
from smolpack.launcher.vm import Vm
from smolpack.launcher.vm_config import DEVICES, RAM, Nic
from smolpack.limits import MIB
from smolpack.support.files import copy_data, write_at
from smolpack.support.holes import punch_hole

_PAGE = os.sysconf("SC_PAGE_SIZE")
_ENTRY = 8
_PAGES_AT_ONCE = 1 << 18
# The top byte of a pagemap entry has the flags for present, swapped and file-backed.
_PRIVATE_PAGES = re.compile(rb"[\x40-\x5f\x80-\x9f\xc0-\xdf]+")

_NEVER = 1e5  # the copy's guest never runs, so its heartbeat must not time out


class RamPages:
    """Copies a paused guest's RAM out of its QEMU through /proc, or raises OSError.

    A migration would read every page, and most of a guest's pages have never been touched.
    """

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
        """Copy the modified pages into a file that already has the RAM's original contents."""
        for start, end in self._written():
            while start < end:
                data = os.pread(self._memory, min(MIB, end - start), self._start + start)
                if not data:
                    raise OSError("QEMU has exited")
                write_at(descriptor, data, start)
                start += len(data)

    def _written(self) -> Iterator[tuple[int, int]]:
        count = self._size // _PAGE
        for first in range(0, count, _PAGES_AT_ONCE):
            size = min(_PAGES_AT_ONCE, count - first) * _ENTRY
            entries = os.pread(self._map, size, (self._start // _PAGE + first) * _ENTRY)
            if len(entries) != size:
                raise OSError("QEMU has exited")
            for run in _PRIVATE_PAGES.finditer(entries[_ENTRY - 1 :: _ENTRY]):
                yield (first + run.start()) * _PAGE, (first + run.end()) * _PAGE


@contextmanager
def saving_memory(vm: Vm, folder: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that copies the paused guest. The files are complete after the block."""
    with ExitStack() as stack:
        try:
            pages = RamPages(vm.pid, vm.hardware.memory_mib << 20, stack)
        except OSError:
            pages = None
        yield stack.enter_context(
            _directly(vm, pages, folder) if pages else _by_migrating(vm, folder)
        )


@contextmanager
def _directly(vm: Vm, pages: RamPages, folder: Path) -> Iterator[Callable[[], None]]:
    with (folder / RAM).open("xb") as file:
        file.truncate(vm.hardware.memory_mib << 20)
        if vm.ram_file is not None:
            copy_data(vm.ram_file, file.fileno())
        # Otherwise each suspend would keep all that the earlier ones saved.
        with suppress(OSError):
            for offset, size in vm.guard.dropped() if vm.guard else ():
                punch_hole(file.fileno(), offset, size)

        def copy() -> None:
            # Despite its name, this command needs no Xen. No other command saves only the devices.
            vm.execute("xen-save-devices-state", filename=str(folder / DEVICES), live=False)
            pages.copy_written(file.fileno())

        yield copy


@contextmanager
def _by_migrating(vm: Vm, folder: Path) -> Iterator[Callable[[], None]]:
    """Save memory by migrating into a second QEMU, whose RAM is the file."""
    if vm.ram and vm.ram.is_direct_copy:  # newer QEMUs would abort
        raise UnsupportedError(
            "this host cannot save memory that was resumed from another host's checkpoint"
        )
    with ExitStack() as stack:
        nic = relay_port = None
        if vm.devices.nic:
            ends = [stack.enter_context(end) for _ in range(2) for end in socket.socketpair()]
            nic = Nic((ends[0].fileno(), ends[2].fileno()))
        if vm.devices.relay_port is not None:
            relay_port, _ = (stack.enter_context(end).fileno() for end in socket.socketpair())
        drives = [Drive(each.serial, each.read_only) for each in vm.devices.drives]
        devices = Devices(drives, nic, relay_port=relay_port)
        ram = RamFile(str(folder / RAM), shared=True)
        copy = stack.enter_context(
            Vm(vm.qemu, vm.hardware, devices, boot=None, ram=ram, timeout=_NEVER)
        )
        yield lambda: vm.copy_to(copy)
        (folder / DEVICES).write_bytes(copy.save_devices())
