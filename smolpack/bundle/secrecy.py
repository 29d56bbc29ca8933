"""What stands between a bundle and being written in the clear."""

from smolpack.bundle.config import decode_config
from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UsageError
from smolpack.support import report


def refuse_if_confidential(bundle: OpenedBundle) -> None:
    if (lineage := bundle.config.checkpoint) and lineage.confidential:
        raise UsageError(
            f"the memory of {bundle.id[:19]} has held secrets, so it is written only encrypted",
            "Add --encrypt-to RECIPIENT.",
        )


def note_if_it_came_encrypted(bundle: OpenedBundle) -> None:
    if (came := encrypted_ancestor(bundle)) is not None:
        what = "holds what" if came == bundle.id else f"descends from {came[:19]}, which"
        report.note(
            f"{bundle.id[:19]} {what} arrived encrypted, and is now written in the clear, "
            "since --encrypt-to was not given"
        )


def pass_on_secrecy(made: OpenedBundle, *sources: OpenedBundle) -> None:
    """For a bundle that is made of others, which its lineage may not lead back to."""
    if any(map(encrypted_ancestor, sources)):
        made.library.mark_decrypted(made.id)


def encrypted_ancestor(bundle: OpenedBundle) -> str | None:
    """Itself included, and as far back as the library can follow."""
    if bundle.origin and bundle.origin.sealing.wrapped_key:
        return bundle.id
    decrypted = {each for (each,) in bundle.library.database.run("SELECT id FROM decrypted")}
    current, lineage = bundle.id, bundle.config.checkpoint
    while decrypted and current not in decrypted and lineage and lineage.parent:
        current, record = lineage.parent, bundle.library.record(lineage.parent)
        lineage = decode_config(record.config).checkpoint if record else None
    return current if current in decrypted else None
