"""Finds a machine's home folders, and merges them into another bundle's delta."""

import stat
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from smolpack.builder import shipped
from smolpack.builder.images import ELF_HEADER, elf_architecture
from smolpack.builder.rebase.disks import check_unshared
from smolpack.builder.rebase.merge import Conflict, Conflicts
from smolpack.builder.shipped import Entry, list_tree
from smolpack.bundle.diff import compare
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import open_view
from smolpack.errors import NotFoundError
from smolpack.fs.inode_read import Filesystem, Inode
from smolpack.fs.overlay import (
    OPAQUE,
    OVERLAY_XATTRS,
    File,
    View,
    checked_count,
    prefetch_folders,
)
from smolpack.fs.tree import Node, TreePath, ensure_folder, new_folder
from smolpack.fs.upper_tree import node_of, read_tree
from smolpack.guest.accounts import Account, find_account
from smolpack.limits import MAX_ACCOUNT_FILE
from smolpack.support import report
from smolpack.support.text import printable

_MAX_NOTES = 5
_MAX_USERS = 64  # each is looked up in the whole of /etc/passwd


class Home(NamedTuple):
    path: TreePath  # the path as named, which may go through symlinks
    folder: File


def find_homes(view: View, user: str | None) -> list[Home]:
    """Find the home folders, leaving out any that is inside another."""
    homes = [_home(view, b"/root"), _home(view, b"/home")]
    account = _account(view, user or "root")
    own = account and _home(view, account.home.encode(errors="surrogateescape"))
    # A system account's home may be a folder such as /bin, which it does not own.
    if account and own and own.folder.status.uid == account.uid:
        homes.append(own)
    outermost: list[Home] = []
    for home in sorted(filter(None, homes), key=lambda each: len(each.folder.path)):
        if not is_within(home.folder.path, outermost):
            outermost.append(home)
    return outermost


def list_homes(bundle: OpenedBundle) -> shipped.Entry:
    """List the delta's files in the home folders. In a fresh build, `init` wrote them."""
    root = new_folder()
    for home in find_homes(open_view(bundle), bundle.config.settings.user):
        if (upper := home.folder.upper) and home.folder.path:
            *above, name = home.folder.path
            files = ensure_folder(root, tuple(above)).children[name] = read_tree(upper)
            check_unshared(files, upper.filesystem.disk.size, "the home folders")
    return shipped.list_tree(root)


def is_within(path: TreePath, homes: list[Home]) -> bool:
    return any(path[: len(home.folder.path)] == home.folder.path for home in homes)


def note_other_owners(
    base: View, source: View, base_user: str | None, source_user: str | None, homes: list[Home]
) -> None:
    """Warn where a user's uid differs in the new bundle, since files keep their numeric owners."""
    users = [(source_user or "root", base_user or "root")]
    for home in homes:
        names = sorted(home.folder.names())[:_MAX_USERS] if home.path == (b"home",) else []
        users += [(name, name) for name in (each.decode(errors="replace") for each in names)]
    notes = {}
    for old_name, new_name in users:
        old, new = _account(source, old_name), _account(base, new_name)
        if old and new and new.uid and old.uid != new.uid:
            notes[new.uid] = (
                f"{printable(new_name)} has uid {new.uid} here, but the copied files keep "
                f"uid {old.uid}; run `chown -R` as root to fix that"
            )
    for note in list(notes.values())[:_MAX_NOTES]:
        report.note(note)


def read_small(file: File | None) -> bytes:
    """Read the start of a small file. A missing or non-regular file reads as empty."""
    if file is None or not file.is_file:
        return b""
    return file.content.read(0, min(file.status.size, MAX_ACCOUNT_FILE))


def _home(view: View, name: bytes) -> Home | None:
    folder = view.find(name)
    if folder is None or not folder.is_folder or folder.mount or not folder.path:
        return None
    path = tuple(each for each in name.split(b"/") if each not in (b"", b"."))
    return Home(folder.path if b".." in path else path, folder)


def _account(view: View, user: str) -> Account | None:
    try:
        return find_account(user.partition(":")[0], read_small(view.find(b"/etc/passwd")), b"")
    except NotFoundError:
        return None


