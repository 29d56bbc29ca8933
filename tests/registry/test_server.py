"""The small registry, spoken to in plain HTTP, and the command that runs it."""

import io
import json
import os
import signal
import socket
import subprocess
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import bcrypt
import pytest
import requests
from werkzeug.test import Client

import smolpack
from helpers import SMOLPACK, LayoutMaker, cli, digest, need, noise, run
from smolpack.api.serving import checked_address, serve
from smolpack_registry import oci
from smolpack_registry.server.app import RegistryApp
from smolpack_registry.server.bodies import Body
from smolpack_registry.server.passwords import PasswordGate

DATA = noise(2_500_000)
DIGEST = digest(DATA)
EMPTY = {"mediaType": "application/vnd.oci.empty.v1+json", "digest": digest(b"{}"), "size": 2}


@pytest.fixture
def api():
    """The application, with no socket between."""
    return Client(RegistryApp(Path("root")))


@pytest.fixture
def server():
    with serve("127.0.0.1:0", root="root") as running:
        yield running


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.address.split(":")[1])), timeout=30)


def refusal(response):
    (error,) = json.loads(response.text)["errors"]
    assert error["message"]
    assert os.getcwd() not in error["message"]
    return response.status_code, error["code"]


def upload(api, data=DATA, name="a"):
    return api.post(f"/v2/{name}/blobs/uploads/?digest={digest(data)}", data=data)


def manifest(**fields):
    document = {"schemaVersion": 2, "mediaType": oci.MANIFEST, "config": EMPTY, "layers": []}
    return json.dumps(document | fields, indent=1).encode()


def index(*children, **fields):
    entries = list(map(described, children))
    return json.dumps({"schemaVersion": 2, "manifests": entries, **fields}).encode()


def described(data):
    return {"mediaType": oci.MANIFEST, "digest": digest(data), "size": len(data)}


def put(api, data, tag=None, name="a"):
    upload(api, b"{}", name)
    return api.put(f"/v2/{name}/manifests/{tag or digest(data)}", data=data)


def has(api, reference):
    return api.head(f"/v2/a/manifests/{reference}").status_code == 200


def unfinished():
    return list(Path("root/.uploads").iterdir())


@pytest.mark.parametrize(
    ("wanted", "start", "end"),
    [
        ("0-0", 0, 1),
        ("5-2000000", 5, 2_000_001),
        ("7-", 7, None),
        ("-9", -9, None),
        ("3-9999999", 3, None),
    ],
)
def test_a_range_of_a_blob(api, wanted, start, end):
    upload(api)
    answer = api.get(f"/v2/a/blobs/{DIGEST}", headers={"Range": f"bytes={wanted}"}, buffered=True)
    assert (answer.status_code, answer.data) == (206, DATA[start:end])
    first = start % len(DATA)
    assert (
        answer.headers["Content-Range"] == f"bytes {first}-{first + len(answer.data) - 1}/2500000"
    )


def test_a_blob_whole_and_past_its_end(api):
    url = upload(api).headers["Location"]
    assert api.head(url, buffered=True).content_length == len(DATA)
    assert api.get(url, headers={"Range": "bytes=0-1,5-6"}, buffered=True).data == DATA
    assert refusal(api.get(url, headers={"Range": "bytes=2500000-"}))[0] == 416
    assert refusal(api.get(f"/v2/b/blobs/{DIGEST}")) == (404, "BLOB_UNKNOWN")
    assert api.get(upload(api, b"").headers["Location"], buffered=True).status_code == 200


def test_chunks_must_come_in_order(api):
    url = api.post("/v2/a/blobs/uploads/").headers["Location"]
    assert api.patch(url, data=DATA[:10], headers={"Content-Range": "0-9"}).status_code == 202
    for wrong in ("0-9", "11-20", "10-10", "ten"):
        assert refusal(api.patch(url, data=DATA[:10], headers={"Content-Range": wrong}))[0] == 416
    assert api.get(url).headers["Range"] == "0-9"
    assert refusal(api.get(url.replace("/a/", "/b/"))) == (404, "BLOB_UPLOAD_UNKNOWN")
    api.patch(url, data=DATA[10:500])
    assert api.put(f"{url}?digest={DIGEST}", data=DATA[500:]).status_code == 201
    assert Path(f"root/a/blobs/sha256/{DIGEST[7:]}").read_bytes() == DATA
    assert refusal(api.get(url)) == (404, "BLOB_UPLOAD_UNKNOWN")


