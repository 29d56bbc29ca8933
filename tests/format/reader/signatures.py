"""spec/trust.md, and the signatures of spec/encryption.md."""

import contextlib
from base64 import b64decode
from itertools import pairwise
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from .rules import (
    ID,
    RefusedError,
    annotation,
    digest_of,
    limit,
    media_type,
    parse,
    require,
    within,
)
from .seals import SEALED_CONFIG, keyed_id

SIGSTORE = "application/vnd.dev.sigstore.bundle.v0.3+json"
SIMPLE = "application/vnd.dev.cosign.simplesigning.v1+json"
DETACHED = "dev.cosignproject.cosign/signature"
ROLE = "vnd.smolpack.signature.role"


class Candidate(NamedTuple):
    form: str
    blob: bytes
    detached: str | None
    documents: list[bytes]
    salt: bytes | None


def signers(bundle, keys):
    """Those of the PEM public keys that signed the bundle."""
    found = set()
    for candidate in _candidates(bundle):
        for key in keys:
            with _skipping():
                message, signature = _message(candidate, bundle.id)
                load_pem_public_key(key).verify(signature, message, ECDSA(SHA256()))
                found.add(key)
    return [key for key in keys if key in found]


def _skipping():
    malformed = (LookupError, TypeError, ValueError, AttributeError)
    return contextlib.suppress(RefusedError, InvalidSignature, *malformed)


def _decode(text):
    return b64decode(text, validate=True)


def _candidates(bundle):
    store, most = bundle.store, limit("Referrers read")
    for position, document in enumerate(bundle.trail):
        digest, below = digest_of(document), bundle.trail[position:]
        for entry in store.named(digest.replace(":", "-") + ".sig"):
            with _skipping():
                for layer in parse(store.blob(entry))["layers"][:most]:
                    with _skipping():
                        require(layer["mediaType"] == SIMPLE, "another type")
                        detached = annotation(layer, DETACHED)
                        yield Candidate("simple", store.blob(layer), detached, below, bundle.salt)
        for referrer in list(_referrers(store, digest))[:most]:
            with _skipping():
                yield _from_referrer(bundle, referrer["layers"], below)


def _referrers(store, digest):
    listed = store.named(None)
    for entry in store.named(digest.replace(":", "-")):
        with _skipping():
            listed += parse(store.document(entry))["manifests"]
    for entry in listed:
        with _skipping():
            referrer = parse(store.document(entry))
            if referrer["subject"]["digest"] == digest:
                yield referrer


def _from_referrer(bundle, layers, below):
    first, blob = layers[0], bundle.store.blob(layers[0])
    role = annotation(first, ROLE)
    if len(layers) == 1 and first["mediaType"] == SIGSTORE:
        return Candidate("sigstore", blob, None, below, bundle.salt)
    if role == "sealed" and bundle.key:
        within(len(blob), "Bytes in a sealed signature")
        inner = parse(bundle.unseal(b"signature", blob))
        return Candidate(
            inner["form"],
            _decode(inner["blob"]),
            inner.get("detached"),
            [_decode(each) for each in inner["documents"]],
            inner.get("salt") and _decode(inner["salt"]),
        )
    documents = [
        bundle.store.blob(layer) for layer in layers[1:] if annotation(layer, ROLE) == "document"
    ]
    salt = annotation(first, "vnd.smolpack.signature.salt")
    return Candidate(
        role, blob, annotation(first, DETACHED), documents, salt and bytes.fromhex(salt)
    )


def _message(candidate, bundle_id):
    """Steps 1 to 4 of "Verifying". Returns the message and its signature, for step 5."""
    documents = candidate.documents
    within(len(candidate.blob) + len(candidate.detached or ""), "Bytes in a blob")
    within(len(documents), "Documents in a candidate")
    within(sum(map(len, documents)), "Bytes in a candidate's documents")
    message, signature, digests = {"sigstore": _sigstore, "simple": _simple}[candidate.form](
        candidate
    )
    require(digest_of(documents[0]) in digests, "it signs something else")
    for index, below in pairwise(documents):
        entries = _document(index, "manifests", but_not="layers")["manifests"]
        require(digest_of(below) in [entry["digest"] for entry in entries], "a broken chain")
    manifest = _document(documents[-1], "config", but_not="manifests")
    if not candidate.salt:
        named = annotation(manifest, ID) == manifest["config"]["digest"] == bundle_id
    else:
        named = (
            media_type(manifest["config"]) == SEALED_CONFIG
            and len(candidate.salt) == 32
            and annotation(manifest, ID) == keyed_id(candidate.salt, bundle_id)
        )
    require(named, "it names another bundle")
    return message, signature


def _document(data, has, but_not):
    document = parse(data)
    require({"schemaVersion", has} <= document.keys() and but_not not in document, "its kind")
    descriptors = [*document.get("manifests", []), *document.get("layers", [])]
    for descriptor in descriptors + ([document["config"]] if "config" in document else []):
        require({"mediaType", "digest", "size"} <= descriptor.keys(), "a descriptor")
    return document


def _sigstore(candidate):
    outer = parse(candidate.blob)
    envelope = outer["dsseEnvelope"]
    payload, (signature,) = _decode(envelope["payload"]), envelope["signatures"]
    statement = parse(payload)
    require(
        outer["mediaType"] == SIGSTORE
        and envelope["payloadType"] == "application/vnd.in-toto+json"
        and statement["_type"] == "https://in-toto.io/Statement/v1"
        and statement["predicateType"] == "https://sigstore.dev/cosign/sign/v1",
        "not a signature",
    )
    digests = [f"sha256:{each['digest'].get('sha256')}" for each in statement["subject"]]
    message = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload)
    return message, _decode(signature["sig"]), digests


def _simple(candidate):
    critical = parse(candidate.blob)["critical"]
    require(critical["type"] == "cosign container image signature", "not a signature")
    digest = critical["image"]["docker-manifest-digest"]
    return candidate.blob, _decode(candidate.detached), [digest]
