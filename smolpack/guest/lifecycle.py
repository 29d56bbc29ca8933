"""The guest's folder layout, and the steps to start, prewarm, resume and stop a guest."""

import os
import struct
import time
from collections.abc import Callable, Sequence

from smolpack.format.disks import WRITABLE_DISKS
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import MAX_BLOCK, Ask, Request, spawn_request
from smolpack.guest.steps import (
    INERT,
    Step,
    ioctl,
    make_folder,
    mount,
    perform,
    read,
    set_clock,
    write,
)
from smolpack.limits import MIB

DISKS = ("rootfs", *WRITABLE_DISKS)
WORKSPACE = "/workspace"
IN_MEMORY = ("/dev", "/run", "/tmp")
OWN_FILES = "/run/smolpack"
OWN_FILES_IN_BUILD = "/dev/smolpack"  # for a Dockerfile's step, /run is part of the result
CGROUPS = "sys/fs/cgroup"
OUR_CGROUP = f"{CGROUPS}/machine"
INIT_FOLDER = "/proc/1/cwd"  # where init's relative paths start
BARE_ROOT = "disks/root"  # the machine's root with nothing mounted on it, as init sees it
VOLUMES = "volumes"  # where init mounts the volume server
CONTAINERS = "disks/workspace/containers"  # the data of container engines
ENGINES = ("podman", "dockerd", "containerd")
ENGINE_FOLDERS = ("/usr/bin", "/usr/sbin", "/usr/local/bin")
SIGNS_OF_ENGINES = (CONTAINERS, *(f"{at}/{name}" for name in ENGINES for at in ENGINE_FOLDERS))
STREAMS = "streams"  # the stream disk
WINDOW = "window"  # the volume server's disk

_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_FREEZE = 0xC0045877
_HANG_UP, _TERMINATE = 1, 15
_GRACE_POLL = 0.02

# Files that nearly every command reads, at their paths in the common distributions.
COMMON_FILES = (
    *("/etc/passwd", "/etc/group", "/bin/sh", "/etc/ld.so.cache", "/etc/ld.so.preload"),
    *("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"),
    *("/lib/x86_64-linux-gnu/libc.so.6", "/lib/aarch64-linux-gnu/libc.so.6", "/lib64/libc.so.6"),
    *("/lib/ld-musl-x86_64.so.1", "/lib/ld-musl-aarch64.so.1"),
)
_MOUNT_POINTS = (*IN_MEMORY, "/proc", "/sys", "/home", WORKSPACE)
_PREWARM_READ_LIMIT = 8 * MIB


def greet(channel: Channel) -> None:
    """Wait until init answers, and move it into the cgroup that its children will inherit."""
    steps = [
        mount("cgroup2", CGROUPS, "cgroup2", INERT),
        make_folder(OUR_CGROUP),
        write(f"{OUR_CGROUP}/cgroup.procs", b"1"),
    ]
    perform(channel, [step.optional() for step in steps])


def refresh(channel: Channel) -> None:
    """Reseed the RNG and set the clock. Call this first after a resume, as clones share both."""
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


def ask_all_to_end(channel: Channel, is_late: Callable[[], bool]) -> None:
    """Signal all processes, and wait until they exit or `is_late` returns true.

    SIGHUP is sent too, because an interactive shell ignores SIGTERM.
    """
    signals = [_TERMINATE, _HANG_UP]
    while not channel.call([Request(Ask.SIGNAL_ALL, (each,)) for each in signals])[-1].status:
        if is_late():
            return
        time.sleep(_GRACE_POLL)
        signals = [0]


def sync(channel: Channel) -> None:
    perform(channel, [Step("sync its disks", Request(Ask.SYNC))])


def shut_down_disks(channel: Channel) -> None:
    """Kill every process, and leave both filesystems clean, with empty journals."""
    # The volume server answers in order, so the killed processes' mapped pages arrive first.
    flush_volumes = read(f"{VOLUMES}/none")
    perform(channel, [Step("stop its processes", Request(Ask.END_ALL)), flush_volumes, *freezes()])


def freezes() -> list[Step]:
    # A freeze mostly waits for three of the kernel's grace periods, unless they are expedited.
    hurry, relax = (write("sys/kernel/rcu_expedited", each).optional() for each in (b"1", b"0"))
    steps = (ioctl(f"freeze its {disk}", f"disks/{disk}", _FREEZE) for disk in WRITABLE_DISKS)
    return [hurry, *steps, relax]


def read_files(channel: Channel, paths: Sequence[str], limit: int) -> list[bytes]:
    """Read files from the guest. An unreadable file is returned as empty."""
    contents = perform(channel, [read(path) for path in paths])
    for position, path in enumerate(paths):
        block = contents[position]
        while len(block) == MAX_BLOCK and len(contents[position]) < limit:
            (block,) = perform(channel, [read(path, len(contents[position]))])
            contents[position] += block
    return contents


def prewarm_files(channel: Channel, root: str, program_paths: Sequence[str]) -> None:
    """Load files below `root` into the page cache of a guest that is about to be saved.

    Nothing from the image is run. Under emulation, most of a warm boot is spent translating guest
    code, and QEMU cannot save translations. A cached file needs none of the code that reads a disk.
    """
    sizes = dict.fromkeys((*SIGNS_OF_ENGINES, *_MOUNT_POINTS), 0)  # only their names are looked up
    sizes |= dict.fromkeys((*COMMON_FILES, "/etc/hosts", *program_paths), _PREWARM_READ_LIMIT)
    channel.call([Request(Ask.CACHE_FILE, (size,), (root, path)) for path, size in sizes.items()])
    sync(channel)


def start_rehearsal(channel: Channel) -> None:
    """Start a second init, which waits for EOF on its input, re-executes itself and exits."""
    perform(channel, [Step("prewarm exec", spawn_request(["/proc/self/exe"], ["init"]))])


def prewarm_exec(channel: Channel) -> None:
    """Release the second init, so that an idle CPU translates exec and exit ahead of need."""
    channel.tell(Request(Ask.DETACH_ALL))
