"""What a Dockerfile can read: its context, named contexts and base images."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from smolpack.builder.copies import LikelySecrets
from smolpack.builder.dockerfile.plan import Remote
from smolpack.builder.dockerfile.steps import Files, Source
from smolpack.builder.exclusions import Exclusions
from smolpack.builder.images import Image
from smolpack.builder.recipe import DockerfileBuild, image_in_smolfile, read_ignore_file
from smolpack.builder.sources import ReadImage
from smolpack.errors import BuildError
from smolpack.fs.content import OnHost
from smolpack.fs.folder import host_node
from smolpack.fs.tree import Node, walk
from smolpack.stores import has_prefix, parse_address
from smolpack.stores.files import is_layout_folder
from smolpack.support.files import HostFile


class _Unchanged(NamedTuple):
    """A host file that must not change during the build, or the cache would mislabel a result."""

    path: bytes
    stamp: tuple[int, int]

    def read(self, offset: int, size: int) -> bytes:
        data = OnHost(self.path).read(offset, size)
        self._check()
        return data

    def data_between(self, start: int, end: int) -> list[tuple[int, int]]:
        ranges = OnHost(self.path).data_between(start, end)
        self._check()
        return ranges

    def _check(self) -> None:
        if _stamp(os.lstat(self.path)) != self.stamp:
            raise BuildError(
                f"{os.fsdecode(self.path)} changed during the build", "Run the build again."
            )


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class Folder:
    """A context folder. It is listed once, when a step first needs it."""

    def __init__(self, path: Path, patterns: Iterable[str]) -> None:
        self._path, self._exclusions = path, Exclusions(list(patterns), path)
        self._files: list[tuple[Node, HostFile]] = []
        self.tree = cache(self._scan)

    def _scan(self) -> Node:
        folders: dict[bytes, Node] = {}
        inodes: dict[tuple[int, int], Node] = {}
        for file in self._exclusions.walk(str(self._path)):
            path, name, status = file
            node = host_node(path, status, stat.S_IMODE(status.st_mode))
            if node.is_file:
                node.content = _Unchanged(path, _stamp(status))
            if node.is_file and status.st_nlink > 1:
                node = inodes.setdefault((status.st_dev, status.st_ino), node)
            if node.is_folder:
                folders[name] = node
            if name:
                parent, _, last = name.rpartition(b"/")
                folders[parent].children[last] = node
            self._files.append((node, file))
        return folders[b""]

    def keep_times(self) -> None:
        """Give the files their real times, in place of the fixed one."""
        self.tree()
        for node, (_, _, status) in self._files:
            node.mtime_ns = status.st_mtime_ns

    def warn_of_secrets(self, copied: Iterable[Node], known: list[str]) -> None:
        """Warn about likely secrets in the folders that are copied into the bundle."""
        inside = {node for top in copied for path, node, _ in walk(top) if path}
        likely = LikelySecrets(self._exclusions, known)
        files: Iterator[HostFile] = (each for node, each in self._files if node in inside)
        for _ in likely.watch(str(self._path), files):
            pass
        likely.warn("list them in .dockerignore to leave them out")


def _short_name(name: str) -> str:
    """Return one spelling for `docker.io/library/alpine:latest` and `alpine`."""
    return re.sub(r"\Adocker\.io/(library/)?|:latest\Z", "", name.lower())


class HostInputs:
    def __init__(
        self,
        build: DockerfileBuild,
        open_image: Callable[[str | Path], ReadImage],
        fetch: Callable[[Remote], Source],
    ) -> None:
        self.folders = {build.context: Folder(build.context, build.ignored())}
        self.context: Files = self.folders[build.context]
        self._named = {_short_name(name): source for name, source in build.contexts}
        self._open_image, self._fetch = cache(open_image), cache(fetch)

    def named(self, name: str, architecture: str) -> Image | Files | None:
        source = self._named.get(_short_name(name))
        if isinstance(source, Path) and source.is_dir() and not is_layout_folder(source):
            patterns = read_ignore_file(source / ".dockerignore")
            return self.folders.setdefault(source, Folder(source, patterns))
        return None if source is None else self._open_image(source)(architecture)

    def image(self, reference: str, architecture: str) -> Image:
        is_local = isinstance(image_in_smolfile(reference, Path()), Path) or (
            has_prefix(reference) and not parse_address(reference).is_remote
        )
        if is_local or reference == "-":
            raise ValueError(
                f"a Dockerfile cannot name the host's {reference}; write `FROM base`, and pass "
                f"--build-context base={reference}"
            )
        return self._open_image(reference)(architecture)

    def remote(self, remote: Remote) -> Source:
        return self._fetch(remote)
