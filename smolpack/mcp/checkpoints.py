"""Carry out the MCP tools that save a machine's files and go back to them."""

from smolpack.api.archive import CheckpointInfo, history
from smolpack.api.bundle import Bundle
from smolpack.api.machine import Machine
from smolpack.errors import Error, NotFoundError
from smolpack.mcp.actions import brief, listed
from smolpack.support.text import one_line, short_id


def take(machine: Machine, message: str) -> str:
    saved = machine.checkpoint(message=message)
    return "\n".join([f"Saved the checkpoint {short_id(saved.id)}.", *_left_out(machine)])


def describe_all(machine: Machine) -> str:
    head = _last_saved(machine)
    rows = (
        f"{short_id(each.reference)}{'*' * (each.id == head)} {each.created} "
        f"{brief(each.message or _step(each))}".rstrip()
        for each in _own(machine)
    )
    return listed(rows) or "[There are no checkpoints.]"


def undo(machine: Machine, wanted: str) -> str:
    target = _find(machine, wanted)
    if jobs := [str(each.id) for each in machine.jobs() if each.state in ("running", "suspended")]:
        raise Error(
            f"nothing was undone, because that would end these jobs: {', '.join(jobs)}",
            "Wait for them, or end them with kill_job.",
        )
    try:
        # Given the id as text, `rollback` would prefer a host file with that name.
        replaced = machine.rollback(Bundle(machine._bundle_with_id(target.reference)))
    except Error as error:  # the restart can fail after the disks were replaced
        hint = "Call list_checkpoints: the one with a * is where the files now come from."
        raise Error(f"the undo did not finish: {error}", hint) from error
    assert replaced is not None
    saved = short_id(replaced.id)
    return "\n".join(
        [
            f"The files are back at the checkpoint {short_id(target.reference)}.",
            f"The replaced files are in the checkpoint {saved}. Undo to it to get them back.",
            "Every process was ended, and /tmp, /run and /dev/shm were cleared.",
            *_left_out(machine),
        ]
    )


def _own(machine: Machine) -> list[CheckpointInfo]:
    """List the checkpoints, except those of an earlier machine that had the same name."""
    info = machine.info()
    return history(info.name, since=info.created)


def _step(checkpoint: CheckpointInfo) -> str:
    words = [checkpoint.tool or "", *(checkpoint.command or ())]
    return f"(after {' '.join(words).strip()})" if any(words) else ""


def _last_saved(machine: Machine) -> str | None:
    """Return the checkpoint that was last saved or restored, and not one that a schedule took."""
    info = machine.info()
    automatic = {each.id: each.parent for each in _own(machine) if each.automatic}
    found = info.head
    while found in automatic and found != info.bundle:
        found = automatic[found]
    return found


def _find(machine: Machine, wanted: str) -> CheckpointInfo:
    """Look only in the history, so that a model can name no file, registry or other bundle."""
    own = _own(machine)
    if not own:
        raise NotFoundError("there is no checkpoint to go back to", "Nothing was changed.")
    prefix = "sha256:" + (wanted or _last_saved(machine) or "none").removeprefix("sha256:")
    found = [each for each in own if each.reference.startswith(prefix)]
    if len(found) != 1:
        raise NotFoundError(
            f"{wanted!r} is not the id of one of this machine's checkpoints"
            if wanted
            else "the machine's files do not come from one of its checkpoints",
            "Give an id from list_checkpoints.",
        )
    return found[0]


def _left_out(machine: Machine) -> list[str]:
    volumes = machine.info().grants.volumes
    shared = ", ".join(one_line(each.guest) for each in volumes if not each.read_only)
    return [f"These are shared with the user, and are never saved or undone: {shared}"] * bool(
        shared
    )
