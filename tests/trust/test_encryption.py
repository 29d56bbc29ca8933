"""What an encrypted bundle hides, and that it is still a bundle."""

import base64
import os
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import SMALL_MACHINE, LayoutMaker, cli, flip, noise, part_bytes
from helpers.downloads import FOREIGN, NATIVE
from helpers.guides import examples, run_shell
from helpers.quirky_registry import quirky_registry
from smolpack.api.bundle import Bundle
from smolpack.builder.rebase.assemble import rebase
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import IdentityError
from smolpack.format.config import Lineage, encode_config
from smolpack.transfer import lazy, packs

FILES = {f"f{number}": noise(100_000, number) for number in range(3)}


def checkpoint_of(bundle, **lineage):
    lineage = Lineage("2026-01-02T03:04:05.678Z", bundle.id, **lineage)
    config = encode_config(replace(bundle._opened.config, kind="checkpoint", checkpoint=lineage))
    bundle._opened.library.add(config, None)
    return Bundle(OpenedBundle(bundle._opened.library, config))


def test_nothing_is_readable_even_beside_signatures_of_the_plain_bundle(tiny, alice, bob):
    Path("Smolfile").write_text('env = ["MARK=in-the-smolfile"]')
    bundle = checkpoint_of(tiny(FILES, smolfile="."), message="in-the-message")
    plain = bundle.save("plain", sign_key=alice.key)
    bundle.save("sealed", sign_key=alice.key, encrypt_to=bob.public)
    names = [name for group in packs.group_chunks(bundle._opened) for name in group]
    names += [bytes.fromhex(each[7:]) for each in (bundle.id, plain.digest)]
    secrets = [b"in-the-smolfile", b"in-the-message", NATIVE.encode(), FILES["f1"][:32]]
    secrets += names + [name.hex().encode() for name in names]
    stored = Path("sealed").read_bytes()
    stored += b"".join(map(base64.b64decode, re.findall(rb'"payload":"(.*?)"', stored)))
    assert [each for each in secrets if each in stored] == []
    assert len(smolpack.open("sealed", identity=bob.private).inspect()["signatures"]) == 2


def test_several_platforms_in_a_registry_that_wants_an_images_types(tiny, new_home, alice, bob):
    both = [tiny(FILES, architecture=each, sign_key=alice.key) for each in (NATIVE, FOREIGN)]
    with quirky_registry("registry", refused_types=("application/vnd.smolpack",)) as registry:
        reference = f"{registry.address}/app:v1"
        smolpack.push(both, reference, encrypt_to=bob.public)
        assert smolpack.push(both, reference, encrypt_to=bob.public).bytes_moved == 0
        new_home()
        checked = smolpack.check(reference, identity=bob.private, verify_key=alice.public)
        assert set(checked.ids) == {each.id for each in both}


def test_signatures_survive_encrypting_new_recipients_and_decrypting(
    tiny, new_home, repository, alice, mallory, bob, carol
):
    built = tiny(FILES, sign_key=mallory.key)
    built.save("first", encrypt_to=bob.public)
    smolpack.sign("first", alice.key, identity=bob.private)
    new_home()
    smolpack.push("first", repository, identity=bob.private, encrypt_to=carol.public)
    new_home()
    smolpack.pull(repository, output="plain", identity=carol.private)
    for key in (alice.public, mallory.public):
        assert smolpack.verify(built.id, key)
    new_home()
    for key in (alice.public, mallory.public):
        assert smolpack.verify(repository, key, identity=carol.private)[0].id == built.id
        assert smolpack.verify("plain", key)[0].id == built.id


def test_cosign_needs_no_identity_and_a_trusted_copy_keeps_its_digest(
    tiny, new_home, repository, cosign, alice, mallory, bob
):
    both = [tiny(architecture=each) for each in (NATIVE, FOREIGN)]
    saved = smolpack.save(both, "file", sign_key=alice.key, encrypt_to=bob.public)
    new_home()
    smolpack.trust_add(alice.public)
    keys = {"identity": bob.private, "encrypt_to": bob.public}
    assert smolpack.push("file", repository, **keys).digest == saved.digest
    assert cosign.verifies(alice.public, repository)
    with pytest.raises(smolpack.UntrustedError):
        smolpack.verify(repository, mallory.public, identity=bob.private)
    cosign.sign(mallory.private, repository)
    assert smolpack.pull(repository, output="again", platform="all", **keys)
    new_home()
    assert smolpack.verify("again", mallory.public, identity=bob.private)[0].digest == saved.digest


