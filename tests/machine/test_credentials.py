"""Which credentials, proxies and addresses a machine is granted. None of these boots."""

import os
import sqlite3
import ssl
from contextlib import closing
from pathlib import Path

import pytest
import trustme
from msgspec.structs import replace

import smolpack
from helpers import cli, cli_json
from helpers.machines import create
from smolpack import Credential, Grants, Network, Secret
from smolpack.library.library import Library
from smolpack.machine.host_values import read_host_values

API = Credential("api", "KEY", ("api.example.com",), source=Secret("KEY", "env", "KEY"))
FLAG = "api=KEY@api.example.com"
ENTRY = """
[[network.credentials]]
name = "api"
environment_variable = "KEY"
allowed_hosts = ["api.example.com"]
"""
SECRET = 'secrets.KEY = { from_env = "KEY" }\n'


@pytest.fixture
def granted(tiny):
    """Creates a machine from these arguments, and returns its state and what was said."""
    tiny(name="plain")

    def create_one(*arguments):
        said = cli("create", *arguments, "--name", "a").stderr.decode()
        info = smolpack.Machine.get("a").info()
        smolpack.Machine.get("a").delete()
        return info, said

    return create_one


def values(**grants):
    return read_host_values(Library.default(), Grants(**grants))


def test_a_flag_turns_the_network_on_and_a_smolfile_only_its_hosts(granted):
    Path("Smolfile").write_text(ENTRY)
    for flags, network in [
        (["--credential", FLAG], Network()),
        (["--credential", FLAG, "--allow-host", "example.com:443"], Network(("example.com:443",))),
        (["-s", "."], Network(allow_host_patterns=API.hosts)),
        (["-s", ".", "--no-net"], None),
    ]:
        info, _ = granted("plain", *flags)
        assert (info.grants.credentials, info.settings.network) == ((API,), network)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--credential", "api=sk-the/value@example.com"], "is given as NAME=VARIABLE"),
        (["--credential", "api=KEY@https://example.com"], "no scheme or port"),
        (["--credential", "api=KEY@192.0.2.7"], "cannot go to an address"),
        (["--credential", "api=KEY@*.com"], "before a domain"),
        (["--credential", "api=KEY@"], "is not a host name"),
        (["--credential", f"{FLAG}:set-header=Host"], "header that can hold a key"),
        (["--credential", FLAG, "--credential", "other=KEY@example.org"], "the same variable"),
        (
            [
                "--credential",
                "a=A@*.example.com:set-header=x",
                "--credential",
                f"{FLAG}:set-header=x",
            ],
            "the same header",
        ),
        (["--credential", FLAG, "--allow-host", "example.com:80"], "which no rule allows"),
        (["--credential", FLAG, "--no-net"], "cannot be combined"),
        (["--credential", FLAG, "-e", "KEY=the/value"], "would expose its value"),
        (["--net", "--check-sni"], "needs a list of names"),
        (["--proxy", "socks5://me:the/value@example.com"], "a proxy is given as"),
        (["--ca", __file__], "not a file of certificates"),
        (["-p", "localhost:80:80"], "with an IPv4 address"),
        (["-p", "0:80-81"], "differ in length"),
        (["--allow-host", "example.com:0"], "is not a host name"),
    ],
)
def test_bad_flags(tiny, flags, words):
    said = cli("create", tiny().id, "--name", "a", *flags, code=2).stderr.decode()
    assert (words in said, "the/value" in said, smolpack.machines()) == (True, False, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('ports = ["0.0.0.0:80:80"]', "1: ports: .* only -p can grant"),
        ('secrets.KEY = { from_cmd = "id" }', "1: secrets.KEY.from_cmd: unknown key"),
        ("net = true\nsmolpack.check_sni = true", "2: smolpack.check_sni: there is no list"),
        (ENTRY + 'methods = ["TRACE"]', "6: network.credentials.methods: 'TRACE' is not"),
        (ENTRY + ENTRY.replace('name = "api"', ""), "7: network.credentials: .* needs `name`"),
        (ENTRY * 2, "2: network.credentials: two credentials are called api"),
        (ENTRY + "injection_location = { header = false }", "2: .* must allow"),
    ],
)
def test_bad_smolfiles(tiny, text, words):
    Path("Smolfile").write_text(text)
    with pytest.raises(smolpack.SmolfileError, match=f"Smolfile:{words}"):
        tiny(smolfile="Smolfile")


