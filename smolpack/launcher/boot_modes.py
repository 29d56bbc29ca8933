"""Starts a VM and mounts its disks, either by a cold boot or from saved memory."""

import errno
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from smolpack.errors import LaunchError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest import lifecycle, reclaim, setup
from smolpack.guest.channel import Channel
from smolpack.launcher import argv, host, ram_guard
from smolpack.launcher.argv import BootFiles, Devices, Drive, Hardware, Layer, Qemu, RamFile
from smolpack.launcher.head_start import HeadStart
from smolpack.launcher.host import fingerprint
from smolpack.launcher.initramfs import NIC_MODULES, PCI_MODULES, SHARE_MODULES, launcher_archive
from smolpack.launcher.qcow2 import create_overlay
from smolpack.launcher.timeouts import extended
from smolpack.launcher.vm import Vm, closed_on_failure
from smolpack.launcher.vm_config import (
    BALLOON_NEED,
    DEVICES,
    LAUNCHER_NEED,
    NIC_NEED,
    RAM,
    RELAY_NEED,
    STREAMS_NEED,
    Memory,
    Nic,
    Share,
    VmConfig,
)
from smolpack.limits import GIB
from smolpack.support import report
from smolpack.support.files import copy_sparse

Callback = Callable[[Channel], None]

_BALLOON_MODULES = ("virtio_balloon",)
_DEVICE_NAMES = "disks.json"  # in a saved guest's folder
_RESUME_TIMEOUT = 15
_PAGE = 4096
_SHORTAGES = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN)
_CONFIGURATION = b"\x07"  # the first section of a migration stream


