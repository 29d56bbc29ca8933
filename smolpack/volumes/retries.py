"""Lets a guest open a file that the host keeps replacing.

When a cached name has gone stale, the guest's kernel looks the path up again, but only once. So the
file that this second lookup finds is held open, and is given to that thread even if the host has
replaced it too. A local disk also opens the file that had the name during the lookup.
"""

import os
import stat
import time

from smolpack.volumes.nodes import Node
from smolpack.volumes.protocol import Request
from smolpack.volumes.tree import Tree

_MOST = 64
_SECONDS = 2.0


class Retries:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._threads: dict[int, tuple[float, Node | None]] = {}

    def expect(self, request: Request) -> None:
        """Note that a request failed with ESTALE."""
        self.end(request.thread)
        if len(self._threads) >= _MOST:
            self.end(next(iter(self._threads)))
        self._threads[request.thread] = time.monotonic() + _SECONDS, None

    def hold(self, request: Request, node: Node) -> None:
        """Hold the file that a lookup found, if it is a retry. Raise ESTALE if it has gone."""
        deadline, _ = self._threads.get(request.thread, (0, None))
        if time.monotonic() < deadline and node.kind == stat.S_IFREG:
            self.end(request.thread)
            self._threads[request.thread] = deadline, node
            if node.kept is None and self._tree.spare_descriptors > 0:
                node.kept = self._tree.keep(self._tree.open(node, os.O_RDONLY))

    def is_for(self, request: Request, node: Node) -> bool:
        deadline, held = self._threads.get(request.thread, (0, None))
        return held is node and time.monotonic() < deadline

    def end(self, thread: int) -> None:
        _, node = self._threads.pop(thread, (0, None))
        if node and all(each[1] is not node for each in self._threads.values()):
            self._tree.let_go(node)