def test_a_bundle_only_requests_and_can_only_narrow_a_flag(granted, tiny):
    wider = 'methods = ["GET", "PURGE"]\ninjection_location.body = true\nset_header = "x-log"'
    Path("Smolfile").write_text(SECRET + ENTRY.replace('"]', '", "example.org"]') + wider)
    tiny(smolfile="Smolfile", name="asks")
    info, said = granted("asks", "--secret", "KEY=env:KEY")
    assert (info.grants, info.settings.network) == (Grants(), None)
    assert "--credential api=KEY@api.example.com,example.org:body:set-header=x-log" in said
    assert (
        "credential api, for api.example.com, example.org" in cli("inspect", "asks").stdout.decode()
    )
    assert granted("asks", "--credential", FLAG)[0].grants.credentials == (
        replace(API, methods=("GET",)),
    )


def test_an_edit_to_a_smolfile_needs_a_grant(granted):
    Path("Smolfile").write_text(SECRET + ENTRY)
    for edited in (
        SECRET + ENTRY.replace(".com", ".org"),
        SECRET + ENTRY + "injection_location.body = true",
        SECRET,
    ):
        Path("Smolfile").write_text(SECRET + ENTRY)
        assert granted("plain", "-s", ".", "--grant")[0].grants == Grants(credentials=(API,))
        Path("Smolfile").write_text(edited)
        info, said = granted("plain", "-s", ".")
        assert (info.grants, "pass --grant" in said) == (Grants(), True)


def test_a_flag_lifts_no_limit_of_a_smolfile(tiny):
    Path("Smolfile").write_text(ENTRY + 'methods = ["GET"]\nset_header = "x-key"')
    machine = smolpack.Machine.create(tiny(name="plain"), name="a", smolfile="Smolfile")
    (limited,) = machine.info().grants.credentials
    machine.update(credentials=[FLAG])
    assert machine.info().grants.credentials == (limited,)
    machine.update(credentials=[f"{FLAG},a.api.example.com"], allow_hosts=["example.com"])
    assert machine.info().grants.credentials[0].methods == ("GET",)

    Path("Smolfile").write_text(ENTRY)
    flags = ["create", "plain", "--name", "b", "-s", ".", "--credential", FLAG]
    assert b"credential api has changed" in cli(*flags, code=2).stderr
    assert cli_json(*flags, "--grant")["grants"]["credentials"][0]["methods"] == [*API.methods]


def test_a_guest_cannot_turn_a_credential_into_a_secret(granted):
    os.mkdir("project")
    Path("project/Smolfile").write_text(ENTRY)
    flags = ["plain", "-s", "project", "-v", "project:/project", "--secret", "KEY=env:KEY"]
    assert granted(*flags)[0].grants.secrets == ()
    Path("project/Smolfile").write_text("")
    assert b"an end to the credential in KEY" in cli("create", *flags, "--name", "a", code=2).stderr


def test_a_secret_moves_into_its_credential_and_leaves_with_it(tiny):
    machine = create(tiny())
    machine.update(secrets=["KEY=cmd:pass show key"], env={"KEY": "an old value"})
    machine.update(credentials=[FLAG])
    bound = replace(API, source=Secret("KEY", "cmd", "pass show key"))
    assert (machine.info().grants, machine.info().settings.env) == (
        Grants(credentials=(bound,)),
        (),
    )
    machine.update(credentials=[f"{FLAG},example.org"])
    assert machine.info().grants.credentials[0].source == bound.source
    machine.update(remove_credentials=["api"])
    assert machine.info().grants == Grants()
    with pytest.raises(smolpack.NotFoundError, match="has no credential api"):
        machine.update(remove_credentials=["api"])


