"""Downloads by a guest from a server in a network namespace, with credentials and without."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import trustme

from bench import PROJECT
from bench.measurements import (
    BESIDE_CREDENTIAL,
    FILTERED,
    HTTP_DOWNLOAD,
    HTTPS_DOWNLOAD,
    INJECTED,
    RELEASE,
    USUAL,
    Measurement,
)
from helpers import SMALL_MACHINE, downloads, run
from helpers.api_server import BLOCK, ApiServer, server_context
from helpers.far_side import far_network
from helpers.needs import UNSHARE

_NAMES = {"api.example.com": "192.0.2.7", "other.example.com": "192.0.2.8"}
_CREDENTIAL = ("--credential", "api=KEY@api.example.com", "--ca", "ca.pem")
# The operation, the tool, the machine and the URL.
_CASES = [
    (HTTPS_DOWNLOAD, FILTERED, "plain", "https://api.example.com"),
    (HTTPS_DOWNLOAD, INJECTED, "bound", "https://api.example.com"),
    (HTTPS_DOWNLOAD, BESIDE_CREDENTIAL, "bound", "https://other.example.com"),
    (HTTP_DOWNLOAD, BESIDE_CREDENTIAL, "bound", "http://other.example.com"),
    (HTTP_DOWNLOAD, RELEASE, RELEASE, "http://other.example.com"),
]


def measure(bench):
    amounts = len(bench.rounds(9)), bench.amount(40 * 10**6) // len(BLOCK)
    path = os.pathsep.join([str(PROJECT), *sys.path])
    output = subprocess.check_output(
        [*UNSHARE, sys.executable, "-m", __name__, *map(str, amounts)],
        env={**os.environ, "PYTHONPATH": path},
    )
    return msgspec.json.decode(output, type=list[Measurement])


def _in_namespace(rounds, blocks):
    (commit,) = (each for each in downloads.RELEASES if each.startswith(RELEASE))
    released = downloads.release_environment(commit) / "bin/python"

    def command(machine, *arguments):
        python = released if machine == RELEASE else sys.executable
        env = {
            "PATH": os.environ["PATH"],
            "SMOLPACK_HOME": os.path.abspath(machine),
            "KEY": os.urandom(20).hex(),
        }
        return run(python, "-I", "-m", "smolpack", *arguments, env=env)

    (ca := trustme.CA()).cert_pem.write_to_path("ca.pem")
    Path("etc").mkdir()
    Path("Smolfile").write_text(SMALL_MACHINE)
    kernel = downloads.packages(downloads.NATIVE).kernel
    machines = {"plain": (), "bound": _CREDENTIAL, RELEASE: ()}
    with far_network(Path("etc"), _NAMES.values(), _NAMES) as far, ExitStack() as stack:
        secure = ApiServer(far.listen("0.0.0.0", 443), server_context(ca, *_NAMES))
        ApiServer(far.listen("0.0.0.0", 80))
        for each, flags in machines.items():
            command(
                each,
                "build",
                ".",
                "--image",
                downloads.DEBIAN_CLIENTS,
                "--kernel",
                kernel,
                "-t",
                "app",
            )
            command(each, "create", "app", "--name", "box", "--allow-host", "example.com", *flags)
            stack.callback(command, each, "rm", "-f", "box")
        os.sync()
        for turn in range(rounds + 1):  # the first one warms the guests up
            for operation, tool, machine, site in _CASES[:: -1 if turn % 2 else 1]:
                # The time runs from the first byte, so that it leaves out curl's start.
                script = (
                    f'curl -fsSk -o /dev/null -H "X-Key: $KEY" "{site}/large?blocks={blocks}" '
                    "-w '%{time_starttransfer} %{time_total}'"
                )
                first, last = map(
                    float, command(machine, "exec", "box", "--", "sh", "-c", script).split()
                )
                if tool == INJECTED and "PLACEHOLDER" in secure.header("X-Key"):
                    raise RuntimeError("the credential was not injected")
                if turn:
                    yield Measurement(operation, USUAL, tool, last - first, blocks * len(BLOCK))


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(list(_in_namespace(*map(int, sys.argv[1:])))))
