"""rsync, git, large transfers and a second client, over ssh to a Debian guest."""

import asyncio
import shlex
import socket
from pathlib import Path

import asyncssh
import psutil
import pytest

import smolpack
from helpers import SMALL_MACHINE, SMOLPACK, eventually, free_port, need, noise, run
from helpers.downloads import debian_image
from helpers.ssh_clients import Clients
from smolpack.limits import MAX_SSH_CHANNELS, MIB

HOST = "m.smolpack"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def machine(named):
    need("mmdebstrap")
    if not any("ssh-tools" in each.names for each in smolpack.bundles()):
        Path("Smolfile").write_text(SMALL_MACHINE)
        smolpack.build(".", image=debian_image("ssh-tools", ["git", "rsync"]), name="ssh-tools")
    return smolpack.Machine.create("ssh-tools", name="m", workdir="/workspace")


def test_rsync_git_and_bash(machine):
    need("rsync", "git")
    clients = Clients()
    ssh = shlex.join(clients.words("ssh"))
    Path("tree/a b").mkdir(parents=True)
    Path("tree/a b/data").write_bytes(noise(20 * MIB))
    Path("tree/link").symlink_to("a b")
    run("rsync", "-a", "-e", ssh, "tree/", f"{HOST}:tree/")
    run("rsync", "-a", "-e", ssh, f"{HOST}:/workspace/tree/", "back/")
    run("diff", "-r", "--no-dereference", "tree", "back")

    def git(*arguments):
        settings = f"core.sshCommand={ssh}", "user.name=Test", "user.email=test@example.com"
        return run("git", *(word for each in settings for word in ("-c", each)), *arguments)

    assert machine.exec("git init -q --bare -b main repository").exit_code == 0
    git("init", "-q", "-b", "main", "tree")
    git("-C", "tree", "add", ".")
    git("-C", "tree", "commit", "-qm", "First")
    git("-C", "tree", "push", "-q", f"{HOST}:repository", "main")
    git("clone", "-q", f"ssh://{HOST}/workspace/repository", "clone")
    assert git("-C", "clone", "rev-parse", "HEAD") == git("-C", "tree", "rev-parse", "HEAD")

    # An editor sends a script to a shell that has no terminal, and leaves its server behind.
    script = b"echo $0; setsid sleep 1000 >/dev/null 2>&1 </dev/null & nohup sleep 1001 &\n"
    assert clients.ssh("-T", HOST, stdin=script).stdout == b"/bin/bash\n"
    assert len(machine.exec("pidof sleep").stdout.split()) == 2

    with clients.started(HOST, "trap '' HUP; echo up; exec tail -f /dev/null") as client:
        assert client.stdout.readline() == b"up\n"
    eventually(lambda: machine.exec("pidof tail").exit_code)


def test_a_slow_reader_holds_back_the_writer(machine):
    clients, size = Clients(), 200 * MIB
    machine.start()
    flood = f"head -c {size} /dev/zero; touch done"
    with open("/dev/zero") as zero, clients.started(HOST, flood, stdin=zero) as client:
        assert client.stdout.read(1) == b"\0"
        (server,) = psutil.Process(client.pid).children()
        data = noise(50 * MIB)
        Path("large").write_bytes(data)
        for flags in ([], ["-O"]):
            clients.run("scp", *flags, "large", f"{HOST}:/workspace/large")
            clients.run("scp", *flags, f"{HOST}:/workspace/large", "back")
            assert Path("back").read_bytes() == data
        assert server.memory_info().rss < 150 * MIB
        assert not machine.glob("done")
        assert sum(map(len, iter(lambda: client.stdout.read(MIB), b""))) == size - 1
        assert client.wait() == 0


def test_another_client_with_signals_and_more_channels_than_the_limit(machine):
    async def use():
        async with asyncssh.connect(
            "m",
            username="root",
            proxy_command=[*SMOLPACK, "ssh", "--stdio", "m"],
            **dict.fromkeys(("config", "known_hosts", "client_keys", "agent_path")),
        ) as connection:
            script = "trap 'exit 9' USR1; echo up; sleep 1000 & wait"
            process = await connection.create_process(script)
            assert await process.stdout.readline() == "up\n"
            process.stdin.write("unread" * MIB)
            process.send_signal("USR1")
            assert (await process.wait()).exit_status == 9

            numbers = range(MAX_SSH_CHANNELS + 80)
            waiting = [await connection.create_process(f"read; echo {n}") for n in numbers]
            results = await asyncio.gather(*(each.communicate("\n") for each in waiting))
            assert [int(output) for output, _ in results] == list(numbers)

            async with connection.start_sftp_client() as files:
                Path("data").write_bytes(noise(5 * MIB))
                await files.put("data", "data")
                await files.get("data", "back")
                assert Path("back").read_bytes() == noise(5 * MIB)
                async with files.open("data", "ab") as file:
                    await file.write(b"more")
                    assert (await file.stat()).size == 5 * MIB + 4
                await files.symlink("data", "link")
                assert await files.readlink("link") == "data"
                await files.truncate("data", 3)
                assert await files.realpath("../root/new") == "/root/new"
            assert machine.read_file("/root/data") == noise(5 * MIB)[:3]

    asyncio.run(use())


def test_a_machine_that_dies_under_a_connection(machine):
    clients = Clients()
    with clients.started(HOST, "echo up; sleep 1000") as client:
        assert client.stdout.readline() == b"up\n"
        machine.delete(force=True)
        assert client.wait() == 255
        assert b"Traceback" not in client.stderr.read()


def test_a_connection_ends_with_a_suspend_and_the_next_one_resumes(machine):
    clients = Clients()
    with clients.started(
        "-R", f"/tmp/back:127.0.0.1:{free_port()}", HOST, "echo kept | tee /tmp/note; cat"
    ) as client:
        assert client.stdout.readline() == b"kept\n"
        machine.suspend()
        assert client.wait() == 255
    assert not machine.running
    assert clients.ssh(HOST, "cat /tmp/note").stdout == b"kept\n"
    eventually(lambda: not machine.glob("/tmp/back"))


def test_a_machine_whose_workload_is_pid_1(named):
    smolpack.Machine.create("busybox", name="m", pid1=True, user="root", command=["sleep", "1000"])
    clients = Clients()
    assert clients.ssh(HOST, "cat /proc/1/comm").stdout == b"sleep\n"
    Path("note").write_text("sent")
    clients.run("scp", "note", f"{HOST}:/tmp/")
    assert b"/tmp\n" in clients.run("sftp", "-b-", HOST, stdin=b"cd /etc/../tmp\npwd\n").stdout
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        remote = f"7000:127.0.0.1:{server.getsockname()[1]}"
        with (
            clients.started("-R", remote, HOST, "nc localhost 7000 < /tmp/note"),
            server.accept()[0] as call,
        ):
            assert call.makefile("rb").read() == b"sent"
