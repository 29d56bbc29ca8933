"""Checks the owner's options, and runs the server. The `api` extra is imported late."""

import contextvars
import os
import re
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self, Unpack, cast

from smolpack.api.arguments import StrPath, check_options, is_remote
from smolpack.api.bundle import open_all
from smolpack.api.create import BootOptions
from smolpack.api.env_files import with_env_files
from smolpack.api.machine_options import MachineOptions, parse_flags
from smolpack.api.resolve import OpenOptions, opened_of
from smolpack.errors import Error, UsageError
from smolpack.library.library import Library
from smolpack.limits import KIB
from smolpack.support.failures import translated_errors
from smolpack.support.processes import allow_open_files
from smolpack_registry.reference import is_loopback

if TYPE_CHECKING:
    import uvicorn

    from smolpack.e2b.sandboxes import Ceiling

_CPUS, _MEMORY = 2, 1024  # for a template that has no size of its own
_DESCRIPTORS = 65536
_NETWORK_FLAGS = ("allow_hosts", "allow_cidrs", "check_sni")


class ApiOptions(MachineOptions, OpenOptions, total=False):
    """What every sandbox gets. Its CPUs, memory and network are the most that a client can have."""


class ApiServer:
    """A running server for the E2B SDKs. Get one from `smolpack.serve_api`.

    Leaving a `with` block closes the server. Its sandboxes keep running.

    Attributes:
        url (str): The value for both `E2B_API_URL` and `E2B_SANDBOX_URL`.
    """

    def __init__(
        self, server: "uvicorn.Server", listener: socket.socket, url: str, held: ExitStack
    ) -> None:
        self.url, self._server, self._is_over = url, server, threading.Event()

        def run() -> None:
            try:
                with held:
                    server.run([listener])
            finally:
                self._is_over.set()

        threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()

    def wait(self) -> None:
        """Block until another thread closes the server."""
        self._is_over.wait()

    def close(self) -> None:
        """Stop the server. Requests in progress have one second to finish."""
        self._server.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@translated_errors()
def serve_api(
    listen: str = "127.0.0.1:3000",
    *,
    api_key_file: StrPath,
    templates: Mapping[str, StrPath],
    max_machines: int = 20,
    on: str | None = None,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    **options: Unpack[ApiOptions],
) -> ApiServer:
    """Serve E2B's protocol in a background thread, and return immediately.

    This needs smolpack's `api` extra.

    Args:
        listen: The `HOST:PORT` to listen on. Any host but loopback needs TLS. Port 0 picks a free
            port.
        api_key_file: A file with an API key on each line. A key is `e2b_` and then at least 32
            lower-case hexadecimal digits.
        templates: The bundle for each template's name. The SDKs ask for `base` by default.
        max_machines: The most sandboxes that may exist, running or paused.
        on: Keep the machines at `ssh://HOST` or `k8s://NAMESPACE`, instead of on this host.
        tls_cert: A certificate file, for serving HTTPS.
        tls_key: The certificate's private key file.
        **options: The settings and grants of every sandbox.

    Returns:
        The running server.

    Raises:
        UsageError: An argument or a key is invalid, or `listen` needs TLS.
        Error: The extra is missing, the port is not available, another server has these sandboxes,
            or a template could not be opened. `smolpack.open` lists those errors.
    """
    if not all(map(find_spec, ("python_multipart", "starlette", "uvicorn"))):
        raise Error(
            "the API server needs the packages of smolpack's `api` extra",
            "In your clone of smolpack, run: pipx install --force '.[api]'",
        )
    import uvicorn

    from smolpack.api.registries import split_address
    from smolpack.e2b.app import make_app
    from smolpack.e2b.records import claim_folder
    from smolpack.e2b.sandboxes import Sandboxes

    host, port = split_address(listen)
    if (tls_cert is None) != (tls_key is None):
        raise UsageError("TLS needs a certificate and its key", "Give --tls-cert and --tls-key.")
    if tls_cert is None and not is_loopback(listen):
        raise UsageError(
            f"{host} is not loopback, so the API key would cross the network unencrypted",
            "Give --tls-cert and --tls-key, or listen on 127.0.0.1.",
        )
    keys, library = read_keys(api_key_file), Library.default()
    ceiling = _ceiling(templates, max_machines, on, options)
    allow_open_files(_DESCRIPTORS)  # each command takes five
    with ExitStack() as held:
        folder, lock = claim_folder(library, ceiling.place)
        held.callback(os.close, lock)
        config = uvicorn.Config(
            make_app(Sandboxes(library, folder, ceiling), keys),
            log_config=None,
            log_level="critical",
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=620,  # longer than the SDKs keep a connection
            timeout_graceful_shutdown=1,
            ssl_certfile=tls_cert and os.fspath(tls_cert),
            ssl_keyfile=tls_key and os.fspath(tls_key),
        )
        try:
            config.load()
        except OSError as error:
            raise UsageError(f"cannot use {tls_cert} and {tls_key} for TLS: {error}") from None
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        address = host.strip("[]"), port
        listener = held.enter_context(socket.create_server(address, family=family, backlog=2048))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"{'https' if tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
        return ApiServer(uvicorn.Server(config), listener, url, held.pop_all())


