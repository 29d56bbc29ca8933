"""Merge a machine's three disks into the view that the guest sees, as in spec/machine.md."""

import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from smolpack.errors import NotFoundError, UnsupportedError
from smolpack.fs.content import InMemory, Sparse
from smolpack.fs.inode_read import Disk, Inode, Status
from smolpack.fs.tree import FIXED_TIME, TreePath, show
from smolpack.limits import MAX_DEPTH, MAX_FILES, MAX_SYMLINK_HOPS

OVERLAY_XATTRS = b"trusted.overlay."
OPAQUE, REDIRECT = OVERLAY_XATTRS + b"opaque", OVERLAY_XATTRS + b"redirect"
WORKSPACE = b"workspace"
# The other folders of the workspace disk, which the view does not show.
STAGED, SENT, CONTAINERS = b"staged", b"sent", b"containers"
# The launcher's mount points, with their permissions. Only the workspace is persistent.
_MOUNTS = {
    b"proc": 0o555,
    b"sys": 0o555,
    b"dev": 0o755,
    b"tmp": 0o1777,
    b"run": 0o755,
    WORKSPACE: 0o755,
}
SEEDED = (b"tmp", b"run")  # these start with the files that the overlay has there

_PATH_BYTES = 256  # a file counts once more for each this many bytes of memory that its path uses
_NO_CONTENT = Sparse(InMemory(b""), [])


class File:
    """A file of any type in the merged view.

    `upper` is its inode on the delta or the workspace, and `lower` is its inode on the rootfs.
    `mount` names the mount that holds the file, or is None for a file in the overlay.
    """

    def __init__(
        self,
        view: "View",
        path: TreePath,
        upper: Inode | None,
        lower: Inode | None = None,
        mount: bytes | None = None,
    ) -> None:
        self.view, self.path, self.upper, self.lower, self.mount = view, path, upper, lower, mount
        # The overlay's root comes from the delta, even if the delta is blank.
        self.inode = upper or (lower if path else None)
        if mount in SEEDED and path in view.mounts:  # the launcher sets its owner and mode
            self.inode = None
        self.is_in_overlay = mount is None or mount in SEEDED
        blank = stat.S_IFDIR | _MOUNTS.get(mount or b"", 0o755)
        self.status = self.inode.status if self.inode else Status(blank, 0, 0, FIXED_TIME)
        self.is_folder = stat.S_ISDIR(self.status.mode)
        self.is_file = stat.S_ISREG(self.status.mode)
        self.is_symlink = stat.S_ISLNK(self.status.mode)

    @property
    def content(self) -> Sparse:
        return self.inode.content if self.inode else _NO_CONTENT

    def target(self) -> bytes | None:
        return self.inode.target() if self.inode and self.is_symlink else None

    def xattrs(self) -> dict[bytes, bytes]:
        stored = self.inode.xattrs() if self.inode else {}
        if not self.is_in_overlay:
            return stored
        return {name: each for name, each in stored.items() if not name.startswith(OVERLAY_XATTRS)}

    def names(self) -> set[bytes]:
        """Return the names that may be in the folder. Use `child` to check each one."""
        lower = self.lower.entries if self.lower and self.is_folder else ()
        return {*self.upper_names(), *lower}

    def upper_names(self) -> set[bytes]:
        upper = self.upper.entries if self.upper and self.is_folder else ()
        return {*upper, *self.ways_to_mounts()}

    def ways_to_mounts(self) -> set[bytes]:
        depth = len(self.path)
        points = (*self.view.mounts, *self.view.binds)
        return {each[depth] for each in points if each[:depth] == self.path != each}

    def child(self, name: bytes) -> "File | None":
        path = (*self.path, name)
        if not self.is_folder:
            return None
        if len(path) > MAX_DEPTH:
            raise UnsupportedError(f"the bundle has folders more than {MAX_DEPTH} deep")
        if path in self.view.binds:
            return self.view.binds[path]
        mount = self.view.mounts.get(path)
        if mount and mount not in SEEDED:
            top = self.view.workspace() if mount == WORKSPACE else None
            return File(self.view, path, top, mount=mount)
        upper = self.upper.child(name) if self.upper else None
        if not self.is_in_overlay:
            return File(self.view, path, upper, mount=self.mount) if upper else None
        if upper is None:
            lower = self.lower.child(name) if self.lower else None
        else:
            lower = self._merging_with(upper, name) if upper.is_folder else None
        top = upper or lower
        if mount and not (top and top.is_folder):
            return File(self.view, path, None, mount=mount)
        if top is None or is_whiteout(top):
            return None
        if lower and lower.is_folder:
            lower.filesystem.claim("renamed folder", lower.number, hash(path))
        return File(self.view, path, upper, lower, mount or self.mount)

    def children(self, names: Iterable[bytes] | None = None) -> dict[bytes, "File"]:
        """Return the children sorted by name, fetching their inodes together."""
        wanted = sorted(self.names() if names is None else names) if self.is_folder else []
        weight = 1 + sum(len(name) + 8 for name in self.path) // _PATH_BYTES
        self.view.listed = checked_count(self.view.listed + weight * len(wanted))
        for layer in (self.upper, self.lower):
            if layer and wanted:
                layer.prefetch_children(wanted)
        return {name: child for name in wanted if (child := self.child(name))}

    def _merging_with(self, upper: Inode, name: bytes) -> Inode | None:
        xattrs = upper.xattrs()
        if xattrs.get(OPAQUE) == b"y":
            return None
        way = xattrs.get(REDIRECT, name)
        lower = self.view.root.lower if way.startswith(b"/") else self.lower
        names = way[1:].split(b"/") if way.startswith(b"/") else [way]
        if not all(names) or b"/" in names[0]:
            raise upper.filesystem.damaged(f"folder {upper.number} has a malformed redirect")
        for each in names:
            lower = lower.child(each) if lower and lower.is_folder else None
        return lower if lower and lower.is_folder else None


