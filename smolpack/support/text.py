"""Format and parse text for people: names, sizes, durations and timestamps."""

import re
import time

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_TERM = r"([0-9]{1,9}(?:\.[0-9]+)?)(ms|s|m|h|d|$)"


def printable(text: str | bytes) -> str:
    """Escape terminal control characters. Use this on any text from a bundle, image or guest."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character in "\n\t" else ascii(character)[1:-1]
        for character in text
    )


def one_line(name: str) -> str:
    """Make a file name printable on one line, showing bytes that are not UTF-8 as escapes."""
    return printable(name.encode(errors="surrogateescape")).replace("\n", "\\n")


def short_id(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_duration(seconds: float) -> str:
    """Format a duration for `parse_duration`, in the largest unit that fits exactly."""
    unit = next((each for each in "dhm" if seconds and not seconds % _SECONDS[each]), "s")
    return f"{seconds / _SECONDS[unit]:g}{unit}"


def format_age(seconds: float) -> str:
    for unit, word in (("d", "day"), ("h", "hour"), ("m", "minute")):
        if (count := int(seconds // _SECONDS[unit])) > 0:
            return f"{format_count(count, word)} ago"
    return "just now"


def timestamp(seconds: float | None = None) -> str:
    """Format a time in UTC. The default is the current time."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def precise_timestamp() -> str:
    """Format the current time with milliseconds, so that checkpoints within a second sort."""
    seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
    return f"{timestamp(seconds)[:-1]}.{milliseconds:03}Z"


def parse_size(text: str) -> int:
    """Return the number of bytes in `500MB` or `1.5 GB`, which is how `format_size` writes them."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]?)(i?)b?", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 500MB or 10GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def parse_duration(text: str) -> float:
    """Return the number of seconds in `90`, `10s`, `5m` or `1h30m`."""
    if not re.fullmatch(f"(?:{_DURATION_TERM})+", text):
        raise ValueError(f"{text!r} is not a duration such as 30s, 5m or 2h")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_TERM, text))
