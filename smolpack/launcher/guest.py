"""What the host has the guest's init do, from its first answer to a machine that is ready."""

import os
import struct
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from smolpack.errors import GuestError
from smolpack.launcher.channel import Channel
from smolpack.launcher.protocol import EEXIST, ENODEV, MAX_BLOCK, Ask, Request, describe_errno

DISKS = ("rootfs", "delta", "workspace")
WORKSPACE = "/workspace"
HOST_NAME = "smolpack"

_RDONLY, _NOSUID, _NODEV, _NOEXEC, _NOATIME, _BIND = 1, 2, 4, 8, 1024, 4096
_INERT = _NOSUID | _NODEV | _NOEXEC
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_GROW_EXT4, _FREEZE = 0x40086610, 0xC0045877
_SET_INTERFACE_FLAGS, _UP_LOOPBACK_RUNNING = 0x8914, 0x49

# spec/machine.md fixes these, since they decide what a delta means.
_OVERLAY_OPTIONS = (
    "lowerdir=disks/rootfs,upperdir=disks/delta/upper,workdir=disks/delta/work,"
    "redirect_dir=on,index=off,metacopy=off,xino=on"
)
_SYSTEM_MOUNTS = (
    ("/proc", "proc", _INERT, ""),
    ("/sys", "sysfs", _INERT, ""),
    ("/dev", "devtmpfs", _NOSUID, "mode=0755"),
    ("/dev/pts", "devpts", _NOSUID | _NOEXEC, "gid=5,mode=0620,ptmxmode=0666"),
    ("/dev/shm", "tmpfs", _NOSUID | _NODEV, "mode=1777"),
    ("/tmp", "tmpfs", _NOSUID | _NODEV, "mode=1777"),
    ("/run", "tmpfs", _NOSUID | _NODEV, "mode=0755"),
)
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_HOSTS = f"127.0.0.1\tlocalhost {HOST_NAME}\n::1\tlocalhost\n".encode()
_GROWTH_STAGE = 32 << 30
_VIRTIO_DEVICES = range(1 + len(DISKS))  # the channel is one of them


class Step(NamedTuple):
    """`harmless` is the errno that is no failure, or None if none is one."""

    purpose: str
    request: Request
    harmless: int | None = 0


def perform(channel: Channel, steps: Sequence[Step]) -> list[bytes]:
    replies = channel.call([step.request for step in steps])
    for step, reply in zip(steps, replies, strict=True):
        if step.harmless is not None and reply.status not in (0, -step.harmless):
            raise GuestError(f"the guest cannot {step.purpose}: {describe_errno(-reply.status)}")
    return [reply.data for reply in replies]


def greet(channel: Channel) -> None:
    """Waits until init answers."""
    channel.call([Request(Ask.PING)])


def refresh(channel: Channel) -> None:
    """Comes first after a resume: every clone wakes with one time and one random state."""
    seed = os.urandom(64)
    entropy = struct.pack("<ii", 8 * len(seed), len(seed)) + seed
    perform(
        channel,
        [
            _ioctl("add entropy", "/dev/urandom", _ADD_ENTROPY, entropy),
            _ioctl("reseed its random numbers", "/dev/urandom", _RESEED),
            Step("set its clock", Request(Ask.SET_CLOCK, divmod(time.time_ns(), 10**9))),
        ],
    )


def release_disks(channel: Channel) -> None:
    """Before a save. A driver that had seen the placeholders would keep their sizes."""
    perform(channel, _driver_steps("unbind"))


def probe_disks(channel: Channel) -> None:
    perform(channel, _driver_steps("bind"))


