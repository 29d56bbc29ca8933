"""The process service: commands and terminals, which outlive the requests that start them."""

import asyncio
import itertools
import signal
import threading
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request

from smolpack.aio.handles import in_thread
from smolpack.api.commands import Cells, checked_call
from smolpack.e2b.files import expanded, file_client
from smolpack.e2b.sandboxes import Sandbox, Sandboxes, asking_guest
from smolpack.e2b.wire import Body, Refusal, frame, last_frame, read_body, read_frames
from smolpack.errors import Error, LaunchError, NotFoundError, TransferError
from smolpack.guest.file_client import Do, FileClient, Request as FileRequest
from smolpack.guest.process import SHELL, STDIN, Process
from smolpack.limits import MAX_API_COMMANDS
from smolpack.support.failures import translated_errors

_SIGNALS = {"SIGNAL_SIGTERM": 15, "SIGNAL_SIGKILL": 9}
_QUEUED = 8  # frames that a listener may be behind, before it holds up the command
_stand_ins = itertools.count(1 << 23)  # above Linux's pids, for a guest that cannot tell us them


class _Config(Struct, frozen=True, omit_defaults=True):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(Struct, frozen=True):
    rows: Cells = 0
    cols: Cells = 0


class _Terminal(Struct, frozen=True):
    size: _Size = _Size()


class Start(Struct, frozen=True):
    process: _Config
    pty: _Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Struct, frozen=True):
    pid: int | None = None
    tag: str | None = None


class _Input(Struct, frozen=True):
    stdin: bytes = b""
    pty: bytes = b""


class _Action(Struct, frozen=True):
    process: _Selector = _Selector()
    input: _Input = _Input()
    pty: _Terminal | None = None
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"] | None = None


class _StreamedInput(Struct, frozen=True):
    start: _Action | None = None
    data: _Action | None = None


