"""Builds QEMU's command line, as a pure function of the host, the guest and the accelerator."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from smolpack.errors import LaunchError
from smolpack.launcher.vm_config import Nic, Share, share_tag
from smolpack.smolfile.syntax import PortMapping
from smolpack.support import subnet

EMULATION = "tcg"


class Row(NamedTuple):
    machine: str
    cpu: str
    kernel_options: str
    uses_pci: bool = False


# Option ROMs stay on: most builds have SeaBIOS, which needs one to start a kernel.
_MICROVM = "microvm,acpi=on,rtc=on"
# For builds that lack microvm, as RHEL's does. The guest needs none of the PC's own devices.
_Q35 = "q35,smm=off,sata=off,smbus=off,vmport=off"
_X86_KERNEL = "console=ttyS0 reboot=triple pci=off i8042.noaux i8042.nokbd i8042.nopnp"
_ARM_KERNEL = "console=ttyAMA0"

# With FSRM, ERMS or REP_GOOD, the kernel copies memory with instructions that are slow to emulate.
# Linux 6.1 hangs if it has FSRM without ERMS. FSRM is first, as old kernels read only one number.
_NO_STRING_COPIES = "clearcpuid=580,297,112"

# Emulated CPUs do not speculate, so mitigations would only cost time.
# Five-level paging is slow to emulate, and so is pointer authentication, which Neoverse N1 lacks.
_EMULATED_X86 = Row(
    _MICROVM, "max,la57=off", f"{_X86_KERNEL} mitigations=off no_timer_check {_NO_STRING_COPIES}"
)
_EMULATED_ARM = Row("virt,gic-version=3", "neoverse-n1", f"{_ARM_KERNEL} mitigations=off")

# (host system, host CPU, guest CPU, accelerator)
TABLE: dict[tuple[str, str, str, str], Row] = {
    ("linux", "amd64", "amd64", "kvm"): Row(_MICROVM, "host", _X86_KERNEL),
    ("linux", "arm64", "arm64", "kvm"): Row("virt,gic-version=max", "host", _ARM_KERNEL),
    # QEMU's HVF for x86 aborts on 1 GiB pages, and guests fault on AVX-512.
    ("darwin", "amd64", "amd64", "hvf"): Row(
        _MICROVM, "host,pdpe1gb=off,avx512vl=off", _X86_KERNEL
    ),
    ("darwin", "arm64", "arm64", "hvf"): Row("virt,gic-version=3", "host", _ARM_KERNEL),
    # WHPX has no `host` model.
    ("windows", "amd64", "amd64", "whpx"): Row(_MICROVM, "Nehalem", _X86_KERNEL),
    **{
        (system, host, guest, EMULATION): row
        for system in ("linux", "darwin", "windows")
        for host in ("amd64", "arm64")
        for guest, row in (("amd64", _EMULATED_X86), ("arm64", _EMULATED_ARM))
    },
}

PROGRAMS = {"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}
MACHINE_TYPES = {"amd64": ("microvm", "q35"), "arm64": ("virt",)}  # in order of preference

_ACCELERATOR_OPTIONS = {"whpx": ",kernel-irqchip=off", EMULATION: ",tb-size=256"}
SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class Target(NamedTuple):
    system: str
    host: str
    guest: str
    accelerator: str


class Features(NamedTuple):
    """What a QEMU offers, where builds differ."""

    microvm: bool = True
    neoverse_n1: bool = True
    shares: bool = True
    user_network: bool = True
    # Whether HVF defaults to Apple's interrupt controller on a macOS that has none.
    wants_missing_gic: bool = False
    balloon: bool = True


class Qemu(NamedTuple):
    path: str
    identity: tuple[int, int]  # changes when the program does
    version: str
    accelerators: tuple[str, ...]
    has_sandbox: bool
    machine_type: str
    features: Features


class Hardware(NamedTuple):
    """The virtual hardware that a guest sees. Saved RAM resumes only on identical hardware."""

    target: Target
    cpus: int
    memory_mib: int
    tsc_khz: int | None = None  # the rate of an emulated x86's clock, if known
    features: Features = Features()
    balloon: bool = False  # the device through which a guest reports its free pages
    stream_disk: bool = False

    @property
    def row(self) -> Row:
        row = TABLE.get(self.target)
        if row is None:
            system, host, guest, accelerator = self.target
            raise LaunchError(f"{accelerator} cannot run an {guest} guest on {system}/{host}")
        if row.machine == _MICROVM and not self.features.microvm:
            return Row(_Q35, row.cpu, row.kernel_options.replace(" pci=off", ""), uses_pci=True)
        if row == _EMULATED_ARM and not self.features.neoverse_n1:
            return row._replace(cpu="max,pauth=off")
        return row


class Layer(NamedTuple):
    path: str
    format: str  # always stated, so that QEMU never guesses it from what a guest wrote
    nbd_socket: int | None = None  # an inherited descriptor, to read instead of the path


class Drive(NamedTuple):
    """A drive and its layers, top first. A drive with no layers is a placeholder."""

    serial: str
    read_only: bool
    layers: tuple[Layer, ...] = ()
    durable: bool = False  # if false, the drive is discarded with its VM, so syncs are skipped
    size: int = 1 << 30  # of a placeholder


class Devices(NamedTuple):
    drives: Sequence[Drive]
    nic: Nic | None = None
    shares: Sequence[Share] = ()
    relay_port: int | None = None  # an inherited descriptor


class BootFiles(NamedTuple):
    kernel: str
    initramfs: str


class RamFile(NamedTuple):
    path: str
    shared: bool  # whether the guest's writes reach the file
    # The device state was saved on its own, without a migration's configuration section.
    is_direct_copy: bool = False


class Sockets(NamedTuple):
    """Descriptors that QEMU inherits."""

    monitor: int
    channel: int
    console: int


def hardware_accelerator(system: str, host: str) -> str | None:
    matches = (key[3] for key in TABLE if key[:3] == (system, host, host) and key[3] != EMULATION)
    return next(matches, None)


def qemu_arguments(
    hardware: Hardware,
    devices: Devices,
    sockets: Sockets,
    *,
    boot: BootFiles | None,
    ram: RamFile | None = None,
    sandbox: bool = False,
) -> list[str]:
    """Return QEMU's arguments. With no `boot`, QEMU starts paused and waits for a saved guest."""
    row = hardware.row
    # The kernel needs the PIT only to measure its clock. Left on, it wakes an idle QEMU for ever.
    machine = row.machine + (",pit=off" if hardware.tsc_khz else "")
    options = [
        ("-machine", f"{machine},memory-backend=ram"),
        ("-accel", _accelerator(hardware)),
        ("-cpu", row.cpu),
        ("-smp", str(hardware.cpus)),
        ("-m", f"{hardware.memory_mib}M"),
        ("-display", "none"),
        *([] if row.uses_pci else [("-global", "virtio-mmio.force-legacy=false")]),
        *(("-chardev", f"socket,id={name},fd={fd}") for name, fd in sockets._asdict().items()),
        ("-qmp", "chardev:monitor"),  # not -mon, which QEMU 11.1 deprecates
        ("-serial", "chardev:console"),
        _virtio(row, "serial", f"max_ports={2 if devices.relay_port is None else 3}"),
        ("-device", "virtserialport,chardev=channel,nr=1"),
    ]
    if devices.relay_port is not None:
        options += [
            ("-chardev", f"socket,id=relay,fd={devices.relay_port}"),
            ("-device", "virtserialport,chardev=relay,nr=2"),
        ]
    for drive in devices.drives:
        options += [
            ("-blockdev", json.dumps(block_node(drive.serial, drive))),
            _virtio(row, "blk", f"drive={drive.serial},serial={drive.serial},werror=report"),
        ]
    if devices.nic is not None:
        options += _nic_options(row, devices.nic)
    for number, share in enumerate(devices.shares):
        options += _share_options(row, share_tag(number), share)
    if hardware.balloon:
        # A dropped page reverts to the saved RAM, so the guest must not expect it to be zeroed.
        options.append(_virtio(row, "balloon", "free-page-reporting=on,page-poison=off"))
    # The RAM backend always has the same id, so that any guest can be migrated into a file.
    backend = {"qom-type": "memory-backend-ram", "id": "ram", "size": hardware.memory_mib << 20}
    if ram:
        backend |= {"qom-type": "memory-backend-file", "mem-path": ram.path, "share": ram.shared}
    options.append(("-object", json.dumps(backend)))
    if ram and ram.is_direct_copy:
        options.append(("-global", "migration.send-configuration=off"))
    if boot:
        options += [
            ("-kernel", boot.kernel),
            ("-initrd", boot.initramfs),
            ("-append", _kernel_command_line(row, hardware)),
        ]
    else:
        options.append(("-incoming", "defer"))
    if sandbox:
        options.append(("-sandbox", SANDBOX))
    return [
        "-nodefaults",
        "-no-user-config",
        "-no-reboot",
        *(() if boot else ["-S"]),
        *(word for pair in options for word in pair),
    ]


