"""Carries connections from sockets on the host to sockets in the guest, with no network device."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from smolpack.errors import Error
from smolpack.guest import sockets
from smolpack.guest.channel import wait_readable
from smolpack.guest.protocol import MAX_BLOCK
from smolpack.limits import MAX_FORWARDED
from smolpack.support.processes import NO_SIGNAL, hang_up

Connect = Callable[[], sockets.Connection]

_CHECK_CLIENT = 1.0
_ACCEPT_AGAIN = 0.1


class Bridge:
    """Owns the bound `listeners`, and serves them until it is closed, which ends its connections.

    `refuse` is given each client whose connection in the guest has failed.
    """

    def __init__(
        self,
        listeners: Mapping[socket.socket, Connect],
        refuse: Callable[[socket.socket, Error], None],
    ) -> None:
        self._listeners, self._refuse = {each.fileno(): each for each in listeners}, refuse
        self._connects = listeners
        for each in listeners:
            each.setblocking(False)
            each.listen(socket.SOMAXCONN)
        self._changed = threading.Condition()
        self._clients: set[socket.socket] = set()
        self._is_closed = self._was_used = False
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def was_used(self) -> bool:
        """Return whether a connection has been open since the last call."""
        with self._changed:
            was_used, self._was_used = self._was_used or bool(self._clients), False
            return was_used

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for client in self._clients:
                hang_up(client)
        self._wakeup_writer.close()
        if threading.current_thread() is not self._thread:  # a finalizer can run in any thread
            self._thread.join()

    def _accept(self) -> None:
        try:
            while self._await_room():
                ready = wait_readable([*self._listeners, self._wakeup.fileno()], None)
                for listener in filter(None, map(self._listeners.get, ready)):
                    self._take(listener)
        finally:
            for each in (*self._listeners.values(), self._wakeup):
                each.close()

    def _take(self, listener: socket.socket) -> None:
        try:
            client = listener.accept()[0]
        except OSError:  # the client has gone, or we are out of descriptors for now
            time.sleep(_ACCEPT_AGAIN)
            return
        client.setblocking(True)
        with self._changed:
            if self._is_closed:
                client.close()
                return
            self._clients.add(client)
        arguments = client, self._connects[listener]
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _await_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or len(self._clients) < MAX_FORWARDED)
            return not self._is_closed

    def _serve(self, client: socket.socket, connect: Connect) -> None:
        try:
            with suppress(Error, OSError):
                try:
                    server = connect()
                except Error as error:
                    self._refuse(client, error)
                else:
                    _carry(client, server)
        finally:
            with self._changed:
                self._clients.remove(client)
                self._was_used = True
                self._changed.notify_all()
            client.close()


def _carry(client: socket.socket, server: sockets.Connection) -> None:
    """Copy both ways. Each direction ends by itself, which `docker run -i` relies on."""
    if client.family != socket.AF_UNIX:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    is_answered = threading.Event()
    sender = threading.Thread(target=_send, args=(client, server, is_answered), daemon=True)
    sender.start()
    try:
        with server:
            for output in server:
                client.sendall(output.data, NO_SIGNAL)
            hang_up(client, socket.SHUT_WR)
            is_answered.set()
            sender.join()
            server.finish()
    finally:
        hang_up(client)
        sender.join()


def _send(client: socket.socket, server: sockets.Connection, is_answered: threading.Event) -> None:
    with suppress(Error, OSError):
        while data := client.recv(MAX_BLOCK):
            server.write(data)
    server.close_stdin()
    # Only a write tells a client that has gone from one that has ended its input and still reads.
    try:
        while not is_answered.wait(_CHECK_CLIENT):
            client.send(b"", NO_SIGNAL)
    except OSError:
        server.kill()
