import io
import json
import os
import tarfile
from pathlib import Path

import pytest
import zstandard

import smolpack
from helpers import (
    awkward_layers,
    cli,
    fake_kernel,
    make_tar,
    need_root,
    noise,
    run,
    tar_bytes,
    tar_file,
    without,
)
from helpers.downloads import NATIVE
from helpers.list_tree import list_tree
from helpers.smolvm import smolvm  # noqa: F401
from helpers.views import describe_view, tree, whiteout, with_disks
from smolpack.api.export import export
from smolpack.fs.tree import new_file, new_symlink
from smolpack.interop import smolvm_file
from smolpack.interop.export_pack import egress_fields
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.settings import Network, Requests

AGENT = tar_bytes([tar_file("sbin/init", noise(3 << 20))])


def read_pack(path):
    data = Path(path).read_bytes()
    end = smolvm_file.decode_footer(data[-smolvm_file.FOOTER_SIZE :], len(data), "the pack")
    payload = zstandard.open(io.BytesIO(data[: end.payload_size])).read()
    with tarfile.open(fileobj=io.BytesIO(payload)) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    return end, json.loads(data[end.manifest_offset : -smolvm_file.FOOTER_SIZE]), members


@pytest.fixture
def imported(smolvm):  # noqa: F811
    """Gives smolvm's record of a machine made from a pack, and the folder that it unpacked."""

    def create(path):
        name = "x" + os.urandom(4).hex()
        assert "container" in smolvm("pack", "run", "--sidecar", path, "--info")
        smolvm("machine", "create", "--name", name, "--from", path)
        (record,) = [
            each for each in json.loads(smolvm("machine", "ls", "--json")) if each["name"] == name
        ]
        return record, smolvm.home / f".cache/smolvm/vms/_shared/{read_pack(path)[0].crc:08x}"

    return create


def as_smolvm_unpacks(listing):
    """On the host it drops devices, FIFOs, attributes, special bits and folders' times."""
    plain = str.maketrans("stST", "xx--")
    return {
        name: facts
        | {
            "mode": facts["mode"].translate(plain),
            "mtime": facts["mode"][0] != "d" and facts["mtime"] // 10**9,
        }
        for name, facts in without(listing, "xattrs").items()
        if facts["mode"][0] not in "cbp"
    }


def test_the_real_smolvm_imports_the_same_tree(imported):
    need_root()
    source = make_tar(
        "source.tar", [*awkward_layers.METADATA, tar_file("gone"), tar_file("edited")]
    )
    notes = tree(new_file(b"work", 0o600), uid=1000)
    bundle = with_disks(
        smolpack.build(image=source, kernel=fake_kernel(Path(), NATIVE)),
        upper={"gone": whiteout(), "edited": b"new"},
        workspace={"notes": notes, "sub": {"again": notes, "up": new_symlink(b"../notes")}},
    )
    done = export(bundle, "out.smolmachine", format="smolvm")
    _, folder = imported("out.smolmachine")
    layers, expected = folder / "layers", describe_view(bundle, "/")
    assert (layers / "layer-order").read_text().split() == [done.digest[7:]]
    root = layers / done.digest[7:]
    assert as_smolvm_unpacks(list_tree(root)) == as_smolvm_unpacks(expected)
    assert (root / "edited").read_bytes() == b"new"
    assert not (root / "gone").exists()

    # The tars that it keeps have what its own unpacking drops.
    for tar, top in ((f"{root}.tar", "/"), (layers / "workspace-seed/workspace.tar", "/workspace")):
        whole = Path(f"whole{len(top)}")
        whole.mkdir()
        run("tar", "-xpf", tar, "-C", whole, "--numeric-owner", "--xattrs", "--xattrs-include=*")
        assert list_tree(whole) == describe_view(bundle, top)


def test_the_real_smolvm_takes_the_settings_the_limits_and_the_agent(tiny, imported, caplog):
    network = Network(
        allow_hosts=("localhost",), allow_cidrs=("192.0.2.0/24",), allow_udp=("192.0.2.1:123",)
    )
    settings = {"entrypoint": ("/app",), "cmd": ("-v",), "env": ("A=1",), "workdir": "/w"}
    secrets = Requests(secrets=(Secret("TOKEN", "env", "TOKEN"),))
    bundle = with_disks(
        tiny(), **settings, user="7", cpus=2, memory=512, network=network, requests=secrets
    )
    Path("agent.tar").write_bytes(AGENT)
    export(bundle, "out.smolmachine", format="smolvm", agent_rootfs="agent.tar")
    record, folder = imported("out.smolmachine")
    expected = {
        "entrypoint": ["/app"],
        "cmd": ["-v"],
        "cpus": 2,
        "memory_mib": 512,
        "network": True,
        "allowed_hosts": ["localhost"],
        "allowed_cidrs": ["192.0.2.0/24"],
        "block_private": [],
    }
    assert {key: record[key] for key in expected} == expected
    assert (folder / "agent-rootfs/sbin/init").read_bytes() == noise(3 << 20)
    end, manifest, _ = read_pack("out.smolmachine")
    assert end.version == 4
    assert (manifest["env"], manifest["workdir"], manifest["user"]) == (["A=1"], "/w", "7")
    assert "TOKEN" not in json.dumps(manifest)
    assert "cannot store these settings: secrets" in caplog.text


