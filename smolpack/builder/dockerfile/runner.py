"""Runs RUN steps in a VM, and reads their results from the overlay's upper disk."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from typing import Self

from msgspec.structs import replace

from smolpack.builder import rootfs
from smolpack.builder.copies import check_mount_points
from smolpack.builder.dockerfile.copying import tree_path
from smolpack.builder.dockerfile.steps import Mount, Run
from smolpack.builder.writable import FileDisk
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import BuildError, GuestError, NotFoundError, StepError
from smolpack.format.config import FORMAT, Config, encode_config
from smolpack.fs.ext4.read import Ext4
from smolpack.fs.ext4.write import write_ext4
from smolpack.fs.tree import Node, clone, ensure_folder, new_file, new_folder, resolve
from smolpack.fs.upper_tree import read_tree
from smolpack.guest import lifecycle, pausing, steps
from smolpack.guest.process import Call
from smolpack.guest.setup import hosts_file
from smolpack.guest.steps import BIND, MOVE, READ_ONLY, REMOUNT
from smolpack.launcher.vm_config import Disk
from smolpack.library.kits import Kit
from smolpack.library.library import Library
from smolpack.machine.host_paths import is_within
from smolpack.machine.host_values import HostValues, read_host_values, read_secret_bytes
from smolpack.machine.layers import DISK_FOLDERS, wanted_size
from smolpack.machine.provisioning import run_shown
from smolpack.machine.running import AGENT_SOCKET, RunningMachine
from smolpack.machine.setup import DEFAULT_HOST_NAME, Grants, Setup
from smolpack.smolfile.settings import Settings
from smolpack_registry.oci import Platform

# In a build, these are ordinary folders of the image. The launcher's mounts are moved off them.
_UNCOVERED = ("/tmp", "/run", lifecycle.WORKSPACE)
_OTHER_MOUNT_POINTS = ("/proc", "/sys", "/dev")
_MANAGED = (b"hosts", b"resolv.conf")  # files in /etc that the image keeps as they were
# Relative paths are outside the machine's root, where only the guest's init can see them.
_ASIDE, _MOUNTED = "disks/aside", "disks/workspace/mounts"


class Host:
    """What a build's VMs get from the host. Each value is read when a step first needs it."""

    def __init__(self, library: Library, setup: Setup) -> None:
        self.library = library
        self.setup = setup  # its settings size the VM, and its secrets are only for mounts
        self._read = cache(partial(read_secret_bytes, library, volumes=setup.grants.volumes))

    @cached_property
    def network_values(self) -> HostValues:
        return read_host_values(self.library, _network_grants(self.setup.grants))

    def secret(self, mount: Mount) -> bytes | None:
        # A secret's name is a variable's name, but an id may have dots and dashes.
        name, grants = re.sub(r"\W", "_", mount.id, flags=re.ASCII), self.setup.grants
        if secret := next((each for each in grants.secrets if each.name == name), None):
            return self._read(secret)
        if credential := next((each for each in grants.credentials if each.variable == name), None):
            return credential.placeholder.encode()
        if mount.is_required:
            raise NotFoundError(
                f"the step needs the secret {mount.id}",
                f"Pass --secret {name}=file:PATH, or --secret {name}=env:VARIABLE.",
            )
        return None

    def agent(self, mounts: Sequence[Mount]) -> str | None:
        wanted = [each for each in mounts if each.kind == "ssh"]
        if wanted and self.setup.grants.ssh_agent:
            return read_host_values(self.library, Grants(ssh_agent=True)).ssh_agent
        if any(each.is_required for each in wanted):
            raise NotFoundError("the step needs the SSH agent", "Pass --ssh-agent.")
        return None


