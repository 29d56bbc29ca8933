"""One QEMU process and the layers of its disks. QEMU cannot outlive the process that started it."""

import itertools
import os
import re
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from smolpack.errors import GuestError, LaunchError
from smolpack.guest import stream_disk
from smolpack.guest.channel import Channel, wait_readable
from smolpack.guest.lifecycle import STREAMS
from smolpack.launcher import ram_guard
from smolpack.launcher.argv import (
    BootFiles,
    Devices,
    Drive,
    Hardware,
    Layer,
    Qemu,
    RamFile,
    Sockets,
    block_node,
    file_node,
    forward_rules,
    qemu_arguments,
)
from smolpack.launcher.qmp import Monitor
from smolpack.limits import CONSOLE_TAIL
from smolpack.smolfile.syntax import PortMapping, format_ports
from smolpack.support.processes import bare_environment, wide_pair
from smolpack.support.streams import Tail
from smolpack.support.text import printable

Execute = Callable[..., object]

Outcome = TypeVar("Outcome")

# The watchdog shares a process group with QEMU, and kills the group when its pipe from this process
# closes. Unlike Linux's parent-death signal, this works on macOS and from any thread.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]
_CONSOLE_LINES = 40
_PANIC = b"Kernel panic"
# QEMU always warns about the hub in `argv._nic_options`, and about what `ram_guard` prevents.
_NOISE = rb"hub 0 with no nics|Discarding RAM in private file mappings"
_EXIT_WAIT = 5

_watchdogs: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


class LiveLayers:
    def __init__(self, execute: Execute, drives: Sequence[Drive]) -> None:
        self._execute = execute
        self._drives = {drive.serial: drive for drive in drives}
        # The block nodes that we have named, top first. QEMU keeps each node until we delete it.
        self._nodes = {drive.serial: [drive.serial] for drive in drives}
        self._numbers = itertools.count()
        writable = (drive for drive in drives if drive.layers and not drive.read_only)
        self._files = {
            drive.serial: [Path(layer.path) for layer in drive.layers] for drive in writable
        }

    def written_files(self) -> list[Path]:
        return [files[0] for files in self._files.values()]

    def overlays(self, serial: str) -> list[Path]:
        """Return a writable disk's overlays, top first."""
        return self._files[serial][:-1]

    def first_overlay(self, serial: str) -> Path:
        """Return the overlay that the disk started with."""
        return Path(self._drives[serial].layers[0].path)

    def prepare(self, overlays: Mapping[str, Path]) -> Callable[[], None]:
        """Open empty overlays, and return a function that puts them all on top atomically."""
        nodes = {
            serial: self._add(serial, [Layer(str(path), "qcow2")], read_only=False)
            for serial, path in overlays.items()
        }

        def switch() -> None:
            actions = [
                {
                    "type": "blockdev-snapshot",
                    "data": {"node": self._nodes[serial][0], "overlay": new},
                }
                for serial, new in nodes.items()
            ]
            self._execute("transaction", actions=actions)
            for serial, new in nodes.items():
                self._files[serial].insert(0, overlays[serial])
                self._nodes[serial].insert(0, new)

        return switch

    def set_backing(self, serial: str, overlays: Sequence[Path], base: Path) -> None:
        """Replace the layers under the top overlay with others that have the same contents."""
        layers = [*(Layer(str(each), "qcow2") for each in overlays), Layer(str(base), "raw")]
        top, *old = self._nodes[serial]
        lower = self._add(serial, layers, read_only=True)
        cache = {"no-flush": not self._drives[serial].durable}
        options = {"driver": "qcow2", "node-name": top, "file": file_node(top), "cache": cache}
        self._execute(
            "blockdev-reopen", options=[{**options, "discard": "unmap", "backing": lower}]
        )
        self._files[serial][1:] = [*overlays, base]
        self._nodes[serial] = [top, lower]
        for node in old:
            with suppress(LaunchError):  # a failure only keeps a file open until the VM stops
                self._execute("blockdev-del", **{"node-name": node})

    def _add(self, serial: str, layers: Sequence[Layer], *, read_only: bool) -> str:
        name = f"{serial}{next(self._numbers)}"
        drive = self._drives[serial]._replace(layers=tuple(layers), read_only=read_only)
        self._execute("blockdev-add", **block_node(name, drive))
        return name


