"""Python's start from a registry at 50 Mbit/s, in a library that has booted the kit before."""

import shutil

from bench.harness import SMOLPACK, Row, median_seconds
from bench.network import Link, registry
from tests.downloads import DEBIAN


def measure(bench):
    (bench.folder / "Smolfile").touch()
    with registry(bench.folder) as port:
        link = Link(port)
        reference = f"{link.address}/app:v1"
        bench.fresh_library()
        bench.run(SMOLPACK, "build", "--image", DEBIAN, "-t", "app")
        bench.run(SMOLPACK, "push", "app", reference)
        link.bytes_per_second = 50e6 / 8

        bench.fresh_library()
        download = bench.run(SMOLPACK, "pull", reference).seconds
        bench.fresh_library()
        bench.run(SMOLPACK, "boot", "--", "true")
        shutil.move(bench.folder / "home/warm", bench.folder / "warm")
        boots = []
        for _ in range(3):
            bench.fresh_library()
            bench.run("cp", "-R", "warm", "home")
            boots.append(bench.run(SMOLPACK, "boot", reference, "--", "python3", "-c", "pass"))
    ours = median_seconds(boots)
    ratio = download / ours
    yield Row(
        "Lazy boot at 50 Mbit/s",
        f"{ours:.1f} s",
        f"the download: {download:.1f} s",
        f"{ratio:.1f}x sooner",
        "3x; goal 10x",
        ratio >= 3,
    )
