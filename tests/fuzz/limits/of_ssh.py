"""The limit of an SSH connection."""

import asyncio

from fuzz.limits.case import limit
from smolpack.ssh.channels import Channels


@limit("MAX_SSH_CHANNELS")
def ssh_channels(count):
    """Returns how many are open at once. The others must open afterwards."""
    entered = []

    async def open_all():
        channels, may_go = Channels(None), asyncio.Event()

        async def use():
            async with channels.room():
                entered.append(None)
                await may_go.wait()

        for _ in range(count):
            channels.start(use())
        await asyncio.sleep(0)
        at_once = len(entered)
        may_go.set()
        await asyncio.wait(channels.tasks)
        return at_once

    at_once = asyncio.run(open_all())
    assert len(entered) == count
    return at_once
