import hashlib
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, LayoutMaker, cli, eventually, flip, run
from helpers.quirky_registry import BLOB_PATH, quirky_registry
from smolpack.bundle.disk_cache import cached_path
from smolpack.bundle.signatures import referrers
from smolpack.fs import erofs
from smolpack.stores import open_store, parse_address
from smolpack.transfer import lazy, lazy_files, lazy_schedule, read_hints
from smolpack_registry import oci
from smolpack_registry.client import retries

SIZE = 3_000_000


@pytest.fixture
def files():
    """Unlike any others, since the library that boots them lasts between tests."""
    return {f"f{number}": os.urandom(SIZE) for number in range(8)}


@pytest.fixture
def publish(warm, kit_template, files, tmp_path):
    """Builds a bundle in another library, and pushes it."""

    def push(destination):
        Path("data").mkdir()
        for name, data in files.items():
            Path("data", name).write_bytes(data)
        Path("Smolfile").write_text(SMALL_MACHINE + "storage = 1")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SMOLPACK_HOME", str(shutil.copytree(kit_template, tmp_path / "home")))
            return smolpack.build(copy=["data:/data", "data/f0:/workspace"]).push(destination).id

    return push


@pytest.fixture
def served(publish, tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        registry.reference = f"{registry.address}/app:v1"
        registry.bundle_id = publish(registry.reference)
        registry.auth, registry.public, registry.redirects = "bearer", True, True
        registry.log.clear()
        yield registry


@pytest.fixture
def only_on_demand(monkeypatch):
    monkeypatch.setattr(lazy, "_QUIET", 3600)


def reads_back(machine, files, name, folder="/data"):
    digest = machine.exec(["md5sum", f"{folder}/{name}"]).stdout.split()[0]
    return digest.decode() == hashlib.md5(files[name]).hexdigest()


def test_a_guest_runs_on_only_what_it_reads_and_a_pull_goes_on_from_there(
    served, files, only_on_demand
):
    with smolpack.boot(served.reference) as machine:
        assert served.bytes_out < SIZE
        assert reads_back(machine, files, "f3")
        assert reads_back(machine, files, "f0", "/workspace")
        assert 2 * SIZE < served.bytes_out < 3 * SIZE
    assert served.bundle_id not in smolpack.check().ids
    assert smolpack.pull(served.reference).bytes_moved < 7.1 * SIZE


def test_the_commands_program_is_fetched_before_it_is_run(served, only_on_demand):
    with smolpack.boot(served.reference, command=["/data/f5"]):
        eventually(lambda: served.bytes_out > SIZE)
    assert served.bytes_out < 2 * SIZE


def test_no_guest_is_saved_from_disks_that_may_fail_to_be_read(served, only_on_demand, warm):
    saved_before = set(os.listdir(warm / "warm"))
    for _ in range(2):
        smolpack.boot(served.reference).close()
    assert set(os.listdir(warm / "warm")) <= saved_before


def test_a_bundle_of_too_many_pieces_to_keep_track_of_is_pulled_first(served, files, monkeypatch):
    monkeypatch.setattr(lazy_files, "_MAX_EXTENTS", 10)
    with smolpack.boot(served.reference) as machine:
        served.outage = True
        assert reads_back(machine, files, "f1")


def test_the_rest_follows_and_nothing_is_fetched_twice(served, files):
    with smolpack.boot(served.reference) as machine:
        assert reads_back(machine, files, "f7")
        eventually(cached_path(machine.bundle._opened, "workspace").exists)
        served.outage = True
        assert all(reads_back(machine, files, name) for name in files)
    assert served.bytes_out < 9.5 * SIZE
    assert smolpack.check(served.reference, pull="never").ids == [served.bundle_id]


def test_a_stalled_background_holds_up_no_read(served, files, only_on_demand, monkeypatch):
    with smolpack.boot(served.reference) as machine:
        assert machine.exec("md5sum < /dev/null").exit_code == 0
        count = len(served.log)
        served.stall()
        monkeypatch.setattr(lazy, "_QUIET", 0)
        eventually(lambda: any(each.server == "storage" for each in served.log[count:]))
        assert reads_back(machine, files, "f5")
        assert served.bundle_id not in [each.id for each in smolpack.bundles()]
        assert reads_back(
            machine, files, "f0"
        )  # the first of all, which the background is stuck on
        served.release()


def test_a_guest_survives_expired_tokens_and_urls_and_an_outage(
    served, files, only_on_demand, monkeypatch
):
    monkeypatch.setenv("SMOLPACK_GUEST_TIMEOUT", "5s")
    with smolpack.boot(served.reference) as machine, ThreadPoolExecutor() as pool:
        assert reads_back(machine, files, "f1")
        served.expire_tokens()
        served.expire_urls()
        assert reads_back(machine, files, "f2")
        served.outage, count = True, len(served.log)
        reading = pool.submit(reads_back, machine, files, "f4")
        eventually(lambda: len(served.log) > count + 12)  # past the client's own retries
        assert not reading.done()
        served.outage = False
        assert reading.result()


@pytest.mark.parametrize("status", [403, 503])
def test_a_chunk_that_cannot_be_had_is_an_error_and_never_zeros(
    served, only_on_demand, monkeypatch, status
):
    monkeypatch.setattr(retries, "sleep", lambda _: None)
    if status == 503:  # a refusal is not waited out
        monkeypatch.setattr(lazy_schedule, "TIMEOUT", 0)
    output = []
    with smolpack.boot(served.reference) as machine:
        machine.exec("cat /dev/null")
        served.fail(status, times=10_000, path=BLOB_PATH)
        with pytest.raises(smolpack.TransferError):
            machine.spawn(["cat", "/data/f4"]).communicate(None, output.append, output.append)
    assert b"".join(output) == b"cat: read error: Input/output error\n"


def test_a_long_retry_after_is_obeyed_and_fails_reads_at_once(tiny, tmp_path):
    with quirky_registry(tmp_path / "registry") as registry:
        tiny().push(f"{registry.address}/app")
        registry.log.clear()
        registry.fail(429, times=100, retry_after=3600)
        waiting = lazy_schedule.Outage(threading.Event())
        for _ in range(3):
            with pytest.raises(smolpack.TransferError, match="429"):
                waiting.retry(lambda: smolpack.open(f"{registry.address}/app"), forever=False)
        assert len(registry.log) == 1


def test_a_late_download_does_not_move_a_name_back(served, only_on_demand, monkeypatch):
    with smolpack.boot(served.reference):
        served.auth = None
        newer = smolpack.push("busybox", served.reference)
        smolpack.pull(served.reference)
        monkeypatch.setattr(lazy, "_QUIET", 0)
        eventually(lambda: served.bundle_id in [each.id for each in smolpack.bundles()])
    assert smolpack.open(served.reference, pull="never").id == newer.id


def test_a_damaged_chunk_stops_only_the_command_that_reads_it(publish, files):
    publish("oci:layout")
    layout = LayoutMaker("layout")
    for path in map(layout.path, layout.read()["layers"]):
        if (offset := path.read_bytes().find(files["f6"][:64])) >= 0:
            flip(path, offset)
    assert cli("boot", "layout", "--", "cat", "/data/f5").stdout == files["f5"]
    done = cli("boot", "layout", "--", "cat", "/data/f6", code=125)
    assert done.stdout == b""
    assert b"does not match its name" in done.stderr.splitlines()[-2]


def test_a_filesystem_with_a_folder_loop_harms_nothing(warm, monkeypatch):
    fill_blocks = erofs._fill_blocks

    def with_a_loop(entries):
        return fill_blocks(
            {**entries, b"loop": entries[b".."]} if b"marker" in entries else entries
        )

    monkeypatch.setattr(erofs, "_fill_blocks", with_a_loop)
    Path("Smolfile").write_text(SMALL_MACHINE)
    smolpack.build(copy=["Smolfile:/a/b/marker"], output="loop.smolmachine")
    cli("check", "loop.smolmachine")
    done = cli("boot", "loop.smolmachine", "--", "sh", "-c", "find /a; exit 3", code=3)
    assert b"/a/b/marker" in done.stdout
    assert b"Too many levels" in done.stderr


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_recorded_reads_are_fetched_before_they_are_needed(
    publish, files, only_on_demand, tmp_path, is_encrypted, monkeypatch
):
    with quirky_registry(tmp_path / "registry") as registry:
        bundle_id, reference = publish(f"{registry.address}/plain:v1"), f"{registry.address}/app:v1"
        options = {}
        if is_encrypted:
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
            monkeypatch.setenv("SMOLPACK_IDENTITY", str(tmp_path / "key"))
            options = {"encrypt_to": "key.pub"}
        with monkeypatch.context() as patch:
            run("cp", "-R", Path(os.environ["SMOLPACK_HOME"], "warm"), tmp_path / "home")
            patch.setenv("SMOLPACK_HOME", str(tmp_path / "home"))
            cli("boot", bundle_id, "--record-reads", "--", "md5sum", "/data/f2", "/workspace/f0")
            assert smolpack.push(bundle_id, reference, **options).id == bundle_id
            (hint,) = (tmp_path / "home/reads").iterdir()
            stored = [e.read_bytes() for e in (tmp_path / "registry").rglob("*") if e.is_file()]
            assert (hint.read_bytes() in stored) == (not is_encrypted)
            cli("bundles", "rm", bundle_id)
            assert not hint.exists()
        before = registry.bytes_out
        with smolpack.boot(reference) as machine:
            eventually(lambda: registry.bytes_out - before > 2 * SIZE)
            assert reads_back(machine, files, "f2")
            assert reads_back(machine, files, "f0", "/workspace")
        assert registry.bytes_out - before < 3 * SIZE


@pytest.mark.parametrize("kind", ["noise", "too large", "everything"])
def test_a_wrong_hint_changes_only_what_is_fetched_first(
    served, files, only_on_demand, monkeypatch, kind
):
    monkeypatch.setattr(read_hints, "MAX_HINTED_BYTES", SIZE)
    opened = smolpack.open(served.reference)._opened
    hint = {
        "noise": os.urandom(1001),
        "too large": bytes(1 << 20),
        "everything": b"".join(opened.survey("rootfs").chunks) * 2,
    }[kind]
    served.auth = None
    sink = open_store(parse_address(served.reference), write=True, plain_http=False)
    subject = oci.describe_manifest(opened.source.documents[-1])
    referrers.write_carrier(sink, subject, [referrers.put_in_role(sink, hint, "reads")])
    with smolpack.boot(served.reference) as machine:
        eventually(lambda: kind != "everything" or served.bytes_out > SIZE / 2)
        assert reads_back(machine, files, "f6")
    assert served.bytes_out < 3 * SIZE


def test_reads_are_recorded_only_in_a_machine_with_no_name(warm):
    refusal = cli("boot", "busybox", "--name", "a", "--record-reads", "--", "true", code=125)
    assert (b"Remove --name" in refusal.stderr, smolpack.machines()) == (True, [])