def test_a_checkpoint_has_no_source_proxy_ca_or_address(tiny):
    trustme.CA().cert_pem.write_to_path("company.pem")
    machine = create(tiny())
    machine.update(
        credentials=[replace(API, source=Secret("KEY", "file", "/private/key"))],
        secrets=["OTHER=cmd:private command"],
        proxy="http://me:private@proxy.example.com",
        ca="company.pem",
        ports=["192.0.2.7:8080:80"],
    )
    assert cli_json("ps")[0]["grants"]["proxy"] == "http://me:[secret]@proxy.example.com"
    details = machine.checkpoint().inspect()
    assert (details["requests"]["credentials"][0]["hosts"], details["requests"]["ports"]) == (
        ["api.example.com"],
        ["8080:80"],
    )
    stored = Library.default().database.run(
        "SELECT config FROM bundles WHERE id = ?", details["id"]
    )
    assert not any(
        each in stored[0][0] for each in (b"private", b"proxy", b"company", b"192.0", b"cmd")
    )


def test_a_file_that_the_guest_could_read_is_refused(tiny):
    os.mkdir("project")
    Path("project/key").write_text("value")
    machine = smolpack.Machine.create(
        tiny(), name="a", credentials=[FLAG], secrets=["KEY=file:project/key"]
    )
    with pytest.raises(smolpack.UsageError, match="the guest could read it"):
        machine.update(volumes=["project:/project:ro"])


def test_a_command_gives_a_value(monkeypatch):
    def secret(command, **grants):
        return values(secrets=(Secret("A", "cmd", command),), **grants).secrets["A"]

    assert secret("pwd") == os.getcwd()
    assert secret("pwd", volumes=(smolpack.Mount(os.getcwd(), "/here"),)) == "/"
    monkeypatch.setattr("smolpack.machine.host_values._COMMAND_SECONDS", 0.2)
    for command, words in [
        ("echo x; exit 3", "exit code 3"),
        ("yes", "too long"),
        ("exec sleep 9", "took over"),
    ]:
        with pytest.raises(smolpack.Error, match=words):
            secret(command)


@pytest.mark.parametrize("value", [" ", "one\r\nHost: two", "naïve"])
def test_a_value_that_no_header_can_hold_is_refused_without_being_quoted(monkeypatch, value):
    monkeypatch.setenv("KEY", value)
    with pytest.raises(
        smolpack.UsageError, match=r"^the value of the credential api must be one line[^:]*$"
    ):
        values(credentials=(API,))


def test_only_the_certificates_of_a_ca_file_are_used():
    ca = trustme.CA()
    Path("ca.pem").write_bytes(
        b"\xef\xbb\xbf" + (ca.private_key_pem.bytes() + ca.cert_pem.bytes()).replace(b"\n", b"\r\n")
    )
    pem = ca.cert_pem.bytes().decode()
    Path("ca.cer").write_bytes(ssl.PEM_cert_to_DER_cert(pem))
    assert values(ca="ca.pem").ca == values(ca="ca.cer").ca == pem


@pytest.mark.parametrize(
    "options",
    [
        {"credentials": [FLAG]},
        {"proxy": "proxy.example.com"},
        {"secrets": ["A=cmd:true"]},
        {"ports": ["0:80"]},
        {"ports": ["0.0.0.0:80:80"]},
        {"allow_hosts": ["example.com:443"]},
        {"check_sni": True},
    ],
)
def test_an_older_release_is_kept_from_a_record_that_it_would_misread(tiny, home, options):
    def version():
        with closing(sqlite3.connect(home / "library.db")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    machine = smolpack.Machine.create(tiny(), name="a", allow_hosts=["example.com"], ports=["81"])
    assert version() == 1
    machine.update(**options)
    assert version() == 2
