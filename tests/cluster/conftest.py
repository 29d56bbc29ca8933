import pytest

import smolpack
from smolpack.remote.client import disconnect


@pytest.fixture
def team(cluster, named, monkeypatch):
    """The cluster, whose namespace is emptied afterwards."""
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield cluster
    for each in smolpack.machines("k8s://team"):
        smolpack.Machine.get(each.name).delete(force=True, checkpoints=True)
    disconnect()
    cluster.admin("delete", "statefulsets,jobs,pods,pvc,services", "--all")
