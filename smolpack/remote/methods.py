"""What a peer does for each call. The client has a login here, so this is no security boundary."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import signature
from typing import Any

import msgspec

import smolpack
from smolpack.api.machine import Machine
from smolpack.errors import UnsupportedError
from smolpack.format.config import Step
from smolpack.guest.process import Call, Process
from smolpack.library.library import Library
from smolpack.platforms import host_architecture
from smolpack.remote.calls import Request
from smolpack.support.threads import Cancellation

# These are called on the machine, with the arguments that they have in the public API.
_OF_A_MACHINE = (
    *("info", "start", "start_attached", "stop", "suspend", "wait", "update", "restore", "delete"),
    *("start_job", "jobs", "kill_job", "stream_logs", "sync"),
    *("archive", "archive_now", "archive_off"),
)
_BUNDLE_ARGUMENTS = ("bundle", "workspace_from", "first", "second")
_METHODS: dict[str, Callable[..., object]] = {}


def call(request: Request) -> object:
    arguments = dict(request.arguments)
    for key in _BUNDLE_ARGUMENTS:
        if isinstance(arguments.get(key), dict):
            arguments[key] = _bundle(arguments[key]["id"])
    if credentials := arguments.get("credentials"):
        arguments["credentials"] = msgspec.convert(
            credentials, list[str | smolpack.Credential] | str
        )
    if request.method in _OF_A_MACHINE:
        method, first = getattr(Machine.get(request.name), request.method), []
    else:
        method, first = _METHODS.get(request.method), [request.name]
    try:
        signature(method).bind(*first, **arguments)
    except TypeError:
        raise UnsupportedError(
            "the smolpack on the other host is too old for this command", "Upgrade smolpack there."
        ) from None
    return method(*first, **arguments)


def _bundle(bundle_id: str) -> "smolpack.Bundle":
    from smolpack.bundle.resolve import open_record

    return smolpack.Bundle(open_record(Library.default(), bundle_id))


def _method(function: Callable[..., object]) -> Callable[..., object]:
    _METHODS[function.__name__.lstrip("_")] = function
    return function


@_method
def _spawn(name: str, call: object, stop_after: bool) -> Process:
    with Cancellation():  # when the client goes, the supervisor decides whether to kill it
        return Machine.get(name)._spawn(msgspec.convert(call, Call), stop_after=stop_after)


@_method
def _set_network(name: str, network: object) -> None:
    Machine.get(name)._set_network(msgspec.convert(network, smolpack.Network | None))


@_method
def _running(name: str) -> bool:
    return Machine.get(name).running


@_method
def _latest_start(name: str) -> object:
    return Machine.get(name)._latest_start()


@_method
def _settings(name: str) -> object:
    return Machine.get(name)._settings()


@_method
def _archive_info(name: str) -> object:
    return Machine.get(name)._archive_info()


@_method
def _record_step(name: str, step: object) -> None:
    Machine.get(name)._record_step(msgspec.convert(step, Step))


@_method
def _check_removable(name: str) -> None:
    Machine.get(name)._check_removable()


@_method
def _architecture(_: str) -> str:
    return host_architecture()


@_method
def _machines(name: str, **options: Any) -> object:
    return smolpack.machines([name] if name else [], **options)


@_method
def _find(_: str, reference: str, **options: Any) -> str | None:
    """Download a bundle from a registry, so that the client need not send it."""
    from smolpack.api.resolve import finder_for

    with suppress(smolpack.Error), Library.default().in_use():
        (found := finder_for(options).one(reference)).pull()  # type: ignore[arg-type]
        return found.id
    return None


@_method
def _create(name: str, bundle: Any, command: Any, will_start: bool, **options: Any) -> None:
    from smolpack.api.create import create_machine

    create_machine(bundle, name, command, options, will_start=will_start)  # type: ignore[arg-type]


@_method
def _fork(name: str, forks: list[str], cold: bool) -> None:
    Machine.get(name).fork(forks, cold=cold)


@_method
def _take(name: str, **options: Any) -> tuple[str, bool, float]:
    from smolpack.api.checkpoints import take_checked

    machine = Machine.get(name)._named("have checkpoints")
    with machine.stored.library.in_use():
        taken = take_checked(machine.store, machine.freeze, **options)
    return taken.bundle.id, taken.changed, taken.held_ms


@_method
def _rollback(name: str, **options: Any) -> tuple[str, float] | None:
    saved = Machine.get(name).rollback(**options)
    return (saved.id, saved.held_ms) if saved else None


@_method
def _history(name: str, **options: Any) -> object:
    return smolpack.history(name, **options)


@_method
def _prune(name: str, **options: Any) -> object:
    return smolpack.prune(name, **options)


@_method
def _bisect(name: str, **options: Any) -> object:
    return smolpack.bisect(name, **options)


@_method
def _inspect(name: str, **options: Any) -> object:
    from smolpack.api.bundle import describe

    return describe(f"{name}:", **options)


@_method
def _read_file(name: str, **arguments: Any) -> Iterator[bytes]:
    yield smolpack.open(f"{name}:").read_file(**arguments)


@_method
def _stream_file(name: str, **arguments: Any) -> object:
    return smolpack.open(f"{name}:").stream_file(**arguments)


@_method
def _list_dir(name: str, **arguments: Any) -> object:
    return smolpack.open(f"{name}:").list_dir(**arguments)


@_method
def _walk(name: str, **arguments: Any) -> object:
    return smolpack.open(f"{name}:").walk(**arguments)


@_method
def _extract(name: str, path: str, with_top: bool) -> Iterator[object]:
    """Yield each item, followed by its data and the sizes of its holes, and then by None."""
    from smolpack.bundle.view import read_sparsely
    from smolpack.machine.copy.from_bundle import items_below

    state = smolpack.open(f"{name}:")
    items, files = items_below(state._file(path), with_top=with_top)
    for item in items:
        yield item
        if item.entry.kind == "file":
            yield from read_sparsely(files[item.names].content, 0, item.entry.size)
            yield None


@_method
def _diff(_: str, first: Any, second: Any, paths: list[str]) -> object:
    return smolpack.open(first).diff(second, paths)


@_method
def _patch(_: str, first: Any, second: Any, paths: list[str], relative: str | None) -> object:
    return smolpack.open(first)._patch_blocks(second, paths, relative)
