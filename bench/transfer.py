"""A whole bundle, to and from an empty registry."""

import json
import os
import shutil
from pathlib import Path

import smolpack
from bench.measurements import (
    FAST_LINK_PULL,
    HASHING,
    INCOMPRESSIBLE,
    MB,
    TENFOLD,
    USUAL,
    Measurement,
)
from bench.registry import Link, registry
from bench.running import SMOLPACK, run, run_settled, seconds_of
from smolpack.format.packs import expand
from smolpack.support.threads import batches, map_ordered, usable_cores


def measure(bench):
    for image in bench.images:
        image.use_library()
        for turn in bench.rounds(5, 3, image.size):
            yield from _beside_oras(bench, image.size, image.library, image.bundle_file)
            if turn in bench.rounds(3, 1, image.size):
                yield from _slower_peers(bench, image)

    bundle_file = _build_noise(bench, "source")
    for _ in bench.rounds(3):
        yield from _beside_oras(bench, INCOMPRESSIBLE, "source", bundle_file)


def _beside_oras(bench, size, library, file):
    file_bytes = file.stat().st_size
    with registry() as address:
        ours, theirs = f"{address}/ours:v1", f"{address}/theirs:v1"
        bench.use_library(library)
        yield _ours("push", size, "app", ours)
        push = run_settled("oras", "push", "--plain-http", theirs, file.name, cwd=file.parent)
        yield push.measurement("push", size, "oras", file_bytes)
        bench.fresh_library()
        yield _ours("pull", size, ours)
        pull = run_settled("oras", "pull", "--plain-http", theirs, "-o", "pulled")
        yield pull.measurement("pull", size, "oras", file_bytes)
        shutil.rmtree("pulled")
        if size == TENFOLD:
            yield Measurement("pull", size, HASHING, _hashing_alone(ours))
        if size == USUAL:
            yield from _over_a_link(bench, address)


def _over_a_link(bench, address):
    bench.fresh_library()
    with Link(address, 1e9 / 8, round_trip=0.02) as link:
        pull = run_settled(SMOLPACK, "pull", f"{link.address}/ours:v1")
        yield Measurement(FAST_LINK_PULL, USUAL, "smolpack", pull.seconds)
        pull = run_settled("oras", "pull", "--plain-http", f"{link.address}/theirs:v1", "-o", "far")
        yield Measurement(FAST_LINK_PULL, USUAL, "oras", pull.seconds)
    shutil.rmtree("far")


def _hashing_alone(name):
    """The floor of a pull: verifying frames that are already in memory, on every core."""
    bundle = smolpack.open(name, pull="never")._opened
    names = list(bundle.survey("rootfs").chunks)
    frames = list(zip(names, bundle.read_frames(names), strict=True))

    def verify(some):
        for name, frame in some:
            expand(name, frame)

    jobs = batches(frames, lambda each: len(each[1]), 4 * MB)
    return seconds_of(list, map_ordered(verify, jobs, usable_cores()))


def _ours(operation, size, *arguments):
    transfer = run_settled(SMOLPACK, operation, *arguments, "--json")
    moved = json.loads(transfer.output)["bytes_moved"]
    return transfer.measurement(operation, size, "smolpack", moved)


def _slower_peers(bench, image):
    restore = image.restic.restore("restored")
    yield restore.measurement("pull", image.size, "restic restore", image.restic.stored_bytes())
    shutil.rmtree("restored")
    if bench.smolvm:
        pack = image.smolvm_pack
        with registry() as address:
            for operation, *file in (("push", "-f", pack), ("pull", "-o", "pulled.smolmachine")):
                transfer = bench.smolvm.timed("pack", operation, f"{address}/app:v1", *file)
                yield transfer.measurement(operation, image.size, "smolvm", pack.stat().st_size)
        os.remove("pulled.smolmachine")
        bench.smolvm.forget_pulls()


def _build_noise(bench, library):
    with open("noise", "wb") as file:
        file.writelines(os.urandom(MB) for _ in range(bench.amount(1000)))
    Path("Smolfile").touch()
    bench.fresh_library(library)
    run(SMOLPACK, "build", "--copy", "noise:/", "-t", "app", "-o", "noise.smolmachine")
    os.remove("noise")
    return Path("noise.smolmachine")
