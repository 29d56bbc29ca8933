"""Wraps a repository's data keys for other recipients, and leaves its packs as they are.

A removed recipient may have kept a data key, so each is marked as retired, and no push reuses it.
"""

from msgspec.structs import replace

from smolpack.bundle.cipher import Unwrap
from smolpack.bundle.encrypted import Encrypted
from smolpack.bundle.opened import BundleSource, OpenedBundle
from smolpack.bundle.remote_chunks import RemoteChunks
from smolpack.bundle.signatures.attesting import AttestingAttacher
from smolpack.catalog.cached import CachedBlobs
from smolpack.catalog.history import ATTACHMENT_PREFIX, Tagged, read_tags
from smolpack.catalog.prune import Pruner
from smolpack.errors import Error, NotFoundError, TransferError, UsageError
from smolpack.format.manifest import is_bundle, is_encrypted, key_blob, require_bundle
from smolpack.library.library import Library
from smolpack.stores import Address, Store
from smolpack.support import report
from smolpack.trust.age import Recipients
from smolpack_registry import oci
from smolpack_registry.errors import DeleteRefusedError
from smolpack_registry.store import ensure_blob


class Rekeying:
    """Opens every bundle first, so that a missing identity changes nothing."""

    def __init__(
        self, library: Library, address: Address, store: Store, unwrap: Unwrap, to: Recipients
    ) -> None:
        self._library, self._address, self._store = library, address, store
        self._source = CachedBlobs(store, address.name, None)
        self._tagged = self._read_bundles()
        self.ciphers: dict[str, tuple[Encrypted, Encrypted]] = {}  # old and new, by the old digest
        manifests = self._manifests(self._tagged)
        if not any(map(is_encrypted, manifests.values())):
            raise NotFoundError(f"{address.name} has no encrypted bundle")
        for digest, manifest in manifests.items():
            where = f"{address.name}:{self._tagged[digest].tags[0]}"
            require_bundle(manifest, where)
            if (blob := key_blob(manifest)) is None:
                raise UsageError(
                    f"{where} is not encrypted, so anyone could still read it",
                    "Delete it first, or push what you want to keep to a new repository.",
                )
            if blob.digest not in self.ciphers:
                old = RemoteChunks(self._source, manifest, where).unlocked(unwrap).cipher
                assert isinstance(old, Encrypted)
                retired = old.key.retired()
                self.ciphers[blob.digest] = old, Encrypted(retired, to.wrap(retired.encode()))
        for digest, manifest in manifests.items():
            self._open(self._tagged[digest], manifest)
        self._check_indexes(manifests)

    def run(self) -> int:
        """Move every tag, delete the old manifests, and return the number of bundles."""
        moved: dict[str, oci.Descriptor] = {}
        manifests = self._manifests(self._tagged)
        with report.progress("Rewrapping", sum(len(self._tagged[e].data) for e in manifests)) as go:
            for digest, manifest in manifests.items():
                moved[digest] = self._move_manifest(self._tagged[digest], manifest)
                go(len(self._tagged[digest].data))
        for digest, (index, _, _) in self._tagged.items():
            if isinstance(index, oci.Index) and moved.keys() & {e.digest for e in index.manifests}:
                entries = (
                    replace(each, digest=new.digest, size=new.size)
                    if (new := moved.get(each.digest))
                    else each
                    for each in index.manifests
                )
                data = oci.encode(replace(index, manifests=tuple(entries)))
                moved[digest] = self._move_tags(self._tagged[digest], data)
        self._delete_old(list(moved))
        return len(manifests)

    def _read_bundles(self) -> dict[str, Tagged]:
        tags = (tag for tag in self._store.tags() if not tag.startswith(ATTACHMENT_PREFIX))
        return read_tags(self._store, tags)

    @staticmethod
    def _manifests(tagged: dict[str, Tagged]) -> dict[str, oci.Manifest]:
        return {
            digest: document
            for digest, (document, _, _) in tagged.items()
            if isinstance(document, oci.Manifest) and is_bundle(document)
        }

    def _check_indexes(self, manifests: dict[str, oci.Manifest]) -> None:
        """smolpack tags each manifest of an index too, but another tool's copy may not have."""
        for index, tags, _ in self._tagged.values():
            for entry in index.manifests if isinstance(index, oci.Index) else ():
                if entry.digest not in manifests:
                    child = oci.decode_manifest(self._store.get_manifest(entry.digest))
                    if isinstance(child, oci.Index) or is_bundle(child):
                        raise UsageError(
                            f"the tag {tags[0]} lists a bundle that has no tag of its own",
                            "Push that tag again with smolpack first.",
                        )

    def _open(self, tagged: Tagged, manifest: oci.Manifest) -> tuple[OpenedBundle, Encrypted]:
        blob = key_blob(manifest)
        assert blob is not None
        old, new = self.ciphers[blob.digest]
        address = self._address.at(tag=tagged.tags[0])
        remote = RemoteChunks(self._source, manifest, str(address), old)
        bundle = OpenedBundle(self._library, remote.read_config(), remote)
        documents = (*self._indexes_above(oci.digest_of(tagged.data))[:1], tagged.data)
        bundle.source = BundleSource(self._source, address, documents, old)
        return bundle, new

    def _move_manifest(self, tagged: Tagged, manifest: oci.Manifest) -> oci.Descriptor:
        bundle, cipher = self._open(tagged, manifest)
        old, wrapped = key_blob(manifest), cipher.wrapped_key
        assert old is not None
        new = replace(old, digest=oci.digest_of(wrapped), size=len(wrapped))
        ensure_blob(self._store, new, lambda: [wrapped])
        layers = tuple(new if each == old else each for each in manifest.layers or ())
        data = oci.encode(replace(manifest, layers=layers))
        carry = AttestingAttacher([bundle], None)
        carry(self._store, oci.describe_manifest(data), data, [bundle], cipher)
        return self._move_tags(tagged, data)

    def _indexes_above(self, digest: str) -> list[bytes]:
        return [
            data
            for index, _, data in self._tagged.values()
            if isinstance(index, oci.Index) and any(e.digest == digest for e in index.manifests)
        ]

    def _move_tags(self, tagged: Tagged, data: bytes) -> oci.Descriptor:
        described = oci.describe_manifest(data)
        for tag in tagged.tags:
            if self._store.get_manifest(tag) == tagged.data:  # or a push has just moved it
                self._store.put_manifest(described, data, tag)
        return described

    def _delete_old(self, digests: list[str]) -> None:
        """Delete what has the old wrapped keys, each index before the manifests that it lists."""
        tagged = read_tags(self._store, self._store.tags())
        unused = [each for each in digests if each not in tagged]
        try:
            Pruner(self._store, tagged).remove(unused[::-1])
        except DeleteRefusedError as error:
            raise TransferError(
                f"the tags have moved, but the old manifests can still be read by digest: {error}",
                "Delete the untagged manifests with the registry's own tools.",
            ) from None
        ours = {oci.digest_of(new.wrapped_key) for _, new in self.ciphers.values()}
        for digest, manifest in self._manifests(tagged).items():
            if (blob := key_blob(manifest)) is None or blob.digest not in ours:
                raise Error(
                    f"the tag {tagged[digest].tags[0]} was pushed meanwhile, and has not changed",
                    "Stop whatever pushes there, and run rekey again.",
                )
