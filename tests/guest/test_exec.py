import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, LayoutMaker, eventually, noise, run, tar_bytes, tar_file
from smolpack.limits import MAX_CAPTURED_OUTPUT


@pytest.fixture
def throwaway(warm):
    with smolpack.boot("busybox") as running:
        yield running


@pytest.fixture(scope="module", params=[None, "smolpack"], ids=["thrown away", "named"])
def machine(request, lasting_home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(lasting_home))
        running = smolpack.boot("busybox", name=request.param)
    with running:
        yield running
    if running.name:
        running.delete(force=True)


@pytest.fixture
def open_file_limit():
    """Call it to set this process's limit, or with None to put it back."""
    usual, hard = resource.getrlimit(resource.RLIMIT_NOFILE)

    def set_to(count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count or usual, hard))

    yield set_to
    set_to(None)


def test_streams_are_apart_and_binary_safe(machine):
    data = noise(3_000_000)
    result = machine.exec("cat; printf 'e\\0\\r\\n' >&2; exit 123", stdin=data)
    assert (result.exit_code, result.stdout == data, result.stderr) == (123, True, b"e\0\r\n")


def test_exit_codes_are_a_shells(machine):
    commands = [["nothing"], ["/etc/passwd"], ["/etc"], "kill -9 $$", "exit 255", ["cat"]]
    assert [machine.exec(each).exit_code for each in commands] == [127, 126, 126, 137, 255, 0]
    assert machine.exec(["nothing"]).stderr == b"smolpack: nothing: command not found\n"


def test_arguments_arrive_as_they_are(machine):
    words = ["", "a b", "$HOME;'\"", "é\udcff", "x" * 100_000]
    assert machine.exec(["printf", "%s|", *words]).stdout == "|".join([*words, ""]).encode(
        errors="surrogateescape"
    )
    with pytest.raises(smolpack.UsageError):
        machine.exec(["echo", "a\0b"])


def test_user_folder_and_environment(machine):
    seen = machine.exec(
        "echo $(id -u):$(id -g) $PWD $A $HOME > /dev/stdout",
        user="5:6",
        workdir="/tmp",
        env={"A": "b"},
    )
    assert seen.stdout == b"5:6 /tmp b /home/user5\n"
    with pytest.raises(smolpack.LaunchError, match="cannot change directory to /absent"):
        machine.exec(["true"], workdir="/absent")


def test_a_time_out_kills_the_process_group(machine):
    result = machine.exec("sleep 600 & sleep 600", timeout=1)
    assert (result.exit_code, result.timed_out) == (124, True)
    eventually(lambda: machine.exec(["pidof", "sleep"]).exit_code == 1)


def test_what_is_left_running_neither_holds_up_the_call_nor_dies(machine):
    assert (
        machine.exec(
            "(for n in $(seq 6); do echo tick; echo >> /ticks; usleep 100000; done) & exit 4"
        ).exit_code
        == 4
    )
    eventually(lambda: len(machine.exec(["cat", "/ticks"]).stdout) > 5)


def test_unread_input_is_no_obstacle(machine):
    assert machine.exec(["head", "-c", "1"], stdin=b"x" * 5_000_000).stdout == b"x"


def test_captured_output_keeps_its_end(machine):
    streamed = []
    result = machine.exec(
        f"dd if=/dev/zero bs=1M count={(MAX_CAPTURED_OUTPUT >> 20) + 1}; echo end",
        on_stdout=lambda data: streamed.append(len(data)),
    )
    assert sum(streamed) == MAX_CAPTURED_OUTPUT + (1 << 20) + 4
    assert (result.truncated, len(result.stdout), result.stdout[-4:]) == (
        True,
        MAX_CAPTURED_OUTPUT,
        b"end\n",
    )


def test_calls_run_side_by_side_and_a_stalled_reader_stops_no_other(machine):
    with machine.spawn(["cat", "/dev/zero"]), ThreadPoolExecutor(10) as pool:
        outputs = pool.map(
            lambda n: machine.exec(["cat"], stdin=noise(100_000, n)).stdout, range(20)
        )
        assert list(outputs) == [noise(100_000, n) for n in range(20)]


def test_it_is_an_ordinary_linux_with_no_network(machine):
    seen = machine.exec(
        "ls /sys/class/net; ping -c 1 localhost >/dev/null && hostname; stat -f -c %T /tmp /run /dev/shm"
    )
    assert seen.stdout.split() == [b"lo", b"smolpack", b"tmpfs", b"tmpfs", b"tmpfs"]


