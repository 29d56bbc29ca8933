"""The same work in a volume, in a 9p volume and in /workspace, all in one running machine."""

import os
import random
import shutil
from pathlib import Path

import smolpack
from bench.machines import created, must_run
from bench.measurements import (
    GIT_STATUS,
    LARGE_READ,
    LARGE_WRITE,
    MB,
    NINE_P,
    SMALL_AGAIN,
    SMALL_COLD,
    USUAL,
    WORKSPACE,
    Measurement,
)
from bench.running import run, seconds_of
from helpers import downloads

_FOLDERS = {"smolpack": "/volume", NINE_P: "/9p", WORKSPACE: "/workspace"}
_FILES_PER_FOLDER, _FILE_SIZE = 50, 2000
_DROP_CACHES = "sync; echo 3 > /proc/sys/vm/drop_caches"
# Dropping the caches also drops these programs, and loading them is not what is measured.
_LOAD_PROGRAMS = "cat /dev/null; wc --version; dd --version"


def measure(bench):
    folders, megabytes = bench.amount(200), bench.amount(200)
    bench.fresh_library()
    smolpack.build(image=downloads.DEBIAN, name="app")
    _write_repository(Path("volume"), folders)
    run("tar", "-cf", "repository.tar", "-C", "volume", ".")
    shutil.copytree("volume", "9p")
    with created("sharing", volumes=["volume:/volume", "9p:/9p:9p"]) as machine:
        must_run(machine, "git", "config", "--global", "safe.directory", "*")
        unpack = ("tar", "-x", "--no-same-owner", "-C", "/workspace")
        must_run(machine, *unpack, stdin=Path("repository.tar").read_bytes())
        yield from _git_status(bench, machine)
        for _ in bench.rounds(3):
            for tool in _FOLDERS:
                yield from _small_files(machine, tool, max(folders // 10, 1))
            for tool in _FOLDERS:
                yield from _large_file(machine, tool, megabytes)


def _write_repository(root, folders):
    source = random.Random(0)
    for number in range(folders * _FILES_PER_FOLDER):
        path = root / f"src/{number // _FILES_PER_FOLDER}/{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source.randbytes(_FILE_SIZE // 2).hex())
        os.utime(path, (1e9, 1e9))  # git reads a file again if it is as new as the index
    for arguments in (
        ("init",),
        # A copy has other inodes and owners. With these, the index is valid in all three copies.
        ("config", "core.checkStat", "minimal"),
        ("config", "core.trustCtime", "false"),
        ("config", "gc.auto", "0"),
        ("add", "."),
        ("-c", "user.name=bench", "-c", "user.email=bench@example.com", "commit", "-m", "Add"),
        ("gc",),
    ):
        run("git", "-C", root, *arguments)


def _timed(machine, operation, tool, script, byte_count=None):
    seconds = seconds_of(must_run, machine, "sh", "-ec", script, workdir=_FOLDERS[tool])
    return Measurement(operation, USUAL, tool, seconds, byte_count)


def _drop_caches(machine):
    must_run(machine, "sh", "-ec", f"{_DROP_CACHES}; {_LOAD_PROGRAMS}")


def _git_status(bench, machine):
    script = 'changes=$(git status --porcelain); test -z "$changes"'
    for tool in _FOLDERS:
        _timed(machine, GIT_STATUS, tool, script)  # the first run fills the caches
    for _ in bench.rounds(3):
        for tool in _FOLDERS:
            yield _timed(machine, GIT_STATUS, tool, script)


def _small_files(machine, tool, folders):
    patterns = " ".join(f"src/{number}/*" for number in range(folders))
    script = f"test $(cat {patterns} | wc -c) = {folders * _FILES_PER_FOLDER * _FILE_SIZE}"
    _drop_caches(machine)
    yield _timed(machine, SMALL_COLD, tool, script)
    yield _timed(machine, SMALL_AGAIN, tool, script)


def _large_file(machine, tool, megabytes):
    size, blocks = megabytes * MB, f"bs={MB} count={megabytes} iflag=fullblock"
    yield _timed(machine, LARGE_WRITE, tool, f"dd if=/dev/zero of=large {blocks}", size)
    _drop_caches(machine)
    os.sync()
    read = f"case $(dd if=large of=/dev/null {blocks} 2>&1) in *'{size} bytes'*);; *) false; esac"
    yield _timed(machine, LARGE_READ, tool, read, size)
    must_run(machine, "rm", "large", workdir=_FOLDERS[tool])
