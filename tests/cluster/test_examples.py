"""Runs the manifests in examples/deploy, with only their image and registry replaced."""

import subprocess
from pathlib import Path

import pytest

import smolpack
from helpers import SMALL_MACHINE, SMOLPACK, eventually, need, run
from helpers.cluster import IMAGE, NODE_ADDRESS
from helpers.downloads import PROJECT

REGISTRY = f"{NODE_ADDRESS}:5000"


@pytest.fixture
def deploy(team):
    """Call it to push a signed bundle that runs a script, and to apply an example."""

    def apply(example, script, signer="release"):
        for key in ("release", "stranger"):
            smolpack.keygen(key, password="")
        Path("Smolfile").write_text(f"{SMALL_MACHINE}cmd = ['sh', '-c', '''{script}''']\n")
        bundle = smolpack.build()
        key = smolpack.load_key(f"{signer}.key", password="")
        smolpack.push(bundle, "oci:bundle:latest", sign_key=key)
        eventually(lambda: "5000" in run(*team.inside, "ss", "-ltn").decode())
        push = ["push", "oci:bundle:latest", f"{REGISTRY}/team/app:latest", "--plain-http"]
        run(*team.inside, *SMOLPACK, *push)
        team.admin("create", "configmap", "release-key", "--from-file=release.pub")
        text = (PROJECT / "examples/deploy" / example).read_text()
        for old, new in {
            "registry.example.com/team/smolpack:v1": IMAGE,
            "registry.example.com": REGISTRY,
            "--verify-key=/etc/smolpack/release.pub]": "--verify-key=/etc/smolpack/release.pub, --plain-http]",
            "--name app": "--name app --plain-http",
            "accessModes:": "storageClassName: local\n        accessModes:",
        }.items():
            text = text.replace(old, new)
        team.admin("apply", "--warnings-as-errors", "-f", "-", input=text.encode())

    need("docker-registry")
    storage = f"storage: {{filesystem: {{rootdirectory: {Path('served').absolute()}}}}}"
    Path("registry.yml").write_text(f"version: 0.1\n{storage}\nhttp: {{addr: '{REGISTRY}'}}\n")
    serve = [*team.inside, "docker-registry", "serve", "registry.yml"]
    with subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as registry:
        yield apply
        registry.terminate()
    team.admin("delete", "configmap", "release-key", "--ignore-not-found")


def test_the_job(team, deploy):
    deploy("job.yml", "echo hello")
    team.admin("wait", "--for=condition=Complete", "job/app", "--timeout=120s")
    assert "hello" in team.admin("logs", "job/app", "-c", "app")


def test_the_job_does_not_retry_a_bad_signature(team, deploy):
    deploy("job.yml", "echo hello", signer="stranger")
    team.admin("wait", "--for=condition=Failed", "job/app", "--timeout=120s")
    assert len(team.get("pods")) == 1


def test_the_service_is_reached_and_keeps_its_disks_across_a_restart(team, deploy):
    script = 'trap "echo goodbye; exit" TERM; echo start >> /workspace/index.html; httpd -h /workspace; echo up; while :; do sleep 0.1; done'
    deploy("service.yml", script)

    def page():
        team.admin("wait", "--for=create", "pod/app-0", "--timeout=60s")
        team.admin("wait", "--for=condition=Ready", "pod/app-0", "--timeout=120s")
        (found,) = eventually(lambda: team.get("endpointslices")[0]["endpoints"])
        port = team.get("endpointslices")[0]["ports"][0]["port"]
        url = f"http://{found['addresses'][0]}:{port}/"
        fetch = "import sys, urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open(sys.argv[1]).read().decode())"
        return run(*team.inside, "/usr/bin/python3", "-c", fetch, url).split()

    assert page() == [b"start"]
    with team.following("logs", "-f", "app-0", "-c", "app") as logs:
        logs.readline()
        team.admin("delete", "pod", "app-0")
        assert b"goodbye" in logs.read()
    assert page() == [b"start", b"start"]
