"""Changes who can read a repository's encrypted bundles."""

import msgspec
from msgspec.structs import replace

from smolpack.api.archive import REPOSITORY_FORMS, open_repository
from smolpack.api.arguments import StrPath
from smolpack.api.keys import IdentityLike, RecipientsLike, read_recipients, unwrapper
from smolpack.api.schedules import pausing_schedules
from smolpack.catalog.rekey import Rekeying
from smolpack.errors import UsageError
from smolpack.library.library import Library
from smolpack.stores import is_address, open_store
from smolpack.support.failures import translated_errors
from smolpack.transfer.data_keys import keep_key, kept_keys, retire, with_kept_keys
from smolpack.transfer.recipients import refuse_to_share_others, remember_recipients


class Rekeyed(msgspec.Struct, frozen=True):
    """The result of `smolpack.rekey`.

    Attributes:
        bundles: The number of bundles and checkpoints whose readers were changed.
        encrypt_to: The recipients that can now read them.
        schedules: The machines in this library whose schedules now use those recipients.
    """

    bundles: int
    encrypt_to: list[str]
    schedules: list[str]


@translated_errors()
def rekey(
    repository: StrPath,
    *,
    encrypt_to: RecipientsLike,
    force: bool = False,
    identity: IdentityLike | None = None,
    plain_http: bool = False,
) -> Rekeyed:
    """Change who can read a repository's encrypted bundles, without sending their data again.

    A removed recipient who kept a data key can still read what is there now. The next push uses a
    new data key, and so sends everything once.

    Args:
        repository: A repository, as for `smolpack.history`.
        encrypt_to: All the recipients that are to read it from now on.
        force: Add recipients even if another repository has the same data key.
        identity: The private keys of present recipients. None is needed for what this library
            pushed. The default is `SMOLPACK_IDENTITY`.
        plain_http: Use HTTP instead of TLS to reach the registry.

    Returns:
        What was changed.

    Raises:
        UsageError: A recipient is invalid, the repository has an unencrypted bundle, or it needs
            `force`.
        NotFoundError: The repository does not exist, or has no encrypted bundle.
        IdentityError: A bundle cannot be decrypted. In that case, nothing is changed.
        TransferError: The registry could not be reached, or refused a request.
    """
    if (recipients := read_recipients(encrypt_to)) is None:
        raise UsageError("no recipient was given", "Pass --encrypt-to for each reader.")
    library = Library.default()
    if isinstance(repository, str) and not is_address(repository):
        raise UsageError(f"{repository!r} is not a repository", REPOSITORY_FORMS)
    address = open_repository(library, repository, plain_http)[1]
    store, place = open_store(address, write=True, plain_http=plain_http), address.identity
    with pausing_schedules(library, place) as schedules:
        unwrap = with_kept_keys(library, place, unwrapper(identity))
        rekeying = Rekeying(library, address, store, unwrap, recipients)
        kept = kept_keys(library, place)
        if not force:
            shared = (old.wrapped_key for old, _ in rekeying.ciphers.values())
            refuse_to_share_others(library, address, shared, recipients.spellings)
        for old, new in rekeying.ciphers.values():
            retire(library, old.key)
            if old.wrapped_key in kept:  # so that a schedule can go on pruning
                keep_key(library, place, new)
            remember_recipients(library, address, recipients.spellings, new)
        for each in schedules.values():
            if schedule := each.schedule():
                each.set_schedule(
                    replace(schedule, recipients=recipients.spellings, no_encrypt=False)
                )
        return Rekeyed(rekeying.run(), list(recipients.spellings), list(schedules))
