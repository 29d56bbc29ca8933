"""The filesystem service, downloads and uploads, which need no programs in the image."""

import asyncio
import itertools
import posixpath
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest

from smolpack.aio.handles import in_thread
from smolpack.e2b.sandboxes import Sandbox, Sandboxes
from smolpack.e2b.uploads import files_in
from smolpack.e2b.wire import Refusal, read_body
from smolpack.errors import Error, NotFoundError
from smolpack.guest import file_operations
from smolpack.guest.accounts import find_account, names_by_number
from smolpack.guest.file_client import SPACE, Do, FileClient, Request, malformed
from smolpack.guest.file_entry import Entry, path_text, to_bytes
from smolpack.guest.process import Process
from smolpack.limits import KIB, MAX_ACCOUNT_FILE
from smolpack.machine.supervisor.activity import parse_memory
from smolpack.support.text import timestamp

Outcome = TypeVar("Outcome")

_TYPES = {"folder": "FILE_TYPE_DIRECTORY", "symlink": "FILE_TYPE_SYMLINK"}
_LETTERS = {"folder": "d", "symlink": "L", "file": "-", "special": "?"}
_LATEST_SECOND = 253_402_300_799  # the end of the year 9999


class _Paths(Struct, frozen=True):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: Annotated[int, Meta(ge=0)] = 1


def file_client(sandbox: Sandbox, user: str | None) -> AbstractContextManager[FileClient]:
    return sandbox.machine._files(user)


def _account_files(client: FileClient) -> list[bytes]:
    requests = (Request(Do.FETCH, f"/etc/{e}", (0, MAX_ACCOUNT_FILE)) for e in ("passwd", "group"))
    return [b"".join(each.blocks) for each in client.ask_each(requests)]


def expanded(client: FileClient, path: str, sandbox: Sandbox, user: str | None) -> str:
    if path == "~" or path.startswith("~/"):
        account = find_account(user or sandbox.record.user or "0", *_account_files(client))
        path = f"{account.home}/{path[2:]}"
    joined = posixpath.join("/", sandbox.record.workdir, path_text(path or "."))
    return "/" + posixpath.normpath(joined).lstrip("/")


def measure(sandbox: Sandbox) -> dict[str, Any]:
    info, now = sandbox.machine.info(usage=True), time.time()
    with file_client(sandbox, "0") as client:
        meminfo = file_operations.read_file(client, "/proc/meminfo", 0, 16 * KIB)
        space = b"".join(client.ask(Request(Do.SPACE, "/workspace")).content())
    if len(space) != SPACE.size:
        raise malformed()
    block, total, free, *_ = SPACE.unpack(space)
    sizes = {name: int(size) * KIB for name, size in re.findall(rb"(\w+): +(\d{1,15}) kB", meminfo)}
    return {
        "timestamp": timestamp(now),
        "timestampUnix": int(now),
        "cpuCount": sandbox.record.cpus,
        "cpuUsedPct": min((info.cpu_percent or 0) / sandbox.record.cpus, 100),
        "memUsed": parse_memory(meminfo),
        "memTotal": sizes.get(b"MemTotal", 0),
        "memCache": sizes.get(b"Cached", 0),
        "diskUsed": block * (total - free),
        "diskTotal": block * total,
    }


class _Session:
    """One request's file server in the guest. Its methods block."""

    def __init__(self, process: Process, sandbox: Sandbox, user: str | None) -> None:
        self.process, self.client = process, FileClient(process)
        self._sandbox, self._user = sandbox, user

    def path(self, given: str) -> str:
        return expanded(self.client, given, self._sandbox, self._user)

    def find(self, path: str, *, follow: bool) -> Entry | None:
        try:
            return self.client.status(path, follow=follow)
        except NotFoundError:
            return None

    def describe(self, entries: list[tuple[str, Entry]]) -> list[dict[str, Any]]:
        users, groups = map(names_by_number, _account_files(self.client))
        found = []
        for path, entry in entries:
            target = None
            if entry.kind == "symlink":
                with suppress(Error):
                    target = self.client.status(path, follow=True)
            seconds = max(0, min(entry.mtime_ns / 1e9, _LATEST_SECOND))
            fields = {
                "name": _text(posixpath.basename(path)),
                "path": _text(path),
                "type": _TYPES.get((target or entry).kind, "FILE_TYPE_FILE"),
                "size": str(entry.size),
                "mode": entry.mode & 0o777,
                "permissions": _LETTERS[entry.kind] + stat.filemode(entry.mode)[1:],
                "owner": _text(users.get(entry.uid, str(entry.uid))),
                "group": _text(groups.get(entry.gid, str(entry.gid))),
                "modifiedTime": timestamp(seconds),
            }
            if entry.target is not None:
                to = posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.target))
                fields |= {"isSymlink": True, "symlinkTarget": _text(to)}
            found.append(fields)
        return found

    def entry(self, path: str) -> dict[str, Any]:
        return {"entry": self.describe([(path, self.client.status(path, follow=False))])[0]}


