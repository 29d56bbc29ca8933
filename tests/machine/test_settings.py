"""Labels, `pid1`, `idle_action` and `on_start`, as they are stored. None of these boots."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import smolpack
from helpers import cli
from helpers.machines import create

SMOLFILE = """
[smolpack]
pid1 = true
idle_action = "suspend"
labels = ["team=web", "tier=1"]
on_start = ["bundle"]
"""


def test_flags_override_the_bundle_and_travel_in_a_checkpoint(tiny):
    Path("Smolfile").write_text(SMOLFILE)
    bundle = tiny(smolfile="Smolfile")
    assert bundle._opened.config.requires == ("pid1",)
    said = cli("export", bundle.id, "--format", "image", "-o", "a.tar").stderr
    assert b"settings: on_start, pid1, idle_action\n" in said
    machine = create(bundle)

    def saved():
        return smolpack.open(machine.checkpoint().id)._opened.config

    assert saved().requires == ("pid1",)
    steps = ("--on-start", "a b", "--on-start", "c")
    cli("update", "agent", "--no-pid1", "--idle-action", "stop", *steps, "--label", "tier=a=b")
    cli("update", "agent", "--label", "own=", "--remove-label", "team")
    config = saved()
    found = config.settings
    assert (found.pid1, found.idle_action, found.on_start) == (False, "stop", ("a b", "c"))
    assert (found.labels_by_key, config.requires) == ({"tier": "a=b", "own": ""}, ())
    with pytest.raises(smolpack.NotFoundError, match="no label team"):
        machine.update(remove_labels=["team"])
    machine.update(labels={"team": "db"}, remove_labels=["own", "tier"])
    assert machine.info().settings.labels == ("team=db",)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"idle_action": "sleep"}, "'sleep' is not one of stop, suspend"),
        ({"pid1": "yes"}, "pid1"),
        ({"on_start": ["a\0"]}, "on_start"),
        ({"on_start": ["\udcff"]}, "UTF-8"),
        ({"labels": ["a=b"]}, "must map"),
        ({"labels": {"a=b": "c"}}, "equals sign"),
        ({"labels": {"": "c"}}, "KEY=value"),
        ({"labels": {"a b": "c"}}, "KEY=value"),
        ({"labels": {"a": "\x1b[2J"}}, "printable"),
        ({"labels": {"a": "x" * 20_000}}, "labels take more"),
    ],
)
def test_bad_values_are_refused(tiny, options, words):
    with pytest.raises(smolpack.UsageError, match=words):
        create(tiny()).update(**options)


@pytest.mark.parametrize(
    "options",
    [{"pid1": True}, {"idle_action": "suspend"}, {"labels": {"a": "b"}}, {"docker_socket": True}],
)
def test_a_release_that_would_drop_a_setting_is_kept_out_of_the_library(tiny, home, options):
    def version():
        with closing(sqlite3.connect(home / "library.db")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    machine = create(tiny())
    machine.update(on_start=["true"])
    assert version() == 1
    machine.update(**options)
    assert version() == 2
