"""Gives a guest the devices, kernel settings and variables that programs expect.

Each follows a Docker container or a desktop distribution. docs/guest.md lists them.
"""

from collections.abc import Iterator

from smolpack.guest.accounts import Account
from smolpack.guest.lifecycle import ENGINE_FOLDERS, INIT_FOLDER
from smolpack.guest.protocol import Ask, Request
from smolpack.guest.steps import BIND, INERT, Step, make_folder, make_link, mount, write

MODULES = "/run/smolpack"  # where the image's own modprobe finds the kit's modules

_DEVICE_LINKS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
# The mode and minor number of each. Opening one loads its module.
_MISC_DEVICES = {"fuse": (0o666, 229), "net/tun": (0o666, 200), "autofs": (0o644, 235)}
_MISC_MAJOR = 10
_SYSCTLS = {
    # With their defaults, these two wake an idle guest three times a second.
    "vm/compaction_proactiveness": "0",
    "vm/stat_interval": "30",
    "vm/max_map_count": "1048576",
    "fs/aio-max-nr": "1048576",
    "fs/file-max": str((1 << 63) - 1),
    "fs/inotify/max_user_instances": "8192",
    "fs/inotify/max_user_watches": "1048576",
    "kernel/pid_max": "4194304",
    "net/ipv4/ip_unprivileged_port_start": "0",
    "net/ipv4/ping_group_range": "0 2147483647",
}


def early_steps() -> Iterator[Step]:
    """Yield the steps that need no disk. They run in the initramfs, so a saved guest has them."""
    for name, descriptor in _DEVICE_LINKS.items():
        yield make_link(f"/proc/self/fd{descriptor}", f"/dev/{name}")
    for name, (mode, minor) in _MISC_DEVICES.items():
        numbers = mode, _MISC_MAJOR << 8 | minor
        request = Request(Ask.MAKE_DEVICE, numbers, (f"/dev/{name}",))
        yield Step(f"create /dev/{name}", request).optional()
    for key, value in _SYSCTLS.items():
        yield write(f"/proc/sys/{key}", value.encode()).optional()


def steps() -> Iterator[Step]:
    """Yield the steps for a guest whose system folders are mounted."""
    yield make_folder(MODULES)
    yield mount("modules", MODULES, "", BIND)
    yield from (step.optional() for step in _if_the_kernel_has_them())


def _if_the_kernel_has_them() -> Iterator[Step]:
    yield make_link(f"{MODULES}/modprobe.d", "/run/modprobe.d")
    yield make_folder("/dev/mqueue")
    yield mount("mqueue", "/dev/mqueue", "mqueue", INERT)
    # Not the copy in /run, since a build's step has no /run of ours.
    yield write("/proc/sys/kernel/modprobe", f"{INIT_FOLDER}/modules/modprobe".encode())
    for folder in (*ENGINE_FOLDERS, "/home"):
        yield Step(f"watch {folder}", Request(Ask.WATCH, (), (folder,)))


def login_variables(account: Account, *, has_terminal: bool) -> dict[str, str]:
    """Return what a login would set. A workload gets none, as it may switch to another user."""
    variables = {"SHELL": account.shell} | ({"LANG": "C.UTF-8"} if has_terminal else {})
    return variables | ({"USER": account.name, "LOGNAME": account.name} if account.name else {})
