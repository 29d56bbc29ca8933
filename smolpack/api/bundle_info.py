"""The document that `inspect` returns for a bundle, or for a machine's current state."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.attesting import describe_attestations
from smolpack.bundle.signatures.signing import describe_signatures
from smolpack.format.config import Lineage

if TYPE_CHECKING:
    from smolpack.machine.state import Readable


def describe_bundle(bundle: "Readable") -> dict[str, Any]:
    config = bundle.config
    settings = msgspec.json.decode(msgspec.json.encode(config.settings))  # turns tuples into lists
    requests = _take_requests(settings)
    parts = [{"name": name, **asdict(config.parts[name])} for name in config.part_names()]
    stored = bundle if isinstance(bundle, OpenedBundle) else None
    if not isinstance(bundle, OpenedBundle):
        disks = bundle.record.disks.items()
        parts += [{"name": name, "size": chain.size, "index": None} for name, chain in disks]
    return {
        "id": stored and stored.id,
        "kind": config.kind if stored else "state",
        "format": config.format,
        "platform": str(config.platform),
        "encrypted": bool(stored and stored.source and stored.source.cipher.wrapped_key),
        "kernel": config.kit.release,
        "parts": parts,
        "requests": requests,
        "settings": settings,
        "signatures": describe_signatures(stored) if stored else [],
        "attestations": describe_attestations(stored) if stored else [],
        "labels": config.labels,
        "smolfile": config.smolfile,
        "checkpoint": config.checkpoint and _lineage_fields(config.checkpoint),
    }


def _lineage_fields(lineage: Lineage) -> dict[str, Any]:
    step = lineage.step and asdict(lineage.step)
    lists = {name: list(step[name]) for name in ("command", "hosts")} if step else {}
    return {**asdict(lineage), "step": step and step | lists}


def _take_requests(settings: dict[str, Any]) -> dict[str, Any]:
    """Move the requests out of `settings`. Every key is present, so scripts can rely on it."""
    return {
        "volumes": [],
        "ports": [],
        "secrets": [],
        "ssh_agent": False,
        "docker_socket": False,
        **(requests := settings.pop("requests", {})),
        "credentials": [{**each, "source": None} for each in requests.get("credentials", ())],
        "private_ranges": settings.get("network", {}).get("allow_private", []),
    }
