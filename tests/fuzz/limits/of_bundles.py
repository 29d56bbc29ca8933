"""The limits of the format, of keys, of signatures and of smolvm's files."""

import json
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import zstandard

import smolpack
from fuzz.limits.case import limit
from fuzz.target import descriptor_of
from helpers import LayoutMaker, digest, smolvm_files
from smolpack.bundle.cipher import PLAIN, Cipher
from smolpack.bundle.opened import BundleSource
from smolpack.bundle.remote_chunks import FrameLocation
from smolpack.bundle.signatures import referrers
from smolpack.bundle.signatures.signing import keep_signatures, kept_signatures
from smolpack.format import manifest as manifests
from smolpack.format.config import decode_config
from smolpack.format.index import HOLE, Extent, Page, decode_page, encode_page
from smolpack.format.packs import PackListing, compress, decode_table, encode_table, expand, name_of
from smolpack.format.part import Part
from smolpack.interop.manifest import Manifest
from smolpack.interop.members import Members, in_folder, read_index
from smolpack.interop.settings import read_settings
from smolpack.interop.smolvm_file import SmolvmFile
from smolpack.library.library import Library
from smolpack.stores import open_store, parse_address
from smolpack.transfer import read_hints
from smolpack.trust.age import Recipients
from smolpack.trust.rules import claim_on
from smolpack.trust.signature import Signature, read_claim
from smolpack_registry import oci

_DIGEST = digest(b"")


@limit("MAX_CHUNK", "does not match")
def chunk(size):
    expand(name_of(bytes(size)), compress(bytes(size)))


@limit("MAX_PLAIN_FRAME", "does not match")
def plain_frame(size):
    """Padded with empty blocks, which have three bytes each."""
    data = b"x" * (3 + size % 3)
    head, last = b"\x28\xb5\x2f\xfd\x20" + bytes([len(data)]), bytes([len(data) << 3 | 1, 0, 0])
    expand(name_of(data), head.ljust(size - 3 - len(data), b"\0") + last + data)


@limit("MAX_FRAME", "impossible size")
def frame(size):
    list(decode_table(encode_table([PackListing(_DIGEST, [(bytes(32), size)])])))


@limit("MAX_PAGE_ENTRIES", "malformed")
def page_entries(count):
    decode_page(encode_page(Page(0, [Extent(1, HOLE)] * count)))


@limit("MAX_INDEX_LEVEL", "levels deep")
def index_level(level):
    decode_page(encode_page(Page(level, [Extent(1, HOLE)])))


@limit("MAX_EXTENTS", "entries")
def extents(count):
    pages = {}

    def page(level, entries):
        data = encode_page(made := Page(level, entries))
        pages[name_of(data)] = data
        return Extent(made.size, name_of(data))

    one = Extent(1, name_of(b"x"))
    full, spare = page(1, [page(0, [one] * 1024)] * 1024), page(1, [page(0, [one])])
    Part(page(2, [full] * (count >> 20) + [spare] * (count % 2)), pages.get).survey()


def _config(parts=(), modules=()):
    part = {"size": 1, "index": _DIGEST}
    sizes = {"kernel": 1, "initramfs": 1, "rootfs": 1, **dict(parts)}
    document = {
        "format": 1,
        "requires": [],
        "kind": "machine",
        "settings": {},
        "platform": {"os": "linux", "architecture": "arm64"},
        "parts": {name: {**part, "size": size} for name, size in sizes.items()},
        "kit": {"release": "", "modules": {name: [] for name in modules}},
    }
    return json.dumps(document).encode()


limit("MAX_PART", "<= ")(lambda size: decode_config(_config({"rootfs": size})))
limit("MAX_KIT_PART", "larger")(lambda size: decode_config(_config({"kernel": size})))
limit("MAX_PARTS", "<= ")(
    lambda count: decode_config(_config((f"p{n}", 1) for n in range(3, count)))
)
limit("MAX_MODULES", "<= ")(lambda count: decode_config(_config(modules=map(str, range(count)))))
limit("MAX_CONFIG", "larger")(lambda size: decode_config(_config().ljust(size)))


def _open(blobs, config_type=manifests.CONFIG_TYPE):
    """The blobs are only listed, so none of them can be read."""
    layout = LayoutMaker("layout")
    config = layout.blob(config_type, _config())
    layers = [{"mediaType": kind, "digest": _DIGEST, "size": size} for kind, size in blobs]
    layout.tag(
        layout.manifest(config, layers, annotations={manifests.ID_ANNOTATION: config["digest"]})
    )
    smolpack.open("oci:layout")


limit("MAX_BLOBS", "blobs")(lambda count: _open([(manifests.PACK_TYPE, 1)] * (count - 1)))
limit("MAX_TABLES", "tables")(lambda count: _open([(manifests.TABLE_TYPE, 1)] * count))
limit("MAX_TABLE", "bytes of tables")(
    lambda size: _open([(manifests.TABLE_TYPE, n) for n in (1, size - 1)])
)


@limit("MAX_WRAPPED_KEY", "the limit is")
def wrapped_key(size):
    _open([(manifests.KEY_TYPE, size)], manifests.ENCRYPTED_TYPES.config)


@limit("MAX_KEY_FILE", "too large")
def key_file(size):
    Path("key").write_bytes(bytes(size))
    smolpack.load_key("key")


limit("MAX_RECIPIENTS", "at most")(lambda count: Recipients(map(str, range(count))))


limit("MAX_SIGNATURE", "larger than")(lambda size: read_claim(Signature("simple", bytes(size))))


