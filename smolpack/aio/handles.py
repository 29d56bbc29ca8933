"""Bundles, machines and processes for asyncio. Each blocking call runs in its own thread."""

import asyncio
import contextvars
import functools
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from inspect import getdoc
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import smolpack
from smolpack.api.resolve import BundleHandle
from smolpack.guest.file_entry import AnyPath
from smolpack.machine.supervisor.logs import Source
from smolpack.support.threads import Cancellation, on_cancel

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")
Wrapped = TypeVar("Wrapped")

Awaited = Coroutine[Any, Any, Outcome]


async def in_thread(job: Callable[[], Outcome]) -> Outcome:
    """Run a job in a new thread. With a pool, long commands would block other calls."""
    scope = Cancellation()
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            with scope:
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        scope.cancel()
        raise


async def iterate(items: Iterator[Outcome]) -> AsyncIterator[Outcome]:
    while taken := await in_thread(lambda: list(itertools.islice(items, 1))):
        yield taken[0]


def awaited(function: Callable[Arguments, Outcome]) -> Callable[Arguments, Awaited[Outcome]]:
    return awaited_as(function, lambda outcome: outcome)


def awaited_as(
    function: Callable[Arguments, Outcome], wrap: Callable[[Outcome], Wrapped]
) -> Callable[Arguments, Awaited[Wrapped]]:
    @functools.wraps(function)
    async def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Wrapped:
        return wrap(await in_thread(lambda: function(*arguments, **options)))

    return call


def method(
    function: Callable[Concatenate[Any, Arguments], Outcome],
) -> Callable[Concatenate[Any, Arguments], Awaited[Outcome]]:
    return method_as(function, lambda outcome: outcome)


