"""One contract, for every store."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from helpers import noise
from smolpack import NotFoundError, stores
from smolpack.stores.bucket import BucketAddress
from smolpack.stores.layout import LayoutAddress
from smolpack.stores.registry import RegistryAddress
from smolpack_registry import oci
from smolpack_registry.archive import write_archive
from smolpack_registry.errors import CorruptError, MissingError, StoreError
from smolpack_registry.folder import LayoutFolder
from smolpack_registry.store import fetch_blob

DATA = noise(3_000_000)
BLOB = oci.describe("application/octet-stream", DATA)
CONFIG = oci.describe("application/vnd.oci.empty.v1+json", b"{}")
MANIFEST = oci.encode(oci.Manifest(2, CONFIG, (BLOB,), oci.MANIFEST, "application/x.test"))


def fill(sink):
    assert not sink.has_blob(BLOB)
    sink.put_blob(BLOB, lambda: [DATA[:100], DATA[100:]])
    sink.put_blob(CONFIG, lambda: [b"{}"])
    assert sink.has_blob(BLOB)
    sink.put_manifest(oci.describe(oci.MANIFEST, MANIFEST), MANIFEST, "latest")
    return sink


# How to get the address of an empty store of each kind. A new kind needs a line here.
ADDRESSES = {
    LayoutAddress: lambda request: "oci:layout",
    RegistryAddress: lambda request: request.getfixturevalue("distribution").repository,
    BucketAddress: lambda request: request.getfixturevalue("bucket"),
}
MARKS = {RegistryAddress: [pytest.mark.tool], BucketAddress: [pytest.mark.tool, pytest.mark.slow]}
EVERY_KIND = [
    pytest.param(kind, marks=MARKS.get(kind, [])) for kind in (*stores.KINDS, RegistryAddress)
]


@pytest.fixture(params=EVERY_KIND)
def address(request):
    return stores.parse_address(ADDRESSES[request.param](request))


@pytest.fixture
def store(address):
    return fill(stores.open_store(address, write=True))


@pytest.fixture(params=[*EVERY_KIND, "bundle file"])
def source(request):
    if request.param in ADDRESSES:
        return fill(stores.open_store(ADDRESSES[request.param](request), write=True))
    with write_archive(Path("layout.tar")) as sink:
        fill(sink)
    return stores.parse_address(Path("layout.tar")).read(plain_http=False)


def test_an_address_leads_back_to_its_store(address, store):
    again = stores.parse_address(str(address.at(tag="latest")))
    assert (type(again), again.identity, again.tag) == (type(address), address.identity, "latest")
    assert again.read(plain_http=False).get_manifest(again.target) == MANIFEST


def test_a_store_exists_once_it_has_been_written(address):
    with suppress(NotFoundError):
        assert not stores.open_store(address).exists()
    fill(stores.open_store(address, write=True))
    assert stores.open_store(address).exists()


def test_a_deleted_manifest_takes_only_its_own_tags(store):
    other = oci.encode(oci.Manifest(2, CONFIG, (BLOB,), oci.MANIFEST, "application/x.other"))
    store.put_manifest(oci.describe(oci.MANIFEST, other), other, "other")
    for _ in range(2):  # a prune that was cut short is run again
        store.delete_manifests({oci.digest_of(MANIFEST): ["latest"]})
    assert store.tags() == ["other"]
    assert store.seems_to_have_blob(BLOB)
    assert fetch_blob(store, BLOB, BLOB.size) == DATA


def test_a_mount_that_succeeds_gives_the_blob(address, store):
    sibling = stores.parse_address(f"{address.name}-sibling")
    other, name = stores.open_store(sibling, write=True), sibling.mount_name(address)
    assert other.mount_blob(BLOB, name or "nowhere") == other.has_blob(BLOB) == (name is not None)


def test_a_manifest_comes_back_byte_for_byte(source):
    for reference in (None, "latest", oci.digest_of(MANIFEST)):
        assert source.get_manifest(reference) == MANIFEST


def test_a_blob_comes_back_whole_and_by_range(source):
    assert fetch_blob(source, BLOB, BLOB.size) == DATA
    for start, end in [(0, 1), (5, 2_500_000), (BLOB.size - 1, BLOB.size), (7, 7)]:
        assert b"".join(source.read_blob(BLOB, start, end)) == DATA[start:end]


def test_what_is_not_there_is_missing(source):
    absent = oci.describe("application/octet-stream", b"absent")
    for read in (
        lambda: source.get_manifest("other"),
        lambda: source.get_manifest(absent.digest),
        lambda: fetch_blob(source, absent, 100),
    ):
        with pytest.raises(MissingError):
            read()


def test_tags_are_listed_and_nothing_refers_to_the_manifest(source):
    assert source.tags() == ["latest"]
    assert source.referrers(oci.digest_of(MANIFEST)) == []


def test_a_blob_shorter_than_its_descriptor_is_corrupt(source):
    with pytest.raises(CorruptError):
        fetch_blob(source, oci.Descriptor(BLOB.media_type, BLOB.digest, BLOB.size + 1), 1 << 30)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/index.json").write_text("precious")
    with pytest.raises(StoreError, match="other files"):
        LayoutFolder.create(tmp_path / "mine")
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]


def test_writers_of_one_folder_lose_no_tag(tmp_path):
    for blob in oci.contents(oci.decode_manifest(MANIFEST)):
        (LayoutFolder.create(tmp_path / "l").root / "blobs/sha256" / blob.digest[7:]).touch()

    def tag(name):
        layout = LayoutFolder.create(tmp_path / "l")
        layout.put_manifest(oci.describe(oci.MANIFEST, MANIFEST), MANIFEST, name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(tag, [f"t{number % 20}" for number in range(40)]))
    assert len(json.loads((tmp_path / "l/index.json").read_text())["manifests"]) == 20


def test_a_failed_archive_leaves_the_old_file(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/file").write_text("old")
    with pytest.raises(CorruptError), write_archive(tmp_path / "out/file") as sink:
        sink.put_blob(BLOB, lambda: [b"too short"])
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["old"]
