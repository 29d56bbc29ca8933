"""SFTP and the old scp protocol. asyncssh speaks them, and the guest's file server does the work.

Relative paths start in the user's home, because scp sends `~/notes` as plain `notes`.
"""

import asyncio
import posixpath
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import asyncssh
from asyncssh import SFTPAttrs, SFTPName
from asyncssh.scp import run_scp_server
from asyncssh.sftp import run_sftp_server

from smolpack.guest.process import Call, Process
from smolpack.guest.protocol import Program
from smolpack.ssh.channels import Reader, Writer
from smolpack.ssh.guest_files import GuestFiles, Handle
from smolpack.ssh.login import Login

_SFTP_VERSION = 3  # the one that OpenSSH speaks
_SCP_SERVER = re.compile(r"scp((?: -[vrpd]+)* -[vrpd]*[tf][vrpd]*(?: -[vrpd]+)*) (.+)", re.S)
_UMASK = 0o022


def is_scp_server(line: str) -> bool:
    return bool(_SCP_SERVER.fullmatch(line))


async def serve_sftp(login: Login, stdin: Reader, stdout: Writer) -> None:
    # OpenSSH swaps the arguments of `symlink`, and every client does so for a server of its name.
    stdout.channel.set_extra_info(client_version="OpenSSH")
    with await _start_server(login) as process:
        await run_sftp_server(GuestFiles(stdout.channel, process), stdin, stdout, _SFTP_VERSION)


async def serve_scp(login: Login, line: str, stdin: Reader, stdout: Writer, stderr: Writer) -> None:
    flags = _SCP_SERVER.sub(r"\1", line)
    is_plain_upload = "t" in flags and "p" not in flags
    if is_plain_upload:  # without -p, asyncssh would ignore the modes of new files too
        line = line.replace("scp", "scp -p", 1)
    with await _start_server(login) as process:
        files = _ScpFiles(stdout.channel, process, keeps_old_modes=is_plain_upload)
        if job := run_scp_server(files, line, stdin, stdout, stderr):
            await job


async def _start_server(login: Login) -> Process:
    call = Call(user=login.user, workdir=login.home, program=Program.FILE_SERVER)
    return await asyncio.to_thread(login.spawn, call)


class _ScpFiles(GuestFiles):
    """Adds what OpenSSH's scp program and its shell do, and asyncssh's server does not."""

    def __init__(self, channel: Any, process: Process, *, keeps_old_modes: bool) -> None:
        super().__init__(channel, process)
        self._keeps_old_modes = keeps_old_modes
        self._made: set[bytes] = set()

    def guest_path(self, path: bytes) -> str:
        return super().guest_path(re.sub(rb"\A~(?=/|\Z)", b".", path))

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> Handle:
        if self._keeps_old_modes and not await self.exists(path):
            self._made.add(path)
        return await super().open(path, pflags, attrs)

    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        await super().mkdir(path, attrs)
        self._made.add(path)

    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        if not self._keeps_old_modes:
            await super().setstat(path, attrs)
        elif path in self._made:
            await super().setstat(path, SFTPAttrs(permissions=(attrs.permissions or 0) & ~_UMASK))
        self._made.discard(path)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        async for name in super().scandir(path):
            if name.attrs.type == asyncssh.FILEXFER_TYPE_SYMLINK:
                with suppress(asyncssh.SFTPError):  # asyncssh reports a dangling link
                    name.attrs = await self.stat(posixpath.join(path, name.filename))
            yield name
