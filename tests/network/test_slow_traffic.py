"""The slowest of the checks that test_traffic.py describes."""

import pytest

from network.test_traffic import checks, run_check


@pytest.mark.parametrize("check", list(checks(slow=True)))
def test_traffic(check, warm, tmp_path):
    run_check(check, tmp_path)
