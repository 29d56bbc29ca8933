"""Keeps the data of Docker and Podman on the workspace disk, since overlayfs cannot be nested."""

import posixpath
import threading
from collections.abc import Iterator
from contextlib import suppress

from smolpack.errors import Error
from smolpack.guest.accounts import Account, accounts_among
from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import CONTAINERS, ENGINES, SIGNS_OF_ENGINES, read_files
from smolpack.guest.protocol import ENOENT, ENOTDIR, Ask, Request
from smolpack.guest.steps import (
    Step,
    adopt,
    look_for,
    make_folder,
    make_folders,
    perform,
    share_mounts,
)
from smolpack.limits import MAX_ACCOUNT_FILE, MAX_ROOTLESS_USERS
from smolpack.support import report

_ROOT = Account(0, 0, (), "/var/lib")
# Some distributions ship files in /var/lib/containers, and only the folder inside it is then used.
_ROOT_FOLDERS = ("docker", "containerd", "containers", "containers/storage")
_ROOTLESS_FOLDERS = (".local/share/containers", ".local/share/docker")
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
        files = read_files(self._channel, ["/etc/passwd", "/etc/subuid"], MAX_ACCOUNT_FILE)
        steps = [share_mounts(), make_folder(CONTAINERS, 0o700), *make_folders(_ROOT.home)]
        for owner, folder in _folders(*files):
            steps += _mount_steps(owner, folder)
        perform(self._channel, [step.optional() for step in steps])

    def _exist(self, *paths: str) -> list[bool]:
        replies = self._channel.call(list(map(look_for, paths)))
        return [-reply.status not in (ENOENT, ENOTDIR) for reply in replies]


def _mount_steps(owner: Account, folder: str) -> list[Step]:
    source, ids = f"{CONTAINERS}{owner.home}/{folder}", (owner.uid, owner.gid)
    request = Request(Ask.MOUNT_STORAGE, ids, (source, owner.home, *folder.split("/")))
    return [*make_folders(source), adopt(source, *ids), Step(f"mount {folder}", request)]


def _folders(passwd: bytes, subuid: bytes) -> Iterator[tuple[Account, str]]:
    """Yield each owner, with a folder in its home. A rootless engine needs subordinate uids."""
    yield from ((_ROOT, folder) for folder in _ROOT_FOLDERS)
    names = {line.partition(":")[0] for line in subuid.decode(errors="replace").split("\n")}
    users = [each for each in accounts_among(names, passwd) if len(each.home) <= _LONGEST_HOME]
    for user in users[:MAX_ROOTLESS_USERS]:
        home = posixpath.normpath("/" + user.home.lstrip("/"))
        if user.uid and home != "/":
            yield from ((user._replace(home=home), folder) for folder in _ROOTLESS_FOLDERS)
