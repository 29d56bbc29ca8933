"""The limits that no single input shows."""

import threading
from types import SimpleNamespace

import anyio

from helpers import digest
from smolpack.bundle.sealing import Sealing
from smolpack.bundle.signatures import referrers
from smolpack.launcher.guest import read_files
from smolpack.launcher.protocol import MAX_BLOCK, Event, Told
from smolpack.limits import CONSOLE_TAIL, MAX_ACCOUNT_FILE, MAX_SEALED_SIGNATURE, MAX_TOOL_CALLS
from smolpack.support.tail import Tail
from smolpack_registry import oci


def test_an_endless_account_file_is_cut():
    endless = SimpleNamespace(call=lambda _: [Event(Told.REPLY, 1, 0, bytes(MAX_BLOCK))])
    assert len(*read_files(endless, ["/etc/passwd"], MAX_ACCOUNT_FILE)) == MAX_ACCOUNT_FILE


def test_a_long_console_keeps_its_end():
    tail = Tail(CONSOLE_TAIL)
    for data in (b"a", b"b" * CONSOLE_TAIL):
        tail.write(data)
    assert tail.value() == b"b" * CONSOLE_TAIL


def test_a_sealed_signature_past_the_limit_is_not_fetched():
    fetched, sealing = [], Sealing()
    sealing.wrapped_key = b"key"

    def carrier(reference):
        role = {referrers._ROLE: referrers._SEALED}
        layer = oci.Descriptor("", digest(b""), sizes.get(reference, 0), annotations=role)
        return oci.encode(oci.Manifest(2, layer, (layer,)))

    sizes = {digest(bytes(extra)): MAX_SEALED_SIGNATURE + extra for extra in (0, 1)}
    source = SimpleNamespace(
        referrers=lambda _: [oci.Descriptor("", each, 1) for each in sizes],
        get_manifest=carrier,
        read_blob=lambda blob: fetched.append(blob.size) or [],
    )
    assert not list(referrers.read_signatures(source, (b"{}",), digest(b""), sealing))
    assert fetched == [MAX_SEALED_SIGNATURE]


def test_one_more_tool_call_waits_its_turn(monkeypatch):
    from smolpack.api.mcp import tools as mcp_tools  # slow to import

    entered, may_go = [], threading.Event()

    def glob(pattern):
        entered.append(pattern)
        may_go.wait(60)
        return []

    monkeypatch.setattr(mcp_tools.Machine, "get", lambda _: SimpleNamespace(glob=glob))

    async def call_too_many():
        tools = mcp_tools._Tools("machine")
        async with anyio.create_task_group() as calls:
            for _ in range(MAX_TOOL_CALLS + 1):
                calls.start_soon(tools.glob, "*")
            while len(entered) < MAX_TOOL_CALLS:
                await anyio.sleep(0.01)
            waiting = tools._threads.statistics().tasks_waiting
            may_go.set()
        return waiting

    assert anyio.run(call_too_many) == 1
    assert len(entered) == MAX_TOOL_CALLS + 1
