"""One contract, for every store."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from helpers import noise
from smolpack_registry import oci
from smolpack_registry.archive import LayoutArchive, write_archive
from smolpack_registry.client.repository import Repository
from smolpack_registry.errors import CorruptError, MissingError, StoreError
from smolpack_registry.folder import LayoutFolder
from smolpack_registry.reference import parse_reference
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


@pytest.fixture(params=["folder", "archive", "registry"])
def source(request):
    if request.param == "folder":
        yield fill(LayoutFolder.create(Path("layout")))
    elif request.param == "registry":
        yield fill(Repository(parse_reference(request.getfixturevalue("repository")), push=True))
    else:
        with write_archive(Path("layout.tar")) as sink:
            fill(sink)
        with open("layout.tar", "rb") as file:
            yield LayoutArchive(file, "layout.tar")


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
