"""An OCI layout on this host as a store. A bundle file can only be read and signed."""

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

from smolpack.errors import NotFoundError, UsageError
from smolpack.stores.base import Address, Store
from smolpack.stores.files import is_layout_folder, open_local
from smolpack.support import report
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError, MissingError
from smolpack_registry.folder import LayoutFolder
from smolpack_registry.layout import blob_path, tag_of
from smolpack_registry.reference import DEFAULT_TAG, is_tag
from smolpack_registry.store import Sink, Source


class FolderStore(LayoutFolder):
    def exists(self) -> bool:
        return is_layout_folder(self.root)

    def seems_to_have_blob(self, blob: oci.Descriptor) -> bool:
        return self.file_size(blob_path(blob.digest)) == blob.size

    def mount_blob(self, blob: oci.Descriptor, repository: str) -> bool:
        return False

    def delete_manifests(self, manifests: Mapping[str, Collection[str]]) -> int:
        from smolpack_registry.sweep import remove_entries, sweep  # only `prune` needs it

        def should_delete(entry: oci.Descriptor) -> bool:
            digest = entry.digest
            if digest not in manifests and oci.algorithm_of(digest) != oci.SHA256:
                with suppress(MissingError, CorruptError):  # the caller knows a tag by its SHA-256
                    digest = oci.digest_of(self.get_manifest(digest)) if tag_of(entry) else digest
            # Keep any tag that was added after the caller listed the tags.
            return digest in manifests and tag_of(entry) in (None, *manifests[digest])

        if manifests:
            remove_entries(self, should_delete, (each for each in manifests if not manifests[each]))
        try:
            return sweep(self)
        except CorruptError as error:
            report.note(f"cannot free space in {self.name}: {error}")
            return 0


class LayoutAddress(Address):
    """An address of the form `oci:PATH[:TAG]`."""

    prefix = "oci:"
    is_remote = False
    path: Path

    def __init__(self, name: str, path: Path, tag: str | None = None) -> None:
        super().__init__(name, tag)
        self.path = path

    @classmethod
    def parse(cls, text: str) -> Self:
        rest = text.removeprefix(cls.prefix)
        folder, colon, tag = rest.rpartition(":")
        if not colon or "/" in tag:
            folder, tag = rest, DEFAULT_TAG
        if not folder or not is_tag(tag):
            raise UsageError(f"{text!r} is not oci:DIR or oci:DIR:TAG")
        path = Path(os.path.expanduser(folder))
        return cls(cls.prefix + folder, path, None if folder == rest else tag)

    @classmethod
    def of_path(cls, path: Path) -> Self:
        folder = os.path.abspath(path)
        # A trailing slash stops any part of the path from being parsed as a tag.
        return cls(cls.prefix + folder + "/" * (":" in folder), path)

    @classmethod
    def anchored(cls, text: str, folder: Path) -> str:
        return cls.prefix + os.path.join(folder, text.removeprefix(cls.prefix))

    def open(self, *, write: bool, plain_http: bool) -> Store:
        if write:
            LayoutFolder.create(self.path)
        elif not is_layout_folder(self.path):
            raise NotFoundError(f"{self.path} is not an OCI layout folder")
        return FolderStore(self.path)

    def read(self, *, plain_http: bool) -> Source:
        return open_local(self.path)

    def open_to_sign(self, manifest: str, *, plain_http: bool) -> AbstractContextManager[Sink]:
        if is_layout_folder(self.path):
            return super().open_to_sign(manifest, plain_http=plain_http)
        from smolpack.stores.file_signing import amend_file  # tarfile is slow to import

        return amend_file(self.path, manifest)

    def at(self, *, tag: str | None = None, digest: str | None = None) -> Self:
        """Return the address of another tag or digest, with an absolute path."""
        other = super().at(tag=tag, digest=digest)
        other.path = self.path.absolute()
        return other

    @property
    def identity(self) -> str:
        return str(self.path.resolve())

    def __str__(self) -> str:
        path = self.path.absolute()
        return f"{self.prefix}{path}:{self.tag}" if self.tag else str(path)
