"""Prepares a machine for its workload, by running the `init` and `on_start` steps."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from smolpack.errors import StepError
from smolpack.guest.lifecycle import WORKSPACE
from smolpack.guest.process import SHELL, Call
from smolpack.guest.seeds import keep_run_folders
from smolpack.guest.steps import adopt, perform
from smolpack.limits import CONSOLE_TAIL
from smolpack.machine.running import RunningMachine
from smolpack.machine.volumes import note_unwritable, on_own_disk, users_folders
from smolpack.support import report
from smolpack.support.streams import Tail
from smolpack.support.text import printable


def initialise(
    machine: RunningMachine,
    done: Sequence[str] = (),
    on_done: Callable[[tuple[str, ...]], None] = lambda _: None,
) -> None:
    """Run the `init` steps that follow `done`, and pass the new list to `on_done` after each."""
    steps = machine.settings.init
    for count in range(1, len(steps) + 1):
        if steps[:count] != tuple(done[:count]):
            run_step(machine, "init", steps, count)
            keep_run_folders(machine.channel)
            on_done(steps[:count])
            if machine.trust:
                machine.trust.refresh(machine.settings.variables)


def prepare_workload(machine: RunningMachine) -> None:
    """Give the machine's user its folders, and run the `on_start` steps.

    Call this after `init`, which may create the user. A machine that was restored from saved memory
    needs neither.
    """
    machine.is_initialised = True
    if machine.restored:
        return
    settings = machine.settings
    if settings.user and (account := machine.account(settings.user)).uid:
        folders = map(on_own_disk, [WORKSPACE, *users_folders(machine)])
        perform(machine.channel, [adopt(each, account.uid, account.gid) for each in folders])
        if any(each.staged for each in machine.setup.grants.volumes):
            from smolpack.machine.sync.staging import adopt_copies  # few machines need it

            adopt_copies(machine)
        note_unwritable(machine.volumes_over_9p, account)
    for number in range(1, len(settings.on_start) + 1):
        run_step(machine, "on_start", settings.on_start, number)


def run_step(machine: RunningMachine, key: str, steps: Sequence[str], number: int) -> None:
    step = steps[number - 1]
    report.step(f"{key} {number}/{len(steps)}: {step}")
    code, output = run_shown(machine, Call((SHELL, "-c", step), user="0"))
    if code:
        raise StepError(
            f"{key} step {number} failed with exit code {code}: {printable(step)}", output=output
        )


def run_shown(machine: RunningMachine, call: Call) -> tuple[int, str]:
    """Run a step, and report its output. Return its exit code and the end of the output."""
    tail = Tail(CONSOLE_TAIL)
    if machine.trust:
        machine.trust.refresh({**machine.settings.variables, **call.env})
        call = replace(call, env={**call.env, **machine.trust.variables})

    def show(data: bytes) -> None:
        tail.write(data)
        report.current().output(data)

    return machine.run_logged(machine.spawn(call), show), printable(tail.last_lines(40))
