"""Looks up what a machine's grants refer to, each time it starts. None of it is ever stored."""

import os
import re
import stat
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from smolpack.errors import Error, NotFoundError, UsageError
from smolpack.format.config import Config
from smolpack.guest.channel import wait_readable
from smolpack.library.library import Library
from smolpack.library.machines import exposed_folders
from smolpack.limits import MAX_CA_FILE, MAX_CREDENTIAL, MAX_SECRET
from smolpack.machine.host_paths import check_no_guest_symlink, is_within
from smolpack.machine.setup import Grants, Mount
from smolpack.smolfile.credentials import Credential, Secret, parse_source
from smolpack.support import report

_COMMAND_SECONDS = 120  # long enough to unlock a password manager
_ROOT_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class HostValues(Struct, frozen=True, omit_defaults=True):
    secrets: dict[str, str] = {}
    ssh_agent: str | None = None  # the path of its socket
    injected: dict[str, str] = {}  # by source, for the credentials that are read only once
    proxy: str | None = None  # its URL
    no_proxy: str = ""
    ca: str = ""  # certificates in PEM
    roots: tuple[str, ...] = ()  # the files and folders of other CAs that the host trusts

    def __repr__(self) -> str:
        return "<HostValues>"

    def updated(self, new: "HostValues") -> "HostValues":
        """Add the network's values that an update has read."""
        return replace(
            self,
            injected=self.injected | new.injected,
            proxy=new.proxy or self.proxy,
            no_proxy=new.no_proxy if new.proxy else self.no_proxy,
            ca=new.ca or self.ca,
            roots=new.roots or self.roots,
        )


def read_host_values(library: Library, grants: Grants) -> HostValues:
    volumes = grants.volumes
    secrets = {each.name: _read_text(library, each, volumes) for each in grants.secrets}
    injected = {}
    for credential in grants.credentials:
        value, source = read_credential(library, credential, volumes), _source_of(credential)
        # A pipe, or a descriptor that only this process has, cannot be read again.
        is_lasting = os.path.isfile(source.key) and not re.match("/(proc|dev/(?!shm/))", source.key)
        if not (source.source == "file" and is_lasting):
            injected[_key_of(source)] = value
    named = (os.environ.get(name, "").split(os.pathsep) for name in _ROOT_VARIABLES)
    roots = (os.path.abspath(path) for paths in named for path in paths if os.path.exists(path))
    return HostValues(
        secrets,
        _find_agent() if grants.ssh_agent else None,
        injected,
        _read_proxy(library, grants.proxy, volumes) if grants.proxy else None,
        no_proxy() or grants.no_proxy if grants.proxy else "",
        _read_ca(library, grants.ca, volumes) if grants.ca else "",
        tuple(dict.fromkeys(roots)) if grants.credentials or grants.proxy else (),
    )


def check_host_values(library: Library, grants: Grants) -> None:
    """Raise if a start would fail. Commands and pipes are left for the start itself to use."""

    def is_repeatable(source: Secret | None) -> bool:
        is_file = source and source.source == "file"
        is_pipe = (
            source and is_file and os.path.exists(source.key) and not os.path.isfile(source.key)
        )
        return not (is_pipe or (source and source.source == "cmd"))

    read_host_values(
        library,
        replace(
            grants,
            secrets=tuple(filter(is_repeatable, grants.secrets)),
            credentials=tuple(each for each in grants.credentials if is_repeatable(each.source)),
            proxy=grants.proxy if is_repeatable(parse_source("", grants.proxy or "")) else None,
            ca=grants.ca if is_repeatable(Secret("", "file", grants.ca or "")) else None,
        ),
    )


def no_proxy() -> str:
    return os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")


def current_value(
    library: Library, credential: Credential, volumes: Sequence[Mount], values: HostValues
) -> str:
    """Return a credential's value for one request. A file is read again each time."""
    source = _source_of(credential)
    if (value := values.injected.get(_key_of(source))) is not None:
        return value
    if source.source != "file" or not os.path.isfile(source.key):  # a pipe would block
        raise NotFoundError(f"the source of the credential {credential.name} is missing")
    return read_credential(library, credential, volumes)


def check_unshared(credential: Credential, volumes: Sequence[Mount]) -> None:
    source = _source_of(credential)
    for volume in volumes if source.source == "file" else ():
        if is_within(os.path.realpath(source.key), volume.host):
            raise UsageError(
                f"the file of the credential {credential.name} is in the volume {volume.guest}, so "
                "the guest could read it",
                "Move the file out of the shared folder.",
            )


def read_credential(library: Library, credential: Credential, volumes: Sequence[Mount]) -> str:
    source, what = _source_of(credential), f"the credential {credential.name}"
    check_unshared(credential, volumes)
    data = read_secret_bytes(library, source, volumes, what).removeprefix(b"\xef\xbb\xbf").strip()
    if len(data) > MAX_CREDENTIAL:
        raise UsageError(f"{what} is too long: the limit is {MAX_CREDENTIAL} bytes")
    if not re.fullmatch(rb"[ -~]+", data):
        raise UsageError(f"the value of {what} must be one line of printable ASCII, and not empty")
    return data.decode()


