"""The second reader, on each sort of bundle that smolpack writes today."""

import hashlib
import json
import shutil
from base64 import b64encode
from pathlib import Path

import pytest

import smolpack
from format import reader
from format.both import read_with_both, signed_by
from format.craft import compact
from format.fixtures import IDENTITY, RECIPIENT, SIGNER, V1
from format.reader.signatures import DETACHED, SIMPLE
from helpers import LayoutMaker, digest, fake_kernel, flip, need, noise, run
from smolpack.trust.keys import SigningKey

ENCRYPTING = pytest.mark.parametrize("recipient", [None, RECIPIENT], ids=["plain", "encrypted"])


def test_a_deep_index_with_holes(tiny):
    # Each file is a chunk, and one name in 64 ends a page.
    files = {f"f{number}": (b"%d" % number).ljust(65536, b".") for number in range(300)}
    tiny(files | {"zeros": bytes(1 << 20), "workspace/a": b"a"}, output="file")
    _, second = read_with_both("file")
    rootfs = second.config["parts"]["rootfs"]
    assert second.chunk(bytes.fromhex(rootfs["index"][7:]))[4] > 0
    assert sum(len(data) for _, data in second.extents("rootfs")) <= rootfs["size"] - (1 << 20)


@ENCRYPTING
def test_pushes_that_reuse_packs(tiny, new_home, recipient):
    files = {"large": noise(300_000)}
    for number in range(3):
        files[f"new{number}"] = noise(70_000, number + 1)
        tiny(files).push(f"oci:layout:v{number}", encrypt_to=recipient)
    new_home()
    first, last = (read_with_both("layout", None, IDENTITY, tag)[1] for tag in ("v0", "v2"))
    packs = [{pack for pack, _, _ in each.places.values()} for each in (first, last)]
    assert packs[0] & packs[1]
    assert packs[1] - packs[0]
    assert files["large"] in last.read("rootfs")


@ENCRYPTING
def test_signed_platforms(tiny, new_home, signer, recipient):
    built = {each: tiny(architecture=each) for each in ("amd64", "arm64")}
    smolpack.save(list(built.values()), "file", sign_key=signer, encrypt_to=recipient)
    Path("stranger.pub").write_bytes(SigningKey.generate("").public.to_file())
    new_home()
    for architecture, bundle in built.items():
        ours, second = read_with_both("file", architecture, IDENTITY)
        assert (second.id, len(second.trail)) == (bundle.id, 2)
        assert second.read("kernel") == fake_kernel(Path(), architecture).read_bytes()
        assert signed_by(SIGNER, ours, second)
        assert not signed_by("stranger.pub", ours, second)


def test_a_signature_of_an_encrypted_manifest_is_carried_in_the_clear_and_to_an_ssh_key(
    tiny, new_home, signer
):
    need("ssh-keygen")
    run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", "ssh")
    tiny().save("first", sign_key=signer, encrypt_to=RECIPIENT)
    new_home()
    smolpack.pull("first", identity=IDENTITY, output="clear")
    new_home()
    smolpack.pull("clear", output="again", encrypt_to="ssh.pub")
    new_home()
    assert signed_by(SIGNER, *read_with_both("clear"))
    ours, second = read_with_both("again", identity="ssh")
    assert signed_by(SIGNER, ours, second)
    spelling = " ".join(Path("ssh.pub").read_text().split()[:2])
    assert second.key.audience == hashlib.sha256(f"{spelling}\n".encode()).digest()


@pytest.mark.parametrize("subject", ["this", "another"])
def test_cosigns_older_form_where_it_lies_and_once_it_is_repacked(tiny, new_home, signer, subject):
    signed = tiny().push("oci:layout").digest
    named = signed if subject == "this" else digest(b"another")
    critical = {
        "type": "cosign container image signature",
        "image": {"docker-manifest-digest": named},
    }
    layout, blob = LayoutMaker("layout"), compact({"critical": critical})
    layer = layout.blob(SIMPLE, blob, annotations={DETACHED: b64encode(signer.sign(blob)).decode()})
    entry = layout.manifest(layout.blob("application/json", {}), [layer])
    index = json.loads(Path("layout/index.json").read_bytes())
    tag = {reader.store.NAME: signed.replace(":", "-") + ".sig"}
    index["manifests"].append(entry | {"annotations": tag})
    Path("layout/index.json").write_text(json.dumps(index))
    new_home()
    smolpack.pull("layout", output="file")
    for place in ("layout", "file"):
        assert signed_by(SIGNER, *read_with_both(place)) == (subject == "this")


@pytest.mark.parametrize("name", ["plain", "encrypted"])
def test_both_see_a_changed_byte_in_any_blob(name):
    Path("sound").mkdir()
    run("tar", "-xf", V1 / f"{name}.smolmachine", "-C", "sound")
    manifest = reader.open_bundle("sound", identity=IDENTITY.read_text()).manifest
    for number, blob in enumerate([manifest["config"], *manifest["layers"]]):
        folder = shutil.copytree("sound", f"changed{number}")
        flip(Path(folder, "blobs/sha256", blob["digest"][7:]), blob["size"] - 1)
        with pytest.raises(reader.RefusedError):
            reader.open_bundle(folder, identity=IDENTITY.read_text()).check()
        with pytest.raises(smolpack.DamagedError):
            smolpack.check(folder, identity=IDENTITY)