def test_a_flip_in_any_blob_is_damage(tiny, bob):
    tiny(FILES).push("oci:layout", encrypt_to=bob.public)
    for path in Path("layout/blobs/sha256").iterdir():
        for offset in (0, path.stat().st_size // 2, path.stat().st_size - 1):
            flip(path, offset)
            with pytest.raises(smolpack.DamagedError):
                smolpack.check("layout", identity=bob.private)
            flip(path, offset)


def test_a_rewritten_manifest_is_a_typed_error(tiny, bob, carol):
    layout = LayoutMaker("layout")
    others = []
    for files, recipient in ((FILES, carol.public), (None, bob.public), (FILES, None)):
        tiny(files).push("oci:layout", encrypt_to=recipient)
        others.append(layout.read())
    tiny(FILES).push("oci:layout", encrypt_to=[bob.public, carol.public])
    good = layout.read()
    key, table, *rest = good["layers"]

    def changed(blob):
        data = layout.path(blob).read_bytes()
        return layout.blob(blob["mediaType"], data[:-1] + bytes([data[-1] ^ 1]))

    edits = [{"layers": [table, *rest]}, {"layers": [key, key, table, *rest]}]
    edits += [{"layers": [changed(key), table, *rest]}, {"layers": [key, changed(table), *rest]}]
    edits += [{"config": changed(good["config"])}, {"annotations": {}}]
    edits += [{"config": {**table, "mediaType": good["config"]["mediaType"]}}]
    for other in others:
        edits += [{field: other[field]} for field in ("config", "layers", "annotations")]
        edits.append({"layers": [key, *other["layers"][1:]]})
    for edit in edits:
        layout.tag(layout.blob(good["mediaType"], good | edit))
        with pytest.raises((smolpack.DamagedError, IdentityError)):
            smolpack.check("layout", identity=bob.private)


def test_a_damaged_library_is_mended_from_an_encrypted_origin(tiny, new_home, bob):
    built = tiny(FILES)
    built.save("file", encrypt_to=bob.public)
    rootfs = part_bytes(built, "rootfs")
    home = new_home()
    smolpack.pull("file", identity=bob.private)
    for path in (home / "packs").iterdir():
        path.unlink()
    assert part_bytes(smolpack.open(built.id, identity=bob.private), "rootfs") == rootfs


def test_writing_in_the_clear_what_arrived_encrypted_gets_a_note(tiny, new_home, bob, notes):
    tiny().save("file", encrypt_to=bob.public)
    new_home()
    smolpack.save("file", "direct", identity=bob.private)
    pulled = smolpack.open(smolpack.pull("file", identity=bob.private).id)
    pulled.save("pulled")
    checkpoint_of(checkpoint_of(pulled)).save("descendant")
    assert ["written unencrypted" in each for each in notes] == [True] * 3
    pulled.save("again", encrypt_to=bob.public)
    tiny(FILES).save("unrelated")
    assert len(notes) == 3


def test_a_confidential_checkpoint_is_written_only_encrypted(tiny, bob):
    secret = checkpoint_of(tiny(), confidential=True)
    secret.save("file", encrypt_to=bob.public)
    for command in (("push", secret.id, "oci:out"), ("pull", "file", "-o", "out")):
        assert b"--encrypt-to" in cli(*command, "--identity", bob.private, code=2).stderr
    with pytest.raises(smolpack.UsageError):
        secret.save("out", encrypt_to=[])
    assert not Path("out").exists()


def test_a_pull_with_recipients_needs_a_file(tiny, bob):
    with pytest.raises(smolpack.UsageError, match="needs a file"):
        smolpack.pull(tiny().id, encrypt_to=bob.public)


def test_the_guides_commands(tiny, monkeypatch):
    tiny(name="agent")
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    assert re.search(rb"encrypted +yes", run_shell(*examples("docs/encryption.md", "sh")))
    smolpack.check("oci:archive:v1", identity="colleague.key")


def test_a_boot_is_lazy_and_passes_the_policy(warm, kit_template, alice, bob, monkeypatch):
    Path("data").write_bytes(os.urandom(8_000_000))
    Path("Smolfile").write_text(SMALL_MACHINE)
    monkeypatch.setattr(lazy, "_QUIET", 3600)
    monkeypatch.setenv("SMOLPACK_IDENTITY", bob.private)
    with quirky_registry("registry") as registry:
        reference = f"{registry.address}/app:v1"
        with monkeypatch.context() as patch:
            patch.setenv(
                "SMOLPACK_HOME", str(shutil.copytree(kit_template, Path("home").absolute()))
            )
            built = smolpack.build(copy=["data:/data"])
            built.push(reference, encrypt_to=bob.public, sign_key=alice.key)
        try:
            smolpack.trust_require(True)
            with pytest.raises(smolpack.UntrustedError):
                smolpack.boot(reference)
            smolpack.trust_add(alice.public)
            with smolpack.boot(reference) as machine:
                head = machine.exec(["head", "-c", "100", "/data"]).stdout
                assert head == Path("data").read_bytes()[:100]
                assert registry.bytes_out < 4_000_000
            smolpack.trust_remove("alice")
        finally:  # the library outlasts this test
            smolpack.trust_require(False)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = cli("boot", "busybox", "--", "true").stderr
    assert b"smolpack.api.keys" in imported
    assert not re.search(rb"pyrage|cryptography|requests", imported)


@pytest.mark.parametrize("encrypted", ["base", "donor"])
def test_writing_in_the_clear_a_graft_of_what_arrived_encrypted_gets_a_note(
    tiny, new_home, bob, notes, encrypted
):
    tiny(FILES).save("file", encrypt_to=bob.public)
    new_home()
    pair = [smolpack.open("file", identity=bob.private)._opened, tiny()._opened]
    Bundle(rebase(*(pair if encrypted == "base" else pair[::-1])).bundle).save("plain")
    assert ["written unencrypted" in each for each in notes] == [True]
