"""Chooses a kit's kernel modules, and packs them with the index that loads them on demand."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from smolpack.errors import UnsupportedError
from smolpack.fs.cpio import write_cpio
from smolpack.guest.defaults import MODULES
from smolpack.launcher.initramfs import (
    BOOT_MODULES,
    NIC_MODULES,
    OPTIONAL_MODULES,
    SHARE_MODULES,
    load_order,
)
from smolpack.limits import MAX_KIT_PART

# A bundle's kit never changes, so it also includes modules that a future launcher may need.
_FOR_LAUNCHERS = (
    *(*BOOT_MODULES, *OPTIONAL_MODULES, *NIC_MODULES, *SHARE_MODULES),
    *("virtio_pci", "virtio_balloon"),
)
# What Docker's check-config.sh asks for, other than btrfs and encrypted overlay networks, with
# what Podman, nftables, `ss` and VPNs use. The config does not list them, as every checkpoint
# repeats the config.
_ON_DEMAND = """
    bridge br_netfilter veth dummy vxlan macvlan ipvlan wireguard squashfs autofs4
    inet_diag tcp_diag udp_diag unix_diag xfrm_user cls_cgroup ip_vs ip_vs_rr ip_set ip_set_hash_net
    nf_conntrack_netlink nf_nat_ftp nf_nat_tftp nf_log_syslog
    iptable_filter iptable_mangle iptable_nat iptable_raw ipt_REJECT
    ip6table_filter ip6table_mangle ip6table_nat ip6table_raw ip6t_REJECT ip6t_rt
    nft_chain_nat nft_compat nft_counter nft_ct nft_fib_inet nft_limit nft_log nft_masq nft_nat
    nft_numgen nft_objref nft_redir nft_reject_inet
    xt_CHECKSUM xt_CT xt_LOG xt_MASQUERADE xt_REDIRECT xt_TCPMSS xt_addrtype xt_bpf xt_comment
    xt_connmark xt_conntrack xt_hl xt_ipvs xt_limit xt_mark xt_multiport xt_nat xt_owner xt_physdev
    xt_recent xt_set xt_state xt_statistic xt_tcpudp
""".split()  # noqa: SIM905
# The kernel never asks for br_netfilter, and an image may have no modprobe with which to load it.
_COMPANIONS = {"bridge": ("br_netfilter",)}

ReadModule = Callable[[str], bytes | None]
Dependencies = dict[str, tuple[str, ...]]


def pack_modules(read: ReadModule) -> tuple[bytes, Dependencies]:
    """Return a kit's initramfs, and the dependencies of the modules that a launcher loads."""
    modules: dict[str, bytes] = {}
    _add(modules, _FOR_LAUNCHERS, read)
    listed = {name: _dependencies(module) for name, module in modules.items()}
    _add(modules, _ON_DEMAND, read)
    names = sorted(modules)
    # kmod runs an `install` line for a name that it cannot find in /lib/modules.
    installs = "".join(f"install {name} {MODULES}/modprobe {name}\n" for name in names)
    files = {
        "modules": None,
        **{f"modules/{name}.ko": modules[name] for name in names},
        "modules/index": "".join(sorted(_index(modules))).encode(),
        "modules/modprobe.d": None,
        "modules/modprobe.d/kit.conf": installs.encode(),
    }
    return write_cpio(files), listed


def _add(modules: dict[str, bytes], names: Iterable[str], read: ReadModule) -> None:
    pending = list(names)
    while pending:
        name = pending.pop()
        if name not in modules and (module := read(name)) is not None:
            modules[name] = module
            if sum(map(len, modules.values())) > MAX_KIT_PART:
                raise UnsupportedError(f"the set of modules is larger than {MAX_KIT_PART} bytes")
            pending += _dependencies(module)


def _index(modules: Mapping[str, bytes]) -> Iterator[str]:
    dependencies = {name: _dependencies(module) for name, module in modules.items()}
    for name, module in modules.items():
        order = " ".join(load_order(dependencies, [name, *_COMPANIONS.get(name, ())]))
        for alias in {name, *_stated("alias", module)}:
            yield f"{alias} {order}\n"


def _dependencies(module: bytes) -> tuple[str, ...]:
    return tuple(filter(None, "".join(_stated("depends", module)[:1]).split(",")))


def _stated(key: str, module: bytes) -> Sequence[str]:
    """Return the values of a key in the module's information, except patterns for hardware."""
    values = re.findall(rb"(?:\A|\0)%s=([\w,:()-]*)(?=\0)" % key.encode(), module)
    return [each.decode().replace("-", "_") for each in values]
