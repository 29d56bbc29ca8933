"""Prepares a guest for an init system, and knows what systemd needs in order to start and stop."""

import posixpath
import time
from collections.abc import Callable, Sequence

from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import read_files
from smolpack.guest.protocol import ENOENT, MAX_BLOCK
from smolpack.guest.steps import (
    BIND,
    look_for,
    make_folders,
    make_link,
    mount,
    perform,
    share_mounts,
    write,
)

# With this set, an init system leaves the disks and the hardware to the launcher.
VARIABLES = {"container": "smolpack"}
# SIGRTMIN+4 powers systemd off, and it gives each service 90 seconds. SIGTERM only reloads it.
SYSTEMD_STOP_SIGNAL, SYSTEMD_STOP_TIMEOUT = 38, 100

_SYSTEMD = ("/lib/systemd/systemd", "/usr/lib/systemd/systemd")
_INIT_PROGRAMS = ("init", "systemd", "openrc-init", "runit-init")
_UNITS = "/run/systemd/system.control"
# Each would wait for somebody to type at the console.
_MASKED = ("console-getty.service", "getty.target", "systemd-firstboot.service")
_POLL = 0.05
_LONGEST_START = 120


def hint_for(command: Sequence[str]) -> str | None:
    """Return advice for a command that has failed without being PID 1."""
    program = "".join(command[:1])
    # With arguments, `init` talks to a running init system. s6-overlay's takes a command.
    if program == "/init" or (len(command) == 1 and posixpath.basename(program) in _INIT_PROGRAMS):
        return "an init system must be process 1; pass --pid1, or set `pid1` in [smolpack]"
    return None


def prepare(channel: Channel, host_name: str) -> None:
    steps = [
        share_mounts(),
        *make_folders(_UNITS),
        *(make_link("/dev/null", f"{_UNITS}/{unit}") for unit in _MASKED),
        # An init system sets the host name from this file, which names the image's builder.
        write("/run/hostname", f"{host_name}\n".encode(), 0o644),
        mount("/run/hostname", "/etc/hostname", "", BIND),
    ]
    perform(channel, [step.optional() for step in steps])


def is_systemd_running(channel: Channel) -> bool:
    return _exists(channel, "/run/systemd/system")


def await_systemd(channel: Channel, paths: Sequence[str], is_over: Callable[[], bool]) -> None:
    """If the program at one of `paths` is systemd, wait until `systemctl` can reach it."""
    starts = read_files(channel, [*_SYSTEMD, *paths], MAX_BLOCK)
    program = next(filter(None, starts[len(_SYSTEMD) :]), None)
    if program in starts[: len(_SYSTEMD)]:
        deadline = time.monotonic() + _LONGEST_START
        while not (_exists(channel, "/run/systemd/private") or is_over()):
            if time.monotonic() > deadline:
                return
            time.sleep(_POLL)


def _exists(channel: Channel, path: str) -> bool:
    return channel.call([look_for(path)])[0].status != -ENOENT
