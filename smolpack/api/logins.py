"""Logging in to registries. The logins are Docker's, so other tools share them."""

from smolpack.errors import UsageError
from smolpack.support.failures import translated_errors
from smolpack_registry.client.credentials import Login, erase_login, store_login
from smolpack_registry.client.transport import check_login
from smolpack_registry.reference import parse_host


@translated_errors()
def login(host: str, username: str, password: str, *, plain_http: bool = False) -> str:
    """Stores a login once the registry has accepted it.

    Returns where it is kept: a credential helper's name, or the path of Docker's config.
    With the user name `<token>`, the password is an identity token.
    """
    host = parse_host(host)
    if not username or ":" in username or not username.isprintable():
        raise UsageError("the user name is empty, or has a colon or a control character in it")
    if not password:
        raise UsageError("the password is empty")
    credentials = Login(username, password)
    check_login(host, credentials, plain_http=plain_http)
    return store_login(host, credentials)


@translated_errors()
def logout(host: str) -> bool:
    """Forgets a login, and returns whether there was one."""
    return erase_login(parse_host(host))
