"""What is particular to a machine in a cluster. remote/test_places.py has everything else."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import smolpack
from helpers import SMOLPACK, cli, cli_json, eventually
from helpers.cluster import CONFIG, IMAGE, OLD_IMAGE
from helpers.machines import shell

AGENT = "k8s://team/agent"


def pod_of(team):
    (pod,) = (each for each in team.get("pods") if each["status"]["phase"] == "Running")
    return pod["metadata"]["name"]


def configure(monkeypatch, text):
    Path("other.toml").write_text(text)
    monkeypatch.setenv("SMOLPACK_KUBERNETES", os.path.abspath("other.toml"))


def test_a_handoff_there_and_back(team):
    here = smolpack.boot("busybox", name="agent")
    shell(here, "echo laptop > /workspace/log")
    manifests = cli("handoff", "agent", AGENT, "--dry-run").stdout
    team.admin("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", input=manifests)
    assert team.get("pvc,jobs") == []
    cli("handoff", "agent", AGENT)
    assert ([each["state"] for each in cli_json("ps", AGENT)], here.running) == (["running"], False)
    cli("exec", AGENT, "--", "sh", "-c", "echo cluster >> /workspace/log")
    assert smolpack.handoff(AGENT, "agent").bytes_moved < 1_000_000
    assert shell(here, "cat /workspace/log") == "laptop\ncluster"
    eventually(lambda: not team.get("pods,jobs"), 60)
    assert smolpack.machines(AGENT)[0].handed_off_to.startswith("agent on ")
    unconfigured = {"env": os.environ | {"SMOLPACK_KUBERNETES": "absent.toml"}}
    assert b"no configuration" in cli("rm", AGENT, code=4, **unconfigured).stderr
    assert b"--checkpoints" in cli("rm", AGENT, code=1).stderr
    cli("rm", AGENT, "--checkpoints")
    assert team.get("pvc") == []


def test_an_idle_machine_has_no_pod_and_the_next_commands_wake_it(team):
    idling = {"idle_timeout": "2s", "idle_action": "suspend", "env": {"TOKEN": "private"}}
    machine = smolpack.boot("busybox", name=AGENT, **idling)
    shell(machine, "echo disk > /workspace/a; echo memory > /tmp/b")
    # Neither a connection that is kept open, nor listing, keeps the pod.
    eventually(lambda: smolpack.machines("k8s://team") and not team.get("pods,jobs"), 90)
    assert ([each.state for each in smolpack.machines(AGENT)], machine.running) == (
        ["suspended"],
        False,
    )
    assert (team.get("pods,jobs"), "private" in json.dumps(team.get("pvc"))) == ([], False)
    with ThreadPoolExecutor(3) as pool:
        command = ("exec", AGENT, "--", "cat", "/workspace/a", "/tmp/b")
        assert {each.stdout for each in pool.map(lambda _: cli(*command), range(3))} == {
            b"disk\nmemory\n"
        }
    modes = team.admin("exec", pod_of(team), "--", "stat", "-c%a", "/var/lib/smolpack/home")
    assert modes.strip().endswith("700")


@pytest.mark.parametrize("way", ["deleted", "forced", "evicted", "killed"])
def test_a_lost_pod_loses_no_synced_data_and_is_replaced(team, way):
    # It is slow to stop, so a replacement that did not wait would write before `down`.
    service = "trap 'sleep 4; echo down >> /workspace/log; exit' TERM; echo up >> /workspace/log; sync; while :; do sleep 0.1; done"
    machine = smolpack.boot("busybox", name=AGENT, command=service, detach=True)
    eventually(lambda: machine.exec("grep up /workspace/log").stdout)
    shell(machine, "head -c 3000000 /dev/urandom > /workspace/data; sync")
    before, pod = shell(machine, "md5sum /workspace/data"), pod_of(team)
    if way == "evicted":
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/team/pods/{pod}/eviction"
        team.admin("create", "--raw", path, "-f", "-", input=json.dumps(eviction).encode())
    elif way == "killed":
        team.admin("exec", pod, "--", "sh", "-c", "(sleep 1; kill -9 -1) >/dev/null 2>&1 &")
    else:
        team.admin("delete", "pod", pod, "--wait=false", *["--force"] * (way == "forced"))

    def is_back():
        pods = [each for each in team.get("pods") if each["status"]["phase"] == "Running"]
        is_new = pods and pods[0]["metadata"]["name"] != pod
        return is_new and smolpack.machines(AGENT)[0].state == "running"

    eventually(is_back, 120)  # with no command that would start it
    assert shell(machine, "md5sum /workspace/data") == before
    eventually(lambda: shell(machine, "cat /workspace/log").count("up") == 2)
    clean, unclean = "up\ndown\nup", "up\nup"
    expected = {"killed": [unclean], "forced": [clean, unclean]}.get(way, [clean])
    assert shell(machine, "cat /workspace/log") in expected


def test_a_second_pod_is_never_given_the_volume(team):
    smolpack.boot("busybox", name=AGENT)
    second = smolpack.manifests(AGENT)[1]
    second["metadata"] = {"name": "second"}
    second["spec"]["template"]["metadata"] = {"labels": {"second": "yes"}}
    team.apply(second)
    eventually(lambda: "ReadWriteOncePod" in json.dumps(team.get("pods", "-l=second")))
    team.admin("delete", "job", "second")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ((IMAGE, OLD_IMAGE), "too old"),
        ((IMAGE, "127.0.0.1:1/absent:v1"), "absent:v1"),
        (('"2m"', '"3s"\nkvm_device = "example.com/kvm"'), "example.com/kvm"),
    ],
)
def test_a_pod_that_cannot_start_says_why_and_leaves_nothing(team, monkeypatch, change, said):
    configure(monkeypatch, CONFIG.replace(*change))
    assert said in cli("create", "busybox", "--name", AGENT, code=1).stderr.decode()
    eventually(lambda: not team.get("pvc,jobs,pods"))


def test_the_role_allows_nothing_elsewhere(team):
    assert b"Forbidden" in cli("ps", "k8s://default", code=1).stderr


def test_the_default_memory_fits_the_pod(team):
    Path("Smolfile").write_text("cpus = 1\n")
    done = subprocess.run(
        [*SMOLPACK, "boot", "--name", AGENT, "--", "free", "-m"], capture_output=True
    )
    assert 600 < int(done.stdout.split()[7]) <= 768, done.stderr
