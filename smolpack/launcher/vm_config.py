"""The types that describe a VM: its kit, disks, devices and saved memory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple

from smolpack.smolfile.syntax import PortMapping

Accel = Literal["auto", "hardware", "emulate"]

RAM, DEVICES = "ram", "devices"  # the files of a guest that has been saved
NIC_NEED, RELAY_NEED, LAUNCHER_NEED = "network device", "volume device", "launcher"
BALLOON_NEED, STREAMS_NEED = "balloon device", "stream disk"


class Share(NamedTuple):
    """A host folder that QEMU serves with 9p."""

    path: str
    read_only: bool


def share_tag(number: int) -> str:
    return f"share{number}"


class Relay(NamedTuple):
    """The devices through which the guest's init reaches the volume server."""

    port: int  # a socket's descriptor
    window: Path  # the file of a disk that carries large reads and writes


class Nic(NamedTuple):
    descriptors: tuple[int, ...] = (0, 0)  # inherited by QEMU: the guest side, then the outside
    forwards: tuple[PortMapping, ...] = ()


class KitFiles(NamedTuple):
    identity: str
    modules: Mapping[str, Sequence[str]]
    files: Callable[[], tuple[Path, Path]]  # the kernel and the initramfs; a resume needs neither


class Export(NamedTuple):
    """A disk that is served over NBD. If `read` returns None, the guest gets an I/O error."""

    size: int
    read: Callable[[int, int], bytes | None]
    is_waiting: Callable[[], bool]


class Disk(NamedTuple):
    """A disk based on a raw file. Unless `direct`, the file is immutable and identified by name."""

    path: Path
    size: int  # the size that the guest sees, which may exceed the file's
    direct: bool = False
    export: Export | None = None  # serves the bytes while the file does not exist
    overlays: tuple[Path, ...] = ()  # a persistent disk's qcow2 files, top first
    filesystem_size: int | None = None  # set if the guest has grown the filesystem in the overlays

    @property
    def stored_size(self) -> int:
        return self.filesystem_size or (
            self.export.size if self.export else self.path.stat().st_size
        )


class Wiring(NamedTuple):
    """A VM's connections to its host, other than its disks."""

    plug: Callable[[], AbstractContextManager[Nic]] | None = None  # called for each QEMU
    shares: Sequence[Share] = ()
    locks: Sequence[int] = ()
    on_console: Callable[[bytes], None] = lambda _: None
    relay: Relay | None = None


class Memory(NamedTuple):
    needs: Mapping[str, str]  # what the VM that resumes it must match
    files: Callable[[], tuple[Path, Path]]  # the RAM and the devices' state
    held_secrets: bool = False
    is_original: bool = False  # it is a suspended machine's own, so no copy competes for its locks

    @classmethod
    def in_folder(cls, folder: Path, needs: Mapping[str, str], held_secrets: bool) -> "Memory":
        return cls(needs, lambda: (folder / RAM, folder / DEVICES), held_secrets)

    def mismatch(self, offered: Mapping[str, str]) -> str | None:
        # The first release had neither.
        needs = {key: "absent" for key in (BALLOON_NEED, STREAMS_NEED) if key in offered}
        needs.update(self.needs)
        if RELAY_NEED in offered and RELAY_NEED not in needs:
            # The first release hashed its init too. That init serves a machine with no volumes.
            needs = {**needs, RELAY_NEED: "absent", LAUNCHER_NEED: offered[LAUNCHER_NEED]}
        for key in {**offered, **needs}:
            if (saved := needs.get(key)) != offered.get(key):
                return f"its {key} was {saved}, and here it is {offered.get(key)}"
        return None


class VmConfig(NamedTuple):
    architecture: str
    cpus: int
    memory_mib: int
    kit: KitFiles
    disks: Mapping[str, Disk]  # by the names in `guest.DISKS`
    wiring: Wiring
    host_name: str
    accel: Accel = "auto"
    cold: bool = False
    memory: Memory | None = None
