"""`smolpack mcp`, driven by the SDK's own client."""

import base64
import os
import re
import subprocess
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters

import smolpack
from helpers import SMOLPACK, cli, eventually
from smolpack.limits import MAX_TOOL_IMAGE, MAX_TOOL_RESULT

NAME = "mcp-test"
# One pixel in each format.
IMAGES = {
    "png": "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==",
    "gif": "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7",
    "webp": "UklGRhoAAABXRUJQVlA4TA0AAAAvAAAAEAcQERGIiP4HAA==",
    "jpeg": "/9j/4AAQSkZJRgABAQAAAQABAAD/2Q==",  # only the header and the end
}


@pytest.fixture
def machine(warm):
    yield smolpack.Machine.create("busybox", name=NAME, workdir="/workspace")
    smolpack.Machine.get(NAME).delete(force=True, checkpoints=True)


def converse(conversation):
    async def main():
        program, *arguments = *SMOLPACK, "mcp", NAME
        server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        async with Client(server) as client:

            async def call(tool, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                (content,) = result.content
                assert result.is_error == fails, content.text
                assert len(content.text) < MAX_TOOL_RESULT + 500
                return content.text

            await conversation(client, call)

    anyio.run(main)


async def until(condition):
    await anyio.to_thread.run_sync(eventually, condition)


def test_the_tools(machine):
    async def conversation(client, call):
        tools = (await client.list_tools()).tools
        assert all(tool.description for tool in tools)
        assert {tool.name: bool(tool.annotations.read_only_hint) for tool in tools} == {
            **dict.fromkeys(["run_command", "write_file", "edit_file"], False),
            **dict.fromkeys(["read_file", "list_dir", "glob", "grep"], True),
            **dict.fromkeys(["start_job", "kill_job", "checkpoint", "undo"], False),
            **dict.fromkeys(["list_jobs", "read_job", "list_checkpoints"], True),
        }

        ran = await call("run_command", command="cat; pwd >&2; exit 3", stdin="é", workdir="/etc")
        assert ran == "exit code: 3\nstdout:\né\nstderr:\n/etc"
        assert "timeout of 0.2 s" in await call("run_command", command="sleep 99", timeout=0.2)
        long = await call("run_command", command="seq 30000 | tee long; touch $(printf 'z\\377')")
        assert long.startswith("exit code: 0\nstdout:\n1\n")
        assert long.endswith("\n30000")
        assert "were cut" in long

        await call("write_file", path="src/a.py", content="one\ntwo\ntwo\n")
        edit = {"path": "src/a.py", "new_string": "2"}
        assert "2 times" in await call("edit_file", True, **edit, old_string="two")
        assert "not in" in await call("edit_file", True, **edit, old_string="three")
        await call("edit_file", **edit, old_string="two", replace_all=True)
        assert await call("read_file", path="src/a.py") == "1\tone\n2\t2\n3\t2"
        assert await call("read_file", path="long", offset=7, limit=1) == (
            "7\t7\n[There is more. Continue from offset 8.]"
        )
        assert "There is more" in await call("read_file", path="long", limit=30000)
        assert "not text" in await call("read_file", True, path="/bin/sh")
        assert "No such file" in await call("read_file", True, path=__file__)

        for kind, encoded in IMAGES.items():
            machine.write_file("shot", base64.b64decode(encoded))
            (image,) = (await client.call_tool("read_file", {"path": "shot"})).content
            assert (image.type, image.mime_type, image.data) == ("image", f"image/{kind}", encoded)
        await call("run_command", command=f"truncate -s {MAX_TOOL_IMAGE + 1} shot")
        assert "smaller copy" in await call("read_file", True, path="shot")
        await call("write_file", path="text.png", content="GIF89a is a format")
        assert await call("read_file", path="text.png") == "1\tGIF89a is a format"
        assert "no bash" in await call("run_command", command="declare -A map")

        await call("write_file", path="json", content='{"a": null}')
        assert machine.read_file("json") == b'{"a": null}'
        await call("edit_file", path="json", old_string="null", new_string="[1, 2]")
        await call("run_command", command="cat >> json", stdin="null")
        assert machine.read_file("json") == b'{"a": [1, 2]}null'

        assert await call("list_dir", path="src") == "rw-r--r-- 8 a.py"
        assert await call("glob", pattern="**/{*.py,z*}") == "src/a.py\nz\\xff"
        assert await call("grep", pattern="ONE", ignore_case=True) == "src/a.py:1:one"
        assert "cut after 200" in await call("grep", pattern="1", path="long")
        assert "regular expression" in await call("grep", True, pattern="(")

    converse(conversation)


def test_commands_and_jobs_run_in_bash_where_there_is_one(named, debian):
    async def conversation(client, call):
        script = 'words=(a "b c"); echo "${words[1]}" $#'
        assert await call("run_command", command=script) == "exit code: 0\nstdout:\nb c 0"
        assert "no bash" not in await call("run_command", command="absent")
        await call("start_job", command=script)
        assert (await call("read_job", job=1, wait=60)).endswith("\nb c 0")

    smolpack.Machine.create(debian, name=NAME)
    converse(conversation)


def test_jobs_checkpoints_and_undo(named):
    async def conversation(client, call):
        assert "no checkpoint" in await call("undo", True)
        await call("write_file", path="/note", content="old")
        # A change that is sent right behind a checkpoint must not get into it.
        async with anyio.create_task_group() as calls:
            calls.start_soon(lambda: call("checkpoint", message="safe"))
            calls.start_soon(lambda: call("run_command", command="echo new > /note"))
        first, _, message = (await call("list_checkpoints")).split()
        assert (first[-1], message) == ("*", "safe")

        assert await call("start_job", command="seq 5; echo e >&2; exit 3") == "Started job 1."
        assert await call("read_job", job=1, wait=60, lines=99) in {
            f"job 1 (exited, exit code 3)\n{each}"
            for each in ("1\n2\n3\n4\n5\ne", "e\n1\n2\n3\n4\n5")
        }
        assert "Earlier output" in await call("read_job", job=1, lines=2)
        assert "no job 9" in await call("read_job", True, job=9)
        await call("start_job", command="sleep 999")
        assert (await call("list_jobs")).startswith("job 2 (running): sleep 999\njob 1 (exited")
        assert "these jobs: 2" in await call("undo", True)
        assert "killed" in await call("kill_job", job=2)

        async with anyio.create_task_group() as stuck:
            stuck.start_soon(lambda: call("run_command", command="sleep 999"))
            await until(lambda: machine.exec(["pidof", "sleep"]).exit_code == 0)
            assert "has not finished" in await call("undo", True)
            stuck.cancel_scope.cancel()
        await until(lambda: machine.exec(["pidof", "sleep"]).exit_code)
        for other in ("busybox", machine.bundle.id, foreign.id, "saved.smolcheckpoint"):
            assert "is not the id" in await call("undo", True, checkpoint=other)

        undone = await call("undo")
        assert undone.endswith("never saved or undone: /shared")
        assert await call("read_file", path="/note") == "1\told"
        await call("undo", checkpoint=re.findall(r"checkpoint ([0-9a-f]+)\.", undone)[1])
        assert await call("read_file", path="/note") == "1\tnew"

    foreign = smolpack.Machine.create("busybox", name="other").checkpoint(
        output="saved.smolcheckpoint"
    )
    os.mkdir("shared")
    machine = smolpack.Machine.create("busybox", name=NAME, volumes=["shared:/shared"])
    converse(conversation)


def test_calls_overlap_and_a_cancelled_one_is_killed(machine):
    def sleeping():
        return machine.exec(["pidof", "sleep"]).exit_code == 0

    async def conversation(client, call):
        await call("write_file", path="f", content="a b c d " + "x" * 99)
        async with anyio.create_task_group() as stuck:
            stuck.start_soon(lambda: call("run_command", command="sleep 999; :"))
            stuck.start_soon(lambda: call("grep", pattern="(x+)+y", path="f"))
            await until(sleeping)
            async with anyio.create_task_group() as edits:
                for old in "abcd":
                    change = {"path": "f", "old_string": old, "new_string": old.upper()}
                    edits.start_soon(lambda change=change: call("edit_file", **change))
            stuck.cancel_scope.cancel()
        await until(lambda: not sleeping())
        assert (await call("read_file", path="f")).startswith("1\tA B C D x")

    converse(conversation)


def test_the_machine_idles_out_between_calls(warm):
    async def conversation(client, call):
        await call("write_file", path="/workspace/note", content="kept")
        await until(lambda: not machine.running)
        assert await call("grep", pattern="k", path="/workspace") == "/workspace/note:1:kept"

    machine = smolpack.Machine.create("busybox", name=NAME, idle_timeout=1)
    try:
        converse(conversation)
    finally:
        machine.delete(force=True)


def test_it_says_what_is_missing():
    assert b"nobody" in cli("mcp", "nobody", code=4).stderr
    program = "import sys; sys.modules['mcp'] = None; from smolpack.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp", "any"], capture_output=True)
    assert done.returncode == 1
    assert b"'.[mcp]'" in done.stderr


def test_each_exec_records_every_call_and_undo_ignores_those_checkpoints(machine):
    machine.archive("oci:archive", each_exec=True)

    async def conversation(_, call):
        await call("write_file", path="a", content="saved")
        await call("checkpoint")
        await call("run_command", command="echo broken > a; missing")
        await call("read_file", path="b", fails=True)
        steps = [(e.tool, e.command, e.exit_code) for e in smolpack.history(NAME) if e.command]
        assert steps == [
            ("read_file", ["b"], 1),
            (None, ["/bin/sh", "-c", "echo broken > a; missing"], 127),
            ("write_file", ["a"], 0),
        ]
        await call("undo")

    converse(conversation)
    assert machine.read_file("a") == b"saved"
