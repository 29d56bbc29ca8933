"""The same commands and calls, for a machine on this host, over a real sshd, and in a cluster."""

import asyncio
import json
import os
import pty
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters

import smolpack
from helpers import SMOLPACK, cli, cli_json, eventually, noise
from helpers.machines import shell
from helpers.ssh_clients import Clients


@pytest.fixture(scope="module")
def created(place):
    # Other files share the server, and a name's history outlasts its machine.
    return smolpack.boot("busybox", name=f"{place}placed", labels={"team": "a"})


@pytest.fixture
def machine(created, warm):
    return created


@pytest.fixture
def name(machine):
    return machine.name


def started(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    return subprocess.Popen([*SMOLPACK, *arguments], **pipes | options)


def test_a_command_keeps_its_words_streams_and_exit_code(name):
    script = 'cat; printf "%s|" "$@" "$A" >&2; exit 7'
    words = ["a b", "$(x)", "'\"", "", "é\n"]
    data = noise(5_000_000)
    done = cli(
        "exec", name, "-i", "-e", "A=;b", "--", "sh", "-c", script, "sh", *words, stdin=data, code=7
    )
    assert (done.stdout == data, done.stderr.decode()) == (True, "a b|$(x)|'\"||é\n|;b|")
    cli("exec", name, "--timeout", "0.2", "--", "sleep", "60", code=124)
    cli("exec", name, "--", "no-such-program", code=127)


def test_errors_keep_their_class_and_name_the_address(place, machine):
    machine.start()
    assert cli("stop", f"{place}nobody", code=4).stderr.startswith(
        b"error: there is no machine called 'nobody'"
    )
    with pytest.raises(smolpack.NotFoundError, match="/missing in the machine"):
        machine.read_file("/missing")
    with pytest.raises(smolpack.NotFoundError, match="nobody-at-all"):
        machine.exec("true", user="nobody-at-all")
    with pytest.raises(smolpack.Error, match="already"):
        smolpack.Machine.create("busybox", name=machine.name)
    with pytest.raises(smolpack.NotFoundError, match=f"`smolpack archive {machine.name} DEST`"):
        machine.archive_now()
    failure = json.loads(cli("jobs", machine.name, "--kill", "999", "--json", code=4).stdout)
    assert failure["error"]["type"] == "NotFoundError"


def test_ctrl_c_reaches_the_guests_command_and_not_the_connection(name):
    script = "trap 'echo caught; exit 3' INT; echo ready; while :; do sleep 0.1; done"
    with started("exec", name, "--", "sh", "-c", script) as command:
        assert command.stdout.readline() == b"ready\n"
        os.killpg(command.pid, signal.SIGINT)  # as a terminal does
        assert (command.stdout.read(), command.wait()) == (b"caught\n", 3)


def test_a_terminal(machine):
    with machine.spawn("stty size; read x; stty size", terminal=(30, 100)) as process:
        seen = b""
        while b"30 100" not in seen:
            seen += process.read()[0]
        process.resize(40, 120)
        eventually(lambda: b"40 120" in machine.exec("stty size -F /dev/pts/0").stdout)
        process.write(b"\n")
        assert b"40 120" in b"".join(each.data for each in process)
    ours, theirs = pty.openpty()
    with started("ssh", f"root@{machine.name}", stdin=theirs) as login:
        os.write(ours, b"test -t 0 && exit 9\n")
        assert login.wait(60) == 9


def test_a_full_stream_holds_up_neither_a_signal_nor_another_command(machine):
    with machine.spawn("yes") as talker, machine.spawn(["sleep", "600"]) as deaf:
        with ThreadPoolExecutor(20) as pool:
            writing = pool.submit(deaf.write, bytes(30_000_000))
            said = pool.map(lambda n: machine.exec(f"echo {n}").stdout, range(16))
            assert list(said) == [b"%d\n" % n for n in range(16)]
            deaf.send_signal(15)
            assert deaf.wait() == 143
            assert isinstance(writing.exception(), BrokenPipeError)
        talker.close_stream(1)
        assert talker.wait() == 141


def test_a_cancelled_call_kills_its_command(machine):
    async def cancel():
        handle = await smolpack.aio.Machine.get(machine.name)
        assert (await handle.info()).name == machine.name
        task = asyncio.create_task(handle.exec(["sleep", "4242"]))
        while not (await handle.exec("ps | grep '[s]leep 4242'")).stdout:
            pass
        task.cancel()

    asyncio.run(cancel())
    eventually(lambda: not machine.exec("ps | grep '[s]leep 4242'").stdout)


def test_files_are_copied_and_read(name, machine):
    Path("project/src").mkdir(parents=True)
    Path("project/src/big").write_bytes(data := noise(3_000_000))
    Path("project/link").symlink_to("src/big")
    cli("cp", "project", f"{name}:/workspace")
    cli("cp", "-", f"{name}:/workspace/project/note", stdin=b"a:b")
    shell(machine, "cd /workspace/project; truncate -s 40M sparse; echo end >> sparse")
    cli("cp", f"{name}:/workspace/project", "copied")
    cli("extract", name, "/workspace/project/.", "-o", "extracted")
    for folder in map(Path, ("copied", "extracted")):
        assert ((folder / "link").is_symlink(), (folder / "link").read_bytes()) == (True, data)
        assert (folder / "sparse").read_bytes() == bytes(40 << 20) + b"end\n"
    assert cli("cat", name, "/workspace/project/note").stdout == b"a:b"
    listed = [each["path"] for each in cli_json("files", name, "/workspace/project")]
    assert listed == [f"/workspace/project/{each}" for each in ("link", "note", "sparse", "src")]
    assert cli_json("inspect", name)["kind"] == "state"
    assert machine.grep("a:b", "/workspace/project/note")[0].line_number == 1
    machine.remove("/workspace/project", recursive=True)


def test_a_job_outlives_its_caller_and_its_log_is_followed(name, machine):
    script = "echo one; until [ -e /tmp/go ]; do sleep 0.1; done; echo two"
    job = cli("exec", "-d", name, "--", "sh", "-c", script).stdout.decode().strip()
    with started("logs", name, "--job", job, "-f") as first:
        assert first.stdout.readline() == b"one\n"
        os.killpg(first.pid, signal.SIGKILL)
    with started("logs", name, "--job", job, "-f") as again:
        assert again.stdout.readline() == b"one\n"
        machine.write_file("/tmp/go", "")
        assert (again.stdout.read(), again.wait()) == (b"two\n", 0)
    assert cli_json("jobs", name)[-1]["exit_code"] == 0


def test_ports_are_forwarded_from_this_host(machine):
    shell(machine, "echo hello > /tmp/page; httpd -p 127.0.0.1:8080 -h /tmp")
    with (
        machine.forward(["0:8080"]) as forwarding,
        socket.create_connection(("127.0.0.1", forwarding.ports[0].host)) as connection,
    ):
        connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"hello\n")


