"""spec/README.md, "Reading a part": from a manifest to the bytes of each part."""

import json
from functools import cache

import jsonschema

from .chunks import HOLE, count_entries, decompress, table_rows, walk
from .rules import ID, SPEC, annotation, bytes_of, digest_of, media_type, parse, require, within
from .seals import SEALED_CONFIG, DataKey, keyed_id
from .store import Store

CONFIG = "application/vnd.smolpack.config.v1+json"
WRAPPED_KEY = "application/vnd.smolpack.encrypted.key.v1+age"
TABLE_AND_PACK = {
    CONFIG: ("application/vnd.smolpack.table.v1", "application/vnd.smolpack.pack.v1+zstd"),
    SEALED_CONFIG: (
        "application/vnd.smolpack.encrypted.table.v1",
        "application/vnd.smolpack.encrypted.pack.v1",
    ),
}
_DRAFT = jsonschema.Draft202012Validator
_STRICT_TYPES = _DRAFT.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
CONFIG_SCHEMA = jsonschema.validators.extend(_DRAFT, type_checker=_STRICT_TYPES)(
    json.loads((SPEC / "schemas/config.json").read_text())
)


def open_bundle(path, tag=None, architecture=None, identity=None):
    store = Store(path)
    bundle = Bundle(store, store.trail(tag, architecture), identity)
    found = bundle.config["platform"]["architecture"]
    require(architecture in (None, found), "the config is for another platform")
    return bundle


class Bundle:
    def __init__(self, store, trail, identity):
        self.store, self.trail, self.manifest = store, trail, parse(trail[-1])
        kind = media_type(self.manifest["config"])
        require(kind in TABLE_AND_PACK, "not a bundle")
        within(1 + len(self.manifest["layers"]), "Blobs in a manifest")
        self.key = self.salt = None
        if kind == SEALED_CONFIG:
            keys = self.layers(WRAPPED_KEY)
            require(len(keys) == 1, "there must be one wrapped key")
            self.key = DataKey(store.blob(keys[0]), identity)

        config = self.unseal(b"config", store.blob(self.manifest["config"]))
        self.id, self.config = digest_of(config), _parse_config(config)
        if self.key:
            self.salt = self.key.salt(self.id)
        stated = keyed_id(self.salt, self.id) if self.key else self.id
        require(annotation(self.manifest, ID) == stated, "the manifest states another id")

        tables, packs = map(self.layers, TABLE_AND_PACK[kind])
        within(len(tables), "Tables in a manifest")
        within(sum(table["size"] for table in tables), "Bytes in a manifest's tables")
        sizes = {pack["digest"]: pack["size"] for pack in packs}
        self.places = {}
        for table in tables:
            self.places.update(table_rows(self.unseal(b"table", store.blob(table)), sizes))

    def layers(self, kind):
        return [layer for layer in self.manifest["layers"] if media_type(layer) == kind]

    def unseal(self, label, data):
        return self.key.unseal(label, data) if self.key else data

    def chunk(self, name):
        require(name in self.places, "no table lists a chunk")
        pack, offset, size = self.places[name]
        frame = self.store.unchecked({"digest": pack})[offset : offset + size]
        return decompress(name, self.unseal(b"frame" + name, frame))

    def extents(self, part):
        """Yields the offset and the bytes of each chunk of a part. The rest is zeros."""
        part, offset = self.config["parts"][part], 0
        root = bytes_of(part["index"])
        pages = cache(self.chunk)
        for count in count_entries(pages, root, part["size"]).values():
            within(count, "Entries in one level")
        for size, name in walk(pages, root, part["size"]):
            if name != HOLE:
                data = self.chunk(name)
                require(len(data) == size, "a chunk is not of its entry's size")
                yield offset, data
            offset += size

    def read(self, part):
        whole = bytearray(self.config["parts"][part]["size"])
        for offset, data in self.extents(part):
            whole[offset : offset + len(data)] = data
        return bytes(whole)

    def check(self):
        for part in self.config["parts"]:
            for _ in self.extents(part):
                pass


def _parse_config(data):
    within(len(data), "Bytes in a config")
    config = parse(data)
    require(config.get("format") == 1 and type(config["format"]) is int, "an unknown format")
    require(config.get("requires") == [], "an unknown feature")
    for error in CONFIG_SCHEMA.iter_errors(config):
        require(False, f"{error.json_path}: {error.message}")
    return config
