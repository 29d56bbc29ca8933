"""Finds the checkpoints in which a path changed."""

from collections.abc import Sequence
from functools import lru_cache

from smolpack.bundle.cipher import GIVE_AN_IDENTITY
from smolpack.bundle.diff import changes
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks
from smolpack.bundle.resolve import open_record
from smolpack.bundle.view import absolute, open_view
from smolpack.catalog.history import Archived, by_machine
from smolpack.errors import IdentityError
from smolpack.support.threads import batches, map_ordered

_THREADS = 8


def changed_in(
    selected: Sequence[Archived], every: Sequence[Archived], path: str
) -> list[Archived]:
    """Return the checkpoints in `selected` in which the path changed.

    Each is compared with its machine's previous checkpoint, which after a rollback is not its
    parent.
    """
    by_id = {each.opened.id: each.opened for each in every if each.opened}
    references = {each.reference for each in selected}
    pairs = []
    for group in by_machine(every):
        for each, before in zip(group, [*group[1:], None], strict=True):
            if each.reference not in references:
                continue
            if each.opened is None:
                raise IdentityError(
                    f"{each.reference} is encrypted, so its files cannot be compared",
                    GIVE_AN_IDENTITY,
                )
            old = before.opened if before else _parent(each.opened, each.lineage.parent, by_id)
            pairs.append((each.reference, each.opened, old))

    def changed_among(run: Sequence[tuple[str, OpenedBundle, OpenedBundle | None]]) -> set[str]:
        reopened = lru_cache(2)(_reopened)
        return {
            reference
            for reference, new, old in run
            if _differs(reopened(new), old and reopened(old), path)
        }

    changed = changed_among(pairs[:1])  # alone, since it fetches what all the others share
    size = -(-len(pairs) // _THREADS) if any(new.remote for _, new, _ in pairs) else len(pairs)
    runs = batches(pairs[1:], lambda _: 1, size)
    changed.update(*map_ordered(changed_among, runs, _THREADS, abandon=True))
    return [each for each in selected if each.reference in changed]


def _reopened(bundle: OpenedBundle) -> OpenedBundle:
    """Copy the bundle, so that its chunks' locations do not stay in memory."""
    if (old := bundle.remote) is None:
        return bundle
    remote = RemoteChunks(old.source, old.manifest, old.address, old.cipher)
    return OpenedBundle(bundle.library, bundle.config_data, remote)


def _parent(
    bundle: OpenedBundle, parent: str | None, by_id: dict[str, OpenedBundle]
) -> OpenedBundle | None:
    """Find the parent. A store's history must not depend on what the local library has."""
    if parent and bundle.remote is None and bundle.library.has(parent):
        return open_record(bundle.library, parent)
    return by_id.get(parent or "")


def _differs(new: OpenedBundle, old: OpenedBundle | None, path: str) -> bool:
    if old is None:
        return open_view(new).find(absolute(new, path), follow=False) is not None
    return next(changes(old, new, path), None) is not None
