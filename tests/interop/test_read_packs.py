import sys
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import smolpack
from helpers import cli, cli_json, flip, member, noise, run, tar_file, tar_link
from helpers.downloads import FOREIGN
from helpers.smolvm import smolvm  # noqa: F401
from helpers.smolvm_files import container_pack, fill, manifest_of, write_file
from smolpack.interop import smolvm_file
from smolpack.interop.export_pack import egress_fields
from smolpack.interop.manifest import Manifest
from smolpack.interop.settings import read_settings
from smolpack.smolfile.settings import Network
from smolpack_registry import oci

SMOLFILE = """
cmd = ["sh", "-c", "cat /etc/note /workspace/work; echo $GREETING; exit 7"]
env = ["GREETING=hello"]
cpus = 1
memory = 512
[network]
allow_hosts = ["example.com"]
allow_host_patterns = ["*.example.org", "example.net"]
deny_cidrs = ["192.0.2.8/32"]
allow_udp = ["192.0.2.9/32:53-60"]
allow_private = ["10.2.0.0/16"]
[secrets]
TOKEN = { from_env = "TOKEN" }
"""
LAYER = [tar_file("hello", b"hello")]


def test_the_real_smolvms_packs_boot_from_a_file_and_a_registry(warm, smolvm, repository):  # noqa: F811
    Path("Smolfile").write_text(SMOLFILE)
    overlay = fill("overlay", {"upper/etc/note": b"note\n", "work/.keep": b""})
    storage = fill("storage", {"workspace/work": b"work\n"})
    smolvm.machine("read", overlay, storage, "-s", "Smolfile")
    smolvm("pack", "create", "--from-vm", "read", "-o", "app")
    smolvm("pack", "create", "--from-vm", "read", "-o", "single", "--single-file")
    smolvm("pack", "push", f"{repository}:v1", "-f", "app.smolmachine")
    Path("Smolfile").unlink()

    # The registry goes first, or the file's conversion would serve for it.
    for source in (f"{repository}:v1", "single"):
        booted = cli("boot", source, code=7)
        assert booted.stdout == b"note\nwork\nhello\n"
        assert b"TOKEN was not granted" in booted.stderr
    assert b"Use its pack, app.smolmachine" in cli("inspect", "./app", code=2).stderr
    pulled = smolpack.pull(f"{repository}:v1")
    assert (pulled.bytes_total, pulled.bytes_moved) == (Path("app.smolmachine").stat().st_size, 0)
    assert smolpack.check("app.smolmachine").ids == [pulled.id]
    assert cli("boot", "app.smolmachine", code=7).stdout == b"note\nwork\nhello\n"
    bundle = smolpack.open(f"{repository}:v1", pull="never")
    assert smolpack.open(f"{repository}:v1-{bundle.platform.replace('/', '-')}").id == bundle.id
    assert bundle.inspect()["settings"]["network"] == {
        "allow_hosts": ["example.com"],
        "allow_host_patterns": ["*.example.org", "example.net"],
        "deny_cidrs": ["192.0.2.8/32"],
        "allow_udp": ["192.0.2.9/32:53-60"],
        "allow_private": ["10.2.0.0/16"],
    }
    with pytest.raises(smolpack.NotFoundError, match=f"not linux/{FOREIGN}"):
        smolpack.open(f"{repository}:v1", platform=FOREIGN)
    smolpack.remove_bundles(f"{repository}:v1")


def test_a_container_pack_has_its_layers_workspace_and_settings(kits):
    layers = [
        [tar_file("a/gone"), tar_file("a/also"), tar_file("a/kept", b"1"), tar_file("b/hidden")],
        [tar_file("a/.wh.gone"), member("a/also", tarfile.CHRTYPE), tar_file("b/.wh..wh..opq")],
    ]
    seed = [tar_file("./notes", b"mine"), tar_link("./again", "./notes")]
    settings = {"entrypoint": ["run"], "env": ["A=1", "dropped"], "workdir": "/a", "user": "7"}
    container_pack("app.smolmachine", layers, seed, **settings)
    bundle = smolpack.open("app.smolmachine")
    assert [each.name for each in bundle.list_dir("/a") + bundle.list_dir("/b")] == ["kept"]
    assert bundle.read_file("/workspace/again") == b"mine"
    shown = cli_json("inspect", "app.smolmachine")["settings"]
    assert shown == settings | {"env": ["A=1"], "cpus": 1, "memory": 512}


def test_every_version_gives_the_same_bundle(kits):
    packs = [container_pack(f"v{each}", [LAYER], version=each) for each in (1, 2, 3, 4)]
    packs.append(container_pack("single", [LAYER], stub=noise(5000)))
    assert len({smolpack.open(each).id for each in packs}) == 1
    with pytest.raises(smolpack.UnsupportedError, match="version 5"):
        smolpack.open(container_pack("v5", [LAYER], version=5))


