"""Forwarded ports and sockets, with a guest that has no network device."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import smolpack
from helpers import eventually, free_port, noise
from helpers.ssh_clients import Clients

HOST = "m.smolpack"


def exchange(connection, data):
    """Send, end that direction, and return the whole answer."""
    with connection, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(lambda: b"".join(iter(partial(connection.recv, 1 << 16), b"")))
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return answer.result()


def dial(address):
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    connection.settimeout(120)
    connection.connect(address)
    return connection


def test_forwarding(named):
    machine = smolpack.Machine.create("busybox", name="m", user="1000")
    # nc has a backlog of one. Beyond it, a SYN cookie can fail and reset the connection.
    machine.exec("echo 0 > /proc/sys/net/ipv4/tcp_syncookies", user="root")
    clients, data = Clients(), noise(3_000_000)

    def listens(port):
        return f":{port:04X} 00000000:0000 0A" in machine.read_file("/proc/net/tcp").decode() + (
            machine.read_file("/proc/net/tcp6").decode().replace("0" * 32, "0" * 8)
        )

    def forward(*flags, action="forward", **options):
        return clients.ssh("-O", action, *flags, HOST, **options)

    with (
        machine.spawn("nc -ll -p 7000 -e cat & nc -ll -p 7001 -e wc -c & nc -ll -p 7002 -e yes"),
        clients.sharing(HOST) as folder,
        socket.create_server(("127.0.0.1", 0)) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        eventually(lambda: all(map(listens, (7000, 7001, 7002))))
        server.settimeout(120)
        ours = server.getsockname()[1]
        local, socks, endless = free_port(), free_port(), free_port()
        forward("-L", f"{local}:localhost:7000", "-D", socks, "-L", f"{endless}:localhost:7002")
        pieces = [data, *(noise(1000, seed) for seed in range(7))]
        assert (
            list(pool.map(lambda each: exchange(dial(("127.0.0.1", local)), each), pieces))
            == pieces
        )

        with dial(("127.0.0.1", socks)) as connection:  # SOCKS 4a, with the machine's own name
            connection.sendall(struct.pack("!BBHI", 4, 1, 7001, 1) + b"\0m\0")
            assert connection.recv(8)[1] == 90
            assert exchange(connection, b"abc") == b"3\n"  # it answers only after the half-close
        assert clients.ssh("-W", "127.0.0.1:7001", HOST, stdin=b"abcd").stdout == b"4\n"

        with dial(("127.0.0.1", endless)) as connection:
            assert connection.recv(1) == b"y"
        eventually(lambda: machine.exec(["pidof", "yes"]).exit_code)

        # The host's own loopback is not the guest's.
        done = clients.ssh("-S", "none", "-W", f"localhost:{ours}", HOST, code=255)
        assert b"Connection refused" in done.stderr

        port = int(forward("-R", f"0:127.0.0.1:{ours}").stdout)
        for _ in range(2):
            asking = pool.submit(machine.exec, f"nc 127.0.0.1 {port}", stdin="question")
            with server.accept()[0] as connection:
                assert connection.makefile("rb").read() == b"question"
                connection.sendall(b"answer")
            assert asking.result().stdout == b"answer"
        forward("-R", f"7000:127.0.0.1:{ours}", code=255)

        # This goes into the guest and out again, through a Unix socket at each step.
        remote = "-R", f"/tmp/back:127.0.0.1:{ours}"
        forward(*remote, "-L", f"{folder}/in:/tmp/back")
        assert machine.exec("stat -c '%a %u' /tmp/back").stdout == b"600 1000\n"
        with dial(f"{folder}/in") as near:
            assert exchange_both(pool, near, server.accept()[0], data)
        forward(*remote, action="cancel")
        eventually(lambda: not machine.glob("/tmp/back"))
        forward(*remote)
    eventually(lambda: not machine.glob("/tmp/back") and not listens(port))


def exchange_both(pool, near, far, data):
    back = pool.submit(exchange, far, data[::-1])
    return exchange(near, data) == data[::-1] and back.result() == data
