"""What becomes of an image's HEALTHCHECK and VOLUME. None of these boots."""

import json
import stat
import tarfile
from pathlib import Path

import pytest

import smolpack
from helpers import LayoutMaker, cli, fake_kernel, need, run, save_part, tar_bytes, tar_file
from helpers.downloads import NATIVE
from helpers.views import describe_view, tree, whiteout, with_disks
from smolpack import Health
from smolpack.builder.rebase.assemble import rebase

CHECK = {"Test": ["CMD-SHELL", "a b"], "Interval": 2 * 10**9, "StartPeriod": 10**9, "Retries": 4}
HEALTH = Health(("/bin/sh", "-c", "a b"), 2, None, 1, 4, 5)
PROCESS = {
    "Healthcheck": CHECK,
    "Volumes": {name: {} for name in ("/data/", "logs", "/run", "/sys/fs/cgroup", "/proc/a")},
    "ExposedPorts": {"not a port": {}},
}


def layout(process=PROCESS):
    maker = LayoutMaker("layout")
    files = [tar_file("data/seed"), tar_file("run/db/seed"), tar_file("tmp/seed")]
    return maker.tag(maker.image([tar_bytes(files)], process=process))


def build(image, smolfile="", **options):
    Path("Smolfile").write_text(smolfile)
    kernel = fake_kernel(Path(), NATIVE)
    return smolpack.build("Smolfile", image=image, kernel=kernel, **options)


def declared(bundle):
    config = bundle._opened.config
    return config.settings.health, config.settings.requests.volumes, config.image_volumes


def test_every_kind_of_source_has_them(repository):
    need("skopeo")
    expected = HEALTH, ("/data", "/logs"), ("/data", "/logs")
    assert declared(build(layout())) == expected
    for target in ("oci-archive:oci.tar", f"docker://{repository}:1"):
        run("skopeo", "copy", "--dest-tls-verify=false", "oci:layout:latest", target)
    assert declared(build("oci.tar")) == expected
    assert declared(build(f"{repository}:1", plain_http=True)) == expected
    Path("Dockerfile").write_text("FROM base")
    layout(PROCESS | {"ExposedPorts": {}})
    options = {"dockerfile": "Dockerfile", "build_contexts": {"base": "./layout"}}
    assert declared(build(None, **options)) == expected
    Path("Dockerfile").write_text("FROM base\nHEALTHCHECK NONE")
    assert declared(build(None, **options))[0] is None


def test_an_export_has_them_and_can_be_built_again():
    bundle = build(layout(), 'volumes = ["/own"]\nsmolpack.labels = ["a=b"]')
    assert (
        b"cannot store" not in cli("export", bundle.id, "--format", "image", "-o", "a.tar").stderr
    )
    with tarfile.open("a.tar") as archive:
        (listed,) = json.load(archive.extractfile("manifest.json"))
        assert json.load(archive.extractfile(listed["Config"]))["config"]["Labels"] == {"a": "b"}
        with tarfile.open("docker.tar", "w") as older:  # what `docker save` wrote before OCI
            for name in ("manifest.json", listed["Config"], *listed["Layers"]):
                older.addfile(archive.getmember(name), archive.extractfile(name))
    for name in ("a.tar", "docker.tar"):
        again = build(name)
        assert declared(again)[:2] == (HEALTH, ("/data", "/logs", "/own"))
        assert again.read_file("/run/db/seed") == again.read_file("/tmp/seed") == b""


@pytest.mark.parametrize(
    ("check", "smolfile", "expected"),
    [
        ({"Test": ["NONE"]}, "", None),
        ({"Test": ["NONE", "a"]}, "", None),
        ({"Test": []}, "", None),
        ({"Test": "malformed"}, "", None),
        ({"Test": ["CMD", "a", "b"]}, "", Health(("a", "b"))),
        (CHECK, "health = { exec = ['own'] }", Health(("own",))),
        (CHECK, "health = { exec = [], retries = 1 }", Health()),
        (CHECK, "health = { retries = 1 }", Health(HEALTH.exec, 2, None, 1, 1, 5)),
    ],
)
def test_the_forms_of_a_check_and_overrides(check, smolfile, expected):
    assert declared(build(layout({"Healthcheck": check}), smolfile))[0] == expected


def test_a_volume_that_a_smolfile_requests_is_not_the_images():
    base = build(layout(), 'volumes = ["/data"]')
    assert declared(base)[2] == ("/logs",)
    Path("Dockerfile").write_text("FROM base")
    contexts = {"base": "library:" + base.id.removeprefix("sha256:")}
    assert declared(build(None, dockerfile="Dockerfile", build_contexts=contexts))[2] == ("/logs",)


def test_volumes_replace_the_folders_of_a_new_bundle(tiny):
    paths = ["/data", "/data/inner", "/empty", "/tmp", "/run/a", "/root/db", "/gone/db", "/home"]
    Path("Smolfile").write_text(f"volumes = {paths}")
    old = tiny(
        dict.fromkeys(["data/seed", "data/deleted", "root/db/a"], b"old"), smolfile="Smolfile"
    )
    data = tree({"row": b"own", "deleted": whiteout()}, uid=70, mode=stat.S_IFDIR | 0o700)
    row = {"row": b"own"}
    upper = {"data": data, "empty": {}, "tmp": row, "run": {"a": row}, "gone": {"db": row}}
    upper |= {"root": {"db": {"a": b"own"}, "note": b"own"}, "home": {"dev": row}, "lost": b""}
    machine = with_disks(old, upper)
    names = ["data/seed", "data/added", "empty/added", "root/db/a", "home/added", "run/b", "gone"]
    new = tiny(dict.fromkeys(names, b"new"))

    result = rebase(new._opened, machine._opened, machine._opened)
    assert (result.left_behind, result.conflicts) == (["/empty/", "/lost"], [])
    bundle = smolpack.Bundle(result.bundle)
    need("e2fsck")
    assert b"?" not in run("e2fsck", "-fn", save_part(bundle, "delta", "delta"))
    # The new bundle declares no volume, and they still survive a second change.
    again = smolpack.Bundle(rebase(new._opened, result.bundle, result.bundle).bundle)
    for each in (bundle, again):
        for path in ("/data", "/tmp", "/run/a", "/root", "/gone", "/home"):
            assert describe_view(each, path) == describe_view(machine, path)
        assert [(e.uid, e.mode) for e in each.list_dir("/") if e.name == "data"] == [(70, 0o700)]
        assert each.read_file("/empty/added") == each.read_file("/run/b") == b"new"
    other = smolpack.Bundle(rebase(new._opened, machine._opened).bundle)  # as --workspace-from does
    assert other.read_file("/data/seed") == b"new"
