"""Parses the string values in Smolfiles and flags. Each parser raises ValueError on bad input."""

import posixpath
import re
from typing import NamedTuple

from smolpack.limits import MAX_OWNER

LOOPBACK = "127.0.0.1"

# Linux's numbers, in order from 1. The host's may differ.
_SIGNALS = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT "
    "CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_FIRST_REALTIME, _LAST_SIGNAL = 34, 64
_HOST_NAME = r"(?:[A-Za-z0-9_](?:[A-Za-z0-9_-]{0,62})\.)*[A-Za-z0-9_][A-Za-z0-9_-]{0,62}\.?"
# One element of a .dockerignore pattern: an escape, a class, or any other character.
_ELEMENT = r"\\(.)|\[(\^?+)((?:[^\\\]-](?:-[^\\\]-])?)+)\]|(.)"
_VOLUME = (
    r"(?P<host>(?:s3://)?[^:]+):(?P<guest>/[^:]*)(?::(?P<mode>ro|rw|staged))?(?P<early>:9p)?"
    r"(?::uid=(?P<uid>[0-9]+)(?:,gid=(?P<gid>[0-9]+))?)?(?(early)|(?P<late>:9p)?)"
)


class PortMapping(NamedTuple):
    host: range  # it starts at 0 for any free port
    guest: range
    protocol: str
    address: str = LOOPBACK

    @property
    def target(self) -> tuple[range, str]:
        return self.guest, self.protocol


class Volume(NamedTuple):
    host: str | None  # None keeps the folder on the machine's own disk
    guest: str
    mode: str = "rw"
    uid: int | None = None
    gid: int | None = None
    use_9p: bool = False


class Copy(NamedTuple):
    source: str
    destination: str


class Exclusion(NamedTuple):
    pieces: tuple[str, ...]  # for a Glob
    is_exception: bool


def parse_signal(text: str) -> int:
    name = text.upper().removeprefix("SIG")
    names = _SIGNALS.split()
    number = 0
    if name in names:
        number = names.index(name) + 1
    elif match := re.fullmatch(r"RTMIN(\+[0-9]+)?", name):
        number = _FIRST_REALTIME + int(match[1] or 0)
    elif match := re.fullmatch(r"RTMAX(-[0-9]+)?", name):
        number = _LAST_SIGNAL + int(match[1] or 0)
    elif re.fullmatch(r"[0-9]+", name):
        number = int(name)
    if not 1 <= number <= _LAST_SIGNAL:
        raise ValueError(f"{text!r} is not a signal, such as SIGTERM or '15'")
    return number


def signal_name(number: int) -> str:
    """Name a signal as `kill -l` does. The two that the C library reserves have only numbers."""
    names = _SIGNALS.split()
    if number <= len(names):
        return f"SIG{names[number - 1]}"
    if number < _FIRST_REALTIME:
        return str(number)
    above, below = number - _FIRST_REALTIME, _LAST_SIGNAL - number
    if above <= below:
        return f"SIGRTMIN+{above}" if above else "SIGRTMIN"
    return f"SIGRTMAX-{below}" if below else "SIGRTMAX"


def check_assignment(text: str) -> str:
    if not re.fullmatch(r"[^=\0]+=[^\0]*", text):
        raise ValueError(f"{text!r} is not NAME=value")
    return text


def check_label(text: str) -> str:
    if not re.fullmatch(r"[^=\s]+=.*", text) or not text.isprintable():
        raise ValueError(f"{text!r} is not KEY=value in printable text, with no space in the key")
    return text


def check_variable_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError(f"{text!r} is not a valid environment variable name")
    return text


def check_absolute(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f"{text!r} is not an absolute path")
    return text


def check_user(text: str) -> str:
    if not re.fullmatch(r"[^:\s]+(:[^:\s]+)?", text):
        raise ValueError(f"{text!r} is not a user's name or uid[:gid]")
    return text


def is_host_name(text: str) -> bool:
    return len(text) <= 254 and bool(re.fullmatch(_HOST_NAME, text))


def matches_host(pattern: str, name: str) -> bool:
    """Match a lower-case name. `*.example.com` matches every subdomain, but not the domain."""
    return name.endswith(pattern[1:]) if pattern.startswith("*.") else name == pattern


def check_host_name(text: str) -> str:
    if not is_host_name(_without_port(text)):
        raise ValueError(f"{text!r} is not NAME or NAME:PORT; leave out any scheme, path or *")
    return text


def check_host_pattern(text: str) -> str:
    if not is_host_name(_without_port(text).removeprefix("*.")):
        raise ValueError(f"{text!r} is not a host name, or *. before one, with an optional :PORT")
    return text


def _without_port(text: str) -> str:
    name, _, port = text.partition(":")
    return name if re.fullmatch(r"[1-9][0-9]{0,4}", port) and int(port) < 1 << 16 else text


