"""Expand a grid into experiments: each protection variant against each attacker."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.grid import CLEAN, Grid, MethodEntry, locate_grid_errors
from metacloak.config.methods import METHODS
from metacloak.config.miniature import scale_for_miniature
from metacloak.config.settings import Settings
from metacloak.config.victims import VICTIMS, VictimConfig, build_victim_config
from metacloak.metrics.specs import validate_metric_names
from metacloak.protection.config import CloakConfig, ProtectConfig
from metacloak.purifiers.specs import PurifierChain, parse_chain

MINIATURE_MAX_STEPS = 300
"""The number of steps by which `paper` reaches nearly its full effect on the miniature."""


class ProtectionVariant(NamedTuple):
    """A method entry at one radius. Without `config` and `directory`, the images stay clean."""

    label: str
    config: CloakConfig | None = None
    directory: Path | None = None

    @property
    def is_protected(self) -> bool:
        return bool(self.config or self.directory)

    @property
    def radius(self) -> int | None:
        if self.config is None or self.config.settings.colour_bound:
            return None
        return self.config.settings.radius


class ExperimentConfig(NamedTuple):
    """One row of the result table."""

    variant: ProtectionVariant
    victim_name: str
    victim: VictimConfig
    target: str
    """The attacker's model."""
    transform: bool
    chain: PurifierChain
    protected_fraction: float


def list_experiments(grid: Grid, config: BenchConfig, miniature: bool) -> list[ExperimentConfig]:
    """Return the distinct experiments of a grid, or raise an `InputError` that names its key.

    Args:
        grid: The grid.
        config: Its `model`, `steps` and `settings` apply to every experiment.
        miniature: Whether the model is a miniature.
    """
    with locate_grid_errors("the grid's metrics"):
        validate_metric_names(grid.metrics)
    with locate_grid_errors("the grid's purifiers"):
        chains = [parse_chain(text) for text in grid.purifiers]
    targets = grid.targets or [config.model]
    axes = grid.victims, targets, grid.transform, chains, grid.shares, grid.radii or [None]
    experiments: dict[ExperimentConfig, None] = {}
    for values in product(*axes):
        varied_axis_count = sum(value != axis[0] for value, axis in zip(values, axes, strict=True))
        if varied_axis_count > 1 and not grid.cross:
            continue
        victim_name, target, transform, chain, fraction, radius = values
        victim = _build_victim(victim_name, transform, grid, miniature).apply_overrides(
            config.settings
        )
        for index, entry in enumerate(grid.methods):
            with locate_grid_errors(f"the grid's methods[{index}]"):
                variant = _build_variant(entry, radius, grid, config, miniature)
            protected_fraction = fraction if variant.is_protected else 0.0
            experiment = ExperimentConfig(
                variant, victim_name, victim, target, transform, chain, protected_fraction
            )
            experiments[experiment] = None
    return list(experiments)


def _build_victim(name: str, transform: bool, grid: Grid, miniature: bool) -> VictimConfig:
    with locate_grid_errors("the grid's victims"):
        victim = build_victim_config(name, None, transform, {})
    if miniature and grid.shorten:
        victim = scale_for_miniature(victim)
    with locate_grid_errors("the grid's attacker"):
        return victim.apply_overrides(grid.attacker)


def _build_variant(
    entry: MethodEntry, radius: int | None, grid: Grid, config: BenchConfig, miniature: bool
) -> ProtectionVariant:
    if entry.folder or entry.method == CLEAN:
        return ProtectionVariant(entry.label, directory=entry.folder)
    options = entry.model_dump(exclude={"label", "folder"})
    options["model"] = entry.model or _get_default_surrogates(entry, config.model, miniature)
    options["steps"] = config.steps or entry.steps
    protect_config = ProtectConfig.from_options(options)
    base_settings = protect_config.get_base_settings()
    if miniature and grid.shorten:
        base_settings = _scale_settings_for_miniature(base_settings)
    cloak = protect_config.build_cloak_config(base_settings)
    has_own_limit = entry.radius or "radius" in entry.settings or cloak.settings.colour_bound
    if radius and not has_own_limit:
        cloak = replace(cloak, settings=cloak.settings.apply_overrides({"radius": radius}))
    return ProtectionVariant(entry.label, cloak)


def _get_default_surrogates(
    entry: MethodEntry, bench_model: str, miniature: bool
) -> tuple[str, ...]:
    """Return the models for an entry that names none. An empty result selects the preset's."""
    if METHODS[entry.method].model_names:
        return ("mini", "mini2") if miniature else ()
    if entry.preset == "instant" or (entry.preset == "laptop" and not miniature):
        return ()
    return (bench_model,)


def _scale_settings_for_miniature(settings: Settings) -> Settings:
    """Shorten full fine-tuning, keeping each surrogate's length in proportion to the victim's.

    A pool that trains as long as the victim is shortened as the victim is. ASPL's surrogate keeps
    its 150 steps and its learning rate, which are a seventh of the victim's training either way.
    """
    if not settings.trains_fully:
        return settings
    full_victim = VICTIMS["dreambooth"]
    short_victim = scale_for_miniature(full_victim)
    overrides: dict[str, object] = {
        "steps": min(settings.steps, MINIATURE_MAX_STEPS),
        "training.class_images": short_victim.training.class_images,
    }
    if settings.pool_steps == full_victim.steps:
        overrides |= {"pool_steps": short_victim.steps, "training": short_victim.training}
    return settings.apply_overrides(overrides)
