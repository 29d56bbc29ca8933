"""Requests that change a folder: creating, linking, renaming and deleting."""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from smolpack.volumes import overrides, protocol, system
from smolpack.volumes.changes import Changes
from smolpack.volumes.events import Place
from smolpack.volumes.files import ACCESS_MODES, Files
from smolpack.volumes.lookups import Lookups
from smolpack.volumes.metadata import Metadata
from smolpack.volumes.nodes import Node, Volume
from smolpack.volumes.protocol import Op, Request, checked_name, failure
from smolpack.volumes.tree import SAFELY, Tree, closing, open_at


class Folders:
    def __init__(
        self, tree: Tree, changes: Changes, lookups: Lookups, metadata: Metadata, files: Files
    ) -> None:
        self._tree, self._changes, self._lookups = tree, changes, lookups
        self._metadata, self._files = metadata, files

    def sync(self, request: Request) -> bytes:
        with self._tree.opened(self._tree.folder(request.node)) as descriptor:
            os.fsync(descriptor)
        return b""

    def create(self, request: Request) -> bytes:
        flags, mode = request.fields("<II")
        folder, mode = self._writable(request.node), stat.S_IFREG | stat.S_IMODE(mode)
        access = ACCESS_MODES[flags & protocol.O_ACCMODE]
        self._tree.reserve()
        with self._tree.inside(folder) as parent, ExitStack() as on_failure:
            if request.opcode == Op.TMPFILE:
                name, descriptor = None, _create_unnamed(parent, flags, mode)
            else:
                name = request.name(16)
                try:
                    descriptor = _create(parent, name, access, mode)
                except FileExistsError:
                    if flags & protocol.O_EXCL:
                        raise
                    # The guest then looks the name up again, and checks the file's permissions.
                    raise failure(errno.ESTALE) from None
            on_failure.callback(os.close, descriptor)
            node, entry = self._adopt(request, folder, parent, name, descriptor, mode)
            on_failure.pop_all()
        return entry + self._files.opened(node, descriptor, access)

    def make_node(self, request: Request) -> bytes:
        folder, name, (mode,) = self._writable(request.node), request.name(16), request.fields("<I")
        if stat.S_IFMT(mode & 0xFFFF) not in (stat.S_IFREG, *overrides.PLACEHOLDERS):
            raise failure(errno.EPERM)
        mode &= 0xFFFF
        with (
            self._tree.inside(folder) as parent,
            closing(_create(parent, name, os.O_RDONLY, mode)) as descriptor,
        ):
            return self._adopt(request, folder, parent, name, descriptor, mode)[1]

    def make_folder(self, request: Request) -> bytes:
        folder, name = self._writable(request.node), request.name(8)
        mode = stat.S_IFDIR | request.fields("<I")[0] & 0o1777
        with self._tree.inside(folder) as parent:
            os.mkdir(name, overrides.host_mode(mode), dir_fd=parent)
            with closing(open_at(parent, name, os.O_RDONLY | os.O_DIRECTORY)) as descriptor:
                return self._adopt(request, folder, parent, name, descriptor, mode)[1]

    def make_symlink(self, request: Request) -> bytes:
        folder, (name, target, _) = self._writable(request.node), request.strings(0, 2)
        with self._tree.inside(folder) as parent:
            os.symlink(target, checked_name(name), dir_fd=parent)
            return self._adopt(request, folder, parent, name, None, stat.S_IFLNK)[1]

    def link(self, request: Request) -> bytes:
        tree, folder, name = self._tree, self._writable(request.node), request.name(8)
        node = tree.node(request.fields("<Q")[0])
        if node.volume is not folder.volume:
            raise failure(errno.EXDEV)
        if node.is_folder:
            raise failure(errno.EPERM)
        with tree.inside(folder) as parent:
            if node.descriptors and not node.links:
                tree.check_not_moved_out(node, None)
                path = system.own_path(node.descriptors[0])
                os.link(path, name, dst_dir_fd=parent, follow_symlinks=True)
            else:
                with tree.named(node) as (source, old, _):
                    os.link(old, name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
            linked, attributes = self._lookups.enter(folder, parent, name)
        self._restamp(linked)
        return protocol.entry_body(linked.id, attributes)

    def delete(self, request: Request) -> bytes:
        folder, name = self._writable(request.node), request.name()
        remove = os.rmdir if request.opcode == Op.RMDIR else os.unlink
        with self._tree.inside(folder) as parent, ExitStack() as on_failure:
            node = self._hold(folder.children.get(name), on_failure)
            status = os.lstat(name, dir_fd=parent)
            remove(name, dir_fd=parent)
            on_failure.pop_all()
        self._tree.unlink(folder, name)
        self._changes.made_by_guest((folder, name))
        self._after_unlink(folder.volume, node, status)
        return b""

    def rename(self, request: Request) -> bytes:
        tree = self._tree
        source, target, flags, names = renamed(tree, request)
        source.volume.check_writable()
        if source.volume is not target.volume:
            raise failure(errno.EXDEV)
        old_name, new_name = names
        moved, other = source.children.get(old_name), target.children.get(new_name)
        with tree.inside(source) as old, tree.inside(target) as new, ExitStack() as on_failure:
            replaced = None
            if not flags and other is not moved:
                self._hold(other, on_failure)
                with suppress(FileNotFoundError):
                    replaced = os.lstat(new_name, dir_fd=new)
            system.rename(old, old_name, new, new_name, flags)
            on_failure.pop_all()
        if other is not moved:
            self._put((target, new_name), moved)
            self._put((source, old_name), other if flags == system.EXCHANGE else None)
        self._changes.made_by_guest((source, old_name), (target, new_name))
        if replaced:
            self._after_unlink(source.volume, other, replaced)
        for node in filter(None, (moved, other if flags else None)):
            self._restamp(node)
        return b""

    def _put(self, place: Place, node: Node | None) -> None:
        if node:
            self._tree.link(*place, node)
        else:
            self._tree.unlink(*place)

    def _writable(self, number: int) -> Node:
        folder = self._tree.folder(number)
        folder.volume.check_writable()
        return folder

    def _hold(self, node: Node | None, on_failure: ExitStack) -> Node | None:
        """Keep a folder, FIFO or socket usable once it is deleted. The guest never opens these."""
        tree = self._tree
        if node and node.kind not in (stat.S_IFREG, stat.S_IFLNK) and node.kept is None:
            with suppress(OSError):
                tree.reserve()
                node.kept = tree.keep(tree.open(node, os.O_RDONLY))
                on_failure.callback(tree.let_go, node)
        return node

    def _after_unlink(self, volume: Volume, node: Node | None, before: os.stat_result) -> None:
        is_last = before.st_nlink == 1 or stat.S_ISDIR(before.st_mode)
        if is_last and not (node and self._tree.held(node) is not None):
            volume.remembered.pop(self._tree.host_identity(volume, before), None)
        if node and is_last:
            self._tree.retire(node)
        elif node:
            self._restamp(node)

    def _restamp(self, node: Node) -> None:
        """Note that the guest itself has moved a file's change time."""
        if node.is_folder or node.stamp is None:
            return
        with suppress(OSError):
            if (found := self._tree.current(node)).stamp[:2] == node.stamp[:2]:
                self._changes.changed_by_guest(node, found)

    def _adopt(
        self,
        request: Request,
        folder: Node,
        parent: int,
        name: bytes | None,
        descriptor: int | None,
        mode: int,
    ) -> tuple[Node, bytes]:
        """Give a new file its owners on both sides, and return its node and entry."""
        tree, volume = self._tree, folder.volume
        self._changes.follow(folder, parent)
        above = tree.attributes(volume, tree.examine(volume, parent, b".", folder))
        owner = request.uid, above.gid if above.mode & stat.S_ISGID else request.gid
        if stat.S_ISDIR(mode):
            mode |= above.mode & stat.S_ISGID
        is_for_another = volume.host_owner[0] != os.geteuid()
        if descriptor is None:
            assert name is not None
            if is_for_another:
                with suppress(PermissionError):
                    os.chown(name, *volume.host_owner, dir_fd=parent, follow_symlinks=False)
            status = os.lstat(name, dir_fd=parent)
            self._metadata.record(volume, None, status, owner, status.st_mode)
            found = tree.examine(volume, parent, name)
        else:
            if is_for_another:
                with suppress(PermissionError):  # FAT and some NFS servers refuse even root
                    os.fchown(descriptor, *volume.host_owner)
            self._metadata.record(volume, descriptor, os.fstat(descriptor), owner, mode)
            found = tree.examine_open(volume, descriptor)
        self._lookups.make_room()
        node = tree.add(volume, found)
        node.lookups += 1
        if name is not None:
            tree.link(folder, name, node)
            self._changes.made_by_guest((folder, name))
        if node.is_folder and descriptor is not None:
            self._changes.follow(node, descriptor)
        return node, protocol.entry_body(node.id, tree.attributes(volume, found))


def renamed(tree: Tree, request: Request) -> tuple[Node, Node, int, tuple[bytes, bytes]]:
    """Return a rename's two folders, its flags and its two names."""
    has_flags = request.opcode == Op.RENAME2
    target, flags = request.fields("<QI") if has_flags else (*request.fields("<Q"), 0)
    old, new, _ = request.strings(16 if has_flags else 8, 2)
    names = checked_name(old), checked_name(new)
    return tree.folder(request.node), tree.folder(target), flags, names


def _create(parent: int, name: bytes, access: int, mode: int) -> int:
    flags = access | os.O_CREAT | os.O_EXCL | SAFELY | system.NO_ATIME
    return os.open(name, flags, overrides.host_mode(mode), dir_fd=parent)


def _create_unnamed(parent: int, flags: int, mode: int) -> int:
    if not system.UNNAMED:
        raise failure(errno.EOPNOTSUPP)
    for_good = os.O_EXCL if flags & protocol.O_EXCL else 0
    how = system.UNNAMED | os.O_RDWR | system.NO_ATIME | for_good
    return os.open(b".", how, overrides.host_mode(mode), dir_fd=parent)
