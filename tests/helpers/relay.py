"""Plays the guest's kernel and relay to a volume server in this process, with no VM."""

import errno
import os
import stat
import struct
from contextlib import suppress
from pathlib import Path

from smolpack.volumes import protocol
from smolpack.volumes.nodes import Export
from smolpack.volumes.protocol import FromGuest, Op, Task
from smolpack.volumes.server import Server
from smolpack.volumes.watch import Inotify

ESTALE = 116  # Linux's
READ_WRITE = 2


def frame(opcode, node, body=b"", *, unique=2, uid=0, kind=FromGuest.REQUEST, slot=0):
    request = struct.pack("<IIQQIII4x", 40 + len(body), opcode, unique, node, uid, uid, 1) + body
    return struct.pack("<IHH", len(request), kind, slot) + request


def done(lane):
    return struct.pack("<IHH", 0, FromGuest.DONE, lane)


def export(path, **options):
    path = Path(path)
    folder, file = (path, None) if path.is_dir() else (path.parent, os.fsencode(path.name))
    return Export(str(path), os.open(folder, os.O_RDONLY), file, **options)


def pieces(data):
    start = 0
    while start < len(data):
        size, kind, number = struct.unpack_from("<IHH", data, start)
        start += 8 + size
        yield kind, number, data[start - size : start]


