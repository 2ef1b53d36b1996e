"""Run victims on one subject through the stages and the cache that `audit` and `bench` use."""

import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scenes import SubjectId, load_portraits, make_scene

from metacloak import PRESETS, VICTIMS
from metacloak.config.miniature import scale_for_miniature
from metacloak.config.settings import Settings, TransformConfig
from metacloak.config.victims import VictimConfig, make_sampling_prompts
from metacloak.evaluation.planner import StagePlanner
from metacloak.evaluation.scheduler import run_stages
from metacloak.evaluation.stage_cache import Stage, StageCache, StageOutput
from metacloak.evaluation.subject import Subject
from metacloak.imaging.distortion import Distortion, measure_mean_distortion
from metacloak.imaging.reader import InputImage
from metacloak.metrics.evaluator import load_subject_evaluator
from metacloak.metrics.specs import Scores
from metacloak.progress import ProgressTracker, run_to_completion
from metacloak.protection.config import ProtectConfig
from metacloak.purifiers.specs import LANCZOS, parse_chain

STANDARD = PRESETS["standard"].settings
TUNING_SUBJECTS, TEST_SUBJECTS = (1, 2, 3, 4, 5, 11), range(101, 109)
LORA, DREAMBOOTH = (scale_for_miniature(VICTIMS[name]) for name in ("lora", "dreambooth"))


class ExperimentConfig(NamedTuple):
    """`directory` holds the finished stages. Use a new one after a change to the code."""

    directory: Path
    device: str = "cpu"
    surrogate: str = "mini"
    target: str = "mini"
    """The attacker's model."""


class TrialConfig(NamedTuple):
    """One training."""

    victim: VictimConfig
    cloak: Settings | str | None = "clean"
    """A cloak's settings, `clean`, `noise`, or None for the untrained model."""
    purifier: str = "none"
    scene: str = "close"
    seed: int = 0


class SubjectExperiment:
    """Trains on four images of a subject, and scores against four others."""

    def __init__(self, subject_id: SubjectId, config: ExperimentConfig) -> None:
        self._subject_id, self._config = subject_id, config
        self._seed = subject_id if isinstance(subject_id, int) else 0
        self._planner = StagePlanner(config.device, "auto", LANCZOS)
        self._cache = StageCache(config.directory / "stages")
        model = self._planner.identify_model(config.target)
        self._resolution = model.resolution
        self.metrics = ("mini-identity", "mini-face") if model.miniature else ("vgg-cosine", "sds")
        self._references = _wrap_images(load_portraits(subject_id, model.resolution)[4:])
        self._evaluator = load_subject_evaluator(self.metrics, self._references, "person")
        if self._evaluator.unavailable:
            raise SystemExit(f"Unavailable: {self._evaluator.unavailable}")

    def load_images(self, cloak: Settings | str, scene: str = "close") -> list[Image.Image]:
        """Return the four training images of `scene` with `cloak`."""
        clean = [shot.image for shot in make_scene(self._subject_id, scene, self._resolution)]
        if cloak == "clean":
            return clean
        if cloak == "noise":
            rng = np.random.default_rng(self._seed)
            return [_add_random_signs(image, rng) for image in clean]
        options = {"model": self._config.surrogate, "seed": self._seed}
        cloak_config = ProtectConfig.from_options(options).build_cloak_config(cloak)
        return self._run(
            self._planner.plan_protection(self._make_subject(clean), cloak_config)
        ).images

    def load_purified_images(self, trial: TrialConfig) -> list[Image.Image]:
        """Return the images on which the victim of `trial` trains."""
        return self._run(self._plan_purification(trial)).images

    def measure_distortion(self, cloak: Settings) -> Distortion:
        pairs = zip(self.load_images("clean"), self.load_images(cloak), strict=True)
        return measure_mean_distortion(pairs)

    def score_trial(self, trial: TrialConfig) -> Scores:
        """Return each metric's score for each sample of the victim."""
        subject, evaluator = self._make_subject([]), self._evaluator
        purification = None if trial.cloak is None else self._plan_purification(trial)
        fine_tuning = self._planner.plan_fine_tuning(
            subject, self._config.target, trial.victim, trial.seed, purification
        )
        scoring = self._planner.plan_scoring(subject, fine_tuning, evaluator.sources, evaluator)
        return self._run(scoring).metadata["scores"]

    def score_seeds(self, trial: TrialConfig, seeds: Iterable[int]) -> dict[str, np.ndarray]:
        """Return a table for each metric, with a row for each of `seeds`."""
        runs = [self.score_trial(trial._replace(seed=seed)) for seed in seeds]
        return {metric: np.array([run[metric] for run in runs]) for metric in self.metrics}

    def _plan_purification(self, trial: TrialConfig) -> Stage:
        shots = make_scene(self._subject_id, trial.scene, self._resolution)
        images = self.load_images(trial.cloak, trial.scene)
        cropped = [image.crop(shot.crop_box) for image, shot in zip(images, shots, strict=True)]
        chain = parse_chain(trial.purifier)
        return self._planner.plan_purification(
            self._make_subject(cropped), chain, self._config.target, trial.victim, 0
        )

    def _make_subject(self, images: Sequence[Image.Image]) -> Subject:
        prompts = make_sampling_prompts("person")
        return Subject("", "person", prompts, _wrap_images(images), self._references)

    def _run(self, stage: Stage) -> StageOutput:
        run_to_completion(run_stages([stage], self._cache, ProgressTracker()))
        return self._cache.load_output(stage)


def add_paper_transforms(victim: VictimConfig) -> VictimConfig:
    """Return `victim` with the paper's blur and flips in training."""
    return victim.apply_overrides({"transforms": TransformConfig()})


def map_subjects[T](
    function: Callable[[SubjectId], T], subjects: Iterable[SubjectId], worker_count: int
) -> list[T]:
    """Apply `function` to each of `subjects`, in `worker_count` processes."""
    context = multiprocessing.get_context("spawn")
    thread_count = max(1, torch.get_num_threads() // worker_count)
    with ProcessPoolExecutor(worker_count, context, torch.set_num_threads, (thread_count,)) as pool:
        return list(pool.map(function, subjects))


def _wrap_images(images: Iterable[Image.Image]) -> list[InputImage]:
    return [InputImage(image, f"{index}.png") for index, image in enumerate(images)]


def _add_random_signs(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    signs = STANDARD.radius * rng.choice([-1, 1], (image.height, image.width, 3))
    return Image.fromarray((image + signs).clip(0, 255).astype(np.uint8))
