"""A running machine: launches its VM, connects its grants and runs commands in it."""

import posixpath
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec.structs import replace

from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import NotFoundError, UnsupportedError
from smolpack.guest import lifecycle
from smolpack.guest.accounts import Account, add_account, find_account
from smolpack.guest.containers import ContainerStorage
from smolpack.guest.defaults import login_variables
from smolpack.guest.pid1 import Pid1
from smolpack.guest.process import Call, Process
from smolpack.guest.protocol import Ask, Program, Request, workload_tag
from smolpack.guest.setup import configure_guest
from smolpack.guest.spawn import GuestProcess, program_paths
from smolpack.guest.steps import make_folders, perform, set_clock
from smolpack.launcher import head_start
from smolpack.launcher.host import HostCache
from smolpack.launcher.launch import launch
from smolpack.launcher.vm_config import (
    Disk,
    Memory,
    Wiring,
)
from smolpack.launcher.warm import SavedGuests
from smolpack.library.paths import Folder
from smolpack.limits import MAX_ACCOUNT_FILE
from smolpack.machine.hardware import make_link, make_vm_config, make_volume_link
from smolpack.machine.host_paths import check_volume_path, record_exposure
from smolpack.machine.host_values import HostValues, without_withheld
from smolpack.machine.reclaim import Reclaimer
from smolpack.machine.setup import DEFAULT_HOST_NAME, Setup
from smolpack.machine.volumes import as_9p_share, kept_folders, mount_volumes, over_9p, with_staged
from smolpack.support import report
from smolpack.support.streams import Redactor
from smolpack.support.threads import on_cancel

if TYPE_CHECKING:
    from smolpack.machine.docker_socket import DockerSocket
    from smolpack.machine.guest_trust import GuestTrust
    from smolpack.machine.ports import Ports
    from smolpack.transfer.lazy import LazyBundle


AGENT_SOCKET = "/run/ssh-agent.sock"
_CLOCK_SLACK = 1.0
# The first word of a command may be `KEY=secret` or a whole shell line, which must not be stored.
_PLAIN_PROGRAM = r"[\w./+-]{1,255}"


class SupervisorHooks(NamedTuple):
    """The host name, locks and callbacks that a supervisor supplies to a machine."""

    host_name: str = DEFAULT_HOST_NAME
    locks: Sequence[int] = ()
    on_console: Callable[[bytes], None] = lambda _: None
    network_log: Callable[[str], None] | None = None  # by default, refusals are printed as notes
    on_launch: Callable[[], object] = lambda: None  # after this, the disks may change
    folder: Path | None = None  # the machine's own, where a socket has the same path at each start


