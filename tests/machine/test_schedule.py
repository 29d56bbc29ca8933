"""`smolpack archive`, with real guests."""

import os
import shutil
import signal
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest

import smolpack
from helpers import cli, cli_json, eventually
from helpers.downloads import PROJECT
from helpers.guides import examples, run_shell
from helpers.machines import WORK, create, shell, write_work
from helpers.quirky_registry import quirky_registry
from helpers.seaweed import BUCKET, SECRET_KEY
from smolpack.format.config import Step
from smolpack.machine.schedule import ScheduleStore
from smolpack.machine.supervisor.archiving import recordable

ARCHIVE = "oci:archive"


def archived(source=ARCHIVE, path="/workspace/note", **options):
    try:
        return smolpack.open(source, pull="always", **options).read_file(path)
    except (smolpack.NotFoundError, smolpack.DamagedError):  # not yet, or just pruned
        return None


def archivers(machine):
    folder = str(machine._backend.stored.folder)
    found = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    return [each for each in found if "smolpack.api.archiver" in each and folder in each]


@pytest.fixture
def machine(named):
    return smolpack.Machine.create("busybox", name="agent")


def test_the_guide_and_its_recovery_drill(kits, bucket, monkeypatch, tmp_path):
    os.symlink(PROJECT / "examples", "examples")
    monkeypatch.setenv("SMOLPACK_PASSWORD", "correct horse")
    shutil.copytree(kits, "drill")
    ours = {f"s3://{BUCKET}/drill": bucket}
    try:
        shown = run_shell(*examples("docs/recovery.md", "sh"), replace=ours).decode()
        assert "--- a/config\n+++ b/config\n@@ -1,1 +1,1 @@\n-port = 80\n+port = eighty\n" in shown
        assert "port = 80\nnotes\nmore\n" in shown

        monkeypatch.setenv("SMOLPACK_HOME", str(tmp_path / "recovered"))
        opening = {"identity": "owner.key", "verify_key": "signer.pub"}
        assert archived(bucket, "/workspace/plan.md", **opening) == b"a day of work\nthe next day\n"
        listed = smolpack.history(bucket, **opening)
        assert {(each.signed, each.after_gap) for each in listed} == {(True, False)}
        assert [each.id for each in smolpack.history("notes")] == [each.id for each in listed]
        # The first run that followed the write saved it, so no more than an interval was at risk.
        written = smolpack.history(bucket, path="/workspace/plan.md", identity="owner.key")[-1]
        mtime = smolpack.open(written.reference, **opening).list_dir("/workspace")[-1].mtime_ns
        since = smolpack.history(
            bucket, since=datetime.fromtimestamp(mtime / 1e9, UTC), identity="owner.key"
        )
        assert written.id in [each.id for each in since[-2:]]
        # The new library went on with the same key and packs.
        new, old = (smolpack.open(each.reference, **opening)._opened.remote for each in listed[:2])
        reused = {each.digest for each in old.manifest.layers}
        assert sum(e.size for e in new.manifest.layers if e.digest not in reused) < 200_000
    finally:
        for home in (kits, tmp_path / "recovered"):
            monkeypatch.setenv("SMOLPACK_HOME", str(home))
            for each in smolpack.machines():
                smolpack.Machine.get(each.name).delete(force=True)
    for path in (tmp_path / "recovered").rglob("*.json"):
        assert not {b"correct horse", SECRET_KEY.encode()} & {*path.read_bytes().split(b'"')}
    shutil.rmtree(tmp_path / "recovered")


