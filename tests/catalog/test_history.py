from pathlib import Path

import pytest

import smolpack
from helpers import cli, cli_json
from helpers.quirky_registry import quirky_registry
from smolpack.api.archive import history, prune


def messages(*arguments, **options):
    return [each.message for each in history(*arguments, **options)]


def test_a_machines_are_newest_first_and_narrowed_by_date(checkpoint):
    made = {hours: checkpoint(hours) for hours in (1, 47, 25, 48)}
    checkpoint(2, machine="other")
    assert [each.id for each in history("agent")] == [made[each].id for each in (48, 47, 25, 1)]
    assert messages("agent", since="2024-01-02", until="2024-01-02") == ["at 47", "at 25"]
    assert messages("agent", until="2024-01-02T01:00") == ["at 25", "at 1"]
    assert messages("agent", since="1d") == []


def test_a_repositorys_cost_no_packs_and_open_by_their_references(
    checkpoint, tiny, tmp_path, new_home
):
    with quirky_registry(tmp_path / "served", auth="bearer", public=True) as server:
        repository, folder = f"{server.address}/a", f"oci:{tmp_path}/served/root/a"
        old, new = checkpoint(1, folder), checkpoint(2, folder)
        old.push(f"{folder}:good")
        tiny().push(f"{folder}:plain")
        new_home()
        found = history(repository)
        assert server.bytes_out < 20_000
        assert [each.tags for each in found] == [[new.stamp, "latest"], [old.stamp, "good"]]
        for each in (*found, *history(folder), *history(tmp_path / "served/root/a")):
            assert smolpack.open(each.reference).id == each.id


@pytest.mark.parametrize("source", ["agent", "oci:a"])
def test_a_path_keeps_those_in_which_it_changed(source, checkpoint, new_home):
    notes = [None, b"one", b"one", b"two", None, None]
    for hours, text in enumerate(notes):
        checkpoint(2 * hours, "oci:a", files={"etc/notes": text} if text else {})
        if hours == 1:
            checkpoint(3, "oci:a", machine="other")
    if source == "oci:a":
        new_home()
    assert messages(source, path="/etc/notes") == messages(source, path="/etc")
    assert messages(source, path="/etc/notes") == ["at 8", "at 6", "at 2"]
    assert messages(source, path="/etc/notes", since="2024-01-01T03:00") == ["at 8", "at 6"]
    assert messages(source, path="/shared")[-1:] == ["at 0"]
    assert messages(source, path="/absent") == []


def test_the_table_and_the_json(checkpoint):
    old = checkpoint(1, "oci:a", message="red\x1b[31m\nmore", lineage={"memory": {"qemu": "7"}})
    new = checkpoint(2, "oci:a", machine="other", lineage={"parent": old.id})
    assert cli("history", "oci:a").stdout.decode().splitlines() == [
        "TIME (UTC)           ID            MACHINE  MESSAGE         MEMORY  REFERENCE",
        f"2024-01-01 02:00:00  {new.id[7:19]}  other    at 2            -       oci:a:{new.stamp}",
        f"2024-01-01 01:00:00  {old.id[7:19]}  agent    red\\x1b[31m...  yes     oci:a:{old.stamp}",
    ]
    assert cli_json("history", "other") == [
        {
            "id": new.id,
            "created": "2024-01-01T02:00:00.000Z",
            "message": "at 2",
            "machine": "other",
            "parent": old.id,
            "platform": new.platform,
            "has_memory": False,
            "encrypted": False,
            "reference": new.id,
            "tags": [],
            "automatic": False,
            **dict.fromkeys(("command", "tool", "exit_code", "hosts", "signed", "after_gap")),
        }
    ]


def test_what_is_neither_a_machine_nor_a_repository(checkpoint, repository):
    checkpoint(1, "oci:folder")
    for absent in ("nobody", "", "\udcff", "oci:nowhere", Path("nowhere"), repository):
        with pytest.raises(smolpack.NotFoundError):
            history(absent)
    for one_bundle in ("oci:folder:latest", f"{repository}:v1", "folder"):
        with pytest.raises(smolpack.UsageError):
            prune(one_bundle, keep_last=0)
    assert not Path("nowhere").exists()
    assert len(history("oci:folder")) == 1


def test_gc_frees_the_library_after_a_prune(checkpoint):
    made = [checkpoint(hours) for hours in range(4)]
    other = checkpoint(9, machine="other")
    smolpack.gc()
    assert b"no retention rule" in cli("prune", "agent", code=2).stderr
    shown = cli("prune", "agent", "--keep-last", 1, "--dry-run").stdout.decode().splitlines()
    assert shown[1].endswith("at 3     keep: last")
    assert shown[2].endswith("at 2     remove")
    assert shown[-1] == "Would keep 1 and remove 3"
    assert smolpack.gc().bundles_removed == 0

    pruned = cli_json("prune", "agent", "--keep-last", 1)
    assert [each["id"] for each in pruned["removed"]] == [each.id for each in made[2::-1]]
    collected = smolpack.gc()
    assert collected.bundles_removed == 3
    assert collected.bytes_freed > 300_000
    assert set(smolpack.check().ids) == {made[3].id, other.id}

    prune("agent", keep_last=0)
    smolpack.gc()
    assert smolpack.check().ids == [other.id]
