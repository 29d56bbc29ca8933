"""Records which of a local Smolfile's requests the user has approved.

A guest may be able to edit the file, so requests that are added later need `--grant`.
"""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.library.library import Library
from smolpack.library.machines import read_approvals, write_approvals
from smolpack.machine.grants import as_mount, private_ranges
from smolpack.machine.host_paths import guest_may_have_written, is_within
from smolpack.smolfile.credentials import Credential, Secret
from smolpack.smolfile.settings import Network, Requests, Settings
from smolpack.support import report

if TYPE_CHECKING:
    from smolpack.smolfile.resolve import Smolfile


class Approvals:
    """The approved requests of one Smolfile.

    The first use of a file approves all of its requests. A request that is removed from the file
    loses its approval.
    """

    def __init__(self, library: Library, file: "Smolfile", *, grant: bool) -> None:
        # Resolve only the folder, since a guest could replace the file itself with a symlink.
        folder = os.path.realpath(file.folder)
        path = os.path.join(folder, file.path.name)
        requests = {line for dev in (False, True) for line in _lines(file.settings(dev=dev))}
        others = {*_inputs(file, folder), *_network_lines(file.settings(dev=False).network)}
        asked = requests | others
        saved = read_approvals(library, path)
        is_suspect = guest_may_have_written(library, path)
        known = saved if saved is not None else set() if is_suspect else asked
        added = sorted(requests - known)
        # Inputs and network rules are not requests. Check them only if a guest could have edited
        # them.
        widened = [*_widenings(known, others), *_unbound(known, asked)] if is_suspect else []
        if widened and not grant:
            raise UsageError(
                f"{file.path}, which a guest could have edited, now asks for {', '.join(widened)}",
                "Pass --grant to allow this.",
            )
        for line in (*added, *widened):
            refusal = f"{file.path} now asks for {line}, which is ignored; pass --grant to allow it"
            report.note(f"granted: {line}" if grant else refusal)
        self._granted = asked if grant else asked.difference(added)
        self._library, self._path = library, path
        self._is_saved = self._granted == saved

    def save(self) -> None:
        if not self._is_saved:
            write_approvals(self._library, self._path, self._granted)

    def requests(self, asked: Requests) -> Requests:
        """Return the approved subset of `asked`."""
        secrets, credentials = _with_sources(asked)
        return Requests(
            tuple(filter(None, map(self._approved_volume, asked.volumes))),
            tuple(each for each in asked.ports if self._allows(_port(each))),
            tuple(each for each in secrets if self._allows(_secret(each))),
            asked.ssh_agent and self._allows(_AGENT),
            asked.docker_socket and self._allows(_DOCKER),
            tuple(each for each in credentials if self._allows(_credential(each))),
        )

    def private_ranges(self, settings: Settings) -> list[str]:
        return [each for each in private_ranges(settings.network) if self._allows(_range(each))]

    def _approved_volume(self, text: str) -> str | None:
        """Return the volume as far as it is approved. A staged one may be approved as read-only."""
        lines = _volume_lines(text)
        if all(map(self._allows, lines)):
            return text
        before, is_staged, after = text.rpartition(":staged")
        return f"{before}:ro{after}" if is_staged and self._allows(lines[0]) else None

    def _allows(self, line: str) -> bool:
        return line in self._granted


# These lines are stored, so their wording must not change.

_AGENT, _DOCKER, _CREDENTIAL = "the SSH agent", "the Docker socket", "the credential in "
_OPEN, _ALLOW, _DENY = "any public address", "traffic to ", "a ban on "


def _volume_lines(text: str) -> list[str]:
    mount = as_mount(text)
    if mount is None:
        return []
    volume = f"the volume {mount.host}:{mount.guest}"
    lines = [f"{volume}:{'ro' if mount.read_only else 'rw'}"]
    if mount.staged:  # `sync` writes to the folder
        lines.append(f"{volume}:staged")
    if mount.use_9p and not mount.read_only:  # 9p lets a guest make setuid files
        lines.append(f"{volume}:9p")
    return lines


def _port(text: str) -> str:
    return f"the port {text}"


def _secret(secret: Secret) -> str:
    return f"the secret {secret.name}={secret.source}:{secret.key}"


def _credential(credential: Credential) -> str:
    source = f"{credential.source.source}:{credential.source.key}" if credential.source else "host"
    places = ["headers"] * credential.in_header + ["forms"] * credential.in_body
    places += [f"every {credential.set_header} header"] * bool(credential.set_header)
    return (
        f"{_CREDENTIAL}{credential.secret_name} ({credential.name}, from {source}) for "
        f"{','.join(credential.methods)} at {','.join(credential.hosts)}, in {' and '.join(places)}"
    )


def _with_sources(requests: Requests) -> tuple[list[Secret], list[Credential]]:
    """Give each credential its secret. Approving that does not approve it as a plain secret."""
    secrets = {each.name: each for each in requests.secrets}
    credentials = [
        replace(e, source=secrets.pop(e.secret_name, None)) for e in requests.credentials
    ]
    return list(secrets.values()), credentials


def _unbound(known: set[str], asked: set[str]) -> list[str]:
    """List the credentials that are gone, since a flag's secret would then enter the guest."""
    before, after = (
        {line.partition(" (")[0] for line in lines if line.startswith(_CREDENTIAL)}
        for lines in (known, asked)
    )
    return [f"an end to {line}" for line in sorted(before - after)]


def _range(cidr: str) -> str:
    return f"the private range {cidr}"


def _lines(settings: Settings) -> Iterator[str]:
    requests = settings.requests
    yield from (line for each in requests.volumes for line in _volume_lines(each))
    yield from map(_port, requests.ports)
    secrets, credentials = _with_sources(requests)
    yield from map(_secret, secrets)
    yield from map(_credential, credentials)
    yield from map(_range, private_ranges(settings.network))
    if requests.ssh_agent:
        yield _AGENT
    if requests.docker_socket:
        yield _DOCKER


def _network_lines(network: Network | None) -> Iterator[str]:
    if network is None:
        return
    if network.is_open:
        yield _OPEN
    public = set(network.allow_cidrs or ()).difference(private_ranges(network))
    for rule in (*(network.allow_hosts or ()), *public):
        yield _ALLOW + rule
    yield from (f"{_ALLOW}{rule} by pattern" for rule in network.allow_host_patterns or ())
    yield from (f"{_ALLOW}{rule} by UDP" for rule in network.allow_udp)
    yield from (_DENY + rule for rule in network.deny_cidrs)
    if network.block_private:
        yield f"{_DENY}private addresses"
    if network.check_sni:
        yield f"{_DENY}other names at an allowed host's address"


def _widenings(known: set[str], asked: set[str]) -> list[str]:
    harmless = (_DENY, _ALLOW) if _OPEN in known else _DENY
    added = [line for line in asked - known if not line.startswith(harmless)]
    has_network = any(line.startswith((_OPEN, _ALLOW)) for line in asked)
    lifted = [line for line in known - asked if line.startswith(_DENY) and has_network]
    return sorted(added + [f"an end to {line}" for line in lifted])


def _inputs(file: "Smolfile", folder: str) -> Iterator[str]:
    """Yield a line for each thing that a build would use outside the file's folder."""
    if file.dockerfile:
        yield "a Dockerfile's steps, which can reach the network"
    for path in map(os.path.realpath, file.host_inputs):
        if not is_within(path, folder):
            yield f"the host's {path}"
