"""The routes that need the API key: sandboxes, their lifetimes, and snapshots."""

import hashlib
import re
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl, unquote

from msgspec import Meta, Struct, field
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from smolpack.api.arguments import checked_env
from smolpack.e2b.files import measure
from smolpack.e2b.network import Rules
from smolpack.e2b.records import SandboxRecord, SnapshotRecord
from smolpack.e2b.sandboxes import Sandbox, Sandboxes, asking_guest, new_id
from smolpack.e2b.wire import Refusal, read_body, read_query, reply, unsupported
from smolpack.errors import Error
from smolpack.limits import MAX_API_METADATA, MAX_SANDBOX_LIFETIME
from smolpack.support import documents, report
from smolpack.support.text import timestamp

ENVD_VERSION = "0.5.7"  # the SDKs choose their features by this

Item = TypeVar("Item")
_Seconds = Annotated[int, Meta(ge=0, le=MAX_SANDBOX_LIFETIME)]
_Count = Annotated[int, Meta(ge=1)]


class _Enabled(Struct, frozen=True):
    enabled: bool = False


class NewSandbox(Struct, frozen=True, rename="camel"):
    template: str = field(default="base", name="templateID")
    timeout: _Seconds = 300
    env_vars: dict[str, str] | None = None
    metadata: dict[str, str] | None = None
    cpu_count: _Count | None = None
    memory: _Count | None = field(default=None, name="memoryMB")
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _Enabled | None = None
    allow_internet_access: bool | None = field(default=None, name="allow_internet_access")
    network: Rules | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None
    paused_retention_seconds: Any = None


class _Change(Struct, frozen=True, rename="camel"):
    """The body of every route that changes one sandbox."""

    timeout: _Seconds | None = None
    memory: bool = True
    count: _Count = 1
    name: str | None = None
    cpu_count: int | None = None
    memory_size: int | None = field(default=None, name="memoryMB")

    @property
    def lifetime(self) -> int:
        return 300 if self.timeout is None else self.timeout


class _Query(Struct, frozen=True, rename="camel"):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: _Count = 100
    next_token: Annotated[str, Meta(pattern=r"^[0-9]{1,20}-[0-9a-f]{20}\Z")] | None = None
    sandbox: str | None = field(default=None, name="sandboxID")
    name: str | None = None
    start: int | None = None
    end: int | None = None


