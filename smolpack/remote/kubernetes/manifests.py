"""Reads the configuration file for clusters, and makes a machine's manifests from it."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from smolpack.errors import NotFoundError, UsageError
from smolpack.library.paths import default_home
from smolpack.limits import MAX_CLUSTER_CONFIG
from smolpack.remote.endpoints import Endpoint
from smolpack.support.text import parse_duration

MACHINE_LABEL = "smolpack/machine"
CONTAINER = "smolpack"

_USER = 10000
_VOLUME = "/var/lib/smolpack"
_GRACE = 420  # seconds: the longest stop_timeout, the flush, and an archive's last push

_Word = Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
_QUANTITY = r"[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE])?"
_Quantity = Annotated[str, Meta(pattern=rf"^{_QUANTITY}\Z")]


class Resources(Struct, frozen=True, forbid_unknown_fields=True):
    requests: dict[str, str | int | float] = field(
        default_factory=lambda: {"cpu": "250m", "memory": "1Gi"}
    )
    limits: dict[str, str | int | float] = field(default_factory=lambda: {"memory": "4Gi"})


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    image: _Word
    image_pull_secret: _Word | None = None
    storage_class: _Word | None = None
    volume_size: _Quantity = "20Gi"
    access_mode: Literal["ReadWriteOncePod", "ReadWriteOnce"] = "ReadWriteOncePod"
    resources: Resources = field(default_factory=Resources)
    kvm_device: _Word | None = None
    kvm_group: Annotated[int, Meta(ge=0)] | None = None
    node_selector: dict[str, str] = {}
    env_secret: _Word | None = None
    linger: str = "30s"
    start_timeout: str = "5m"


def read_config() -> Config:
    path = Path(os.environ.get("SMOLPACK_KUBERNETES") or default_home() / "kubernetes.toml")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CLUSTER_CONFIG + 1)
    except FileNotFoundError:
        raise NotFoundError(
            f"there is no configuration for the cluster at {path}",
            'Write at least `image = "REFERENCE"` there, or set SMOLPACK_KUBERNETES to the file.',
        ) from None
    return parse_config(data, str(path))


def parse_config(data: bytes, name: str) -> Config:
    if len(data) > MAX_CLUSTER_CONFIG:
        raise UsageError(f"{name} is larger than {MAX_CLUSTER_CONFIG} bytes")
    try:
        config = msgspec.convert(tomllib.loads(data.decode("utf-8-sig")), Config)
        for each in (config.linger, config.start_timeout):
            parse_duration(each)
        for key, value in (*config.resources.requests.items(), *config.resources.limits.items()):
            if not re.fullmatch(_QUANTITY, str(value)):
                raise ValueError(f"{key} must be a quantity such as 2 or 4Gi, not {value!r}")
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"{name}: {str(error).replace('`$.', '`')}") from None
    return config


def object_name(endpoint: Endpoint) -> str:
    return f"smolpack-{endpoint.name}"


def _labels(endpoint: Endpoint) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "smolpack", MACHINE_LABEL: endpoint.name}


def _metadata(endpoint: Endpoint) -> dict[str, Any]:
    return {"name": object_name(endpoint), "namespace": endpoint.host, "labels": _labels(endpoint)}


def claim(endpoint: Endpoint, config: Config) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": _metadata(endpoint),
        "spec": _given(
            accessModes=[config.access_mode],
            storageClassName=config.storage_class,
            resources={"requests": {"storage": config.volume_size}},
        ),
    }


def job(endpoint: Endpoint, config: Config) -> dict[str, Any]:
    is_evicted = {"type": "DisruptionTarget", "status": "True"}
    disruption = {"action": "Ignore", "onPodConditions": [is_evicted]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _metadata(endpoint),
        "spec": {
            "backoffLimit": 6,
            "podFailurePolicy": {"rules": [disruption]},
            "podReplacementPolicy": "Failed",  # never while the old pod is still stopping
            "ttlSecondsAfterFinished": 0,
            "template": {"metadata": {"labels": _labels(endpoint)}, "spec": _pod(endpoint, config)},
        },
    }


def _pod(endpoint: Endpoint, config: Config) -> dict[str, Any]:
    device = {config.kvm_device: 1} if config.kvm_device else {}
    container = _given(
        name=CONTAINER,
        image=config.image,
        args=["pod", "run", endpoint.name, "--linger", config.linger],
        env=[
            {"name": "HOME", "value": _VOLUME},
            {"name": "SMOLPACK_HOME", "value": f"{_VOLUME}/home"},
        ],
        envFrom=config.env_secret and [{"secretRef": {"name": config.env_secret}}],
        resources={
            "requests": config.resources.requests,
            "limits": config.resources.limits | device,
        },
        securityContext={
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        terminationMessagePolicy="FallbackToLogsOnError",
        volumeMounts=[
            {"name": "library", "mountPath": _VOLUME},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    )
    return _given(
        restartPolicy="Never",
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        terminationGracePeriodSeconds=_GRACE,
        nodeSelector=config.node_selector or None,
        imagePullSecrets=config.image_pull_secret and [{"name": config.image_pull_secret}],
        securityContext=_given(
            runAsNonRoot=True,
            runAsUser=_USER,
            runAsGroup=_USER,
            fsGroup=_USER,
            fsGroupChangePolicy="OnRootMismatch",  # or each mount would loosen the library's modes
            supplementalGroups=None if config.kvm_group is None else [config.kvm_group],
            seccompProfile={"type": "RuntimeDefault"},
        ),
        containers=[container],
        volumes=[
            {"name": "library", "persistentVolumeClaim": {"claimName": object_name(endpoint)}},
            {"name": "tmp", "emptyDir": {"sizeLimit": "1Gi"}},
        ],
    )


def _given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