def test_it_is_converted_once_but_checked_each_time(kits, monkeypatch):
    pack = container_pack("app.smolmachine", [LAYER])
    first = smolpack.open(pack).id
    Path("copy").write_bytes(pack.read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr("smolpack.interop.smolvm_file.SmolvmFile.unpack", None)
        assert smolpack.open(pack).id == smolpack.open("copy").id == first
        with pytest.raises(TypeError):
            smolpack.check(pack)
    assert smolpack.gc().bundles_removed == 1
    assert smolpack.open(pack).id == first
    flip(pack, 30)
    assert b"CRC" in cli("check", pack, code=3).stderr
    with pytest.raises(smolpack.DamagedError, match="CRC"):
        smolpack.open(pack)


def test_a_pull_counts_the_bytes_of_the_pack(kits):
    pack = container_pack("app.smolmachine", [LAYER])
    first, second, size = smolpack.pull(pack), smolpack.pull(pack), pack.stat().st_size
    assert (first.bytes_total, first.bytes_moved) == (size, size)
    assert (second.bytes_total, second.bytes_moved) == (size, 0)


def test_a_converted_pack_is_a_strangers_until_it_is_signed(kits, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    container_pack("app.smolmachine", [LAYER])
    cli("keygen", "me")
    cli("trust", "add", "me.pub")
    cli("trust", "require", "on")
    with pytest.raises(smolpack.UntrustedError):
        smolpack.boot("app.smolmachine")
    with pytest.raises(smolpack.UntrustedError):
        smolpack.open("app.smolmachine", verify_key="me.pub")
    signed = smolpack.sign("app.smolmachine", "me.key")
    assert smolpack.open("app.smolmachine", verify_key="me.pub").id in signed.ids.values()
    with pytest.raises(smolpack.UntrustedError):
        smolpack.open(container_pack("other", [LAYER], cmd=["x"]), verify_key="me.pub")


@pytest.mark.parametrize(
    ("assets", "members", "problem"),
    [
        ({"layers": [{"path": "/etc/passwd", "size": 1}]}, {}, "has no file"),
        ({"layers": [{"path": "../x", "size": 1}]}, {}, "refused"),
        (
            {"layers": [{"path": "x", "size": 2}]},
            {"x": b"1"},
            "size of .* does not match the manifest",
        ),
        ({"layers": [{"path": "x", "size": 1}]}, {"x": b"1"}, "not a tar"),
        ({"layers": []}, {"../x": b"1"}, "refused"),
        ({"layers": []}, {}, "no layers"),
        ({"layers": 3}, {}, "malformed"),
    ],
)
def test_a_bad_pack_is_refused(assets, members, problem):
    with pytest.raises(smolpack.Error, match=problem):
        smolpack.open(write_file("bad", manifest_of(assets), members))
    assert smolpack.bundles() == []


def test_a_payload_cannot_grow_without_end(monkeypatch):
    monkeypatch.setattr("smolpack.interop.smolvm_file.MAX_SMOLVM_UNPACKED", 1 << 20)
    with pytest.raises(smolpack.UnsupportedError, match="holds more than"):
        smolpack.open(write_file("bomb", manifest_of(), {"zeros": bytes(4 << 20)}))


@pytest.mark.parametrize(
    ("fields", "network"),
    [
        ({}, Network()),
        ({"network": False, "allowed_cidrs": ["192.0.2.0/24"]}, None),
        ({"allowed_cidrs": []}, Network(allow_cidrs=())),
        ({"dns_filter_hosts": []}, Network(allow_hosts=())),
        (
            {
                "allowed_cidrs": [],
                "egress_rules": [
                    {"action": "deny", "transport": "udp", "cidr": "192.0.2.1/32"},
                    {"action": "allow", "transport": "udp", "cidr": "192.0.2.0/24"},
                ],
            },
            Network(allow_cidrs=()),
        ),
        ({"block_private": []}, Network(block_private=True)),
        (
            {"block_private": ["10.2.0.0/16"], "allowed_cidrs": ["10.0.0.0/8", "10.2.3.0/24"]},
            Network(allow_cidrs=("10.2.3.0/24",), allow_private=("10.2.0.0/16",)),
        ),
        ({"egress_rules": [{"action": "deny", "transport": "tcp"}]}, None),
        ({"egress_rules": [{"action": "allow", "transport": "tcp"}]}, Network(allow_cidrs=())),
        (
            {"egress_rules": [{"action": "deny", "transport": "tcp", "cidr": "192.0.2.0/24"}]},
            Network(deny_cidrs=("192.0.2.0/24",)),
        ),
    ],
)
def test_egress_is_never_wider_than_the_pack_says(fields, network):
    manifest = oci.convert(manifest_of(**{"network": True} | fields), Manifest, "it")
    assert read_settings(manifest, "it").network == network


def test_our_export_keeps_its_network_when_it_is_read_back():
    ours = Network(allow_hosts=("example.com",), allow_udp=("192.0.2.0/24:123-124",))
    manifest = oci.convert(manifest_of(**egress_fields(ours)), Manifest, "it")
    read = read_settings(manifest, "it").network
    assert (read.allow_hosts, read.allow_udp) == (ours.allow_hosts, ours.allow_udp)
    assert "0.0.0.0/0" not in read.deny_cidrs


def test_a_pack_that_is_cut_short_is_called_so():
    pack = container_pack("app.smolmachine", [LAYER])
    pack.write_bytes(pack.read_bytes()[:-1])
    with pytest.raises(smolpack.DamagedError, match="truncated"):
        smolpack.open(pack)


@given(st.integers(0, 5), st.lists(st.integers(0, 300), min_size=6, max_size=6))
def test_a_footer_is_refused_or_lies_within_its_file(version, numbers):
    written = smolvm_file.Footer(version, *numbers)
    try:
        read = smolvm_file.decode_footer(smolvm_file.encode_footer(written), 600, "it")
    except smolpack.Error:
        return
    assert read == written
    assert read.payload_offset + read.payload_size <= 600 - smolvm_file.FOOTER_SIZE
    assert read.manifest_offset + read.manifest_size <= 600 - smolvm_file.FOOTER_SIZE


def test_our_own_bundles_need_none_of_this(tiny):
    tiny(output="ours.smolmachine")
    script = "import smolpack, sys; smolpack.open('ours.smolmachine'); print(*sys.modules)"
    assert b"interop" not in run(sys.executable, "-c", script)
