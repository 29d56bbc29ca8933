"""What a handoff refuses, and what it grants. No machine here boots."""

import os
import socket
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import cli, cli_json, database_dump, free_port, need_qemu, noise
from helpers.downloads import NATIVE
from helpers.machines import create, write_work
from smolpack.bundle.opened import OpenedBundle
from smolpack.format.config import DEVICES, MEMORY, encode_config
from smolpack.library.library import Library
from smolpack.machine.record import find_machine
from smolpack.remote import preflight, source, volumes
from smolpack.remote.driver import handoff

THERE = "ssh://server/agent"
FOREIGN = "arm64" if NATIVE == "amd64" else "amd64"


@pytest.fixture(autouse=True)
def _qemu():
    need_qemu()


def mark(name="agent"):
    return find_machine(Library.default(), name).record().handed_off


def test_all_that_would_fail_is_said_at_once_and_nothing_changes(server, tiny, monkeypatch):
    os.mkdir("data")
    monkeypatch.setenv("TOKEN", "hunter2")
    with server.there():
        cli("trust", "require", "on")
    server.on_login("PATH=${PATH%%:*}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        grants = [
            "--secret",
            "KEY=env:TOKEN",
            "--ssh-agent",
            "-v",
            "data:/data",
            "-p",
            f"{port}:80",
        ]
        cli("create", tiny(architecture=FOREIGN).id, "--name", "agent", *grants)
        before = smolpack.bundles()
        said = cli("handoff", "agent", THERE, code=1).stderr.decode()
        emulated = cli("handoff", "agent", THERE, "--emulate", "--dry-run", code=1).stderr.decode()
    assert "6 problems" in said
    for problem in ("$TOKEN", "SSH agent", "--volumes", "in use", "--onto", "trust require"):
        assert problem in said
    assert "is not installed" in emulated
    assert (smolpack.bundles(), mark()) == (before, None)
    with server.there():
        assert smolpack.bundles() == smolpack.machines() == []


def test_an_env_file_is_read_on_this_host(server, tiny):
    smolpack.Machine.create(tiny(), name="agent")
    flags = ("--env-file", "/dev/stdin", "-e", "B=flag")  # the other host has another stdin
    cli("handoff", "agent", THERE, *flags, stdin=b"A=file\nB=file")
    with server.there():
        assert smolpack.Machine.get("agent").info().settings.env == ("A=file", "B=flag")


def test_a_dry_run_moves_nothing(server, tiny):
    smolpack.Machine.create(tiny(), name="agent")
    assert cli_json("handoff", "agent", THERE, "--dry-run")["checkpoint"] is None
    assert (server.machines(), mark(), len(smolpack.bundles())) == ({}, None, 1)


def test_a_dry_run_records_no_grant_and_takes_no_checkpoint(tiny, home):
    os.mkdir("data")
    Path("Smolfile").write_text('volumes = ["data:/data"]')
    create(tiny())
    before = database_dump(home)
    cli("handoff", "agent", "other", "--dry-run", "-s", "Smolfile")
    assert database_dump(home) == before

    handoff("agent", "other")
    for name in ("agent", "other"):
        write_work(name.encode(), name)
    before = [smolpack.history(name) for name in ("agent", "other")]
    cli("handoff", "agent", "third", "--dry-run")
    cli("handoff", "agent", "other", "--dry-run", code=1)
    assert [smolpack.history(name) for name in ("agent", "other")] == before


def test_a_rerun_refuses_flags_that_it_would_ignore(tiny):
    create(tiny())
    flags = ["-e", "A=b", "-p", f"{free_port()}:80", "--allow-host", "example.com"]
    cli("handoff", "agent", "other", *flags)
    write_work(b"later work", "other")
    assert b"already" in cli("handoff", "agent", "other", *flags).stderr
    assert b"smolpack update other" in cli("handoff", "agent", "other", "--no-net", code=2).stderr


