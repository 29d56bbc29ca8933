"""Requests about a node's metadata: its owner, mode, size, times and extended attributes."""

import errno
import os
import stat
import struct
import time
from contextlib import suppress

from smolpack.limits import MAX_VOLUME_NODES
from smolpack.volumes import overrides, protocol
from smolpack.volumes.changes import Changes
from smolpack.volumes.nodes import Found, Node, Volume
from smolpack.volumes.overrides import NO_OVERRIDE, Override, Owner
from smolpack.volumes.protocol import Request, failure
from smolpack.volumes.tree import Tree

_MODE, _UID, _GID, SET_SIZE, _ATIME, _MTIME, BY_HANDLE = (1 << bit for bit in range(7))
_ATIME_NOW, _MTIME_NOW, _CLEAR_SET_ID = 1 << 7, 1 << 8, 1 << 11


class Metadata:
    def __init__(self, tree: Tree, changes: Changes) -> None:
        self._tree, self._changes = tree, changes

    def get(self, request: Request) -> bytes:
        node = self._tree.node(request.node)
        try:
            found = self._tree.current(node)
        except OSError:
            self._changes.check_node(node)  # a single file may have been replaced
            found = self._tree.current(node)
        return self._body(node, found)

    def set(self, request: Request) -> bytes:
        """Set everything but the size, which `Files` has set by now."""
        tree, node = self._tree, self._writable(request)
        valid, *times, mode, uid, gid = request.fields("<I28xqq8xII4xI4xII")
        found = tree.current(node)
        old = tree.attributes(node.volume, found)
        owner = uid if valid & _UID else old.uid, gid if valid & _GID else old.gid
        mode = node.kind | stat.S_IMODE(mode if valid & _MODE else old.mode)
        # A request that sets nothing comes from chown(-1, -1), or comes before a user's write.
        if (valid & _CLEAR_SET_ID or not (valid or node.is_folder)) and not valid & _MODE:
            mode = overrides.without_set_id(mode, is_in_group=_is_in_group(request, old.gid))
        if valid & _MODE or (owner, mode) != ((old.uid, old.gid), old.mode):
            found = self.change(node, found, owner, mode, chmod=bool(valid & _MODE))
        if valid & (_ATIME | _MTIME):
            self._set_times(node, found, valid, times)
            found = tree.current(node)
        self._changes.changed_by_guest(node, found)
        return self._body(node, found)

    def change(self, node: Node, found: Found, owner: Owner, mode: int, *, chmod: bool) -> Found:
        """Give a node this owner and mode in the guest."""
        tree, volume, old = self._tree, node.volume, found.status.st_mode
        if not (stat.S_ISREG(old) or stat.S_ISDIR(old)):
            if chmod:
                raise failure(errno.EPERM)
            self.record(volume, None, found.status, owner, old)
            node.override = NO_OVERRIDE  # whatever differs is now in the volume's memory
            return tree.current(node)
        with tree.opened(node) as descriptor:
            if chmod or mode != found.mode:
                shared_group = old & mode & stat.S_ISGID if node.is_folder else 0
                os.fchmod(descriptor, overrides.host_mode(mode) | shared_group)
            self.record(volume, descriptor, os.fstat(descriptor), owner, mode, found.override)
            found = tree.examine_open(volume, descriptor)
        node.override = found.override  # within one tick of the clock, the stamp does not change
        return found

    def record(
        self,
        volume: Volume,
        descriptor: int | None,
        status: os.stat_result,
        owner: Owner,
        mode: int,
        old: Override = NO_OVERRIDE,
    ) -> None:
        """Store how the guest's owner and mode differ from those of the host's file."""
        override = Override(
            None if owner == self._tree.default_owner(volume, status) else owner,
            None if mode == status.st_mode else mode,
        )
        identity = self._tree.host_identity(volume, status)
        if volume.remembered.pop(identity, None):
            old = NO_OVERRIDE
        if override == old:
            return
        if descriptor is not None:
            try:
                overrides.write_override(descriptor, override)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP):
                    raise
        # Symlinks have no extended attributes, and nor do some filesystems.
        if len(volume.remembered) >= MAX_VOLUME_NODES:
            del volume.remembered[next(iter(volume.remembered))]
        volume.remembered[identity] = override

    def clear_set_id(self, node: Node, request: Request) -> None:
        found = self._tree.current(node)
        old = self._tree.attributes(node.volume, found)
        mode = overrides.without_set_id(old.mode, is_in_group=_is_in_group(request, old.gid))
        if mode != old.mode:
            found = self.change(node, found, (old.uid, old.gid), mode, chmod=False)
            self._changes.changed_by_guest(node, found)
            self._changes.refresh(node)

    def read_link(self, request: Request) -> bytes:
        with self._tree.named(self._tree.node(request.node)) as (folder, name, _):
            return os.readlink(name, dir_fd=folder)[: protocol.LONGEST_PATH]

    def describe_disk(self, request: Request) -> bytes:
        if (folder := self._tree.node(request.node).volume.export.folder) is None:
            raise failure(errno.ESTALE)
        disk = os.fstatvfs(folder)
        counts = disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree
        return struct.pack("<5Q3I28x", *counts, disk.f_frsize, protocol.MAX_NAME, disk.f_frsize)

    def get_extended(self, request: Request) -> bytes:
        node, name = self._tree.node(request.node), request.strings(8, 1)[0]
        stored = overrides.stored_name(name)
        try:
            with self._tree.opened(node) as descriptor:
                return _sized(request, overrides.get_attribute(descriptor, stored))
        except OSError as error:
            # Before a write, the guest asks for capabilities, and gives up on any other error.
            if error.errno in (errno.EPERM, errno.EACCES) and not name.startswith(b"user."):
                raise failure(errno.ENODATA) from None
            raise

    def list_extended(self, request: Request) -> bytes:
        names = []
        with suppress(PermissionError), self._tree.opened(self._tree.node(request.node)) as file:
            names = overrides.list_attributes(file, is_root=request.uid == 0)
        return _sized(request, b"".join(each + b"\0" for each in names))

    def set_extended(self, request: Request) -> bytes:
        node, (name, value) = self._writable(request), request.strings(8, 1)
        size, flags = request.fields("<II")
        with self._tree.opened(node) as descriptor:
            overrides.set_attribute(descriptor, overrides.stored_name(name), value[:size], flags)
            self._changes.changed_by_guest(node, self._tree.examine_open(node.volume, descriptor))
        return b""

    def remove_extended(self, request: Request) -> bytes:
        node, name = self._writable(request), request.strings(0, 1)[0]
        with self._tree.opened(node) as descriptor:
            overrides.remove_attribute(descriptor, overrides.stored_name(name))
            self._changes.changed_by_guest(node, self._tree.examine_open(node.volume, descriptor))
        return b""

    def _writable(self, request: Request) -> Node:
        node = self._tree.node(request.node)
        node.volume.check_writable()
        self._tree.check_not_moved_out(node, os.O_WRONLY)
        return node

    def _body(self, node: Node, found: Found) -> bytes:
        # A FIFO's placeholder may have been written to, and the guest allows no change of type.
        found = found._replace(mode=node.kind | stat.S_IMODE(found.mode))
        return protocol.attributes_body(self._tree.attributes(node.volume, found))

    def _set_times(self, node: Node, found: Found, valid: int, given: list[int]) -> None:
        def choose(is_set: int, is_now: int, seconds: int, nanoseconds: int, old: int) -> int:
            if not valid & is_set:
                return old
            return time.time_ns() if valid & is_now else seconds * 10**9 + nanoseconds

        times = (
            choose(_ATIME, _ATIME_NOW, given[0], given[2], found.status.st_atime_ns),
            choose(_MTIME, _MTIME_NOW, given[1], given[3], found.status.st_mtime_ns),
        )
        if valid & SET_SIZE and valid & _MTIME_NOW and not valid & _ATIME:
            return  # truncating has set the time
        # Without times, the host uses the same clock as for writes, and needs no ownership.
        chosen = {} if valid & _ATIME_NOW and valid & _MTIME_NOW else {"ns": times}
        if (held := self._tree.held(node)) is not None:
            os.utime(held, None, **chosen)  # type: ignore[arg-type]
        else:
            with self._tree.named(node) as (folder, name, _):
                os.utime(name, None, dir_fd=folder, follow_symlinks=False, **chosen)


def _is_in_group(request: Request, gid: int) -> bool:
    """FUSE does not send the caller's supplementary groups."""
    return request.uid == 0 or request.gid == gid


def _sized(request: Request, data: bytes) -> bytes:
    (room,) = request.fields("<I")
    if not room:
        return struct.pack("<I4x", len(data))
    if len(data) > room:
        raise failure(errno.ERANGE)
    return data
