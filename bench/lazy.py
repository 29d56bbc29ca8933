"""Python's start from a registry over a slow link, in a library that has booted the kit before."""

import shutil
from pathlib import Path

from bench.measurements import HINTED_BOOT, LOCAL, UNHINTED, USUAL, Measurement
from bench.registry import Link, registry
from bench.running import SMOLPACK, run, run_settled

_MODULES = "argparse, asyncio, decimal, json, logging, sqlite3, ssl, subprocess"
_IMPORTS = ("python3", "-c", f"import {_MODULES}")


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
            boot = _first_boot(bench, reference, "python3", "-c", "pass")
            yield Measurement("lazy boot", USUAL, "smolpack", boot.seconds)
        with Link(address, 100e6 / 8, round_trip=0.06) as distant:
            yield from _with_latency(bench, address, distant.address)


def _with_latency(bench, near, far):
    bench.usual.use_library()
    run(SMOLPACK, "push", "app", f"{near}/plain:v1")
    shutil.copytree(bench.usual.library, "recorder", ignore=shutil.ignore_patterns("warm", "parts"))
    bench.use_library("recorder")
    run("cp", "-R", "warm", "recorder")
    run(SMOLPACK, "boot", "app", "--record-reads", "--", *_IMPORTS)
    run(SMOLPACK, "push", "app", f"{near}/hinted:v1")
    local = (SMOLPACK, "boot", "app", "--", *_IMPORTS)
    run(*local), run(*local)  # these two save the guests
    for _ in bench.rounds(3):
        bench.use_library("recorder")
        yield Measurement(HINTED_BOOT, USUAL, LOCAL, run(*local).seconds)
        for tool, name in (("smolpack", "hinted"), (UNHINTED, "plain")):
            boot = _first_boot(bench, f"{far}/{name}:v1", *_IMPORTS)
            yield Measurement(HINTED_BOOT, USUAL, tool, boot.seconds)


def _first_boot(bench, reference, *command):
    bench.fresh_library()
    run("cp", "-R", "warm", "home")  # which keeps the RAM file's holes
    return run_settled(SMOLPACK, "boot", reference, "--", *command)
