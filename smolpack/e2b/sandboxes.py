"""The life of sandboxes: each is a named machine, with a token and a time at which it ends."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec.structs import replace

import smolpack
from smolpack.aio.handles import in_thread
from smolpack.api.create import BootOptions
from smolpack.api.resolve import OpenOptions, opened_of
from smolpack.bundle.resolve import open_record
from smolpack.e2b.network import Rules, network_for
from smolpack.e2b.records import Records, SandboxRecord, SnapshotRecord
from smolpack.e2b.wire import Refusal
from smolpack.errors import Error, NotFoundError
from smolpack.library.library import Library
from smolpack.limits import MAX_SNAPSHOTS
from smolpack.machine.record import NoMachineError
from smolpack.smolfile.settings import DEFAULT_STORAGE_GIB, Network
from smolpack.support import report
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.e2b.commands import Command

_RETRY = 30  # seconds after which the end of a sandbox is tried again
_SAMPLES = 720
_GUEST_TIMEOUT = 20

Outcome = TypeVar("Outcome")


class Template(NamedTuple):
    bundle: str
    cpus: int
    memory: int


class Ceiling(NamedTuple):
    """What the owner has chosen. `options` apply to every machine."""

    place: str  # what goes before a machine's name
    templates: Mapping[str, Template]
    options: BootOptions
    cpus: int
    memory: int
    network: Network | None
    machines: int

    def check_size(self, cpus: int, memory: int) -> None:
        if cpus > self.cpus or memory > self.memory:
            limits = f"{self.cpus} CPUs and {self.memory} MiB"
            raise Refusal(403, f"the owner of this server allows a sandbox at most {limits}")


class Sandbox:
    def __init__(self, record: SandboxRecord, place: str) -> None:
        self.record, self.name = record, f"{place}sandbox-{record.id}"
        self.lock = asyncio.Lock()  # held for a change of state, and to start a process
        self.commands: dict[int, Command] = {}
        self.samples: deque[dict[str, Any]] = deque(maxlen=_SAMPLES)
        self.is_gone = self.is_unchecked = False
        self._machine: smolpack.Machine | None = None

    @property
    def machine(self) -> smolpack.Machine:
        """This may block."""
        self._machine = self._machine or smolpack.Machine.get(self.name)
        return self._machine

    def gone(self) -> Refusal:
        state = "is paused, so it " if self.record.state == "paused" and not self.is_gone else ""
        return Refusal(502, f"the sandbox {self.record.id} {state}was not found")

    def with_commands(self) -> dict[str, dict[str, Any]]:
        return self.record.detached | {str(pid): e.listing for pid, e in self.commands.items()}


async def asking_guest(job: Callable[[], Outcome]) -> Outcome:
    """Run a job that holds a sandbox's lock, and that a guest could otherwise stall for ever."""
    try:
        async with asyncio.timeout(_GUEST_TIMEOUT):
            return await in_thread(job)
    except TimeoutError:
        raise Refusal(504, "the sandbox did not answer in time") from None


def new_id() -> str:
    return secrets.token_hex(10)


