"""Logs in to and out of registries, and runs the built-in registry server."""

import os
import re
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Self

from smolpack.errors import UsageError
from smolpack.library.library import Library
from smolpack.library.paths import Folder
from smolpack.support.failures import translated_errors
from smolpack.support.report import note
from smolpack_registry.client.credentials import Login, erase_login, store_login
from smolpack_registry.client.transport import check_login
from smolpack_registry.reference import is_loopback, parse_host
from smolpack_registry.server.app import RegistryApp
from smolpack_registry.server.listener import make_server
from smolpack_registry.server.passwords import PasswordGate

if TYPE_CHECKING:
    from cheroot import wsgi

    from smolpack.api.arguments import StrPath


@translated_errors()
def login(host: str, username: str, password: str, *, plain_http: bool = False) -> str:
    """Check a login with a registry, and store it where Docker stores logins.

    Args:
        host: The registry's host name, with an optional port.
        username: The user name, or `<token>` if the password is an identity token.
        password: The password or token.
        plain_http: Use HTTP instead of TLS to reach the registry.

    Returns:
        Where the login is stored, as the name of a credential helper or the path of Docker's config
        file.

    Raises:
        UsageError: The host or the user name is invalid, or the password is empty.
        TransferError: The registry could not be reached, or rejected the login.
        Error: Docker's config file is invalid, or the credential helper failed.
    """
    host = parse_host(host)
    if not username or ":" in username or not username.isprintable():
        raise UsageError("the user name is empty, or has a colon or a control character in it")
    if not password:
        raise UsageError("the password is empty")
    credentials = Login(username, password)
    check_login(host, credentials, plain_http=plain_http)
    return store_login(host, credentials)


@translated_errors()
def logout(host: str) -> bool:
    """Delete the stored login for a registry.

    Args:
        host: The registry's host name, with an optional port.

    Returns:
        Whether there was a login to delete.

    Raises:
        UsageError: The host is invalid.
        Error: Docker's config file is invalid, or the credential helper failed.
    """
    return erase_login(parse_host(host))


class Server:
    """A running registry server. Get one from `smolpack.serve`.

    A reference to a bundle in it looks like `f"{server.address}/team/agent:v1"`. Leaving a `with`
    block closes the server.

    Attributes:
        root (Path): The folder that stores the repositories.
        address (str): The `HOST:PORT` that the server listens on.
        url (str): The address, with `http://` or `https://` in front.
    """

    def __init__(self, listener: "wsgi.Server", host: str, root: Path, *, tls: bool) -> None:
        self.root = root
        self.address = f"{host}:{listener.bind_addr[1]}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self._listener = listener
        self._thread = threading.Thread(target=listener.serve, name="registry")
        self._thread.start()

    def wait(self) -> None:
        """Block until another thread closes the server."""
        self._thread.join()

    def close(self) -> None:
        """Stop the server. Requests in progress have one second to finish."""
        self._listener.stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@translated_errors()
def serve(
    listen: str = "127.0.0.1:5000",
    *,
    root: "StrPath | None" = None,
    htpasswd: "StrPath | None" = None,
    tls_cert: "StrPath | None" = None,
    tls_key: "StrPath | None" = None,
) -> Server:
    """Start a registry server in a background thread, and return immediately.

    Args:
        listen: The `HOST:PORT` to listen on. Port 0 picks a free port.
        root: The folder in which to store repositories. The default is a folder in the library.
        htpasswd: A file of users and password hashes. It is required unless the host is a loopback
            address.
        tls_cert: A certificate file, for serving HTTPS.
        tls_key: The certificate's private key file.

    Returns:
        The running server.

    Raises:
        UsageError: `listen` or `root` is invalid, `htpasswd` is required but missing, or only one
            of `tls_cert` and `tls_key` was given.
        Error: The port is not available, or the certificate and key do not match.
    """
    host, port = checked_address(listen, has_password=htpasswd is not None)
    if (tls_cert is None) != (tls_key is None):
        raise UsageError("TLS needs a certificate and its key", "Give --tls-cert and --tls-key.")
    tls = None if tls_cert is None or tls_key is None else (_path(tls_cert), _path(tls_key))
    folder = Library.default().folder(Folder.SERVED) if root is None else _path(root)
    if folder.exists() and not folder.is_dir():
        raise UsageError(
            f"{folder} is not a folder", "To serve a bundle file, push it to the server."
        )
    app = RegistryApp(folder)
    gated = app if htpasswd is None else PasswordGate(app, _path(htpasswd))
    folder.mkdir(parents=True, exist_ok=True)
    if not tls and not is_loopback(host):
        note("without --tls-cert, passwords and bundles cross the network unencrypted")
    return Server(make_server(gated, host.strip("[]"), port, tls), host, folder, tls=bool(tls))


def checked_address(listen: str, *, has_password: bool) -> tuple[str, int]:
    host, port = split_address(listen)
    if not has_password and not is_loopback(listen):
        raise UsageError(
            f"{host} is not loopback, so anyone who reaches it could replace your bundles",
            "Give --htpasswd FILE, or listen on 127.0.0.1.",
        )
    return host, port


def split_address(listen: str) -> tuple[str, int]:
    """Split `HOST:PORT`, keeping IPv6 brackets."""
    match = re.fullmatch(r"([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", listen)
    if not match or int(match[2]) > 65535:
        raise UsageError(
            f"{listen!r} is not HOST:PORT", "Write it as 127.0.0.1:5000 or [::1]:5000."
        )
    return match[1], int(match[2])


def _path(path: "StrPath") -> Path:
    if not os.fspath(path):  # an unset shell variable must not select the current folder
        raise UsageError("a path is empty")
    return Path(os.path.expanduser(path)).absolute()
