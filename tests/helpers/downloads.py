"""Fetches, once, what the tests and benchmarks need from outside. They then use only loopback."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zlib
from functools import partial
from pathlib import Path

from smolpack.builder import debian
from smolpack.platforms import ARCHITECTURES, host_architecture
from smolpack_registry.durable import locked

PROJECT = Path(__file__).parents[2]
CACHE = PROJECT / ".cache" / "downloads"
NATIVE = host_architecture()
FOREIGN = next(each for each in ARCHITECTURES if each != NATIVE)

DEBIAN = CACHE / f"debian-{NATIVE}.tar"
DEBIAN_UPDATED = CACHE / f"debian-curl-jq-{NATIVE}.tar"
DEBIAN_TOOLS = CACHE / f"debian-tools-{NATIVE}.tar"
DEBIAN_CLIENTS = CACHE / f"debian-clients-{NATIVE}.tar"
DEBIAN_NODE = CACHE / f"debian-node-{NATIVE}.tar"
FOREIGN_DEBIAN = CACHE / f"python-{FOREIGN}.tar"
DOCKER = CACHE / f"docker-{NATIVE}"  # a root with Debian's Docker, unpacked and never installed
BUILDAH = CACHE / f"buildah-{NATIVE}"  # the same for Debian 13's buildah, which has heredocs
NEWER_QEMU = CACHE / f"qemu-{NATIVE}"  # and for Debian 13's QEMU
COMPILER = CACHE / f"compiler-{NATIVE}"  # Debian packages
SMOLVM_VERSION = "1.37.3"
SMOLVM = CACHE / f"smolvm-{SMOLVM_VERSION}-{NATIVE}"  # empty where its makers publish no wheel

_PYPROJECT = tomllib.loads((PROJECT / "pyproject.toml").read_text())
DEPENDENCIES = _PYPROJECT["project"]["dependencies"]
_REQUIREMENTS = [
    "pip",
    *DEPENDENCIES,
    *_PYPROJECT["build-system"]["requires"],
]
WHEELS = CACHE / f"wheels-{zlib.crc32(repr(_REQUIREMENTS).encode()):08x}"
E2B_EXAMPLE = PROJECT / "examples/e2b-agent"
NODE_MODULES = CACHE / f"e2b-{zlib.crc32((E2B_EXAMPLE / 'package.json').read_bytes()):08x}"

# Each is tested against the current code, in tests/releases. Add a line for every release.
RELEASES = [
    "309b8f914d793c642129f41d100d7ff42357818c",
]


def release_environment(commit):
    """A virtual environment works only with the Python that made it, so that is in its name."""
    python = zlib.crc32(bytes(Path(sys.executable).resolve()))
    return CACHE / f"release-{commit[:12]}-{python:08x}"


def is_in_history(commit, checkout=PROJECT):
    command = ["git", "-C", checkout, "cat-file", "-e", f"{commit}^{{commit}}"]
    return bool(shutil.which("git")) and not subprocess.call(command, stderr=subprocess.DEVNULL)


def packages(architecture):
    folder = CACHE / f"packages-{debian.KERNEL_VERSION}-{architecture}"
    return debian.Packages(folder / "kernel.deb", folder / "busybox.deb")


def public_python():
    """One that any user can run. Ours may be in a private home folder."""
    ours = Path(sys.executable).resolve()
    is_public = all(folder.stat().st_mode & 0o001 for folder in ours.parents)
    return ours if is_public else Path("/usr/bin/python3")


def once(path, make):
    if not path.exists():
        print(f"==> Fetching {path.relative_to(PROJECT)}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch) / path.name)
            (Path(scratch) / path.name).rename(path)


def _fetch_packages(architecture, folder):
    fetched = debian.fetch_packages(architecture, folder.parent)
    folder.mkdir()
    for source, name in zip(fetched, packages(architecture), strict=True):
        source.rename(folder / name.name)


def bootstrap(tar, *options, suite="bookworm"):
    with tar.open("wb") as file:
        command = ["mmdebstrap", "--quiet", "--format=tar", *options, suite, "-"]
        subprocess.run(command, stdout=file, check=True)


def debian_image(name, packages, suite="bookworm"):
    """Returns a Debian tar with these packages, for the tests that scripts/test-guest runs."""
    include = f"--include={','.join(packages)}"
    tar = CACHE / f"{name}-{zlib.crc32(f'{suite}{include}'.encode()):08x}-{NATIVE}.tar"
    with locked(CACHE):
        once(tar, lambda path: bootstrap(path, "--variant=apt", include, suite=suite))
    return tar


def extract(names, folder, suite="bookworm"):
    tar = folder.with_suffix(".tar")
    bootstrap(tar, "--variant=extract", f"--include={names},busybox-static", suite=suite)
    folder.mkdir()
    subprocess.run(["tar", "-xf", tar, "-C", folder, "--exclude=./dev"], check=True)


def _fetch_compiler(folder):
    folder.mkdir()
    keep = f"--extract-hook=sync-out /var/cache/apt/archives {shlex.quote(str(folder))}"
    bootstrap(folder.with_suffix(".tar"), "--variant=extract", "--include=tcc,libc6-dev", keep)


def _fetch_wheels(folder):
    pip = [sys.executable, "-m", "pip", "--python", public_python()]
    subprocess.run([*pip, "download", "--quiet", "--dest", folder, *_REQUIREMENTS], check=True)


def _fetch_smolvm(folder):
    folder.mkdir()
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    is_known_to_exist = (sys.platform, NATIVE) == ("linux", "amd64")
    wanted = f"smolmachines=={SMOLVM_VERSION}"
    subprocess.run([*pip, "--dest", folder, wanted], check=is_known_to_exist)


def _install_node_modules(folder):
    folder.mkdir()
    shutil.copy(E2B_EXAMPLE / "package.json", folder)
    subprocess.run(
        ["npm", "install", "--silent", "--no-audit", "--no-fund"], cwd=folder, check=True
    )


def _install_release(commit, environment):
    source = environment.with_name("source.tar.gz")
    archive = ["git", "-C", PROJECT, "archive", "--prefix=source/", "--output", source, commit]
    subprocess.run(archive, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*pip, "install", "--quiet", source], check=True, env=variables)


def main():
    CACHE.mkdir(parents=True, exist_ok=True)
    for each in ARCHITECTURES:
        once(packages(each).kernel.parent, lambda folder, each=each: _fetch_packages(each, folder))
    once(WHEELS, _fetch_wheels)
    once(SMOLVM, _fetch_smolvm)
    if shutil.which("npm"):
        once(NODE_MODULES, _install_node_modules)
    for commit in filter(is_in_history, RELEASES):
        once(release_environment(commit), partial(_install_release, commit))
    if shutil.which("mmdebstrap"):
        tools = "--include=python3,python3-pip,git,ca-certificates"
        once(DEBIAN, lambda tar: bootstrap(tar, "--variant=apt", tools))
        everyday = "--include=git,sudo,openssh-client"
        once(DEBIAN_TOOLS, lambda tar: bootstrap(tar, "--variant=apt", everyday))
        clients = "--include=ca-certificates,curl,wget,git,nodejs,python3-websocket,bind9-host"
        once(DEBIAN_CLIENTS, lambda tar: bootstrap(tar, "--variant=apt", clients))
        once(DOCKER, partial(extract, "docker.io"))
        once(COMPILER, _fetch_compiler)
        once(BUILDAH, partial(extract, "buildah,netavark", suite="trixie"))
        # If it lacked these modules, it would try to load those of the host's QEMU.
        modules = "qemu-system-modules-opengl,qemu-system-modules-spice"
        qemu = f"qemu-system-x86,qemu-system-arm,{modules}"
        once(NEWER_QEMU, partial(extract, qemu, suite="trixie"))
        if "--bench" in sys.argv:
            once(DEBIAN_UPDATED, lambda tar: bootstrap(tar, "--variant=apt", f"{tools},curl,jq"))
        if "--volumes" in sys.argv:
            node = "--include=nodejs,npm,inotify-tools"
            once(DEBIAN_NODE, lambda tar: bootstrap(tar, "--variant=apt", node))
        # Only unpacked, since configuring it would take an emulator.
        foreign = ("--variant=extract", f"--architectures={FOREIGN}", "--include=python3-minimal")
        once(FOREIGN_DEBIAN, lambda tar: bootstrap(tar, *foreign))


if __name__ == "__main__":
    main()
