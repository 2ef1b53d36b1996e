"""Read and validate the TOML grid of a benchmark. Each built-in suite is such a file."""

import difflib
import os
import tomllib
from collections import Counter
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from metacloak.config.base import FrozenModel
from metacloak.config.fields import OneOrMany
from metacloak.config.methods import DEFAULT_METHOD, METHODS
from metacloak.config.presets import DEFAULT_PRESET, PRESETS
from metacloak.errors import InputError
from metacloak.files import StrPath

_SUITE_DIRECTORY = Path(__file__).with_name("suites")
_SHARED_GRID_NAMES = {
    "figure6": "figure3",
    "figure9": "table8",
    "figure10": "table7",
    "figure14": "figure13",
    "figure15": "figure13",
}
"""For each suite without a file of its own, the suite whose grid it uses."""
SUITES = sorted(
    [*(path.stem for path in _SUITE_DIRECTORY.glob("*.toml")), *_SHARED_GRID_NAMES],
    key=lambda name: (name.startswith("figure"), len(name), name),
)
CLEAN = "clean"


class _TomlTable(FrozenModel):
    """A table whose field names are its TOML keys."""

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        """Report a misspelled key before the missing key that it causes."""
        if isinstance(values, dict):
            for key in sorted(values.keys() - cls.model_fields.keys()):
                matches = difflib.get_close_matches(key, cls.model_fields, 1)
                raise ValueError(
                    f"unknown key {key!r}, expected {' or '.join(matches or cls.model_fields)}"
                )
        return values


class MethodEntry(_TomlTable):
    """One source of training images. A plain string is `clean`, a preset or a method."""

    label: str = Field(min_length=1)
    method: str = DEFAULT_METHOD
    preset: str = DEFAULT_PRESET
    model: OneOrMany[str] = ()
    steps: int | None = None
    radius: int | None = None
    colour_bound: float | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    folder: Path | None = None
    """A directory of images that another tool protected, with a subdirectory for each subject."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, entry: Any) -> Any:
        values = {"method": entry} if isinstance(entry, str) else entry
        if not isinstance(values, dict):
            return values
        directory_name = Path(str(values.get("folder", ""))).name
        name = str(values.get("method") or values.get("preset") or directory_name or DEFAULT_PRESET)
        if str(values.get("method")) in PRESETS and "preset" not in values:
            values = values | {"method": DEFAULT_METHOD, "preset": name}
        return {"label": name} | values

    @model_validator(mode="after")
    def _validate_method(self) -> Self:
        if self.folder or self.method == CLEAN:
            unused_keys = self.model_fields_set - {"label", "folder" if self.folder else "method"}
            if unused_keys:
                raise ValueError(f"this entry runs no method, so it takes no {min(unused_keys)}")
        if self.method != CLEAN and self.method not in METHODS:
            raise ValueError(
                f"unknown method {self.method!r}. Choose from: {', '.join([CLEAN, *METHODS])}; "
                f"or, without the key preset, {', '.join(PRESETS)}"
            )
        return self


class Grid(_TomlTable):
    """The experiments of a benchmark: one for each combination of its lists."""

    title: str = ""
    methods: OneOrMany[MethodEntry] = Field(min_length=1)
    radii: OneOrMany[Annotated[int, Field(ge=1, le=255)]] = ()
    victims: OneOrMany[str] = Field(default=("dreambooth",), min_length=1)
    targets: OneOrMany[str] = ()
    """The attacker's models. Default: `BenchConfig.model`."""
    transform: OneOrMany[bool] = Field(default=(True,), min_length=1)
    purifiers: OneOrMany[str] = Field(default=("none",), min_length=1)
    shares: OneOrMany[Annotated[float, Field(ge=0, le=1)]] = Field(default=(1.0,), min_length=1)
    """The fractions of the training images that are protected."""
    seeds: OneOrMany[int] = Field(default=(0,), min_length=1)
    cross: bool = True
    """If False, each list is varied alone, with every other list at its first value."""
    metrics: OneOrMany[str] = ()
    attacker: dict[str, Any] = Field(default_factory=dict)
    """Overrides for every victim."""
    compare: str | None = None
    """The label that is tested against the others. Default: the last that is not `clean`."""
    patterns: bool = False
    """Whether to plot each perturbation's wavelet bands and histogram."""
    published: Literal[1, 3, 4, 5, 7, 8] | None = None
    """The number of the paper's table whose values are added as columns."""
    shorten: bool = True
    """Whether training lengths are reduced on a miniature."""
    miniature: dict[str, Any] = Field(default_factory=dict)
    """Keys that replace those above on a miniature."""

    @model_validator(mode="after")
    def _validate_labels_and_seeds(self) -> Self:
        label_counts = Counter(entry.label for entry in self.methods)
        for label, count in label_counts.items():
            if count > 1:
                raise ValueError(f"methods must have distinct labels, got {label!r} {count} times")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds must be distinct, got {list(self.seeds)}")
        if self.compare is not None and self.compare not in label_counts:
            raise ValueError(f"compare must be a label in methods, got {self.compare!r}")
        return self

    @property
    def compared_label(self) -> str:
        """The label that is tested against the others."""
        protected_entries = [entry for entry in self.methods if entry.method != CLEAN]
        return self.compare or (protected_entries or self.methods)[-1].label


class Suite(NamedTuple):
    name: str
    grid: Grid
    miniature_grid: Grid
    """`grid`, with the keys of its `miniature` table applied."""


def read_grid(suite: StrPath) -> Suite:
    """Read `suite`, which is a name in `SUITES` or the path of a TOML file."""
    name = os.fspath(suite)
    path = Path(name).expanduser()
    if name in SUITES:
        path = _SUITE_DIRECTORY / f"{_SHARED_GRID_NAMES.get(name, name)}.toml"
    if not path.is_file():
        raise InputError(
            f"{name} is neither a suite nor a file.", hint=f"Choose from: {', '.join(SUITES)}."
        )
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        values = tomllib.loads(content.decode(encoding))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    with locate_grid_errors(str(path)):
        grid = _parse_grid(values, path.parent)
    with locate_grid_errors(f"{path}, [miniature]"):
        miniature_grid = _parse_grid(values | grid.miniature, path.parent)
    return Suite(path.stem, grid, miniature_grid)


@contextmanager
def locate_grid_errors(location: str) -> Generator[None]:
    """Prefix `location` to an `InputError`.

    Its names are grid keys here, so they lose the backticks that would display them as flags.
    """
    try:
        yield
    except InputError as error:
        message = f"In {location}: {error.message.replace('`', '')}"
        raise InputError(message, hint=error.hint and error.hint.replace("`", "")) from None


def _parse_grid(values: dict[str, Any], base_directory: Path) -> Grid:
    """Validate `values`, and resolve each entry's directory against `base_directory`."""
    grid = Grid.parse(values)
    entries = list(grid.methods)
    for index, entry in enumerate(entries):
        if entry.folder:
            directory = base_directory / entry.folder.expanduser()
            entries[index] = entry.model_copy(update={"folder": directory})
    return grid.model_copy(update={"methods": tuple(entries)})