def test_grants_go_out_by_name_and_the_old_self_keeps_its_own(server, tiny, monkeypatch):
    for folder in ("ours", "theirs"):
        os.mkdir(folder)
    monkeypatch.setenv("TOKEN", "hunter2")
    port, other = free_port(), free_port()
    old = smolpack.Machine.create(
        tiny(),
        name="agent",
        secrets=["KEY=env:TOKEN", "SPARE=env:TOKEN"],
        ports=[f"{port}:80", f"{free_port()}:81"],
        volumes=["ours:/data"],
        allow_hosts=["example.com"],
        allow_cidrs=["10.1.0.0/16"],
        allow_loopback=[5432],
    ).info()
    server.on_login("export TOKEN=theirs")
    flags = ["-v", f"{Path('theirs').resolve()}:/data", "-p", f"{other}:81", "--cpus", 3]
    said = cli("handoff", "agent", THERE, *flags, "--remove-secret", "SPARE").stderr
    assert b"--allow-loopback 5432 is dropped" in said
    there = server.machines()["agent"]
    assert there.grants == smolpack.Grants(
        secrets=(smolpack.Secret("KEY", "env", "TOKEN"),),
        ports=(f"{port}:80", f"{other}:81"),
        volumes=(smolpack.Mount(str(Path("theirs").resolve()), "/data"),),
    )
    assert there.settings.network == smolpack.Network(allow_hosts=("example.com",), allow_cidrs=())
    assert (there.settings.cpus, there.state, mark().to) == (3, "stopped", THERE)

    with server.there():
        server.machine("agent").update(allow_hosts=["example.org"], allow_loopback=[22])
    handoff(THERE, "agent", volume_contents="omit")
    (back,) = smolpack.machines()
    assert (back.grants, back.settings.network) == (old.grants, old.settings.network)
    assert mark() is None
    with server.there():
        assert mark().to.startswith("agent on ")


def test_a_port_that_does_not_come_back_is_named(server, tiny):
    kept, added = f"{free_port()}:80", f"{free_port()}:81"
    smolpack.Machine.create(tiny(), name="agent", ports=[kept])
    handoff("agent", THERE)
    with server.there():
        server.machine("agent").update(ports=[added])
    said = cli("handoff", THERE, "agent").stderr.decode()
    assert f"the port {added} is dropped" in said
    assert kept not in said


def test_a_machine_from_a_server_grants_itself_nothing(server, tiny):
    Path("private").write_text("ours")
    with server.there():
        smolpack.Machine.create(
            tiny(),
            name="agent",
            secrets=["KEY=file:private"],
            volumes=[".:/data"],
            ports=[f"{free_port()}:80"],
            ssh_agent=True,
            allow_loopback=[22],
            allow_cidrs=["192.168.0.0/16"],
        )
    with pytest.raises(smolpack.NotFoundError, match="--secret KEY="):
        handoff(THERE, "agent", volume_contents="omit")
    handoff(THERE, "agent", volume_contents="omit", remove_secrets=["KEY"])
    (here,) = smolpack.machines()
    assert (here.grants, here.settings.network) == (
        smolpack.Grants(),
        smolpack.Network(allow_cidrs=()),
    )


def test_a_return_onto_a_changed_or_unrelated_machine_is_refused(server, tiny):
    bundle = tiny()
    agent = smolpack.Machine.create(bundle, name="agent")
    handoff("agent", THERE)
    agent.update(env={"EDITED": "here"})
    with pytest.raises(smolpack.Error, match="has changed since") as refusal:
        handoff(THERE, "agent")
    assert "rollback" not in refusal.value.hint  # it would keep the setting
    assert "smolpack update agent" in refusal.value.hint
    handoff(THERE, "both")
    agent.delete()
    smolpack.Machine.create(bundle, name="agent")
    with pytest.raises(smolpack.Error, match="not the one being handed off"):
        handoff(THERE, "agent")
    with pytest.raises(smolpack.UsageError, match="the same machine"):
        handoff("agent", "agent")


def test_a_stale_source_cannot_undo_the_destinations_work(server, tiny):
    agent = smolpack.Machine.create(tiny(), name="agent")
    handoff("agent", THERE)
    with server.there():
        server.machine("agent").update(env={"EDITED": "there"})
    assert handoff("agent", THERE).bytes_moved == 0
    agent.update(env={"EDITED": "here"})
    with pytest.raises(smolpack.Error, match="has changed since"):
        handoff("agent", THERE)
    assert "EDITED=there" in server.machines()["agent"].settings.env


def test_only_what_the_other_library_lacks_is_sent(server, tiny):
    shared = {"shared": noise(2 << 20)}
    smolpack.Machine.create(tiny(shared), name="first")
    smolpack.Machine.create(tiny({**shared, "z": noise(100_000, 1)}), name="second")
    assert handoff("first", "ssh://server/first").bytes_moved > 2 << 20
    assert 100_000 < handoff("second", "ssh://server/second").bytes_moved < 200_000
    assert handoff("ssh://server/second", "ssh://server/third").bytes_moved == 0
    with server.there():
        assert smolpack.gc().bundles_removed == 0
        assert smolpack.check().chunks


