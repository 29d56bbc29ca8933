"""What is particular to a machine on another host. test_places.py has everything else."""

import json
import os
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

import smolpack
from helpers import cli, cli_json, downloads, eventually, need_file, noise
from helpers.machines import shell
from smolpack.remote import calls, channels, client, stream
from smolpack.remote.endpoints import parse_endpoint

AGENT = "ssh://server/agent"


def test_create_sends_only_the_missing_chunks(server, tiny, monkeypatch):
    sent, write = [], stream.PeerProcess.write
    monkeypatch.setattr(
        stream.PeerProcess, "write", lambda it, data: (sent.append(len(data)), write(it, data))
    )
    files = {"large": noise(3_000_000)}
    smolpack.Machine.create(tiny(files), name=AGENT)
    assert sum(sent) > 3_000_000
    sent.clear()
    tiny(files | {"small": b"new"}, output="second.smolmachine")
    smolpack.Machine.create("second.smolmachine", name=f"{AGENT}2")
    assert sum(sent) < 300_000
    assert smolpack.open(f"{AGENT}2").read_file("/small") == b"new"
    assert (list(server.machines()), smolpack.machines()) == (["agent", "agent2"], [])


def test_the_other_host_pulls_from_a_registry_itself(server, tiny, repository, new_home):
    smolpack.push(tiny({"large": noise(3_000_000)}), f"{repository}:v1")
    home = new_home()
    cli("create", f"{repository}:v1", "--name", AGENT)
    assert (list(server.machines()), list(home.glob("packs/*"))) == (["agent"], [])


def test_it_gets_no_file_key_or_grant_of_this_host(server, tiny, monkeypatch):
    server.on_login(f'smolpack() {{ tee -a {Path("sent").absolute()} | command smolpack "$@"; }}')
    monkeypatch.setenv("ONLY_HERE", "private")
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    smolpack.keygen("key")
    smolpack.keygen("owner", encryption=True)
    smolpack.save(tiny(), "app.smolmachine", sign_key="key.key", encrypt_to="owner.pub")
    create = ("create", "app.smolmachine", "--name", AGENT, "--identity=owner.key")
    smolpack.keygen("stranger")
    cli(*create, "--verify-key=stranger.pub", code=3)
    Path("Smolfile").write_text('[dev]\nvolumes = ["./:/code"]\n')
    assert b"cannot be granted on another" in cli(*create, "-s", "Smolfile", code=2).stderr
    cli(*create, "--verify-key=key.pub", "--secret=A=env:ONLY_HERE")
    assert b"ONLY_HERE" in cli("start", AGENT, code=4).stderr
    assert (
        b"none of this host's files"
        in cli("archive", AGENT, "oci:a", "--sign-key=key.key", code=2).stderr
    )
    assert b"arrived encrypted" in cli("checkpoint", AGENT, "--push=oci:store", code=2).stderr
    cli("checkpoint", AGENT, "--push=oci:store", "--sign-key=key.key", "--encrypt-to=owner.pub")
    cli("verify", "oci:store", "--verify-key=key.pub", "--identity=owner.key")
    sent = Path("sent").read_bytes()
    assert b"ONLY_HERE" in sent
    assert not any(each in sent for each in (b"private", b"AGE-SECRET", b"PRIVATE", b".key"))


def test_a_local_name_in_a_diff_never_means_the_other_hosts_machine(server, tiny):
    smolpack.Machine.create(first := tiny(), name="agent")
    smolpack.Machine.create(first, name=AGENT)
    assert b"two libraries" in cli("diff", "agent", AGENT, code=2).stderr
    assert cli_json("diff", first.id, AGENT, "/hello") == []
    cli("diff", "absent.smolmachine", AGENT, code=4)


def test_an_older_smolpack_gets_a_clear_message(server, monkeypatch):
    release = need_file(downloads.release_environment(downloads.RELEASES[0]))
    server.on_login(f'unset PYTHONPATH; smolpack() {{ {release}/bin/python -Pm smolpack "$@"; }}')
    said = cli("exec", AGENT, "--", "true", code=125).stderr
    assert (
        said
        == b"error: the smolpack on server is too old for this command\nUpgrade smolpack there.\n"
    )


def test_a_dropped_connection_ends_only_what_is_in_the_foreground(cloud):
    machine = smolpack.boot("busybox", name=AGENT)
    job, attached = machine.start_job(["sleep", "601"]), machine.spawn(["sleep", "602"])
    client.disconnect()
    with pytest.raises(smolpack.TransferError, match="connection to server was lost"):
        attached.wait()
    eventually(lambda: "602" not in shell(machine, "ps"))
    assert ("601" in shell(machine, "ps"), machine.jobs()) == (True, [job])


def test_a_connection_is_reused_until_it_is_stale_or_closed(server, tiny, monkeypatch):
    made, connect = [], client.connect
    monkeypatch.setattr(client, "connect", lambda *how: (made.append(how), connect(*how))[1])
    machine = smolpack.Machine.create(tiny(), name=AGENT)
    assert (machine.running, machine.jobs(), len(made)) == (False, [], 1)
    (connection,) = client._connections.values()
    connection.channels.last_heard = time.time() - 3600  # as after a laptop's sleep
    assert (machine.running, len(made)) == (False, 2)
    connection.close()


