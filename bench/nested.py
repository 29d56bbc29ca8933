"""Start, exec and stop as three commands, beside smolvm, on KVM inside an emulated host."""

import json
import shutil
from pathlib import Path

import smolpack
from bench.measurements import ALL_THREE, NESTED, USUAL, Measurement
from helpers import SMALL_MACHINE, downloads
from helpers.packaging import as_wheel, copy_of_project
from helpers.smolvm import IN_HOST
from hosts import emulated
from hosts.images import Image
from smolpack.builder.kits import install_default_kit
from smolpack.library.library import Library

_HOST = Image(13, "amd64")
_STEPS = ("start", "exec", "stop")
_COMMANDS = {
    "smolpack": ("smolpack start a", "smolpack exec a -- true", "smolpack stop a"),
    "smolvm": [
        f"smolvm/smol/smol-vmm machine {each}"
        for each in ("start --name a", "exec --name a -- true", "stop --name a")
    ],
}
_STOPWATCH = """
import json, subprocess, sys, time
def seconds(command):
    began = time.monotonic()
    subprocess.run(command.split(), check=True, stdout=sys.stderr)
    return time.monotonic() - began
print(json.dumps([seconds(each) for each in sys.argv[1:]]))
"""


def measure(bench):
    if not _HOST.folder.exists():  # scripts/test-hosts makes it
        return
    shared = _fill(bench, Path("shared").absolute())
    with emulated.running(_HOST, shared, Path("console")) as host:
        host.run(f"""{IN_HOST}
            python3 -m venv --without-pip --system-site-packages venv
            venv/bin/python -m pip install --quiet --no-index /shared/*.whl
            smolpack create /shared/ours.smolmachine --name a --accel hardware
            smolpack exec a --stop-after -- true
            smolpack exec a --stop-after -- true  # each of these two saves a guest
            smolvm machine create --name a --from /shared/theirs.smolmachine --storage 1 --overlay 1
            smolvm machine start --name a
            smolvm machine stop --name a
        """)
        for _ in bench.rounds(3):
            for tool, commands in _COMMANDS.items():
                words = " ".join(f"'{each}'" for each in commands)
                times = json.loads(
                    host.run(f"{IN_HOST}\npython3 /shared/stopwatch.py {words}").stdout
                )
                for step, seconds in zip((*_STEPS, ALL_THREE), (*times, sum(times)), strict=True):
                    yield Measurement(f"{NESTED} {step}", USUAL, tool, seconds)


def _fill(bench, shared):
    shared.mkdir()
    bench.fresh_library()
    install_default_kit(Library.default(), "amd64", downloads.packages("amd64"))
    Path("Smolfile").write_text(SMALL_MACHINE)
    bundle = smolpack.build(".", platform="amd64", output=shared / "ours.smolmachine")
    smolpack.export(bundle, shared / "theirs.smolmachine", format="smolvm")
    shutil.copy(as_wheel(copy_of_project(Path("source").absolute())), shared)
    (shared / "stopwatch.py").write_text(_STOPWATCH)
    for path in shared.iterdir():
        path.chmod(0o644)
    shared.chmod(0o777)
    return shared
