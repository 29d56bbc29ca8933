"""Request bodies, errors and Connect's frames. Everything that a client sends is untrusted."""

import struct
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from smolpack import errors
from smolpack.limits import MAX_API_BODY
from smolpack.support import documents

Body = TypeVar("Body")

_FRAME = struct.Struct(">BI")
_LAST = 2
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    412: "failed_precondition",
    413: "resource_exhausted",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
}


class Refusal(Exception):  # noqa: N818
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message

    @classmethod
    def of(cls, error: "errors.Error | Refusal") -> "Refusal":
        """Hints are left out, since they name commands and paths on the server."""
        if isinstance(error, Refusal):
            return error
        kinds = {errors.UsageError: 400, errors.NotFoundError: 404}
        return cls(next((s for k, s in kinds.items() if isinstance(error, k)), 500), error.message)

    def fields(self, *, is_connect: bool) -> dict[str, object]:
        code = _CODES.get(self.status, "internal") if is_connect else self.status
        return {"code": code, "message": self.message}


def unsupported(what: str) -> Refusal:
    return Refusal(501, f"smolpack does not implement {what}")


def reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(documents.dump(value), status, headers, "application/json")


def decode(data: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(data or b"{}", type=kind, strict=False)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise Refusal(400, f"the request is invalid: {error}") from None


async def read_body(request: Request, kind: type[Body]) -> Body:
    data = bytearray()
    async for block in request.stream():
        data += block
        check_size(len(data))
    return decode(bytes(data), kind)


def read_query(request: Request, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, f"the query is invalid: {error}") from None


async def read_frames(blocks: AsyncIterable[bytes], kind: type[Body]) -> AsyncIterator[Body]:
    buffer = bytearray()
    async for block in blocks:
        buffer += block
        while (data := take_frame(buffer)) is not None:
            yield decode(data, kind)
    if buffer:
        raise Refusal(400, "the request ends in the middle of a frame")


def take_frame(buffer: bytearray) -> bytes | None:
    if len(buffer) < _FRAME.size:
        return None
    flags, size = _FRAME.unpack_from(buffer)
    if flags:
        raise unsupported("compressed frames")
    check_size(size)
    if len(buffer) < _FRAME.size + size:
        return None
    data = bytes(buffer[_FRAME.size : _FRAME.size + size])
    del buffer[: _FRAME.size + size]
    return data


def frame(value: Any, flags: int = 0) -> bytes:
    data = documents.dump(value)
    return _FRAME.pack(flags, len(data)) + data


def last_frame(refusal: Refusal | None = None) -> bytes:
    return frame({"error": refusal.fields(is_connect=True)} if refusal else {}, _LAST)


def check_size(size: int) -> None:
    if size > MAX_API_BODY:
        raise Refusal(413, f"a request can be at most {MAX_API_BODY} bytes")
