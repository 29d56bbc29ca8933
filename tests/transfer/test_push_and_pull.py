import json
import os
import pty
import subprocess
import tarfile
import threading
import time
from pathlib import Path

import oras.client
import pytest

import smolpack
from helpers import SMOLPACK, LayoutMaker, cli, cli_json, digest, need, noise, part_bytes, run
from helpers.downloads import FOREIGN, NATIVE
from helpers.quirky_registry import quirky_registry
from smolpack.bundle.opened import OpenedBundle
from smolpack.library.library import Library
from smolpack.limits import MAX_BLOBS
from smolpack.transfer import packs

FILES = {"big": noise(2_000_000), "small": b"small"}


@pytest.fixture(params=["folder", pytest.param("registry", marks=pytest.mark.tool)])
def destination(request):
    return (
        "oci:layout:v1"
        if request.param == "folder"
        else request.getfixturevalue("repository") + ":v1"
    )


def test_what_is_pushed_is_pulled(tiny, new_home, destination):
    built = tiny(FILES, name="app")
    rootfs = part_bytes(built, "rootfs")
    pushed = cli_json("push", "app", destination)
    assert pushed["bytes_moved"] == pushed["bytes_total"] > 2_000_000
    assert cli_json("push", "app", destination) == {**pushed, "bytes_moved": 0}

    new_home()
    assert cli_json("pull", destination) == pushed
    assert cli_json("pull", destination)["bytes_moved"] < 2000
    assert part_bytes(smolpack.open(built.id), "rootfs") == rootfs
    assert cli_json("check", destination)["ids"] == cli_json("check")["ids"] == [built.id]


def test_a_pull_fetches_only_what_the_library_lacks(tiny, new_home, destination):
    tiny({**FILES, "more": b"more"}).push(destination)
    new_home()
    tiny(FILES)
    assert smolpack.pull(destination).bytes_moved < 10_000


