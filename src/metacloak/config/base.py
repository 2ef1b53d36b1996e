"""The base classes of validated settings, of each command's config, and of stored results."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from metacloak.errors import InputError

Overrides = Mapping[str, object]
"""New values by field name. A nested field takes a dotted name or a nested mapping."""


class FrozenModel(BaseModel):
    """Immutable values that are validated on construction."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, and raise an `InputError` that names the first invalid field."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(format_validation_error(error)) from None

    def apply_overrides(self, overrides: Overrides) -> Self:
        """Return a validated copy with `overrides`, such as `{"training.lora_rank": 4}`."""
        values = self.model_dump()
        for name, value in _flatten(overrides):
            group_name, _, key = name.rpartition(".")
            group = self._get_group(values, group_name)
            if not isinstance(group, dict) or key not in group:
                raise InputError(f"Unknown setting {name!r}.", hint=_suggest_names(name, values))
            group[key] = value
        return self.parse(values)

    def _get_group(self, values: dict[str, Any], name: str) -> object:
        """Return the part of `values` that the dotted `name` selects."""
        return values.get(name) if name else values


class CommandConfig(FrozenModel):
    """The keywords of one command. Each field is also a flag, whose help is its docstring."""

    model_config = ConfigDict(use_attribute_docstrings=True, arbitrary_types_allowed=True)

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Validate the keywords `options`. None selects a default.

        Raises:
            TypeError: For an unknown keyword.
            InputError: For an invalid value.
        """
        unknown_names = options.keys() - cls.model_fields.keys()
        if unknown_names:
            raise TypeError(f"unexpected keyword {min(unknown_names)!r}")
        return cls.parse({name: value for name, value in options.items() if value is not None})


class VersionedModel(FrozenModel):
    """A result that users store. Its field names are its JSON keys."""

    format: Literal[1] = 1

    def to_json(self) -> str:
        """Return the result as JSON in ASCII, which every terminal and file name survives."""
        return json.dumps(self.model_dump(), indent=1)


def format_validation_error(error: ValidationError) -> str:
    """Return one sentence that names the first invalid field, its requirement and its value."""
    problem = error.errors()[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    field, message = path.removeprefix("."), problem["msg"].removeprefix("Value error, ")
    if message.startswith("Input should"):
        return f"`{field}` must{message.removeprefix('Input should')}, got {problem['input']!r}."
    return f"`{field}`: {message}." if field else f"{message}."


def _flatten(values: Overrides, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _suggest_names(name: str, values: Overrides) -> str:
    known_names = [path for path, _ in _flatten(values)]
    suffix = "." + name.rpartition(".")[2]
    matches = [path for path in known_names if path.endswith(suffix)]
    matches = matches or difflib.get_close_matches(name, known_names, 1, cutoff=0.8)
    if matches:
        return f"Did you mean {' or '.join(matches)}?"
    return f"Choose from: {', '.join(known_names)}."
