"""The whole command, from its start to its exit, with the default CPUs and memory."""

from bench.harness import SMOLPACK, Row, median_seconds
from tests.downloads import DEBIAN


def measure(bench):
    bench.fresh_library()
    bench.run(SMOLPACK, "build", "--image", DEBIAN, "-t", "debian")

    def boot(*flags):
        return bench.run(SMOLPACK, "boot", "debian", *flags, "--", "true")

    boot(), boot()  # these two save the guests
    cold, warm = [], []
    for _ in range(5):
        cold.append(boot("--cold"))
        warm += [boot() for _ in range(4)]
    ours, peer = median_seconds(warm), median_seconds(cold)
    ratio = peer / ours
    yield Row(
        "Warm boot",
        f"{ours * 1000:.0f} ms",
        f"`--cold`: {peer * 1000:.0f} ms",
        f"{ratio:.1f}x quicker",
        "6x; goal 15x",
        ratio >= 6,
    )