def _read_ca(library: Library, path: str, volumes: Sequence[Mount]) -> str:
    """Return the certificates in a file, and nothing else, since it may also have a private key."""
    from cryptography import x509  # slow to import
    from cryptography.hazmat.primitives.serialization import Encoding

    data = _read_file(library, path, volumes, "--ca", MAX_CA_FILE)
    try:
        if b"-----BEGIN" in data:
            certificates = x509.load_pem_x509_certificates(data)
        else:  # as Windows exports one
            certificates = [x509.load_der_x509_certificate(data)]
    except (ValueError, x509.InvalidVersion):
        raise UsageError(f"{path} is not a file of certificates in PEM or DER") from None
    return b"".join(each.public_bytes(Encoding.PEM) for each in certificates).decode()


def credential_secrets(config: Config | None, smolfile: str | None = None) -> set[str]:
    """Return the names of the secrets that a bundle or a Smolfile reserves for credentials."""
    requested = config.settings.requests.credentials if config else ()
    names = {each.secret_name for each in requested}
    for text in (config and config.smolfile, smolfile):  # an older bundle has only the text
        if text and "credentials" in text:
            from smolpack.smolfile.parse import credential_variables  # slow to import

            names.update(credential_variables(text))
    return names


def note_withheld_secrets(names: Collection[str]) -> None:
    for name in sorted(names):
        report.note(
            f"the secret {name} is withheld from the guest, because it is meant for a credential; "
            "grant that with --credential"
        )


def without_withheld(values: HostValues, config: Config) -> HostValues:
    """Remove the secrets that the bundle reserves for credentials.

    A machine may have been granted such a secret by an older release, or before a rollback.
    """
    withheld = credential_secrets(config).intersection(values.secrets) if values.secrets else set()
    note_withheld_secrets(withheld)
    secrets = {name: value for name, value in values.secrets.items() if name not in withheld}
    return replace(values, secrets=secrets)


def read_secret_bytes(
    library: Library, secret: Secret, volumes: Sequence[Mount], what: str | None = None
) -> bytes:
    what = what or f"the secret {secret.name}"
    if secret.source == "cmd":
        return _run(library, secret.key, volumes, what)
    if secret.source == "file":
        return _read_file(library, secret.key, volumes, what, MAX_SECRET)
    if secret.key not in os.environ:
        raise NotFoundError(f"{what} needs ${secret.key}, which is not set")
    return os.fsencode(os.environ[secret.key])


def _source_of(credential: Credential) -> Secret:
    return credential.source or Secret(credential.secret_name, "env", credential.secret_name)


def _key_of(source: Secret) -> str:
    return f"{source.source}:{source.key}"


def _find_agent() -> str:
    path = os.environ.get("SSH_AUTH_SOCK", "")
    with suppress(OSError):
        if stat.S_ISSOCK(os.stat(path).st_mode):
            return os.path.abspath(path)
    raise NotFoundError(
        "the machine needs the SSH agent, but $SSH_AUTH_SOCK does not point to a socket",
        'Start an agent with: eval "$(ssh-agent)" && ssh-add',
    )


def _read_proxy(library: Library, given: str, volumes: Sequence[Mount]) -> str:
    from smolpack.network.proxy import parse_proxy  # few machines have one

    source = parse_source("", given)
    data = read_secret_bytes(library, source, volumes, "--proxy") if source else os.fsencode(given)
    try:
        parse_proxy(url := os.fsdecode(data.strip()))
    except ValueError as error:
        raise UsageError(str(error)) from None
    return url


def _read_file(
    library: Library, path: str, volumes: Sequence[Mount], what: str, limit: int
) -> bytes:
    check_no_guest_symlink(library, path, volumes)
    try:
        with open(path, "rb") as file:
            return _within(limit, file.read(limit + 1), what)
    except FileNotFoundError:
        raise NotFoundError(f"{what} needs {path}, which is missing") from None


def _run(library: Library, command: str, volumes: Sequence[Mount], what: str) -> bytes:
    """Return a command's output. It keeps the terminal and stderr, so that it can prompt."""
    # Many programs run code that they find in the current folder, where a guest may have put it.
    exposed = {*exposed_folders(library), *(each.host for each in volumes)}
    folder = "/" if any(is_within(os.getcwd(), each) for each in exposed) else None
    output = bytearray()
    with subprocess.Popen(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        deadline = time.monotonic() + _COMMAND_SECONDS
        try:
            while len(output) <= MAX_SECRET:
                if not wait_readable(
                    [process.stdout.fileno()], max(deadline - time.monotonic(), 0)
                ):
                    raise subprocess.TimeoutExpired(command, _COMMAND_SECONDS)
                if not (data := os.read(process.stdout.fileno(), MAX_SECRET)):
                    process.wait(max(deadline - time.monotonic(), 0))
                    break
                output += data
        except subprocess.TimeoutExpired:
            raise Error(f"the command for {what} took over {_COMMAND_SECONDS} seconds") from None
        finally:
            process.kill()
    _within(MAX_SECRET, bytes(output), what)
    if process.returncode:
        raise Error(
            f"the command for {what} failed with exit code {process.returncode}",
            folder and "It ran in /, because a guest can write to the current folder.",
        )
    return bytes(output)


def _within(limit: int, data: bytes, what: str) -> bytes:
    if len(data) > limit:
        raise UsageError(f"{what} is too long: the limit is {limit} bytes")
    return data


def _read_text(library: Library, secret: Secret, volumes: Sequence[Mount]) -> str:
    data = read_secret_bytes(library, secret, volumes)
    if b"\0" in data:
        raise UsageError(f"the secret {secret.name} has a NUL byte, which a variable cannot hold")
    is_line = secret.source != "env"
    return os.fsdecode(data.removesuffix(b"\n").removesuffix(b"\r") if is_line else data)
