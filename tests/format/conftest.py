import pytest

import smolpack
from format.fixtures import V1
from format.sample import PASSWORD


@pytest.fixture(autouse=True)
def no_identity(monkeypatch):
    monkeypatch.delenv("SMOLPACK_IDENTITY", raising=False)


@pytest.fixture(scope="session")
def signer():
    return smolpack.load_key(V1 / "test-only-signer.key", password=PASSWORD)
