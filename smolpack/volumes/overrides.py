"""Owners, modes and extended attributes: what the guest sees, and what the host's files get.

Whatever would be unsafe or impossible on the host is kept in an extended attribute instead: another
owner, a setuid bit, a mode that would lock the server out, or that a file is a FIFO or a socket.
"""

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from smolpack.volumes.protocol import failure
from smolpack.volumes.system import xattr

Owner = tuple[int, int]
Outcome = TypeVar("Outcome")

PLACEHOLDERS = (stat.S_IFIFO, stat.S_IFSOCK)  # the host has an empty file for each of these

_OURS = b"user.smolpack."
_OVERRIDE = _OURS + b"stat"
_SET_ID = stat.S_ISUID | stat.S_ISGID


class Override(NamedTuple):
    """How a file differs from the host's. None means no difference."""

    owner: Owner | None = None
    mode: int | None = None

    def encode(self) -> bytes:
        owner = b"%d:%d" % self.owner if self.owner else b":"
        return owner + (b":" if self.mode is None else b":%o" % self.mode)

    @classmethod
    def decode(cls, data: bytes) -> "Override":
        """Parse `UID:GID:MODE`. Anything malformed means no difference."""
        match = re.fullmatch(rb"(?:(\d{1,10}):(\d{1,10})|:):([0-7]{1,6})?", data)
        if not match or any(int(each or 0) >= (1 << 32) - 1 for each in match.group(1, 2)):
            return NO_OVERRIDE
        owner = (int(match[1]), int(match[2])) if match[1] else None
        return cls(owner, int(match[3], 8) & 0xFFFF if match[3] else None)


NO_OVERRIDE = Override()


def host_mode(mode: int) -> int:
    """Return the permissions on the host of a file that has this type and mode in the guest."""
    return mode & 0o1777 | 0o700 if stat.S_ISDIR(mode) else mode & 0o777 | 0o400


def guest_mode(status: os.stat_result, override: Override) -> int:
    if override.mode is None:
        return status.st_mode
    kind, wanted = stat.S_IFMT(status.st_mode), stat.S_IFMT(override.mode)
    if kind == stat.S_IFREG and not status.st_size and wanted in PLACEHOLDERS:
        kind = wanted
    # A later chmod on the host wins.
    is_current = host_mode(override.mode) & 0o777 == status.st_mode & 0o777
    return kind | stat.S_IMODE(override.mode if is_current else status.st_mode)


def without_set_id(mode: int, *, is_in_group: bool) -> int:
    """Return the mode that a change of owner leaves, or a write by an unprivileged user."""
    return mode & ~(stat.S_ISUID if is_in_group and not mode & stat.S_IXGRP else _SET_ID)


def disarm(descriptor: int) -> None:
    """Clear the host's own setuid bits before a guest writes. Root's writes would keep them."""
    if (mode := os.fstat(descriptor).st_mode) & _SET_ID:
        os.fchmod(descriptor, mode & 0o777)


def as_if_writable(descriptor: int, action: Callable[[], Outcome]) -> Outcome:
    """Run an action that needs write permission. The guest has checked its own user's rights."""
    try:
        return action()
    except PermissionError:
        status = os.fstat(descriptor)
        if status.st_mode & stat.S_IWUSR or status.st_uid != os.geteuid():
            raise
    mode = status.st_mode & (0o3777 if stat.S_ISDIR(status.st_mode) else 0o777)
    os.fchmod(descriptor, mode | stat.S_IWUSR)
    try:
        return action()
    finally:
        os.fchmod(descriptor, mode)


def read_override(descriptor: int) -> Override:
    try:
        return Override.decode(xattr.getxattr(descriptor, _OVERRIDE))
    except OSError:
        return NO_OVERRIDE


def write_override(descriptor: int, override: Override) -> None:
    if override == NO_OVERRIDE:
        as_if_writable(descriptor, lambda: xattr.removexattr(descriptor, _OVERRIDE))
    else:
        as_if_writable(descriptor, lambda: xattr.setxattr(descriptor, _OVERRIDE, override.encode()))


def stored_name(name: bytes) -> bytes:
    """Rename the attributes that carry privileges, so that they mean nothing on the host."""
    if name.startswith((b"trusted.", b"security.", _OURS)):
        return _OURS + name
    if not name.startswith(b"user."):
        raise failure(errno.EOPNOTSUPP)
    return name


def get_attribute(descriptor: int, stored: bytes) -> bytes:
    return xattr.getxattr(descriptor, stored)


def has_capabilities(descriptor: int) -> bool:
    with suppress(OSError):
        return bool(get_attribute(descriptor, stored_name(b"security.capability")))
    return False


def set_attribute(descriptor: int, stored: bytes, value: bytes, flags: int) -> None:
    exists = False
    with suppress(OSError):
        exists = xattr.getxattr(descriptor, stored) is not None
    if flags & (1 if exists else 2):  # Linux's XATTR_CREATE and XATTR_REPLACE
        raise failure(errno.EEXIST if exists else errno.ENODATA)
    as_if_writable(descriptor, lambda: xattr.setxattr(descriptor, stored, value))


def remove_attribute(descriptor: int, stored: bytes) -> None:
    as_if_writable(descriptor, lambda: xattr.removexattr(descriptor, stored))


def list_attributes(descriptor: int, *, is_root: bool) -> list[bytes]:
    stored = map(os.fsencode, xattr.listxattr(descriptor))
    names = (
        each.removeprefix(_OURS)
        for each in stored
        if each.startswith(b"user.") and each != _OVERRIDE
    )
    return [each for each in names if is_root or not each.startswith(b"trusted.")]
