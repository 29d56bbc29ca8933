import json
import os
import stat
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import smolpack
from helpers import cli, cli_json, fake_kernel, make_tar, noise, tar_file, tar_symlink
from helpers.downloads import NATIVE
from helpers.guides import examples, run_python, run_shell
from helpers.views import OPAQUE, redirect, tree, whiteout, with_disks
from smolpack.bundle.diff import changes
from smolpack.fs import inode_read, overlay
from smolpack.fs.content import InMemory, Sparse
from smolpack.fs.tree import Node, new_symlink

IMAGE = {
    "etc/kept": b"kept",
    "etc/edited": b"old",
    "etc/gone": b"gone",
    "opt/hidden": b"hidden",
    "srv/old/inner/file": b"moved",
    "dev/covered": b"covered",
}


def sparse(size, *runs):
    """Each run is an offset and the bytes there."""
    data = b"".join(each for _, each in runs)
    starts = [sum(len(each) for _, each in runs[:at]) for at in range(len(runs))]
    placed = [(offset, len(each), at) for (offset, each), at in zip(runs, starts, strict=True)]
    return Node(stat.S_IFREG | 0o644, size=size, content=Sparse(InMemory(data), placed))


def summary(found):
    return {each.path: " ".join([each.status, *each.aspects]) for each in found}


@pytest.fixture
def worked(tiny):
    upper = {
        "etc": {"edited": b"new", "gone": whiteout(), "up": new_symlink(b"../../../workspace")},
        "opt": tree({"fresh": b"fresh"}, xattrs=OPAQUE),
        "srv": {"old": whiteout(), "new": tree({}, xattrs=redirect(b"old"))},
        "loop": new_symlink(b"/loop"),
    }
    workspace = {
        "notes": b"0123456789",
        "sub": {"\x1b[2J\n": b"", "host": new_symlink(b"/etc/kept")},
    }
    return with_disks(tiny(IMAGE), upper, workspace, workdir="/workspace")


def test_the_disks_are_merged(worked):
    assert [path for path, entry in worked.walk("/") if entry.kind == "file"] == [
        *("/etc/edited", "/etc/kept", "/opt/fresh", "/srv/new/inner/file"),
        *("/workspace/notes", "/workspace/sub/\x1b[2J\n"),
    ]
    assert worked.read_file("/etc/edited") == b"new"
    assert worked.read_file("/etc/up/sub/host") == b"kept"
    assert worked.read_file("/etc/up/../srv/new/inner/file") == b"moved"
    assert [worked.read_file("notes", *span) for span in ((8,), (2, 3), (99,))] == [
        b"89",
        b"234",
        b"",
    ]
    assert [each.name for each in worked.list_dir()] == ["notes", "sub"]
    assert worked.list_dir("sub")[1].target == "/etc/kept"
    for path in (
        "/etc/gone",
        "/opt/hidden",
        "/srv/old",
        "/dev/covered",
        "/loop",
        "notes/",
        "/work",
    ):
        with pytest.raises(smolpack.NotFoundError, match="is not in the bundle"):
            worked.read_file(path)
    with pytest.raises(smolpack.Error, match="is a folder"):
        worked.stream_file("/etc")
    with pytest.raises(smolpack.Error, match="not a folder"):
        worked.list_dir("notes")
    for arguments in (("",), ("a\0",), ("\ud800",), ("notes", -1)):
        with pytest.raises(smolpack.UsageError):
            worked.read_file(*arguments)


def test_a_mount_point_may_be_a_symlink(tmp_path):
    members = [tar_file("var/dev/covered"), tar_file("srv/app/a", b"a")]
    members += [tar_symlink("dev", "var/dev"), tar_symlink("workspace", "srv/app")]
    built = smolpack.build(
        image=make_tar("image.tar", members), kernel=fake_kernel(tmp_path, NATIVE)
    )
    assert (built.list_dir("/var/dev"), built.read_file("/workspace/a")) == ([], b"a")
    assert summary(built.diff(with_disks(built, workspace={}))) == {"/srv/app/a": "removed"}


def test_the_commands(worked, tiny):
    assert cli("cat", worked.id, "/workspace/notes").stdout == b"0123456789"
    assert b"not in the bundle" in cli("cat", worked.id, "/etc/gone", code=4).stderr
    assert cli("files", worked.id, "sub").stdout.decode().splitlines() == [
        "-rw-r--r--     0     0           0 2000-01-01T00:00:00Z \\x1b[2J\\n",
        "lrwxrwxrwx     0     0           9 2000-01-01T00:00:00Z host -> /etc/kept",
    ]
    listed = cli_json("files", worked.id, "/srv", "-r")
    assert [each["path"] for each in listed] == [
        "/srv/new",
        "/srv/new/inner",
        "/srv/new/inner/file",
    ]
    assert [each["size"] for each in cli_json("files", worked.id, "notes")] == [10]
    plain = tiny(IMAGE).id
    assert cli("diff", plain, worked.id, "/etc").stdout.decode().splitlines() == [
        "changed  /etc/edited  (content)",
        "removed  /etc/gone",
        "added    /etc/up",
    ]
    assert cli_json("diff", plain, worked.id, "/etc/gone") == [
        {"path": "/etc/gone", "status": "removed", "kind": "file", "aspects": []}
    ]
    cli("diff", plain, worked.id, "/misspelt", code=4)
    cli("extract", worked.id, "/srv/new", "-o", "made/here")
    assert Path("made/here/new/inner/file").read_bytes() == b"moved"


