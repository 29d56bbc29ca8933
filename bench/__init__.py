"""Measures smolpack beside its peers, in turns, in one run. docs/benchmarks.md has the method.

A benchmark is a module whose `measure(bench)` yields a `Measurement` for each run of a tool.
"""

import sys
from pathlib import Path

PROJECT = Path(__file__).parents[1]

# The downloads, and the set-up of smolvm, are those of the tests.
sys.path.append(str(PROJECT / "tests"))
