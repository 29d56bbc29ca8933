"""Our own values as JSON. Unlike msgspec's encoder, this carries text that is not valid UTF-8."""

import json
from typing import Any

import msgspec


def dump(value: object) -> bytes:
    """On one line."""
    return json.dumps(msgspec.to_builtins(value)).encode()


def load(data: bytes, kind: Any) -> Any:
    """Raises ValueError."""
    try:
        return msgspec.convert(json.loads(data), kind)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None