def test_the_command_repeats_itself_and_writes_version_1_with_no_network(tiny):
    bundle = tiny()
    export(bundle, "first", format="smolvm")
    assert b"no agent" in cli("export", bundle.id, "--format", "smolvm", "-o", "second").stderr
    assert Path("first").read_bytes() == Path("second").read_bytes()
    end, manifest, members = read_pack("first")
    assert (end.version, manifest["network"], len(members)) == (1, False, 2)


def test_the_agent_may_be_compressed_and_named_by_a_variable(tiny, monkeypatch):
    Path("agent").write_bytes(zstandard.compress(AGENT))
    monkeypatch.setenv("SMOLVM_AGENT_ROOTFS", "agent")
    export(tiny(), "out", format="smolvm")
    assert read_pack("out")[2]["agent-rootfs.tar"] == AGENT


@pytest.mark.parametrize(
    "data",
    [b"", b"text" * 500, AGENT[: 2 << 20], zstandard.compress(AGENT)[: 2 << 20]],
    ids=["empty", "text", "cut", "compressed and cut"],
)
def test_a_bad_agent(tiny, data):
    Path("agent").write_bytes(data)
    with pytest.raises(smolpack.UsageError, match="not a tar"):
        export(tiny(), "out", format="smolvm", agent_rootfs="agent")
    assert not Path("out").exists()


def test_an_open_network_keeps_its_denials_and_opens_nothing_private(caplog):
    fields = egress_fields(Network(deny_cidrs=("192.0.2.7",), allow_private=("10.1.0.0/16",)))
    assert fields["block_private"] == []
    assert {"cidr": "192.0.2.7/32", "action": "deny"} in fields["egress_rules"]
    assert "does not allow 10.1.0.0/16" in caplog.text


def test_allow_lists_are_respelt_and_deny_unlisted_udp():
    fields = egress_fields(
        Network(
            allow_hosts=("Example.com.", "192.0.2.9", "*.wider.example"),
            allow_host_patterns=("exact.example", "*.example.org", "*"),
            allow_cidrs=("198.51.100.0/24", "192.168.1.0/24", "127.0.0.1"),
            allow_udp=("192.0.2.0/25:123-125", "10.0.0.1"),
        )
    )
    assert fields["dns_filter_hosts"] == ["example.com", "=exact.example", "*.example.org"]
    assert fields["allowed_cidrs"] == ["198.51.100.0/24", "192.0.2.9/32"]
    *first, allowed, last = fields["egress_rules"]
    assert {each["action"] for each in first} == {"deny"}
    assert (allowed["cidr"], allowed["ports"]) == ("192.0.2.0/25", {"start": 123, "end": 125})
    assert last == {"transport": "udp", "cidr": "0.0.0.0/0", "action": "deny"}


@pytest.mark.parametrize("network", [Network(allow_hosts=()), Network(allow_cidrs=("10.0.0.1",))])
def test_a_list_that_allows_nothing_does_not_become_no_limit(network):
    assert egress_fields(network) == {"network": False}


def test_a_malformed_denial_is_not_dropped():
    with pytest.raises(smolpack.DamagedError):
        egress_fields(Network(deny_cidrs=("nonsense",)))


def test_a_pack_reads_back_with_its_tree_and_settings(kits):
    settings = {"cmd": ("/app",), "env": ("A=1",), "user": "7", "cpus": 2, "memory": 512}
    source = make_tar("source.tar", awkward_layers.METADATA)
    bundle = with_disks(
        smolpack.build(image=source, kernel=fake_kernel(Path(), NATIVE)),
        workspace={"sub": {"notes": tree(b"work", uid=1000)}},
        network=Network(deny_cidrs=("192.0.2.7/32",)),
        **settings,
    )
    export(bundle, "out.smolmachine", format="smolvm")
    again = smolpack.open("out.smolmachine")
    for top in ("/t", "/workspace"):
        assert describe_view(again, top) == describe_view(bundle, top)
    read = again._opened.config.settings
    assert {key: getattr(read, key) for key in settings} == settings
    assert read.network.block_private
    assert "192.0.2.7/32" in read.network.deny_cidrs