def _close_pipes_in_child() -> None:
    """Close the watchdog pipes in a forked child, which would otherwise keep QEMU alive."""
    for watchdog in _watchdogs:
        assert watchdog.stdin is not None
        watchdog.stdin.close()


os.register_at_fork(after_in_child=_close_pipes_in_child)


class Vm:
    def __init__(
        self,
        qemu: Qemu,
        hardware: Hardware,
        devices: Devices,
        *,
        boot: BootFiles | None,
        ram: RamFile | None,
        timeout: float,
        locks: Sequence[int] = (),
        on_console: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        """Start QEMU. It inherits `locks`, so they are held for as long as it can use the disks."""
        self.qemu, self.hardware, self.devices, self.ram = qemu, hardware, devices, ram
        self.accelerator, self.has_shares = hardware.target.accelerator, bool(devices.shares)
        self.layers = LiveLayers(self.execute, devices.drives)
        self._console, self._stderr = Tail(CONSOLE_TAIL), Tail(CONSOLE_TAIL)
        self._ending, self._commanding = threading.Lock(), threading.Lock()
        with ExitStack() as stack:
            # Kept open, since a later save needs it, and by then it may have been deleted.
            self.ram_file = (
                stack.enter_context(open(ram.path, "rb")).fileno()
                if ram and not ram.shared
                else None
            )
            self.guard = None
            if hardware.balloon and self.ram_file is not None and ram_guard.is_available():
                self.guard = ram_guard.RamGuard(self.ram_file)
            streams = None
            if hardware.stream_disk:
                streams = stream_disk.StreamDisk() if stream_disk.is_available() else None
                devices = devices._replace(drives=[*devices.drives, _stream_drive(streams)])
            with ExitStack() as handed_over:
                pairs = [wide_pair() for _ in range(4)]
                monitor, channel, console, log = (stack.enter_context(pair[0]) for pair in pairs)
                *wires, stderr = (handed_over.enter_context(pair[1]).fileno() for pair in pairs)
                arguments = qemu_arguments(
                    hardware, devices, Sockets(*wires), boot=boot, ram=ram, sandbox=qemu.has_sandbox
                )
                layers = (layer for drive in devices.drives for layer in drive.layers)
                nbd_sockets = [each.nbd_socket for each in layers if each.nbd_socket is not None]
                nic_sockets = devices.nic.descriptors if devices.nic else ()
                relay_port = () if devices.relay_port is None else (devices.relay_port,)
                files = [*locks, *([streams.file.fileno()] if streams else [])]
                quiet = subprocess.DEVNULL
                watchdog = subprocess.Popen(
                    _WATCHDOG,
                    stdin=subprocess.PIPE,
                    stdout=quiet,
                    stderr=quiet,
                    process_group=0,
                    env={},
                )
                stack.enter_context(watchdog)
                stack.callback(watchdog.kill)
                _watchdogs.add(watchdog)
                start = partial(
                    subprocess.Popen,
                    [qemu.path, *arguments],
                    stdin=quiet,
                    stdout=stderr,
                    stderr=stderr,
                    pass_fds=[*wires, *nbd_sockets, *nic_sockets, *relay_port, *files],
                    env=bare_environment(),
                    process_group=watchdog.pid,
                )
                self._process = self.guard.start(start, stack) if self.guard else start()
            self.pid = self._process.pid
            writers = {
                console.fileno(): [self._console.write, on_console],
                log.fileno(): [self._stderr.write],
            }
            self._recorder = threading.Thread(target=_record, args=(writers,), daemon=True)
            self._recorder.start()
            stack.callback(self._end)
            self._monitor = Monitor(monitor, self.layers.written_files)
            stack.callback(self._monitor.close)
            self.channel = Channel(
                channel, timeout, self._explain, self.layers.written_files, streams
            )
            stack.callback(self.channel.close)
            self._resources = stack.pop_all()

    def save_devices(self) -> bytes:
        return self._with_monitor(self._monitor.save_devices)

    def load_devices(self, state: bytes) -> None:
        self._with_monitor(lambda: self._monitor.load_devices(state))

    def copy_to(self, other: "Vm") -> None:
        self._with_monitor(lambda: self._monitor.copy_to(other._monitor))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.execute("stop")
        try:
            yield
        finally:
            self._with_monitor(self._monitor.resume)

    def flush_disks(self) -> None:
        """Make QEMU write out the overlays' tables, which it does whenever it pauses a guest."""
        with self.paused():
            pass

    def open_ports(self, mapping: PortMapping) -> None:
        for rule in forward_rules(mapping):
            if complaint := self._tell(f"hostfwd_add user {rule}"):
                self.close_ports(mapping)
                raise LaunchError(f"QEMU cannot publish {format_ports(mapping)}: {complaint}")

    def close_ports(self, mapping: PortMapping) -> None:
        for rule in forward_rules(mapping):
            self._tell(f"hostfwd_remove user {rule.partition('-')[0]}")

    def _tell(self, command: str) -> str:
        """Run a command that QMP lacks, and return what it prints."""
        return str(self.execute("human-monitor-command", **{"command-line": command})).strip()

    def kill(self) -> None:
        """End QEMU, which wakes any thread that is waiting for it. `close` must still follow."""
        self._process.kill()

    def close(self) -> None:
        """Kill QEMU, without shutting the guest down."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def execute(self, command: str, **arguments: object) -> object:
        return self._with_monitor(lambda: self._monitor.execute(command, **arguments))

    def _with_monitor(self, action: Callable[[], Outcome]) -> Outcome:
        try:
            with self._commanding:
                return action()
        except OSError as error:
            raise self._explain(None) from error

    def _end(self) -> None:
        with self._ending:
            self._process.kill()
            self._process.wait()
            self._recorder.join(_EXIT_WAIT)

    def _explain(self, reason: str | None) -> LaunchError:
        """Kill QEMU, and return an error that explains why. `reason` is None if QEMU hung up."""
        status = None
        if reason is None:
            with suppress(subprocess.TimeoutExpired):
                status = self._process.wait(_EXIT_WAIT)
        self._end()
        if reason is None and status != 0:
            lines = self._stderr.value().splitlines()
            stderr = printable(
                b"\n".join([each for each in lines if not re.search(_NOISE, each)][-3:])
            )
            how = f"was killed by signal {-status}" if status and status < 0 else "failed"
            return LaunchError(
                f"QEMU {how}: {stderr}".removesuffix(": "),
                "Run `smolpack doctor` to check this host.",
            )
        console = self._console.value()
        if reason is None:
            panicked = _PANIC in console
            reason = "the guest's kernel panicked" if panicked else "the guest shut itself down"
        return GuestError(reason, console=printable(console_ending(console)))


def _stream_drive(disk: stream_disk.StreamDisk | None) -> Drive:
    """With no disk, return a placeholder, for a guest that another host saved."""
    layers = (Layer(f"/proc/self/fd/{disk.file.fileno()}", "raw"),) if disk else ()
    return Drive(STREAMS, False, layers, size=stream_disk.SIZE)


@contextmanager
def closed_on_failure(vm: Vm) -> Iterator[Vm]:
    with ExitStack() as stack:
        yield stack.enter_context(vm)
        stack.pop_all()


def console_ending(console: bytes) -> bytes:
    """Return the console's last lines, going further back if needed to include a kernel panic."""
    lines = console.splitlines()
    panic = next((at for at, line in enumerate(lines) if _PANIC in line), len(lines))
    return b"\n".join(lines[min(panic, max(len(lines) - _CONSOLE_LINES, 0)) :])


def _record(writers: dict[int, list[Callable[[bytes], None]]]) -> None:
    while writers:
        for descriptor in wait_readable(list(writers), None):
            try:
                data = os.read(descriptor, CONSOLE_TAIL)
            except OSError:
                data = b""
            for write in writers[descriptor]:
                write(data)
            if not data:
                del writers[descriptor]
