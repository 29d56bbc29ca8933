import pytest

import smolpack
from helpers import cli, cli_json
from helpers.machines import create
from smolpack.stores import open_store
from smolpack_registry.errors import MissingError

PLACES = [
    "folder",
    pytest.param("distribution", marks=pytest.mark.tool),
    pytest.param("bucket", marks=[pytest.mark.tool, pytest.mark.slow]),
]


@pytest.fixture(autouse=True)
def keys(home):
    for name in ("alice", "bob", "carol"):
        smolpack.keygen(name, encryption=True)


@pytest.mark.parametrize("kind", PLACES)
def test_readers_change_and_signatures_and_packs_stay(
    kind, request, checkpoint, signer, new_home, tiny
):
    place = "oci:archive" if kind == "folder" else request.getfixturevalue(kind)
    place = getattr(place, "repository", place)
    how = {"encrypt_to": ["alice.pub", "bob.pub"], "sign_key": signer[0]}
    made = [checkpoint(hours, place, **how) for hours in range(3)]
    both = [tiny(architecture=each) for each in ("amd64", "arm64")]
    smolpack.push(both, f"{place}:both", **how)

    new_home()
    cli("rekey", place, "--encrypt-to", "carol.pub", "--identity", "carol.key", code=3)
    smolpack.check(place, identity="bob.key")
    flags = ["--encrypt-to", "alice.pub", "--encrypt-to", "carol.pub", "--identity", "alice.key"]
    assert cli_json("rekey", place, *flags)["bundles"] == 5

    new_home()
    opening = {"identity": "carol.key", "verify_key": signer[1]}
    listed = smolpack.history(place, **opening)
    assert [(each.id, each.signed) for each in listed] == [(each.id, True) for each in made[::-1]]
    for tag in ("latest", "both", made[0].stamp):
        smolpack.check(f"{place}:{tag}", **opening)
        with pytest.raises(smolpack.IdentityError):
            smolpack.open(f"{place}:{tag}", identity="bob.key", pull="always")
    with pytest.raises(MissingError):
        open_store(place).get_manifest(made[0].digest)

    # Bob may have kept the data key, so it is not used again, even if it is signed again.
    smolpack.sign(place, signer[0], identity="carol.key")
    machine = smolpack.Machine.create(place, name="agent", storage=1, overlay=1, **opening)
    sent = machine.checkpoint(push=place, encrypt_to=["alice.pub", "carol.pub"]).transfer
    assert sent.bytes_moved == sent.bytes_total


def test_a_schedule_follows_and_needs_no_identity(tiny):
    machine = create(tiny())
    machine.archive("oci:archive", encrypt_to="bob.pub", keep_last=1)
    assert smolpack.rekey("oci:archive", encrypt_to="carol.pub").schedules == ["agent"]
    machine.checkpoint(message="later")
    machine.archive_now()
    assert [each.message for each in smolpack.history("oci:archive", identity="carol.key")] == [
        "later"
    ]


def test_a_plain_checkpoint_is_refused(checkpoint):
    checkpoint(0, "oci:archive")
    checkpoint(1, "oci:archive", encrypt_to="bob.pub")
    with pytest.raises(smolpack.UsageError, match="is not encrypted"):
        smolpack.rekey("oci:archive", encrypt_to="carol.pub")
    smolpack.check("oci:archive", identity="bob.key")


def test_a_data_key_that_another_repository_has_is_guarded_and_then_retired(tiny):
    def secret(place, identity):
        return smolpack.open(place, identity=identity)._opened.remote.cipher.key.retired().encode()

    bundle, both = tiny(), ["alice.pub", "bob.pub"]
    for place in ("oci:one", "oci:two"):
        bundle.push(place, encrypt_to="alice.pub")
    with pytest.raises(smolpack.UsageError, match="could read that one too"):
        smolpack.rekey("oci:one", encrypt_to=both)
    smolpack.rekey("oci:one", encrypt_to=both, force=True)
    known_to_bob = secret("oci:one", "bob.key")
    smolpack.rekey("oci:one", encrypt_to="alice.pub")
    for place in ("oci:one", "oci:two"):
        bundle.push(place, encrypt_to="alice.pub")
        assert secret(place, "alice.key") != known_to_bob

    create(bundle).archive("oci:scheduled", encrypt_to="alice.pub")
    smolpack.rekey("oci:scheduled", encrypt_to=both)  # a schedule has a key of its own
    assert secret("oci:scheduled", "bob.key") != secret("oci:two", "alice.key")
