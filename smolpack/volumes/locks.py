"""Takes the guest's locks on the host, where they exclude the host's programs and other machines.

A lock is also where the two sides meet. The guest gets it only after hearing of every earlier
change, and loses an exclusive one only after writing its mapped pages.
"""

import errno
import fcntl
import os
import stat
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from smolpack.errors import GuestError
from smolpack.limits import MAX_LOCK_WAITERS, MAX_VOLUME_DESCRIPTORS
from smolpack.volumes import protocol, system
from smolpack.volumes.changes import Changes
from smolpack.volumes.files import Files, Handle
from smolpack.volumes.nodes import Identity, Node
from smolpack.volumes.outbox import Callback, Outbox
from smolpack.volumes.protocol import Op, Request, Task, failure
from smolpack.volumes.system import LAST_OFFSET, UNLOCK, WRITE_LOCK, Range
from smolpack.volumes.tree import Tree

_LAYOUT = "<QQQQIII"
_MAX_QUEUED = 8 * MAX_VOLUME_DESCRIPTORS  # far beyond what a kernel sends during one flush
_MAX_RANGES = 256  # that a suspend keeps, for one owner in one file; each new lock scans them
_WHOLE_FILE = Range(WRITE_LOCK, 0, LAST_OFFSET)
_FLOCK_OPERATIONS = (fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN)


class Holder:
    """One owner of fcntl locks on a file. It has its own descriptor, whose locks are its own."""

    def __init__(self, descriptor: int, handle: Handle) -> None:
        self.descriptor, self.handle = descriptor, handle
        self.pid = 0
        self.may_write = False  # it has had a write lock since it last unlocked the whole file
        # No system call lists an owner's locks. This is None if there have been too many.
        self.ranges: list[Range] | None = []

    def set_lock(self, wanted: Range) -> None:
        system.set_lock(self.descriptor, wanted)
        if self.ranges is not None:
            ranges = with_range(self.ranges, wanted)
            self.ranges = ranges if len(ranges) <= _MAX_RANGES else None


def with_range(ranges: Iterable[Range], new: Range) -> list[Range]:
    """Return an owner's locks after it has locked or unlocked a range."""
    parts = [] if new.kind == UNLOCK else [new]
    for kind, start, last in ranges:
        if start < new.start:
            parts.append(Range(kind, start, min(last, new.start - 1)))
        if last > new.last:
            parts.append(Range(kind, max(start, new.last + 1), last))
    return parts


class HeldLock(NamedTuple):
    """One lock of the guest's, as a suspended machine saves it."""

    handle: Handle
    owner: int | None  # None for a flock
    pid: int
    range: Range


