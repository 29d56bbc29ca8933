"""Resumes the guest that a `boot` command is likely to need, while the process imports the rest.

The guess is the saved guest that the same command used last time. It has no network, no volume and
no variable, and runs nothing from the image. It is used only if the launcher, after every check,
chooses that very saved guest and the same disk files. Keep this module's imports few and quick.
"""

import json
import os
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from smolpack.errors import Error
from smolpack.guest import lifecycle
from smolpack.launcher.argv import Devices, Drive, Features, Hardware, Layer, Qemu, RamFile, Target
from smolpack.launcher.vm import Vm
from smolpack.launcher.vm_config import DEVICES, RAM
from smolpack.library.paths import SAVED_GUEST_NAME, Folder, default_home
from smolpack.support.files import own_entries, scratch_folder
from smolpack.support.threads import usable_cores

_PLAN = "head-start.json"  # in a saved guest's folder
_TIMEOUT = 15  # after which the launcher resumes the guest itself
_BAD_GUESS = (Error, OSError, ValueError, TypeError, LookupError)

_unclaimed: list["HeadStart"] = []  # at most one


class HeadStart:
    def __init__(self, command: int) -> None:
        self._command = command
        self._resources = ExitStack()
        self._folder: Path | None = None
        self._guess: tuple[Path, Vm] | None = None  # a saved guest, and a QEMU for it
        self._devices = b""
        self._disks: set[tuple[int, ...]] = set()
        self._resuming: threading.Thread | None = None
        self._is_resumed = False

    def take_folder(self, stack: ExitStack) -> Path | None:
        """Return the scratch folder that has the VM's overlays. It now lasts as long as `stack`."""
        stack.enter_context(self._resources.pop_all())
        return self._folder

    def take(self, saved: Path, disks: Iterable[Path]) -> Vm | None:
        """Return the running VM, if it is from this saved guest, and has these disks."""
        # The launcher may have replaced a damaged file that QEMU still has open.
        if not self._guess or self._guess[0] != saved or self._disks != _identities(disks):
            return None
        if self._resuming:
            self._resuming.join()
        else:
            self._resume(self._guess[1])
        if not self._is_resumed or self._guess[1].channel.is_broken():
            return None
        vm, self._guess = self._guess[1], None
        return vm

    def drop(self) -> None:
        """End the VM, unless it has been taken."""
        if self._guess:
            vm, self._guess = self._guess[1], None
            vm.kill()
            if self._resuming:
                self._resuming.join()
            vm.close()

    def remember(self, saved: Path, vm: Vm) -> None:
        """Note how a VM was resumed from a saved guest that has its disks mounted."""
        if not (vm.devices.nic or vm.devices.shares) and vm.devices.relay_port is None:
            plan = json.dumps([self._command, vm.qemu, vm.hardware, vm.devices.drives])
            with suppress(OSError):  # it only saves time
                (saved / _PLAN).write_text(plan)

    def begin(self, home: Path, *, is_verified: bool) -> None:
        guests = own_entries(home / Folder.SAVED_GUESTS, SAVED_GUEST_NAME)
        for saved in sorted(guests, key=os.path.getmtime, reverse=True):
            with suppress(FileNotFoundError, ValueError):
                command, qemu, hardware, drives = json.loads((saved / _PLAN).read_bytes())
                if command == self._command:
                    break
        else:
            return
        target, cpus, memory_mib, tsc_khz, features, *devices = hardware
        if os.path.getsize(saved / RAM) != memory_mib << 20:
            return
        folder = self._folder = self._resources.enter_context(scratch_folder(home / Folder.SCRATCH))
        self._resources.callback(self.drop)
        drives = [_with_new_overlay(Drive(*each), saved, folder) for each in drives]
        self._disks = _identities(each.layers[-1].path for each in drives)
        self._devices = (saved / DEVICES).read_bytes()  # now, so that it is from the RAM's save
        vm = Vm(
            Qemu(*qemu)._replace(features=Features(*features)),
            Hardware(Target(*target), cpus, memory_mib, tsc_khz, Features(*features), *devices),
            Devices(drives),
            boot=None,
            ram=RamFile(str(saved / RAM), shared=False),
            timeout=_TIMEOUT,
        )
        self._guess = saved, vm
        from smolpack.library.lookup import requires_trust  # while QEMU starts

        # If a signature is needed, not even the guest's kernel may run before the check.
        if not (is_verified or requires_trust()):
            resuming = threading.Thread(target=self._resume, args=[vm], daemon=True)
            resuming.start()
            self._resuming = resuming

    def close(self) -> None:
        _unclaimed.clear()
        self._resources.close()

    def _resume(self, vm: Vm) -> None:
        with suppress(Error, OSError):
            vm.load_devices(self._devices)
            lifecycle.prewarm_exec(vm.channel)
            lifecycle.refresh(vm.channel)
            self._is_resumed = True


def _identities(paths: Iterable[str | Path]) -> set[tuple[int, ...]]:
    return {(each.st_dev, each.st_ino, each.st_size) for each in map(os.stat, paths)}


def _with_new_overlay(drive: Drive, saved: Path, folder: Path) -> Drive:
    layers = [Layer(*each) for each in drive.layers]
    if not drive.read_only:
        name = Path(layers[0].path).name
        layers[0] = layers[0]._replace(path=str(shutil.copyfile(saved / name, folder / name)))
    return drive._replace(layers=tuple(layers))


@contextmanager
def for_command(arguments: Sequence[str]) -> Iterator[None]:
    """Start the VM for these arguments of `boot`, if it is known. It ends with the block."""
    # A value after `=` may be a secret, and rarely changes the saved guest.
    words = [each.partition("=")[0] for each in takewhile("--".__ne__, arguments)]
    with closing(HeadStart(zlib.crc32(ascii(words).encode()))) as head_start:
        if usable_cores() > 1:
            _unclaimed.append(head_start)
            with suppress(*_BAD_GUESS):
                head_start.begin(default_home(), is_verified="--verify-key" in words)
        yield


def claim() -> HeadStart | None:
    """Return this process's head start, to the first machine that asks."""
    return _unclaimed.pop() if _unclaimed else None
