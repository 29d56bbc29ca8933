"""Bytes into and out of a named machine, beside the first release and a 9p volume."""

import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from bench.measurements import MB, NINE_P, RELEASE, STREAM_WORK, USUAL, Measurement
from bench.running import run
from helpers import downloads

# Each is a command of the host's shell. The guest's /tmp is in memory.
_COMMANDS = (
    "{smolpack} exec -i agent -- sh -c 'cat > /dev/null' < shared/data",
    "{smolpack} cp shared/data agent:/tmp/data",
    "{smolpack} exec agent -- cat /tmp/data > /dev/null",
    "{smolpack} cp agent:/tmp/data copy",
)
_THROUGH_9P = (
    "{smolpack} exec agent -- sh -c 'cat /shared/data > /dev/null'",
    "{smolpack} exec agent -- cp /shared/data /tmp/data",
    "{smolpack} exec agent -- cp /tmp/data /shared/copy",
    "{smolpack} exec agent -- cp /tmp/data /shared/copy",
)


def measure(bench):
    (commit,) = (each for each in downloads.RELEASES if each.startswith(RELEASE))
    pythons = {
        "smolpack": sys.executable,
        RELEASE: downloads.release_environment(commit) / "bin/python",
    }
    Path("shared").mkdir()
    Path("shared/data").write_bytes(os.urandom(size := bench.amount(100) * MB))

    def shell(version, command):
        bench.use_library(f"home-{version}")
        program = shlex.join([str(pythons[version]), "-I", "-m", "smolpack"])
        return run("sh", "-c", command.format(smolpack=program)).seconds

    kernel = downloads.packages(downloads.NATIVE).kernel
    inputs = shlex.join(map(str, ["--image", bench.usual.tar, "--kernel", kernel]))
    with ExitStack() as stack:
        for version, volume in (("smolpack", "-v ./shared:/shared:9p"), (RELEASE, "")):
            shell(version, f"{{smolpack}} build {inputs} -t app")
            stack.callback(shell, version, "{smolpack} rm -f agent")
            shell(version, f"{{smolpack}} boot app --name agent {volume} -- true")
        for _ in bench.rounds(3):
            for work, command, through_9p in zip(STREAM_WORK, _COMMANDS, _THROUGH_9P, strict=True):
                for version in pythons:
                    yield Measurement(work, USUAL, version, shell(version, command), size)
                yield Measurement(work, USUAL, NINE_P, shell("smolpack", through_9p), size)
