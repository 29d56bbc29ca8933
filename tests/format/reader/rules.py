"""spec/README.md: the conventions and the limits."""

import hashlib
import json
import re
from pathlib import Path

SPEC = Path(__file__).parents[3] / "spec"
ID = "vnd.smolpack.bundle.id"


class RefusedError(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise RefusedError(rule)


def _limits():
    """Read from the pages, so that a wrong figure there fails a test."""
    text = "".join(page.read_text() for page in sorted(SPEC.glob("*.md")))
    rows = re.findall(r"^\| ([^|]+) \| (?:The first )?([\d,]+) \|$", text, re.MULTILINE)
    return {name: int(value.replace(",", "")) for name, value in rows}


LIMITS = _limits()


def limit(words):
    (value,) = (value for name, value in LIMITS.items() if name.startswith(words))
    return value


def within(value, words):
    require(value <= limit(words), f"limit: {words}")


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def bytes_of(digest):
    require(re.fullmatch("sha256:[0-9a-f]{64}", str(digest)), "a digest is SHA-256 in lower case")
    return bytes.fromhex(digest[7:])


def parse(data):
    def no_repeats(pairs):
        require(len(dict(pairs)) == len(pairs), "a key is repeated")
        return dict(pairs)

    try:
        value = json.loads(
            data.decode(),
            object_pairs_hook=no_repeats,
            parse_constant=lambda word: require(False, f"{word} is not JSON"),
        )
        json.dumps(value, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except ValueError as error:
        raise RefusedError(f"not JSON: {error}") from None
    require(isinstance(value, dict), "not a JSON object")
    return value


def annotation(holder, name):
    return (holder.get("annotations") or {}).get(name)


def media_type(descriptor):
    return annotation(descriptor, "vnd.smolpack.media-type") or descriptor["mediaType"]
