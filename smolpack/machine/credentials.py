"""Fits the credentials that a user grants to a machine's other settings."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from smolpack.errors import UsageError
from smolpack.machine.setup import Grants
from smolpack.smolfile.credentials import USUAL_METHODS, Credential, check_credential
from smolpack.smolfile.settings import Network, Settings


def completed(
    given: Credential, granted: Iterable[Credential], requested: Iterable[Credential]
) -> Credential:
    """Limit a flag's credential to the methods of the grant, or else the request, of that name.

    A flag that only repeats a grant, as one does to rotate it, keeps all of that grant's limits.
    Nothing but methods is taken from a request, which a bundle may have written.
    """
    earlier = next((each for each in granted if each.name == given.name), None)
    if earlier and given.methods != USUAL_METHODS:  # no flag can name methods
        return given
    if earlier and given == Credential(given.name, earlier.secret_name, earlier.hosts):
        return replace(earlier, source=None)
    if limit := earlier or next((each for each in requested if each.name == given.name), None):
        try:
            methods = tuple(method for method in given.methods if method in limit.methods)
            return check_credential(replace(given, methods=methods))
        except ValueError as error:
            raise UsageError(f"{error}; to grant other methods, use a Smolfile") from None
    return given


def check_reachable(credentials: Sequence[Credential], network: Network | None) -> None:
    if not (credentials and network) or network.is_open:
        return
    from smolpack.network.policy import HTTPS, Policy  # slow to import

    policy = Policy(network)
    for credential in credentials:
        for host in credential.hosts:
            if policy.name_refusal(host, HTTPS):
                raise UsageError(
                    f"the credential {credential.name} is for {host}, which no rule allows",
                    f"Pass --allow-host '{host}', or add it to the Smolfile's [network].",
                )


def without_values(settings: Settings, grants: Grants, given: Settings) -> Settings:
    """Drop the variables that placeholders replace, so that no checkpoint stores their values."""
    names = {each.variable for each in grants.credentials}
    for name in sorted(
        names.intersection(name for name, value in given.variables.items() if value)
    ):
        raise UsageError(
            f"{name} is a credential's variable, so -e or --env-file would expose its value",
            f"Set {name} on the host instead, or pass --secret {name}=file:PATH.",
        )
    if names.isdisjoint(settings.variables):
        return settings
    return replace(settings, env=tuple(e for e in settings.env if e.partition("=")[0] not in names))


def credential_inputs(grants: Grants) -> list[tuple[str, str]]:
    """Return what a build step can see of the credentials, for its key in the cache."""
    return sorted((each.name, each.variable) for each in grants.credentials)
