"""Lists the named machines and describes their state, as `smolpack ps` does."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from smolpack.api.arguments import is_remote, parsed
from smolpack.api.ports import Port, ports_of
from smolpack.api.schedules import ArchiveInfo, describe_archive
from smolpack.errors import DamagedError, NotFoundError, UsageError
from smolpack.library.library import Library
from smolpack.machine.docker_socket import socket_path
from smolpack.machine.record import all_machines, find_machine
from smolpack.machine.setup import Grants
from smolpack.machine.supervisor.client import NamedMachine
from smolpack.smolfile.credentials import parse_source
from smolpack.smolfile.settings import Settings
from smolpack.smolfile.syntax import parse_ports
from smolpack.support.failures import translated_errors
from smolpack.support.threads import map_ordered

_MEASURED_AT_ONCE = 64  # each thread only waits


class MachineInfo(msgspec.Struct, frozen=True):
    """The state of a named machine. Times are in RFC 3339 format.

    Attributes:
        name: The machine's name, or its address if it is remote.
        state: Whether it is running, suspended or stopped.
        bundle: The id of its bundle.
        bundle_names: That bundle's names in the library.
        platform: Its platform, such as `linux/amd64`.
        created: When it was created.
        started: When it last started, or None if it has never started.
        stopped: When it last stopped, or None if it is running or the time is unknown.
        stop_reason: Why it stopped: `stopped`, `suspended`, `idle`, `stop-after`, `exited`,
            `failed` (to start) or `crashed`. It is None while the machine is running.
        error: A description of its last failure, or None.
        exit_code: The workload's exit code, or None if the workload has not ended, or was ended by
            the signal that a stop sent it.
        health: `starting`, `healthy` or `unhealthy`. It is None if the machine is stopped or has no
            health check.
        restarts: The number of automatic restarts since it was started.
        pid: The process id of its supervisor, or None if it is stopped.
        head: The id of its last checkpoint, or of the bundle that it came from.
        handed_off_to: Where it was handed off to, or None.
        settings: The bundle's settings, with the machine's own applied on top.
        grants: What it may use on the host. A proxy's password is masked.
        labels: Its labels, as a value for each key.
        cpu_percent: The percentage of one core that its guest is using. It is None unless `usage`
            was asked for, and the machine is running and answers.
        memory_bytes: The memory that its guest is using, without caches. It is None in the same
            cases.
        disk_bytes: The space that its folder takes on the host, including files that it shares with
            forks. It is None unless `usage` was asked for.
        docker_socket: The host's socket for its Docker daemon, or None if that is not granted. The
            socket exists while the machine runs.
        ports: The ports that are open now, with the free port that was chosen for each 0.
        pending: The changes to a running machine that wait for its next start.
        archive: Its schedule and its archive's lag, or None if it is not being archived.
    """

    name: str
    state: Literal["running", "suspended", "stopped"]
    bundle: str
    bundle_names: list[str]
    platform: str
    created: str
    started: str | None
    stopped: str | None
    stop_reason: str | None
    error: str | None
    exit_code: int | None
    health: str | None
    restarts: int
    pid: int | None
    head: str | None
    handed_off_to: str | None
    settings: Settings
    grants: Grants
    labels: dict[str, str] = {}
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    docker_socket: str | None = None
    ports: list[Port] = []
    pending: list[str] = []
    archive: ArchiveInfo | None = None


@translated_errors()
def machines(
    names: Sequence[str] = (),
    *,
    labels: Mapping[str, str | None] | None = None,
    usage: bool = False,
) -> list[MachineInfo]:
    """List the named machines, sorted by name.

    Args:
        names: List only the machines with these names or addresses. `ssh://HOST` and
            `k8s://NAMESPACE` list every machine there.
        labels: List only the machines that have all these labels. None matches any value.
        usage: Also measure their CPU, memory and disk use, which takes a quarter of a second.

    Returns:
        The state of each machine.

    Raises:
        NotFoundError: No machine has one of the names.
        UsageError: `labels` is not a mapping, or has an empty key.
    """
    wanted, given = labels or {}, sorted(set(parsed(str, names)))
    if not isinstance(wanted, Mapping) or "" in wanted:
        raise UsageError("each label must be a key, with or without a value")
    local = [each for each in given if not is_remote(each)]
    found = _local(local, wanted, usage) if local or not given else []
    for address in filter(is_remote, given):
        from smolpack.api.elsewhere import addresses

        found += addresses.machines_at(address, wanted, usage)
    return sorted({each.name: each for each in found}.values(), key=lambda each: each.name)


def has_labels(info: MachineInfo, wanted: Mapping[str, str | None]) -> bool:
    has = info.labels
    return all(key in has and value in (None, has[key]) for key, value in wanted.items())


def _local(names: list[str], labels: Mapping[str, str | None], usage: bool) -> list[MachineInfo]:
    library, listing = Library.default(), []
    for stored in [find_machine(library, name) for name in names] or all_machines(library):
        with suppress(NotFoundError):  # it has just been removed
            if has_labels(info := describe(machine := NamedMachine(stored)), labels):
                listing.append((machine, info))
    if usage and listing:
        return list(map_ordered(lambda each: _with_usage(*each), listing, _MEASURED_AT_ONCE))
    return [info for _, info in listing]


def _with_usage(machine: NamedMachine, info: MachineInfo) -> MachineInfo:
    blocks = 0
    for folder, _, files in os.walk(machine.stored.folder):
        for name in files:
            with suppress(FileNotFoundError):
                blocks += os.lstat(os.path.join(folder, name)).st_blocks
    used = asdict(measured) if (measured := machine.measure()) else {}
    return replace(info, disk_bytes=512 * blocks, **used)


def describe(machine: NamedMachine, usage: bool = False) -> MachineInfo:
    if usage:
        return _with_usage(machine, describe(machine))
    stored = machine.stored
    is_running = machine.is_running()
    record, status = stored.record(), stored.status()
    stop_reason, error = status.stop_reason, status.error
    if record.suspended:
        stop_reason = "idle" if stop_reason == "idle" else "suspended"
    elif status.pid is not None and not is_running:
        stop_reason, error = "crashed", "its supervisor was killed, or the host went down"
    if stored.library.has(record.bundle):
        config = stored.bundle().config
        platform, settings = str(config.platform), record.setup.over(config.settings)
    else:  # still listed, so that the user can see what to repair
        platform, settings = "unknown", record.setup.settings
        error = "its bundle is missing from the library"
    grants = record.setup.grants
    ports = grants.ports if status.ports is None else status.ports
    if grants.proxy:
        from smolpack.network.proxy import without_password  # few machines have one

        is_url = parse_source("", grants.proxy) is None
        grants = replace(grants, proxy=without_password(grants.proxy) if is_url else grants.proxy)
    archive = None
    try:
        archive = describe_archive(machine)
    except DamagedError as damage:
        error = damage.message
    return MachineInfo(
        name=stored.name,
        state="running" if is_running else "suspended" if record.suspended else "stopped",
        bundle=record.bundle,
        bundle_names=stored.library.names_of(record.bundle),
        platform=platform,
        created=record.created,
        started=status.started,
        stopped=None if is_running else status.stopped,
        stop_reason=None if is_running else stop_reason,
        error=error,
        exit_code=status.exit_code,
        health=status.health if is_running else None,
        restarts=status.restarts,
        pid=status.pid if is_running else None,
        head=record.head,
        handed_off_to=record.handed_off.to if record.handed_off else None,
        settings=settings,
        grants=grants,
        labels=settings.labels_by_key,
        docker_socket=str(socket_path(stored.folder)) if grants.docker_socket else None,
        ports=ports_of(map(parse_ports, ports)) if is_running else [],
        pending=list(status.pending) if is_running else [],
        archive=archive,
    )
