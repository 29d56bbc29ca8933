"""Packs a machine, with all that it has written, as an ordinary bundle."""

from msgspec.structs import replace

from smolpack.bundle.library import Library
from smolpack.bundle.opened import OpenedBundle
from smolpack.machine.named.client import NamedMachine
from smolpack.machine.named.stored import find_machine
from smolpack.machine.state.capture import add_made, capture


def pack_machine(library: Library, name: str) -> OpenedBundle:
    """The caller holds `gc` off. The machine's history is left as it is."""
    machine = NamedMachine(find_machine(library, name))
    with machine.stored.turn():
        frozen = machine.freeze(None)
        config = capture(machine.stored, frozen, None, None).config
    return add_made(library, replace(config, kind="machine", checkpoint=None), frozen.record.bundle)
