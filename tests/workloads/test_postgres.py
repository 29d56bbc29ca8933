"""PostgreSQL, from an image that is laid out like the official one."""

import time
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, cli, eventually, need
from helpers.downloads import debian_image

pytestmark = pytest.mark.timeout(1200)

DOCKERFILE = """
FROM base
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
RUN rm -rf /var/lib/postgresql/15 /etc/postgresql /run/postgresql \\
 && install -d -o postgres -g postgres -m 3777 /var/run/postgresql \\
 && install -d -o postgres -g postgres -m 1777 "$PGDATA"
COPY --chmod=755 entrypoint /usr/local/bin/
USER postgres
VOLUME /var/lib/postgresql/data
HEALTHCHECK --interval=2s --start-period=5m --start-interval=2s CMD pg_isready -q
STOPSIGNAL SIGINT
ENTRYPOINT ["entrypoint"]
CMD ["postgres"]
"""
ENTRYPOINT = """#!/bin/sh -e
chmod 700 "$PGDATA"
[ -s "$PGDATA/PG_VERSION" ] || initdb --auth=trust --locale=C
exec "$@"
"""


def await_health(name):
    machine = smolpack.Machine.get(name)
    while (info := machine.info()).health == "starting" and info.exit_code is None:
        time.sleep(0.5)
    assert info.health == "healthy", cli("logs", name).stdout.decode()


def sql(name, statement):
    return cli("exec", name, "--", "psql", "-qAtc", statement).stdout.decode().split()


def rows(name):
    await_health(name)
    return sql(name, "select word from words order by word")


def test_rows_survive_a_stop_a_checkpoint_and_a_new_bundle(named):
    need("mmdebstrap")
    Path("app").mkdir()
    Path("app/Dockerfile").write_text(DOCKERFILE)
    Path("app/entrypoint").write_text(ENTRYPOINT)
    base = debian_image("postgres", ["postgresql-15"])
    cli("build", "app", "--build-context", f"base={base}", "--no-net", "-t", "postgres")
    # The machine runs an image, as it would if that came from a registry.
    cli("export", "postgres", "--format", "image", "-o", "postgres.tar")
    Path("Smolfile").write_text(f'{SMALL_MACHINE}image = "./postgres.tar"\nstop_timeout = 120')
    cli("boot", "-s", "Smolfile", "--name", "db", "-d")
    await_health("db")
    sql("db", "create table words (word text); insert into words values ('a')")

    # After SIGTERM, the server would wait for this session, and be killed.
    cli("exec", "-d", "db", "--", "psql", "-c", "select pg_sleep(9999)")
    eventually(
        lambda: sql("db", "select 1 from pg_stat_activity where wait_event = 'PgSleep'"), 120
    )
    cli("stop", "db")
    log = cli("logs", "db").stdout
    assert b"received fast shutdown request" in log
    assert b"database system is shut down" in log
    cli("start", "db")
    assert rows("db") == ["a"]

    sql("db", "insert into words values ('b')")
    saved = smolpack.Machine.get("db").checkpoint().id
    sql("db", "insert into words values ('c')")
    cli("boot", saved, "--name", "copy", "-d")
    assert rows("copy") == ["a", "b"]
    cli("stop", "copy")

    Path("app/Dockerfile").write_text(DOCKERFILE + "ENV RELEASE=2")
    cli("build", "app", "--build-context", f"base={base}", "--no-net", "-t", "postgres")
    cli("update", "db", "--bundle", "postgres", "--cpus", "1", "--memory", "512")
    assert rows("db") == ["a", "b", "c"]
    assert cli("exec", "db", "--", "printenv", "RELEASE").stdout == b"2\n"