def test_wrong_and_cancelled_uploads_leave_nothing(api):
    for claimed in (DIGEST, "sha256:../../x", ""):
        answer = api.post(f"/v2/a/blobs/uploads/?digest={claimed}", data=b"other")
        assert refusal(answer) == (400, "DIGEST_INVALID")
    assert api.delete(api.post("/v2/a/blobs/uploads/").headers["Location"]).status_code == 204
    assert (os.listdir("root"), unfinished()) == ([".uploads"], [])


def test_abandoned_uploads_are_cleared(api):
    api.post("/v2/a/blobs/uploads/")
    api.post("/v2/a/blobs/uploads/")
    old, fresh = unfinished()
    os.utime(old, (0, 0))
    upload(Client(RegistryApp(Path("root"))))
    assert unfinished() == [fresh]


def test_a_mount_shares_the_file_and_outlives_its_source(api):
    url = f"/v2/b/blobs/uploads/?mount={DIGEST}&from=a"
    assert api.post(url).status_code == 202
    upload(api)
    assert [api.post(url).status_code for _ in range(2)] == [201, 201]
    assert Path(f"root/b/blobs/sha256/{DIGEST[7:]}").stat().st_nlink == 2
    assert api.delete(f"/v2/a/blobs/{DIGEST}").status_code == 202
    assert refusal(api.delete(f"/v2/a/blobs/{DIGEST}")) == (404, "BLOB_UNKNOWN")
    assert api.get(f"/v2/b/blobs/{DIGEST}", buffered=True).data == DATA


def test_a_manifest_comes_back_byte_for_byte(api):
    data = manifest()
    assert put(api, data, "v1").headers["Docker-Content-Digest"] == digest(data)
    for reference in ("v1", digest(data)):
        answer = api.get(f"/v2/a/manifests/{reference}")
        assert (answer.data, answer.content_type) == (data, oci.MANIFEST)
    assert refusal(api.get("/v2/a/manifests/v2")) == (404, "MANIFEST_UNKNOWN")


BAD_MANIFESTS = {
    "not JSON": (b"{", "v1", 400, "MANIFEST_INVALID"),
    "not a manifest": (b"[]", "v1", 400, "MANIFEST_INVALID"),
    "old schema": (manifest(schemaVersion=1), "v1", 400, "MANIFEST_INVALID"),
    "wrong type": (manifest(mediaType=oci.INDEX), "v1", 400, "MANIFEST_INVALID"),
    "wrong size": (manifest(layers=[EMPTY | {"size": 3}]), "v1", 400, "MANIFEST_INVALID"),
    "bad tag": (manifest(), "-v1", 400, "MANIFEST_INVALID"),
    "wrong digest": (manifest(), DIGEST, 400, "DIGEST_INVALID"),
    "no layer": (manifest(layers=[described(b"x")]), "v1", 400, "MANIFEST_BLOB_UNKNOWN"),
    "no child": (index(manifest()), "v1", 400, "MANIFEST_BLOB_UNKNOWN"),
    "too large": (manifest() + b" " * oci.MAX_MANIFEST, "v1", 413, "SIZE_INVALID"),
}


@pytest.mark.parametrize("case", BAD_MANIFESTS)
def test_a_bad_manifest_is_refused(api, case):
    data, reference, *expected = BAD_MANIFESTS[case]
    assert list(refusal(put(api, data, reference))) == expected
    assert api.get("/v2/a/tags/list").json["tags"] == []


def test_a_blob_does_not_pass_for_a_manifest(api):
    upload(api, manifest())
    assert not has(api, digest(manifest()))
    assert refusal(put(api, index(manifest()))) == (400, "MANIFEST_BLOB_UNKNOWN")


def test_an_annotation_does_not_pass_for_a_tag(api):
    assert put(api, manifest(annotations={oci.TAG_ANNOTATION: "v1"})).status_code == 201
    assert not has(api, "v1")


