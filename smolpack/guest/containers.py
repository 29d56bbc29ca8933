"""Keeps the data of Docker and Podman on the workspace disk, since overlayfs cannot be nested."""

import posixpath
import threading
from collections.abc import Iterator
from contextlib import suppress

from smolpack.errors import Error
from smolpack.guest.accounts import Account, accounts_among
from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import CONTAINERS, ENGINES, SIGNS_OF_ENGINES, read_files
from smolpack.guest.protocol import ENOENT, ENOTDIR
from smolpack.guest.steps import (
    BIND,
    Step,
    adopt,
    look_for,
    make_folder,
    make_folders,
    mount,
    perform,
    share_mounts,
)
from smolpack.limits import MAX_ACCOUNT_FILE, MAX_ROOTLESS_USERS
from smolpack.support import report

_ROOT = Account(0, 0, (), "/")
# Each folder, with an entry that its engine always creates there.
_ROOT_FOLDERS = {
    "/var/lib/docker": "volumes",
    "/var/lib/containerd": "tmpmounts",
    "/var/lib/containers": "storage",
}
_ROOTLESS_FOLDERS = {".local/share/containers": "storage", ".local/share/docker": "volumes"}
_LONGEST_HOME = 255
_ENGINE_NAMES = [name.encode() + b"\0" for name in ENGINES]


class ContainerStorage:
    """Mounts the engines' folders once an engine is installed, and leaves other machines alone."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._has_engine = False
        self._mounting = threading.Lock()
        self._is_due = False
        channel.on_new_files = self._notice
        self._mount_all()
        # The first release's kit has modules, but no index. Others may have everything built in.
        if self._has_engine and self._exist("modules/overlay.ko", "modules/index") == [True, False]:
            report.note(
                "this bundle's kit is too old for containers' networks; build the bundle again, "
                "and switch to it with `smolpack update --bundle`"
            )

    def settle(self) -> None:
        """Finish the mounts for a command that has installed an engine or added a user."""
        with self._mounting, suppress(Error):
            if self._is_due:
                self._is_due = False
                self._mount_all()

    def _notice(self, events: bytes) -> None:
        if not self._is_due and (self._has_engine or any(name in events for name in _ENGINE_NAMES)):
            self._is_due = True
            threading.Thread(target=self.settle, daemon=True).start()

    def _mount_all(self) -> None:
        self._has_engine = any(self._exist(*SIGNS_OF_ENGINES))
        if not self._has_engine:
            return
        paths = ["/proc/1/mountinfo", "/etc/passwd", "/etc/subuid"]
        table, passwd, subuid = read_files(self._channel, paths, MAX_ACCOUNT_FILE)
        mounted = _mount_points(table)
        steps = [share_mounts()]
        for owner, folder, entry in _folders(passwd, subuid):
            path = posixpath.join(owner.home, folder)
            if any(f"{path}/".startswith(f"{each}/") for each in mounted):
                continue
            has_home, is_kept, has_data = self._exist(
                owner.home, CONTAINERS + path, f"{path}/{entry}"
            )
            # Data that an engine has already put on the root disk stays in use.
            if has_home and (is_kept or not has_data):
                steps += _mount_steps(owner, path)
        perform(self._channel, [step.optional() for step in steps])

    def _exist(self, *paths: str) -> list[bool]:
        replies = self._channel.call(list(map(look_for, paths)))
        return [-reply.status not in (ENOENT, ENOTDIR) for reply in replies]


def _mount_steps(owner: Account, path: str) -> Iterator[Step]:
    yield make_folder(CONTAINERS, 0o700)
    yield from make_folders(CONTAINERS + path)
    yield adopt(CONTAINERS + path, owner.uid, owner.gid)
    for step in make_folders(path):
        yield step
        if (folder := step.request.strings[0]).startswith(f"{owner.home}/"):
            yield adopt(folder, owner.uid, owner.gid)
    yield mount(CONTAINERS + path, path, "", BIND)


def _folders(passwd: bytes, subuid: bytes) -> Iterator[tuple[Account, str, str]]:
    """Yield the owner, the folder and its usual entry. A rootless engine needs subordinate uids."""
    for folder, entry in _ROOT_FOLDERS.items():
        yield _ROOT, folder, entry
    names = {line.partition(":")[0] for line in subuid.decode(errors="replace").split("\n")}
    users = [each for each in accounts_among(names, passwd) if len(each.home) <= _LONGEST_HOME]
    for user in users[:MAX_ROOTLESS_USERS]:
        home = posixpath.normpath("/" + user.home.lstrip("/"))
        for folder, entry in _ROOTLESS_FOLDERS.items() if user.uid and home != "/" else ():
            yield user._replace(home=home), folder, entry


def _mount_points(table: bytes) -> set[str]:
    """Return the mount points other than the root, under which overlayfs is no obstacle."""
    rows = (line.split(b" ") for line in table.split(b"\n"))
    points = (row[4].replace(b"\\040", b" ") for row in rows if len(row) > 4)
    return {each.decode(errors="surrogateescape") for each in points} - {"/"}
