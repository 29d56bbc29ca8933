"""Buckets, in SeaweedFS. The contract that every store obeys is in test_contract.py."""

import itertools
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import smolpack
from helpers import cli, cli_json, noise
from helpers.machines import create
from helpers.seaweed import BUCKET
from smolpack.stores import open_store, parse_address
from smolpack_registry import oci
from smolpack_registry.bucket import sweeps
from smolpack_registry.bucket.objects import Objects
from smolpack_registry.errors import CorruptError, MissingError, StoreError, UnreachableError
from smolpack_registry.store import ensure_blob, fetch_blob

pytestmark = pytest.mark.slow  # SeaweedFS is slow to start


def keys(s3, bucket, folder=""):
    prefix = f"{bucket.removeprefix(f's3://{BUCKET}/')}/{folder}"
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
    return [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ())]


def push(store, tag, *contents):
    """As a real push does, it sends what is missing, and starts again if a blob is deleted."""
    blobs = [oci.describe("application/octet-stream", each) for each in contents]
    data = oci.encode(oci.Manifest(2, blobs[0], tuple(blobs[1:]), oci.MANIFEST))
    for attempts_left in (1, 0):
        for blob, content in zip(blobs, contents, strict=True):
            ensure_blob(store, blob, lambda content=content: [content])
        try:
            store.put_manifest(oci.describe_manifest(data), data, tag)
            break
        except MissingError:
            assert attempts_left
    return oci.digest_of(data)


def contents_of(store, tag):
    manifest = oci.decode_manifest(store.get_manifest(oci.digest_of(store.get_manifest(tag))))
    return [fetch_blob(store, each, 1 << 30) for each in oci.contents(manifest)]


def test_a_signed_and_encrypted_archive_is_pushed_listed_and_pruned(s3, bucket, tiny, new_home):
    smolpack.keygen("signer", password="")
    smolpack.keygen("owner", encryption=True)
    machine = create(tiny({"big": noise(300_000)}))
    how = {"push": bucket, "sign_key": "signer.key", "encrypt_to": "owner.pub"}
    taken = [machine.checkpoint(message=str(number), **how) for number in range(3)]
    assert taken[2].transfer.bytes_moved < 5000 < taken[2].transfer.bytes_total

    new_home()
    opening = ["--identity", "owner.key", "--verify-key", "signer.pub"]
    listed = cli_json("history", bucket, *opening)
    assert [(each["message"], each["signed"]) for each in listed] == [(n, True) for n in "210"]
    pruned = smolpack.prune(bucket, keep_last=1, identity="owner.key")
    assert (len(pruned.removed), pruned.bytes_freed > 0) == (2, True)
    assert cli_json("check", bucket, *opening)["ids"] == [taken[2].id]
    assert cli_json("pull", f"{bucket}@{taken[2].transfer.digest}", *opening)["id"] == taken[2].id
    smolpack.prune(bucket, keep_last=0, identity="owner.key")
    assert keys(s3, bucket) == ["last-sweep", "smolpack-repository"]


def test_a_lazy_boot_a_base_image_and_a_build_cache(kits, kit_template, bucket, new_home):
    Path("Dockerfile").write_text(f"FROM {bucket}:base\nRUN head -c 9 /dev/urandom > /stamp\n")
    Path("base").mkdir()
    Path("base/Smolfile").write_text("cpus = 1\nmemory = 256\n")
    smolpack.build("base").push(f"{bucket}:base")
    built = smolpack.build(".", cache_to=f"{bucket}:cache")
    stamp = built.read_file("/stamp")
    built.push(bucket)
    shutil.copytree(kit_template, new_home())
    with smolpack.boot(bucket) as machine:
        assert machine.read_file("/stamp") == stamp
    assert smolpack.build(".", cache_from=f"{bucket}:cache").read_file("/stamp") == stamp


def test_writers_lose_no_tag_and_a_listing_has_many_pages(s3, bucket):
    stores = [open_store(bucket, write=True) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: push(stores[n % 4], f"t{n}", b"shared", b"%d" % n), range(12)))
        assert [contents_of(stores[0], f"t{n}")[1] for n in range(12)] == [
            b"%d" % n for n in range(12)
        ]
        objects, data = stores[0]._objects, stores[0].get_manifest("t0")
        list(pool.map(lambda n: objects.put(f"tags/t{n}", data), range(12, 1010)))
    assert sorted(stores[1].tags()) == sorted(f"t{n}" for n in range(1010))


