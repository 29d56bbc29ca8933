"""Turns approved requests into grants, and reports the requests that were not granted."""

import os
import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.library.library import Library
from smolpack.limits import MAX_PORTS, MAX_VOLUMES
from smolpack.machine.host_paths import check_no_guest_symlink
from smolpack.machine.setup import Grants, Mount
from smolpack.smolfile.credentials import Credential, Secret, check_together
from smolpack.smolfile.settings import Network, Requests, Settings
from smolpack.smolfile.syntax import Volume, parse_ports, parse_volume, without_address
from smolpack.support import report


def guest_path(volume: Volume) -> str:
    return "/" + posixpath.normpath(volume.guest).lstrip("/")


def host_path(text: str) -> str:
    """Expand a host path. As in smolvm, a relative path starts from the current folder."""
    return os.path.join(os.getcwd(), os.path.expanduser(os.path.expandvars(text)))


def as_mount(text: str) -> Mount | None:
    """Parse a volume as a mount. Return None if the volume has no host folder."""
    volume = parse_volume(text)
    if volume.host is None or volume.host.startswith("s3://"):
        return None
    return Mount(
        os.path.realpath(host_path(volume.host)),
        guest_path(volume),
        read_only=volume.mode != "rw",
        staged=volume.mode == "staged",
        use_9p=volume.use_9p,
        uid=volume.uid,
        gid=volume.gid,
    )


def grant(library: Library, grants: Grants, requests: Requests) -> Grants:
    """Add `requests` to `grants`, replacing any grant of the same guest path, host port or name."""
    added = filter(None, map(as_mount, requests.volumes))
    volumes = tuple({each.guest: each for each in (*grants.volumes, *added)}.values())
    ports = _latest_ports((*grants.ports, *requests.ports))
    if len(volumes) > MAX_VOLUMES or sum(len(parse_ports(each).host) for each in ports) > MAX_PORTS:
        raise UsageError(f"a machine can have at most {MAX_VOLUMES} volumes and {MAX_PORTS} ports")
    for volume in map(parse_volume, dict.fromkeys(requests.volumes)):
        _check_volume(library, volume, volumes)
    usable = (_with_absolute_path(each) for each in requests.secrets if each.source != "keychain")
    secrets, credentials = _with_sources(grants, list(usable), requests.credentials)
    return replace(
        grants,
        volumes=volumes,
        ports=ports,
        secrets=secrets,
        credentials=credentials,
        ssh_agent=grants.ssh_agent or requests.ssh_agent,
        docker_socket=grants.docker_socket or requests.docker_socket,
    )


def _with_sources(
    grants: Grants, secrets: Sequence[Secret], credentials: Sequence[Credential]
) -> tuple[tuple[Secret, ...], tuple[Credential, ...]]:
    """Move each secret that has a credential's name into it, so that it never enters the guest."""
    earlier = (each.source for each in grants.credentials if each.source)
    own = (
        _with_absolute_path(replace(each.source, name=each.secret_name))
        for each in credentials
        if each.source and each.source.source != "keychain"
    )
    sources = {each.name: each for each in (*earlier, *grants.secrets, *own, *secrets)}
    bound = tuple(
        replace(each, source=sources.get(name := each.secret_name, Secret(name, "env", name)))
        for each in {each.name: each for each in (*grants.credentials, *credentials)}.values()
    )
    try:
        check_together(bound)
    except ValueError as error:
        raise UsageError(str(error)) from None
    plain = {each.name: each for each in (*grants.secrets, *secrets)}
    taken = {each.secret_name for each in bound}
    return tuple(each for name, each in plain.items() if name not in taken), bound


def credential_flag(credential: Credential) -> str:
    text = f"{credential.name}={credential.secret_name}@{','.join(credential.hosts)}"
    header = f":set-header={credential.set_header}" if credential.set_header else ""
    return text + ":body" * credential.in_body + header


def refuse_buckets(requests: Requests) -> None:
    for volume in map(parse_volume, requests.volumes):
        if volume.host and volume.host.startswith("s3://"):
            raise UsageError(
                f"smolpack cannot mount {volume.host}, so writes to {volume.guest} would be lost",
                f"Mount the bucket on the host and share that folder, or write just {volume.guest} "
                "to keep the files on the machine's own disk.",
            )


