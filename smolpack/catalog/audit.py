"""Checks a history's signatures, and finds the gaps in its chain of parents."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from smolpack.bundle.cipher import GIVE_AN_IDENTITY
from smolpack.bundle.signatures.signing import kept_signatures, signatures_in
from smolpack.catalog.history import CONNECTIONS, Archived, by_machine
from smolpack.errors import IdentityError
from smolpack.support.threads import map_ordered
from smolpack.trust.rules import find_proof

if TYPE_CHECKING:
    from smolpack.trust.keys import PublicKey


def signed(checkpoints: Sequence[Archived], keys: Sequence["PublicKey"]) -> list[bool]:
    """Return whether one of the keys signed each checkpoint, by the signatures where it is."""

    def is_signed(checkpoint: Archived) -> bool:
        bundle = checkpoint.opened
        if bundle is None:
            raise IdentityError(
                f"{checkpoint.reference} is encrypted, so it cannot be verified", GIVE_AN_IDENTITY
            )
        if remote := bundle.remote:
            found = signatures_in(remote.source, (checkpoint.manifest,), bundle.id, remote.cipher)
        else:
            found = kept_signatures(bundle.library, bundle.id)
        return find_proof(bundle.id, found, keys) is not None

    return list(map_ordered(is_signed, checkpoints, CONNECTIONS, abandon=True))


def after_gaps(every: Sequence[Archived]) -> set[str]:
    """Return the references of the checkpoints whose parent is missing, besides the oldest."""
    present = {each.opened.id for each in every if each.opened}
    return {
        each.reference
        for group in by_machine(every)
        for each in group[:-1]
        if each.opened and not each.lineage.starts_chain and each.lineage.parent not in present
    }


def ancestry(every: Sequence[Archived]) -> list[Archived]:
    """Return the newest checkpoint and those that led to it, oldest first.

    This leaves out work that a rollback undid. At a gap, the next older checkpoint stands in.
    """
    places = {each.opened.id: place for place, each in enumerate(every) if each.opened}
    found, place = [], 0
    while place < len(every):
        found.append(every[place])
        place = max(places.get(every[place].lineage.parent or "", 0), place + 1)
    return found[::-1]
