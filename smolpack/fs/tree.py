"""An in-memory file tree that holds names and attributes, and refers to contents elsewhere."""

import hashlib
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType

from smolpack.errors import BuildError, UnsupportedError
from smolpack.fs.content import Content, InMemory, nonzero_windows
from smolpack.limits import MAX_DEPTH, MAX_NAME, MAX_SYMLINK_HOPS, MIB
from smolpack.support.text import printable

TreePath = tuple[bytes, ...]

SECOND = 1_000_000_000
# The time for files whose own time is unknown or ignored. It is in 2000, since ZIP rejects 1970.
FIXED_TIME = 946_684_800 * SECOND
NO_XATTRS: Mapping[bytes, bytes] = MappingProxyType({})

_EMPTY = InMemory(b"")
_XATTR_NAMESPACES = {
    b"user.": 1,
    b"system.posix_acl_access": 2,
    b"system.posix_acl_default": 3,
    b"trusted.": 4,
    b"security.": 6,
}
XATTR_PREFIXES = {number: prefix for prefix, number in _XATTR_NAMESPACES.items()}
# Overlayfs attributes would redirect or hide files, and SELinux labels belong to the build host.
_UNWANTED_XATTRS = (b"trusted.overlay.", b"security.selinux")


@dataclass(slots=True, eq=False)
class Node:
    """An inode. Hard links are one node under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = FIXED_TIME
    size: int = 0
    content: Content = _EMPTY  # a file's data, or a symlink's target
    device: tuple[int, int] = (0, 0)
    xattrs: Mapping[bytes, bytes] = field(default_factory=lambda: NO_XATTRS)
    children: dict[bytes, "Node"] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def read(self) -> bytes:
        return self.content.read(0, self.size)


def new_folder(permissions: int = 0o755) -> Node:
    return Node(stat.S_IFDIR | permissions)


def new_file(data: bytes, permissions: int = 0o644) -> Node:
    return Node(stat.S_IFREG | permissions, size=len(data), content=InMemory(data))


def new_symlink(target: bytes) -> Node:
    return Node(stat.S_IFLNK | 0o777, size=len(target), content=InMemory(target))


def show(path: Sequence[bytes]) -> str:
    return printable(b"/" + b"/".join(path))


def split_path(name: bytes) -> TreePath:
    path = tuple([each for each in name.split(b"/") if each and each != b"."])
    if b".." in path or b"\0" in name:
        raise BuildError(f"the path {printable(name)} is refused: it contains `..` or a NUL")
    if len(name) > MAX_NAME and max(map(len, path), default=0) > MAX_NAME:
        raise BuildError(f"{printable(name[:80])}... has a name of more than {MAX_NAME} bytes")
    return path


def resolve(root: Node, path: Sequence[bytes], *, make_folders: bool = False) -> Node | None:
    """Resolve a path, following symlinks as a process rooted at `root` would.

    With `make_folders`, any component that is missing or is not a folder becomes a folder.
    """
    stack, hops, made = [root], 0, 0
    remaining = list(reversed(path))
    while remaining:
        name = remaining.pop()
        if name == b"..":
            del stack[max(len(stack) - 1, 1) :]
            continue
        node = stack[-1].children.get(name)
        if node is not None and node.children:  # fast path for the usual case
            stack.append(node)
            continue
        if node is not None and node.is_symlink:
            hops += 1
            if hops > MAX_SYMLINK_HOPS:
                if make_folders:
                    raise BuildError(f"{show(path)} is a loop of symlinks")
                return None
            target = node.read()
            if target.startswith(b"/"):
                del stack[1:]
            remaining += [each for each in reversed(target.split(b"/")) if each not in (b"", b".")]
            continue
        if make_folders and (node is None or not node.is_folder):
            if len(name) > MAX_NAME:
                raise BuildError(f"{show(path)} leads to a name of more than {MAX_NAME} bytes")
            if (made := made + 1) > len(path) + MAX_SYMLINK_HOPS:
                raise BuildError(
                    f"{show(path)} leads through a symlink to too many missing folders"
                )
            node = stack[-1].children[name] = new_folder()
        if node is None:
            return None
        stack.append(node)
    return stack[-1]


def ensure_folder(root: Node, path: Sequence[bytes]) -> Node:
    folder = resolve(root, path, make_folders=True)
    assert folder is not None
    return folder


def lookup(root: Node, path: TreePath) -> Node | None:
    """Resolve a path without following a final symlink."""
    parent = resolve(root, path[:-1])
    return parent.children.get(path[-1]) if parent and path else parent


def walk(root: Node) -> Iterator[tuple[TreePath, Node, Node]]:
    """Yield each path with its node and parent: a folder's sorted entries, then their contents."""
    yield (), root, root
    pending: list[tuple[TreePath, Node]] = [((), root)]
    while pending:
        path, folder = pending.pop()
        if len(path) >= MAX_DEPTH:  # symlinks can place an entry deeper than its name suggests
            raise UnsupportedError(f"the image has folders more than {MAX_DEPTH} deep")
        entries = [((*path, name), folder.children[name]) for name in sorted(folder.children)]
        for child_path, child in entries:
            yield child_path, child, folder
        pending += [entry for entry in reversed(entries) if entry[1].children]


