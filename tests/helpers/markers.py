"""A pytest plugin that marks each test by what it needs, and holds the test to its markers.

A test gets a marker if its code, its fixtures or their helpers name a function of `needs.py`.
While a test runs, stubs on PATH replace the programs that its markers do not cover.
"""

import inspect
import os
import shlex
import tempfile
from functools import cache
from pathlib import Path

import pytest

from helpers import needs

MARKERS = {
    "vm": "needs QEMU's system emulator",
    "download": "needs a file that tests/helpers/downloads.py fetches",
    "tool": "needs a system program, such as e2fsck or cosign",
    "root": "needs root",
    "namespaces": "needs Linux's user namespaces",
    "slow": "needs no VM or download, but takes too long for --fast",
}
NOT_FAST = {"vm", "download", "slow"}

_GIVEN_BY = {
    needs.need: {"tool"},
    needs.need_qemu: {"vm", "tool"},
    needs.need_file: {"download"},
    needs.need_root: {"root"},
    needs.need_namespaces: {"namespaces", "tool"},
}
# Any test may use the shell, coreutils and tar.
_TOOLS = """
    actionlint age age-keygen apt-get cosign crane debugfs dnsmasq docker-registry dpkg-deb dumpe2fs
    e2fsck fsck.erofs git ip mkfs.erofs mkfs.ext4 mmdebstrap mount node nsenter openssl oras ps qemu-img qemu-io
    rsync scp sftp shellcheck skopeo ssh ssh-add ssh-agent ssh-keygen sshd systemd-analyze tinyproxy umoci unshare weed zstd
"""
_PROGRAMS = {"vm": needs.QEMU, "tool": _TOOLS.split()}
_TESTS = Path(__file__).parents[1]
_STUBS = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption(
        "--fast",
        action="store_true",
        help="run only the tests that need no VM or download, and skip those that lack a tool",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    needs.current.is_fast = config.option.fast
    scratch = tempfile.TemporaryDirectory(prefix="stubs")
    config.add_cleanup(scratch.cleanup)
    config.stash[_STUBS] = Path(scratch.name)
    _write_stubs(Path(scratch.name))


def _write_stubs(folder):
    """A stub leaves a record, since the test may swallow its failure, or run it in a child."""
    for marker, programs in _PROGRAMS.items():
        (folder / marker).mkdir()
        for program in programs:
            record = f"echo {marker} {program} >> {shlex.quote(str(folder / 'used'))}"
            (folder / marker / program).write_text(f"#!/bin/sh\n{record}\nexit 127\n")
            (folder / marker / program).chmod(0o755)


def _names(code):
    inner = (_names(each) for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*inner)


def _is_ours(thing):
    file = Path(getattr(inspect.getmodule(thing), "__file__", None) or "")
    return file.name.startswith("test_") or file.is_relative_to(_TESTS)


@cache
def _named_by(thing):
    """List the functions and classes of tests/ that a function or a class refers to."""
    if inspect.isclass(thing):
        found = [*vars(thing).values(), *thing.__bases__]
    else:
        names = _names(thing.__code__)
        found = [thing.__globals__.get(name) for name in names]
        modules = [each for each in found if inspect.ismodule(each) and _is_ours(each)]
        found += [vars(module).get(name) for module in modules for name in names]
    return _our_code(found)


def _our_code(things):
    routines = (each for each in things if inspect.isroutine(each) or inspect.isclass(each))
    found = (each if inspect.isclass(each) else inspect.unwrap(each) for each in routines)
    return [
        each
        for each in found
        if hasattr(each, "__code__") or inspect.isclass(each)
        if _is_ours(each)
    ]


def derive_markers(*code):
    """Return the markers that these functions call for, themselves or through their helpers."""
    waiting, seen, markers = _our_code(code), set(), set()
    while waiting:
        thing = waiting.pop()
        if thing in _GIVEN_BY:
            markers |= _GIVEN_BY[thing]
        elif thing not in seen:
            seen.add(thing)
            waiting += _named_by(thing)
    return markers


def markers_of(item):
    return {mark.name for mark in item.iter_markers()}


def pytest_itemcollected(item):
    definitions = item._fixtureinfo.name2fixturedefs.values()
    fixtures = [each.func for overrides in definitions for each in overrides]
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    given = getattr(item.function, "hypothesis", None)
    test = given.inner_test if given else item.function
    for name in sorted(derive_markers(test, *fixtures, *parameters) - markers_of(item)):
        item.add_marker(name)


def pytest_collection_modifyitems(config, items):
    if config.option.fast:
        config.hook.pytest_deselected(items=[each for each in items if markers_of(each) & NOT_FAST])
        items[:] = [each for each in items if not markers_of(each) & NOT_FAST]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    markers = markers_of(item)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(needs.current, "markers", markers)
        for marker in _PROGRAMS.keys() - markers:
            patch.setenv("PATH", str(item.config.stash[_STUBS] / marker), prepend=os.pathsep)
        return (yield)


@pytest.hookimpl(wrapper=True)
def _check_stubs(item):
    used = item.config.stash[_STUBS] / "used"
    try:
        return (yield)
    finally:
        if used.exists():
            marker, program = used.read_text().split()[:2]
            used.unlink()
            needs.fail_unmarked(marker, program)


pytest_runtest_setup = pytest_runtest_call = pytest_runtest_teardown = _check_stubs
