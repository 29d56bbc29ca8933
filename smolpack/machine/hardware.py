"""Chooses a machine's CPUs, memory and links to the host."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from smolpack.bundle.disk_cache import part_file
from smolpack.bundle.opened import OpenedBundle
from smolpack.launcher.host import total_memory_mib
from smolpack.launcher.vm_config import (
    NIC_NEED,
    RELAY_NEED,
    Disk,
    KitFiles,
    Memory,
    VmConfig,
    Wiring,
)
from smolpack.library.library import Library
from smolpack.machine.host_values import HostValues
from smolpack.machine.setup import Mount, Setup
from smolpack.smolfile.settings import Settings
from smolpack.support import report
from smolpack.support.streams import redact
from smolpack.support.threads import usable_cores

if TYPE_CHECKING:
    from smolpack.machine.network_link import Link
    from smolpack.machine.volume_link import VolumeLink


_DEFAULT_CPUS = 4
_DEFAULT_MEMORY_MIB = 8192
_LEAST_MEMORY_MIB = 160  # with less, Debian's kernel cannot unpack its initramfs


def make_link(
    library: Library,
    setup: Setup,
    host_values: HostValues,
    log: Callable[[str], None] | None,
    memory: Memory | None,
) -> "Link | None":
    """Return the machine's network link, or None if it needs no network device.

    A resumed guest keeps its device, even if no traffic is allowed any more. With no `log`,
    refusals are printed as notes.
    """
    if not (setup.needs_nic or (memory and memory.needs.get(NIC_NEED) == "present")):
        return None
    from smolpack.machine.network_link import Link  # most machines have no network

    reporter = report.current()

    def note(line: str) -> None:
        reporter.note(redact(line.encode(), host_values.secrets.values()).decode())

    link = Link(library, log or note, log or (lambda _: None))
    link.update(setup.settings.network, setup.grants, host_values)
    link.rules.is_resumed = memory is not None
    return link


def make_volume_link(
    volumes: Sequence[Mount], folder: Path, memory: Memory | None
) -> "VolumeLink | None":
    """Return the link to a volume server, or None if the machine needs none.

    A resumed guest keeps its server, even if no volume is granted any more.
    """
    if not (volumes or (memory and memory.needs.get(RELAY_NEED) == "present")):
        return None
    from smolpack.machine.volume_link import VolumeLink  # a boot with no volume need not load it

    return VolumeLink(volumes, folder)


def make_vm_config(
    bundle: OpenedBundle,
    setup: Setup,
    disks: Mapping[str, Disk],
    wiring: Wiring,
    host_name: str,
) -> VmConfig:
    config = bundle.config
    settings = setup.over(config.settings)
    kit = KitFiles(
        config.parts["kernel"].index + config.parts["initramfs"].index,
        config.kit.modules,
        lambda: (part_file(bundle, "kernel"), part_file(bundle, "initramfs")),
    )
    return VmConfig(
        architecture=config.architecture,
        cpus=settings.cpus or min(_DEFAULT_CPUS, usable_cores()),
        memory_mib=_memory_mib(settings),
        kit=kit,
        disks=disks,
        wiring=wiring,
        host_name=host_name,
        accel=setup.accel,
    )


def _memory_mib(settings: Settings) -> int:
    memory = settings.memory or min(_DEFAULT_MEMORY_MIB, total_memory_mib() // 2 // 64 * 64)
    if memory < _LEAST_MEMORY_MIB:
        report.note(
            f"memory is raised to {_LEAST_MEMORY_MIB} MiB, the minimum that the kernel needs to "
            "boot"
        )
    return max(memory, _LEAST_MEMORY_MIB)
