"""HTTP connections for one registry: TLS, proxies, timeouts and redirects.

This module uses requests' adapters without a session, so it reads no ~/.netrc and keeps no cookies,
which would make Harbor demand CSRF tokens. Errors from requests contain full URLs, so they are
never chained.
"""

import ssl
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from smolpack_registry.client.answers import Answer, Site, site_of
from smolpack_registry.client.certificates import client_certificate, tls_context
from smolpack_registry.client.logs import log, muted_libraries, warn_once
from smolpack_registry.client.retries import (
    CutError,
    NoConnectionError,
    StallError,
    ThrottledError,
    TransientError,
    is_quota_spent,
    retry_after,
)
from smolpack_registry.errors import CorruptError, QuotaError, RefusedError, StoreError
from smolpack_registry.reference import is_loopback, login_name
from smolpack_registry.store import BlobContent

CONNECT_TIMEOUT = 10.0
STALL_TIMEOUT = 60.0

_MAX_REDIRECTS = 10
_KEPT_CONNECTIONS = 16
_LONGEST_WRITE = 128 << 10  # the timeout covers a whole write, however slow the link
_HEADERS = {"User-Agent": "smolpack", "Accept-Encoding": "identity"}
_URL_PUNCTUATION = "!#$%&'()*+,/:;=?@[]"


class SizedBody:
    """A streamed body with a Content-Length, which can be sent more than once."""

    def __init__(self, size: int, content: BlobContent) -> None:
        self._size = size
        self._content = content
        self.failure: Exception | None = None  # requests would report this as a network error

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[memoryview]:
        left = self._size
        try:
            for block in self._content():
                if (left := left - len(block)) < 0:
                    break
                for start in range(0, len(block), _LONGEST_WRITE):
                    yield memoryview(block)[start : start + _LONGEST_WRITE]
            if left:
                raise CorruptError("a blob changed size while it was sent")
        except Exception as error:
            self.failure = error
            raise


Body = SizedBody | bytes | None
# Given a site and whether a proxy serves it, this raises, or returns the addresses to connect to.
# With none, the request goes to the proxy.
Guard = Callable[[Site, bool], Sequence[str]]


