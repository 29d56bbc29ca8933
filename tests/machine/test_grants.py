"""Which grants a machine is created with. None of these boots."""

import os
from pathlib import Path

import msgspec
import pytest

import smolpack
from helpers import cli
from smolpack.library.library import Library
from smolpack.machine.grants import note_withheld

ASKS = """
    volumes = ["data:/data", "/own"]
    ports = ["8080:80"]
    auth = { ssh_agent = true }
    secrets = { TOKEN = { from_env = "HOST_TOKEN" } }
    [network]
    allow_cidrs = ["10.1.0.0/16"]
    allow_private = ["192.168.7.0/24"]
"""


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


@pytest.fixture
def create(tiny):
    for folder in ("data", "other", "project"):
        os.mkdir(folder)
    tiny(name="plain")

    def create_one(*arguments):
        said = cli("create", *arguments, "--name", "a").stderr.decode()
        (info,) = smolpack.machines()
        smolpack.Machine.get("a").delete()
        grants = {key: value for key, value in as_json(info.grants).items() if value}
        return grants, as_json(info.settings.network), said

    return create_one


def test_a_bundle_only_asks_and_flags_grant(create, tiny):
    Path("Asks").write_text(ASKS)
    tiny(smolfile="Asks", name="asks")
    for flags in ([], ["--grant"]):
        grants, network, said = create("asks", *flags)
        assert (grants, network) == ({}, {"allow_cidrs": []})
        assert said.count("was not granted") == 6
    flags = ["-v", "other:/data:ro", "-p", "9090:80", "--ssh-agent", "--secret", "TOKEN=file:t"]
    grants, network, said = create("asks", *flags, "--allow-cidr", "10.1.0.0/16")
    assert grants == {
        "volumes": [
            {"host": os.path.realpath("other"), "guest": "/data", "read_only": True}
            | {"staged": False, "use_9p": False, "uid": None, "gid": None}
        ],
        "ports": ["9090:80"],
        "secrets": [{"name": "TOKEN", "source": "file", "key": os.path.abspath("t")}],
        "ssh_agent": True,
    }
    assert network == {"allow_cidrs": ["10.1.0.0/16"]}
    assert said.count("was not granted") == 1
    assert create("asks", "--no-net")[1] is None


def test_a_local_smolfile_grants_and_a_later_addition_needs_the_flag(create):
    def with_file(text, *flags):
        Path("Smolfile").write_text(text)
        return create("plain", "-s", ".", *flags)

    first, network, said = with_file(ASKS)
    assert (first.keys(), said) == ({"volumes", "ports", "secrets", "ssh_agent"}, "")
    assert network == {"allow_cidrs": ["10.1.0.0/16"], "allow_private": ["192.168.7.0/24"]}

    widened = ASKS.replace('"/own"', '"other:/other"').replace("10.1.0.0/16", "10.0.0.0/8")
    widened = widened.replace("HOST_TOKEN", "ANOTHER").replace("8080:80", "22:80")
    for _ in range(2):
        grants, network, said = with_file(widened)
        assert grants == {"volumes": first["volumes"], "ssh_agent": True}
        assert network["allow_cidrs"] == []
        assert said.count("pass --grant to allow it") == 4
    grants, network, said = with_file(widened, "--grant")
    assert f"granted: the volume {os.path.realpath('other')}:/other:rw" in said
    assert with_file(widened) == (grants, network, "")
    # What was given up is not there for a guest to take back.
    assert "ports" not in with_file(ASKS)[0]


def test_an_approval_covers_no_volume_that_allows_more(create):
    def volumes_for(mode, *flags):
        Path("Smolfile").write_text(f'volumes = ["data:/data:{mode}"]')
        grants = create("plain", "-s", "Smolfile", *flags)[0]
        return [(each["read_only"], each["staged"]) for each in grants.get("volumes", ())]

    assert volumes_for("ro") == volumes_for("staged") == [(True, False)]
    assert volumes_for("staged", "--grant") == volumes_for("staged") == [(True, True)]
    assert volumes_for("rw") == []
    assert volumes_for("rw", "--grant") == [(False, False)]
    assert volumes_for("rw:9p") == []


