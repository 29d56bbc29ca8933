"""Connect and listen inside the guest. guest/init/sockets.c is the other side.

Each socket belongs to a child of the init, so it needs no network device, and it obeys the guest's
permissions and network policy. The child takes a record as its argument, and prints it back with
the outcome. A connection is then carried on stdin and stdout. Init does not report the end of a
stream, so when the peer stops sending, the child prints on stderr how many bytes it has passed on.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from msgspec.structs import replace

from smolpack.errors import Error, GuestError, NotFoundError, UsageError
from smolpack.guest import host_names
from smolpack.guest.file_client import Do, FileClient, Request, shown
from smolpack.guest.file_entry import to_bytes
from smolpack.guest.process import Call, Process
from smolpack.guest.protocol import Program, describe_errno
from smolpack.limits import MAX_ACCOUNT_FILE

Spawn = Callable[[Call], Process]
Address = str | tuple[str, int]  # the path of a Unix socket, or a TCP host and port

_RECORD = struct.Struct("<qiiii112s")
_TOTAL = struct.Struct("<q")
_MAX_PATH = 107
_DNS_PORT, _DNS_SECONDS = 53, 10

# Linux values, which may differ from the host's.
_UNIX, _INET, _INET6 = 1, 2, 10
_STREAM, _DATAGRAM = 1, 2
_ERRORS = {
    3: "The listener has ended",
    88: "Not a socket",
    97: "Address family not supported",
    98: "Address already in use",
    99: "Cannot assign requested address",
    101: "Network is unreachable",
    110: "Connection timed out",
    111: "Connection refused",
    113: "No route to host",
}


class SocketError(Error):
    """The guest's kernel refused to connect or to listen."""


class _Record(NamedTuple):
    cookie: int = 0
    pid: int = 0  # with the cookie, this names a listener to accept from
    status: int = 0
    type: int = _STREAM
    size: int = 0
    address: bytes = b""

    @property
    def port(self) -> int:
        return int.from_bytes(self.address[2:4])


class Connection(Process):
    """A connected socket.

    `write` sends, and `close_stdin` ends that direction. `read` returns what the peer sent as
    stdout, and is empty once the peer has ended its direction. `kill` closes the socket at once and
    drops what is unsent, whereas `finish` waits for it.
    """

    def __init__(self, process: Process, call: Call, name: str) -> None:
        super().__init__(call)
        self._process = process
        self._unread = self._trailer = b""
        self._received = -_RECORD.size
        try:
            while self._received < 0:
                if isinstance(taken := self._receive(), int):
                    raise GuestError(f"{name} in the machine: the process ended with code {taken}")
                self._unread += taken
            self.record = _Record(*_RECORD.unpack_from(self._unread))
            self._unread = self._unread[_RECORD.size :]
            if errno := -self.record.status:
                problem = _ERRORS.get(errno) or describe_errno(errno)
                raise SocketError(f"{name} in the machine: {problem}")
        except BaseException:
            process.kill()
            raise

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def resize(self, rows: int, columns: int) -> None:
        """Do nothing, since a socket has no terminal."""

    def close_stream(self, stream: int) -> None:
        self._process.close_stream(stream)

    def close_stdin(self) -> None:
        self._process.close_stdin()

    def kill(self) -> None:
        self._process.kill()

    def finish(self) -> None:
        """Wait until both directions have ended. No other thread may be reading."""
        self._process.wait()

    def _give(self, block: bytes) -> None:
        self._process.write(block)

    def _take(self) -> tuple[bytes, bytes] | int:
        data, self._unread = self._unread, b""
        while not data:
            if len(self._trailer) == _TOTAL.size and (self._received,) >= _TOTAL.unpack(
                self._trailer
            ):
                return 0
            if isinstance(taken := self._receive(), int):
                return taken
            data = taken
        return data, b""

    def _receive(self) -> bytes | int:
        data, trailer = self._process.read()
        if not (data or trailer):
            return self._process.wait()
        self._received += len(data)
        self._trailer += trailer
        if len(self._trailer) > _TOTAL.size:
            raise GuestError("the guest sent a malformed end of a connection")
        return data


