"""Secrets and credentials, as flags and Smolfiles give them. The parsers raise ValueError."""

import hashlib
import itertools
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec.structs import replace

from smolpack.limits import MAX_CREDENTIALS
from smolpack.smolfile.syntax import check_variable_name, is_host_name, matches_host
from smolpack.smolfile.values import Text, Texts, Value

PLACEHOLDER = r"SMOL_PLACEHOLDER_[A-Z0-9_]{1,64}?_[0-9a-f]{32}"
USUAL_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")

_TOKEN = r"[a-z0-9!#$%&'*+.^_`|~-]{1,128}"
# Servers route or frame a request by these, or commonly log them or send them back.
_UNSAFE_HEADERS = re.compile(
    r"host|cookie|connection|keep-alive|te|trailer|upgrade|expect|via|forwarded|origin|referer"
    r"|user-agent|(.*-)?range|(accept|content|transfer|proxy|access-control|x-forwarded)(-.*)?"
    r"|x-(original|rewrite|http|host|method|request|correlation)(-.*)?"
    r"|sec-websocket-(key|version|extensions)"
)


class Secret(Value, frozen=True):
    """Where to find a secret on the host. This never contains the secret's value.

    Attributes:
        name: The name of the environment variable in the guest.
        source: The kind of source. A `keychain` secret is never granted, and only a flag can give
            a `cmd`.
        key: The host's variable name, file path, keychain entry or shell command.
    """

    name: Text
    source: Literal["env", "file", "keychain", "cmd"]
    key: Text


class Credential(Value, frozen=True, omit_defaults=False):
    """A key that the host adds to a guest's HTTPS requests. This never contains its value.

    Attributes:
        name: The name that logs and flags use for it.
        variable: The variable in the guest that holds its placeholder. It may be empty if
            `set_header` is given.
        hosts: The hosts that may receive it, each as a name, or as `*.` and a domain.
        methods: The HTTP methods that may use it.
        in_header: Whether its placeholder is replaced in headers.
        in_body: Whether its placeholder is replaced in URL-encoded forms.
        set_header: A header that is set to its whole value in every request, or None.
        source: Where the host finds the value. It is None in a request.
    """

    name: Text
    variable: Text = ""
    hosts: Texts = ()
    methods: Texts = USUAL_METHODS
    in_header: bool = True
    in_body: bool = False
    set_header: Text | None = None
    source: Secret | None = None

    @property
    def placeholder(self) -> str:
        """The text that the guest uses in place of the value. It depends only on the name."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:32]
        return f"SMOL_PLACEHOLDER_{_as_word(self.name)}_{digest}"

    @property
    def secret_name(self) -> str:
        """The name of the secret, or else of the host's variable, that has its value."""
        return self.variable or _as_word(self.name)


def _as_word(name: str) -> str:
    return re.sub(r"[^A-Z0-9]", "_", name.upper())


def is_bound(credential: Credential, host: str) -> bool:
    return any(matches_host(each, host) for each in credential.hosts)


def may_carry_credential(header: str) -> bool:
    return not _UNSAFE_HEADERS.fullmatch(header.replace("_", "-"))


def parse_source(name: str, text: str) -> Secret | None:
    """Parse `env:VARIABLE`, `file:PATH` or `cmd:COMMAND`. Return None for any other text."""
    source, _, key = text.partition(":")
    if source in ("env", "file", "cmd") and key.strip() and "\0" not in key:
        return Secret(name, source, key)  # type: ignore[arg-type]
    return None


def parse_secret(text: str) -> Secret:
    name, _, source = text.partition("=")
    if not (secret := parse_source(name, source)):
        # Not quoted, in case it is the secret itself.
        raise ValueError(
            "a secret is given as NAME=env:VARIABLE, NAME=file:PATH or NAME=cmd:COMMAND"
        )
    check_variable_name(name)
    return secret


