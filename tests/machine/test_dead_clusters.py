"""Trimmed and replaced clusters in frozen overlays. None of these boots: qemu-io is the guest."""

import os
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

import smolpack
from helpers import machines, need, run
from helpers.space import as_image, check_chain, folder_mib
from smolpack.launcher.qcow2 import CLUSTER
from smolpack.limits import MIB
from smolpack.machine.checkpoint.capture import DiskStorer
from smolpack.machine.checkpoint.stack import Stack
from smolpack.machine.dead_clusters import free_dead_clusters

START = 520 * MIB  # in a block group that ext4 has never used, which a checkpoint keeps whole


@pytest.fixture
def agent(tiny):
    need("qemu-io")
    return machines.create(tiny())


def disk(machine):
    store = machine._backend.store
    return store.folder, store.record().disks["workspace"]


def guest(machine, *commands):
    words = [word for each in commands for word in ("-c", each)]
    run("qemu-io", "-d", "unmap", *words, as_image(*disk(machine)))


def first_bytes(machine, count, step=CLUSTER):
    with Stack(*disk(machine)) as stack:
        return [stack.read(START + n * step, 1)[0] for n in range(count)]


def free(machine):
    return free_dead_clusters(machine._backend.store)


def test_a_shared_overlay_shrinks_only_by_what_no_machine_reads(agent):
    guest(agent, f"write -P 7 {START} 12M")
    one, two = agent.fork(["one", "two"])
    full = folder_mib(agent)
    guest(agent, f"discard {START} 12M")
    guest(one, f"discard {START} 8M")
    guest(two, f"discard {START} 4M")
    assert free(agent)
    assert round(full - folder_mib(agent)) == 4
    assert first_bytes(two, 3, 4 * MIB) == [0, 7, 7]
    two.delete()
    assert round(full - folder_mib(agent)) == 8
    assert first_bytes(one, 3, 4 * MIB) == [0, 0, 7]
    guest(one, f"write -z {START} 12M")
    smolpack.gc()
    assert round(full - folder_mib(agent)) == 12


def test_nothing_is_freed_under_a_reader_a_checkpoint_or_an_unknown_link(agent):
    guest(agent, f"write -P 7 {START} 4M")
    (fork,) = agent.fork(["fork"])
    folder, chain = disk(agent)
    for each in (agent, fork):
        guest(each, f"discard {START} 4M")
    full = folder_mib(agent)
    with Stack(folder, replace(chain, overlays=chain.overlays[1:])) as earlier:
        assert not free(agent)
        assert earlier.read(START, 1) == b"\7"
    with fork._backend.store.layers_lock():
        assert not free(agent)
    os.link(folder / chain.overlays[1], "backup")
    assert free(agent)
    assert folder_mib(agent) == full
    Path("backup").unlink()
    assert free(agent)
    assert round(full - folder_mib(agent)) == 4


def test_a_trim_of_unused_space_costs_a_checkpoint_nothing_and_is_not_kept(agent, monkeypatch):
    agent.checkpoint()
    before, examined, store_some = folder_mib(agent), [], DiskStorer._store_some
    guest(agent, f"discard {START} 100M")
    monkeypatch.setattr(
        DiskStorer, "_store_some", lambda *given: examined.extend(given[2]) or store_some(*given)
    )
    assert not agent.checkpoint(if_changed=True).changed
    assert not [offset for offset in examined if offset >= START]
    for _ in range(6):  # enough for layers to be merged
        agent.checkpoint()
    with Stack(*disk(agent)) as stack:
        assert not stack.zeros_above(disk(agent)[1].base)
    assert folder_mib(agent) < before + 1


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_writes_trims_checkpoints_and_forks_keeps_every_byte(agent, seed):
    choices, count = random.Random(seed), 12
    family = [(agent, [0] * count)]
    for step in range(1, 40):
        machine, truth = choices.choice(family)
        first = choices.randrange(count)
        span = range(first, choices.randint(first + 1, count))
        action = choices.choice([f"write -P {step}", f"write -P {step}", "discard", "write -z"])
        guest(machine, f"{action} {START + first * CLUSTER} {len(span) * CLUSTER}")
        truth[span.start : span.stop] = [step * ("-P" in action)] * len(span)
        assert free(machine)
        if (chance := choices.random()) < 0.5:
            part = machine.checkpoint()._opened.part("workspace")
            assert [part.read(START + n * CLUSTER, 1)[0] for n in range(count)] == truth
        elif chance < 0.8:
            (fork,) = machine.fork([f"fork{step}"])
            family.append((fork, list(truth)))
            if len(family) > 2:
                family.pop(choices.randrange(3))[0].delete()
        for each, expected in family:
            assert first_bytes(each, count) == expected
    for each, _ in family:
        check_chain(*disk(each), "flat")
