"""Runs a command, then prints its seconds and its peak memory in bytes."""

import os
import sys
import time

started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
unit = 1 if sys.platform == "darwin" else 1024
print(f"\n{time.perf_counter() - started} {usage.ru_maxrss * unit}")
sys.exit(os.waitstatus_to_exitcode(status))
