import gzip
import hashlib
import os
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import smolpack
from helpers import (
    SMALL_MACHINE,
    cli,
    fake_kernel,
    make_tar,
    need,
    need_file,
    part_bytes,
    tar_file,
)
from helpers.downloads import FOREIGN, NATIVE, packages
from smolpack.builder import debian
from smolpack.library.library import Library


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.paths.append(self.path)


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A stand-in for the snapshot archive."""
    (tmp_path / "archive").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "archive")
    ) as server:
        server.paths = []
        monkeypatch.setenv("SMOLPACK_SNAPSHOT_URL", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def serve(monkeypatch, files, place):
    """Pins the files as they are, since a Debian host may have fetched newer ones than ours."""
    pins = []
    for pin, file in zip(debian.PINS[NATIVE], files, strict=True):
        data = need_file(file).read_bytes()
        pins.append(
            debian.Pin(
                pin.path,
                len(data),
                hashlib.sha1(data).hexdigest(),
                hashlib.sha256(data).hexdigest(),
            )
        )
        path = Path("archive", place(pins[-1]))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    monkeypatch.setitem(debian.PINS, NATIVE, tuple(pins))
    return path


@pytest.fixture
def small_files(tmp_path):
    for name in ("kernel", "busybox"):
        (tmp_path / name).write_text(name)
    return [tmp_path / "kernel", tmp_path / "busybox"]


def test_the_snapshot_archive_gives_the_same_kit_and_is_asked_once(
    kits, new_home, archive, monkeypatch
):
    Path("Smolfile").touch()
    expected = smolpack.build().id
    serve(monkeypatch, packages(NATIVE), lambda pin: f"archive/debian/20260801T000000Z/{pin.path}")
    new_home()
    assert smolpack.build().id == smolpack.build().id == expected
    assert len(archive.paths) == 2
    for path in archive.paths:
        assert re.fullmatch(r"/archive/debian/\d{8}T\d{6}Z/pool/main/\w/[\w-]+/[\w.+-]+\.deb", path)


def test_the_archive_is_also_asked_by_sha1(archive, monkeypatch, small_files, tmp_path):
    serve(monkeypatch, small_files, lambda pin: f"file/{pin.sha1}")
    assert [path.read_text() for path in debian.fetch_packages(NATIVE, tmp_path)] == [
        "kernel",
        "busybox",
    ]


def test_a_package_that_is_not_the_pinned_one_is_refused(
    archive, monkeypatch, small_files, tmp_path
):
    serve(monkeypatch, small_files, lambda pin: f"file/{pin.sha1}").write_text("BUSYBOX")
    with pytest.raises(smolpack.DamagedError, match="SHA-256"):
        debian.fetch_packages(NATIVE, tmp_path)


def test_with_no_way_to_a_kit_the_error_says_what_to_do():
    Path("Smolfile").touch()
    assert b"--kit BUNDLE" in cli("build", code=1).stderr


@pytest.mark.parametrize("offers_pin", [True, False])
def test_apt_fetches_for_the_other_architecture_with_private_state(
    tmp_path, monkeypatch, offers_pin
):
    need("apt-get")
    kernel, busybox = debian.PINS[FOREIGN]
    os.mkdir("repository")
    stanzas = []
    for name in (kernel.package, busybox.package, "linux-image-newer", f"linux-image-{FOREIGN}"):
        Path("repository", f"{name}.deb").write_text(name)
        stanzas.append(
            f"Package: {name}\nVersion: 1\nArchitecture: {FOREIGN}\nFilename: ./{name}.deb\nSize: {len(name)}\n"
            f"SHA256: {hashlib.sha256(name.encode()).hexdigest()}\nDepends: linux-image-newer (= 1)\n"
        )
    Path("repository/Packages").write_text("\n".join(stanzas))
    Path("sources.list").write_text(f"deb [trusted=yes] copy:{tmp_path}/repository ./\n")
    Path("apt.conf").write_text(
        f'Dir::Etc::sourcelist "{tmp_path}/sources.list";\nDir::Etc::sourceparts "-";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    if offers_pin:
        pin = kernel._replace(sha256=hashlib.sha256(kernel.package.encode()).hexdigest())
        monkeypatch.setitem(debian.PINS, FOREIGN, (pin, busybox))
    fetched = debian.fetch_with_apt(FOREIGN, tmp_path)
    assert fetched.kernel.read_text() == (kernel.package if offers_pin else "linux-image-newer")
    assert fetched.busybox.read_text() == busybox.package


def test_one_build_for_both_platforms_and_its_kits_used_elsewhere(kits, new_home):
    Path("Smolfile").touch()
    both = smolpack.build_all(platforms=["linux/amd64", "linux/arm64"], output="both")
    assert part_bytes(both[0], "kernel").startswith(b"\x7fELF")
    assert part_bytes(both[1], "kernel")[56:60] == b"ARM\x64"
    kit_parts = [bundle.inspect()["parts"][:2] for bundle in both]
    new_home()
    image = make_tar("rootfs.tar", [tar_file("a")])
    cli(
        "build",
        "--image",
        image,
        "--kit",
        "both",
        "--platform",
        "linux/amd64,linux/arm64",
        "-t",
        "app",
    )
    assert [bundle.inspect()["parts"][:2] for bundle in smolpack.open_all("app")] == kit_parts
    assert len(smolpack.check().ids) == 2


def test_a_kernel_of_the_users(kits):
    Path("Smolfile").write_text(SMALL_MACHINE)
    default = smolpack.build(name="default")
    assert smolpack.build(kernel=packages(NATIVE).kernel).id == default.id
    Path("kernel.gz").write_bytes(gzip.compress(part_bytes(default, "kernel"), 1))
    assert smolpack.build(kernel="kernel.gz", kit="default").id == default.id

    with pytest.raises(smolpack.BuildError, match="modules are for"):
        smolpack.build(kernel=fake_kernel(Path(), NATIVE), kit="default")
    with pytest.raises(smolpack.BuildError, match=f"for {FOREIGN}, not linux/{NATIVE}"):
        smolpack.build(kernel=fake_kernel(Path(), FOREIGN))
    with pytest.raises(smolpack.UnsupportedError, match="not a Linux kernel"):
        smolpack.build(kernel="Smolfile")


def test_a_library_with_only_the_first_releases_kit_still_builds_offline(kits):
    library = Library(kits)
    library.database.run("UPDATE kits SET name = replace(name, '-containers', '')")
    Path("Smolfile").touch()
    assert b"older kit" in cli("build", ".").stderr
