"""Bytes on the wire for the image rebuilt with curl and jq added."""

from bench.harness import MB, SMOLPACK, Row
from bench.network import Link, registry
from tests.downloads import DEBIAN, DEBIAN_UPDATED


def measure(bench):
    with registry(bench.folder) as port:
        link = Link(port)

        def cost(*command):
            before = link.bytes
            bench.run(SMOLPACK, *command)
            return (link.bytes - before) / MB

        for tag, image in (("v1", DEBIAN), ("v2", DEBIAN_UPDATED)):
            bench.fresh_library()
            bench.run(SMOLPACK, "build", "--image", image, "-t", "app")
            push = cost("push", "app", f"{link.address}/app:{tag}")
        bench.fresh_library()
        cost("pull", f"{link.address}/app:v1")
        pull = cost("pull", f"{link.address}/app:v2")

    bench.run("zstd", "-qf", "-3", "-T0", DEBIAN_UPDATED, "-o", "layer.zst")
    layer = (bench.folder / "layer.zst").stat().st_size / MB
    for what, ours in (
        ("Push of an update, from a library without the old one", push),
        ("Pull of that update", pull),
    ):
        yield Row(
            what,
            f"{ours:.2f} MB",
            f"a zstd layer: {layer:.1f} MB",
            f"{layer / ours:.0f}x less",
            "2.3 MB",
            ours <= 2.3,
        )
