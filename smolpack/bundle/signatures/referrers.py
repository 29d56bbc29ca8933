"""Reads and writes signatures in a store.

A signature is stored in one of cosign's two locations (a referrer or a `.sig` tag), or in a
carrier: a smolpack referrer that also holds the documents that were signed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from smolpack.bundle.cipher import PLAIN, SIGNATURE, Cipher
from smolpack.format.manifest import IMAGE_CONFIG_TYPE
from smolpack.limits import (
    MAX_REFERRERS,
    MAX_SEALED_SIGNATURE,
    MAX_SIGNATURE,
    MAX_SIGNED_BYTES,
    MAX_SIGNED_DOCUMENTS,
)
from smolpack.support import report
from smolpack.trust.signature import (
    PREDICATE_TYPE,
    SIGSTORE_TYPE,
    SIMPLE_TYPE,
    Form,
    Signature,
    decode_carried,
    encode_carried,
)
from smolpack_registry import oci
from smolpack_registry.errors import CorruptError, MissingError, RefusedError
from smolpack_registry.store import Sink, Source, ensure_blob, fetch_blob

PREDICATE_ANNOTATION = "dev.sigstore.bundle.predicateType"

_CARRIER_TYPE = "application/vnd.smolpack.signature.v1"
_ROLE = "vnd.smolpack.signature.role"  # identifies a carrier even with image media types
_DOCUMENT = "document"
_ENCRYPTED = "sealed"
_SALT = "vnd.smolpack.signature.salt"
_ENCRYPTED_TYPE = "application/vnd.smolpack.encrypted.signature.v1"
_DETACHED = "dev.cosignproject.cosign/signature"
_CARRIED_TYPE = "application/vnd.smolpack.signature.blob.v1+json"
_EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
_IMAGE_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"
_FORMS: dict[str, Form] = {"sigstore": "sigstore", "simple": "simple"}

# Anyone who can push can attach anything, so one bad attachment must not hide the others.
JUNK = (CorruptError, MissingError)


def read_signatures(
    source: Source, documents: tuple[bytes, ...], bundle_id: str, cipher: Cipher
) -> Iterator[Signature]:
    """Yield the signatures attached to `documents[0]`. The other documents lead to the bundle."""
    salt = cipher.salt(bundle_id)
    digest = oci.digest_of(documents[0])
    for manifest in read_referrers(source, digest):
        with suppress(*JUNK):
            layers = manifest.layers or ()
            if len(layers) == 1 and layers[0].media_type == SIGSTORE_TYPE:
                yield _read_blob(source, "sigstore", layers[0], documents, salt)
            elif layers and (form := _FORMS.get(role_of(layers[0]))):
                yield _read_blob(source, form, layers[0], *read_chain(source, layers))
            elif layers and role_of(layers[0]) == _ENCRYPTED and cipher.wrapped_key:
                encrypted = fetch_blob(source, layers[0], MAX_SEALED_SIGNATURE)
                yield decode_carried(bytes(cipher.decrypt(SIGNATURE, encrypted) or b""))
    for layer in _listed(lambda: _layers(source, _simple_tag(digest)), digest):
        if layer.media_type == SIMPLE_TYPE:
            with suppress(*JUNK):
                yield _read_blob(source, "simple", layer, documents, salt)


def read_referrers(source: Source, digest: str, what: str = "signatures") -> Iterator[oci.Manifest]:
    for referrer in _listed(lambda: source.referrers(digest), digest, what):
        with suppress(*JUNK):
            yield oci.decode(source.get_manifest(referrer.digest), oci.Manifest, "a manifest")


def signs(document: oci.Manifest | oci.Index | None, subject: str, *, is_simple: bool) -> bool:
    """Return whether a manifest is a signature or an attestation of `subject`.

    A referrers list can name any manifest, so the manifest itself is checked.
    """
    if not isinstance(document, oci.Manifest) or not document.layers:
        return False
    if is_simple and document.subject is None:
        return all(layer.media_type == SIMPLE_TYPE for layer in document.layers)
    first = document.layers[0]
    return (document.subject is not None and document.subject.digest == subject) and (
        first.media_type in (SIGSTORE_TYPE, SIMPLE_TYPE) or _ROLE in (first.annotations or {})
    )


def _listed(
    fetch: Callable[[], Sequence[oci.Descriptor]], digest: str, what: str = "signatures"
) -> Sequence[oci.Descriptor]:
    try:
        entries = fetch()
    except MissingError:
        return ()
    except (CorruptError, RefusedError) as error:
        report.note(f"cannot list some {what} of {digest[:19]}: {error}")
        return ()
    if len(entries) > MAX_REFERRERS:
        report.note(f"{digest[:19]} has {len(entries)} attachments; reading only {MAX_REFERRERS}")
    return entries[:MAX_REFERRERS]


def _layers(source: Source, reference: str) -> tuple[oci.Descriptor, ...]:
    return oci.decode(source.get_manifest(reference), oci.Manifest, "a manifest").layers or ()


def _annotation(layer: oci.Descriptor, name: str) -> str:
    return (layer.annotations or {}).get(name, "")


def role_of(layer: oci.Descriptor) -> str:
    return _annotation(layer, _ROLE)


def read_chain(source: Source, layers: Sequence[oci.Descriptor]) -> tuple[tuple[bytes, ...], bytes]:
    """Return a carrier's documents and its salt."""
    return _read_documents(source, layers[1:]), _read_salt(layers[0])


def _read_blob(
    source: Source, form: Form, layer: oci.Descriptor, documents: tuple[bytes, ...], salt: bytes
) -> Signature:
    detached = _annotation(layer, _DETACHED) if form == "simple" else ""
    return Signature(form, fetch_blob(source, layer, MAX_SIGNATURE), detached, documents, salt)


