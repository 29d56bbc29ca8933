"""npm and real watchers in a volume. Only scripts/test-volumes runs these."""

import json

import pytest

from helpers import downloads, eventually, make_tar, tar_file
from volumes.user import guest_shell

MODULES = 100
WATCHERS = {
    "inotifywait": """inotifywait -mr -e close_write,moved_to,create src 2>&1 |
        while read line; do
            case $line in Setting*) ;; Watches*) echo ready;; *) cat src/lib/app > built;; esac
        done""",
    "fs.watch": """node -e "
        fs.watch('src/lib', () => fs.writeFileSync('built', fs.readFileSync('src/lib/app')));
        console.log('ready')" """,
}


@pytest.fixture(scope="module")
def machine(machines, build_bundle, shared):
    return machines.boot(build_bundle(downloads.DEBIAN_NODE), f"{shared}:/v", user="1000")


def write_package(folder, name, files, **fields):
    files = {**files, "package.json": json.dumps({"name": name, "version": "1.0.0", **fields})}
    members = [tar_file(f"package/{path}", text.encode()) for path, text in files.items()]
    make_tar(folder / f"{name}.tar", members)


def test_npm_installs_runs_and_removes_packages(machine, folder):
    numbers = {f"lib/{each % 10}/{each}.js": f"module.exports = {each}" for each in range(MODULES)}
    index = "module.exports = " + " + ".join(f"require('./{path}')" for path in numbers)
    write_package(folder.host, "numbers", {**numbers, "index.js": index})
    write_package(
        folder.host,
        "total",
        {"cli.js": "#!/usr/bin/env node\nconsole.log(require('numbers'))"},
        bin={"total": "cli.js"},
        scripts={"postinstall": "echo built > marker"},
    )
    dependencies = {name: f"file:{name}.tar" for name in ("numbers", "total")}
    (folder.host / "package.json").write_text(json.dumps({"dependencies": dependencies}))

    def npm(command):
        flags = "--offline --no-audit --no-fund --no-update-notifier --cache .cache"
        guest_shell(machine, f"npm {command} {flags}", folder.guest)

    modules = folder.host / "node_modules"
    for command in ("install", "ci"):  # the second deletes node_modules first
        npm(command)
        total = guest_shell(machine, "node_modules/.bin/total", folder.guest)
        assert int(total) == sum(range(MODULES))
        assert (modules / "total/marker").read_text() == "built\n"
        assert {path: (modules / "numbers" / path).read_text() for path in numbers} == numbers
    npm("uninstall total")
    assert [each.name for each in modules.glob("[!.]*")] == ["numbers"]


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_watcher_rebuilds_after_a_host_edit(machine, folder, watcher):
    source, built = folder.host / "src/lib/app", folder.host / "built"
    source.parent.mkdir(parents=True)
    source.write_text("first")
    built.touch()
    with machine.spawn(WATCHERS[watcher], workdir=folder.guest) as process:
        assert process.read() == (b"ready\n", b"")
        source.write_text("edited in place")
        eventually(lambda: built.read_text() == "edited in place")
        (folder.host / "swap").write_text("saved by rename")
        (folder.host / "swap").rename(source)
        eventually(lambda: built.read_text() == "saved by rename")
