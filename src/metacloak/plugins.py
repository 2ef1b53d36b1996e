"""Register methods, objectives, transforms, purifiers and metrics from user code."""

import importlib.util
import inspect
import pickle
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from metacloak.cache import compute_digest
from metacloak.config.methods import METHODS, MethodSpec
from metacloak.config.objectives import OBJECTIVES, TRANSFORMS, ObjectiveSpec, TransformSpec
from metacloak.errors import InputError
from metacloak.files import StrPath
from metacloak.metrics.specs import METRICS, make_plugin_metric
from metacloak.purifiers.specs import NO_PURIFIER, PURIFIERS, PurifierSpec
from metacloak.registry import Registry, Spec, get_by_name

PluginKind = Literal["method", "objective", "transform", "purifier", "metric"]
PluginTable = dict[str, dict[str, Spec]]
"""The registered plugins by kind and name."""
REGISTRIES: dict[str, Registry[Any]] = {
    registry.kind: registry for registry in (METHODS, OBJECTIVES, TRANSFORMS, PURIFIERS, METRICS)
}


def register[F: Callable[..., Any]](
    kind: PluginKind, name: str, *, identity: bool = False
) -> Callable[[F], F]:
    """Return a decorator that registers a function. Registering a name again replaces it.

    Args:
        kind: The function's role, which determines its signature.
            `method`: `(settings)` returns a dict of changes to the preset's `Settings`.
            `objective`: `(model, batch)` returns a value to maximize for each image.
            `transform`: `(image, generator)` returns a CHW tensor like `image`, differentiably.
            `purifier`: `(image, generator)` takes and returns a PIL image.
            `metric`: `(images, references)` returns a score for each generated image. A higher
            score is better for the attacker.
        name: Lower-case letters, digits, `-` and `_`. It must not be a built-in name.
        identity: The metric measures likeness to the subject, so it can be an audit's `judge`.
    """
    registry = get_by_name("plugin kind", kind, REGISTRIES)
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise InputError(f"`name` must be lower-case letters, digits, - and _, got {name!r}.")
    if name in registry.builtins or (kind, name) == ("purifier", NO_PURIFIER):
        raise InputError(f"The {kind} {name!r} is built in.", hint="Choose another name.")
    if identity and kind != "metric":
        raise InputError(f"`identity` applies only to a metric, but `kind` is {kind!r}.")

    def register_function(function: F) -> F:
        registry.plugins[name] = _make_spec(kind, name, function, identity)
        return function

    return register_function


def load_plugin(file: StrPath) -> None:
    """Execute the Python `file`, so that its `register` calls take effect."""
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"metacloak_plugin_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"The plugin {path} is not a .py file.")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules[spec.name]  # makes Ray serialize its functions by value


def export_plugins() -> PluginTable:
    """Return every registered plugin, for `import_plugins` in another process."""
    return {kind: dict(registry.plugins) for kind, registry in REGISTRIES.items()}


def import_plugins(plugins: PluginTable) -> None:
    """Replace this process's plugins with `plugins`."""
    for kind, registry in REGISTRIES.items():
        registry.plugins = dict(plugins.get(kind, {}))


def _make_spec(kind: PluginKind, name: str, function: Callable[..., Any], identity: bool) -> Spec:
    version = _compute_version(function)
    description = (function.__doc__ or f"A registered {kind}.").strip().partition("\n")[0]
    match kind:
        case "method":
            return MethodSpec(description, function, follows_preset=True, version=version)
        case "objective":
            return ObjectiveSpec(function, version=version)
        case "transform":
            return TransformSpec(function, version=version)
        case "purifier":
            return PurifierSpec(partial(_call_purifier, function), description, version=version)
        case "metric":
            return make_plugin_metric(name, description, function, version, identity=identity)


def _call_purifier(function: Callable[..., Any], image: Any, generator: Any, _context: Any) -> Any:
    return function(image, generator)


def _compute_version(function: Callable[..., Any]) -> str:
    """Return a digest of the function's source file and of the values that it reads.

    If either is unavailable the version is random, so that no cached result is reused.
    """
    try:
        source_lines, _ = inspect.findsource(function)
        return compute_digest(source_lines, *_iter_referenced_values(function, set()))
    except Exception:  # pickling a value can raise any type
        return secrets.token_hex(16)


def _iter_referenced_values(function: Any, visited: set[object]) -> Iterator[object]:
    """Yield the pickled values that `function` reads, directly or through its file's functions."""
    visited.add(function)
    variables = inspect.getclosurevars(function)
    yield function.__qualname__
    yield pickle.dumps((function.__defaults__, function.__kwdefaults__))
    for _, value in sorted({**variables.globals, **variables.nonlocals}.items()):
        if inspect.isfunction(value) and value.__globals__ is function.__globals__:
            if value not in visited:
                yield from _iter_referenced_values(value, visited)
        elif not (inspect.ismodule(value) or inspect.isclass(value)):
            yield pickle.dumps(value)