class Listener:
    """A listening socket. One thread may accept while another closes."""

    def __init__(self, spawn: Spawn, holder: Connection, name: str) -> None:
        self._spawn, self._holder, self._name = spawn, holder, name
        self.port = holder.record.port

    def accept(self) -> Connection:
        """Wait for a connection. This raises an `Error` once the listener is closed."""
        # Only root may borrow another process's descriptor.
        call = _call(Program.CONNECT, self._holder.record, user="0")
        return Connection(self._spawn(call), call, self._name)

    def close(self) -> None:
        """Stop listening, and remove a Unix socket. Accepted connections carry on."""
        with self._holder, suppress(Error, OSError):
            self._holder.close_stdin()
            self._holder.finish()


def connect(spawn: Spawn, address: Address, user: str | None = None) -> Connection:
    """Connect as `user`, who is by default the machine's user, or raise an `Error`."""
    return _open(spawn, Program.CONNECT, address, user)


def listen(spawn: Spawn, address: Address, user: str | None = None) -> Listener:
    """Listen as `user`, or raise an `Error`. A Unix socket that nobody listens on is replaced."""
    return Listener(spawn, _open(spawn, Program.LISTEN, address, user), _name(address))


def _open(spawn: Spawn, program: Program, address: Address, user: str | None) -> Connection:
    def attempt(packed: bytes) -> Connection:
        call = _call(program, _Record(size=len(packed), address=packed), user)
        return Connection(spawn(call), call, _name(address))

    if isinstance(address, str):
        return attempt(_unix_address(address))
    host, port = address
    if not 0 <= port < 1 << 16:
        raise UsageError(f"{port} is not a port number")
    first, *others = (_internet_address(each, port) for each in _resolve(spawn, host))
    try:
        return attempt(first)
    except SocketError:
        for other in others if program == Program.CONNECT else ():
            with suppress(SocketError):
                return attempt(other)
        raise


def _call(program: Program, record: _Record, user: str | None) -> Call:
    return Call((_RECORD.pack(*record).hex(),), user=user, program=program)


def _name(address: Address) -> str:
    return shown(address if isinstance(address, str) else f"port {address[1]} of {address[0]}")


def _unix_address(path: str) -> bytes:
    encoded = to_bytes(path)
    if not 0 < len(encoded) <= _MAX_PATH or b"\0" in encoded:
        raise UsageError(f"the path of a socket must have 1 to {_MAX_PATH} bytes, and no NUL")
    return struct.pack("<H", _UNIX) + encoded + b"\0"


def _internet_address(host: IPv4Address | IPv6Address, port: int) -> bytes:
    if host.version == 4:
        return struct.pack("<H2s4s8x", _INET, port.to_bytes(2), host.packed)
    return struct.pack("<H2s4x16s4x", _INET6, port.to_bytes(2), host.packed)


def _resolve(spawn: Spawn, host: str) -> list[IPv4Address | IPv6Address]:
    """Look a name up as a program in the guest would. The host's resolver is never asked."""
    with suppress(ValueError):
        return (
            [ip_address("127.0.0.1"), ip_address("::1")]
            if host == "localhost"
            else [ip_address(host)]
        )
    with spawn(Call(user="0", workdir="/", program=Program.FILE_SERVER)) as server:
        paths = "/etc/hosts", "/etc/resolv.conf"
        requests = [Request(Do.FETCH, path, (0, MAX_ACCOUNT_FILE)) for path in paths]
        hosts, settings = (b"".join(each.blocks) for each in FileClient(server).ask_each(requests))
    if found := host_names.in_hosts_file(hosts, host):
        return found
    query = host_names.encode_query(host)
    for name_server in host_names.name_servers(settings):
        packed = _internet_address(name_server, _DNS_PORT)
        record = _Record(type=_DATAGRAM, size=len(packed), address=packed)
        call = replace(_call(Program.CONNECT, record, "0"), timeout=_DNS_SECONDS)
        with suppress(SocketError, BrokenPipeError), Connection(spawn(call), call, "DNS") as asked:
            asked.write(query)
            if found := host_names.parse_answer(asked.read()[0], query):
                return found
    raise NotFoundError(
        f"the machine cannot find the host {shown(host)}",
        "A name must be in the machine's /etc/hosts, or allowed by its network policy.",
    )
