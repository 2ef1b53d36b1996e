"""Tables of named components. Built-in components and plugins have the same kind of entry."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from metacloak.errors import InputError

FunctionReference = Callable[..., Any] | str
"""A function, or its `module:name`. The name defers the import of torch until first use."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Base class of a registry's entries."""

    version: str | None = None
    """A digest of a plugin's code, which goes into cache keys. None for a built-in component."""


class Registry[T: Spec](Mapping[str, T]):
    """The components of one `kind` by name: the built-in ones, and then `plugins`."""

    def __init__(self, kind: str, builtins: Mapping[str, T]) -> None:
        self.kind, self.builtins = kind, builtins
        self.plugins: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        return self.plugins.get(name) or self.builtins[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.builtins, *self.plugins])

    def __len__(self) -> int:
        return len(self.builtins) + len(self.plugins)

    def __repr__(self) -> str:
        return f"Registry({self.kind!r}, {list(self)})"

    def get_spec(self, name: str) -> T:
        """Return the entry `name`, or raise an `InputError` that lists the valid names."""
        return get_by_name(self.kind, name, self)

    def get_versions(self, names: Iterable[str]) -> list[str]:
        """Return the versions of the plugins among `names`."""
        return [version for name in names if (version := self[name].version)]


def get_by_name[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    """Return `table[name]`, or raise an `InputError` that lists the valid names of this `kind`."""
    if name not in table:
        hint = f"Choose from: {', '.join(table)}." if table else f"No {kind} is registered."
        raise InputError(f"Unknown {kind} {name!r}.", hint=hint)
    return table[name]


def resolve_function(reference: FunctionReference) -> Callable[..., Any]:
    """Return the function that `reference` is or names."""
    return resolve_name(reference) if isinstance(reference, str) else reference
