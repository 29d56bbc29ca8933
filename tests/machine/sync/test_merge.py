"""The merge against a model, and its writes to a real folder. No machine boots."""

import contextlib
import itertools
import os
import random
import shutil
import stat
from pathlib import Path

import pytest

import smolpack
from helpers import run
from helpers.needs import need
from helpers.trees import copy_of, make_tree, read_tree
from smolpack.guest.file_entry import Entry
from smolpack.library.library import Library
from smolpack.machine.host_paths import check_no_guest_symlink, guest_may_have_written
from smolpack.machine.sync import folder as host_side
from smolpack.machine.sync.apply import Options, apply_to_host
from smolpack.machine.sync.merge import (
    FOLDER,
    favouring_source,
    favouring_target,
    merge,
    with_versions,
)
from smolpack.machine.sync.versions import DRAFT, Scope, staged_in_index, version_of

SEED = int(os.environ["SMOLPACK_TEST_SEED"])


def random_tree(rng, depth=3):
    """A folder is a dict, and a file or a symlink is a text."""
    return {name: random_node(rng, depth) for name in "abc" if rng.random() < 0.6}


def random_node(rng, depth):
    if depth and rng.random() < 0.5:
        return random_tree(rng, depth - 1)
    return rng.choice(["1", "2", "3", "-> ..", "-> a"])


def edited(rng, tree, depth=3):
    result = {}
    for name in "abc":
        node, luck = tree.get(name), rng.random()
        if luck < 0.15:
            node = random_node(rng, max(depth, 0))
        elif luck < 0.25:
            node = None
        elif isinstance(node, dict):
            node = edited(rng, node, depth - 1)
        if node is not None:
            result[name] = node
    return result


def triples(count):
    for number in range(count):
        rng = random.Random(f"{SEED} {number}")
        base = random_tree(rng)
        yield base, edited(rng, base), edited(rng, base)


def flat(node, path=""):
    if not isinstance(node, dict):
        return {path: node}
    inner = (flat(child, f"{path}/{name}".lstrip("/")) for name, child in node.items())
    return {path: FOLDER} | {key: value for each in inner for key, value in each.items()}


def modelled(base, source, target):
    """What the target's node becomes. This works on whole trees, and the product on paths."""
    if source in (base, target):
        return target
    if target == base:
        return source
    was, comes, is_now = (isinstance(each, dict) for each in (base, source, target))
    if is_now and (was or comes):
        old, new = base if was else {}, source if comes else {}
        merged = {n: modelled(old.get(n), new.get(n), target.get(n)) for n in "abc"}
        kept = {name: node for name, node in merged.items() if node is not None}
        return kept if kept or comes else source
    # Both sides removed the old node, so the source's new one replaces nothing.
    return source if target is None and was != comes else target


def applied(base, source, target):
    merged = merge(base, source, target)
    new_base = with_versions(base, source, merged.changes + merged.settled)
    return new_base, with_versions(target, source, merged.changes), merged.conflicts


def test_the_merge_agrees_with_a_model_and_a_second_one_changes_nothing():
    seen = set()
    for trees in triples(3000):
        base, source, target = map(flat, trees)
        new_base, result, conflicts = applied(base, source, target)
        assert result == flat(modelled(*trees)), trees
        for path in base.keys() | source.keys() | target.keys():
            old, new, now = base.get(path), source.get(path), target.get(path)
            if now not in (old, None):
                assert result[path] == now, "the target's edit was lost"
            if new not in (old, result.get(path)) and (old, new) != (FOLDER, None):
                assert path in conflicts, "the source's edit was dropped silently"
        assert applied(new_base, source, result) == (new_base, result, conflicts), trees
        assert applied(new_base, source, source)[2] == [], "equal sides have no conflict"
        seen.add((bool(conflicts), result != target))
    assert len(seen) == 4


