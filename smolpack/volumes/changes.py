"""Finds what the host has changed, so that the guest drops its cached copy and gets an event."""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from smolpack.limits import MAX_VOLUME_EVENTS
from smolpack.volumes import protocol, system, watch
from smolpack.volumes.events import Event, Events, Place
from smolpack.volumes.nodes import Found, Node, Stamp
from smolpack.volumes.outbox import Outbox
from smolpack.volumes.protocol import Task
from smolpack.volumes.tree import Tree, closing, list_names
from smolpack.volumes.watch import ARRIVED, CLOSED, CREATED, LEFT, MODIFIED, Hint, Inotify

_FINE_TICK, _COARSE_TICK = 50 * 10**6, 2 * 10**9  # of a filesystem's clock, in nanoseconds


def is_settled(stamp: Stamp) -> bool:
    """Return whether any further change would alter the stamp. In the same tick, it might not."""
    changed = stamp[2]
    return time.time_ns() - changed > (_FINE_TICK if changed % 10**9 else _COARSE_TICK)


class Changes:
    """A folder is watched with inotify where that works, and is otherwise scanned."""

    def __init__(self, tree: Tree, outbox: Outbox, events: Events, inotify: Inotify | None) -> None:
        self._tree, self._outbox, self._events, self._inotify = tree, outbox, events, inotify
        self._watches: dict[Node, int] = {}
        self._folders: dict[int, list[Node]] = {}  # volumes may overlap
        self.unwatched: dict[Node, str] = {}  # with their births
        self._missed: set[Node] = set()  # they changed while no path led to them
        self.losing_names: set[Node] = set()  # the guest may still reach these by an old name
        self._own: set[Place] = set()  # changed by the guest since inotify was last read
        self._being_written: set[Place] = set()

    def follow(self, folder: Node, descriptor: int) -> None:
        """Start to look for changes. Call this before the guest caches anything of the folder."""
        if self.follows(folder):
            return
        number = self._inotify.add(descriptor) if self._inotify else None
        if number is None:
            self.unwatched[folder] = system.birth(descriptor)
            folder.stamp = folder.stamp or self._tree.examine(folder.volume, descriptor, b".").stamp
        else:
            self._watches[folder] = number
            self._folders.setdefault(number, []).append(folder)

    def follows(self, folder: Node) -> bool:
        return folder in self._watches or folder in self.unwatched

    def is_watched(self, folder: Node) -> bool:
        return folder in self._watches

    def is_same_folder(self, folder: Node, parent: int, name: bytes) -> bool:
        """Return whether a folder with this one's inode number is this one, not a later one."""
        if self.is_watched(folder):  # a watch ends with its folder
            return True
        with closing(os.open(name, system.SEARCH, dir_fd=parent)) as descriptor:
            return system.birth(descriptor) == self.unwatched.get(folder)

    def made_by_guest(self, *places: Place) -> None:
        self._own.update(places)

    def changed_by_guest(self, node: Node, found: Found) -> None:
        self._own.update(node.links)
        if not node.is_folder:  # a folder's stamp says when it was last scanned
            node.stamp, node.override = found.stamp, found.override

    def catch_up(self) -> None:
        """Act on every change that inotify has reported."""
        while self._tree.dropped:
            self._unfollow(self._tree.dropped.pop())
        masks: dict[Place, int] = {}
        departures: dict[tuple[int, object], Place] = {}
        for hint in self._inotify.read() if self._inotify else ():
            if hint.mask & watch.OVERFLOW:
                self.scan(self._watches)
            for folder in self._folders.get(hint.watch, [])[:]:
                self._take(hint, folder, masks, departures)
        for place, mask in masks.items():
            self.check(place, mask)
        self._own.clear()

    def scan(self, folders: Iterable[Node]) -> None:
        """Compare folders with what the guest was told."""
        for folder in list(folders):
            names = list(folder.children)
            try:
                with self._tree.inside(folder) as descriptor:
                    found = self._tree.examine(folder.volume, descriptor, b".", folder)
                    if found.stamp != folder.stamp and folder.id:
                        self._scan_names(folder, descriptor, found)
                    names = [each for each in names if self._differs(folder, descriptor, each)]
            except OSError:
                self._missed.add(folder)
            for name in names:
                self.check((folder, name))

    def scan_missed(self) -> None:
        """Catch up with the folders that were out of reach. Call this when one has a new name."""
        missed, self._missed = self._missed, set()
        self.scan(missed)

    def check_node(self, node: Node) -> None:
        for place in node.links[:]:
            self.check(place)

    def check(self, place: Place, mask: int = 0) -> None:
        """Compare one name with what the guest was told. `mask` is what inotify said of it."""
        folder, name = place
        node, found = folder.children.get(name), self._find(place)
        if not folder.id:
            if node:
                self._check_single_file(place, node, found, mask)
        elif node and found and found.identity == node.identity:
            is_same = node.is_folder or found.stamp == node.stamp
            if not (is_same and self._is_no_news(place, mask)):
                self._announce(place, found, mask or _guess(node, found))
                self.refresh(node, found)
        elif node or mask & (ARRIVED | LEFT):
            if not (node or found or self._is_in_reach(folder)):
                self._missed.add(folder)  # it may have left the volume, so its names are private
            elif node or found or place not in self._own:
                self._replace(place, node, found, mask)
        elif found and not self._is_mere_close(place, mask):
            self._announce(place, found, mask)
            if other_name := folder.volume.by_identity.get(found.identity):
                self.refresh(other_name, found)

    def refresh(self, node: Node, found: Found | None = None) -> None:
        """Have the guest drop a node's attributes and contents."""
        node.cached = None
        if found and not node.is_folder:
            node.stamp, node.override = found.stamp, found.override
        for folder, _ in node.links[:1]:
            # No file has this name. It waits for a lookup that may yet cache old attributes.
            self._outbox.notify(protocol.invalidate_name(folder.id, b"/"))
        self._outbox.notify(protocol.invalidate_node(node.id, pages=True))

    def forget_name(self, place: Place) -> None:
        """Have the guest look a name up again."""
        folder, name = place
        node = folder.children.get(name)
        # Dropping a folder's name outright would break the processes that work in it.
        only_expire = node is not None and node.is_folder
        self._outbox.notify(protocol.invalidate_name(folder.id, name, only_expire=only_expire))
        if node:
            self._outbox.notify(protocol.invalidate_node(node.id, pages=False))
            self.losing_names.add(node)
            self._outbox.then(partial(self.losing_names.discard, node))

    def _take(
        self,
        hint: Hint,
        folder: Node,
        masks: dict[Place, int],
        departures: dict[tuple[int, object], Place],
    ) -> None:
        place, move = (folder, hint.name), (hint.cookie, folder.volume)
        if hint.mask & watch.WATCH_ENDED:
            self._unfollow(folder)
            self._tree.retire(folder)
            for parent, name in folder.links[:]:  # a new folder may have the same name and number
                if (parent, name) not in self._own or self._find((parent, name)) is None:
                    self._replace((parent, name), folder, None, 0)
        elif not hint.name:
            self._outbox.notify(protocol.invalidate_node(folder.id, pages=False))
        elif (
            hint.mask & watch.MOVED_TO
            and move in departures
            and self._move(departures[move], place)
        ):
            masks[departures[move]] = masks[place] = 0
        else:
            masks[place] = masks.get(place, 0) | hint.mask
            if hint.mask & watch.MOVED_FROM:
                departures[move] = place

    def _move(self, source: Place, target: Place) -> bool:
        """Follow a rename, so that a folder stays usable for the processes that work in it."""
        node, old = (folder.children.get(name) for folder, name in (source, target))
        found = self._find(target)
        if not (found and target[0].id and self._is_in_reach(source[0])) or (
            target in self._own and source in self._own
        ):
            return False
        if node and node.identity != found.identity:
            return False
        for place in (source, target):
            self.forget_name(place)
            self.refresh(place[0])
        if node:
            self._tree.link(*target, node)
            self.refresh(node, found)
            self.scan_missed()
        elif old and old.identity != found.identity:
            self._tree.unlink(*target)
        self._tree.unlink(*source)
        replaced = old if old and old.identity != found.identity else None
        self._events.add(Event(Task.RENAME, target, found.identity[2], replaced, source))
        if node is None:  # an editor's temporary file, whose own events came too late to raise
            self._announce(target, found, MODIFIED | CLOSED)
        return True

    def _replace(self, place: Place, node: Node | None, found: Found | None, mask: int) -> None:
        self.forget_name(place)
        self.refresh(place[0])
        self._tree.unlink(*place)
        if node or (mask & LEFT and not mask & ARRIVED):
            kind = node.kind if node else stat.S_IFDIR if mask & watch.IS_FOLDER else stat.S_IFREG
            self._events.add(Event(Task.DELETE, place, kind, node))
        if found:
            is_complete = not mask & CREATED or found.status.st_nlink > 1
            self._announce(place, found, mask | CREATED | (MODIFIED | CLOSED if is_complete else 0))

    def _check_single_file(self, place: Place, node: Node, found: Found | None, mask: int) -> None:
        """The guest's mount holds on to the node, so the node follows the name to a new file."""
        if found and found.identity != node.identity and found.identity[2] == node.kind:
            node.identity, mask = found.identity, MODIFIED | CLOSED
            node.descriptors = []
        elif found and found.stamp == node.stamp and self._is_no_news(place, mask):
            return
        self.refresh(node, found)
        if found and found.identity == node.identity:
            self._announce(place, found, mask & ~ARRIVED or MODIFIED | CLOSED)

    def _announce(self, place: Place, found: Found, mask: int) -> None:
        kind = found.identity[2]
        if mask & ARRIVED:
            self._events.add(Event(Task.CREATE, place, kind))
        if mask & watch.TOUCHED:
            self._events.add(Event(Task.TOUCH, place))
        if kind != stat.S_IFREG:
            return
        if mask & (MODIFIED | CLOSED):
            self._events.add(Event(Task.CLOSE_WRITE if mask & CLOSED else Task.MODIFY, place))
        if mask & CLOSED:
            self._being_written.discard(place)
        elif mask:
            if len(self._being_written) >= MAX_VOLUME_EVENTS:
                self._being_written.clear()
            self._being_written.add(place)

    def _is_no_news(self, place: Place, mask: int) -> bool:
        return place in self._own or self._is_mere_close(place, mask)

    def _is_mere_close(self, place: Place, mask: int) -> bool:
        """The server's own closes are reported too, and must raise no event."""
        return not mask or (mask == CLOSED and place not in self._being_written)

    def _scan_names(self, folder: Node, descriptor: int, found: Found) -> None:
        """Report the names that have appeared. Creating or moving a file sets its change time."""
        since = folder.stamp[2] if folder.stamp else 0
        for name in set(list_names(descriptor)).difference(folder.children):
            with suppress(OSError):
                if os.lstat(name, dir_fd=descriptor).st_ctime_ns >= since:
                    self.check((folder, name), watch.MOVED_TO)
        self.refresh(folder)
        if is_settled(found.stamp):
            folder.stamp, folder.override = found.stamp, found.override

    def _differs(self, folder: Node, descriptor: int, name: bytes) -> bool:
        if (node := folder.children.get(name)) is None:
            return False
        try:
            found = self._tree.examine(folder.volume, descriptor, name, node)
        except OSError:
            return True
        return found.identity != node.identity or not (node.is_folder or found.stamp == node.stamp)

    def _is_in_reach(self, folder: Node) -> bool:
        with suppress(OSError), self._tree.inside(folder):
            return True
        return False

    def _find(self, place: Place) -> Found | None:
        folder, name = place
        if not (folder.id or name in folder.children):
            return None  # a neighbour of a single file
        try:
            with self._tree.inside(folder) as descriptor:
                return self._tree.examine(
                    folder.volume, descriptor, name, folder.children.get(name)
                )
        except OSError:
            return None

    def _unfollow(self, folder: Node) -> None:
        self.unwatched.pop(folder, None)
        self._missed.discard(folder)
        if self._inotify and (number := self._watches.pop(folder, None)) is not None:
            self._folders[number].remove(folder)
            if not self._folders[number]:
                del self._folders[number]
                self._inotify.remove(number)


def _guess(node: Node, found: Found) -> int:
    """Return what inotify would have said of a change that was found by its stamp."""
    return watch.TOUCHED if node.stamp and node.stamp[:2] == found.stamp[:2] else MODIFIED | CLOSED
