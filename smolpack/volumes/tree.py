"""The files and folders that the guest knows, and the only code that reaches them on the host.

No folder's descriptor is kept. Each request walks from its volume's own descriptor, one name at a
time and through no symlink, so a folder that has left the volume is out of reach at once.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from smolpack.limits import MAX_VOLUME_DEPTH, MAX_VOLUME_DESCRIPTORS, MAX_VOLUME_NODES
from smolpack.volumes import overrides, system
from smolpack.volumes.overrides import NO_OVERRIDE, Override, Owner
from smolpack.volumes.protocol import ROOT, Attributes, failure

Identity = tuple[int, int, int]  # the device, or 0 for the volume's own; the inode; the type
Stamp = tuple[int, int, int]  # the size, and the times of modification and change

# The file may have been replaced since it was examined, and opening a FIFO would block.
SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_OPENABLE = (stat.S_IFREG, stat.S_IFDIR)


class Export(NamedTuple):
    """A volume, as the server is given it."""

    key: str  # names the volume in saved state
    folder: int | None  # a descriptor, or None if the volume is no longer granted
    file: bytes | None = None  # the only name in the folder that is shared
    read_only: bool = False
    uid: int | None = None
    gid: int | None = None


class Found(NamedTuple):
    """A file as it is on the host now."""

    status: os.stat_result
    override: Override
    mode: int  # as the guest sees it
    identity: Identity
    stamp: Stamp


class Node:
    __slots__ = (
        *("id", "volume", "identity", "stamp", "override", "links", "children", "lookups"),
        *("descriptors", "cached", "kept"),
    )

    def __init__(self, number: int, volume: "Volume", identity: Identity) -> None:
        self.id, self.volume, self.identity = number, volume, identity
        self.stamp: Stamp | None = None  # when the guest last changed it, or was told of a change
        self.override = NO_OVERRIDE  # as of `stamp`
        self.links: list[tuple[Node, bytes]] = []
        self.children: dict[bytes, Node] = {}
        self.lookups = 0
        self.descriptors: list[int] = []  # of its open files
        self.cached: Stamp | None = None  # when the guest's pages were last known to be right
        self.kept: int | None = None  # for a node that the guest uses without having opened it

    @property
    def kind(self) -> int:
        return self.identity[2]

    @property
    def is_folder(self) -> bool:
        return self.identity[2] == stat.S_IFDIR


class Volume:
    def __init__(self, number: int, export: Export) -> None:
        self.name, self.export = b"%d" % number, export
        self.device, self.host_owner, inode = 0, (os.geteuid(), os.getegid()), 0
        if export.folder is not None:
            status = os.stat(export.file or ".", dir_fd=export.folder, follow_symlinks=False)
            self.device, inode = status.st_dev, status.st_ino
            if os.geteuid() == 0:  # under sudo, a project still belongs to its owner
                self.host_owner = status.st_uid, status.st_gid
        self.by_identity: dict[Identity, Node] = {}
        self.remembered: dict[Identity, Override] = {}  # where the host can store no attribute
        kind = stat.S_IFREG if export.file else stat.S_IFDIR
        self.root = self.folder = Node(ROOT + 1 + number, self, (0, inode, kind))
        if export.file:  # its folder has no id, so that the guest cannot name it
            self.folder = Node(0, self, (0, 0, stat.S_IFDIR))
            self.folder.children[export.file] = self.root
            self.root.links.append((self.folder, export.file))

    def check_writable(self) -> None:
        if self.export.read_only:
            raise failure(errno.EROFS)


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


class Tree:
    def __init__(self, exports: list[Export]) -> None:
        self.volumes = [Volume(number, each) for number, each in enumerate(exports)]
        self.nodes = {each.root.id: each.root for each in self.volumes}
        self.last_id = ROOT + len(exports)
        self.name_count = 0  # with hard links, there are more names than nodes
        self.user: Owner = (0, 0)  # whom the host user's files appear to belong to
        self.spare_descriptors = MAX_VOLUME_DESCRIPTORS
        self.dropped: list[Node] = []  # folders that need no watch any more
        self._devices = {0: 0}

    # The table

    def node(self, number: int) -> Node:
        if number not in self.nodes:
            raise failure(errno.ESTALE)
        return self.nodes[number]

    def folder(self, number: int) -> Node:
        if not (node := self.node(number)).is_folder:
            raise failure(errno.ENOTDIR)
        return node

    def check_room(self) -> None:
        if max(len(self.nodes), self.name_count) >= MAX_VOLUME_NODES:
            raise failure(errno.ENOMEM)

    def add(self, volume: Volume, found: Found) -> Node:
        self.last_id += 1
        node = self.nodes[self.last_id] = Node(self.last_id, volume, found.identity)
        node.stamp, node.override = found.stamp, found.override
        volume.by_identity[found.identity] = node
        return node

    def link(self, folder: Node, name: bytes, node: Node) -> None:
        if folder.children.get(name) is node:
            return
        old_places = node.links[:] if node.is_folder else []  # a folder has only one name
        for place in old_places:
            self._detach(*place)
        replaced = self._detach(folder, name)
        folder.children[name] = node
        node.links.append((folder, name))
        self.name_count += 1
        for each in filter(None, (replaced, *(place[0] for place in old_places))):
            self.drop_if_unused(each)

    def unlink(self, folder: Node, name: bytes) -> None:
        if node := self._detach(folder, name):
            self.drop_if_unused(node)
            self.drop_if_unused(folder)

    def retire(self, node: Node) -> None:
        """Ensure that a new file with the same inode number is never taken for this one."""
        if node.volume.by_identity.get(node.identity) is node:
            del node.volume.by_identity[node.identity]

    def drop_if_unused(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            is_used = node.lookups > 0 or node.children or node.descriptors
            if is_used or node is node.volume.root or self.nodes.pop(node.id, None) is None:
                continue
            self.retire(node)
            self.let_go(node)
            if node.is_folder:
                self.dropped.append(node)
            for folder, name in node.links[:]:
                self._detach(folder, name)
                pending.append(folder)

    def _detach(self, folder: Node, name: bytes) -> Node | None:
        if node := folder.children.pop(name, None):
            node.links.remove((folder, name))
            self.name_count -= 1
        return node

    def path(self, folder: Node) -> list[Node]:
        """Return the folders that lead from the top of the volume down to `folder`."""
        path: list[Node] = []
        while folder is not folder.volume.folder:
            if not folder.links or len(path) >= MAX_VOLUME_DEPTH:
                raise failure(errno.ENAMETOOLONG if folder.links else errno.ESTALE)
            path.append(folder)
            folder = folder.links[0][0]
        return path[::-1]

    # Descriptors that the guest keeps open

    def reserve(self) -> None:
        if self.spare_descriptors <= 0:
            raise failure(errno.EMFILE)

    def keep(self, descriptor: int) -> int:
        self.spare_descriptors -= 1
        return descriptor

    def release(self, descriptor: int) -> None:
        self.spare_descriptors += 1
        with suppress(OSError):  # the guest's own close has already returned
            os.close(descriptor)

    def let_go(self, node: Node) -> None:
        if node.kept is not None:
            self.release(node.kept)
            node.kept = None

    # The host's files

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
