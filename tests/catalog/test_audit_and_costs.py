"""What `history` verifies, and how many requests it makes."""

import pytest

import smolpack
from helpers import cli
from helpers.quirky_registry import quirky_registry
from smolpack.stores import open_store


def test_unsigned_checkpoints_and_gaps_are_reported(checkpoint, signer):
    made, key = [], signer[0]
    for hours in range(5):
        lineage = {"parent": made[-1].id if made else None}
        made.append(
            checkpoint(hours, "oci:a", lineage=lineage, sign_key=None if hours == 4 else key)
        )
    open_store("oci:a").delete_manifests({made[1].digest: [made[1].stamp]})

    def verdicts(**options):
        found = smolpack.history("oci:a", verify_key=signer[1], **options)
        return [(each.message, each.signed, each.after_gap) for each in found]

    expected = [("at 4", False, False), ("at 3", True, False), ("at 2", True, True)]
    assert verdicts() == [*expected, ("at 0", True, False)]
    assert verdicts(since="2024-01-01T02:00") == expected
    done = cli("history", "oci:a", "--verify-key", signer[1], code=3)
    assert (b"UNSIGNED" in done.stdout, b"signed,gap" in done.stdout, b"1 gap" in done.stderr) == (
        True,
    ) * 3
    cli("history", "oci:a", "--verify-key", signer[1], "--until", "2024-01-01T03:00")
    with pytest.raises(smolpack.UsageError, match="no key to verify"):
        smolpack.history("oci:a", verify=True)


def test_requests_follow_what_is_listed(checkpoint, tmp_path, new_home):
    with quirky_registry(tmp_path / "registry") as registry:
        place = f"{registry.address}/archive"
        for hours in range(14):
            machine = "other" if hours in (9, 10) else "agent"
            checkpoint(hours, place, machine=machine, files={"plan": b"%d" % (hours > 11)})
        new_home()

        def listed(**options):
            registry.log.clear()
            return [each.message for each in smolpack.history(place, **options)]

        assert listed(since="2024-01-01T12:00") == ["at 13", "at 12"]
        assert len(registry.log) <= 2 + 3 * 3
        assert listed(since="2024-01-01T11:00", path="/plan") == ["at 12"]
        assert len(listed()) == 14
        assert (len(listed()), registry.seen("GET", "/(blobs|manifests)/")) == (14, [])
