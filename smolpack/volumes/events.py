"""Raises file events in the guest, for the changes that the host made.

Linux raises an event only for a change that it makes itself. So the relay repeats each change, and
the server shows it the folder as it was before, accepts its request, and changes nothing.
"""

import errno
import itertools
import stat
from contextlib import suppress
from typing import NamedTuple

from smolpack.limits import MAX_VOLUME_EVENTS
from smolpack.volumes import protocol
from smolpack.volumes.nodes import Node
from smolpack.volumes.protocol import Attributes, Task, failure
from smolpack.volumes.tree import Tree

Place = tuple[Node, bytes]


class Event(NamedTuple):
    task: Task
    place: Place
    kind: int = stat.S_IFREG
    old: Node | None = None  # what was at that place, if the guest knew it
    source: Place | None = None  # of a rename


class Events:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._queue: dict[tuple[Task, Place], tuple[int, Event]] = {}
        self._numbers = itertools.count(1)
        self.newest = 0
        self._replaying: int | None = None
        self._before: dict[Place, Node | None] = {}  # what the relay is shown

    def add(self, event: Event) -> None:
        key = event.task, event.place
        self._queue.pop(key, None)
        if len(self._queue) < MAX_VOLUME_EVENTS and event.place[0].volume.export.folder is not None:
            self.newest = next(self._numbers)
            self._queue[key] = self.newest, event

    def has_raised(self, number: int) -> bool:
        """Return whether the events up to this one are no longer waiting or under way."""
        waiting = next(iter(self._queue.values()), (None,))[0]
        return all(each is None or each > number for each in (self._replaying, waiting))

    def next_task(self) -> bytes:
        """Return the task for the next event, or nothing."""
        while self._queue:
            number, event = self._queue.pop(next(iter(self._queue)))
            with suppress(OSError):  # its folder has gone
                paths = b"".join(map(self._path, filter(None, (event.place, event.source))))
                self._before, self._replaying = self._earlier_state(event), number
                return protocol.task(event.task, paths, event.kind)
        return b""

    def task_done(self) -> None:
        self._before, self._replaying = {}, None

    def look_up(self, place: Place) -> bytes | None:
        """Answer the relay's lookup, or return None if the truth will do."""
        if place not in self._before:
            return None
        if (node := self._before[place]) is None:
            raise failure(errno.ENOENT)
        try:
            attributes = self._tree.attributes(node.volume, self._tree.current(node))
        except OSError:
            attributes = Attributes(node.identity[1], node.kind | 0o755)
        self._tree.nodes[node.id] = node
        node.lookups += 1
        return protocol.entry_body(node.id, attributes, seconds=0)

    def check_removal(self, place: Place) -> None:
        """Refuse if the name is in use again, or the guest would take that file to be deleted."""
        if self._before.get(place) is None or place[1] in place[0].children:
            raise failure(errno.EPERM)

    def check_rename(self, source: Place, target: Place) -> None:
        self.check_removal(source)
        if target not in self._before or target[0].children.get(target[1]) not in (
            None,
            self._before[source],
        ):
            raise failure(errno.EPERM)

    def _earlier_state(self, event: Event) -> dict[Place, Node | None]:
        folder, name = event.place
        if event.task == Task.CREATE:
            return {event.place: None}
        if event.task == Task.DELETE:
            return {event.place: self._gone(event.old) or self._stand_in(folder, event.kind)}
        if event.source:
            moved = folder.children.get(name)
            if moved is None or moved.kind != event.kind:
                moved = self._stand_in(folder, event.kind)
            return {event.source: moved, event.place: self._gone(event.old)}
        return {}

    def _gone(self, node: Node | None) -> Node | None:
        """Return the node, unless it is a folder that may only have moved. Deletion is final."""
        if node and node.is_folder and node.volume.by_identity.get(node.identity) is node:
            return None
        return node

    def _stand_in(self, folder: Node, kind: int) -> Node:
        self._tree.last_id += 1
        return Node(self._tree.last_id, folder.volume, (0, 0, kind))

    def _path(self, place: Place) -> bytes:
        folder, name = place
        volume = folder.volume
        if not folder.id:  # the volume is a single file
            return b".\0" + volume.name + b"\0"
        path = b"/".join([volume.name, *(each.links[0][1] for each in self._tree.path(folder))])
        if len(path) > protocol.LONGEST_PATH:
            raise failure(errno.ENAMETOOLONG)
        return path + b"\0" + name + b"\0"
