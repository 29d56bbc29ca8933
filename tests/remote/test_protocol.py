"""Addresses, the wire, and a peer that is absent, of another release, or up to no good."""

import io
import os
import shlex
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

import smolpack
from helpers import cli, eventually, free_port, noise
from smolpack.format.packs import compress, name_of
from smolpack.remote import protocol, service, stream
from smolpack.remote.endpoints import parse_endpoint, ssh_command
from smolpack.remote.peer import LocalEnd


def test_an_address_becomes_ssh_arguments(monkeypatch):
    monkeypatch.setenv("SMOLPACK_SSH", "ssh -i 'my key'")
    monkeypatch.setenv("SMOLPACK_REMOTE_PROGRAM", "~/my bin/$(x)")
    command = ssh_command(parse_endpoint("ssh://me@[::1]:2222/agent"))
    assert command[:3] == ["ssh", "-i", "my key"]
    assert "-a" in command
    assert command[-7:] == [
        *("-l", "me", "-p", "2222", "--", "::1"),
        "~/'my bin/$(x)' handoff --peer",
    ]


@pytest.mark.parametrize(
    "text",
    [
        *("ssh://-oProxyCommand=x/a", "ssh://-x@host/a", "ssh://a$(x)/a", "ssh://a;b@host/a"),
        *("ssh://host/a;b", "ssh://host/-a", "ssh://host/", "ssh://host:0/a", "ssh://host:70000/a"),
        *("ssh://host/a\n", "host:a", "../a", ""),
    ],
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(smolpack.UsageError, match="is not a machine name"):
        parse_endpoint(text)


@given(st.text("a1-_.@:/[] $;'\n", max_size=8), st.text("a-. ;", min_size=1, max_size=3))
def test_no_address_gives_an_option_or_a_shell_word(authority, name):
    with suppress(smolpack.UsageError):
        place = parse_endpoint(f"ssh://{authority}/{name}")
        for word in filter(None, (place.host, place.user, place.name)):
            assert shlex.quote(word) == word
            assert not word.startswith("-")


NAMES = st.binary(min_size=32, max_size=32)


@given(
    st.builds(protocol.Frames, st.lists(st.tuples(NAMES, st.binary())))
    | st.builds(protocol.Lacking, st.lists(NAMES), st.integers(0, 1 << 40))
    | st.builds(protocol.Report, st.text(), st.binary().map(os.fsdecode)),
    st.data(),
)
def test_a_message_survives_the_wire_and_half_of_one_is_a_cut(message, data):
    encoded = protocol.encode(message)
    assert protocol.read(io.BytesIO(encoded)) == message
    assert protocol.read(io.BytesIO(encoded[: data.draw(st.integers(0, len(encoded) - 1))])) is None


@given(st.sampled_from([b"J", b"F", b"x"]), st.binary() | st.just(b"[" * 100_000))
def test_junk_is_a_typed_error(kind, body):
    with suppress(smolpack.DamagedError):
        message = protocol.read(io.BytesIO(kind + len(body).to_bytes(4, "little") + body))
        assert isinstance(message, protocol.Frames)


@pytest.fixture
def agent(tiny):
    return smolpack.Machine.create(tiny(), name="agent")


@pytest.mark.parametrize(
    ("login", "code", "said"),
    [
        ("PATH=/nowhere", 4, "server cannot run smolpack"),
        ("smolpack() { echo No such command >&2; exit 2; }", 1, "too old"),
        ("echo 'smolpack-handoff 7 8'; exec cat", 1, "Upgrade smolpack here"),
        (
            "printf 'Account \\033[2Jlocked\\n'; exit 1",
            1,
            "not as smolpack: Account \\x1b[2Jlocked",
        ),
        ("exec yes Welcome", 1, "not as smolpack: Welcome"),
        ("echo 'smolpack-handoff 1'; echo Goodbye; exec cat", 3, "violated the protocol"),
    ],
)
def test_a_host_without_a_fit_peer_gets_a_clear_error(server, agent, login, code, said):
    server.on_login(login)
    assert said in cli("handoff", "agent", "ssh://server/agent", code=code).stderr.decode()


def test_a_host_that_ssh_cannot_reach(server, agent, monkeypatch):
    done = cli("handoff", "agent", f"ssh://127.0.0.1:{free_port()}/agent", code=1)
    assert b"ssh could not log in to 127.0.0.1" in done.stderr
    monkeypatch.setenv("SMOLPACK_SSH", "no-such-ssh")
    assert b"not installed" in cli("handoff", "agent", "ssh://server/agent", code=4).stderr


@pytest.mark.parametrize("login", ["", "echo smolpack-handoff 1"])
def test_a_peer_that_says_nothing_is_given_up(server, agent, monkeypatch, login):
    monkeypatch.setattr(stream, "TIMEOUT", 1)
    server.on_login(f"{login}\ncat >/dev/null; exit")
    with pytest.raises(smolpack.TransferError, match="has stopped answering"):
        smolpack.handoff("agent", "ssh://server/agent")


def test_a_peer_says_that_it_is_at_work_until_it_answers(monkeypatch):
    monkeypatch.setattr(stream, "HEARTBEAT", 0.01)
    answers = io.BytesIO()

    def slowly(*_):
        answers.seek(answers.truncate(0))
        eventually(lambda: answers.getvalue().count(protocol.encode(protocol.Working())) > 1)
        return protocol.Done()

    monkeypatch.setattr(LocalEnd, "ask", slowly)
    service.serve(io.BytesIO(stream.greeting(1) + protocol.encode(protocol.Greet())), answers)
    assert protocol.encode(protocol.Done()) in answers.getvalue()


def test_what_a_login_script_prints_is_skipped(server, agent, monkeypatch):
    server.on_login("printf 'Welcome!\\nYou have mail'; PATH=/usr/bin:/bin")
    monkeypatch.setenv("SMOLPACK_REMOTE_PROGRAM", str(Path(sys.executable).with_name("smolpack")))
    cli("handoff", "agent", f"ssh://127.0.0.1:{server.port}/agent")
    assert list(server.machines()) == ["agent"]


def test_an_end_gives_only_chunks_of_what_it_offered(tiny, agent):
    private = tiny({"diary": noise(1000)})
    (name, *_) = private._opened.survey("rootfs").chunks
    with closing(LocalEnd()) as end:
        offer = end.ask(protocol.Save("agent", "there"), protocol.Offer)
        for bundle_id in (offer.id, private.id):
            with pytest.raises(smolpack.DamagedError, match="not part of the machine"):
                list(end.fetch(protocol.Fetch(bundle_id, [name])))


def test_an_end_takes_only_the_chunks_that_it_asked_for(tiny, new_home):
    offer = protocol.Offer(tiny()._opened.config_data)
    new_home()
    with closing(LocalEnd()) as end:
        (name, *_) = end.ask(protocol.Expect(offer), protocol.Lacking).names
        with pytest.raises(smolpack.DamagedError, match="does not match its name"):
            end.put(protocol.Frames([(name, compress(b"other"))]))
        with pytest.raises(smolpack.DamagedError, match="not asked for"):
            end.put(protocol.Frames([(name_of(b"other"), compress(b"other"))]))
        plan = protocol.Plan("agent", protocol.Description("a", "host", "amd64", False))
        with pytest.raises(smolpack.DamagedError, match="has not arrived"):
            end.ask(protocol.Arrive(plan, offer.id, offer.id), protocol.Arrived)
    assert smolpack.bundles() == []
