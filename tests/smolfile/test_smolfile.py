import codecs
import json
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from helpers import run
from helpers.downloads import PROJECT
from smolpack import SmolfileError
from smolpack.smolfile.credentials import Secret
from smolpack.smolfile.keys import IGNORED, KEYS
from smolpack.smolfile.parse import parse_smolfile
from smolpack.smolfile.settings import Network, Settings, overlay_settings
from smolpack.smolfile.syntax import Volume, parse_ports, parse_signal, parse_volume, signal_name
from smolpack.support.text import parse_duration

EVERY_KEY = (Path(__file__).parent / "every-key.toml").read_text()
CREDENTIAL = (
    "[[network.credentials]]\nname = 'a'\nset_header = 'x'\nallowed_hosts = ['example.com']"
)


def parse(text):
    return parse_smolfile(text if isinstance(text, bytes) else text.encode(), Path("app/Smolfile"))


def settings(text, dev=False):
    return parse(text).settings(dev=dev)


def mistake(text):
    with pytest.raises(SmolfileError) as caught:
        parse(text)
    return str(caught.value)


def dotted_keys():
    for key, rule in KEYS.items():
        yield from (f"{key}.{inner}" for inner in rule) if isinstance(rule, dict) else [key]


def test_every_key_is_accepted():
    smolfile = parse(EVERY_KEY)
    for key in dotted_keys():
        assert re.search(rf"\b{key.split('.')[-1]}\b", EVERY_KEY), key
    found = smolfile.settings(dev=False)
    assert (found.cpus, found.memory, found.storage, found.overlay) == (1, 256, 30, 5)
    assert (found.stop_signal, found.idle_timeout, found.health.startup_grace) == (2, 600, 7200)
    assert found.requests.secrets[1] == Secret("KEY", "file", "/etc/key")
    assert smolfile.architecture == "arm64"
    assert smolfile.copies == [("app/src", "/opt/src")]
    assert smolfile.copies_after_init == [("app/late", "/workspace")]
    assert set(smolfile.ignored_keys()) == set(IGNORED) - {"fork"}


def test_the_docs_say_what_becomes_of_each_key():
    rows = re.findall(r"^\| (`.*?) \| (\w+)", (PROJECT / "docs/smolfile.md").read_text(), re.M)
    status = {key: word for keys, word in rows for key in re.findall(r"`([\w.]+)`", keys)}
    for key in dotted_keys():
        key = key.replace("pack.", "artifact.", 1) if key.startswith("pack.") else key
        word = status.get(key) or status[key.split(".")[0]]
        assert (word == "ignored") == (key in IGNORED or key.split(".")[0] in IGNORED), key


def test_an_empty_file_is_valid():
    assert settings("") == Settings()


LAYERED = """
cpus = 2
cmd = ["top"]
env = ["A=top", "B=top"]
init = ["top"]
ports = ["1"]
volumes = ["/top"]
workdir = "/top"
[artifact]
cpus = 3
cmd = ["artifact"]
[dev]
env = ["B=dev"]
init = ["dev"]
ports = []
volumes = ["/dev"]
workdir = "/dev"
"""


def test_a_build_takes_artifact_and_not_dev():
    found = settings(LAYERED)
    assert (found.cpus, found.cmd, found.init, found.workdir) == (
        3,
        ("artifact",),
        ("top",),
        "/top",
    )


def test_dev_replaces_lists_unless_empty_and_adds_to_env():
    found = settings(LAYERED, dev=True)
    assert (found.cpus, found.cmd, found.init, found.workdir) == (2, ("top",), ("dev",), "/dev")
    assert (found.requests.ports, found.requests.volumes) == (("1",), ("/dev",))
    assert overlay_settings(Settings(), found).env == ("A=top", "B=dev")


def test_a_new_entrypoint_drops_the_old_cmd():
    image = Settings(entrypoint=("old",), cmd=("argument",))
    assert overlay_settings(image, Settings(entrypoint=("new",))).cmd is None
    assert overlay_settings(image, Settings(cmd=("new",))).entrypoint == ("old",)


@pytest.mark.parametrize(
    ("text", "network"),
    [
        ("net = false", None),
        ("net = true", Network()),
        ("[network]\nallow_hosts = []", None),
        ("net = true\n[network]\nallow_hosts = []", Network(allow_hosts=())),
        (
            "net = false\n[network]\nallow_cidrs = ['192.0.2.0/24']",
            Network(allow_cidrs=("192.0.2.0/24",)),
        ),
        (CREDENTIAL, None),
        ("net_backend = 'tsi'\nauto_ports = true\ndocker_socket = true", None),
    ],
)
def test_the_network_is_on_only_if_asked_for(text, network):
    assert settings(text).network == network


