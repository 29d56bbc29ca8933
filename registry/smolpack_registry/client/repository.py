"""Read and write one repository in a registry, following the OCI distribution spec."""

import re
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from smolpack_registry import oci
from smolpack_registry.client.answers import Answer
from smolpack_registry.client.deletion import Deleter
from smolpack_registry.client.download import Downloader
from smolpack_registry.client.manifest_cache import ManifestCache
from smolpack_registry.client.retries import ThrottledError, TransientError, retrying
from smolpack_registry.client.transport import Transport
from smolpack_registry.client.upload import Uploader
from smolpack_registry.errors import (
    CorruptError,
    MediaTypeRefusedError,
    MissingError,
    RefusedError,
)
from smolpack_registry.reference import DEFAULT_TAG, Reference, is_tag
from smolpack_registry.referrer_lists import as_referrer, read_referrers, with_referrer
from smolpack_registry.store import BlobContent

_MAX_LISTING = 32 << 20  # for all pages together; about a million tags
_MAX_PAGES = 10_000
_TAG_DIGITS = 16
_ACCEPT_MANIFESTS = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
# A rejected media type has no error code. The last pattern matches a JSON schema error.
_ABOUT_TYPES = r"(?i)(media|artifact|config)[ _-]?type|application/\S+ is not one of"


class _Tags(msgspec.Struct):
    tags: list[str] | None = None


