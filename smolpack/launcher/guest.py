"""What the host has the guest's init do, from its first answer to a machine that is ready."""

import itertools
import os
import struct
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from smolpack.errors import GuestError
from smolpack.launcher.channel import Channel
from smolpack.launcher.protocol import (
    EEXIST,
    EINVAL,
    ENODEV,
    MAX_BLOCK,
    Ask,
    Program,
    Request,
    describe_errno,
)

DISKS = ("rootfs", "delta", "workspace")
WORKSPACE = "/workspace"
IN_MEMORY = ("/dev", "/run", "/tmp")
CGROUPS = "sys/fs/cgroup"
OUR_CGROUP = f"{CGROUPS}/machine"
BARE_ROOT = "disks/root"  # the machine's root with nothing mounted on it, by init's own path

READ_ONLY, _NOSUID, NODEV, _NOEXEC, _NOATIME, BIND = 1, 2, 4, 8, 1024, 4096
_INERT = _NOSUID | NODEV | _NOEXEC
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
    ("/dev/shm", "tmpfs", _NOSUID | NODEV, "mode=1777"),
    ("/tmp", "tmpfs", _NOSUID | NODEV, "mode=1777"),
    ("/run", "tmpfs", _NOSUID | NODEV, "mode=0755"),
)
_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_LOCALHOST = b"127.0.0.1\tlocalhost\n::1\tlocalhost\n"
_OUR_LINE = b"\t# this machine\n"
_GRACE_POLL = 0.02
_HANG_UP, _TERMINATE = 1, 15
# By default these wake an idle guest three times a second.
_CALM = (("compaction_proactiveness", b"0"), ("stat_interval", b"30"))
_GROWTH_STAGE = 32 << 30
_REMOUNT = 32
_SELDOM = 100_000  # ext4 rests so many times as long as one table took to zero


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
    """Waits until init answers, and puts it in the cgroup that its children are to be in."""
    steps = [
        mount("cgroup2", CGROUPS, "cgroup2", _INERT),
        make_folder(OUR_CGROUP),
        write(f"{OUR_CGROUP}/cgroup.procs", b"1"),
    ]
    perform(channel, [step._replace(harmless=None) for step in steps])


def refresh(channel: Channel) -> None:
    """Comes first after a resume: every clone wakes with one time and one random state."""
    seed = os.urandom(64)
    entropy = struct.pack("<ii", 8 * len(seed), len(seed)) + seed
    perform(
        channel,
        [
            ioctl("add entropy", "/dev/urandom", _ADD_ENTROPY, entropy),
            ioctl("reseed its random numbers", "/dev/urandom", _RESEED),
            set_clock(),
        ],
    )


def set_clock() -> Step:
    return Step("set its clock", Request(Ask.SET_CLOCK, divmod(time.time_ns(), 10**9)))


def release_disks(channel: Channel, extra_devices: int) -> None:
    """Before a save. A driver that had seen the placeholders would keep their sizes."""
    perform(channel, _driver_steps("unbind", extra_devices))


def probe_disks(channel: Channel, extra_devices: int) -> None:
    perform(channel, _driver_steps("bind", extra_devices))


def mount_machine(channel: Channel, growth: Mapping[str, tuple[int, int]]) -> None:
    """`growth` has the old and new size of each filesystem that is smaller than its disk."""
    devices = _find_disks(channel)
    steps = [mount(devices["rootfs"], "disks/rootfs", "erofs", READ_ONLY)]
    for disk in DISKS[1:]:
        # Inode tables need no zeroing, and zeroing them would fill the disk's file.
        steps.append(mount(devices[disk], f"disks/{disk}", "ext4", _NOATIME, "noinit_itable"))
    for disk, (old, new) in growth.items():
        # Unless it may put that off, ext4 zeroes the new tables as it grows.
        steps.append(_remount(disk, f"init_itable={_SELDOM}"))
        # In stages, since init cannot answer during one, and a long silence is taken for a hang.
        for size in [*range(old + _GROWTH_STAGE, new, _GROWTH_STAGE), new]:
            blocks = struct.pack("<Q", size >> 12)
            step = ioctl(f"grow its {disk}", f"disks/{disk}", _GROW_EXT4, blocks)
            # An earlier start that was cut short may have got further.
            steps.append(step if size == new else step._replace(harmless=EINVAL))
        steps.append(_remount(disk, "noinit_itable"))
    steps += [
        mount("overlay", "machine", "overlay", _NOATIME, _OVERLAY_OPTIONS),
        Step("enter its root", Request(Ask.ENTER_ROOT, (), ("machine",))),
        mount("/", BARE_ROOT, "", BIND),
    ]
    for path, kind, flags, options in _SYSTEM_MOUNTS:
        steps += [make_folder(path), mount(kind, path, kind, flags, options)]
    steps += [
        mount("cgroup2", "/sys/fs/cgroup", "cgroup2", _INERT)._replace(harmless=ENODEV),
        make_folder("/run/lock", 0o1777),
        make_folder(WORKSPACE),
        mount("disks/workspace/workspace", WORKSPACE, "", BIND),
        *(
            Step(
                f"link /dev/{name}",
                Request(Ask.MAKE_LINK, (), (f"/proc/self/fd{fd}", f"/dev/{name}")),
            )
            for name, fd in _DEVICE_LINKS.items()
        ),
        *(write(f"/proc/sys/vm/{key}", value)._replace(harmless=None) for key, value in _CALM),
        ioctl(
            "bring up loopback",
            "",
            _SET_INTERFACE_FLAGS,
            struct.pack("<16sH22x", b"lo", _UP_LOOPBACK_RUNNING),
        ),
    ]
    perform(channel, steps)