@pytest.mark.parametrize("option", ["staged", "9p", "uid=0"])
def test_the_librarys_version_rises_only_for_a_new_volume_option(tiny, home, option):
    def version():
        return Library(home).database.run("PRAGMA user_version")[0][0]

    os.mkdir("data")
    machine = smolpack.Machine.create(tiny(), name="a", volumes=["data:/data:ro"])
    assert version() == 1
    machine.update(volumes=[f"data:/data:{option}"])
    assert version() == 2
    (home / "library.db").unlink()
    assert version() == 2


def test_a_smolfile_that_becomes_a_symlink_is_still_that_smolfile(create):
    Path("project/Smolfile").write_text("")
    create("plain", "-s", "project")
    Path("project/another").write_text(ASKS)
    os.unlink("project/Smolfile")
    os.symlink("another", "project/Smolfile")
    assert create("plain", "-s", "project")[0] == {}


@pytest.mark.parametrize(
    ("edited", "words"),
    [
        ('smolpack.copy = ["../other:/x"]', "the host's .*other"),
        ('smolpack.copy_after_init = ["../other:/x"]', "the host's .*other"),
        ("net = true", "any public address"),
        ('network.allow_hosts = ["a.example", "b.example"]', "traffic to b.example"),
        ('network.allow_hosts = ["a.example"]', "an end to a ban on 192.0.2.0/24"),
    ],
)
def test_a_smolfile_that_a_guest_could_have_edited_cannot_reach_further(
    create, tiny, edited, words
):
    file = Path("project/Smolfile")
    for text in (
        "",
        edited,
        'network = { allow_hosts = ["a.example"], deny_cidrs = ["192.0.2.0/24"] }',
    ):
        file.write_text(text)
        tiny(smolfile=file)
    create("plain", "-v", "project:/workspace")
    tiny(smolfile=file)
    file.write_text(edited)
    with pytest.raises(smolpack.UsageError, match=f"(?s){words}.*--grant"):
        tiny(smolfile=file)
    tiny(smolfile=file, grant=True)
    tiny(smolfile=file)


def test_a_smolfile_that_a_guest_could_have_made_grants_nothing_unasked(create):
    create("plain", "-v", "project:/workspace")
    Path("project/Smolfile").write_text(ASKS)
    assert create("plain", "-s", "project")[0] == {}


def test_a_private_range_is_granted_without_closing_the_rest(create, tiny):
    Path("File").write_text('network.allow_private = ["10.5.0.0/16"]')
    granted = create(tiny(smolfile="File").id, "--allow-cidr", "10.5.0.0/16")[1]
    assert granted == {"allow_private": ["10.5.0.0/16"]}


def test_update_says_when_it_opens_more_or_closes_less_than_it_seems_to(create, caplog):
    machine = smolpack.Machine.create("plain", name="a", allow_hosts=["a.example", "b.a.example"])
    machine.update(remove_allow_hosts=["b.a.example"])
    assert "still allows b.a.example" in caplog.text
    Path("Smolfile").write_text("net = true")
    machine.update(smolfile=".")
    assert "may now reach any public address" in caplog.text


@pytest.mark.parametrize(
    ("text", "flags", "network"),
    [
        ("", [], None),
        ("", ["--net"], {}),
        ("", ["--allow-loopback", "80"], None),
        ("net = true", ["--allow-host", "example.com"], {"allow_hosts": ["example.com"]}),
        ("", ["--allow-host", "*.example.com"], {"allow_host_patterns": ["*.example.com"]}),
        ('network.allow_hosts = ["a.example"]', ["--net"], {"allow_hosts": ["a.example"]}),
        (
            'network.allow_hosts = ["a.example"]',
            ["--allow-host", "b.example"],
            {"allow_hosts": ["a.example", "b.example"]},
        ),
    ],
)
def test_flags_add_rules_and_never_drop_a_list(create, tiny, text, flags, network):
    Path("File").write_text(text)
    assert create(tiny(smolfile="File").id, *flags)[1] == network


def test_a_misspelt_option_is_refused(create):
    with pytest.raises(smolpack.UsageError, match="allow_host"):
        smolpack.Machine.create("plain", name="a", net=True, allow_host=["example.com"])


def test_a_flag_that_is_suggested_is_safe_to_paste(caplog):
    asked = smolpack.Settings(requests=smolpack.Requests(volumes=("./a:/x;y",)))
    note_withheld(asked, None, smolpack.Grants())
    assert "-v 'FOLDER:/x;y'" in caplog.text
