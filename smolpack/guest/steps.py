"""Single operations that the guest's init can perform, and a way to run them in batches."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from smolpack.errors import GuestError
from smolpack.guest.channel import Channel
from smolpack.guest.protocol import EEXIST, Ask, Request, describe_errno

# Linux mount flags.
READ_ONLY, NOSUID, NODEV, NOEXEC, REMOUNT, NOATIME, BIND = 1, 2, 4, 8, 32, 1024, 4096
MOVE, RECURSIVE, SHARED = 8192, 1 << 14, 1 << 20
INERT = NOSUID | NODEV | NOEXEC


class Step(NamedTuple):
    purpose: str  # completes "the guest cannot"
    request: Request
    harmless: int | None = 0  # an errno to ignore; None ignores all errors

    def tolerating(self, errno: int) -> "Step":
        return self._replace(harmless=errno)

    def optional(self) -> "Step":
        return self._replace(harmless=None)


def perform(channel: Channel, steps: Sequence[Step]) -> list[bytes]:
    """Run the steps in one round trip. A failed step does not stop the later ones."""
    replies = channel.call([step.request for step in steps])
    for step, reply in zip(steps, replies, strict=True):
        if step.harmless is not None and reply.status not in (0, -step.harmless):
            raise GuestError(f"the guest cannot {step.purpose}: {describe_errno(-reply.status)}")
    return [reply.data for reply in replies]


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> Step:
    request = Request(Ask.MOUNT, (flags,), (source, target, kind, options))
    return Step(f"mount {target.removeprefix('disks/')}" + (f" ({kind})" if kind else ""), request)


def ioctl(purpose: str, path: str, command: int, argument: bytes = b"") -> Step:
    return Step(purpose, Request(Ask.IOCTL, (command,), (path,), argument))


def write(path: str, data: bytes, create_mode: int = 0) -> Step:
    return Step(f"write {path}", Request(Ask.WRITE, (create_mode,), (path,), data))


def read(path: str, offset: int = 0) -> Step:
    return Step(f"read {path}", Request(Ask.READ, (offset,), (path,)), None)


def make_folder(path: str, mode: int = 0o755) -> Step:
    return Step(f"create {path}", Request(Ask.MAKE_FOLDER, (mode,), (path,)), EEXIST)


def make_folders(path: str) -> list[Step]:
    """Return the steps that create a folder and its parents."""
    first, *names = path.split("/")
    paths = itertools.accumulate([first, *(f"/{name}" for name in names if name)])
    return [make_folder(each) for each in paths if each]


def make_link(target: str, path: str) -> Step:
    return Step(f"link {path}", Request(Ask.MAKE_LINK, (), (target, path)))


def look_for(path: str) -> Request:
    """Return a request whose status is 0 if `path` is a file, without reading any of it."""
    return read(path, 1 << 40).request


def share_mounts() -> Step:
    """Let new mounts spread to other mount namespaces, as on a host that runs systemd."""
    return mount("", "/", "", RECURSIVE | SHARED)


def adopt(path: str, uid: int, gid: int) -> Step:
    return Step(f"change the owner of {path}", Request(Ask.ADOPT, (uid, gid), (path,)))


def set_clock() -> Step:
    return Step("set its clock", Request(Ask.SET_CLOCK, divmod(time.time_ns(), 10**9)))
