"""What smolpack has to do, and what it aims for."""

from typing import NamedTuple

from bench.measurements import (
    ADDED,
    ALL_THREE,
    BARE_PYTHON,
    BESIDE_CREDENTIAL,
    BUILD_AGAIN,
    DISTANT_PULL,
    EACH_EXEC,
    FAST_LINK_PULL,
    FEW,
    FILTERED,
    FIRST,
    FIRST_TOUCH,
    FROM_CACHE,
    FROM_PYTHON,
    GIT_STATUS,
    HASHING,
    HEAVY_USE,
    HINTED_BOOT,
    HTTP_DOWNLOAD,
    HTTPS_DOWNLOAD,
    IF_CHANGED,
    IN_CLUSTER,
    INCOMPRESSIBLE,
    INJECTED,
    KIT_GROWTH,
    LARGE_READ,
    LARGE_WRITE,
    LISTING,
    LOCAL,
    LOGIN_SHELL,
    MB,
    NESTED,
    NINE_P,
    ONE_FILE_DIFF,
    OVER_SSH,
    PLAIN_CHECKPOINT,
    PLAIN_QEMU,
    PUSH,
    REBUILD,
    RELEASE,
    RELEASE_BOOT,
    RESTIC,
    SMALL_AGAIN,
    SMALL_COLD,
    STREAM_WORK,
    STREAMS,
    TENFOLD,
    THE_LINK,
    THROUGH_API,
    UNHINTED,
    USUAL,
    WHOLE,
    WORKSPACE,
    show,
)


class Figure(NamedTuple):
    """With several sizes, it is the largest of their values."""

    operation: str
    tool: str = "smolpack"
    sizes: tuple[str, ...] = (USUAL,)

    def value(self, results, quantity):
        found = [results.get((self.operation, size, self.tool)) for size in self.sizes]
        return max(getattr(each, quantity) for each in found) if all(found) else None


class TimesLess(NamedTuple):
    factor: float

    def is_met(self, ours, peer):
        return ours * self.factor <= peer

    def describe(self, quantity):
        return f"{self.factor:g}x less"


class Within(NamedTuple):
    factor: float

    def is_met(self, ours, peer):
        return ours <= self.factor * peer

    def describe(self, quantity):
        return f"within {self.factor:g}x"


class AtMost(NamedTuple):
    limit: float

    def is_met(self, ours, peer):
        return ours <= self.limit

    def describe(self, quantity):
        return show(quantity, self.limit)


class Row(NamedTuple):
    what: str
    quantity: str
    ours: Figure
    beside: tuple[str, Figure] | None = None
    target: TimesLess | Within | AtMost | None = None
    goal: TimesLess | Within | None = None


_TIME, _BYTES, _MEMORY = "seconds", "bytes", "peak_memory"
_BOTH, _GIGABYTES = (USUAL, TENFOLD), (INCOMPRESSIBLE, TENFOLD)


def _bundles():
    build, zstd = Figure("build"), ("zstd", Figure("build", "zstd -3 -T0"))
    yield Row("Build", _TIME, build, zstd, Within(1.5), Within(1))
    again, first = Figure(BUILD_AGAIN), ("the first", Figure(BUILD_AGAIN, "the first"))
    yield Row("Build again after a small change", _TIME, again, first, TimesLess(1.5), TimesLess(3))
    yield Row("Its size, kit aside", _BYTES, Figure("build, kit aside"), zstd, Within(1.1))
    yield Row("Its memory", _MEMORY, build, zstd, AtMost(200 * MB))
    tenfold = Figure("build", sizes=(TENFOLD,))
    yield Row("Its memory at ten times", _MEMORY, tenfold, ("usual", build), Within(1.25))

    for verb in ("push", "pull"):
        for what, size, target in (
            ("the image", USUAL, None),
            ("ten times it", TENFOLD, Within(1.5)),
            ("1 GB of random bytes", INCOMPRESSIBLE, Within(1.5)),
        ):
            ours, oras = Figure(verb, sizes=(size,)), ("oras", Figure(verb, "oras", (size,)))
            yield Row(f"{verb.title()} of {what}", _TIME, ours, oras, target, Within(1))
        ours = Figure(verb, sizes=_GIGABYTES)
        yield Row(f"Memory to {verb} 1 GB", _MEMORY, ours, target=AtMost(200 * MB))

    floor = ("hashing alone", Figure("pull", HASHING, (TENFOLD,)))
    yield Row("Pull of ten times the image", _TIME, Figure("pull", sizes=(TENFOLD,)), floor)
    pull, oras = Figure(FAST_LINK_PULL), ("oras", Figure(FAST_LINK_PULL, "oras"))
    yield Row("Pull at 1 Gbit/s, 20 ms away", _TIME, pull, oras, Within(1.1), Within(1))

    layer = ("a layer", Figure("update", "zstd and oras"))
    yield Row("Push of an update", _BYTES, Figure("update"), layer, AtMost(2.3 * MB))
    yield Row("Pull of an update", _BYTES, Figure("pull of an update"), layer, AtMost(2.3 * MB))