def test_moving_and_deleting_tags_and_manifests(api):
    old, new = manifest(), manifest(artifactType="a/new")
    for data, tag in [(old, "v1"), (new, "v1"), (new, "v2"), (new, "v3")]:
        put(api, data, tag)
    assert api.get("/v2/a/manifests/v1").data == new
    assert api.delete("/v2/a/manifests/v1").status_code == 202
    assert [has(api, each) for each in ("v1", "v2", digest(old))] == [False, True, True]
    assert api.delete(f"/v2/a/manifests/{digest(new)}").status_code == 202
    assert [has(api, each) for each in ("v3", digest(new), digest(old))] == [False, False, True]
    assert refusal(api.delete("/v2/a/manifests/v1")) == (404, "MANIFEST_UNKNOWN")


def test_tags_pushed_at_once_all_arrive_and_come_in_pages(api):
    tags = ["a", "B", "c", "D", "e"]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda tag: put(Client(api.application), manifest(), tag), tags))
    url, pages = "/v2/a/tags/list?n=2", []
    while url:
        answer = api.get(url)
        pages.append(answer.json["tags"])
        url = answer.headers.get("Link", "").partition(">")[0][1:]
    assert pages == [tags[:2], tags[2:4], tags[4:]]
    assert api.get("/v2/a/tags/list?n=0").json["tags"] == []
    assert refusal(api.get("/v2/a/tags/list?n=-1"))[0] == 400
    assert refusal(api.get("/v2/b/tags/list")) == (404, "NAME_UNKNOWN")


def test_referrers(api):
    subject = described(manifest())
    url = f"/v2/a/referrers/{subject['digest']}"
    assert api.get(url).json["manifests"] == []
    note = manifest(subject=subject, artifactType="a/note+json", annotations={"by": "me"})
    others = [manifest(subject=subject), index(subject=subject)]
    for data, tag in zip([note, *others], [None, "tagged", None], strict=True):
        assert put(api, data, tag).headers["OCI-Subject"] == subject["digest"]
    types = [each.get("artifactType") for each in api.get(url).json["manifests"]]
    assert types == ["a/note+json", EMPTY["mediaType"], None]
    filtered = api.get(f"{url}?artifactType=a/note+json")
    assert filtered.headers["OCI-Filters-Applied"] == "artifactType"
    assert filtered.json["manifests"] == [
        described(note) | {"artifactType": "a/note+json", "annotations": {"by": "me"}}
    ]
    api.delete(f"/v2/a/manifests/{digest(note)}")
    assert len(api.get(url).json["manifests"]) == 2


@pytest.mark.parametrize(
    "name", ["..", "a/../..", "%2e%2e/x", "a//b", ".uploads", "_blobs", "A", "a%00", "a" * 256]
)
def test_a_name_cannot_leave_the_root(api, name):
    assert refusal(upload(api, b"x", name)) == (400, "NAME_INVALID")
    assert refusal(api.post(f"/v2/a/blobs/uploads/?mount={DIGEST}&from={name}"))[0] == 400
    assert os.listdir() == []


def test_a_link_cannot_leave_the_root(api):
    put(api, manifest(), "v1")
    outside = LayoutMaker("outside")
    secret = outside.path(outside.blob("a/b", DATA)).absolute()
    Path(f"root/a/blobs/sha256/{DIGEST[7:]}").symlink_to(secret)
    Path("root/b").symlink_to("../outside")
    for name in "ab":
        assert refusal(api.get(f"/v2/{name}/blobs/{DIGEST}")) == (403, "DENIED")
    Path("root/c").mkdir()
    Path("root/c/blobs").symlink_to("../../outside/blobs")
    assert refusal(put(api, index(), "v1", "c")) == (403, "DENIED")
    assert list(secret.parent.iterdir()) == [secret]


def test_names_do_not_collide_with_a_layouts_files(api):
    names = ["a/b", "a/blobs", "a/blobs/sha256", "a/index.json", "a/oci-layout", "a"]
    names += ["a/blobs/uploads", "a/manifests", "a/tags/list", "blobs"]
    for name in names:
        assert put(api, manifest(artifactType=f"x/{name}"), "v1", name).status_code == 201
    for name in names:
        assert api.get(f"/v2/{name}/manifests/v1").json["artifactType"] == f"x/{name}"
    assert api.get("/v2/_catalog").json["repositories"] == sorted(names)
    assert len(os.listdir("root/a/blobs/sha256")) == 2