def _read_salt(layer: oci.Descriptor) -> bytes:
    try:
        return bytes.fromhex(_annotation(layer, _SALT))
    except ValueError:
        raise CorruptError("a signature carrier's salt is not hexadecimal") from None


def _read_documents(source: Source, layers: Sequence[oci.Descriptor]) -> tuple[bytes, ...]:
    blobs = [each for each in layers if role_of(each) == _DOCUMENT]
    if len(blobs) > MAX_SIGNED_DOCUMENTS or sum(blob.size for blob in blobs) > MAX_SIGNED_BYTES:
        raise CorruptError("a signature carrier exceeds the size limit")
    return tuple(fetch_blob(source, blob, MAX_SIGNED_BYTES) for blob in blobs)


def _simple_tag(digest: str) -> str:
    return oci.referrers_tag(digest) + ".sig"


def write_signature(
    sink: Sink, subject: oci.Descriptor, signature: Signature, cipher: Cipher = PLAIN
) -> None:
    """Store a signature where cosign looks if it signs `subject` itself, or else in a carrier."""
    subject = oci.Descriptor(subject.media_type, subject.digest, subject.size)
    if signature.digest == subject.digest:
        try:
            if signature.form == "sigstore":
                annotations = {PREDICATE_ANNOTATION: PREDICATE_TYPE}
                return write_sigstore(sink, subject, signature.blob, annotations)
            if source := sink.as_source():  # a file has one tag, which is the bundle's
                return _write_simple(sink, source, signature)
        except (RefusedError, CorruptError) as error:
            _carry(sink, subject, signature, cipher)
            return report.note(f"a signature is visible to smolpack but not to cosign: {error}")
    return _carry(sink, subject, signature, cipher)


def write_sigstore(
    sink: Sink, subject: oci.Descriptor, blob: bytes, annotations: dict[str, str]
) -> None:
    config, layer = _put(sink, _EMPTY_TYPE, b"{}"), _put(sink, SIGSTORE_TYPE, blob)
    annotations = {"dev.sigstore.bundle.content": "dsse-envelope", **annotations}
    manifest = oci.Manifest(2, config, (layer,), oci.MANIFEST, SIGSTORE_TYPE, annotations, subject)
    _put_manifest(sink, manifest)


def _write_simple(sink: Sink, source: Source, signature: Signature) -> None:
    tag = _simple_tag(signature.digest)
    try:
        layers = _layers(source, tag)
    except MissingError:
        layers = ()
    layer = _put(sink, SIMPLE_TYPE, signature.blob, {_DETACHED: signature.detached})
    present = {(each.digest, _annotation(each, _DETACHED)) for each in layers}
    if (layer.digest, signature.detached) not in present:
        layers = (*layers, layer)
        rootfs = {"type": "layers", "diff_ids": [each.digest for each in layers]}
        image = oci.encode({"architecture": "", "os": "", "config": {}, "rootfs": rootfs})
        config = _put(sink, IMAGE_CONFIG_TYPE, image)
        _put_manifest(sink, oci.Manifest(2, config, layers, oci.MANIFEST), tag)


def _carry(sink: Sink, subject: oci.Descriptor, signature: Signature, cipher: Cipher) -> None:
    if cipher.wrapped_key:  # the documents or the salt would reveal the bundle's id
        encrypted = cipher.encrypt(SIGNATURE, encode_carried(signature))
        write_carrier(sink, subject, [put_sealed(sink, encrypted, _ENCRYPTED)])
    else:
        write_carrier(sink, subject, put_carried(sink, signature, signature.form))


def put_sealed(sink: Sink, encrypted: bytes, role: str) -> oci.Descriptor:
    return _put(sink, _ENCRYPTED_TYPE, encrypted, {_ROLE: role})


def put_in_role(sink: Sink, data: bytes, role: str) -> oci.Descriptor:
    return _put(sink, "application/octet-stream", data, {_ROLE: role})


def put_carried(sink: Sink, signature: Signature, role: str) -> tuple[oci.Descriptor, ...]:
    fields = {_ROLE: role, _DETACHED: signature.detached, _SALT: signature.salt.hex()}
    return (
        _put(
            sink,
            _CARRIED_TYPE,
            signature.blob,
            {key: value for key, value in fields.items() if value},
        ),
        *(_put(sink, _CARRIED_TYPE, each, {_ROLE: _DOCUMENT}) for each in signature.documents),
    )


def write_carrier(sink: Sink, subject: oci.Descriptor, layers: Sequence[oci.Descriptor]) -> None:
    config = _put(sink, _EMPTY_TYPE, b"{}")
    manifest = oci.Manifest(2, config, tuple(layers), oci.MANIFEST, _CARRIER_TYPE, subject=subject)
    try:
        _put_manifest(sink, manifest)
    except RefusedError:  # some registries accept only image media types
        plain = tuple(replace(each, media_type=_IMAGE_LAYER_TYPE) for each in layers)
        config = replace(config, media_type=IMAGE_CONFIG_TYPE)
        _put_manifest(sink, replace(manifest, config=config, layers=plain, artifact_type=None))


def _put(
    sink: Sink, media_type: str, data: bytes, annotations: dict[str, str] | None = None
) -> oci.Descriptor:
    blob = oci.describe(media_type, data)
    ensure_blob(sink, blob, lambda: [data])
    return replace(blob, annotations=annotations)


def _put_manifest(sink: Sink, manifest: oci.Manifest, tag: str | None = None) -> None:
    data = oci.encode(manifest)
    descriptor = replace(
        oci.describe(oci.MANIFEST, data),
        artifact_type=manifest.artifact_type,
        annotations=manifest.annotations,
    )
    sink.put_manifest(descriptor, data, tag)