def _text(name: str) -> str:
    """The protocol's strings must be UTF-8."""
    return to_bytes(name).decode(errors="replace")


def _stat(session: _Session, given: _Paths) -> object:
    return session.entry(session.path(given.path))


def _make_folder(session: _Session, given: _Paths) -> object:
    if found := session.find(path := session.path(given.path), follow=True):
        raise Refusal(409 if found.kind == "folder" else 400, f"{path} already exists")
    file_operations.make_parents(session.client, f"{path}/")
    return session.entry(path)


def _remove(session: _Session, given: _Paths) -> object:
    if not given.path:
        raise Refusal(400, "the request has no path")
    if session.find(path := session.path(given.path), follow=False):
        file_operations.remove(session.client, path, recursive=True)
    return {}


def _move(session: _Session, given: _Paths) -> object:
    if not (given.source and given.destination):
        raise Refusal(400, "the request needs a source and a destination")
    source, destination = session.path(given.source), session.path(given.destination)
    session.client.status(source, follow=False)
    file_operations.make_parents(session.client, destination)
    session.client.ask(Request(Do.RENAME, destination, data=to_bytes(source))).check()
    return session.entry(destination)


def _list(session: _Session, given: _Paths) -> object:
    client, path = session.client, session.path(given.path)
    if (top := client.status(path, follow=True)).kind != "folder":
        raise Refusal(400, f"{path} is not a folder")
    client.status(f"{path}/.", follow=True)  # fail on a folder that cannot be entered
    items = file_operations.walk(client, path, top, lambda names: len(names) < given.depth)
    entries = [(file_operations.below(path, names), entry) for names, entry in items if names]
    return {"entries": session.describe(entries)}


METHODS = {
    "Stat": _stat,
    "MakeDir": _make_folder,
    "Remove": _remove,
    "Move": _move,
    "ListDir": _list,
}


class Download:
    def __init__(self, session: _Session, blocks: Iterator[bytes]) -> None:
        self._session, self._blocks = session, blocks

    def __aiter__(self) -> "Download":
        return self

    async def __anext__(self) -> bytes:
        if block := await in_thread(lambda: b"".join(itertools.islice(self._blocks, 8))):
            return block
        raise StopAsyncIteration

    def close(self) -> None:
        self._session.process.kill()


class Files:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def call(
        self, method: str, request: HttpRequest, sandbox: Sandbox, user: str | None
    ) -> object:
        given = await read_body(request, _Paths)
        return await self._in_session(sandbox, user, lambda it: METHODS[method](it, given))

    async def download(self, sandbox: Sandbox, user: str | None, given: str) -> Download:
        session = await self._session(sandbox, user)

        def begin() -> Download:
            if session.client.status(path := session.path(given), follow=True).kind != "file":
                raise Refusal(400, f"{path} is not a regular file")
            blocks = file_operations.read_blocks(session.client, path)
            first = next(blocks, b"")  # so that a failure comes before the response's status
            return Download(session, itertools.chain([first], blocks))

        with ExitStack() as on_failure:
            on_failure.enter_context(session.process)
            download = await in_thread(begin)
            on_failure.pop_all()
        return download

    async def upload(
        self, request: HttpRequest, sandbox: Sandbox, user: str | None, given: str | None
    ) -> object:
        loop, body = asyncio.get_running_loop(), request.stream()

        async def take() -> bytes | None:
            return await anext(body, None)

        def write(session: _Session) -> object:
            blocks = iter(lambda: asyncio.run_coroutine_threadsafe(take(), loop).result(), None)
            written = []
            for name, content in files_in(request.headers, blocks, given):
                path = session.path(name)
                if (found := session.find(path, follow=True)) and found.kind == "folder":
                    raise Refusal(400, f"{path} is a folder")
                file_operations.write_file(session.client, path, content, None)
                written.append({"path": _text(path), "name": _text(posixpath.basename(path))})
            return [each | {"type": "file"} for each in written]

        return await self._in_session(sandbox, user, write)

    async def _session(self, sandbox: Sandbox, user: str | None) -> _Session:
        async with self._sandboxes.awake(sandbox):
            process = await in_thread(lambda: sandbox.machine._file_server(user))
        return _Session(process, sandbox, user)

    async def _in_session(
        self, sandbox: Sandbox, user: str | None, work: Callable[[_Session], Outcome]
    ) -> Outcome:
        session = await self._session(sandbox, user)
        with session.process:
            return await in_thread(lambda: work(session))
