import socket
import stat
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import SMALL_MACHINE, cli, cli_json, eventually
from helpers.downloads import FOREIGN
from smolpack.bundle.disk_cache import cached_path
from smolpack.bundle.opened import OpenedBundle
from smolpack.format.config import encode_config
from smolpack.library.library import Library
from smolpack.machine.checkpoint.capture import add_local_bundle

pytestmark = pytest.mark.usefixtures("named")

# Its token is only in its memory. It draws a random number as soon as its host name changes.
COUNTER = """token=$(cat /proc/sys/kernel/random/uuid); echo $token > /tmp/token; echo up
while :; do read name < /proc/sys/kernel/hostname; read draw < /proc/sys/kernel/random/uuid
[ -e /tmp/drew-$name ] || echo $draw > /tmp/drew-$name; echo $token $name >> /workspace/log; echo tick; usleep 50000; done"""


def started(**options):
    machine = smolpack.boot("busybox", name="agent", detach=True, command=COUNTER, **options)
    eventually(machine.logs)
    return machine, machine.read_file("/tmp/token").strip()


def carries_on(machine, token):
    name = machine.exec(["hostname"]).stdout.strip()
    eventually(lambda: machine.exec("tail -1 /workspace/log").stdout.split() == [token, name])
    return name


def test_a_checkpoint_with_memory_resumes_its_processes_once():
    machine, token = started(allow_loopback=[9])
    machine.exec(
        "echo held > /deleted; exec 3< /deleted; rm /deleted; sleep 600 & echo $! > /tmp/holder"
    )
    machine.checkpoint()
    said = cli_json("checkpoint", "agent", "--with-memory", "-o", "m.smolcheckpoint")
    assert said["has_memory"]
    assert carries_on(machine, token) == b"agent"

    with smolpack.boot("m.smolcheckpoint") as resumed:
        assert resumed.resumed
        # Root would resume it anyway, but nobody else could.
        assert cached_path(resumed.bundle._opened, "memory").stat().st_mode & stat.S_IWUSR
        assert carries_on(resumed, token) == b"smolpack"
        held = "echo 3 > /proc/sys/vm/drop_caches; cat /proc/$(cat /tmp/holder)/fd/3"
        assert resumed.exec(held).stdout == b"held\n"
        assert abs(int(resumed.exec("date +%s").stdout) - time.time()) < 3
    assert cli("boot", "m.smolcheckpoint", "--", "cat", "/tmp/holder").stdout.strip().isdigit()
    with smolpack.boot("m.smolcheckpoint", overlay=11) as other:
        assert (other.resumed, other.exec("ls /tmp").stdout) == (False, b"")

    copy = smolpack.Machine.create("m.smolcheckpoint", name="copy")
    with socket.create_server(("127.0.0.1", 0)) as busy:  # a start that fails uses nothing up
        copy.update(ports=[f"{busy.getsockname()[1]}:80"])
        with pytest.raises(smolpack.Error, match="in use"):
            copy.start()
    copy.start()
    assert carries_on(copy, token) == b"copy"
    eventually(copy.logs)
    assert b"up" not in copy.logs()  # its workload was taken over, and not started again
    copy.stop()
    copy.start()
    assert not copy.resumed

    machine.rollback(said["id"])
    assert machine.resumed
    assert carries_on(machine, token) == b"agent"


