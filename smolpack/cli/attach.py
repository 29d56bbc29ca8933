"""Runs a command in the guest, attached to this process's streams and terminal."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from smolpack.api.commands import Capture, Result, spawn_workload
from smolpack.cli.output import print_error
from smolpack.cli.streams import carry
from smolpack.support.text import format_duration

if TYPE_CHECKING:
    from smolpack.api.machine import Machine


def attach(
    machine: "Machine",
    command: list[str],
    how: dict[str, Any],
    *,
    interactive: bool,
    tty: bool,
    capture: bool = False,
    is_workload: bool = False,
) -> Result:
    """Run a command in the guest, attached to this process's standard streams.

    `how` holds extra keyword arguments for `spawn`. With `capture`, the output goes into the result
    instead of being printed.
    """
    called = time.monotonic()
    spawn = partial(spawn_workload, machine) if is_workload else machine.spawn
    process = spawn(command, terminal=_terminal_size() if tty else None, **how)
    kept = Capture(process, called)
    with process:
        code = carry(
            process,
            lambda: machine,
            interactive=interactive,
            writers=(kept.stdout, kept.stderr) if capture else None,
            on_resize=lambda: process.resize(*_terminal_size()) if tty else None,
            terminal=_raw_terminal() if tty and interactive and os.isatty(0) else None,
        )
    result = kept.result(code)
    if result.timed_out:
        with suppress(OSError):  # the exit code still says it, even if stderr is closed
            print_error(f"the command timed out after {format_duration(how['timeout'])}", None, "")
    return result


def _terminal_size() -> tuple[int, int]:
    for descriptor in (1, 0, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return rows, columns
    return 24, 80


@contextmanager
def _raw_terminal() -> Iterator[None]:
    import termios
    import tty

    saved = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)  # keeps what was typed during the boot
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may be gone
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
