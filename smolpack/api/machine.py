"""The `Machine` class, which controls a named or an ephemeral machine."""

import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack, cast

from smolpack.api.arguments import is_remote
from smolpack.api.commands import Command, Commands
from smolpack.api.jobs import Jobs
from smolpack.api.lifecycle import Lifecycle
from smolpack.errors import DamagedError, UsageError
from smolpack.guest.file_entry import AnyPath, path_texts
from smolpack.guest.process import Call, Process
from smolpack.library import machines
from smolpack.library.library import Library
from smolpack.machine.record import find_machine
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.smolfile.settings import Network, Settings
from smolpack.smolfile.syntax import parse_ports
from smolpack.support import report
from smolpack.support.failures import translated_errors

# These are imported on first use, so that running a command does not have to load them.
if TYPE_CHECKING:
    from smolpack.api.arguments import StrPath
    from smolpack.api.bundle import Bundle
    from smolpack.api.checkpoints import Checkpoint, CheckpointOptions, Restored, RollbackOptions
    from smolpack.api.create import BootOptions
    from smolpack.api.ports import Forwarding, Port
    from smolpack.api.resolve import BundleLike, OpenOptions
    from smolpack.api.schedules import ArchiveInfo, ArchiveOptions
    from smolpack.api.update import UpdateOptions
    from smolpack.bundle.opened import OpenedBundle
    from smolpack.format.config import Step
    from smolpack.machine.ephemeral import EphemeralMachine
    from smolpack.machine.record import Status
    from smolpack.machine.running import RunningMachine
    from smolpack.machine.sync.apply import Side, Synced


