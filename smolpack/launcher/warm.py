"""Warm starts: the cache of saved guests, which one to resume, and when to save one."""

import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from smolpack.errors import GuestError, LaunchError
from smolpack.guest import defaults, lifecycle, seeds, setup, steps
from smolpack.launcher.boot_modes import BootModes
from smolpack.launcher.host import FINGERPRINT, HostCache, fingerprint
from smolpack.launcher.vm import Vm, closed_on_failure
from smolpack.launcher.vm_config import VmConfig
from smolpack.support import report
from smolpack.support.files import own_entries, scratch_folder
from smolpack_registry.durable import locked, sync_path

_KEPT = 8  # each takes 100 to 300 MB
_REMEMBERED = 64

_RETRY_AFTER = 24 * 3600
# These modules determine a saved guest's state, so editing any of them invalidates the cache.
_GUEST_MODULES = (steps, lifecycle, setup, defaults, seeds)


class SavedGuests:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch

    def find(self, key: str) -> Path | None:
        path = self._folder / key
        try:
            os.utime(path)  # for the order of eviction
        except FileNotFoundError:
            return None
        return path

    def save(self, key: str, fill: Callable[[Path], None]) -> Path:
        with scratch_folder(self._scratch) as scratch:
            staged = scratch / key
            staged.mkdir()
            fill(staged)
            for path in (*staged.iterdir(), staged):
                sync_path(path)
            try:
                staged.rename(self._folder / key)
            except OSError:
                if self.find(key) is None:  # else another process saved one first
                    raise
        with suppress(FileNotFoundError):  # another process is evicting too
            for old in sorted(own_entries(self._folder, FINGERPRINT), key=os.path.getmtime)[
                :-_KEPT
            ]:
                self.discard(old.name)
        return self._folder / key

    def discard(self, key: str) -> None:
        """Delete a saved guest. VMs resumed from it keep running, as they hold its files open."""
        with scratch_folder(self._scratch) as scratch, suppress(FileNotFoundError):
            shutil.move(self._folder / key, scratch)


class FirstBoots:
    """Records the disks that have booted once, with the paths of the first program that ran."""

    def __init__(self, host_cache: HostCache) -> None:
        self._host_cache = host_cache

    def find(self, key: str) -> list[str] | None:
        return self._all().get(key)

    def add(self, key: str, program_paths: Sequence[str]) -> None:
        newest = [*{**self._all(), key: list(program_paths)}.items()][-_REMEMBERED:]
        self._host_cache.set("first boots", value=json.dumps(dict(newest)))

    def _all(self) -> dict[str, list[str]]:
        return dict(json.loads(self._host_cache.get("first boots") or "{}"))


class Started(NamedTuple):
    vm: Vm
    warm: bool = False
    restored: bool = False  # from saved memory; its processes are still frozen
    on_first_program: Callable[[Sequence[str]], None] | None = None  # given the paths to try


class WarmStart:
    def __init__(
        self, modes: BootModes, vm_config: VmConfig, saved: SavedGuests, host_cache: HostCache
    ) -> None:
        self._modes, self._saved, self._host_cache = modes, saved, host_cache
        self._disks = vm_config.disks.values()
        edits = [os.stat(str(module.__file__)).st_mtime_ns for module in _GUEST_MODULES]
        self._booted_key = fingerprint(modes.identity(), edits)
        # A persistent disk changes, so a guest can be saved with its size, but not with its files.
        self._is_persistent = any(disk.overlays for disk in self._disks)
        disks = [
            (not disk.overlays and disk.path.name, disk.size, not disk.export)
            for disk in self._disks
        ]
        host_name = not self._is_persistent and vm_config.host_name
        self._disks_key = fingerprint(self._booted_key, host_name, disks)
        self._is_new_kit = self._is_booting = False

    def start(self) -> Started:
        """Start the VM from a saved guest, and fall back to a cold boot if that fails."""
        failed_at = self._host_cache.get("cannot resume", self._booted_key)
        if failed_at and time.time() - float(failed_at) < _RETRY_AFTER:
            return Started(self._modes.cold())
        try:
            return self._resume()
        except (LaunchError, OSError) as error:
            if isinstance(error, GuestError) and self._is_booting:
                raise  # the kernel itself failed, and would again
            vm = self._modes.cold()
            report.note(f"booted cold, since a warm start failed: {str(error).splitlines()[0]}")
        with closed_on_failure(vm):
            self._saved.discard(self._disks_key)
            self._saved.discard(self._booted_key)
            if self._is_new_kit:
                self._host_cache.set("cannot resume", self._booted_key, value=str(time.time()))
        return Started(vm)

    def _resume(self) -> Started:
        modes = self._modes
        saved = self._saved.find(self._disks_key)
        if saved is None:
            booted = self._saved.find(self._booted_key) or self._save_booted()
            # Most disks that are booted once are never booted again, and are not worth saving.
            program_paths = FirstBoots(self._host_cache).find(self._disks_key)
            if program_paths is None:
                return self._first_boot(booted)
            # A remote read can fail, and a saved guest would preserve that failure permanently.
            if not any(disk.export for disk in self._disks):
                save = modes.save_probed if self._is_persistent else modes.save_mounted
                # If many machines start at once, one saves the guest, and the others do without.
                with suppress(BlockingIOError), locked(booted, wait=False):
                    saved = self._saved.save(self._disks_key, partial(save, booted, program_paths))
            if saved is None:
                return Started(modes.resume_booted(booted), warm=True)
        resume = modes.resume_probed if self._is_persistent else modes.resume_mounted
        return Started(resume(saved), warm=True)

    def _save_booted(self) -> Path:
        report.step("Booting this kit for the first time")
        self._is_new_kit = self._is_booting = True
        booted = self._saved.save(self._booted_key, self._modes.save_booted)
        self._is_booting = False
        return booted

    def _first_boot(self, booted: Path) -> Started:
        remember = None
        if not any(disk.direct for disk in self._disks):  # a build boots its disks only once
            remember = partial(FirstBoots(self._host_cache).add, self._disks_key)
            remember(())
        return Started(self._modes.resume_booted(booted), warm=True, on_first_program=remember)
