"""A build into a library that has only the kit, and from there into a file."""

from pathlib import Path

import smolpack
from bench.measurements import USUAL, Measurement
from bench.running import run_settled


def measure(bench):
    for image in bench.images:
        size, layer = image.size, Path("layer.zst")
        for turn in bench.rounds(7, 1, size):
            build = image.build()
            yield build.measurement("build", size, "smolpack", image.bundle_file.stat().st_size)
            zstd = run_settled("zstd", "-q", "-3", "-T0", image.tar, "-o", layer)
            yield zstd.measurement("build", size, "zstd -3 -T0", layer.stat().st_size)
            layer.unlink()
            if turn < 3:
                yield from _slower_peers(bench, image)
    without_kit = bench.usual.bundle_file.stat().st_size - _kit_bytes(bench)
    yield Measurement("build, kit aside", USUAL, "smolpack", bytes=without_kit)


def _slower_peers(bench, image):
    backup = image.back_up()
    yield backup.measurement("build", image.size, "restic backup", image.restic.stored_bytes())
    if bench.smolvm:
        packing = image.pack()
        yield packing.measurement("build", image.size, "smolvm", image.smolvm_pack.stat().st_size)


def _kit_bytes(bench):
    """As the size of a bundle with one empty file in it."""
    bench.fresh_library()
    Path("empty").mkdir()
    Path("empty/file").touch()
    return smolpack.build(image="./empty").save("kit").bytes_total
