"""Sets up a booted guest as a machine: its disks, mounts, host name and network."""

import struct
from collections.abc import Iterator, Mapping, Sequence

from smolpack.errors import GuestError
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest import defaults, seeds
from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import BARE_ROOT, DISKS, STREAMS, WINDOW, WORKSPACE
from smolpack.guest.protocol import EEXIST, EINVAL, ENODEV, ENOENT, MAX_BLOCK, Ask, Request
from smolpack.guest.steps import (
    BIND,
    INERT,
    NOATIME,
    NODEV,
    NOEXEC,
    NOSUID,
    READ_ONLY,
    REMOUNT,
    Step,
    ioctl,
    make_folder,
    mount,
    perform,
    read,
    write,
)
from smolpack.limits import GIB
from smolpack.support import report, subnet

ROOTFS = "disks/rootfs"
HOSTS_MARK = b"\t# this machine"  # marks smolpack's line in /etc/hosts

_MOST_DISKS = len((*DISKS, WINDOW, STREAMS))
_GROW_EXT4, _BLOCK = 0x40086610, 4096
_SET_INTERFACE_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49

# spec/machine.md fixes these options, since they determine how a delta is interpreted.
_OVERLAY_OPTIONS = (
    "lowerdir=disks/rootfs,upperdir=disks/delta/upper,workdir=disks/delta/work,"
    "redirect_dir=on,index=off,metacopy=off,xino=on"
)
_SYSTEM_MOUNTS = (
    ("/proc", "proc", INERT, ""),
    ("/sys", "sysfs", INERT, ""),
    ("/dev", "devtmpfs", NOSUID, "mode=0755"),
    ("/dev/pts", "devpts", NOSUID | NOEXEC, "gid=5,mode=0620,ptmxmode=0666"),
    ("/dev/shm", "tmpfs", NOSUID | NODEV, "mode=1777"),
)
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost\n"
_GROWTH_STAGE = 32 * GIB
_ITABLE_WAIT_FACTOR = (
    100_000  # ext4 waits this many times as long as it took to zero one inode table
)

# Linux values, which may differ from the host's.
_ADD_ROUTE, _SET_FLAGS, _SET_ADDRESS, _SET_MASK = 0x890B, 0x8914, 0x8916, 0x891C
_UP_BROADCAST_RUNNING, _ROUTE_UP_BY_GATEWAY = 0x43, 0x3
_AF_INET = 2

_RESOLV_CONF, _OUR_RESOLV_CONF = "/etc/resolv.conf", "/run/resolv.conf"
# Where /etc/resolv.conf links to in images that expect a daemon to populate /run.
_RESOLVER_FOLDERS = ("systemd", "systemd/resolve", "resolvconf", "NetworkManager", "connman")


def prepare_kernel(channel: Channel) -> None:
    """Do all of the setup that needs no disk."""
    loopback = struct.pack("<16sH22x", b"lo", _UP_LOOPBACK_RUNNING)
    steps = [make_folder("/proc"), mount("proc", "/proc", "proc", INERT), *defaults.early_steps()]
    perform(channel, [*steps, ioctl("bring up loopback", "", _SET_INTERFACE_FLAGS, loopback)])


def release_disks(channel: Channel, extra_devices: int) -> None:
    """Unbind the disk driver before a save, or it would keep the placeholder disks' sizes."""
    perform(channel, _driver_steps("unbind", extra_devices))


def probe_disks(channel: Channel, extra_devices: int) -> None:
    perform(channel, _driver_steps("bind", extra_devices))


def open_fixed_disks(channel: Channel, devices: Mapping[str, str]) -> None:
    """Mount the rootfs, and open any stream disk. Neither keeps anything from an earlier start."""
    steps = [mount(devices["rootfs"], ROOTFS, "erofs", READ_ONLY)]
    if device := devices.get(STREAMS):
        steps.append(Step("open its stream disk", Request(Ask.OPEN_STREAM_DISK, (), (device,))))
    perform(channel, steps)


def mount_machine(
    channel: Channel, devices: Mapping[str, str], sizes: Mapping[str, tuple[int, int]]
) -> None:
    """Mount the other disks. `sizes` has each filesystem's size, and the size to grow it to."""
    steps = []
    for name in WRITABLE_DISKS:
        # Inode tables need no zeroing, and zeroing them would fill the disk's file.
        steps.append(mount(devices[name], f"disks/{name}", "ext4", NOATIME, "noinit_itable"))
        old, new = sizes[name]
        if old < new:
            steps += _resize_steps(name, old, new)
    steps += [
        mount("overlay", "machine", "overlay", NOATIME, _OVERLAY_OPTIONS),
        Step("enter its root", Request(Ask.ENTER_ROOT, (), ("machine",))),
        mount("/", BARE_ROOT, "", BIND),
    ]
    perform(channel, [*steps, *_system_setup()])


def name_host(channel: Channel, name: str) -> None:
    """Set the host name, and add it to /etc/hosts.

    Images leave /etc/hosts to the runtime, and `sudo` looks up the host's own name.
    """
    naming = write("/proc/sys/kernel/hostname", name.encode())
    old = perform(channel, [naming, read("/etc/hosts")])[-1]
    if _hosts_line(name) not in old and len(old) < MAX_BLOCK:
        steps = [make_folder("/etc"), write("/etc/hosts", hosts_file(old, name), 0o644)]
        perform(channel, [step.optional() for step in steps])


