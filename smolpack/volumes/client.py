"""Starts a machine's volume server, and gives it orders."""

import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from smolpack.errors import LaunchError, UsageError
from smolpack.support import documents
from smolpack.support.files import open_without_symlinks
from smolpack.support.processes import NO_SIGNAL, bare_environment, hang_up, wide_pair
from smolpack.volumes.control import Answer, Order, Share, Start
from smolpack.volumes.protocol import WINDOW_SIZE


class VolumeServer:
    """The server's process. QEMU needs `port` and `window`."""

    def __init__(self, shares: Sequence[Share], window: Path) -> None:
        self.window = window
        self.on_failure: Callable[[str], None] = lambda _: None
        self._numbers = itertools.count(1)
        self._sending, self._changed = threading.Lock(), threading.Condition()
        self._answers: dict[int, Answer] = {}
        self._failure: str | None = None
        with ExitStack() as stack, ExitStack() as handed_over:
            self.port, port = wide_pair()
            self._socket, control = socket.socketpair()
            for ours, theirs in ((self.port, port), (self._socket, control)):
                stack.enter_context(ours)
                handed_over.enter_context(theirs)
            file = handed_over.enter_context(window.open("x+b"))
            file.truncate(WINDOW_SIZE)
            opened = [_open_share(each, handed_over) for each in shares]
            self._process = subprocess.Popen(
                # Use -P, because a guest may be able to write to the current folder.
                [sys.executable, "-P", "-m", "smolpack.volumes.main"],
                stdin=control.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[port.fileno(), file.fileno(), *(each.folder for each in opened)],
                cwd="/",
                env=bare_environment("PYTHON", "LANG", "LC_"),
                process_group=0,  # Ctrl-C must leave it running while the guest shuts down
            )
            stack.callback(self._end)
            self._listener = threading.Thread(target=self._listen, daemon=True)
            self._listener.start()
            self._send(Start(opened, port.fileno(), file.fileno()))
            self.close = stack.pop_all().close

    def ask(self, order: Order, timeout: float) -> bytes:
        """Give an order, and wait until it has been carried out."""
        with self._changed:
            number = next(self._numbers)
        self._send(replace(order, number=number))
        with self._changed:
            self._changed.wait_for(lambda: number in self._answers or self._failure, timeout)
            if answer := self._answers.pop(number, None):
                return answer.state
        raise LaunchError(self._failure or f"the volumes gave no answer for {timeout:.0f} s")

    def _send(self, message: Start | Order) -> None:
        with self._sending, suppress(OSError):  # the listener reports why
            self._socket.sendall(documents.dump(message) + b"\n", NO_SIGNAL)

    def _listen(self) -> None:
        error = None
        with suppress(OSError, ValueError), self._socket.makefile("rb") as lines:
            for line in lines:
                answer: Answer = documents.load(line, Answer)
                error = answer.error
                with self._changed:
                    self._answers[answer.number] = answer
                    self._changed.notify_all()
        status = self._process.wait()
        with self._changed:
            self._failure = error or f"the volume server ended with status {status}"
            self._changed.notify_all()
        if status:  # otherwise QEMU has gone, and has the better explanation
            self.on_failure(self._failure)

    def _end(self) -> None:
        self._process.kill()
        hang_up(self._socket)
        self._listener.join()


def _open_share(share: Share, stack: ExitStack) -> Share:
    """Open a share's folder, or that of its file."""
    is_file = os.path.isfile(share.path)
    try:
        folder = open_without_symlinks(os.path.dirname(share.path) if is_file else share.path)
    except OSError as error:
        raise UsageError(f"cannot open the volume {share.path}: {error.strerror}") from None
    stack.callback(os.close, folder)
    return replace(share, folder=folder, is_file=is_file)
