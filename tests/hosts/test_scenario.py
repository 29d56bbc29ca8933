"""What a user does on a host with KVM. `scripts/test-hosts` runs it on each emulated host."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import smolpack
from helpers import eventually, run
from hosts.images import RELEASES, USER_ID

BOOT = "smolpack boot --accel hardware"
# What Linux logs on amd64 and on arm64 when it finds KVM.
SAW_KVM = re.compile("Hypervisor detected: KVM|KVM: hypervisor services detected")
# A process that only saved memory can bring back, and a file on each kind of storage.
WORK = "'echo disk > /workspace/file; echo memory > /tmp/file; httpd -p 80 -h /tmp'"
READ = "'cat /workspace/file; wget -qO- 127.0.0.1/file || echo gone'"
# The host's side of lock_and_watch.c. Its arguments are the command that runs that program.
HOLD_AND_EDIT = """
import fcntl, subprocess, sys
lock = open("locking/lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
guest = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
print(guest.stdout.readline())
open("locking/edit", "w").close()
print(guest.stdout.readline())
lock.close()
print(guest.stdout.read())
sys.exit(guest.wait())
"""
AWKWARD_INITRAMFS = """
import smolpack
from smolpack.launcher import boot_modes
kit, plain = smolpack.open("app")._opened.config.parts["initramfs"].size, boot_modes.launcher_archive
def archive(*arguments):
    data = plain(*arguments)
    return data + bytes((4092 - kit - -kit % 4 - len(data)) % 4096)
boot_modes.launcher_archive = archive
print(smolpack.boot("app", cold=True, cpus=1, accel="hardware").exec("printf up").stdout)
"""


def test_the_host_is_what_it_claims_and_the_wheel_is_installed(host):
    release = host.image.release
    assert host("id -u; id -Gn").split() == [str(USER_ID), "tester", "kvm"]
    assert host("python --version").startswith(f"Python {release.python}.")
    findings = {each["subject"]: each for each in json.loads(host("smolpack doctor --json"))}
    architecture = host.image.architecture
    assert f" {release.qemu}." in findings[f"{architecture} QEMU"]["detail"]
    assert findings[f"{architecture} guests"]["detail"] == "run on hardware, by kvm"


def test_doctor_proves_the_host(host):
    report = host("SMOLPACK_KIT=/shared/kit smolpack doctor --boot --json")
    steps = [each for each in json.loads(report) if each["seconds"] is not None]
    assert {each["status"] for each in steps} == {"ok"}, report
    assert any("kvm" in each["detail"] for each in steps), report


def test_an_emulated_guest_would_not_pass_for_one_on_kvm(host, kits):
    with smolpack.boot(
        host.shared / "kit", platform=host.image.architecture, accel="emulate", cold=True
    ) as machine:
        log = machine.exec("dmesg").stdout.decode()
    assert "Linux version" in log
    assert not SAW_KVM.search(log)


def test_init_ran_on_kvm(host):
    assert SAW_KVM.search(host("smolpack cat app /built-on"))


def test_a_dockerfile_is_built_on_kvm_and_then_cached(host):
    steps = (
        "'FROM base' 'RUN --mount=type=tmpfs,target=/mnt dmesg > /tmp/log' 'RUN cp /tmp/log /log'"
    )
    build = (
        "smolpack build docker --build-context base=/shared/image.tar --kit /shared/kit -t docker"
    )
    first = host(f"""
        mkdir -p docker; printf '%s\\n' {steps} > docker/Dockerfile
        printf '%s\\n' 'cpus = 2' 'memory = 512' 'smolpack.dockerfile = "Dockerfile"' > docker/Smolfile
        {build} --accel hardware --no-net
    """)
    assert SAW_KVM.search(host("smolpack cat docker /log"))
    assert host(f"PATH=$HOME/venv/bin; {build} --no-net") == first


def test_cold_and_warm_boots_with_two_cpus(host):
    script = "-- sh -c 'taskset 1 true; taskset 2 nproc; nproc; dmesg'"
    # The warm ones resume the kit's saved guest, save the bundle's, and then resume that twice,
    # so that the last has a head start.
    logs = [host(f"{BOOT} app {flags} {script}") for flags in ("--cold", "", "", "", "")]
    assert all(log.startswith("1\n2\n") and SAW_KVM.search(log) for log in logs)
    # A resumed guest shows the log of the boot that was saved, with the same times.
    cold, *warm = (re.search(r".*Run /init.*", log)[0] for log in logs)
    assert warm == [warm[0]] * 4
    assert cold != warm[0]


def test_an_initramfs_that_ends_where_the_acpi_tables_are(host):
    assert host(f"python -c {shlex.quote(AWKWARD_INITRAMFS)}") == "b'up'"


def test_the_network_passes_only_what_is_allowed(machines):
    answers = machines("""
        mkdir -p site; echo host > site/file
        httpd -p 127.0.0.1:8001 -h site; httpd -p 127.0.0.1:8002 -h site
        smolpack create app --name a --accel hardware --allow-loopback 8001 -p 8080:80 >/dev/null
        smolpack exec a -- sh -c 'echo guest > /tmp/file; httpd -p 80 -h /tmp
            wget -qO- 10.0.2.2:8001/file
            wget -qO- 10.0.2.2:8002/file || echo refused'
        wget -qO- 127.0.0.1:8080/file
        smolpack update a -p 8081:80 >/dev/null
        wget -qO- 127.0.0.1:8081/file
    """)
    assert answers.split() == ["host", "refused", "guest", "guest"]


def test_a_volume(host):
    answers = host(f"""
        mkdir -p folder; echo host > folder/in
        {BOOT} app -v folder:/data -- sh -c 'cat /data/in; echo guest > /data/out'
        cat folder/out; stat -c %U folder/out
    """)
    assert answers.split() == ["host", "guest", "tester"]


def test_a_volume_shares_locks_and_raises_events(host):
    cpu = {"amd64": "x86_64", "arm64": "aarch64"}[host.image.architecture]
    compiler = [sys.executable, "-m", "ziglang", "cc", "-Os", "-target", f"{cpu}-linux-musl"]
    run(*compiler, "-o", host.shared / "program", Path(__file__).with_name("lock_and_watch.c"))
    answers = host(f"""
        mkdir locking; cp /shared/program locking
        python -c {shlex.quote(HOLD_AND_EDIT)} {BOOT} app -v locking:/data -- /data/program
    """)
    assert answers.split() == ["busy", "edit", "locked"]


@pytest.fixture
def working(machines):
    """A host with a running machine, `a`."""
    machines("smolpack create app --name a --accel hardware")
    machines(f"smolpack exec a -- sh -c {WORK}")
    return machines


def test_space_and_memory_go_back_to_the_host(working):
    measure = """
        cat /proc/[0-9]*/status 2>/dev/null |
            awk '/^Name/ {qemu = /qemu/} qemu && /^RssAnon/ {sum += $2} END {print sum}'
        du -skc $(find $HOME -name '*.qcow2') | awk 'END {print $1}'
    """
    working("smolpack exec a -- sh -c 'head -c 99999999 /dev/zero | tee /tmp/big > /big; sync'")
    full = list(map(int, working(measure).split()))
    working("smolpack exec a -- sh -c 'rm /tmp/big /big; sync'")

    def has_returned():
        now = map(int, working(measure).split())
        return all(before - after > 80 << 10 for before, after in zip(full, now, strict=True))

    eventually(has_returned, 300)
    assert working(f"smolpack exec a -- sh -c {READ}").split() == ["disk", "memory"]


def test_bulk_streams_cross_whole_through_the_stream_disk(working):
    *sums, sectors_read = working("""
        head -c 5000001 /dev/urandom > sent; md5sum < sent
        smolpack exec -i a -- dd bs=1M iflag=fullblock < sent | md5sum
        smolpack cp sent a:/tmp/sent; smolpack cp a:/tmp/sent returned; md5sum < returned
        smolpack exec a -- sh -c 'cd $(dirname $(grep -l streams /sys/block/*/serial)); cat stat' |
            awk '{print $3}'
    """).splitlines()
    assert sums == [sums[0]] * 3
    assert int(sectors_read) * 512 > 5_000_000


def test_a_stop_keeps_the_disks_and_nothing_else(working):
    working("smolpack stop a; smolpack start a")
    assert working(f"smolpack exec a -- sh -c {READ}").split() == ["disk", "gone"]
    assert SAW_KVM.search(working("smolpack exec a -- dmesg"))


def test_a_suspended_machine_wakes_with_its_processes_and_loads_a_module(working):
    working("smolpack suspend a")
    assert working(f"smolpack exec a -- sh -c {READ}").split() == ["disk", "memory"]
    assert "bridge" in working(
        "smolpack exec a -- sh -c 'ip link add one type bridge; cat /proc/modules'"
    )


def test_a_workload_as_pid_1(host):
    assert host(f"{BOOT} app --pid1 -- sh -c 'echo $$'").split() == ["1"]


def test_a_fork_has_the_processes_and_its_own_disks(working):
    working("smolpack fork a b; smolpack exec a -- rm /workspace/file /tmp/file")
    assert working(f"smolpack exec b -- sh -c {READ}").split() == ["disk", "memory"]


def test_a_memory_checkpoint_resumes_with_the_time_and_new_random_numbers(working):
    saved = json.loads(working("smolpack checkpoint a --with-memory --json"))["id"]
    assert working(f"smolpack exec a -- sh -c {READ}").split() == ["disk", "memory"]
    working("sleep 10")  # so that a clock which had stood still would be behind
    numbers = set()
    for _ in range(2):
        # The host reads its own clock as soon as the guest has printed its time.
        number, guest_time, host_time, *files = working(f"""
            {BOOT} {saved} -- sh -c "head -c 16 /dev/urandom | md5sum | cut -c-32; date +%s; sh -c {READ}" |
                {{ read number; read time; echo $number $time; date +%s; cat; }}
        """).split()
        assert files == ["disk", "memory"]
        assert abs(int(host_time) - int(guest_time)) <= 5
        numbers.add(number)
    assert len(numbers) == 2


def test_a_checkpoint_from_the_other_debian_boots_from_its_disks(machines, start_host):
    (debian,) = set(RELEASES) - {machines.image.debian}
    other = start_host(machines.image._replace(debian=debian))
    other(f"""
        smolpack create app --name leaving --accel hardware
        smolpack exec leaving -- sh -c {WORK}
        smolpack checkpoint leaving --with-memory -o saved; smolpack rm -f --checkpoints leaving
        cat saved > /shared/saved
    """)
    (other.shared / "saved").rename(machines.shared / "saved")
    done = machines.run(f"{BOOT} /shared/saved --trust-memory -- sh -c {READ}")
    assert done.stdout.split() == ["disk", "gone"]
    assert f"its QEMU was {other.image.release.qemu}." in done.stderr


def test_a_machine_moves_between_kvm_and_emulation(working, kits):
    working("smolpack checkpoint a -o there; cat there > /shared/there")
    options = {"platform": working.image.architecture, "accel": "emulate", "cpus": 1}
    machine = smolpack.boot(working.shared / "there", name="a", **options)
    try:
        machine.exec("echo emulated >> /workspace/file")
        machine.checkpoint(output="back")
    finally:
        machine.delete(force=True)
    (working.shared / "back").write_bytes(Path("back").read_bytes())
    assert working(f"{BOOT} /shared/back -- cat /workspace/file").split() == ["disk", "emulated"]


def test_qemu_kvm_with_only_q35(machines):
    if machines.image.architecture != "amd64":
        pytest.skip("arm64 has one machine type")
    answers = machines(f"""
        PATH=$HOME/venv/bin
        smolpack create app --name a --accel hardware -p 8081:80 >/dev/null
        smolpack exec a -- sh -c {WORK}
        /busybox/wget -qO- 127.0.0.1:8081/file
        smolpack fork a b >/dev/null 2>&1
        smolpack exec b -- sh -c {READ}
        smolpack exec b -- dmesg
    """)
    assert answers.split()[:3] == ["memory", "disk", "memory"]
    assert "Q35" in answers
    assert SAW_KVM.search(answers)
