"""Runs random file operations in two folders, and prints a JSON report. This runs in the guest.

The arguments are the folder under test, the reference folder, and the options of `main` as JSON.
"""

import errno
import json
import os
import random
import re
import sys
import time
from collections import Counter
from functools import partial

from operations import LATEST_SET_TIME, OPERATIONS, Side, walk

NAMES = [b"a", b"b", b"c", b"d", b"e", b"f", b".g h\n", b"\xff\xfe", "é".encode()]
LONG_NAMES = [b"n" * 255, b"n" * 256]
ODD_MODES = [0, 0o111, 0o200, 0o400, 0o444, 0o555, 0o070, 0o1777, 0o2775, 0o2666, 0o4755, 0o6777]
VALUES = {
    "slot": range(5),
    "flag": [False, True],
    "name": NAMES * 3 + LONG_NAMES,
    "mode": [0o644, 0o755, 0o666, 0o777, 0o600] * 4 + ODD_MODES,
    "size": [0, 1, 7, 100, 4095, 4096, 4097, 10_000, 70_000, 200_000],
    "whence": [os.SEEK_SET, os.SEEK_CUR, os.SEEK_END],
    "owner": [-1, -1, 0, 1000, 1001, 70_000],
    "rename_flags": [0, 0, 1, 2],  # 1 is NOREPLACE, and 2 is EXCHANGE
    "fallocate_mode": [0, 1, 3],  # 1 is KEEP_SIZE, and 2 is PUNCH_HOLE
    "link_target": [*NAMES, b"a/b", b"/missing/file", b"x/" * 400],  # none leads to the outside
    "xattr": ["user.a", "user.a", "user.b", "user.é", "trusted.a", "unknown.a"],
    "xattr_size": [0, 1, 200],
    "xattr_flags": [0, 0, os.XATTR_CREATE, os.XATTR_REPLACE],
    "lock_kind": ["flock", "flock", "F_SETLK", "F_OFD_SETLK", "F_GETLK", "F_OFD_GETLK"],
    "lock_mode": ["F_RDLCK", "F_WRLCK", "F_WRLCK", "F_UNLCK"],
    "span": [0, 0, 5, 20],
}
SECONDS_TO_SHRINK = 30


class Choices:
    """Draws arguments. It looks at the reference folder, so that most operations succeed."""

    def __init__(self, source, reference):
        self._source, self._pick, self._reference = source, source.choice, reference

    def __getattr__(self, name):
        return partial(self._pick, VALUES[name])

    def step(self, users):
        function = self._pick(OPERATIONS)
        os.fchdir(self._reference.root)
        try:
            arguments = [getattr(self, kind)() for kind in function.__annotations__.values()]
        except IndexError:  # no handle of that kind is open
            return self.step(users)
        # Listing a folder to draw a path would release such a lock, in the reference alone.
        is_posix_lock = function.__name__ == "lock" and "F_SETLK" in arguments
        if is_posix_lock and os.path.isdir(self._reference.handles[arguments[0]]):
            return self.step(users)
        return self._pick(users), self._pick([0o022, 0o022, 0, 0o077]), function.__name__, arguments

    def path(self):
        return self._pick([*walk(), self.name()])

    def folder(self):
        return self._pick([b".", *filter(os.path.isdir, walk())])

    def new_path(self):
        return os.path.normpath(os.path.join(self.folder(), self.name()))

    def any_path(self):
        return self._pick([self.path, self.new_path])()

    def handle(self, fits=bool):
        handles = sorted(self._reference.handles.items())
        return self._pick([slot for slot, fd in handles if fits(fd)])

    def file_handle(self):
        return self.handle(os.path.isfile)

    def folder_handle(self):
        return self.handle(os.path.isdir)

    def target(self):
        return self._pick([self.path, self.handle])()

    def folder_target(self):
        return self._pick([self.folder, self.folder_handle])()

    def time(self):
        return self._source.randrange(-(10**17), LATEST_SET_TIME)

    def open_flags(self):
        extras = ["CREAT", "EXCL", "TRUNC", "APPEND", "APPEND", "NOFOLLOW", "SYNC"]
        chosen = {each for each in extras if self._source.random() < 0.2}
        return "|".join([self._pick(["RDONLY", "WRONLY", "RDWR", "RDWR"]), *sorted(chosen)])


