"""Many processes on one library, and what one of them may find there."""

import multiprocessing
from contextlib import suppress

import pytest

import smolpack
from faults.trials import litter
from helpers import noise
from helpers.machines import WORK, create, disk_holds, write_work
from smolpack.library.library import Library
from smolpack_registry.durable import atomic_write

DATA = noise(300_000)


def at_once(*jobs, rounds=1):
    """Each in a process of its own. A failure's traceback is on standard error."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(len(jobs))

    def work(job):
        barrier.wait()
        for _ in range(rounds):
            job()

    processes = [context.Process(target=work, args=(job,), daemon=True) for job in jobs]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    assert [each.exitcode for each in processes] == [0] * len(jobs)


def test_the_first_use_of_a_library_by_many(tiny, new_home):
    built = tiny({"data": DATA}, output="app.smolmachine")
    for _ in range(3):
        home = new_home()
        at_once(*[lambda: smolpack.pull("app.smolmachine"), smolpack.gc, smolpack.check] * 2)
        smolpack.gc()
        assert (smolpack.check().ids, litter(home)) == ([built.id], [])


def test_every_job_twice_over_at_once(world, tiny, tmp_path):
    app = tiny({"data": DATA}, name="app", output="app.smolmachine")
    create(app)
    write_work(DATA[:20_000])

    def agent():
        return smolpack.Machine.get("agent")

    def come_and_go():
        name = f"m{multiprocessing.current_process().pid}"
        smolpack.build(
            image=tmp_path / "tiny.tar", kit="app", copy=[f"{__file__}:/{name}"], name=name
        )
        create(name, name).delete()
        smolpack.remove_bundles(name)
        agent().fork([name])[0].delete()

    def checkpoint():
        assert agent().checkpoint().read_file(WORK) == DATA[:20_000]

    jobs = [
        come_and_go,
        checkpoint,
        lambda: smolpack.pull("app.smolmachine"),
        lambda: smolpack.push("app", "oci:folder"),
        lambda: smolpack.save("app", "copy.smolmachine"),
        smolpack.gc,
        lambda: (smolpack.check(), smolpack.bundles(), smolpack.machines()),
    ]
    at_once(*jobs * 2, rounds=3)
    smolpack.gc()
    assert len(smolpack.check().ids) == 1 + len(smolpack.history("agent")) > 2
    assert smolpack.check("oci:folder").ids == smolpack.check("copy.smolmachine").ids == [app.id]
    assert disk_holds(DATA[:20_000])
    assert not litter(world / "home")


def test_of_many_that_create_one_name_just_one_does(tiny, home):
    bundle = tiny().id

    def try_to_create():
        with suppress(smolpack.Error):
            create(bundle)

    at_once(*[try_to_create] * 4)
    assert len(smolpack.machines()) == len(list(home.glob("machines/*"))) == 1


def test_a_file_that_is_being_written_is_not_taken_for_litter(home):
    with atomic_write(Library.default().home / "slow") as file:
        file.write(b"whole")
        smolpack.gc()
    assert (home / "slow").read_bytes() == b"whole"


def test_check_names_a_machine_that_has_lost_a_layer_and_its_hint_mends_it(tiny, home):
    machine = create(tiny())
    saved = machine.checkpoint()
    next(home.glob("machines/*/*.qcow2")).unlink()
    with pytest.raises(smolpack.DamagedError, match="missing a file or their record: agent"):
        smolpack.check()
    machine.rollback(saved, discard=True)
    smolpack.check()


def test_a_process_that_outlives_an_upgrade_changes_nothing():
    old = Library.default()
    Library.default().database.run("PRAGMA user_version = 3")
    with pytest.raises(smolpack.UnsupportedError, match="version 3"), old.database.transaction():
        pass
