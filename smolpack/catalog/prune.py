"""Decides which checkpoints to keep, and deletes the rest from a store with their signatures.

Every manifest lists all the blobs that it needs, so deleting one never breaks another. The risk is
that a manifest is deleted by digest, which also deletes all of its tags.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from smolpack.bundle.signatures.referrers import signs
from smolpack.catalog.history import (
    ATTACHMENT_PREFIX,
    CONNECTIONS,
    Archived,
    Tagged,
    by_machine,
    time_in_tag,
)
from smolpack.catalog.retention import Policy, reasons_to_keep
from smolpack.errors import IdentityError
from smolpack.limits import MAX_REFERRERS
from smolpack.stores import Store
from smolpack.support import report
from smolpack.support.threads import map_ordered
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError, DeleteRefusedError, MissingError, StoreError
from smolpack_registry.reference import DEFAULT_TAG

_REPORT_THRESHOLD = 20


class Pruner:
    """Deletes checkpoints from a store. `tagged` must include every tag in the repository."""

    def __init__(self, store: Store, tagged: dict[str, Tagged]) -> None:
        self._store, self._tagged = store, tagged
        self._digests = {tag: digest for digest, each in tagged.items() for tag in each.tags}
        self._data = {digest: each.data for digest, each in tagged.items()}
        self._indexed = self._find_indexed()
        self._attached: dict[str, set[str]] = defaultdict(set)  # by tag prefix
        for tag, digest in self._digests.items():
            if tag.startswith(ATTACHMENT_PREFIX) and "." in tag:
                self._attached[tag.partition(".")[0]].add(digest)

    def holds(self, checkpoint: Archived, *, keep_latest: bool) -> list[str]:
        """Return the tags and indexes that protect a checkpoint, regardless of the rules."""
        chosen = [tag for tag in checkpoint.tags if not time_in_tag(tag)]
        if not keep_latest and len(chosen) < len(checkpoint.tags):
            chosen = [tag for tag in chosen if tag != DEFAULT_TAG]
        indexes = {self._indexed[each] for each in checkpoint.digests if each in self._indexed}
        return [f"tag {tag}" for tag in chosen] + [f"index {tag}" for tag in sorted(indexes)]

    def remove(self, subjects: Sequence[str]) -> int | None:
        """Delete manifests in order. Return the bytes freed, or None if the store does it later."""
        found = map_ordered(self._attachments, subjects, CONNECTIONS, abandon=True)
        groups = dict(zip(subjects, found, strict=True))
        # Signatures go before their checkpoint, since after a crash they could not be found without
        # it. Their lists go first of all, since most registries keep a manifest that one lists.
        to_delete = {
            digest: self._tags(digest)
            for subject, (lists, signatures) in groups.items()
            for digest in (*lists, *signatures, subject)
        }
        if len(to_delete) > _REPORT_THRESHOLD:
            report.step(f"Deleting {len(to_delete)} manifests from {self._store.name}")
        try:
            return self._store.delete_manifests(to_delete)
        except DeleteRefusedError as error:
            for subject, (lists, signatures) in groups.items():
                if error.digest in (*lists, *signatures, subject)[1:]:
                    self._put_back(subject, signatures)
            raise

    def _put_back(self, subject: str, signatures: list[str]) -> None:
        """Restore the signatures of a checkpoint that has to stay. The store lists them again."""
        try:
            for digest in signatures:
                data = self._data[digest]
                for tag in tuple(self._tags(digest)) or (None,):
                    self._store.put_manifest(oci.describe_manifest(data), data, tag)
        except StoreError as error:
            report.note(f"{subject[:19]} may have lost signatures, so sign it again: {error}")

    def _attachments(self, subject: str) -> tuple[list[str], list[str]]:
        """Return the indexes that list only signatures of `subject`, and those signatures."""
        prefix = oci.referrers_tag(subject)

        def belongs_to_subject(digest: str) -> bool:
            tags = self._tags(digest)
            return digest not in self._indexed and all(tag.startswith(prefix) for tag in tags)

        # The fallback index can lose an entry, which can then be found only by its own tag.
        candidates = set(self._attached.get(prefix, ()))
        with suppress(CorruptError):
            candidates.update(each.digest for each in self._store.referrers(subject))
        signatures, missing = [], []
        for digest in sorted(candidates):
            try:
                is_simple = digest == self._digests.get(f"{prefix}.sig")
                if belongs_to_subject(digest) and signs(
                    self._read(digest), subject, is_simple=is_simple
                ):
                    signatures.append(digest)
            except MissingError:
                missing.append(digest)
            except CorruptError:
                continue
        if (digest := self._digests.get(prefix, "")) and belongs_to_subject(digest):
            index, gone = self._tagged[digest].document, {*signatures, *missing}
            if isinstance(index, oci.Index) and gone >= {each.digest for each in index.manifests}:
                earlier = filter(belongs_to_subject, _earlier_versions(index))
                return [digest, *earlier], signatures
        return [], signatures

    def _find_indexed(self) -> dict[str, str]:
        """Map each manifest that an index lists to that index's tag."""
        indexed: dict[str, str] = {}
        queue = [
            (document, tag)
            for document, tags, _ in self._tagged.values()
            for tag in tags
            if not tag.startswith(ATTACHMENT_PREFIX)
        ]
        for document, tag in queue:
            for child in document.manifests if isinstance(document, oci.Index) else ():
                if child.digest not in indexed:
                    indexed[child.digest] = tag
                    if child.media_type in oci.INDEX_TYPES:
                        with suppress(MissingError, CorruptError):
                            queue.append((self._read(child.digest), tag))
        return indexed

    def _tags(self, digest: str) -> list[str]:
        return self._tagged[digest].tags if digest in self._tagged else []

    def _read(self, digest: str) -> oci.Manifest | oci.Index | None:
        if digest in self._tagged:
            return self._tagged[digest].document
        self._data[digest] = self._store.get_manifest(digest)
        return oci.decode_manifest(self._data[digest])


def _earlier_versions(index: oci.Index) -> Iterator[str]:
    """Yield the digests that a list of referrers had as it grew. They stay behind, untagged."""
    for count in range(1, min(len(index.manifests), MAX_REFERRERS)):
        yield oci.digest_of(oci.encode(replace(index, manifests=index.manifests[:count])))


def decide_what_stays(
    name: str, every: list[Archived], policy: Policy, pruner: Pruner | None, *, by_tag: bool
) -> dict[str, list[str]]:
    """Return the reasons to keep each checkpoint, by reference. One with no reason is deleted.

    Only a store has a pruner, and only a store can hold checkpoints of several machines.
    """
    locked = [each for each in every if each.opened is None and not by_tag]
    if locked and len(locked) == len(every):
        raise IdentityError(
            f"cannot prune {name}: no identity can decrypt its checkpoints",
            "Pass --identity, or --by-tag if they all belong to one machine.",
        )
    if locked:
        report.note(
            "encrypted checkpoints are kept, since they may belong to several machines; "
            "pass --identity, or --by-tag if they all belong to one"
        )
    reasons = {}
    for group in by_machine(every) if pruner else [every]:
        rules = reasons_to_keep([each.created for each in group], policy, datetime.now(UTC))
        for each, by_rules in zip(group, rules, strict=True):
            holds = pruner.holds(each, keep_latest=not policy.keeps_nothing) if pruner else []
            reasons[each.reference] = by_rules + holds
    return reasons | {each.reference: ["encrypted"] for each in locked}
