"""The volume server's process: `python -m smolpack.volumes.main`, with its orders on stdin.

It is not a thread, because closing a file ends every fcntl lock that the process has on it, and the
program that uses smolpack may hold some. A busy program would also starve a thread.
"""

import mmap
import os
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from smolpack.errors import GuestError
from smolpack.guest.channel import wait_readable
from smolpack.limits import KIB, MAX_VOLUME_DESCRIPTORS
from smolpack.support import documents
from smolpack.support.processes import allow_open_files
from smolpack.volumes import state, system
from smolpack.volumes.control import Answer, Order, Start
from smolpack.volumes.nodes import Export, Node
from smolpack.volumes.protocol import WINDOW_SIZE, Task
from smolpack.volumes.server import Server
from smolpack.volumes.watch import Inotify, TreeWatcher

_OWN_DESCRIPTORS = 64
_LOCK_RETRY = 0.005
_SHORTEST_SCAN_GAP, _SCAN_GAP_FACTOR = 0.5, 20  # scanning takes a twentieth of a core at most
_EVENT_WAIT = 1.0  # a command waits this long for the events of earlier changes


class Control:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._buffer = connection, bytearray()
        self.descriptor = connection.fileno()

    def receive(self) -> bytes:
        """Return the next line. Raise EOFError when the machine has gone."""
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            if not (data := self._socket.recv(256 * KIB)):
                raise EOFError
            self._buffer += data
        line, self._buffer = self._buffer[:end], self._buffer[end + 1 :]
        return bytes(line)

    @property
    def has_more(self) -> bool:
        return bool(self._buffer)

    def answer(self, answer: Answer) -> None:
        self._socket.sendall(documents.dump(answer) + b"\n")


