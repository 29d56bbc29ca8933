"""Starts /run and /tmp with the image's files. guest/init/seeds.c is the other side."""

from collections.abc import Iterator

from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import BARE_ROOT
from smolpack.guest.protocol import Ask, Request, describe_errno
from smolpack.guest.steps import NODEV, NOSUID, Step, make_folder
from smolpack.limits import MIB
from smolpack.support import report

# Copies take time and RAM. Beyond these, the files stay on the disk, under an overlay in memory.
# That is not done always, because an overlay cannot hold the writable layer of a container.
_COPIED_FILES, _COPIED_BYTES = 500, 4 * MIB
_EXAMINED_FILES = 5000  # init cannot answer meanwhile
_SPARE = "machine"  # an empty folder, once the root has moved off it
_NOT_KEPT = ("lock", "user", "smolpack")  # a folder can be a lock, and logins own the second
_E2BIG = 7


def steps() -> Iterator[Step]:
    """Yield the steps that cover each folder with a copy in memory."""
    for path, mode in (("/tmp", 0o1777), ("/run", 0o755)):
        yield make_folder(path)
        yield _mount_seeded(path, mode)


def _mount_seeded(path: str, mode: int) -> Step:
    overlay = f"lowerdir={path},upperdir={_SPARE}/upper,workdir={_SPARE}/work,redirect_dir=on"
    drops_pid_files = path == "/run"
    numbers = (NOSUID | NODEV, mode, _COPIED_FILES, _COPIED_BYTES, drops_pid_files)
    strings = (path, f"mode={mode:04o}", _SPARE, overlay)
    return Step(f"mount {path} (tmpfs)", Request(Ask.MOUNT_SEEDED, numbers, strings))


def keep_run_folders(channel: Channel) -> None:
    """Put the folders of /run on the disk, so that later starts have those that a package made.

    Files are left out, since they may be secrets, or describe a process that will be gone.
    """
    strings = ("/run", f"{BARE_ROOT}/run", *_NOT_KEPT)
    (reply,) = channel.call([Request(Ask.COPY_FOLDERS, (_EXAMINED_FILES,), strings)])
    if errno := -reply.status:
        reason = "it has too many files" if errno == _E2BIG else describe_errno(errno)
        report.note(f"some folders in /run will be missing at the next start: {reason}")