@pytest.mark.parametrize("interrupted", ["push", "prune"])
def test_a_prune_and_a_push_survive_every_interleaving(bucket, monkeypatch, interrupted):
    """One of them stops before each of its requests in turn, while the other runs."""
    stores = {each: open_store(bucket, write=True) for each in ("push", "prune")}
    real, blocked = Objects._call, threading.Event()
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic, sleep=lambda _: blocked.set())
    monkeypatch.setattr(sweeps, "time", clock)

    for pause in itertools.count():
        shared = b"shared %d" % pause
        old = push(stores["prune"], "old", b"old %d" % pause, shared)
        jobs = {
            "push": lambda pause=pause, shared=shared: push(
                stores["push"], "new", b"new %d" % pause, shared
            ),
            "prune": lambda old=old: stores["prune"].delete_manifests({old: ["old"]}),
        }
        first, calls, others = jobs.pop(interrupted), itertools.count(), []

        def call(objects, *arguments, pause=pause, jobs=jobs, calls=calls, others=others, **fields):
            if objects is stores[interrupted]._objects and next(calls) == pause:
                blocked.clear()
                others.append(pool.submit(*jobs.values()))
                others[0].add_done_callback(lambda _: blocked.set())
                assert blocked.wait(60)
            return real(objects, *arguments, **fields)

        with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
            patch.setattr(Objects, "_call", call)
            first()
        if not others:
            break
        others[0].result()
        assert contents_of(stores["prune"], "new") == [b"new %d" % pause, shared]
        assert stores["prune"].tags() == ["new"]
    assert pause > 8


def test_a_killed_prune_blocks_only_what_it_named_and_then_expires(s3, bucket, monkeypatch):
    store = open_store(bucket, write=True)
    push(store, "a", b"kept")
    store._objects.put(f"sweeps/{'0' * 24}", oci.digest_of(b"doomed").encode())
    push(store, "b", b"other")
    monkeypatch.setattr(sweeps, "_LONGEST_WAIT", 0)
    with pytest.raises(UnreachableError, match="a prune of"):
        push(store, "c", b"doomed")
    store.delete_manifests({})
    assert oci.digest_of(b"doomed")[7:] in keys(s3, bucket, "blobs/sha256/")  # it is still young
    monkeypatch.setattr(sweeps, "_SWEEP_EXPIRY", -9)
    monkeypatch.setattr(sweeps, "_ABANDONED", -9)
    assert store.delete_manifests({}) > 0
    assert (keys(s3, bucket, "sweeps/"), len(keys(s3, bucket, "blobs/"))) == ([], 4)


def test_a_large_blob_goes_in_parts_and_a_wrong_one_leaves_nothing(s3, bucket):
    store, data = open_store(bucket, write=True), noise(17 << 20)
    blob = oci.describe("application/octet-stream", data)
    with pytest.raises(CorruptError):
        store.put_blob(blob, lambda: [data[:-1], b"?"])
    assert not store.has_blob(blob)
    uploads = s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
    assert not [each for each in uploads if blob.digest[7:] in each["Key"]]
    store.put_blob(blob, lambda: [data[:5], data[5:]])
    assert fetch_blob(store, blob, blob.size) == data


def test_another_programs_files_are_left_alone(s3, bucket, tiny):
    store = open_store(bucket, write=True)
    store._objects.put(name := f"blobs/sha256/{'0' * 64}", b"precious")
    with pytest.raises(StoreError, match="another program's files"):
        push(store, "a", b"x")
    assert store.delete_manifests({f"sha256:{'0' * 64}": []}) == 0
    assert keys(s3, bucket) == [name]


def test_errors_say_what_to_do(bucket, tiny, monkeypatch):
    bundle = tiny().id
    assert b"no bucket absent" in cli("pull", "s3://absent/a", code=4).stderr
    assert b":v9 does not exist" in cli("pull", f"{bucket}:v9", code=4).stderr
    assert b"there is no repository" in cli("history", bucket, code=4).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(smolpack.TransferError, match="Check your AWS credentials"):
        smolpack.push(bundle, bucket)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(smolpack.TransferError, match="no AWS credentials"):
        smolpack.push(bundle, bucket)


def test_a_prefix_can_have_any_text(bucket):
    store = open_store(parse_address(f"{bucket}/é x+y%20&<z>/"), write=True)
    push(store, "v1", b"x")
    assert (store.tags(), contents_of(store, "v1")) == (["v1"], [b"x"])
