"""From the image rebuilt with curl and jq added, to a store that has the old one and the new."""

import shutil
from pathlib import Path

from bench.images import Image
from bench.measurements import BUILD_AGAIN, USUAL, Measurement
from bench.registry import Link, registry
from bench.running import SMOLPACK, run, run_settled
from helpers.downloads import DEBIAN_UPDATED


def measure(bench):
    for old in bench.images:
        folder = Path("updated").absolute()
        new = Image(bench, old.size, DEBIAN_UPDATED, folder)
        for _ in bench.rounds(3, 1, old.size):
            with registry() as address, Link(address) as link:
                yield from _smolpack(bench, old, new, address, link)
                yield _layer(new, address)
            yield _restic(old, new)
        shutil.rmtree(folder)


def _smolpack(bench, old, new, address, link):
    old.use_library()
    run(SMOLPACK, "push", "app", f"{address}/app:v1")
    bench.fresh_library()
    build = run_settled(SMOLPACK, "build", "--image", new.tar, "-t", "app")
    push = run(SMOLPACK, "push", "app", f"{link.address}/app:v2")
    yield build.then(push).measurement("update", new.size, "smolpack", link.take_count())
    if new.size == USUAL:
        bench.fresh_library()
        for tool, image in (("the first", old), ("smolpack", new)):
            again = run_settled(SMOLPACK, "build", "--image", image.tar, "-t", "app")
            yield Measurement(BUILD_AGAIN, USUAL, tool, again.seconds)
        bench.fresh_library()
        run(SMOLPACK, "pull", f"{link.address}/app:v1")
        link.take_count()
        pull = run(SMOLPACK, "pull", f"{link.address}/app:v2")
        yield pull.measurement("pull of an update", USUAL, "smolpack", link.take_count())


def _layer(new, address):
    """Not through the link, which would slow so many bytes."""
    layer = Path("layer.zst")
    zstd = run_settled("zstd", "-q", "-3", "-T0", new.tar, "-o", layer)
    push = run("oras", "push", "--plain-http", f"{address}/layer:v2", layer)
    sent = layer.stat().st_size
    layer.unlink()
    return zstd.then(push).measurement("update", new.size, "zstd and oras", sent)


def _restic(old, new):
    restic = old.restic.copy("restic")
    backup = restic.back_up(new.tree)
    added = restic.stored_bytes() - old.restic.stored_bytes()
    shutil.rmtree("restic")
    return backup.measurement("update", new.size, "restic backup", added)
