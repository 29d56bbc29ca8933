"""One SSH connection: its login, and the channels that its client asks for.

The server asks for no password or key. Whoever can start it could as well run `smolpack exec`.
"""

import asyncio
import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import asyncssh
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from smolpack.api.machine import Machine
from smolpack.errors import Error, LaunchError
from smolpack.limits import MAX_SSH_CHANNELS
from smolpack.ssh import forwarding
from smolpack.ssh.channels import GONE, Channels, first_of
from smolpack.ssh.login import Login
from smolpack.ssh.sessions import HANG_UP_GRACE, Session

# OpenSSH would choose ChaCha20, which asyncssh encrypts at less than half the speed.
_CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "aes128-ctr", "aes256-ctr"]


def serve(machine: Machine, connection: socket.socket) -> None:
    loop = asyncio.new_event_loop()  # asyncio.run would wait for threads that a hung guest blocks
    asyncio.set_event_loop(loop)
    # Each direction of a channel may block a thread, and so may a listener that is closing.
    loop.set_default_executor(ThreadPoolExecutor(3 * MAX_SSH_CHANNELS))
    loop.run_until_complete(_Server(machine).run(connection))


class _Server(asyncssh.SSHServer):
    _connection: asyncssh.SSHServerConnection
    _channels: Channels

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    async def run(self, connection: socket.socket) -> None:
        self._login: asyncio.Future[Login] = asyncio.Future()
        self._lost: asyncio.Future[Exception | None] = asyncio.Future()
        greeting = asyncio.create_task(self._greet(connection))
        await first_of(self._login, greeting)
        if self._login.done():
            with self._login.result() as login:
                await self._serve(login)
        await greeting
        # The client reports a lost connection or a breach of the protocol, but not a bug of ours.
        if (failure := await self._lost) and not isinstance(failure, GONE):
            raise failure

    async def _greet(self, connection: socket.socket) -> None:
        with suppress(*GONE):
            await asyncssh.run_server(
                connection,
                config=None,
                server_factory=lambda: self,
                # ssh reports that its output has closed only to a server with this prefix.
                server_version="OpenSSH_compatible smolpack",
                server_host_keys=[_host_key(self._machine)],
                encryption_algs=_CIPHERS,
                compression_algs=["none"],
                login_timeout=0,  # the machine starts during the login
                max_sessions=None,
                encoding=None,
                line_editor=False,
                agent_forwarding=False,
                gss_host=None,
                x509_trusted_certs=None,
            )

    async def _serve(self, login: Login) -> None:
        stopping = asyncio.create_task(_until_stopping(login))
        await first_of(stopping, self._lost)
        self._channels.ending.set_result(None)
        # Commands get the time that a stop gives them, and their last output is delivered.
        while self._channels.tasks and not self._lost.done():
            await first_of(*self._channels.tasks, self._lost)
        if not self._lost.done():
            raise LaunchError(f"{self._machine.name} has stopped")
        if self._channels.tasks:
            await asyncio.wait(self._channels.tasks, timeout=HANG_UP_GRACE)

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set_result(exc)

    async def begin_auth(self, username: str) -> bool:
        """Start the machine only now, because ssh's ConnectTimeout covers the earlier steps."""
        try:
            login = await asyncio.to_thread(Login, self._machine, username)
        except Exception as error:
            self._login.set_exception(error)
            await self._lost  # the client hears nothing until the error has been printed
            return True
        self._channels = Channels(login)
        self._login.set_result(login)
        return False

    def session_requested(self) -> Session:
        return Session(self._channels)

    def connection_requested(self, dest_host: str, dest_port: int, *_: Any) -> Any:
        return forwarding.connect(self._channels, (dest_host, dest_port))

    def unix_connection_requested(self, dest_path: str) -> Any:
        return forwarding.connect(self._channels, dest_path)

    def server_requested(self, listen_host: str, listen_port: int) -> Any:
        return forwarding.listen(
            self._channels,
            ("0.0.0.0" if listen_host in ("", "*") else listen_host, listen_port),
            lambda port: self._connection.open_connection(listen_host, port, "127.0.0.1", 0),
        )

    def unix_server_requested(self, listen_path: str) -> Any:
        return forwarding.listen(
            self._channels,
            listen_path,
            lambda _: self._connection.open_unix_connection(listen_path),
        )


async def _until_stopping(login: Login) -> None:
    with suppress(Error):
        await asyncio.to_thread(login.wait)


def _host_key(machine: Machine) -> asyncssh.SSHKey:
    """Derive a key that is no secret, and stays the same for a client that remembers keys."""
    seed = hashlib.sha256(f"smolpack host key {machine.name}".encode()).digest()
    return asyncssh.import_private_key(
        Ed25519PrivateKey.from_private_bytes(seed).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
    )
