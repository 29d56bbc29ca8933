import os
import random
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import hypothesis
import pytest
import requests

import smolpack
from helpers import (
    SMALL_MACHINE,
    downloads,
    fake_kernel,
    free_port,
    guides,
    make_tar,
    need,
    need_file,
    need_qemu,
    seaweed,
    tar_file,
)
from helpers.distribution import Distribution
from smolpack.builder.kits import install_default_kit
from smolpack.library.library import Library
from smolpack.platforms import ARCHITECTURES
from smolpack_registry.durable import locked

pytest_plugins = ["helpers.markers", "helpers.cluster"]
# scripts/test-hosts, scripts/test-guest and scripts/test-long run these.
LONG = Path(__file__).with_name("long.txt").read_text().split()
collect_ignore = ["cluster", "hosts", "workloads", *LONG]

# These start first, so that no worker is left to run a long file alone at the end.
LONGEST = [
    "releases/test_releases.py",
    "model/test_model.py",
    "network/test_traffic.py",
    "faults/test_every_step.py",
]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def _seed_of_commit():
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", downloads.PROJECT, "rev-parse", "HEAD"]
        return int(subprocess.check_output(command, stderr=subprocess.DEVNULL)[:8], 16)
    return random.getrandbits(32)  # a source archive has no commit


def pytest_configure():
    # It is kept in the environment, so that every worker has the same seed.
    if not os.environ.get("SMOLPACK_TEST_SEED"):
        os.environ["SMOLPACK_TEST_SEED"] = str(_seed_of_commit())


def pytest_collection_modifyitems(items):
    folder = Path(__file__).parent
    places = {(folder / name).resolve(strict=True): place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.resolve(), len(places)))


def pytest_terminal_summary(terminalreporter):
    """Unlike the header, the summary is also shown under --quiet."""
    seed = os.environ["SMOLPACK_TEST_SEED"]
    terminalreporter.write_line(
        f"To make the same random choices again, set SMOLPACK_TEST_SEED={seed}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    guides.succeeded.clear()
    result = yield
    guides.check_that_examples_ran(item.nodeid.removeprefix("tests/"))
    return result


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has an empty library and its own folder, and cannot reach the outside."""
    monkeypatch.setenv("SMOLPACK_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("SMOLPACK_SNAPSHOT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("SMOLPACK_KIT", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    for name in [each for each in os.environ if each.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["SMOLPACK_SNAPSHOT_URL"])
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "home"
    shutil.rmtree(tmp_path / "home", ignore_errors=True)  # saved guests are large


@pytest.fixture
def new_home(tmp_path, monkeypatch):
    """Call it to move to another, empty library."""
    homes = []

    def switch():
        homes.append(tmp_path / f"home{len(homes)}")
        monkeypatch.setenv("SMOLPACK_HOME", str(homes[-1]))
        return homes[-1]

    yield switch
    for each in homes:
        shutil.rmtree(each, ignore_errors=True)


@pytest.fixture
def tiny(tmp_path):
    """Builds a small bundle around a kernel that is only a header, so it cannot boot."""

    def build(files=None, *, architecture=downloads.NATIVE, smolfile=None, **options):
        files = files or {"hello": b"hello\n"}
        image = make_tar(
            tmp_path / "tiny.tar", [tar_file(name, data) for name, data in files.items()]
        )
        kernel = fake_kernel(tmp_path, architecture)
        return smolpack.build(
            smolfile, image=image, kernel=kernel, platform=architecture, **options
        )

    return build


@pytest.fixture(scope="session")
def kit_template(tmp_path_factory):
    """A library with the real kits, made once for all workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with locked(shared):
        if not (shared / "kits").exists():
            library = Library(shared / "kits.partial")
            for architecture in ARCHITECTURES:
                need_file(downloads.packages(architecture).kernel)
                install_default_kit(library, architecture, downloads.packages(architecture))
            library.home.rename(shared / "kits")
    return shared / "kits"


@pytest.fixture
def kits(home, kit_template):
    """The test's own library, with the kits in it."""
    need_qemu()
    shutil.copytree(kit_template, home)
    return home


@pytest.fixture(scope="session")
def lasting_home(tmp_path_factory, kit_template):
    need_qemu()
    folder = tmp_path_factory.mktemp("lasting")
    shutil.copytree(kit_template, folder / "home")
    (folder / "Smolfile").write_text(SMALL_MACHINE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(folder / "home"))
        smolpack.build(folder, name="busybox")
        smolpack.boot("busybox").close()
    yield folder / "home"
    shutil.rmtree(folder)


@pytest.fixture
def warm(home, lasting_home, monkeypatch):
    """A library that lasts between tests, so that boots are warm. It has a bundle, `busybox`."""
    monkeypatch.setenv("SMOLPACK_HOME", str(lasting_home))
    return lasting_home


@pytest.fixture
def debian(warm):
    """The name of a bundle in that library, with apt, git, sudo and OpenSSH's client."""
    if not any("debian" in each.names for each in smolpack.bundles()):
        (warm / "Smolfile").write_text(SMALL_MACHINE)
        smolpack.build(warm, image=need_file(downloads.DEBIAN_TOOLS), name="debian")
    return "debian"


@pytest.fixture
def named(warm):
    """The `warm` library, whose machines are removed afterwards."""
    yield warm
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMOLPACK_HOME", str(warm))
        for each in smolpack.machines():
            smolpack.Machine.get(each.name).delete(force=True, checkpoints=True)


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    """The host and port of a CNCF Distribution."""
    need("docker-registry")
    folder, address = tmp_path_factory.mktemp("registry"), f"127.0.0.1:{free_port()}"
    (folder / "config.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}/data}}}}\n"
        f"http: {{addr: '{address}'}}\nlog: {{level: warn, accesslog: {{disabled: true}}}}\n"
    )
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(
            ["docker-registry", "serve", folder / "config.yml"], stdout=log, stderr=log
        )
    try:
        for _ in range(200):
            try:
                requests.get(f"http://{address}/v2/", timeout=5)
                break
            except requests.ConnectionError:
                time.sleep(0.05)
        yield address
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder)


@pytest.fixture
def repository(registry):
    """A repository of the test's own in that registry."""
    return f"{registry}/test/r{os.urandom(6).hex()}"


@pytest.fixture
def distribution(tmp_path):
    need("docker-registry")
    server = Distribution(tmp_path / "distribution")
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A client of a SeaweedFS."""
    need("weed")
    with seaweed.seaweed(tmp_path_factory.mktemp("seaweed")) as client:
        yield client


@pytest.fixture
def bucket(s3, monkeypatch):
    """A repository of the test's own in that SeaweedFS."""
    for name, value in seaweed.settings(s3.meta.endpoint_url).items():
        monkeypatch.setenv(name, value)
    return f"s3://{seaweed.BUCKET}/test/r{os.urandom(6).hex()}"
