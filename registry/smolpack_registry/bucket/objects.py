"""Read and write the objects under one prefix of a bucket, and explain S3's errors."""

import base64
import hashlib
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import boto3
import urllib3.exceptions
from botocore import exceptions as aws
from botocore.config import Config

from smolpack_registry.client.logs import muted_libraries, quotable
from smolpack_registry.client.retries import CutError, parse_date, retrying
from smolpack_registry.errors import (
    CorruptError,
    MissingError,
    RefusedError,
    StoreError,
    UnreachableError,
)
from smolpack_registry.store import BLOCK

CONNECTIONS = 16
MAX_OBJECTS = 2_000_000  # in one listing, which is held in memory

# S3 takes at most 10,000 parts, each of 5 MiB to 5 GiB except for the last.
_PART, _MAX_PARTS = 8 << 20, 10_000
_LOG_IN = "Check your AWS credentials, for example with `aws sts get-caller-identity`."
_HINTS = {
    "AccessDenied": "It needs s3:ListBucket and s3:GetObject, and to write, s3:PutObject, "
    "s3:DeleteObject and s3:AbortMultipartUpload.",
    "InvalidAccessKeyId": _LOG_IN,
    "SignatureDoesNotMatch": _LOG_IN,
    "ExpiredToken": _LOG_IN,
    "RequestTimeTooSkewed": "Correct this host's clock.",
    "PermanentRedirect": "Set AWS_REGION to the bucket's region.",
    "AuthorizationHeaderMalformed": "Set AWS_REGION to the bucket's region.",
    "InvalidObjectState": "Restore the object from its archival storage class.",
}
_BROKEN = (aws.HTTPClientError, aws.IncompleteReadError, urllib3.exceptions.HTTPError)
_creating = threading.Lock()


class Listed(NamedTuple):
    key: str  # without the folder that was listed
    etag: str
    size: int
    age: float  # in seconds, by the server's clock


