"""Answers that Amazon documents for S3 and that SeaweedFS does not give, from a scripted server."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore import endpoint

from helpers.seaweed import settings
from smolpack import UsageError
from smolpack.stores import open_store, parse_address
from smolpack_registry import oci
from smolpack_registry.bucket import objects
from smolpack_registry.client import retries
from smolpack_registry.errors import CorruptError, RefusedError, UnreachableError

BLOB = oci.describe("application/octet-stream", b"0123456789")


@pytest.fixture
def script(monkeypatch):
    """Append answers as (status, body, headers). `script.seen` has each request."""

    class Script(list):
        seen = None

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            size = len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            answers.seen.append((self.command, self.path, self.headers, size))
            status, body, headers = (*(answers.pop(0) if len(answers) > 1 else answers[0]), {})[:3]
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_PUT = do_POST = do_DELETE = answer  # noqa: N815
        protocol_version = "HTTP/1.0"

        def log_message(self, *_):
            pass

    (answers := Script()).seen = []
    monkeypatch.setattr(retries, "sleep", lambda _: None)
    monkeypatch.setattr(endpoint.time, "sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        for name, value in settings(f"http://127.0.0.1:{server.server_port}").items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield answers
        server.shutdown()


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>X-Amz-Signature=private</Message></Error>"


def page(*names, token=None):
    entry = "<Contents><Key>p/tags/{}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
    more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
    return (
        200,
        f"<ListBucketResult>{''.join(map(entry.format, names))}{more * bool(token)}</ListBucketResult>",
    )


def test_a_page_can_be_empty_unsorted_or_slowed_down(script):
    script += [page("b", "a", token="1"), page(token="2"), error(503, "SlowDown"), page("c", "d/e")]
    assert open_store("s3://bucket/p").tags() == ["b", "a", "c"]
    script[:] = [page("a", token="again")]
    with pytest.raises(RefusedError, match="loops"):
        open_store("s3://bucket/p").tags()


@pytest.mark.parametrize(
    ("answer", "kind", "hint"),
    [
        (error(403, "AccessDenied"), RefusedError, "s3:ListBucket"),
        (error(403, "InvalidObjectState"), RefusedError, "storage class"),
        (error(403, "RequestTimeTooSkewed"), RefusedError, "clock"),
        (error(400, "ExpiredToken"), RefusedError, "credentials"),
        (error(500, "InternalError"), UnreachableError, "again"),
        (error(416, "InvalidRange"), CorruptError, None),
        ((200, "0123456789"), CorruptError, None),  # it ignores the range
        ((206, "234", {"Content-Range": "bytes 2-4/11"}), CorruptError, None),
    ],
)
def test_a_failed_read(script, answer, kind, hint):
    script.append(answer)
    with pytest.raises(kind) as raised:
        b"".join(open_store("s3://bucket/p").read_blob(BLOB, 2, 5))
    assert (hint or "") in (raised.value.hint or "")
    assert "private" not in str(raised.value)


def test_a_read_that_is_cut_is_resumed(script):
    cut = {"Content-Range": "bytes 0-9/10", "Content-Length": 10}
    script += [(206, "", cut), (206, "0123456789", cut)]
    assert b"".join(open_store("s3://bucket/p").read_blob(BLOB)) == b"0123456789"


def test_an_upload_obeys_the_limits_on_parts_and_an_error_can_come_with_200(script, monkeypatch):
    monkeypatch.setattr(objects, "_PART", 5)
    monkeypatch.setattr(objects, "_MAX_PARTS", 3)
    started = (
        200,
        "<InitiateMultipartUploadResult><UploadId>u</UploadId></InitiateMultipartUploadResult>",
    )
    script += [started, *[(200, "", {"ETag": "e"})] * 3, error(200, "InternalError")]
    with pytest.raises(UnreachableError):
        objects.Objects("bucket", "p").upload("key", 20, [b"x"] * 20)
    parts = [each for each in script.seen if each[0] == "PUT"]
    assert [(size, "Content-MD5" in headers) for *_, headers, size in parts] == [(7, True)] * 2 + [
        (6, True)
    ]
    assert script.seen[-1][:2] == ("DELETE", "/bucket/p/key?uploadId=u")


@pytest.mark.parametrize(
    "text",
    [
        "s3://",
        "s3://b",
        "s3://UPPER/a",
        "s3://abc//a",
        "s3://abc/../a",
        "s3://abc/a/tags",
        "s3://key:secret@abc/a",
        "s3://abc/a:bad/tag",
        "s3://abc/a@sha256:1",
        "s3://abc/\n",
        "s3://abc/\udcff",
    ],
    ids=ascii,
)
def test_a_bad_address(text):
    with pytest.raises(UsageError):
        parse_address(text)
