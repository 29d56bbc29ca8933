"""Exports a bundle in another tool's format."""

import os
from pathlib import Path
from typing import Literal, Unpack, get_args

import msgspec

from smolpack.api.arguments import StrPath
from smolpack.api.resolve import BundleLike, OpenOptions, finder_for
from smolpack.api.transfers import check_file
from smolpack.bundle.cleartext import note_if_it_came_encrypted, refuse_if_confidential
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.view import beside_workspace, open_view
from smolpack.errors import UnsupportedError, UsageError
from smolpack.format.config import MEMORY
from smolpack.format.disks import WRITABLE_DISKS
from smolpack.fs.overlay import CONTAINERS, walk
from smolpack.interop.export_image import parse_name, write_image
from smolpack.interop.export_pack import write_pack
from smolpack.interop.export_tar import Omissions, tar_of
from smolpack.smolfile.settings import DECLARED
from smolpack.support import report
from smolpack.support.failures import translated_errors
from smolpack.support.text import short_id
from smolpack_registry.durable import atomic_write

Format = Literal["image", "smolvm"]


class Exported(msgspec.Struct, frozen=True):
    """The result of `smolpack.export`.

    Attributes:
        id: The id of the exported bundle.
        format: `image` or `smolvm`.
        path: The absolute path of the file.
        size: The size of the file, in bytes.
        digest: The image's id, or the digest of the smolvm pack's layer.
    """

    id: str
    format: str
    path: str
    size: int
    digest: str


@translated_errors()
def export(
    bundle: BundleLike,
    output: StrPath,
    *,
    format: Format,
    tag: str | None = None,
    agent_rootfs: StrPath | None = None,
    allow_incomplete: bool = False,
    **options: Unpack[OpenOptions],
) -> Exported:
    """Export a bundle's files and settings as a container image or a smolvm pack.

    The file appears only when it is complete. A note lists any settings that the format cannot
    store.

    Args:
        bundle: A `Bundle`, a file, a layout folder, a name or id in the library, or a registry
            reference.
        output: The file to create or replace.
        format: `image` for a container image archive, or `smolvm` for a smolvm pack.
        tag: The image name to record in the file, such as `app:v1`.
        agent_rootfs: A tar file of smolvm's guest agent, to include in a smolvm pack. The default
            is `SMOLVM_AGENT_ROOTFS`.
        allow_incomplete: Skip `init` steps that have not run, containers' data, and files that the
            format cannot store, instead of failing.
        **options: How to find, verify and decrypt the bundle.

    Returns:
        The path, size and digest of the export.

    Raises:
        UsageError: An argument is invalid, or the bundle may only be written encrypted.
        UnsupportedError: The export would be incomplete, and `allow_incomplete` is not set.
        Error: The bundle could not be opened. `smolpack.open` lists the errors.
    """
    if format not in get_args(Format):
        raise UsageError(f"the format must be image or smolvm, not {format!r}")
    if agent_rootfs is not None and format != "smolvm":
        raise UsageError("--agent-rootfs needs --format smolvm")
    path, name = check_file(output, None), None if tag is None else parse_name(tag)
    opened = finder_for(options).one(bundle)
    refuse_if_confidential(opened)
    if opened.config.settings.init and not allow_incomplete:
        raise UnsupportedError(
            "the bundle has init steps that have not run, so the export would lack their results",
            "Build it without --no-init, or pass --allow-incomplete.",
        )
    if not allow_incomplete and _has_container_data(opened):
        raise UnsupportedError(
            "the bundle has data of Docker or Podman, which an export cannot hold",
            "Pass --allow-incomplete to export the other files.",
        )
    note_if_it_came_encrypted(opened)
    _note_omissions(opened, format)
    with opened.library.in_use(), atomic_write(path) as file:
        if not opened.library.has(opened.id):
            opened.fetch_parts(opened.config.parts.keys() & {"rootfs", *WRITABLE_DISKS})
        view, omitted = open_view(opened), Omissions(allowed=allow_incomplete)
        with report.progress("Exporting", None) as advance:
            if format == "image":
                layer = report.counted(tar_of(walk(view.root), omitted), advance)
                digest = write_image(file, layer, opened.config, name)
            else:
                # The default must not be a name under which smolvm could pull another image.
                label = tag or f"localhost/smolpack:{short_id(opened.id)}"
                agent = _agent(agent_rootfs)
                digest = write_pack(file, view, opened.config, label, agent, omitted, advance)
        omitted.note()
        size = file.tell()
    return Exported(opened.id, format, str(path), size, digest)


def _has_container_data(bundle: OpenedBundle) -> bool:
    top = beside_workspace(bundle, CONTAINERS)
    return top is not None and not all(file.is_folder for file in walk(top))


def _agent(given: StrPath | None) -> Path | None:
    if given is not None:
        return Path(given)
    # smolvm also reads this variable, and accepts a folder, which is of no use here.
    default = os.environ.get("SMOLVM_AGENT_ROOTFS", "")
    return Path(default) if default and not os.path.isdir(default) else None


def _note_omissions(bundle: OpenedBundle, format: Format) -> None:
    settings = bundle.config.settings
    keys = (name for name, setting in DECLARED.items() if format not in setting.exported_to)
    values = {key: getattr(settings, key) for key in keys}
    lost = [key for key, value in values.items() if value not in (None, ()) and value is not False]
    requests = msgspec.structs.asdict(settings.requests)
    if format == "image":  # which stores those that have no host path
        requests["volumes"] = [each for each in requests["volumes"] if ":" in each]
    lost += [key for key, value in requests.items() if value]
    if lost:
        report.note(f"the export format cannot store these settings: {', '.join(lost)}")
    if MEMORY in bundle.config.parts:
        report.note("the saved memory is left out; the export has only the checkpoint's disks")
    if settings.init:
        report.note(
            "the bundle has init steps that have not run, and the export will not run them; "
            "build it without --no-init to include their results"
        )