def test_names_that_are_not_utf8_survive_json(tiny):
    bundle = with_disks(tiny(), workspace={b"\xff": b"x"})
    (listed,) = json.loads(cli("files", bundle.id, "/workspace", "--json").stdout)
    assert bundle.read_file(listed["path"]) == b"x"
    assert cli_json("diff", tiny().id, bundle.id)[0]["path"] == listed["path"]


def test_diff_tells_changes_apart(tiny):
    before = dict.fromkeys(["content", "mode", "owner", "same", "time", "xattrs"], b"1")
    before |= {"link": new_symlink(b"a"), "type": {"inside": b""}, "quiet": {}}
    before["holes"] = sparse(99999, (50000, b"x"))
    after = {
        "content": tree(b"2", mtime_ns=5),
        "mode": tree(b"1", mode=stat.S_IFREG | 0o4755),
        "owner": tree(b"1", gid=3),
        "same": b"1",
        "time": tree(b"1", mtime_ns=5),
        "xattrs": tree(b"1", xattrs={b"user.a": b""}),
        "link": new_symlink(b"b"),
        "type": b"",
        "quiet": tree({}, mtime_ns=5),
        "holes": bytes(50000) + b"x" + bytes(49998),
        "new": {"inside": b""},
    }
    old, new = (with_disks(tiny(), workspace=each) for each in (before, after))
    expected = {
        name: f"changed {name}" for name in ("content", "mode", "owner", "time", "xattrs", "type")
    }
    expected |= {
        "link": "changed content",
        "type/inside": "removed",
        "new": "added",
        "new/inside": "added",
    }
    assert summary(old.diff(new)) == {f"/workspace/{name}": each for name, each in expected.items()}
    assert list(changes(old._opened, new._opened, "/nowhere")) == old.diff(old) == []


def test_what_a_start_leaves_is_no_change(tiny):
    mount_points = {name: {} for name in ("dev", "proc", "run", "sys", "tmp", "workspace")}
    copied_up = tree(
        b"kept", mtime_ns=1_600_000_000 * 10**9, xattrs={b"trusted.overlay.origin": b"x"}
    )
    started = with_disks(
        tiny(IMAGE), tree(mount_points | {"etc": {"kept": copied_up}}, mtime_ns=7), {}
    )
    assert tiny(IMAGE).diff(started) == []


def test_diff_sees_another_rootfs_under_the_same_delta(tiny):
    upper = {
        "top": tree({"moved": tree({}, xattrs=redirect(b"/a"))}, xattrs=OPAQUE),
        "a": whiteout(),
    }
    old, new = (with_disks(tiny({"a/file": data}), upper) for data in (b"1", b"2"))
    assert summary(old.diff(new)) == {"/top/moved/file": "changed content"}


blocks = st.dictionaries(st.integers(0, 40), st.sampled_from([0, 1, 2]), max_size=4)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(blocks, blocks, st.integers(0, 70000))
def test_content_is_compared_wherever_it_lies(tiny, first, edits, shift):
    def file_of(values):
        return sparse(
            41 * 4096, *((at * 4096, bytes([n]) * 4096) for at, n in sorted(values.items()))
        )

    one, other = file_of(first), file_of(first | edits)
    old = with_disks(tiny(), workspace={"f": one})
    new = with_disks(tiny(), workspace={"a": noise(shift), "f": other})
    assert new.read_file("/workspace/f") == other.read()
    assert bool(old.diff(new, "/workspace/f")) == (one.read() != other.read())


def test_extract_keeps_holes_and_modes_and_stays_in_its_folder(tiny, tmp_path, caplog):
    outside = tmp_path / "outside"
    outside.mkdir()
    first = {
        "escape": new_symlink(os.fsencode(outside)),
        "file": new_symlink(os.fsencode(outside / "file")),
        "vast": sparse(1 << 40, (1 << 39, b"middle")),
        "program": tree(b"p", mode=stat.S_IFREG | 0o4750, mtime_ns=5 * 10**9),
        "pipe": Node(stat.S_IFIFO | 0o600),
    }
    with_disks(tiny(), workspace=first).extract("/workspace/.", "out")
    assert sorted(os.listdir("out")) == ["escape", "file", "program", "vast"]
    assert "skipped /workspace/pipe:" in caplog.text
    vast, program = os.stat("out/vast"), os.stat("out/program")
    assert (vast.st_size, vast.st_blocks < 1000) == (1 << 40, True)
    assert (program.st_mode & 0o7777, program.st_mtime) == (0o750, 5)

    second = with_disks(tiny(), workspace={"escape": {"inside": b"x"}, "file": b"x"})
    second.extract("/workspace/file", "out")
    with pytest.raises(smolpack.Error, match="cannot replace"):
        second.extract("/workspace/escape", "out")
    with pytest.raises(smolpack.DamagedError, match="bad or repeated name"):
        with_disks(tiny(), workspace={"../outside/x": b"x"}).extract("/workspace/.", "out")
    assert (os.listdir(outside), Path("out/file").read_bytes()) == ([], b"x")