class Locks:
    def __init__(self, tree: Tree, outbox: Outbox, changes: Changes, files: Files) -> None:
        self._tree, self._outbox, self._changes, self._files = tree, outbox, changes, files
        self._holders: dict[tuple[Node, Identity], dict[int, Holder]] = {}
        self._flocks: dict[Handle, int] = {}
        self.waiting: dict[int, Request] = {}
        self._releases = 0  # that wait for the guest's pages; later requests queue behind them

    def locked_nodes(self) -> set[Node]:
        """Return the nodes on which the guest may have a lock. A holder can outlast its locks."""
        handles = (each.handle for holders in self._holders.values() for each in holders.values())
        locked = (each for each in handles if system.conflicting_lock(each.descriptor, _WHOLE_FILE))
        return {each.node for each in (*locked, *self._flocks)}

    def held(self) -> dict[Node, list[HeldLock]]:
        """Return the guest's locks, for each node on which all of them are known."""
        locks: dict[Node, list[HeldLock]] = defaultdict(list)
        unknown = set()
        for handle, kind in self._flocks.items():
            locks[handle.node].append(HeldLock(handle, None, 0, _WHOLE_FILE._replace(kind=kind)))
        for (node, _), holders in self._holders.items():
            for owner, holder in holders.items():
                if holder.ranges is None:
                    unknown.add(node)
                for each in holder.ranges or ():
                    locks[node].append(HeldLock(holder.handle, owner, holder.pid, each))
        return {node: each for node, each in locks.items() if node not in unknown}

    def take(self, lock: HeldLock) -> None:
        """Take a lock without waiting, or raise OSError."""
        handle, owner, pid, wanted = lock
        if owner is None:
            self._flocks.pop(handle, None)  # a failed conversion loses the old lock
            fcntl.flock(handle.descriptor, _FLOCK_OPERATIONS[wanted.kind] | fcntl.LOCK_NB)
            self._flocks[handle] = wanted.kind
        else:
            holder = self._holder(handle, owner)
            holder.set_lock(wanted)
            holder.handle, holder.pid = handle, pid
            holder.may_write |= wanted.kind == WRITE_LOCK

    def test(self, request: Request) -> None:
        request = _trimmed(request)
        self._parse(request)  # a malformed one must fail now, while its caller handles that
        self._in_turn(partial(self._answer, request, self._test))

    def change(self, request: Request) -> None:
        request = _trimmed(request)
        handle, owner, wanted, _, is_flock = self._parse(request)
        if wanted.kind != UNLOCK:
            if len(self.waiting) >= MAX_LOCK_WAITERS:
                raise failure(errno.ENOLCK)
            self.waiting[request.unique] = request
        holder = self._holders_of(handle).get(owner)
        is_writer = (
            self._flocks.get(handle) == WRITE_LOCK if is_flock else holder and holder.may_write
        )
        action = self._unlock if wanted.kind == UNLOCK else self._lock
        gives_up = bool(is_writer) and wanted.kind != WRITE_LOCK
        self._in_turn(partial(self._answer, request, action), after_writing=gives_up)

    def interrupt(self, request: Request) -> None:
        self.end_wait(request.fields("<Q")[0])

    def end_wait(self, unique: int) -> None:
        """End a wait for a lock. The guest's kernel asks again once the process runs on."""
        if (waiter := self.waiting.get(unique)) and waiter.opcode == Op.SETLKW:
            del self.waiting[unique]
            self._outbox.send(protocol.error_reply(waiter, errno.EINTR))

    def retry(self) -> None:
        """Try the waiting locks again. Waiting in the host's kernel could not be interrupted."""
        if not self._releases:
            for request in list(self.waiting.values()):
                self._answer(request, self._lock)

    def close_descriptor(self, request: Request) -> None:
        """As POSIX says, closing any descriptor of a file ends the process's locks on it."""
        number, owner = request.fields("<Q8xQ")
        if self._holders or self._releases:
            handle = self._files.handle(number)
            holder = self._holders_of(handle).get(owner)
            drop = partial(self._drop, handle, [owner])
            self._in_turn(drop, after_writing=holder is not None and holder.may_write)

    def close_file(self, request: Request) -> None:
        if handle := self._files.handles.pop(request.fields("<Q")[0], None):
            holders = self._holders_of(handle).values()
            is_writer = any(each.may_write for each in holders if each.handle is handle)
            is_writer |= self._flocks.get(handle) == WRITE_LOCK
            self._in_turn(partial(self.close, handle), after_writing=is_writer)

    def _in_turn(self, action: Callback, *, after_writing: bool = False) -> None:
        # Only a file that is open for reading and writing can have dirty mapped pages.
        if after_writing and any(each.access == os.O_RDWR for each in self._files.handles.values()):
            self._outbox.do(Task.WRITE_PAGES)
            self._outbox.do(Task.FLUSH)
        elif not self._releases:
            action()
            return

        def act() -> None:
            self._releases -= 1
            action()

        if self._releases >= _MAX_QUEUED:
            raise GuestError("the guest has stopped writing the pages of its volumes")
        self._releases += 1
        self._outbox.then(act)

    def _answer(self, request: Request, action: Callable[[Request], None]) -> None:
        try:
            action(request)
        except OSError as error:
            self.waiting.pop(request.unique, None)
            self._outbox.send(protocol.error_reply(request, error.errno))

    def _test(self, request: Request) -> None:
        handle, owner, wanted, _, _ = self._parse(request)
        holders, pid = self._holders_of(handle), 0
        asker = holders.get(owner, handle)
        found = system.conflicting_lock(asker.descriptor, wanted)
        if found:  # the holder of a lock is the one for whom it is no obstacle
            probe = found._replace(kind=WRITE_LOCK)
            others = (each for each in holders.values() if each is not asker)
            pid = next(
                (e.pid for e in others if system.conflicting_lock(e.descriptor, probe) != found), 0
            )
        kind, start, last = found or (UNLOCK, 0, 0)
        self._outbox.send(protocol.reply(request, struct.pack("<QQII", start, last, kind, pid)))

    def _lock(self, request: Request) -> None:
        if request.unique not in self.waiting:
            return  # it was interrupted
        handle, owner, wanted, pid, is_flock = self._parse(request)
        try:
            self.take(HeldLock(handle, None if is_flock else owner, pid, wanted))
        except BlockingIOError:
            if request.opcode == Op.SETLKW:
                return
            raise
        del self.waiting[request.unique]
        changes, node = self._changes, handle.node
        changes.catch_up()
        changes.scan(folder for folder, _ in node.links if folder in changes.unwatched)
        # Always, because a write through the host's own mapping leaves no trace.
        self._outbox.notify(protocol.invalidate_node(node.id, pages=True))
        self._outbox.notify(protocol.reply(request))

    def _unlock(self, request: Request) -> None:
        handle, owner, wanted, _, is_flock = self._parse(request)
        if is_flock:
            fcntl.flock(handle.descriptor, fcntl.LOCK_UN)
            self._flocks.pop(handle, None)
        elif (wanted.start, wanted.last) == (0, LAST_OFFSET):
            self._drop(handle, [owner])
        elif holder := self._holders_of(handle).get(owner):
            holder.set_lock(wanted)
        self._outbox.send(protocol.reply(request))

    def close(self, handle: Handle) -> None:
        """End the locks that belong to an open file, and close it."""
        holders = self._holders_of(handle)
        self._drop(handle, [owner for owner, each in holders.items() if each.handle is handle])
        self._flocks.pop(handle, None)
        self._files.close(handle)

    def _drop(self, handle: Handle, owners: list[int]) -> None:
        holders = self._holders_of(handle)
        for owner in holders.keys() & owners:
            descriptor = holders.pop(owner).descriptor
            with suppress(OSError):
                system.set_lock(descriptor, _WHOLE_FILE._replace(kind=UNLOCK))
            self._tree.release(descriptor)
        if not holders:
            self._holders.pop((handle.node, handle.identity), None)

    def _holders_of(self, handle: Handle) -> dict[int, Holder]:
        return self._holders.get((handle.node, handle.identity), {})

    def _holder(self, handle: Handle, owner: int) -> Holder:
        if holder := self._holders_of(handle).get(owner):
            return holder
        node, descriptor = handle.node, None
        if handle.identity != node.identity:
            raise failure(errno.ESTALE)
        if self._tree.spare_descriptors <= 0:
            raise failure(errno.ENOLCK)
        may_write = (
            not node.volume.export.read_only and os.fstat(handle.descriptor).st_mode & stat.S_IWUSR
        )
        # The owner's next lock may come through another handle, and be a write lock.
        for access in (os.O_RDWR, handle.access) if may_write else (handle.access,):
            with suppress(OSError):
                descriptor = descriptor or self._tree.reopen(node, access)
        descriptor = descriptor or os.dup(handle.descriptor)  # macOS cannot reopen a deleted file
        holder = Holder(self._tree.keep(descriptor), handle)
        self._holders.setdefault((node, handle.identity), {})[owner] = holder
        return holder

    def _parse(self, request: Request) -> tuple[Handle, int, Range, int, bool]:
        number, owner, start, last, kind, pid, flags = request.fields(_LAYOUT)
        if kind > UNLOCK or not start <= last <= LAST_OFFSET:
            raise failure(errno.EINVAL)
        return self._files.handle(number), owner, Range(kind, start, last), pid, bool(flags & 1)


def _trimmed(request: Request) -> Request:
    """Drop whatever follows the request's fields, since it may be kept for a long time."""
    return request._replace(body=request.body[: struct.calcsize(_LAYOUT)])