class Control:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    def routes(self) -> list[tuple[str, str, Callable[[Request], Any]]]:
        one = "/sandboxes/{id}"
        return [
            *(("POST", f"{version}/sandboxes", self.create) for version in ("", "/v2")),
            *(("GET", f"{version}/sandboxes", self.list_sandboxes) for version in ("", "/v2")),
            *(("POST", f"{version}{one}/connect", self.connect) for version in ("", "/v2")),
            ("POST", f"{one}/resume", self.connect),
            ("GET", one, self.describe),
            ("DELETE", one, self.kill),
            ("POST", f"{one}/timeout", self.set_timeout),
            ("POST", f"{one}/pause", self.pause),
            ("POST", f"{one}/fork", self.fork),
            ("POST", f"{one}/snapshots", self.snapshot),
            ("PUT", f"{one}/network", self.set_network),
            ("GET", f"{one}/metrics", self.metrics),
            ("GET", "/snapshots", self.list_snapshots),
            ("DELETE", "/templates/{id:path}", self.delete_snapshot),
        ]

    async def create(self, request: Request) -> Response:
        new = await read_body(request, NewSandbox)
        if new.mcp or new.iam or new.volume_mounts or new.paused_retention_seconds is not None:
            raise unsupported("mcp, iam, volumeMounts or pausedRetentionSeconds")
        key = request.headers.get("idempotency-key")
        asked = (key, hashlib.sha256(documents.dump(new)).hexdigest()) if key else None
        for earlier in list(self._sandboxes.by_id.values()) if key else ():
            if earlier.record.request and earlier.record.request[0] == key:
                if earlier.record.request != asked:
                    raise Refusal(409, "that idempotency key was used for another request")
                async with self._sandboxes.changing(earlier):  # it may still be starting
                    return reply(_handle(earlier.record), 201)
        record = self._new_record(new)
        record.request = asked
        try:
            await self._sandboxes.create(record, new.env_vars or {})
        except Error as error:
            raise _owners_problem(error) from None
        return reply(_handle(record), 201)

    def _new_record(self, new: NewSandbox) -> SandboxRecord:
        ceiling, (template, snapshot) = (
            self._sandboxes.ceiling,
            self._sandboxes.template(new.template),
        )
        cpus, memory = new.cpu_count or template.cpus, new.memory or template.memory
        ceiling.check_size(cpus, memory)
        if snapshot and snapshot.has_memory and (cpus, memory) != template[1:]:
            raise Refusal(400, "a snapshot with memory keeps its number of CPUs and its memory")
        if len(documents.dump([new.metadata, new.env_vars])) > MAX_API_METADATA:
            raise Refusal(400, f"metadata and envVars can be at most {MAX_API_METADATA} bytes")
        checked_env(new.env_vars)
        rules = replace(new.network or Rules(), allow_internet_access=new.allow_internet_access)
        if new.network and new.network.allow_internet_access is False:
            rules = new.network
        record = SandboxRecord(
            new_id(), secrets.token_hex(32), new.template, cpus, memory, 0, 0, new.timeout
        )
        record.metadata, record.rules = new.metadata or {}, rules
        if new.auto_pause:
            record.on_timeout = "suspend" if new.auto_pause_memory else "stop"
        record.auto_resume = bool(new.auto_resume and new.auto_resume.enabled)
        return record

    async def list_sandboxes(self, request: Request) -> Response:
        query = read_query(request, _Query)
        states = ",".join(request.query_params.getlist("state") or [query.state]).split(",")
        states = states if request.url.path.startswith("/v2/") else ["running"]
        wanted = {unquote(key): unquote(value) for key, value in parse_qsl(query.metadata, True)}
        after = query.started_after.timestamp() if query.started_after else 0
        found = [
            record
            for record in (each.record for each in self._sandboxes.by_id.values())
            if record.state in set(states) - {"starting"}
            and wanted.items() <= record.metadata.items()
            and query.template in (None, record.template)
            and record.started >= after
        ]
        return _page(found, query, lambda each: (each.started, each.id), _details)

    async def describe(self, request: Request) -> Response:
        record = self._sandbox(request).record
        return reply(_details(record) | _handle(record))

    async def kill(self, request: Request) -> Response:
        async with self._sandboxes.changing(sandbox := self._sandbox(request)):
            await self._sandboxes.kill(sandbox)
        return Response(status_code=204)

    async def connect(self, request: Request) -> Response:
        sandbox, change = self._sandbox(request), await read_body(request, _Change)
        async with self._sandboxes.changing(sandbox) as record:
            if change.cpu_count not in (None, record.cpus) or change.memory_size not in (
                None,
                record.memory,
            ):
                raise unsupported("resizing a sandbox")
            if was_paused := record.state == "paused":
                await self._sandboxes.resume(sandbox, change.lifetime, with_memory=change.memory)
            record.ends = max(record.ends, time.time() + change.lifetime)
        return reply(_handle(record), 201 if was_paused else 200)

    async def set_timeout(self, request: Request) -> Response:
        sandbox, change = self._sandbox(request), await read_body(request, _Change)
        if change.timeout is None:
            raise Refusal(400, "the request has no timeout")
        async with self._sandboxes.changing(sandbox) as record:
            if record.state == "paused":
                raise Refusal(404, "the sandbox is paused, so it has no timeout")
            record.ends = time.time() + change.timeout
        return Response(status_code=204)

    async def pause(self, request: Request) -> Response:
        sandbox, change = self._sandbox(request), await read_body(request, _Change)
        async with self._sandboxes.changing(sandbox) as record:
            if record.state == "paused":
                raise Refusal(409, "the sandbox is already paused")
            await self._sandboxes.pause(sandbox, keeps_memory=change.memory)
        return Response(status_code=204)

    async def fork(self, request: Request) -> Response:
        sandbox, change = self._sandbox(request), await read_body(request, _Change)
        forks = await self._sandboxes.fork(sandbox, change.count, change.lifetime)
        return reply([{"sandbox": _handle(each.record)} for each in forks], 201)

    async def set_network(self, request: Request) -> Response:
        await self._sandboxes.set_rules(self._sandbox(request), await read_body(request, Rules))
        return Response(status_code=204)

    async def metrics(self, request: Request) -> Response:
        sandbox, query = self._sandbox(request), read_query(request, _Query)
        async with sandbox.lock:
            if sandbox.record.state == "running" and not sandbox.is_gone:
                sandbox.samples.append(await asking_guest(lambda: measure(sandbox)))
        span = range(query.start or 0, 1 << 62 if query.end is None else query.end + 1)
        return reply([each for each in sandbox.samples if each["timestampUnix"] in span])

    async def snapshot(self, request: Request) -> Response:
        sandbox, change = self._sandbox(request), await read_body(request, _Change)
        name = change.name.removesuffix(":default") if change.name else None
        if name and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.:/-]{0,127}", name):
            raise Refusal(400, "a snapshot's name has up to 128 letters, digits and _.:/-")
        return reply(_snapshot(await self._sandboxes.snapshot(sandbox, name, change.memory)), 201)

    async def list_snapshots(self, request: Request) -> Response:
        query, every = read_query(request, _Query), self._sandboxes.snapshots.values()
        found = [each for each in every if query.sandbox in (None, each.sandbox)]
        if query.name is not None:
            found = [each for each in found if each is self._sandboxes.find_snapshot(query.name)]
        return _page(found, query, lambda each: (each.created, each.id), _snapshot)

    async def delete_snapshot(self, request: Request) -> Response:
        if (name := request.path_params["id"]) in self._sandboxes.ceiling.templates:
            raise Refusal(403, "only the owner of this server can remove its templates")
        if (snapshot := self._sandboxes.find_snapshot(name)) is None:
            raise Refusal(404, "the snapshot was not found")
        await self._sandboxes.delete_snapshot(snapshot)
        return Response(status_code=204)

    def _sandbox(self, request: Request) -> Sandbox:
        return self._sandboxes.get(request.path_params["id"])