def test_it_skips_prunes_and_survives_stops_without_a_password(machine, monkeypatch):
    smolpack.keygen("signer", password="pw")
    smolpack.keygen("owner", encryption=True)
    opening = {"identity": "owner.key", "verify_key": "signer.pub"}
    other = create(machine.bundle, "other").checkpoint(push=ARCHIVE, encrypt_to="owner.pub")
    key = smolpack.load_key("signer.key", password="pw")
    first = machine.archive(ARCHIVE, every=1, sign_key=key, keep_last=2)
    assert (first.behind, first.lag_seconds, len(first.encrypt_to)) == (False, 0, 1)
    os.remove("signer.key")

    shell(machine, "echo one > /workspace/note")
    eventually(lambda: archived(identity="owner.key") == b"one\n", 60)
    before = eventually(lambda: (now := machine.info().archive).waiting == 0 and now)
    eventually(lambda: machine.info().archive.archived > before.archived, 60)
    assert machine.info().archive.reference == before.reference

    machine.archive(ARCHIVE, every="1h", keep_last=2)  # it keeps its signer
    for end, text in ((machine.stop, b"two\n"), (machine.suspend, b"three\n")):
        machine.write_file("/workspace/note", text)
        end()
        assert archived(**opening) == text
        assert "archived" in cli("ps", "agent").stdout.decode()
        assert (machine.info().archive.lag_seconds, machine.info().archive.behind) == (0, False)
    eventually(lambda: not archivers(machine))
    listed = smolpack.history(ARCHIVE, identity="owner.key")
    assert [each.machine for each in listed] == ["agent", "agent", "other"]
    assert (listed[-1].id, len(smolpack.history("agent"))) == (other.id, 2)

    (fork,) = machine.fork(["fork"], cold=True)
    assert fork.info().archive is None
    cli("archive", "agent", "--off")
    assert b"not being archived" in cli("archive", "agent", code=4).stderr


def test_an_outage_delays_the_archive_and_loses_nothing(machine, tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        place = f"{registry.address}/team/agent"
        machine.archive(place, every="1h")
        registry.outage = 403
        machine.write_file("/workspace/note", b"one")
        machine.checkpoint(message="by hand")
        with pytest.raises(smolpack.TransferError, match="cannot archive agent"):
            machine.archive_now()
        machine.write_file("/workspace/note", b"two")
        assert b"is behind" in cli("stop", "agent").stderr
        assert b"archive behind by" in cli("ps", "agent").stdout
        assert machine.info().archive.waiting == 2
        assert b"lacks its last changes" in cli("rm", "agent", code=1).stderr

        registry.outage = False
        # A run that only pushes may get in first, and must not end the retries of the last run.
        store = ScheduleStore(machine._backend.stored)
        assert store.start_archiver({}, takes_checkpoint=False).wait() == 0
        eventually(lambda: not machine.info().archive.behind, 90)
        assert archived(place) == b"two"
        listed = smolpack.history(place, verify=True)
        assert [(e.message, e.signed, e.after_gap) for e in listed] == [
            (message, True, False) for message in (None, "by hand", None)
        ]

        shell(machine, "echo three > /workspace/note; sync")
        os.kill(machine.info().pid, signal.SIGKILL)
        eventually(lambda: machine.info().archive.behind)
        assert not cli_json("archive", "agent", "--now")["behind"]
        assert archived(place) == b"three\n"


def test_each_exec_keeps_a_log(named, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    with quirky_registry(tmp_path / "registry") as server:
        port = int(server.address.rpartition(":")[2])
        machine = smolpack.boot(
            "busybox", name="agent", secrets=["TOKEN=env:TOKEN"], allow_loopback=[port]
        )
        machine.archive(ARCHIVE, each_exec=True)
        machine.exec("echo hunter2-hunter2 > /tmp/x; exit 3")
        machine.exec(["wget", "-q", "-O", "/workspace/note", f"http://10.0.2.2:{port}/v2/"])
    machine.read_file("/workspace/note")
    job = machine.start_job(["true"])
    eventually(lambda: machine.jobs()[job.id - 1].ended)
    eventually(lambda: not machine.info().archive.waiting, 60)
    machine.exec("echo last > /workspace/note", stop_after=True)
    eventually(lambda: not machine.info().archive.behind, 60)

    listed = smolpack.history(ARCHIVE, verify=True)[::-1]
    steps = [(each.command[-1], each.exit_code, each.hosts) for each in listed if each.command]
    assert steps == [
        ("echo [secret] > /tmp/x; exit 3", 3, []),
        (f"http://10.0.2.2:{port}/v2/", 0, ["10.0.2.2"]),
        ("true", 0, []),
        ("echo last > /workspace/note", 0, []),
    ]
    assert {(each.signed, each.after_gap) for each in listed} == {(True, False)}
    shown = cli("history", ARCHIVE).stdout.decode()
    assert "$ echo [secret] > /tmp/x; exit 3" in shown
    assert smolpack.open(listed[-1].reference).read_file("/workspace/note") == b"last\n"


def test_a_credential_from_a_file_is_masked(named):
    Path("token").write_text("from-a-file\n")
    grants = {"credentials": ["key=KEY@api.example.com"], "secrets": ["KEY=file:token"]}
    machine = smolpack.boot("busybox", name="agent", **grants)
    machine.archive(ARCHIVE, each_exec=True)
    machine.exec("echo from-a-file")
    assert smolpack.history("agent")[0].command[-1] == "echo [secret]"


def test_a_step_is_masked_before_it_is_cut():
    command = (
        "git",
        "https://me:pw@example.com/a",
        "injected\udcff",
        "x" * 4045 + "Secret-Value" * 9,
    )
    step = recordable(Step(command, 0), ["secret-value.example.com"], ["Secret-Value", "injected"])
    assert step.command[:3] == ("git", "https://me:[secret]@example.com/a", "[secret]\ufffd")
    assert ("Secret" in step.command[3], step.hosts) == (False, ("[secret].example.com",))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([f"{ARCHIVE}:v1"], "cannot have a tag"),
        ([ARCHIVE, "--every", "0"], "from 1s"),
        ([ARCHIVE, "--every", "soon"], "from 1s"),
        ([ARCHIVE, "--keep-last", "0"], "keep no checkpoint"),
        ([ARCHIVE, "--off"], "only one of"),
        (["--every", "1m"], "give DEST"),
        (["somewhere"], "does not include a registry"),
    ],
)
def test_bad_flags(tiny, arguments, words):
    machine = create(tiny())
    assert words in cli("archive", "agent", *arguments, code=2).stderr.decode()
    assert machine.info().archive is None


