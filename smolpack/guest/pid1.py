"""Prepares a guest for an init system, and knows what systemd needs in order to start and stop."""

import posixpath
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar

from smolpack.errors import LaunchError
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
from smolpack.smolfile.settings import Settings, overlay_settings

if TYPE_CHECKING:
    from smolpack.guest.spawn import GuestProcess

# SIGRTMIN+4 powers systemd off, and it gives each service 90 seconds. SIGTERM only reloads it.
_STOPPING_SYSTEMD = Settings(stop_signal=38, stop_timeout=100)
_SYSTEMD = ("/lib/systemd/systemd", "/usr/lib/systemd/systemd")
_SYSTEMD_SOCKET = "/run/systemd/private"
_INIT_PROGRAMS = ("init", "systemd", "openrc-init", "runit-init")
_UNITS = "/run/systemd/system.control"
# Each would wait for somebody to type at the console.
_MASKED = ("console-getty.service", "getty.target", "systemd-firstboot.service")
_HOST_NAME = "/run/hostname"
_POLL = 0.05
_LONGEST_SPAWN = 10  # this passes only if the workload cannot be started at all
_LONGEST_START = 120


def hint_for(command: Sequence[str]) -> str | None:
    """Return advice for a command that has failed without being PID 1."""
    program = "".join(command[:1])
    # With arguments, `init` talks to a running init system. s6-overlay's takes a command.
    if program == "/init" or (len(command) == 1 and posixpath.basename(program) in _INIT_PROGRAMS):
        return "an init system must be process 1; pass --pid1, or set `pid1` in [smolpack]"
    return None


class Pid1:
    # With this set, an init system leaves the disks and the hardware to the launcher.
    VARIABLES: ClassVar = {"container": "smolpack"}

    def __init__(self, channel: Channel, host_name: str) -> None:
        self._channel, self._host_name = channel, host_name
        self._has_started = threading.Event()
        self._process: GuestProcess | None = None

    def prepare(self) -> None:
        # An init system sets the host name from /etc/hostname, which names the image's builder.
        steps = [write(_HOST_NAME, f"{self._host_name}\n".encode(), 0o644)]
        if not self._exists(f"{_UNITS}/{_MASKED[0]}"):  # else this is a restart or a resume
            steps += [share_mounts(), mount(_HOST_NAME, "/etc/hostname", "", BIND)]
            steps += make_folders(_UNITS)
            steps += (make_link("/dev/null", f"{_UNITS}/{unit}") for unit in _MASKED)
        perform(self._channel, [step.optional() for step in steps])

    def started(self, process: "GuestProcess") -> None:
        self._process = process
        self._has_started.set()

    def await_start(self, paths: Sequence[str]) -> None:
        """Wait for PID 1. If its program, at one of `paths`, is systemd, wait until it listens."""
        if not self._has_started.wait(_LONGEST_SPAWN):
            return
        starts = read_files(self._channel, [*_SYSTEMD, *paths], MAX_BLOCK)
        program = next(filter(None, starts[len(_SYSTEMD) :]), None)
        deadline = time.monotonic() + (_LONGEST_START if program in starts[: len(_SYSTEMD)] else 0)
        while time.monotonic() < deadline and self._is_running():
            if self._exists(_SYSTEMD_SOCKET):
                return
            time.sleep(_POLL)

    def for_stopping(self, settings: Settings) -> Settings:
        """Return the settings, with systemd's defaults for a stop if systemd is running."""
        with suppress(LaunchError):
            if self._exists(_SYSTEMD_SOCKET):
                return overlay_settings(_STOPPING_SYSTEMD, settings)
        return settings

    def stop(self, signal: int, is_late: Callable[[], bool]) -> None:
        if self._process and self._is_running():
            self._process.send_signal(signal)
        while self._is_running() and not is_late():
            time.sleep(_POLL)

    def _is_running(self) -> bool:
        return self._process is not None and not self._process.has_exited

    def _exists(self, path: str) -> bool:
        return self._channel.call([look_for(path)])[0].status != -ENOENT