class Loop:
    def __init__(self, control: Control, start: Start) -> None:
        self._control, self._port = control, socket.socket(fileno=start.port)
        self._inotify = self._tree_watcher = None
        with suppress(OSError):
            self._inotify = Inotify()
        # A single file is polled, since its folder may be a whole home.
        self._paths = {each.key: each.path for each in start.shares if not each.is_file}
        if self._paths and not system.IS_LINUX:
            self._tree_watcher = TreeWatcher(list(self._paths.values()))
        self._next_scan = self._next_retry = 0.0
        self._postponed: list[Order] = []  # until the guest has been saved
        self._refreshes: list[tuple[int, float, Callable[[], None]]] = []
        begin: Order = documents.load(control.receive(), Order)
        saved = None if begin.state is None else state.Saved(begin.state)
        window = memoryview(mmap.mmap(start.window, WINDOW_SIZE))
        exports = _exports(start, saved)
        server = self._server = Server(exports, self._port.sendall, window, self._inotify)
        server.tree.spare_descriptors = (
            allow_open_files(MAX_VOLUME_DESCRIPTORS + _OWN_DESCRIPTORS) - _OWN_DESCRIPTORS
        )
        if saved:
            saved.restore(server, is_original=begin.is_original)
        server.outbox.then(partial(control.answer, Answer(begin.number)))

    def run(self) -> None:
        server, buffer = self._server, memoryview(bytearray(256 * KIB))
        own = [self._port.fileno(), self._control.descriptor]
        watchers = [each.descriptor for each in (self._inotify, self._tree_watcher) if each]
        while True:
            server.flush()
            if self._answer_refreshes() or self._control.has_more:
                timeout: float | None = 0
            else:
                timeout = self._timeout()
            # While the guest is being saved, news from the host waits.
            is_pausing = server.outbox.is_pausing
            ready = wait_readable(own if is_pausing else own + watchers, timeout)
            size = self._port.recv_into(buffer) if own[0] in ready else None
            if size == 0:
                return
            if not is_pausing:  # after reading, so that no request overtakes an earlier change
                self._look_for_changes()
            if size:
                server.feed(buffer[:size])
            if server.locks.waiting and not is_pausing and time.monotonic() >= self._next_retry:
                server.locks.retry()
                self._next_retry = time.monotonic() + _LOCK_RETRY * (
                    1 + len(server.locks.waiting) // 50
                )
            if own[1] in ready or self._control.has_more:
                self._obey(documents.load(self._control.receive(), Order))

    def _timeout(self) -> float | None:
        server, deadlines = self._server, [deadline for _, deadline, _ in self._refreshes]
        if not server.outbox.is_pausing:
            if server.locks.waiting:
                deadlines.append(self._next_retry)
            if self._polled():
                deadlines.append(self._next_scan)
        return max(min(deadlines) - time.monotonic(), 0) if deadlines else None

    def _look_for_changes(self) -> None:
        changes = self._server.changes
        changes.catch_up()
        if self._tree_watcher:
            changes.scan({each for path in self._tree_watcher.read() for each in self._known(path)})
        if self._polled() and (began := time.monotonic()) >= self._next_scan:
            changes.scan(self._polled())
            gap = _SCAN_GAP_FACTOR * (time.monotonic() - began)
            self._next_scan = time.monotonic() + max(gap, _SHORTEST_SCAN_GAP)

    def _polled(self) -> Collection[Node]:
        """Return the folders whose changes nothing reports."""
        if self._tree_watcher and not self._tree_watcher.has_failed:
            return [each.folder for each in self._server.tree.volumes if each.export.file]
        return self._server.changes.unwatched

    def _known(self, path: str) -> list[Node]:
        """Return the folders that the guest knows at this host path."""
        folders = []
        for volume in self._server.tree.volumes:
            top = self._paths.get(volume.export.key)
            if top and f"{path}/".startswith(f"{top.rstrip('/')}/"):
                node: Node | None = volume.folder
                for name in filter(None, os.fsencode(path[len(top) :]).split(b"/")):
                    node = node.children.get(name) if node else None
                folders += [node] if node and node.is_folder else []
        return folders

    def _obey(self, order: Order) -> None:
        server, outbox = self._server, self._server.outbox
        answer = partial(self._control.answer, Answer(order.number))
        if outbox.is_pausing and order.kind != "resume":
            self._postponed.append(order)
        elif order.kind == "refresh":
            server.set_user(order.user)
            server.changes.catch_up()
            server.changes.scan(server.changes.unwatched)
            waiter = server.events.newest, time.monotonic() + _EVENT_WAIT, answer
            outbox.then(partial(self._refreshes.append, waiter))
        elif order.kind == "flush":
            server.set_user(order.user)
            outbox.do(Task.FLUSH)
            outbox.then(partial(outbox.then, answer))  # closing a locked file queues more tasks
        elif order.kind == "pause":
            outbox.do(Task.FLUSH)  # the guest has just queued its dirty pages
            outbox.then(self._end_lock_waits)
            outbox.pause(lambda: self._control.answer(Answer(order.number, state.save(server))))
        else:
            outbox.resume()
            answer()
            postponed, self._postponed = self._postponed, []
            for each in postponed:
                self._obey(each)

    def _end_lock_waits(self) -> None:
        """Freezing has signalled every process, so each of these will ask again."""
        for unique in list(self._server.locks.waiting):
            self._server.locks.end_wait(unique)

    def _answer_refreshes(self) -> bool:
        """Let commands start. One that ran during a replay could find its program busy."""
        due = [
            each
            for each in self._refreshes
            if self._server.events.has_raised(each[0]) or time.monotonic() >= each[1]
        ]
        for each in due:
            self._refreshes.remove(each)
            each[2]()
        return bool(due)


def _exports(start: Start, saved: state.Saved | None) -> list[Export]:
    granted = {
        (each.key, each.is_file): Export(
            each.key,
            each.folder,
            os.fsencode(os.path.basename(each.path)) if each.is_file else None,
            each.read_only,
            each.uid,
            each.gid,
        )
        for each in start.shares
    }
    return [
        granted.get((key, is_file)) or Export(key, None, b"-" if is_file else None)
        for key, is_file in (saved.keys if saved else granted)
    ]


def main() -> int:
    os.umask(0)  # the guest has applied its own
    control = Control(socket.socket(fileno=0))
    try:
        Loop(control, documents.load(control.receive(), Start)).run()
    except (EOFError, ConnectionError):
        pass
    except GuestError as error:
        control.answer(Answer(0, error=error.message))
        return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