class RunningMachine:
    """A booted machine. QEMU holds its files open, and `gc` keeps its bundle."""

    def __init__(
        self,
        bundle: OpenedBundle,
        setup: Setup,
        host_values: HostValues,
        disks: Mapping[str, Disk],
        *,
        cold: bool = False,
        lazy: "LazyBundle | None" = None,
        memory: Memory | None = None,
        hooks: SupervisorHooks | None = None,
        keeps_workspace: bool = True,
    ) -> None:
        """Start the machine. If the start succeeds, the machine takes ownership of `lazy`.

        `keeps_workspace` is false for a Dockerfile's step, whose result is only the root disk.
        """
        hooks = hooks or SupervisorHooks()
        host_values = without_withheld(host_values, bundle.config)
        self._explain_failures = lazy.raise_failure if lazy else lambda: None
        self.bundle, self.setup, self.host_values = bundle, setup, host_values
        self.settings = setup.over(bundle.config.settings)
        self._made_workdir: str | None = None
        self._grants = setup.grants  # kept up to date by `reconfigure`
        self._agent_relay: Process | None = None
        self._host_name, self._keeps_workspace = hooks.host_name, keeps_workspace
        self._containers: ContainerStorage | None = None
        self.docker_socket: DockerSocket | None = None
        self.ports: Ports | None = None
        self.trust: GuestTrust | None = None
        self._hooks = hooks
        self._naming_user = threading.Lock()
        library, volumes = bundle.library, setup.grants.volumes
        for volume in volumes:
            check_volume_path(volume)
        record_exposure(library, volumes)
        self.kept_folders = kept_folders(self.settings.requests.volumes, volumes)
        self.volumes_over_9p = over_9p(volumes, bundle)
        served = [each for each in volumes if not (each.staged or each in self.volumes_over_9p)]
        memory, staged_needs = with_staged(None if cold else memory, volumes)
        with ExitStack() as stack:
            self.link = make_link(library, setup, host_values, hooks.network_log, memory)
            if self.link:
                stack.callback(self.link.close)
            stack.callback(lambda: self.ports.close() if self.ports else None)
            self._choose_ports(setup.grants.ports)
            early = head_start.claim()
            folder = early.take_folder(stack) if early else None
            self.folder = folder or stack.enter_context(library.scratch())
            library.hold(self.folder, bundle.id)  # for its checkpoints and forks
            saved = SavedGuests(library.folder(Folder.SAVED_GUESTS), library.folder(Folder.SCRATCH))
            self.volumes = make_volume_link(served, self.folder, memory)
            if self.volumes:
                stack.callback(self.volumes.close)
                memory = self.volumes.resumable(memory)
            wiring = Wiring(
                self.link.plug if self.link else None,
                list(map(as_9p_share, self.volumes_over_9p)),
                hooks.locks,
                hooks.on_console,
                self.volumes.relay if self.volumes else None,
            )
            vm_config = make_vm_config(bundle, setup, disks, wiring, hooks.host_name)
            vm_config = vm_config._replace(cold=cold, memory=memory)
            hooks.on_launch()
            started, self.needs = launch(
                vm_config, self.folder, saved, HostCache(library.folder(Folder.HOST_CACHE)), early
            )
            self.vm, self.warm, self.restored, self._on_first_program = started
            self.needs = {**self.needs, **staged_needs}
            self.is_initialised = self.restored  # whether `init`, which may create users, has run
            if lazy:
                stack.callback(lazy.close)
            self.channel = stack.enter_context(self.vm).channel
            self.accelerator = self.vm.accelerator
            self._pid1 = Pid1(self.channel, hooks.host_name) if self.settings.pid1 else None
            inherited = self.restored and memory is not None and memory.held_secrets
            self.has_held_secrets = inherited or bool(host_values.secrets)
            self._clock_offset = time.time() - time.monotonic()
            if self.restored and not hooks.locks:  # only a supervisor attaches to processes
                self.release_unattached()
            self._connect_guest()
            self.reclaimer = Reclaimer(self.vm)
            stack.callback(self.reclaimer.close)
            stack.callback(self._offer_docker, is_granted=False)
            self._offer_docker(is_granted=setup.grants.docker_socket)
            self._resources = stack.pop_all()

    def close(self) -> None:
        """Kill the VM, without a clean shutdown."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def is_running(self) -> bool:
        return not self.channel.is_broken()

    def reconfigure(self, setup: Setup) -> None:
        """Apply a new setup. Network rules change now, and settings affect later commands.

        If a port cannot be published, this raises after everything else has changed.
        """
        self.settings = setup.over(self.bundle.config.settings)
        self._grants = setup.grants
        if self.link:
            self.link.update(self.settings.network, setup.grants, self.host_values)
        if self._agent_relay and not setup.grants.ssh_agent:
            self._agent_relay.kill()
            self._agent_relay = None
        self._offer_docker(is_granted=setup.grants.docker_socket and self.is_running())
        if self.is_running():
            self._update_trust()
            self._choose_ports((), is_needed=bool(setup.grants.ports))
            if self.ports:
                log = self._hooks.network_log or report.note
                self.ports.change(setup.grants.ports, self.vm, self.spawn, log)

    def was_reached(self) -> bool:
        """Return whether a connection from the host has been open since the last call."""
        bridges = [each.was_used() for each in (self.docker_socket, self.ports) if each]
        return any(bridges) or bool(self.link and self.link.has_inbound_connection)

    def spawn(self, call: Call) -> GuestProcess:
        is_workload = call.is_workload
        if is_workload is None:
            is_plain = call.program == Program.COMMAND and not call.tag
            is_workload = is_plain and call.command == self.settings.workload()
        pid1 = self._pid1 if is_workload else None
        if pid1 or call.program > Program.AGENT_RELAY:
            self._check_init()
        self.correct_clock()
        self._make_workdir()
        account = self._account_for(call)
        if self.volumes:
            self.volumes.before_command(account)
        folder = posixpath.join("/", self.settings.workdir or "", call.workdir or "")
        if call.program == Program.FILE_SERVER:  # with pid1, /proc/1 is not the guest's init
            folder = folder.removeprefix(f"{lifecycle.INIT_FOLDER}/")
        complete = replace(
            call,
            env=self._environment(call, account, is_workload),
            workdir=folder,
            program=Program.PID1 if pid1 else call.program,
            tag=workload_tag(call.command) if is_workload else call.tag,
        )
        if pid1:
            pid1.prepare()
        process = self.attach(complete) or GuestProcess(
            self.channel, complete, account, self._after_command
        )
        if pid1:
            pid1.started(process)
        if self.volumes:
            self.volumes.started(process, account)
        on_cancel(process.kill)
        self._note_first_program(call)
        return process

    def await_workload(self) -> None:
        """Wait until commands can join PID 1, which another thread is starting, and talk to it."""
        if self._pid1 and (workload := self.settings.workload()):
            self._pid1.await_start(program_paths(workload, self.settings.search_path))

    def how_to_stop(self) -> tuple[int, int]:
        """Return the signal that stops the workload, and the seconds that it has to exit."""
        settings = self._pid1.for_stopping(self.settings) if self._pid1 else self.settings
        return settings.signal_to_stop, settings.time_to_stop

    def stop_pid1(self, signal: int, is_late: Callable[[], bool]) -> None:
        """Stop a PID 1 that a client started, before the other processes are told to end."""
        if self._pid1:
            self._pid1.stop(signal, is_late)

    def attach(self, call: Call) -> GuestProcess | None:
        """Return the process with the call's tag, if it was running when the memory was saved."""
        if self.restored and call.tag:
            with suppress(NotFoundError):
                process = GuestProcess(self.channel, call, None, self._after_command)
                on_cancel(process.kill)
                return process
        return None

    def release_unattached(self, *, but_workload: bool = False) -> None:
        """Drop the output of the tagged processes that were not attached, or they would block."""
        spared = workload_tag(self.settings.workload()) if but_workload else 0
        self.channel.call([Request(Ask.RELEASE, (spared,))])

    def run_logged(self, process: Process, write: Callable[[bytes], None]) -> int:
        """Pass the process's stdout and stderr to `write`, redacted, and return its exit code."""
        out, err = (Redactor(self.host_values.secrets.values()) for _ in range(2))
        code = process.communicate(
            None, lambda data: write(out.feed(data)), lambda data: write(err.feed(data))
        )
        write(out.finish() + err.finish())
        return code

    def account(self, user: str) -> Account:
        files = lifecycle.read_files(self.channel, ["/etc/passwd", "/etc/group"], MAX_ACCOUNT_FILE)
        self._explain_failures()
        return find_account(user, *files)

    def correct_clock(self) -> None:
        """Correct the guest's clock, which stands still while the host sleeps."""
        offset = time.time() - time.monotonic()
        if abs(offset - self._clock_offset) > _CLOCK_SLACK:
            self._clock_offset = offset
            perform(self.channel, [set_clock()])

    def _environment(self, call: Call, account: Account, is_workload: bool) -> dict[str, str]:
        granted = {each.name for each in self._grants.secrets}
        has_terminal = call.terminal is not None
        is_login = has_terminal or (self.is_initialised and not is_workload)
        return {
            "PATH": self.settings.search_path,
            "HOME": account.home,
            **({"HOSTNAME": self._host_name} if self.is_initialised else {}),
            **(Pid1.VARIABLES if is_workload and self._pid1 else {}),
            **({"TERM": "xterm"} if has_terminal else {}),
            **(login_variables(account, has_terminal=has_terminal) if is_login else {}),
            **self.settings.variables,
            **({"SSH_AUTH_SOCK": AGENT_SOCKET} if self._agent_relay else {}),
            **{name: value for name, value in self.host_values.secrets.items() if name in granted},
            **(self.trust.variables if self.trust else {}),
            **call.env,
        }

    def _check_init(self) -> None:
        if self.restored and self.channel.call([Request(Ask.IS_CURRENT, (0,))])[0].status:
            raise UnsupportedError(
                "the machine was resumed from memory that an older smolpack saved",
                "Stop the machine, and try again.",
            )

    def _account_for(self, call: Call) -> Account:
        """Return a command's account, and keep the volumes' owner in step with the machine's."""
        own = self.settings.user or "0"
        account = self.account(call.user or own)
        if not self.is_initialised:
            return account
        if self.volumes:
            with suppress(NotFoundError):  # it must not stop root from creating the user
                owner = self.account(own) if call.user and self.settings.user else account
                self.volumes.user = (owner.uid, owner.gid) if self.settings.user else (0, 0)
        if account.uid and not account.is_listed and call.program == Program.COMMAND:
            with self._naming_user:
                add_account(self.channel, account)
            return self.account(call.user or own)
        return account

    def _after_command(self) -> None:
        if self._containers:
            self._containers.settle()
        if self.volumes:
            self.volumes.after_command()
        self._explain_failures()

    def _note_first_program(self, call: Call) -> None:
        """Record the first program for warm starts, using the bundle's PATH, never the user's."""
        if call.program == Program.COMMAND and (note := self._on_first_program):
            self._on_first_program = None
            if re.fullmatch(_PLAIN_PROGRAM, "".join(call.command[:1])):
                with suppress(OSError):  # it only saves time
                    note(program_paths(call.command, self.bundle.config.settings.search_path))

    def _connect_guest(self) -> None:
        if self.volumes:
            self.volumes.connect(self.channel, restored=self.restored)
            self.needs = {**self.needs, **self.volumes.needs(restored=self.restored)}
        self._update_trust()
        if self.restored:
            from smolpack.guest.pausing import thaw_processes  # most starts restore nothing

            thaw_processes(self.channel)
        else:
            if self.link:
                configure_guest(self.channel)
            if any(each.staged for each in self.setup.grants.volumes):
                from smolpack.machine.sync.staging import stage_volumes  # few machines need it

                stage_volumes(self)
            mount_volumes(self.channel, self.setup.grants.volumes, self.kept_folders, self.volumes)
            if self.volumes:
                self.volumes.read_ahead()
        if self._keeps_workspace:
            self._containers = ContainerStorage(self.channel)
        if self.host_values.ssh_agent and self._grants.ssh_agent:
            from smolpack.guest.ssh_agent import forward_agent

            call = Call((AGENT_SOCKET,), workdir="/", user="0", program=Program.AGENT_RELAY)
            self._agent_relay = self.spawn(call)
            forward_agent(self._agent_relay, self.host_values.ssh_agent)

    def _choose_ports(self, granted: Sequence[str], *, is_needed: bool = False) -> None:
        if (granted or is_needed) and not self.ports:
            from smolpack.machine.ports import Ports  # few machines need it

            self.ports = Ports(granted, self.link)

    def _update_trust(self) -> None:
        if not self.trust and (self._grants.credentials or self._grants.ca):
            from smolpack.machine.guest_trust import GuestTrust  # few machines need it

            folder = lifecycle.OWN_FILES if self._keeps_workspace else lifecycle.OWN_FILES_IN_BUILD
            seed = (self._hooks.folder or self.folder).name  # both names are random
            self.trust = GuestTrust(self.bundle.library, self.channel, folder, self.folder, seed)
        if self.trust:
            self.trust.update(self._grants, self.host_values.ca, self.link)
            self.trust.refresh(self.settings.variables)
            if self.settings.pid1:
                self.trust.share_with_services()

    def _offer_docker(self, *, is_granted: bool) -> None:
        if is_granted and not self.docker_socket:
            from smolpack.machine.docker_socket import DockerSocket, note_address  # few need it

            self.docker_socket = DockerSocket(self._hooks.folder or self.folder, self.spawn)
            note_address(self.docker_socket.path)
        elif self.docker_socket and not is_granted:
            self.docker_socket.close()
            self.docker_socket = None

    def _make_workdir(self) -> None:
        """Create the workdir, as Docker does. Each command that needs it reports a failure."""
        if (workdir := self.settings.workdir) and workdir != self._made_workdir:
            steps = make_folders(posixpath.join("/", workdir))
            perform(self.channel, [step.optional() for step in steps])
            self._made_workdir = workdir
