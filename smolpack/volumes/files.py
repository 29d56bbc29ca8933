"""Requests about open files. Each of the guest's handles is a descriptor on the host."""

import errno
import os
import stat
import struct
import sys
from contextlib import ExitStack

from smolpack.limits import KIB, MIB
from smolpack.support.files import SEEK_DATA, SEEK_HOLE
from smolpack.volumes import overrides, protocol, system
from smolpack.volumes.changes import Changes, is_settled
from smolpack.volumes.metadata import BY_HANDLE, SET_SIZE, Metadata
from smolpack.volumes.nodes import Node
from smolpack.volumes.outbox import Outbox
from smolpack.volumes.protocol import SLOT_SIZE, Request, failure
from smolpack.volumes.retries import Retries
from smolpack.volumes.tree import Tree, stamp_of

ACCESS_MODES = (os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR)  # by Linux's numbers

_SENT_WITH_OPEN = 32 * KIB  # most files that are opened are read, and this saves a request
_MAX_UNSEEN = 256 * MIB  # of direct writes that wait; a kernel makes one at a time for each file
_LONGEST_COPY = 64 * MIB  # at once, since other requests wait meanwhile
_FROM_CACHE, _CLEAR_SET_ID = 1, 4  # flags of a write
_SEEKS = {3: SEEK_DATA, 4: SEEK_HOLE}


class Handle:
    __slots__ = ("access", "appends", "descriptor", "identity", "is_direct", "node")

    def __init__(self, node: Node, descriptor: int, access: int, is_direct: bool) -> None:
        self.is_direct = is_direct
        self.node, self.descriptor, self.access = node, descriptor, access
        self.identity = node.identity  # a single file's node moves on when the file is replaced
        self.appends = False