def mount_machine(channel: Channel, growth: Mapping[str, tuple[int, int]]) -> None:
    """`growth` has the old and new size of each filesystem that is smaller than its disk."""
    devices = _find_disks(channel)
    steps = [_mount(devices["rootfs"], "disks/rootfs", "erofs", _RDONLY)]
    for disk in DISKS[1:]:
        # Inode tables need no zeroing, and zeroing them would fill the disk's file.
        steps.append(_mount(devices[disk], f"disks/{disk}", "ext4", _NOATIME, "noinit_itable"))
    for disk, (old, new) in growth.items():
        # In stages, since init cannot answer during one, and a long silence is taken for a hang.
        for size in [*range(old + _GROWTH_STAGE, new, _GROWTH_STAGE), new]:
            blocks = struct.pack("<Q", size >> 12)
            steps.append(_ioctl(f"grow its {disk}", f"disks/{disk}", _GROW_EXT4, blocks))
    steps += [
        _mount("overlay", "machine", "overlay", _NOATIME, _OVERLAY_OPTIONS),
        Step("enter its root", Request(Ask.ENTER_ROOT, (), ("machine",))),
    ]
    for path, kind, flags, options in _SYSTEM_MOUNTS:
        steps += [make_folder(path), _mount(kind, path, kind, flags, options)]
    steps += [
        _mount("cgroup2", "/sys/fs/cgroup", "cgroup2", _INERT)._replace(harmless=ENODEV),
        make_folder("/run/lock", 0o1777),
        make_folder(WORKSPACE),
        _mount("disks/workspace/workspace", WORKSPACE, "", _BIND),
        *(
            Step(
                f"link /dev/{name}",
                Request(Ask.MAKE_LINK, (), (f"/proc/self/fd{fd}", f"/dev/{name}")),
            )
            for name, fd in _DEVICE_LINKS.items()
        ),
        _write("/proc/sys/kernel/hostname", HOST_NAME.encode()),
        _ioctl(
            "bring up loopback",
            "",
            _SET_INTERFACE_FLAGS,
            struct.pack("<16sH22x", b"lo", _UP_LOOPBACK_RUNNING),
        ),
        _read("/etc/hosts"),
    ]
    # Images leave this file to whatever runs them, and without it `localhost` has no address.
    if not perform(channel, steps)[-1]:
        wishes = [make_folder("/etc"), _write("/etc/hosts", _HOSTS, 0o644)]
        perform(channel, [step._replace(harmless=None) for step in wishes])


def settle_disks(channel: Channel) -> None:
    """Ends every process and leaves both filesystems clean, with empty journals."""
    freezes = [_ioctl(f"flush its {disk}", f"disks/{disk}", _FREEZE) for disk in DISKS[1:]]
    perform(channel, [Step("end its processes", Request(Ask.END_ALL)), *freezes])


def read_files(channel: Channel, paths: Sequence[str], limit: int) -> list[bytes]:
    """A file that cannot be read is empty."""
    contents = perform(channel, [_read(path) for path in paths])
    for position, path in enumerate(paths):
        block = contents[position]
        while len(block) == MAX_BLOCK and len(contents[position]) < limit:
            (block,) = perform(channel, [_read(path, len(contents[position]))])
            contents[position] += block
    return contents


def make_folder(path: str, mode: int = 0o755) -> Step:
    return Step(f"make {path}", Request(Ask.MAKE_FOLDER, (mode,), (path,)), EEXIST)


def adopt(path: str, uid: int, gid: int) -> Step:
    return Step(f"give {path} to its user", Request(Ask.ADOPT, (uid, gid), (path,)))


def _find_disks(channel: Channel) -> dict[str, str]:
    """By serial number, since the two kinds of VM number their devices in opposite orders."""
    names = [f"vd{chr(ord('a') + position)}" for position in range(len(DISKS))]
    serials = perform(channel, [_read(f"/sys/block/{name}/serial") for name in names])
    devices = {
        serial.decode("latin-1"): f"/dev/{name}"
        for serial, name in zip(serials, names, strict=True)
    }
    if devices.keys() != set(DISKS):
        raise GuestError("the guest cannot see its disks", "Its kernel needs VIRTIO_BLK.")
    return devices


def _driver_steps(action: str) -> list[Step]:
    # Each device is tried, and the one that is no disk refuses.
    path = f"/sys/bus/virtio/drivers/virtio_blk/{action}"
    return [
        _write(path, f"virtio{number}".encode())._replace(harmless=ENODEV)
        for number in _VIRTIO_DEVICES
    ]


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> Step:
    request = Request(Ask.MOUNT, (flags,), (source, target, kind, options))
    return Step(f"mount {target.removeprefix('disks/')}" + (f" ({kind})" if kind else ""), request)


def _ioctl(purpose: str, path: str, command: int, argument: bytes = b"") -> Step:
    return Step(purpose, Request(Ask.IOCTL, (command,), (path,), argument))


def _write(path: str, data: bytes, create_mode: int = 0) -> Step:
    return Step(f"write {path}", Request(Ask.WRITE, (create_mode,), (path,), data))


def _read(path: str, offset: int = 0) -> Step:
    return Step(f"read {path}", Request(Ask.READ, (offset,), (path,)), None)
