"""Where repositories lie: `team/agent` is the OCI layout ROOT/team/agent.

The layouts are the only state, so other tools may read and write them while the server runs.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from smolpack_registry import oci
from smolpack_registry.durable import publish, sync_path
from smolpack_registry.errors import CorruptError, MissingError, StoreError
from smolpack_registry.folder import IndexEdit, LayoutFolder
from smolpack_registry.layout import INDEX_FILE, MARKER_FILE, blob_path, tag_of, tagged
from smolpack_registry.reference import MAX_NAME, is_repository, is_tag
from smolpack_registry.server.manifests import Outline, outline
from smolpack_registry.server.refusal import RefusalError

# What a root that is itself a layout is served as.
ROOT_REPOSITORY = "default"

# A component that a layout uses itself is stored with a leading underscore, which no name has.
# oras keeps its unfinished blobs in `ingest`.
_RESERVED = ("blobs", "ingest", INDEX_FILE, MARKER_FILE)
_CACHED_SUBJECTS = 30_000  # as many manifests as an index.json has room for


def _folder_name(component: str) -> str:
    return f"_{component}" if component in _RESERVED else component


def _is_layout(folder: Path) -> bool:
    return os.path.isfile(folder / MARKER_FILE) and os.path.isfile(folder / INDEX_FILE)


class Storage:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def repository(self, name: str) -> "StoredRepository":
        """It need not exist yet."""
        if len(name) > MAX_NAME or not is_repository(name):
            rule = f"up to {MAX_NAME} lower-case letters and digits, joined by . _ - or /"
            raise RefusalError(400, "NAME_INVALID", f"a repository's name has {rule}")
        if name == ROOT_REPOSITORY and _is_layout(self.root):
            return StoredRepository(name, self.root, self.root)
        folder = self.root.joinpath(*map(_folder_name, name.split("/")))
        return StoredRepository(name, folder, self.root)

    def names(self) -> list[str]:
        found = {ROOT_REPOSITORY} if _is_layout(self.root) else set()
        for folder, inner, _ in os.walk(self.root):
            inner[:] = [
                each
                for each in inner
                if is_repository(name := each.removeprefix("_")) and _folder_name(name) == each
            ]
            parts = Path(folder).relative_to(self.root).parts
            if parts and _is_layout(Path(folder)):
                found.add("/".join(part.removeprefix("_") for part in parts))
        return sorted(found)


class StoredRepository:
    """A manifest counts as stored if index.json leads to it.

    That its bytes are there is not enough: a signature carries a manifest as a plain blob, and a
    client that took it for stored would never send its layers.
    """

    def __init__(self, name: str, folder: Path, root: Path) -> None:
        self.name = name
        self._root = root
        self._folder = self._confined(folder)
        self._layout = LayoutFolder(folder)
        self._layout.name = name  # errors reach clients, who have no business with our paths

    def blob_file(self, digest: str) -> Path:
        return self._confined(self._folder / blob_path(digest))

    def blob_size(self, digest: str) -> int | None:
        self.blob_file(digest)  # refuses a link that leads out
        return self._layout.file_size(blob_path(digest))

    def adopt_blob(self, digest: str, file: Path) -> None:
        """Takes over a file that has been checked against the digest."""
        self._create()
        publish(file, self.blob_file(digest))

    def mount_blob(self, digest: str, source: "StoredRepository") -> bool:
        """Shares the file by a hard link. False if it has to be uploaded after all."""
        if source.blob_size(digest) is None:
            return False
        self._create()
        file = self.blob_file(digest)
        try:
            os.link(source.blob_file(digest), file)
        except OSError:
            return file.is_file()
        with suppress(PermissionError):
            os.utime(file)  # a sweep takes an old blob that no manifest lists yet
        sync_path(file.parent)
        return True

    def tags(self) -> list[str]:
        if not _is_layout(self._folder):
            raise RefusalError(404, "NAME_UNKNOWN", f"there is no repository {self.name}")
        return sorted(filter(is_tag, self._layout.tags()), key=tag_order)

    def get_manifest(self, reference: str) -> bytes:
        if is_tag(reference):
            known = any(tag_of(entry) == reference for entry in self._listed())
        else:
            known = any(each.digest == reference for each in self._manifests())
        if not known:
            raise RefusalError(404, "MANIFEST_UNKNOWN", f"{self.name} has no {reference}")
        try:
            return self._layout.get_manifest(reference)
        except MissingError as error:
            raise RefusalError(404, "MANIFEST_UNKNOWN", str(error)) from None

    def put_manifest(self, manifest: Outline, data: bytes, tag: str | None) -> None:
        self._check_references(manifest)
        self._create()
        own = manifest.descriptor
        self._layout.put_blob(own, lambda: [data])
        with self._layout.editing_index() as index:
            self._check_references(manifest)  # again, in case of a sweep meanwhile
            if tag:
                dropped = index.drop(lambda entry: tag_of(entry) == tag)
                index.drop(lambda entry: entry.digest == own.digest and not tag_of(entry))
                _keep_listed(index, (each for each in dropped if each.digest != own.digest))
                index.add(tagged(_bare(own), tag))
            else:
                _keep_listed(index, [own])

    def delete_manifest(self, reference: str) -> None:
        """A tag goes alone, and a digest with all its tags. No blob is removed."""
        self.get_manifest(reference)
        with self._layout.editing_index() as index:
            if is_tag(reference):
                _keep_listed(index, index.drop(lambda entry: tag_of(entry) == reference))
            else:
                index.drop(lambda entry: entry.digest == reference)

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        found = []
        for each in self._manifests():
            try:
                if _subject(self._folder, each.digest) == digest:
                    found.append(outline(self._layout.get_manifest(each.digest)).descriptor)
            except StoreError:
                continue  # one lost manifest must not hide the signatures of all the others
        return found

    def _check_references(self, manifest: Outline) -> None:
        stored = {each.digest for each in self._manifests()} if manifest.children else set()
        for each in (*manifest.blobs, *manifest.children):
            size = self.blob_size(each.digest)
            if size is None or (manifest.children and each.digest not in stored):
                raise RefusalError(400, "MANIFEST_BLOB_UNKNOWN", f"{self.name} lacks {each.digest}")
            if size != each.size:
                problem = f"{each.digest} has {size} bytes, not {each.size}"
                raise RefusalError(400, "MANIFEST_INVALID", problem)

    def _listed(self) -> list[oci.Descriptor]:
        return self._layout.listed() if _is_layout(self._folder) else []

    def _manifests(self) -> Iterator[oci.Descriptor]:
        """Those that index.json lists, and then those that they list, each once."""
        seen = set()
        for each in (queue := self._listed()):
            if each.digest not in seen:
                seen.add(each.digest)
                yield each
                if each.media_type in oci.INDEX_TYPES:
                    try:
                        queue.extend(outline(self._layout.get_manifest(each.digest)).children)
                    except (MissingError, CorruptError):
                        continue  # whoever asks for that index is told

    def _create(self) -> None:
        self._confined(self._folder / "blobs" / "sha256")
        try:
            LayoutFolder.create(self._folder, among_folders=True)
        except (StoreError, FileExistsError, NotADirectoryError):
            problem = f"other files lie where the repository {self.name} would"
            raise RefusalError(403, "DENIED", problem) from None

    def _confined(self, path: Path) -> Path:
        """No name leads out of the root, but a link in a layout unpacked there could."""
        if not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise RefusalError(403, "DENIED", f"a link in {self.name} leads out of the root")
        return path


def _keep_listed(index: IndexEdit, manifests: Iterable[oci.Descriptor]) -> None:
    """With no tag, if need be, since a digest may be pinned somewhere."""
    listed = {entry.digest for entry in index.entries}
    for manifest in manifests:
        if manifest.digest not in listed:
            index.add(_bare(manifest))


def _bare(manifest: oci.Descriptor) -> oci.Descriptor:
    """Its own annotations stay out of index.json, where one of them could pass for a tag."""
    kind = manifest.artifact_type
    return oci.Descriptor(manifest.media_type, manifest.digest, manifest.size, kind)


def tag_order(tag: str) -> tuple[str, str]:
    """The spec sorts without regard to case."""
    return tag.lower(), tag


@lru_cache(_CACHED_SUBJECTS)
def _subject(folder: Path, digest: str) -> str | None:
    return outline(LayoutFolder(folder).get_manifest(digest)).subject