def _claim(count=1, size=0):
    """A signature of `count` documents, of which the last is a manifest of `size` bytes."""

    def listing(data):
        return {"mediaType": manifests.CONFIG_TYPE, "digest": digest(data), "size": len(data)}

    fields = {"config": listing(b""), "annotations": {manifests.ID_ANNOTATION: _DIGEST}}
    documents = [json.dumps({"schemaVersion": 2, "layers": [], **fields}).encode().ljust(size)]
    while len(documents) < count:
        index = {"schemaVersion": 2, "manifests": [listing(documents[0])]}
        documents.insert(0, json.dumps(index).encode())
    image = {"docker-manifest-digest": digest(documents[0])}
    payload = {"critical": {"type": "cosign container image signature", "image": image}}
    signature = Signature("simple", json.dumps(payload).encode(), "AAAA", tuple(documents))
    if not claim_on(_DIGEST, signature):
        raise smolpack.UntrustedError("it does not count")


limit("MAX_SIGNED_DOCUMENTS", "does not count")(_claim)
limit("MAX_SIGNED_BYTES", "does not count")(lambda size: _claim(size=size))


def _kept_signatures(count, signer=None):
    library, bundle_id = Library.default(), digest(bytes(count))
    flood = [Signature("simple", b"%d" % number, "", (b"{}",)) for number in range(count)]
    keep_signatures(library, bundle_id, flood, signer)
    return len(kept_signatures(library, bundle_id))


limit("MAX_SIGNATURES")(_kept_signatures)
limit("MAX_SIGNATURES_BY_KEY")(lambda count: _kept_signatures(count, "a key"))


def _fetched_signatures(sizes):
    """Attaches a sealed signature of each size, and returns the sizes of those that are fetched."""
    fetched, cipher = [], Cipher()
    cipher.wrapped_key = b"key"
    attached = {digest(b"%d" % number): size for number, size in enumerate(sizes)}

    def carrier(reference):
        role = {referrers._ROLE: referrers._ENCRYPTED}
        layer = oci.Descriptor("", _DIGEST, attached.get(reference, 0), annotations=role)
        return oci.encode(oci.Manifest(2, layer, (layer,)))

    source = SimpleNamespace(
        referrers=lambda _: [oci.Descriptor("", each, 1) for each in attached],
        get_manifest=carrier,
        read_blob=lambda blob: fetched.append(blob.size) or [],
    )
    assert not list(referrers.read_signatures(source, (b"{}",), _DIGEST, cipher))
    return fetched


limit("MAX_REFERRERS")(lambda count: len(_fetched_signatures([1] * count)))
limit("MAX_SEALED_SIGNATURE")(lambda size: max(_fetched_signatures([size - 1, size])))


def _pack(payload=b"", manifest=b""):
    places = 0, 0, len(payload), len(payload), len(manifest)
    footer = struct.pack("<8sIQQQQQI8x", b"SMOLPACK", 4, *places, zlib.crc32(payload + manifest))
    with descriptor_of(payload + manifest + footer) as file, descriptor_of(b"", "out") as scratch:
        SmolvmFile(file, "it").unpack(scratch)


limit("MAX_SMOLVM_MANIFEST", "is over")(lambda size: _pack(manifest=bytes(size)))
limit("MAX_SMOLVM_UNPACKED", "holds more", lowered=1 << 20)(
    lambda size: _pack(zstandard.compress(bytes(size)))
)


def empty_frame(window):
    """A frame states its window as a power of two and some eighths of that."""
    stated = max(window.bit_length() - 11, 0) << 3 | window % 2
    return b"\x28\xb5\x2f\xfd\0" + bytes([stated]) + b"\1\0\0"


limit("MAX_SMOLVM_WINDOW", "too much memory")(lambda size: _pack(empty_frame(size)))


@limit("MAX_SMOLVM_INDEX", "is over", lowered=1000)
def smolvm_index(size):
    Path("checkpoint.json").write_bytes(bytes(size))
    read_index(Members(in_folder(Path()), "it"))


def _smolvm_manifest(**fields):
    return oci.convert(smolvm_files.manifest_of(**fields), Manifest, "it")


@limit("MAX_SMOLVM_RULES", "egress rules")
def smolvm_rules(count):
    rules = [{"action": "deny", "cidr": "192.0.2.1"}] * count
    read_settings(_smolvm_manifest(network=True, egress_rules=rules), "it")


@limit("MAX_SMOLVM_CHAIN", "<= ")
def smolvm_chain(count):
    files = [{"asset": smolvm_files.asset("disk", b""), "format": "qcow2"}] * count
    _smolvm_manifest(checkpoint={"disks": [{"role": "storage", "files": files}]})


@limit("MAX_READ_HINTS")
def _hints(count):
    sink = open_store(parse_address(f"oci:hints{count}"), write=True, plain_http=False)
    config = oci.describe("application/json", b"{}")
    sink.put_blob(config, lambda: [b"{}"])
    data = oci.encode(oci.Manifest(2, config, (), oci.MANIFEST))
    sink.put_manifest(subject := oci.describe_manifest(data), data, "latest")
    for number in range(count):
        layer = referrers.put_in_role(sink, bytes([number]) * 32, "reads")
        referrers.write_carrier(sink, subject, [layer])
    return len(list(read_hints.published(BundleSource(sink.as_source(), None, (data,), PLAIN))))


@limit("MAX_HINTED_BYTES")
def _hinted_bytes(size):
    hints = [[FrameLocation(0, 0, each, b"")] for each in (size // 2, size // 2, size % 2)]
    return sum(each.size for hint in read_hints.within_limit(hints) for each in hint)


limit("MAX_HINTED_CHUNKS")(lambda count: len(read_hints.decode(bytes(32 * count))))
