"""Changes an input at random. It knows of sections and of JSON, which libFuzzer's own does not."""

import json

from fuzz.target import CUT

_NUMBERS = (0, 1, 2, 12, 127, 128, 255, 4095, 4096, 0x7FFF, 0xFFFF, 1 << 31, 1 << 62, -1, -2)
_VALUES = (
    *(None, True, False, 0, 1, -1, 65536, 1 << 44, 1 << 64, 0.5, 1e308, [], {}, [[]], [None], [""]),
    *("", " ", ".", "..", "/", "../x", "a\0b", "\x1b[2J", "\ud800", "\u0130", "-1", "x" * 300),
    *("sha256:" + "0" * 64, "::/0", "192.0.2.0/33", "*", "=", "9" * 30),
)


def mutated(data, random):
    parts = data.split(CUT)
    for _ in range(random.choice((1, 1, 1, 2, 4))):
        at = random.randrange(len(parts))
        parts[at] = _as_json(parts[at], random) or _as_bytes(bytearray(parts[at]), random)
    return CUT.join(parts)


def _as_bytes(data, random):
    """Mostly in place, and near a byte that is not zero, since the rest is often padding."""
    tries = [random.randrange(len(data) or 1) for _ in range(8)]
    at = next((each for each in tries if any(data[each : each + 2])), tries[0])
    width = random.choice((1, 1, 2, 4, 8))
    match random.randrange(10):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + width]
        case 2:
            data[at:at] = data[tries[1] : tries[1] + width * width]
        case 3:
            data[at : at + width] = data[tries[1] : tries[1] + width]
        case 4 | 5 if data:
            data[at] ^= 1 << random.randrange(8)
        case 6:
            data[at : at + width] = bytes(random.choices(b"01279 ./-:", k=width))
        case _:
            number = random.choice(_NUMBERS) % (1 << 8 * width)
            at -= at % min(width, 4)
            data[at : at + width] = number.to_bytes(width, random.choice(("little", "big")))
    return bytes(data)


def _as_json(data, random):
    if not data.startswith((b"{", b"[")) or random.random() < 0.1:
        return None
    try:
        places = list(_places(document := json.loads(data)))
    except (ValueError, RecursionError):
        return None
    if not places:
        return None
    (holder, key), (other, other_key) = random.choices(places, k=2)
    match random.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 2 if isinstance(holder[key], str):
            text = bytearray(holder[key].encode(errors="replace"))
            holder[key] = _as_bytes(text, random).decode("latin-1")
        case _:
            holder[key] = random.choice(_VALUES)
    return json.dumps(document).encode()


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
