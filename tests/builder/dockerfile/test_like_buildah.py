"""Builds each Dockerfile in rules.py with smolpack and with buildah, and compares the results."""

import bz2
import gzip
import lzma
import os
import re
import shutil
import signal
import tarfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import smolpack
from builder.dockerfile.rules import RULES
from helpers import (
    SMALL_MACHINE,
    describe_tree,
    make_tar,
    member,
    need_file,
    run,
    tar_bytes,
    tar_file,
    tar_folder,
    tar_symlink,
    without,
)
from helpers.buildah import Buildah
from helpers.downloads import BUILDAH
from helpers.list_tree import list_tree
from helpers.views import describe_view
from smolpack.builder import rootfs
from smolpack.smolfile.syntax import parse_ports

PARENTS = {
    "parent": """
        FROM base
        ADD files.tar /special
        ENV KEPT=parent
        LABEL kept=parent replaced=parent
        EXPOSE 22
        VOLUME /home
        WORKDIR /srv
        USER 0:0
        STOPSIGNAL SIGQUIT
        HEALTHCHECK --interval=5s CMD ["check"]
        ENTRYPOINT ["parent"]
        CMD ["argument"]
    """,
    "triggers": "FROM base\nONBUILD ENV TRIGGERED=yes\nONBUILD COPY a.txt /$TRIGGERED\n",
}
ARCHIVE = tar_bytes(
    [
        tar_folder("folder", mode=0o750, uid=8, gid=9),
        tar_file("folder/inside", b"inside", uid=8),
        tar_file("program", b"program", mode=0o4755, pax_headers={"SCHILY.xattr.user.a": "b"}),
        member("same", tarfile.LNKTYPE, linkname="program", mode=0o4755),
        tar_symlink("pointer", "/etc/passwd"),
        tar_file("sub/one.txt", b"from the tar"),
    ]
)
TEXTS = """
    a.txt b.txt run.sh list[0] .hidden linked/one tree/top.txt tree/notes.md tree/sub/one.txt
    tree/sub/two.md tree/sub/deep/three.txt other/top.txt other/sub/added
"""


def make_base(path):
    busybox = need_file(BUILDAH) / "usr/bin/busybox"
    commands = set(run(busybox, "--list").decode().split()) - {"busybox"}
    folders = "bin dev etc home proc root run srv sys workspace"
    return make_tar(
        path,
        [
            *map(tar_folder, folders.split()),
            tar_folder("tmp", mode=0o1777),
            tar_file("bin/busybox", busybox.read_bytes(), mode=0o755),
            *(tar_symlink(f"bin/{name}", "busybox") for name in sorted(commands)),
            tar_file(
                "etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:100:101::/home/app:/bin/sh\n"
            ),
            tar_file("etc/group", b"root:x:0:\napp:x:101:\nstaff:x:50:\nextra:x:60:app\n"),
            # buildah would otherwise leave its mount points behind.
            *(tar_file(f"etc/{name}") for name in ("hosts", "hostname", "resolv.conf")),
            tar_symlink("to-srv", "/srv"),
        ],
    )


