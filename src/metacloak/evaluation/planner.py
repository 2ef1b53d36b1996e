"""Build stages, and compute their cache keys.

A key is a prefix and a digest of every input. Users' caches depend on both, so a key may change
only where the stage's output does.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from metacloak.cache import KEY_VERSION, compute_digest
from metacloak.config.victims import VictimConfig
from metacloak.cost.model_info import read_model_info
from metacloak.cost.workloads import (
    compute_total_cost,
    get_protection_workloads,
    get_victim_workloads,
)
from metacloak.diffusion.loading import get_model_revision
from metacloak.evaluation import stages
from metacloak.evaluation.stage_cache import Stage, StageOutput
from metacloak.evaluation.subject import Subject
from metacloak.imaging.reader import InputImage
from metacloak.metrics.evaluator import MetricEvaluator
from metacloak.progress import Operation
from metacloak.protection.config import CloakConfig
from metacloak.protection.inputs import get_model_signature, list_network_names
from metacloak.purifiers.pipeline import PurifierPipeline
from metacloak.purifiers.specs import (
    PURIFIERS,
    PurifierChain,
    uses_accelerator,
    uses_model,
    uses_upscaler,
)

_OUTPUT_VERSION = 2
"""Version 1 gave the same pixels, unless it sampled tight crops or enlarged the perturbation."""


class ModelIdentity(NamedTuple):
    """The properties of a model on which stages depend."""

    revision: str
    resolution: int
    miniature: bool


class StagePlanner:
    """Builds the stages of one run, which share a `device`, a `precision` and an `upscaler`."""

    def __init__(self, device: str, precision: str, upscaler: str) -> None:
        self.device, self._precision, self.upscaler = device, precision, upscaler
        self._models: dict[str, ModelIdentity] = {}

    def identify_model(self, name: str) -> ModelIdentity:
        """Return the revision and the size of the model `name`, which is downloaded if needed."""
        if name not in self._models:
            info = read_model_info(name)
            self._models[name] = ModelIdentity(
                get_model_revision(name), info.resolution, info.miniature
            )
        return self._models[name]

    def make_purifier_pipeline(self, model_name: str, class_name: str) -> PurifierPipeline:
        """Return the purifiers of an attacker who trains `model_name` on a `class_name`."""
        resolution = self.identify_model(model_name).resolution
        return PurifierPipeline(model_name, resolution, self.device, self.upscaler, class_name)

    def plan_protection(self, subject: Subject, config: CloakConfig) -> Stage:
        """Return the stage that cloaks the training images of `subject` with `config`."""
        config = replace(config, device=self.device, precision=self._precision)
        settings, images = config.settings, subject.training_images
        models = {name: self.identify_model(name) for name in config.model_names}
        revisions = {name: model.revision for name, model in models.items()}
        key_fields: list[object] = [
            _digest_images(images),
            settings.reference and _digest_images(subject.extra_images),
            list(revisions.values()),
            config.get_cache_key_fields(),
        ]
        resolution = max((model.resolution for model in models.values()), default=0)
        if settings.upload.zoom or any(min(image.size) > resolution for image in images):
            key_fields.append(_OUTPUT_VERSION)
        key_fields += map(get_model_signature, list_network_names(replace(config, model_names=())))
        view_counts = [settings.transform_samples] * len(images)
        workloads = get_protection_workloads(view_counts, settings, len(models), len(images))
        function = partial(
            stages.protect_images, subject=subject, config=config, revisions=revisions
        )
        stage = make_stage("protect", function, [], key_fields)
        return replace(stage, cost=compute_total_cost(workloads), uses_accelerator=True)

    def plan_import(self, subject: Subject, protected_images: Sequence[InputImage]) -> Stage:
        """Return the stage that reads `protected_images` in place of `plan_protection`'s."""
        function = partial(stages.import_protected_images, subject=subject, images=protected_images)
        contents = [image.content for image in protected_images]
        return make_stage(
            "adopt", function, [], [_digest_images(subject.training_images), *contents]
        )

    def plan_purification(
        self,
        subject: Subject,
        chain: PurifierChain,
        model_name: str,
        victim: VictimConfig,
        seed: int,
        protection: Stage | None = None,
        protected_count: int = 0,
    ) -> Stage:
        """Return the stage that prepares the training images for `victim` on `model_name`.

        Args:
            subject: Supplies the clean training images.
            chain: The purifiers to apply.
            model_name: The attacker's model, which sets the output size.
            victim: Supplies the resampling filter.
            seed: The seed of the purifiers.
            protection: The stage that supplies the first `protected_count` images.
            protected_count: The number of images that are protected.
        """
        model = self.identify_model(model_name)
        pipeline = self.make_purifier_pipeline(model_name, subject.class_name)
        function = partial(
            stages.purify_images,
            subject=subject,
            protected_count=protected_count,
            chain=chain,
            pipeline=pipeline,
            resampler=victim.resampler,
            seed=seed,
        )
        purifier_versions = (
            uses_model(chain) and model.revision,
            uses_upscaler(chain) and self.upscaler,
            PURIFIERS.get_versions(chain),
        )
        key_fields: list[object] = [_digest_images(subject.training_images), protected_count, chain]
        key_fields += [purifier_versions, model.resolution, victim.resampler, seed]
        key_fields += pipeline.get_cache_key_fields(chain)
        dependencies = [protection] if protection and protected_count else []
        stage = make_stage("purify", function, dependencies, key_fields)
        return replace(stage, uses_accelerator=uses_accelerator(chain), progress_stage="purifying")

    def plan_fine_tuning(
        self,
        subject: Subject,
        model_name: str,
        victim: VictimConfig,
        seed: int,
        purification: Stage | None,
    ) -> Stage:
        """Return the stage that trains on the output of `purification`, and samples the result.

        Args:
            subject: Supplies the class name and the prompts.
            model_name: The attacker's model.
            victim: The training and sampling settings.
            seed: The seed of both training and sampling.
            purification: None samples the untrained model, which gives the baseline.
        """
        revision = self.identify_model(model_name).revision
        function = partial(
            stages.fine_tune_victim,
            subject=subject,
            model_name=model_name,
            revision=revision,
            victim=victim,
            seed=seed,
            device=self.device,
            precision=self._precision,
        )
        trains = purification is not None
        key_fields = [revision, victim.get_cache_key_fields(trains), subject.class_name]
        key_fields += [subject.prompts, seed]
        if self._precision != "auto":
            key_fields.append(self._precision)
        stage = make_stage(
            "personalise", function, [purification] if purification else [], key_fields
        )
        return replace(
            stage,
            cost=compute_total_cost(
                get_victim_workloads(victim, len(subject.prompts), trains=trains)
            ),
            uses_accelerator=True,
            progress_stage="attacking" if trains else "strangers",
        )

    def plan_scoring(
        self,
        subject: Subject,
        fine_tuning: Stage,
        metric_sources: Mapping[str, str],
        evaluator: MetricEvaluator | None = None,
    ) -> Stage:
        """Return the stage that scores the samples of `fine_tuning` against the references.

        `metric_sources` names each metric's weights. A loaded `evaluator` saves loading them for
        each stage, but restricts the stage to this process.
        """
        function = partial(
            stages.score_images, subject=subject, metric_sources=metric_sources, evaluator=evaluator
        )
        key_fields = [_digest_images(subject.references), metric_sources]
        stage = make_stage("score", function, [fine_tuning], key_fields)
        return replace(stage, progress_stage=fine_tuning.progress_stage)

    def plan_device_measurement(self, model_name: str) -> Stage:
        """Return the stage that estimates the speed of `model_name`. It must not be cached."""
        function = partial(
            stages.measure_device,
            model_name=model_name,
            device=self.device,
            precision=self._precision,
        )
        return Stage("measure", function, uses_accelerator=True)


def make_stage(
    prefix: str,
    function: Callable[..., Operation[StageOutput]],
    dependencies: Sequence[Stage],
    key_fields: Sequence[object],
) -> Stage:
    """Return a stage whose key is `prefix` and a digest of `dependencies` and `key_fields`."""
    digest = compute_digest(KEY_VERSION, [stage.key for stage in dependencies], *key_fields)
    return Stage(f"{prefix}-{digest}", function, tuple(dependencies))


def count_protected(protected_fraction: float, image_count: int) -> int:
    """Return the nearest whole number of images, and at least 1 for a fraction above 0."""
    return max(int(protected_fraction * image_count + 0.5), int(protected_fraction > 0))


def _digest_images(images: Sequence[InputImage]) -> str:
    return compute_digest(*(part for image in images for part in image.get_digest_parts()))