def test_only_a_repository_that_was_read_before_is_asked_for_a_head(tiny, new_home, tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        tiny(FILES).push(reference := f"{registry.address}/team/app:v1")
        new_home()
        for _ in range(2):
            for expected in (["GET"], ["HEAD"]):
                registry.log.clear()
                smolpack.pull(reference)
                assert [each.method for each in registry.seen(path="/manifests/v1")] == expected
            (mark,) = Library.default().manifest_cache.glob(f"{digest(b'')[7:]}-*")
            mark.unlink()  # as when it is evicted, and the copies are not


def test_a_failed_pull_leaves_no_work_in_the_background(tiny, new_home, destination, monkeypatch):
    failed, ended = threading.Event(), []

    def fail_when_pulling(bundle, names, label=None):
        if label:
            failed.set()
            raise smolpack.TransferError("the link is down")
        fetch_chunks(bundle, names)

    def outlast_the_failure(bundle):
        failed.wait()
        time.sleep(0.2)
        ended.append(bundle.id)

    (built := tiny(FILES)).push(destination)
    new_home()
    fetch_chunks = OpenedBundle.fetch_chunks
    monkeypatch.setattr(OpenedBundle, "fetch_chunks", fail_when_pulling)
    monkeypatch.setattr("smolpack.api.transfers._keep_attachments", outlast_the_failure)
    with pytest.raises(smolpack.TransferError, match="the link is down"):
        smolpack.pull(destination)
    assert ended == [built.id]


def test_a_pull_says_if_its_signatures_cannot_be_listed(tiny, new_home, tmp_path):
    with quirky_registry(tmp_path / "registry", referrers=False) as registry:
        tiny(FILES).push(reference := f"{registry.address}/team/app:v1")
        new_home()
        registry.fail(400, times=99, path="/manifests/sha256-")
        assert cli("pull", reference).stderr.count(b"cannot list some signatures") == 1


def test_inspect_fetches_no_chunks(tiny, new_home, destination):
    built = tiny(FILES)
    built.push(destination)
    home = new_home()
    assert cli_json("inspect", destination) == built.inspect()
    assert not list((home / "packs").iterdir())


def test_two_platforms_become_an_index(tiny, new_home, destination):
    ids = {f"linux/{each}": tiny(architecture=each, name=each).id for each in (FOREIGN, NATIVE)}
    assert cli_json("push", FOREIGN, NATIVE, destination)["ids"] == ids
    new_home()
    assert smolpack.open(destination).platform == f"linux/{NATIVE}"
    assert smolpack.open(destination, platform=FOREIGN).id == ids[f"linux/{FOREIGN}"]
    assert smolpack.open(f"{destination}-linux-{FOREIGN}").id == ids[f"linux/{FOREIGN}"]
    assert (
        cli_json("pull", destination, "--platform", "all", "-o", "both.smolmachine")["ids"] == ids
    )
    new_home()
    assert {each.platform: each.id for each in smolpack.open_all("both.smolmachine")} == ids


def test_two_bundles_for_one_platform_are_refused(tiny):
    with pytest.raises(smolpack.UsageError, match="one bundle for each platform"):
        smolpack.push([tiny({"a": b"a"}), tiny({"b": b"b"})], "oci:layout")


def test_a_file_is_the_same_however_it_was_come_by(tiny, new_home, destination):
    tiny({**FILES, "earlier": noise(500_000, 1)})
    tiny(FILES, output="built.smolmachine").push(destination)
    new_home()
    smolpack.pull(destination, output="pulled.bin")
    assert Path("pulled.bin").read_bytes() == Path("built.smolmachine").read_bytes()
    assert noise(500_000, 1)[:64] not in Path("pulled.bin").read_bytes()


def test_a_file_is_a_tar_of_a_layout(tiny):
    built = tiny(output="app.smolmachine")
    Path("unpacked").mkdir()
    run("tar", "-xf", "app.smolmachine", "-C", "unpacked")
    with tarfile.open("app.smolmachine", "r:") as archive:
        assert [each.name for each in archive if each.isdir()] == ["blobs", "blobs/sha256"]
    assert smolpack.check("unpacked").ids == [built.id]
    run("tar", "-cf", "again.tar", "-C", "unpacked", ".")
    assert smolpack.check("again.tar").ids == [built.id]


def test_other_clients_read_and_carry_it(tiny, repository):
    need("skopeo")
    built = tiny(FILES, output="app.smolmachine")
    run(
        "skopeo",
        "copy",
        "--dest-tls-verify=false",
        "oci-archive:app.smolmachine",
        f"docker://{repository}:v1",
    )
    assert smolpack.check(f"{repository}:v1").ids == [built.id]

    built.push(f"{repository}:v2")
    client = oras.client.OrasClient(insecure=True)
    manifest = client.get_manifest(f"{repository}:v2")
    assert (
        digest(client.get_blob(f"{repository}:v2", manifest["config"]["digest"]).content)
        == built.id
    )


def test_packs_grow_so_that_the_manifest_stays_small(tiny, monkeypatch):
    monkeypatch.setattr(packs, "_SMALLEST_PACK", 1)
    tiny({f"f{number}": noise(66_000, number) for number in range(400)}).push("oci:layout")
    assert 50 < len(LayoutMaker("layout").read()["layers"]) < MAX_BLOBS
    assert smolpack.check("layout").chunks > 400


def test_a_tag_is_looked_up_afresh_unless_told_otherwise(tiny, repository):
    old, new = tiny({"v": b"1"}), tiny({"v": b"2"})
    with pytest.raises(smolpack.NotFoundError):
        smolpack.open(repository, pull="never")
    by_digest = f"{repository}@{old.push(repository).digest}"
    smolpack.pull(repository)
    new.push(repository)
    assert smolpack.open(repository).id == new.id
    assert (
        smolpack.open(repository, pull="missing").id
        == smolpack.open(repository, pull="never").id
        == old.id
    )
    assert smolpack.open(by_digest).id == old.id


def test_a_push_never_guesses_a_host(tiny):
    tiny(name="app")
    assert b"no default registry" in cli("push", "app", "team/app:v1", code=2).stderr


@pytest.mark.parametrize(("command", "label"), [("push", b"Pushing"), ("pull", b"Pulling")])
def test_bars_show_only_on_a_terminal(tiny, new_home, monkeypatch, command, label):
    monkeypatch.setenv("TERM", "xterm")
    tiny(FILES, output="app.smolmachine")
    arguments = [command, "app.smolmachine", *(["oci:layout"] if command == "push" else [])]
    new_home()
    assert label not in cli(*arguments).stderr
    new_home()
    ours, theirs = pty.openpty()
    done = subprocess.run([*SMOLPACK, *arguments, "--json"], stdout=subprocess.PIPE, stderr=theirs)
    shown = b""
    while label not in shown:
        os.set_blocking(ours, False)
        shown += os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert json.loads(done.stdout)["bytes_total"] > 2_000_000


def test_part_of_an_index_is_not_taken_for_the_whole(tiny, repository):
    smolpack.push([tiny(architecture=each) for each in (NATIVE, FOREIGN)], repository)
    smolpack.pull(repository, platform=FOREIGN)
    assert smolpack.open(repository, pull="missing").platform == f"linux/{NATIVE}"
    with pytest.raises(smolpack.NotFoundError, match="only some platforms"):
        smolpack.push(repository, "oci:mirror", pull="never")


def test_a_stray_file_does_not_hide_a_name(tiny):
    Path("app").write_text("#!/bin/sh")
    assert tiny(name="app").id == smolpack.open("app").id
