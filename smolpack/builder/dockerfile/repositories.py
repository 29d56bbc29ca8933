"""Fetches a commit and its submodules with the host's git, which gets none of the user's setup.

Nothing is checked out on the host. The files come from `git archive`.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from smolpack.builder.dockerfile.copying import tree_path
from smolpack.builder.dockerfile.git_relay import relayed
from smolpack.builder.dockerfile.reach import Reach, check_size
from smolpack.builder.dockerfile.runner import Host
from smolpack.builder.dockerfile.urls import COMMIT, GitSource, Location, submodule_location
from smolpack.builder.spool import Spool
from smolpack.errors import DamagedError, NotFoundError, TransferError, UnsupportedError, UsageError
from smolpack.fs.content import InOpenFile
from smolpack.fs.folder import scan_copy
from smolpack.fs.layers import add_entries
from smolpack.fs.tally import Tally
from smolpack.fs.tree import Node, TreePath, blocks_of, lookup, new_folder, resolve, walk
from smolpack.limits import KIB, MAX_SUBMODULES, MIB
from smolpack.machine.host_values import read_host_values
from smolpack.machine.setup import Grants
from smolpack.support import report
from smolpack.support.files import disk_usage, walk_host
from smolpack.support.processes import bare_environment
from smolpack_registry.client.logs import quotable
from smolpack_registry.client.retries import retrying

_STALL = 300  # seconds; a server can take minutes to prepare a large pack
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "fetch.unpackLimit=1",  # a pack, whose size on disk is the size that was sent
    "gc.auto=0",
    "maintenance.auto=false",
    "http.followRedirects=false",
    "tar.umask=022",
)
# Written here, since `git init` would describe the host's filesystem.
_CONFIG = "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n"
_FETCHED = "refs/fetched"
_SUBMODULE = re.compile(rb"160000 commit ([0-9a-f]{40})\t(.*)", re.DOTALL)


def read_repository(wanted: GitSource, reach: Reach, host: Host, spool: Spool) -> Node:
    if not shutil.which("git"):
        raise NotFoundError(
            "ADD needs git to fetch a repository, and it is not installed",
            "Install git on the host, or clone the repository in a RUN step.",
        )
    with host.library.scratch() as scratch:
        top = _Reader(wanted, reach, host, spool, scratch).read(wanted, tree_path(wanted.folder))
    folder = resolve(top, tree_path(wanted.folder))
    if folder is None or not folder.is_folder:
        raise NotFoundError(f"{wanted.location} has no folder {wanted.folder!r}")
    return folder


class _Git:
    """A new repository in a scratch folder, and the commands that run in it."""

    def __init__(self, folder: Path, location: Location) -> None:
        self.folder, self._location = folder, location
        for name in ("objects", "refs/heads", "refs/tags", "info"):
            (folder / name).mkdir(parents=True)
        (folder / "HEAD").write_text("ref: refs/heads/none\n")
        (folder / "config").write_text(_CONFIG)
        # An archive would otherwise differ from a checkout.
        (folder / "info/attributes").write_text("* -export-ignore -export-subst\n")
        self._log = folder.with_suffix(".log")
        self._env = bare_environment() | {
            "HOME": os.devnull,  # so git finds no config, and curl no .netrc
            "GIT_DIR": str(folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_ALLOW_PROTOCOL": "",
        }

    @contextmanager
    def _running(
        self, *arguments: str, env: Mapping[str, str] | None = None
    ) -> Iterator["subprocess.Popen[bytes]"]:
        settings = [word for each in _SETTINGS for word in ("-c", each)]
        with (
            self._log.open("wb") as log,
            subprocess.Popen(
                ["git", *settings, *arguments],
                cwd=self.folder,
                env={**self._env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # so that its helpers can be stopped with it
            ) as process,
        ):
            try:
                yield process
                process.wait()
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            with self._log.open("rb") as file:
                said = quotable(file.read(4 * KIB).decode(errors="replace"))
            kind = NotFoundError if "couldn't find remote ref" in said else TransferError
            raise kind(f"cannot fetch {self._location}: {said}")

    def stream(self, *arguments: str) -> Iterator[bytes]:
        with self._running(*arguments) as process:
            assert process.stdout is not None
            yield from iter(partial(process.stdout.read, MIB), b"")

    def __call__(self, *arguments: str) -> str:
        return os.fsdecode(b"".join(self.stream(*arguments))).strip()

    def records(self, *arguments: str) -> Iterator[bytes]:
        """Yield the parts of an output that NULs separate."""
        rest = b""
        for block in self.stream(*arguments):
            *whole, rest = (rest + block).split(b"\0")
            if len(rest) > MIB:
                raise UnsupportedError(f"{self._location} has a path or a setting that is too long")
            yield from whole

    def fetch(self, env: Mapping[str, str], *arguments: str) -> None:
        command = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", *arguments)
        size, grew = 0, time.monotonic()
        with self._running(*command, env=env) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                now = disk_usage(self.folder) + self._log.stat().st_size
                check_size(now, self._location)
                size, grew = (now, time.monotonic()) if now != size else (size, grew)
                if time.monotonic() - grew > _STALL:
                    raise TransferError(f"{self._location} timed out")


class _Reader:
    def __init__(
        self, top: GitSource, reach: Reach, host: Host, spool: Spool, scratch: Path
    ) -> None:
        self._top, self._reach, self._host = top, reach, host
        self._spool, self._scratch = spool, scratch
        self._count, self._size, self._tally = 0, 0, Tally()

    def read(self, wanted: GitSource, needed: TreePath) -> Node:
        """Read a commit, with those of its submodules that lead to `needed` or are inside it."""
        if self._count > MAX_SUBMODULES:
            raise UnsupportedError(f"{self._top.location} has over {MAX_SUBMODULES} submodules")
        self._count += 1
        git = _Git(self._scratch / str(self._count), wanted.location)
        with report.progress(f"Fetching {wanted.location}", None):
            commit = retrying(partial(self._fetch, git, wanted))
        links = {}
        for record in git.records("ls-tree", "-r", "-t", "-z", commit):
            self._tally.add(1 + len(record) // KIB)  # before git holds every path in memory
            if match := _SUBMODULE.fullmatch(record):
                links[match[2]] = match[1].decode()
        archive, _ = self._spool.append(self._counted(git.stream("archive", commit)))
        add_entries(root := new_folder(), archive.entries(str(wanted.location)))
        if wanted.keeps_git_folder and not wanted.folder:  # as in BuildKit
            root.children[b".git"] = self._git_folder(git, wanted, commit)
        has_list = links and wanted.has_submodules and b".gitmodules" in root.children
        urls = _submodule_urls(git, commit) if has_list else {}
        shutil.rmtree(git.folder)
        for name in sorted(links.keys() & urls.keys()):
            path = tuple(name.split(b"/"))
            point = lookup(root, path)
            if point and point.is_folder and path[: len(needed)] == needed[: len(path)]:
                location = submodule_location(wanted.location, urls[name])
                inner = wanted._replace(location=location, ref=links[name], checksum=None)
                point.children = self.read(inner, needed[len(path) :]).children
        return root

    def _counted(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            self._size += len(block)
            check_size(self._size, self._top.location)
            yield block

    def _fetch(self, git: _Git, wanted: GitSource) -> str:
        """Fetch the commit, without its history if the server allows that. Return its hash."""
        ref, name = wanted.ref or "HEAD", _FETCHED
        with self._route(wanted.location) as (url, env):
            try:
                git.fetch(env, "--depth=1", "--", url, f"{ref}:{_FETCHED}")
            except TransferError as error:
                if not (COMMIT.fullmatch(ref) and "unadvertised object" in error.message):
                    raise
                git.fetch(
                    env, "--", url, "refs/heads/*:refs/all/heads/*", "refs/tags/*:refs/all/tags/*"
                )
                name = ref
        # An annotated tag has a hash of its own, which --checksum may also name.
        named, commit = git("rev-parse", name, f"{name}^{{commit}}").split()
        if wanted.checksum and not any(
            each.startswith(wanted.checksum) for each in (named, commit)
        ):
            raise DamagedError(
                f"{wanted.location} has the commit {commit} at {ref}, not {wanted.checksum}",
                "If it was meant to change, update --checksum.",
            )
        return commit

    @contextmanager
    def _route(self, location: Location) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield a URL and variables that let git connect only to an address that was checked."""
        if location.scheme in ("http", "https"):
            with relayed(location, self._reach) as url:
                yield url, {"GIT_ALLOW_PROTOCOL": "http"}
            return
        if location.scheme == "ssh" and not self._host.setup.grants.ssh_agent:
            raise UsageError(f"fetching {location} needs the SSH agent", "Pass --ssh-agent.")
        address = self._reach.addresses(location.host, location.port)[0]
        env = {"GIT_ALLOW_PROTOCOL": location.scheme}
        if location.scheme == "git":
            url = str(location._replace(host=address))
            yield url, env | {"GIT_OVERRIDE_VIRTUAL_HOST": location.site}
        else:
            yield str(location), env | self._ssh_variables(location, address)

    def _ssh_variables(self, location: Location, address: str) -> dict[str, str]:
        if not shutil.which("ssh"):
            raise NotFoundError("ADD needs ssh for this URL, and it is not installed")
        alias = location.host if location.port == 22 else f"[{location.host}]:{location.port}"
        # ssh adds a new host's key to the first file, which is deleted with the scratch folder.
        known = (self._scratch / "known_hosts", os.path.expanduser("~/.ssh/known_hosts"))
        options = {
            "HostName": address,
            "HostKeyAlias": alias,
            "UserKnownHostsFile": " ".join(f'"{each}"'.replace("%", "%%") for each in known),
            "StrictHostKeyChecking": "accept-new",
            "UpdateHostKeys": "no",
            "IdentityFile": "none",
            "PreferredAuthentications": "publickey",
            "BatchMode": "yes",
            "ConnectTimeout": "30",
            "LogLevel": "ERROR",
        }
        command = ["ssh", "-F", os.devnull, *(f"-o{key}={each}" for key, each in options.items())]
        agent = read_host_values(self._host.library, Grants(ssh_agent=True)).ssh_agent
        return {
            "GIT_SSH_COMMAND": shlex.join(command),
            "GIT_SSH_VARIANT": "ssh",
            "SSH_AUTH_SOCK": agent or "",
        }

    def _git_folder(self, git: _Git, wanted: GitSource, commit: str) -> Node:
        """Make the repository look like a shallow clone, and copy it out of the scratch folder."""
        notes = git.folder / "FETCH_HEAD"
        if tag := re.match(r"\w+\t[^\t]*\ttag '(\S+)' of ", notes.read_text(errors="replace")):
            git("update-ref", f"refs/tags/{tag[1]}", _FETCHED)  # for `git describe`
        git("update-ref", "-d", _FETCHED)
        (git.folder / "HEAD").write_text(f"{commit}\n")
        git("read-tree", commit)
        git("config", "remote.origin.url", str(wanted.location))
        git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        notes.unlink()
        (git.folder / "info/attributes").unlink()
        shutil.rmtree(git.folder / "logs", ignore_errors=True)  # they name the host's user
        add_entries(top := new_folder(), scan_copy(walk_host(os.fsencode(git.folder)), b"/"))
        for _, node, _ in walk(top):
            if node.is_file:
                (descriptor, start, _), _ = self._spool.append(self._counted(blocks_of(node)))
                node.content = InOpenFile(descriptor, start)
        return top


def _submodule_urls(git: _Git, commit: str) -> dict[bytes, str]:
    """Return the URL for each path that `git submodule update --init` would fill."""
    sections: dict[bytes, dict[bytes, bytes]] = {}
    tally = Tally()
    for record in git.records(
        "config", "--no-includes", "--blob", f"{commit}:.gitmodules", "-z", "--list"
    ):
        tally.add(1 + len(record) // KIB)
        name, _, value = record.partition(b"\n")
        section, _, key = name.rpartition(b".")
        sections.setdefault(section, {})[key] = value
    return {
        each[b"path"]: os.fsdecode(each[b"url"])
        for each in sections.values()
        if each.keys() >= {b"path", b"url"} and each.get(b"update") != b"none"
    }
