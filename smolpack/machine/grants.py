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
from smolpack.smolfile.settings import Network, Requests, Secret, Settings
from smolpack.smolfile.syntax import Volume, parse_ports, parse_volume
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
    secrets = tuple({each.name: each for each in (*grants.secrets, *usable)}.values())
    return replace(
        grants,
        volumes=volumes,
        ports=ports,
        secrets=secrets,
        ssh_agent=grants.ssh_agent or requests.ssh_agent,
        docker_socket=grants.docker_socket or requests.docker_socket,
    )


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
    published = {parse_ports(each)[1:] for each in grants.ports}
    for text in requests.ports:
        try:
            if parse_ports(text)[1:] not in published:
                yield f"the port {text}", f"-p {shlex.quote(text)}"
        except ValueError:
            continue
    for name in sorted({s.name for s in requests.secrets} - {s.name for s in grants.secrets}):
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
    """Drop each mapping that shares a host port with a later one."""
    kept, taken = [], {"tcp": 0, "udp": 0}  # one bit for each port
    for text in reversed(texts):
        host, _, protocol = parse_ports(text)
        bits = (1 << host.stop) - (1 << host.start)
        if not taken[protocol] & bits:
            kept.append(text)
        taken[protocol] |= bits
    return tuple(reversed(kept))
