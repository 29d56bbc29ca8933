"""What a guest that uses much memory pays for a warm start, whose RAM has no huge pages."""

import smolpack
from bench.measurements import FIRST_TOUCH, HEAVY_USE, USUAL, Measurement

_PROGRAM = """
import sys, time
size, began = int(sys.argv[1]), time.monotonic()
data = bytearray(b"x") * size
filled = time.monotonic()
for start in range(0, 4096, 128):
    data[start::4096]
print(filled - began, time.monotonic() - filled)
"""


def measure(bench):
    bench.usual.use_library()
    command = ["python3", "-c", _PROGRAM, str(bench.amount(1000) << 20)]
    for _ in bench.rounds(3):
        for tool, cold in (("smolpack", False), ("smolpack --cold", True)):
            with smolpack.boot("app", cold=cold) as machine:
                times = machine.exec(command).stdout.split()
            for work, seconds in zip((FIRST_TOUCH, HEAVY_USE), times, strict=True):
                yield Measurement(work, USUAL, tool, float(seconds))