def _dockerfiles():
    def theirs(operation):
        return "buildah", Figure(operation, "buildah")

    rebuild, cached = Figure(REBUILD), Figure(FROM_CACHE)
    yield Row("First build of a Dockerfile", _TIME, Figure(FIRST), theirs(FIRST))
    yield Row("Rebuild after an edit", _TIME, rebuild, ("the first", Figure(FIRST)), TimesLess(10))
    yield Row("Rebuild after an edit", _TIME, rebuild, theirs(REBUILD))
    yield Row("Its push", _BYTES, Figure(PUSH), target=AtMost(0.2 * MB))
    yield Row("Its push", _BYTES, Figure(PUSH), theirs(PUSH))
    yield Row(
        "Build with `--cache-from`", _BYTES, cached, ("the app", Figure(WHOLE)), TimesLess(10)
    )
    for quantity in (_BYTES, _TIME):
        yield Row("Build with `--cache-from`", quantity, cached, theirs(FROM_CACHE))


def _machines():
    boot, goal = Figure("boot"), TimesLess(15)
    flag = ("`--cold`", Figure("boot", "smolpack --cold"))
    yield Row("Warm boot", _TIME, boot, flag, TimesLess(6), goal)
    plain = ("plain QEMU", Figure("boot", PLAIN_QEMU))
    yield Row("Warm boot", _TIME, boot, plain, TimesLess(18), TimesLess(25))
    lazy, download = Figure("lazy boot"), ("the download", Figure("lazy boot", "the download"))
    yield Row("Lazy boot at 50 Mbit/s", _TIME, lazy, download, TimesLess(3), TimesLess(10))
    hinted, local = Figure(HINTED_BOOT), (LOCAL, Figure(HINTED_BOOT, LOCAL))
    yield Row("Lazy boot at 100 Mbit/s, 60 ms away", _TIME, hinted, local, Within(1.6), Within(1.2))
    yield Row("The same with no read hint", _TIME, Figure(HINTED_BOOT, UNHINTED), local)

    cold = ("a cold boot", Figure("cold boot", FROM_PYTHON))
    for what, operation, *bounds in (
        ("`exec` from Python", "exec", TimesLess(40)),
        ("Start, `exec` and stop", "start, exec and stop", TimesLess(10), TimesLess(20)),
        ("8 forks, named", "named forks", Within(1)),
        ("8 forks, thrown away", "throwaway forks", Within(1)),
    ):
        yield Row(what, _TIME, Figure(operation, FROM_PYTHON), cold, *bounds)

    stopped = ("starting a stopped one", Figure("start and exec", FROM_PYTHON))
    wake = Figure("wake and exec", FROM_PYTHON)
    yield Row("Waking a suspended machine", _TIME, wake, stopped, Within(1))
    released = (RELEASE, Figure(RELEASE_BOOT, RELEASE))
    yield Row("Warm boot", _TIME, Figure(RELEASE_BOOT), released, Within(1.05), Within(1))
    yield Row(
        "What the kit adds to that release's", _BYTES, Figure(KIT_GROWTH), target=AtMost(2 * MB)
    )

    idle, unshared = Figure("an idle minute"), ("unshared", Figure("idle RAM", "unshared"))
    yield Row("20 idle machines: CPU time a minute", _TIME, idle, target=AtMost(6))
    yield Row("Their guests' RAM", _MEMORY, Figure("idle RAM"), unshared, Within(0.9))
    yield Row("With QEMU and supervisors", _MEMORY, idle)


def _commands():
    bare = (BARE_PYTHON, Figure(ADDED, BARE_PYTHON))
    for command in ("exec", "stop", "boot"):
        what = f"What the command adds to `{command}`"
        yield Row(what, _TIME, Figure(ADDED, command), bare, Within(4), Within(2))
    for step in ("start", "exec", "stop", ALL_THREE):
        what = f"{NESTED} {step}"
        bounds = (TimesLess(1.8), None) if step == ALL_THREE else (None, Within(1))
        yield Row(what, _TIME, Figure(what), ("smolvm", Figure(what, "smolvm")), *bounds)
    for work in STREAM_WORK:
        yield Row(work, _TIME, Figure(work), (RELEASE, Figure(work, RELEASE)), TimesLess(3))
        yield Row(work, _TIME, Figure(work), (NINE_P, Figure(work, NINE_P)), goal=Within(1))
    for work in (FIRST_TOUCH, HEAVY_USE):
        yield Row(work, _TIME, Figure(work), ("`--cold`", Figure(work, "smolpack --cold")))