class BuildMachine:
    """A VM that has a stage's files as its root, and the mounts of the step that started it."""

    def __init__(
        self,
        host: Host,
        kit: Kit,
        architecture: str,
        root: Node,
        first: Run,
        contents: Mapping[Mount, Node],
    ) -> None:
        """Boot the VM. `contents` has the files of each bind and cache mount."""
        self._root, self._first = clone(root), first
        self._has_workdir = True
        secrets = {each: host.secret(each) for each in first.mounts if each.kind == "secret"}
        self._secrets = {mount: data for mount, data in secrets.items() if data is not None}
        agent = host.agent(first.mounts)
        absent = {*(secrets.keys() - self._secrets.keys())}
        absent |= {each for each in first.mounts if each.kind == "ssh" and not agent}
        self._mounts = [each for each in first.mounts if each not in absent]
        self._contents = contents
        with ExitStack() as stack:
            self._folder = stack.enter_context(host.library.scratch())
            disks = self._write_disks(host.setup.settings)
            parts = {"kernel": kit.kernel, "initramfs": kit.initramfs, "rootfs": kit.initramfs}
            platform = Platform("linux", architecture)
            config = Config(FORMAT, (), "machine", platform, parts, kit.info, Settings())
            kit_only = OpenedBundle(host.library, encode_config(config))
            # The machine is granted no secret, so it uses the values only to mask its output.
            values = {mount.id: os.fsdecode(data.strip()) for mount, data in self._secrets.items()}
            setup = _setup_for(host.setup, first, has_agent=bool(agent))
            given = host.network_values if first.has_network else HostValues()
            given = replace(given, secrets=values, ssh_agent=agent)
            machine = RunningMachine(kit_only, setup, given, disks, keeps_workspace=False)
            self._machine = stack.enter_context(machine)
            steps.perform(machine.channel, list(self._mount_steps()))
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def suits(self, run: Run) -> bool:
        """Return whether the next step can run here too."""
        is_plain = not (self._first.mounts or run.mounts) and run.workdir == self._first.workdir
        return is_plain and self._has_workdir and run.has_network == self._first.has_network

    @contextmanager
    def result_of(self, run: Run) -> Iterator[tuple[Node, dict[Mount, Node]]]:
        """Run a step, and yield the root's files and the cache mounts'. Read them in the block."""
        channel, variables = self._machine.channel, dict(run.proxies + run.variables)
        for mount in self._mounts:
            if mount.variable:
                variables[mount.variable] = os.fsdecode(self._secrets[mount].removesuffix(b"\n"))
            if mount.kind == "ssh":
                variables["SSH_AUTH_SOCK"] = str(mount.target)
        if run.script:
            path = run.command[-1]
            script = steps.write(path, run.script.encode(), 0o755)
            steps.perform(channel, [steps.make_folder(os.path.dirname(path)), script])
        call = Call(run.command, env=variables, workdir=run.workdir, user=run.user or "0")
        code, output = run_shown(self._machine, call)
        if code:
            raise StepError(f"the step failed with exit code {code}", output=output)
        lifecycle.shut_down_disks(channel)
        with ExitStack() as stack:
            delta, workspace = (
                Ext4(FileDisk(stack.enter_context((self._folder / name).open("rb")).fileno()), name)
                for name in ("delta", "workspace")
            )
            caches = {
                mount: self._read(workspace, f"mounts/{number}")
                for number, mount in enumerate(self._mounts)
                if mount.kind == "cache" and not mount.is_read_only
            }
            result = self._without_our_files(self._read(delta, "upper", self._root))
            # If the step deleted it, the next one needs a new machine, which makes it again.
            self._has_workdir = resolve(result, tree_path(run.workdir)) is not None
            yield result, caches
        pausing.thaw_disks(channel)

    def _read(self, disk: Ext4, path: str, lower: Node | None = None) -> Node:
        top = disk.root
        for name in tree_path(path):
            child = top.child(name)
            if child is None or not child.is_folder:
                raise GuestError(f"the step destroyed the machine's {disk.label} disk")
            top = child
        return read_tree(top, lower)

    def _without_our_files(self, result: Node) -> Node:
        before, after = (resolve(each, (b"etc",)) for each in (self._root, result))
        for name in _MANAGED if after else ():
            assert after is not None
            if before and name in before.children:
                after.children[name] = before.children[name]
            else:
                after.children.pop(name, None)
        return dataclasses.replace(new_folder(), children=result.children)

    def _write_disks(self, settings: Settings) -> dict[str, Disk]:
        with (self._folder / "rootfs").open("xb") as file:
            sizes = {"rootfs": rootfs.write(self._with_mount_points(), file.fileno())}
        mounted = new_folder()
        for number, mount in enumerate(self._mounts):
            if mount in self._contents:
                rootfs.prefetch(self._contents[mount])
                mounted.children[b"%d" % number] = self._contents[mount]
        for name, folders in DISK_FOLDERS.items():
            contents = {each: new_folder() for each in folders}
            sizes[name] = wanted_size(name, settings)
            with (self._folder / name).open("xb") as file:
                extra = {b"mounts": mounted} if name == "workspace" else {}
                write_ext4(file.fileno(), sizes[name], name, contents | extra)
        return {name: Disk(self._folder / name, size, direct=True) for name, size in sizes.items()}

    def _with_mount_points(self) -> Node:
        """Add what the launcher and the mounts need, so that none of it lands in the result."""
        root = clone(self._root)
        check_mount_points(root)
        root.children.setdefault(b"tmp", new_folder(0o1777))
        for folder in (*_UNCOVERED, *_OTHER_MOUNT_POINTS, self._first.workdir):
            ensure_folder(root, tree_path(folder))
        ensure_folder(root, (b"etc",)).children.update(
            {b"hosts": new_file(hosts_file(b"", DEFAULT_HOST_NAME)), b"resolv.conf": new_file(b"")}
        )
        for mount in self._mounts:
            path, is_folder = tree_path(mount.target or ""), self._is_folder(mount)
            existing = resolve(root, path)
            if path and existing and existing.is_folder != is_folder:
                kind = "folder" if is_folder else "file"
                raise BuildError(f"cannot mount a {kind} at {mount.target}, which is not a {kind}")
            if not existing:
                parent = ensure_folder(root, path[:-1])
                parent.children[path[-1]] = new_folder() if is_folder else new_file(b"")
        return root

    def _is_folder(self, mount: Mount) -> bool:
        return self._contents[mount].is_folder if mount in self._contents else mount.kind == "tmpfs"

    def _mount_steps(self) -> Iterator[steps.Step]:
        for path in _UNCOVERED:
            yield from steps.make_folders(_ASIDE + path)
            yield steps.mount(path, _ASIDE + path, "", MOVE)
        covers = list(_OTHER_MOUNT_POINTS)
        # A folder sorts before those inside it.
        placed = sorted((each.target, at) for at, each in enumerate(self._mounts) if each.target)
        for target, number in placed:
            if any(is_within(target, each) for each in covers):  # its mount point is hidden
                is_folder = self._is_folder(self._mounts[number])
                yield from steps.make_folders(target if is_folder else os.path.dirname(target))
                yield from () if is_folder else [steps.write(target, b"", 0o644)]
            yield from self._steps_for(number, target)
            covers.append(target)
        for target, number in placed:
            if self._mounts[number].is_read_only or self._mounts[number].kind == "secret":
                yield steps.mount("", target, "", BIND | REMOUNT | READ_ONLY)

    def _steps_for(self, number: int, target: str) -> Iterator[steps.Step]:
        mount, source = self._mounts[number], f"{_MOUNTED}/{number}"
        if mount.kind == "tmpfs":
            yield steps.mount(
                "tmpfs", target, "tmpfs", 0, f"size={mount.size}" if mount.size else ""
            )
            return
        if mount.kind == "ssh":
            source = _ASIDE + AGENT_SOCKET
        elif mount.kind == "secret":
            source = f"{_ASIDE}/run/secret-{number}"  # in memory, so it never reaches a disk
            yield steps.write(source, self._secrets[mount], mount.mode or 0o400)
            yield steps.adopt(source, mount.uid, mount.gid)
        yield steps.mount(source, target, "", BIND)


def _setup_for(setup: Setup, run: Run, *, has_agent: bool) -> Setup:
    settings = setup.settings
    grants = _network_grants(setup.grants) if run.has_network else Grants()
    return replace(
        setup,
        settings=Settings(
            cpus=settings.cpus,
            memory=settings.memory,
            network=settings.network if run.has_network else None,
        ),
        grants=replace(grants, ssh_agent=has_agent),
    )


def _network_grants(grants: Grants) -> Grants:
    return replace(grants, volumes=(), ports=(), secrets=(), ssh_agent=False, docker_socket=False)
