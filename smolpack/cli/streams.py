"""Connects this process's streams and signals to a command. Keep its imports few and quick."""

import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from smolpack.api.machine import Machine

    class Command(Protocol):
        def send_signal(self, number: int) -> None: ...

        def communicate(
            self, stdin: Callable[[int], bytes] | None, stdout: "Write", stderr: "Write"
        ) -> int: ...


_FORWARDED = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
# These signals ask us to exit, so the command is killed if it runs past `stop_timeout`.
_ENDING = (signal.SIGTERM, signal.SIGHUP)

Write = Callable[[bytes], object]
Events = queue.SimpleQueue[signal.Signals | int | BaseException]


def carry(
    command: "Command",
    machine: "Callable[[], Machine]",
    *,
    interactive: bool,
    writers: tuple[Write, Write] | None = None,
    on_resize: Callable[[], None] = lambda: None,
    terminal: AbstractContextManager[None] | None = None,
) -> int:
    """Return the command's exit code. The caller must kill a command that is still running.

    `terminal` is entered only while no signal can end this process.
    """
    # Handlers only queue their signal. Sending it from one could deadlock on the channel's lock.
    events: Events = queue.SimpleQueue()
    stdout, stderr = writers or (partial(_write, 1), partial(_write, 2))

    def communicate() -> None:
        try:
            events.put(command.communicate(_read_input if interactive else None, stdout, stderr))
        except BaseException as error:
            events.put(error)

    with ExitStack() as stack:
        for number in (*_FORWARDED, *_ENDING, signal.SIGWINCH):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(
                    number, lambda number, _: events.put(signal.Signals(number))
                )
                stack.callback(signal.signal, number, previous)
        if terminal:
            stack.enter_context(terminal)
        threading.Thread(target=communicate, daemon=True).start()
        return _supervise(command, machine, events, on_resize)


def _supervise(
    command: "Command",
    machine: "Callable[[], Machine]",
    events: Events,
    on_resize: Callable[[], None],
) -> int:
    deadline: float | None = None
    while True:
        try:
            event = events.get(
                timeout=None if deadline is None else max(deadline - time.monotonic(), 0)
            )
        except queue.Empty:
            return 128 + signal.SIGKILL
        if isinstance(event, BaseException):
            raise event
        if not isinstance(event, signal.Signals):
            return event
        if event == signal.SIGWINCH:
            on_resize()
            continue
        from smolpack.smolfile.syntax import parse_signal  # slow to import

        command.send_signal(
            machine().stop_signal if event == signal.SIGTERM else parse_signal(event.name)
        )
        if event in _ENDING and deadline is None:
            deadline = time.monotonic() + machine().stop_timeout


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
