"""A machine from its start to its end."""

import itertools
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.part_files import part_file
from smolpack.errors import StepError, UsageError
from smolpack.launcher import guest
from smolpack.launcher.facts import Facts
from smolpack.launcher.host import total_memory_mib
from smolpack.launcher.launch import Accel, Plan, launch
from smolpack.launcher.saved import SavedGuests
from smolpack.launcher.starter import Disk, KitFiles
from smolpack.limits import CONSOLE_TAIL, MAX_ACCOUNT_FILE
from smolpack.machine.accounts import Account, find_account
from smolpack.machine.grants import note_withheld
from smolpack.machine.process import Launch, Process
from smolpack.smolfile.settings import Settings
from smolpack.support import report
from smolpack.support.parallel import usable_cores
from smolpack.support.tail import Tail
from smolpack.support.text import printable

if TYPE_CHECKING:
    from smolpack.bundle.lazy import LazyBundle

SHELL = "/bin/sh"

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_CPUS = 4
_DEFAULT_MEMORY_MIB = 8192
_LEAST_MEMORY_MIB = 160  # with less, Debian's kernel cannot unpack its initramfs


class RunningMachine:
    """Once this is made, QEMU holds open all that it needs of the library."""

    def __init__(
        self,
        bundle: OpenedBundle,
        settings: Settings,
        disks: Mapping[str, Disk],
        secrets: Mapping[str, str],
        *,
        accel: Accel,
        cold: bool,
        lazy: "LazyBundle | None" = None,
    ) -> None:
        """Once started, it owns `lazy`."""
        self._explain_failures = lazy.raise_failure if lazy else lambda: None
        self.settings = settings
        self._secrets = secrets
        library, config = bundle.library, bundle.config
        note_withheld(settings, secrets)
        kit = KitFiles(
            config.parts["kernel"].index + config.parts["initramfs"].index,
            config.kit.modules,
            lambda: (part_file(bundle, "kernel"), part_file(bundle, "initramfs")),
        )
        cpus = settings.cpus or min(_DEFAULT_CPUS, usable_cores())
        plan = Plan(config.architecture, cpus, _memory_mib(settings), kit, disks, accel, cold)
        saved = SavedGuests(library.folder("warm"), library.folder("tmp"))
        with ExitStack() as stack:
            folder = stack.enter_context(library.scratch())
            vm, self.resumed = launch(plan, folder, saved, Facts(library.folder("host")))
            if lazy:
                stack.callback(lazy.close)
            stack.enter_context(vm)
            self._resources = stack.pop_all()
        self._channel = vm.channel
        self.accelerator = vm.hardware.target.accelerator

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_init(self) -> None:
        self._make_workdir()
        self._run_steps("init", self.settings.init)

    def prepare_workload(self) -> None:
        """Comes after `init`, which may have made the user."""
        if self.settings.user and (account := self._account(self.settings.user)).uid:
            guest.perform(self._channel, [guest.adopt(guest.WORKSPACE, account.uid, account.gid)])
        self._run_steps("on_start", self.settings.on_start)

    def settle(self) -> None:
        guest.settle_disks(self._channel)

    def spawn(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        if not command:
            raise UsageError("the command is empty")
        account = self._account(user or self.settings.user or "0")
        environment = {
            "PATH": _DEFAULT_PATH,
            "HOME": account.home,
            **({"TERM": "xterm"} if terminal else {}),
            **dict(each.split("=", 1) for each in self.settings.env),
            **self._secrets,
            **(env or {}),
        }
        folder = posixpath.join("/", self.settings.workdir or "", workdir or "")
        how = Launch(command, environment, folder, account, terminal)
        return Process(self._channel, how, self._explain_failures)

    def _account(self, user: str) -> Account:
        files = guest.read_files(self._channel, ["/etc/passwd", "/etc/group"], MAX_ACCOUNT_FILE)
        self._explain_failures()
        return find_account(user, *files)

    def _make_workdir(self) -> None:
        """As Docker does."""
        names = [f"/{name}" for name in (self.settings.workdir or "").split("/") if name]
        if names:
            guest.perform(
                self._channel, [guest.make_folder(path) for path in itertools.accumulate(names)]
            )

    def _run_steps(self, key: str, steps: Sequence[str]) -> None:
        for number, step in enumerate(steps, start=1):
            report.step(f"{key} {number}/{len(steps)}: {step}")
            tail = Tail(CONSOLE_TAIL)

            def show(data: bytes, tail: Tail = tail) -> None:
                tail.write(data)
                report.current().output(data)

            code = self.spawn([SHELL, "-c", step], user="0").communicate(None, show, show)
            if code:
                raise StepError(
                    f"{key} step {number} failed with exit code {code}: {printable(step)}",
                    output=printable(tail.last_lines(40)),
                )


def _memory_mib(settings: Settings) -> int:
    memory = settings.memory or min(_DEFAULT_MEMORY_MIB, total_memory_mib() // 2 // 64 * 64)
    if memory < _LEAST_MEMORY_MIB:
        report.note(
            f"memory is raised to {_LEAST_MEMORY_MIB} MiB, the least that the kernel boots in"
        )
    return max(memory, _LEAST_MEMORY_MIB)