def read_keys(path: StrPath) -> list[str]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(64 * KIB)
    keys = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    if not keys or not all(re.fullmatch(r"e2b_[0-9a-f]{32,}", each) for each in keys):
        raise UsageError(
            f"each line of {path} must be e2b_ and then at least 32 lower-case hexadecimal digits",
            'Make a key with: echo "e2b_$(openssl rand -hex 20)" > FILE',
        )
    return keys


def _ceiling(
    templates: Mapping[str, StrPath], machines: int, on: str | None, options: ApiOptions
) -> "Ceiling":
    from smolpack.e2b.network import ceiling_of
    from smolpack.e2b.sandboxes import Ceiling, Template

    check_options(options, ApiOptions)
    if not templates or "" in templates or machines < 1:
        raise UsageError(
            "the server needs a template, and room for a machine", "Pass --template base=BUNDLE."
        )
    for name in ("smolfile", "grant", "idle_timeout", "idle_action"):
        if options.get(name):
            raise UsageError(
                f"--{name.replace('_', '-')} does not apply to sandboxes",
                "Build the Smolfile as a template. A client sets each sandbox's timeout.",
            )
    flags, found = parse_flags(options), {}
    cpus, memory = flags.settings.cpus, flags.settings.memory
    opening = cast(OpenOptions, {key: options.get(key) for key in OpenOptions.__optional_keys__})
    for name, bundle in templates.items():
        text = bundle if isinstance(bundle, str) else os.path.abspath(bundle)
        own = opened_of(open_all(text, **opening)[0]).config.settings
        size = own.cpus or cpus or _CPUS, own.memory or memory or _MEMORY
        found[name] = Template(text, min(size[0], cpus or size[0]), min(size[1], memory or size[1]))
    left_out = ("idle_timeout", "env_file", *_NETWORK_FLAGS)
    kept = {key: value for key, value in options.items() if key not in left_out}
    kept["env"] = with_env_files(options.get("env"), options.get("env_file"))
    return Ceiling(
        _place(on),
        found,
        cast(BootOptions, kept),
        cpus or max(each.cpus for each in found.values()),
        memory or max(each.memory for each in found.values()),
        ceiling_of(flags),
        machines,
    )


def _place(on: str | None) -> str:
    if on is None:
        return ""
    from smolpack.remote.endpoints import parse_endpoint

    if not is_remote(on) or parse_endpoint(on, needs_name=False).name:
        raise UsageError(f"--on takes ssh://HOST or k8s://NAMESPACE, not {on!r}")
    return f"{on.rstrip('/')}/"
