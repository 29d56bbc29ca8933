"""Learns from the host's kernel where files have changed.

Linux's inotify is used directly. It queues each change before the call that made it returns, so
reading its queue to the end is an exact barrier, and it watches only the folders that the guest has
seen. A library that watches whole trees from a thread offers neither.
"""

import ctypes
import os
import queue
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from smolpack.limits import KIB, MAX_VOLUME_WATCHES
from smolpack.volumes import system

MODIFIED, TOUCHED, CLOSED, MOVED_FROM, MOVED_TO, CREATED, DELETED = 2, 4, 8, 64, 128, 256, 512
OVERFLOW, WATCH_ENDED, IS_FOLDER = 0x4000, 0x8000, 0x40000000
ARRIVED, LEFT = CREATED | MOVED_TO, DELETED | MOVED_FROM

_NOT_AFTER_UNLINK = 0x4000000
_WANTED = MODIFIED | TOUCHED | CLOSED | ARRIVED | LEFT | _NOT_AFTER_UNLINK
_HINT = struct.Struct("=iIII")
_MAX_READS = 64  # more than the kernel's queue holds, so that a busy writer cannot keep us here
# NFS, SMB (three numbers), FUSE, 9p, Ceph and VirtualBox: others change these without our kernel.
_REMOTE_TYPES = (
    *(0x6969, 0x517B, 0xFF534D42, 0xFE534D42),
    *(0x65735546, 0x01021997, 0x00C36400, 0x786F4256),
)


class Hint(NamedTuple):
    watch: int
    mask: int
    cookie: int  # pairs the two halves of a rename
    name: bytes


class Inotify:
    """Raises OSError if the host has no inotify, or the user has too many of them."""

    def __init__(self) -> None:
        self.descriptor = system.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: set[int] = set()
        self._limit = MAX_VOLUME_WATCHES
        with suppress(OSError):
            allowed = int(Path("/proc/sys/fs/inotify/max_user_watches").read_bytes())
            self._limit = min(
                self._limit, allowed // 8
            )  # for other machines, and the user's editor

    def add(self, folder: int) -> int | None:
        """Watch an open folder. Return None if its changes would not all be reported."""
        record = ctypes.create_string_buffer(256)
        with suppress(OSError):
            system.call("fstatfs", folder, record)
            is_remote = struct.unpack_from("=I", record)[0] in _REMOTE_TYPES
            if not is_remote and len(self._watches) < self._limit:
                path = system.own_path(folder).encode()
                watch = system.call("inotify_add_watch", self.descriptor, path, _WANTED)
                self._watches.add(watch)
                return watch
        return None

    def remove(self, watch: int) -> None:
        self._watches.discard(watch)
        with suppress(OSError):  # its folder has been deleted
            system.call("inotify_rm_watch", self.descriptor, watch)

    def read(self) -> Iterator[Hint]:
        for _ in range(_MAX_READS):
            try:
                data, start = os.read(self.descriptor, 256 * KIB), 0
            except BlockingIOError:
                return
            while start < len(data):
                watch, mask, cookie, size = _HINT.unpack_from(data, start)
                start += _HINT.size + size
                yield Hint(watch, mask, cookie, data[start - size : start].rstrip(b"\0"))


class TreeWatcher:
    """Reports the folders in which something changed, a little later. It is for macOS."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.has_failed = False
        self.descriptor, self._bell = os.pipe()
        os.set_blocking(self.descriptor, False)
        self._folders: queue.SimpleQueue[set[str]] = queue.SimpleQueue()
        threading.Thread(target=self._watch, args=(paths,), daemon=True).start()

    def read(self) -> set[str]:
        with suppress(BlockingIOError):
            batches = [self._folders.get() for _ in os.read(self.descriptor, KIB)]
            return set().union(*batches)
        return set()

    def _watch(self, paths: Sequence[str]) -> None:
        import watchfiles

        try:
            for changes in watchfiles.watch(
                *paths, watch_filter=None, debounce=200, step=20, ignore_permission_denied=True
            ):
                self._report({os.path.dirname(path) for _, path in changes})
        finally:
            self.has_failed = True
            self._report(set())

    def _report(self, folders: set[str]) -> None:
        self._folders.put(folders)
        os.write(self._bell, b"!")
