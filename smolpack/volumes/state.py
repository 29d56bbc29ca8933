"""Saves the server's tables with a guest's memory, and rebuilds them where the guest resumes.

The state is kept in the guest's own RAM, so on the way back it is as hostile as any request. It
can name only what is inside the volumes that are granted then.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from smolpack.errors import GuestError
from smolpack.limits import MAX_VOLUME_DESCRIPTORS, MAX_VOLUME_NODES, MAX_VOLUMES
from smolpack.volumes import protocol, system
from smolpack.volumes.files import ACCESS_MODES
from smolpack.volumes.locks import HeldLock
from smolpack.volumes.nodes import Identity, Node, Stamp
from smolpack.volumes.overrides import Override, disarm
from smolpack.volumes.server import Server
from smolpack.volumes.tree import Tree, stamp_of

Number = Annotated[int, Meta(ge=0, lt=1 << 62)]
Offset = Annotated[int, Meta(ge=0, le=system.LAST_OFFSET)]
Id = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _Node(Struct, array_like=True):
    id: Number
    volume: Id
    identity: Identity
    lookups: Number
    stamp: Stamp | None
    cached: Stamp | None
    override: bytes
    birth: str | None  # of a folder or an open file; empty if it must not be opened again


class _Lock(Struct, array_like=True):
    handle: Number
    owner: Annotated[bytes, Meta(min_length=8, max_length=8)] | None
    pid: Id
    kind: Annotated[int, Meta(ge=system.READ_LOCK, le=system.WRITE_LOCK)]
    start: Offset
    last: Offset


class _LockedFile(Struct, array_like=True):
    node: Number
    birth: str
    stamp: Stamp
    locks: list[_Lock]


class _State(Struct):
    keys: Annotated[list[tuple[str, bool]], Meta(max_length=MAX_VOLUMES)]  # and if each is a file
    user: tuple[Id, Id]
    last_id: Number
    last_handle: Number
    nodes: Annotated[list[_Node], Meta(max_length=MAX_VOLUME_NODES + 2)]
    handles: Annotated[
        list[tuple[Number, Number, Id, bool]], Meta(max_length=MAX_VOLUME_DESCRIPTORS)
    ]
    names: Annotated[list[tuple[Number, bytes, Number]], Meta(max_length=MAX_VOLUME_NODES)]
    remembered: Annotated[list[tuple[Id, Identity, bytes]], Meta(max_length=MAX_VOLUME_NODES)]
    owners: str
    locked: Annotated[list[_LockedFile], Meta(max_length=MAX_VOLUME_DESCRIPTORS)] = []


def save(server: Server) -> bytes:
    tree, locked = server.tree, server.locks.locked_nodes()
    numbers = {volume: number for number, volume in enumerate(tree.volumes)}
    nodes = [
        _Node(
            id=node.id,
            volume=numbers[node.volume],
            identity=node.identity,
            lookups=node.lookups,
            stamp=node.stamp,
            cached=node.cached,
            override=node.override.encode(),
            birth=_birth_to_save(tree, node, locked),
        )
        for node in tree.nodes.values()
    ]
    state = _State(
        keys=[(each.export.key, each.export.file is not None) for each in tree.volumes],
        user=tree.user,
        last_id=tree.last_id,
        last_handle=server.files.last_handle,
        nodes=nodes,
        handles=[
            (number, each.node.id, each.access, each.is_direct)
            for number, each in server.files.handles.items()
            if each.identity == each.node.identity
        ],
        names=[
            (folder.id, name, node.id)
            for folder in tree.nodes.values()
            for name, node in folder.children.items()
        ],
        remembered=[
            (number, identity, override.encode())
            for volume, number in numbers.items()
            for identity, override in volume.remembered.items()
        ][-MAX_VOLUME_NODES:],
        owners=_owners(tree),
        locked=list(_locked_files(server)),
    )
    return msgspec.msgpack.encode(state)


def _locked_files(server: Server) -> Iterator[_LockedFile]:
    numbers = {
        each: number
        for number, each in server.files.handles.items()
        if each.identity == each.node.identity
    }
    for node, held in server.locks.held().items():
        if all(each.handle in numbers for each in held):
            locks = [
                _Lock(numbers[handle], None if owner is None else owner.to_bytes(8), pid, *range_)
                for handle, owner, pid, range_ in held
            ]
            descriptor = held[0].handle.descriptor
            yield _LockedFile(
                node.id, system.birth(descriptor), stamp_of(os.fstat(descriptor)), locks
            )


def _owners(tree: Tree) -> str:
    """Return what decides the owners that the guest sees."""
    return repr([(each.export.uid, each.export.gid, each.host_owner) for each in tree.volumes])


def _birth_to_save(tree: Tree, node: Node, locked: set[Node]) -> str | None:
    """Identify what a process may hold on to. Any other node is only a cached name."""
    if (
        node in locked
    ):  # only one copy can have the lock, and the others must not act as if they did
        return ""
    return _birth(tree, node) if node.is_folder or node.descriptors else None


def _birth(tree: Tree, node: Node) -> str:
    try:
        with tree.opened(node) as descriptor:
            return system.birth(descriptor)
    except OSError:
        return ""


class Saved:
    def __init__(self, data: bytes) -> None:
        try:
            self._state = msgspec.msgpack.decode(data, type=_State)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise GuestError("the saved state of the guest's volumes is damaged") from None
        self.keys = self._state.keys

    def restore(self, server: Server, *, is_original: bool = False) -> None:
        """Fill a new server, which has one export for each of `keys`, and let the relay go on.

        Only the original guest, and no copy of it, gets its locks back.
        """
        state, tree, changes = self._state, server.tree, server.changes
        tree.user, server.files.last_handle = state.user, state.last_handle
        tree.last_id = max(tree.last_id, state.last_id, *(each.id for each in state.nodes))
        for number, identity, override in state.remembered:
            if number < len(tree.volumes):
                tree.volumes[number].remembered[identity] = Override.decode(override)
        nodes = self._add_nodes(tree)
        locked = {each.node: each for each in state.locked if is_original}
        for node, saved in nodes:
            if node.id in locked:
                saved.birth = locked[node.id].birth
        lost = {node for node, saved in nodes if not _is_same(tree, node, saved)}
        for node in lost:
            _lose(server, node)
        for number, node_id, access, is_direct in state.handles:
            if (opened := tree.nodes.get(node_id)) and opened not in lost:
                _reopen(server, opened, number, access, is_direct)
        for node, _ in nodes:
            if node not in lost and (file := locked.pop(node.id, None)):
                _lock_again(server, node, file)
        folders = [each.folder for each in tree.volumes if each.export.file]
        folders += (each for each in tree.nodes.values() if each.is_folder)
        for folder in folders:
            with suppress(OSError), tree.inside(folder) as descriptor:
                stamp = folder.stamp
                changes.follow(folder, descriptor)
                folder.stamp = stamp
        changes.scan(folders)
        for volume in tree.volumes:  # its folder may be new, or no longer granted
            changes.refresh(volume.root)
        if state.owners != _owners(tree):
            server.invalidate_owners()
        server.outbox.relay_is_paused = True
        server.outbox.resume()

    def _add_nodes(self, tree: Tree) -> list[tuple[Node, _Node]]:
        nodes = []
        for saved in self._state.nodes:
            kinds = range(0, 1 << 16, 1 << 12)
            if not saved.id or saved.volume >= len(tree.volumes) or saved.identity[2] not in kinds:
                continue
            volume = tree.volumes[saved.volume]
            if saved.id == volume.root.id:
                node = volume.root
            elif saved.id in tree.nodes or volume.export.file:
                continue
            else:
                node = tree.nodes[saved.id] = Node(saved.id, volume, saved.identity)
                volume.by_identity[node.identity] = node
            node.lookups, node.override = saved.lookups, Override.decode(saved.override)
            if node.identity == saved.identity:
                node.stamp, node.cached = saved.stamp, saved.cached
            nodes.append((node, saved))
        for number, name, node_id in self._state.names:
            with suppress(OSError):
                folder, node = tree.folder(number), tree.node(node_id)
                is_new = name not in folder.children and not (node.is_folder and node.links)
                if is_new and folder.volume is node.volume and node is not node.volume.root:
                    tree.link(folder, protocol.checked_name(name), node)
        return nodes


def _is_same(tree: Tree, node: Node, saved: _Node) -> bool:
    """Return whether a node is still the file that it was. Inode numbers are reused."""
    if saved.birth is None:
        return True
    return node.identity == saved.identity and _birth(tree, node) == (saved.birth or None)


def _lose(server: Server, node: Node) -> None:
    """Make the guest's hold on a node fail, and a new lookup of its name give a new node."""
    server.changes.refresh(node)
    node.stamp = None
    if node is not node.volume.root:
        server.tree.retire(node)
        for place in node.links[:]:
            server.changes.forget_name(place)
            server.tree.unlink(*place)


