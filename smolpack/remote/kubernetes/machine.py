"""A machine in a cluster. What can be answered without a pod does not start one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack

from msgspec.structs import replace

from smolpack.api.commands import Command
from smolpack.api.machine_info import MachineInfo, has_labels
from smolpack.errors import Error, UsageError
from smolpack.machine.record import NoMachineError
from smolpack.machine.setup import Grants
from smolpack.remote.client import Client, disconnect, is_connected
from smolpack.remote.endpoints import Endpoint
from smolpack.remote.kubernetes.cluster import Cluster, Objects
from smolpack.remote.machine import RemoteMachine
from smolpack.smolfile.settings import Settings
from smolpack.support import documents, report
from smolpack.support.failures import translated_errors
from smolpack.support.threads import map_ordered

if TYPE_CHECKING:
    from smolpack.api.checkpoints import Checkpoint, RollbackOptions
    from smolpack.api.create import BootOptions
    from smolpack.api.resolve import BundleLike
    from smolpack.api.update import UpdateOptions

_LISTING = "smolpack/listing"  # the claim's annotation, from which `ps` shows a machine with no pod
_ASKED_AT_ONCE = 8


class ClusterMachine(RemoteMachine):
    @translated_errors()
    def check_exists(self) -> None:
        if is_connected(self._endpoint) or _listing(Cluster(self._endpoint).objects()) is None:
            try:
                super().check_exists()
            except NoMachineError:
                Cluster(self._endpoint).objects()  # a volume with no machine can still be removed

    def create_from(
        self,
        bundle: "BundleLike | None",
        command: Command | None,
        options: "BootOptions",
        *,
        will_start: bool = False,
    ) -> None:
        with translated_errors(), with_volume(self._endpoint):
            super().create_from(bundle, command, options, will_start=will_start)
        self.relist()

    @property
    def running(self) -> bool:
        return self._has_pod() and super().running

    def start(self, *, cold: bool = False, workload: bool = True) -> None:
        super().start(cold=cold, workload=workload)
        self.relist()

    def stop(self, *, timeout: float | None = None) -> None:
        with kept_listed(self._endpoint):
            super().stop(timeout=timeout)

    def suspend(self) -> None:
        super().suspend()
        self.relist()

    def wait(self, *, timeout: float | None = None) -> bool:
        return not self._has_pod() or super().wait(timeout=timeout)

    def update(self, **options: "Unpack[UpdateOptions]") -> None:
        super().update(**options)
        self.relist()

    def rollback(
        self, bundle: "BundleLike", **options: "Unpack[RollbackOptions]"
    ) -> "Checkpoint | None":
        with kept_listed(self._endpoint):
            return super().rollback(bundle, **options)

    def fork(self, forks: int | Sequence[str], *, cold: bool = False) -> list[Self]:
        """Each fork needs its own volume, so it is made from a checkpoint."""
        endpoints, info = self._fork_endpoints(forks), self.info()
        if not endpoints or len({each.name for each in endpoints}) < len(endpoints):
            raise UsageError("each fork needs a name of its own")
        grants, is_live = info.grants, info.state != "stopped"
        if replace(grants, ports=()) != Grants():
            raise UsageError(
                f"{self.name} has grants, which a fork in another pod would lose",
                "Take a checkpoint, and create the new machine from it with the flags for them.",
            )
        taken = self.checkpoint(message="before a fork", with_memory=is_live and not cold)
        how: BootOptions = {"trust_memory": True}
        how["allow_cidrs"] = info.settings.network.allow_private if info.settings.network else ()
        made = list(map(type(self), endpoints))
        with ExitStack() as on_failure:
            for each in made:
                each.create_from(taken, None, how)
                on_failure.callback(each.delete, force=True, checkpoints=True)
                if is_live:
                    each.start()
            on_failure.pop_all()
        return made

    @translated_errors()
    def delete(self, *, force: bool = False, checkpoints: bool = False) -> None:
        cluster = Cluster(self._endpoint)
        has_pod = cluster.objects().ready
        if has_pod or not (force and checkpoints):  # which must work even if no pod can start
            with suppress(NoMachineError):
                super().check_exists()
                if not checkpoints and any(self._client.items(Any, "history")):
                    raise Error(
                        f"the checkpoints of {self.name} are on its volume, and would be lost",
                        "Pass --checkpoints to remove them too.",
                    )
                super().delete(force=force, checkpoints=True)
        disconnect(self._endpoint)
        cluster.delete()

    def relist(self) -> None:
        """Anyone who may list claims can read this, so it has no variables, commands or grants."""
        info = self.info()
        kept = ("cpus", "memory", "storage", "overlay", "idle_timeout", "idle_action", "labels")
        settings = Settings(**{key: getattr(info.settings, key) for key in kept})
        listing = replace(info, settings=settings, grants=Grants(), archive=None, error=None)
        with translated_errors():
            Cluster(self._endpoint).annotate(_LISTING, documents.dump(listing).decode())

    def _check_removable(self) -> None:
        with suppress(NoMachineError):
            super()._check_removable()

    @translated_errors()
    def _has_pod(self) -> bool:
        return is_connected(self._endpoint) or bool(Cluster(self._endpoint).objects().live)


@contextmanager
def with_volume(endpoint: Endpoint, *, dry_run: bool = False) -> Iterator[bool]:
    """Yield whether a new machine's place exists. A volume that is made here goes on a failure."""
    if endpoint.scheme != "k8s":
        yield True
        return
    cluster = Cluster(endpoint)
    if dry_run:
        yield bool((found := cluster.by_machine().get(endpoint.name)) and found.claim)
        return
    ours = cluster.create_claim()
    try:
        yield True
    except BaseException:
        with suppress(Error):
            if ours and _is_unused(endpoint, cluster.objects(), ours):
                disconnect(endpoint)
                cluster.delete()
        raise


