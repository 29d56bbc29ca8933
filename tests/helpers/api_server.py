"""An HTTP or HTTPS server that records what it is sent, and can be made to repeat it."""

import base64
import gzip
import hashlib
import json
import os
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlsplit

import websockets.sync.server

BLOCK = bytes(range(256)) * 256


def server_context(ca, *names):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(*names).configure_cert(context)
    return context


class ApiServer:
    """`seen` has each request. A repository needs `git_login`, and /raw answers with `script`."""

    def __init__(self, listener, context=None):
        self.seen, self.connections, self.script = [], 0, []
        self.git_root = self.git_login = None
        self.proceed, self.hung_up = threading.Semaphore(0), threading.Event()
        self.listener, self.context = listener, context
        threading.Thread(target=self._accept, daemon=True).start()

    def header(self, name):
        return self.seen[-1].headers[name]

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self.listener.accept(), daemon=True
                ).start()

    def _serve(self, connection, client):
        self.connections += 1
        with connection, suppress(OSError, ValueError):
            if self.context:
                connection = self.context.wrap_socket(connection, server_side=True)
            with connection:
                _Handler(connection, client, self)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def _answer(self):
        url = urlsplit(self.path)
        self.query, route = dict(parse_qsl(url.query)), url.path.strip("/").split("/")[0]
        request = SimpleNamespace(
            method=self.command, path=self.path, headers=self.headers, body=b""
        )
        self.server.seen.append(request)
        if route not in ("ignore", "early"):
            request.body = self.body = self._read_body()
        if route.endswith(".git"):
            return self._git(url)
        return getattr(self, f"_route_{route}", self._route_ignore)()

    def _read_body(self):
        if self.headers["Transfer-Encoding"] is None:
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, body, status=200, headers=()):
        self._start(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(body if self.command != "HEAD" else b"")

    def _start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _route_ignore(self):
        """As a careless server does, leave any body to be read as the next request."""
        self._send(b"hello\n")

    def _route_early(self):
        self._send(b"too large\n", 413, {"Connection": "close"})

    def _route_digest(self):
        self._send(hashlib.sha256(self.body).hexdigest().encode())

    def _route_echo(self):
        text = json.dumps({**self.headers, "body": self.body.decode()}).encode()
        headers = {"X-Echo": self.headers["Authorization"] or ""}
        if "gzip" in self.query:
            text, headers = gzip.compress(text), {**headers, "Content-Encoding": "gzip"}
        self._send(text, headers=headers)

    def _route_redirect(self):
        self._send(b"", 307, {"Location": unquote(self.query["to"])})

    def _route_large(self):
        self._start(200, {"Content-Length": int(self.query["blocks"]) * len(BLOCK)})
        for _ in range(int(self.query["blocks"])):
            self.wfile.write(BLOCK)

    def _route_events(self):
        """Send the second event only once the test has seen the first."""
        self._start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.wfile.write(b"b\r\ndata: one\n\n\r\n")
        if "wait" in self.query:
            with suppress(OSError):
                self.rfile.read(1)
            return self.server.hung_up.set()
        assert self.server.proceed.acquire(timeout=120)
        return self.wfile.write(b"b\r\ndata: two\n\n\r\n0\r\n\r\n")

    def _route_raw(self):
        self.wfile.writelines(self.server.script)
        self.close_connection = True

    def _git(self, url):
        if (
            self.headers["Authorization"]
            != "Basic " + base64.b64encode(self.server.git_login).decode()
        ):
            return self._send(b"", 401, {"WWW-Authenticate": 'Basic realm="git"'})
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.git_root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            "REMOTE_USER": "user",
            "PATH_INFO": url.path,
            "QUERY_STRING": url.query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
        }
        done = subprocess.run(
            ["git", "http-backend"], input=self.body, env=env, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self._send(body, int(headers.pop("Status", "200")[:3]), headers)


def serve_websockets(listener, context):
    """Greet each client with its own Authorization header, in two frames, and then echo it."""
    seen = []

    def converse(connection):
        seen.append(header := connection.request.headers.get("Authorization", ""))
        connection.send([header[:12], header[12:]])
        with suppress(websockets.ConnectionClosed):
            for message in connection:
                connection.send(message)

    server = websockets.sync.server.serve(converse, sock=listener, ssl=context, max_size=None)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return seen
