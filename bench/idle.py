"""What twenty idle machines cost."""

import time
from contextlib import ExitStack

from bench.machines import created, must_run
from bench.measurements import USUAL, Measurement
from bench.running import processes_of

_SETTLE, _WATCH = 40, 30  # seconds; the first lets each guest write back what its start dirtied


def measure(bench):
    bench.usual.use_library()
    names = [f"idle{number}" for number in range(bench.amount(20))]
    with ExitStack() as stack:
        for name in names:
            must_run(stack.enter_context(created(name, idle_timeout="10m")), "true")
        processes = list(processes_of(names))
        time.sleep(bench.amount(_SETTLE))
        before = _cpu_seconds(processes)
        time.sleep(bench.amount(_WATCH))
        cores = (_cpu_seconds(processes) - before) / bench.amount(_WATCH)
        # The mappings of the saved guest's RAM: what each has touched, and its share of that.
        ram = [
            each for one in processes for each in one.memory_maps() if each.path.endswith("/ram")
        ]
        whole = sum(each.memory_full_info().pss for each in processes)
    yield Measurement("an idle minute", USUAL, "smolpack", 60 * cores, peak_memory=whole)
    yield Measurement("idle RAM", USUAL, "smolpack", peak_memory=sum(each.pss for each in ram))
    yield Measurement("idle RAM", USUAL, "unshared", peak_memory=sum(each.rss for each in ram))


def _cpu_seconds(processes):
    return sum(each.cpu_times().user + each.cpu_times().system for each in processes)