@pytest.fixture
def peer(monkeypatch):
    """Call it with a function of a channel, which then answers every call in this process."""

    def start(answer):
        def connect(*_):
            ours, theirs = socket.socketpair()

            def accept(channel):
                threading.Thread(target=answer, args=(channel, served), daemon=True).start()

            served = channels.Multiplexer(theirs.makefile("rb"), theirs.sendall, accept)
            threading.Thread(
                target=served.run, args=(lambda: smolpack.Error(""),), daemon=True
            ).start()
            stop = lambda: ours.shutdown(socket.SHUT_RDWR)  # noqa: E731
            return SimpleNamespace(
                read=ours.makefile("rb").read,
                write=ours.sendall,
                kill=stop,
                close=tuple,
                lost=lambda: smolpack.Error("lost"),
            )

        monkeypatch.setattr(client, "connect", connect)

    yield start
    client._connections.clear()


def saying(*messages):
    return lambda channel, _: channel.write(b"".join(map(calls.encode, messages)))


def test_a_call_that_the_peer_left_without_starting_is_made_again(peer):
    attempts = []

    def answer(channel, served):
        attempts.append(None)
        if len(attempts) == 1:
            served.outgoing.put(channels._Frame(channels.LEAVE))
        else:
            saying(calls.Value(True))(channel, served)

    peer(answer)
    assert (client.Client(parse_endpoint(AGENT)).call(bool, "running"), len(attempts)) == (True, 2)


def test_a_peers_text_is_printable_and_its_answers_are_checked(peer):
    peer(saying(calls.Failed("StepError", "\x1b[2Jno", "Run `smolpack stop agent`.", "\x07")))
    with pytest.raises(smolpack.StepError) as failure:
        smolpack.Machine.get(AGENT)
    assert str(failure.value) == f"\\x1b[2Jno\nRun `smolpack stop {AGENT}`.\n\\x07"
    client._connections.clear()
    peer(saying(calls.Value({"name": 1}), calls.Done()))
    with pytest.raises(smolpack.DamagedError):
        smolpack.machines("ssh://server")


@pytest.mark.parametrize(
    ("names", "data"), [(["..", "a"], b"a"), (["link", "a"], b"a"), (["b"], b"too long")]
)
def test_a_peer_cannot_extract_outside_the_folder(peer, tmp_path, names, data):
    link, file = (
        smolpack.Entry("", "symlink", 0, 0, 0, 0, 0, ".."),
        smolpack.Entry("", "file", 1, 0, 0, 0, 0),
    )

    def answer(channel, served):
        is_extract = calls.read(channel)[0].method == "extract"
        parts = [
            calls.Value([["link"], link]),
            calls.Value([names, file]),
            calls.Data(1, data),
            calls.Value(),
            calls.Done(),
        ]
        saying(*(parts if is_extract else [calls.Value({})]))(channel, served)

    peer(answer)
    with pytest.raises(smolpack.Error):
        smolpack.open(AGENT).extract("/", "out")
    assert ((tmp_path / "a").exists(), os.listdir("out")) == (False, ["link"])


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3 << 20)), max_size=4))
def test_channels_keep_their_own_bytes_in_order(writes):
    ours, theirs = socket.socketpair()

    def echo(channel):
        def run():
            while data := channel.read_some(100_000):
                channel.write(data)
            channel.close()

        threading.Thread(target=run, daemon=True).start()

    ends = [
        channels.Multiplexer(end.makefile("rb"), end.sendall, accept)
        for end, accept in ((ours, None), (theirs, echo))
    ]
    for each in ends:
        threading.Thread(
            target=each.run, args=(lambda: smolpack.Error("lost"),), daemon=True
        ).start()
    opened, data = [ends[0].open() for _ in range(3)], os.urandom(3 << 20)

    def write(number):
        for size in (size for to, size in writes if to == number):
            opened[number].write(data[-size:])
        opened[number].end()

    for number in range(3):
        threading.Thread(target=write, args=(number,), daemon=True).start()
    for number, channel in enumerate(opened):
        assert channel.read(1 << 30) == b"".join(
            data[-size:] for to, size in writes if to == number
        )
    ours.shutdown(socket.SHUT_RDWR)


def test_the_manifests_follow_the_configuration(home):
    assert b"kubernetes.toml" in cli("create", "--name=k8s://team/a", "--dry-run", code=4).stderr
    home.mkdir(exist_ok=True)
    text = 'image = "example.com/s:1"\nkvm_device = "example.com/kvm"\nstorage_class = "fast"\n'
    (home / "kubernetes.toml").write_text(text)
    claim, job = json.loads(cli("create", "--name=k8s://team/a", "--dry-run").stdout)["items"]
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert (claim["spec"]["storageClassName"], container["image"]) == ("fast", "example.com/s:1")
    assert container["resources"]["limits"]["example.com/kvm"] == 1
    (home / "kubernetes.toml").write_text(text + "storage = 1\n")
    assert (
        b"unknown field `storage`"
        in cli("create", "--name=k8s://team/a", "--dry-run", code=2).stderr
    )
    for name in ("k8s://team/Agent", "k8s://team/a_b", "k8s://-x/a", "k8s://team", "agent"):
        cli("create", f"--name={name}", "--dry-run", code=2)
