"""Makes some of a machine's paths what they are in a bundle, by writing only what differs."""

import posixpath
import stat
from collections.abc import Iterable, Iterator, Sequence

from smolpack.bundle.diff import Change, Compared, compared
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import absolute, fetch_pieces, open_view, pieces_of, read_sparsely
from smolpack.errors import UsageError
from smolpack.fs.overlay import WORKSPACE, File, View, shown_path
from smolpack.fs.tree import TreePath
from smolpack.guest.file_client import BY_PATH, CHANGES, KEEP_MODE, KEEP_TIME, Do, Request
from smolpack.guest.file_entry import to_bytes, to_text
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.machine.copy.from_bundle import path_of
from smolpack.machine.copy.rules import draft_name
from smolpack.machine.setup import Mount
from smolpack.support import report
from smolpack.support.text import format_count

_FILES_AT_ONCE, _SMALL_FILE = 1024, 64 << 10


def wanted_files(
    source: OpenedBundle, paths: Sequence[str], volumes: Sequence[Mount]
) -> list[File]:
    """Find the paths in the bundle, or raise. The result has no path that is inside another."""
    view = open_view(source)
    files = {(file := view.get(absolute(source, path), follow=False)).path: file for path in paths}
    for file in files.values():
        if not _is_on_disks(file, _mount_points(view, volumes)):
            raise UsageError(
                f"{shown_path(file.path)} is in a volume or in memory, which no checkpoint has"
            )
    return [
        file
        for path, file in sorted(files.items())
        if not any(path[:depth] in files for depth in range(len(path)))
    ]


def plan(present: OpenedBundle, wanted: Iterable[File], volumes: Sequence[Mount]) -> list[Compared]:
    """Return the changes that turn the machine's checkpoint into the wanted files, in order."""
    view, found = open_view(present), dict[str, Compared]()
    points = _mount_points(view, volumes)
    for top in wanted:
        old: File | None = view.root
        for depth, name in enumerate(top.path):
            if old and not old.is_folder:
                raise UsageError(
                    f"{shown_path(old.path)} is no longer a folder", "Restore that path instead."
                )
            if old is None:
                parent = top.view.get(b"/".join(top.path[:depth]))
                added = Change(path_of(parent), "added", "folder")
                found[added.path] = Compared(added, None, parent)
            old = old and old.child(name)
        for each in compared(old, top):
            if all(_is_on_disks(file, points) for file in (each.old, each.new) if file):
                found[each.change.path] = each
    _note_what_is_lost(found.values())
    return [each for each in found.values() if each.new is None or each.change.kind != "special"]


def orders(changes: Sequence[Compared]) -> Iterator[Request]:
    """Yield the requests for the guest's file server, which must run as root."""
    for change, old, new in reversed(changes):
        if old and (new is None or "type" in change.aspects):
            yield Request(Do.UNLINK, change.path, (old.is_folder,))
    files = [(each.change, each.new) for each in changes if each.new]
    name, linked = draft_name(), dict[object, str]()
    for place, (change, file) in enumerate(files):
        if place % _FILES_AT_ONCE == 0:
            some = (each for _, each in files[place : place + _FILES_AT_ONCE] if each.is_file)
            fetch_pieces(
                piece for each in some for piece in pieces_of(each.content, 0, _SMALL_FILE)
            )
        path = change.path
        draft = posixpath.join(posixpath.dirname(path), name)
        if file.is_folder:
            if change.status == "added" or "type" in change.aspects:
                yield Request(Do.FOLDER, path, (0o700,))
        elif (first := linked.setdefault(_inode_of(file), path)) != path:
            yield Request(Do.HARD_LINK, draft, data=to_bytes(first))
            yield Request(Do.RENAME, path, data=to_bytes(draft))
        else:
            yield from _write(file, path, draft)
            yield from _finish(file, path, draft)
    for change, file in reversed(files):  # last, since each new file changes its folder's time
        if file.is_folder:
            yield from _finish(file, change.path, change.path)


def _write(file: File, path: str, draft: str) -> Iterator[Request]:
    if file.is_symlink:
        yield Request(Do.LINK, path, (), draft, file.target() or b"")
        return
    yield Request(Do.OPEN, path, (0o600,), draft)
    for block in read_sparsely(file.content, 0, file.status.size):
        if isinstance(block, int):
            yield Request(Do.SKIP, path, (block,))
        else:
            for at in range(0, len(block), MAX_BLOCK):
                yield Request(Do.APPEND, path, data=block[at : at + MAX_BLOCK])


def _finish(file: File, path: str, written_as: str) -> Iterator[Request]:
    mode, uid, gid, mtime_ns, *_ = file.status
    owner = CHANGES.pack(-1, uid, gid, -1, *KEEP_TIME, *KEEP_TIME)
    yield Request(Do.CHANGE, written_as, (BY_PATH, False), data=owner)  # this clears setuid
    permissions = KEEP_MODE if file.is_symlink else stat.S_IMODE(mode)
    yield Request(Do.FINISH, path, (permissions, *divmod(mtime_ns, 10**9)))


def _inode_of(file: File) -> object:
    inode = file.inode
    return (inode.filesystem, inode.number) if inode and inode.links > 1 else file


def _mount_points(view: View, volumes: Sequence[Mount]) -> list[TreePath]:
    found = ((view.find(path := to_bytes(each.guest)), path) for each in volumes)
    return [file.path if file else tuple(filter(None, path.split(b"/"))) for file, path in found]


def _is_on_disks(file: File, points: Sequence[TreePath]) -> bool:
    is_covered = any(file.path[: len(each)] == each for each in points)
    return file.mount in (None, WORKSPACE) and not is_covered


def _note_what_is_lost(changes: Iterable[Compared]) -> None:
    special, with_attributes = [], []
    for change, _, new in changes:
        if new and change.kind == "special":
            special += [] if stat.S_ISSOCK(new.status.mode) else [new]
        elif new and ("xattrs" in change.aspects or (not new.is_folder and new.xattrs())):
            with_attributes.append(new)
    for files, what in (
        (special, "devices and FIFOs"),
        (with_attributes, "extended attributes, such as capabilities and ACLs,"),
    ):
        if files:
            first, count = (
                to_text(b"/" + b"/".join(files[0].path)),
                format_count(len(files), "path"),
            )
            report.note(f"only `rollback` restores {what} as in {first!r} ({count} in all)")