class Machine(Lifecycle, Jobs, Commands):
    """A virtual machine, which is either named or ephemeral.

    Get one from `smolpack.boot`, `Machine.create` or `Machine.get`. Leaving a `with` block calls
    `Machine.close`. Methods of a named machine raise `NotFoundError` if it has been deleted.

    Running a command or calling a file method starts a named machine if it is stopped, and raises
    `LaunchError` if that fails. In the file methods, a relative path starts at the machine's
    workdir, and a failure in the guest, such as a denied permission, raises `Error`.
    """

    def __init__(self, backend: "NamedMachine | EphemeralMachine") -> None:
        self._backend = backend
        if not isinstance(backend, NamedMachine):
            self._finalizer = weakref.finalize(self, _close_in, os.getpid(), backend)

    @classmethod
    @translated_errors()
    def create(
        cls,
        bundle: "BundleLike | None" = None,
        *,
        name: str,
        command: Command | None = None,
        **options: "Unpack[BootOptions]",
    ) -> Self:
        """Create a named machine without starting it.

        The whole bundle is downloaded, so the machine never needs the registry again.

        Args:
            bundle: A `Bundle`, a file, a layout folder, a name or id in the library, or a registry
                reference. Without one, `image` or the Smolfile is built first, if it has changed.
            name: The machine's name, of up to 63 letters, digits, `-`, `_` and `.`, or an address
                as for `Machine.get`.
            command: A command that replaces the bundle's `cmd`.
            **options: The machine's source, settings and grants.

        Returns:
            The stopped machine.

        Raises:
            UsageError: The name or an option is invalid.
            UntrustedError: The bundle is not signed by `verify_key`, or by a required trusted key.
            Error: The name is in use, or the bundle could not be opened or built. `smolpack.open`
                and `smolpack.build` list those errors.
        """
        from smolpack.api.create import create_machine, create_remote

        if is_remote(name):
            return cast(Self, create_remote(bundle, name, command, options))
        return cls(create_machine(bundle, name, command, options))

    @classmethod
    @translated_errors()
    def get(cls, name: str) -> Self:
        """Look up an existing named machine, without starting it.

        Args:
            name: The machine's name, `ssh://[USER@]HOST[:PORT]/NAME` or `k8s://NAMESPACE/NAME`.

        Returns:
            The machine, which may be running or stopped.

        Raises:
            NotFoundError: No machine has that name.
            TransferError: The other host could not be reached.
        """
        if is_remote(name):
            from smolpack.api.elsewhere import addresses

            (remote := addresses.machine_at(name)).check_exists()
            return cast(Self, remote)
        return cls(NamedMachine(find_machine(Library.default(), name)))

    @property
    def name(self) -> str | None:
        """The machine's name, or its address if it is remote, or None if it is ephemeral."""
        return self._backend.stored.name if isinstance(self._backend, NamedMachine) else None

    @property
    def bundle(self) -> "Bundle":
        """The bundle that the machine is based on."""
        from smolpack.api.bundle import Bundle

        return Bundle(self._opened_bundle().in_library())

    @property
    def running(self) -> bool:
        """Whether the machine is running now."""
        return self._backend.is_running()

    @property
    def accelerator(self) -> str | None:
        """The accelerator at the last start: `kvm`, `hvf`, `whpx`, or `tcg` for emulation."""
        return self._latest_start().accelerator

    @property
    def warm(self) -> bool:
        """Whether the last start used any kind of saved memory instead of booting the kernel."""
        return self._latest_start().warm

    @property
    def resumed(self) -> bool:
        """Whether the last start resumed processes, after a suspend, a fork or a checkpoint."""
        return self._latest_start().restored

    @property
    def stop_signal(self) -> int:
        """The Linux number of the signal that asks the workload to stop."""
        return self._settings().signal_to_stop

    @property
    def stop_timeout(self) -> int:
        """The seconds that processes have to exit during a stop, before they are killed."""
        return self._settings().time_to_stop

    @property
    def ports(self) -> "list[Port]":
        """The ports that are published now, with the free port that was chosen for each 0."""
        from smolpack.api.ports import ports_of

        if isinstance(self._backend, NamedMachine):
            return self.info().ports
        ports = self._backend.running.ports if self.running else None
        return ports_of(map(parse_ports, ports.published if ports else ()))

    @translated_errors()
    def forward(self, ports: Sequence[str]) -> "Forwarding":
        """Forward TCP ports to the machine from this process, until the result is closed.

        This needs no network device, and reaches a server that listens on the guest's 127.0.0.1.
        A named machine is started now, and again by any connection that finds it stopped.

        Args:
            ports: Each as `[ADDRESS:]HOST:GUEST`. HOST 0 takes a free port.

        Returns:
            The open ports.

        Raises:
            UsageError: A port is invalid, or is for UDP.
            LaunchError: A port is in use, or the machine could not start.
        """
        from smolpack.api.ports import Forwarding, forwardable

        mappings = forwardable(ports)
        if not self.running:
            self.start()
        return Forwarding(mappings, partial(self._spawn, stop_after=False))

    def workload(self, arguments: Sequence[str] = ()) -> list[str]:
        """Return the machine's `entrypoint` and `cmd` as one command.

        Args:
            arguments: Arguments that replace `cmd`.

        Returns:
            The command to pass to `Machine.exec` or `Machine.spawn`. It may be empty.
        """
        return list(self._settings().workload(arguments))

    @translated_errors()
    def update(self, **options: "Unpack[UpdateOptions]") -> None:
        """Change a named machine's settings, grants or bundle.

        In a running machine, network rules, ports, credentials and the idle timeout apply
        immediately. A note lists any changes that must wait for the next start.

        Args:
            **options: The changes to make.

        Raises:
            UsageError: The machine is ephemeral, an option is invalid, or a disk would shrink.
            NotFoundError: A rule or a grant that you asked to remove does not exist.
            Error: `bundle` or `workspace_from` could not be opened. `smolpack.open` lists the
                errors.
        """
        from smolpack.api.update import update_machine

        update_machine(self._named("be updated"), options)

    @translated_errors()
    def checkpoint(self, **options: "Unpack[CheckpointOptions]") -> "Checkpoint":
        """Save the machine's state in the library. The machine may be running or stopped.

        Args:
            **options: What to include, and where else to send the checkpoint.

        Returns:
            The new checkpoint, or the previous one if `if_changed` found no change.

        Raises:
            UsageError: An option is invalid, or the memory may contain secrets and neither
                `encrypt_to` nor `allow_secrets` was given.
            TransferError: The push failed. If the registry was unreachable, the checkpoint is still
                saved in the library.
        """
        from smolpack.api.checkpoints import checkpoint

        with self._opened_bundle().library.in_use():
            return checkpoint(self._backend.store, self._backend.freeze, options)

    @translated_errors()
    def fork(self, forks: int | Sequence[str], *, cold: bool = False) -> list[Self]:
        """Create copy-on-write clones of the machine.

        If the machine is running or suspended, its processes continue in each fork, unless it has
        a 9p volume. Forks inherit its settings and grants, except for published ports.

        Args:
            forks: The number of ephemeral forks to create, or the names of named forks.
            cold: Boot the forks from the disks instead of resuming the processes.

        Returns:
            The new machines.

        Raises:
            UsageError: The number is less than 1, or a name is invalid or repeated.
            LaunchError: A fork could not start.
            Error: A name is in use.
        """
        from smolpack.machine.checkpoint.fork import fork

        with self._opened_bundle().library.in_use():
            return list(map(type(self), fork(self._backend, forks, with_memory=not cold)))

    @translated_errors()
    def rollback(
        self, bundle: "BundleLike", **options: "Unpack[RollbackOptions]"
    ) -> "Checkpoint | None":
        """Replace a named machine's disks with those of a checkpoint or another bundle.

        The current state is saved as a checkpoint first. The machine keeps its own options and
        grants, and is restarted if it was running.

        Args:
            bundle: The checkpoint or bundle to restore.
            **options: How to open and restore the bundle.

        Returns:
            A checkpoint of the state that was replaced, or None if `discard` is set.

        Raises:
            UsageError: The machine is ephemeral, or an option is invalid.
            UntrustedError: The bundle is not signed by `verify_key`, or by a required trusted key.
            LaunchError: The machine did not stop cleanly, or could not restart.
            Error: The bundle could not be opened. `smolpack.open` lists the errors.
        """
        from smolpack.api.checkpoints import rollback

        return rollback(self._named("be rolled back"), bundle, options)

    @translated_errors()
    def restore(
        self,
        bundle: "BundleLike",
        paths: "AnyPath | Sequence[AnyPath]",
        **options: "Unpack[OpenOptions]",
    ) -> "Restored":
        """Put files or folders of a named machine back as they are in a checkpoint or a bundle.

        Files that were added to those folders since are removed. The current state is saved as a
        checkpoint first. Other files and running processes are left alone.

        Args:
            bundle: The checkpoint or bundle to take the paths from.
            paths: One or more paths in the guest.
            **options: How to find, verify and decrypt the bundle.

        Returns:
            What changed, and the checkpoint that undoes it.

        Raises:
            UsageError: The machine is ephemeral, or a path is in a volume, `/tmp` or `/run`.
            NotFoundError: A path is not in the bundle. In that case, nothing is changed.
            Error: The bundle could not be opened. `smolpack.open` lists the errors.
        """
        from smolpack.api.checkpoints import restore

        return restore(self._named("have paths restored"), bundle, path_texts(paths), options)

    @translated_errors()
    def archive(self, destination: "StrPath", **options: "Unpack[ArchiveOptions]") -> "ArchiveInfo":
        """Archive a named machine now, and from now on at an interval and at every stop.

        Each run takes a checkpoint if anything has changed, signs and pushes it, and prunes by the
        `keep_` rules. This replaces any earlier schedule. `Machine.info` shows how far it has got.

        Args:
            destination: A registry repository, `s3://BUCKET/PREFIX`, `oci:DIR` or a `Path`.
            **options: The schedule.

        Returns:
            The schedule, after its first run.

        Raises:
            UsageError: The machine is ephemeral, an option is invalid, or the archive must be
                encrypted and its recipients are unknown.
            TransferError: The first run failed. In that case, the schedule is not changed.
        """
        from smolpack.api.schedules import set_schedule

        return set_schedule(self._named("be archived"), destination, options)

    @translated_errors()
    def archive_now(self) -> "ArchiveInfo":
        """Run the machine's schedule now, and wait for it.

        Returns:
            The schedule, after that run.

        Raises:
            NotFoundError: The machine has no schedule.
            TransferError: The run failed.
        """
        from smolpack.api.schedules import run_now

        return run_now(self._named("be archived"))

    @translated_errors()
    def archive_off(self) -> None:
        """End the machine's schedule, if it has one. What is in the archive stays there."""
        from smolpack.api.schedules import end_schedule

        end_schedule(self._named("be archived"))

    @translated_errors()
    def sync(
        self, *, dry_run: bool = False, two_way: bool = False, prefer: "Side | None" = None
    ) -> "Synced":
        """Apply the machine's edits to its staged volumes to the folders on the host.

        This also applies any edits that came back with a handoff and are still waiting. The machine
        may be running or stopped. A conflict is not an error, so check the result's `conflicts`.

        Args:
            dry_run: Only list the changes and the conflicts.
            two_way: Also apply the host's changes to the machine's staged copies.
            prefer: Resolve every conflict in favour of `"host"` or `"machine"`.

        Returns:
            The changes and the conflicts.

        Raises:
            UsageError: The machine has no volume to sync, or `prefer` is invalid.
            NotFoundError: A volume's folder does not exist.
            UnsupportedError: A copy is too large, or its folders are nested too deeply.
        """
        from smolpack.api.sync import sync_machine

        with self._opened_bundle().library.in_use():
            return sync_machine(self._backend, dry_run, two_way, prefer)

    @translated_errors()
    def delete(self, *, force: bool = False, checkpoints: bool = False) -> None:
        """Permanently delete a named machine and its disks.

        Args:
            force: Delete the machine even if it is running, has a staged volume with edits
                that are not synced, or has changes that its archive lacks.
            checkpoints: Also remove its checkpoints from the library.

        Raises:
            UsageError: The machine is ephemeral.
            Error: The machine is running or has such edits or changes, and `force` is not set.
        """
        machine = self._named("be removed")
        if not force:
            self._check_removable()
        machine.delete(force=force)
        library, name = machine.stored.library, machine.stored.name
        if (ids := machines.checkpoints_of(library, name)) and checkpoints:
            machines.drop_checkpoints(library, name, ids)
        elif ids:
            report.note(
                f"the checkpoints of {name} are kept; "
                f"`smolpack prune {name} --keep-last 0` deletes them"
            )

    def close(self) -> None:
        """Delete the machine if it is ephemeral.

        A named machine is left as it is, because other programs may be using it.
        """
        if not isinstance(self._backend, NamedMachine):
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Machine {self.name or '(no name)'}>"

    def _spawn(self, call: Call, *, stop_after: bool) -> Process:
        if stop_after or isinstance(self._backend, NamedMachine):
            return self._named("be stopped and kept").spawn(call, stop_after=stop_after)
        return self._backend.running.spawn(call)

    def _named(self, what: str) -> NamedMachine:
        if not isinstance(self._backend, NamedMachine):
            raise UsageError(f"only a machine with a name can {what}", "Give `boot` a name.")
        return self._backend

    @translated_errors()
    def _opened_bundle(self) -> "OpenedBundle":
        backend = self._backend
        if isinstance(backend, NamedMachine):
            return backend.stored.bundle()
        return backend.running.bundle

    def _bundle_with_id(self, bundle_id: str) -> "OpenedBundle":
        from smolpack.bundle.resolve import open_record

        return open_record(self._opened_bundle().library, bundle_id)

    @translated_errors()
    def _archive_info(self) -> "ArchiveInfo":
        from smolpack.api.schedules import require_archive

        return require_archive(self._named("be archived"))

    @translated_errors()
    def _set_network(self, network: Network | None) -> None:
        """Replace all the network rules at once, so that no mixture of old and new ever applies."""
        from smolpack.machine.update import replace_network

        replace_network(self._named("be updated"), network)

    def _record_step(self, step: "Step") -> None:
        self._named("be archived").record_step(step)

    def _latest_start(self) -> "Status | RunningMachine":
        backend = self._backend
        return backend.stored.status() if isinstance(backend, NamedMachine) else backend.running

    @translated_errors()
    def _settings(self) -> Settings:
        if not isinstance(self._backend, NamedMachine):
            return self._backend.running.settings
        return self._backend.stored.record().setup.over(self._opened_bundle().config.settings)

    @translated_errors()
    def _check_removable(self) -> None:
        """Raise if deleting a stopped machine would lose edits to a staged volume or an archive."""
        named = self._named("be removed")
        try:
            if ScheduleStore(named.stored).is_on and not named.is_running():
                from smolpack.api.schedules import refuse_if_behind

                refuse_if_behind(named)
            staged = [each for each in named.stored.record().setup.grants.volumes if each.staged]
        except DamagedError:  # deleting is the way out of that
            return
        if staged and not named.is_running():
            from smolpack.machine.sync.staged import refuse_unsynced

            with named.stored.library.in_use():
                refuse_unsynced(named, staged, "-f")


def _close_in(owner: int, machine: "EphemeralMachine") -> None:
    """Close a machine only in the process that owns it, and not when a forked child exits."""
    if os.getpid() == owner:
        machine.close()
