"""The methods of `Machine` that start, stop and describe a named machine."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

from smolpack.errors import Error, LaunchError
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.machine.supervisor.logs import read_log
from smolpack.support.failures import translated_errors
from smolpack.support.threads import is_cancelled

if TYPE_CHECKING:
    from smolpack.api.machine_info import MachineInfo


class Lifecycle(ABC):
    @abstractmethod
    def _named(self, what: str) -> NamedMachine: ...

    @translated_errors()
    def info(self, *, usage: bool = False) -> "MachineInfo":
        """Describe a named machine.

        Args:
            usage: Also measure its CPU, memory and disk use, which takes a quarter of a second.

        Returns:
            Its current state, settings and grants.

        Raises:
            UsageError: The machine is ephemeral.
        """
        from smolpack.api.machine_info import describe

        return describe(self._named("be listed"), usage)

    @translated_errors()
    def start(self, *, cold: bool = False, workload: bool = True) -> None:
        """Start or resume a named machine if it is not running, and wait until it accepts commands.

        The machine keeps running after this process ends.

        Args:
            cold: Boot the kernel instead of resuming any saved memory.
            workload: Whether to start the workload, in the background.

        Raises:
            UsageError: The machine is ephemeral.
            NotFoundError: The source of a granted secret does not exist.
            StepError: An `init` or `on_start` step failed.
            LaunchError: The machine could not start.
        """
        self._named("be started").start(cold=cold, workload=workload).close()

    def start_attached(self, *, cold: bool = False) -> Iterator[bytes]:
        """Start a named machine, and stream its output until it stops.

        The machine starts when you begin to iterate. It stops if you close the iterator, or if this
        process ends.

        Args:
            cold: Boot the kernel instead of resuming any saved memory.

        Yields:
            Each piece of output from the steps and the workload.

        Raises:
            UsageError: The machine is ephemeral.
            StepError: An `init` or `on_start` step failed.
            LaunchError: The machine could not start, or crashed.
            Error: The machine is already running, or it stopped because its workload failed.
        """
        machine = self._named("be started")
        if machine.is_running():
            name = machine.stored.name
            raise Error(f"{name} is already running", "Run `smolpack logs -f` to see its output.")
        with translated_errors():
            output = read_log(
                machine.stored.folder,
                "output",
                lambda: machine.is_running() and not is_cancelled(),
                tail=0,
            )
            with machine.start(cold=cold, tethered=True):
                yield from output
        info = self.info()
        if info.error or info.stop_reason in ("crashed", "failed"):
            raise LaunchError(f"{info.name} has stopped: {info.error}")
        if info.stop_reason == "exited" and info.exit_code:
            raise Error(f"the command of {info.name} failed with exit code {info.exit_code}")

    @translated_errors()
    def stop(self, *, timeout: float | None = None) -> None:
        """Stop a named machine if it is running, and wait until its writes are on disk.

        A suspended machine is resumed first, so that its programs can shut down, unless `timeout`
        is 0. If the machine is being archived, this also waits up to a minute for the last push.

        Args:
            timeout: The seconds that processes have to exit, instead of `stop_timeout`. This does
                not limit the time that flushing the disks may take.

        Raises:
            UsageError: The machine is ephemeral.
            LaunchError: The machine did not stop cleanly, so recent writes may be lost.
        """
        (machine := self._named("be stopped and kept")).stop(timeout)
        ScheduleStore(machine.stored).note_if_behind()

    @translated_errors()
    def suspend(self) -> None:
        """Save a named machine's memory in its folder, and end its processes on the host.

        The next start or command resumes it, with its processes and `/tmp`. A machine that is not
        running is left as it is.

        Raises:
            UsageError: The machine is ephemeral.
            UnsupportedError: The machine has a 9p volume.
            Error: The memory could not be saved. The machine is then still running.
        """
        (machine := self._named("be suspended")).suspend()
        ScheduleStore(machine.stored).note_if_behind()

    @translated_errors()
    def wait(self, *, timeout: float | None = None) -> bool:
        """Wait for a named machine to stop, or to be suspended.

        Args:
            timeout: The maximum number of seconds to wait. The default is no limit.

        Returns:
            True if the machine has stopped, or False if the timeout expired.

        Raises:
            UsageError: The machine is ephemeral.
        """
        return self._named("be waited for").wait(timeout)
