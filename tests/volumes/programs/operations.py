"""The file operations of the differential test. This runs in the guest.

Each annotation names the method of `differential.Choices` that draws that argument. An operation
returns only what must be the same on every filesystem.
"""

# ruff: noqa: F821

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import random
import socket
import stat
import struct
import zlib

OPERATIONS = []
LATEST_SET_TIME = 1_500_000_000 * 10**9  # a later time came from a clock
MIB = 1 << 20
PUNCH_HOLE = 2
libc = ctypes.CDLL(None, use_errno=True)


def operation(weight=1):
    def register(function):
        OPERATIONS.extend([function] * weight)
        return function

    return register


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def content(size):
    return random.Random(size).randbytes(size)


def summary(data):
    return len(data), zlib.crc32(data)


def describe(status):
    is_folder = stat.S_ISDIR(status.st_mode)
    # The guest's kernel does not tell a volume about writes to a FIFO.
    is_exact = status.st_mtime_ns <= LATEST_SET_TIME and not stat.S_ISFIFO(status.st_mode)
    return {
        "mode": stat.filemode(status.st_mode),
        "owner": [status.st_uid, status.st_gid],
        # Filesystems count a folder's links and size in their own ways.
        "links": bool(status.st_nlink) if is_folder else status.st_nlink,
        "size": None if is_folder else status.st_size,
        "mtime": status.st_mtime_ns if is_exact else "recent",
    }


def change_owner(target, uid, gid, **options):
    # A volume cannot refuse this case, because it looks the same as clearing setuid for a write.
    if (uid, gid) != (-1, -1) or os.geteuid() in (0, os.stat(target, **options).st_uid):
        os.chown(target, uid, gid, **options)
    return describe(os.stat(target, **options))


def walk(folder=b""):
    for entry in sorted(os.scandir(folder or b"."), key=lambda each: each.name):
        yield (path := os.path.join(folder, entry.name))
        if entry.is_dir(follow_symlinks=False):
            yield from walk(path)


def take_lock(fd, kind, mode, start, length):
    if kind == "flock":
        operation = getattr(fcntl, {"R": "LOCK_SH", "W": "LOCK_EX", "U": "LOCK_UN"}[mode[2]])
        return fcntl.flock(fd, operation | fcntl.LOCK_NB)
    request = struct.pack("hhqqi4x", getattr(fcntl, mode), 0, start, length, 0)
    answer = fcntl.fcntl(fd, getattr(fcntl, kind), request)
    # Of several conflicting locks, any may be reported.
    return struct.unpack_from("h", answer)[0] == fcntl.F_UNLCK if "GETLK" in kind else None


