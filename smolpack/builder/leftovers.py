"""Detects what `init` steps leave in their VM that is not on its disks, and so cannot be cached."""

import re

from smolpack.errors import Error
from smolpack.guest import lifecycle
from smolpack.guest.file_client import FileClient
from smolpack.guest.file_entry import Entry, Item
from smolpack.guest.file_operations import walk
from smolpack.guest.process import Call
from smolpack.guest.protocol import MAX_BLOCK, Ask, Program, Request
from smolpack.machine.running import RunningMachine

_CHILDREN = "/proc/1/task/1/children"  # a background process becomes a child of the guest's init
_KERNEL_STATE = (
    *("/proc/1/mountinfo", "/proc/swaps", "/proc/partitions", "/proc/sys/kernel/hostname"),
    *("/proc/net/route", "/proc/sysvipc/shm", "/proc/sysvipc/sem", "/proc/sysvipc/msg"),
)
# The kernel has too many settings to read, so the step's text stands in for them.
_SETS_KERNEL = re.compile(
    r"(?<![\w.-])(?:sysctl|modprobe|insmod|ip6?tables|nft|ip|ifconfig|tc)\s"
    r"""|(?:>|\btee\b[^/]*)\s*["']?(?:/proc)?/sys/"""
)


class Leftovers:
    """Compares a machine with its state before the first step."""

    def __init__(self, machine: RunningMachine) -> None:
        self._machine = machine
        self._kernel_was_set = False
        self._folders: set[tuple[str, ...]] | None = None
        self._children, *self._kernel = self._read_kernel()
        self._files = self._list_memory()
        self._folders = {path for path, (kind, *_) in self._files.items() if kind == "folder"}

    def exist_after(self, step: str) -> bool:
        """Return whether a new VM on the same disks would differ. Call this after every step."""
        self._kernel_was_set |= bool(_SETS_KERNEL.search(step))
        children, *kernel = self._read_kernel()
        if self._kernel_was_set or kernel != self._kernel or self._has_new_process(children):
            return True
        try:
            return self._list_memory() != self._files
        except Error:  # the step has removed or filled one of the folders
            return True

    def _read_kernel(self) -> list[bytes]:
        return lifecycle.read_files(self._machine.channel, [_CHILDREN, *_KERNEL_STATE], MAX_BLOCK)

    def _has_new_process(self, children: bytes) -> bool:
        if children:  # the SSH agent's relay is one of them
            return not set(children.split()) <= set(self._children.split())
        # A kernel may lack that file. This request succeeds if any process is left.
        return not self._machine.channel.call([Request(Ask.SIGNAL_ALL, (0,))])[-1].status

    def _list_memory(self) -> dict[tuple[str, ...], tuple[object, ...]]:
        process = self._machine.spawn(Call(workdir="/", user="0", program=Program.FILE_SERVER))
        try:
            client = FileClient(process)
            return {
                (top, *names): _state(entry)
                for top in lifecycle.IN_MEMORY
                for names, entry in self._walk(client, top)
                if "/".join((top, *names[:1])) != lifecycle.OWN_FILES
            }
        finally:
            process.kill()
            process.wait()

    def _walk(self, client: FileClient, top: str) -> list[Item]:
        def is_known(names: tuple[str, ...]) -> bool:  # a new folder is a leftover already
            return self._folders is None or (top, *names) in self._folders

        return walk(client, top, client.status(top, follow=True), is_known)


def _state(entry: Entry) -> tuple[object, ...]:
    """A folder's size and time are left out, since a temporary file changes them."""
    contents = (entry.size, entry.mtime_ns) if entry.kind == "file" else entry.target
    return entry.kind, entry.mode, entry.uid, entry.gid, contents
