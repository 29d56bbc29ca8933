"""Bundles that go to another host for a machine there, and bundles that are read from one."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, NoReturn, cast

from smolpack.api.env_files import with_env_files
from smolpack.api.resolve import BundleLike, Finder, OpenOptions
from smolpack.bundle.opened import OpenedBundle
from smolpack.bundle.signatures.admission import is_resumable
from smolpack.errors import NotFoundError, TransferError, UsageError
from smolpack.library.library import Library
from smolpack.limits import MAX_NAMES
from smolpack.remote import protocol
from smolpack.remote.calls import plain_options
from smolpack.remote.chunks import Outbox, check_frame, keep_offered
from smolpack.remote.client import Client
from smolpack.remote.protocol import Done, Fetch, Find, Offer
from smolpack.remote.remote_end import RemoteEnd, send_bundle
from smolpack.stores import files
from smolpack.support import report


@contextmanager
def transfer(client: Client) -> Iterator[RemoteEnd]:
    """Speak the handoff protocol in a channel. This blocks `gc` on the other host."""
    with closing(client.begin("transfer")) as exchange:
        yield RemoteEnd(exchange.channel, client.endpoint.label)


class PeerBundle(OpenedBundle):
    """A bundle in another host's library. Its chunks are fetched and checked as they are read."""

    def __init__(self, client: Client, bundle_id: str) -> None:
        with transfer(client) as end:
            self.client, self._offer = client, end.ask(Find(bundle_id, is_id=True), Offer)
        if self._offer.id != bundle_id:
            raise protocol.broken("it offered another bundle than the one that was asked for")
        super().__init__(Library.default(), self._offer.config)
        if self._offer.came_encrypted:
            self.library.mark_decrypted(self.id)

    def fetch_chunks(self, names: Collection[bytes], label: str | None = None) -> None:
        if not (absent := self.library.chunks.absent(names)):
            return
        reporter = report.current() if label else report.Reporter()
        with (
            transfer(self.client) as end,
            self.library.chunks.writer() as writer,
            reporter.progress(label or "", None) as advance,
        ):
            end.ask(Find(self.id, is_id=True), Offer)
            for start in range(0, len(absent), MAX_NAMES):
                wanted = set(asked := absent[start : start + MAX_NAMES])
                for frames in end.fetch(Fetch(self.id, asked)):
                    for name, frame in frames.frames:
                        check_frame(name, frame, wanted)
                        writer.add(name, frame)
                        advance(len(frame))
                if wanted:
                    raise protocol.broken("a chunk that was asked for has not arrived")

    def record(self, *, name: bool = True) -> None:
        keep_offered(self.library, self._offer)


def send(client: Client, bundle: OpenedBundle, stack: ExitStack, *, is_there: bool) -> None:
    """Send a bundle's missing chunks and its signatures. It is safe from `gc` while `stack` is.

    A host gets no chunk of a bundle that came from it, since it could have named any of ours.
    """
    end, outbox = stack.enter_context(transfer(client)), Outbox()
    with bundle.library.in_use():
        send_bundle(outbox.offer(bundle), _refuse if is_there else outbox.frames, end)
    end.ask(protocol.Keep(bundle.id), Done)


def _refuse(_: Fetch) -> NoReturn:
    raise protocol.broken("it asked for chunks of its own bundle")


class Placing:
    """Turns the arguments of a call into those of the same call on another host.

    Bundles are found, verified and decrypted here, so that no key leaves this host.
    """

    def __init__(self, client: Client, options: Mapping[str, Any], stack: ExitStack) -> None:
        self._client, self._stack, self._options = client, stack, dict(options)
        self._opening = {key: options.get(key) for key in OpenOptions.__optional_keys__}
        self.is_vouched = False

    @cached_property
    def architecture(self) -> str:
        return self._client.call(str, "architecture")

    def arguments(self) -> dict[str, Any]:
        options = self._options
        if options.get("smolfile") is not None or options.get("grant"):
            raise UsageError(
                "a Smolfile's requests are for this host, so they cannot be granted on another",
                "Use flags, whose paths and variables refer to the other host.",
            )
        bundle, workspace = options.pop("bundle", None), options.pop("workspace_from", None)
        placed: dict[str, Any] = {}
        if bundle is not None:
            placed["bundle"] = self._place(bundle, options.pop("verify_key", None))
            if self.is_vouched and "trust_memory" in options:
                options["trust_memory"] = True
        if workspace is not None:
            key = options.pop("workspace_key", None)
            placed["workspace_from"] = self._place(workspace, key, is_workspace=True)
        options.pop("identity", None)
        options["env"] = with_env_files(options.get("env"), options.pop("env_file", None))
        return plain_options(options) | placed

    def _place(self, given: BundleLike, key: object, *, is_workspace: bool = False) -> object:
        try:
            bundle, is_verified = self._find(given, key, is_workspace)
        except (NotFoundError, TransferError):
            is_path = not isinstance(given, str) or given.startswith((".", "/", "~"))
            if key is not None or is_path or os.fspath(cast(str, given)).endswith(files.EXTENSIONS):
                raise
            return given  # it may be one of that host's checkpoints, or in a registry near it
        is_there = isinstance(bundle, PeerBundle) and (
            bundle.client.endpoint.library == self._client.endpoint.library
        )
        if not is_workspace:
            self.is_vouched = is_verified or is_resumable(bundle.library, bundle)
        if isinstance(given, str) and bundle.tag:
            how = plain_options({name: self._opening[name] for name in ("pull", "plain_http")})
            how["platform"] = str(bundle.config.platform)
            is_there = self._client.call(Any, "find", reference=given, **how) == bundle.id
            if is_there and key is None and not is_workspace:
                self._options["platform"] = how["platform"]
                return given  # the machine then remembers its archive
        if not is_there or key is not None:
            send(self._client, bundle, self._stack, is_there=is_there)
        return {"id": bundle.id}

    def _find(
        self, given: BundleLike, key: object, is_workspace: bool
    ) -> tuple[OpenedBundle, bool]:
        opening = self._opening | {"verify_key": key, "platform": "all"}
        if not is_workspace and self._opening["platform"]:
            opening["platform"] = self._opening["platform"]
        finder = Finder(Library.default(), cast(OpenOptions, opening))
        try:
            found = finder.all(given)
        except NotFoundError:  # the library may have only some of a tag's platforms
            if opening["platform"] != "all":
                raise
            native = cast(OpenOptions, opening | {"platform": self.architecture})
            found = Finder(finder.library, native).all(given)
        if len(found) > 1:
            found.sort(key=lambda each: each.config.architecture != self.architecture)
        return found[0], key is not None
