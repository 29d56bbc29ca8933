"""What the client logs, and what it keeps out of logs and errors."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

log = logging.getLogger("smolpack_registry")

_LONGEST_QUOTE = 400
# These log whole URLs, requests or answers.
_TALKATIVE = (
    "urllib3.connection",
    "urllib3.connectionpool",
    "botocore.auth",
    "botocore.endpoint",
    "botocore.parsers",
)
_thread = threading.local()


def _is_audible(_: logging.LogRecord) -> bool:
    return not getattr(_thread, "muted", False)


for _name in _TALKATIVE:
    logging.getLogger(_name).addFilter(_is_audible)


@contextmanager
def muted_libraries() -> Iterator[None]:
    """Only on this thread, so that the rest of the program logs as it did."""
    _thread.muted = True
    try:
        yield
    finally:
        _thread.muted = False


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def quotable(text: str, secrets: Iterable[str] = ()) -> str:
    """A server's words as one short line, less any secret or query that they repeat."""
    for secret in filter(None, secrets):
        text = text.replace(secret, "...")
    text = " ".join(re.sub(r"\?[^\s\"']+", "?...", text).split())
    return "".join(filter(str.isprintable, text))[:_LONGEST_QUOTE]
