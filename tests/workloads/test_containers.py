"""Docker, Compose and Podman work in a machine with their default settings."""

import os
import socket
from pathlib import Path

import smolpack
from helpers import downloads, eventually, free_port, need_file, run
from helpers.machines import shell
from helpers.web import web_server

PACKAGES = [
    *("docker.io", "docker-compose", "podman", "uidmap", "slirp4netns", "busybox-static"),
    *("iproute2", "procps", "iptables"),
]
# On a busy host, an emulated containerd may start later than dockerd waits for.
DAEMON = 'cmd = ["dockerd"]\nstop_timeout = 120\nrestart.policy = "on-failure"\n'
IMAGE = "localhost/busybox"
MAKE_TAR = """
    mkdir -p /tmp/image/bin /tmp/image/etc; cd /tmp/image; cp /bin/busybox bin; echo old > etc/gone
    for name in $(busybox --list | grep -vx busybox); do ln -s busybox bin/$name; done
    tar -cf /tmp/image.tar .
"""
AWAIT_DOCKER = "timeout 600 sh -c 'until docker version; do sleep 3; done' > /dev/null 2>&1"
COMPOSE = f"""
services:
  store:
    image: {IMAGE}
    command: httpd -f -h /data
    init: true
    restart: always
    volumes: ["data:/data"]
    networks: [back]
  front:
    image: {IMAGE}
    command: nc -ll -p 80 -e nc store 80
    init: true
    restart: always
    mem_limit: 64m
    ports: ["8080:80"]
    networks: [back]
networks:
  back:
volumes:
  data:
"""


def served(port):
    """Fetches the volume's file through the published port and both containers."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
            connection.sendall(b"GET /note HTTP/1.0\r\n\r\n")
            return connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    except OSError:
        return None


def test_a_compose_project_survives_a_stop_a_checkpoint_and_a_new_bundle(build_debian):
    build_debian("containers", PACKAGES, DAEMON)
    Path("allowed").mkdir()
    Path("allowed/page").write_text("reached")
    port, docker = free_port(), need_file(downloads.DOCKER) / "usr/bin/docker"
    with web_server(Path("allowed")) as allowed, web_server(Path("allowed")) as denied:
        machine = smolpack.Machine.create(
            "containers",
            name="dock",
            ports=[f"{port}:8080"],
            allow_loopback=[allowed.port],
            docker_socket=True,
        )
        machine.start()
        machine.write_file("/workspace/docker-compose.yml", COMPOSE)
        shell(
            machine,
            f"""{MAKE_TAR}{AWAIT_DOCKER}; docker import /tmp/image.tar {IMAGE}
            cd /workspace; COMPOSE_HTTP_TIMEOUT=600 docker-compose -p app up -d
            docker exec app_store_1 sh -c 'echo first > /data/note; rm /etc/gone'""",
        )
        assert shell(machine, "docker info -f '{{.Driver}}'") == "overlay2"
        assert eventually(lambda: served(port), 300) == b"first\n"

        fetch = (
            "docker exec app_front_1 timeout 20 wget -qO- http://10.0.2.2:{}/page || echo refused"
        )
        assert shell(machine, fetch.format(allowed.port)) == "reached"
        assert shell(machine, fetch.format(denied.port)) == "refused"
        assert f"10.0.2.2:{denied.port}".encode() in machine.logs("network")

    from_host = {**os.environ, "DOCKER_HOST": f"unix://{machine.info().docker_socket}"}
    assert (
        run(docker, "exec", "-i", "app_store_1", "rev", input=b"abc\n", env=from_host) == b"cba\n"
    )

    first = machine.checkpoint()
    shell(machine, "docker exec app_store_1 sh -c 'echo second > /data/note'")
    machine.suspend()
    machine.start()
    assert machine.resumed
    assert eventually(lambda: served(port), 300) == b"second\n"

    # A bundle that ships a file in /workspace makes the update write that disk anew.
    machine.stop()
    Path("containers/new").write_text("new")
    copy = '[smolpack]\ncopy = ["new:/workspace/new"]\n'
    build_debian("containers", PACKAGES, DAEMON + copy)
    machine.update(bundle="containers")
    machine.start()
    assert eventually(lambda: served(port), 600) == b"second\n"
    assert shell(machine, "cat /workspace/new; docker exec app_store_1 ls /etc/gone || :") == "new"

    machine.stop()
    restored = smolpack.Machine.create(first.id, name="restored", ports=[f"{port}:8080"])
    restored.start()
    assert eventually(lambda: served(port), 600) == b"first\n"


def test_podman_as_root_and_rootless(build_debian):
    build_debian("containers", PACKAGES)
    machine = smolpack.Machine.create("containers", name="pod")
    shell(machine, f"useradd -m dev; {MAKE_TAR}")
    container = f"podman run --rm --pull=never -v data:/data {IMAGE}"
    for user in ("root", "dev"):
        seen = shell(
            machine,
            f"""cd; podman import -q /tmp/image.tar {IMAGE} > /dev/null
            {container} sh -c 'echo {user} > /data/note; chown 5:5 /data/note; ip route | wc -l'
            stat -fc %T $(podman info -f '{{{{.Store.GraphRoot}}}}')""",
            user=user,
        )
        assert seen.split() == ["2", "ext2/ext3"]  # it has routes, and its data is on ext4
    checkpoint = machine.checkpoint()
    machine.stop()
    for each in (machine, smolpack.Machine.create(checkpoint.id, name="copy")):
        for user in ("root", "dev"):
            assert shell(each, f"cd; {container} cat /data/note", user=user) == user
        each.stop()