def clone(root: Node) -> Node:
    """Copy a tree's folders, so that its entries can be changed. Other nodes are shared."""
    pending = [top := replace(root)]
    while pending:
        folder = pending.pop()
        folder.children = {
            name: replace(node) if node.is_folder else node
            for name, node in folder.children.items()
        }
        pending += [node for node in folder.children.values() if node.is_folder]
    return top


def blocks_of(node: Node) -> Iterator[bytes]:
    return (node.content.read(at, min(MIB, node.size - at)) for at in range(0, node.size, MIB))


def tree_digest(root: Node, *, times: bool = True) -> str:
    """Hash a tree's names, attributes, hard links and contents.

    Each aligned MiB of zeros is hashed only by its place, so holes are free and equal to zeros.
    """
    hasher, numbers = hashlib.sha256(), dict[Node, int]()
    zeros: list[tuple[int, int, int]] = []  # a node's number, a start and an end
    for path, node, _ in walk(root):
        is_new = node not in numbers
        attributes = node.mode, node.uid, node.gid, node.size, node.device, storable_xattrs(node)
        number = numbers.setdefault(node, len(numbers))
        hasher.update(repr((path, number, attributes, times and node.mtime_ns)).encode())
        if is_new and node.size:
            position, tail = 0, node.size - node.size % MIB
            for offset, block in nonzero_windows(node.content, tail, MIB):
                if position < offset:
                    zeros.append((number, position, offset))
                hasher.update(block)
                position = offset + MIB
            if position < tail:
                zeros.append((number, position, tail))
            hasher.update(node.content.read(tail, node.size - tail))
    if zeros:  # hashed apart, so that no file's content can pass for this list
        hasher = hashlib.sha256(repr([hasher.digest(), zeros]).encode())
    return hasher.hexdigest()


def count_links(root: Node) -> dict[Node, int]:
    """Return the link count of every node, in the order of `walk`."""
    links: dict[Node, int] = {}
    for path, node, parent in walk(root):
        if node.is_folder:
            links[node] = 2
            links[parent] += bool(path)
        else:
            links[node] = links.get(node, 0) + 1
    return links


def storable_xattrs(node: Node, *, verbatim: bool = False) -> list[tuple[int, bytes, bytes]]:
    """Return each attribute's namespace number, remaining name and value.

    EROFS and ext4 use the same numbers. `verbatim` is for a tree that a guest wrote, and keeps the
    attributes that are dropped from images.
    """
    return [
        (number, name.removeprefix(prefix), value)
        for name, value in sorted(node.xattrs.items())
        for prefix, number in _XATTR_NAMESPACES.items()
        if name.startswith(prefix) and (verbatim or not name.startswith(_UNWANTED_XATTRS))
    ]


def entry_type(node: Node) -> int:
    """Return the file type code for a folder entry, which EROFS and ext4 share."""
    return _ENTRY_TYPES[stat.S_IFMT(node.mode)]


def device_number(node: Node) -> int:
    major, minor = node.device
    return (minor & 0xFF) | (major << 8) | ((minor & ~0xFF) << 12)


_ENTRY_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}
