"""TLS setup: the system's CAs, the user's extra CAs, and client certificates."""

import os
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path

from requests.utils import DEFAULT_CA_BUNDLE_PATH

from smolpack_registry.client.credentials import config_folder
from smolpack_registry.errors import StoreError

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_PROBE_TIMEOUT = 2


def client_certificate(registry: str) -> Path | None:
    return next(iter(_docker_files(registry, "*.cert")), None)


def trusting(paths: Iterable[str | Path], more: str = "") -> ssl.SSLContext:
    """Return a context that trusts the system's CAs, those at `paths`, and `more`, in PEM."""
    context = ssl.create_default_context()
    # Python 3.13 made this flag the default. It rejects many company CAs that Docker and curl
    # accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not context.cert_store_stats()["x509_ca"]:  # as with python.org's builds for macOS
        context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    for path in dict.fromkeys(map(Path, paths)):
        try:
            context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
        except OSError:
            raise StoreError(
                f"cannot read CA certificates from {path}", "Check that it is a readable PEM file."
            ) from None
    if more:
        context.load_verify_locations(cadata=more)
    return context


def tls_context(registry: str, certificate: Path | None, more: str = "") -> ssl.SSLContext:
    named = [value for name in _VARIABLES if (value := os.environ.get(name))]
    context = trusting([*named, *_docker_files(registry, "*.crt")], more)
    if certificate:
        key = certificate.with_suffix(".key")
        try:
            context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt
        except OSError:
            raise StoreError(
                f"cannot use the client certificate {certificate}",
                f"Put its key in {key.name}, with no password.",
            ) from None
    return context


def speaks_tls(hostname: str, port: int) -> bool:
    """Return whether a server speaks TLS, even with an untrusted certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        with socket.create_connection((hostname, port), _PROBE_TIMEOUT) as plain:
            context.wrap_socket(plain, server_hostname=hostname).close()
    except OSError as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return True


def _docker_files(registry: str, pattern: str) -> list[Path]:
    """Find files in the certs.d folders of Docker Desktop, rootless Docker and the daemon."""
    rootless = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "docker")
    homes = (config_folder(), rootless, Path("/etc/docker"))
    folders = (home / "certs.d" / registry for home in homes)
    return [path for each in folders if os.path.isdir(each) for path in sorted(each.glob(pattern))]
