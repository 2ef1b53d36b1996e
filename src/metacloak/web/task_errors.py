"""Classify exceptions by type, and word each kind for the page, which has no flags."""

from dataclasses import dataclass
from typing import Literal

from metacloak import errors
from metacloak.dependencies import EXTRA_PACKAGES

ErrorKind = Literal[
    "download",
    "dependency",
    "memory",
    "device",
    "metric",
    "model",
    "not finite",
    "input",
    "file",
    "crash",
    "internal",
]

_ERROR_KINDS: dict[type[BaseException], ErrorKind] = {
    errors.DownloadError: "download",
    errors.MissingDependencyError: "dependency",
    errors.OutOfMemoryError: "memory",
    MemoryError: "memory",
    errors.DeviceError: "device",
    errors.MetricUnavailableError: "metric",
    errors.ModelError: "model",
    errors.NotFiniteError: "not finite",
    errors.MetaCloakError: "input",
    OSError: "file",
}
"""In order of precedence among the exceptions of one `__cause__` chain."""
_SEE_TERMINAL = "The window in which you started MetaCloak has the details."
_ERROR_TEXTS: dict[ErrorKind, tuple[str, str]] = {
    "download": (
        "A model could not be downloaded.",
        "Check the internet connection and the free disk space. Finished downloads are kept.",
    ),
    "dependency": (
        "An optional part of MetaCloak that this step needs is not installed.",
        f"Install it first. {_SEE_TERMINAL}",
    ),
    "memory": ("This computer ran out of memory.", "Close other programs first."),
    "device": (
        "The graphics card cannot be used.",
        f"Update its driver, or restart the computer. {_SEE_TERMINAL}",
    ),
    "metric": (
        "The model that rates the audit's images could not be loaded.",
        "Check the internet connection. For photos of a person, first install a face recognizer, "
        f"with: pip install {EXTRA_PACKAGES['faces']}",
    ),
    "model": ("A model could not be loaded.", _SEE_TERMINAL),
    "not finite": ("The computation gave invalid numbers.", _SEE_TERMINAL),
    "input": ("These photos or settings cannot be used.", "Change the photos or the settings."),
    "file": (
        "A file could not be read or written.",
        "Check that the disk is connected, writable and not full.",
    ),
    "crash": (
        "The work ended abruptly, probably for lack of memory.",
        "Close other programs first.",
    ),
    "internal": ("MetaCloak ran into a bug.", f"Please report it. {_SEE_TERMINAL}"),
}
"""The default message and the advice of each kind."""


@dataclass(frozen=True)
class TaskError:
    """A failure as the page shows it. Unlike an exception, it can always be pickled."""

    kind: ErrorKind
    message: str
    advice: str


def make_task_error(kind: ErrorKind) -> TaskError:
    """Return the error with the default message and advice of `kind`."""
    return TaskError(kind, *_ERROR_TEXTS[kind])


def describe_exception(exception: BaseException) -> TaskError:
    """Return what happened and what to do about it, for the most specific cause of `exception`."""
    if not isinstance(exception, tuple(_ERROR_KINDS)):
        return make_task_error("internal")
    chain = _list_causes(exception)
    kind, cause = next(
        (kind, cause)
        for error_type, kind in _ERROR_KINDS.items()
        for cause in chain
        if isinstance(cause, error_type)
    )
    message, advice = _ERROR_TEXTS[kind]
    if isinstance(cause, errors.MissingDependencyError) and cause.extra:
        advice = f"Install it first, with: pip install {EXTRA_PACKAGES[cause.extra]}"
    elif isinstance(cause, errors.MetaCloakError):
        # Other messages quote the exceptions of third-party libraries.
        has_own_wording = kind == "input" or (kind == "model" and len(chain) == 1)
        if has_own_wording and not quotes_parameter(cause.message):
            message = cause.message
    elif isinstance(cause, OSError) and cause.strerror:
        message = f"{message.removesuffix('.')}: {cause.strerror}."
    return TaskError(kind, message, advice)


def quotes_parameter(message: str) -> bool:
    """Return whether `message` has the markup of `metacloak.errors` for a parameter."""
    return "`" in message


def _list_causes(exception: BaseException) -> list[BaseException]:
    chain = [exception]
    while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain
