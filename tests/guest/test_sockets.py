"""Sockets inside a real guest that has no network device."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import smolpack
from helpers import noise
from smolpack.guest.sockets import SocketError, connect, listen


def received(connection):
    return b"".join(each.data for each in connection)


def test_connecting_and_listening(warm):
    data = noise(1_000_000)
    with smolpack.boot("busybox") as machine, ThreadPoolExecutor(1) as pool:
        spawn = partial(machine._spawn, stop_after=False)
        machine.exec("echo '127.0.0.1 other DB.test # comment' >> /etc/hosts")

        def send(connection):
            connection.write(data)
            connection.close_stdin()

        for own, name in [("127.0.0.1", "db.test"), ("::1", "localhost"), ("/tmp/a b", None)]:
            listener = listen(spawn, (own, 0) if name else own, "1000")
            address = (name, listener.port) if name else own
            with connect(spawn, address) as client, listener.accept() as server:
                with pytest.raises(SocketError, match="already in use"):
                    listen(spawn, (own, listener.port) if name else own)
                listener.close()
                for sender, reader in [(client, server), (server, client)]:  # each half-closes
                    sent = pool.submit(send, sender)
                    assert received(reader) == data
                    sent.result()
                client.finish()
            with pytest.raises(SocketError, match="refused" if name else "No such file"):
                connect(spawn, address)
            with pytest.raises(SocketError, match="has ended"):
                listener.accept()

        machine.write_file("/tmp/file", "kept")
        with pytest.raises(SocketError, match="already in use"):
            listen(spawn, "/tmp/file")
        assert machine.read_file("/tmp/file") == b"kept"
        listener = listen(spawn, "/tmp/private")
        with pytest.raises(SocketError, match="denied"):
            connect(spawn, "/tmp/private", "1000")
        listener._holder.kill()
        listener._holder.finish()
        listener = listen(spawn, "/tmp/private")  # it replaces what the killed one left
        waiting = pool.submit(listener.accept)
        listener.close()
        assert isinstance(waiting.exception(), smolpack.Error)

        with pytest.raises(smolpack.NotFoundError, match="cannot find the host"):
            connect(spawn, ("unknown.test", 80))
        for address in ["", "x" * 108, ("localhost", 1 << 16), ("a b", 1)]:
            with pytest.raises(smolpack.UsageError):
                connect(spawn, address)