def _accelerator(hardware: Hardware) -> str:
    name = hardware.target.accelerator
    if name == "hvf" and hardware.features.wants_missing_gic:
        return "hvf,kernel-irqchip=off"
    return name + _ACCELERATOR_OPTIONS.get(name, "")


def _virtio(row: Row, kind: str, options: str) -> tuple[str, str]:
    # A PCI network card would otherwise need a boot ROM, which is packaged separately.
    model = "pci,disable-legacy=on,romfile=" if row.uses_pci else "device"
    return "-device", f"virtio-{kind}-{model},{options}"


def _share_options(row: Row, tag: str, share: Share) -> list[tuple[str, str]]:
    # With no security model, the guest's files are ordinary files owned by the host's user.
    options = f"local,id={tag},security_model=none,multidevs=remap"
    options += ",readonly=on" if share.read_only else ""
    return [
        ("-fsdev", f"{options},path={share.path.replace(',', ',,')}"),
        _virtio(row, "9p", f"fsdev={tag},mount_tag={tag}"),
    ]


def _kernel_command_line(row: Row, hardware: Hardware) -> str:
    # A panic reboots at once, and a reboot ends QEMU.
    line = f"{row.kernel_options} quiet nowatchdog panic=-1 oops=panic rdinit=/init"
    # Nothing loads a policy for AppArmor or TOMOYO, and each would still look at every open.
    line += " lsm=landlock,yama"
    # On a busy host, an emulated kernel can hang while it measures its clock.
    return f"{line} tsc_early_khz={hardware.tsc_khz} tsc=reliable" if hardware.tsc_khz else line


