"""Puts credentials into a request's headers or form. This module does no I/O."""

import base64
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from urllib.parse import quote_plus, unquote_to_bytes

from smolpack.limits import MAX_PAST_VALUES, MAX_PLACEHOLDERS
from smolpack.network.interceptor.scrubbing import Form, Scrubber, forms_of
from smolpack.network.refusals import RefusedError
from smolpack.smolfile.credentials import PLACEHOLDER, Credential, is_bound, may_carry_credential
from smolpack.smolfile.syntax import matches_host

Headers = list[tuple[bytes, bytes]]

_PLACEHOLDER = re.compile(PLACEHOLDER.encode())
_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+)=*", re.IGNORECASE)
_FORM_TYPE = re.compile(rb"application/x-www-form-urlencoded *(;.*)?", re.IGNORECASE)
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
# These ask a server for another site, or for a response in pieces that cannot be searched.
_DROPPED = re.compile(
    rb"forwarded|x-(forwarded-|original-|http-)?(host|server)(-override)?|x-(original|rewrite)-url"
    rb"|(.*-)?range|accept-encoding|sec-websocket-extensions"
)
_KEPT = (b"content-range", b"x-goog-content-length-range")  # these describe an upload


def header_key(name: bytes) -> bytes:
    """Return a header's name as the most lenient servers see it."""
    return name.lower().replace(b"_", b"-")


class Vault:
    """A machine's credentials. It remembers their values, since a server may repeat one later.

    `read` returns a credential's present value, or raises RefusedError.
    """

    def __init__(self) -> None:
        self.credentials: Sequence[Credential] = ()
        self._read: Callable[[Credential], bytes] = lambda _: b""
        self._past: dict[tuple[str, tuple[str, ...]], dict[bytes, set[Form]]] = {}

    def replace(
        self, credentials: Sequence[Credential], read: Callable[[Credential], bytes]
    ) -> None:
        self.credentials, self._read = credentials, read
        self._refresh(credentials)

    def value(self, credential: Credential) -> bytes:
        value = self._read(credential)
        past = self._past.setdefault((credential.name, credential.hosts), {})
        past[value] = past.pop(value) if value in past else forms_of(value)
        if len(past) > MAX_PAST_VALUES:
            del past[next(iter(past))]
        return value

    def scrubber(self, host: str) -> Scrubber:
        self._refresh(each for each in self.credentials if is_bound(each, host))
        return Scrubber(
            form
            for (_, hosts), past in self._past.items()
            if any(matches_host(each, host) for each in hosts)
            for forms in past.values()
            for form in forms
        )

    def _refresh(self, credentials: Iterable[Credential]) -> None:
        for each in credentials:
            with suppress(RefusedError):
                self.value(each)


class Injection:
    """The changes to one request for a bound host. Its methods raise RefusedError."""

    def __init__(self, vault: Vault, host: str, method: bytes, headers: Headers) -> None:
        self._vault, self._host, self._given = vault, host, headers
        overrides = (value for name, value in headers if header_key(name) in _METHOD_OVERRIDES)
        self._methods = {each.decode("latin-1") for each in (method, *overrides)}
        self._by_placeholder = {each.placeholder.encode(): each for each in vault.credentials}
        self.used: dict[Credential, bytes] = {}
        self._uses = 0

    @property
    def wants_form(self) -> bool:
        bound = (each for each in self._vault.credentials if is_bound(each, self._host))
        types = [value for name, value in self._given if header_key(name) == b"content-type"]
        is_form = len(types) == 1 and _FORM_TYPE.fullmatch(types[0])
        return bool(is_form) and any(each.in_body for each in bound)

    def check_target(self, target: bytes) -> None:
        if _PLACEHOLDER.search(unquote_to_bytes(target)):
            raise RefusedError("a credential cannot go in a URL's path or query; send a header")

    def fill_headers(self, headers: Headers) -> Headers:
        fixed = {
            each.set_header.encode(): self._use(each)
            for each in self._vault.credentials
            if each.set_header and is_bound(each, self._host) and self._allows_method(each)
        }
        filled = [
            (name, self._fill_header(header_key(name).decode(), value))
            for name, value in headers
            if (key := header_key(name)) not in map(header_key, fixed)
            and (key in _KEPT or not _DROPPED.fullmatch(key))
        ]
        return [*filled, *fixed.items(), (b"Accept-Encoding", b"identity")]

    def fill_form(self, body: bytes) -> bytes:
        # A server that ignores the body could take any other kind for another request.
        is_encoded = re.fullmatch(rb"[!-~]*\r?\n?", body)

        def fill(found: re.Match[bytes]) -> bytes:
            credential = self._by_placeholder.get(found[0])
            if not (credential and credential.in_body and is_bound(credential, self._host)):
                return found[0]  # it is only text, as in any other body
            if not is_encoded:
                raise RefusedError("a form with a credential must be URL-encoded", 400)
            return quote_plus(self._use(credential)).encode()

        return _PLACEHOLDER.sub(fill, body)

    def _fill_header(self, name: str, value: bytes) -> bytes:
        def fill(found: re.Match[bytes]) -> bytes:
            credential = self._by_placeholder.get(found[0])
            if credential is None:
                raise RefusedError("the machine has no credential with that placeholder")
            if not is_bound(credential, self._host):
                raise RefusedError(f"the credential {credential.name} is not for this host")
            if not (credential.in_header and may_carry_credential(name)):
                raise RefusedError(f"the credential {credential.name} cannot go in that header")
            return self._use(credential)

        if name == "authorization" and (basic := _BASIC.fullmatch(value)):
            with suppress(ValueError):
                login = base64.b64decode(basic[2] + b"==")
                if _PLACEHOLDER.search(login):
                    return basic[1] + base64.b64encode(_PLACEHOLDER.sub(fill, login))
        return _PLACEHOLDER.sub(fill, value)

    def _allows_method(self, credential: Credential) -> bool:
        return self._methods.issubset(credential.methods)

    def _use(self, credential: Credential) -> bytes:
        if not self._allows_method(credential):
            allowed = ", ".join(credential.methods)
            raise RefusedError(f"the credential {credential.name} is only for {allowed}", 405)
        self._uses += 1
        if self._uses > MAX_PLACEHOLDERS:
            raise RefusedError("the request has too many placeholders", 400)
        if credential not in self.used:
            self.used[credential] = self._vault.value(credential)
        return self.used[credential]
