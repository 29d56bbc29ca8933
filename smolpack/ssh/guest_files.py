"""The file operations of SFTP, carried out by a file server in the guest."""

import asyncio
import os
import posixpath
import stat
import struct
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import asyncssh
from asyncssh import SFTPAttrs, SFTPError, SFTPName, SFTPVFSAttrs

from smolpack.errors import Error
from smolpack.guest.file_client import (
    BY_PATH,
    CHANGES,
    ENOSYS,
    KEEP_TIME,
    MAX_PATH,
    SPACE,
    Answer,
    Do,
    FileClient,
    Request,
    failure,
    malformed,
    parse_status,
)
from smolpack.guest.file_entry import Entry, to_bytes, to_text
from smolpack.guest.process import Process
from smolpack.guest.protocol import EEXIST, ENOENT, MAX_BLOCK
from smolpack.support import report

Outcome = TypeVar("Outcome")

# Linux values, which may differ from the host's.
_EPERM, _EACCES, _ENOSPC = 1, 13, 28
_WRITE_ONLY, _READ_WRITE, _PATH_ONLY = 1, 2, 0o10000000
_OPEN_FLAGS = {
    asyncssh.FXF_CREAT: 0o100,
    asyncssh.FXF_EXCL: 0o200,
    asyncssh.FXF_TRUNC: 0o1000,
    asyncssh.FXF_APPEND: 0o2000,
}
_ERRORS: dict[int, Callable[[str], SFTPError]] = {
    ENOENT: asyncssh.SFTPNoSuchFile,
    _EPERM: asyncssh.SFTPPermissionDenied,
    _EACCES: asyncssh.SFTPPermissionDenied,
}
_TYPES = {
    "file": (stat.S_IFREG, asyncssh.FILEXFER_TYPE_REGULAR),
    "folder": (stat.S_IFDIR, asyncssh.FILEXFER_TYPE_DIRECTORY),
    "symlink": (stat.S_IFLNK, asyncssh.FILEXFER_TYPE_SYMLINK),
    "special": (0, asyncssh.FILEXFER_TYPE_SPECIAL),
}
_MAX_TIME = (1 << 32) - 1  # version 3 has 32 bits for a time
_MAX_OFFSET = 1 << 62


@dataclass
class Handle:
    descriptor: int
    path: str  # for messages

    def seek(self, offset: int, whence: int) -> int:
        """Tell asyncssh, which looks for holes in this way, that the rest of the file is data."""
        return offset if whence == os.SEEK_DATA else _MAX_OFFSET


