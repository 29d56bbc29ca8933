"""Runs an earlier release's command, or the current one, on a library."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import smolpack
from helpers import SMOLPACK, downloads
from helpers.needs import give_up

# The token is only in memory, so the log shows whether this very process is still running.
WORKLOAD = """token=$(cat /proc/sys/kernel/random/uuid); echo $token | tee /tmp/token >> /workspace/born
trap 'echo $token > /workspace/farewell; exit' TERM; echo up
while :; do echo $token $(hostname) > /workspace/tick; mv /workspace/tick /workspace/pulse; sleep 0.5; done"""


@dataclass(frozen=True)
class Program:
    path: Path  # of a script, so that ssh can run it too
    package: Path  # the folder that its code must come from
    home: Path | None = None

    def at(self, home):
        return replace(self, home=home)

    def __call__(self, *arguments, code=0, **variables):
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            input=b"",
            capture_output=True,
            cwd=self.path.parent,
            env={**os.environ, "SMOLPACK_HOME": str(self.home), **variables},
        )
        assert done.returncode == code, done.stderr.decode()
        return done

    def json(self, *arguments, **variables):
        return json.loads(self(*arguments, "--json", **variables).stdout)

    def sh(self, machine, script, *flags):
        return self("exec", machine, *flags, "--", "sh", "-ec", script).stdout.decode()

    def machines(self):
        return {each["name"]: each for each in self.json("ps")}

    def history(self, *arguments):
        return [each["id"] for each in self.json("history", *arguments)]


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def current_program(folder):
    script = _script(folder / "current", f'exec {shlex.join(SMOLPACK)} "$@"')
    return Program(script, Path(smolpack.__file__).parent)


def released_program(commit, folder):
    return program_in(installed(commit), folder)


def program_in(environment, folder):
    """Return the command of whichever smolpack the virtual environment has when it is called."""
    python = shlex.quote(str(environment / "bin/python"))
    # Python's -I would not do, since a supervisor inherits PYTHONPATH but not that flag.
    script = _script(folder / "release", f'unset PYTHONPATH\nexec {python} -P -m smolpack "$@"')
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return Program(script, environment / "lib" / version / "site-packages/smolpack")


def installed(commit, checkout=downloads.PROJECT):
    """Return the release's virtual environment. Without one, a test skips, or fails under CI."""
    environment = downloads.release_environment(commit)
    if not environment.exists():
        remedy = "scripts/test installs it"
        if not downloads.is_in_history(commit, checkout):
            remedy = "this clone lacks that commit, so run `git fetch --unshallow`"
        give_up(f"release {commit[:7]}", remedy)
    return environment
