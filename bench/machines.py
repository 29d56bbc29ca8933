"""Commands in a named machine, and forks of one, beside cold boots of the same bundle."""

import time
from contextlib import ExitStack, contextmanager

import smolpack
from bench.measurements import FROM_PYTHON, PLAIN_QEMU, USUAL, Measurement
from bench.running import SMOLPACK, peak_with_machines, run, seconds_of

_FORKS = [f"fork{number}" for number in range(8)]


@contextmanager
def created(name, **options):
    machine = smolpack.Machine.create("app", name=name, **options)
    try:
        yield machine
    finally:
        machine.delete(force=True, checkpoints=True)


def must_run(machine, *command, **options):
    if (result := machine.exec(command, **options)).exit_code:
        raise RuntimeError(f"{command[0]} failed in {machine}: {result.stderr}")


def measure(bench):
    qemu = bench.plain_qemu
    for image in bench.images:
        size, rootfs = image.size, image.rootfs
        image.use_library()
        with created("agent") as agent, created("source") as source:
            must_run(agent, "true", stop_after=True)  # saves the guest
            must_run(source, "sh", "-c", "sleep 9999 &")
            for turn in bench.rounds(5, 1, size):
                yield from _commands(bench, size, agent)
                if turn < 3:
                    yield from _forks(size, source)
                    plain = qemu.run_true(rootfs)
                    yield plain.measurement("exec", size, PLAIN_QEMU)
                    yield plain.measurement("fork", size, PLAIN_QEMU)
                if size == USUAL:
                    yield Measurement("cold boot", size, FROM_PYTHON, seconds_of(_cold_boot))
            yield from _memory(size, agent)


def _cold_boot():
    with smolpack.boot("app", cold=True) as machine:
        must_run(machine, "true")


def _commands(bench, size, machine):
    for _ in bench.rounds(3):
        seconds = seconds_of(must_run, machine, "true", stop_after=True)
        yield Measurement("start, exec and stop", size, FROM_PYTHON, seconds)
    machine.start()
    must_run(machine, "true")
    for _ in bench.rounds(3):
        command = run(SMOLPACK, "exec", machine.name, "--", "true")
        yield Measurement("exec", size, "smolpack", command.seconds)
    for _ in bench.rounds(20):
        yield Measurement("exec", size, FROM_PYTHON, seconds_of(must_run, machine, "true"))
    machine.stop()


def _forks(size, source):
    with _forks_removed():
        yield Measurement(
            "fork", size, "smolpack", run(SMOLPACK, "fork", "source", *_FORKS).seconds
        )
        _check_processes(map(smolpack.Machine.get, _FORKS))
    if size != USUAL:
        return
    for operation, which in (("named forks", _FORKS), ("throwaway forks", len(_FORKS))):
        with _forks_removed(), ExitStack() as stack:
            started = time.perf_counter()
            forks = source.fork(which)
            seconds = time.perf_counter() - started
            _check_processes([fork if fork.name else stack.enter_context(fork) for fork in forks])
        yield Measurement(operation, size, FROM_PYTHON, seconds)


def _memory(size, agent):
    agent.start()
    peak = peak_with_machines(SMOLPACK, "exec", "agent", "--", "true", machines=["agent"])
    yield Measurement("exec", size, "smolpack", peak_memory=peak)
    with _forks_removed():
        command = (SMOLPACK, "fork", "source", *_FORKS)
        peak = peak_with_machines(*command, machines=_FORKS, proportional=True)
    yield Measurement("fork", size, "smolpack", peak_memory=peak)


def _check_processes(forks):
    for fork in forks:
        if not fork.resumed:
            raise RuntimeError("a fork has lost its processes")
        must_run(fork, "pidof", "sleep")


@contextmanager
def _forks_removed():
    try:
        yield
    finally:
        for each in smolpack.machines():
            if each.name in _FORKS:
                smolpack.Machine.get(each.name).delete(force=True)
