"""QEMU's monitor, as far as saving and loading a guest needs it."""

import json
import socket
from typing import Any

from smolpack.errors import LaunchError

_TIMEOUT = 30
# RAM is in a file of its own, so the stream has only the devices.
_CAPABILITIES = [{"capability": name, "state": True} for name in ("x-ignore-shared", "events")]


class Monitor:
    """Raises LaunchError if QEMU refuses, and OSError if it has gone or does not answer."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT)
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._events: list[dict[str, Any]] = []
        self._negotiated = False

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def save_devices(self) -> bytes:
        """The guest stays paused afterwards."""
        with self._start_migration("migrate") as stream, stream.makefile("rb") as reader:
            state = reader.read()
        self._await_migration()
        return state

    def load_devices(self, state: bytes) -> None:
        """The guest runs afterwards."""
        with self._start_migration("migrate-incoming") as stream:
            stream.sendall(state)
            stream.shutdown(socket.SHUT_WR)
            self._await_migration()

    def _start_migration(self, command: str) -> socket.socket:
        """Over a socket, the one transport that every QEMU since 7.2 takes without a shell."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                ours.settimeout(_TIMEOUT)
                self._negotiate()
                self._execute("getfd", theirs.fileno(), fdname="stream")
                self._execute(command, uri="fd:stream")
            except BaseException:
                ours.close()
                raise
        return ours

    def _negotiate(self) -> None:
        if not self._negotiated:
            self._receive()  # the greeting
            self._execute("qmp_capabilities")
            self._execute("migrate-set-capabilities", capabilities=_CAPABILITIES)
            self._negotiated = True

    def _await_migration(self) -> None:
        while True:
            event = self._events.pop(0) if self._events else self._receive()
            status = event["data"]["status"] if event.get("event") == "MIGRATION" else None
            if status == "completed":
                return
            if status in ("failed", "cancelled"):
                raise LaunchError("QEMU could not move the guest's state")

    def _execute(self, command: str, *descriptors: int, **arguments: object) -> None:
        message = json.dumps({"execute": command, "arguments": arguments}).encode()
        if descriptors:
            socket.send_fds(self._socket, [message], descriptors)
        else:
            self._socket.sendall(message)
        while "return" not in (answer := self._receive()):
            if "error" in answer:
                raise LaunchError(f"QEMU refused {command}: {answer['error']['desc']}")
            self._events.append(answer)

    def _receive(self) -> dict[str, Any]:
        line = self._lines.readline()
        if not line.endswith(b"\n"):
            raise ConnectionError("QEMU closed its monitor")
        message: dict[str, Any] = json.loads(line)
        return message
