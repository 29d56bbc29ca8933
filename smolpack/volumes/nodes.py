"""The table of the files and folders that the guest knows, with their names and descriptors."""

import errno
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from smolpack.limits import MAX_VOLUME_DEPTH, MAX_VOLUME_DESCRIPTORS, MAX_VOLUME_NODES
from smolpack.volumes.overrides import NO_OVERRIDE, Override
from smolpack.volumes.protocol import ROOT, failure

Identity = tuple[int, int, int]  # the device, or 0 for the volume's own; the inode; the type
Stamp = tuple[int, int, int]  # the size, and the times of modification and change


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


class NodeTable:
    def __init__(self, exports: list[Export]) -> None:
        self.volumes = [Volume(number, each) for number, each in enumerate(exports)]
        self.nodes = {each.root.id: each.root for each in self.volumes}
        self.last_id = ROOT + len(exports)
        self.name_count = 0  # with hard links, there are more names than nodes
        self.spare_descriptors = MAX_VOLUME_DESCRIPTORS
        self.dropped: list[Node] = []  # folders that need no watch any more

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
