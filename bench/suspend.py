"""Waking a suspended machine, beside starting a stopped one. Each runs `true` once it is up."""

from bench.machines import created, must_run
from bench.measurements import FROM_PYTHON, USUAL, Measurement
from bench.running import seconds_of


def measure(bench):
    bench.usual.use_library()
    with created("stopped") as stopped, created("suspended") as suspended:
        must_run(stopped, "true", stop_after=True)  # saves the guest
        must_run(suspended, "sh", "-c", "sleep 9999 &")
        for _ in bench.rounds(15):
            yield Measurement("suspend", USUAL, FROM_PYTHON, seconds_of(suspended.suspend))
            seconds = seconds_of(must_run, stopped, "true")
            yield Measurement("start and exec", USUAL, FROM_PYTHON, seconds)
            stopped.stop()
            seconds = seconds_of(must_run, suspended, "true")
            yield Measurement("wake and exec", USUAL, FROM_PYTHON, seconds)
            must_run(suspended, "pidof", "sleep")
