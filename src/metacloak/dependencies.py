"""Import optional dependencies, and suppress the output of libraries."""

import importlib
import io
import logging
import sys
import warnings
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from typing import Any

from metacloak.errors import MissingDependencyError

EXTRA_PACKAGES = {
    "adam8bit": "bitsandbytes",
    "bench": "matplotlib pywavelets",
    "faces": "deepface werkzeug",
    "heic": "pillow-heif",
    "quality": "piq",
    "ray": "ray",
    "web": "starlette uvicorn",
}


def import_extra(module_name: str, extra: str) -> Any:
    """Import `module_name`, which `extra` installs, or raise `MissingDependencyError`."""
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:  # the last two: a mismatched binary
        hint = f"Run `pip install {EXTRA_PACKAGES[extra]}`"
        if not isinstance(error, ModuleNotFoundError):
            hint += " in an environment whose packages match its build of torch"
        raise MissingDependencyError(
            f"{module_name}, of the `{extra}` extra, cannot be imported ({error}).",
            hint=f"{hint}.",
            extra=extra,
        ) from error


@cache
def preload_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without its 4-bit kernels.

    Call this before importing a diffusers model or peft. Both import bitsandbytes, which would
    download those kernels from the hub, or execute a cached copy. This package never uses them.
    """
    with ExitStack() as stack, suppress(ImportError):
        stack.enter_context(_disable_logger("bitsandbytes"))
        if "kernels" not in sys.modules:
            sys.modules["kernels"] = None  # type: ignore[assignment]
            stack.callback(sys.modules.pop, "kernels")
        importlib.import_module("bitsandbytes")


@contextmanager
def suppress_library_output(*, discard_prints: bool = False) -> Generator[None]:
    """Suppress warnings, and the logs and progress bars of transformers and diffusers.

    Args:
        discard_prints: Also discard standard output and standard error, for a library that prints.
            That hides download progress, so download before entering.
    """
    from transformers.utils.logging import set_tqdm_hook

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for name in "transformers", "diffusers":
            stack.enter_context(_disable_logger(name))
        stack.callback(set_tqdm_hook, set_tqdm_hook(_make_hidden_bar))
        if discard_prints:
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield


@contextmanager
def _disable_logger(name: str) -> Generator[None]:
    logger = logging.getLogger(name)
    previous_level, disabled_level = logger.level, logging.CRITICAL + 1
    logger.setLevel(disabled_level)
    try:
        yield
    finally:
        if logger.level == disabled_level:  # a library sets its own level on its first import
            logger.setLevel(previous_level)


def _make_hidden_bar(bar_class: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return bar_class(*args, **kwargs | {"disable": True})
