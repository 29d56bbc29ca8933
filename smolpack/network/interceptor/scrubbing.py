"""Masks credentials in responses, keeping every length as it was. This module does no I/O."""

import base64
import html
import json
import string
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from smolpack.limits import MAX_HELD_FRAMES
from smolpack.network.refusals import RefusedError

_SHORTEST = 8  # a shorter encoding would match by chance
_USUAL = (string.ascii_letters + string.digits + "%&#+-./;=\\_~").encode()
_FINAL, _RESERVED, _CONTROL, _MASKED = 0x80, 0x70, 0x08, 0x80
_LONGER_LENGTHS = {126: 2, 127: 8}


class Form(NamedTuple):
    """A way to write a value. In base64, a neighbouring character may hold some of its bits."""

    text: bytes
    before: int = 0
    after: int = 0


def forms_of(value: bytes) -> set[Form]:
    forms = {Form(value)}
    for each in (value, value.split()[-1]):  # a whole header's value starts with a scheme
        text = each.decode()
        escaped = json.dumps(text)[1:-1]
        spellings = text, quote(text), quote(text, ""), quote_plus(text), html.escape(text), escaped
        encoded = {Form(one.encode()) for one in (*spellings, escaped.replace("/", "\\/"))}
        forms |= {one for one in (*encoded, *_base64_forms(each)) if len(one.text) >= _SHORTEST}
    return forms


def _base64_forms(value: bytes) -> Iterator[Form]:
    for shift in range(3):
        start, end = 8 * shift, 8 * (shift + len(value))
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            text = encode(bytes(shift) + value)[-(-start // 6) : end // 6]
            yield Form(text, bool(start % 6), bool(end % 6))


class Scrubber:
    """Masks values in one stream, even when a value is split between two blocks.

    It holds back the word at the end of a block, whatever that word is. If it held back only the
    start of a value, a guest could guess the value byte by byte, by timing an echo of its guesses.
    """

    def __init__(self, forms: Iterable[Form]) -> None:
        self._forms = list(forms)
        self._word = bytes({*_USUAL, *(byte for each in self._forms for byte in each.text)})
        self._longest = max((len(each.text) + 2 for each in self._forms), default=0)
        self._held = b""
        self._masked: list[tuple[int, int]] = []  # in what is held, by a value that began earlier

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        if not self._forms:
            return data
        data = self._held + data
        end = data[-self._longest :]
        cut = len(data) if is_last else len(data) - len(end) + len(end.rstrip(self._word))
        spans = self._masked + [span for span in self._find(data) if span[0] < cut]
        self._masked = [(0, stop - cut) for _, stop in spans if stop > cut and not is_last]
        self._held = data[cut:]
        return self._mask(data[:cut], spans)

    def whole(self, data: bytes) -> bytes:
        """Mask a text that is complete in itself."""
        return self._mask(data, list(self._find(data)))

    def _find(self, data: bytes) -> Iterator[tuple[int, int]]:
        for text, before, after in self._forms:
            at = -1
            while (at := data.find(text, at + 1)) >= 0:
                start, stop = at, at + len(text)
                yield (
                    start - (before and start > 0 and data[start - 1] in _USUAL),
                    stop + (after and stop < len(data) and data[stop] in _USUAL),
                )

    @staticmethod
    def _mask(data: bytes, spans: list[tuple[int, int]]) -> bytes:
        if not spans:
            return data
        masked = bytearray(data)
        for start, stop in spans:
            masked[start:stop] = b"*" * len(masked[start:stop])
        return bytes(masked)


class FrameScrubber:
    """Masks values in the WebSocket frames of a server, even across the frames of one message."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._unparsed = b""
        self._left, self._is_final = 0, False  # of the data frame that is arriving
        self._waiting: deque[tuple[bytes, int]] = deque()  # headers, with their payloads' sizes
        self._clean = bytearray()

    def feed(self, data: bytes) -> bytes:
        data, at, passed = self._unparsed + data, 0, bytearray()
        while True:
            if not self._left:
                if (after := self._start_frame(data, at)) is None:
                    break
                at = after
            elif at == len(data):
                break
            payload = data[at : at + self._left]
            at, self._left = at + len(payload), self._left - len(payload)
            self._clean += self._scrubber.feed(payload, is_last=self._is_final and not self._left)
            passed += self._release()
        self._unparsed = data[at:]
        return bytes(passed)

    def _start_frame(self, data: bytes, at: int) -> int | None:
        """Take a header, or a whole control frame. Return its end, or None if it is incomplete."""
        if len(data) < at + 2:
            return None
        kind, size = data[at : at + 2]
        if kind & _RESERVED or size & _MASKED or (kind & _CONTROL and size in _LONGER_LENGTHS):
            raise RefusedError("the server sent a WebSocket frame that cannot be checked")
        end = at + 2 + (size if kind & _CONTROL else _LONGER_LENGTHS.get(size, 0))
        if len(data) < end:
            return None
        if len(self._waiting) >= MAX_HELD_FRAMES:
            raise RefusedError("the server split a WebSocket message into too many frames")
        start, rest = data[at : at + 2], data[at + 2 : end]
        if kind & _CONTROL:
            self._is_final = False
            self._waiting.append((start + self._scrubber.whole(rest), 0))
        else:
            self._left, self._is_final = int.from_bytes(rest) if rest else size, bool(kind & _FINAL)
            self._waiting.append((start + rest, self._left))
        return end

    def _release(self) -> bytearray:
        passed = bytearray()
        while self._waiting:
            header, size = self._waiting.popleft()
            payload = self._clean[:size]
            del self._clean[:size]
            passed += header + payload
            if len(payload) < size:
                self._waiting.appendleft((b"", size - len(payload)))
                break
        return passed
