"""What smolpack raises. Each class has the exit code that the command gives for it."""


class Error(Exception):
    """Something failed. `hint`, if there is one, says what to do about it."""

    exit_code = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class UsageError(Error):
    """An argument makes no sense."""

    exit_code = 2


class SmolfileError(UsageError):
    """A Smolfile has a mistake."""


class DamagedError(Error):
    """Bytes do not match their name, or break the rules of their format."""

    exit_code = 3


class UntrustedError(Error):
    """A bundle lacks a signature by the key that was named, or by a trusted one."""

    exit_code = 3


class IdentityError(Error):
    """A bundle is encrypted, and no identity that opens it was given."""

    exit_code = 3


class NotFoundError(Error):
    """A bundle, image, file or platform is not there."""

    exit_code = 4


class UnsupportedError(Error):
    """The input is sound, but of another kind, of a newer format, or past a limit."""


class TransferError(Error):
    """A server could not be reached, or refused."""


class BuildError(Error):
    """An image cannot become a bundle."""


class StepError(BuildError):
    """An `init` or `on_start` step failed. `output` is the end of what it wrote."""

    def __init__(self, message: str, hint: str | None = None, output: str = "") -> None:
        super().__init__(message, hint)
        self.output = output

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.output}".rstrip()


class LaunchError(Error):
    """QEMU is missing, or could not start the machine."""


class GuestError(LaunchError):
    """The guest panicked, hung or broke the protocol. `console` is the end of its console."""

    def __init__(self, message: str, hint: str | None = None, console: str = "") -> None:
        super().__init__(message, hint)
        self.console = console

    def __str__(self) -> str:
        if not self.console:
            return super().__str__()
        return f"{super().__str__()}\nThe console ended with:\n{self.console}"


def class_named(name: str) -> type[Error]:
    """For an error from another process, which may be of another version."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, Error) else Error
