"""Proves the host for `doctor --boot`, by booting a small guest and using each feature.

The guests run in a scratch library, so they use none of the user's caches and leave nothing behind.
"""

import os
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from smolpack.api.doctor import Finding
from smolpack.api.machine import Machine
from smolpack.api.resolve import Finder, opened_of
from smolpack.builder.assemble import build_config, busybox_image
from smolpack.builder.images import Image
from smolpack.builder.recipe import Recipe
from smolpack.builder.supplied_kit import SuppliedKit, is_kit_supplied
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import admit
from smolpack.errors import BuildError, Error, GuestError
from smolpack.fs.tree import new_folder
from smolpack.launcher.timeouts import extended
from smolpack.library.library import Library
from smolpack.library.reach import chunk_names
from smolpack.machine.ephemeral import EphemeralMachine, start_machine
from smolpack.machine.host_values import HostValues
from smolpack.machine.setup import Grants, Mount, Setup
from smolpack.platforms import host_architecture
from smolpack.smolfile.settings import Settings
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.subnet import GATEWAY
from smolpack.support.threads import usable_cores

_MEMORY_MIB = 256
_DISK_WRITE = 1 << 20
_CONNECTION_TIMEOUT = 120  # seconds; a guest that waits for the network does not count as hung
_NO_GRANTS = Grants()


class _Step(NamedTuple):
    subject: str
    run: Callable[[], str]  # returns what it found
    on_failure: Literal["error", "warning"]  # an error ends the check


class _HarmlessError(Error):
    """A step could not show what it set out to, though the host can still boot guests."""


class _Notes(report.Reporter):
    """Keeps notes for the report, and passes steps and progress on."""

    def __init__(self) -> None:
        self.kept: list[str] = []
        self._outer = report.current()

    def step(self, message: str) -> None:
        self._outer.step(message)

    def note(self, message: str) -> None:
        self.kept.append(message)

    @contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[report.Advance]:
        with self._outer.progress(label, total) as advance:
            yield advance


def check_boot(library: Library) -> Iterator[Finding]:
    """Yield a finding for each step, until one fails that every boot depends on."""
    with ExitStack() as stack:
        trial = _Trial(library, stack.enter_context(library.scratch()), stack)
        for step in trial.steps():
            report.step(f"Checking: {step.subject}")
            yield (finding := _run(step))
            if finding.status == "error":
                return


def _run(step: _Step) -> Finding:
    notes, started = _Notes(), time.monotonic()
    status: Literal["ok", "warning", "error"]
    try:
        with report.reporting(notes), translated_errors():
            status, lines, remedy = "ok", [step.run()], None
    except Error as error:
        status = "warning" if isinstance(error, _HarmlessError) else step.on_failure
        lines, remedy = [error.message], error.hint
        if isinstance(error, GuestError) and error.console:
            lines += ["The console ended with:", error.console]
        if remedy and "smolpack doctor" in remedy:
            remedy = None
    seconds = round(time.monotonic() - started, 3)
    return Finding(step.subject, status, "\n".join(lines + notes.kept), remedy, seconds)


