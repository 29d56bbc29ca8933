"""Wakes a machine for a login, and finds the user's shell and home folder."""

from contextlib import ExitStack
from typing import Self

from smolpack.api.arguments import parsed
from smolpack.api.machine import Machine
from smolpack.api.ssh_config import OWN_USER
from smolpack.guest.accounts import Account, find_account
from smolpack.guest.file_client import Do, FileClient, Request
from smolpack.guest.process import SHELL, Call, Process
from smolpack.guest.protocol import Program
from smolpack.limits import MAX_ACCOUNT_FILE
from smolpack.smolfile.syntax import check_user
from smolpack.support.failures import translated_errors

_NOT_SHELLS = ("/nologin", "/false", "/true")  # a service's user has one, and `exec` admits it


class Login:
    """A user of a running machine. Until it is closed, the machine is not idle."""

    def __init__(self, machine: Machine, name: str) -> None:
        self.machine = machine
        self.user = None if name == OWN_USER else name
        parsed(check_user, self.user)
        with ExitStack() as on_failure:
            call = Call(user="0", workdir="/", program=Program.FILE_SERVER)
            self._presence = on_failure.enter_context(self.spawn(call))
            files = FileClient(self._presence)
            user = self.user or machine._settings().user or "0"
            account = _look_up(files, user)
            if account.uid and not account.is_listed:  # its first command gives it a home
                self.spawn(Call((SHELL, "-c", ""), user=self.user)).wait()
                account = _look_up(files, user)
            has_shell, has_home = (
                not files.ask(Request(Do.STATUS, path, (True,))).outcome()
                for path in (account.shell, account.home)
            )
            on_failure.pop_all()
        is_usable = has_shell and not account.shell.endswith(_NOT_SHELLS)
        self._shell = account.shell if is_usable else SHELL
        self.home = account.home if has_home and account.home != "/" else None

    @translated_errors()
    def spawn(self, call: Call) -> Process:
        return self.machine._spawn(call, stop_after=False)

    def command(self, line: str | None) -> list[str]:
        """Return the words that run a line. There is no -l, as /etc/profile would reset PATH."""
        return [self._shell] if line is None else [self._shell, "-c", line]

    def wait(self) -> None:
        """Wait until the machine begins to stop, or until this is closed."""
        self._presence.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._presence.kill()


def _look_up(files: FileClient, user: str) -> Account:
    paths = "/etc/passwd", "/etc/group"
    answers = files.ask_each(Request(Do.FETCH, path, (0, MAX_ACCOUNT_FILE)) for path in paths)
    return find_account(user, *(b"".join(each.blocks) for each in answers))