def _checkpoints():
    sent = Figure("pushing a checkpoint", FROM_PYTHON, _BOTH)
    yield Row("Checkpoint of a 4 KiB edit: sent", _BYTES, sent, target=AtMost(256 << 10))
    wait = Figure("longest wait of writes", FROM_PYTHON)
    yield Row("Its hold on writes", _TIME, wait, target=AtMost(0.2))
    for verb in ("taking", "pushing"):
        large, small = (
            Figure(f"{verb} a checkpoint", FROM_PYTHON, (size,)) for size in (TENFOLD, USUAL)
        )
        yield Row(f"{verb.title()} it beside 5 GB", _TIME, large, ("500 MB", small), Within(1.5))

    pull = ("a pull", Figure("reading an archive", "a pull"))
    for what, tool, target in (
        ("`cat` from an archived workspace", "cat in the workspace", AtMost(3 * MB)),
        ("`cat` from its rootfs", "cat in the rootfs", AtMost(3 * MB)),
        ("`diff` across a small edit", "diff", None),
    ):
        yield Row(what, _BYTES, Figure("reading an archive", tool), pull, target)


def _archives():
    plain = ("a plain checkpoint", Figure(PLAIN_CHECKPOINT))
    for what, operation in (("`--if-changed`", IF_CHANGED), ("One-file `diff`", ONE_FILE_DIFF)):
        what += " beside 300,000 files"
        yield Row(what, _TIME, Figure(operation), plain, Within(3))
        yield Row(what, _TIME, Figure(operation), (RESTIC, Figure(operation, RESTIC)))
    for command in ("bundles", "gc", "ps", "check"):
        few, target = ("20", Figure(command, FEW)), Within(3) if command != "check" else None
        yield Row(f"`{command}` with 1,000 checkpoints", _TIME, Figure(command), few, target)
    for count in (10, 100):
        listing, target = Figure(f"{LISTING} {count}"), AtMost(3 * count + 5)
        yield Row(f"`history --since`, {count} of 400", "requests", listing, target=target)
    pull, link = Figure(DISTANT_PULL), ("the link's own", Figure(DISTANT_PULL, THE_LINK))
    yield Row("Pull of the newest, 60 ms away", _TIME, pull, link, Within(1.3))
    yield Row("Its requests", "requests", pull)
    step, restic = Figure(EACH_EXEC, FROM_PYTHON), (RESTIC, Figure(EACH_EXEC, RESTIC))
    yield Row("What `--each-exec` adds to a command", _TIME, step, restic, AtMost(0.2))
    yield Row("What it adds to the archive", _BYTES, step, restic, AtMost(64 << 10))


def _credentials():
    filtered = ("a filtered one", Figure(HTTPS_DOWNLOAD, FILTERED))
    injected, other = (Figure(HTTPS_DOWNLOAD, each) for each in (INJECTED, BESIDE_CREDENTIAL))
    yield Row("Download with a credential", _TIME, injected, filtered, Within(2))
    yield Row("Download from another host", _TIME, other, filtered, Within(1.05))
    plain, released = (Figure(HTTP_DOWNLOAD, each) for each in (BESIDE_CREDENTIAL, RELEASE))
    yield Row("The same without TLS", _TIME, plain, (RELEASE, released), Within(1.05))


def _volumes():
    for what, operation, peer, target, goal in (
        ("`git status` in a volume", GIT_STATUS, NINE_P, TimesLess(5), None),
        ("`git status` in a volume", GIT_STATUS, WORKSPACE, None, Within(1.5)),
        ("Reading its small files", SMALL_COLD, NINE_P, TimesLess(2), None),
        ("Reading them again", SMALL_AGAIN, NINE_P, TimesLess(2), None),
        ("Reading a large file in it", LARGE_READ, NINE_P, Within(2), Within(1)),
        ("Writing a large file in it", LARGE_WRITE, NINE_P, Within(2), Within(1)),
    ):
        yield Row(what, _TIME, Figure(operation), (peer, Figure(operation, peer)), target, goal)


def _remotes():
    for what, operation, tool in (
        ("`exec` over a kept ssh connection", "a plain exec", OVER_SSH),
        ("A command through E2B's SDK", LOGIN_SHELL, THROUGH_API),
    ):
        local = ("local", Figure(operation, FROM_PYTHON))
        yield Row(what, _TIME, Figure(operation, tool), local, Within(2))
    streams = Figure(STREAMS, THROUGH_API)
    yield Row(f"{STREAMS}: errors and leaks", "faults", streams, target=AtMost(0))
    yield Row("The API server's memory then", _MEMORY, streams)
    local = ("local", Figure("exec beside a cluster", FROM_PYTHON))
    yield Row("`exec` in a cluster", _TIME, Figure("exec beside a cluster", IN_CLUSTER), local)
    for operation in ("create and first start", "wake with no pod"):
        yield Row(f"There: {operation}", _TIME, Figure(operation, IN_CLUSTER))
    yield Row("There: an idle pod's processes", _MEMORY, Figure("a pod", IN_CLUSTER))
    yield Row("There: a new machine's volume", _BYTES, Figure("a pod", IN_CLUSTER))


ROWS = [
    *_bundles(),
    *_dockerfiles(),
    *_machines(),
    *_commands(),
    *_checkpoints(),
    *_archives(),
    *_credentials(),
    *_volumes(),
    *_remotes(),
]
