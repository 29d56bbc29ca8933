"""Creates, finds and deletes a machine's objects, with the user's kubectl."""

import json
import subprocess
import time
from contextlib import suppress
from typing import Any, NamedTuple

from smolpack.errors import Error, LaunchError, NotFoundError, TransferError, UnsupportedError
from smolpack.machine.record import NoMachineError
from smolpack.remote.endpoints import Endpoint
from smolpack.remote.kubernetes import manifests
from smolpack.remote.kubernetes.manifests import CONTAINER, MACHINE_LABEL, object_name
from smolpack.remote.stream import TIMEOUT, PeerProcess, client_program
from smolpack.support import report
from smolpack.support.text import format_duration, parse_duration, printable
from smolpack.support.threads import is_cancelled

Object = dict[str, Any]

_POLL, _SLOWEST_POLL = 0.1, 2.0
_TIME_TO_MAKE_A_POD = 3  # seconds; after that, a Job is pausing because its last pod failed
_EXEC_ATTEMPTS = 3  # each can meet a pod that is just ending
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_WRONG_USAGE = 2


class Objects(NamedTuple):
    claim: Object | None
    job: Object | None
    pods: list[Object]

    @property
    def live(self) -> list[Object]:
        """The pods that may be using the volume, including any that is being deleted."""
        return [e for e in self.pods if e["status"].get("phase") not in ("Succeeded", "Failed")]

    @property
    def ready(self) -> str | None:
        for pod in self.live:
            if "running" in _container_state(pod) and not _is_deleted(pod):
                return str(pod["metadata"]["name"])
        return None


