"""Booting a bundle, an image or a Smolfile."""

from contextlib import ExitStack
from typing import Unpack

from smolpack.api.bundle import BundleLike
from smolpack.api.machine import Machine
from smolpack.api.preparing import BootOptions, prepare
from smolpack.bundle.library import Library
from smolpack.machine.credentials import look_up
from smolpack.machine.start import start_machine
from smolpack.support.failures import translated_errors


@translated_errors()
def boot(
    bundle: BundleLike | None = None, *, cold: bool = False, **options: Unpack[BootOptions]
) -> Machine:
    """Starts a machine, and runs nothing in it but its `init` and `on_start` steps.

    With no bundle, builds `image` or the Smolfile first, if it has changed.
    """
    library = Library()
    with ExitStack() as on_failure:
        with library.in_use():
            chosen, admitted, setup = prepare(library, bundle, options)
            running = start_machine(admitted, setup, look_up(setup.grants), cold=cold)
            on_failure.enter_context(running)
        running.run_init()
        running.prepare_workload()
        on_failure.pop_all()
    return Machine(running, chosen)
