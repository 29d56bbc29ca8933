"""One TCP connection between a guest and the host's loopback, with the filter and without."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import smolpack
from bench.machines import must_run
from bench.measurements import MB, USUAL, Measurement

_PATIENCE = 120
# `dd` is given the socket itself, since nc's small buffer would be slower than the network.
# `cat` keeps the guest alive until the server has it all, and hangs up.
_SCRIPT = """set -e
nc 10.0.2.2 {port} -e dd status=none bs={block} of=/dev/null
nc 10.0.2.2 {port} -e sh -c 'dd status=none bs={block} if=/dev/zero count={blocks}; cat'"""


def measure(bench):
    qemu, megabytes = bench.plain_qemu, bench.amount(60)
    bench.fresh_library()
    Path("Smolfile").touch()
    busybox = smolpack.build("Smolfile")
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(_PATIENCE)
        port = listener.getsockname()[1]
        script = _SCRIPT.format(port=port, block=MB, blocks=megabytes)

        def filtered(script):
            with smolpack.boot(busybox, allow_loopback=[port]) as machine:
                must_run(machine, "sh", "-c", script)

        for _ in bench.rounds(3):
            for tool, run_in_guest in (("smolpack", filtered), ("QEMU", qemu.run_with_network)):
                serving = pool.submit(_serve, listener, megabytes * MB)
                run_in_guest(script)
                for operation, seconds in serving.result().items():
                    yield Measurement(operation, USUAL, tool, seconds, megabytes * MB)


def _serve(listener, byte_count):
    """Times each connection from here, so that neither guest's boot or clock counts."""
    with _accept(listener) as connection:
        started = time.perf_counter()
        connection.sendall(bytes(byte_count))
        connection.shutdown(socket.SHUT_WR)
        if complaint := connection.recv(MB):  # the guest hangs up once it has read it all
            raise RuntimeError(f"the download failed: {complaint}")
        download = time.perf_counter() - started
    with _accept(listener) as connection, connection.makefile("rb") as upload:
        started = time.perf_counter()
        if len(upload.read(byte_count)) != byte_count:
            raise RuntimeError("the upload was cut short")
        return {"download": download, "upload": time.perf_counter() - started}


def _accept(listener):
    connection, _ = listener.accept()
    connection.settimeout(_PATIENCE)
    return connection
