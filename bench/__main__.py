"""The command. `scripts/bench` installs what it needs, and runs it."""

import importlib
import signal
import sys
import time
import traceback
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from bench import host, record, tables
from bench.harness import Bench
from bench.measurements import summarise
from helpers.downloads import CACHE

BENCHMARKS = (
    *("build", "transfer", "update", "dockerfile", "boot", "lazy"),
    *("machines", "suspend", "idle", "checkpoint", "archive", "network", "credentials"),
    *("many_files", "history", "volumes", "release", "remote", "cluster"),
    *("commands", "streams", "huge_pages", "nested"),
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BENCHMARKS))
@click.option("--quick", is_flag=True, help="Try them once, on small inputs.")
@click.option("--write", is_flag=True, help="Renew their figures in docs/benchmarks.md.")
def main(names, quick, write):
    """Measures smolpack beside its peers. By default, every benchmark runs.

    The exit code is 1 if a target was missed, and 2 if a benchmark failed.
    """
    if quick and write:
        raise click.UsageError("the figures of --quick are not for the docs")
    names = names or BENCHMARKS
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that machines are removed
    # Beside the downloads, since /tmp may be memory.
    with TemporaryDirectory(dir=CACHE) as folder:
        bench = Bench(Path(folder), quick=quick)
        measured = record.Record(host.describe(bench), {})
        with suppress(KeyboardInterrupt):
            for name in names:
                measured.benchmarks.update(_attempt(name, bench))

    print("\n\n".join(filter(None, measured.sections().values())))
    if quick:
        _say("These inputs were small, so the figures and the verdicts mean nothing.")
    if write and measured.benchmarks:
        renewed = record.read().renewed_by(measured)
        record.write(renewed)
        if lacking := [name for name in BENCHMARKS if name not in renewed.benchmarks]:
            _say(f"The docs have no figures for: {' '.join(lacking)}")
    if failed := [name for name in names if name not in measured.benchmarks]:
        _say(f"These did not finish: {' '.join(failed)}")
        sys.exit(2)
    sys.exit(1 if not quick and tables.misses_a_target(measured.results) else 0)


def _attempt(name, bench):
    """Gives nothing if it fails, so that the others can go on."""
    started = time.monotonic()
    _say(f"Running {name}")
    try:
        with TemporaryDirectory(dir=bench.folder) as own, chdir(own):
            return {name: summarise(importlib.import_module(f"bench.{name}").measure(bench))}
    except Exception:
        traceback.print_exc()
        return {}
    finally:
        _say(f"{name} took {time.monotonic() - started:.0f} s")


def _say(text):
    print(f"==> {text}", file=sys.stderr)


main(prog_name="scripts/bench")
