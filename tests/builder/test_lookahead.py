"""Large files are compressed while an image's tars are still being listed."""

import shutil

import pytest

import smolpack
from helpers import LayoutMaker, eventually, fake_kernel, noise, tar_bytes, tar_file
from helpers.downloads import NATIVE
from smolpack.builder import lookahead, rootfs

KEPT, DELETED = noise(1_300_001, 1), noise(600_000, 2)


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Return the bundle, and how many of its chunks were ready in advance."""
    maker = LayoutMaker(tmp_path / "image")
    lower = [tar_file("deleted", DELETED), tar_file("zeros", bytes(700_000) + b"x")]
    layers = [tar_bytes(lower), tar_bytes([tar_file(".wh.deleted"), tar_file("kept", KEPT)])]
    image, ready = maker.tag(maker.image(layers)), []

    def take_when_idle(cut):
        content = cut.pieces[0].content if cut.pieces else None
        if worker := getattr(content, "lookahead", None):
            worker._files.put(None)
            eventually(lambda: not worker._worker.is_alive())
        ready.append(packed := lookahead.take_packed(cut))
        return packed

    def with_cores(cores, image=image):
        ready.clear()
        monkeypatch.setattr(lookahead, "usable_cores", lambda: cores)
        bundle = smolpack.build(image=image, kernel=fake_kernel(tmp_path, NATIVE))
        return bundle, sum(map(bool, ready))

    monkeypatch.setattr(rootfs, "take_packed", take_when_idle)
    return with_cores


@pytest.mark.parametrize(("room", "expected"), [(1 << 30, 4), (700_000, 2)])
def test_the_bundle_is_the_same_however_far_it_got(build, new_home, monkeypatch, room, expected):
    plain, ready = build(1)
    assert ready == 0
    new_home()
    monkeypatch.setattr(lookahead, "_MOST_HELD", room)
    bundle, ready = build(2)
    assert (bundle.id, ready, bundle.read_file("/kept")) == (plain.id, expected, KEPT)
    smolpack.check(bundle)


def test_an_archives_layers_leave_the_room_to_their_files(build, tmp_path, monkeypatch):
    restart = lookahead.Lookahead.restart

    def restart_when_full(worker):
        eventually(lambda: worker._room <= 0)
        restart(worker)

    monkeypatch.setattr(lookahead, "_MOST_HELD", 700_000)
    monkeypatch.setattr(lookahead.Lookahead, "restart", restart_when_full)
    assert build(2, shutil.make_archive("archive", "tar", tmp_path / "image"))[1] == 2


def test_the_library_gets_no_deleted_file_and_no_second_copy(build, home):
    build(2), build(2)
    stored = b"".join(path.read_bytes() for path in (home / "packs").iterdir())
    assert (stored.count(KEPT[1000:1100]), stored.count(DELETED[1000:1100])) == (1, 0)
