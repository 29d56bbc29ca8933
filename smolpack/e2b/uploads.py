"""Reads the files of an upload as it arrives, so that none of it is kept on the host."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from smolpack.e2b.wire import Refusal, unsupported
from smolpack.limits import KIB, MAX_UPLOADED_FILES, MIB

_MAX_PART_HEADERS = 16 * KIB


def files_in(
    headers: Mapping[str, str], blocks: Iterable[bytes], path: str | None
) -> Iterator[tuple[str, Iterable[bytes]]]:
    """Yield each file's path and content. Read a file to its end before taking the next."""
    if (encoding := headers.get("content-encoding", "identity")) == "gzip":
        blocks = _expanded(blocks)
    elif encoding != "identity":
        raise unsupported(f"the encoding {encoding[:40]!r}")
    kind, options = parse_options_header(headers.get("content-type"))
    if kind != b"multipart/form-data":
        if not path:
            raise Refusal(400, "the request has no path")
        yield path, blocks
        return
    events = _events(options.get(b"boundary", b""), blocks)
    for count, event in enumerate(events, start=1):
        assert isinstance(event, dict)
        if count > (1 if path else MAX_UPLOADED_FILES):
            raise Refusal(400, "the upload has too many files")
        disposition = parse_options_header(event.get(b"content-disposition"))[1]
        if not (name := path or disposition.get(b"filename", b"").decode(errors="surrogateescape")):
            raise Refusal(400, "a file of the upload has no path")
        content = itertools.takewhile(lambda each: each is not None, events)
        yield name, (each for each in content if isinstance(each, bytes))


def _events(
    boundary: bytes, blocks: Iterable[bytes]
) -> Iterator[dict[bytes, bytes] | bytes | None]:
    """For each part, yield its headers, its data, and then None."""
    events: deque[dict[bytes, bytes] | bytes | None] = deque()
    lines: dict[bytes, bytes] = {}
    name, value, is_whole = bytearray(), bytearray(), list[bool]()

    def add(to: bytearray, data: bytes, start: int, end: int) -> None:
        to += data[start:end]
        if len(name) + len(value) + sum(map(len, (*lines, *lines.values()))) > _MAX_PART_HEADERS:
            raise Refusal(400, "a part of the upload has headers that are too long")

    def end_header() -> None:
        lines[bytes(name).lower()] = bytes(value)
        name.clear()
        value.clear()

    def end_headers() -> None:
        events.append(lines.copy())
        lines.clear()

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda *piece: add(name, *piece),
                "on_header_value": lambda *piece: add(value, *piece),
                "on_header_end": end_header,
                "on_headers_finished": end_headers,
                "on_part_data": lambda data, start, end: events.append(bytes(data[start:end])),
                "on_part_end": lambda: events.append(None),
                "on_end": lambda: is_whole.append(True),
            },
        )
        for block in blocks:
            parser.write(block)
            while events:
                yield events.popleft()
    except FormParserError as error:
        raise Refusal(400, f"the upload is invalid: {error}") from None
    if not is_whole:
        raise Refusal(400, "the upload ends too early")


def _expanded(blocks: Iterable[bytes]) -> Iterator[bytes]:
    expander = zlib.decompressobj(wbits=31)
    try:
        for block in blocks:
            while data := expander.decompress(block, MIB):
                yield data
                block = expander.unconsumed_tail
            if expander.unused_data:
                raise zlib.error("there is more after its end")
    except zlib.error as error:
        raise Refusal(400, f"the upload is not valid gzip: {error}") from None
    if not expander.eof:
        raise Refusal(400, "the upload ends too early")
