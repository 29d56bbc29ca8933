"""Carries out a plan: takes what it can from the step cache, and runs the rest."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache

from smolpack.builder import rootfs
from smolpack.builder.cache import StepCache, step_key
from smolpack.builder.dockerfile.copying import Copier, Selected, make_folder, select
from smolpack.builder.dockerfile.runner import BuildMachine, Host
from smolpack.builder.dockerfile.steps import (
    Base,
    Copy,
    MakeFolder,
    Mount,
    Run,
    Source,
    Step,
    needed_steps,
)
from smolpack.builder.images import settle_architecture
from smolpack.builder.spool import Spool
from smolpack.fs.tree import Node, clone, new_folder, tree_digest
from smolpack.library.kits import Kit
from smolpack.machine.credentials import credential_inputs
from smolpack.support import report


class Engine:
    """Builds the files of stages.

    A step has two keys. The quick one stands for another stage by that stage's key, so checking it
    builds nothing. The exact one hashes the files that are taken from the stage, so it still
    matches when the stage has changed in some other way.
    """

    def __init__(
        self, host: Host, steps: StepCache, kit_for: Callable[[str], Kit], spool: Spool
    ) -> None:
        self._host, self._cache, self._kit_for, self._spool = host, steps, cache(kit_for), spool
        self._trees: dict[Step, Node] = {}
        self._keys: dict[tuple[Step, bool], str] = {}
        self._shown: set[Step] = set()
        self.selected = cache(self._select)
        self._digest = cache(self._hash_selected)

    def build(self, last: Step) -> Node:
        """Return the files after `last`, in a tree that the caller may modify."""
        steps = needed_steps(last)
        for step in steps:  # a missing file should not wait for a slow step
            with step.instruction.blamed():
                for source in step.sources():
                    if not isinstance(source.origin, Step):
                        self.selected(step, source)
        root = clone(self._tree(last))
        for step in filter(_is_stored, steps):  # so that --cache-to keeps the skipped steps too
            self._cache.find(self._key(step, exact=False))
        return root

    def _tree(self, last: Step) -> Node:
        if last not in self._trees:
            root, pending = new_folder(), []
            for step in last.lineage():
                if (found := self._trees.get(step) or self._cached(step)) is not None:
                    root = clone(found)
                    break
                pending.append(step)
            self._trees[last] = self._apply(root, reversed(pending))
        return self._trees[last]

    def _cached(self, step: Step) -> Node | None:
        if not _is_stored(step):
            return None
        entry = self._cache.find(self._key(step, exact=False))
        if entry is None and (entry := self._cache.find(self._key(step, exact=True))):
            self._cache.rename(entry, self._both_keys(step))
        if entry is None:
            return None
        for each in needed_steps(step):
            self._show(each, " (cached)")
        return rootfs.read(entry.bundle, entry.parts["rootfs"])

    def _both_keys(self, step: Step) -> list[str]:
        return [self._key(step, exact=False), self._key(step, exact=True)]

    def _key(self, last: Step, *, exact: bool) -> str:
        pending = [each for each in last.lineage() if (each, exact) not in self._keys]
        for step in reversed(pending):
            with step.instruction.blamed():
                inputs = [
                    self._key(source.origin, exact=False)
                    if isinstance(source.origin, Step) and not exact
                    else self._digest(step, source)
                    for source in step.sources()
                ]
                before = step.parent and self._keys[step.parent, exact]
                self._keys[step, exact] = step_key(before, self._described(step), inputs)
        return self._keys[last, exact]

    def _described(self, step: Step) -> object:
        """Return what a step's result depends on, apart from its parent and its sources' files."""
        action = step.action
        if isinstance(action, Base):
            return step.architecture, action.image and action.image.identify()
        if isinstance(action, Copy):
            return tuple(each[1:] for each in action.sources), *action[1:]
        if isinstance(action, MakeFolder):
            return action
        kit = self._kit_for(step.architecture)
        mounts = [each._replace(source=None) for each in action.mounts]
        paths = [each.pattern for each in step.sources()]
        described = (
            action._replace(mounts=tuple(mounts), proxies=()),
            paths,
            kit.kernel,
            kit.initramfs,
        )
        return *described, *credential_inputs(self._host.setup.grants) * action.has_network

    def _select(self, step: Step, source: Source) -> list[Selected]:
        origin = source.origin
        root = self._tree(origin) if isinstance(origin, Step) else origin.tree()
        return select(root, source, step.action if isinstance(step.action, Copy) else None)

    def _hash_selected(self, step: Step, source: Source) -> str:
        selected = self.selected(step, source)
        for each in selected:
            rootfs.prefetch(each.node)
        return step_key([(each.path, tree_digest(each.node, times=False)) for each in selected])

    def _apply(self, root: Node, steps: Iterable[Step]) -> Node:
        with ExitStack() as running:
            machine: BuildMachine | None = None
            for step in steps:
                action = step.action
                with step.instruction.blamed():
                    if machine and not _can_follow(machine, action):
                        machine = None
                        running.close()
                    for source in step.sources():  # so that its time is not this step's
                        self.selected(step, source)
                    started = time.monotonic()
                    if _is_stored(step):
                        self._show(step)
                    if isinstance(action, Base):
                        root = self._import(step, action)
                    elif isinstance(action, Run):
                        machine = machine or running.enter_context(self._boot(root, step, action))
                        root = self._run(machine, step, action)
                    elif isinstance(action, Copy):
                        self._copy(root, step, action)
                    else:
                        make_folder(root, action)
                took = f"{time.monotonic() - started:.1f} s"
                if _is_stored(step):
                    report.step(f"{step.instruction.where} took {took}")
                self._show(step, f" ({took})")
        return root

    def _show(self, step: Step, outcome: str = "") -> None:
        if step not in self._shown:
            self._shown.add(step)
            report.step(f"{step.instruction}{outcome}")

    def _import(self, step: Step, base: Base) -> Node:
        if base.image is None:
            return new_folder()
        settle_architecture(base.image.root, step.architecture, base.name)
        return self._store(base.image.root, self._both_keys(step), step.architecture)

    def _copy(self, root: Node, step: Step, copy: Copy) -> None:
        selected = [each for source in copy.sources for each in self.selected(step, source)]
        Copier(root, copy, self._spool).apply(selected)

    def _boot(self, root: Node, step: Step, run: Run) -> BuildMachine:
        contents = {}
        for mount in run.mounts:
            if mount.source:
                contents[mount] = self.selected(step, mount.source)[0].node
            if mount.kind == "cache":
                if entry := self._cache.find_private(self._mount_key(step, mount)):
                    contents[mount] = rootfs.read(entry.bundle, entry.parts["rootfs"])
                elif not mount.source:
                    folder = new_folder(mount.mode)
                    contents[mount] = dataclasses.replace(folder, uid=mount.uid, gid=mount.gid)
        kit = self._kit_for(step.architecture)
        return BuildMachine(self._host, kit, step.architecture, root, run, contents)

    def _mount_key(self, step: Step, mount: Mount) -> str:
        seed = mount.source and self._digest(step, mount.source)
        owner = mount.mode, mount.uid, mount.gid
        return step_key("cache mount", step.architecture, mount.id, owner, seed)

    def _run(self, machine: BuildMachine, step: Step, run: Run) -> Node:
        with machine.result_of(run) as (root, caches):
            for mount, files in caches.items():
                parts = {"rootfs": rootfs.store(self._host.library, files)}
                self._cache.add_private(self._mount_key(step, mount), parts, step.architecture)
            return self._store(root, self._both_keys(step), step.architecture)

    def _store(self, root: Node, keys: list[str], architecture: str) -> Node:
        """Cache a tree, and return one that reads from the cache, whose chunks can be reused."""
        parts = {"rootfs": rootfs.store(self._host.library, root)}
        entry = self._cache.add(keys, parts, architecture)
        return rootfs.read(entry.bundle, entry.parts["rootfs"])


def _is_stored(step: Step) -> bool:
    """Return whether the step's result is cached. Other steps are quicker to do again."""
    return isinstance(step.action, Run) or (
        isinstance(step.action, Base) and bool(step.action.image)
    )


def _can_follow(machine: BuildMachine, action: object) -> bool:
    return isinstance(action, Run) and machine.suits(action)