def test_a_first_run_that_fails_changes_nothing(tiny):
    machine = create(tiny())
    earlier = machine.archive(ARCHIVE)
    Path("taken").mkdir()
    Path("taken/file").touch()
    with pytest.raises(smolpack.Error, match="other files"):
        machine.archive("oci:taken", every=9)
    assert machine.info().archive == earlier
    assert earlier.destination == f"oci:{Path('archive').absolute()}"


def test_pruning_spares_what_was_never_pushed_and_latest_follows_a_rollback(tiny):
    machine = create(tiny())
    write_work(b"precious")
    precious = machine.checkpoint()
    write_work(b"good")
    good = machine.archive(ARCHIVE, keep_last=2).reference
    write_work(b"bad")
    machine.rollback(good)
    machine.archive_now()
    assert archived(path=WORK) == b"good"
    for number in range(3):
        machine.checkpoint(message=str(number))
    machine.archive_now()
    assert [each.id for each in smolpack.history("agent")] == [
        *(each.id for each in smolpack.history(ARCHIVE)),
        precious.id,
    ]


def test_what_was_restored_from_an_encrypted_archive_stays_encrypted(machine):
    smolpack.keygen("owner", encryption=True)
    (source,) = machine.fork(["source"])
    source.write_file("/workspace/note", b"private")
    source.checkpoint(push=ARCHIVE, encrypt_to="owner.pub")
    machine.restore(ARCHIVE, "/workspace/note", identity="owner.key")
    with pytest.raises(smolpack.UsageError, match="cannot be pushed unencrypted"):
        machine.checkpoint(push="oci:plain")
    last = [machine.checkpoint() for _ in range(3)][-1]
    smolpack.prune("agent", keep_last=1)
    with pytest.raises(smolpack.UsageError, match="cannot be pushed unencrypted"):
        last.push("oci:plain")


def test_a_prune_that_fails_stays_visible_until_one_works(machine, tmp_path):
    shown = []

    def look(request):
        if request.method == "DELETE":
            shown.append(machine.info().archive.error)

    with quirky_registry(tmp_path / "registry", deletes=False) as registry:
        machine.archive(f"{registry.address}/agent", every="1h", each_exec=True, keep_last=1)
        machine.write_file("/workspace/note", b"one")
        with pytest.raises(smolpack.TransferError, match="cannot prune"):
            machine.archive_now()

        registry.before = look
        machine.exec(["true"])  # the run that pushes a step does not usually prune
        eventually(lambda: shown, 60)
        assert "cannot prune" in shown[0]

        registry.deletes = True
        assert machine.archive_now().error is None


def test_a_handoff_leaves_the_schedule_behind_and_it_goes_on_after_the_return(machine):
    machine.archive(ARCHIVE, every="1h")
    machine.write_file("/workspace/note", b"before")
    assert b"the schedule of agent does not move" in cli("handoff", "agent", "away").stderr
    away = smolpack.Machine.get("away")
    assert (archived(), away.info().archive) == (b"before", None)

    away.write_file("/workspace/note", b"after")
    smolpack.handoff("away", "agent")
    machine.stop()
    assert (archived(), machine.info().archive.behind) == (b"after", False)