@pytest.mark.parametrize("favour", [favouring_source, favouring_target])
def test_a_preference_leaves_no_conflict_and_two_ways_make_the_sides_equal(favour):
    for trees in triples(2000):
        base, source, target = map(flat, trees)
        disputed = merge(base, source, target).conflicts
        base, result, conflicts = applied(favour(base, source, target), source, target)
        winner = source if favour is favouring_source else target
        assert [result.get(path) for path in disputed] == [winner.get(path) for path in disputed]
        assert conflicts == [], trees
        assert applied(base, result, source)[1:] == (result, []), trees


def files_of(tree):
    return {path: {} if node == FOLDER else node for path, node in flat(tree).items() if path}


def sync(base, copy, **options):
    library, mount = Library.default(), smolpack.Mount(os.path.realpath("host"), "/app")
    scope = Scope(library, mount, ["/app/hole"])
    return apply_to_host(library, mount, scope, copy, base.listing, Options(**options))


def conflicts_of(outcome):
    return {each.path.removeprefix("/app/"): each.conflict for each in outcome[0] if each.conflict}


def reset(files):
    shutil.rmtree("host", ignore_errors=True)
    make_tree("host", files)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(step):
    """After the kill, no clean-up has any effect."""
    calls = itertools.count()

    def guarded(real):
        def call(*arguments, **options):
            if next(calls) >= step:
                raise Killed
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for name in ("rename", "unlink", "rmdir", "mkdir", "symlink", "fchmod"):
            patch.setattr(host_side.os, name, guarded(getattr(os, name)))
        yield


def test_a_folder_ends_as_the_model_says_wherever_a_sync_is_killed():
    Library.default()
    for trees in triples(25):
        base, source = copy_of(files_of(trees[0])), copy_of(files_of(trees[1]))
        reset(files_of(modelled(*trees)))
        expected = read_tree("host")
        reset(files_of(trees[2]))
        planned = sync(base, source, dry_run=True)
        for step in itertools.count():
            reset(files_of(trees[2]))
            finished = None
            with killed_at(step):
                finished = sync(base, source)
            assert conflicts_of(sync(base, source)).keys() == conflicts_of(planned).keys(), trees
            assert read_tree("host") == expected, trees
            if finished:
                assert finished == planned
                break


def test_a_folder_with_files_can_become_a_symlink():
    reset({"a/b": "1"})
    sync(copy_of({"a/b": "1"}), copy_of({"a": "-> a"}))
    assert read_tree("host") == {"a": "-> a"}


def before_each_write(monkeypatch, action):
    real = host_side.HostFolder.remove_drafts
    monkeypatch.setattr(host_side.HostFolder, "remove_drafts", lambda self: (action(), real(self)))


def test_a_file_that_changes_after_the_plan_is_not_overwritten(monkeypatch):
    base = {"edit": "1", "gone": "1", "folder/a": "1"}
    late = {"edit": "x", "gone": "x", "new": "x", "folder/b": "x", "made/a": "x"}
    reset(base)
    before_each_write(monkeypatch, lambda: make_tree("host", late))
    outcome = sync(copy_of(base), copy_of({"edit": "2", "new": "2", "made/a": "2", "fine": "2"}))
    assert conflicts_of(outcome).keys() == {"edit", "gone", "new", "folder", "made", "made/a"}
    assert read_tree("host") == late | {"fine": "2"}
    assert outcome.base.keys() == {"", "edit", "gone", "folder", "fine"}


@pytest.mark.parametrize("is_late", [False, True])
def test_a_symlink_on_the_host_leads_no_write_outside(monkeypatch, is_late):
    def swap():
        shutil.rmtree("host/sub")
        os.remove("host/file")
        make_tree("host", {"sub": "-> ../outside", "file": "-> ../outside/a"})

    base = {"sub/a": "1", "sub/b": "1", "file": "1"}
    reset(base)
    make_tree("outside", {"a": "1", "b": "1"})
    before_each_write(monkeypatch, swap) if is_late else swap()
    outcome = sync(copy_of(base), copy_of({"sub/a": "2", "sub/new": "2", "file": "2"}))
    assert conflicts_of(outcome).keys() >= {"sub/a", "sub/new", "file"}
    assert read_tree("outside") == {"a": "1", "b": "1"}


