"""Python's start from a registry at 50 Mbit/s, in a library that has booted the kit before."""

import os
import shutil
from pathlib import Path

from bench.measurements import USUAL, Measurement
from bench.registry import Link, registry
from bench.running import SMOLPACK, run, run_settled


def measure(bench):
    Path("Smolfile").touch()
    bench.fresh_library()
    run(SMOLPACK, "boot", "--", "true")
    shutil.move("home/warm", "warm")
    with registry() as address, Link(address, bytes_per_second=50e6 / 8) as link:
        bench.usual.use_library()
        run(SMOLPACK, "push", "app", f"{address}/app:v1")
        reference = f"{link.address}/app:v1"

        bench.fresh_library()
        download = run_settled(SMOLPACK, "pull", reference)
        yield Measurement("lazy boot", USUAL, "the download", download.seconds)
        for _ in bench.rounds(3):
            bench.fresh_library()
            os.sync()
            run("cp", "-R", "warm", "home")  # which keeps the RAM file's holes
            boot = run(SMOLPACK, "boot", reference, "--", "python3", "-c", "pass")
            yield Measurement("lazy boot", USUAL, "smolpack", boot.seconds)
