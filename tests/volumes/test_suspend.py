"""A suspended machine whose process has locks and a database in a volume."""

from volumes import interpreter
from volumes.test_resume import LOCKS, open_files, write_to


def test_a_suspend_keeps_locks_unless_the_host_has_used_the_file(
    machines, python_bundle, folder, host
):
    machine = open_files(machines, python_bundle, folder.host)
    process = interpreter.detached(machine)
    process("lock('fcntl', fds['fcntl'], 'unlock', 0, 2)")
    process("import sqlite3; db = sqlite3.connect('db', isolation_level=None)")
    script = "PRAGMA journal_mode = WAL; CREATE TABLE t(n); BEGIN; INSERT INTO t VALUES (1)"
    process(f"db.executescript({script!r}) and None")
    machines.cli("suspend", machine.name)
    machines.start(machine.name)
    assert write_to(process, LOCKS) == dict.fromkeys(LOCKS, 1)
    for kind in LOCKS:
        assert host.attempt(f"lock({kind!r}, rw({kind!r}))") == "EAGAIN"
    assert host("conflict(rw('fcntl'))") == (2, 0)
    process("db.executescript('INSERT INTO t VALUES (2)') and None")
    count = "sqlite3.connect('inner/db').execute('SELECT count(*) FROM t').fetchone()"
    assert host(f"import sqlite3; {count}") == (2,)

    machines.cli("suspend", machine.name)
    fork = machines.fork(machine)
    assert write_to(interpreter.detached(fork), LOCKS) == dict.fromkeys(LOCKS, "ESTALE")
    host("lock('flock', rw('flock'))")
    (folder.host / "fcntl").write_text("edited")
    machines.start(machine.name)
    assert write_to(process, LOCKS) == {"flock": "ESTALE", "fcntl": "ESTALE", "ofd": 1}
    assert host("lock('fcntl', rw('fcntl'))") == "done"
