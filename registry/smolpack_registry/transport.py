"""HTTP to one repository: logins, tokens, time-outs and retries."""

import random
import re
import threading
import time
import weakref
from collections.abc import Iterator
from http.cookiejar import DefaultCookiePolicy
from urllib.parse import urljoin, urlsplit

import msgspec
import requests

from smolpack_registry import oci
from smolpack_registry.credentials import find_login
from smolpack_registry.errors import RefusedError, StoreError, UnreachableError
from smolpack_registry.reference import Reference, is_loopback
from smolpack_registry.store import BLOCK, BlobContent

ATTEMPTS = 4

_TIMEOUTS = (10, 60)  # to connect, and between bytes
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 60
_MAX_ANSWER = 1 << 20  # an error, or a token


class _Grant(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class TransientError(UnreachableError):
    """A failure that another attempt may get past."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message, "Check the address and the network, then try again.")
        self.retry_after = retry_after


def pause_or_raise(error: TransientError, failures: int) -> None:
    if failures >= ATTEMPTS:
        raise error
    backoff = _FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.5, 1.5)
    time.sleep(min(max(backoff, error.retry_after), _LONGEST_PAUSE))


class SizedBody:
    """A streamed body with a Content-Length, which can be sent more than once."""

    def __init__(self, size: int, content: BlobContent) -> None:
        self._size = size
        self._content = content

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._content())


class Transport:
    def __init__(self, reference: Reference, *, push: bool, plain_http: bool) -> None:
        self.host = reference.host
        scheme = "http" if plain_http or is_loopback(self.host) else "https"
        self._base = f"{scheme}://{self.host}/v2/{reference.repository}/"
        self._scope = f"repository:{reference.repository}:{'pull,push' if push else 'pull'}"
        self._authorization: str | None = None
        self._login_lock = threading.Lock()
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": "smolpack", "Accept-Encoding": "identity"})
        # Harbor demands CSRF tokens from a client that keeps cookies.
        self._session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
        weakref.finalize(self, self._session.close)

    def request(
        self,
        method: str,
        url: str,
        headers: dict[str, str] | None = None,
        body: SizedBody | bytes | None = None,
    ) -> requests.Response:
        """One attempt, with a login if the registry asks for it. The answer is streamed."""
        url = urljoin(self._base, url)
        ours = urlsplit(url)[:2] == urlsplit(self._base)[:2]
        authorization = self._authorization if ours else None
        response = self._send(method, url, authorization, headers, body)
        # A challenge from wherever we were redirected to must not be given our login.
        if response.status_code == 401 and urlsplit(response.url)[:2] == urlsplit(self._base)[:2]:
            with self._login_lock:
                if self._authorization == authorization:
                    self._authorization = self._answer(response.headers.get("WWW-Authenticate", ""))
            if ours and self._authorization:
                response.close()
                response = self._send(method, url, self._authorization, headers, body)
        return response

    def blocks(self, response: requests.Response) -> Iterator[bytes]:
        with response:
            try:
                yield from response.iter_content(BLOCK)
            except requests.RequestException:
                raise TransientError(f"the connection to {self.host} broke") from None

    def read(self, response: requests.Response, limit: int = _MAX_ANSWER) -> bytes:
        """Stops soon after `limit` bytes."""
        data = b""
        for block in self.blocks(response):
            data += block
            if len(data) > limit:
                break
        return data

    def refusal(self, response: requests.Response, action: str) -> StoreError:
        try:
            messages = re.findall(rb'"message"\s*:\s*"([^"]{1,200})"', self.read(response))
        except TransientError:
            messages = []
        reason = b"; ".join(messages[:3]).decode(errors="replace") or response.reason
        needs_login = response.status_code in (401, 403)
        return RefusedError(
            f"{self.host} refused to {action}: {response.status_code} {reason}",
            f"Check the name, and log in with `docker login {self.host}`." if needs_login else None,
        )

    def _send(
        self,
        method: str,
        url: str,
        authorization: str | None,
        headers: dict[str, str] | None = None,
        body: SizedBody | bytes | None = None,
    ) -> requests.Response:
        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            # Given as `auth`, since requests would otherwise put a ~/.netrc login in its place.
            if authorization:
                request.headers["Authorization"] = authorization
            return request

        # requests' own messages hold whole URLs, whose queries can be secret.
        host = urlsplit(url).netloc.rpartition("@")[2]
        try:
            response = self._session.request(
                method,
                url,
                headers=headers,
                data=body,
                auth=authorize,
                stream=True,
                timeout=_TIMEOUTS,
            )
        except requests.exceptions.SSLError:
            raise RefusedError(
                f"cannot make a trusted TLS connection to {host}",
                "For a company CA, set REQUESTS_CA_BUNDLE. Without TLS, pass --plain-http.",
            ) from None
        except requests.RequestException as error:
            problem = "timed out" if isinstance(error, requests.Timeout) else "cannot be reached"
            raise TransientError(f"{host} {problem}") from None
        if response.status_code in (408, 429) or response.status_code >= 500:
            response.close()
            wait = response.headers.get("Retry-After", "")
            raise TransientError(
                f"{host} answered {response.status_code} {response.reason}",
                float(wait) if wait.isdecimal() else 0,
            )
        return response

    def _answer(self, challenge: str) -> str | None:
        login = find_login(self.host)
        if challenge.lower().startswith("basic"):
            return login.header() if login else None
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = urlsplit(fields.get("realm", ""))
        if realm.scheme not in ("http", "https"):
            return None
        if realm.scheme == "http" and not self._base.startswith("http:"):
            login = None
        query = {"service": fields.get("service"), "scope": self._scope}
        url = requests.Request("GET", realm.geturl(), params=query).prepare().url or ""
        # A stale login must not block a public pull.
        for authorization in [login.header(), None] if login else [None]:
            response = self._send("GET", url, authorization)
            answer = self.read(response)
            if response.ok:
                grant = oci.decode(answer, _Grant, f"the token from {realm.hostname}")
                return f"Bearer {grant.token or grant.access_token}"
        return None