def hosts_file(old: bytes, name: str) -> bytes:
    """Return an /etc/hosts with the image's lines, and one for the machine's own name."""
    lines = (old or _LOCALHOST).removesuffix(b"\n").split(b"\n")
    return b"".join(line + b"\n" for line in lines if not line.endswith(HOSTS_MARK)) + _hosts_line(
        name
    )


def _hosts_line(name: str) -> bytes:
    return b"127.0.1.1\t" + name.encode() + HOSTS_MARK + b"\n"


def _resize_steps(disk: str, old: int, new: int) -> Iterator[Step]:
    path = f"disks/{disk}"
    # Without lazy initialisation, ext4 zeroes the new inode tables as it grows.
    yield mount("", path, "", REMOUNT | NOATIME, f"init_itable={_ITABLE_WAIT_FACTOR}")
    # Grow in stages: init cannot answer during a resize, and a long silence counts as a hang.
    for size in [*range(old + _GROWTH_STAGE, new, _GROWTH_STAGE), new]:
        step = ioctl(f"grow its {disk}", path, _GROW_EXT4, struct.pack("<Q", size // _BLOCK))
        # An earlier, interrupted start may already have grown past this stage.
        yield step if size == new else step.tolerating(EINVAL)
    yield mount("", path, "", REMOUNT | NOATIME, "noinit_itable")


def _system_setup() -> Iterator[Step]:
    """Yield the steps that set up /proc, /dev and other standard paths, and the workspace."""
    for path, kind, flags, options in _SYSTEM_MOUNTS:
        yield make_folder(path)
        yield mount(kind, path, kind, flags, options)
    yield from seeds.steps()
    yield mount("cgroup2", "/sys/fs/cgroup", "cgroup2", INERT).tolerating(ENODEV)
    yield make_folder("/run/lock", 0o1777)
    yield make_folder(WORKSPACE)
    yield mount("disks/workspace/workspace", WORKSPACE, "", BIND)
    yield from defaults.steps()


def find_disks(channel: Channel, wanted: Sequence[str]) -> dict[str, str]:
    """Find the disks by serial number, since the two VM types number devices in opposite orders."""
    names = [f"vd{chr(ord('a') + position)}" for position in range(_MOST_DISKS)]
    serials = perform(channel, [read(f"/sys/block/{name}/serial") for name in names])
    devices = {
        serial.decode("latin-1"): f"/dev/{name}"
        for serial, name in zip(serials, names, strict=True)
    }
    if not devices.keys() >= set(wanted):
        raise GuestError("the guest cannot see its disks", "Use a kernel that has VIRTIO_BLK.")
    return devices


def _driver_steps(action: str, extra_devices: int) -> list[Step]:
    # Try every device. Those that are not disks return ENODEV.
    path = f"/sys/bus/virtio/drivers/virtio_blk/{action}"
    return [
        write(path, f"virtio{number}".encode()).tolerating(ENODEV)
        for number in range(1 + len(DISKS) + extra_devices)  # the channel is a device too
    ]


def configure_guest(channel: Channel) -> None:
    """Configure eth0 and DNS once the disks are mounted. This needs no program in the image."""
    no_ipv6 = write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", b"1").request
    _, reply = channel.call([no_ipv6, _interface(_SET_ADDRESS, _address(subnet.GUEST))])
    if reply.status == -ENODEV:
        raise GuestError("the guest has no network device", "Use a kernel that has VIRTIO_NET.")
    anywhere = _address("0.0.0.0")
    route = struct.pack(
        "<8x16s16s16sH62x", anywhere, _address(subnet.GATEWAY), anywhere, _ROUTE_UP_BY_GATEWAY
    )
    nameserver = f"nameserver {subnet.RESOLVER}\n".encode()
    perform(
        channel,
        [
            Step("set its netmask", _interface(_SET_MASK, _address(subnet.MASK))),
            Step("bring up eth0", _interface(_SET_FLAGS, struct.pack("<H", _UP_BROADCAST_RUNNING))),
            ioctl("add its route", "", _ADD_ROUTE, route).tolerating(EEXIST),
            Step("configure its DNS resolver", write(_OUR_RESOLV_CONF, nameserver, 0o644).request),
        ],
    )
    _cover_resolv_conf(channel)


def _cover_resolv_conf(channel: Channel) -> None:
    """Bind-mount over /etc/resolv.conf, so that the disk keeps the image's file.

    If the file is missing, an empty one is created as the mount point.
    """
    cover = mount(_OUR_RESOLV_CONF, _RESOLV_CONF, "", BIND).request
    create = write(_RESOLV_CONF, b"", 0o644).request
    remedies = (
        [make_folder("/etc").request],
        [make_folder(f"/run/{name}").request for name in _RESOLVER_FOLDERS],
        [Request(Ask.REMOVE, (), (_RESOLV_CONF,))],  # the symlink is still dangling
    )
    status = channel.call([cover])[-1].status
    for remedy in remedies:
        if status == -ENOENT:
            status = channel.call([*remedy, create, cover])[-1].status
    if status:
        report.note(f"cannot replace {_RESOLV_CONF}; to look up names, use {subnet.RESOLVER}")


def _interface(command: int, value: bytes) -> Request:
    return Request(Ask.IOCTL, (command,), ("",), struct.pack("<16s24s", b"eth0", value))


def _address(text: str) -> bytes:
    return struct.pack("<H2x4B8x", _AF_INET, *map(int, text.split(".")))