class BootModes:
    """The ways to start one VM. `folder` must exist for as long as the VM runs."""

    def __init__(
        self,
        qemu: Qemu,
        hardware: Hardware,
        vm_config: VmConfig,
        folder: Path,
        *,
        boot_timeout: float,
        timeout: float,
        head_start: HeadStart | None = None,
    ) -> None:
        self._head_start = head_start
        self._qemu, self._hardware, self._folder = qemu, hardware, folder
        self._kit, self._disks, self._host_name = (
            vm_config.kit,
            vm_config.disks,
            vm_config.host_name,
        )
        wiring = self._wiring = vm_config.wiring
        self._extra_devices = len(wiring.shares) + bool(wiring.plug) + bool(wiring.relay)
        self._extra_devices += hardware.balloon + hardware.stream_disk
        self._serials = (*lifecycle.DISKS, *([lifecycle.WINDOW] if wiring.relay else []))
        self._boot_timeout, self._timeout = boot_timeout, timeout
        drivers = (NIC_MODULES if wiring.plug else ()) + (SHARE_MODULES if wiring.shares else ())
        drivers += PCI_MODULES if hardware.row.uses_pci else ()
        drivers += _BALLOON_MODULES if hardware.balloon else ()
        self._archive = launcher_archive(hardware.target.guest, vm_config.kit.modules, drivers)

    def cold(self) -> Vm:
        with closed_on_failure(self._boot(self._drives(self._folder), None)) as vm:
            lifecycle.refresh(vm.channel)
            self._mount(vm, self._open_fixed_disks(vm))
        return vm

    def save_booted(self, folder: Path) -> None:
        """Boot a guest that has no disks, and save it."""
        with self._boot(self._placeholders(), RamFile(str(folder / RAM), shared=True)) as vm:
            setup.release_disks(vm.channel, self._extra_devices)
            reclaim.stop_reporting(vm.channel)  # or every warm start would pay for a report
            self._save(vm, folder)

    def resume_booted(self, booted: Path) -> Vm:
        vm = self._resume_saved(booted, self._drives(self._folder))
        with closed_on_failure(vm):
            self._mount(vm, self._probe(vm))
        return vm

    def save_probed(self, booted: Path, program_paths: Sequence[str], folder: Path) -> None:
        """Save a copy of a booted guest that has its rootfs, and only its other disks' sizes."""
        drives = [
            Drive(each.serial, False, size=self._disks[each.serial].size)
            if each.serial in WRITABLE_DISKS
            else each
            for each in self._drives(folder)
        ]
        with self._resume_saved(booted, drives, copy_to=folder) as vm:
            (folder / _DEVICE_NAMES).write_bytes(msgspec.json.encode(self._probe(vm)))
            lifecycle.prewarm_files(vm.channel, setup.ROOTFS, program_paths)
            self._save(vm, folder)

    def resume_probed(self, probed: Path) -> Vm:
        try:
            names = msgspec.json.decode((probed / _DEVICE_NAMES).read_bytes(), type=dict[str, str])
        except msgspec.DecodeError:
            raise LaunchError("a saved guest is damaged") from None
        with closed_on_failure(self._resume_saved(probed, self._drives(self._folder))) as vm:
            self._mount(vm, names)
        return vm

    def save_mounted(self, booted: Path, program_paths: Sequence[str], folder: Path) -> None:
        """Mount the disks in a copy of a booted guest, and save that guest with its overlays."""
        with self._resume_saved(booted, self._drives(folder), copy_to=folder) as vm:
            self._mount(vm, self._probe(vm))
            lifecycle.prewarm_files(vm.channel, "/", program_paths)
            self._save(vm, folder)

    def resume_mounted(self, mounted: Path) -> Vm:
        files = [disk.path for disk in self._disks.values()]
        if self._head_start and (vm := self._head_start.take(mounted, files)):
            vm.channel.set_timeout(self._timeout)
            return vm
        vm = self._resume_saved(mounted, self._drives(self._folder, copy_from=mounted))
        if self._head_start:
            self._head_start.remember(mounted, vm)
        return vm

    def restore(self, memory: Memory) -> Vm | None:
        """Resume saved memory, leaving processes frozen. On failure, print why and return None."""
        from smolpack.guest import pausing  # most starts restore nothing

        if not (reason := memory.mismatch(self.needs())):
            try:
                ram, devices = memory.files()
                if self._hardware.balloon and not ram_guard.is_available():
                    copy_sparse(ram, self._folder / RAM)  # QEMU will punch holes in it
                    ram = self._folder / RAM
                mapping = RamFile(str(ram), shared=False, is_direct_copy=_is_direct_copy(devices))
                # A failed warm start costs only time, but giving up here loses the processes.
                timeout = max(self._timeout, _RESUME_TIMEOUT)
                vm = self._resume(devices, self._drives(self._folder), mapping, timeout=timeout)
                with closed_on_failure(vm):
                    pausing.rejoin(vm.channel)
                    setup.name_host(vm.channel, self._host_name)
                return vm
            except (LaunchError, OSError) as error:
                # A suspended machine's memory would be deleted, though a later try may succeed.
                if memory.is_original and isinstance(error, OSError) and error.errno in _SHORTAGES:
                    raise
                reason = str(error).splitlines()[0]
        note_not_resumed(reason)
        return None

    def needs(self) -> dict[str, str]:
        """Return what saved memory depends on. Checkpoints store the keys: do not rename them."""
        hardware, target = self._hardware, self._hardware.target
        emulated = f"{target.host} at {hardware.tsc_khz} kHz" if hardware.tsc_khz else "any"
        is_emulated = target.accelerator == argv.EMULATION
        return {
            "accelerator": target.accelerator,
            "QEMU": self._qemu.version,
            "host CPU": emulated if is_emulated else fingerprint(host.cpu_identity())[:12],
            "cpus": str(hardware.cpus),
            "memory": str(hardware.memory_mib),
            "disk size": " and ".join(
                f"{each.size / GIB:g} GiB" for each in [*self._disks.values()][1:]
            ),
            "count of volumes": str(len(self._wiring.shares)),
            NIC_NEED: "present" if self._wiring.plug else "absent",
            RELAY_NEED: "present" if self._wiring.relay else "absent",
            BALLOON_NEED: "present" if hardware.balloon else "absent",
            STREAMS_NEED: "present" if hardware.stream_disk else "absent",
            LAUNCHER_NEED: fingerprint(self._bare_arguments(None), self._archive)[:12],
        }

    def identity(self) -> str:
        """Return a fingerprint of everything that a guest sees before it has disks."""
        return fingerprint(
            self._qemu,
            host.cpu_identity(),
            os.uname().release,
            self._bare_arguments(BootFiles("", "")),
            self._kit.identity,
            self._archive,
        )

    def _bare_arguments(self, boot: BootFiles | None) -> list[str]:
        """Return QEMU's arguments, without the paths and descriptors that a guest cannot see."""
        shares = [Share("", False)] * len(self._wiring.shares)
        nic, port = Nic() if self._wiring.plug else None, 0 if self._wiring.relay else None
        devices = Devices(self._placeholders(), nic, shares, port)
        return argv.qemu_arguments(self._hardware, devices, argv.Sockets(0, 0, 0), boot=boot)

    def _save(self, vm: Vm, folder: Path) -> None:
        if self._hardware.target.accelerator == argv.EMULATION and self._hardware.cpus > 1:
            lifecycle.start_rehearsal(vm.channel)
        (folder / DEVICES).write_bytes(vm.save_devices())

    def _resume_saved(
        self, saved: Path, drives: Sequence[Drive], copy_to: Path | None = None
    ) -> Vm:
        """Resume a saved guest. With `copy_to`, its RAM is a new file there, to be saved again."""
        if copy_to:
            copy_sparse(saved / RAM, copy_to / RAM)
        ram = RamFile(str((copy_to or saved) / RAM), shared=bool(copy_to))
        return self._resume(saved / DEVICES, drives, ram, lifecycle.prewarm_exec)

    def _probe(self, vm: Vm) -> Mapping[str, str]:
        setup.probe_disks(vm.channel, self._extra_devices)
        return self._open_fixed_disks(vm)

    def _open_fixed_disks(self, vm: Vm) -> Mapping[str, str]:
        """Return the device of every disk."""
        streams = [lifecycle.STREAMS] if self._hardware.stream_disk else []
        devices = setup.find_disks(vm.channel, [*self._serials, *streams])
        setup.open_fixed_disks(vm.channel, devices)
        return devices

    def _mount(self, vm: Vm, devices: Mapping[str, str]) -> None:
        disks = {name: self._disks[name] for name in WRITABLE_DISKS}
        sizes = {name: (disk.stored_size, disk.size) for name, disk in disks.items()}
        setup.mount_machine(vm.channel, devices, sizes)
        setup.name_host(vm.channel, self._host_name)

    def _boot(self, drives: Sequence[Drive], ram: RamFile | None) -> Vm:
        kernel, kit_initramfs = self._kit.files()
        initramfs = self._folder / "initramfs"
        shutil.copyfile(kit_initramfs, initramfs)
        with initramfs.open("ab") as file:
            file.write(bytes(-file.tell() % 4) + self._archive)
            # microvm loads this over its own ACPI tables, which are in the RAM's last page, unless
            # the size is a whole number of pages.
            file.write(bytes(-file.tell() % _PAGE))
        boot = BootFiles(str(kernel), str(initramfs))
        vm = self._start(drives, boot, ram, self._boot_timeout)
        with closed_on_failure(vm):
            lifecycle.greet(vm.channel)
            setup.prepare_kernel(vm.channel)
        vm.channel.set_timeout(self._timeout)
        return vm

    def _resume(
        self,
        devices: Path,
        drives: Sequence[Drive],
        ram: RamFile,
        on_waking: Callback = lambda _: None,
        timeout: float | None = None,
    ) -> Vm:
        # QEMU would create a missing file, and the guest would resume with empty RAM.
        if os.stat(ram.path).st_size != self._hardware.memory_mib << 20:
            raise LaunchError("the saved RAM has the wrong size")
        vm = self._start(drives, None, ram, timeout or extended(_RESUME_TIMEOUT))
        with closed_on_failure(vm):
            vm.load_devices(devices.read_bytes())
            on_waking(vm.channel)
            lifecycle.refresh(vm.channel)
        vm.channel.set_timeout(self._timeout)
        return vm

    def _start(
        self, drives: Sequence[Drive], boot: BootFiles | None, ram: RamFile | None, timeout: float
    ) -> Vm:
        exports = {name: disk.export for name, disk in self._disks.items() if disk.export}
        with ExitStack() as handed_over:

            def connected(drive: Drive) -> Drive:
                if not drive.layers or drive.serial not in exports:
                    return drive
                from smolpack.launcher import nbd  # only a lazy boot needs it

                client = handed_over.enter_context(nbd.serve(exports[drive.serial]))
                bottom = drive.layers[-1]._replace(nbd_socket=client.fileno())
                return drive._replace(layers=(*drive.layers[:-1], bottom))

            wiring = self._wiring
            nic = handed_over.enter_context(wiring.plug()) if wiring.plug else None
            port = wiring.relay.port if wiring.relay else None
            vm = Vm(
                self._qemu,
                self._hardware,
                Devices(list(map(connected, drives)), nic, wiring.shares, port),
                boot=boot,
                ram=ram,
                timeout=timeout,
                locks=wiring.locks,
                on_console=wiring.on_console,
            )
        vm.channel.is_excused = lambda: any(each.is_waiting() for each in exports.values())
        return vm

    def _placeholders(self) -> list[Drive]:
        return [Drive(name, name == "rootfs") for name in self._serials]

    def _drives(self, overlays: Path, copy_from: Path | None = None) -> list[Drive]:
        if self._head_start:
            self._head_start.drop()  # its overlays are about to be replaced
        drives = []
        for drive in self._placeholders():
            if self._wiring.relay and drive.serial == lifecycle.WINDOW:
                drives.append(
                    drive._replace(layers=(Layer(str(self._wiring.relay.window), "raw"),))
                )
                continue
            disk = self._disks[drive.serial]
            layers = [Layer(str(disk.path), "raw")]
            if disk.overlays:
                layers[:0] = [Layer(str(each), "qcow2") for each in disk.overlays]
            elif not (drive.read_only or disk.direct):
                overlay = overlays / f"{drive.serial}.qcow2"
                if copy_from:
                    shutil.copyfile(copy_from / overlay.name, overlay)
                else:
                    create_overlay(overlay, disk.size)
                layers.insert(0, Layer(str(overlay), "qcow2"))
            drives.append(drive._replace(layers=tuple(layers), durable=bool(disk.overlays)))
        return drives


def note_not_resumed(reason: str) -> None:
    report.note(
        f"the saved memory cannot be resumed, so the machine boots from its disks only: {reason}"
    )


def _is_direct_copy(devices: Path) -> bool:
    with devices.open("rb") as file:
        return file.read(9)[8:] != _CONFIGURATION  # after the magic and the version
