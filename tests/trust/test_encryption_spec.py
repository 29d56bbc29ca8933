"""Follows spec/encryption.md with the real age and bare primitives, and none of our own code."""

import hashlib
import hmac
import json
import re
import struct
from pathlib import Path

import jsonschema
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

import smolpack
from downloads import PROJECT
from helpers import LayoutMaker, digest, need, part_bytes, run
from smolpack import limits

TYPE = "application/vnd.smolpack.encrypted."
SCHEMA = json.loads((PROJECT / "spec/schemas/manifest.json").read_text())


def examples(page, name):
    text = (PROJECT / "spec" / page).read_text()
    read = {"json": json.loads, "text": str, "hex": lambda it: bytes.fromhex(re.sub("#.*", "", it))}
    return [
        read[kind](body) for kind, body in re.findall(rf"```(\w+) {name}\n(.*?)```", text, re.S)
    ]


def vector(name):
    (value,) = examples("encryption.md", name)
    return value


def mac(key, data):
    return hmac.digest(key, data, "sha256")


def derive(data_key, info):
    extracted = mac(bytes(32), data_key[4:36])
    first = mac(extracted, info + b"\1")
    return first + mac(extracted, first + info + b"\2")


def seal_the_example(layout, data_key, wrapped):
    """Returns the manifest, the salt and the packs."""
    cipher = AESSIV(derive(data_key, b"smolpack v1 seal"))
    chunks, page = examples("transport.md", "pack")
    table, packs = b"SPTB" + struct.pack("<I", 2), []
    for frames in ([page], [chunks[:15], chunks[15:]]):
        names = [hashlib.sha256(zstandard.decompress(each)).digest() for each in frames]
        sealed = {
            name: cipher.encrypt(frame, [b"frame" + name])
            for name, frame in zip(names, frames, strict=True)
        }
        packs.append(b"".join(sealed.values()))
        table += hashlib.sha256(packs[-1]).digest() + struct.pack("<I", len(frames))
        table += b"".join(name + struct.pack("<I", len(each)) for name, each in sealed.items())
    (config,) = examples("config.md", "config")
    config = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    salt = mac(derive(data_key, b"smolpack v1 salt")[:32], digest(config).encode())
    keyed_id = "hmac-sha256:" + mac(salt, digest(config).encode()).hex()
    manifest = layout.manifest(
        layout.blob(TYPE + "config.v1", cipher.encrypt(config, [b"config"])),
        [
            layout.blob(TYPE + "key.v1+age", wrapped),
            layout.blob(TYPE + "table.v1", cipher.encrypt(table, [b"table"])),
            *(layout.blob(TYPE + "pack.v1", each) for each in packs),
        ],
        artifactType=TYPE + "bundle.v1",
        annotations={"vnd.smolpack.bundle.id": keyed_id},
    )
    layout.tag(manifest)
    return layout.read(manifest), salt, packs


def test_the_vector_follows_from_the_text_and_we_read_it():
    need("age")
    Path("identity").write_text(vector("identity"))
    data_key = run("age", "-d", "-i", "identity", input=vector("wrapped-key"))
    assert data_key == vector("data-key")
    assert data_key[36:] == hashlib.sha256(vector("recipient").encode()).digest()
    assert derive(data_key, b"smolpack v1 seal") == vector("seal-key")
    assert seal_the_example(LayoutMaker("layout"), data_key, vector("wrapped-key")) == (
        vector("encrypted-manifest"),
        vector("salt"),
        examples("encryption.md", "sealed-pack"),
    )
    jsonschema.validate(vector("encrypted-manifest"), SCHEMA)
    (plain,) = examples("transport.md", "manifest")
    assert smolpack.check("layout", identity="identity").ids == [plain["config"]["digest"]]
    rootfs = part_bytes(smolpack.open("layout", identity="identity"), "rootfs")
    assert rootfs == b"hello\n" + bytes(4096) + b"world\n"


def test_we_write_what_the_text_says():
    need("age")
    Path("identity").write_text(vector("identity"))
    seal_the_example(LayoutMaker("layout"), vector("data-key"), vector("wrapped-key"))
    smolpack.push("layout", "oci:ours", identity="identity", encrypt_to=vector("recipient"))
    ours = LayoutMaker("ours")
    wrapped = ours.path(ours.read()["layers"][0]).read_bytes()
    data_key = run("age", "-d", "-i", "identity", input=wrapped)
    assert data_key[:36] != vector("data-key")[:36]
    assert data_key[36:] == vector("data-key")[36:]
    assert ours.read() == seal_the_example(LayoutMaker("theirs"), data_key, wrapped)[0]


def test_the_limits_are_the_ones_stated():
    stated = re.findall(r"\| ([\d,]+) \|\n", (PROJECT / "spec/encryption.md").read_text())
    ours = (limits.MAX_RECIPIENTS, limits.MAX_WRAPPED_KEY, limits.MAX_SEALED_SIGNATURE)
    assert stated == [f"{each:,}" for each in ours]
