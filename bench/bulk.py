"""A whole bundle of 1 GB, to and from an empty registry, beside oras with the bundle's file."""

import os
import shutil

from bench.harness import MB, SMOLPACK, Row, median_seconds, peak_mb
from bench.network import registry

_ROUNDS = 3


def measure(bench):
    with (bench.folder / "noise").open("wb") as file:
        file.writelines(os.urandom(1_000_000) for _ in range(1000))
    (bench.folder / "Smolfile").touch()
    yield from _compare(bench, "incompressible", "--copy", "noise:/")
    (bench.folder / "noise").unlink()
    yield from _compare(bench, "2.9 GB of programs", "--image", bench.tenfold_image())


def _compare(bench, kind, *inputs):
    bench.fresh_library()
    bench.run(SMOLPACK, "build", *inputs, "-t", "app", "-o", "app.smolmachine")
    size = (bench.folder / "app.smolmachine").stat().st_size / MB / 1000
    source = shutil.move(bench.folder / "home", bench.folder / "source")
    runs = {key: [] for key in ("push", "pull", "oras push", "oras pull")}
    for _ in range(_ROUNDS):
        with registry(bench.folder) as port:

            def timed(key, *command):
                os.sync()
                runs[key].append(bench.run(*command))

            ours, theirs = f"127.0.0.1:{port}/ours:v1", f"127.0.0.1:{port}/theirs:v1"
            os.environ["SMOLPACK_HOME"] = str(source)
            timed("push", SMOLPACK, "push", "app", ours)
            timed("oras push", "oras", "push", "--plain-http", theirs, "app.smolmachine")
            bench.fresh_library()
            timed("pull", SMOLPACK, "pull", ours)
            timed("oras pull", "oras", "pull", "--plain-http", theirs, "-o", "pulled")
            shutil.rmtree(bench.folder / "pulled")
    shutil.rmtree(source)
    for verb in ("push", "pull"):
        ours, peer, memory = (
            median_seconds(runs[verb]),
            median_seconds(runs[f"oras {verb}"]),
            peak_mb(runs[verb]),
        )
        yield Row(
            f"{verb.title()} of {size:.1f} GB ({kind})",
            f"{ours:.1f} s, {memory:.0f} MB",
            f"`oras`: {peer:.1f} s",
            f"{ours / peer:.2f}x",
            "1.5x, 200 MB",
            ours <= 1.5 * peer and memory < 200,
        )