def _is_unused(endpoint: Endpoint, found: Objects, uid: str) -> bool:
    """Another client may have made a machine on the volume meanwhile."""
    if _listing(found) or (found.claim or {})["metadata"]["uid"] != uid:
        return False
    try:
        if found.ready:
            RemoteMachine(endpoint).check_exists()
    except NoMachineError:
        return True
    return not found.ready


@contextmanager
def kept_listed(endpoint: Endpoint) -> Iterator[None]:
    """Update a cluster's listing after a change, which may have been made even if it failed."""
    try:
        yield
    finally:
        if endpoint.scheme == "k8s":
            with suppress(Error):
                ClusterMachine(endpoint).relist()


@translated_errors()
def list_machines(
    endpoint: Endpoint, labels: Mapping[str, str | None], usage: bool
) -> list[MachineInfo]:
    cluster, reporter = Cluster(endpoint), report.current()
    found = {endpoint.name: cluster.objects()} if endpoint.name else cluster.by_machine()

    def describe(name: str) -> MachineInfo | None:
        own, objects = endpoint.beside(name), found[name]
        info = _listing(objects)
        if objects.ready and (info is None or has_labels(info, labels)):
            with suppress(Error):  # its pod may have just ended
                asked = Client(own._replace(may_start_pod=False))
                answers: Iterator[MachineInfo] = asked.items(MachineInfo, "machines", usage=usage)
                return replace(next(answers), name=own.text)
        if info is None:
            reporter.note(
                f"{own.text} has a volume, but its creation or handoff has not finished; "
                f"to delete it, run `smolpack rm -f --checkpoints {own.text}`"
            )
            return None
        if info.state == "running":
            is_suspended = info.settings.idle_action == "suspend"
            info = replace(info, state="suspended" if is_suspended else "stopped")
        return replace(info, name=own.text, pid=None, health=None, ports=[], pending=[])

    names = sorted(name for name, objects in found.items() if objects.claim)
    described = filter(None, map_ordered(describe, names, _ASKED_AT_ONCE))
    return [each for each in described if has_labels(each, labels)]


def _listing(objects: Objects) -> MachineInfo | None:
    annotations = (objects.claim or {}).get("metadata", {}).get("annotations", {})
    with suppress(ValueError):
        listing: MachineInfo = documents.load(annotations.get(_LISTING, "").encode(), MachineInfo)
        return listing
    return None
