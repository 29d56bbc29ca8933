"""The MCP tool definitions. Each tool's docstring is the description that a model reads."""

import base64
import inspect
import json
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated, TypeVar

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ImageContent, ToolAnnotations
from pydantic import Field

from smolpack.api.machine import Machine
from smolpack.errors import Error
from smolpack.format.config import Step
from smolpack.limits import MAX_TOOL_CALLS
from smolpack.mcp import actions, checkpoints, jobs
from smolpack.support.threads import Cancellation
from smolpack.version import VERSION

DEFAULT_TIMEOUT = 120  # seconds

_INSTRUCTIONS = (
    "These tools act in the Linux virtual machine {name!r}, and not on the user's own computer. "
    "Relative paths start at the machine's working directory. Files last between calls, except "
    "under /tmp, /run and /dev/shm: those, and background processes, end whenever the machine "
    "stops, as it may when idle. The next call starts it again. It may have no network. "
    "Use start_job for a server or a long task, and checkpoint before a risky change."
)
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_WRITES = ToolAnnotations(destructive_hint=True, idempotent_hint=True, open_world_hint=False)
_EDITS = ToolAnnotations(destructive_hint=True, idempotent_hint=False, open_world_hint=False)
_SAVES = ToolAnnotations(destructive_hint=False, idempotent_hint=False, open_world_hint=False)
_RUNS = ToolAnnotations(destructive_hint=True, idempotent_hint=False, open_world_hint=True)

GuestPath = Annotated[str, Field(description="Absolute, or relative to the working directory.")]
ShellCommand = Annotated[
    str, Field(description="Run by `bash -c` if the machine has bash, and otherwise by `sh -c`.")
]
JobId = Annotated[int, Field(ge=1, description="The job's number.")]
Outcome = TypeVar("Outcome")


