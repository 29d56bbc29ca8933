"""Checks a bundle against the library's trust policy before it boots.

Most boots check no signature, so the modules that a check needs are imported lazily.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, final

from smolpack.bundle.opened import OpenedBundle
from smolpack.errors import UnsupportedError, UntrustedError
from smolpack.library.library import Library
from smolpack.library.trust_store import OWN_KIT, is_required, kit_sources, trusted_keys
from smolpack.support import report

if TYPE_CHECKING:
    from smolpack.trust.keys import PublicKey
    from smolpack.trust.rules import Proof

_TOKEN = object()
_ADD_A_KEY = "Add the signer's key with `smolpack trust add`, or sign it with a trusted key."


@final
class Admitted:
    """A bundle that the trust policy allows to run. Use it at once, as the policy can change."""

    def __init__(self, bundle: OpenedBundle, token: object) -> None:
        if token is not _TOKEN:
            raise TypeError("only `admit` can create an Admitted")
        self._bundle = bundle

    @property
    def bundle(self) -> OpenedBundle:
        return self._bundle


def admit(library: Library, bundle: OpenedBundle) -> Admitted:
    """Check that the bundle may run, or raise UntrustedError.

    The result is never cached, so removing a key takes effect immediately.
    """
    if bundle.config.cache:
        raise UnsupportedError(
            f"{bundle.id[:19]} is a build cache, not a machine", "Pass it to `build --cache-from`."
        )
    check_policy(library, bundle)
    return Admitted(bundle, _TOKEN)


def check_policy(library: Library, bundle: OpenedBundle) -> None:
    if is_required(library):
        sources = kit_sources(library, bundle.id)
        if OWN_KIT not in sources:
            _require_trusted(library, bundle, sources)
    if bundle.source and bundle.source.signatures:  # so that the same check passes offline
        from smolpack.bundle.signatures.signing import keep_found

        keep_found(bundle)


def is_resumable(library: Library, bundle: OpenedBundle) -> bool:
    """Return whether the bundle has memory that was saved here, or signed by a trusted key."""
    if not bundle.config.has_saved_memory:
        return False
    if kit_sources(library, bundle.id):
        return True
    with suppress(UntrustedError):
        keys = trusted_keys(library)
        return bool(keys and require_signature(bundle, keys, "a trusted key"))
    return False


def may_resume(library: Library, bundle: OpenedBundle, *, is_vouched: bool) -> bool:
    """Return whether the bundle has saved memory that is safe to resume.

    Saved memory is input to QEMU's migration code, which is not hardened.
    """
    if not bundle.config.has_saved_memory:
        return False
    if is_vouched or is_resumable(library, bundle):
        return True
    report.note(
        "booting from the disks only, because the saved memory was not made here or signed by a "
        "trusted key; pass --trust-memory to resume it"
    )
    return False


def _require_trusted(library: Library, bundle: OpenedBundle, sources: set[str]) -> None:
    from smolpack.bundle.signatures.signing import kept_signatures
    from smolpack.trust.rules import find_proof

    keys = trusted_keys(library)
    if any(find_proof(each, kept_signatures(library, each), keys) for each in sources):
        return
    try:
        require_signature(bundle, keys, "a trusted key")
    except UntrustedError as error:
        kit = ", and its kit came from a bundle that is not trusted" if sources else ""
        raise UntrustedError(f"`trust require` is on: {error.message}{kit}", _ADD_A_KEY) from None


def require_signature(bundle: OpenedBundle, keys: Sequence["PublicKey"], whose: str) -> "Proof":
    """Return proof that one of the keys signed the bundle, or raise UntrustedError.

    `whose` describes the keys in the error message.
    """
    from smolpack.bundle.signatures.signing import keep_signatures, signatures_of
    from smolpack.trust.rules import find_proof

    signatures = signatures_of(bundle)
    if proof := find_proof(bundle.id, signatures, keys):
        if bundle.source:
            keep_signatures(bundle.library, bundle.id, [proof.signature], proof.key.fingerprint)
        return proof
    where = "" if bundle.source else "the library's "
    what = f"{where}{bundle.id[:19]} ({bundle.config.platform})"
    if signatures:
        raise UntrustedError(
            f"{what} is not signed by {whose}", "Run `smolpack inspect` to list its signatures."
        )
    lost = "If it was copied, check that the tool copied its signatures. Many tools do not."
    raise UntrustedError(
        f"{what} has no signature",
        lost if bundle.source else "If the original is signed, pull it again.",
    )