@pytest.mark.parametrize(
    ("text", "where", "advice"),
    [
        ("cpus = 1\n\nmemroy = 512", ":3: memroy: unknown key", "`memory`"),
        ("[network]\n# allow_host\nallow_host = []", ":3: network.allow_host:", "`allow_hosts`"),
        ("cpus = 1\n[netwrk]\nx = 1", ":2: netwrk:", "`network`"),
        ("allow_hosts = []", ":1: allow_hosts:", "belongs in [network]"),
        ("[dev]\nuser = 'a'\ncpus = 2", ":3: dev.cpus:", "top of the file"),
        ("init = ['''\ncpus = 0\n''']\ncpus = 0", ":4: cpus:", "from 1 to 255"),
        ("env = [\n 'A=1', # ]\n 'B',\n 'C=3',\n]", ":3: env:", "NAME=value"),
        ("network.block_private = 1", ":1: network.block_private:", "true or false"),
        (
            f"{CREDENTIAL}\n[[network.credentials]]\nnam = ''",
            ":6: network.credentials.nam",
            "`name`",
        ),
        (
            "[secrets]\nA = {from_env = 'A'}\nB = {from_file = 'b'}",
            ":3: secrets.B.from_file",
            "absolute",
        ),
        ("[secrets]\nA = {}", ":2: secrets.A:", "exactly one"),
        ("memory = '1G'", ":1: memory:", "MiB"),
        ("memory = 63", ":1: memory:", "from 64"),
        ("cpus = true", ":1: cpus:", "whole number"),
        ("cmd = 'sh'", ":1: cmd:", "a list"),
        ("[env]\nA = '1'", ":1: env:", "a list"),
        ("storage = 0", ":1: storage:", "from 1"),
        ("stop_timeout = 301", ":1: stop_timeout:", "to 300"),
        ("stop_signal = 15", ":1: stop_signal:", "in quotes"),
        ("ports = ['127.0.0.1:80:80']", ":1: ports:", "address"),
        ("ports = ['0']", ":1: ports:", "1 to 65535"),
        ("ports = ['1-2:1-3']", ":1: ports:", "differ"),
        ("ports = ['1-3501']", ":1: ports:", "3500"),
        ("volumes = ['.:relative']", ":1: volumes:", "HOST:/GUEST"),
        ("[health]\ninterval = 'soon'", ":2: health.interval:", "duration"),
        ("[network]\nallow_cidrs = ['nowhere']", ":2: network.allow_cidrs:", "range"),
        ("[branch]\n[fork]", ":2: fork:", "Keep one"),
        ("cpus = 1\ncpus = 2", ":2: this is not valid TOML", "cpus = 2"),
        ("cpus = 1\nimage = alpine", ":2: this is not valid TOML", "image = alpine"),
        (b"cpus = 1\n# caf\xe9", ":2: this is not UTF-8", "Save"),
    ],
)
def test_a_mistake_names_the_file_line_and_key(text, where, advice):
    message = mistake(text)
    assert message.startswith(f"app/Smolfile{where}")
    assert advice in message


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + EVERY_KEY.encode(),
        EVERY_KEY.replace("\n", "\r\n").encode(),
        EVERY_KEY.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_how_windows_saves_it_makes_no_difference(data):
    assert parse(data).text == EVERY_KEY


values = st.recursive(
    st.booleans() | st.integers() | st.text("ab1-:/=.* ", max_size=8),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(sorted(dotted_keys())), values, max_size=3))
def test_any_value_gives_settings_or_a_mistake_on_its_line(document):
    lines = [f"{key} = {json.dumps(value)}" for key, value in document.items()]
    try:
        outcome = settings("\n".join(lines)), settings("\n".join(lines), dev=True)
    except SmolfileError as error:
        outcome = re.match(r"app/Smolfile:(\d+): ([\w.]+):", error.message)
    if isinstance(outcome, re.Match):
        assert list(document)[int(outcome[1]) - 1].startswith(outcome[2].split(".")[0])
    else:
        assert all(isinstance(each, Settings) for each in outcome)


def test_the_small_languages():
    assert parse_ports("5173-5175:80-82/udp") == (
        range(5173, 5176),
        range(80, 83),
        "udp",
        "127.0.0.1",
    )
    assert parse_volume("$HOME/a:/b:ro:uid=5,gid=6") == Volume("$HOME/a", "/b", "ro", 5, 6)
    assert parse_volume("s3://bucket/x:/b") == Volume("s3://bucket/x", "/b")
    for text in ("a:/b:9p:uid=0", "a:/b:rw:uid=0:9p"):
        assert parse_volume(text) == Volume("a", "/b", "rw", 0, None, use_9p=True)
    for text in ("a:/b:staged:9p", "a:/b:9p:uid=1:9p", "a:/b:uid=1,gid=4294967295", "a:/b:9p:ro"):
        with pytest.raises(ValueError, match=re.escape(text)):
            parse_volume(text)
    assert parse_volume("/alone") == Volume(None, "/alone")
    assert list(map(parse_signal, ["SIGTERM", "usr1", "9", "SIGRTMIN+3"])) == [15, 10, 9, 37]
    assert list(map(parse_duration, ["45", "10s", "5m", "1h30m", "250ms"])) == [
        45,
        10,
        300,
        5400,
        0.25,
    ]


def test_a_key_of_endless_parts_is_refused_at_once():
    with pytest.raises(SmolfileError, match="Smolfile:2: a key has too many parts"):
        parse_smolfile(b"\n" + b"a." * 60000 + b"a=1", Path("Smolfile"))


@pytest.mark.skipif(sys.platform != "linux", reason="the numbers are Linux's")
def test_signals_have_the_names_that_bash_gives_them():
    listed = re.findall(r"(\d+)\) (\S+)", run("bash", "-c", "kill -l").decode())
    names = {32: "32", 33: "33"} | {int(number): name for number, name in listed}
    assert {number: signal_name(number) for number in range(1, 65)} == names
    assert {parse_signal(name): name for name in names.values()} == names
