"""Copies host files into an image for `--copy`, and warns about likely secrets."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from smolpack.builder.exclusions import Exclusions, Names, below
from smolpack.builder.recipe import Recipe
from smolpack.errors import BuildError, NotFoundError
from smolpack.fs.folder import scan_copy
from smolpack.fs.layers import add_entries
from smolpack.fs.tar import Entry
from smolpack.fs.tree import Node, ensure_folder, lookup, resolve, show, split_path, tree_digest
from smolpack.guest.accounts import find_account
from smolpack.limits import KIB, MAX_ACCOUNT_FILE
from smolpack.smolfile.syntax import Copy
from smolpack.support import report
from smolpack.support.files import HostFile
from smolpack.support.text import printable

_MAX_NAMED = 20
_HEAD = 16 * KIB  # a key may follow its certificates
_SECRET = re.compile(
    r"""(?:\A|/)(?:
        \.(?:git|hg|svn|ssh|gnupg|aws|azure|kube|envrc|netrc|pgpass|pypirc)
        | \.(?:git-credentials|vault-token|htpasswd|docker/config\.json)
        | [^/]*\.env | \.env\.(?![^/]*(?:example|sample|template|dist)\Z)[^/]+
        | id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?
        | (?:credentials|secrets?)\.(?:json|toml|ya?ml)
        | [^/]+\.(?:p12|pfx|tfstate|tfstate\.backup)
    )\Z""",
    re.VERBOSE,
)
# Files with these names are often harmless, so their contents are checked.
_DOUBTFUL = re.compile(r"\.(?:pem|key|npmrc)\Z|(?:\A|/)keys?\.txt\Z")
_SECRET_CONTENT = re.compile(rb"PRIVATE KEY-----|AGE-SECRET-KEY-|_auth(?:Token)? *= *[^$ ]")

_WORKSPACE = b"workspace"
_NOT_ON_DISK = (b"tmp", b"run", b"dev", b"proc", b"sys")

ListedCopy = tuple[Copy, list[HostFile]]


class Copies(NamedTuple):
    before_init: Sequence[ListedCopy] = ()
    after_init: Sequence[ListedCopy] = ()


NO_COPIES = Copies()


class LikelySecrets:
    """Finds copied files that look like secrets. Paths in `known` always count as secrets."""

    def __init__(self, exclusions: Exclusions, known: Sequence[str]) -> None:
        self._exclusions = exclusions
        self._known = {os.fsencode(os.path.realpath(each)) for each in known}
        self._found: dict[Names, None] = {}

    def watch(self, source: str, files: Iterable[HostFile]) -> Iterator[HostFile]:
        """Yield the files, and note likely secrets. A source that was named directly is exempt."""
        top, inside = self._exclusions.names_of(source), None
        for file in files:
            _, name, _ = file
            if name and not (inside and name.startswith(inside)) and self._is_likely(file):
                inside = name + b"/"
                if not self._exclusions.asks_for(names := below(top, name)):
                    self._found[names] = None
            yield file

    def warn(self, remedy: str) -> None:
        paths = [printable("/".join(each)) for each in sorted(self._found, key=len)]
        if len(paths) > _MAX_NAMED:
            paths[_MAX_NAMED:] = [f"and {len(paths) - _MAX_NAMED} more"]
        if paths:
            report.note(
                f"copying files that may contain secrets into the bundle: {', '.join(paths)}; "
                + remedy
            )

    def _is_likely(self, file: HostFile) -> bool:
        path, name, status = file
        text = os.fsdecode(name)
        if stat.S_ISDIR(status.st_mode):  # a folder called .env is a Python environment
            return path in self._known or bool(_SECRET.search(text) and not text.endswith(".env"))
        if not stat.S_ISREG(status.st_mode):
            return False
        if path in self._known or _SECRET.search(text):
            return True
        if not _DOUBTFUL.search(text):
            return False
        with open(path, "rb") as opened:
            return bool(_SECRET_CONTENT.search(opened.read(_HEAD)))


def check_mount_points(root: Node) -> None:
    for name in (*_NOT_ON_DISK, _WORKSPACE):
        if name in root.children:
            node = resolve(root, (name,)) or ensure_folder(root, (name,))  # a link may dangle
            if not node.is_folder or node is root:
                raise BuildError(
                    f"the image's {show((name,))} must be a folder, as it is a mount point"
                )


def known_secrets(recipe: Recipe, library_home: Path) -> list[str]:
    grants = recipe.setup.grants
    sources = (each.source for each in grants.credentials if each.source)
    secrets = (*recipe.settings.requests.secrets, *grants.secrets, *sources)
    return [str(library_home), *(each.key for each in secrets if each.source == "file")]


def list_copies(recipe: Recipe, library_home: Path) -> Copies:
    """List the files of each copy, and warn about any that look like secrets."""
    exclusions = Exclusions(recipe.exclusions, recipe.folder)
    likely, listed = LikelySecrets(exclusions, known_secrets(recipe, library_home)), []
    for copy in recipe.all_copies:
        if not os.path.exists(copy.source):
            raise NotFoundError(f"cannot copy {copy.source}: it does not exist")
        files = list(likely.watch(copy.source, exclusions.walk(copy.source)))
        if not files:
            raise BuildError(f"cannot copy {copy.source}: it is excluded, or is a socket")
        listed.append((copy, files))
    likely.warn("leave them out with `exclude` in [smolpack], or with `build --exclude`")
    for copy in recipe.all_copies:  # so that the mistake does not wait for `init`
        path = split_path(os.fsencode(copy.destination))
        if path[:1] and path[0] in _NOT_ON_DISK:
            raise not_on_disk(copy.destination, path[0])
    return Copies(listed[: len(recipe.copies)], listed[len(recipe.copies) :])


def hash_copies(copies: Iterable[ListedCopy]) -> str:
    """Hash all that `apply_copy` takes from the host, which includes no time and no host path."""
    hasher = hashlib.sha256()
    for copy, files in copies:
        name = None if os.path.isdir(copy.source) else os.path.basename(copy.source)
        hasher.update(ascii((copy.destination, name)).encode())
        for entry in sorted(scan_copy(files, b""), key=lambda each: each.name):
            hasher.update(ascii((entry.name, tree_digest(entry.node))).encode())
    return hasher.hexdigest()


def apply_copy(root: Node, copy: Copy, files: Iterable[HostFile], user: str | None) -> None:
    """Apply a copy like Docker's COPY: merge a folder's contents, or put a file in place."""
    source, destination = os.fsencode(copy.source), os.fsencode(copy.destination)
    path = split_path(destination)
    existing = resolve(root, path)
    is_folder = existing.is_folder if existing else path == (_WORKSPACE,)
    if not os.path.isdir(source) and (is_folder or destination.endswith(b"/")):
        destination += b"/" + os.path.basename(source)
    owner = _owner(root, user) if path[:1] == (_WORKSPACE,) else (0, 0)
    for entry in scan_copy(files, destination):
        entry.node.uid, entry.node.gid = owner
        _place(root, entry)


def not_on_disk(destination: str, mount: bytes) -> BuildError:
    return BuildError(
        f"cannot copy to {destination}: {show((mount,))} is not on disk in the guest",
        "Copy to /opt, /workspace or another folder.",
    )


def _place(root: Node, entry: Entry) -> None:
    path = split_path(entry.name)
    for depth in range(1, len(path) + entry.node.is_folder):
        if (above := resolve(root, path[:depth])) and not above.is_folder:
            raise BuildError(f"cannot copy to {show(path)}: {show(path[:depth])} is a file")
    old = lookup(root, path)
    if old and entry.node.is_folder:
        # The image's own folders keep their attributes, and links to folders stay links.
        ensure_folder(root, path)
    elif old and old.is_folder:
        raise BuildError(f"cannot copy a file to {show(path)}, which is a folder")
    else:
        add_entries(root, [entry])


def _owner(root: Node, user: str | None) -> tuple[int, int]:
    """Return the workload's ids, so that it can edit the files.

    Returns root's ids if the user does not exist yet, as when `init` creates it.
    """
    try:
        return find_owner(root, user or "0")
    except NotFoundError:
        return 0, 0


def find_owner(root: Node, user: str) -> tuple[int, int]:
    """Look up `user[:group]` in the tree's account files."""
    files = (resolve(root, (b"etc", name)) for name in (b"passwd", b"group"))
    passwd, group = (
        each.content.read(0, min(each.size, MAX_ACCOUNT_FILE)) if each else b"" for each in files
    )
    return find_account(user, passwd, group)[:2]
