"""Exceptions for failures that the caller can correct.

A message quotes a parameter in backticks, as in `max_size`, `overwrite=True` or
`settings.look_ahead=2`. The command line shows these as its own flags.
"""


class MetaCloakError(Exception):
    """Base class of every error that is not a bug in this package.

    Attributes:
        message: What went wrong.
        hint: How to correct it, or None. Only a hint recommends a parameter.
    """

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.hint = message, hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}" if self.hint else self.message


class InputError(MetaCloakError):
    """An image, a directory or a parameter cannot be used."""


class ModelError(MetaCloakError):
    """A model cannot be loaded, or cannot run on this machine."""


class NotFiniteError(MetaCloakError):
    """A loss, gradient or score became NaN or infinite."""


class DeviceError(ModelError):
    """PyTorch lists a GPU, but cannot run a kernel on it."""


class MissingDependencyError(ModelError):
    """A package of an optional extra is not installed, or cannot be imported."""

    def __init__(self, message: str, *, hint: str | None = None, extra: str | None = None) -> None:
        super().__init__(message, hint=hint)
        self.extra = extra


class OutOfMemoryError(ModelError):
    """The device has too little memory for the run."""


class DownloadError(MetaCloakError, OSError):
    """A file is not cached, and its download failed or was rejected."""


class MetricUnavailableError(MetaCloakError):
    """A metric's library or weights are missing, or it does not apply to the subject's class."""