def _remount(disk: str, options: str) -> Step:
    return mount("", f"disks/{disk}", "", _REMOUNT | _NOATIME, options)


def name_host(channel: Channel, name: str) -> None:
    """Images leave /etc/hosts to whatever runs them, and `sudo` looks the host's own name up."""
    naming = write("/proc/sys/kernel/hostname", name.encode())
    old = perform(channel, [naming, read("/etc/hosts")])[-1]
    lines = (old or _LOCALHOST).removesuffix(b"\n").split(b"\n")
    theirs = b"".join(line + b"\n" for line in lines if not (line + b"\n").endswith(_OUR_LINE))
    ours = b"127.0.1.1\t" + name.encode() + _OUR_LINE
    if ours not in old and len(old) < MAX_BLOCK:
        wishes = [make_folder("/etc"), write("/etc/hosts", theirs + ours, 0o644)]
        perform(channel, [step._replace(harmless=None) for step in wishes])


def ask_all_to_end(channel: Channel, is_late: Callable[[], bool]) -> None:
    """Waits until they have, or the time is up. An interactive shell heeds only the hang-up."""
    signals = [_TERMINATE, _HANG_UP]
    while not channel.call([Request(Ask.SIGNAL_ALL, (each,)) for each in signals])[-1].status:
        if is_late():
            return
        time.sleep(_GRACE_POLL)
        signals = [0]


def sync(channel: Channel) -> None:
    perform(channel, [Step("sync its disks", Request(Ask.SYNC))])


def settle_disks(channel: Channel) -> None:
    """Ends every process and leaves both filesystems clean, with empty journals."""
    perform(channel, [Step("end its processes", Request(Ask.END_ALL)), *freezes()])


def freezes() -> list[Step]:
    return [ioctl(f"freeze its {disk}", f"disks/{disk}", _FREEZE) for disk in DISKS[1:]]


def read_files(channel: Channel, paths: Sequence[str], limit: int) -> list[bytes]:
    """A file that cannot be read is empty."""
    contents = perform(channel, [read(path) for path in paths])
    for position, path in enumerate(paths):
        block = contents[position]
        while len(block) == MAX_BLOCK and len(contents[position]) < limit:
            (block,) = perform(channel, [read(path, len(contents[position]))])
            contents[position] += block
    return contents


def make_folder(path: str, mode: int = 0o755) -> Step:
    return Step(f"make {path}", Request(Ask.MAKE_FOLDER, (mode,), (path,)), EEXIST)


def make_folders(path: str) -> list[Step]:
    """With its parents."""
    first, *names = path.split("/")
    paths = itertools.accumulate([first, *(f"/{name}" for name in names if name)])
    return [make_folder(each) for each in paths if each]


def adopt(path: str, uid: int, gid: int) -> Step:
    return Step(f"give {path} to its user", Request(Ask.ADOPT, (uid, gid), (path,)))


def _find_disks(channel: Channel) -> dict[str, str]:
    """By serial number, since the two kinds of VM number their devices in opposite orders."""
    names = [f"vd{chr(ord('a') + position)}" for position in range(len(DISKS))]
    serials = perform(channel, [read(f"/sys/block/{name}/serial") for name in names])
    devices = {
        serial.decode("latin-1"): f"/dev/{name}"
        for serial, name in zip(serials, names, strict=True)
    }
    if devices.keys() != set(DISKS):
        raise GuestError("the guest cannot see its disks", "Its kernel needs VIRTIO_BLK.")
    return devices


def _driver_steps(action: str, extra_devices: int) -> list[Step]:
    # Each device is tried, and those that are no disk refuse.
    path = f"/sys/bus/virtio/drivers/virtio_blk/{action}"
    return [
        write(path, f"virtio{number}".encode())._replace(harmless=ENODEV)
        for number in range(1 + len(DISKS) + extra_devices)  # the channel is one
    ]


def spawn(
    paths: Sequence[str],
    arguments: Sequence[str],
    environment: Sequence[str] = (),
    *,
    program: Program = Program.COMMAND,
    folder: str = "/",
    terminal: tuple[int, int] | None = None,
    user: tuple[int, int] = (0, 0),
    groups: Sequence[int] = (),
) -> Request:
    counts = map(len, (paths, arguments, environment))
    screen = (terminal is not None, *(terminal or (0, 0)))
    numbers = (program, _checksum(arguments), *screen, *user, *counts, *groups)
    return Request(Ask.SPAWN, numbers, (folder, *paths, *arguments, *environment))


def attach(arguments: Sequence[str]) -> Request:
    return Request(Ask.ATTACH, (_checksum(arguments),))


def _checksum(arguments: Sequence[str]) -> int:
    return zlib.crc32(ascii(tuple(arguments)).encode()) or 1


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> Step:
    request = Request(Ask.MOUNT, (flags,), (source, target, kind, options))
    return Step(f"mount {target.removeprefix('disks/')}" + (f" ({kind})" if kind else ""), request)


def ioctl(purpose: str, path: str, command: int, argument: bytes = b"") -> Step:
    return Step(purpose, Request(Ask.IOCTL, (command,), (path,), argument))


def write(path: str, data: bytes, create_mode: int = 0) -> Step:
    return Step(f"write {path}", Request(Ask.WRITE, (create_mode,), (path,), data))


def read(path: str, offset: int = 0) -> Step:
    return Step(f"read {path}", Request(Ask.READ, (offset,), (path,)), None)
