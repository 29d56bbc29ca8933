"""What a machine costs in the one-node cluster of scripts/test-kubernetes."""

import os
import re
from unittest.mock import patch

import smolpack
from bench.machines import created, must_run
from bench.measurements import FROM_PYTHON, IN_CLUSTER, USUAL, Measurement
from bench.running import seconds_of
from helpers import cluster, eventually
from smolpack.remote.client import disconnect

_SIZE = {"cpus": 1, "memory": 512}
_COSTS = "du -sB1 /var/lib/smolpack; cat /proc/[0-9]*/smaps_rollup"


def measure(bench):
    if os.getuid() or not cluster.PROGRAMS.exists():
        return
    bench.usual.use_library()
    with cluster.running() as team, patch.dict(os.environ, team.variables):
        for turn in bench.rounds(3):
            name = f"k8s://team/m{turn}"
            seconds = seconds_of(smolpack.boot, "app", name=name, **_SIZE)
            yield Measurement("create and first start", USUAL, IN_CLUSTER, seconds)
            (machine := smolpack.Machine.get(name)).stop()
            eventually(lambda: not team.get("pods,jobs"), 120)
            seconds = seconds_of(must_run, machine, "true")
            yield Measurement("wake with no pod", USUAL, IN_CLUSTER, seconds)
            with created("local", **_SIZE) as local:
                for _ in range(30):
                    yield Measurement(
                        "exec beside a cluster",
                        USUAL,
                        IN_CLUSTER,
                        seconds_of(must_run, machine, "true"),
                    )
                    seconds = seconds_of(must_run, local, "true")
                    yield Measurement("exec beside a cluster", USUAL, FROM_PYTHON, seconds)
            disconnect()
            (pod,) = (each["metadata"]["name"] for each in team.get("pods"))
            eventually(
                lambda pod=pod: (
                    "peer"
                    not in team.admin(
                        "exec", pod, "--", "sh", "-c", "cat /proc/[0-9]*/cmdline || true"
                    )
                )
            )
            costs = team.admin("exec", pod, "--", "sh", "-c", f"{_COSTS} || true")
            memory = 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", costs, re.M)))
            yield Measurement("a pod", USUAL, IN_CLUSTER, None, int(costs.split()[0]), memory)
            machine.delete(force=True, checkpoints=True)
