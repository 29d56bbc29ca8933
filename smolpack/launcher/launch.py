"""Chooses between hardware and emulation, and starts the VM."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from smolpack.errors import LaunchError
from smolpack.guest import stream_disk
from smolpack.launcher import host, ram_guard
from smolpack.launcher.argv import EMULATION, Hardware, Qemu, Target
from smolpack.launcher.boot_modes import BootModes
from smolpack.launcher.head_start import HeadStart
from smolpack.launcher.host import HostCache, fingerprint
from smolpack.launcher.timeouts import chosen_or
from smolpack.launcher.vm_config import BALLOON_NEED, STREAMS_NEED, VmConfig
from smolpack.launcher.warm import SavedGuests, Started, WarmStart
from smolpack.platforms import host_architecture
from smolpack.support import report

_OPTIONAL_DEVICES = (BALLOON_NEED, STREAMS_NEED)
_GUEST_TIMEOUT = 60
_HARDWARE_BOOT_TIMEOUT = 20  # a working hypervisor takes about a second
_RETRY_HARDWARE_AFTER = 7 * 24 * 3600


class Launched(NamedTuple):
    started: Started
    needs: Mapping[str, str]  # what the VM's memory will depend on, if it is saved


def launch(
    vm_config: VmConfig,
    folder: Path,
    saved: SavedGuests,
    host_cache: HostCache,
    head_start: HeadStart | None = None,
) -> Launched:
    """Start a VM and mount its disks. `folder` must exist for as long as the VM runs."""
    qemu = host.find_qemu(vm_config.architecture, host_cache)
    wiring = vm_config.wiring
    if obstacle := host.missing_feature(
        qemu, shares=bool(wiring.shares), network=bool(wiring.plug)
    ):
        raise LaunchError(*obstacle)
    timeout = chosen_or(_GUEST_TIMEOUT)

    def start(accelerator: str, boot_timeout: float) -> Launched:
        target = Target(
            host.host_system(), host_architecture(), vm_config.architecture, accelerator
        )
        needs_rate = (vm_config.architecture, accelerator) == ("amd64", EMULATION)
        tsc_khz = host.emulated_tsc_khz() if needs_rate else None
        hardware = Hardware(target, vm_config.cpus, vm_config.memory_mib, tsc_khz, qemu.features)

        def boot_modes(balloon: bool, streams: bool) -> BootModes:
            fitted = hardware._replace(
                balloon=balloon and qemu.features.balloon, stream_disk=streams
            )
            return BootModes(
                qemu,
                fitted,
                vm_config,
                folder,
                boot_timeout=boot_timeout,
                timeout=timeout,
                head_start=head_start,
            )

        if (memory := vm_config.memory) and not vm_config.cold:
            modes = boot_modes(*(memory.needs.get(key) == "present" for key in _OPTIONAL_DEVICES))
            if restored := modes.restore(memory):
                return Launched(Started(restored, warm=True, restored=True), modes.needs())
        modes = boot_modes(ram_guard.is_available(), stream_disk.is_available())
        if vm_config.cold:
            started = Started(modes.cold())
        else:
            started = WarmStart(modes, vm_config, saved, host_cache).start()
        return Launched(started, modes.needs())

    if vm_config.accel == "emulate":
        return start(EMULATION, timeout)
    if vm_config.accel == "hardware":
        if obstacle := host.hardware_obstacle(vm_config.architecture, qemu):
            problem = f"hardware cannot run this {vm_config.architecture} guest: {obstacle.problem}"
            raise LaunchError(problem, obstacle.remedy)
        launched = start(host.hypervisor(), timeout)
        host_cache.forget(*_failure_key(qemu))
        return launched

    obstacle = host.hardware_obstacle(vm_config.architecture, qemu)
    # Track failures by kit and size, so that one bad kernel does not force all guests to be
    # emulated.
    guest = fingerprint(vm_config.kit.identity, vm_config.cpus, vm_config.memory_mib)
    failures = hardware_failures(qemu, host_cache)
    if obstacle or guest in failures:
        _note_emulation(
            vm_config.architecture, obstacle.problem if obstacle else failures[guest][1], host_cache
        )
        return start(EMULATION, timeout)
    try:
        return start(host.hypervisor(), chosen_or(_HARDWARE_BOOT_TIMEOUT))
    except LaunchError as error:
        cause = error.message.splitlines()[0]
    # Record a hardware failure only if emulation succeeds.
    launched = start(EMULATION, timeout)
    failure = f"{host.hypervisor()} failed to boot one on {time.strftime('%Y-%m-%d')} ({cause})"
    host_cache.set(
        *_failure_key(qemu), value=json.dumps({**failures, guest: (time.time(), failure)})
    )
    _note_emulation(vm_config.architecture, failure, host_cache)
    return launched


def hardware_failures(qemu: Qemu, host_cache: HostCache) -> dict[str, tuple[float, str]]:
    """Return the time and cause of each recent hardware failure, by kind of guest."""
    failures = json.loads(host_cache.get(*_failure_key(qemu)) or "{}")
    return {
        guest: each
        for guest, each in failures.items()
        if time.time() - each[0] < _RETRY_HARDWARE_AFTER
    }


def _failure_key(qemu: Qemu) -> tuple[object, ...]:
    """Return a cache key that changes with QEMU, the kernel or the CPU, so hardware is retried."""
    return ("hardware failures", qemu, os.uname().release, host.cpu_identity())


def _note_emulation(architecture: str, reason: str, host_cache: HostCache) -> None:
    if host_cache.get("told of emulation", architecture, reason) is None:
        report.note(
            f"{architecture} guests are emulated, because {reason}. Emulation is slower, and QEMU "
            "does not guarantee isolation under it. Pass `--accel hardware` to fail instead of "
            "emulating."
        )
        host_cache.set("told of emulation", architecture, reason)