class Command:
    """A running command, whose output goes to whoever is listening at the time."""

    def __init__(self, sandbox: Sandbox, start: Start, process: Process) -> None:
        self.pid, self.process, self.tag = process._pid or next(_stand_ins), process, start.tag
        self.listing = {"pid": self.pid, "config": start.process, "tag": start.tag}
        self.has_stdin = start.stdin or start.pty is not None
        self.writing = asyncio.Lock()
        self.signalled: int | None = None
        self._sandbox, self._has_terminal = sandbox, start.pty is not None
        self._listeners: set[asyncio.Queue[bytes | None]] = set()
        self._loop = asyncio.get_running_loop()

    def listen(self, keepalive: float) -> "Listener":
        """Listen from now on, even if the frames are first asked for later."""
        self._listeners.add(queue := asyncio.Queue[bytes | None](_QUEUED))
        return Listener(self.pid, queue, keepalive, self._listeners)

    def begin(self) -> None:
        self._sandbox.commands[self.pid] = self
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        with suppress(RuntimeError, CancelledError):  # the server is closing
            try:
                for stream, data in self.process:
                    output = {"pty" if self._has_terminal else stream: data}
                    self._wait_for(self._publish(frame({"event": {"data": output}})))
                self._wait_for(self._end(self.process.wait()))
            except Error as error:
                self._wait_for(self._end(error))

    def _wait_for(self, step: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(step, self._loop).result()

    async def _publish(self, data: bytes | None) -> None:
        for queue in list(self._listeners):
            if queue in self._listeners:
                await queue.put(data)

    async def _end(self, outcome: int | Error) -> None:
        sandbox = self._sandbox
        if isinstance(outcome, Error):
            async with sandbox.lock:  # a pause or a kill may be the cause
                is_up = sandbox.record.state == "running" and not sandbox.is_gone
            if is_up and isinstance(outcome, TransferError):  # only the connection has gone
                sandbox.record.detached[str(self.pid)] = self.listing
            ending = last_frame(Refusal.of(outcome) if is_up else sandbox.gone())
        elif self.process.timed_out:
            ending = last_frame(Refusal(504, "the command ran out of time, and was killed"))
        else:
            ending = frame({"event": {"end": self._ending(outcome)}}) + last_frame()
        if sandbox.commands.get(self.pid) is self:
            del sandbox.commands[self.pid]
        await self._publish(ending)
        await self._publish(None)

    def _ending(self, code: int) -> dict[str, Any]:
        if self.signalled and code == 128 + self.signalled:
            status = "signal: killed" if self.signalled == signal.SIGKILL else "signal: terminated"
            return {"exitCode": -1, "exited": False, "status": status, "error": status}
        status = f"exit status {code}"
        return {"exitCode": code, "exited": True, "status": status} | (
            {"error": status} if code else {}
        )


class Listener:
    """One request's view of a command. Unlike a generator, it can be closed before it has begun."""

    def __init__(
        self,
        pid: int,
        queue: asyncio.Queue[bytes | None],
        keepalive: float,
        listeners: set[asyncio.Queue[bytes | None]],
    ) -> None:
        self._queue, self._keepalive, self._listeners = queue, keepalive, listeners
        queue.put_nowait(frame({"event": {"start": {"pid": pid}}}))

    def __aiter__(self) -> "Listener":
        return self

    async def __anext__(self) -> bytes:
        try:
            async with asyncio.timeout(self._keepalive):
                data = await self._queue.get()
        except TimeoutError:
            return frame({"event": {"keepalive": {}}})
        if data is None:
            raise StopAsyncIteration
        return data

    def close(self) -> None:
        self._listeners.discard(self._queue)
        while not self._queue.empty():  # which frees a command that is waiting for room
            self._queue.get_nowait()


class Processes:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def start(self, request: Request, sandbox: Sandbox, user: str | None) -> Listener:
        start = await _only_frame(request, Start)
        config = start.process
        size = (start.pty.size.rows, start.pty.size.cols) if start.pty else None
        timeout, keepalive = _number(request, "connect-timeout-ms") / 1000, _keepalive(request)
        call = checked_call(
            [config.cmd, *config.args], config.envs, config.cwd, user, timeout or None, size
        )

        def find_folder() -> str:
            with file_client(sandbox, user) as client:
                return _checked_folder(client, call.workdir or "", sandbox, user)

        @translated_errors()
        def spawn() -> Process:
            lasting = replace(call, workdir=folder, outlives_client=True)
            return sandbox.machine._spawn(lasting, stop_after=False)

        async with self._sandboxes.awake(sandbox):
            if len(sandbox.commands) >= MAX_API_COMMANDS:
                raise Refusal(429, f"a sandbox can run at most {MAX_API_COMMANDS} commands at once")
            folder = await asking_guest(find_folder) if call.workdir else None
            command = Command(sandbox, start, await in_thread(spawn))
            if not command.has_stdin:
                command.process.close_stream(STDIN)
            listener = command.listen(keepalive)
            command.begin()
        return listener

    async def connect(self, request: Request, sandbox: Sandbox, _: str | None) -> Listener:
        selector, keepalive = (await _only_frame(request, _Action)).process, _keepalive(request)
        return (await self._find(sandbox, selector)).listen(keepalive)

    async def list(self, _: Request, sandbox: Sandbox, __: str | None) -> object:
        async with self._sandboxes.awake(sandbox):
            await _forget_ended(sandbox)
        return {"processes": [*sandbox.with_commands().values()]}

    async def update(self, request: Request, sandbox: Sandbox, _: str | None) -> object:
        action = await read_body(request, _Action)
        command = await self._find(sandbox, action.process)
        if action.pty:
            command.process.resize(action.pty.size.rows, action.pty.size.cols)
        return {}

    async def send_input(self, request: Request, sandbox: Sandbox, _: str | None) -> object:
        action = await read_body(request, _Action)
        await _write(await self._find(sandbox, action.process), action.input)
        return {}

    async def stream_input(self, request: Request, sandbox: Sandbox, _: str | None) -> bytes:
        command = None
        async for event in read_frames(request.stream(), _StreamedInput):
            if event.start:
                command = await self._find(sandbox, event.start.process)
            elif event.data and command is None:
                raise Refusal(400, "input came before the process was named")
            elif event.data and command:
                await _write(command, event.data.input)
        return frame({}) + last_frame()

    async def close_stdin(self, request: Request, sandbox: Sandbox, _: str | None) -> object:
        command = await self._find(sandbox, (await read_body(request, _Action)).process)
        async with command.writing:
            await in_thread(command.process.close_stdin)
            command.has_stdin = False
        return {}

    async def send_signal(self, request: Request, sandbox: Sandbox, _: str | None) -> object:
        action = await read_body(request, _Action)
        if action.signal is None:
            raise Refusal(400, "the request has no signal")
        number = _SIGNALS[action.signal]
        async with self._sandboxes.awake(sandbox):
            if pid := await _detached(sandbox, action.process):
                kill = [SHELL, "-c", f"kill -{number} -{pid} || kill -{number} {pid}"]
                await asking_guest(lambda: sandbox.machine.exec(kill, user="0"))
                return {}
        command = await self._find(sandbox, action.process)
        command.signalled = number
        command.process.send_signal(number)
        return {}

    async def _find(self, sandbox: Sandbox, selector: _Selector) -> Command:
        async with self._sandboxes.awake(sandbox):
            for each in sandbox.commands.values():
                if _is_selected(each.listing, selector):
                    return each
            if await _detached(sandbox, selector):
                raise Refusal(
                    412,
                    "the process is running, but a pause, a fork or a restart of the server has "
                    "cut off its input and output",
                )
        raise Refusal(404, "the process was not found")


def _is_selected(listing: dict[str, Any], selector: _Selector) -> bool:
    return bool(listing["tag"] == selector.tag if selector.tag else listing["pid"] == selector.pid)


async def _detached(sandbox: Sandbox, selector: _Selector) -> int | None:
    if any(_is_selected(each.listing, selector) for each in sandbox.commands.values()):
        return None
    await _forget_ended(sandbox)
    found = (each for each in sandbox.record.detached.values() if _is_selected(each, selector))
    return next((int(each["pid"]) for each in found), None)


async def _forget_ended(sandbox: Sandbox) -> None:
    def living() -> dict[str, dict[str, Any]]:
        with file_client(sandbox, "0") as client:
            answers = client.ask_each(FileRequest(Do.STATUS, f"/proc/{e}") for e in detached)
            errors = [each.outcome() for each in answers]
        return {
            pid: detached[pid] for pid, error in zip(detached, errors, strict=True) if not error
        }

    if detached := sandbox.record.detached:
        sandbox.record.detached = await asking_guest(living)


def _checked_folder(client: FileClient, folder: str, sandbox: Sandbox, user: str | None) -> str:
    """The SDKs expect a bad folder to fail the start, and not the command."""
    path = expanded(client, folder, sandbox, user)
    with suppress(NotFoundError):
        if client.status(path, follow=True).kind == "folder":
            return path
    raise Refusal(400, f"cwd {path!r} is not a folder")


async def _write(command: Command, given: _Input) -> None:
    async with command.writing:
        if not command.has_stdin:
            raise Refusal(412, "the process's stdin is closed, or it was started without one")
        try:
            await in_thread(lambda: command.process.write(given.stdin or given.pty))
        except (BrokenPipeError, LaunchError):
            raise Refusal(412, "the process takes no more input") from None


async def _only_frame(request: Request, kind: type[Body]) -> Body:
    found = None
    async for each in read_frames(request.stream(), kind):
        if found is not None:
            raise Refusal(400, "the request has more than one message")
        found = each
    if found is None:
        raise Refusal(400, "the request has no message")
    return found


def _number(request: Request, header: str) -> int:
    text = request.headers.get(header, "0")
    if not (text.isascii() and text.isdigit() and len(text) <= 10):
        raise Refusal(400, f"{header} is not a number")
    return int(text)


def _keepalive(request: Request) -> float:
    return _number(request, "keepalive-ping-interval") or 50
