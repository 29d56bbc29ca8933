"""A real one-node Kubernetes cluster, in namespaces and cgroups of its own, with no route out."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from helpers import digest, downloads, eventually, need, need_file, need_root, run
from helpers.downloads import CACHE, NATIVE, PROJECT

PROGRAMS = PROJECT / ".cache/kubernetes/bin"
RUNTIME = CACHE / f"containerd-{NATIVE}"  # unpacked, and never installed
IMAGE, OLD_IMAGE = "example.com/smolpack:test", "example.com/smolpack:release"
NODE_ADDRESS = "10.99.0.1"
VOLUMES = 60
CONFIG = f"""
image = "{IMAGE}"
storage_class = "local"
volume_size = "1Gi"
linger = "3s"
start_timeout = "2m"

[resources]
requests = {{ cpu = "50m", memory = "128Mi" }}
limits = {{ memory = "1536Mi" }}
"""
_QEMU = {"amd64": "qemu-system-x86", "arm64": "qemu-system-arm"}[NATIVE]
_ENTRY = "#!/usr/bin/python3\nfrom smolpack.cli.main import main\nmain()\n"


def fetch():
    """Download what the cluster needs. It then uses no network."""
    packages = "containerd,runc,tini,containernetworking-plugins"
    downloads.once(RUNTIME, partial(downloads.extract, packages))
    return downloads.debian_image("pod", ["python3", "tini", _QEMU])


def _site(folder, source):
    """Install the dependencies and `source`, as the Containerfile's pip would."""
    site = folder / "usr/local/lib/python3.11/dist-packages"
    wheels = ["--no-index", "--find-links", need_file(downloads.WHEELS)]
    pip = [sys.executable, "-m", "pip", "--python", "/usr/bin/python3", "install", "--quiet"]
    run(*pip, *wheels, "--target", site, *downloads.DEPENDENCIES)
    for package in source:
        shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    run("/usr/bin/python3", "-m", "compileall", "-qf", "--invalidation-mode=unchecked-hash", site)
    (program := folder / "usr/local/bin/smolpack").parent.mkdir()
    program.write_text(_ENTRY)
    program.chmod(0o755)
    run("tar", "-cf", layer := folder.with_suffix(".tar"), "-C", folder, "usr")
    shutil.rmtree(folder)
    return layer


def _write_images(folder):
    """Debian 12 stands in for the Containerfile's base image, which is in a public registry."""
    base = fetch()
    release = next(downloads.release_environment(downloads.RELEASES[0]).glob("lib/*/site-packages"))
    ours = _site(folder / "new", [PROJECT / "smolpack", PROJECT / "registry/smolpack_registry"])
    old = _site(folder / "old", [release / "smolpack", release / "smolpack_registry"])
    smolpack = {"Entrypoint": ["tini", "--", "smolpack"], "User": "10000"}
    images = {
        IMAGE: ([base, ours], smolpack),
        OLD_IMAGE: ([base, old], smolpack),
        "example.com/pause:1": ([base], {"Entrypoint": ["tini", "--", "sleep", "infinity"]}),
    }
    ids = {layer: digest(layer.read_bytes()) for layer in (base, ours, old)}
    manifest = []
    for number, (tag, (layers, process)) in enumerate(images.items()):
        rootfs = {"type": "layers", "diff_ids": [ids[each] for each in layers]}
        process = process | {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}
        config = {"architecture": NATIVE, "os": "linux", "config": process, "rootfs": rootfs}
        (folder / f"{number}.json").write_text(json.dumps(config))
        names = [each.name for each in layers]
        manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": names})
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "images.tar", "w") as archive:
        for path in [*ids, *folder.glob("*.json")]:
            archive.add(path, path.name)


