"""Test hosts at the far end of a veth pair. The caller must be in a new namespace of its own."""

import ctypes
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from helpers import eventually, run

HOST = "192.0.2.1"
_CLONE_NEWNET = 0x40000000


class FarSide:
    def __init__(self, pid):
        self._pid = pid

    def call(self, function, *arguments, **options):
        """Call a function there. The sockets and the threads that it makes stay there."""

        def enter():
            with open(f"/proc/{self._pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0

        with ThreadPoolExecutor(1, initializer=enter) as thread:
            return thread.submit(function, *arguments, **options).result()

    def listen(self, address, port):
        return self.call(socket.create_server, (address, port))

    @contextmanager
    def running(self, *command, listens_at):
        def is_ready():
            assert server.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex(listens_at) == 0

        with subprocess.Popen(["nsenter", "-n", f"-t{self._pid}", *map(str, command)]) as server:
            try:
                eventually(is_ready)
                yield
            finally:
                server.kill()


def hosts_file(names):
    return "".join(f"{address} {name}\n" for name, address in names.items())


@contextmanager
def far_network(folder, addresses, names, name_server="127.0.0.1"):
    """`names` become the whole of /etc/hosts, and `getaddrinfo` asks nothing else."""
    assert run("ip", "-oneline", "address") == b"", "this must run in a new network namespace"
    (folder / "hosts").write_text(hosts_file(names))
    # Nor may a look-up leave by a resolver's Unix socket.
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    (folder / "resolv.conf").write_text(f"nameserver {name_server}\n")
    for file in folder.iterdir():
        run("mount", "--bind", file, f"/etc/{file.name}")
    if Path("/run/nscd").is_dir():
        run("mount", "-t", "tmpfs", "none", "/run/nscd")
    command = ["unshare", "--net", "sh", "-c", "echo unshared; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"unshared\n"
        near = [
            "link set lo up",
            f"link add near type veth peer name far netns {holder.pid}",
            f"address add {HOST}/24 dev near",
            "address add 192.168.77.1/24 dev near",
            "link set near up",
        ]
        far = [*(f"address add {each}/24 dev far" for each in addresses), "link set far up"]
        run("ip", "-batch", "-", input="\n".join(near).encode())
        steps = "\n".join([*far, "link set lo up"]).encode()
        run("nsenter", "-n", f"-t{holder.pid}", "ip", "-batch", "-", input=steps)
        Path("/proc/sys/net/ipv4/ping_group_range").write_text("0 0")
        yield FarSide(holder.pid)