class _Adapter(HTTPAdapter):
    """An adapter that verifies certificates only with the given TLS context."""

    def __init__(self, context: ssl.SSLContext | None, hostname: str | None = None) -> None:
        super().__init__(pool_maxsize=_KEPT_CONNECTIONS)
        self._settings = {"ssl_context": context, "cert_reqs": "CERT_REQUIRED"} if context else {}
        if context and hostname:  # requests will have an address in its place
            self._settings["server_hostname"] = hostname

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, _ = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, self._settings

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Do nothing. By default, requests would load its own CAs for each connection."""


def proxies_for(site: Site) -> dict[str, str]:
    """Return the proxies for a site. Loopback is never proxied, as a proxy has its own."""
    if is_loopback(str(site)):
        return {}
    return dict(requests.utils.get_environ_proxies(f"{site.scheme}://{site}/"))


class Connections:
    def __init__(
        self,
        registry: str,
        guard: Guard | None = None,
        proxies: Callable[[Site], dict[str, str]] = proxies_for,
        ca: str = "",
    ) -> None:
        """A `guard` is for URLs that someone else chose, so they get no client certificate."""
        self._registry, self._guard, self._proxies, self._ca = registry, guard, proxies, ca
        self._failures = 0  # each one moves a guarded request on to the site's next address
        self._lock = threading.Lock()
        self._contexts: dict[Path | None, ssl.SSLContext] = {}
        self._routes: dict[Site, tuple[_Adapter, dict[str, str]]] = {}

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Body = None,
        *,
        authorization: str | None = None,
        secret_body: bool = False,
    ) -> Answer:
        """Make one attempt, following redirects. Secrets go only to the origin of `url`."""
        for _ in range(_MAX_REDIRECTS):
            credential = {"Authorization": authorization} if authorization else {}
            answer = self._exchange(method, url, {**_HEADERS, **headers, **credential}, body)
            sees_other = answer.status == 303 and method in ("GET", "HEAD")
            moved = sees_other or answer.status in (301, 302, 307, 308)
            if not moved or not (target := answer.location()):
                return answer
            url = self.checked(target, answer.site)
            if site_of(url) != answer.site:
                authorization = None
                if secret_body:
                    raise RefusedError(f"{answer.site} redirected a login to another host")
        raise RefusedError(f"{self._registry} redirected too many times")

    def checked(self, url: str, named_by: Site) -> str:
        """Validate a URL that a server supplied, and return the URL to request."""
        site = site_of(url)
        if site is None:
            raise RefusedError(f"{named_by} sent a malformed address")
        if (named_by.scheme, site.scheme) != ("https", "http"):
            return url
        if str(site) == str(named_by):  # the server is unaware of a TLS proxy in front of it
            return urlsplit(url)._replace(scheme="https").geturl()
        raise RefusedError(f"{named_by} points to {site} without TLS, which is not followed")

    def _exchange(self, method: str, url: str, headers: dict[str, str], body: Body) -> Answer:
        site = site_of(url)
        if site is None:
            raise RefusedError(f"{self._registry} is a malformed address")
        adapter, proxies = self._route(site)
        target = url
        if self._guard:
            is_proxied = bool(requests.utils.select_proxy(url, proxies))
            # The name is not looked up again, so it cannot change after the check.
            if addresses := self._guard(site, is_proxied):
                place = f"{addresses[self._failures % len(addresses)]}:{site.port}"
                target, proxies = urlsplit(url)._replace(netloc=place).geturl(), {}
                headers = {"Host": str(site), **headers}
        request = requests.PreparedRequest()
        request.method = method
        # requests would re-encode the URL, which can break its signature.
        request.url = quote(target, _URL_PUNCTUATION)
        request.prepare_headers(headers)
        request.prepare_body(body or None, None)
        # urllib3 applies the connect timeout while it writes a body.
        timeout = (STALL_TIMEOUT if body else CONNECT_TIMEOUT, STALL_TIMEOUT)
        try:
            with muted_libraries():
                response = adapter.send(request, stream=True, timeout=timeout, proxies=proxies)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            self._failures += 1
            own = body.failure if isinstance(body, SizedBody) else None
            raise own or _failure(error, site, self._registry) from None
        answer = Answer(response, url, site)
        log.debug("%s %s%s: %d", method, site, answer.quote(urlsplit(url).path), answer.status)
        for warning in answer.warnings():
            warn_once(f"{site} warns: {warning}")
        if answer.status == 407:
            raise _proxy_refusal(site)
        if answer.status == 429 and _is_pull_quota(answer):
            raise QuotaError(
                f"{site} refuses more pulls, because your pull quota is used up",
                f"Log in with `smolpack login {login_name(self._registry)}` for a larger quota, or "
                "wait, which can take hours. `--pull never` uses a bundle that the library has.",
                retry_after(answer.headers),
            )
        if answer.status in (408, 429) or (answer.status >= 500 and answer.status != 501):
            kinds = {408: StallError, 429: ThrottledError, 504: StallError}
            kind = kinds.get(answer.status, TransientError)
            raise kind(f"{site} answered {answer.explanation()}", retry_after(answer.headers))
        return answer

    def _route(self, site: Site) -> tuple[_Adapter, dict[str, str]]:
        with self._lock:
            if site not in self._routes:
                context = self._context(site) if site.scheme == "https" else None
                adapter = _Adapter(context, site.hostname if self._guard else None)
                weakref.finalize(self, adapter.close)
                self._routes[site] = adapter, self._proxies(site)
            return self._routes[site]

    def _context(self, site: Site) -> ssl.SSLContext:
        ours = site == site_of(f"https://{self._registry}")
        certificate = client_certificate(self._registry) if ours and not self._guard else None
        if certificate not in self._contexts:
            self._contexts[certificate] = tls_context(self._registry, certificate, self._ca)
        return self._contexts[certificate]


def _failure(error: BaseException, site: Site, registry: str) -> StoreError:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        if isinstance(cause, StoreError):  # from an earlier attempt
            break
        causes.append(cause)

    def among(*kinds: type[BaseException]) -> Any:
        return next((each for each in causes if isinstance(each, kinds)), None)

    if untrusted := among(ssl.SSLCertVerificationError):
        return RefusedError(
            f"the certificate of {site} is not trusted: {untrusted.verify_message}",
            f"Set SSL_CERT_FILE to your CA, or save it as ~/.docker/certs.d/{registry}/ca.crt.",
        )
    if (tls := among(ssl.SSLError)) and not among(ssl.SSLEOFError, ssl.SSLZeroReturnError):
        return RefusedError(
            f"cannot make a TLS connection to {site}: {tls.reason}",
            "For a registry without TLS, pass --plain-http.",
        )
    if isinstance(error, ValueError):
        return RefusedError(f"the address of {site}, or of the proxy for it, is malformed")
    if any(str(each).startswith("Tunnel connection failed: 407") for each in causes):
        return _proxy_refusal(site)
    if isinstance(error, requests.exceptions.ProxyError):
        return NoConnectionError(f"{site} cannot be reached through the proxy")
    if among(TimeoutError):
        return StallError(f"{site} timed out")
    if among(urllib3.exceptions.NewConnectionError):
        return NoConnectionError(f"{site} cannot be reached")
    return CutError(f"the connection to {site} broke")


def _is_pull_quota(answer: Answer) -> bool:
    """Tell Docker Hub's quota, which lasts for hours, from a limit on the rate of requests."""
    is_spent = is_quota_spent(answer.headers) or answer.mentions("pull rate limit")
    return is_spent and "/manifests/" in answer.url


def _proxy_refusal(site: Site) -> RefusedError:
    return RefusedError(
        f"the proxy for {site} requires a login",
        "Set HTTPS_PROXY or HTTP_PROXY to http://USER:PASSWORD@proxy.example.com:PORT.",
    )
