"""spec/transport.md: a bundle file or a layout folder, and the way from a tag to a manifest."""

import tarfile
from pathlib import Path

from .rules import RefusedError, annotation, bytes_of, digest_of, parse, require, within

NAME = "org.opencontainers.image.ref.name"
INDEXES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class Store:
    def __init__(self, path):
        path = Path(path)
        if path.is_dir():
            files = (each for each in path.rglob("*") if each.is_file())
            self.members = {each.relative_to(path).as_posix(): each.read_bytes() for each in files}
        else:
            self.members = _members(path)
        self.member("oci-layout")
        self.entries = parse(self.member("index.json"))["manifests"]

    def member(self, name):
        require(name in self.members, f"{name} is missing")
        return self.members[name]

    def unchecked(self, descriptor):
        return self.member("blobs/sha256/" + bytes_of(descriptor["digest"]).hex())

    def blob(self, descriptor):
        data = self.unchecked(descriptor)
        require(len(data) == descriptor["size"], "a blob's size is wrong")
        require(digest_of(data) == descriptor["digest"], "a blob's digest is wrong")
        return data

    def named(self, tag):
        return [entry for entry in self.entries if annotation(entry, NAME) == tag]

    def document(self, descriptor):
        data = self.blob(descriptor)
        within(len(data), "Bytes in one manifest")
        return data

    def _top(self, tag):
        if tag or self.named("latest"):
            return self.named(tag or "latest")
        if self.named(None) == self.entries:
            return self.entries
        names = {annotation(entry, NAME) for entry in self.entries} - {None}
        groups = [self.named(name) for name in sorted(names) if not name.startswith("sha256-")]
        digests = {entry["digest"] for group in groups for entry in group}
        require(len(groups) == 1 or len(digests) == 1, "which entry is meant?")
        return groups[0]

    def _offers(self, entries, above):
        within(len(above), "Indexes above")
        for entry in entries:
            if entry["mediaType"] in INDEXES:
                index = self.document(entry)
                yield from self._offers(parse(index)["manifests"], [*above, index])
            elif entry["mediaType"] in MANIFESTS:
                yield entry, above

    def trail(self, tag, architecture):
        """The indexes on the way and then the manifest, as bytes."""
        offers = list(self._offers(self._top(tag), []))
        if architecture:
            wanted = [each for each in offers if _platform(each[0]) == ("linux", architecture)]
            offers = wanted or [each for each in offers if not _platform(each[0])]
        require(offers, "no such tag or platform")
        entry, above = offers[0]
        return [*above, self.document(entry)]


def _platform(entry):
    platform = entry.get("platform")
    return platform and (platform["os"], platform["architecture"])


def _members(path):
    try:
        with tarfile.open(path, "r:") as tar:
            return {
                each.name.removeprefix("./"): tar.extractfile(each).read()
                for each in tar
                if each.isreg() and not each.issparse()
            }
    except tarfile.TarError as error:
        raise RefusedError(f"not a tar: {error}") from None
