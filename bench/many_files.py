"""Finding one change, or none, beside 300,000 files."""

import shutil
from pathlib import Path

from bench.machines import created, must_run
from bench.measurements import IF_CHANGED, ONE_FILE_DIFF, PLAIN_CHECKPOINT, RESTIC, USUAL
from bench.peers import Restic
from bench.running import SMOLPACK, run

_IN_A_FOLDER = 100


def measure(bench):
    bench.fresh_library()
    folders = bench.amount(300_000) // _IN_A_FOLDER
    for number in range(folders):
        (folder := Path(f"project/{number // 50}/{number}")).mkdir(parents=True)
        for each in range(_IN_A_FOLDER):
            (folder / f"file{each}").write_bytes(b"%d %d\n" % (number, each) * (each % 10 == 0))
    copy = ("--copy", "project:/workspace/project")
    run(SMOLPACK, "build", "--image", bench.usual.tar, *copy, "-t", "app")
    with created("many") as machine:
        must_run(machine, "true")
        before = machine.checkpoint().id
        for turn in bench.rounds(5):
            number = (turn * 617 + 300) % folders
            edited = f"project/{number // 50}/{number}/file10"
            must_run(machine, "sh", "-c", f"echo more >> /workspace/{edited}")
            plain = run(SMOLPACK, "checkpoint", "many")
            yield plain.measurement(PLAIN_CHECKPOINT, USUAL, "smolpack")
            diff = run(SMOLPACK, "diff", before, before := plain.output.strip())
            must_run(machine, "cat", f"/workspace/{edited}")  # which changes blocks, but no file
            unchanged = run(SMOLPACK, "checkpoint", "many", "--if-changed")
            if (
                diff.output.split()[1::3] != [f"/workspace/{edited}"]
                or before not in unchanged.output
            ):
                raise RuntimeError(f"wrong answers: {diff.output} {unchanged.output}")
            yield diff.measurement(ONE_FILE_DIFF, USUAL, "smolpack")
            yield unchanged.measurement(IF_CHANGED, USUAL, "smolpack")

    restic = Restic.create("restic")
    restic.back_up("project")
    yield restic.back_up("project").measurement(IF_CHANGED, USUAL, RESTIC)
    Path(edited).write_text("more")
    restic.back_up("project")
    yield restic.diff_last_two().measurement(ONE_FILE_DIFF, USUAL, RESTIC)
    shutil.rmtree("project")