def file_node(name: str) -> str:
    return f"{name}-file"


def block_node(name: str, drive: Drive) -> dict[str, Any]:
    node = {"node-name": name, **_block_node(drive)}
    if drive.layers:
        node["file"]["node-name"] = file_node(name)
    return node


def _block_node(drive: Drive, depth: int = 0) -> dict[str, Any]:
    read_only = drive.read_only or depth > 0
    if not drive.layers:
        return {
            "driver": "null-co",
            "read-only": read_only,
            "read-zeroes": True,
            "size": drive.size,
        }
    layer = drive.layers[depth]
    common: dict[str, object] = {"read-only": read_only, "cache": {"no-flush": not drive.durable}}
    if layer.format == "qcow2" and not read_only:
        common["discard"] = "unmap"
    file = {"driver": "file", "filename": layer.path, "locking": "off", **common}
    if layer.nbd_socket is not None:
        file = {"driver": "nbd", "server": {"type": "fd", "str": str(layer.nbd_socket)}, **common}
    node: dict[str, object] = {"driver": layer.format, "file": file, **common}
    if layer.format == "qcow2":
        # Stated here, so that QEMU never follows a name inside the file.
        node["backing"] = _block_node(drive, depth + 1) if depth + 1 < len(drive.layers) else None
    return node


def _nic_options(row: Row, nic: Nic) -> list[tuple[str, str]]:
    """Return QEMU's options for the network device and the user-mode network.

    Each has its own socket, and only the packet filter joins the two. QEMU needs a hub to
    connect two back ends.
    """
    guest, outside = nic.descriptors
    addresses = f"net={subnet.CIDR},host={subnet.GATEWAY},dhcpstart={subnet.GUEST}"
    return [
        ("-netdev", f"socket,id=guest,fd={guest}"),
        _virtio(row, "net", f"netdev=guest,mac={subnet.GUEST_MAC}"),
        ("-netdev", f"socket,id=outside,fd={outside}"),
        ("-netdev", ",".join(["user,id=user,ipv4=on,ipv6=off", addresses, *_forwards(nic)])),
        ("-netdev", "hubport,id=outside-port,hubid=0,netdev=outside"),
        ("-netdev", "hubport,id=user-port,hubid=0,netdev=user"),
    ]


def _forwards(nic: Nic) -> Iterator[str]:
    return (f"hostfwd={rule}" for mapping in nic.forwards for rule in forward_rules(mapping))


def forward_rules(mapping: PortMapping) -> Iterator[str]:
    for host, guest in zip(mapping.host, mapping.guest, strict=True):
        yield f"{mapping.protocol}:{mapping.address}:{host}-:{guest}"
