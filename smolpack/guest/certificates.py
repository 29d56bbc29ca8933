"""Makes a guest's programs trust more CAs, with files in memory and variables that name them.

The image's own list is left alone. A change to it would end up in checkpoints, and a mount over it
would make `update-ca-certificates` fail.
"""

from collections.abc import Mapping
from pathlib import Path

from smolpack.guest import steps
from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import read_files
from smolpack.limits import MAX_CA_FILE, MAX_REQUEST

_SYSTEM_ROOTS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_BUNDLE, _EXTRA, _APT, _WGET = "ca-bundle.pem", "ca.pem", "apt.conf", "wgetrc"
_VARIABLES = {
    **dict.fromkeys(("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"), _BUNDLE),
    **dict.fromkeys(("GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"), _BUNDLE),
    **dict.fromkeys(("NIX_SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"), _BUNDLE),
    **dict.fromkeys(("NODE_EXTRA_CA_CERTS", "DENO_CERT"), _EXTRA),
    # With GnuTLS, these two read none of the others.
    "APT_CONFIG": _APT,
    "SYSTEM_WGETRC": _WGET,
}


class Certificates:
    def __init__(self, channel: Channel, folder: str) -> None:
        self._channel, self._folder = channel, folder
        self._written: dict[str, bytes] = {}

    @property
    def variables(self) -> dict[str, str]:
        if not self._written:
            return {}
        return {name: f"{self._folder}/{file}" for name, file in _VARIABLES.items()}

    def install(self, added: bytes, variables: Mapping[str, str]) -> None:
        """Trust `added` too. Each file starts with those that the machine's `variables` name."""
        found = self._channel.call(list(map(steps.look_for, _SYSTEM_ROOTS)))
        system = [
            path for path, reply in zip(_SYSTEM_ROOTS, found, strict=True) if not reply.status
        ]
        sources = {_BUNDLE: system[:1], _EXTRA: [], _APT: [], _WGET: ["/etc/wgetrc"]}
        for name, file in _VARIABLES.items():
            path = variables.get(name, "")
            if path.startswith("/") and not path.startswith(self._folder):
                sources[file].append(path)
        old = {file: self._read(paths) for file, paths in sources.items()}
        bundle = f"{self._folder}/{_BUNDLE}"
        files = {
            _BUNDLE: (old[_BUNDLE] or _public_roots()) + added,
            _EXTRA: old[_EXTRA] + added,
            _APT: old[_APT] + f'Acquire::https::CaInfo "{bundle}";\n'.encode(),
            _WGET: old[_WGET] + f"ca_certificate = {bundle}\n".encode(),
        }
        if files != self._written:
            writes = (steps.write(f"{self._folder}/{name}", files[name], 0o644) for name in files)
            steps.perform(self._channel, [steps.make_folder(self._folder), *writes])
            self._written = files

    def _read(self, paths: list[str]) -> bytes:
        contents = read_files(self._channel, list(dict.fromkeys(paths)), MAX_CA_FILE)
        joined = b"".join(each + b"\n" for each in dict.fromkeys(contents) if each.strip())
        return joined if len(joined) < (MAX_REQUEST - MAX_CA_FILE) // 2 else b""


def _public_roots() -> bytes:
    """Stand in for an image's list, which a step may be about to install."""
    import certifi

    return Path(certifi.where()).read_bytes()
