"""A build that cannot work is refused before the work, in little memory, and changes nothing."""

import gzip
import os
import tarfile
from pathlib import Path

import pytest

import smolpack
from helpers import LayoutMaker, cli, fake_kernel, make_tar, member, tar_bytes, tar_file
from helpers.downloads import NATIVE
from helpers.memory import less_than
from smolpack.limits import GIB, MIB
from smolpack_registry import archive
from smolpack_registry.errors import StoreError
from smolpack_registry.server.passwords import read_htpasswd


def sparse(name, size):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).touch()
    os.truncate(name, size)
    return Path(name)


def build_with(kernel_file):
    smolpack.build(image=make_tar("image.tar", [tar_file("a")]), kernel=kernel_file)


def test_a_vast_kernel_is_refused_unread(tiny):
    tiny()
    with less_than(16 * MIB), pytest.raises(smolpack.UnsupportedError, match="vast is larger"):
        build_with(sparse("vast", 8 * GIB))
    with pytest.raises(smolpack.UnsupportedError, match="not a regular file"):
        build_with("/dev/zero")
    with pytest.raises(smolpack.NotFoundError, match="kernel"):
        smolpack.build(image="missing.tar", kernel="missing")


def test_a_small_kernel_takes_little_memory(tiny):
    tiny()
    with less_than(64 * MIB):
        assert tiny({"other": b""}).inspect()["kernel"] == "0.0.0-test"


def package(*members):
    data = tar_bytes(members)
    Path("linux.deb").write_bytes(b"!<arch>\n%-48s%-10d`\n" % (b"data.tar", len(data)) + data)
    return "linux.deb"


def test_a_vast_kernel_in_a_package_is_refused_unread(tiny):
    tiny()
    holes = {"GNU.sparse.size": str(2 * GIB), "GNU.sparse.map": "0,1"}
    vast = member("boot/vmlinuz-1", tarfile.REGTYPE, b"a", pax_headers=holes)
    with less_than(16 * MIB), pytest.raises(smolpack.UnsupportedError, match="is larger"):
        build_with(package(vast))


def test_modules_have_one_limit_together(tmp_path, monkeypatch):
    monkeypatch.setattr("smolpack.builder.modules.MAX_KIT_PART", MIB)
    image = tar_file("boot/vmlinuz-1", fake_kernel(tmp_path, NATIVE).read_bytes())
    module = gzip.compress(b"a" * MIB)
    modules = [tar_file(f"lib/virtio_{name}.ko.gz", module) for name in ("pci", "balloon")]
    with pytest.raises(smolpack.UnsupportedError, match="modules is larger"):
        build_with(package(image, *modules))


def test_logins_are_not_read_without_limit():
    with pytest.raises(StoreError, match="is larger than"):
        read_htpasswd(sparse("htpasswd", 17 * MIB))
    login = ["login", "127.0.0.1:1", "-u", "a", "--password-stdin"]
    assert b"password is larger" in cli(*login, stdin=b"a" * MIB, code=2).stderr
    sparse("docker/config.json", 5 * MIB)
    assert b"is larger than" in cli("logout", "127.0.0.1:1", code=1).stderr


def image_with(value):
    layout = LayoutMaker("image")
    layout.tag(layout.image([tar_bytes([tar_file("a")])], process={"Env": [f"A={value}"]}))
    return layout


@pytest.mark.parametrize(
    ("value", "words"),
    [("a" * MIB, "has room"), ("\udcff", "not valid")],
    ids=["large", "not UTF-8"],
)
def test_an_images_settings_are_refused_before_its_layers_are_read(value, words):
    layout = image_with(value)
    layout.path(layout.layers[0]).unlink()
    with pytest.raises(smolpack.Error, match=words):
        smolpack.build(image="image")


def test_settings_that_do_not_fit_together_are_refused_before_the_kit_is_fetched():
    image_with("a" * (MIB - 200_000))
    Path("Smolfile").write_text(f'image = "./image"\nenv = ["B={"b" * 120_000}"]')
    with pytest.raises(smolpack.UnsupportedError, match="has room"):
        smolpack.build()


def test_a_file_that_cannot_be_written_leaves_the_name_as_it_was(tiny, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    first = tiny(name="app")
    monkeypatch.setattr(archive, "write_archive", full)
    with pytest.raises(smolpack.Error, match="space"):
        tiny({"other": b""}, name="app", output="out")
    assert smolpack.open("app").id == first.id


def test_from_does_not_ignore_a_key(tiny):
    smolpack.Machine.create(tiny(), name="packed")
    with pytest.raises(smolpack.UsageError, match="no other input"):
        smolpack.build(from_machine="packed", verify_key="key.pub")