class GuestFiles(asyncssh.SFTPServer):
    """asyncssh makes one call at a time, so the file server needs no lock."""

    def __init__(self, channel: Any, process: Process) -> None:
        # The base class serves the host's files. With this root, it cannot reach any.
        super().__init__(channel, chroot=os.fsencode(os.devnull))
        self._process = process

    def guest_path(self, path: bytes) -> str:
        return to_text(path) or "."

    def exit(self) -> None:
        self.channel.exit(0)  # scp fails unless it gets a code

    def format_user(self, uid: int | None) -> str:
        return str(uid)  # not the host's name for it

    def format_group(self, gid: int | None) -> str:
        return str(gid)

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> Handle:
        flags = sum(flag for bit, flag in _OPEN_FLAGS.items() if pflags & bit)
        if pflags & asyncssh.FXF_WRITE:
            flags |= _READ_WRITE if pflags & asyncssh.FXF_READ else _WRITE_ONLY
        return await self._open(self.guest_path(path), flags, _mode(attrs, 0o666))

    async def close(self, file_obj: Any) -> None:
        await self._ask(Request(Do.CLOSE, file_obj.path, (file_obj.descriptor,)))

    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        numbers = file_obj.descriptor, min(offset, _MAX_OFFSET), size
        return await self._ask(Request(Do.READ, file_obj.path, numbers))

    async def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        def request(start: int) -> Request:
            numbers = file_obj.descriptor, min(offset + start, _MAX_OFFSET)
            return Request(Do.WRITE, file_obj.path, numbers, data=data[start : start + MAX_BLOCK])

        def write_all(client: FileClient) -> None:
            # The replies are too small to fill a pipe, so all blocks can go in one round trip.
            answers = [client.ask(request(start)) for start in range(0, len(data), MAX_BLOCK)]
            for failed in [each for each in answers if each.outcome()]:
                _check(failed)

        await self._call(write_all)
        return len(data)

    async def fsync(self, file_obj: Any) -> None:
        await self._ask(Request(Do.SYNC, file_obj.path, (file_obj.descriptor,)))

    async def stat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._status(self.guest_path(path), follow=True))

    async def lstat(self, path: bytes) -> SFTPAttrs:
        return _attributes(await self._status(self.guest_path(path), follow=False))

    async def fstat(self, file_obj: Any) -> SFTPAttrs:
        return _attributes(await self._status(_link_to(file_obj), follow=True))

    async def exists(self, path: bytes) -> bool:
        request = Request(Do.STATUS, self.guest_path(path), (False,))
        return not await self._call(lambda client: client.ask(request).outcome())

    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(self.guest_path(path), BY_PATH, attrs)

    async def lsetstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(self.guest_path(path), BY_PATH, attrs, follow=False)

    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        await self._change(file_obj.path, file_obj.descriptor, attrs)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        def entries(client: FileClient) -> list[Entry]:
            found = client.entries(listing := client.ask(Request(Do.LIST, self.guest_path(path))))
            _check(listing)
            return found

        for entry in await self._call(entries):
            yield SFTPName(to_bytes(entry.name), attrs=_attributes(entry))

    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._ask(Request(Do.FOLDER, self.guest_path(path), (_mode(attrs, 0o777),)))

    async def rmdir(self, path: bytes) -> None:
        await self._ask(Request(Do.UNLINK, self.guest_path(path), (True,)))

    async def remove(self, path: bytes) -> None:
        await self._ask(Request(Do.UNLINK, self.guest_path(path), (False,)))

    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        if await self.exists(newpath):  # not every filesystem has RENAME_NOREPLACE
            raise asyncssh.SFTPFailure(failure(self.guest_path(newpath), EEXIST).message)
        await self.posix_rename(oldpath, newpath)

    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._ask(Request(Do.RENAME, self.guest_path(newpath), data=_text(oldpath)))

    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._ask(Request(Do.HARD_LINK, self.guest_path(newpath), data=_text(oldpath)))

    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        await self._ask(Request(Do.SYMLINK, self.guest_path(newpath), data=_text(oldpath)))

    async def readlink(self, path: bytes) -> bytes:
        if (target := (await self._status(self.guest_path(path), follow=False)).target) is None:
            raise asyncssh.SFTPFailure("Not a symbolic link")
        return to_bytes(target)

    async def realpath(self, path: bytes) -> bytes:
        """Resolve a path whose last name need not exist, as OpenSSH's server does."""
        try:
            return await self._resolve(path)
        except asyncssh.SFTPNoSuchFile:
            parent, name = posixpath.split(path.rstrip(b"/"))
            return posixpath.join(await self._resolve(parent), name)

    async def statvfs(self, path: bytes) -> SFTPVFSAttrs:
        data = await self._ask(Request(Do.SPACE, self.guest_path(path)))
        block, *counts, free_inodes, longest_name, fragment, flags = _unpack(SPACE, data)
        return SFTPVFSAttrs(
            block, fragment, *counts, free_inodes, free_inodes, 0, flags & 3, longest_name
        )

    async def fstatvfs(self, file_obj: Any) -> SFTPVFSAttrs:
        return await self.statvfs(to_bytes(_link_to(file_obj)))

    async def _resolve(self, path: bytes) -> bytes:
        handle = await self._open(self.guest_path(path), _PATH_ONLY, 0)
        try:
            return await self.readlink(to_bytes(_link_to(handle)))
        finally:
            await self.close(handle)

    async def _open(self, path: str, flags: int, mode: int) -> Handle:
        data = await self._ask(Request(Do.HOLD, path, (flags, mode)))
        return Handle(_unpack(struct.Struct("<i"), data)[0], path)

    async def _status(self, path: str, *, follow: bool) -> Entry:
        request = Request(Do.STATUS, path, (follow,))
        return await self._call(lambda client: parse_status(_content(client.ask(request))))

    async def _change(
        self, path: str, descriptor: int, attrs: SFTPAttrs, follow: bool = True
    ) -> None:
        size = None if attrs.size is None else min(attrs.size, _MAX_OFFSET)
        wanted = size, attrs.uid, attrs.gid, _mode(attrs, -1)
        times = [KEEP_TIME if each is None else (each, 0) for each in (attrs.atime, attrs.mtime)]
        data = CHANGES.pack(
            *(-1 if each is None else each for each in wanted), *times[0], *times[1]
        )
        await self._ask(Request(Do.CHANGE, path, (descriptor, follow), data=data))

    async def _ask(self, request: Request) -> bytes:
        return await self._call(lambda client: _content(client.ask(request)))

    async def _call(self, job: Callable[[FileClient], Outcome]) -> Outcome:
        try:
            # Each call has its own client, which limits how much it may list.
            return await asyncio.to_thread(job, FileClient(self._process))
        except Error as error:
            raise asyncssh.SFTPFailure(error.message) from None


def _content(answer: Answer) -> bytes:
    data = b"".join(answer.blocks)
    _check(answer)
    return data


def _check(answer: Answer) -> None:
    if errno := answer.outcome():
        message = failure(answer.path, errno).message
        if errno in (_ENOSPC, ENOSYS):  # OpenSSH's clients would say only "Failure"
            report.note(message)
        raise _ERRORS.get(errno, asyncssh.SFTPFailure)(message)


def _unpack(layout: struct.Struct, data: bytes) -> tuple[int, ...]:
    if len(data) != layout.size:
        raise asyncssh.SFTPFailure(malformed().message)
    return layout.unpack(data)


def _text(path: bytes) -> bytes:
    if b"\0" in path or len(path) > MAX_PATH:
        raise asyncssh.SFTPFailure("The path is too long, or contains a NUL character")
    return path


def _link_to(handle: Handle) -> str:
    return f"/proc/self/fd/{handle.descriptor}"


def _mode(attrs: SFTPAttrs, default: int) -> int:
    return default if attrs.permissions is None else stat.S_IMODE(attrs.permissions)


def _attributes(entry: Entry) -> SFTPAttrs:
    bits, kind = _TYPES[entry.kind]
    time = min(max(entry.mtime_ns // 10**9, 0), _MAX_TIME)
    return SFTPAttrs(
        type=kind,
        size=entry.size,
        uid=entry.uid,
        gid=entry.gid,
        permissions=bits | entry.mode,
        atime=time,
        mtime=time,
        nlink=1,
    )
