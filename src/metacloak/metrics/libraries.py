"""Import and call the optional libraries that compute metrics: deepface and piq."""

import os
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from metacloak.dependencies import import_extra, suppress_library_output
from metacloak.errors import MetricUnavailableError, MissingDependencyError

_ENVIRONMENT = {
    # Every `torch.load` gets `weights_only=True`, whatever the library passes.
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
    # deepface selects its backend on first use, and prefers TensorFlow if that is installed.
    "DEEPFACE_BACKEND_ENGINE": "pytorch",
}


def import_library(module_name: str, extra: str) -> Any:
    """Import `module_name`, which `extra` installs, or raise `MetricUnavailableError`."""
    try:
        with isolate_library():
            return import_extra(module_name, extra)
    except MissingDependencyError as error:
        raise MetricUnavailableError(error.message, hint=error.hint) from error


@contextmanager
def isolate_library() -> Generator[None]:
    """Run the body with its output discarded, and with `torch.load` restricted to tensors."""
    previous = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
    os.environ.update(_ENVIRONMENT)
    try:
        with suppress_library_output(discard_prints=True):
            yield
    finally:
        for name in _ENVIRONMENT:
            os.environ.pop(name, None)
        os.environ.update(previous)
