"""Named machines, from Python, beside a cold boot of the same bundle from Python."""

import statistics
import time
from contextlib import ExitStack

import psutil

import smolpack
from bench.harness import MB, Row
from tests.downloads import DEBIAN

_IDLE_MACHINES = 20
_SETTLE, _WATCH = 40, 60  # seconds; the first lets each guest write back what its start dirtied


def median_seconds(job, count):
    def timed():
        started = time.monotonic()
        job()
        return time.monotonic() - started

    return statistics.median(timed() for _ in range(count))


def run_true(machine, **options):
    if machine.exec(["true"], **options).exit_code:
        raise SystemExit("`true` failed")


def cold_boot():
    with smolpack.boot("debian", cold=True) as machine:
        run_true(machine)


def create(stack, name, **options):
    machine = smolpack.Machine.create("debian", name=name, **options)
    stack.callback(machine.delete, force=True, checkpoints=True)
    return machine


def measure(bench):
    bench.fresh_library()
    smolpack.build(image=DEBIAN, name="debian")
    with ExitStack() as stack:
        machine = create(stack, "agent")
        run_true(machine, stop_after=True)  # saves the guest
        cold = median_seconds(cold_boot, 5)
        cycle = median_seconds(lambda: run_true(machine, stop_after=True), 15)
        machine.start()
        call = median_seconds(lambda: run_true(machine), 100)
    yield _beside_cold("`exec` in a running machine", call, cold, 40, "40x")
    yield _beside_cold("Start, `exec` and stop", cycle, cold, 4, "4x; goal 15x")
    yield from _idle()


def _beside_cold(what, seconds, cold, least, target):
    ours, peer = f"{seconds * 1000:.0f} ms", f"cold boot: {cold * 1000:.0f} ms"
    return Row(what, ours, peer, f"{cold / seconds:.1f}x quicker", target, cold / seconds >= least)


def _idle():
    with ExitStack() as stack:
        processes = []
        for number in range(_IDLE_MACHINES):
            machine = create(stack, f"idle{number}", idle_timeout="10m")
            run_true(machine)
            supervisor = psutil.Process(machine.info().pid)
            processes += [supervisor, *supervisor.children()]
        time.sleep(_SETTLE)
        before = _cpu_seconds(processes)
        time.sleep(_WATCH)
        cores = (_cpu_seconds(processes) - before) / _WATCH
        # The mappings of the saved guest's RAM: what each has touched, and its share of that.
        ram = [
            each for one in processes for each in one.memory_maps() if each.path.endswith("/ram")
        ]
        apart, shared = (sum(getattr(each, kind) for each in ram) / MB for kind in ("rss", "pss"))
        whole = sum(each.memory_full_info().pss for each in processes) / MB
    what = f"{_IDLE_MACHINES} idle machines"
    yield Row(f"{what}: CPU", f"{cores:.3f} cores", "", "", "0.1 cores", cores < 0.1)
    yield Row(
        f"{what}: guests' RAM",
        f"{shared:.0f} MB; {whole:.0f} MB with QEMU and supervisors",
        f"unshared: {apart:.0f} MB",
        f"{apart / shared:.1f}x less",
        "shared",
        shared < 0.9 * apart,
    )


def _cpu_seconds(processes):
    return sum(each.cpu_times().user + each.cpu_times().system for each in processes)