class _Tools:
    def __init__(self, name: str) -> None:
        self._name = name
        # The SDK reads its input on the default limiter's threads, so calls must not exhaust them.
        self._threads = anyio.CapacityLimiter(MAX_TOOL_CALLS)
        self._writing = anyio.Lock()  # models send several edits of one file at once
        self._saving = anyio.Lock()  # calls that follow a checkpoint or an undo wait for it
        self._commands = 0

    async def run_command(
        self,
        command: ShellCommand,
        timeout: Annotated[
            float, Field(gt=0, description="Seconds until it is killed, with its children.")
        ] = DEFAULT_TIMEOUT,
        workdir: Annotated[str, Field(description="Where it runs.")] = ".",
        stdin: Annotated[str, Field(description="Its standard input.")] = "",
    ) -> str:
        """Run a shell command in the machine, and get its exit code and output.

        The shell is bash if the machine has it, and otherwise a POSIX sh. Each call is a new shell
        with no terminal, so `cd` and variables do not carry over. The middle of long output is
        cut: send it to a file to see it all. For a server or a long task, use start_job.
        """
        await self._turn()
        self._commands += 1
        try:
            return await self._in_thread(
                lambda it: actions.run(it, command, timeout, workdir, stdin)
            )
        finally:
            self._commands -= 1

    async def read_file(
        self,
        path: GuestPath,
        offset: Annotated[int, Field(ge=1, description="The first line to show.")] = 1,
        limit: Annotated[int, Field(ge=1, description="How many lines.")] = 2000,
    ) -> str | ImageContent:
        """Read a text file in the machine, or look at a PNG, JPEG, GIF or WebP image.

        Each line of text comes after its number and a tab. If there is more than fits, the last
        line says which offset to go on from.
        """
        async with self._step("read_file", path):
            found = await self._call(lambda it: actions.read(it, path, offset, limit))
        if isinstance(found, str):
            return found
        return ImageContent(data=base64.b64encode(found.data).decode(), mime_type=found.media_type)

    async def write_file(self, path: GuestPath, content: str) -> str:
        """Create a text file in the machine, or replace all of one. Missing folders are made."""
        async with self._step("write_file", path):
            return await self._change(lambda it: actions.write(it, path, content))

    async def edit_file(
        self,
        path: GuestPath,
        old_string: Annotated[
            str, Field(min_length=1, description="The exact text, without line numbers.")
        ],
        new_string: str,
        replace_all: bool = False,
    ) -> str:
        """Replace exact text in a file in the machine.

        `old_string` must occur just once, unless `replace_all` is set. Otherwise nothing changes.
        """
        async with self._step("edit_file", path):
            return await self._change(
                lambda it: actions.edit(it, path, old_string, new_string, replace_all)
            )

    async def list_dir(self, path: GuestPath = ".") -> str:
        """List a folder in the machine: each entry's mode, size in bytes and name.

        A folder's name ends in `/`, and a symlink's is followed by `->` and its target.
        """
        async with self._step("list_dir", path):
            return await self._call(lambda it: actions.list_dir(it, path))

    async def glob(
        self, pattern: Annotated[str, Field(description="Such as `src/**/*.{ts,tsx}`.")]
    ) -> str:
        """Find paths in the machine by name. `**` is any depth, and `*` matches hidden names."""
        async with self._step("glob", pattern):
            return await self._call(lambda it: actions.glob(it, pattern))

    async def grep(
        self,
        pattern: Annotated[str, Field(description="A Python regex, tried on each line.")],
        path: GuestPath = ".",
        include: Annotated[str, Field(description="Only such files, as in `*.py`.")] = "*",
        ignore_case: bool = False,
    ) -> str:
        """Search a file in the machine, or all below a folder. Gives `path:line number:text`.

        Binary files and `.git` folders are skipped.
        """
        # A regex can run forever while holding the GIL, so grep runs in a process that can be
        # killed. -P keeps the current folder, which a guest may be able to write, off sys.path.
        command = [sys.executable, "-P", "-m", actions.__name__]
        question = json.dumps([self._name, pattern, path, include, ignore_case]).encode()
        await self._turn()
        async with self._step("grep", pattern, path):
            async with self._threads:
                done = await anyio.run_process(command, input=question, check=False)
            if done.returncode == -signal.SIGALRM:
                raise ToolError("the search timed out. Narrow the path, or simplify the pattern.")
            if done.returncode:
                raise ToolError(done.stderr.decode(errors="replace").strip())
        return done.stdout.decode()

    async def start_job(
        self,
        command: ShellCommand,
        workdir: Annotated[str, Field(description="Where it runs.")] = ".",
        timeout: Annotated[
            float | None, Field(gt=0, description="Seconds until it is killed. Default: never.")
        ] = None,
    ) -> str:
        """Start a shell command in the background, such as a server or a long build.

        The job outlasts this conversation, and keeps the machine from stopping when idle. It has
        no input. Do not end the command with `&`. Use read_job to see how it is going.
        """
        async with self._step("start_job", command):
            return await self._change(lambda it: jobs.start(it, command, workdir, timeout))

    async def list_jobs(self) -> str:
        """List the machine's jobs, newest first: each one's number, state and command."""
        return await self._call(jobs.describe_all)

    async def read_job(
        self,
        job: JobId,
        lines: Annotated[int, Field(ge=1, description="How many of the last lines.")] = 200,
        wait: Annotated[
            float, Field(ge=0, description="Seconds to wait first, unless the job ends sooner.")
        ] = 0,
    ) -> str:
        """Get a job's state and exit code, and the end of its stdout and stderr."""
        return await self._call(lambda it: jobs.read(it, job, lines, wait))

    async def kill_job(self, job: JobId) -> str:
        """End a job and its children. They get SIGTERM, and then SIGKILL if they do not exit."""
        async with self._step("kill_job", str(job)):
            return await self._call(lambda it: jobs.kill(it, job))

    async def checkpoint(
        self, message: Annotated[str, Field(description="A few words to find it by.")] = ""
    ) -> str:
        """Save the machine's files, so that undo can go back to them. Nothing is interrupted.

        Processes, /tmp, /run, /dev/shm and folders shared with the user are not saved.
        """
        return await self._alone(lambda it: checkpoints.take(it, message))

    async def list_checkpoints(self) -> str:
        """List the machine's checkpoints, newest first: each one's id, time and message.

        A `*` marks the one that was last saved or restored.
        """
        return await self._call(checkpoints.describe_all)

    async def undo(
        self,
        checkpoint: Annotated[
            str, Field(description="Its id. Default: the one that was last saved or restored.")
        ] = "",
    ) -> str:
        """Put all of the machine's files back as they were at a checkpoint.

        The present files are first saved as a new checkpoint, so an undo can itself be undone.
        The machine restarts: every process ends, and /tmp, /run and /dev/shm are lost for good.
        Folders shared with the user do not change. It is refused while a job or command runs.
        """

        def unless_busy(machine: Machine) -> str:
            if self._commands:
                raise Error("nothing was undone, because a run_command call has not finished")
            return checkpoints.undo(machine, checkpoint)

        return await self._alone(unless_busy)

    @asynccontextmanager
    async def _step(self, tool: str, *arguments: str) -> AsyncIterator[None]:
        """Record a call for `archive --each-exec`. The supervisor records commands by itself."""

        async def record(code: int) -> None:
            step = Step(arguments, code, tool=tool)
            with suppress(ToolError):  # the call's own result matters more
                await self._in_thread(lambda it: it._record_step(step))

        try:
            yield
        except ToolError:
            await record(1)
            raise
        await record(0)

    async def _turn(self) -> None:
        async with self._saving:
            pass

    async def _alone(self, action: Callable[[Machine], str]) -> str:
        async with self._saving:
            return await self._to_the_end(action)

    async def _change(self, action: Callable[[Machine], str]) -> str:
        await self._turn()
        return await self._to_the_end(action)

    async def _call(self, action: Callable[[Machine], Outcome]) -> Outcome:
        await self._turn()
        return await self._in_thread(action)

    async def _to_the_end(self, action: Callable[[Machine], str]) -> str:
        async with self._writing:
            with anyio.CancelScope(shield=True):  # an interrupted write would lose the file
                result = await self._in_thread(action)
        return result

    async def _in_thread(self, action: Callable[[Machine], Outcome]) -> Outcome:
        cancellation = Cancellation()

        def work() -> Outcome:
            with cancellation:
                return action(Machine.get(self._name))

        try:
            return await anyio.to_thread.run_sync(
                work, abandon_on_cancel=True, limiter=self._threads
            )
        except Error as error:
            raise ToolError(str(error)) from error
        except anyio.get_cancelled_exc_class():
            cancellation.cancel()
            raise


