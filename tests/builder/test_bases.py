"""A bundle as a base image."""

import gzip
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import LayoutMaker, cli, fake_kernel, noise, tar_bytes, tar_file
from helpers.downloads import FOREIGN, NATIVE
from helpers.quirky_registry import quirky_registry
from helpers.views import redirect, tree, whiteout, with_disks
from smolpack.api.create import prepare
from smolpack.builder import rootfs
from smolpack.bundle.opened import OpenedBundle
from smolpack.format.config import Lineage, encode_config
from smolpack.fs.tree import walk
from smolpack.guest.setup import hosts_file
from smolpack.library.library import Library
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import Health, Network, Requests
from smolpack.stores.registry import RegistryAddress
from smolpack_registry.errors import RefusedError


def build(path=None, **options):
    return smolpack.build(path, **{"kernel": fake_kernel(Path(), NATIVE), **options})


def from_dockerfile(text, **options):
    Path("app").mkdir(exist_ok=True)
    Path("app/Dockerfile").write_text(text)
    return build("app", **options)


def files_of(bundle):
    nodes = list(walk(rootfs.read(bundle._opened)))[1:]
    return {b"/".join(path).decode(): node.read() for path, node, _ in nodes}


@pytest.fixture
def hosted(tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        yield registry


def test_every_way_to_name_a_bundle_gives_the_same_result(tiny, hosted):
    base = tiny(name="base", output="base.smolmachine")
    base.push("oci:layout:v1")
    base.push("oci:only")
    base.push(remote := f"{hosted.address}/base:v1")
    short = base.id[7:19]
    for source in ("library:base", base.id, short, "base.smolmachine", "oci:layout:v1", remote):
        assert build(image=source).id == base.id
    assert build(image="only").id == base.id
    Path("Smolfile").write_text('image = "base.smolmachine"\n')
    assert build().read_file("/hello") == b"hello\n"
    for name in ("library:base", short, remote, "given"):
        text = f"FROM {name}\nCOPY --from={name} /hello /again\n"
        built = from_dockerfile(text, build_contexts={"given": "base.smolmachine"})
        assert files_of(built) == {"hello": b"hello\n", "again": b"hello\n"}
    for name in ("base.smolmachine", "./base.smolmachine", "oci:layout:v1"):
        with pytest.raises(smolpack.DockerfileError, match="cannot name the host's"):
            from_dockerfile(f"FROM {name}\n")


def test_an_image_costs_one_download_of_its_manifest(hosted):
    layout = LayoutMaker(hosted.root / "image")
    layout.tag(layout.image([tar_bytes([tar_file("a")])]))
    build(image=f"{hosted.address}/image")
    assert len(hosted.seen("GET", "/manifests/")) == 1


def test_a_bare_name_means_docker_hub(tiny, monkeypatch):
    class Hub:
        def get_manifest(self, _):
            raise RefusedError("the registry refused", "Log in.")

    monkeypatch.setattr(RegistryAddress, "open", lambda *_, **__: Hub())
    tiny(name="alpine")
    with pytest.raises(smolpack.TransferError, match="write library:alpine"):
        build(image="alpine")
    with pytest.raises(smolpack.TransferError, match=r"Dockerfile:1: .*\nLog in"):
        from_dockerfile("FROM debian\n")
    with pytest.raises(smolpack.NotFoundError, match="no bundle called 'debian'"):
        build(image="library:debian")


def test_the_three_disks_are_merged(tiny):
    image = tiny({"kept": b"1", "gone": b"2", "old/a": b"3", "changed": b"4"})
    upper = {
        "gone": whiteout(),
        "old": whiteout(),
        "new": tree({"b": b"5"}, xattrs=redirect(b"old")),
        "changed": b"6",
    }
    base = with_disks(image, upper, tree({"work": b"7"}, uid=9))
    built = build(image=base.id)
    expected = {"kept": b"1", "changed": b"6", "new": b"", "new/a": b"3", "new/b": b"5"}
    assert files_of(built) == expected | {"workspace": b""}
    assert built.read_file("/workspace/work") == b"7"
    assert built._opened.config.parts.keys() == {"kernel", "initramfs", "rootfs", "workspace"}
    assert rootfs.read(built._opened).children[b"workspace"].uid == 9
    for data in (b"8", b"9"):  # the step cache must tell bases apart by any disk
        other = with_disks(image, upper, {"work": data})
        copied = from_dockerfile(f"FROM scratch\nCOPY --from={other.id} /workspace/work /\n")
        assert files_of(copied) == {"work": data}


@pytest.mark.parametrize("hosts", [None, b"", b"10.1.1.1 db"])
def test_what_the_launcher_wrote_is_left_out(tiny, hosts):
    image = tiny({"a": b"1"} | ({} if hosts is None else {"etc/hosts": hosts}))
    etc = {"hosts": hosts_file(hosts or b"", "agent"), "resolv.conf": b""}
    upper = {name: {} for name in ("proc", "sys", "dev", "tmp", "run", "workspace")} | {"etc": etc}
    assert build(image=with_disks(image, upper, {}).id).id == image.id
    etc["hosts"] += b"10.2.2.2 added\n"
    kept = build(image=with_disks(image, upper).id).read_file("/etc/hosts")
    assert kept.endswith(b"\n10.2.2.2 added\n")
    assert b"agent" not in kept


def test_a_push_sends_only_what_is_new(tiny, hosted, new_home):
    files = {f"file{number}": noise(100_000, number) for number in range(30)}
    tiny(files).push(base := f"{hosted.address}/app:base")
    new_home()
    built = from_dockerfile(f"FROM {base}\nCOPY Dockerfile /\n")
    assert built.push(f"{hosted.address}/app:next").bytes_moved < 150_000
    assert built.read_file("/file7") == files["file7"]


def test_only_an_images_settings_are_passed_on(tiny):
    passed = {"env": ("A=1", "PATH=/bin"), "entrypoint": ("e",), "cmd": ("c",), "user": "7"}
    passed |= {"workdir": "/", "stop_signal": 2}
    requests = Requests(
        ("./src:/src", "/data"), ("8080:80", "53/udp"), (Secret("A", "env", "B"),), True
    )
    health = Health(("true",), interval=3)
    others = {"network": Network(), "requests": requests, "health": health, "memory": 999}
    base = with_disks(tiny(), **passed, **others)
    expected = replace(tiny()._opened.config.settings, **passed)
    assert build(image=base.id)._opened.config.settings == expected
    assert from_dockerfile(f"FROM {base.id}\n")._opened.config.settings == replace(
        expected, health=health, requests=Requests(("/data",), ("80", "53/udp"))
    )


def test_labels_the_shell_and_triggers_reach_a_dockerfile():
    text = 'FROM scratch\nLABEL a=b\nSHELL ["/x", "-y"]\nONBUILD COPY Dockerfile /triggered\n'
    from_dockerfile(text, name="base")
    built = from_dockerfile("FROM library:base\nCMD go\n")
    config = built._opened.config
    assert (config.labels, config.settings.cmd) == ({"a": "b"}, ("/x", "-y", "go"))
    assert "triggered" in files_of(built)
    assert not config.onbuild


def test_what_cannot_be_a_base(tiny):
    with pytest.raises(smolpack.UnsupportedError, match="`init` steps have not run"):
        build(image=with_disks(tiny(), init=("true",)).id)
    from_dockerfile(f"FROM {tiny(output='file').id}\n", cache_to="oci:cache")
    with pytest.raises(smolpack.UnsupportedError, match="is a build cache"):
        build(image="oci:cache")
    with pytest.raises(smolpack.NotFoundError, match=f"Dockerfile:1: .*is for linux/{FOREIGN}"):
        from_dockerfile(f"FROM {tiny(architecture=FOREIGN).id}\n")
    Path("file.gz").write_bytes(gzip.compress(Path("file").read_bytes()))
    with pytest.raises(smolpack.UnsupportedError, match="compressed"):
        build(image="file.gz")
    assert b"pipe" in cli("build", "--image", "-", stdin=Path("file").read_bytes(), code=1).stderr


def test_a_key_and_the_trust_policy_check_a_base(tiny, new_home, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    alice, eve = smolpack.keygen("alice"), smolpack.keygen("eve")
    tiny(output="signed", sign_key=alice.private)
    new_home()
    given = {"build_contexts": {"base": "signed"}}
    from_dockerfile("FROM base\n", verify_key=alice.public, **given)
    with pytest.raises(smolpack.UntrustedError):  # although the step is cached
        from_dockerfile("FROM base\n", verify_key=eve.public, **given)
    with pytest.raises(smolpack.UsageError, match="uses none of them"):
        build(image="tiny.tar", verify_key=alice.public)
    with pytest.raises(smolpack.UsageError, match="uses none of them"):
        from_dockerfile("FROM scratch\nRUN never\n", verify_key=alice.public)
    smolpack.trust_add(eve.public)
    smolpack.trust_require(True)
    with pytest.raises(smolpack.UntrustedError, match="trust require"):
        build(image="signed")
    smolpack.trust_add(alice.public)
    build(image="signed")


def test_a_result_keeps_its_bases_encryption(tiny, new_home):
    bob = smolpack.keygen("bob", encryption=True)
    tiny(output="sealed", encrypt_to=bob.public)
    new_home()
    with pytest.raises(smolpack.IdentityError):
        build(image="sealed")
    text = "FROM scratch\nCOPY --from=base /hello /copied\n"
    given = {"build_contexts": {"base": "sealed"}, "identity": bob.private}
    child = from_dockerfile(text, **given)
    for each in (child, build(image=child.id, copy=["bob.pub:/"])):
        with pytest.raises(smolpack.UsageError, match="arrived encrypted"):
            each.push("oci:out")
    with pytest.raises(smolpack.UsageError, match=r"arrived encrypted.*\n.*without --cache-to"):
        from_dockerfile(text, cache_to="oci:cache", **given)
    assert not Path("cache").exists()
    from_dockerfile(text, cache_to="oci:cache", encrypt_to=bob.public, **given)


def test_a_result_of_a_confidential_checkpoint_is_confidential(tiny):
    opened = tiny()._opened
    lineage = Lineage("2020-01-01T00:00:00Z", confidential=True)
    config = encode_config(replace(opened.config, kind="checkpoint", checkpoint=lineage))
    opened.library.add(config, origin=None)
    text = f"FROM {OpenedBundle(opened.library, config).id}\n"
    child = from_dockerfile(text)
    for each in (child, build(image=child.id, copy=["app:/"])):
        with pytest.raises(smolpack.UsageError, match="confidential"):
            each.push("oci:out", no_encrypt=True)
        with pytest.raises(smolpack.UsageError, match="confidential"):
            each.save("out")
    with pytest.raises(smolpack.UsageError, match="confidential"):
        from_dockerfile(text, cache_to="oci:cache")


@pytest.mark.parametrize("source", ['image = "library:base"', '[smolpack]\ndockerfile = "file"'])
def test_boot_builds_again_when_a_name_moves(tiny, monkeypatch, source):
    from smolpack.builder import assemble

    def booted():
        return smolpack.Bundle(prepare(Library.default(), None, None, {}).admitted.bundle)

    monkeypatch.setenv("SMOLPACK_KIT", tiny().id)
    tiny({"version": b"1"}, name="base")
    Path("app").mkdir()
    Path("app/Smolfile").write_text(source)
    Path("app/file").write_text("ARG PLACE=library\nFROM $PLACE:base\n")
    monkeypatch.chdir("app")
    assert booted().read_file("/version") == b"1"
    tiny({"version": b"2"}, name="base")
    assert booted().read_file("/version") == b"2"
    tiny(name="unrelated")
    monkeypatch.setattr(assemble, "build_bundles", None)
    assert booted().read_file("/version") == b"2"


def test_a_real_machines_state_is_a_base(named):
    with smolpack.boot("busybox", name="source", cpus=1, memory=512, net=True) as machine:
        machine.exec(["sh", "-c", "echo 1 >/new; echo 2 >/workspace/work; rm /bin/vi"])
        base = smolpack.build(from_machine="source")
    built = smolpack.build(image=base.id)
    before, after = files_of(smolpack.open("busybox")), files_of(built)
    assert after.keys() ^ before.keys() == {"new", "workspace", "bin/vi"}
    assert built.read_file("/workspace/work") == b"2\n"
    Path("Smolfile").write_text('cpus = 1\nmemory = 512\n[smolpack]\ndockerfile = "file"\n')
    Path("file").write_text(f"FROM {base.id}\nRUN cat /new /workspace/work >/both\n")
    assert smolpack.build().read_file("/both") == b"1\n2\n"
