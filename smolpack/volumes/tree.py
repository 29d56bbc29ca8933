"""Finds the guest's nodes on the host, and opens and examines them.

No folder's descriptor is kept. Each request walks from its volume's own descriptor, one name at a
time and through no symlink, so a folder that has left the volume is out of reach at once.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from smolpack.volumes import overrides, system
from smolpack.volumes.nodes import Export, Found, Identity, Node, NodeTable, Stamp, Volume
from smolpack.volumes.overrides import NO_OVERRIDE, Override, Owner
from smolpack.volumes.protocol import Attributes, failure

# The file may have been replaced since it was examined, and opening a FIFO would block.
SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_OPENABLE = (stat.S_IFREG, stat.S_IFDIR)


def stamp_of(status: os.stat_result) -> Stamp:
    # A file can be dated beyond what saved state can hold.
    return status.st_size, status.st_mtime_ns % (1 << 63), status.st_ctime_ns


def open_at(folder: int, name: bytes, flags: int) -> int:
    try:
        return os.open(name, flags | SAFELY | system.NO_ATIME, dir_fd=folder)
    except PermissionError:  # only its owner may leave a file's access time alone
        return os.open(name, flags | SAFELY, dir_fd=folder)


def list_names(folder: int) -> list[bytes]:
    with closing(open_at(folder, b".", os.O_RDONLY)) as listable:
        return list(map(os.fsencode, os.listdir(listable)))


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class Tree(NodeTable):
    def __init__(self, exports: list[Export]) -> None:
        super().__init__(exports)
        self.user: Owner = (0, 0)  # whom the host user's files appear to belong to
        self._devices = {0: 0}

    @contextmanager
    def inside(self, folder: Node) -> Iterator[int]:
        """Open a folder for operations on its entries. Raise ESTALE if it has moved or gone."""
        volume, path = folder.volume, self.path(folder)
        if (top := volume.export.folder) is None:
            raise failure(errno.ESTALE)
        here = top
        try:
            for step in path:
                try:
                    deeper = os.open(step.links[0][1], system.SEARCH, dir_fd=here)
                except OSError as error:
                    raise _stale_if_gone(error) from None
                if here != top:
                    os.close(here)
                here = deeper
            if path and self._identity(volume, os.fstat(here), stat.S_IFDIR) != folder.identity:
                raise failure(errno.ESTALE)
            yield here
        finally:
            if here != top:
                os.close(here)

    @contextmanager
    def named(self, node: Node) -> Iterator[tuple[int, bytes, Found]]:
        """Yield an open folder and a name in it that still lead to this node."""
        if node.is_folder:
            with self.inside(node) as descriptor:
                yield descriptor, b".", self.examine(node.volume, descriptor, b".", node)
            return
        is_yielded = False
        for folder, name in node.links[:]:
            try:
                with self.inside(folder) as descriptor:
                    found = self.examine(node.volume, descriptor, name, node)
                    if is_yielded := found.identity == node.identity:
                        yield descriptor, name, found
                        return
            except OSError as error:
                if is_yielded or _stale_if_gone(error).errno != errno.ESTALE:
                    raise
        raise failure(errno.ESTALE)

    def open(self, node: Node, access: int) -> int:
        """Open a node by name. Symlinks and the host's own special files are never opened."""
        with self.named(node) as (folder, name, found):
            if stat.S_IFMT(found.status.st_mode) not in _OPENABLE:
                raise failure(errno.EPERM)
            descriptor = _open_as_owner(folder, name, access, found.status)
        if not os.path.samestat(os.fstat(descriptor), found.status):
            os.close(descriptor)
            raise failure(errno.ESTALE)
        return descriptor

    def reopen(self, node: Node, access: int) -> int:
        """Open a node again, even if it has lost its name."""
        try:
            return self.open(node, access)
        except OSError as error:
            if error.errno != errno.ESTALE or (held := self.held(node)) is None:
                raise
        self.check_not_moved_out(node, access)
        if held == node.kept and access == os.O_RDONLY and not system.IS_LINUX:
            return os.dup(held)
        path = system.own_path(held)
        if access == os.O_RDONLY:
            return os.open(path, access)
        return overrides.as_if_writable(held, lambda: os.open(path, access))

    def check_not_moved_out(self, node: Node, access: int | None) -> None:
        """Give no new access to an open file that may now be outside the volume.

        Pass None for what no handle allows by itself.
        """
        if (held := self.held(node)) is None or not os.fstat(held).st_nlink:
            return
        modes = {fcntl.fcntl(each, fcntl.F_GETFL) & os.O_ACCMODE for each in node.descriptors}
        if access is None or modes.isdisjoint((access, os.O_RDWR)):
            with self.named(node):
                pass

    @contextmanager
    def opened(self, node: Node) -> Iterator[int]:
        """Yield a descriptor for a node's metadata."""
        if (held := self.held(node)) is not None:
            yield held
        else:
            with closing(self.open(node, os.O_RDONLY)) as descriptor:
                yield descriptor

    def current(self, node: Node) -> Found:
        if (held := self.held(node)) is not None:
            return self.examine_open(node.volume, held, node)
        with self.named(node) as (_, _, found):
            return found

    def held(self, node: Node) -> int | None:
        return node.descriptors[0] if node.descriptors else node.kept

    def examine(self, volume: Volume, folder: int, name: bytes, known: Node | None = None) -> Found:
        status = os.lstat(name, dir_fd=folder)
        override = self._known_override(volume, status, known)
        if override is None:
            override = NO_OVERRIDE
            if stat.S_IFMT(status.st_mode) in _OPENABLE:
                with suppress(OSError), closing(open_at(folder, name, os.O_RDONLY)) as descriptor:
                    override = overrides.read_override(descriptor)
        return self._found(volume, status, override)

    def examine_open(self, volume: Volume, descriptor: int, known: Node | None = None) -> Found:
        status = os.fstat(descriptor)
        override = self._known_override(volume, status, known)
        return self._found(volume, status, override or overrides.read_override(descriptor))

    def _known_override(
        self, volume: Volume, status: os.stat_result, known: Node | None
    ) -> Override | None:
        if volume.remembered and (
            kept := volume.remembered.get(self.host_identity(volume, status))
        ):
            return kept
        if known and known.stamp == stamp_of(status) and known.identity[1] == status.st_ino:
            return known.override
        return None

    def _found(self, volume: Volume, status: os.stat_result, override: Override) -> Found:
        mode = overrides.guest_mode(status, override)
        identity = self._identity(volume, status, stat.S_IFMT(mode))
        return Found(status, override, mode, identity, stamp_of(status))

    def host_identity(self, volume: Volume, status: os.stat_result) -> Identity:
        return self._identity(volume, status, stat.S_IFMT(status.st_mode))

    def _identity(self, volume: Volume, status: os.stat_result, kind: int) -> Identity:
        return 0 if status.st_dev == volume.device else status.st_dev, status.st_ino, kind

    # What the guest sees

    def default_owner(self, volume: Volume, status: os.stat_result) -> Owner:
        if status.st_uid != volume.host_owner[0]:
            return status.st_uid, status.st_gid
        uid, gid = volume.export.uid, volume.export.gid
        return self.user[0] if uid is None else uid, self.user[1] if gid is None else gid

    def attributes(self, volume: Volume, found: Found) -> Attributes:
        status = found.status
        uid, gid = found.override.owner or self.default_owner(volume, status)
        # All volumes are one device in the guest, so each host device gets its own inode numbers.
        device = self._devices.setdefault(status.st_dev, len(self._devices) - 1)
        return Attributes(
            (status.st_ino ^ device << 48) & (1 << 64) - 1,
            *(found.mode, status.st_nlink, uid, gid, status.st_size, status.st_blocks),
            (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns),
        )


def _stale_if_gone(error: OSError) -> OSError:
    is_gone = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    return failure(errno.ESTALE) if is_gone else error


def _open_as_owner(folder: int, name: bytes, access: int, status: os.stat_result) -> int:
    if access == os.O_RDONLY or status.st_mode & stat.S_IWUSR or status.st_uid != os.geteuid():
        return open_at(folder, name, access)
    with closing(open_at(folder, name, os.O_RDONLY)) as reader:
        return overrides.as_if_writable(reader, lambda: open_at(folder, name, access))
