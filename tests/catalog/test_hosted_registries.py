"""One contract for every hosted registry's profile, and then the cases that only some have."""

import os
import shutil
from pathlib import Path

import pytest
from werkzeug import Response

import smolpack
from helpers import SMALL_MACHINE, LayoutMaker, cli, fake_kernel, noise, tar_bytes, tar_file
from helpers.downloads import NATIVE
from helpers.hosted_registries import NAME, PROFILES, hosted
from smolpack.stores import open_store
from smolpack.transfer import lazy
from smolpack_registry import oci
from smolpack_registry.client import manifest_cache, retries
from smolpack_registry.folder import LayoutFolder

CANNOT_PRUNE = {"docker-hub": "Delete the tags on its own site", "ghcr": "delete package versions"}


def on(*profiles):
    return pytest.mark.parametrize("service", profiles, indirect=True)


@pytest.fixture(params=PROFILES)
def service(request, tmp_path):
    with hosted(tmp_path / "service", request.param) as registry:
        yield registry


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(retries, "sleep", (asked := []).append)
    return asked


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    return smolpack.keygen(tmp_path_factory.mktemp("keys") / "owner", encryption=True, password="")


@pytest.fixture(scope="module")
def second_signer(tmp_path_factory):
    made = smolpack.keygen(tmp_path_factory.mktemp("keys") / "second", password="pw")
    return smolpack.load_key(made.private, password="pw"), made.public


@pytest.fixture
def writing(signer, owner):
    return {"sign_key": signer[0], "encrypt_to": owner.public}


@pytest.fixture
def reading(signer, owner):
    return {"verify_key": signer[1], "identity": owner.private}


def contents(service):
    return {(digest, tag) for digest, tag, _ in service.stored(NAME)}


def pulls(service):
    return sum(each.status != 401 for each in service.seen("GET", "/manifests/"))


@pytest.mark.parametrize(
    ("encrypted", "platforms"),
    [(False, ["amd64"]), (True, ["amd64", "arm64"])],
    ids=["plain", "encrypted-index"],
)
def test_a_signed_push_is_pulled(service, tiny, writing, reading, new_home, platforms, encrypted):
    bundles = [tiny({"data": noise(100_000)}, architecture=each) for each in platforms]
    options = writing if encrypted else {"sign_key": writing["sign_key"]}
    smolpack.push(bundles, f"{service.place}:v1", **options)
    new_home()
    for bundle, platform in zip(bundles, platforms, strict=True):
        service.expire_tokens()
        smolpack.pull(f"{service.place}:v1", platform=platform, **reading)
        assert smolpack.open(bundle.id).read_file("/data") == noise(100_000)


def test_a_pushed_bundle_is_signed_and_copied(service, tiny, signer, new_home):
    key, public = signer
    bundle = tiny()
    bundle.push(f"{service.place}:v1")
    smolpack.sign(f"{service.place}:v1", key)
    smolpack.save(f"{service.place}:v1", "signed.smolmachine")
    service.repositories = None
    smolpack.push("signed.smolmachine", f"{service.place}-copy:v1")
    new_home()
    for each in (service.place, f"{service.place}-copy"):
        assert smolpack.open(f"{each}:v1", verify_key=public).id == bundle.id


def test_history_lists_every_checkpoint(service, checkpoint, writing, owner, new_home):
    made = [checkpoint(hours, service.place, **writing).id for hours in (1, 2)]
    new_home()
    listed = smolpack.history(service.place, identity=owner.private)
    assert [each.id for each in listed] == made[::-1]


def test_prune_deletes_a_checkpoint_and_its_signatures_or_explains_and_deletes_nothing(
    service, checkpoint, writing, reading, second_signer, new_home
):
    identity = reading["identity"]
    new = checkpoint(2, service.place, **writing)
    wanted = contents(service)
    old = checkpoint(1)
    old.push(reference := f"{service.place}:{old.stamp}", **writing)
    smolpack.sign(reference, second_signer[0], identity=identity)
    smolpack.attest(reference, second_signer[0], type="a:b", predicate={}, identity=identity)
    new_home()
    if advice := CANNOT_PRUNE.get(service.profile):
        wanted = contents(service)
        with pytest.raises(smolpack.TransferError, match=f"(?s)refused to delete.*{advice}"):
            smolpack.prune(service.place, keep_last=1, identity=identity)
        assert smolpack.check(reference, **reading).ids == [old.id]
    else:
        pruned = smolpack.prune(service.place, keep_last=1, identity=identity)
        assert [each.id for each in pruned.removed] == [old.id]
    assert contents(service) == wanted
    assert smolpack.check(service.place, **reading).ids == [new.id]