def check_cidr(text: str) -> str:
    import ipaddress  # slow to import, and few machines have ranges

    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an address or a range such as 192.0.2.0/24") from None
    return text


def check_udp_rule(text: str) -> str:
    match = re.fullmatch(r"([0-9.]+(?:/[0-9]+)?|.*/[0-9]+):([0-9-]+)", text)
    check_cidr(match[1] if match else text)
    if match:
        _parse_port_range(match[2])
    return text


def parse_ports(text: str) -> PortMapping:
    mapping, slash, protocol = text.partition("/")
    if slash and protocol not in ("tcp", "udp"):
        raise ValueError(f"{text!r} must end in /tcp or /udp, or in neither")
    sides, address = mapping.split(":"), LOOPBACK
    if len(sides) > 2 or "." in mapping:
        address, *sides = sides
        octets = re.fullmatch(r"\.".join(["(0|[1-9][0-9]{0,2})"] * 4), address)
        if len(sides) != 2 or not octets or max(map(int, octets.groups())) > 255:
            raise ValueError(f"{text!r} is not [ADDRESS:]HOST:GUEST, with an IPv4 address")
    guest = _parse_port_range(sides[-1])
    host = range(1) if len(sides) == 2 and sides[0] == "0" else _parse_port_range(sides[0])
    if len(host) != len(guest):
        raise ValueError(f"the two ranges in {text!r} differ in length")
    return PortMapping(host, guest, protocol or "tcp", address)


def format_ports(mapping: PortMapping) -> str:
    sides = (
        f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0])
        for each in (mapping.host, mapping.guest)
    )
    address = [mapping.address] if mapping.address != LOOPBACK else []
    return ":".join([*address, *sides]) + "/udp" * (mapping.protocol == "udp")


def without_address(text: str) -> str:
    """Drop the address of a port's mapping, which means nothing on another host."""
    return text.partition(":")[2] if text.count(":") == 2 else text


def check_requested_ports(text: str) -> str:
    parse_ports(text)
    if without_address(text) != text:
        raise ValueError(f"{text!r} has an address, which only -p can grant")
    return text


def _parse_port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError(f"{text!r} is not a port from 1 to 65535, or an ascending range of them")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def parse_volume(text: str) -> Volume:
    if re.fullmatch(r"/[^:]*", text):
        return Volume(None, text)
    match = re.fullmatch(_VOLUME, text)
    if not match:
        raise ValueError(
            f"{text!r} is not HOST:/GUEST[:ro|rw|staged][:9p][:uid=N[,gid=N]] or /GUEST"
        )
    uid, gid = (None if number is None else int(number) for number in match.group("uid", "gid"))
    if max(uid or 0, gid or 0) > MAX_OWNER:
        raise ValueError(f"the owner in {text!r} is not an id from 0 to {MAX_OWNER}")
    mode, use_9p = match["mode"] or "rw", any(match.group("early", "late"))
    if use_9p and mode == "staged":
        raise ValueError(f"{text!r} is a copy on the machine's own disk, so it cannot use :9p")
    return Volume(match["host"], match["guest"], mode, uid, gid, use_9p)


def parse_copy(text: str) -> Copy:
    source, _, destination = text.partition(":/")
    if not source or ":/" not in text or ".." in destination.split("/"):
        raise ValueError(f"{text!r} is not SOURCE:/DESTINATION, with no `..` in the destination")
    return Copy(source, "/" + destination)


def parse_exclusion(text: str) -> Exclusion | None:
    """Parse a line of a .dockerignore. Return None for a comment or an empty line."""
    if text.startswith("#") or not text.strip():
        return None
    is_exception, pattern = text.strip().startswith("!"), text.strip().removeprefix("!").strip()
    path = posixpath.normpath(pattern).lstrip("/")
    if not pattern or path.split("/")[0] == "..":
        raise ValueError(f"{text!r} is not a pattern for files inside the folder")
    if re.search(r"[^/*\\]\*\*+[^*]", path):  # Docker lets that one span folders
        raise ValueError(f"{text!r} has ** inside a name; use * or /**/")

    def translate(element: re.Match[str]) -> str:
        escaped, negation, members, plain = element.groups()
        if plain in ("[", "\\"):
            raise ValueError(f"{text!r} has a malformed [ ], or ends a name with a backslash")
        if members:  # names never contain a slash, and it stops a `!` from negating the class
            return f"[{'!' if negation else '/'}{members}]"
        return plain or (f"[{escaped}]" if escaped in "*?[" else escaped)

    pieces = []
    for piece in path.split("/"):
        if piece.startswith("**") and piece != "**":  # Docker's `**.log` reaches any depth
            pieces.append("**")
        pieces.append(re.sub(_ELEMENT, translate, piece, flags=re.DOTALL))
    return Exclusion(tuple(pieces), is_exception)