class _Trial:
    _bundle: OpenedBundle
    _machine: Machine  # from the warm boot

    def __init__(self, library: Library, folder: Path, stack: ExitStack) -> None:
        self._users_library, self._folder, self._stack = library, folder, stack
        self._has_busybox = True
        self._token = os.urandom(8).hex().encode()

    def steps(self) -> list[_Step]:
        return [
            _Step("test bundle", self._build, "error"),
            _Step("cold boot", self._cold_boot, "error"),
            _Step("first boot", self._first_boot, "error"),
            _Step("warm boot", self._warm_boot, "error"),
            _Step("command", self._command, "error"),
            _Step("disk write", self._disk_write, "error"),
            _Step("memory checkpoint", self._checkpoint, "warning"),
            _Step("network", self._network, "warning"),
            _Step("volume", self._volume, "warning"),
        ]

    def _build(self) -> str:
        """Build where the kit and the trust policy are, and copy to the scratch library."""
        source, architecture = self._users_library, host_architecture()
        options = Finder(source, {}).options
        supplied = SuppliedKit(source, options, keep=False) if is_kit_supplied() else None
        settings = Settings(cpus=min(2, usable_cores()), memory=_MEMORY_MIB)
        recipe = Recipe(None, settings, supplied_kit=supplied)
        library = Library(self._folder / "library")
        with source.in_use():
            try:
                image = busybox_image(source, recipe, architecture)
            except BuildError:  # the guest's init can do most of the steps by itself
                image, self._has_busybox = Image.of_tree(new_folder()), False
            built = OpenedBundle(source, build_config(source, recipe, image, architecture))
            names = list(chunk_names(source, *built.config.parts.values()))
            with library.chunks.writer() as writer:
                for name, frame in zip(names, built.read_frames(names), strict=True):
                    writer.add(name, frame)
        library.add(built.config_data, origin=None)
        self._bundle = OpenedBundle(library, built.config_data)
        kit = f"Linux {built.config.kit.release} from {'SMOLPACK_KIT' if supplied else 'Debian'}"
        return f"{kit}, for a guest with {settings.cpus} CPUs and {_MEMORY_MIB} MiB"

    def _boot(
        self, bundle: OpenedBundle | None = None, grants: Grants = _NO_GRANTS, *, cold: bool = False
    ) -> Machine:
        bundle = bundle or self._bundle
        admitted, resume = admit(bundle.library, bundle), bundle.config.has_saved_memory
        with ExitStack() as stack:
            running = stack.enter_context(
                start_machine(
                    admitted, Setup(grants=grants), HostValues(), cold=cold, resume=resume
                )
            )
            return Machine(EphemeralMachine(running, stack.pop_all()))

    def _cold_boot(self) -> str:
        with self._boot(cold=True) as machine:
            return f"booted the kernel, with the accelerator {machine.accelerator}"

    def _first_boot(self) -> str:
        with self._boot() as machine:
            if not machine.warm:
                raise _HarmlessError("could not save a guest for warm boots")
        return "saved a guest for warm boots"

    def _warm_boot(self) -> str:
        self._machine = self._stack.enter_context(self._boot())
        if not self._machine.warm:
            raise _HarmlessError("booted the kernel again, instead of resuming a saved guest")
        return f"resumed the saved guest, with the accelerator {self._machine.accelerator}"

    def _command(self) -> str:
        self._require_busybox()
        return _output(self._machine, "uname", "-srm").decode(errors="replace").strip()

    def _disk_write(self) -> str:
        data = os.urandom(_DISK_WRITE)
        self._machine.write_file("/workspace/written", data)
        # The guest could answer from its cache, so read the host's copy of the disk.
        _expect(self._machine.checkpoint().read_file("/workspace/written"), data, "the disk")
        return "wrote 1 MiB in the guest, and read it from a checkpoint of the disk"

    def _checkpoint(self) -> str:
        with self._machine as machine:
            machine.write_file("/tmp/kept", self._token)  # /tmp is in memory
            checkpoint = machine.checkpoint(with_memory=True)
        with self._boot(opened_of(checkpoint)) as machine:
            if not machine.resumed:
                raise Error("saved the guest's memory, but could not resume it")
            _expect(machine.read_file("/tmp/kept"), self._token, "the resumed guest")
        return "saved the guest's memory, and resumed it in a new machine"

    def _network(self) -> str:
        self._require_busybox()
        token = self._token

        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                self.wfile.write(token)

        with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server, ExitStack() as stack:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            port = server.server_address[1]
            machine = stack.enter_context(self._boot(grants=Grants(loopback_ports=(port,))))
            patience = f"{extended(_CONNECTION_TIMEOUT):.0f}"
            received = _output(machine, "nc", "-w", patience, GATEWAY, str(port))
            _expect(received, token, "the connection")
        return "the guest read from a server on the host's loopback address"

    def _volume(self) -> str:
        (folder := self._folder.resolve() / "volume").mkdir()
        (folder / "from-host").write_bytes(self._token)
        with self._boot(grants=Grants(volumes=(Mount(str(folder), "/volume"),))) as machine:
            machine.write_file("/volume/from-guest", machine.read_file("/volume/from-host"))
        _expect((folder / "from-guest").read_bytes(), self._token, "the volume")
        return "the guest read and wrote a shared folder"

    def _require_busybox(self) -> None:
        if not self._has_busybox:
            raise _HarmlessError(
                "was not checked, because SMOLPACK_KIT has no static /bin/busybox",
                "Use a bundle that was built from a Smolfile with no image.",
            )


def _output(machine: Machine, *command: str) -> bytes:
    result = machine.exec(command)
    if result.exit_code:
        said = result.stderr.decode(errors="replace").strip()
        raise Error(f"{command[0]} failed in the guest with exit code {result.exit_code}: {said}")
    return result.stdout


def _expect(found: bytes, expected: bytes, what: str) -> None:
    if found != expected:
        raise Error(f"{what} returned different data from what was written")
