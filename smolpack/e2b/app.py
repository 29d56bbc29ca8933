"""The ASGI application: who may use each route, and how a failure is answered."""

import asyncio
import base64
import hashlib
import hmac
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from smolpack.api.arguments import parsed
from smolpack.e2b.commands import Listener, Processes
from smolpack.e2b.control import Control
from smolpack.e2b.files import METHODS, Download, Files
from smolpack.e2b.sandboxes import Sandbox, Sandboxes
from smolpack.e2b.wire import Refusal, last_frame, reply, unsupported
from smolpack.errors import Error
from smolpack.smolfile.syntax import check_user
from smolpack.support import report

Handler = Callable[[Request], Awaitable[Response]]
Method = Callable[[Request, Sandbox, str | None], Awaitable[Any]]

_ENVD_PORT = "49983"
_STREAM = "application/connect+json"
_SERVICES = ("/process.", "/filesystem.")
_EVERY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


class _Stream(StreamingResponse):
    """It closes its source even if the client leaves before the first byte."""

    def __init__(self, source: Listener | Download, media_type: str) -> None:
        super().__init__(source, media_type=media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._source):
            await super().__call__(scope, receive, send)


class _Routes:
    def __init__(self, sandboxes: Sandboxes, keys: Sequence[str]) -> None:
        self._sandboxes, self._keys, self._files = sandboxes, keys, Files(sandboxes)

    def all(self) -> list[tuple[str, str, Handler]]:
        processes = Processes(self._sandboxes)
        methods: dict[str, Method] = {
            "process.Process/Start": processes.start,
            "process.Process/Connect": processes.connect,
            "process.Process/List": processes.list,
            "process.Process/Update": processes.update,
            "process.Process/SendInput": processes.send_input,
            "process.Process/StreamInput": processes.stream_input,
            "process.Process/CloseStdin": processes.close_stdin,
            "process.Process/SendSignal": processes.send_signal,
            **{f"filesystem.Filesystem/{e}": partial(self._files.call, e) for e in METHODS},
        }
        control = Control(self._sandboxes).routes()
        return [
            ("GET", "/sandboxes/metrics", self.unknown),
            *((verb, path, partial(self._with_key, handler)) for verb, path, handler in control),
            *(("POST", f"/{path}", partial(self._call, each)) for path, each in methods.items()),
            ("GET", "/health", self._health),
            ("GET", "/files", self._download),
            ("POST", "/files", self._upload),
        ]

    async def unknown(self, request: Request) -> Response:
        if "e2b-sandbox-id" in request.headers:
            self._sandbox(request)
        else:
            self._check_key(request)
        raise unsupported(f"{request.method} {request.url.path[:200]}")

    async def _with_key(self, handler: Handler, request: Request) -> Response:
        self._check_key(request)
        return await handler(request)

    async def _call(self, method: Method, request: Request) -> Response:
        sandbox = self._sandbox(request)
        if "json" not in request.headers.get("content-type", ""):
            raise unsupported("Connect's binary codec; use JSON")
        result = await method(request, sandbox, _user(request))
        if isinstance(result, Listener):
            return _Stream(result, _STREAM)
        return Response(result, media_type=_STREAM) if isinstance(result, bytes) else reply(result)

    async def _health(self, request: Request) -> Response:
        async with self._sandboxes.awake(self._sandbox(request)):
            return Response(status_code=204)

    async def _download(self, request: Request) -> Response:
        sandbox, path = self._for_files(request, "read"), request.query_params.get("path", "")
        download = await self._files.download(sandbox, _user(request), path)
        response = _Stream(download, "application/octet-stream")
        response.headers["x-content-type-options"] = "nosniff"  # a browser may open a signed URL
        return response

    async def _upload(self, request: Request) -> Response:
        sandbox, path = self._for_files(request, "write"), request.query_params.get("path")
        return reply(await self._files.upload(request, sandbox, _user(request), path))

    def _check_key(self, request: Request) -> None:
        given = request.headers.get("x-api-key", "")
        if not any(_is_same(given, each) for each in self._keys):
            raise Refusal(401, "the API key is missing or wrong")

    def _sandbox(self, request: Request) -> Sandbox:
        sandbox = self._sandboxes.by_id.get(request.headers.get("e2b-sandbox-id", ""))
        if sandbox is None or sandbox.record.state == "starting":
            raise Refusal(502, "the sandbox was not found")
        if not _is_same(request.headers.get("x-access-token", ""), sandbox.record.token):
            raise Refusal(401, "the sandbox's access token is missing or wrong")
        if request.headers.get("e2b-sandbox-port", _ENVD_PORT) != _ENVD_PORT:
            raise unsupported("reaching a sandbox's own ports")
        return sandbox

    def _for_files(self, request: Request, operation: str) -> Sandbox:
        """A signed URL does not name its sandbox, so every token is tried."""
        query = request.query_params
        if (signature := query.get("signature")) is None:
            return self._sandbox(request)
        expiry = [query["signature_expiration"]] if "signature_expiration" in query else []
        if any(not (e.isascii() and e.isdigit()) or int(e[:20]) < time.time() for e in expiry):
            raise Refusal(401, "the signature has expired")
        start = [query.get("path", ""), operation, query.get("username", "")]
        for sandbox in self._sandboxes.by_id.values():
            text = ":".join([*start, sandbox.record.token, *expiry])
            digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            if _is_same(signature, f"v1_{digest.rstrip('=')}"):
                return sandbox
        raise Refusal(401, "the signature is wrong")


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _user(request: Request) -> str | None:
    """A signature covers the query's user, so the header must not replace it."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    name = request.query_params.get("username")
    if scheme.lower() == "basic" and request.url.path != "/files":
        try:
            name = base64.b64decode(encoded, validate=True).decode().partition(":")[0]
        except ValueError:
            raise Refusal(400, "the Authorization header is invalid") from None
    parsed(check_user, name or None)
    return name or None


def _answering(handler: Handler) -> Handler:
    async def answer(request: Request) -> Response:
        try:
            return await handler(request)
        except ClientDisconnect:
            return Response(status_code=400)
        except (Refusal, Error) as error:
            refusal = Refusal.of(error)
        except Exception:
            report.note(f"a request failed, which is a bug:\n{traceback.format_exc()}")
            refusal = Refusal(500, "the request failed; the server's log says why")
        if request.headers.get("content-type", "").startswith("application/connect"):
            return Response(last_frame(refusal), media_type=_STREAM)
        is_connect = request.url.path.startswith(_SERVICES)
        return reply(refusal.fields(is_connect=is_connect), refusal.status)

    return answer


def make_app(sandboxes: Sandboxes, keys: Sequence[str]) -> Starlette:
    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        clock = asyncio.create_task(sandboxes.keep_time())
        yield
        clock.cancel()
        await sandboxes.close()

    routes = _Routes(sandboxes, keys)
    known = [Route(path, _answering(each), methods=[verb]) for verb, path, each in routes.all()]
    others = Route("/{path:path}", _answering(routes.unknown), methods=_EVERY_METHOD)
    return Starlette(routes=[*known, others], lifespan=lifespan)