def make_server(name: str) -> MCPServer[None]:
    instructions = _INSTRUCTIONS.format(name=name)
    server: MCPServer[None] = MCPServer(
        "smolpack", instructions=instructions, version=VERSION, log_level="WARNING"
    )
    tools = _Tools(name)
    offered: list[tuple[Callable[..., object], str, ToolAnnotations]] = [
        (tools.run_command, "Run a command", _RUNS),
        (tools.read_file, "Read a file", _READS),
        (tools.write_file, "Write a file", _WRITES),
        (tools.edit_file, "Edit a file", _EDITS),
        (tools.list_dir, "List a folder", _READS),
        (tools.glob, "Find files", _READS),
        (tools.grep, "Search in files", _READS),
        (tools.start_job, "Start a job", _RUNS),
        (tools.list_jobs, "List the jobs", _READS),
        (tools.read_job, "Read a job's output", _READS),
        (tools.kill_job, "Kill a job", _WRITES),
        (tools.checkpoint, "Save a checkpoint", _SAVES),
        (tools.list_checkpoints, "List the checkpoints", _READS),
        (tools.undo, "Go back to a checkpoint", _EDITS),
    ]
    for tool, title, hints in offered:
        description = inspect.getdoc(tool)
        server.add_tool(tool, None, title, description, hints, structured_output=False)
    return server