def test_output_streams_as_it_comes_and_a_command_can_be_talked_to(machine):
    with machine.spawn("read line; echo $line; read line; echo $line >&2; exit 5") as process:
        output = iter(process)
        process.write(b"one\n")
        assert next(output) == ("stdout", b"one\n")
        process.write(b"two\n")
        assert (list(output), process.wait()) == ([("stderr", b"two\n")], 5)
        with pytest.raises(BrokenPipeError):
            process.write(b"three\n")


def test_commands_that_have_ended_keep_no_descriptors(machine, open_file_limit):
    open_file_limit(len(os.listdir("/dev/fd")) + 40)
    ended = []
    for _ in range(30):
        ended.append(machine.spawn(["true"]))
        assert ended[-1].wait() == 0
    ended[0].send_signal(15)
    ended[0].resize(24, 80)
    ended[0].close_stdin()
    with pytest.raises(BrokenPipeError):
        ended[0].write(b"late")


def test_running_out_of_descriptors_says_what_to_do_and_harms_nothing(warm, open_file_limit):
    machine = smolpack.boot("busybox", name="crowded")
    try:
        open_file_limit(3)
        with pytest.raises(smolpack.Error, match="Too many open files") as raised:
            machine.exec(["true"])
        open_file_limit(None)
        assert "ulimit -n" in raised.value.hint
        assert machine.exec(["echo", "again"]).stdout == b"again\n"
    finally:
        open_file_limit(None)
        machine.delete(force=True)


def test_more_calls_than_the_guest_has_room_for_wait_their_turn(machine, open_file_limit):
    def hold():
        return machine._file_server(None)  # the cheapest process to start

    open_file_limit(2048)  # four for each command, where a user starts with 1,024
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        held = [stack.enter_context(hold()) for _ in range(200)]
        while not wait([late := pool.submit(hold)], timeout=3).not_done:
            held.append(stack.enter_context(late.result()))
        held[0].kill()
        assert stack.enter_context(late.result()).started_at > held[-1].started_at


def test_a_closed_machine_says_so(throwaway):
    with pytest.raises(smolpack.UsageError, match="with a name"):
        throwaway.exec(["true"], stop_after=True)
    throwaway.close()
    with pytest.raises(smolpack.LaunchError, match="stopped"):
        throwaway.exec(["true"])


def test_an_image_with_no_shell_no_passwd_and_no_tmp(throwaway):
    busybox = throwaway.exec(["cat", "/bin/busybox"]).stdout
    process = {
        "Entrypoint": ["/busybox", "sh"],
        "Cmd": ["-c"],
        "User": "7:8",
        "WorkingDir": "/a/b",
        "Env": ["A=1"],
    }
    layout = LayoutMaker("image")
    layout.tag(
        layout.image([tar_bytes([tar_file("busybox", busybox, mode=0o755)])], process=process)
    )
    with smolpack.boot(image="image", cpus=1, memory=512) as bare:
        assert bare.workload(["x"]) == ["/busybox", "sh", "x"]
        seen = bare.exec(
            [*bare.workload(), "echo $A $PWD > /tmp/t; /busybox cat /tmp/t; /busybox id"]
        )
        assert seen.stdout == b"1 /a/b\nuid=7(user7) gid=8(group8) groups=8(group8)\n"
        assert bare.exec("true").exit_code == 127


def test_a_file_past_4_gib(warm):
    Path("Smolfile").write_text(SMALL_MACHINE)
    with open("huge", "wb") as file:
        file.seek(4_400_000_000)
        file.write(b"the end")
    with smolpack.boot(smolpack.build(copy=["huge:/"])) as machine:
        seen = machine.exec("stat -c %s /huge; dd if=/huge bs=100 skip=44000000")
    assert seen.stdout == b"4400000007\nthe end"
    assert sum(path.stat().st_blocks for path in (warm / "parts").glob("*-44*")) * 512 < 10_000_000


def test_a_forked_child_neither_holds_up_nor_ends_its_parents_machine(warm):
    program = """if True:
        import os, sys, smolpack
        machine = smolpack.boot("busybox")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        wait, release = os.pipe()
        if os.fork() == 0:
            os.close(release)
            os._exit(len(os.read(wait, 1)))
        print(machine.exec("exit 7").exit_code)
        machine.close()
    """
    assert run(sys.executable, "-c", program, timeout=120) == b"7\n"
