import os

import pytest

from smolpack_registry.client import logs, retries


@pytest.fixture
def fresh_client(monkeypatch):
    """No pauses, and none of the user's own proxies, CAs or AWS settings."""
    monkeypatch.setattr(retries, "sleep", lambda _: None)
    logs.warn_once.cache_clear()
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith(("_proxy", "_ca_bundle", "cert_file")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
