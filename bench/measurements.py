"""What the benchmarks yield, and the tables and the chart are made from."""

import statistics
from collections import defaultdict

import msgspec

OPERATIONS = ("build", "push", "pull", "update", "boot", "exec", "checkpoint", "fork")
USUAL, TENFOLD, INCOMPRESSIBLE = "usual", "tenfold", "incompressible"
FROM_PYTHON, PLAIN_QEMU = "smolpack, from Python", "a plain QEMU boot"
FIRST, REBUILD, PUSH = "first build", "rebuild", "push of a rebuild"
FROM_CACHE, WHOLE = "build from a remote cache", "the whole app"
NINE_P, WORKSPACE, RELEASE = "9p", "/workspace", "309b8f9"
GIT_STATUS, RELEASE_BOOT = "`git status`, repeated", "boot beside a release"
KIT_GROWTH = "growth of a bundle since a release"
HTTPS_DOWNLOAD, HTTP_DOWNLOAD = "HTTPS download", "HTTP download"
FILTERED, INJECTED, BESIDE_CREDENTIAL = "filtered", "injected", "beside a credential"
PLAIN_CHECKPOINT, IF_CHANGED, ONE_FILE_DIFF = "plain checkpoint", "no change", "one-file diff"
LISTING, DISTANT_PULL, EACH_EXEC = "history of", "distant pull", "a checkpoint for each command"
FEW, RESTIC, THE_LINK = "with 20 checkpoints", "restic", "one download"
SMALL_COLD, SMALL_AGAIN = "Reading small files", "Reading them again"
LARGE_READ, LARGE_WRITE = "Reading a large file", "Writing a large file"
VOLUME_OPERATIONS = (GIT_STATUS, SMALL_COLD, SMALL_AGAIN, LARGE_READ, LARGE_WRITE)
LOGIN_SHELL, OVER_SSH, THROUGH_API = "`bash -l -c true`", "over ssh", "through the API"
STREAMS, IN_CLUSTER = "200 streams in 20 sandboxes", "in a cluster"
MB = 10**6

ADDED, BARE_PYTHON = "what a command adds", "a bare Python"
STREAM_WORK = ("`exec -i` into a guest", "`cp` into it", "`exec` out of it", "`cp` out of it")
FIRST_TOUCH, HEAVY_USE = "Filling 1 GB of a warm guest's RAM", "Reading across all of it"
NESTED, ALL_THREE = "On nested KVM:", "all three"
FAST_LINK_PULL, HASHING = "pull at 1 Gbit/s", "decompressing and hashing"
HINTED_BOOT, UNHINTED, LOCAL = "lazy boot with latency", "with no hint", "local"
BUILD_AGAIN = "build of a changed image"


class Measurement(msgspec.Struct, frozen=True, omit_defaults=True):
    operation: str
    size: str
    tool: str
    seconds: float | None = None
    bytes: int | None = None
    peak_memory: int | None = None
    requests: int | None = None
    faults: int | None = None  # errors, and descriptors that were left open

    @property
    def key(self):
        return self.operation, self.size, self.tool

    @property
    def speed(self):
        return self.bytes / self.seconds


def summarise(runs):
    """One for each operation, size and tool: the median time, and the most bytes and memory."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.key].append(run)
    return [
        Measurement(
            *key,
            _combine(statistics.median, [run.seconds for run in group]),
            _combine(max, [run.bytes for run in group]),
            _combine(max, [run.peak_memory for run in group]),
            _combine(max, [run.requests for run in group]),
            _combine(max, [run.faults for run in group]),
        )
        for key, group in groups.items()
    ]


def tools_of(results, operation):
    """Ours first."""
    tools = [key[2] for key in results if key[:2] == (operation, USUAL)]
    return sorted(tools, key=lambda tool: (not tool.startswith("smolpack"), tool != "smolpack"))


def show(quantity, value):
    """`quantity` names an attribute of Measurement."""
    if value is None:
        return ""
    if quantity == "seconds":
        return f"{_rounded(value * 1000)} ms" if value < 1 else f"{_rounded(value)} s"
    if quantity in ("requests", "faults"):
        return f"{value} {quantity}"
    if quantity == "speed":
        return f"{_rounded(value / MB)} MB/s"
    return f"{value / 1024:.0f} KiB" if value < MB / 2 else f"{_rounded(value / MB)} MB"


def _rounded(number):
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def _combine(function, values):
    known = [value for value in values if value is not None]
    return function(known) if known else None