@contextmanager
def _own_cgroups():
    """Yield new cgroups below this process's, so that kubelet changes nothing outside them."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    if len(lines) == 1:
        pytest.fail("the test cluster has only been set up for cgroups v1")
    made = {}
    try:
        for _, controllers, path in (each for each in lines if each[1]):
            parent = Path("/sys/fs/cgroup", controllers.removeprefix("name="), path.lstrip("/"))
            (ours := parent / f"smolpack-test-{os.getpid()}").mkdir()
            made[controllers] = ours
            for name in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (ours / name).write_text((parent / name).read_text())
        yield made
    finally:
        for top in made.values():
            for folder, _, _ in os.walk(top, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)


class Cluster:
    """`variables` make smolpack use it, as a user who has only the role in examples/deploy."""

    def __init__(self, folder, pid):
        self.folder = folder
        self.inside = ["nsenter", f"--target={pid}", "--net"]
        kubectl = [*self.inside, PROGRAMS / "kubectl", f"--cache-dir={folder}/cache"]
        self._admin = [*kubectl, f"--kubeconfig={folder}/admin.conf", "-n=team"]
        (folder / "kubernetes.toml").write_text(CONFIG)
        self.variables = {
            "SMOLPACK_KUBECTL": " ".join(map(str, kubectl)),
            "KUBECONFIG": str(folder / "user.conf"),
            "SMOLPACK_KUBERNETES": str(folder / "kubernetes.toml"),
        }

    def admin(self, *arguments, **options):
        return run(*self._admin, *arguments, **options).decode()

    @contextmanager
    def following(self, *arguments):
        with subprocess.Popen([*self._admin, *arguments], stdout=subprocess.PIPE) as process:
            try:
                yield process.stdout
            finally:
                process.kill()

    def apply(self, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.admin("apply", "-f", "-", input=json.dumps(listed).encode())

    def get(self, kinds, *arguments):
        return json.loads(self.admin("get", kinds, "-o=json", *arguments))["items"]

    def furnish(self):
        def metadata(name, **more):
            return {"metadata": {"name": name, **more}}

        strictest = {"pod-security.kubernetes.io/enforce": "restricted"}
        storage = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", **metadata("local")}
        storage["provisioner"] = "kubernetes.io/no-provisioner"
        node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node"]}
        volumes = []
        for number in range(VOLUMES):
            (path := self.folder / f"volumes/{number}").mkdir(parents=True)
            spec = {
                "capacity": {"storage": "100Gi"},
                "accessModes": ["ReadWriteOncePod"],
                "storageClassName": "local",
                "local": {"path": str(path)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
            }
            kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
            volumes.append({**kind, **metadata(f"volume-{number}"), "spec": spec})
        namespace = {"apiVersion": "v1", "kind": "Namespace", **metadata("team", labels=strictest)}
        self.apply(namespace, storage, *volumes)
        self.admin("apply", "-f", PROJECT / "examples/deploy/role.yml")
        self.admin("create", "rolebinding", "user", "--role=smolpack", "--user=user")
        self.admin("wait", "--for=create", "serviceaccount/default", "--timeout=60s")


@contextmanager
def running():
    folder = Path(tempfile.mkdtemp(prefix="cluster"))
    folder.chmod(0o755)
    _write_images(folder)
    script = Path(__file__).with_name("cluster.sh")
    with _own_cgroups() as cgroups, (folder / "start.log").open("wb") as log:
        join = "".join(f"echo $$ > {each}/cgroup.procs; " for each in cgroups.values())
        isolate = "unshare --mount --net --uts --ipc --cgroup --pid --kill-child --mount-proc"
        inner = [RUNTIME / "usr/bin/tini", "--", "bash", script, PROGRAMS, RUNTIME, NODE_ADDRESS]
        command = ["sh", "-ec", f'{join}exec {isolate} "$@"', "sh", *inner, *cgroups]
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as outer:
            try:
                eventually(lambda: (folder / "ready").exists() or outer.poll() is not None, 180)
                assert outer.poll() is None, (folder / "start.log").read_text()
                (made := Cluster(folder, outer.pid)).furnish()
                yield made
            finally:
                children = Path(f"/proc/{outer.pid}/task/{outer.pid}/children")
                with suppress(OSError):  # process 1 is gone only when all the others are
                    os.kill(int(children.read_text().split()[0]), signal.SIGKILL)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def cluster():
    need_root()
    need("unshare", "nsenter", "ip", "openssl")
    need_file(PROGRAMS / "kubelet")
    with running() as made:
        yield made


if __name__ == "__main__":
    fetch()