class Cluster:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._name = endpoint, object_name(endpoint)
        self._kubectl = [*client_program("kubectl", "SMOLPACK_KUBECTL"), f"-n={endpoint.host}"]

    def by_machine(self) -> dict[str, Objects]:
        """List the objects of the address's machine, or of the whole namespace."""
        name = self._endpoint.name
        selector = f"{MACHINE_LABEL}={name}" if name else MACHINE_LABEL
        kinds = "persistentvolumeclaims,jobs.batch,pods"
        grouped: dict[str, list[Object]] = {}
        for each in json.loads(self._run("get", kinds, "-l", selector, "-o", "json"))["items"]:
            grouped.setdefault(each["metadata"]["labels"][MACHINE_LABEL], []).append(each)
        return {
            machine: Objects(
                next((e for e in found if e["kind"] == "PersistentVolumeClaim"), None),
                next((e for e in found if e["kind"] == "Job"), None),
                [e for e in found if e["kind"] == "Pod"],
            )
            for machine, found in grouped.items()
        }

    def objects(self) -> Objects:
        found = self.by_machine().get(self._endpoint.name)
        if found is None or found.claim is None or _is_deleted(found.claim):
            raise NoMachineError(
                f"there is no machine called {self._endpoint.name!r}",
                f"Run `smolpack ps k8s://{self._endpoint.host}` to list the machines.",
            )
        return found

    def create_claim(self) -> str | None:
        """Return the new claim's uid, or None if there is already a claim."""
        created = self._create(manifests.claim(self._endpoint, manifests.read_config()))
        return created["metadata"]["uid"] if created else None

    def annotate(self, key: str, value: str) -> None:
        patch = json.dumps({"metadata": {"annotations": {key: value}}})
        how = "--type=merge", "--patch-file=/dev/stdin"
        self._run("patch", "persistentvolumeclaim", self._name, *how, text=patch)

    def delete(self) -> None:
        """Delete the objects, and wait until the name is free."""
        kinds = (f"{kind}/{self._name}" for kind in ("jobs.batch", "persistentvolumeclaims"))
        self._run("delete", *kinds, "--ignore-not-found", "--wait=false")
        deadline = time.monotonic() + TIMEOUT
        while (found := self.by_machine().get(self._endpoint.name)) and found.claim:
            if not _is_deleted(found.claim):  # someone has made another
                return
            if time.monotonic() > deadline:
                report.note(f"the cluster is still deleting the volume claim {self._name}")
                return
            time.sleep(3 * _POLL)

    def connect(self, version: int) -> PeerProcess:
        for attempt in reversed(range(_EXEC_ATTEMPTS)):
            pod = self._running_pod()
            peer = ["smolpack", "pod", "peer", self._endpoint.name]
            command = [*self._kubectl, "exec", "-i", pod, "-c", CONTAINER, "--", *peer]
            try:
                return PeerProcess(command, self._endpoint.text, version, is_quiet=True)
            except TransferError as error:
                if not attempt or is_cancelled():
                    hint = "Check that you may run `kubectl exec` in that namespace."
                    raise TransferError(error.message, hint) from None
            time.sleep(1)  # the cluster takes a moment to see that a container has ended
        raise AssertionError

    def _running_pod(self) -> str:
        """Return the machine's pod, after starting one if there is none."""
        if ready := (found := self.objects()).ready:
            return ready
        if not self._endpoint.may_start_pod:
            raise Error(f"{self._endpoint.text} has no pod")
        config, began = manifests.read_config(), time.monotonic()
        timeout, ours = parse_duration(config.start_timeout), ""
        report.step(f"Starting a pod for {self._endpoint.text}")
        while not (ready := found.ready):
            waited, uid = time.monotonic() - began, found.job and found.job["metadata"]["uid"]
            if is_cancelled():
                raise Error("the call was cancelled")
            problem = self._obstacle(found, ours) if uid else None
            if problem is None and waited > timeout:
                problem = self._not_started(f"after {format_duration(timeout)}, {_wait(found)}")
            if problem:
                if uid and not any("running" in _container_state(each) for each in found.live):
                    self._delete_job(uid)  # so that the next one has the corrected configuration
                raise problem
            if not found.live and uid is None:
                created = self._create(manifests.job(self._endpoint, config))
                ours = created["metadata"]["uid"] if created else ""
            elif not found.live and uid != ours and (found.pods or waited > _TIME_TO_MAKE_A_POD):
                self._delete_job(str(uid))
            time.sleep(min(_POLL + waited / 20, _SLOWEST_POLL))
            found = self.objects()
        return ready

    def _obstacle(self, found: Objects, our_job: str) -> Error | None:
        for pod in found.pods:
            state = _container_state(pod)
            if state.get("waiting", {}).get("reason") in _HOPELESS and not _is_deleted(pod):
                return self._not_started(state["waiting"].get("message", ""))
            owners = [each["uid"] for each in pod["metadata"].get("ownerReferences", ())]
            if our_job in owners and pod["status"].get("phase") == "Failed":
                ending: Object = state.get("terminated") or pod["status"]
                if ending.get("exitCode") == _WRONG_USAGE:
                    return UnsupportedError(
                        "the smolpack in the pod's image is too old for this command",
                        "Build the image again, and name it in the cluster's configuration.",
                    )
                return self._not_started(ending.get("message") or ending.get("reason", ""))
        return None

    def _not_started(self, why: str) -> Error:
        return LaunchError(
            f"the pod of {self._endpoint.text} did not start: {printable(why.strip())}",
            f"Check the cluster's configuration, and `kubectl events -n {self._endpoint.host}`.",
        )

    def _create(self, manifest: Object) -> Object | None:
        """Return the new object, or None if one of that name exists."""
        with suppress(_ConflictError):
            text = json.dumps(manifest)
            created = self._run("create", "--validate=false", "-o=json", "-f", "-", text=text)
            return dict(json.loads(created))
        return None

    def _delete_job(self, uid: str) -> None:
        """Delete a Job, unless another client has replaced it."""
        path = f"/apis/batch/v1/namespaces/{self._endpoint.host}/jobs/{self._name}"
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        with suppress(_ConflictError, NotFoundError):
            self._run("delete", "--raw", path, "-f", "-", text=json.dumps(options))

    def _run(self, *arguments: str, text: str = "") -> bytes:
        command = [*self._kubectl, f"--request-timeout={TIMEOUT:.0f}s", *arguments]
        done = subprocess.run(command, input=text.encode(), capture_output=True)
        if done.returncode == 0:
            return done.stdout
        said = printable((done.stderr.strip().splitlines() or [b"it gave no reason"])[-1][:1000])
        if "(AlreadyExists)" in said or "(Conflict)" in said:
            raise _ConflictError(said)
        kind = NotFoundError if "(NotFound)" in said else TransferError
        raise kind(f"kubectl {arguments[0]} failed: {said}")


class _ConflictError(TransferError):
    pass


def _is_deleted(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def _container_state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in statuses if each["name"] == CONTAINER), {})


def _wait(found: Objects) -> str:
    """Say what a pod is waiting for."""
    for pod in found.live:
        if _is_deleted(pod):
            return "its last pod is still being deleted"
        conditions = (each for each in pod["status"].get("conditions", ()) if "message" in each)
        waiting: Object = _container_state(pod).get("waiting") or next(conditions, {})
        return str(waiting.get("message") or waiting.get("reason") or "it is pending")
    return "the Job has made no pod, perhaps because of a quota"
