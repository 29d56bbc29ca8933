"""The end of a stream, in bounded memory."""


class Tail:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = bytearray()
        self.truncated = False

    def write(self, data: bytes) -> None:
        self._data += data
        if len(self._data) > self._limit:
            del self._data[: -self._limit]
            self.truncated = True

    def value(self) -> bytes:
        return bytes(self._data)

    def last_lines(self, count: int) -> bytes:
        return b"\n".join(self.value().splitlines()[-count:])