def perform(side, step):
    user, umask, name, arguments = step
    os.fchdir(side.root)
    os.umask(umask)
    os.setegid(user)
    os.seteuid(user)
    try:
        return "returned", getattr(side, name)(*arguments)
    except OSError as error:
        return "failed", errno.errorcode.get(error.errno, str(error))
    finally:
        os.seteuid(0)
        os.setegid(0)


class Trial:
    """One sequence of steps, in a new folder on each side."""

    def __init__(self, roots):
        self.name = os.urandom(6).hex()
        self.tested, self.reference = (Side(f"{root}/{self.name}") for root in roots)
        self.steps, self.outcomes, self.tree = [], Counter(), None

    def run(self, steps):
        """Return the first difference, as the operation's name and a description."""
        try:
            for step in steps:
                self.steps.append(step)
                got, expected = perform(self.tested, step), perform(self.reference, step)
                self.outcomes[expected[0]] += 1
                if got != expected:
                    return step[2], f"got      {got}\nexpected {expected}"
        finally:
            for fd in (*self.tested.handles.values(), *self.reference.handles.values()):
                os.close(fd)
        return self._compare_trees()

    def close(self):
        os.close(self.tested.root)
        os.close(self.reference.root)

    def _compare_trees(self):
        try:
            self.tree, expected = self.tested.tree(), self.reference.tree()
        except OSError as error:
            return "tree", f"the final tree cannot be read: {error}"
        for path in sorted({*self.tree, *expected}):
            if (got := self.tree.get(path)) != expected.get(path):
                return "tree", f"finally, {path!a} is\n{got}\nand not\n{expected.get(path)}"
        return None


def shrink(roots, steps, difference):
    """Drop the steps that the difference does not need."""
    deadline = time.monotonic() + SECONDS_TO_SHRINK

    def try_only(fewer):
        nonlocal steps, difference
        if len(fewer) < len(steps) and time.monotonic() < deadline:
            trial = Trial(roots)
            found = trial.run(fewer)
            trial.close()
            if found and found[0] == difference[0]:
                steps, difference = trial.steps, found

    # Dropping every step of one kind is the quickest way to a short sequence.
    for name, _ in Counter(step[2] for step in steps).most_common():
        try_only([step for step in steps if step[2] != name])
    for position in reversed(range(len(steps))):
        try_only(steps[:position] + steps[position + 1 :])
    return steps, difference


def explain(steps, difference):
    lines = [
        f"uid {user}, umask {umask:03o}: {name}({', '.join(map(_shown, _named(name, arguments)))})"
        for user, umask, name, arguments in steps
    ]
    return re.sub("n{255,}", lambda run: f"n*{len(run[0])}", "\n".join([*lines, difference[1]]))


def _named(name, arguments):
    return zip(getattr(Side, name).__annotations__.items(), arguments, strict=True)


def _shown(argument):
    (name, kind), value = argument
    return f"{name}={oct(value) if kind == 'mode' else ascii(value)}"


def main(roots, seed, users, sequences, length, most_failures):
    os.setgroups([])  # or every user would be in root's group
    failures, trees, outcomes = {}, {}, Counter()
    for number in range(sequences):
        trial = Trial(roots)
        choices = Choices(random.Random(f"{seed} {users} {number}"), trial.reference)
        difference = trial.run(choices.step(users) for _ in range(length))
        trial.close()
        outcomes += trial.outcomes
        if not difference:
            trees[trial.name] = trial.tree
        elif difference[0] not in failures:
            failures[difference[0]] = explain(*shrink(roots, trial.steps, difference))
            if len(failures) == most_failures:
                break
    json.dump({"failures": [*failures.values()], "trees": trees, "outcomes": outcomes}, sys.stdout)


main(sys.argv[1:3], **json.loads(sys.argv[3]))
