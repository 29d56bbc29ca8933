"""A build into a library that has only the kit, and from there into a file."""

import smolpack
from bench.harness import MB, SMOLPACK, Row, median_seconds, peak_mb
from tests.downloads import DEBIAN


def measure(bench):
    output, compressed = bench.folder / "out.smolmachine", bench.folder / "out.zst"

    def build(image):
        output.unlink(missing_ok=True)
        bench.fresh_library()
        return bench.run(SMOLPACK, "build", "--image", image, "-o", output)

    builds, peers = [], []
    for _ in range(7):
        builds.append(build(DEBIAN))
        compressed.unlink(missing_ok=True)
        peers.append(bench.run("zstd", "-q", "-3", "-T0", DEBIAN, "-o", compressed))
    ours, peer = median_seconds(builds), median_seconds(peers)
    yield Row(
        "Build time",
        f"{ours:.2f} s",
        f"`zstd -3 -T0`: {peer:.2f} s",
        f"{ours / peer:.2f}x",
        "2x",
        ours <= 2 * peer,
    )

    ours, peer = (output.stat().st_size - _kit_size(bench)) / MB, compressed.stat().st_size / MB
    yield Row(
        "Size, kit aside",
        f"{ours:.1f} MB",
        f"`zstd -3 -T0`: {peer:.1f} MB",
        f"{ours / peer - 1:+.1%}",
        "+10%",
        ours <= 1.1 * peer,
    )

    usual = peak_mb(builds)
    yield Row(
        "Build memory",
        f"{usual:.0f} MB",
        f"`zstd -3 -T0`: {peak_mb(peers):.0f} MB",
        f"{usual / peak_mb(peers):.2f}x",
        "200 MB",
        usual < 200,
    )

    tenfold = peak_mb([build(bench.tenfold_image())])
    yield Row(
        "The same files, at ten times the bytes",
        f"{tenfold:.0f} MB",
        f"as above: {usual:.0f} MB",
        f"{tenfold / usual:.2f}x",
        "1.25x",
        tenfold <= 1.25 * usual,
    )


def _kit_size(bench):
    """As the size of a bundle with one empty file in it."""
    (bench.folder / "empty").mkdir()
    (bench.folder / "empty/file").touch()
    return smolpack.build(image=bench.folder / "empty").save(bench.folder / "kit").bytes_total
