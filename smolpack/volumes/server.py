"""The volume server: takes the relay's bytes, carries out each request, and writes the replies.

The guest has one FUSE mount, whose top folder has an entry for each volume. Its init binds each
entry to the volume's path. Every request is treated as hostile.
"""

import errno
import stat
import struct
from collections.abc import Callable, Mapping

from smolpack.volumes import protocol
from smolpack.volumes.changes import Changes
from smolpack.volumes.events import Events
from smolpack.volumes.files import Files
from smolpack.volumes.folders import Folders, renamed
from smolpack.volumes.locks import Locks
from smolpack.volumes.lookups import Lookups
from smolpack.volumes.metadata import Metadata
from smolpack.volumes.nodes import Export
from smolpack.volumes.outbox import Outbox
from smolpack.volumes.overrides import Owner
from smolpack.volumes.protocol import ROOT, Attributes, FromGuest, Op, Request, failure
from smolpack.volumes.retries import Retries
from smolpack.volumes.tree import Tree
from smolpack.volumes.watch import Inotify

# It returns the reply's body, or the size of the data in the window, or None to reply later.
Handler = Callable[[Request], bytes | int | None]


class Server:
    def __init__(
        self,
        exports: list[Export],
        write: Callable[[bytes], object],
        window: memoryview,
        inotify: Inotify | None,
    ) -> None:
        tree = self.tree = Tree(exports)
        outbox = self.outbox = Outbox(write)
        self.events = Events(tree)
        changes = self.changes = Changes(tree, outbox, self.events, inotify)
        metadata = Metadata(tree, changes)
        retries = self._retries = Retries(tree)
        files = self.files = Files(tree, outbox, changes, metadata, retries, window)
        lookups = self._lookups = Lookups(tree, outbox, changes, retries)
        folders = Folders(tree, changes, lookups, metadata, files)
        locks = self.locks = Locks(tree, outbox, changes, files)
        self._decoder = protocol.FrameDecoder()
        self._handlers: dict[int, Handler] = {
            Op.INIT: lambda request: protocol.init_body(request.fields("<12xI")[0]),
            Op.LOOKUP: lookups.look_up,
            Op.FORGET: lookups.forget,
            Op.BATCH_FORGET: lookups.forget,
            Op.READDIRPLUS: lookups.read_folder,
            Op.FSYNCDIR: folders.sync,
            Op.CREATE: folders.create,
            Op.TMPFILE: folders.create,
            Op.MKNOD: folders.make_node,
            Op.MKDIR: folders.make_folder,
            Op.SYMLINK: folders.make_symlink,
            Op.LINK: folders.link,
            Op.UNLINK: folders.delete,
            Op.RMDIR: folders.delete,
            Op.RENAME: folders.rename,
            Op.RENAME2: folders.rename,
            Op.GETATTR: metadata.get,
            Op.SETATTR: files.set_attributes,
            Op.READLINK: metadata.read_link,
            Op.STATFS: metadata.describe_disk,
            Op.GETXATTR: metadata.get_extended,
            Op.LISTXATTR: metadata.list_extended,
            Op.SETXATTR: metadata.set_extended,
            Op.REMOVEXATTR: metadata.remove_extended,
            Op.OPEN: files.open,
            Op.READ: files.read,
            Op.WRITE: files.write,
            Op.FSYNC: files.sync,
            Op.FALLOCATE: files.allocate,
            Op.LSEEK: files.seek,
            Op.COPY_FILE_RANGE: files.copy,
            Op.GETLK: locks.test,
            Op.SETLK: locks.change,
            Op.SETLKW: locks.change,
            Op.INTERRUPT: locks.interrupt,
            Op.FLUSH: locks.close_descriptor,
            Op.RELEASE: locks.close_file,
        }
        self._for_top: dict[int, Handler] = {
            Op.LOOKUP: self._look_up_volume,
            Op.GETATTR: lambda _: protocol.attributes_body(Attributes(ROOT, stat.S_IFDIR | 0o700)),
            Op.STATFS: lambda _: bytes(80),
        }
        self._for_replays: dict[int, Handler] = {
            Op.LOOKUP: self._replayed_lookup,
            Op.OPEN: lambda _: protocol.open_body(0, protocol.KEEP_CACHE | protocol.NO_FLUSH),
            Op.SETATTR: metadata.get,
            Op.MKNOD: lambda request: lookups.look_up_created(request, request.name(16)),
            Op.MKDIR: lambda request: lookups.look_up_created(request, request.name(8)),
            Op.SYMLINK: lambda request: lookups.look_up_created(request, request.name()),
            Op.UNLINK: self._replayed_removal,
            Op.RMDIR: self._replayed_removal,
            Op.RENAME: self._replayed_rename,
        }

    def feed(self, data: bytes | memoryview) -> None:
        """Handle what the relay sent. Raise GuestError if it is not the relay's protocol."""
        for kind, request in self._decoder.feed(data):
            if isinstance(request, int):
                if (lane := self.outbox.lanes[request]) is self.outbox:
                    self.events.task_done()
                lane.batch_done()
            else:
                self._handle(request, self._for_replays if kind == FromGuest.REPLAYED else {})

    def flush(self) -> None:
        self.outbox.flush(self.events.next_task)

    def set_user(self, user: Owner) -> None:
        """Choose whom the host user's files appear to belong to."""
        if user != self.tree.user:
            self.tree.user = user
            self.invalidate_owners()

    def invalidate_owners(self) -> None:
        for node in self.tree.nodes.values():
            self.outbox.notify(protocol.invalidate_node(node.id, pages=False))

    def _handle(self, request: Request, special: Mapping[int, Handler]) -> None:
        opcode = request.opcode
        handler = self._for_top.get(opcode) if request.node == ROOT else None
        handler = handler or special.get(opcode) or self._handlers.get(opcode)
        try:
            # ENOSYS also tells the guest to open folders without asking.
            if handler is None:
                raise failure(errno.ENOSYS)
            if (body := handler(request)) is None:
                return
            if isinstance(body, int):
                reply = protocol.reply(request, in_window=body)
            else:
                reply = protocol.reply(request, body)
        except OSError as error:
            reply = protocol.error_reply(request, error.errno)
            if error.errno == errno.ESTALE:
                self._retries.expect(request)
        except (struct.error, OverflowError):  # it is too short, or a number is out of range
            reply = protocol.error_reply(request, errno.EINVAL)
        if opcode not in protocol.UNANSWERED:
            self.outbox.send(reply, request.slot)

    def _look_up_volume(self, request: Request) -> bytes:
        tree = self.tree
        volume = next((each for each in tree.volumes if each.name == request.name()), None)
        if volume is None:
            raise failure(errno.ENOENT)
        with tree.inside(volume.folder) as descriptor:
            self.changes.follow(volume.folder, descriptor)
        root = volume.root
        found = tree.current(root)
        if root.stamp is None:
            root.stamp, root.override = found.stamp, found.override
        return protocol.entry_body(root.id, tree.attributes(volume, found))

    def _replayed_lookup(self, request: Request) -> bytes:
        place = self.tree.folder(request.node), request.name()
        return self.events.look_up(place) or self._lookups.look_up(request)

    def _replayed_removal(self, request: Request) -> bytes:
        self.events.check_removal((self.tree.folder(request.node), request.name()))
        return b""

    def _replayed_rename(self, request: Request) -> bytes:
        source, target, _, (old, new) = renamed(self.tree, request)
        self.events.check_rename((source, old), (target, new))
        return b""
