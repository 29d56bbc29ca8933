"""git and SQLite in a volume, used from both sides."""

import shlex
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from helpers import need
from volumes.interpreter import PROGRAMS
from volumes.user import guest_shell, host_shell

GIT = """export GIT_CONFIG_GLOBAL=/dev/null GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a EMAIL=a@example.com
"""
ROWS = 40


@pytest.mark.parametrize("user", ["0", "1000"])
def test_git_works_from_both_sides(machines, python_bundle, folder, user):
    need("git")
    machine = machines.boot(python_bundle, f"{folder.host}:/v", user=user)

    def in_guest(script):
        return guest_shell(machine, f"{GIT}cd /v; {script}")

    def on_host(script):
        return host_shell(GIT + script, folder.host)

    on_host("""git init -q origin; cd origin; mkdir src; for n in $(seq 30); do echo $n > src/$n; done
        echo true > run; chmod +x run; ln -s src/1 link; git add .; git commit -qm first""")
    status = "cd clone; git status --porcelain"
    assert in_guest(f"git clone -q origin clone; {status}") == on_host(status) == ""

    # The size changes too. When two sides see different owners, git can miss an edit of the same
    # size that is made within a second of the last one, even on a local disk.
    on_host("cd clone; echo edited > src/1; rm src/2; chmod -x run; touch new")
    changes = " M run\n M src/1\n D src/2\n?? new\n"
    assert in_guest(status) == on_host(status) == changes

    in_guest("cd clone; git add -A; git mv src lib; git commit -qm second; git gc -q --prune=now")
    assert in_guest(status) == on_host(status) == ""
    on_host("cd clone; git fsck --strict; git revert --no-edit HEAD; git gc -q --prune=now")
    history = in_guest(f"{status}; git fsck --strict; git log --format=%s; cat link; ./run")
    assert history == 'Revert "second"\nsecond\nfirst\n1\n'


@pytest.mark.parametrize(
    ("journal", "writers"),
    [
        ("delete", ["host", "guest", "guest"]),
        ("truncate", ["host", "guest"]),
        ("wal", ["guest", "guest"]),
    ],
)
def test_sqlite_writers_take_turns(machine, folder, journal, writers):
    shutil.copy(PROGRAMS / "insert_rows.py", folder.host)
    with closing(sqlite3.connect(folder.host / "db")) as database:
        database.execute(f"PRAGMA journal_mode = {journal}")
        database.execute("CREATE TABLE rows (number INTEGER UNIQUE, writer, turn, filler)")

    def write(number, side):
        arguments = f"-S insert_rows.py db {number} {ROWS} {len(writers)} {journal}"
        if side == "host":
            return host_shell(f"{shlex.quote(sys.executable)} {arguments}", folder.host)
        return guest_shell(machine, f"python3 {arguments}", folder.guest)

    with ThreadPoolExecutor() as pool:
        modes = list(pool.map(write, range(len(writers)), writers))
    assert modes == [f"{journal}\n"] * len(writers)
    with closing(sqlite3.connect(folder.host / "db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        counts = database.execute("SELECT count(*) FROM rows GROUP BY writer").fetchall()
        assert counts == [(ROWS,)] * len(writers)
