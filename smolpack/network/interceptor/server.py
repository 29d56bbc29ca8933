"""The interceptor's thread, which accepts the connections that the filter has diverted."""

import asyncio
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from smolpack.limits import MAX_INTERCEPTED, MAX_UNCLAIMED
from smolpack.network.diversions import TOKEN_SIZE
from smolpack.network.interceptor.injection import Vault
from smolpack.network.interceptor.sessions import Services, Session
from smolpack.network.interceptor.streams import SocketStream, read_exactly
from smolpack.network.interceptor.upstream import Dialer
from smolpack.network.refusals import RefusedError
from smolpack.smolfile.credentials import Credential

_TOKEN_SECONDS = 30
_CLOSE_SECONDS = 5  # a finalizer may hold a lock that the thread needs
_ACCEPT_AGAIN = 0.1


class Interceptor:
    """Listens on a loopback port until it is closed. Only its own thread touches its state."""

    def __init__(self, services: Services) -> None:
        self._services, self._vault = services, Vault()
        self._dialer = Dialer(services.rules, services.client_context)
        self._tasks: set[asyncio.Task[None]] = set()
        self._unclaimed: dict[SocketStream, asyncio.Task[None]] = {}  # oldest first
        self._sessions: dict[Session, asyncio.Task[None]] = {}
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]
        self._loop, self._is_closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="interceptor", daemon=True)
        self._thread.start()

    def update(
        self, credentials: Sequence[Credential], read: Callable[[Credential], bytes]
    ) -> threading.Event:
        """Replace the credentials, and end what they or the rules no longer allow.

        The event that this returns is set once that has been done.
        """

        def apply() -> None:
            try:
                self._vault.replace(credentials, read)
                for session, task in self._sessions.items():
                    if not session.is_allowed():
                        session.log("its rule, credential, proxy or CA was removed")
                        task.cancel()
            finally:
                is_done.set()

        is_done = threading.Event()
        try:
            self._loop.call_soon_threadsafe(apply)
        except RuntimeError:  # it has been closed
            is_done.set()
        return is_done

    def close(self) -> None:
        with suppress(RuntimeError):  # it has been closed
            self._loop.call_soon_threadsafe(self._is_closing.set)
        if threading.current_thread() is not self._thread:  # a finalizer can run in any thread
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with self._listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._tasks.add(self._loop.create_task(self._accept()))
            runner.run(self._is_closing.wait())

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(self._listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(_ACCEPT_AGAIN)
                continue
            guest = SocketStream(connection)
            task = self._unclaimed[guest] = asyncio.create_task(self._serve(guest))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # the task starts, and takes a token that has already arrived
            if len(self._unclaimed) > MAX_UNCLAIMED:
                self._unclaimed.pop(next(iter(self._unclaimed))).cancel()

    async def _serve(self, guest: SocketStream) -> None:
        try:
            with suppress(OSError, EOFError):
                async with asyncio.timeout(_TOKEN_SECONDS):
                    token = await read_exactly(guest, TOKEN_SIZE)
                self._unclaimed.pop(guest, None)
                if route := self._services.claim(token):
                    session = Session(guest, route, self._services, self._dialer, self._vault)
                    if await self._run_session(session):
                        guest.close()
        finally:
            self._unclaimed.pop(guest, None)
            guest.reset()

    async def _run_session(self, session: Session) -> bool:
        """Return whether the session ended normally."""
        try:
            if len(self._sessions) >= MAX_INTERCEPTED:
                raise RefusedError("too many connections are being intercepted")
            task = asyncio.current_task()
            assert task is not None
            self._sessions[session] = task
            await session.run()
        except RefusedError as error:
            session.log(error.reason)
        except OSError:
            pass  # one side has gone, and the other is told by a reset
        except Exception as error:  # its message or its traceback could quote a credential
            session.log(f"the interceptor failed with an unexpected {type(error).__name__}")
        else:
            return True
        finally:
            self._sessions.pop(session, None)
        return False