def _owners_problem(error: Error) -> Refusal:
    """The message may name the owner's files and secrets, so only the owner sees it."""
    report.note(f"cannot create a sandbox: {error}")
    return Refusal(500, "the sandbox could not be started; the server's log says why")


def _handle(record: SandboxRecord) -> dict[str, Any]:
    return _identity(record) | {"envdAccessToken": record.token}


def _identity(record: SandboxRecord) -> dict[str, Any]:
    return {
        "templateID": record.template,
        "alias": record.template,
        "sandboxID": record.id,
        "clientID": "smolpack",
        "envdVersion": ENVD_VERSION,
        "cpuCount": record.cpus,
        "memoryMB": record.memory,
    }


def _details(record: SandboxRecord) -> dict[str, Any]:
    rules = {"allowOut": record.rules.allow_out, "denyOut": record.rules.deny_out}
    on_timeout = "kill" if record.on_timeout == "kill" else "pause"
    return _identity(record) | {
        "startedAt": timestamp(record.started),
        "endAt": timestamp(record.ends),
        "diskSizeMB": record.disk,
        "state": record.state,
        "metadata": record.metadata,
        "allowInternetAccess": record.rules.allow_internet_access,
        "network": {key: value for key, value in rules.items() if value is not None},
        "lifecycle": {"autoResume": record.auto_resume, "onTimeout": on_timeout},
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def _snapshot(record: SnapshotRecord) -> dict[str, Any]:
    name = record.name and (record.name if ":" in record.name else f"{record.name}:default")
    return {"snapshotID": name or f"{record.id}:default", "names": [name] if name else []}


def _page(
    items: Sequence[Item],
    query: _Query,
    key: Callable[[Item], tuple[float, str]],
    show: Callable[[Item], object],
) -> Response:
    """The token is the last item's place in the order, so a deletion makes a page skip nothing."""

    def place(item: Item) -> str:
        return f"{round(key(item)[0] * 1e6):020}-{key(item)[1]}"

    is_newest_first, token = query.order == "desc", query.next_token
    ordered = sorted(items, key=place, reverse=is_newest_first)
    if token:
        ordered = [
            e for e in ordered if (place(e) < token if is_newest_first else place(e) > token)
        ]
    shown = ordered[: query.limit]
    headers = {"x-next-token": place(shown[-1])} if len(ordered) > len(shown) else None
    return reply(list(map(show, shown)), headers=headers)
