"""A volume must give the same results as /workspace, for random sequences of file operations."""

import json
import os
import stat
import zlib

import pytest

from volumes.interpreter import PROGRAMS
from volumes.user import guest_shell

IS_LONG = os.environ.get("SMOLPACK_TEST_VOLUMES") == "all"
USERS = {"root": [0], "a user": [1000], "several users": [0, 0, 1000, 1001]}


@pytest.fixture(scope="module")
def compare(machine):
    for name in ("differential.py", "operations.py"):
        machine.write_file(f"/tmp/{name}", (PROGRAMS / name).read_text())

    def run(tested, users, turn=0, sequences=15 if IS_LONG else 5, most_failures=4):
        options = {
            "seed": f"{os.environ['SMOLPACK_TEST_SEED']} {turn}",
            "users": users,
            "sequences": sequences,
            "length": 200 if IS_LONG else 100,
            "most_failures": most_failures,
        }
        script = f"python3 -S /tmp/differential.py {tested} /workspace '{json.dumps(options)}'"
        return json.loads(guest_shell(machine, script))

    return run


@pytest.mark.parametrize("turn", range(4 if IS_LONG else 1))
@pytest.mark.parametrize("who", USERS)
def test_a_volume_behaves_like_the_workspace(compare, folder, who, turn):
    report = compare(folder.guest, USERS[who], turn)
    if report["failures"]:
        pytest.fail("\n\n".join(report["failures"]), pytrace=False)
    outcomes = report["outcomes"]
    assert outcomes["returned"] > outcomes["failed"] / 2 > 0
    for name, tree in report["trees"].items():
        check_host_folder(folder.host / name, tree)


def test_the_comparison_notices_a_filesystem_that_differs(compare, guest):
    assert guest("libc.mount(b'none', b'/mnt', b'ramfs', 0, None)") == 0  # it has no xattrs
    (failure,) = compare("/mnt", [0], most_failures=1)["failures"]
    assert "uid 0, umask" in failure


def check_host_folder(root, tree):
    paths = {str(path.relative_to(root)): path for path in [root, *root.rglob("*")]}
    assert sorted(paths) == sorted(tree)
    for name, path in paths.items():
        status, in_guest = path.lstat(), tree[name]
        kind, mode = in_guest["mode"][0], stat.filemode(status.st_mode)
        assert (status.st_uid, status.st_gid) == (os.getuid(), os.getgid()), name
        assert mode[0] == (kind if kind in "dl" else "-"), name
        assert status.st_ino == paths[in_guest["same as"]].lstat().st_ino, name
        assert in_guest["mtime"] in ("recent", status.st_mtime_ns), name
        if kind == "l":
            assert zlib.crc32(os.fsencode(os.readlink(path))) == in_guest["content"], name
        elif kind != "d":
            assert not status.st_mode & (stat.S_ISUID | stat.S_ISGID), name
            assert zlib.crc32(path.read_bytes()) == in_guest.get("content", zlib.crc32(b"")), name
        if in_guest["mode"] in ("-rw-r--r--", "-rwxr-xr-x", "-rw-------", "drwxr-xr-x"):
            assert mode == in_guest["mode"], name
