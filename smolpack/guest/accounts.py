"""Look up a user in the guest's account files, and add one that they lack."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from smolpack.errors import NotFoundError
from smolpack.guest.channel import Channel
from smolpack.guest.lifecycle import BARE_ROOT, read_files
from smolpack.guest.steps import Step, adopt, make_folder, perform, write
from smolpack.limits import MAX_ACCOUNT_FILE, MAX_OWNER, MAX_REQUEST

_MAX_GROUPS = 65536  # Linux's NGROUPS_MAX
_LONGEST_EDITED = MAX_REQUEST // 2  # a file is written in one request


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    is_listed: bool = True  # in /etc/passwd
    name: str = ""
    shell: str = "/bin/sh"


def find_account(user: str, passwd: bytes, group: bytes) -> Account:
    """Resolve `user[:group]`. A numeric id needs no entry, so an image may lack both files."""
    name, _, group_name = user.partition(":")
    users = [row for row in _rows(passwd, 6) if _number(row[3]) is not None]
    entry = _find(users, name)
    uid = _number(entry[2]) if entry else 0 if name == "root" else _number(name)
    if uid is None:
        raise NotFoundError(
            f"the machine has no user {name!r}", "Choose another user, or pass a numeric uid."
        )
    home = entry[5] if entry and entry[5] else "/root" if uid == 0 else "/"
    login = (entry[0], "".join(entry[6:7]) or "/bin/sh") if entry else ("" if uid else "root",)

    groups = _rows(group, 4)
    if group_name:
        found = _find(groups, group_name)
        gid = _number(found[2]) if found else 0 if group_name == "root" else _number(group_name)
        if gid is None:
            raise NotFoundError(f"the machine has no group {group_name!r}")
        return Account(uid, gid, (gid,), home, bool(entry), *login)
    gid = int(entry[3]) if entry else 0
    others = [int(row[2]) for row in groups if entry and entry[0] in row[3].split(",")]
    return Account(
        uid, gid, tuple(dict.fromkeys([gid, *others]))[:_MAX_GROUPS], home, bool(entry), *login
    )


def accounts_among(names: Collection[str], passwd: bytes) -> Iterator[Account]:
    """Yield the accounts that have one of the names or uids, without their other groups."""
    for name, _, uid, gid, _, home, *_ in _rows(passwd, 6):
        if (name in names or uid in names) and _number(gid) is not None:
            yield Account(int(uid), int(gid), (), home)


def names_by_number(data: bytes) -> dict[int, str]:
    """Return the names in /etc/passwd or /etc/group. The first for each number wins."""
    return {int(row[2]): row[0] for row in reversed(_rows(data, 3))}


def add_account(channel: Channel, account: Account) -> None:
    """Give a uid a name and a home on the machine's own disk, as ssh, git and npm expect.

    If the files cannot be written, the command runs without them.
    """
    paths = [f"{BARE_ROOT}/etc/{name}" for name in ("passwd", "group")]
    passwd, group = read_files(channel, paths, MAX_ACCOUNT_FILE)
    name, home = f"user{account.uid}", f"/home/user{account.uid}"
    if _find(_rows(passwd, 6), str(account.uid)) or len(passwd + group) > _LONGEST_EDITED:
        return
    steps = [make_folder(f"{BARE_ROOT}/etc"), make_folder("/home"), make_folder(home, 0o750)]
    steps.append(adopt(home, account.uid, account.gid))
    if account.gid and not _find(_rows(group, 4), str(account.gid)):
        steps.append(_appending(paths[1], group, f"group{account.gid}:x:{account.gid}:"))
    steps.append(
        _appending(paths[0], passwd, f"{name}:x:{account.uid}:{account.gid}::{home}:/bin/sh")
    )
    perform(channel, [step.optional() for step in steps])


def _appending(path: str, old: bytes, line: str) -> Step:
    """Write over the old text instead of emptying the file, so that a crash cannot lose it."""
    text = old + (b"" if old[-1:] in b"\n" else b"\n") + line.encode() + b"\n"
    return write(path, text, 0 if old else 0o644)


def _number(text: str) -> int | None:
    is_number = text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= MAX_OWNER
    return int(text) if is_number else None


def _rows(data: bytes, width: int) -> list[list[str]]:
    lines = data.decode(errors="surrogateescape").split("\n")
    rows = (line.strip().split(":") for line in lines if "\0" not in line)
    return [row for row in rows if len(row) >= width and _number(row[2]) is not None]


def _find(rows: list[list[str]], key: str) -> list[str] | None:
    number = _number(key)
    return next(
        (row for row in rows if (row[0] == key if number is None else int(row[2]) == number)), None
    )