class Repository:
    parallel_writes = 4

    def __init__(
        self,
        reference: Reference,
        *,
        push: bool = False,
        plain_http: bool = False,
        cache: Path | None = None,
    ) -> None:
        """Open a repository. `cache` is a folder for copies of its manifests."""
        self.name = f"{reference.host}/{reference.repository}"
        # Ask for push access up front, since Quay rejects a push that began with a pull token.
        # Ask for any other action only when a challenge names it, since Quay rejects `delete`.
        read, write = (f"repository:{reference.repository}:{to}" for to in ("pull", "pull,push"))
        self._http = Transport(
            reference.host,
            f"{reference.repository}/",
            (write if push else read,),
            plain_http=plain_http,
        )
        self._cache = ManifestCache(cache, self.name)
        self._is_new = self._cache.is_empty and not push
        self._asked_for: set[str] = set()
        self._deleter = Deleter(self, self._http, (write,))
        self._downloader = Downloader(self._http, self.name)
        self._uploader = Uploader(self._http, self.name)
        self._referrers_lock = threading.Lock()

    def get_manifest(self, reference: str | None) -> bytes:
        target = reference or DEFAULT_TAG
        return retrying(lambda: self._cached_manifest(target) or self._download_manifest(target))

    def read_blob(
        self, blob: oci.Descriptor, start: int = 0, end: int | None = None
    ) -> Iterator[bytes]:
        return self._downloader.read(blob, start, blob.size if end is None else end)

    def tags(self) -> list[str]:
        first, data = retrying(partial(self._page, "tags/list", "application/json"))
        if first.status == 404:
            return []
        pages = self._pages(first, data, "application/json")
        listed = (oci.decode(page, _Tags, "the list of tags").tags or () for page in pages)
        return list(dict.fromkeys(tag for tags in listed for tag in tags if is_tag(tag)))

    def exists(self) -> bool:
        """Return whether the repository exists. `tags` cannot tell empty from missing."""
        return self._http.call("GET", "tags/list?n=1").status != 404

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        first, data = retrying(partial(self._page, f"referrers/{digest}", oci.INDEX))
        # A registry without the API should return 404, but may return any error or a web page.
        if first.status != 200 or "json" not in first.headers.get("Content-Type", ""):
            return read_referrers(self._referrers_index(digest))
        pages = self._pages(first, data, oci.INDEX)
        return list({each.digest: each for page in pages for each in read_referrers(page)}.values())

    def mount_blob(self, blob: oci.Descriptor, repository: str) -> bool:
        """Try to link a blob from another repository without uploading, and return success."""
        return self._uploader.mount(blob, repository)

    def as_source(self) -> "Repository":
        return self

    def seems_to_have_blob(self, blob: oci.Descriptor) -> bool:
        return self.has_blob(blob)

    def has_blob(self, blob: oci.Descriptor) -> bool:
        return self._uploader.exists(blob)

    def put_blob(self, blob: oci.Descriptor, content: BlobContent) -> None:
        self._uploader.put(blob, content)

    def put_manifest(self, manifest: oci.Descriptor, data: bytes, tag: str | None) -> None:
        """Store a manifest. Raise MissingError if the registry is missing one of its blobs."""
        answer = retrying(partial(self._put_manifest_once, manifest, data, tag))
        self._cache.put(manifest.digest, data)
        subject = oci.subject_of(data)
        if subject and "OCI-Subject" not in answer.headers:
            referrer = as_referrer(manifest, oci.decode_manifest(data))
            with self._referrers_lock:
                retrying(partial(self._tag_referrer, subject, referrer))
            if tag is None:
                # Distribution 2's garbage collector can be set to delete untagged manifests.
                own_tag = f"{oci.referrers_tag(subject)}.{manifest.digest[-_TAG_DIGITS:]}"
                with suppress(RefusedError):
                    retrying(partial(self._put_manifest_once, manifest, data, own_tag))

    def delete_manifests(self, manifests: Mapping[str, Collection[str]]) -> None:
        for digest, tags in manifests.items():
            self._deleter.delete(digest, tags)

    def _cached_manifest(self, target: str) -> bytes | None:
        """Return the cached manifest if a HEAD shows that the registry has that very one."""
        by_digest = ":" in target
        pinned = self._cache.get(target) if by_digest else None
        # In a repository that is new to the cache, a HEAD would only cost a round trip. But
        # cosign's older tag is usually missing, which a HEAD shows as quickly, outside any quota.
        is_unknown = self._is_new and target not in self._asked_for and not target.endswith(".sig")
        self._asked_for.add(target)
        if not self._cache.is_on or ((by_digest or is_unknown) and not pinned):
            return None
        try:
            answer = self._http.request("HEAD", f"manifests/{target}", _ACCEPT_MANIFESTS)
        except ThrottledError as error:
            if error.retry_after:
                raise
            return None  # only a GET has a body that says whether this is a quota
        answer.finish()
        if answer.status == 404:
            raise self._missing(target)
        if answer.status != 200:
            return None
        return pinned or self._cache.get(answer.headers.get("Docker-Content-Digest", ""))

    def _download_manifest(self, target: str) -> bytes:
        answer = self._http.request("GET", f"manifests/{target}", _ACCEPT_MANIFESTS)
        if answer.status == 404:
            raise self._missing(target)
        self._http.expect(answer, f"read {self.name}", 200)
        data = answer.read(oci.MAX_MANIFEST)
        if len(data) > oci.MAX_MANIFEST:
            raise CorruptError(f"the manifest is larger than {oci.MAX_MANIFEST} bytes")
        digest = oci.digest_of(data, oci.algorithm_of(target))
        if ":" in target and digest != target:
            raise CorruptError(f"manifest {target[:19]} does not match its digest")
        self._cache.put(digest, data)
        return data

    def _missing(self, target: str) -> MissingError:
        return MissingError(f"{self.name}{'@' if ':' in target else ':'}{target} does not exist")

    def _put_manifest_once(self, manifest: oci.Descriptor, data: bytes, tag: str | None) -> Answer:
        headers = {"Content-Type": manifest.media_type}
        answer = self._http.request("PUT", f"manifests/{tag or manifest.digest}", headers, data)
        answer.finish()
        if answer.status in (200, 201):
            return answer
        said = answer.explanation()
        if answer.codes() & {"MANIFEST_BLOB_UNKNOWN", "BLOB_UNKNOWN"}:
            raise MissingError(f"{self.name} is missing a blob that the manifest lists: {said}")
        if answer.status == 415 or (answer.status != 401 and re.search(_ABOUT_TYPES, said)):
            raise MediaTypeRefusedError(
                f"{self._http.host} does not accept the manifest's media types: {said}",
                "Ask its administrator to allow OCI artifacts, or use another registry.",
            )
        raise self._http.refusal(answer, f"store a manifest in {self.name}")

    def _referrers_index(self, digest: str) -> bytes:
        try:
            return self.get_manifest(oci.referrers_tag(digest))
        except MissingError:
            return oci.encode(oci.Index(2, ()))

    def _tag_referrer(self, subject: str, referrer: oci.Descriptor) -> None:
        """Add a referrer to the fallback tag, and read it back to detect a concurrent writer."""

        def is_in(index: bytes) -> bool:
            return any(each.digest == referrer.digest for each in read_referrers(index))

        tag = oci.referrers_tag(subject)
        if is_in(index := self._referrers_index(subject)):
            return
        index = with_referrer(index, referrer, f"{self.name}:{tag}")
        self._put_manifest_once(oci.describe(oci.INDEX, index), index, tag)
        if not is_in(self._referrers_index(subject)):
            raise TransientError(f"{self.name} did not keep the list of referrers")

    def _page(self, url: str, accept: str) -> tuple[Answer, bytes]:
        answer = self._http.request("GET", url, {"Accept": accept})
        return answer, answer.read(_MAX_LISTING) if answer.status < 300 else b""

    def _pages(self, answer: Answer, data: bytes, accept: str) -> Iterator[bytes]:
        """Yield every page of a listing, starting with the one already fetched."""
        seen, size = {answer.url}, 0
        while True:
            self._http.expect(answer, f"list {self.name}", 200)
            size += len(data)
            url = answer.next_page()
            if url in seen or size > _MAX_LISTING or len(seen) > _MAX_PAGES:
                raise RefusedError(f"a listing of {self.name} loops or is too long")
            yield data
            if url is None:
                return
            seen.add(url)
            answer, data = retrying(partial(self._page, url, accept))
