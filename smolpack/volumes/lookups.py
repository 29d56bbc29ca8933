"""Requests by which the guest learns of nodes and forgets them: lookups and listings."""

import errno
import stat
import struct
from bisect import bisect_right
from contextlib import suppress

import xxhash

from smolpack.limits import MAX_VOLUME_NODES
from smolpack.volumes import protocol
from smolpack.volumes.changes import Changes
from smolpack.volumes.nodes import Found, Node, Volume
from smolpack.volumes.outbox import Outbox
from smolpack.volumes.protocol import Attributes, Op, Request, Task
from smolpack.volumes.retries import Retries
from smolpack.volumes.tree import Tree, list_names

Listing = list[tuple[int, bytes]]

_HOLD_ATTEMPTS = 8
_KEPT_LISTINGS = 64  # a walk of a tree has one under way at each level
_CROWDED = MAX_VOLUME_NODES * 4 // 5
_BETWEEN_DROPS = MAX_VOLUME_NODES // 20


class Lookups:
    def __init__(self, tree: Tree, outbox: Outbox, changes: Changes, retries: Retries) -> None:
        self._tree, self._outbox, self._changes, self._retries = tree, outbox, changes, retries
        self._listings: dict[Node, Listing] = {}
        self._until_next_drop = 0

    def look_up(self, request: Request) -> bytes:
        folder, name = self._tree.folder(request.node), request.name()
        with self._tree.inside(folder) as descriptor:
            self._changes.follow(folder, descriptor)
            try:
                return self._entry(request, folder, descriptor, name)
            except FileNotFoundError:
                if name in folder.children:
                    self._changes.check((folder, name))
                return protocol.NO_ENTRY

    def look_up_created(self, request: Request, name: bytes) -> bytes:
        """Answer the relay's pretended creation. A folder is not cached, so it needs no watch."""
        folder = self._tree.folder(request.node)
        with self._tree.inside(folder) as descriptor:
            node, attributes = self.enter(folder, descriptor, name, follow=False)
        return protocol.entry_body(
            node.id, attributes, 0 if node.is_folder else protocol.CACHE_SECONDS
        )

    def forget(self, request: Request) -> None:
        counts = [(request.node, *request.fields("<Q"))]
        if request.opcode == Op.BATCH_FORGET:
            counts = list(struct.iter_unpack("<QQ", request.body[8:]))
        for number, count in counts:
            if node := self._tree.nodes.get(number):
                node.lookups = max(node.lookups - count, 0)
                self._tree.drop_if_unused(node)

    def read_folder(self, request: Request) -> bytes:
        """List a folder in the order of its names' hashes, which are also the offsets.

        So an offset stays valid when other names come and go, and no handle is needed.
        """
        tree, folder = self._tree, self._tree.folder(request.node)
        offset, room = request.fields("<8xQI")
        room = min(room, protocol.SLOT_SIZE)
        pieces: list[bytes] = []
        with tree.inside(folder) as descriptor:
            self._changes.follow(folder, descriptor)
            listing = self._listing(folder, descriptor, is_start=not offset)
            for at in range(bisect_right(listing, offset, key=lambda each: each[0]), len(listing)):
                position, name = listing[at]
                if protocol.listed_size(name) > room:
                    break
                if name in (b".", b".."):
                    above = folder.links[0][0] if name == b".." and folder.links else folder
                    number, attributes = 0, Attributes(above.identity[1], stat.S_IFDIR)
                else:
                    try:
                        node, attributes = self.enter(folder, descriptor, name)
                        number = node.id
                    except FileNotFoundError:
                        continue
                    except OSError:  # the name is still listed, and a lookup gives the error
                        number, attributes = 0, Attributes(position, 0)
                pieces.append(protocol.listed(number, attributes, name, position))
                room -= len(pieces[-1])
        if not pieces:
            del self._listings[folder]
        return b"".join(pieces)

    def _entry(self, request: Request, folder: Node, descriptor: int, name: bytes) -> bytes:
        for attempts_left in reversed(range(_HOLD_ATTEMPTS)):
            node, attributes = self.enter(folder, descriptor, name)
            try:
                self._retries.hold(request, node)
                break
            except OSError as error:
                if error.errno != errno.ESTALE or not attempts_left:
                    break
                node.lookups -= 1
        return protocol.entry_body(node.id, attributes)

    def enter(
        self, folder: Node, descriptor: int, name: bytes, *, follow: bool = True
    ) -> tuple[Node, Attributes]:
        """Find or make the node for a name, and count that the guest will hold it."""
        tree, volume, node = self._tree, folder.volume, folder.children.get(name)
        found = tree.examine(volume, descriptor, name, node)
        if node and node.identity != found.identity:
            self._changes.check((folder, name))
            node = None
        if node is None:
            self.make_room()
            if known := self._same_file(volume, descriptor, name, found):
                tree.link(folder, name, node := known)
                self._changes.scan_missed()
            else:
                tree.link(folder, name, node := tree.add(volume, found))
        node.lookups += 1
        if follow and node.is_folder and not self._changes.follows(node):
            with suppress(OSError), tree.inside(node) as inner:
                self._changes.follow(node, inner)
                found = tree.examine(volume, inner, b".", node)  # it may have changed meanwhile
        return node, tree.attributes(volume, found)

    def _same_file(self, volume: Volume, parent: int, name: bytes, found: Found) -> Node | None:
        """Return the node that has this inode number, unless the number may have been reused."""
        node = volume.by_identity.get(found.identity)
        if node is None or node.descriptors:
            return node
        if node.is_folder:
            return node if self._changes.is_same_folder(node, parent, name) else None
        with suppress(OSError), self._tree.named(node):
            return node
        return None

    def make_room(self) -> None:
        """Have the guest drop its cached names. It would wait until it is short of memory."""
        self._until_next_drop -= 1
        if self._tree.name_count > _CROWDED and self._until_next_drop <= 0:
            self._outbox.do(Task.DROP_CACHES)
            self._until_next_drop = _BETWEEN_DROPS
        self._tree.check_room()

    def _listing(self, folder: Node, descriptor: int, *, is_start: bool) -> Listing:
        listing = self._listings.pop(folder, None)
        if listing is None or is_start:
            names = list_names(descriptor)
            hashed = sorted(((xxhash.xxh3_64_intdigest(each) >> 2) + 3, each) for each in names)
            listing = [(1, b"."), (2, b".."), *hashed]
        if len(self._listings) >= _KEPT_LISTINGS:
            del self._listings[next(iter(self._listings))]
        self._listings[folder] = listing
        return listing