def test_elsewhere_the_same_checkpoint_boots_from_its_disks_and_says_why(caplog):
    machine, token = started()
    taken = machine.checkpoint(with_memory=True)
    config, library = taken._opened.config, Library.default()
    needs = config.checkpoint.memory
    assert needs.keys() >= {"accelerator", "QEMU", "host CPU"}

    def boots_from_disks(bundle, words, **options):
        caplog.clear()
        with smolpack.boot(bundle.id, **options) as booted:
            assert not booted.resumed
            assert token in booted.read_file("/workspace/log")
        assert words in caplog.text

    def altered(**fields):
        return replace(config, checkpoint=replace(config.checkpoint, **fields))

    boots_from_disks(
        add_local_bundle(library, altered(memory=needs | {"QEMU": "6.0"}), taken.id),
        "its QEMU was 6.0",
    )
    broken = replace(config, parts=config.parts | {"devices": config.parts["initramfs"]})
    boots_from_disks(add_local_bundle(library, broken, taken.id), "cannot be resumed")

    foreign = OpenedBundle(library, encode_config(altered(message="from elsewhere")))
    library.add(foreign.config_data, "elsewhere")
    boots_from_disks(foreign, "--trust-memory")
    assert (
        cli("boot", foreign.id, "--trust-memory", "--", "cat", "/tmp/token").stdout.strip() == token
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_PASSWORD", "")
        smolpack.keygen("key")
        smolpack.sign(foreign.id, "key.key")
    boots_from_disks(foreign, "--trust-memory")
    key = smolpack.trust_add("key.pub")
    try:
        assert cli("boot", foreign.id, "--", "cat", "/tmp/token").stdout.strip() == token
    finally:
        smolpack.trust_remove(key.name)


def test_memory_that_has_held_a_secret_needs_encryption_or_an_override(monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret")
    machine = smolpack.boot("busybox", name="agent", secrets=["TOKEN=env:TOKEN"])
    machine.update(remove_secrets=["TOKEN"])
    assert b"--encrypt-to" in cli("checkpoint", "agent", "--with-memory", code=2).stderr
    cli("keygen", "age", "--encryption")
    sealed = machine.checkpoint(with_memory=True, output="sealed", encrypt_to=["age.pub"])
    with pytest.raises(smolpack.Error, match="encrypt"):
        sealed.save("plain")
    with smolpack.boot(sealed) as resumed, pytest.raises(smolpack.UsageError, match="secrets"):
        resumed.checkpoint(with_memory=True)
    assert machine.checkpoint(with_memory=True, allow_secrets=True, output="plain").has_memory
    assert not machine.checkpoint(if_changed=True).has_memory


def test_swap_and_open_files_are_kept_with_memory_and_only_with_it():
    machine = smolpack.boot("busybox", name="agent", workdir="/workspace")
    made = machine.exec("""set -e; fallocate -l 32M swap; chmod 600 swap; mkswap swap; swapon swap
        yes ORPHAN | head -c 99999 > open; exec 3< open; rm open; sleep 600 & exec 3<&-; seq 900 | xargs touch
        cd /sys/fs/cgroup; echo +memory > cgroup.subtree_control; mkdir job
        sh -c 'echo $$ > job/cgroup.procs; yes SWAPPED | head -c 9000000 > /tmp/data'
        echo 1M > job/memory.high; sleep 1; echo max > job/memory.high; awk 'NR == 2 {print $4}' /proc/swaps""")
    assert int(made.stdout.split()[-1]) > 4000, made

    def traces(taken):
        part = taken._opened.part("workspace")
        data = b"".join(part.read_extent(each) for _, each in part.extents())
        return b"ORPHAN" in data, b"SWAPPED" in data

    assert traces(machine.checkpoint()) == (False, False)
    whole = machine.checkpoint(with_memory=True)
    assert traces(whole) == (True, True)
    assert traces(machine.checkpoint()) == (False, False)
    with smolpack.boot(whole) as resumed:
        assert resumed.exec("uniq /tmp/data").stdout == b"SWAPPED\n"
        assert traces(resumed.checkpoint()) == (False, False)


def test_with_9p_only_the_disks_are_offered():
    Path("shared").mkdir()
    machine = smolpack.boot("busybox", name="agent", volumes=["shared:/shared:9p"])
    machine.exec("echo own > /file; echo hosts > /shared/file")
    assert b"only the disks" in cli("checkpoint", "agent", "--with-memory", code=1).stderr
    assert b"forks boot cold" in cli("fork", "agent", "copy").stderr
    assert cli("exec", "copy", "--", "cat", "/file", "/shared/file").stdout == b"own\nhosts\n"


def test_processes_carry_on_in_every_fork_and_each_goes_its_own_way():
    machine, token = started()
    waiting = machine.spawn(["cat"])
    assert cli("fork", "agent", "a", "b").stdout == b"a\nb\n"
    forks = [*map(smolpack.Machine.get, "ab"), *machine.fork(2)]
    waiting.write(b"still here")
    assert waiting.read() == (b"still here", b"")
    machine.delete(force=True)
    forks += forks[0].fork(["c"]) + forks[2].fork(1)

    names = [carries_on(each, token) for each in forks]
    assert len(set(names)) == 6
    draws = {each.read_file(b"/tmp/drew-" + name) for each, name in zip(forks, names, strict=True)}
    assert len(draws) == 6
    for each, name in zip(forks, names, strict=True):
        each.write_file("/mine", name)
        assert abs(int(each.exec("date +%s").stdout) - time.time()) < 3
    assert [each.read_file("/mine") for each in forks] == names
    taken = forks[3].checkpoint()
    for each in forks:
        each.close()
    assert forks[1].read_file("/mine") == b"b"
    assert cli("boot", taken.id, "--", "cat", "/mine").stdout == names[3]


@pytest.mark.parametrize("how", ["booted cold", "by migrating", "foreign"])
def test_memory_is_saved_however_the_guest_came_to_be(how, monkeypatch):
    def refuse(*_):
        raise OSError

    if how == "by migrating":  # as on a host with no /proc
        monkeypatch.setattr("smolpack.launcher.memory.RamPages", refuse)
    Path("Smolfile").write_text(SMALL_MACHINE)
    options = {
        "booted cold": {"cold": True},
        "by migrating": {"allow_loopback": [9]},
        "foreign": {"platform": FOREIGN},
    }
    with smolpack.boot(**options[how]) as machine:
        machine.exec(f"({COUNTER}) &")
        eventually(lambda: machine.exec("test -s /workspace/log").exit_code == 0)
        token = machine.read_file("/tmp/token").strip()
        with machine.fork(1)[0] as fork:
            assert fork.resumed
            assert carries_on(fork, token) != carries_on(machine, token)


def test_forks_of_a_stopped_machine_are_stopped_and_all_are_made_or_none():
    machine = smolpack.Machine.create("busybox", name="agent")
    machine.exec("echo one > /file", stop_after=True)
    cli("fork", "agent", "a", "agent", code=1)
    cli("fork", "agent", "a", "a", code=2)
    assert [each.name for each in smolpack.machines()] == ["agent"]
    (fork,) = machine.fork(["a"])
    assert not fork.running
    machine.exec("echo two > /file")
    assert fork.read_file("/file") == b"one\n"