def test_a_folder_that_becomes_a_symlink_after_its_check_is_not_entered(monkeypatch):
    make_tree("outside", {})
    os.mkdir("host")
    library, mount = Library.default(), smolpack.Mount(os.path.realpath("host"), "/app")
    monkeypatch.setattr(
        host_side, "check_volume_path", lambda _: (os.rmdir("host"), os.symlink("outside", "host"))
    )
    with pytest.raises(smolpack.Error, match="host"):
        host_side.HostFolder(mount, Scope(library, mount, ()))


def test_what_arrives_is_harmless_and_counts_as_a_guests():
    reset({"private": "1", "hole/kept": "1", f"{DRAFT}": "from a killed sync"})
    os.chmod("host/private", 0o640)
    files = {"private": "1", "new": "2", "link": "-> /etc", "Smolfile": "", "x" * 255: "2"}
    files |= {"hole/kept": "2", ".git/index.lock": ""}
    sync(copy_of({"private": "1"}), copy_of(files, modes={"private": 0o7777, "new": 0o7777}))
    assert sorted(os.listdir("host")) == [
        ".git",
        "Smolfile",
        "hole",
        "link",
        "new",
        "private",
        "x" * 255,
    ]
    assert (Path("host/hole/kept").read_text(), os.listdir("host/.git")) == ("1", [])
    modes = [stat.S_IMODE(os.stat(f"host/{name}").st_mode) for name in ("private", "new")]
    assert modes == [0o750, 0o755]
    assert guest_may_have_written(Library.default(), os.path.realpath("host/Smolfile"))
    with pytest.raises(smolpack.UsageError, match="a guest could have made"):
        check_no_guest_symlink(Library.default(), "host/link", ())


def test_names_that_differ_only_in_case_do_not_overwrite_each_other(monkeypatch):
    """This stands in for macOS, by folding the case of every name that is given to the kernel."""
    reset({"readme": "host", "old": "1"})
    for module in ("machine.sync.folder", "machine.copy.host"):
        monkeypatch.setattr(f"smolpack.{module}.to_bytes", lambda name: name.lower().encode())
    copy = copy_of({"README": "2", "OLD": "1", "Link": "-> ..", "link/escaped": "2"})
    assert conflicts_of(sync(copy_of({"old": "1"}), copy)).keys() == {
        "README",
        "link",
        "link/escaped",
    }
    assert read_tree("host") == {"readme": "host", "old": "1", "link": "-> .."}
    assert not os.path.exists("escaped")


@pytest.mark.parametrize(("version", "ids"), [(2, "sha1"), (3, "sha1"), (4, "sha1"), (2, "sha256")])
def test_a_git_index_changes_only_with_what_is_staged(version, ids):
    def index_after(script):
        run("sh", "-ec", f"cd repo; {script}")
        data = Path("repo/.git/index").read_bytes()
        assert staged_in_index(data)
        return data, version_of(".git/index", Entry("", "file", 0, 0o644, 0, 0, 0), [data])

    need("git")
    make_tree("repo", {"a": "1", "folder/a long name": "1", "folder/b": "1", "later": "1"})
    first = index_after(
        f"git init -q --object-format={ids}; git add a folder; "
        + "git add -N later; " * (version == 3)
        + f"git update-index --index-version {version}"
    )
    refreshed = index_after("touch -d 2001-01-01 a; git status; git write-tree")
    assert (refreshed[0] != first[0], refreshed[1]) == (True, first[1])
    scripts = ["echo 2 > a; git add a", "chmod +x a; git add a", "git mv folder/b folder/c"]
    assert len({first[1], *(index_after(each)[1] for each in scripts)}) == 4