def parse_credential(text: str) -> Credential:
    match = re.fullmatch(r"([^=@]*)=([A-Za-z_]\w*)@([^:@]*)((?::[^:]*)*)", text, re.ASCII)
    if not match:
        raise ValueError(  # not quoted, in case it has the value
            "a credential is given as NAME=VARIABLE@HOST[,HOST][:body][:set-header=HEADER]"
        )
    options = dict(each.partition("=")[::2] for each in match[4].split(":")[1:])
    if options.keys() - {"body", "set-header"} or options.get("body"):
        raise ValueError(
            "only :body and :set-header=HEADER may follow a credential's hosts, which have no "
            "scheme or port"
        )
    hosts, header = tuple(each.strip() for each in match[3].split(",")), options.get("set-header")
    return check_credential(
        Credential(match[1], match[2], hosts, in_body="body" in options, set_header=header)
    )


def credential_of(table: Mapping[str, Any]) -> Credential:
    """Convert an entry of `network.credentials` whose values have the right types."""
    if missing := [key for key in ("name", "allowed_hosts") if key not in table]:
        raise ValueError(f"a credential needs `{missing[0]}`")
    location = table.get("injection_location", {})
    credential = Credential(
        table["name"],
        table.get("environment_variable", ""),
        tuple(table["allowed_hosts"]),
        tuple(table.get("methods", USUAL_METHODS)),
        location.get("header", True),
        location.get("body", False),
        table.get("set_header"),
    )
    return check_credential(credential)


def check_credential(credential: Credential) -> Credential:
    """Return it with its hosts and its header in lower case, and its methods in upper case."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name := credential.name):
        raise ValueError("a credential's name has 1 to 64 letters, digits, `_`, `-` and `.`")
    header = credential.set_header and credential.set_header.lower()
    if credential.variable:
        check_variable_name(credential.variable)
    elif header is None:
        raise ValueError(f"the credential {name} needs `environment_variable` or `set_header`")
    if header is not None and not (re.fullmatch(_TOKEN, header) and may_carry_credential(header)):
        raise ValueError(f"{header!r} is not the name of a header that can hold a key")
    if not (credential.in_header or (credential.in_body and header is None)):
        raise ValueError(f"the `injection_location` of {name} must allow the header that it needs")
    if not (credential.hosts and credential.methods):
        raise ValueError(f"the credential {name} needs at least one host and one method")
    hosts = dict.fromkeys(check_bound_host(each).lower() for each in credential.hosts)
    methods = tuple(check_method(each).upper() for each in credential.methods)
    methods = USUAL_METHODS if methods == USUAL_METHODS else methods  # so that a config omits it
    return replace(credential, hosts=tuple(hosts), methods=methods, set_header=header)


def check_bound_host(text: str) -> str:
    domain = text.removeprefix("*.")
    is_name = is_host_name(domain) and not re.search(r"(\A|\.)[0-9]*\Z", domain)
    if not is_name or (domain != text and "." not in domain):
        raise ValueError(
            f"{text!r} is not a host name, or *. before a domain such as example.com; "
            "a credential cannot go to an address, a scheme or a port"
        )
    return text


def check_method(text: str) -> str:
    # TRACE would send the value back, and CONNECT would send it on.
    if not re.fullmatch(r"[A-Za-z-]{1,32}", text) or text.upper() in ("TRACE", "TRACK", "CONNECT"):
        raise ValueError(f"{text!r} is not an HTTP method that can use a credential")
    return text


def check_together(credentials: Collection[Credential]) -> None:
    if len(credentials) > MAX_CREDENTIALS:
        raise ValueError(f"a machine can have at most {MAX_CREDENTIALS} credentials")
    for one, other in itertools.combinations(credentials, 2):
        both = f"the credentials {one.name} and {other.name}"
        if one.name == other.name:
            raise ValueError(f"two credentials are called {one.name}")
        if one.secret_name == other.secret_name:
            raise ValueError(f"{both} have the same variable, {one.secret_name}")
        overlap = (is_bound(a, host) for a, b in ((one, other), (other, one)) for host in b.hosts)
        if one.set_header and one.set_header == other.set_header and any(overlap):
            raise ValueError(f"{both} set the same header for the same host")
