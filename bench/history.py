"""What a long history costs: in the library, over a distant link, and for each command."""

import os
import random
import shutil
import statistics
import time
import urllib.request
from pathlib import Path

import smolpack
from bench.machines import created, must_run
from bench.measurements import (
    DISTANT_PULL,
    EACH_EXEC,
    FEW,
    FROM_PYTHON,
    LISTING,
    RESTIC,
    THE_LINK,
    USUAL,
    Measurement,
)
from bench.peers import Restic, folder_bytes
from bench.registry import Link, registry
from bench.running import SMOLPACK, run, seconds_of
from smolpack.stores import open_store
from smolpack_registry import oci

_FEW, _ROUND_TRIP, _BYTES_PER_SECOND = 20, 0.06, 100e6 / 8


def measure(bench):
    bench.fresh_library()
    run(SMOLPACK, "build", "--image", bench.usual.tar, "-t", "app")
    yield from _each_exec(bench)
    count, pushed, draw = max(bench.amount(1000), _FEW + 1), bench.amount(400), random.Random(0)
    with registry() as address:
        with created("agent") as machine:
            times = []
            for number in range(1, count + 1):
                # An agent adds files and rewrites them, so the newest state is spread over packs.
                name = draw.randrange(count // 2)
                machine.write_file(f"/workspace/{name % 20}/{name}", draw.randbytes(20_000))
                place = f"{address}/agent" if number <= pushed else None
                times += [machine.checkpoint(push=place).created] * bool(place)
                if number in (_FEW, count):
                    machine.stop()
                    yield from _in_the_library(bench, FEW if number == _FEW else "smolpack")
        yield from _distant(bench, address, times)


def _in_the_library(bench, tool):
    for _ in bench.rounds(3):
        for command in ("bundles", "gc", "ps", "check"):
            yield run(SMOLPACK, command).measurement(command, USUAL, tool)


def _distant(bench, address, times):
    bench.fresh_library()
    needed = smolpack.pull(f"{address}/agent").bytes_moved
    blob = oci.describe("application/octet-stream", data := os.urandom(needed))
    open_store(f"{address}/plain", write=True).put_blob(blob, lambda: [data])
    with Link(address, _BYTES_PER_SECOND, _ROUND_TRIP) as link:
        for count in (10, 100):
            bench.fresh_library()
            link.take_requests()
            listing = run(
                SMOLPACK, "history", f"{link.address}/agent", "--since", times[-count:][0]
            )
            operation, requests = f"{LISTING} {count}", link.take_requests()
            yield Measurement(operation, USUAL, "smolpack", listing.seconds, requests=requests)
        for _ in bench.rounds(3):
            bench.fresh_library()
            link.take_requests()
            pull = run(SMOLPACK, "pull", f"{link.address}/agent")
            requests = link.take_requests()
            yield Measurement(DISTANT_PULL, USUAL, "smolpack", pull.seconds, requests=requests)
        url = f"http://{link.address}/v2/plain/blobs/{blob.digest}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        yield Measurement(
            DISTANT_PULL, USUAL, THE_LINK, seconds_of(lambda: opener.open(url).read())
        )


def _each_exec(bench):
    smolpack.keygen("owner", encryption=True, password="")
    rounds, command = bench.rounds(60), ("sh", "-c", "date >> /workspace/log")
    with created("plain") as plain, created("logged") as logged:
        for machine in (plain, logged):
            must_run(machine, *command)
        logged.archive("oci:steps", each_exec=True, encrypt_to="owner.pub")
        before, added = folder_bytes("steps"), []
        for _ in rounds:
            without, with_it = (seconds_of(must_run, each, *command) for each in (plain, logged))
            added.append(with_it - without)
        while logged.info().archive.waiting:
            time.sleep(0.2)
        stored = (folder_bytes("steps") - before) // len(rounds)
        yield Measurement(EACH_EXEC, USUAL, FROM_PYTHON, statistics.median(added), stored)
    shutil.rmtree("steps")

    Path("workspace").mkdir()
    restic = Restic.create("restic")
    for turn in bench.rounds(3):
        Path("workspace/log").write_text(str(turn))
        before, backup = restic.stored_bytes(), restic.back_up("workspace")
        yield backup.measurement(EACH_EXEC, USUAL, RESTIC, restic.stored_bytes() - before)
