"""What a command adds to the same call from Python, beside the start of a bare Python."""

import sys

import smolpack
from bench.machines import created, must_run
from bench.measurements import ADDED, BARE_PYTHON, USUAL, Measurement
from bench.running import SMOLPACK, run, seconds_of


def measure(bench):
    bench.usual.use_library()
    _boot(), _boot()  # these two save the guests
    with created("agent") as agent:
        agent.start()
        for _ in bench.rounds(15):
            bare = run(sys.executable, "-c", "pass")
            yield Measurement(ADDED, USUAL, BARE_PYTHON, bare.seconds)
            must_run(agent, "true")
            yield _added(seconds_of(must_run, agent, "true"), "exec", "agent", "--", "true")
            stopping = seconds_of(agent.stop)
            must_run(agent, "true")
            yield _added(stopping, "stop", "agent")
            yield _added(seconds_of(_boot), "boot", "app", "--", "true")
            agent.start()


def _added(from_python, *words):
    return Measurement(ADDED, USUAL, words[0], run(SMOLPACK, *words).seconds - from_python)


def _boot():
    with smolpack.boot("app", command=["true"]) as machine:
        must_run(machine, "true")
