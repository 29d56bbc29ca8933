"""The stock E2B SDKs, with machines on this host, over a real sshd, and in a cluster."""

import asyncio
import io
import shutil
from pathlib import Path

import e2b
import pytest
import requests
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery

from helpers import eventually, need, need_file, noise, run
from helpers.downloads import E2B_EXAMPLE, NODE_MODULES
from helpers.e2b_server import api_server


@pytest.fixture(scope="module")
def server(place, template):
    with api_server(template, "-w", "/workspace", *([f"--on={place}"] if place else [])) as made:
        yield made


@pytest.fixture(scope="module")
def sandbox(server):
    with Sandbox.create(timeout=3600, envs={"A": "1"}, metadata={"owner": "a b&c%20"}) as made:
        yield made


def test_commands(sandbox):
    lines = []
    done = sandbox.commands.run(
        "echo $A$B; pwd; echo é >&2", envs={"B": "2"}, on_stdout=lines.append
    )
    assert (done.stdout, done.stderr, "".join(lines)) == ("12\n/workspace\n", "é\n", done.stdout)
    assert sandbox.commands.run("id -un; pwd", user="nobody", cwd="/etc").stdout == "nobody\n/etc\n"
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo no >&2; exit 3")
    assert (failure.value.exit_code, failure.value.stderr) == (3, "no\n")
    with pytest.raises(e2b.InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=1)
    eventually(lambda: not sandbox.commands.list())


def test_a_background_command_outlives_its_connection(sandbox):
    first = sandbox.commands.run("read x; echo $$ $x; cat", background=True, stdin=True)
    first.disconnect()
    assert [each.pid for each in sandbox.commands.list()] == [first.pid]
    again = sandbox.commands.connect(first.pid)
    sandbox.commands.send_stdin(first.pid, "hello\n")
    sandbox.commands.stream_input(first.pid, iter(["a", "b"]))
    sandbox.commands.close_stdin(first.pid)
    assert again.wait().stdout == f"{first.pid} hello\nab"
    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException) as killed:
        sleeper.wait()
    assert (killed.value.exit_code, sleeper.kill()) == (-1, False)


def test_a_terminal(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"30 100" in b"".join(shown)


def test_files(sandbox):
    files, data = sandbox.files, noise(3_000_000)
    assert files.write("a/b c.txt", "text").path == "/workspace/a/b c.txt"
    files.write("a/raw", io.BytesIO(data))
    files.write("~/zipped", data, gzip=True)
    files.write_files([{"path": f"/workspace/a/many/{n}", "data": str(n) * n} for n in range(3)])
    assert files.read("a/raw", "bytes") == b"".join(files.read("/root/zipped", "stream")) == data
    assert [files.read(f"a/many/{n}") for n in range(3)] == ["", "1", "22"]
    assert (files.make_dir("a/x/y"), files.make_dir("a/x/y")) == (True, False)
    sandbox.commands.run("ln -s raw a/link")
    assert files.rename("a/many", "a/x/z/moved").type == e2b.FileType.DIR
    listed = {each.path.removeprefix("/workspace/a/"): each for each in files.list("a", depth=2)}
    assert list(listed) == ["b c.txt", "link", "raw", "x", "x/y", "x/z"]
    raw, link = files.get_info("a/raw"), listed["link"]
    assert (raw.size, raw.permissions, raw.owner) == (len(data), "-rw-r--r--", "root")
    assert (link.type, link.symlink_target) == (e2b.FileType.SYMLINK, "/workspace/a/raw")
    with pytest.raises(e2b.SandboxException, match="Permission denied"):
        files.read("/etc/shadow", user="nobody")
    files.remove("a")
    assert not files.exists("a")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("a/raw")
    with pytest.raises(e2b.SandboxException, match="does not implement"):
        files.watch_dir("/tmp")


def test_signed_urls(sandbox):
    assert requests.post(sandbox.upload_url("signed"), files={"file": b"up"}).ok
    url = sandbox.download_url("signed", use_signature_expiration=60)
    assert requests.get(url).content == b"up"
    expired = sandbox.download_url("signed", use_signature_expiration=-5)
    for wrong in (url.replace("=signed", "=/etc/shadow"), f"{url}&username=nobody", expired):
        assert requests.get(wrong).status_code == 401
    assert requests.post(url, data=b"overwritten").status_code == 401


def test_info_listing_and_metrics(sandbox):
    info = sandbox.get_info()
    assert (info.state, info.cpu_count, info.memory_mb) == ("running", 1, 512)
    for owner, found in (("a b&c%20", [sandbox.sandbox_id]), ("other", [])):
        listed = Sandbox.list(SandboxQuery(metadata={"owner": owner})).next_items()
        assert [each.sandbox_id for each in listed] == found
    sample = sandbox.get_metrics()[-1]
    assert 0 < sample.mem_used < sample.mem_total < 512 << 20
    assert 0 < sample.disk_used < sample.disk_total


def test_a_pause_keeps_processes_and_forks_and_snapshots_copy_them(server):
    source = Sandbox.create()
    worker = source.commands.run("echo up > /tmp/state; exec sleep 600", background=True, timeout=0)
    eventually(lambda: source.files.exists("/tmp/state"))
    assert (source.pause(), source.pause(), source.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotRunningException):
        source.commands.run("true")
    source = Sandbox.connect(source.sandbox_id)
    (fork,), snapshot = source.fork(), source.create_snapshot("saved")
    assert source.commands.kill(worker.pid)
    eventually(lambda: not source.commands.list())
    assert (source.kill(), source.kill()) == (True, False)
    assert [each.snapshot_id for each in Sandbox.list_snapshots().next_items()] == ["saved:default"]
    for copy in (fork, Sandbox.create(snapshot.snapshot_id)):
        assert copy.commands.run(f"kill -0 {worker.pid} && cat /tmp/state").stdout == "up\n"
        copy.kill()
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_a_timeout_pauses_or_kills_with_the_asyncio_sdk(server):
    async def main():
        lifecycle = {"on_timeout": "pause", "auto_resume": True}
        pausing = await AsyncSandbox.create(lifecycle=lifecycle)
        await pausing.files.write("/tmp/kept", "kept")
        await pausing.set_timeout(0)
        while (await pausing.get_info()).state != "paused":
            await asyncio.sleep(0.1)
        assert (await pausing.commands.run("cat /tmp/kept")).stdout == "kept"
        await pausing.kill()

    asyncio.run(main())
    ending = Sandbox.create(timeout=1)
    eventually(lambda: not ending.is_running(), 60)
    with pytest.raises(e2b.SandboxNotFoundException):
        ending.get_info()


def test_the_typescript_sdk_and_the_example(server):
    need("node")
    Path("node_modules").symlink_to(need_file(NODE_MODULES) / "node_modules")
    for each in (*E2B_EXAMPLE.iterdir(), Path(__file__).with_name("sdk.ts")):
        shutil.copy(each, ".")
    tsx = "node_modules/.bin/tsx"
    assert run(tsx, "sdk.ts") == b"passed\n"
    assert run(tsx, "tool.ts", "echo hi > note", "cat note; exit 2") == b"\nhi\n[exit code 2]\n"