class Sandboxes:
    def __init__(self, library: Library, folder: Path, ceiling: Ceiling) -> None:
        self._library, self.ceiling = library, ceiling
        self._records = Records(folder / "sandboxes", SandboxRecord)
        self._snapshot_records = Records(folder / "snapshots", SnapshotRecord)
        self.by_id = {each.id: Sandbox(each, ceiling.place) for each in self._records.all()}
        self.snapshots = {each.id: each for each in self._snapshot_records.all()}
        for each in self.by_id.values():
            each.is_unchecked = each.record.state == "running"  # the ceiling may have changed
            if each.record.state == "starting":  # no client has been told of it
                each.record.ends, each.record.on_timeout = 0, "kill"

    def get(self, sandbox_id: str) -> Sandbox:
        sandbox = self.by_id.get(sandbox_id)
        if sandbox is None or sandbox.record.state == "starting":
            raise Refusal(404, f"the sandbox {sandbox_id[:40]!r} was not found")
        return sandbox

    @asynccontextmanager
    async def changing(self, sandbox: Sandbox) -> AsyncIterator[SandboxRecord]:
        """Hold the sandbox's lock, and then save its record."""
        async with sandbox.lock:
            if sandbox.is_gone:
                raise Refusal(404, f"the sandbox {sandbox.record.id} was not found")
            yield sandbox.record
            await self._save(sandbox)

    @asynccontextmanager
    async def awake(self, sandbox: Sandbox) -> AsyncIterator[None]:
        """Keep a sandbox from being paused while a process is started, which would wake it."""
        async with sandbox.lock:
            record = sandbox.record
            if record.state == "paused" and record.auto_resume and not sandbox.is_gone:
                await self.resume(sandbox, record.timeout)
                await self._save(sandbox)
            if sandbox.is_gone or record.state != "running":
                raise sandbox.gone()
            yield

    def find_snapshot(self, text: str) -> SnapshotRecord | None:
        name = text.removesuffix(":default")
        named = (each for each in self.snapshots.values() if each.name == name)
        return self.snapshots.get(name) or next(named, None)

    def template(self, name: str) -> tuple[Template, SnapshotRecord | None]:
        if found := self.ceiling.templates.get(name):
            return found, None
        if snapshot := self.find_snapshot(name):
            return Template(snapshot.bundle, snapshot.cpus, snapshot.memory), snapshot
        names = ", ".join(self.ceiling.templates)
        raise Refusal(404, f"there is no template {name[:80]!r}; this server has {names}")

    async def create(self, record: SandboxRecord, env: Mapping[str, str]) -> Sandbox:
        template, snapshot = self.template(record.template)
        record.network = network_for(record.rules, self.ceiling.network)
        owners = self.ceiling.options
        options: dict[str, Any] = {**owners, "cpus": record.cpus, "memory": record.memory}
        options["env"] = {**env, **(owners.get("env") or {})}
        options["labels"] = {**(owners.get("labels") or {}), "smolpack.api": record.id}
        if snapshot:
            options = {k: v for k, v in options.items() if k not in OpenOptions.__optional_keys__}
            options["trust_memory"] = True

        def start() -> None:
            bundle = self._snapshot_bundle(snapshot) if snapshot else template.bundle
            machine = smolpack.Machine.create(bundle, name=sandbox.name, idle_timeout=0, **options)
            machine._set_network(record.network)  # in place of any that the bundle has
            machine.start()
            settings = machine._settings()
            record.workdir, record.user = settings.workdir or "/", settings.user
            record.disk = 1024 * (settings.storage or DEFAULT_STORAGE_GIB)

        (sandbox,) = self._reserve([record])
        async with self._starting([sandbox]):
            await in_thread(start)
        return sandbox

    async def fork(self, source: Sandbox, count: int, timeout: int) -> list[Sandbox]:
        async with self.changing(source) as record:
            if record.state != "running":
                raise Refusal(409, "a paused sandbox cannot be forked")
            self.ceiling.check_size(record.cpus, record.memory)
            await self._fit_network(source)
            own = {"timeout": timeout, "state": "starting", "request": None}
            records = [
                replace(record, id=new_id(), token=secrets.token_hex(32), **own)
                for _ in range(min(count, self.ceiling.machines))
            ]
            async with self._starting(forks := self._reserve(records)):
                await in_thread(lambda: source.machine.fork([each.name for each in forks]))
                for each in records:
                    each.detached = source.with_commands()
        return forks

    async def pause(self, sandbox: Sandbox, *, keeps_memory: bool) -> None:
        """The caller holds the lock."""
        record, commands = sandbox.record, sandbox.with_commands()
        await in_thread(
            lambda: sandbox.machine.suspend() if keeps_memory else sandbox.machine.stop()
        )
        record.state, record.ends = "paused", min(record.ends, time.time())
        record.detached = commands if keeps_memory else {}

    async def resume(self, sandbox: Sandbox, timeout: int, *, with_memory: bool = True) -> None:
        """The caller holds the lock."""

        def start() -> bool:
            if not with_memory:
                sandbox.machine.stop(timeout=0)
            sandbox.machine.start()
            return sandbox.machine.resumed

        record = sandbox.record
        await self._fit_network(sandbox)
        record.detached = record.detached if await in_thread(start) else {}
        record.state, record.started, record.ends = "running", time.time(), time.time() + timeout

    async def set_rules(self, sandbox: Sandbox, rules: Rules) -> None:
        network = network_for(rules, self.ceiling.network)
        async with self.changing(sandbox) as record:
            await in_thread(lambda: sandbox.machine._set_network(network))
            record.rules, record.network = rules, network

    async def kill(self, sandbox: Sandbox) -> None:
        """The caller holds the lock."""

        def delete() -> None:
            with suppress(NoMachineError):
                sandbox.machine.delete(force=True, checkpoints=True)
            with translated_errors():
                self._records.delete(sandbox.record)

        sandbox.is_gone = True
        try:
            await in_thread(delete)
        except Error:
            sandbox.is_gone = False
            raise
        self.by_id.pop(sandbox.record.id, None)

    async def snapshot(self, sandbox: Sandbox, name: str | None, memory: bool) -> SnapshotRecord:
        old = self.find_snapshot(name) if name else None
        if name in self.ceiling.templates or (old and old.name != name):
            raise Refusal(409, f"{name} is already the name of a template")
        if old is None and len(self.snapshots) >= MAX_SNAPSHOTS:
            raise Refusal(429, f"this server keeps at most {MAX_SNAPSHOTS} snapshots")
        record = sandbox.record

        @translated_errors()
        def take() -> SnapshotRecord:
            with self._library.in_use():
                # It is never written anywhere but in the owner's libraries.
                taken = sandbox.machine.checkpoint(with_memory=memory, allow_secrets=True)
                (opened := opened_of(taken)).pull()
                shape = record.cpus, record.memory, taken.has_memory
                made = SnapshotRecord(
                    old.id if old else new_id(), name, record.id, time.time(), *shape
                )
                self._library.set_name(made.bundle, {opened.config.architecture: opened.id})
            self._snapshot_records.save(made)
            smolpack.prune(sandbox.name, keep_last=0)  # so that deleting it frees its space
            return made

        async with self.changing(sandbox):
            made = await in_thread(take)
        self.snapshots[made.id] = made
        return made

    async def delete_snapshot(self, snapshot: SnapshotRecord) -> None:
        @translated_errors()
        def delete() -> None:
            self._snapshot_records.delete(snapshot)
            with suppress(NotFoundError):
                smolpack.remove_bundles(snapshot.bundle)

        self.snapshots.pop(snapshot.id, None)
        await in_thread(delete)

    async def keep_time(self) -> None:
        """End each sandbox when its time is up, until this is cancelled."""
        ending: dict[str, asyncio.Task[None]] = {}
        while True:
            ending = {key: task for key, task in ending.items() if not task.done()}
            for key, sandbox in self.by_id.items():
                if (_is_due(sandbox) or sandbox.is_unchecked) and key not in ending:
                    ending[key] = asyncio.create_task(self._end(sandbox))
            await asyncio.sleep(0.25)

    async def close(self) -> None:
        for sandbox in [each for each in self.by_id.values() if each.commands]:
            sandbox.record.detached = sandbox.with_commands()
            await self._save(sandbox)

    async def _end(self, sandbox: Sandbox) -> None:
        try:
            async with self.changing(sandbox) as record:
                if _is_due(sandbox) and record.on_timeout == "kill":
                    await self.kill(sandbox)
                elif _is_due(sandbox):
                    await self.pause(sandbox, keeps_memory=record.on_timeout == "suspend")
                elif record.state == "running":
                    await self._fit_network(sandbox)
                sandbox.is_unchecked = False
        except Error as error:
            report.note(f"cannot end or update {sandbox.name}, and will try again: {error.message}")
            await asyncio.sleep(_RETRY)
        except Refusal:  # a client has killed it
            pass

    async def _fit_network(self, sandbox: Sandbox) -> None:
        """Apply the present ceiling. Rules that are now above it leave no access at all."""
        record, ceiling = sandbox.record, self.ceiling.network
        try:
            network = network_for(record.rules, ceiling)
        except Refusal:
            network = network_for(Rules(allow_internet_access=False), ceiling)
        if network != record.network:
            await in_thread(lambda: sandbox.machine._set_network(network))
            record.network = network

    def _reserve(self, records: list[SandboxRecord]) -> list[Sandbox]:
        if len(self.by_id) + len(records) > self.ceiling.machines:
            limit = self.ceiling.machines
            raise Refusal(429, f"this server keeps at most {limit} sandboxes, running or paused")
        made = [Sandbox(each, self.ceiling.place) for each in records]
        self.by_id |= {each.record.id: each for each in made}
        return made

    @asynccontextmanager
    async def _starting(self, sandboxes: list[Sandbox]) -> AsyncIterator[None]:
        """A record comes before its machine, so that a crash leaves no machine without one."""
        for each in sandboxes:
            await each.lock.acquire()  # this does not wait, since they are new
        try:
            await self._each(sandboxes, self._save)
            yield
            for record in (each.record for each in sandboxes):
                record.state, record.started = "running", time.time()
                record.ends = record.started + record.timeout
            await self._each(sandboxes, self._save)
        except BaseException:
            for each in sandboxes:  # if this fails too, `keep_time` tries again
                each.record.state, each.record.ends, each.record.on_timeout = "starting", 0, "kill"
            with suppress(Error):
                await self._each(sandboxes, self.kill)
            raise
        finally:
            for each in sandboxes:
                each.lock.release()

    async def _each(
        self, sandboxes: list[Sandbox], do: Callable[[Sandbox], Awaitable[None]]
    ) -> None:
        for each in sandboxes:
            await do(each)

    async def _save(self, sandbox: Sandbox) -> None:
        if not sandbox.is_gone:
            await in_thread(translated_errors()(lambda: self._records.save(sandbox.record)))

    @translated_errors()
    def _snapshot_bundle(self, snapshot: SnapshotRecord) -> smolpack.Bundle:
        if not (ids := self._library.find(snapshot.bundle)):
            raise NotFoundError(f"the snapshot {snapshot.id} has been removed from the library")
        return smolpack.Bundle(open_record(self._library, ids[0]))


def _is_due(sandbox: Sandbox) -> bool:
    return sandbox.record.state != "paused" and sandbox.record.ends <= time.time()
