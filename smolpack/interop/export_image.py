"""Exports a bundle as one archive that is both an OCI layout and a `docker save` archive."""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO

from smolpack.errors import UsageError
from smolpack.format.config import Config
from smolpack.format.manifest import IMAGE_CONFIG_TYPE
from smolpack.fs.tar import BLOCK
from smolpack.interop.export_tar import END, folder_header, member_header, padding
from smolpack.smolfile.settings import Health
from smolpack.smolfile.syntax import signal_name
from smolpack_registry import oci
from smolpack_registry.errors import InvalidReferenceError
from smolpack_registry.layout import INDEX_FILE, MARKER, MARKER_FILE, blob_path
from smolpack_registry.reference import DEFAULT_TAG, DOCKER_HUB, Reference, parse_reference

_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_LONGEST = 9e9  # seconds; Docker counts nanoseconds in 63 bits


def parse_name(text: str) -> Reference:
    """Parse an image name, and expand it to Docker's full form."""
    hint = "Write it as name:tag, in lower case, or as registry.example.com/team/name:tag."
    try:
        name = parse_reference(text, short_names=True)
    except InvalidReferenceError as error:
        raise UsageError(str(error), hint) from None
    if name.digest:
        raise UsageError("the name of an export cannot have a digest", hint)
    return name._replace(host="docker.io") if name.host == DOCKER_HUB else name


def write_image(
    file: BinaryIO, layer_tar: Iterable[bytes], config: Config, name: Reference | None
) -> str:
    """Write the archive, and return the image's id."""

    def add(path: str, data: bytes) -> None:
        file.write(member_header(path, len(data)) + data + padding(len(data)))

    def add_blob(media_type: str, document: object) -> oci.Descriptor:
        data = oci.encode(document)
        blob = oci.describe(media_type, data)
        add(blob_path(blob.digest), data)
        return blob

    add(MARKER_FILE, MARKER)
    # Without an entry for a folder, skopeo chowns it, which fails for any user but root.
    file.write(folder_header("blobs/") + folder_header("blobs/sha256/"))
    layer = _add_layer(file, layer_tar)
    image = add_blob(IMAGE_CONFIG_TYPE, _image_config(config, layer))
    manifest = add_blob(oci.MANIFEST, oci.Manifest(2, image, (layer,), oci.MANIFEST))
    names = {oci.TAG_ANNOTATION: name.target if name else DEFAULT_TAG}
    if name:
        names["io.containerd.image.name"] = str(name)
    listed = oci.Descriptor(
        oci.MANIFEST, manifest.digest, manifest.size, platform=config.platform, annotations=names
    )
    add(INDEX_FILE, oci.encode(oci.Index(2, (listed,), oci.INDEX)))
    saved = {
        "Config": blob_path(image.digest),
        "Layers": [blob_path(layer.digest)],
        "RepoTags": [str(name)] if name else [],
    }
    add("manifest.json", oci.encode([saved]))
    file.write(END)
    return image.digest


def _add_layer(file: BinaryIO, blocks: Iterable[bytes]) -> oci.Descriptor:
    """Write the layer. Its header is written last, when its name and size are known."""
    start, hasher, size = file.tell(), hashlib.sha256(), 0
    file.write(bytes(BLOCK))
    for block in blocks:
        hasher.update(block)
        size += file.write(block)
    layer = oci.Descriptor(_LAYER_TYPE, f"sha256:{hasher.hexdigest()}", size)
    file.seek(start)
    file.write(member_header(blob_path(layer.digest), size))
    file.seek(start + BLOCK + size)
    return layer


def _image_config(config: Config, layer: oci.Descriptor) -> dict[str, object]:
    settings = config.settings
    process: dict[str, object] = {
        "Env": settings.env,
        "Entrypoint": settings.entrypoint,
        "Cmd": settings.cmd,
        "User": settings.user,
        "WorkingDir": settings.workdir,
        "StopSignal": settings.stop_signal and signal_name(settings.stop_signal),
        "Healthcheck": settings.health and _healthcheck(settings.health),
        "Volumes": {each: {} for each in settings.requests.volumes if ":" not in each},
        "Labels": config.labels | settings.labels_by_key,
    }
    return {
        "os": config.platform.os,
        "architecture": config.architecture,
        "config": {key: value for key, value in process.items() if value},
        "rootfs": {"type": "layers", "diff_ids": [layer.digest]},
        "history": [{"created_by": "smolpack export"}],
    }


def _healthcheck(health: Health) -> dict[str, object]:
    seconds = {
        "Interval": health.interval,
        "Timeout": health.timeout,
        "StartPeriod": health.startup_grace,
        "StartInterval": health.startup_interval,
    }
    times = {key: round(min(each, _LONGEST) * 1e9) for key, each in seconds.items() if each}
    retries = {"Retries": health.retries} if health.retries else {}
    return {"Test": ["CMD", *health.exec], **times, **retries} if health.exec else {}
