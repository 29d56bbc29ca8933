"""The Docker socket, with a small server in place of dockerd. tests/workloads has the real one."""

import os
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import smolpack
from helpers import cli, cli_json, eventually, noise
from smolpack.machine import docker_socket
from smolpack.machine.docker_socket import DockerSocket, socket_path

# After its first line, a connection is echoed, or is sent a greeting and then saved, or is ignored.
SERVER = """
use IO::Socket::UNIX;
$listener = IO::Socket::UNIX->new(Local => "/var/run/docker.sock", Listen => 9);
chmod 0600, "/var/run/docker.sock";
while ($peer = $listener->accept) {
    if (fork) { close $peer; next }
    $task = <$peer>;
    if ($task eq "greet\\n") { print $peer "hello"; shutdown $peer, 1 }
    $data = join "", <$peer>;
    if ($task eq "echo\\n") { print $peer $data }
    if ($task eq "greet\\n") { open $file, ">", "/tmp/saved"; print $file $data }
    sleep 999 if $task eq "ignore\\n";
    exit;
}
"""


def connect(path, first):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(120)
    client.connect(path)
    client.sendall(first)
    return client


def rest_of(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


def echo(path, data):
    with connect(path, b"echo\n" + data) as client:
        client.shutdown(socket.SHUT_WR)
        return rest_of(client)


def test_connections_reach_the_guest_while_it_is_granted(named, debian):
    cli("create", debian, "--name", "a", "-u", "1000", "--docker-socket")
    machine, (listed,) = smolpack.Machine.get("a"), cli_json("ps")
    path, said = listed["docker_socket"], cli("start", "a").stderr.decode()
    assert f"DOCKER_HOST=unix://{path}\n" in said
    assert len(path) < 104
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
    with connect(path, b"GET /_ping HTTP/1.1\r\n\r\n") as client:
        head, _, body = rest_of(client).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 502")
    assert b"/var/run/docker.sock in the machine: No such file" in body

    machine.write_file("/tmp/server", SERVER)
    start = "perl /tmp/server >&- 2>&- & until [ -S /run/docker.sock ]; do sleep 0.1; done"
    machine.exec(start, user="0")
    blocks = [noise(size) for size in (0, 1, 1_500_000)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(echo, [path] * 3, blocks)) == blocks
    with connect(path, b"greet\n") as client:  # the other direction ends first
        assert rest_of(client) == b"hello"
        client.sendall(b"late")
    eventually(lambda: machine.exec("cat /tmp/saved").stdout == b"late")

    machine.update(docker_socket=False)
    assert (machine.info().docker_socket, os.path.exists(path)) == (None, False)
    assert path in cli("update", "a", "--docker-socket").stderr.decode()
    with connect(path, b"echo\n") as client:
        machine.update(docker_socket=False)
        assert rest_of(client) == b""
    machine.update(docker_socket=True)

    with connect(path, b"ignore\n") as client:
        client.shutdown(socket.SHUT_WR)
        machine.update(idle_timeout=0.5)
        time.sleep(3)
        assert machine.running
    eventually(lambda: not machine.running, 120)  # though the server never closed its end
    assert (machine.info().docker_socket, os.path.exists(path)) == (path, False)


def test_a_bundle_only_asks_and_a_smolfile_needs_approval(tiny, caplog):
    def create(**options):
        caplog.clear()
        machine = smolpack.Machine.create("asks", name="a", storage=1, overlay=1, **options)
        is_granted = machine.info().grants.docker_socket
        machine.delete()
        return is_granted, "Docker socket" in caplog.text

    Path("Asks").write_text("docker_socket = true")
    assert tiny(smolfile="Asks", name="asks").inspect()["requests"]["docker_socket"]
    assert b"the Docker socket" in cli("inspect", "asks").stdout
    assert create() == (False, True)
    assert create(docker_socket=True) == (True, False)
    assert create(smolfile="Asks") == (True, False)
    assert not create(smolfile="Asks", docker_socket=False)[0]
    Path("Later").write_text("")
    create(smolfile="Later")
    Path("Later").write_text("docker_socket = true")
    assert create(smolfile="Later") == (False, True)
    assert create(smolfile="Later", grant=True)[0]


def test_a_long_path_is_replaced_by_one_in_a_private_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(docker_socket, "_SHORT_FOLDER", ".")
    long, other = tmp_path / ("a" * 99), tmp_path / ("b" * 99)
    path = socket_path(long)
    assert path != socket_path(other)
    with closing(DockerSocket(long, None)):
        assert path.is_socket()
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    path.parent.chmod(0o755)
    with pytest.raises(smolpack.LaunchError, match="not a private folder"):
        DockerSocket(long, None)
    path.parent.rmdir()
    Path("private").mkdir(0o700)
    path.parent.symlink_to("private")
    with pytest.raises(smolpack.LaunchError, match="not a private folder"):
        DockerSocket(long, None)
