"""Socket pairs that carry a lot of data."""

import socket
from contextlib import suppress

_BUFFER = 1 << 20


def wide_pair() -> tuple[socket.socket, socket.socket]:
    """macOS gives an ordinary pair 8 KiB, and so a context switch for every two pages."""
    pair = socket.socketpair()
    for end in pair:
        with suppress(OSError):  # Linux caps the size, and macOS refuses one past its cap
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
    return pair
