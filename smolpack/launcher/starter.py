"""Brings one VM to the point where its disks are mounted: cold, or from a saved guest.

There are two kinds of saved guest. A *booted* one has seen no disk, and serves every bundle with
that kit. A *mounted* one serves one set of disks. Neither has seen an environment or a command.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from smolpack.errors import GuestError, LaunchError
from smolpack.launcher import argv, guest, host, nbd, pausing, rehearsal
from smolpack.launcher.argv import BootFiles, Devices, Drive, Hardware, Layer, RamFile, Share
from smolpack.launcher.channel import Channel
from smolpack.launcher.facts import Facts, fingerprint
from smolpack.launcher.initramfs import NIC_MODULES, SHARE_MODULES, launcher_archive
from smolpack.launcher.memory import NIC_NEED, Memory, is_direct_copy
from smolpack.launcher.nic import Nic
from smolpack.launcher.plan import Plan
from smolpack.launcher.qcow2 import create_overlay
from smolpack.launcher.saved import DEVICES, RAM, FirstBoots, SavedGuests
from smolpack.launcher.vm import Vm
from smolpack.limits import GIB
from smolpack.support import report
from smolpack.support.files import copy_sparse

_RESUME_PATIENCE = 15
_RETRY_WARM_AFTER = 24 * 3600


class Started(NamedTuple):
    vm: Vm
    warm: bool = False
    restored: bool = False  # from saved memory; its processes are still frozen
    on_first_program: Callable[[Sequence[str]], None] | None = None  # given the paths to try


class Starter:
    """`folder` lasts as long as the VM."""

    def __init__(
        self,
        qemu: host.Qemu,
        hardware: Hardware,
        plan: Plan,
        folder: Path,
        boot_patience: float,
        patience: float,
    ) -> None:
        self._qemu, self._hardware, self._folder = qemu, hardware, folder
        self._kit, self._disks, self._host_name = plan.kit, plan.disks, plan.host_name
        wiring = self._wiring = plan.wiring
        self._extra_devices = len(wiring.shares) + bool(wiring.plug)
        self._boot_patience, self._patience = boot_patience, patience
        drivers = (NIC_MODULES if wiring.plug else ()) + (SHARE_MODULES if wiring.shares else ())
        self._archive = launcher_archive(hardware.target.guest, plan.kit.modules, drivers)

    def cold(self) -> Vm:
        with _closed_on_failure(self._boot(self._drives(self._folder), None)) as vm:
            guest.refresh(vm.channel)
            self._mount(vm)
        return vm

    def warm(self, saved: SavedGuests, facts: Facts) -> Started:
        """If anything is off, it boots cold."""
        booted_key = self._booted_key()
        failed_at = facts.get("cannot resume", booted_key)
        if failed_at and time.time() - float(failed_at) < _RETRY_WARM_AFTER:
            return Started(self.cold())
        mounted_key = fingerprint(
            booted_key,
            self._host_name,
            [(disk.path.name, disk.size, disk.overlays) for disk in self._disks.values()],
        )
        is_first = has_booted = False
        try:
            mounted = saved.find(mounted_key)
            has_booted = mounted is not None
            if mounted is None:
                booted = saved.find(booted_key)
                is_first = booted is None
                booted = booted or saved.save(booted_key, self._save_booted)
                has_booted = True
                first_boots = FirstBoots(facts)
                # Most disks that are booted once are never booted again, and are not worth saving.
                if (program_paths := first_boots.find(mounted_key)) is None:
                    return self._first_boot(booted, partial(first_boots.add, mounted_key))
                mounted = saved.save(
                    mounted_key, partial(self._save_mounted, booted, program_paths)
                )
            return Started(self._resume_mounted(mounted), warm=True)
        except (LaunchError, OSError) as error:
            if isinstance(error, GuestError) and not has_booted:
                raise  # the kernel itself failed, and would again
            vm = self.cold()
            report.note(f"booted cold, since a warm start failed: {str(error).splitlines()[0]}")
        with _closed_on_failure(vm):
            saved.discard(mounted_key)
            saved.discard(booted_key)
            if is_first:
                facts.set("cannot resume", booted_key, value=str(time.time()))
        return Started(vm)

    def restore(self, memory: Memory) -> Vm | None:
        """Resumes a machine, with its processes still frozen. If it cannot, it says why."""
        if not (reason := memory.mismatch(self.needs())):
            try:
                ram, devices = memory.files()
                mapping = RamFile(str(ram), False, is_direct_copy(devices))
                vm = self._resume(devices, self._drives(self._folder), mapping)
                with _closed_on_failure(vm):
                    pausing.rejoin(vm.channel)
                    guest.name_host(vm.channel, self._host_name)
                return vm
            except (LaunchError, OSError) as error:
                reason = str(error).splitlines()[0]
        report.note(f"the saved memory cannot be resumed, so the disks alone are booted: {reason}")
        return None

    def needs(self) -> dict[str, str]:
        """What a guest's saved memory depends on. These are stored in checkpoints."""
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
            "launcher": fingerprint(self._bare_arguments(None), self._archive)[:12],
        }

    def _bare_arguments(self, boot: BootFiles | None) -> list[str]:
        """QEMU's, without the paths and descriptors that a guest cannot see."""
        shares = [Share("", False)] * len(self._wiring.shares)
        devices = Devices(self._placeholders(), Nic() if self._wiring.plug else None, shares)
        return argv.qemu_arguments(self._hardware, devices, argv.Sockets(0, 0, 0), boot=boot)

    def _booted_key(self) -> str:
        return fingerprint(
            self._qemu,
            host.cpu_identity(),
            os.uname().release,
            self._bare_arguments(BootFiles("", "")),
            self._kit.identity,
            self._archive,
            # The steps that a saved guest has been through.
            [os.stat(str(module.__file__)).st_mtime_ns for module in (guest, rehearsal)],
        )

    def _first_boot(self, booted: Path, remember: Callable[[Sequence[str]], None]) -> Started:
        will_change = any(disk.direct or disk.overlays for disk in self._disks.values())
        if not will_change:
            remember(())
        vm = self._resume_and_mount(booted, self._folder, RamFile(str(booted / RAM), False))
        return Started(vm, warm=True, on_first_program=None if will_change else remember)

    def _save_booted(self, staged: Path) -> None:
        report.step("Booting this kit for the first time")
        with self._boot(self._placeholders(), RamFile(str(staged / RAM), True)) as vm:
            guest.release_disks(vm.channel, self._extra_devices)
            (staged / DEVICES).write_bytes(vm.save_devices())

    def _save_mounted(self, booted: Path, program_paths: Sequence[str], staged: Path) -> None:
        copy_sparse(booted / RAM, staged / RAM)
        with self._resume_and_mount(booted, staged, RamFile(str(staged / RAM), True)) as vm:
            rehearsal.prepare(vm.channel, program_paths)
            (staged / DEVICES).write_bytes(vm.save_devices())

    def _resume_and_mount(self, booted: Path, overlays: Path, ram: RamFile) -> Vm:
        with _closed_on_failure(self._resume(booted / DEVICES, self._drives(overlays), ram)) as vm:
            guest.probe_disks(vm.channel, self._extra_devices)
            self._mount(vm)
        return vm

    def _resume_mounted(self, mounted: Path) -> Vm:
        drives = self._drives(self._folder, copy_from=mounted)
        ram = RamFile(str(mounted / RAM), False)
        return self._resume(mounted / DEVICES, drives, ram, rehearsal.begin)

    def _boot(self, drives: Sequence[Drive], ram: RamFile | None) -> Vm:
        kernel, kit_initramfs = self._kit.files()
        initramfs = self._folder / "initramfs"
        shutil.copyfile(kit_initramfs, initramfs)
        with initramfs.open("ab") as file:
            file.write(bytes(-file.tell() % 4) + self._archive)
        boot = BootFiles(str(kernel), str(initramfs))
        vm = self._start(drives, boot, ram, self._boot_patience)
        with _closed_on_failure(vm):
            guest.greet(vm.channel)
        vm.channel.set_patience(self._patience)
        return vm

    def _resume(
        self,
        devices: Path,
        drives: Sequence[Drive],
        ram: RamFile,
        on_waking: Callable[[Channel], None] = lambda _: None,
    ) -> Vm:
        # QEMU would make a missing file, and the guest would wake to empty RAM.
        if os.stat(ram.path).st_size != self._hardware.memory_mib << 20:
            raise LaunchError("the saved RAM has the wrong size")
        vm = self._start(drives, None, ram, _RESUME_PATIENCE)
        with _closed_on_failure(vm):
            vm.load_devices(devices.read_bytes())
            on_waking(vm.channel)
            guest.refresh(vm.channel)
        vm.channel.set_patience(self._patience)
        return vm

    def _start(
        self, drives: Sequence[Drive], boot: BootFiles | None, ram: RamFile | None, patience: float
    ) -> Vm:
        exports = {name: disk.export for name, disk in self._disks.items() if disk.export}
        with ExitStack() as handed_over:

            def connected(drive: Drive) -> Drive:
                if not drive.layers or drive.serial not in exports:
                    return drive
                client = handed_over.enter_context(nbd.serve(exports[drive.serial]))
                bottom = drive.layers[-1]._replace(nbd_socket=client.fileno())
                return drive._replace(layers=(*drive.layers[:-1], bottom))

            wiring = self._wiring
            nic = handed_over.enter_context(wiring.plug()) if wiring.plug else None
            vm = Vm(
                self._qemu,
                self._hardware,
                Devices(list(map(connected, drives)), nic, wiring.shares),
                boot=boot,
                ram=ram,
                patience=patience,
                locks=wiring.locks,
                on_console=wiring.on_console,
            )
        vm.channel.is_excused = lambda: any(each.is_waiting() for each in exports.values())
        return vm

    def _mount(self, vm: Vm) -> None:
        sizes = {name: (disk.stored_size, disk.size) for name, disk in self._disks.items()}
        guest.mount_machine(
            vm.channel, {name: (old, new) for name, (old, new) in sizes.items() if new > old}
        )
        guest.name_host(vm.channel, self._host_name)

    def _placeholders(self) -> list[Drive]:
        return [Drive(name, name == "rootfs") for name in guest.DISKS]

    def _drives(self, overlays: Path, copy_from: Path | None = None) -> list[Drive]:
        drives = []
        for drive in self._placeholders():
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


@contextmanager
def _closed_on_failure(vm: Vm) -> Iterator[Vm]:
    with ExitStack() as stack:
        yield stack.enter_context(vm)
        stack.pop_all()
