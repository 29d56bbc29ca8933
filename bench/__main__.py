"""Prints a Markdown table. The exit code is 1 if a target was missed."""

import importlib
import sys
import tempfile
from pathlib import Path

import smolpack
from bench.harness import Bench
from tests.downloads import CACHE

BENCHMARKS = ["boot", "machines", "state", "build", "update", "lazy", "bulk", "archive"]

chosen = sys.argv[1:] or BENCHMARKS
if not set(chosen) <= set(BENCHMARKS):
    sys.exit(f"choose from: {' '.join(BENCHMARKS)}")

missed = False
# Beside the downloads, since /tmp may be memory.
with tempfile.TemporaryDirectory(dir=CACHE) as folder:
    bench = Bench(Path(folder))
    bench.fresh_library()
    for finding in smolpack.doctor()[:4]:
        if finding.subject != "library":
            print(f"{finding.subject}: {finding.detail}")
    print("\n| | smolpack | Beside | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for name in chosen:
        for row in importlib.import_module(f"bench.{name}").measure(bench):
            print("|", " | ".join([*row[:-1], "yes" if row.met else "no"]), "|", flush=True)
            missed |= not row.met
sys.exit(missed)
