"""A registry on loopback, and a link to it that counts bytes and can be slow."""

import queue
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_BUFFER = 64 << 10  # small, so that bytes queue as on a real link and not in the kernel
_IN_FLIGHT = 256
_SLACK = 0.002  # seconds; sleeping too long must not slow a fast link


@contextmanager
def registry():
    """Gives the address of an empty CNCF Distribution."""
    folder = Path.cwd()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "registry.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/registry}}}}\n"
        f"http: {{addr: '127.0.0.1:{port}'}}\n"
    )
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", folder / "registry.yml"], **quiet) as server:
        try:
            for _ in range(200):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
    shutil.rmtree(folder / "registry", ignore_errors=True)


class Link:
    """A TCP relay to that registry."""

    def __init__(self, address, bytes_per_second=None, round_trip=0):
        self._round_trip, self._requests = round_trip, 0
        self._port = int(address.rpartition(":")[2])
        self._seconds_per_byte = 1 / bytes_per_second if bytes_per_second else 0
        self._lock = threading.Lock()
        self._count, self._free_at = 0, 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def take_count(self):
        """The bytes since the last call, in both directions, headers and all."""
        with self._lock:
            count, self._count = self._count, 0
        return count

    def take_requests(self):
        with self._lock:
            requests, self._requests = self._requests, 0
        return requests

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            server = socket.create_connection(("127.0.0.1", self._port))
            for source, sink in ((client, server), (server, client)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                # A new connection costs a round trip before its first request.
                opens = time.monotonic() + self._round_trip
                threading.Thread(
                    target=self._relay, args=(source, sink, opens), daemon=True
                ).start()

    def _relay(self, source, sink, opens):
        in_flight = queue.Queue(_IN_FLIGHT if self._round_trip else 1)
        threading.Thread(target=_deliver, args=(in_flight, sink), daemon=True).start()
        with suppress(OSError):
            while data := source.recv(_BUFFER):
                with self._lock:
                    self._count += len(data)
                    self._requests += data.startswith((b"GET /", b"HEAD /"))
                    cost = len(data) * self._seconds_per_byte
                    due = self._free_at = max(self._free_at, time.monotonic() - _SLACK) + cost
                in_flight.put((max(due, opens) + self._round_trip / 2, data))
                time.sleep(max(due - time.monotonic(), 0))
        in_flight.put((0, b""))


def _deliver(in_flight, sink):
    for due, data in iter(in_flight.get, (0, b"")):
        time.sleep(max(due - time.monotonic(), 0))
        with suppress(OSError):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
