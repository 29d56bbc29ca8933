"""A prefix of an S3 bucket as a store."""

import re
from typing import Self

from smolpack.errors import UnsupportedError, UsageError
from smolpack.limits import MAX_BUCKET_PREFIX
from smolpack.stores.base import Address, Store
from smolpack_registry import oci
from smolpack_registry.reference import TAG

_ADDRESS = (
    r"s3://(?P<bucket>[a-z0-9][a-z0-9._-]{1,61}[a-z0-9])(?P<prefix>(?:/[^/:@]+)*)/?"
    rf"(?::(?P<tag>{TAG}))?(?:@(?P<digest>.+))?"
)
# A repository below one of these would be taken for part of the repository above it.
_RESERVED = ("blobs", "tags", "referrers", "pushes", "sweeps")


class BucketAddress(Address):
    """An address of the form `s3://BUCKET[/PREFIX][:TAG][@DIGEST]`."""

    prefix = "s3://"

    def __init__(self, bucket: str, folder: str, tag: str | None, digest: str | None) -> None:
        super().__init__(f"{self.prefix}{bucket}/{folder}".removesuffix("/"), tag, digest)
        self._bucket, self._folder = bucket, folder

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(_ADDRESS, text) if text.isprintable() else None
        if not match or (match["digest"] and not oci.is_digest(match["digest"])):
            raise UsageError(
                f"{text!r} is not s3://BUCKET/PREFIX or s3://BUCKET/PREFIX:TAG",
                "For a service other than AWS, put its URL in AWS_ENDPOINT_URL.",
            )
        folder = match["prefix"].removeprefix("/")
        if len(folder.encode()) > MAX_BUCKET_PREFIX:
            raise UsageError(f"the prefix is too long: the limit is {MAX_BUCKET_PREFIX} bytes")
        for name in sorted({".", "..", *_RESERVED}.intersection(folder.split("/"))):
            raise UsageError(f"a bucket's prefix cannot have a folder called {name!r}")
        return cls(match["bucket"], folder, match["tag"], match["digest"])

    def open(self, *, write: bool, plain_http: bool) -> Store:
        try:
            from smolpack_registry.bucket.repository import BucketRepository
        except ModuleNotFoundError:
            raise UnsupportedError(
                "a bucket needs boto3",
                "In your clone of smolpack, run: pipx install --force '.[s3]'",
            ) from None
        return BucketRepository(self._bucket, self._folder, self.cache)
