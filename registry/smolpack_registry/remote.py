"""A repository in a registry, by the distribution spec."""

from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import urljoin

import requests

from smolpack_registry import oci
from smolpack_registry.errors import CorruptError, MissingError, RefusedError
from smolpack_registry.reference import DEFAULT_TAG, Reference
from smolpack_registry.store import BlobContent
from smolpack_registry.transport import SizedBody, TransientError, Transport, pause_or_raise

Outcome = TypeVar("Outcome")


class Repository:
    parallel_writes = 4

    def __init__(
        self, reference: Reference, *, push: bool = False, plain_http: bool = False
    ) -> None:
        self.name = f"{reference.host}/{reference.repository}"
        self._http = Transport(reference, push=push, plain_http=plain_http)

    def get_manifest(self, reference: str | None) -> bytes:
        target = reference or DEFAULT_TAG
        by_digest = ":" in target

        def attempt() -> bytes:
            accept = {"Accept": ", ".join(oci.MANIFEST_TYPES)}
            response = self._http.request("GET", f"manifests/{target}", accept)
            if response.status_code == 404:
                response.close()
                raise MissingError(f"{self.name}{'@' if by_digest else ':'}{target} does not exist")
            self._expect(response, f"read {self.name}", 200)
            return self._http.read(response, oci.MAX_MANIFEST)

        data = _retrying(attempt)
        if len(data) > oci.MAX_MANIFEST:
            raise CorruptError(f"the manifest is larger than {oci.MAX_MANIFEST} bytes")
        if by_digest and oci.digest_of(data) != target:
            raise CorruptError(f"manifest {target[:19]} does not match its digest")
        return data

    def read_blob(
        self, blob: oci.Descriptor, start: int = 0, end: int | None = None
    ) -> Iterator[bytes]:
        end = blob.size if end is None else end
        failures = 0
        while start < end:
            try:
                for block in self._read_once(blob, start, end):
                    start += len(block)
                    failures = 0
                    yield block
            except TransientError as error:
                failures += 1
                pause_or_raise(error, failures)

    def tags(self) -> list[str]:
        response = _retrying(lambda: self._http.request("GET", "tags/list"))
        self._expect(response, f"list {self.name}", 200, 404)
        data = self._http.read(response, oci.MAX_MANIFEST)
        return [] if response.status_code == 404 else oci.parse_json(data, "the tags")["tags"] or []

    def referrers(self, digest: str) -> list[oci.Descriptor]:
        try:
            data = self.get_manifest(oci.referrers_tag(digest))
        except MissingError:
            return []
        return list(oci.decode(data, oci.Index, "the referrers").manifests)

    def mount_blob(self, blob: oci.Descriptor, repository: str) -> bool:
        """Whether the registry linked it from another of its repositories, with no upload."""
        url = f"blobs/uploads/?mount={blob.digest}&from={repository}"
        response = _retrying(lambda: self._http.request("POST", url))
        self._http.read(response)
        return response.status_code == 201

    def has_blob(self, blob: oci.Descriptor) -> bool:
        response = _retrying(lambda: self._http.request("HEAD", f"blobs/{blob.digest}"))
        self._finish(response, f"push to {self.name}", 200, 404)
        return response.status_code == 200

    def put_blob(self, blob: oci.Descriptor, content: BlobContent) -> None:
        action = f"push to {self.name}"

        def attempt() -> None:
            opened = self._http.request("POST", "blobs/uploads/")
            self._finish(opened, action, 202)
            if "Location" not in opened.headers:
                raise RefusedError(f"{self._http.host} did not say where to upload")
            url = urljoin(opened.url, opened.headers["Location"])
            url += f"{'&' if '?' in url else '?'}digest={blob.digest}"
            headers = {"Content-Type": "application/octet-stream"}
            body = SizedBody(blob.size, content) if blob.size else b""
            self._finish(self._http.request("PUT", url, headers, body), action, 201)

        _retrying(attempt)

    def put_manifest(self, manifest: oci.Descriptor, data: bytes, tag: str | None) -> None:
        url = f"manifests/{tag or manifest.digest}"
        headers = {"Content-Type": manifest.media_type}
        response = _retrying(lambda: self._http.request("PUT", url, headers, data))
        self._finish(response, f"store a manifest in {self.name}", 201)
        subject = oci.subject_of(data)
        if subject and "OCI-Subject" not in response.headers:
            others = [each for each in self.referrers(subject) if each.digest != manifest.digest]
            index = oci.encode(oci.Index(2, (*others, manifest), oci.INDEX))
            self.put_manifest(oci.describe(oci.INDEX, index), index, oci.referrers_tag(subject))

    def _read_once(self, blob: oci.Descriptor, start: int, end: int) -> Iterator[bytes]:
        whole = (start, end) == (0, blob.size)
        headers = {} if whole else {"Range": f"bytes={start}-{end - 1}"}
        with self._http.request("GET", f"blobs/{blob.digest}", headers) as response:
            if response.status_code == 404:
                raise MissingError(f"{self.name} lacks blob {blob.digest[:19]}")
            if response.status_code == 416:
                raise CorruptError(f"blob {blob.digest[:19]} is cut short")
            self._expect(response, f"read {self.name}", 200, 206)
            position = 0  # a registry may ignore the range, and send it all
            if response.status_code == 206:
                if not response.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise CorruptError(f"{self._http.host} sent another range than was asked for")
                position = start
            for block in self._http.blocks(response):
                if wanted := block[max(start - position, 0) : max(end - position, 0)]:
                    yield wanted
                position += len(block)
                if position > end:
                    return
        if position < end:
            raise CorruptError(f"blob {blob.digest[:19]} is cut short")

    def _expect(self, response: requests.Response, action: str, *statuses: int) -> None:
        if response.status_code not in statuses:
            raise self._http.refusal(response, action)

    def _finish(self, response: requests.Response, action: str, *statuses: int) -> None:
        """Reads the answer to its end, so that the connection can be used again."""
        self._expect(response, action, *statuses)
        self._http.read(response)


def _retrying(attempt: Callable[[], Outcome]) -> Outcome:
    failures = 0
    while True:
        try:
            return attempt()
        except TransientError as error:
            failures += 1
            pause_or_raise(error, failures)