def test_only_what_is_read_is_fetched(tiny, new_home):
    image = tiny({"large": noise(3 << 20, 1), "etc/small": b"small"})
    data = {"large": noise(6 << 20, 2), "z": {"notes": b"notes"}}
    with_disks(image, workspace=data).push("oci:store:1")
    with_disks(image, workspace=data | {"z": {"notes": b"other"}}).push("oci:store:2")

    def cost(action):
        new_home()
        bundles = [smolpack.open(f"oci:store:{tag}") for tag in "12"]
        return action(*bundles), sum(each._opened.remote.bytes_moved for each in bundles)

    for action, expected in (
        (lambda old, _: old.read_file("/workspace/z/notes"), b"notes"),
        (lambda old, _: old.read_file("/etc/small"), b"small"),
        (
            lambda old, _: old.read_file("/workspace/large", 3 << 20, 9),
            data["large"][3 << 20 :][:9],
        ),
        (lambda old, _: len(list(old.walk("/workspace"))), 3),
        (lambda old, new: summary(old.diff(new)), {"/workspace/z/notes": "changed content"}),
    ):
        result, moved = cost(action)
        assert (result, moved < 400_000) == (expected, True)
    _, moved = cost(lambda old, _: old.extract("/workspace", "out"))
    assert (Path("out/workspace/large").read_bytes(), moved < 7 << 20) == (data["large"], True)
    assert smolpack.bundles() == []


def test_the_manuals_examples(tiny):
    for step in "12":
        with_disks(tiny(), workspace={"notes.md": step.encode()}).save(f"step{step}.smolcheckpoint")
    shown = run_shell(examples("docs/files.md", "sh")[0])
    assert shown.endswith(b"2changed  /workspace/notes.md  (content)\n")
    assert Path("results/workspace/notes.md").read_bytes() == b"2"
    results = {"smolpack": smolpack}
    run_python(*examples("docs/files.md", "python")[1:], names=results)
    assert (b"".join(results["blocks"]), results["paths"]) == (b"2", ["/workspace/notes.md"])


@pytest.mark.parametrize("shape", ["deep", "whiteouts"])
def test_deep_paths_and_whiteouts_count_towards_the_limit_on_files(tiny, monkeypatch, shape):
    upper = dict.fromkeys(map(str, range(100)), tree(b"") if shape == "deep" else whiteout())
    for _ in range(20 if shape == "deep" else 1):
        upper = {"d" * 255: upper}
    base = tiny()
    bundle = with_disks(base, upper)
    monkeypatch.setattr(overlay, "MAX_FILES", 1000 if shape == "deep" else 90)
    for read in (bundle.walk, lambda path: base.diff(bundle, path)):
        with pytest.raises(smolpack.UnsupportedError, match="files"):
            list(read("/"))


def test_the_folders_that_one_path_passes_through_share_the_limit_on_files(tiny, monkeypatch):
    bundle = tiny({f"{folder}/{number}/f": b"" for folder in "abc" for number in range(40)})
    monkeypatch.setattr(inode_read, "MAX_FILES", 100)
    assert bundle.read_file("/a/0/../../b/0/f") == b""
    with pytest.raises(smolpack.UnsupportedError, match="files"):
        bundle.read_file("/a/0/../../b/0/../../c/0/f")


def linked(*groups):
    """The letters of a group are the names of one file. All files are alike."""
    return {name: node for group in groups for node in [tree(b"same")] for name in group}


@pytest.mark.parametrize(
    ("before", "after", "changed"),
    [
        (["a", "b", "c"], ["ab", "c"], "ab"),
        (["ab", "c"], ["a", "b", "c"], "ab"),
        (["ab", "cd"], ["ac", "bd"], "bcd"),
        (["ab", "cd"], ["cd", "ab"], ""),
    ],
)
def test_a_change_that_is_only_of_hard_links_is_seen(tiny, before, after, changed):
    old = with_disks(tiny(), workspace=linked(*before))
    new = with_disks(tiny(), workspace=linked(*after), size=2 << 30)
    assert [(each.path, each.aspects) for each in old.diff(new)] == [
        (f"/workspace/{name}", ("links",)) for name in changed
    ]
