"""Transfers with a registry that fails, or does things its own way."""

import itertools
import json
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from werkzeug import Response

import smolpack
from helpers import free_port, noise
from quirks import BLOB_PATH, encoded_login, quirky_registry
from smolpack_registry import connections, download, oci, retries
from smolpack_registry.errors import (
    CorruptError,
    MediaTypeRefusedError,
    MissingError,
    RefusedError,
    UnreachableError,
)
from smolpack_registry.reference import parse_reference
from smolpack_registry.remote import Repository

DATA = noise(3_000_000)
BLOB = oci.describe("application/x.test.layer", DATA)
CONFIG = oci.describe("application/vnd.oci.empty.v1+json", b"{}")
UPLOAD_PATH = "/blobs/uploads/."


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The waits between attempts, which are listed here and take no time."""
    monkeypatch.setattr(retries, "sleep", (asked := []).append)
    return asked


@pytest.fixture
def server(tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        Path("docker").mkdir()
        config = {"auths": {registry.address: {"auth": encoded_login()}}}
        Path("docker/config.json").write_text(json.dumps(config))
        yield registry


@pytest.fixture
def client(server):
    return connect(server.address)


@pytest.fixture
def filled(server, client):
    put(client)
    client.put_blob(CONFIG, lambda: [b"{}"])
    server.log.clear()
    return client


def connect(address, name="team/a"):
    return Repository(parse_reference(f"{address}/{name}"), push=True)


def put(client, data=DATA):
    blob = oci.describe(BLOB.media_type, data)
    client.put_blob(blob, lambda: [data[:1000], data[1000:]])
    return blob


def read(client, start=0, end=None, blob=BLOB):
    return b"".join(client.read_blob(blob, start, end))


def put_manifest(client, tag=None, layers=(BLOB,), **fields):
    data = oci.encode(oci.Manifest(2, CONFIG, layers, oci.MANIFEST, "application/x.test", **fields))
    client.put_manifest(descriptor := oci.describe(oci.MANIFEST, data), data, tag)
    return descriptor


@pytest.mark.parametrize(
    "switches",
    [
        {"auth": "basic", "ignore_range": True, "referrers": False, "max_body": 500_000},
        {"auth": "bearer", "redirects": True, "uploads_elsewhere": True, "pieces": False},
    ],
    ids=["self-hosted", "hosted"],
)
def test_a_bundle_gets_through_while_things_expire_and_fail(server, tiny, new_home, switches):
    vars(server).update(switches)
    count = itertools.count(1)

    def trouble(_):
        if (number := next(count)) % 13 == 0:
            server.expire_tokens()
            server.expire_urls()
        return Response(status=503) if number % 17 == 0 else None

    server.before = trouble
    pushed = tiny({"data": DATA}).push(f"{server.address}/team/a:v1")
    new_home()
    server.cut(after=10)
    assert smolpack.pull(f"{server.address}/team/a:v1").id == pushed.id
    assert smolpack.check().ids == [pushed.id]


def test_a_second_tag_costs_no_upload(server, tiny):
    bundle = tiny({"data": DATA})
    bundle.push(f"{server.address}/team/a:v1")
    server.log.clear()
    bundle.push(f"{server.address}/team/a:v2")
    assert 0 < server.bytes_in < 10_000


def test_the_library_serves_when_the_registry_is_out_of_reach(tmp_path, tiny, caplog):
    bundle = tiny()
    with quirky_registry(tmp_path / "registry") as server:
        bundle.push(reference := f"{server.address}/team/a:v1")
        smolpack.pull(reference)
    assert smolpack.open(reference, pull="missing").id == bundle.id
    assert not caplog.text
    assert smolpack.open(reference).id == bundle.id
    assert "library's copy" in caplog.text
    with pytest.raises(smolpack.TransferError, match="cannot be reached"):
        smolpack.open(reference, pull="always")


def test_a_refused_connection_soon_fails(pauses):
    with pytest.raises(UnreachableError, match="cannot be reached"):
        connect(f"127.0.0.1:{free_port()}").tags()
    assert 0 < sum(pauses) < 2


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
def test_a_passing_failure_is_retried_when_the_server_says(server, filled, pauses, status):
    server.fail(status, times=2, retry_after=7)
    assert read(filled, 5, 10) == DATA[5:10]
    assert pauses == [7, 7]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("Wed, 01 Jan 2020 00:00:30 GMT", 30),
        ("Tue, 31 Dec 2019 00:00:00 GMT", 0),
        ("-1", 0),
        ("soon", 0),
    ],
)
def test_a_date_to_retry_at_is_read_by_the_servers_clock(value, seconds):
    headers = {"Retry-After": value, "Date": "Wed, 01 Jan 2020 00:00:00 GMT"}
    assert retries.retry_after(headers) == seconds


def test_a_spent_quota_is_reported_and_not_waited_out(server, client, pauses):
    server.fail(429, retry_after=3600, message="the pull limit is reached")
    with pytest.raises(UnreachableError, match="pull limit") as caught:
        client.get_manifest("v1")
    assert "60 minutes" in caught.value.hint
    assert not pauses


@pytest.mark.parametrize("outage", [True, 503])
def test_a_client_works_again_after_an_outage(server, filled, outage):
    server.outage = outage
    with pytest.raises(UnreachableError):
        read(filled, 0, 10)
    server.outage = False
    assert read(filled, 0, 10) == DATA[:10]


def test_a_download_resumes_for_as_long_as_it_advances(server, filled):
    server.cut(after=100_000, times=20)
    assert read(filled) == DATA
    assert server.bytes_out == len(DATA)


def test_a_stalled_download_resumes(server, filled, monkeypatch):
    monkeypatch.setattr(connections, "STALL_TIMEOUT", 0.5)
    server.stall(after=2_000_000)
    assert read(filled) == DATA
    assert server.bytes_out < 1.2 * len(DATA)


def test_small_reads_cost_one_request_each_on_one_connection(server, filled):
    server.redirects = True
    for start in range(0, 20_000, 1000):
        assert read(filled, start, start + 10) == DATA[start : start + 10]
    assert len(server.seen(server="registry")) == 1
    assert len(server.seen(server="storage")) == 20
    assert len({each.port for each in server.seen(server="storage")}) == 1
    server.expire_urls()
    assert read(filled, 1, 2) == DATA[1:2]
    assert [each.status for each in server.log[-3:]] == [403, 307, 206]


def test_storage_that_always_refuses_is_named_without_its_url(server, filled):
    server.redirects, server.before = True, lambda _: server.expire_urls()
    with pytest.raises(UnreachableError, match=r"storage of .* 403") as caught:
        read(filled)
    assert "signature" not in "".join(traceback.format_exception(caught.value))


def test_a_blob_exists_though_its_signed_url_refuses_head(server, filled):
    moved = Response(status=307, headers={"Location": f"http://{server.storage_address}/blob"})
    server.before = lambda request: moved if request.path.startswith("/v2/") else None
    assert filled.has_blob(BLOB)


@pytest.mark.parametrize(
    ("location", "problem"),
    [
        ("/v2/", "without end"),
        ("file:///x", "malformed"),
        ("http://a@127.0.0.1/", "malformed"),
        ("http://[", "malformed"),
    ],
)
def test_a_bad_redirect_is_refused(server, client, location, problem):
    class Verbatim(Response):
        def get_wsgi_headers(self, _):
            return self.headers

    server.before = lambda _: Verbatim(b"", 307, {"Location": location})
    with pytest.raises(RefusedError, match=problem):
        client.tags()


def test_a_blob_is_fetched_once_from_a_registry_that_ignores_range(server, filled):
    server.ignore_range = True
    starts = range(0, 2_900_000, 100_000)
    assert read(filled, 7, 9) == DATA[7:9]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda start: read(filled, start, start + 99), starts))
    assert found == [DATA[start : start + 99] for start in starts]
    assert server.bytes_out == len(DATA)


def test_such_a_registry_may_also_cut_and_be_read_by_many(server, filled):
    server.ignore_range = True
    server.cut(after=1_000_000, times=2)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: read(filled, 2_000_000), range(8))) == {DATA[2_000_000:]}
    server.cut(after=1_000_000)
    assert read(connect(server.address)) == DATA


def test_the_copies_kept_of_such_blobs_are_bounded(server, client, monkeypatch):
    monkeypatch.setattr(download, "_MAX_COPIES", 2)
    blobs = {name: put(client, name.encode() * 10) for name in "abc"}
    server.ignore_range = True
    for name in "abacab":
        assert read(client, 1, 2, blobs[name]) == name.encode()
    assert [len(server.seen("GET", each.digest)) for each in blobs.values()] == [1, 2, 1]


def test_a_short_range_is_continued_and_a_wrong_one_refused(server, filled):
    def two_bytes(request, shift=0):
        start = request.range.ranges[0][0] + shift
        stated = f"bytes {start}-{start + 1}/{len(DATA)}"
        return Response(DATA[start : start + 2], 206, {"Content-Range": stated})

    server.before = two_bytes
    assert read(filled, 10, 15) == DATA[10:15]
    server.before = lambda request: two_bytes(request, shift=1)
    with pytest.raises(CorruptError, match="another range"):
        read(filled, 10, 15)


def test_a_blob_goes_in_pieces_only_once_a_body_is_too_large(server, filled):
    server.max_body = 600_000
    first = put(filled, DATA[1:])
    server.log.clear()
    second = put(filled, DATA[2:])
    assert {each.status for each in server.log} == {201, 202}
    assert (read(filled, blob=first), read(filled, blob=second)) == (DATA[1:], DATA[2:])


def test_distribution_takes_pieces(repository):
    client = Repository(parse_reference(repository), push=True)
    client._uploader._piece = 1 << 20
    assert read(client, blob=put(client)) == DATA


def test_pieces_are_no_smaller_than_the_registry_asks(server, client):
    server.min_piece = 2_500_000
    server.fail(413, method="PUT")
    assert read(client, blob=put(client)) == DATA
    assert [each.bytes_in for each in server.seen("PATCH")] == [2_500_000, 500_000]


def test_a_cut_piece_is_all_that_is_sent_again(server, client):
    def cut_the_second(request):
        if request.method == "PATCH" and len(server.seen("PATCH")) == 1:
            server.cut(after=1000, method="PATCH", path=UPLOAD_PATH)

    server.max_body, server.before, client._uploader._piece = 1 << 20, cut_the_second, 1 << 20
    assert read(client, blob=put(client)) == DATA
    assert server.bytes_in == len(DATA) + 1000


@pytest.mark.parametrize("pieces", [True, False])
def test_a_stalled_upload_is_tried_in_pieces_and_else_whole(server, client, monkeypatch, pieces):
    monkeypatch.setattr(connections, "STALL_TIMEOUT", 1)
    server.pieces = pieces
    server.stall(after=1000, method="PUT", path=UPLOAD_PATH)
    assert read(client, blob=put(client)) == DATA
    assert {each.status for each in server.seen("PATCH")} == {202 if pieces else 405}


@pytest.mark.parametrize(
    ("switches", "problem"),
    [
        ({"max_body": 1000}, "too many"),
        ({"max_body": 1 << 20, "min_piece": 2 << 20}, "too many"),
        ({"max_body": 1 << 20, "pieces": False}, "neither whole nor in pieces"),
    ],
)
def test_a_blob_that_cannot_be_sent_at_all(server, client, switches, problem):
    vars(server).update(switches)
    with pytest.raises(RefusedError, match=problem):
        put(client)


def test_a_cut_or_forgotten_upload_begins_again(server, client):
    server.cut(after=1000, method="PUT", path=UPLOAD_PATH)
    server.fail(404, method="PUT")
    assert read(client, blob=put(client)) == DATA
    assert len(server.seen("POST")) == 3


def test_a_fault_in_the_content_is_not_blamed_on_the_network(client, pauses):
    def unreadable():
        yield b"some"
        raise PermissionError("the disk")

    with pytest.raises(PermissionError, match="the disk"):
        client.put_blob(BLOB, unreadable)
    for wrong in (DATA[1:], DATA + b"x"):
        with pytest.raises(CorruptError, match="changed size"):
            client.put_blob(BLOB, lambda wrong=wrong: [wrong])
    assert not pauses


def test_an_empty_blob(client):
    assert client.has_blob(put(client, b""))


@pytest.mark.parametrize(
    ("switches", "mounted"),
    [({}, True), ({"mounts": False}, False), ({"hidden": ["team/a"]}, False)],
)
def test_a_mount_costs_no_upload_or_says_no(server, filled, switches, mounted):
    vars(server).update(switches, auth="bearer")
    other = connect(server.address, "team/b")
    assert other.mount_blob(BLOB, "team/a") == mounted
    assert other.has_blob(BLOB) == mounted
    assert server.bytes_in == 0
    assert len(server.seen("DELETE")) == ("mounts" in switches)


def test_each_refusal_of_a_manifest_has_its_error(server, filled):
    with pytest.raises(MissingError, match="lacks a blob"):
        put_manifest(filled, layers=(oci.describe(BLOB.media_type, b"absent"),))
    server.max_layers = 1
    with pytest.raises(RefusedError, match="more than 1 layers") as caught:
        put_manifest(filled, layers=(BLOB, BLOB))
    assert not isinstance(caught.value, MediaTypeRefusedError)
    server.refused_types = ["application/x.test"]
    with pytest.raises(MediaTypeRefusedError, match=r"media types.*application/x\.test"):
        put_manifest(filled)


def test_tags_are_paged(server, filled):
    assert connect(server.address, "team/unknown").tags() == []
    for number in range(5):
        put_manifest(filled, f"v{number}")
    server.tags_per_page = 2
    assert filled.tags() == [f"v{number}" for number in range(5)]
    assert len(server.seen("GET", "team/a/tags")) == 3


def test_a_listing_that_is_endless_or_malformed_is_refused(server, client):
    server.before = lambda _: Response('{"tags": []}', headers={"Link": '<?last=a>; rel="next"'})
    with pytest.raises(RefusedError, match="no end"):
        client.tags()
    server.before = lambda _: Response('{"tags": [1]}')
    with pytest.raises(CorruptError, match="list of tags"):
        client.tags()


@pytest.mark.parametrize("api", [True, False])
def test_referrers_with_and_without_the_api(server, filled, api):
    server.referrers = api
    subject = put_manifest(filled, "v1")
    assert filled.referrers(subject.digest) == []
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda n: put_manifest(filled, subject=subject, annotations={"n": n}), "abca")
        )
    found = filled.referrers(subject.digest)
    assert sorted(each.annotations["n"] for each in found) == ["a", "b", "c"]
    assert {each.artifact_type for each in found} == {"application/x.test"}
    assert (oci.referrers_tag(subject.digest) in filled.tags()) != api


def test_a_referrer_that_another_writer_dropped_is_added_again(server, filled):
    def lose_the_first(request):
        is_first = request.method == "PUT" and len(server.seen("PUT", "/sha256-")) == 1
        return Response(status=201) if is_first and "/sha256-" in request.path else None

    server.referrers, server.before = False, lose_the_first
    subject = put_manifest(filled, "v1")
    referrer = put_manifest(filled, subject=subject)
    assert [each.digest for each in filled.referrers(subject.digest)] == [referrer.digest]


def test_referrers_are_paged(server, client):
    def page(request):
        entry, link = (CONFIG, "") if request.args else (BLOB, '<?page=2>; rel="next"')
        return Response(oci.encode(oci.Index(2, (entry,))), 200, {"Link": link}, oci.INDEX)

    server.before = page
    assert client.referrers(BLOB.digest) == [BLOB, CONFIG]


def test_a_warning_is_shown_once_and_cannot_drive_a_terminal(server, filled, caplog):
    server.warning = "this repository\x1b[2J is moving"
    assert filled.has_blob(BLOB)
    assert filled.has_blob(CONFIG)
    assert caplog.messages == [f"{server.address} warns: this repository[2J is moving"]
    assert len(server.seen("HEAD", BLOB_PATH)) == 2