def make_context(folder, files):
    contents = {name: name.encode() for name in (*TEXTS.split(), "with space")}
    contents |= {"files.tar": ARCHIVE, "text.gz": gzip.compress(b"text")}
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        contents[f"files.tar.{suffix}"] = module.compress(ARCHIVE)
    for name, data in (contents | {name: text.encode() for name, text in files.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "tree/empty").mkdir()
    for name, mode in {"run.sh": 0o755, "tree": 0o775, "tree/sub": 0o750, "b.txt": 0o600}.items():
        (folder / name).chmod(mode)
    os.chown(folder / "a.txt", 1234, 1234)
    for name, target in {"to-a": "a.txt", "to-tree": "tree", "tree/link": "../absent"}.items():
        (folder / name).symlink_to(target)
    (folder / "linked/two").hardlink_to(folder / "linked/one")
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A buildah that has the base images, and those images as files."""
    folder = tmp_path_factory.mktemp("buildah")
    buildah, images = Buildah(folder / "own"), {"base": make_base(folder / "base.tar")}
    buildah.load(images["base"], "base")
    for name, text in PARENTS.items():
        buildah.build(make_context(folder / name, {"Dockerfile": text}), name)
        images[name] = folder / f"{name}.tar"
        buildah.push(name, f"docker-archive:{images[name]}")
    yield SimpleNamespace(buildah=buildah, images=images)
    shutil.rmtree(folder)


def facts(files, settings):
    """Flatten a result, so that a difference names one attribute of one file."""
    listing = without(files, "mtime").items()
    return {f"/{path} {key}": value for path, each in listing for key, value in each.items()} | {
        key: value for key, value in settings.items() if value
    }


def from_smolpack(context, images, options):
    options = options | {"build_contexts": images | options.get("build_contexts", {})}
    bundle = smolpack.build(context, dockerfile=context / "Dockerfile", net=False, **options)
    config = bundle._opened.config
    settings, health = config.settings, config.settings.health
    # The whole view would add the mount points, as a running machine does.
    files = describe_tree(rootfs.read(bundle._opened))
    for path, each in describe_view(bundle, "/workspace").items():
        files[f"workspace/{path}"] = each | {"same as": f"workspace/{each['same as']}"}
    mappings = map(parse_ports, settings.requests.ports)
    return facts(
        files,
        {
            **{f"env {name}": [value] for name, value in settings.variables.items()},
            **{f"label {name}": [value] for name, value in config.labels.items()},
            "entrypoint": list(settings.entrypoint or ()),
            "cmd": list(settings.cmd or ()),
            "user": settings.user,
            "workdir": settings.workdir or "/",
            "signal": settings.stop_signal,
            "ports": {f"{port}/{each.protocol}" for each in mappings for port in each.guest},
            "volumes": set(settings.requests.volumes),
            "shell": list(config.shell),
            "onbuild": list(config.onbuild),
            "check": health and list(health.exec),
            "Interval": health and health.interval,
            "Timeout": health and health.timeout,
            "StartPeriod": health and health.startup_grace,
            "StartInterval": health and health.startup_interval,
            "Retries": health and health.retries,
        },
    )


def each_port(text):
    first, last, protocol = re.fullmatch(r"(\d+)-?(\d*)/(\w+)", text).groups()
    return (f"{port}/{protocol}" for port in range(int(first), int(last or first) + 1))


def from_buildah(context, buildah, options):
    flags = [f"--build-arg={key}={value}" for key, value in options.get("build_args", {}).items()]
    for name, path in options.get("build_contexts", {}).items():
        flags.append(f"--build-context={name}={Path(path).absolute()}")
    flags += [
        f"--secret=id={each.replace('=file:', ',src=')}" for each in options.get("secrets", ())
    ]
    buildah.build(context, "result", f"--target={options.get('target', '')}", *flags)
    image, root = buildah.unpack("result")
    config = {key: value for key, value in image["config"].items() if value}
    health, labels = config.get("Healthcheck", {}), config.get("Labels", {})
    if image.get("author"):  # a bundle has no such field, and the reference names this label
        labels["org.opencontainers.image.authors"] = image["author"]
    kind, *check = health.get("Test", ["NONE"])
    stop = config.get("StopSignal", "0")
    times = ("Interval", "Timeout", "StartPeriod", "StartInterval")
    variables = (each.split("=", 1) for each in config.get("Env", ()))
    return facts(
        list_tree(root),
        {
            **{f"env {name}": [value] for name, value in variables},
            **{f"label {name}": [value] for name, value in labels.items()},
            "entrypoint": config.get("Entrypoint"),
            "cmd": config.get("Cmd"),
            "user": config.get("User"),
            "workdir": config.get("WorkingDir", "/"),
            "signal": int(stop) if stop.isdigit() else signal.Signals[stop],
            "ports": {port for each in config.get("ExposedPorts", ()) for port in each_port(each)},
            "volumes": set(config.get("Volumes", ())),
            "shell": config.get("Shell"),
            "onbuild": config.get("OnBuild"),
            "check": ["/bin/sh", "-c", *check] if kind == "CMD-SHELL" else check,
            **{key: health.get(key, 0) / 1e9 for key in times},
            "Retries": health.get("Retries"),
        },
    )


def differences(reference, rule, text_for_buildah=None):
    """Return smolpack's value and buildah's for each fact on which they differ."""
    files = {"Dockerfile": rule.text, "Smolfile": SMALL_MACHINE, **rule.files}
    context = make_context(Path("context").absolute(), files)
    Path("secret").write_text("the secret")
    ours = from_smolpack(context, reference.images, rule.options)
    if text_for_buildah:
        (context / "Dockerfile").write_text(text_for_buildah)
    theirs = from_buildah(context, reference.buildah, rule.options)
    pairs = {key: (ours.get(key), theirs.get(key)) for key in sorted(ours | theirs)}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_same_files_and_settings(name, warm, reference):
    found = differences(reference, RULES[name])
    assert {key: ours for key, (ours, _) in found.items()} == RULES[name].unlike_buildah, str(found)


def test_the_comparison_sees_each_kind_of_difference(warm, reference):
    rule = RULES["FROM scratch"]._replace(text="FROM base\nADD files.tar /\nENV A=1\n")
    other = "FROM base\nADD files.tar /\nCOPY --chown=1 a.txt /program\nENV A=2\nLABEL a=\n"
    found = differences(reference, rule, other)
    assert found["/program content"] == (zlib.crc32(b"program"), zlib.crc32(b"a.txt"))
    assert found.keys() == {
        *(f"/program {key}" for key in ("content", "mode", "owner", "xattrs")),
        "/same same as",
        "env A",
        "label a",
    }
