"""The stages of an audit: a baseline, and each purifier on the clean and the protected images."""

from typing import NamedTuple

from metacloak.auditing.config import AuditConfig
from metacloak.auditing.pairing import PairedImages
from metacloak.config.victims import VictimConfig, make_sampling_prompts
from metacloak.diffusion.devices import choose_device
from metacloak.evaluation.planner import StagePlanner, count_protected
from metacloak.evaluation.stage_cache import Stage, StageCache
from metacloak.evaluation.subject import Subject
from metacloak.metrics.evaluator import MetricEvaluator
from metacloak.purifiers.specs import DEFAULT_UPSCALER, PurifierChain


class VictimRun(NamedTuple):
    """The stages for one seed."""

    seed: int
    fine_tuning: Stage
    scoring: Stage


class GroupPlan(NamedTuple):
    """The stages for one set of training images."""

    subject: Subject
    purification: Stage
    runs: list[VictimRun]


class TrialPlan(NamedTuple):
    """The stages for one purifier chain."""

    chain: PurifierChain
    clean: GroupPlan
    protected: GroupPlan


class AuditPlan(NamedTuple):
    """All stages of an audit. `trials` is keyed by the name of the purifier chain."""

    victim: VictimConfig
    prompts: list[str]
    protected_count: int
    baseline_runs: list[VictimRun]
    trials: dict[str, TrialPlan]

    def list_targets(self) -> list[Stage]:
        """Return the purifications, which are the likeliest to fail, and then the scorings."""
        groups = self._list_groups()
        runs = [*self.baseline_runs, *(run for group in groups for run in group.runs)]
        return [*(group.purification for group in groups), *(run.scoring for run in runs)]

    def count_uncached_runs(self, cache: StageCache) -> tuple[int, int]:
        """Return the numbers of distinct trainings and baseline runs that `cache` lacks."""
        trainings = {run.fine_tuning for group in self._list_groups() for run in group.runs}
        training_count = sum(stage not in cache for stage in trainings)
        return training_count, sum(run.fine_tuning not in cache for run in self.baseline_runs)

    def _list_groups(self) -> list[GroupPlan]:
        return [group for trial in self.trials.values() for group in (trial.clean, trial.protected)]


def create_stage_planner(config: AuditConfig) -> StagePlanner:
    """Return the planner for the device, the precision and the upscaler of `config`."""
    device = str(choose_device(config.device))
    return StagePlanner(device, config.precision, config.upscaler or DEFAULT_UPSCALER)


def plan_audit(
    images: PairedImages,
    config: AuditConfig,
    victim: VictimConfig,
    planner: StagePlanner,
    evaluator: MetricEvaluator | None,
) -> AuditPlan:
    """Return the stages of an audit.

    Args:
        images: The training images and the references.
        config: The model, the purifiers and the seeds.
        victim: The training and sampling settings.
        planner: Builds each stage.
        evaluator: Scores the samples. None for a plan that is only counted.
    """
    metric_sources = evaluator.sources if evaluator else {}
    prompts, seeds = make_sampling_prompts(config.class_name), config.training_seeds
    protected_count = count_protected(config.share, len(images.clean))
    clean = Subject("", config.class_name, prompts, images.clean, images.references)
    posted_images = images.protected[:protected_count] + images.clean[protected_count:]
    protected = clean._replace(training_images=posted_images)

    def plan_runs(purification: Stage | None) -> list[VictimRun]:
        runs = []
        for seed in seeds:
            fine_tuning = planner.plan_fine_tuning(clean, config.model, victim, seed, purification)
            scoring = planner.plan_scoring(clean, fine_tuning, metric_sources, evaluator)
            runs.append(VictimRun(seed, fine_tuning, scoring))
        return runs

    def plan_group(subject: Subject, chain: PurifierChain) -> GroupPlan:
        purification = planner.plan_purification(subject, chain, config.model, victim, seeds[0])
        return GroupPlan(subject, purification, plan_runs(purification))

    trials = {
        name: TrialPlan(chain, plan_group(clean, chain), plan_group(protected, chain))
        for name, chain in config.chains.items()
    }
    return AuditPlan(victim, prompts, protected_count, plan_runs(None), trials)
