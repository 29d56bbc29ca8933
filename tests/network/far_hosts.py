"""Plain TCP and UDP servers for the test hosts."""

import socket
import threading
import time
from contextlib import suppress


def converse(connection):
    """HTTP, in which the path says what to do."""
    with connection, connection.makefile("rb") as request, suppress(OSError, IndexError):
        path = request.readline().split()[1]
        while request.readline().strip():
            pass
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
        if path == b"/drip":
            while True:
                connection.sendall(b".")
                time.sleep(0.1)
        elif path == b"/silence":
            connection.sendall(b".")
            request.read()
        elif path == b"/large":
            connection.sendall(bytes(range(256)) * 20_000)
        else:
            connection.sendall(connection.getsockname()[0].encode())


def serve_tcp(listener):
    while True:
        threading.Thread(target=converse, args=listener.accept()[:1], daemon=True).start()


def serve_udp(listener):
    """Answers with enough to need fragments."""
    while True:
        data, sender = listener.recvfrom(2000)
        listener.sendto(data * 1000, sender)


def start(address, tcp_ports=(), udp_ports=()):
    for port in tcp_ports:
        listener = socket.create_server((address, port))
        threading.Thread(target=serve_tcp, args=(listener,), daemon=True).start()
    for port in udp_ports:
        listener = socket.socket(type=socket.SOCK_DGRAM)
        listener.bind((address, port))
        threading.Thread(target=serve_udp, args=(listener,), daemon=True).start()