def method_as(
    function: Callable[Concatenate[Any, Arguments], Outcome], wrap: Callable[[Outcome], Wrapped]
) -> Callable[Concatenate[Any, Arguments], Awaited[Wrapped]]:
    """Wrap a method for a class that keeps the synchronous object in its `blocking` attribute."""

    @functools.wraps(function)
    async def call(
        self: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Wrapped:
        bound = getattr(self.blocking, function.__name__)  # a remote machine overrides it
        return wrap(await in_thread(lambda: bound(*arguments, **options)))

    return call


Wrapper = TypeVar("Wrapper", bound=type)


def _documented_like(blocking: type) -> Callable[[Wrapper], Wrapper]:
    """Return a decorator that copies the docstrings of a synchronous class to its wrapper."""

    def decorate(wrapper: Wrapper) -> Wrapper:
        wrapper.__doc__ = (
            f"{wrapper.__doc__}\n\nThe `blocking` attribute is the synchronous object."
            f"\n\n{getdoc(blocking)}"
        )
        for name, member in vars(wrapper).items():
            if not name.startswith("_") and not member.__doc__ and hasattr(blocking, name):
                member.__doc__ = getattr(blocking, name).__doc__
        return wrapper

    return decorate


@_documented_like(smolpack.Bundle)
class Bundle(BundleHandle):
    """The asyncio version of `smolpack.Bundle`."""

    def __init__(self, blocking: smolpack.Bundle) -> None:
        super().__init__(blocking._opened)
        self.blocking = blocking

    @property
    def platform(self) -> str:
        return self.blocking.platform

    inspect = method(smolpack.Bundle.inspect)
    push = method(smolpack.Bundle.push)
    save = method(smolpack.Bundle.save)
    read_file = method(smolpack.Bundle.read_file)
    list_dir = method(smolpack.Bundle.list_dir)
    extract = method(smolpack.Bundle.extract)
    diff = method(smolpack.Bundle.diff)
    patch = method(smolpack.Bundle.patch)

    async def stream_file(
        self, path: AnyPath, offset: int = 0, size: int | None = None
    ) -> AsyncIterator[bytes]:
        blocks = await in_thread(lambda: self.blocking.stream_file(path, offset, size))
        async for block in iterate(blocks):
            yield block

    async def walk(
        self, path: AnyPath = ".", *, recursive: bool = True
    ) -> AsyncIterator[tuple[str, smolpack.Entry]]:
        entries = await in_thread(lambda: self.blocking.walk(path, recursive=recursive))
        async for each in iterate(entries):
            yield each


@_documented_like(smolpack.Checkpoint)
class Checkpoint(Bundle):
    """The asyncio version of `smolpack.Checkpoint`."""

    def __init__(self, blocking: smolpack.Checkpoint) -> None:
        super().__init__(blocking)
        self.created, self.parent = blocking.created, blocking.parent
        self.message = blocking.message
        self.has_memory, self.changed = blocking.has_memory, blocking.changed
        self.held_ms = blocking.held_ms
        self.reference, self.transfer = blocking.reference, blocking.transfer


@_documented_like(smolpack.Process)
class Process:
    """The asyncio version of `smolpack.Process`. Cancelling any call kills the command."""

    def __init__(self, blocking: smolpack.Process) -> None:
        self.blocking = blocking

    @property
    def timed_out(self) -> bool:
        """Whether the command was killed because its timeout expired."""
        return self.blocking.timed_out

    def send_signal(self, number: int) -> None:
        self.blocking.send_signal(number)

    def resize(self, rows: int, columns: int) -> None:
        self.blocking.resize(rows, columns)

    def kill(self) -> None:
        self.blocking.kill()

    async def write(self, data: bytes) -> None:
        await self._call(lambda: self.blocking.write(data))

    async def close_stdin(self) -> None:
        await self._call(self.blocking.close_stdin)

    async def read(self) -> tuple[bytes, bytes]:
        return await self._call(self.blocking.read)

    async def wait(self) -> int:
        return await self._call(self.blocking.wait)

    async def __aiter__(self) -> AsyncIterator[smolpack.Output]:
        outputs = iter(self.blocking)
        while output := await self._call(lambda: next(outputs, None)):
            yield output

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()

    async def _call(self, job: Callable[[], Outcome]) -> Outcome:
        def killable() -> Outcome:
            on_cancel(self.kill)
            return job()

        return await in_thread(killable)


def _machine(blocking: smolpack.Machine) -> "Machine":
    return Machine(blocking)


def _machines(blocking: list[smolpack.Machine]) -> "list[Machine]":
    return list(map(Machine, blocking))


def _checkpoint_if_any(blocking: smolpack.Checkpoint | None) -> Checkpoint | None:
    return Checkpoint(blocking) if blocking else None


@_documented_like(smolpack.Machine)
class Machine:
    """The asyncio version of `smolpack.Machine`."""

    def __init__(self, blocking: smolpack.Machine) -> None:
        self.blocking = blocking

    create = staticmethod(awaited_as(smolpack.Machine.create, _machine))
    get = staticmethod(awaited_as(smolpack.Machine.get, _machine))

    exec = method(smolpack.Machine.exec)
    spawn = method_as(smolpack.Machine.spawn, Process)

    start_job = method(smolpack.Machine.start_job)
    jobs = method(smolpack.Machine.jobs)
    kill_job = method(smolpack.Machine.kill_job)

    start = method(smolpack.Machine.start)
    stop = method(smolpack.Machine.stop)
    suspend = method(smolpack.Machine.suspend)
    wait = method(smolpack.Machine.wait)
    update = method(smolpack.Machine.update)
    sync = method(smolpack.Machine.sync)
    restore = method(smolpack.Machine.restore)
    archive = method(smolpack.Machine.archive)
    archive_now = method(smolpack.Machine.archive_now)
    archive_off = method(smolpack.Machine.archive_off)
    forward = method(smolpack.Machine.forward)
    info = method(smolpack.Machine.info)
    logs = method(smolpack.Machine.logs)
    delete = method(smolpack.Machine.delete)
    close = method(smolpack.Machine.close)

    checkpoint = method_as(smolpack.Machine.checkpoint, Checkpoint)
    fork = method_as(smolpack.Machine.fork, _machines)
    rollback = method_as(smolpack.Machine.rollback, _checkpoint_if_any)

    read_file = method(smolpack.Machine.read_file)
    write_file = method(smolpack.Machine.write_file)
    list_dir = method(smolpack.Machine.list_dir)
    remove = method(smolpack.Machine.remove)
    glob = method(smolpack.Machine.glob)
    grep = method(smolpack.Machine.grep)
    copy_in = method(smolpack.Machine.copy_in)
    copy_out = method(smolpack.Machine.copy_out)

    def stream_logs(
        self,
        source: Source = "output",
        *,
        follow: bool = True,
        job: int | None = None,
        tail: int | None = None,
    ) -> AsyncIterator[bytes]:
        return iterate(self.blocking.stream_logs(source, follow=follow, job=job, tail=tail))

    def start_attached(self, *, cold: bool = False) -> AsyncIterator[bytes]:
        return iterate(self.blocking.start_attached(cold=cold))

    def workload(self, arguments: Sequence[str] = ()) -> list[str]:
        return self.blocking.workload(arguments)

    @property
    def name(self) -> str | None:
        return self.blocking.name

    @property
    def bundle(self) -> Bundle:
        return Bundle(self.blocking.bundle)

    @property
    def running(self) -> bool:
        return self.blocking.running

    @property
    def ports(self) -> list[smolpack.Port]:
        return self.blocking.ports

    @property
    def warm(self) -> bool:
        return self.blocking.warm

    @property
    def resumed(self) -> bool:
        return self.blocking.resumed

    @property
    def accelerator(self) -> str | None:
        return self.blocking.accelerator

    @property
    def stop_signal(self) -> int:
        return self.blocking.stop_signal

    @property
    def stop_timeout(self) -> int:
        return self.blocking.stop_timeout

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