class Files:
    def __init__(
        self,
        tree: Tree,
        outbox: Outbox,
        changes: Changes,
        metadata: Metadata,
        retries: Retries,
        window: memoryview,
    ) -> None:
        self._tree, self._outbox, self._changes = tree, outbox, changes
        self._metadata, self._retries, self._window = metadata, retries, window
        self.handles: dict[int, Handle] = {}
        self.last_handle = 0
        self._unseen: dict[Node, tuple[bytes, int]] = {}  # direct writes, with their offsets
        self._unseen_size = 0

    def handle(self, number: int) -> Handle:
        """Return an open file. A resumed guest may have handles that could not be opened again."""
        if number not in self.handles:
            raise failure(errno.ESTALE)
        return self.handles[number]

    def add(
        self, node: Node, descriptor: int, access: int, *, is_direct: bool, number: int = 0
    ) -> int:
        if not number:
            number = self.last_handle = self.last_handle + 1
        self.handles[number] = Handle(node, self._tree.keep(descriptor), access, is_direct)
        node.descriptors.append(descriptor)
        return number

    def close(self, handle: Handle) -> None:
        if handle.descriptor in handle.node.descriptors:
            handle.node.descriptors.remove(handle.descriptor)
        self._tree.release(handle.descriptor)
        self._tree.drop_if_unused(handle.node)

    def open(self, request: Request) -> bytes:
        node, (flags, clears_set_id) = self._tree.node(request.node), request.fields("<II")
        access, truncates = ACCESS_MODES[flags & protocol.O_ACCMODE], flags & protocol.O_TRUNC
        if node.kind != stat.S_IFREG:
            raise failure(errno.EINVAL)
        if access != os.O_RDONLY or truncates:
            node.volume.check_writable()
        self._tree.reserve()
        with ExitStack() as on_failure:
            descriptor = self._open(
                request, node, os.O_RDWR if truncates and not access else access
            )
            on_failure.callback(os.close, descriptor)
            if access != os.O_RDONLY or truncates:
                overrides.disarm(descriptor)
            if truncates:
                os.ftruncate(descriptor, 0)
                self._wrote(node, descriptor, request, clears_set_id=bool(clears_set_id))
            is_cached = not truncates and self._revalidate(node, descriptor, access)
            on_failure.pop_all()
        self._retries.end(request.thread)
        return self.opened(node, descriptor, access, is_cached=is_cached)

    def opened(self, node: Node, descriptor: int, access: int, *, is_cached: bool = False) -> bytes:
        """Add a handle, and return the reply that gives it to the guest.

        A file that is only written, and so cannot be mapped, bypasses the guest's page cache. That
        is twice as quick. It also bypasses the guest's removal of a file's capabilities.
        """
        is_direct = access == os.O_WRONLY and not node.descriptors
        is_direct = is_direct and not overrides.has_capabilities(descriptor)
        number = self.add(node, descriptor, access, is_direct=is_direct)
        flags = protocol.DIRECT if is_direct else protocol.KEEP_CACHE if is_cached else 0
        return protocol.open_body(number, flags)

    def read(self, request: Request) -> bytes | int:
        """Return the data, or its size if it is in the window."""
        number, offset, size = request.fields("<QQI")
        handle, size = self.handle(number), min(size, SLOT_SIZE)
        if handle.identity != handle.node.identity:
            raise failure(errno.ESTALE)  # the guest would cache these pages as the new file's
        if request.slot:
            return os.preadv(handle.descriptor, [self._slot(request, size)], offset)
        return os.pread(handle.descriptor, size, offset)

    def write(self, request: Request) -> bytes | None:
        number, offset, size, how, flags = request.fields("<QQII8xI")
        handle = self._writable(number)
        node, descriptor = handle.node, handle.descriptor
        data = self._slot(request, size) if request.slot else request.body[40 : 40 + size]
        if handle.is_direct and (node in self._unseen or self._unseen_size > _MAX_UNSEEN):
            raise failure(errno.ENOMEM)
        appends = bool(flags & protocol.O_APPEND) and not how & _FROM_CACHE
        if appends != handle.appends:
            system.set_appending(descriptor, appends)
            handle.appends = appends
        written = os.write(descriptor, data) if appends else os.pwrite(descriptor, data, offset)
        body = struct.pack("<I4x", written)
        if handle.is_direct and flags & protocol.O_DSYNC:
            os.fsync(descriptor)
        if handle.identity != node.identity:
            self._changes.refresh(node)
            return body
        if how & _FROM_CACHE and (unseen := self._unseen.get(node)):
            os.pwrite(descriptor, *unseen)
        status = self._wrote(node, descriptor, request, clears_set_id=bool(how & _CLEAR_SET_ID))
        start = os.lseek(descriptor, 0, os.SEEK_CUR) - written if appends else offset
        if appends and status.st_size != offset + written:
            self._changes.refresh(node)  # someone else has appended, so the guest's page is wrong
        if not (handle.is_direct and written and len(node.descriptors) > 1):
            return body
        self._show_to_readers(request, node, bytes(data[:written]), start, body)
        return None

    def _show_to_readers(
        self, request: Request, node: Node, data: bytes, start: int, body: bytes
    ) -> None:
        """Finish a direct write once the guest has dropped the pages that it changed.

        The guest first writes any of those that are dirty, so each time, the data is put back.
        """

        def finish() -> None:
            self._unseen_size -= len(self._unseen.pop(node)[0])
            self._outbox.send(protocol.reply(request, body), request.slot)

        self._unseen[node] = data, start
        self._unseen_size += len(data)
        self._outbox.for_writes.notify(protocol.invalidate_range(node.id, start, len(data)))
        self._outbox.for_writes.then(finish)

    def set_attributes(self, request: Request) -> bytes:
        valid, number, size = request.fields("<I4xQQ")
        if valid & SET_SIZE:
            node = self._tree.node(request.node)
            node.volume.check_writable()
            with ExitStack() as stack:
                if valid & BY_HANDLE:  # its file may no longer be the one that has the name
                    descriptor = self._writable(number).descriptor
                else:
                    stack.callback(os.close, descriptor := self._open(request, node, os.O_WRONLY))
                    overrides.disarm(descriptor)
                os.ftruncate(descriptor, size)
        return self._metadata.set(request)

    def sync(self, request: Request) -> bytes:
        os.fsync(self.handle(request.fields("<Q")[0]).descriptor)
        return b""

    def allocate(self, request: Request) -> bytes:
        number, offset, size, mode = request.fields("<QqqI")
        handle = self._writable(number)
        system.allocate(handle.descriptor, mode & 0xFF, offset, size)
        self._wrote(handle.node, handle.descriptor, request, clears_set_id=request.uid != 0)
        return b""

    def seek(self, request: Request) -> bytes:
        number, offset, whence = request.fields("<QqI")
        if whence not in _SEEKS:
            raise failure(errno.EINVAL)
        descriptor = self.handle(number).descriptor
        if sys.platform != "linux":
            os.fsync(descriptor)  # APFS can report unwritten data as a hole, which `cp` would skip
        return struct.pack("<Q", os.lseek(descriptor, offset, _SEEKS[whence]))

    def copy(self, request: Request) -> bytes:
        number, start, other, offset, size = request.fields("<Qq8xQqQ")
        source, target = self.handle(number), self._writable(other)
        if target.appends:
            raise failure(errno.EOPNOTSUPP)
        descriptors = source.descriptor, target.descriptor
        copied = system.copy_range(*descriptors, min(size, _LONGEST_COPY), start, offset)
        self._wrote(target.node, target.descriptor, request, clears_set_id=request.uid != 0)
        return struct.pack("<I4x", copied)

    def _writable(self, number: int) -> Handle:
        handle = self.handle(number)
        if handle.access == os.O_RDONLY:
            raise failure(errno.EBADF)
        overrides.disarm(handle.descriptor)
        return handle

    def _slot(self, request: Request, size: int) -> memoryview:
        start = (request.slot - 1) * SLOT_SIZE
        return self._window[start : start + min(size, SLOT_SIZE)]

    def _open(self, request: Request, node: Node, access: int) -> int:
        """Open a node. After ESTALE, the guest looks its path up again and opens what it finds."""
        try:
            return self._tree.open(node, access)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        self._changes.check_node(node)
        if node in self._changes.losing_names and not self._retries.is_for(request, node):
            raise failure(errno.ESTALE)
        return self._tree.reopen(node, access)  # a retry, or /proc/self/fd in the guest

    def _revalidate(self, node: Node, descriptor: int, access: int) -> bool:
        """Bring the guest's view of a file up to date, and return whether its pages are right."""
        stamp = stamp_of(os.fstat(descriptor))
        is_cached = node.cached == stamp
        is_worth_sending = access != os.O_WRONLY and 0 < stamp[0] <= _SENT_WITH_OPEN
        # A single file's node may also have handles of the files that it used to be.
        may_be_open = node.descriptors or node is node.volume.root
        if stamp != node.stamp:
            self._changes.check_node(node)
        if not is_cached and (stamp != node.stamp or self._outbox.is_busy):
            # The news of this change may be queued behind other tasks.
            self._outbox.send(protocol.invalidate_node(node.id, pages=False))
        elif not (is_cached or may_be_open) and is_worth_sending:
            # With no other handle, no read is under way that this could wait for.
            data = os.pread(descriptor, stamp[0] + 1, 0)
            if is_cached := len(data) == stamp[0]:
                self._outbox.send(protocol.store(node.id, data))
        node.cached = stamp if is_settled(stamp) else None
        return is_cached

    def _wrote(
        self, node: Node, descriptor: int, request: Request, *, clears_set_id: bool
    ) -> os.stat_result:
        status = os.fstat(descriptor)
        node.stamp, node.cached = stamp_of(status), None
        self._changes.made_by_guest(*node.links)
        if clears_set_id and (node.override.mode or 0) & (stat.S_ISUID | stat.S_ISGID):
            self._metadata.clear_set_id(node, request)
        return status