def test_other_peoples_files_are_left_alone(api):
    Path("root/papers").mkdir(parents=True)
    Path("root/papers/index.json").write_text("mine")
    for name in ("papers", "root"):
        Path("root/root").touch()
        assert refusal(upload(api, b"x", name)) == (403, "DENIED")
    assert os.listdir("root/papers") == ["index.json"]


def test_unknown_requests_and_damage_get_proper_errors(api):
    assert refusal(api.get("/")) == (404, "UNSUPPORTED")
    assert refusal(api.post("/v2/a/tags/list")) == (405, "UNSUPPORTED")
    put(api, manifest(), "v1")
    Path("root/a/index.json").write_text("{")
    assert refusal(api.get("/v2/a/manifests/v1")) == (500, "UNKNOWN")


@pytest.mark.parametrize(("folder", "name"), [("root/team/x", "team/x"), ("root", "default")])
def test_a_layout_is_served_and_what_is_pushed_is_a_layout(server, tiny, folder, name):
    bundles = [tiny(architecture=each) for each in ("amd64", "arm64")]
    ids = sorted(each.id for each in bundles)
    smolpack.push(bundles, f"oci:{folder}:v1")
    assert sorted(smolpack.check(f"{server.address}/{name}:v1").ids) == ids
    smolpack.push(bundles, f"{server.address}/team/y:v2")
    assert sorted(smolpack.check("oci:root/team/y:v2").ids) == ids


def test_an_upload_goes_on_after_a_broken_connection(server):
    path = requests.post(f"{server.url}/v2/a/blobs/uploads/").headers["Location"]
    with connect(server) as connection:
        connection.sendall(f"PATCH {path} HTTP/1.1\r\nContent-Length: 2500000\r\n\r\n".encode())
        connection.sendall(DATA[:1_500_000])
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(12) == b"HTTP/1.1 400"
    done = int(requests.get(server.url + path).headers["Range"].removeprefix("0-")) + 1
    assert 1 < done <= 1_500_000
    assert requests.put(f"{server.url}{path}?digest={DIGEST}", DATA[done:]).status_code == 201


def test_large_bodies_take_little_memory_even_when_refused(server):
    with open("large", "wb") as file:
        file.truncate(64 << 20)
    name = digest(bytes(64 << 20))
    tracemalloc.start()
    try:
        with requests.Session() as session, open("large", "rb") as file:
            for repository, status in [("Wrong", 400), ("a", 201)]:
                url = f"{server.url}/v2/{repository}/blobs/uploads/?digest={name}"
                file.seek(0)
                assert session.post(url, file).status_code == status
                file.seek(0)
                chunks = iter(lambda: file.read(1_500_000), b"")
                assert session.post(url, chunks).status_code == status
            hasher = sha256()
            for block in session.get(f"{server.url}/v2/a/blobs/{name}", stream=True).iter_content(
                1 << 20
            ):
                hasher.update(block)
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()
    assert hasher.hexdigest() == name[7:]


def test_a_chunked_body_ends_where_the_next_request_starts():
    stream = io.BytesIO(b"3;x=y\r\nabc\r\nA\r\n0123456789\r\n0\r\nTrailer: 1\r\n\r\nGET")
    body = Body(stream, None)
    assert [body.read(5), body.read(), body.read(1)] == [b"abc01", b"23456789", b""]
    assert stream.read() == b"GET"


@pytest.mark.parametrize("sent", [b"", b"-1\r\n", b"5\r\nab", b"1\r\nab\r\n0\r\n\r\n", b"0\r\n"])
def test_a_malformed_chunked_body_is_refused(sent):
    body = Body(io.BytesIO(sent), None)
    with pytest.raises(OSError, match=r"chunk|cut short"):
        body.read()
    assert not body.drain()