def test_trust_require_takes_a_signature_made_on_this_side(server, tiny, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    trusted, other = (smolpack.load_key(smolpack.keygen(name).private) for name in ("a", "b"))
    agent = smolpack.Machine.create(tiny(), name="agent")
    smolpack.trust_add("a.pub")
    with server.there():
        smolpack.trust_add("a.pub")
        smolpack.trust_require(True)
    with pytest.raises(smolpack.UntrustedError, match="does not trust the key"):
        handoff("agent", THERE, sign_key=other)
    signed = agent.checkpoint(sign_key=trusted)
    assert handoff("agent", THERE).checkpoint == signed.id

    with server.there():
        server.machine("agent").update(cpus=2)
    smolpack.trust_require(True)
    with pytest.raises(smolpack.UntrustedError, match="needs a signature"):
        handoff(THERE, "agent")
    assert smolpack.verify(handoff(THERE, "agent", sign_key=trusted).checkpoint)


def test_a_bundle_that_the_peer_chose_is_not_signed(server, tiny, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    key = smolpack.keygen("key").private
    smolpack.Machine.create(tiny(architecture=FOREIGN), name="agent")
    with server.there():
        tiny(name="native")
    handoff("agent", THERE, onto="native", sign_key=key)
    assert server.machines()["agent"].platform == f"linux/{NATIVE}"
    with server.there():
        assert smolpack.open("native").inspect()["signatures"] == []


def test_a_source_that_keeps_changing_is_not_marked(server, tiny, monkeypatch):
    agent, real_mark = smolpack.Machine.create(tiny(), name="agent"), source.mark

    def change_first(library, request):
        agent.update(env={"AFTER": request.checkpoint})
        return real_mark(library, request)

    with monkeypatch.context() as patch:
        patch.setattr(source, "mark", change_first)
        with pytest.raises(smolpack.Error, match="keeps starting"):
            handoff("agent", THERE)
    assert mark() is None
    handoff("agent", THERE)
    assert server.machines()["agent"].settings.env == agent.info().settings.env


def test_a_stale_source_cannot_undo_work_that_came_by_another_machine(tiny):
    smolpack.Machine.create(tiny(), name="agent")
    handoff("agent", "second")
    smolpack.Machine.get("second").update(env={"EDITED": "second"})
    handoff("second", "third")
    handoff("agent", "third")
    assert "EDITED=second" in smolpack.Machine.get("third").info().settings.env
    smolpack.Machine.get("agent").update(cpus=2)
    with pytest.raises(smolpack.Error, match="may have changes that the source is missing"):
        handoff("agent", "third")


def test_a_destination_that_was_rolled_back_has_not_arrived(tiny):
    smolpack.Machine.create(tiny({"work": b"precious"}), name="agent")
    handoff("agent", "second")
    smolpack.Machine.get("second").rollback(tiny())
    with pytest.raises(smolpack.Error, match="has changed since"):
        handoff("agent", "second")


def test_volumes_that_were_omitted_have_not_arrived(tiny):
    os.mkdir("data")
    smolpack.Machine.create(tiny(), name="agent", volumes=["data:/data"])
    handoff("agent", "second", volume_contents="omit")
    smolpack.Machine.get("second").update(cpus=2)
    with pytest.raises(smolpack.Error, match="has changed since"):
        handoff("agent", "second", volume_contents="copy")


def test_another_onto_or_new_volume_contents_have_not_arrived(tiny, monkeypatch):
    monkeypatch.setattr(volumes, "with_folders", lambda bundle, *_: bundle)  # which would boot
    os.mkdir("data")
    smolpack.Machine.create(tiny(), name="agent", volumes=["data:/data"])
    handoff("agent", "second", volume_contents="copy")
    smolpack.Machine.get("second").update(cpus=2)
    assert handoff("agent", "second", volume_contents="copy").bytes_moved == 0
    with pytest.raises(smolpack.Error, match="has changed since"):
        handoff("agent", "second", volume_contents="copy", onto=tiny({"other": b""}))
    Path("data/new").touch()
    with pytest.raises(smolpack.Error, match="has changed since"):
        handoff("agent", "second", volume_contents="copy")


def test_a_refusal_names_no_checkpoint_that_has_been_pruned(tiny):
    agent = smolpack.Machine.create(tiny(), name="agent")
    handoff("agent", "second")
    agent.update(cpus=2)
    agent.checkpoint()
    smolpack.Machine.get("second").update(cpus=3)
    smolpack.Machine.get("second").checkpoint()
    for name in ("agent", "second"):
        smolpack.prune(name, keep_last=1)
    smolpack.Machine.get("second").rollback(tiny({"other": b""}))
    smolpack.gc()
    with pytest.raises(smolpack.Error, match="has changed since") as refusal:
        handoff("second", "agent")
    assert "`smolpack rm agent`" in refusal.value.hint


def test_files_that_are_past_our_readers_do_not_stop_a_handoff(tiny, monkeypatch):
    def refuse(*_):
        raise smolpack.UnsupportedError("a folder is too deep")

    monkeypatch.setattr("smolpack.bundle.diff.changes", refuse)
    smolpack.Machine.create(tiny(), name="agent")
    handoff("agent", "second")
    assert mark().to == "second"


def test_what_came_encrypted_is_known_for_that_at_the_destination(server, tiny, caplog):
    bundle = tiny()
    Library.default().mark_decrypted(bundle.id)
    smolpack.Machine.create(bundle, name="agent").checkpoint()
    smolpack.Machine.get("agent").update(cpus=2)
    handoff("agent", THERE)
    with server.there():
        server.machine("agent").checkpoint(output="clear.smolmachine")
    assert "arrived encrypted" in caplog.text


def test_saved_memory_is_neither_signed_nor_taken(tiny, monkeypatch):
    monkeypatch.setenv("SMOLPACK_PASSWORD", "")
    key, real_save = smolpack.keygen("key").private, source.save
    smolpack.trust_add("key.pub")
    smolpack.Machine.create(tiny(), name="agent")

    def save_with_memory(library, request):
        saved = real_save(library, request)
        config = saved.config
        parts = config.parts | dict.fromkeys((MEMORY, DEVICES), config.parts["rootfs"])
        lineage = replace(config.checkpoint, memory={"cpus": "1", "memory": "512"})
        data = encode_config(replace(config, parts=parts, checkpoint=lineage))
        library.add(data, "elsewhere")
        return OpenedBundle(library, data)

    monkeypatch.setattr(source, "save", save_with_memory)
    with pytest.raises(smolpack.DamagedError, match="it offered saved memory"):
        handoff("agent", "second", sign_key=key)
    assert [each.name for each in smolpack.machines()] == ["agent"]


def test_the_destination_is_not_told_the_files_of_a_volume(tiny, monkeypatch):
    os.mkdir("diary")
    smolpack.Machine.create(tiny(), name="agent", volumes=["diary:/data"])
    os.rmdir("diary")
    plans, real_check = [], preflight.check
    monkeypatch.setattr(
        preflight, "check", lambda *given: plans.append(given) or real_check(*given)
    )
    with pytest.raises(smolpack.Error, match="diary"):
        handoff("agent", "second", volume_contents="copy")
    assert "diary" not in repr(plans[0][1])


def test_a_credential_goes_out_by_name_and_never_comes_in(server, tiny, monkeypatch):
    source = smolpack.Secret("KEY", "env", "TOKEN")
    narrow = smolpack.Credential("api", "KEY", ("example.com",), ("PROPFIND",), source=source)
    manager = replace(narrow, name="manager", variable="PASS", source=None)
    smolpack.Machine.create(
        tiny(),
        name="agent",
        credentials=[narrow, manager],
        secrets=["PASS=cmd:touch ran"],
        proxy="proxy.example.com",
        ports=[f"0.0.0.0:{(port := free_port())}:80"],
    )
    said = cli("handoff", "agent", THERE, code=4).stderr.decode()
    assert ("needs $TOKEN" in said, "credential manager" in said) == (True, True)
    server.on_login("export TOKEN=theirs")
    said = cli("handoff", "agent", THERE, "--remove-credential", "manager").stderr.decode()
    assert ("--proxy is dropped" in said, f"-p 0.0.0.0:{port}:80 is dropped" in said) == (
        True,
        True,
    )
    there = server.machines()["agent"]
    assert there.grants == smolpack.Grants(credentials=(narrow,), ports=(f"{port}:80",))
    assert (there.settings.network, os.path.exists("ran")) == (None, False)

    monkeypatch.setenv("TOKEN", "ours")
    assert b"Pass --credential api=KEY@example.com" in cli("handoff", THERE, "new", code=4).stderr
