"""Finds and runs the examples in the README and the docs.

test_docs.py runs each page's examples as they stand, in a folder like a clone, and they must
succeed. So a new example needs no change here, unless it needs a setting of its own or cannot run.
"""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from helpers import run
from helpers.downloads import PROJECT

MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in PROJECT.glob("docs/*.md"))]
LANGUAGES = dict.fromkeys(("sh", "bash", "shell", "console"), "sh") | dict.fromkeys(
    ("python", "py"), "python"
)

# The examples that have a test of their own, by page, language, and how the block starts.
# conftest.py fails that test unless it has run every one of them.
RUN_BY = {
    ("README.md", "sh", "smolpack keygen"): "remote/test_machines.py::test_the_readmes_uses",
    ("README.md", "sh", "smolpack create -s"): "remote/test_machines.py::test_the_readmes_uses",
    ("README.md", "sh", "smolpack archive"): "remote/test_machines.py::test_the_readmes_uses",
    ("docs/archive.md", "sh", ""): "catalog/test_guide.py::test_the_tour",
    ("docs/encryption.md", "sh", ""): "trust/test_encryption.py::test_the_guides_commands",
    (
        "docs/files.md",
        "python",
        "import smolpack",
    ): "guest/test_files.py::test_the_example_in_the_docs",
    ("docs/files.md", "python", ""): "bundle/test_browse.py::test_the_manuals_examples",
    ("docs/files.md", "sh", "smolpack cat"): "machine/test_state.py::test_the_manuals_example",
    ("docs/files.md", "sh", ""): "bundle/test_browse.py::test_the_manuals_examples",
    ("docs/handoff.md", "sh", ""): "remote/test_machines.py::test_the_guides_commands",
    ("docs/interop.md", "python", ""): "project/test_docs.py::test_the_fragments_of_python",
    ("docs/serving.md", "python", ""): "project/test_docs.py::test_the_fragments_of_python",
    (
        "docs/signing.md",
        "python",
        "",
    ): "trust/test_required_signatures.py::test_the_manuals_example",
    (
        "docs/recovery.md",
        "sh",
        "",
    ): "machine/test_schedule.py::test_the_guide_and_its_recovery_drill",
    ("docs/ssh.md", "sh", ""): "ssh/test_sessions.py::test_the_manuals_example",
    ("docs/signing.md", "sh", ""): "project/test_docs.py::test_the_guide_to_signing",
}

# By a page, and how the block starts.
NOT_RUN = {
    ("README.md", "scripts/demo"): "these install packages, and run these very tests",
    ("README.md", "sudo apt"): "it installs packages; test_install.py installs smolpack",
    ("docs/benchmarks.md", "scripts/bench"): "it takes minutes, and installs packages",
    ("docs/buckets.md", "pipx install"): "forms; stores/test_bucket.py has these cases",
    ("docs/ci.md", "python3 -m venv"): "it changes the host, as root",
    ("docs/ci.md", "systemctl"): "it needs a running systemd",
    ("docs/commands.md", ""): "the help's examples are forms, with made-up names",
    ("docs/containers.md", ""): "they need images; workloads/ and releases/ have these cases",
    ("docs/credentials.md", "curl"): "forms; network/credential_checks.py has these cases",
    ("docs/dockerfiles.md", "smolpack build"): "forms; the tests in builder/ have these cases",
    ("docs/files.md", "smolpack cp"): "made-up names; machine/copy/test_cp.py has these cases",
    ("docs/interop.md", "smolpack boot"): "smolvm needs a hypervisor to make these files",
    ("docs/interop.md", "smolpack export"): "it needs Docker",
    ("docs/limits.md", "scripts/fuzz"): "it takes minutes; tests/fuzz runs the same targets",
    ("docs/network.md", "smolpack boot"): "it would open the guest to the outside",
    ("docs/e2b.md", ""): "the server does not end; tests/e2b has these cases, and runs the example",
    ("docs/kubernetes.md", ""): "they need a cluster; tests/cluster has these cases",
    ("docs/remote.md", ""): "forms; remote/test_places.py has these cases",
    ("docs/registries.md", "smolpack login"): "it asks for a password",
    ("docs/serving.md", "smolpack serve"): "it takes a fixed port, and does not end",
    ("docs/serving.md", "htpasswd"): "it listens beyond loopback",
    ("docs/ssh.md", "mkdir -p ~/.ssh"): "it changes the user's own configuration",
    ("docs/ssh.md", "ssh box"): "forms; tests/ssh and workloads/test_ssh.py have these cases",
    ("docs/signing.md", "cosign"): "a form; trust/test_cosign.py runs cosign",
}

succeeded = set()  # the examples that the present test has run


class Example(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def is_excused(self):
        return any(self.page == page and self.text.startswith(start) for page, start in NOT_RUN)

    @property
    def test(self):
        """The first test in RUN_BY that claims it, if there is one."""
        for (page, language, start), test in RUN_BY.items():
            if (page, language) == (self.page, self.language) and self.text.startswith(start):
                return test
        return None

    def edited(self, replacements):
        text = self.text
        for old, new in (replacements or {}).items():
            text = text.replace(old, new)
        return text


def all_examples():
    return [
        Example(page, LANGUAGES[kind], text)
        for page in MANUAL
        for kind, text in re.findall(r"```(\w*)\n(.*?)```", (PROJECT / page).read_text(), re.S)
        if kind in LANGUAGES
    ]


def examples(page, language):
    """List the examples of a page that are to be run, in order."""
    found = (each for each in all_examples() if not each.is_excused)
    return [each for each in found if (each.page, each.language) == (page, language)]


def run_shell(*blocks, replace=None):
    """Run the examples as one script, which stops at the first failure, and return its output."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(each.edited(replace) for each in blocks)
    shown = run("sh", "-ec", script, input=b"", env={**os.environ, "PATH": path})
    succeeded.update(blocks)
    return shown


def run_python(*blocks, names, replace=None):
    """Run the examples in this process, with `names` as their globals."""
    for each in blocks:
        exec(each.edited(replace), names)
        succeeded.add(each)


def check_that_examples_ran(test):
    if test in RUN_BY.values():
        ours = [each for each in all_examples() if each.test == test and not each.is_excused]
        left = [each for each in ours if each not in succeeded]
        assert not left, f"{test} did not run {left}"