def test_a_client_that_has_stopped_reading_does_not_hold_up_the_end(server, api):
    url = upload(api, bytes(32 << 20)).headers["Location"]
    with connect(server) as connection:
        connection.sendall(f"GET {url} HTTP/1.1\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.close()
        assert len(connection.makefile("rb").read()) < 32 << 20


def test_passwords(api):
    long = "ü" * 50
    entries = [
        user + b":$2y" + bcrypt.hashpw(password.encode()[:72], bcrypt.gensalt(4))[3:]
        for user, password in [(b"alice", "a:b"), (b"bob", long)]
    ]
    Path("htpasswd").write_bytes(b"# the team\n\n" + b"\r\n".join(entries))
    gate = Client(PasswordGate(api.application, Path("htpasswd")))
    for login in [("alice", "a:b"), ("alice", "a:b"), ("bob", long)]:
        assert gate.get("/v2/", auth=login).status_code == 200
    for login in [None, ("alice", ""), ("alice", long), ("bob", "a:b"), ("eve", "a:b")]:
        answer = gate.post("/v2/a/blobs/uploads/", auth=login)
        assert refusal(answer) == (401, "UNAUTHORIZED")
        assert answer.headers["WWW-Authenticate"].startswith("Basic realm=")
    for header in ("Basic", "Basic !", "Basic é", "Bearer x"):
        assert gate.get("/v2/", headers={"Authorization": header}).status_code == 401
    assert not Path("root").exists()


@pytest.mark.parametrize("text", ["", "alice:hunter2", "alice:$apr1$hunter2$x", "hunter2"])
def test_a_bad_htpasswd_file_is_refused_and_not_quoted(text):
    Path("htpasswd").write_text(text)
    with pytest.raises(smolpack.Error, match="htpasswd -B") as caught:
        serve("127.0.0.1:0", htpasswd="htpasswd")
    assert "hunter2" not in str(caught.value)


def test_tls_is_not_held_up_by_a_silent_client_and_tells_a_plain_one():
    need("openssl")
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key", "-out", "cert"),
    )
    with serve("127.0.0.1:0", tls_cert="cert", tls_key="key") as server, connect(server):
        assert requests.get(f"{server.url}/v2/", verify="cert", timeout=30).json() == {}
        assert "HTTPS server" in requests.get(f"http://{server.address}/v2/").text
    with pytest.raises(smolpack.Error, match="not a certificate and its key"):
        serve("127.0.0.1:0", tls_cert="key", tls_key="cert")


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.9.1", "localhost", "[::1]"])
def test_loopback_needs_no_password(host):
    assert checked_address(f"{host}:5000", has_password=False) == (host, 5000)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "127.0.0.1.example.com"])
def test_any_other_address_needs_a_password(host):
    with pytest.raises(smolpack.UsageError, match="--htpasswd"):
        checked_address(f"{host}:5000", has_password=False)
    assert checked_address(f"{host}:5000", has_password=True) == (host, 5000)


@pytest.mark.parametrize("listen", ["", ":5000", "5000", "localhost", "::1:5000", "[::1]:65536"])
def test_a_malformed_address_is_refused(listen):
    with pytest.raises(smolpack.UsageError, match="HOST:PORT"):
        checked_address(listen, has_password=True)


def test_mistakes_on_the_command_line(server):
    assert b"already in use" in cli("serve", "--listen", server.address, code=1).stderr
    assert b"--tls-key" in cli("serve", "--listen", "127.0.0.1:0", "--tls-cert", "c", code=2).stderr
    Path("file").touch()
    for root in ("file", ""):
        with pytest.raises(smolpack.UsageError):
            serve("127.0.0.1:0", root=root)
    with pytest.raises(smolpack.NotFoundError, match="absent"):
        serve("127.0.0.1:0", htpasswd="absent")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_until_it_is_told_to_stop(home, tiny, ending):
    bundle = tiny()
    command = [*SMOLPACK, "serve", "--listen", "127.0.0.1:0"]
    # A shell has its background jobs ignore Ctrl-C. A child inherits that, but not a handler.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGINT, before)
        try:
            address = process.stdout.readline().decode().strip()
            smolpack.push([bundle], f"{address}/team/agent:v1")
            process.send_signal(ending)
            _, said = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert said.decode() == f"Serving {home}/registry at http://{address}. Ctrl-C stops it.\n"
    assert smolpack.check(f"oci:{home}/registry/team/agent:v1").ids == [bundle.id]
