"""From smolvm's manifest to our settings."""

import re

from smolpack.errors import DamagedError
from smolpack.interop.egress import read_network
from smolpack.interop.manifest import Manifest
from smolpack.limits import GIB, MAX_DISK_GIB
from smolpack.smolfile import syntax
from smolpack.smolfile.settings import Requests, Secret, Settings, overlay_settings


def read_settings(manifest: Manifest, what: str) -> Settings:
    try:
        network, secrets = read_network(manifest, what), _secrets(manifest)
    except ValueError as error:
        raise DamagedError(f"the manifest of {what} is malformed: {error}") from None
    saved, assets = manifest.checkpoint, manifest.assets
    workload = saved.workload if saved else None
    settings = Settings(
        entrypoint=manifest.entrypoint or None,
        cmd=manifest.cmd or None,
        env=tuple(each for each in manifest.env or () if re.match(r"[^=]+=", each)),
        workdir=manifest.workdir or None,
        user=(workload.user if workload else None) or manifest.user or None,
        cpus=(saved.cpus if saved else None) or manifest.cpus,
        memory=(saved.memory_mib if saved else None) or manifest.mem,
        storage=saved.storage_gib if saved else _gibibytes(assets.storage_logical_size),
        overlay=saved.overlay_gib if saved else _gibibytes(assets.overlay_logical_size),
        network=network,
        requests=Requests(secrets=secrets),
    )
    return overlay_settings(Settings(), settings)


def _gibibytes(size: int | None) -> int | None:
    return min(-(-size // GIB), MAX_DISK_GIB) if size and size >= GIB else None


def _secrets(manifest: Manifest) -> tuple[Secret, ...]:
    secrets = []
    for name, places in sorted((manifest.secret_refs or {}).items()):
        for source in ("env", "file", "keychain"):
            if key := places.get(f"from_{source}"):
                secrets.append(Secret(syntax.check_variable_name(name), source, key))
    return tuple(secrets)
