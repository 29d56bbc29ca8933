"""`--copy`: lays files of the host over an image."""

import os

from smolpack.errors import BuildError, NotFoundError
from smolpack.fs.folder import scan_copy
from smolpack.fs.layers import add_entries
from smolpack.fs.tree import Node, ensure_folder, resolve, split_path
from smolpack.smolfile.syntax import Copy

_NOT_ON_DISK = (b"tmp", b"run", b"dev", b"proc", b"sys")


def apply_copy(root: Node, copy: Copy) -> None:
    """As Docker's COPY: a folder's contents are merged in, and a file can go into a folder."""
    source, destination = os.fsencode(copy.source), os.fsencode(copy.destination)
    if not os.path.exists(source):
        raise NotFoundError(f"cannot copy {copy.source}: it does not exist")
    path = split_path(destination)
    if path[:1] and path[0] in _NOT_ON_DISK:
        raise BuildError(
            f"cannot copy to {copy.destination}: /{path[0].decode()} is memory in the guest",
            "Copy to /opt, /workspace or another folder.",
        )
    existing = resolve(root, path)
    is_folder = existing.is_folder if existing else path == (b"workspace",)
    if not os.path.isdir(source) and (is_folder or destination.endswith(b"/")):
        destination += b"/" + os.path.basename(source)
    for entry in scan_copy(source, destination):
        if entry.node.is_folder:
            # The image's own folders keep their attributes, and links to folders stay links.
            ensure_folder(root, split_path(entry.name))
        else:
            add_entries(root, [entry])
