"""A warm boot, and the size of a bundle, beside the first release."""

import os
import sys

from bench.measurements import KIT_GROWTH, RELEASE, RELEASE_BOOT, USUAL, Measurement
from bench.running import run
from helpers import downloads


def measure(bench):
    (commit,) = (each for each in downloads.RELEASES if each.startswith(RELEASE))
    pythons = {
        "smolpack": sys.executable,
        RELEASE: downloads.release_environment(commit) / "bin/python",
    }

    def command(tool, *arguments):
        bench.use_library(f"home-{tool}")
        return run(pythons[tool], "-I", "-m", "smolpack", *arguments)

    boot = ("boot", "app", "--", "true")
    kernel = downloads.packages(downloads.NATIVE).kernel  # each version makes its own kit of it
    for tool in pythons:
        inputs = ("--image", bench.usual.tar, "--kernel", kernel)
        command(tool, "build", *inputs, "-t", "app", "-o", f"{tool}.smolmachine")
        command(tool, *boot), command(tool, *boot)  # these two save the guests
    ours, theirs = (os.path.getsize(f"{tool}.smolmachine") for tool in pythons)
    yield Measurement(KIT_GROWTH, USUAL, "smolpack", bytes=ours - theirs)
    os.sync()
    for turn in bench.rounds(30):
        for tool in sorted(pythons, reverse=turn % 2 == 1):
            yield Measurement(RELEASE_BOOT, USUAL, tool, command(tool, *boot).seconds)
