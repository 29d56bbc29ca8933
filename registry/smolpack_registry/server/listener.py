"""Puts a WSGI application on a socket."""

from pathlib import Path
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter

_THREADS = 32  # a transfer holds one, and each client runs several
_BACKLOG = 128
_IDLE_SECONDS = 60
_GRACE_SECONDS = 1  # for requests in progress, when the server stops


def make_server(
    app: WSGIApplication, host: str, port: int, tls: tuple[Path, Path] | None = None
) -> wsgi.Server:
    """Returns it listening. `serve()` then answers until `stop()`. `tls` is (certificate, key)."""
    server = wsgi.Server(
        (host, port),
        app,
        numthreads=_THREADS,
        server_name="smolpack",
        request_queue_size=_BACKLOG,
        timeout=_IDLE_SECONDS,
        shutdown_timeout=_GRACE_SECONDS,
    )
    if tls:
        server.ssl_adapter = BuiltinSSLAdapter(*map(str, tls))
    server.prepare()
    return server