def _lock_again(server: Server, node: Node, saved: _LockedFile) -> None:
    """Give the guest its locks back, unless the file has changed or is locked by somebody else."""
    handles = server.files.handles
    with suppress(OSError, KeyError):
        for each in saved.locks:
            if (handle := handles[each.handle]).node is not node or each.start > each.last:
                raise KeyError(each.handle)
            owner = None if each.owner is None else int.from_bytes(each.owner)
            wanted = system.Range(each.kind, each.start, each.last)
            server.locks.take(HeldLock(handle, owner, each.pid, wanted))
        # Only now, when the locks keep further changes out.
        if node.descriptors and stamp_of(os.fstat(node.descriptors[0])) == saved.stamp:
            return
    _lose(server, node)
    for number in [number for number, each in handles.items() if each.node is node]:
        server.locks.close(handles.pop(number))


def _reopen(server: Server, node: Node, number: int, access: int, is_direct: bool) -> None:
    tree = server.tree
    if not number or number in server.files.handles or access not in ACCESS_MODES:
        return
    try:
        if access != os.O_RDONLY:
            node.volume.check_writable()
        if node.kind == stat.S_IFREG:
            descriptor = tree.open(node, access)
            server.files.add(node, descriptor, access, is_direct=is_direct, number=number)
            server.files.last_handle = max(server.files.last_handle, number)
            if access != os.O_RDONLY:
                disarm(descriptor)
    except OSError:
        _lose(server, node)