class RebasedDelta:
    """The base's delta, with the source's home folders merged in.

    `foreign` is the source's architecture, if it differs from the base's. `shipped` lists what the
    source's delta had in its home folders before its machine ran.
    """

    def __init__(
        self, base: View, foreign: str | None, shipped: Entry | None, conflicts: Conflicts
    ) -> None:
        self._volumes: set[TreePath] = set()
        self.foreign = foreign
        self.is_changed = False
        self.foreign_brought: list[TreePath] = []
        self.foreign_left: list[TreePath] = []  # skipped because the base has a file of that name
        self._base, self._shipped, self._conflicts = base, shipped, conflicts
        self._links: dict[tuple[Filesystem, int], Node] = {}
        self._count = 0

    @cached_property
    def root(self) -> Node:
        """The new `upper/`. It starts as the base's, with whiteouts and overlay attributes."""
        top = self._base.root.upper
        if top is None:
            return new_folder()
        root = self._node(top, top.xattrs())
        pending = [(top, root)]
        while pending:
            folder, node = pending.pop()
            for name in folder.entries:
                if child := folder.child(name):
                    node.children[name] = self._node(child, child.xattrs())
                    if child.is_folder:
                        pending.append((child, node.children[name]))
        return root

    def add(self, homes: list[Home], volumes: list[Home], image: View) -> None:
        """Merge in the home folders, and put each volume in place of the base's folder."""
        self._volumes = {each.folder.path for each in volumes}
        for home in homes:
            if not is_within(home.folder.path, volumes):
                self._add_home(home, image)
        for volume in volumes:
            self.is_changed = True
            target, missing = self._deepest_folder(volume.path, in_memory_too=True)
            *above, name = (*target.path, *missing)
            parent = self._node_at(tuple(above[: len(target.path)]), tuple(missing[:-1]))
            parent.children[name] = self._copy_tree(volume.folder)

    def _add_home(self, home: Home, image: View) -> None:
        """Merge in a home folder. `image` is the source without its delta, to show changes."""
        original: File | None = image.root
        for name in home.folder.path:
            original = original.child(name) if original else None
        if _is_untouched(home.folder, original):
            return
        self.is_changed = True
        target, missing = self._deepest_folder(home.path)
        node = self._node_at(target.path, missing[:-1])
        if missing:
            node.children[missing[-1]] = self._copy_tree(home.folder)
        else:
            self._merge(home.folder, original, target, node)

    def _node_at(self, existing: TreePath, missing: TreePath) -> Node:
        """Copy up the base's folder at `existing`, and create the `missing` folders below it."""
        folder, node = self._base.root, self.root
        for name in existing:
            folder = folder.children([name])[name]
            node = self._copied_up(node, folder)
        for name in missing:
            if name not in node.children or not node.children[name].is_folder:
                node.children[name] = Node(stat.S_IFDIR | 0o755, xattrs={OPAQUE: b"y"})
            node = node.children[name]
        return node

    def _deepest_folder(
        self, path: TreePath, *, in_memory_too: bool = False
    ) -> tuple[File, TreePath]:
        """Return the deepest folder of `path` in the base's overlay, and the rest of the path."""
        for depth in range(len(path), 0, -1):
            folder = self._base.find(b"/".join(path[:depth]))
            is_usable = folder and (folder.is_in_overlay if in_memory_too else not folder.mount)
            if folder and is_usable and folder.is_folder and folder.path:
                return folder, path[depth:]
        return self._base.root, path

    def _merge(self, top: File, original: File | None, target: File, top_node: Node) -> None:
        pending = [(top, original, target, top_node)]
        while pending:
            theirs, original, ours, node = pending.pop()
            node.mode, node.uid, node.gid, node.mtime_ns = theirs.status[:4]
            node.xattrs = _overlay_xattrs(node.xattrs) | theirs.xattrs()
            before = original.children() if original else {}
            now = theirs.children()
            for name in sorted(before.keys() | now.keys()):
                file, old, own = now.get(name), before.get(name), ours.child(name)
                if (file and (file.mount or _is_untouched(file, old))) or (own and own.mount):
                    continue
                if file and file.path in self._volumes:
                    continue
                if file is None:
                    if own and _differs(old, own):
                        self._conflicts.add(own.path, Conflict.DELETED)
                    node.children.pop(name, None)
                    if ours.lower and name in ours.lower.entries:
                        node.children[name] = Node(stat.S_IFCHR)  # a whiteout
                elif own and own.is_folder and file.is_folder:
                    pending.append((file, old, own, self._copied_up(node, own)))
                elif own and own.is_file and is_program_for(self.foreign, file):
                    self.foreign_left.append(file.path)
                elif not (own and self._is_as_shipped(file, file.path)):
                    self._note_conflict((*ours.path, name), file, old, own)
                    node.children[name] = self._copy_tree(file)

    def _note_conflict(
        self, path: TreePath, file: File, old: File | None, own: File | None
    ) -> None:
        """Record any conflict when the source's `file` replaces the base's `own`."""
        if own is None:
            if old and _differs(old, file) and not self._is_as_shipped(file, file.path):
                self._conflicts.add(path, Conflict.REMOVED)
        elif _differs(old, own) and _differs(file, own) and not self._is_as_shipped(own, file.path):
            self._conflicts.add(path, Conflict.CHANGED)

    def _is_as_shipped(self, file: File, path: TreePath) -> bool:
        entry = self._shipped
        for name in path:
            entry = entry.children.get(name) if entry else None
        if entry is None or file.inode is None or file.is_folder:
            return False
        return list_tree(node_of(file.inode, file.xattrs())).is_same(entry)

    def _copied_up(self, parent: Node, folder: File) -> Node:
        name = folder.path[-1]
        if name not in parent.children or not parent.children[name].is_folder:
            parent.children[name] = Node(*folder.status[:4], xattrs=folder.xattrs())
        return parent.children[name]

    def _copy_tree(self, top: File) -> Node:
        """Copy a tree as the source's guest saw it. The copy hides what the base has there."""
        root = self._copy_node(top)
        if top.is_folder:
            root.xattrs = {**root.xattrs, OPAQUE: b"y"}
        pending = [(top, root)]
        while pending:
            folder, node = pending.pop()
            children = {
                name: file for name, file in folder.children().items() if file.mount == top.mount
            }
            prefetch_folders(children.values())
            for name, file in children.items():
                node.children[name] = self._copy_node(file)
                if file.is_folder:
                    pending.append((file, node.children[name]))
        return root

    def _copy_node(self, file: File) -> Node:
        if file.inode is None:  # /tmp itself
            return Node(*file.status[:4])
        if is_program_for(self.foreign, file):
            self.foreign_brought.append(file.path)
        return self._node(file.inode, file.xattrs())

    def _node(self, inode: Inode, xattrs: Mapping[bytes, bytes]) -> Node:
        self._count = checked_count(self._count + 1)
        node = node_of(inode, xattrs)
        if node.is_folder:
            return node
        return self._links.setdefault((inode.filesystem, inode.number), node)


def is_program_for(architecture: str | None, file: File) -> bool:
    """Return whether the file is a binary for that CPU. Only likely binaries are opened."""
    if architecture is None or not file.is_file or file.status.size < ELF_HEADER:
        return False
    name = file.path[-1]
    is_likely = file.status.mode & 0o111 or name.endswith((b".so", b".node")) or b".so." in name
    return bool(is_likely) and elf_architecture(file.content.read(0, ELF_HEADER)) == architecture


def _is_untouched(file: File, original: File | None) -> bool:
    """Return whether the file is the image's own, at its original path."""
    if file.upper or not (file.lower and original and original.lower):
        return False
    return file.lower.number == original.lower.number


def _differs(one: File | None, other: File) -> bool:
    return any(each.aspects not in (("time",), ("links",)) for each in compare(one, other))


def _overlay_xattrs(xattrs: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {name: value for name, value in xattrs.items() if name.startswith(OVERLAY_XATTRS)}