class Relay:
    def __init__(self, *exports, inotify=True):
        self.exports, self.replies, self.tasks = exports, {}, []
        self._written, self._unique = bytearray(), 0
        self._inotify = Inotify() if inotify and hasattr(os, "O_PATH") else None
        window = memoryview(bytearray(2 * protocol.SLOT_SIZE))
        self.server = Server(list(exports), self._written.extend, window, self._inotify)
        # A test may end in the middle of a message, when the guest could no longer close them.
        self._kept, tree = set(), self.server.tree
        keep, release = tree.keep, tree.release
        tree.keep = lambda descriptor: self._kept.add(descriptor) or keep(descriptor)
        tree.release = lambda descriptor: self._kept.remove(descriptor) or release(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        watcher = self._inotify and self._inotify.descriptor
        for descriptor in filter(
            None, [watcher, *self._kept, *(each.folder for each in self.exports)]
        ):
            os.close(descriptor)

    def settle(self):
        """Takes what the server has written, and says that each batch of tasks is done."""
        self.server.changes.catch_up()
        while True:
            self.server.flush()
            written, lanes = bytes(self._written), []
            self._written.clear()
            for kind, lane, data in pieces(written):
                lanes += [lane] * kind
                for task, _, message in pieces(data) if kind else [(Task.NOTIFY, 0, data)]:
                    self._take(task, message)
            if not lanes:
                return
            self.server.feed(b"".join(map(done, lanes)))

    def _take(self, task, message):
        if task == Task.NOTIFY and message:
            _, status, unique = struct.unpack_from("<IiQ", message)
            if unique:
                self.replies[unique] = -status, message[16:]
                return
        self.tasks.append((Task(task), message))

    def events(self):
        """Returns the changes that the server has had replayed since the last call."""
        self.settle()
        tasks, self.tasks = self.tasks, []
        return [
            (task.name, b"/".join(data.split(b"\0")[:2]).decode())
            for task, data in tasks
            if Task.CREATE <= task <= Task.RENAME
        ]

    def send(self, opcode, node, body=b"", **options):
        """Returns the request's number, by which `replies` has its answer if there is one."""
        self._unique += 2
        self.server.changes.catch_up()
        self.server.feed(frame(opcode, node, body, unique=self._unique, **options))
        self.settle()
        return self._unique

    def call(self, opcode, node, body=b"", **options):
        number, data = self.replies.pop(self.send(opcode, node, body, **options))
        if number:
            raise OSError(number, errno.errorcode.get(number))
        return data

    def error(self, opcode, node, body=b"", **options):
        return self.replies.pop(self.send(opcode, node, body, **options))[0]

    def find(self, path):
        """Returns the node of a path that starts with a volume's number, or 0."""
        node = protocol.ROOT
        for name in os.fsencode(path).split(b"/"):
            node = struct.unpack_from("<Q", self.call(Op.LOOKUP, node, name + b"\0"))[0]
        return node

    def attributes(self, node):
        """Returns the mode, uid and gid."""
        return struct.unpack_from("<76xI4xII", self.call(Op.GETATTR, node, bytes(16)))

    def open(self, node, flags=0):
        return struct.unpack_from("<Q", self.call(Op.OPEN, node, struct.pack("<II", flags, 0)))[0]

    def read(self, handle):
        return self.call(Op.READ, 0, struct.pack("<QQI20x", handle, 0, 4096))

    def write(self, handle, data):
        return self.call(Op.WRITE, 0, write_body(handle, data))

    def read_file(self, path):
        with suppress(OSError):
            handle = self.open(self.find(path))
            data = self.read(handle)
            self.send(Op.RELEASE, 0, struct.pack("<Q16x", handle))
            return data
        return None


def write_body(handle, data):
    return struct.pack("<QQI20x", handle, 0, len(data)) + data


def create_body(name, mode=0o644):
    return struct.pack("<II8x", READ_WRITE, mode) + name + b"\0"


def setattr_body(valid, *, size=0, mode=0, owner=0):
    return struct.pack("<I12xQ44xI4xII4x", valid, size, mode, owner, owner)


def lock_body(handle, kind, *, owner=1, flock=False):
    return struct.pack("<QQQQIII4x", handle, owner, 0, (1 << 63) - 1, kind, 7, flock)


def changes(folder, file, handle, name=b"new"):
    """Returns a request of each kind that changes a volume. `folder` has `file` and `folder`."""
    ended, target = name + b"\0", struct.pack("<Q", folder)
    return [
        (Op.CREATE, folder, create_body(name + b"1", 0o6777)),
        (Op.TMPFILE, folder, create_body(b"/")),
        (Op.MKNOD, folder, struct.pack("<I12x", stat.S_IFIFO | 0o644) + name + b"2\0"),
        (Op.MKDIR, folder, struct.pack("<I4x", 0o755) + name + b"3\0"),
        (Op.SYMLINK, folder, name + b"4\0../outside\0"),
        (Op.LINK, folder, struct.pack("<Q", file) + name + b"5\0"),
        (Op.OPEN, file, struct.pack("<II", READ_WRITE, 0)),
        (Op.OPEN, file, struct.pack("<II", protocol.O_TRUNC, 0)),
        (Op.WRITE, file, write_body(handle, b"changed")),
        (Op.FALLOCATE, file, struct.pack("<QQQI4x", handle, 0, 9999, 0)),
        (Op.COPY_FILE_RANGE, file, struct.pack("<7Q", handle, 0, file, handle, 99, 1, 0)),
        (Op.SETATTR, file, setattr_body(1, mode=0o6755)),
        (Op.SETATTR, file, setattr_body(6, owner=5)),
        (Op.SETATTR, file, setattr_body(8, size=1)),
        (Op.SETATTR, file, setattr_body(48)),
        (Op.SETXATTR, file, struct.pack("<II", 1, 0) + b"security.capability\0x"),
        (Op.REMOVEXATTR, file, b"security.capability\0"),
        (Op.RENAME2, folder, target + struct.pack("<I4x", 2) + b"file\0" + name + b"1\0"),
        (Op.RENAME, folder, target + name + b"1\0" + ended),
        (Op.UNLINK, folder, b"file\0"),
        (Op.RMDIR, folder, b"folder\0"),
    ]


def fill(folder):
    Path(folder, "folder").mkdir(parents=True)
    Path(folder, "file").write_text(f"in {folder}")
    return Path(folder)


def snapshot(folder):
    """Returns all that could change in a tree, apart from the times of access."""
    found = {}
    for path in [Path(folder), *Path(folder).rglob("*")]:
        status = path.lstat()
        found[path] = (*status[:7], status.st_mtime_ns, status.st_ctime_ns)
    return found


def check_harmless(folder):
    for path in Path(folder).rglob("*"):
        mode = path.lstat().st_mode
        assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK), path
        assert not mode & (stat.S_ISUID | stat.S_ISGID), path
        if hasattr(os, "listxattr"):
            names = os.listxattr(path, follow_symlinks=False)
            assert all(each.startswith(("user.", "security.selinux")) for each in names), path
