"""What a store raises."""


class StoreError(Exception):
    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class InvalidReferenceError(StoreError):
    """A name breaks the distribution spec's grammar."""


class MissingError(StoreError):
    """No such tag, manifest or blob."""


class CorruptError(StoreError):
    """Bytes do not match their descriptor, or are not what their type says."""


class UnreachableError(StoreError):
    """The registry gave no usable answer, even after retries."""

    def __init__(self, message: str, hint: str | None = None, retry_after: float = 0) -> None:
        super().__init__(message, hint)
        self.retry_after = retry_after


class RefusedError(StoreError):
    """The registry answered, and said no."""


class MediaTypeRefusedError(RefusedError):
    """The registry takes only manifests whose media types are on a list of its own."""
