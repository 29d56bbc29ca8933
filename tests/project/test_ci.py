"""Lints the action and the CI and deployment examples, and runs their commands.

No CI service, systemd or Kubernetes takes part. What installs software is only recorded.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import warnings
from pathlib import Path

import pytest
import yaml

import smolpack
from helpers import SMALL_MACHINE, SMOLPACK, cli, eventually, need, run
from helpers.downloads import NATIVE, PROJECT

CI, DEPLOY = PROJECT / "examples/ci", PROJECT / "examples/deploy"
ACTION = "OWNER/smolpack@COMMIT"
REPOSITORY = "registry.example.com/team/app"
RUNNING = {"amd64": "Running on x86_64\n", "arm64": "Running on aarch64\n"}[NATIVE]
PASSED = "Passed on x86_64\nPassed on aarch64\n"
UNSET_IS_AN_ERROR = ("bash", "-euo", "pipefail", "-c")


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class Site:
    """Puts a test's own registry, keys and folders in the place of the examples'."""

    def __init__(self, folder, repository, warm, kits):
        self.folder, self.repository, self._warm, self._kits = folder, repository, warm, kits
        (folder / "etc").mkdir()
        pair = smolpack.keygen(folder / "etc/release", password="example")
        self.secrets = {
            "REGISTRY_USER": "ci",
            "REGISTRY_PASSWORD": "it's $(not) a word",
            "SIGNING_KEY": Path(pair.private).read_text(),
            "VERIFY_KEY": Path(pair.public).read_text(),
            "SMOLPACK_PASSWORD": "example",
        }
        self.checkout = shutil.copytree(CI, folder / "checkout")
        self.private_key = smolpack.load_key(pair.private, password="example")
        tools = folder / "bin"
        program(tools / "smolpack", f'exec {shlex.join(SMOLPACK)} "$@"')
        for name in ("sudo", "apt-get", "pip"):
            program(tools / name, f'echo {name} "$@" >>{folder}/installed')
        program(
            tools / "python3",
            f'[ "$2" != venv ] || {{ mkdir -p "$3/bin"; cp {tools}/pip {tools}/smolpack "$3/bin"; }}',
        )
        self.environment = {**os.environ, "PATH": f"{tools}:{os.environ['PATH']}"}
        del self.environment["SMOLPACK_HOME"]
        self.environment["HOME"] = self.environment["TMPDIR"] = str(folder)

    def read(self, path):
        text = path.read_text().replace(REPOSITORY, self.repository)
        places = {"/etc/smolpack": "etc", "/var/lib/smolpack": "state", "/usr/local/bin": "bin"}
        for theirs, ours in places.items():
            text = text.replace(theirs, str(self.folder / ours))
        return text

    def library(self, path, *, with_kits=False):
        """It borrows the saved guests, since a cold boot is slow."""
        path = self.folder / path
        if with_kits:
            shutil.copytree(self._kits, path, ignore=shutil.ignore_patterns("warm"))
        path.mkdir(parents=True, exist_ok=True)
        (path / "warm").symlink_to(self._warm / "warm")
        return str(path)

    def shell(self, script, variables):
        environment = self.environment | variables
        script = f"exec 2>&1\n{script}"
        return run(*UNSET_IS_AN_ERROR, script, env=environment, cwd=self.checkout).decode()

    def installed(self):
        return (self.folder / "installed").read_text().splitlines()


@pytest.fixture
def site(tmp_path, repository, warm, kit_template):
    return Site(tmp_path, repository, warm, kit_template)


def assignments(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines())


def assert_holds_only_kits(library, app_ids, monkeypatch):
    monkeypatch.setenv("SMOLPACK_HOME", str(library))
    assert len(smolpack.bundles()) == 2
    assert not app_ids & {each.id for each in smolpack.bundles()}


def assert_has_reports(folder):
    assert "".join(each.read_text() for each in sorted(folder.iterdir())) == PASSED


def published_ids(site):
    verified = smolpack.verify(f"{site.repository}:latest", site.folder / "etc/release.pub")
    assert len(verified) == 2
    return {each.id for each in verified}


def replace_the_public_key(site):
    Path(smolpack.keygen("other", password="").public).replace(site.folder / "etc/release.pub")


class GitHubJob:
    def __init__(self, site, context, variables):
        self.site, self.shown, self.saved = site, "", []
        self.temp = site.folder / "temp"
        self.context = {"runner.temp": str(self.temp), **context}
        self.context |= {f"env.{key}": each for key, each in variables.items()}
        self.variables = {"RUNNER_TEMP": str(self.temp), **self.expanded(variables)}

    def expanded(self, mapping):
        def value(match):
            return self.context[match[1]]

        return {key: re.sub(r"\$\{\{ (\S+) }}", value, text) for key, text in mapping.items()}

    def holds(self, condition):
        return all(
            (self.context.get(name, "") == value) == (operator == "==")
            for name, operator, value in re.findall(r"(\S+) ([!=]=) '(.*?)'", condition)
        )

    def run(self, steps):
        for step in steps:
            if not self.holds(step.get("if", "")):
                continue
            if "run" in step:
                self._script(step)
            elif step["uses"] == ACTION:
                self._action(step)
            elif step["uses"].startswith("actions/cache/restore@"):
                # As a cache that was saved would be, though reported as a miss.
                self.site.library(self.expanded(step["with"])["path"], with_kits=True)
            elif step["uses"].startswith("actions/cache/save@"):
                self.saved.append(self.expanded(step["with"]))
            elif step["uses"].startswith("actions/upload-artifact@"):
                assert_has_reports(self.site.checkout / step["with"]["path"])
            else:
                assert step["uses"].startswith("actions/checkout@")

    def _action(self, step):
        checkout = self.site.folder / "action"
        checkout.mkdir()
        for name in ("scripts", "smolpack"):
            (checkout / name).symlink_to(PROJECT / name)
        action = yaml.safe_load((PROJECT / "action.yml").read_text())
        self.context |= {f"inputs.{key}": each["default"] for key, each in action["inputs"].items()}
        given = self.expanded(step["with"])
        assert given.keys() <= action["inputs"].keys()
        self.context |= {f"inputs.{key}": each for key, each in given.items()}
        self.variables |= {"GITHUB_ACTION_PATH": str(checkout), **self.expanded(step["env"])}
        self.run(action["runs"]["steps"])

    def _script(self, step):
        files = {each: self.site.folder / each for each in ("GITHUB_ENV", "GITHUB_OUTPUT")}
        files["GITHUB_PATH"] = self.site.folder / "GITHUB_PATH"
        for each in files.values():
            each.write_text("")
        variables = self.variables | self.expanded(step.get("env", {})) | files
        self.shown += self.site.shell(step["run"], variables)
        self.variables |= assignments(files["GITHUB_ENV"])
        for folder in files["GITHUB_PATH"].read_text().splitlines():
            self.variables["PATH"] = f"{folder}:{self.site.environment['PATH']}"
        for key, value in assignments(files["GITHUB_OUTPUT"]).items():
            self.context[f"steps.{step['id']}.outputs.{key}"] = value


def test_actionlint_passes_the_workflows_and_the_examples_use_of_the_action(tmp_path):
    need("actionlint", "shellcheck")
    run("git", "init", "-q")
    shutil.copy(PROJECT / "action.yml", tmp_path)
    workflows = shutil.copytree(PROJECT / ".github/workflows", tmp_path / ".github/workflows")
    (workflows / "release.yml").write_text((CI / "github.yml").read_text().replace(ACTION, "./"))
    # actionlint does not look into an action's steps, so they are shown to it as a workflow's.
    action = yaml.safe_load((PROJECT / "action.yml").read_text())
    inputs = {name: {**each, "type": "string"} for name, each in action["inputs"].items()}
    job = {"runs-on": "ubuntu-24.04", "steps": action["runs"]["steps"]}
    (workflows / "action.yml").write_text(
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}})
    )
    (tmp_path / "scripts").symlink_to(PROJECT / "scripts")
    assert run("actionlint") == b""


def test_every_job_that_runs_the_tests_fetches_the_history():
    """The earlier releases are installed from it, and by default a checkout has one commit."""
    jobs = yaml.safe_load((PROJECT / ".github/workflows/ci.yml").read_text())["jobs"]
    depths = {
        name: step.get("with", {}).get("fetch-depth")
        for name, job in jobs.items()
        if any(re.search(r"\.ci/run|scripts/test", step.get("run", "")) for step in job["steps"])
        for step in job["steps"]
        if step.get("uses", "").startswith("actions/checkout@")
    }
    assert depths.keys() >= {"linux", "macos"}
    assert depths == dict.fromkeys(depths, 0)


def test_no_action_runs_on_node_20():
    first_on_node_24 = {"actions/checkout": 5, "actions/cache": 5, "mamba-org/setup-micromamba": 3}
    first_on_node_24["actions/upload-artifact"] = 6
    files = [PROJECT / "action.yml", CI / "github.yml", *PROJECT.glob(".github/workflows/*")]
    text = "".join(each.read_text() for each in files)
    used = set(re.findall(r"uses: ([\w-]+/[\w-]+)\S*@v(\d+)", text))
    assert {name for name, _ in used} == first_on_node_24.keys()
    assert not [name for name, major in used if int(major) < first_on_node_24[name]]


def test_a_warning_from_our_code_fails_a_test():
    for module in ("smolpack.library.database", "smolpack_registry.oci"):
        with pytest.raises(DeprecationWarning):
            warnings.warn_explicit("old", DeprecationWarning, "file.py", 1, module)


def test_shellcheck_passes_the_scripts():
    need("shellcheck")
    ours = filter(Path.is_file, PROJECT.glob("scripts/*"))
    scripts = [*ours, PROJECT / ".ci/run", CI / "app", CI / "test-app"]
    assert run("shellcheck", "--source-path=SCRIPTDIR", "-x", *scripts) == b""


@pytest.mark.parametrize("name", ["action.yml", "examples/ci/github.yml"])
def test_no_expression_is_pasted_into_a_script(name):
    document = yaml.safe_load((PROJECT / name).read_text())
    jobs = document["jobs"].values() if "jobs" in document else [document["runs"]]
    scripts = [step["run"] for job in jobs for step in job["steps"] if "run" in step]
    assert scripts
    assert not [each for each in scripts if "${{" in each]


def test_the_github_workflow_with_the_action(site, monkeypatch):
    workflow = yaml.safe_load(site.read(CI / "github.yml"))
    build, deploy = workflow["jobs"]["build"], workflow["jobs"]["deploy"]
    secrets = {f"secrets.{name}": value for name, value in site.secrets.items()}
    builder = GitHubJob(site, secrets, workflow["env"])
    builder.run(build["steps"])
    assert builder.context["steps.build.outputs.id"] in published_ids(site)
    assert f"pip install --quiet {site.folder}/action" in site.installed()
    (cache,) = builder.saved
    assert re.fullmatch(r"[\w-]+", cache["key"])
    assert_holds_only_kits(cache["path"], published_ids(site), monkeypatch)

    outputs = builder.expanded(build["outputs"])
    needs = {f"needs.build.outputs.{name}": value for name, value in outputs.items()}
    library = {"SMOLPACK_HOME": site.library("host")}
    host = GitHubJob(site, needs, workflow["env"] | deploy["env"] | library)
    host.run(deploy["steps"])
    assert host.shown.endswith(RUNNING)
    replace_the_public_key(site)
    with pytest.raises(AssertionError, match="sign"):
        host.run(deploy["steps"])


def test_the_gitlab_pipeline(site, monkeypatch):
    pipeline = yaml.safe_load(site.read(CI / "gitlab.yml"))
    checkout = site.checkout

    def run_job(name, variables):
        job = pipeline.get(pipeline[name].get("extends"), {}) | pipeline[name]
        script = "\n".join(job.get("before_script", []) + job["script"])
        variables = pipeline["variables"] | job.get("variables", {}) | variables
        return site.shell(script, variables)

    (cache,) = pipeline[".build"]["cache"]["paths"]
    site.library(checkout / cache, with_kits=True)
    run_job("publish", site.secrets)
    assert site.installed()[0].startswith("pip install --quiet git+https://git.example.com/")
    (reports,) = pipeline["publish"]["artifacts"]["paths"]
    assert_has_reports(checkout / reports)

    # A branch reuses the steps, has no signing key, and pushes its machine when a test fails.
    (checkout / "app").write_text("#!/bin/sh\necho Broken")
    unprotected = {key: each for key, each in site.secrets.items() if key != "SIGNING_KEY"}
    with pytest.raises(AssertionError, match=r"(?s)\(cached\).*To open the failed machine"):
        run_job("test", unprotected)
    assert_holds_only_kits(checkout / cache, published_ids(site), monkeypatch)

    passed_on = assignments(checkout / pipeline["publish"]["artifacts"]["reports"]["dotenv"])
    assert run_job("deploy", passed_on | {"SMOLPACK_HOME": site.library("host")}).endswith(RUNNING)


def publish(site, script):
    Path("Smolfile").write_text(f"{SMALL_MACHINE}cmd = ['sh', '-c', '{script}']")
    smolpack.build("Smolfile").push(f"{site.repository}:latest", sign_key=site.private_key)


@pytest.mark.skipif(sys.platform != "linux", reason="needs systemd")
def test_systemd_accepts_the_unit(site):
    need("systemd-analyze")
    Path("app.service").write_text(site.read(DEPLOY / "app.service"))
    done = subprocess.run(["systemd-analyze", "verify", "./app.service"], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"app.service" not in done.stderr  # an unknown setting is only a warning


def test_the_unit_boots_only_a_signed_bundle_and_its_stop_keeps_the_writes(site):
    unit = site.read(DEPLOY / "app.service").replace("\\\n", " ").replace("$$", "$")
    settings = re.findall(r"^(\w+)=(.*)", unit, re.M)
    service = dict(settings)
    variables = dict(value.split("=", 1) for key, value in settings if key == "Environment")
    options = {"env": site.environment | variables}
    site.library(variables["SMOLPACK_HOME"])
    prepare = shlex.split(service["ExecStartPre"])

    smolpack.open("busybox").push(variables["BUNDLE"])
    assert subprocess.run(prepare, capture_output=True, **options).returncode == 3
    publish(site, 'trap "echo stopped > /workspace/note; exit" TERM; echo up; sleep 600 & wait')
    run(*prepare, **options)
    log = site.folder / "journal"
    with log.open("wb") as journal:
        main = subprocess.Popen(shlex.split(service["ExecStart"]), stdout=journal, **options)
    try:
        eventually(lambda: b"up\n" in log.read_bytes(), 120)
        assert service["KillMode"] == "mixed"  # which signals the main process alone
        main.terminate()
        assert main.wait(60) == 0
        run(*prepare, **options)  # as the next start does
        kept = cli("exec", "app", "--stop-after", "--", "cat", "/workspace/note", **options)
        assert kept.stdout == b"stopped\n"
    finally:
        main.kill()
        main.wait()
        cli("rm", "--force", "app", **options)


def test_the_kubernetes_job_boots_only_a_signed_bundle_and_ends_as_it_does(site):
    pod = yaml.safe_load(site.read(DEPLOY / "job.yml"))["spec"]["template"]["spec"]
    (pull,), (container,) = pod["initContainers"], pod["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    site.library(variables["SMOLPACK_HOME"])
    options = {"env": site.environment | variables}
    smolpack.open("busybox").push(f"{site.repository}:latest")
    assert b"sign" in cli(*pull["args"], code=3, **options).stderr
    publish(site, "echo worked; exit 123")
    cli(*pull["args"], **options)
    assert cli(*container["args"], code=123, **options).stdout == b"worked\n"


def test_the_containerfile_copies_all_that_the_package_is_built_from():
    lines = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Containerfile").read_text(), re.M)
    copied = {name for line in lines for name in line.split()}
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    needed = {"pyproject.toml", "hatch_build.py", project["project"]["readme"]}
    assert copied >= needed | {each.partition("/")[0] for each in packages}
    assert all((PROJECT / each).exists() for each in copied)