def test_openssh_reaches_it(place, name):
    clients = Clients()
    block = smolpack.ssh_config(name if place else None)
    clients.config.write_text(block)
    host = block.split()[1].replace("*", "placed")
    assert clients.ssh(host, "hostname").stdout == b"placed\n"


def test_checkpoints_are_taken_compared_and_restored(name, machine, new_home):
    smolpack.keygen("key", password="")
    shell(machine, "echo 1 > /workspace/count")
    first = machine.checkpoint(
        message="one",
        output="one.smolcheckpoint",
        sign_key=smolpack.load_key("key.key", password=""),
    )
    shell(machine, "echo 2 > /workspace/count")
    for sides in ([name], [first.id, name]):
        assert [each["path"] for each in cli_json("diff", *sides, "/workspace")] == [
            "/workspace/count"
        ]
    assert b"-1\n+2\n" in cli("diff", name, "--patch", "--relative", "/workspace").stdout
    replaced = machine.rollback(first.id[7:19])
    assert (shell(machine, "cat /workspace/count"), replaced.read_file("/workspace/count")) == (
        "1",
        b"2\n",
    )
    assert len(machine.restore(replaced, "/workspace/count").changes) == 1
    assert shell(machine, "cat /workspace/count") == "2"
    assert smolpack.history(name)[-1].message == "one"
    assert cli_json("prune", name, "--keep-last", "1")["removed"][-1]["id"] == first.id
    new_home()
    saved = smolpack.open("one.smolcheckpoint", verify_key="key.pub")
    assert saved.read_file("/workspace/count") == b"1\n"


def test_it_is_updated_suspended_forked_and_stopped(place, name, machine):
    cli("update", name, "-e", "B=new", "--label", "team=b")
    shell(machine, "echo kept > /tmp/memory")
    cli("suspend", name)
    (listed,) = cli_json("ps", *filter(None, [place]), "--label", "team=b")
    assert (listed["name"], listed["state"]) == (name, "suspended")
    assert cli("fork", name, "copy").stdout.decode() == f"{place}copy\n"
    assert shell(smolpack.Machine.get(f"{place}copy"), "cat /tmp/memory; echo $B") == "kept\nnew"
    cli("rm", f"{place}copy", code=1)
    cli("rm", "-f", "--checkpoints", f"{place}copy")
    cli("stop", name)
    assert [(each["name"], each["state"]) for each in cli_json("ps", *filter(None, [place]))] == [
        (name, "stopped")
    ]
    assert (machine.running, machine.wait(timeout=0)) == (False, True)


def test_a_foreground_start_shows_what_is_printed_during_the_shutdown(place, warm):
    script = "trap 'echo goodbye; exit' TERM; echo hello; while :; do sleep 0.1; done"
    service = smolpack.Machine.create("busybox", name=f"{place}service", command=script)
    with started("start", service.name, "--foreground") as attached:
        assert attached.stdout.readline() == b"hello\n"
        attached.terminate()
        assert (b"goodbye\n" in attached.stdout.read(), attached.wait()) == (True, 0)
    service.delete()


def test_the_mcp_tools(name):
    async def converse():
        program, *arguments = *SMOLPACK, "mcp", name
        server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
        async with Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content[0].text
                return result.content[0].text

            await call("write_file", path="/workspace/mcp", content="before")
            await call("checkpoint", message="saved")
            await call("run_command", command="echo after > /workspace/mcp")
            await call("undo")
            assert "before" in await call("grep", pattern="bef", path="/workspace/mcp")

    anyio.run(converse)