class Side:
    """One of the two folders. It is the working folder while an operation runs."""

    def __init__(self, root):
        os.mkdir(root)
        os.chmod(root, 0o777)
        self.root, self.handles = os.open(root, os.O_RDONLY), {}

    def fd(self, slot):
        if slot not in self.handles:
            raise OSError(errno.EBADF, "")
        return self.handles[slot]

    def keep(self, slot, fd):
        if slot in self.handles:
            self.close(slot)
        self.handles[slot] = fd
        return describe(os.fstat(fd))

    def tree(self):
        os.fchdir(self.root)
        listing, first_names = {}, {}
        for path in [b".", *walk()]:
            status = os.lstat(path)
            facts = listing[name := os.fsdecode(path)] = describe(status)
            facts["same as"] = first_names.setdefault(status.st_ino, name)
            if stat.S_ISLNK(status.st_mode):
                facts["content"] = zlib.crc32(os.readlink(path))
                continue
            facts["xattrs"] = {key: os.getxattr(path, key).hex() for key in os.listxattr(path)}
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    facts["content"] = zlib.crc32(file.read())
        return listing

    @operation(4)
    def create(self, slot: slot, path: new_path, mode: mode, size: size):
        self.keep(slot, os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, mode))
        return self.write(slot, size)

    @operation(4)
    def open(self, slot: slot, path: path, flags: open_flags, mode: mode):
        bits = sum(getattr(os, f"O_{each}") for each in flags.split("|"))
        return self.keep(slot, os.open(path, bits | os.O_NONBLOCK, mode))  # it may be a FIFO

    @operation()
    def open_folder(self, slot: slot, path: folder):
        return self.keep(slot, os.open(path, os.O_RDONLY | os.O_DIRECTORY))

    @operation()
    def open_unnamed(self, slot: slot, path: folder, mode: mode):
        return self.keep(slot, os.open(path, os.O_RDWR | os.O_TMPFILE, mode))

    @operation()
    def reopen(self, slot: slot, old: handle):
        return self.keep(slot, os.open(f"/proc/self/fd/{self.fd(old)}", os.O_RDWR | os.O_NONBLOCK))

    @operation()
    def create_in(self, slot: slot, folder: folder_handle, name: name):
        flags = os.O_RDWR | os.O_CREAT | os.O_NONBLOCK
        return self.keep(slot, os.open(name, flags, 0o644, dir_fd=self.fd(folder)))

    @operation()
    def close(self, slot: handle):
        os.close(self.fd(slot))
        del self.handles[slot]

    @operation(3)
    def write(self, slot: handle, size: size):
        return os.write(self.fd(slot), content(size))

    @operation(2)
    def pwrite(self, slot: handle, size: size, offset: size):
        return os.pwrite(self.fd(slot), content(size), offset)

    @operation(2)
    def read(self, slot: handle, size: size):
        return summary(os.read(self.fd(slot), size))

    @operation(2)
    def pread(self, slot: handle, size: size, offset: size):
        return summary(os.pread(self.fd(slot), size, offset))

    @operation()
    def seek(self, slot: file_handle, offset: size, whence: whence):
        if stat.S_ISDIR(os.fstat(self.fd(slot)).st_mode):
            return None  # a position in a folder means nothing to a program
        return os.lseek(self.fd(slot), offset, whence)

    @operation()
    def set_append(self, slot: handle, append: flag):
        fcntl.fcntl(self.fd(slot), fcntl.F_SETFL, os.O_NONBLOCK | (os.O_APPEND if append else 0))

    @operation()
    def copy_range(self, source: file_handle, target: file_handle, size: size, offset: size):
        return os.copy_file_range(self.fd(source), self.fd(target), size, 0, offset)

    @operation()
    def fsync(self, slot: handle):
        os.fsync(self.fd(slot))

    @operation(2)
    def truncate(self, target: target, size: size):
        os.truncate(self._resolved(target), size)

    @operation()
    def fallocate(self, slot: file_handle, mode: fallocate_mode, offset: size, size: size):
        fd = self.fd(slot)
        if mode & PUNCH_HOLE and (end := os.fstat(fd).st_size) <= offset:
            # Beyond the end, ext4 returns early and keeps setuid bits, unlike other filesystems.
            if not end:
                return None
            offset %= end
        checked(libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(size)))
        os.utime(fd)  # filesystems differ on whether fallocate changes the time
        return os.fstat(fd).st_size

    @operation()
    def find_holes(self, slot: slot, path: new_path, offset: size):
        """Only holes that are larger than any block are the same everywhere."""
        self.keep(slot, fd := os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644))
        os.pwrite(fd, content(65536), MIB // 2)
        os.ftruncate(fd, MIB)
        data = os.lseek(fd, offset, os.SEEK_DATA)
        return data, os.lseek(fd, data, os.SEEK_HOLE)

    @operation(2)
    def map(self, slot: file_handle, offset: size, size: size, private: flag, sync: flag):
        if not stat.S_ISREG((status := os.fstat(self.fd(slot))).st_mode) or not status.st_size:
            return None
        flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        with mmap.mmap(self.fd(slot), 0, flags) as pages:
            start = offset % len(pages)
            data = content(size)[: len(pages) - start]
            pages[start : start + len(data)] = data
            if sync:
                pages.flush()
            return summary(pages[:]), summary(os.pread(self.fd(slot), len(pages), 0))

    @operation(3)
    def mkdir(self, path: new_path, mode: mode):
        os.mkdir(path, mode | 0o100)
        return describe(os.lstat(path))

    @operation()
    def rmdir(self, path: folder):
        os.rmdir(path)

    @operation(2)
    def unlink(self, path: path):
        os.unlink(path)

    @operation(4)
    def rename(self, old: path, new: any_path, flags: rename_flags):
        checked(libc.renameat2(self.root, old, self.root, new, flags))

    @operation(2)
    def link(self, old: path, new: new_path):
        os.link(old, new, src_dir_fd=self.root, follow_symlinks=False)
        return describe(os.lstat(old))

    @operation()
    def link_handle(self, slot: file_handle, new: new_path):
        os.link(f"/proc/self/fd/{self.fd(slot)}", new, dst_dir_fd=self.root, follow_symlinks=True)
        return describe(os.fstat(self.fd(slot)))

    @operation()
    def symlink(self, target: link_target, path: new_path):
        os.symlink(target, path)
        return os.readlink(path), describe(os.lstat(path))

    @operation()
    def mkfifo(self, path: new_path, mode: mode):
        os.mkfifo(path, mode)
        return describe(os.lstat(path))

    @operation()
    def bind(self, path: new_path):
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind(path)
            server.listen()
            client.connect(path)
        return describe(os.lstat(path))

    @operation(3)
    def chmod(self, target: target, mode: mode):
        os.chmod(self._resolved(target), mode)
        return self.stat(target)

    @operation(2)
    def chown(self, target: target, uid: owner, gid: owner):
        return change_owner(self._resolved(target), uid, gid)

    @operation()
    def lchown(self, path: path, uid: owner, gid: owner):
        return change_owner(path, uid, gid, follow_symlinks=False)

    @operation(2)
    def utime(self, target: target, atime: time, mtime: time):
        options = {} if isinstance(target, int) else {"follow_symlinks": False}
        os.utime(self._resolved(target), ns=(atime, mtime), **options)
        status = os.stat(self._resolved(target), **options)
        return status.st_atime_ns, status.st_mtime_ns

    @operation()
    def touch(self, target: target):
        os.utime(self._resolved(target))

    @operation(4)
    def stat(self, target: target):
        return describe(os.stat(self._resolved(target)))

    @operation()
    def access(self, path: path):
        return [os.access(path, each, effective_ids=True) for each in (os.R_OK, os.W_OK, os.X_OK)]

    @operation(2)
    def setxattr(self, target: target, key: xattr, size: xattr_size, flags: xattr_flags):
        os.setxattr(self._resolved(target), key, content(size), flags)

    @operation()
    def getxattr(self, target: target, key: xattr):
        return sorted(os.listxattr(self._resolved(target))), os.getxattr(
            self._resolved(target), key
        )

    @operation()
    def removexattr(self, target: target, key: xattr):
        os.removexattr(self._resolved(target), key)

    @operation(2)
    def scan(self, target: folder_target):
        with os.scandir(self._resolved(target)) as entries:
            kinds = (os.DirEntry.is_dir, os.DirEntry.is_file)
            return sorted(
                (os.fsencode(each.name), *(kind(each, follow_symlinks=False) for kind in kinds))
                for each in entries
            )

    @operation()
    def delete_while_listing(self, path: new_path):
        os.mkdir(path, 0o700)
        for number in range(20):  # their names fill more than a page
            os.mknod(os.path.join(path, b"%0250d" % number))
        fd, buffer, seen = os.open(path, os.O_RDONLY), ctypes.create_string_buffer(1024), []
        try:
            while size := checked(libc.getdents64(fd, buffer, ctypes.c_size_t(1024))):
                data = buffer[:size]
                while data:
                    (length,) = struct.unpack_from("H", data, 16)
                    name, data = data[19:length].split(b"\0")[0], data[length:]
                    if name not in (b".", b".."):
                        os.unlink(name, dir_fd=fd)
                        seen.append(int(name))
        finally:
            os.close(fd)
        return sorted(seen)

    @operation(4)
    def lock(self, slot: handle, kind: lock_kind, mode: lock_mode, start: span, length: span):
        return take_lock(self.fd(slot), kind, mode, start, length)

    @operation(2)
    def lock_in_child(self, slot: handle, kind: lock_kind, mode: lock_mode, start: span):
        fd = self.fd(slot)
        if not (child := os.fork()):
            try:
                own = os.open(f"/proc/self/fd/{fd}", os.O_RDWR | os.O_NONBLOCK)
                os._exit(255 if take_lock(own, kind, mode, start, 10) else 0)
            except OSError as error:
                os._exit(error.errno)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _resolved(self, target):
        return self.fd(target) if isinstance(target, int) else target
