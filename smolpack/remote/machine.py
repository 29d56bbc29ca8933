"""A named machine on another host, and the functions that take its address."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import msgspec
from msgspec.structs import replace

from smolpack.api.arguments import StrPath, check_options, is_remote, parsed
from smolpack.api.commands import Command, checked_call, words_of
from smolpack.api.env_files import EnvFiles, with_env_files
from smolpack.api.jobs import Job
from smolpack.api.machine import Machine
from smolpack.errors import UsageError
from smolpack.format.config import MEMORY, Step
from smolpack.guest.file_entry import AnyPath, path_texts
from smolpack.guest.process import Call, Process
from smolpack.machine.record import Status
from smolpack.machine.supervisor.logs import Source
from smolpack.remote.calls import plain_options
from smolpack.remote.client import Client, PeerCommand
from smolpack.remote.endpoints import Endpoint, parse_endpoint
from smolpack.remote.stream import broken
from smolpack.smolfile.settings import Network, Settings
from smolpack.support.failures import translated_errors
from smolpack.support.threads import on_cancel

# These are imported on first use, so that running a command does not have to load them.
if TYPE_CHECKING:
    from smolpack.api.checkpoints import Checkpoint, CheckpointOptions, Restored, RollbackOptions
    from smolpack.api.create import BootOptions
    from smolpack.api.machine_info import MachineInfo
    from smolpack.api.ports import Port
    from smolpack.api.resolve import BundleLike, OpenOptions
    from smolpack.api.schedules import ArchiveInfo, ArchiveOptions
    from smolpack.api.update import UpdateOptions
    from smolpack.bundle.opened import OpenedBundle
    from smolpack.machine.sync.apply import Side, Synced

_BUILD_OPTIONS = ("smolfile", "image", "grant")
# A build runs on this host, and the options that are not listed here refer to the other one.
_SHARED_WITH_A_BUILD = (
    *("platform", "pull", "plain_http", "identity", "env", "env_file", "workdir", "user"),
    *("cpus", "memory", "storage", "overlay", "net", "allow_hosts", "allow_cidrs", "check_sni"),
)


class RemoteMachine(Machine):
    """Every method that `Machine` builds on `_spawn`, such as the file methods, runs here."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._client = endpoint, Client(endpoint)

    def check_exists(self) -> None:
        self._client.do("running")

    @translated_errors()
    def create_from(
        self,
        bundle: "BundleLike | None",
        command: Command | None,
        options: "BootOptions",
        *,
        will_start: bool = False,
    ) -> None:
        from smolpack.api.create import BootOptions, build_project
        from smolpack.api.resolve import refuse_verify_key

        check_options(options, BootOptions)
        given: dict[str, Any] = {"trust_memory": False, **options}
        if bundle is None:
            refuse_verify_key(options)
            building = {key: given.pop(key) for key in _BUILD_OPTIONS if key in given}
            building |= {key: given[key] for key in _SHARED_WITH_A_BUILD if key in given}
            if not building.get("platform"):
                building["platform"] = self._client.call(str, "architecture")
            bundle = build_project(cast(BootOptions, building))
        elif given.get("image") is not None:
            raise UsageError("give a bundle or an image, not both")
        words = None if command is None else words_of(command)
        with self._placed(given | {"bundle": bundle}) as arguments:
            self._client.do("create", command=words, will_start=will_start, **arguments)

    @property
    def name(self) -> str:
        return self._endpoint.text

    @property
    def running(self) -> bool:
        return self._client.call(bool, "running")

    @property
    def ports(self) -> "list[Port]":
        return self.info().ports

    def info(self, *, usage: bool = False) -> "MachineInfo":
        from smolpack.api.machine_info import MachineInfo

        return replace(self._client.call(MachineInfo, "info", usage=usage), name=self.name)

    def start(self, *, cold: bool = False, workload: bool = True) -> None:
        self._client.do("start", cold=cold, workload=workload)

    def start_attached(self, *, cold: bool = False) -> Iterator[bytes]:
        return self._client.blocks("start_attached", cold=cold)

    def stop(self, *, timeout: float | None = None) -> None:
        self._client.do("stop", timeout=timeout)

    def suspend(self) -> None:
        self._client.do("suspend")

    def wait(self, *, timeout: float | None = None) -> bool:
        return self._client.call(bool, "wait", timeout=timeout)

    @translated_errors()
    def start_job(
        self,
        command: Command,
        *,
        env: Mapping[str, str] | None = None,
        env_file: EnvFiles | None = None,
        workdir: str | None = None,
        user: str | None = None,
        timeout: float | None = None,
        stop_after: bool = False,
    ) -> Job:
        call = checked_call(command, with_env_files(env, env_file), workdir, user, timeout)
        how = {key: getattr(call, key) for key in ("command", "env", "workdir", "user", "timeout")}
        return self._client.call(Job, "start_job", stop_after=stop_after, **how)

    def jobs(self) -> list[Job]:
        return list(self._client.items(Job, "jobs"))

    def kill_job(self, job: int) -> Job:
        return self._client.call(Job, "kill_job", job=job)

    def stream_logs(
        self,
        source: Source = "output",
        *,
        follow: bool = True,
        job: int | None = None,
        tail: int | None = None,
    ) -> Iterator[bytes]:
        return self._client.blocks(
            "stream_logs", is_held=not follow, source=source, follow=follow, job=job, tail=tail
        )

    def update(self, **options: "Unpack[UpdateOptions]") -> None:
        from smolpack.api.update import UpdateOptions

        check_options(options, UpdateOptions)
        with self._placed(options) as arguments:
            self._client.do("update", **arguments)

    @translated_errors()
    def checkpoint(self, **options: "Unpack[CheckpointOptions]") -> "Checkpoint":
        from smolpack.api.checkpoints import take_and_write
        from smolpack.api.resolve import opened_of
        from smolpack.library.library import Library
        from smolpack.machine.checkpoint.take import Taken
        from smolpack.remote.bundles import send

        def ancestors() -> "list[OpenedBundle]":
            info = self.info()
            return [self._bundle_with_id(each) for each in {info.bundle, info.head or info.bundle}]

        def take(**how: Any) -> Taken:
            answer: tuple[str, bool, float] = self._client.call(
                tuple[str, bool, float], "take", **how
            )
            bundle = self._checkpoint_with_id(answer[0])
            # Our signature would let the memory be resumed, so it must have been asked for.
            if MEMORY in bundle.config.parts and not how["with_memory"]:
                raise broken("it offered saved memory")
            if any(options.get(key) is not None for key in ("output", "push", "sign_key")):
                bundle.pull()
            return Taken(bundle, *answer[1:])

        with (library := Library.default()).in_use(), ExitStack() as stack:
            taken = take_and_write(library, ancestors, take, options)
            if options.get("sign_key") is not None:  # the other host keeps the signature too
                send(self._client, opened_of(taken), stack, is_there=True)
        return taken

    def fork(self, forks: int | Sequence[str], *, cold: bool = False) -> list[Self]:
        endpoints = self._fork_endpoints(forks)
        self._client.do("fork", forks=[each.name for each in endpoints], cold=cold)
        return list(map(type(self), endpoints))

    def rollback(
        self, bundle: "BundleLike", **options: "Unpack[RollbackOptions]"
    ) -> "Checkpoint | None":
        from smolpack.api.checkpoints import Checkpoint, RollbackOptions

        check_options(options, RollbackOptions)
        with self._placed({"trust_memory": False, **options, "bundle": bundle}) as arguments:
            saved: tuple[str, float] | None = self._client.call(
                tuple[str, float] | None, "rollback", **arguments
            )
        if saved is None:
            return None
        return Checkpoint(self._checkpoint_with_id(saved[0]), changed=True, held_ms=saved[1])

    def restore(
        self,
        bundle: "BundleLike",
        paths: AnyPath | Sequence[AnyPath],
        **options: "Unpack[OpenOptions]",
    ) -> "Restored":
        from smolpack.api.checkpoints import Restored
        from smolpack.api.resolve import OpenOptions
        from smolpack.bundle.diff import Change

        check_options(options, OpenOptions)
        fields = [("changes", list[Change]), ("replaced", str)]
        with self._placed({**options, "bundle": bundle}) as arguments:
            kind = msgspec.defstruct("Restored", fields)
            done: Any = self._client.call(kind, "restore", paths=path_texts(paths), **arguments)
        return Restored(done.changes, done.replaced)

    @translated_errors()
    def archive(self, destination: StrPath, **options: "Unpack[ArchiveOptions]") -> "ArchiveInfo":
        from smolpack.api.keys import read_recipients
        from smolpack.api.schedules import ArchiveInfo, ArchiveOptions

        check_options(options, ArchiveOptions)
        recipients = read_recipients(options.get("encrypt_to"))
        how = {**options, "encrypt_to": recipients and recipients.spellings}
        arguments = without_keys(how | {"destination": destination})
        return self._client.call(ArchiveInfo, "archive", **arguments)

    def archive_now(self) -> "ArchiveInfo":
        from smolpack.api.schedules import ArchiveInfo

        return self._client.call(ArchiveInfo, "archive_now")

    def archive_off(self) -> None:
        self._client.do("archive_off")

    def sync(
        self, *, dry_run: bool = False, two_way: bool = False, prefer: "Side | None" = None
    ) -> "Synced":
        from smolpack.machine.sync.apply import Synced

        return self._client.call(Synced, "sync", dry_run=dry_run, two_way=two_way, prefer=prefer)

    def delete(self, *, force: bool = False, checkpoints: bool = False) -> None:
        self._client.do("delete", force=force, checkpoints=checkpoints)

    def close(self) -> None:
        pass

    def _spawn(self, call: Call, *, stop_after: bool) -> Process:
        with ExitStack() as on_failure:
            exchange = self._client.begin("spawn", call=call, stop_after=stop_after)
            process = PeerCommand(call, on_failure.enter_context(closing(exchange)))
            on_failure.pop_all()
        on_cancel(process.kill)
        return process

    def _opened_bundle(self) -> "OpenedBundle":
        return self._bundle_with_id(self.info().bundle)

    @translated_errors()
    def _bundle_with_id(self, bundle_id: str) -> "OpenedBundle":
        from smolpack.remote.bundles import PeerBundle

        return PeerBundle(self._client, bundle_id)

    def _checkpoint_with_id(self, bundle_id: str) -> "OpenedBundle":
        if (bundle := self._bundle_with_id(bundle_id)).config.checkpoint is None:
            raise broken("it offered a bundle in place of a checkpoint")
        return bundle

    def _latest_start(self) -> Status:
        return self._client.call(Status, "latest_start")

    def _settings(self) -> Settings:
        return self._client.call(Settings, "settings")

    def _archive_info(self) -> "ArchiveInfo":
        from smolpack.api.schedules import ArchiveInfo

        return self._client.call(ArchiveInfo, "archive_info")

    def _set_network(self, network: Network | None) -> None:
        self._client.do("set_network", network=network)

    def _record_step(self, step: Step) -> None:
        self._client.do("record_step", step=step)

    def _check_removable(self) -> None:
        self._client.do("check_removable")

    def _fork_endpoints(self, forks: int | Sequence[str]) -> list[Endpoint]:
        if isinstance(forks, int):
            raise UsageError("the forks of a remote machine need names")
        own = self._endpoint
        found = [parse_endpoint(e) if is_remote(e) else own.beside(e) for e in parsed(str, forks)]
        if strangers := [each.text for each in found if each.place != own.place]:
            raise UsageError(
                f"{strangers[0]} is not in the same place as {own.text}",
                "Make the fork there, and move it with `smolpack handoff`.",
            )
        return found

    @contextmanager
    def _placed(self, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        from smolpack.remote.bundles import Placing

        with translated_errors(), ExitStack() as stack:
            yield Placing(self._client, options, stack).arguments()


def without_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a call that runs wholly on the other host, which gets no key."""
    from smolpack.api.keys import default_identities

    given = {key: value for key, value in options.items() if key != "identity" or value}
    if identities := given.get("identity"):  # the CLI passes SMOLPACK_IDENTITY as if it were given
        several = identities if isinstance(identities, list | tuple) else [identities]
        if [getattr(each, "_source", None) for each in several] == list(default_identities()):
            del given["identity"]
    for key in ("sign_key", "identity", "verify_key", "verify", "smolfile"):
        if given.get(key):
            raise UsageError(
                f"--{key.replace('_', '-')} cannot be used here, because the other host would do "
                "the work, and it gets none of this host's files",
                "Run the command on that host, or give the address of the machine's archive.",
            )
    return plain_options(given)
