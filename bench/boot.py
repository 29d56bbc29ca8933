"""The whole command, from its start to its exit, with the default CPUs and memory."""

import os

from bench.measurements import PLAIN_QEMU, Measurement
from bench.running import SMOLPACK, peak_with_machines, run

_WARM = (SMOLPACK, "boot", "app", "--", "true")
_COLD = (SMOLPACK, "boot", "app", "--cold", "--", "true")


def measure(bench):
    qemu = bench.plain_qemu
    for image in bench.images:
        size, rootfs = image.size, image.rootfs
        image.use_library()
        run(*_WARM), run(*_WARM)  # these two save the guests
        for tool, command in (("smolpack", _WARM), ("smolpack --cold", _COLD)):
            yield Measurement("boot", size, tool, peak_memory=peak_with_machines(*command))
        os.sync()
        for _ in bench.rounds(5, 2, size):
            yield Measurement("boot", size, "smolpack --cold", run(*_COLD).seconds)
            yield qemu.run_true(rootfs).measurement("boot", size, PLAIN_QEMU)
            for _ in bench.rounds(4):
                yield Measurement("boot", size, "smolpack", run(*_WARM).seconds)
