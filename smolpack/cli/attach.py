"""Connects this process's streams, terminal and signals to a command in the guest."""

import os
import queue
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from smolpack.api.commands import Capture, Result, spawn_workload
from smolpack.cli.output import print_error
from smolpack.guest.process import KILL, Process
from smolpack.smolfile.syntax import parse_signal
from smolpack.support.text import format_duration

if TYPE_CHECKING:
    from smolpack.api.machine import Machine

_FORWARDED = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# These signals ask us to exit, so the command is killed if it runs past `stop_timeout`.
_ENDING = (signal.SIGTERM, signal.SIGHUP)

Events = queue.SimpleQueue[signal.Signals | int | BaseException]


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
    writers = (kept.stdout, kept.stderr) if capture else (partial(_write, 1), partial(_write, 2))
    # Handlers only queue their signal. Sending it from one could deadlock on the channel's lock.
    events: Events = queue.SimpleQueue()
    with ExitStack() as stack:
        for number in (*_FORWARDED, *_ENDING, signal.SIGWINCH):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(
                    number, lambda number, _: events.put(signal.Signals(number))
                )
                stack.callback(signal.signal, number, previous)
        stack.enter_context(process)
        if tty and interactive and os.isatty(0):
            stack.enter_context(_raw_terminal())

        def carry() -> None:
            try:
                stdin = _read_input if interactive else None
                events.put(process.communicate(stdin, *writers))
            except BaseException as error:
                events.put(error)

        threading.Thread(target=carry, daemon=True).start()
        result = kept.result(_supervise(machine, process, events, tty))
    if result.timed_out:
        with suppress(OSError):  # the exit code still says it, even if stderr is closed
            print_error(f"the command timed out after {format_duration(how['timeout'])}", None, "")
    return result


def _supervise(machine: "Machine", process: Process, events: Events, tty: bool) -> int:
    deadline: float | None = None
    while True:
        try:
            event = events.get(
                timeout=None if deadline is None else max(deadline - time.monotonic(), 0)
            )
        except queue.Empty:
            return 128 + KILL
        if isinstance(event, BaseException):
            raise event
        if not isinstance(event, signal.Signals):
            return event
        if event == signal.SIGWINCH:
            if tty:
                process.resize(*_terminal_size())
            continue
        process.send_signal(
            machine.stop_signal if event == signal.SIGTERM else parse_signal(event.name)
        )
        if event in _ENDING and deadline is None:
            deadline = time.monotonic() + machine.stop_timeout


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


# Another process that shares these streams may have made them non-blocking, as Node does.


def _read_input(size: int) -> bytes:
    while True:
        try:
            return os.read(0, size)
        except BlockingIOError:
            select.select([0], [], [])


def _write(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
