"""Large input and output, which cross through the stream disk where the host has one."""

import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import eventually, noise
from smolpack.api.files import copy_between
from smolpack.guest import stream_disk
from smolpack.guest.process import MAX_INPUT
from smolpack.guest.protocol import LANE, LANE_COUNT, MAX_BLOCK, MAX_BULK

EDGES = (4096, stream_disk.BULK, MAX_BLOCK, MAX_BULK, MAX_INPUT, LANE)
SIZES = [edge + step for edge in EDGES for step in (-1, 0, 1)]
SECTORS = "cd $(dirname $(grep -l streams /sys/block/*/serial)) && awk '{ print $3, $7 }' stat"

needs_disk = pytest.mark.skipif(not stream_disk.is_available(), reason="only Linux has the disk")


@pytest.fixture(scope="module")
def machine(lasting_home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(lasting_home))
        running = smolpack.boot("busybox")
    with running:
        yield running


def md5(data):
    return hashlib.md5(data).hexdigest().encode()


def megabytes_moved(machine):
    return [int(each) >> 11 for each in machine.exec(SECTORS).stdout.split()]


@needs_disk
def test_both_directions_use_the_disk_again_and_again(machine):
    data = noise(8 << 20)
    for _ in range(LANE_COUNT + 1):  # so a lane that is not given back shows
        read, written = megabytes_moved(machine)
        machine.exec("cat > /tmp/data", stdin=data)
        assert machine.exec("dd if=/tmp/data bs=1M").stdout == data
    now_read, now_written = megabytes_moved(machine)
    assert (now_read - read >= 7, now_written - written >= 2) == (True, True)


def test_writes_of_any_size_arrive_in_order(machine):
    sizes = random.Random(0).sample(SIZES, len(SIZES))
    blocks = [noise(size, seed=size) for size in sizes]
    with machine.spawn("cat > /tmp/joined") as process:
        for block in blocks:
            process.write(block)
        process.close_stdin()
        assert process.wait() == 0
    assert machine.exec("md5sum < /tmp/joined").stdout.split()[0] == md5(b"".join(blocks))


def test_a_slow_reader_gets_both_streams_whole(machine):
    machine.write_file("/tmp/data", data := noise(9_000_001))
    script = "dd if=/tmp/data bs=99999 >&2 2>/dev/null & dd if=/tmp/data bs=1M 2>/dev/null; wait"
    reads = []
    with machine.spawn(script) as process:
        while any(blocks := process.read()):
            reads.append(blocks)
            time.sleep(0.05)
    assert [md5(b"".join(stream)) for stream in zip(*reads, strict=True)] == [md5(data)] * 2


def test_more_streams_than_lanes_do_not_mix(machine):
    def echoes(seed):
        data = noise(2_500_000 + seed, seed)
        return machine.exec("dd bs=300000 iflag=fullblock", stdin=data).stdout == data

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(echoes, range(12)))


@pytest.mark.parametrize("size", [MAX_BLOCK + MAX_BULK + step for step in (0, 1, 2 * MAX_BULK - 1)])
@pytest.mark.parametrize("folder", ["/tmp", "/workspace"])
def test_a_large_file_is_copied_both_ways(machine, folder, size):
    machine.write_file(f"{folder}/large", data := noise(size))
    assert machine.read_file(f"{folder}/large") == data
    assert machine.read_file(f"{folder}/large", 7, size - 9) == data[7:-2]
    copy_between(machine, f"{folder}/large", machine, f"{folder}/copy", None)
    machine.copy_out(f"{folder}/copy", "copy")
    assert Path("copy").read_bytes() == data


def test_a_host_with_no_stream_disk_uses_the_serial_port(warm, monkeypatch):
    monkeypatch.setattr(stream_disk, "is_available", lambda: False)
    with smolpack.boot("busybox", cold=True) as machine:
        assert machine.exec("cat", stdin=(data := noise(3_000_001))).stdout == data
        assert b"streams" not in machine.exec("cat /sys/block/*/serial").stdout


@needs_disk
@pytest.mark.parametrize("has_disk", [True, False], ids=["the same host", "one with no disk"])
def test_memory_saved_in_the_middle_of_a_stream_harms_neither_copy(warm, monkeypatch, has_disk):
    data = noise(12_000_000)
    with smolpack.boot("busybox") as original:
        original.write_file("/tmp/data", data)
        with original.spawn("dd if=/tmp/data bs=1M 2>/dev/null; touch /tmp/done") as process:
            received = b""
            while len(received) < 3_000_000:
                received += process.read()[0]
            saved = original.checkpoint(with_memory=True)
            while block := process.read()[0]:
                received += block
    assert md5(received) == md5(data)
    monkeypatch.setattr(stream_disk, "is_available", lambda: has_disk)
    with smolpack.boot(saved) as copy:
        assert copy.resumed
        eventually(lambda: copy.exec("ls /tmp/done").exit_code == 0)
        assert md5(copy.exec("dd bs=1M iflag=fullblock", stdin=data).stdout) == md5(data)
