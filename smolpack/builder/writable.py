"""Builds a bundle's delta and workspace from the image's /workspace and from what `init` writes."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from smolpack.builder import rootfs, shipped
from smolpack.bundle.disk_cache import part_file, write_part
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UnsupportedError
from smolpack.format.config import PartRef
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.ext4.scrub import ScrubbedDisk
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.inode_read import Range
from smolpack.fs.tree import Node, resolve
from smolpack.fs.upper_tree import read_tree
from smolpack.guest import lifecycle, pausing, steps
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import Ask, Request
from smolpack.launcher.vm_config import Disk
from smolpack.library.ingest import disk_spans, store_part
from smolpack.library.library import Library
from smolpack.machine.host_values import HostValues
from smolpack.machine.layers import DISK_FOLDERS, format_blank, wanted_size
from smolpack.machine.running import RunningMachine
from smolpack.machine.setup import Setup
from smolpack.support import report
from smolpack.support.files import ranges_to_read

_DISK = "disks/workspace"  # as the guest's init sees it
_FREEZE, _THAW = 0xC0045877, 0xC0045878


def take_workspace(
    library: Library, root: Node, size: int, *, is_final: bool
) -> dict[str, PartRef]:
    """Move the tree's /workspace to the workspace disk, which would otherwise hide it.

    Unless `is_final` is set, `InitMachine` writes the list of shipped files later.
    """
    lower = resolve(root, (b"workspace",))
    if lower is None:
        return {}
    folder, lower.children = dataclasses.replace(lower), {}
    rootfs.prefetch(folder)
    folders = {b"workspace": folder}
    if is_final and folder.children:
        data = shipped.encode_list(shipped.list_tree(folder))
        folders[shipped.FOLDER] = shipped.list_folder(data)
    with library.scratch() as scratch:
        with (scratch / "workspace").open("xb") as file:
            write_ext4(file.fileno(), size, "workspace", folders)
        return _store_disk(library, scratch / "workspace")


class InitMachine:
    """A VM for `init` steps. It writes straight to disk files, which can be stored at any step."""

    def __init__(self, draft: OpenedBundle, setup: Setup, host_values: HostValues) -> None:
        self._library, settings = draft.library, draft.config.settings
        with ExitStack() as stack:
            self._folder = stack.enter_context(draft.library.scratch())
            rootfs_size = draft.config.parts["rootfs"].size
            disks = {"rootfs": Disk(part_file(draft, "rootfs"), rootfs_size)}
            for name in WRITABLE_DISKS:
                size = wanted_size(name, settings)
                with (self._folder / name).open("xb") as file:
                    if name in draft.config.parts:
                        write_part(draft.part(name), file.fileno(), lambda _: None)
                    else:
                        format_blank(name, size, file.fileno())
                disks[name] = Disk(self._folder / name, size, direct=True)
            self.running = stack.enter_context(RunningMachine(draft, setup, host_values, disks))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @contextmanager
    def frozen(self, *, is_last: bool) -> Iterator[None]:
        """Leave the disks clean during the block. After the last step, every process is killed."""
        channel = self.running.channel
        if is_last:
            if any(each.staged for each in self.running.setup.grants.volumes):
                from smolpack.machine.sync.staging import discard  # few builds need it

                channel.call([Request(Ask.END_ALL)])
                discard(channel)
            lifecycle.shut_down_disks(channel)
        else:
            steps.perform(channel, lifecycle.freezes())
        yield
        if not is_last:
            pausing.thaw_disks(channel)

    def disks_hold(self, values: Sequence[bytes]) -> bool:
        """Return whether any of the values would be stored with the frozen disks."""
        for name in WRITABLE_DISKS if values else ():
            with (self._folder / name).open("rb") as file:
                disk, window = _scrubbed(file.fileno()), b""
                for span in disk_spans(file.fileno(), os.fstat(file.fileno()).st_size, disk.read):
                    window = window[-max(map(len, values)) :] + span.read() if span.read else b""
                    if any(value in window for value in values):
                        return True
        return False

    def store_disks(self) -> dict[str, PartRef]:
        """Store the frozen disks, and return those that are not empty."""
        _list_shipped(self.running.channel, self._folder / "workspace")
        return {
            name: part
            for disk in WRITABLE_DISKS
            for name, part in _store_disk(self._library, self._folder / disk).items()
        }


def _list_shipped(channel: Channel, path: Path) -> None:
    """Have the guest write the shipped list, so that its frozen disk is otherwise unchanged."""
    data = b""
    with path.open("rb") as file:
        root = Ext4(FileDisk(file.fileno()), "workspace").root
        old = shipped.read_list(root)  # from an earlier step
        with suppress(UnsupportedError):  # too many files to list
            if (top := root.child(b"workspace")) and top.entries:
                data = shipped.encode_list(shipped.list_tree(read_tree(top), verbatim=True))
    if data == old:
        return
    folder = f"{_DISK}/{shipped.FOLDER.decode()}"
    removals = [
        steps.Step("replace its list", Request(Ask.REMOVE, (), (f"{folder}/{name.decode()}",)))
        for name in shipped.pieces_of_list(old)
    ]
    writes = [
        steps.write(f"{folder}/{name.decode()}", piece, 0o644)
        for name, piece in shipped.pieces_of_list(data).items()
    ]
    thaw = steps.ioctl("thaw its workspace", _DISK, _THAW)
    freeze = steps.ioctl("freeze its workspace", _DISK, _FREEZE)
    for step in (thaw, steps.make_folder(folder), *removals, *writes, freeze):
        steps.perform(channel, [step])


class FileDisk:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def data_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return ranges_to_read(self._descriptor, start, end)

    def prefetch(self, ranges: Iterable[Range]) -> None:
        pass


def _scrubbed(descriptor: int) -> ScrubbedDisk:
    def read(offset: int, size: int) -> bytes:
        return os.pread(descriptor, size, offset).ljust(size, b"\0")

    return ScrubbedDisk(read, os.fstat(descriptor).st_size)


def _store_disk(library: Library, path: Path) -> dict[str, PartRef]:
    """Store a disk file as the part of the same name. An empty disk is left out."""
    with path.open("rb") as file:
        size, disk = os.fstat(file.fileno()).st_size, _scrubbed(file.fileno())
        if disk.holds_only_folders(len(DISK_FOLDERS[path.name])):
            return {}
        spans = disk_spans(file.fileno(), size, disk.read)
        with report.progress(f"Packing the {path.name}", None) as advance:
            return {path.name: store_part(library.chunks, spans, advance)}
