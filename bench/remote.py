"""A command over ssh and through the E2B API, beside a local one, and the API under load."""

import asyncio
import os
from unittest.mock import patch

import psutil

import smolpack
from bench.machines import created, must_run
from bench.measurements import (
    FROM_PYTHON,
    LOGIN_SHELL,
    OVER_SSH,
    STREAMS,
    THROUGH_API,
    USUAL,
    Measurement,
)
from bench.running import seconds_of
from helpers.e2b_server import api_server
from helpers.ssh import Server, running_sshd
from smolpack.remote.client import disconnect

_PER_SANDBOX = 10


def measure(bench):
    # The SDK reads this on import. With its default of 200, the streams would leave it none.
    os.environ["E2B_MAX_CONNECTIONS"] = "1000"
    from e2b import AsyncSandbox, Sandbox

    bench.usual.use_library()
    with created("agent") as local, running_sshd() as sshd:
        Server(sshd, bench.usual.library)
        with patch.dict(os.environ, SMOLPACK_SSH=f"ssh -F {sshd}/ssh_config"):
            remote = smolpack.Machine.get("ssh://server/agent")
            must_run(remote, "true")
            for _ in bench.rounds(100):
                for tool, machine in ((FROM_PYTHON, local), (OVER_SSH, remote)):
                    yield Measurement(
                        "a plain exec", USUAL, tool, seconds_of(must_run, machine, "true")
                    )
        disconnect()
    with api_server("--template=base=app", "--cpus=1", "--memory=256") as server:
        with Sandbox.create() as sandbox:
            local = smolpack.Machine.get(f"sandbox-{sandbox.sandbox_id}")
            for _ in bench.rounds(100):
                seconds = seconds_of(must_run, local, "/bin/bash", "-l", "-c", "true")
                yield Measurement(LOGIN_SHELL, USUAL, FROM_PYTHON, seconds)
                seconds = seconds_of(sandbox.commands.run, "true")
                yield Measurement(LOGIN_SHELL, USUAL, THROUGH_API, seconds)
        yield asyncio.run(_under_load(AsyncSandbox, psutil.Process(server.pid), bench.amount(20)))


async def _under_load(sdk, server, count):
    sandboxes = [await sdk.create(timeout=3600) for _ in range(count)]
    try:
        faults, _ = await _streams(server, sandboxes)
        before = _descriptors(server)
        more, memory = await _streams(server, sandboxes)
        faults += more + max(_descriptors(server) - before, 0)
    finally:
        await asyncio.gather(*(each.kill() for each in sandboxes))
    return Measurement(STREAMS, USUAL, THROUGH_API, peak_memory=memory, faults=faults)


async def _streams(server, sandboxes):
    """Return the number of failures, and the server's memory while every stream is open."""

    async def finish(command):
        text = os.urandom(50_000).hex()
        await command.send_stdin(text, request_timeout=600)
        await command.close_stdin(request_timeout=600)
        return (await command.wait()).stdout == text

    how = {"background": True, "stdin": True, "timeout": 600, "request_timeout": 600}
    starts = (each.commands.run("cat", **how) for each in sandboxes * _PER_SANDBOX)
    commands = await asyncio.gather(*starts)
    memory = server.memory_info().rss
    outcomes = await asyncio.gather(*map(finish, commands), return_exceptions=True)
    await asyncio.sleep(1)
    return sum(each is not True for each in outcomes), memory


def _descriptors(server):
    """Not counting the connections that the SDK keeps open for its next request."""
    kept = sum(each.status == psutil.CONN_ESTABLISHED for each in server.net_connections("tcp"))
    return server.num_fds() - kept