class View:
    """The merged view. Do not share filesystems between views. The workspace is opened lazily."""

    def __init__(
        self, lower: Inode, upper: Inode | None, workspace: Callable[[], Inode | None]
    ) -> None:
        self.workspace = cache(workspace)
        self.listed = 0  # includes whiteouts, which cost as much to read
        self.root = File(self, (), upper, lower)
        self.mounts: dict[TreePath, bytes] = {}
        self.binds: dict[TreePath, File | None] = {}  # a machine's volumes, which cover all else
        for name in _MOUNTS:
            # In some images a mount point is a symlink, and Linux mounts on its target.
            point = self.find(name)
            is_usable = point and point.is_folder and point.path and not point.mount
            self.mounts[point.path if point and is_usable else (name,)] = name

    def find(self, path: bytes, *, follow: bool = True) -> File | None:
        """Look up a path, resolving symlinks inside the view.

        Without `follow`, a final symlink is not resolved. A missing path or a symlink loop gives
        None.
        """
        stack, hops = [self.root], 0
        remaining = path.split(b"/")[::-1]
        while remaining:
            name = remaining.pop()
            if not stack[-1].is_folder:
                return None
            if name == b"..":
                del stack[max(len(stack) - 1, 1) :]
            elif name not in (b"", b"."):
                file = stack[-1].child(name)
                if file is None:
                    return None
                target = file.target() if remaining or follow else None
                if target is None:
                    stack.append(file)
                    continue
                hops += 1
                if hops > MAX_SYMLINK_HOPS:
                    return None
                if target.startswith(b"/"):
                    del stack[1:]
                remaining += target.split(b"/")[::-1]
        return stack[-1]

    def get(self, path: bytes, *, follow: bool = True) -> File:
        file = self.find(path, follow=follow)
        if file is None:
            raise NotFoundError(f"{shown_path([path.lstrip(b'/')])} is not in the bundle")
        return file


def is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.status.mode) and inode.status.device == (0, 0)


def walk(top: File) -> Iterator[File]:
    """Yield `top` and everything below it, in order, each folder just before its contents."""
    pending = [top]
    while pending:
        yield (file := pending.pop())
        children = list(file.children().values())
        prefetch_folders(children)
        pending += reversed(children)


def checked_count(count: int) -> int:
    if count > MAX_FILES:
        raise UnsupportedError(
            f"the bundle has more than {MAX_FILES} files, or too many with long paths"
        )
    return count


def prefetch_folders(files: Iterable[File]) -> None:
    folders = [file for file in files if file.is_folder]
    by_disk: dict[Disk, list[Inode]] = {}
    for inode in (each for folder in folders for each in (folder.upper, folder.lower) if each):
        by_disk.setdefault(inode.filesystem.disk, []).append(inode)
    for disk, inodes in by_disk.items():
        disk.prefetch(each for inode in inodes for each in inode.ranges())


def shown_path(path: Sequence[bytes]) -> str:
    """Format a path for a message: printable, on one line, and shortened if long."""
    text = show(path).replace("\n", "\\n")
    return text if len(text) <= 300 else f"{text[:150]}...{text[-150:]}"