def test_a_guest_boots_lazily_and_its_checkpoint_is_pushed(
    warm, kit_template, service, writing, reading, tmp_path, monkeypatch
):
    monkeypatch.setattr(lazy, "_QUIET", 3600)  # so nothing is downloaded in the background
    Path("read").write_bytes(data := os.urandom(100_000))
    Path("unread").write_bytes(os.urandom(3_000_000))
    Path("Smolfile").write_text(SMALL_MACHINE + "storage = 1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(shutil.copytree(kit_template, tmp_path / "home")))
        smolpack.build(copy=["read:/read", "unread:/unread"]).push(f"{service.place}:v1", **writing)
    service.log.clear()
    with smolpack.boot(f"{service.place}:v1", **reading) as machine:
        service.expire_tokens()
        service.expire_urls()
        assert machine.exec(["cat", "/read"]).stdout == data
        assert service.bytes_out < 3_000_000
        monkeypatch.setattr(lazy, "_QUIET", 0)
        taken = machine.checkpoint(push=service.place, identity=reading["identity"], **writing)
    assert smolpack.open(service.place, **reading).id == taken.id


def copy_before_each(service, method):
    """Copies the repository before each change to a manifest, as a crash would leave it."""
    places = []

    def before(request):
        if request.method == method and f"/{NAME}/manifests/" in request.path:
            name = f"crash{len(places)}"
            shutil.copytree(service.root / NAME, service.root / name)
            places.append(name)

    service.before = before
    return places


@on("gitlab", "quay")
def test_a_push_that_stops_at_any_manifest_leaves_no_tag_unsigned(service, tiny, signer):
    key, public = signer
    bundles = [tiny(architecture=each) for each in ("amd64", "arm64")]
    crashes = copy_before_each(service, "PUT")
    smolpack.push(bundles, f"{service.place}:v1", sign_key=key)
    earliest = {
        tag: name for name in (NAME, *crashes[::-1]) for _, tag, _ in service.stored(name) if tag
    }
    for tag in ("v1-linux-amd64", "v1-linux-arm64", "v1"):
        assert smolpack.verify(f"{service.address}/{earliest[tag]}:{tag}", public)


@on("gitlab", "artifact-registry")
def test_a_prune_that_stops_at_any_delete_is_finished_by_the_next(service, checkpoint, signer):
    checkpoint(1, service.place, sign_key=signer[0])
    service.auth = None  # so that no request is sent twice
    crashes = copy_before_each(service, "DELETE")
    smolpack.prune(service.place, keep_last=0)
    assert len(crashes) >= 3
    for name in crashes:
        smolpack.prune(f"{service.address}/{name}", keep_last=0)
        assert open_store(f"{service.address}/{name}").tags() == []


@on("artifact-registry", "gitlab")
def test_a_checkpoint_that_the_registry_keeps_stays_tagged_and_signed(service, checkpoint, signer):
    key, public = signer
    kept = checkpoint(1, service.place, sign_key=key)
    store = open_store(service.place, write=True)
    listed = oci.describe_manifest(store.get_manifest(kept.digest))
    index = oci.encode(oci.Index(2, (listed,), oci.INDEX))
    store.put_manifest(oci.describe_manifest(index), index, None)  # untagged, so prune misses it
    before = contents(service)
    with pytest.raises(smolpack.TransferError, match=r"(?s)in use \(listed\).*Delete any index"):
        smolpack.prune(service.place, keep_last=0)
    assert contents(service) == before
    assert smolpack.verify(f"{service.place}:{kept.stamp}", public)


@on("artifact-registry")
def test_a_tag_that_moves_during_a_prune_is_not_deleted(service, checkpoint):
    old, new = checkpoint(1, service.place), checkpoint(2, service.place)
    store = open_store(service.place, write=True)
    data = store.get_manifest(old.digest)
    store.put_manifest(oci.describe_manifest(data), data, old.stamp)
    store.delete_manifests({old.digest: [old.stamp, "latest"]})  # as `latest` once was
    assert contents(service) == {(new.digest, new.stamp), (new.digest, "latest")}


@on("ecr")
def test_a_repository_that_must_be_created_first_says_so(service, tiny):
    with pytest.raises(smolpack.TransferError, match="create the repository first"):
        tiny().push(f"{service.address}/team/absent:v1")


@on("harbor")
def test_an_anonymous_token_is_renewed_after_a_basic_challenge(service, tiny):
    digest = tiny().push(f"{service.place}:v1").digest
    Path("docker/config.json").unlink()
    service.public, store = True, open_store(service.place)
    for _ in range(2):
        assert oci.digest_of(store.get_manifest("v1")) == digest
        service.expire_tokens()


@on("docker-hub")
def test_a_manifest_is_charged_to_the_quota_only_once(service, checkpoint, signer, new_home):
    key, public = signer
    first = checkpoint(1, service.place, sign_key=key)
    new_home()
    service.log.clear()
    smolpack.pull(service.place, verify_key=public)
    assert pulls(service) == 2
    service.log.clear()
    for reference in (service.place, f"{service.place}@{first.digest}"):
        assert smolpack.open(reference, verify_key=public, pull="always").id == first.id
    assert len(smolpack.history(service.place)) == 1
    second = checkpoint(2, service.place, sign_key=key)
    assert smolpack.open(service.place, verify_key=public).id == second.id
    assert pulls(service) == 0


@on("docker-hub")
def test_a_base_images_manifests_are_charged_only_once(service, tmp_path):
    maker = LayoutMaker(tmp_path / "image")
    image = maker.image([tar_bytes([tar_file("hello", b"hello")])])
    source = LayoutFolder(maker.tag(maker.index([image])))
    store = open_store(service.place, write=True)
    manifest, index = source.get_manifest(image["digest"]), source.get_manifest("latest")
    for blob in oci.contents(oci.decode_manifest(manifest)):
        store.put_blob(blob, lambda blob=blob: source.read_blob(blob))
    for data, tag in ((manifest, None), (index, "latest")):
        store.put_manifest(oci.describe_manifest(data), data, tag)
    for charged in (2, 0):
        service.log.clear()
        built = smolpack.build(image=service.place, kernel=fake_kernel(tmp_path, NATIVE))
        assert (built.read_file("/hello"), pulls(service)) == (b"hello", charged)


@on("docker-hub")
def test_a_cached_manifest_is_never_stale_or_damaged(service, tiny, home):
    tiny({"a": b"old"}).push(reference := f"{service.place}:v1")
    digest = tiny({"a": b"new"}).push(f"{service.place}:v2").digest
    store = open_store(service.place, write=True)  # as another host would, past our cache
    store.put_manifest(oci.describe_manifest(data := store.get_manifest("v2")), data, "v1")
    assert smolpack.open(reference).read_file("/a") == b"new"
    for path in (home / "manifests").iterdir():
        path.write_bytes(path.read_bytes().replace(b"smolpack", b"SMOLPACK"))
    assert smolpack.open(reference).read_file("/a") == b"new"

    service.before = lambda request: (
        Response(b"{}") if request.method == "GET" and "/manifests/" in request.path else None
    )
    with pytest.raises(smolpack.DamagedError, match="does not match its digest"):
        smolpack.check(reference)
    service.before, service.keeps = None, {}
    store.delete_manifests({digest: []})
    with pytest.raises(smolpack.NotFoundError):
        smolpack.open(f"{service.place}@{digest}", pull="always")
    smolpack.gc()
    assert not list((home / "manifests").iterdir())


def test_the_cache_is_bounded_and_keeps_repositories_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest_cache, "_MAX_FILES", 4)
    monkeypatch.setattr(manifest_cache, "_CHECK_ROOM_EVERY", 1)
    ours, theirs = (manifest_cache.ManifestCache(tmp_path / "cache", name) for name in "ab")
    for data in (b"%d" % number for number in range(20)):
        ours.put(digest := oci.digest_of(data), data)
        assert (ours.get(digest), theirs.get(digest)) == (data, None)
        assert len(os.listdir(tmp_path / "cache")) <= 4


@on("docker-hub")
@pytest.mark.parametrize("headers", [True, False])
def test_a_spent_quota_is_reported_at_once(service, tiny, new_home, pauses, headers):
    bundle = tiny()
    bundle.push(reference := f"{service.place}:v1")
    smolpack.pull(reference)
    if headers:
        service.pulls_left = 0
    else:
        service.before = lambda _: Response("You have reached your pull rate limit.", 429)
    assert smolpack.open(reference).id == bundle.id  # from the library
    new_home()
    with pytest.raises(smolpack.TransferError, match=r"(?s)pull quota is used up.*smolpack login"):
        smolpack.pull(reference)
    assert pauses == []
    assert b"network" not in cli("pull", reference, code=smolpack.TransferError.exit_code).stderr
