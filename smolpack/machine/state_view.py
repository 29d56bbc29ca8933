"""Finds and compares the files of a machine's state, with its volumes in their places."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import NoReturn

from smolpack.bundle.diff import Compared, compared
from smolpack.bundle.view import PartDisk, absolute, disk_root, open_view
from smolpack.errors import NotFoundError
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.overlay import SEEDED, STAGED, WORKSPACE, File, shown_path
from smolpack.fs.tree import TreePath
from smolpack.guest.file_entry import to_bytes
from smolpack.machine.setup import Mount
from smolpack.machine.state import MachineState, Readable
from smolpack.machine.sync.staging import COPY, key_of
from smolpack.support import report

_VOLUME = b"volume"


def file_in(state: MachineState, path: str, *, follow: bool) -> File:
    """Look up a guest path. Raise if it does not exist, or is not on the machine's disks."""
    (files,) = _open_together([state])
    return files.find(path, follow=follow) or files.fail(path)


def differences(old: Readable, new: Readable, path: str) -> Iterator[Compared]:
    """List the changes between two sources, of which at least one is a machine's state."""
    before, after = _open_together([old, new])
    pair = before.find(path, follow=False), after.find(path, follow=False)
    return compared(*pair) if any(pair) else after.fail(path)


def _open_together(sources: Sequence[Readable]) -> list["_Files"]:
    """Give every source the same volumes, so that a volume does not count as a difference."""
    states = [each for each in sources if isinstance(each, MachineState)]
    sides = [_Files(each, states[-1].name) for each in sources]
    volumes = {each.guest: (state.name, each) for state in states for each in state.volumes}
    kept = {path for state in states for path in state.kept_folders} - volumes.keys()
    # These are found first, because the volumes will hide them.
    own = [{path: side.view.find(to_bytes(path)) for path in kept} for side in sides]
    for path in sorted({*volumes, *kept}):  # a folder sorts before those inside it
        if path in kept:
            for side, folders in zip(sides, own, strict=True):
                if (folder := folders[path]) and folder.is_folder:
                    side.keep(folder)
            continue
        name, volume = volumes[path]
        copies = [side.staged_copy(volume) for side in sides]
        for side, copy in zip(sides, copies, strict=True):
            side.mount(name, volume, copy if all(copies) else None)
    return sides


class _Files:
    def __init__(self, source: Readable, machine: str) -> None:
        self._source, self._machine = source, machine
        self._bundle = source.bundle if isinstance(source, MachineState) else source
        self._disks = source.disks if isinstance(source, MachineState) else {}
        self._left_out: dict[TreePath, tuple[str, str]] = {}  # with the reason, and a hint
        self.view = open_view(self._bundle, instead=self._disks)

    def staged_copy(self, volume: Mount) -> File | None:
        disk = self._disks.get("workspace")
        if not volume.staged or not (disk or "workspace" in self._bundle.config.parts):
            return None
        file: File | None = disk_root(Ext4(PartDisk(self._bundle, "workspace", disk), "workspace"))
        for name in (STAGED, key_of(volume).encode(), COPY.encode()):
            file = file and file.child(name)
        return file

    def keep(self, folder: File) -> None:
        """Show a folder that is on the machine's own disks, even if it is in /tmp or a volume."""
        mount = None if folder.mount in SEEDED else folder.mount
        self.view.binds[folder.path] = File(
            self.view, folder.path, folder.upper, folder.lower, mount
        )

    def mount(self, machine: str, volume: Mount, copy: File | None) -> None:
        guest = to_bytes(volume.guest)
        point = self.view.find(guest)
        path = point.path if point else tuple(filter(None, guest.split(b"/")))
        if copy:
            self.view.binds[path] = File(self.view, path, copy.inode, mount=WORKSPACE)
            return
        empty = File(self.view, path, None, mount=_VOLUME)
        self.view.binds[path] = None if os.path.isfile(volume.host) else empty
        if volume.staged:
            self._left_out[path] = (
                "a staged volume that had not been copied yet",
                f"Run `smolpack sync {machine} --dry-run` to list its edits.",
            )
        else:
            where = shown_path([os.fsencode(volume.host)])
            self._left_out[path] = "a volume on the host", f"Read it at {where}."

    def find(self, path: str, *, follow: bool) -> File | None:
        whole = absolute(self._source, path)
        file = self.view.find(whole, follow=follow)
        if file is None or file.mount not in (None, WORKSPACE):
            self._refuse_if_elsewhere(whole)
        for point, (what, hint) in self._left_out.items():
            if file and point[: len(file.path)] == file.path:
                report.note(f"{shown_path(point)} is left out, because it is {what}. {hint}")
        return file

    def fail(self, path: str) -> NoReturn:
        raise NotFoundError(f"{_shown(absolute(self._source, path))} is not in {self._machine}")

    def _refuse_if_elsewhere(self, whole: bytes) -> None:
        way, name = whole, b""
        while (nearest := self.view.find(way)) is None:
            way, name = posixpath.split(way.rstrip(b"/"))
        inside = (*nearest.path, name)
        for point, (what, hint) in self._left_out.items():
            if inside == point or (nearest.mount == _VOLUME and nearest.path == point):
                raise NotFoundError(f"{shown_path(point)} is {what}", hint)
        if nearest.mount not in (None, WORKSPACE):
            raise NotFoundError(
                f"{_shown(whole)} is not on the disks of {self._machine}",
                "The guest keeps it in memory. Read it with `smolpack cp` or `smolpack exec`.",
            )


def _shown(path: bytes) -> str:
    return shown_path([path.lstrip(b"/")])
