"""Runs `smolpack api`, with every URL of the SDKs pointed at it."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from helpers import SMOLPACK

KEY = "e2b_" + "0123456789abcdef" * 2


@contextmanager
def api_server(*flags, listen="127.0.0.1:0"):
    """Yield the server's process, whose `url` the SDKs will use."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (key_file := Path(folder, "key")).write_text(f"{KEY}\n")
        command = [*SMOLPACK, "api", "--listen", listen, "--api-key-file", key_file, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                server.url = server.stdout.readline().strip()
                assert "://127.0.0.1:" in server.url
                for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
                    patch.setenv(name, server.url)
                patch.setenv("E2B_DOMAIN", "localhost")
                patch.setenv("E2B_API_KEY", KEY)
                patch.setenv("NO_PROXY", "127.0.0.1,localhost")
                patch.delenv("E2B_DEBUG", raising=False)
                yield server
            finally:
                server.terminate()
