"""A cell is one experiment on one subject with one seed. Plan its stages, and make its record."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from metacloak.benchmarking.experiments import ExperimentConfig, ProtectionVariant
from metacloak.benchmarking.external_images import read_protected_images
from metacloak.benchmarking.lpips_stage import plan_lpips
from metacloak.benchmarking.metric_selection import MetricSelection
from metacloak.benchmarking.records import Record
from metacloak.cache import compute_digest
from metacloak.config.adaptation import adapt_to_class
from metacloak.evaluation.planner import StagePlanner, count_protected
from metacloak.evaluation.scheduler import StageFailure
from metacloak.evaluation.stage_cache import Stage, StageCache
from metacloak.evaluation.subject import Subject
from metacloak.purifiers.specs import format_chain


class Cell(NamedTuple):
    experiment: ExperimentConfig
    subject: Subject
    seed: int
    protection: Stage | None
    """None if the victim trains on no protected image."""
    purification: Stage
    fine_tuning: Stage
    scoring: Stage
    lpips: Stage | None

    @property
    def final_stages(self) -> list[Stage]:
        """The stages on which no other stage of the cell depends."""
        return [self.scoring, self.lpips] if self.lpips else [self.scoring]


def plan_cells(
    subject: Subject,
    experiments: Sequence[ExperimentConfig],
    victim_seeds: Sequence[int],
    bench_seed: int,
    metrics: MetricSelection,
    planner: StagePlanner,
) -> Iterator[Cell]:
    """Yield the cells of one subject. No seed depends on the method, so the cells are paired.

    Args:
        subject: The subject.
        experiments: Each gets a cell for each of `victim_seeds`.
        victim_seeds: The grid's seeds.
        bench_seed: The seed from which, with the subject's name, every stage's seed is derived.
        metrics: The available metrics.
        planner: Builds the stages.
    """
    metric_sources = metrics.sources_by_class[subject.class_name]
    subject_seed = _derive_seed(bench_seed, subject.name)

    @cache
    def plan_protection(variant: ProtectionVariant) -> Stage | None:
        if variant.directory:
            return planner.plan_import(subject, read_protected_images(variant.directory, subject))
        if not variant.config:
            return None
        settings = adapt_to_class(variant.config.settings, subject.class_name)
        config = replace(
            variant.config, settings=settings, class_name=subject.class_name, seed=subject_seed
        )
        return planner.plan_protection(subject, config)

    for experiment, seed in product(experiments, victim_seeds):
        model_name, victim = experiment.target, experiment.victim
        protected_count = count_protected(
            experiment.protected_fraction, len(subject.training_images)
        )
        protection = plan_protection(experiment.variant) if protected_count else None
        purification = planner.plan_purification(
            subject, experiment.chain, model_name, victim, subject_seed, protection, protected_count
        )
        victim_seed = _derive_seed(bench_seed, subject.name, seed)
        fine_tuning = planner.plan_fine_tuning(
            subject, model_name, victim, victim_seed, purification
        )
        scoring = planner.plan_scoring(subject, fine_tuning, metric_sources)
        lpips = None
        if protection and metrics.lpips_source:
            lpips = plan_lpips(subject, protection, metrics.lpips_source)
        yield Cell(experiment, subject, seed, protection, purification, fine_tuning, scoring, lpips)


def make_record(
    cell: Cell,
    planner: StagePlanner,
    cache: StageCache,
    metrics: MetricSelection,
    failures: Mapping[Stage, StageFailure],
    miniature: bool,
) -> Record:
    """Return the record of a cell whose stages have run.

    Args:
        cell: The cell.
        planner: The planner of its stages.
        cache: Holds the outputs of the stages that succeeded.
        metrics: The available metrics.
        failures: The cause for each stage that has no output.
        miniature: Whether the model is a miniature.
    """
    experiment, subject, config = cell.experiment, cell.subject, cell.experiment.variant.config
    protection = _read_metadata(cell.protection, cache)
    fine_tuning = _read_metadata(cell.fine_tuning, cache)
    scoring = _read_metadata(cell.scoring, cache)
    stages = {"cloak": cell.protection, "album": cell.purification, "pictures": cell.fine_tuning}
    failure = next((failures[stage] for stage in cell.final_stages if stage in failures), None)
    surrogate_names = config.model_names if config else ()
    return Record(
        subject=subject.name,
        class_name=subject.class_name,
        photos=[Path(image.name).name for image in subject.training_images],
        references=[Path(image.name).name for image in subject.references],
        label=experiment.variant.label,
        method=config.method if config else None,
        radius=experiment.variant.radius,
        settings=config.settings.model_dump(mode="json") if config else None,
        surrogates={name: planner.identify_model(name).revision for name in surrogate_names},
        victim=experiment.victim_name,
        recipe=experiment.victim.model_dump(),
        target=experiment.target,
        target_revision=planner.identify_model(experiment.target).revision,
        miniature=miniature,
        transform=experiment.transform,
        purifier=format_chain(experiment.chain),
        share=experiment.protected_fraction,
        seed=cell.seed,
        prompts=subject.prompts,
        metrics=metrics.sources_by_class[subject.class_name],
        versions={name: version(name) for name in ("metacloak", "torch", "diffusers")},
        error=failure.message if failure else None,
        traceback=failure.traceback if failure else None,
        scores=scoring.get("scores", {}),
        psnr=protection.get("psnr"),
        ssim=protection.get("ssim"),
        lpips=_read_metadata(cell.lpips, cache).get("lpips"),
        seconds=protection.get("seconds"),
        work=cell.protection.cost / 1000 if cell.protection and config else None,
        device=fine_tuning.get("device"),
        stages={name: cache.get_relative_path(s) for name, s in stages.items() if s and s in cache},
    )


def _read_metadata(stage: Stage | None, cache: StageCache) -> dict[str, Any]:
    if stage is None:
        return {}
    return cache.read_metadata(stage) or {}


def _derive_seed(*parts: object) -> int:
    return int(compute_digest(*parts)[:15], 16)