class Objects:
    """Any thread may call this. boto3 retries what S3 documents as transient."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self.name = f"s3://{bucket}/{prefix}".removesuffix("/")
        self._bucket, self._prefix = bucket, prefix and f"{prefix}/"
        config = Config(
            connect_timeout=10,
            read_timeout=60,
            retries={"mode": "standard"},
            max_pool_connections=CONNECTIONS,
            # Many services lack the newer checksums. Writes have an MD5, and readers check hashes.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        region = os.environ.get("AWS_REGION")  # other AWS tools read this, but boto3 does not
        with _creating, self._explained("open"):
            self._client = boto3.Session().client("s3", region, config=config)

    def size_of(self, key: str) -> int | None:
        with suppress(MissingError):
            return int(self._call("head_object", "read", key)["ContentLength"])
        return None

    def get(self, key: str, limit: int) -> tuple[bytes, str]:
        """Return a small object, and its ETag."""

        def attempt() -> tuple[bytes, str]:
            answer = self._call("get_object", "read", key)
            with closing(answer["Body"]) as body, suppress(*_BROKEN):
                if answer.get("ContentLength", limit + 1) > limit:
                    raise CorruptError(f"{key} in {self.name} is larger than {limit} bytes")
                return body.read(), answer.get("ETag", "")
            raise CutError(f"the connection to {self.name} broke")

        return retrying(attempt)

    def read(self, key: str, start: int, end: int, size: int) -> Iterator[bytes]:
        """Make one attempt to read a range of an object, which must have `size` bytes."""
        answer = self._call("get_object", "read", key, Range=f"bytes={start}-{end - 1}")
        with closing(answer["Body"]) as body:
            whole = f"bytes 0-{answer.get('ContentLength', 0) - 1}/{answer.get('ContentLength')}"
            if answer.get("ContentRange", whole) != f"bytes {start}-{end - 1}/{size}":
                raise CorruptError(f"{key[:25]} in {self.name} does not have {size} bytes")
            with suppress(*_BROKEN):
                while start < end and (block := body.read(min(BLOCK, end - start))):
                    start += len(block)
                    yield block
        if start < end:
            raise CutError(f"the connection to {self.name} broke")

    def put(self, key: str, data: bytes) -> None:
        self._call("put_object", "write to", key, **_with_checksum(data))

    def upload(self, key: str, size: int, blocks: Iterable[bytes]) -> None:
        """Store an object of any size. It does not appear if `blocks` raises, even at its end."""
        parts = _regrouped(blocks, max(_PART, -(-size // _MAX_PARTS)))
        if size <= _PART:
            return self.put(key, b"".join(parts))
        upload = {"UploadId": self._call("create_multipart_upload", "write to", key)["UploadId"]}
        try:
            sent = []
            for number, part in enumerate(parts, 1):
                fields = {**upload, "PartNumber": number, **_with_checksum(part)}
                etag = self._call("upload_part", "write to", key, **fields)["ETag"]
                sent.append({"PartNumber": number, "ETag": etag})
            parts_sent = {"MultipartUpload": {"Parts": sent}}
            self._call("complete_multipart_upload", "write to", key, **upload, **parts_sent)
        except BaseException:
            with suppress(StoreError):  # its parts would be billed for ever
                self._call("abort_multipart_upload", "write to", key, **upload)
            raise
        return None

    def delete(self, key: str) -> None:
        # Deleting in batches needs a kind of checksum that some services lack.
        with suppress(MissingError):
            self._call("delete_object", "delete from", key)

    def listing(self, folder: str, pattern: str) -> Iterator[Listed]:
        """List the objects in a folder whose names match. A page may be short, or even empty."""
        start, tokens, count = self._prefix + folder, set[str](), 0
        more: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", "list", None, Prefix=start, **more)
            date = page["ResponseMetadata"]["HTTPHeaders"].get("date", "")
            now, found = parse_date(date) or datetime.now(UTC), page.get("Contents", ())
            for each in found:
                if re.fullmatch(pattern, key := each["Key"].removeprefix(start)):
                    age = (now - each["LastModified"]).total_seconds()
                    yield Listed(key, each.get("ETag", ""), each["Size"], age)
            if not page.get("IsTruncated"):
                return
            token, count = page.get("NextContinuationToken"), count + max(len(found), 100)
            if not token or token in tokens or count > MAX_OBJECTS:
                raise RefusedError(f"a listing of {self.name} loops or is too long")
            tokens.add(token)
            more = {"ContinuationToken": token}

    def _call(self, operation: str, action: str, key: str | None, **fields: object) -> Any:
        place = {} if key is None else {"Key": self._prefix + key}
        with self._explained(action, key):
            return getattr(self._client, operation)(Bucket=self._bucket, **place, **fields)

    @contextmanager
    def _explained(self, action: str, key: str | None = None) -> Iterator[None]:
        failed = f"cannot {action} {self.name}"
        try:
            with muted_libraries():
                yield
        except aws.ClientError as error:
            raise self._refusal(failed, key, error.response) from None
        except (aws.ConnectionError, *_BROKEN) as error:
            hint = "Check AWS_ENDPOINT_URL and the network, then try again."
            raise UnreachableError(f"{failed}: {quotable(str(error))}", hint) from None
        except aws.NoCredentialsError:
            hint = "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            raise RefusedError(f"{failed}: no AWS credentials were found", hint) from None
        except (aws.BotoCoreError, ValueError) as error:  # such as a bad profile or endpoint
            raise RefusedError(f"{failed}: {quotable(str(error))}") from None

    def _refusal(self, failed: str, key: str | None, response: Any) -> StoreError:
        """Report only the error's code, since S3's messages can quote the signed request."""
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = quotable(response.get("Error", {}).get("Code") or str(status))
        if code == "NoSuchBucket":
            return MissingError(f"there is no bucket {self._bucket}", "Create the bucket first.")
        if key and code in ("NoSuchKey", "404"):  # the answer to a HEAD has no body
            return MissingError(f"{self.name} has no {key[:25]}")
        if code == "InvalidRange":
            return CorruptError(f"{(key or '')[:25]} in {self.name} is truncated")
        if status >= 500 or status == 429 or code == "RequestTimeout":
            return UnreachableError(f"{failed}: the server answered {code}", "Try again later.")
        hint = _HINTS.get("AccessDenied" if code == "403" else code)
        return RefusedError(f"{failed}: the server answered {code}", hint)


def _with_checksum(data: bytes) -> dict[str, object]:
    checksum = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(checksum).decode()}


def _regrouped(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield parts of exactly `size` bytes, as some services require, and then the rest."""
    held = bytearray()
    for block in itertools.chain(blocks, [None]):
        held += block or b""
        while len(held) >= size or (block is None and held):
            yield bytes(held[:size])
            del held[:size]