def private_ranges(network: Network | None) -> list[str]:
    if network is None or not (network.allow_private or network.allow_cidrs):
        return []
    from smolpack.network.policy import is_private_range  # slow to import

    return [*network.allow_private, *filter(is_private_range, network.allow_cidrs or ())]


def without_private(network: Network | None, granted: Collection[str] = ()) -> Network | None:
    """Remove the private ranges that are not in `granted`.

    An allow list that becomes empty is kept, so it allows nothing.
    """
    withheld = set(private_ranges(network)).difference(granted)
    if network is None or not withheld:
        return network

    def kept(ranges: Iterable[str]) -> tuple[str, ...]:
        return tuple(each for each in ranges if each not in withheld)

    cidrs = network.allow_cidrs and kept(network.allow_cidrs)
    return replace(network, allow_private=kept(network.allow_private), allow_cidrs=cidrs)


def note_withheld(asked: Settings, network: Network | None, grants: Grants) -> None:
    for what, flag in dict.fromkeys(_withheld(asked.requests, grants)):
        report.note(
            f"{what} was not granted, so the machine runs without it; pass {flag} to grant it"
        )
    for each in private_ranges(asked.network) if network else ():
        if each not in private_ranges(network):
            report.note(f"the private range {each} was not granted; pass --allow-cidr to grant it")


def _withheld(requests: Requests, grants: Grants) -> Iterator[tuple[str, str]]:
    mounted = {each.guest for each in grants.volumes}
    for volume in valid_volumes(requests.volumes):
        if volume.host is not None and guest_path(volume) not in mounted:
            yield f"the volume {volume.guest}", "-v " + shlex.quote(f"FOLDER:{volume.guest}")
    published = {parse_ports(each).target for each in grants.ports}
    for text in requests.ports:
        try:
            if parse_ports(text).target not in published:
                yield f"the port {text}", f"-p {shlex.quote(without_address(text))}"
        except ValueError:
            continue
    for each in requests.credentials:
        if all(each.name != granted.name for granted in grants.credentials):
            yield (
                f"the credential {each.name}",
                "--credential " + shlex.quote(credential_flag(each)),
            )
    settled = {each.secret_name for each in (*requests.credentials, *grants.credentials)}
    settled.update(each.name for each in grants.secrets)
    for name in sorted({each.name for each in requests.secrets} - settled):
        yield f"the secret {name}", "--secret " + shlex.quote(f"{name}=env:VARIABLE")
    if requests.ssh_agent and not grants.ssh_agent:
        yield "the SSH agent", "--ssh-agent"
    if requests.docker_socket and not grants.docker_socket:
        yield "the Docker socket", "--docker-socket"


def valid_volumes(texts: Iterable[str]) -> Iterator[Volume]:
    """Yield the volumes that parse. A bundle from another tool may request invalid volumes."""
    for text in texts:
        try:
            yield parse_volume(text)
        except ValueError:
            continue


def _check_volume(library: Library, volume: Volume, mounts: tuple[Mount, ...]) -> None:
    if guest_path(volume) == "/":
        raise UsageError("a volume cannot be mounted at / in the guest")
    if volume.host is None or volume.host.startswith("s3://"):
        return
    check_no_guest_symlink(library, host_path(volume.host), mounts)


def _with_absolute_path(secret: Secret) -> Secret:
    """Make a file secret's path absolute, since a later start may run in another folder."""
    if secret.source != "file":
        return secret
    return replace(secret, key=os.path.abspath(os.path.expanduser(secret.key)))


def _latest_ports(texts: Sequence[str]) -> tuple[str, ...]:
    """Drop each mapping that shares a host port and an address with a later one."""
    kept, taken = [], dict[tuple[str, str], int]()  # one bit for each port
    for text in dict.fromkeys(reversed(texts)):
        host, _, protocol, address = parse_ports(text)
        bits = (1 << host.stop) - (1 << host.start) if host.start else 0
        if not any(
            used & bits and kind == protocol and (at == address or "0.0.0.0" in (at, address))
            for (kind, at), used in taken.items()
        ):
            kept.append(text)
        taken[protocol, address] = taken.get((protocol, address), 0) | bits
    return tuple(reversed(kept))
