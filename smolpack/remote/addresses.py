"""The one way in for the API: what each function that takes a name does with an address."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.remote.client import Client
from smolpack.remote.endpoints import VARIABLES as VARIABLES, parse_endpoint as parse_endpoint
from smolpack.remote.machine import RemoteMachine, without_keys
from smolpack.remote.stream import broken
from smolpack.support.failures import translated_errors

if TYPE_CHECKING:
    from smolpack.api.machine_info import MachineInfo
    from smolpack.api.resolve import BundleLike, OpenOptions
    from smolpack.remote.browse import Comparison as Comparison, RemoteState


def machine_at(address: str) -> RemoteMachine:
    if (endpoint := parse_endpoint(address)).scheme == "k8s":
        from smolpack.remote.kubernetes.machine import ClusterMachine

        return ClusterMachine(endpoint)
    return RemoteMachine(endpoint)


def machines_at(address: str, labels: Mapping[str, str | None], usage: bool) -> "list[MachineInfo]":
    from smolpack.api.machine_info import MachineInfo

    if (endpoint := parse_endpoint(address, needs_name=False)).scheme == "k8s":
        from smolpack.remote.kubernetes.machine import list_machines

        return list_machines(endpoint, labels, usage)
    found: list[MachineInfo] = list_at(address, MachineInfo, "machines", labels=labels, usage=usage)
    try:
        return [replace(each, name=endpoint.beside(each.name).text) for each in found]
    except UsageError:
        raise broken("it listed an invalid name") from None


def state_at(address: str, options: "OpenOptions") -> "RemoteState":
    from smolpack.remote.browse import RemoteState

    return RemoteState(address, options)


def comparison(first: "BundleLike", second: "BundleLike | None", path: Any) -> "Comparison":
    from smolpack.remote.browse import Comparison

    return Comparison(first, second, path, {})


def call_at(address: str, kind: Any, method: str, **options: Any) -> Any:
    return Client(parse_endpoint(address)).call(kind, method, **without_keys(options))


def list_at(address: str, kind: Any, method: str, **options: Any) -> list[Any]:
    client = Client(parse_endpoint(address, needs_name=method != "machines"))
    return list(client.items(kind, method, **without_keys(options)))


@translated_errors()
def manifests(address: str) -> list[dict[str, Any]]:
    """Return the Kubernetes objects that smolpack makes for a machine, without making them.

    Args:
        address: The machine's address, as `k8s://NAMESPACE/NAME`.

    Returns:
        Its PersistentVolumeClaim and its Job.

    Raises:
        UsageError: The address or the cluster's configuration file is invalid.
        NotFoundError: There is no configuration file.
    """
    from smolpack.remote.kubernetes.manifests import claim, job, read_config

    if (endpoint := parse_endpoint(address)).scheme != "k8s":
        raise UsageError(f"only a machine at k8s://NAMESPACE/NAME has manifests, not {address}")
    config = read_config()
    return [claim(endpoint, config), job(endpoint, config)]
