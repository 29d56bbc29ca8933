"""The errors that smolpack raises. Each class carries the exit code that the CLI uses for it."""


class Error(Exception):
    """The base class of every smolpack error.

    Args:
        message: What failed.
        hint: What to do about it, if there is any advice.

    Attributes:
        message (str): What failed.
        hint (str | None): What to do about it, or None.
        exit_code (int): The CLI's exit code for this error. It is 1 unless a subclass says
            otherwise.
    """

    exit_code = 1

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class UsageError(Error):
    """An argument is invalid. The exit code is 2."""

    exit_code = 2


class SmolfileError(UsageError):
    """A Smolfile is invalid. The exit code is 2."""


class DockerfileError(UsageError):
    """A Dockerfile is invalid, or uses something that is not supported. The exit code is 2."""


class DamagedError(Error):
    """Data does not match its digest, or breaks the rules of its format. The exit code is 3."""

    exit_code = 3


class UntrustedError(Error):
    """A bundle is not signed by the given key, or by a trusted key. The exit code is 3."""

    exit_code = 3


class IdentityError(Error):
    """A bundle is encrypted, and no given identity can decrypt it. The exit code is 3."""

    exit_code = 3


class NotFoundError(Error):
    """A bundle, image, file or platform does not exist. The exit code is 4."""

    exit_code = 4


class UnsupportedError(Error):
    """The input is valid, but is of another kind, uses a newer format or exceeds a limit."""


class TransferError(Error):
    """A server could not be reached, or refused a request."""


class BuildError(Error):
    """A bundle could not be built from an image."""


class StepError(BuildError):
    """A Dockerfile's `RUN`, or an `init` or `on_start` step, failed.

    Args:
        message: What failed.
        hint: What to do about it, if there is any advice.
        output: The end of the step's output.

    Attributes:
        output (str): The end of the step's output.
    """

    def __init__(self, message: str, hint: str | None = None, output: str = "") -> None:
        super().__init__(message, hint)
        self.output = output

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.output}".rstrip()


class LaunchError(Error):
    """QEMU is missing, or could not start the machine."""


class GuestError(LaunchError):
    """The guest panicked, hung or broke the protocol.

    Args:
        message: What failed.
        hint: What to do about it, if there is any advice.
        console: The end of the guest's console output.

    Attributes:
        console (str): The end of the guest's console output.
    """

    def __init__(self, message: str, hint: str | None = None, console: str = "") -> None:
        super().__init__(message, hint)
        self.console = console

    def __str__(self) -> str:
        if not self.console:
            return super().__str__()
        return f"{super().__str__()}\nThe console ended with:\n{self.console}"


def class_named(name: str) -> type[Error]:
    """Look up an error class by name. A name from another version falls back to `Error`."""
    found = globals().get(name)
    return found if isinstance(found, type) and issubclass(found, Error) else Error


def public_name(error: Error) -> str:
    """Return the name of the error's class, or of its nearest ancestor in this module."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == __name__)
