import sqlite3
import subprocess
from contextlib import closing

import platformdirs
import pytest

import smolpack
from helpers import SMOLPACK, cli, cli_json, eventually, flip, noise, part_bytes
from smolpack.bundle.disk_cache import part_file
from smolpack.library import lookup, paths
from smolpack.library.library import Library

FILES = {"data": noise(1_000_000)}


def damage(home):
    flip(max((home / "packs").iterdir(), key=lambda path: path.stat().st_size), 100_000)


def pack_bytes(home):
    return sum(path.stat().st_size for path in (home / "packs").iterdir())


def test_bundles_lists_and_removes(tiny):
    first, second = tiny(name="a"), tiny(FILES, name="b:v1")
    tiny(name="also-a")
    listed = cli_json("bundles")
    assert [(each["id"], each["names"]) for each in listed] == [
        (second.id, ["b:v1"]),
        (first.id, ["a", "also-a"]),
    ]
    assert listed[0]["size"] > 1_000_000
    assert second.id[7:19].encode() in cli("bundles").stdout

    cli("bundles", "rm", "a", "nothing", code=4)
    cli("bundles", "rm", "a", second.id[7:19])
    assert [each.names for each in smolpack.bundles()] == [["also-a"]]


@pytest.mark.parametrize("name", ["example.com/a:v1", "oci:x", "", "a b", "../a", "sha256:abcdef"])
def test_a_name_cannot_pass_for_something_else(tiny, name):
    with pytest.raises(smolpack.UsageError):
        tiny(name=name)


def test_gc_frees_only_what_nothing_needs(tiny, home):
    unnamed = tiny({"u": noise(200_000, 1)})
    tiny({**FILES, "old": noise(3_000_000, 2)}, name="app")
    current = tiny(FILES, name="app")
    assert pack_bytes(home) > 4_200_000
    assert cli_json("gc")["bundles_removed"] == 1
    assert pack_bytes(home) < 1_300_000
    assert set(smolpack.check().ids) == {unnamed.id, current.id}


def test_gc_waits_for_a_command_at_work(tiny, tmp_path):
    tiny()
    with Library.default().in_use(), open("log", "wb") as log:
        collector = subprocess.Popen([*SMOLPACK, "gc"], stdout=log, stderr=log)
        eventually(lambda: "Waiting" in (tmp_path / "log").read_text())
        assert collector.poll() is None
    assert collector.wait() == 0


def test_damage_is_noticed_and_a_rebuild_mends_it(tiny, home):
    tiny(FILES, name="app")
    damage(home)
    assert b"app" in cli("check", code=3).stderr
    cli("push", "app", "oci:layout", code=3)
    tiny(FILES, name="app")
    cli("check")


@pytest.mark.parametrize("how", ["pull", "read", "lost pack"])
def test_a_damaged_chunk_is_fetched_again(tiny, new_home, how):
    built = tiny(FILES, output="app.smolmachine")
    rootfs = part_bytes(built, "rootfs")
    home = new_home()
    smolpack.pull("app.smolmachine")
    damage(home)
    if how == "lost pack":
        for path in (home / "packs").iterdir():
            path.unlink()
    if how == "pull":
        assert 0 < smolpack.pull("app.smolmachine").bytes_moved < 600_000
    else:
        assert part_bytes(smolpack.open(built.id), "rootfs") == rootfs
    assert smolpack.check().ids == [built.id]


@pytest.mark.parametrize("offset", [1024, 1_500_000], ids=["chunk", "hole"])
def test_check_drops_a_cached_disk_that_has_changed(tiny, offset):
    bundle = tiny({"zeros": bytes(2_000_000)})
    path = part_file(bundle._opened, "rootfs")
    smolpack.check()
    assert path.read_bytes() == part_bytes(bundle, "rootfs")
    flip(path, offset)
    smolpack.check()
    assert not path.exists()


def test_many_processes_do_the_same_job_at_once(tiny, new_home):
    built = tiny({"data": noise(20_000_000)}, output="app.smolmachine")
    new_home()
    jobs = [["pull", "app.smolmachine"], ["gc"], ["push", "app.smolmachine", "oci:layout"]] * 2
    processes = [subprocess.Popen([*SMOLPACK, *job], stdout=subprocess.DEVNULL) for job in jobs]
    assert [process.wait() for process in processes] == [0] * len(jobs)
    assert smolpack.check().ids == smolpack.check("layout").ids == [built.id]


def test_a_newer_library_is_left_alone(home):
    Library.default()
    with closing(sqlite3.connect(home / "library.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    assert b"version 99" in cli("bundles", code=1).stderr
    with pytest.raises(LookupError):
        lookup._ask("SELECT 1, 2")
    assert lookup.requires_trust()


@pytest.mark.parametrize("data_home", [None, "", "/elsewhere"])
def test_the_default_library_is_where_platformdirs_puts_it(monkeypatch, tmp_path, data_home):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("SMOLPACK_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    if data_home is not None:
        monkeypatch.setenv("XDG_DATA_HOME", data_home)
    assert paths.default_home() == platformdirs.user_data_path("smolpack")
