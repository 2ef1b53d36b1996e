"""Compare `standard` with `paper`: their effect on attackers, and their visibility."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from markdown_table import format_table
from scenes import WIDE_SCENES, SubjectId
from study import STANDARD, ExperimentConfig, SubjectExperiment, TrialConfig, add_paper_transforms

from metacloak import PRESETS
from metacloak.config.settings import Settings
from metacloak.config.victims import VictimConfig

PARTS = "strength", "upload", "zoom", "length"
UPLOAD_PURIFIERS = "jpeg", "social", "crop"
LENGTH_FACTORS = 0.25, 0.5, 1, 2
"""The lengths of `paper` in the part `length`, relative to the one that is compared."""
BOOTSTRAP_COUNT = 2000

Measurements = dict[str, float]
"""One subject's means, by keys such as `jpeg/standard/score`. Result files store these keys."""


class ComparisonConfig(NamedTuple):
    experiment: ExperimentConfig
    lora: VictimConfig
    dreambooth: VictimConfig
    paper_steps: int
    parts: Sequence[str] = PARTS
    seed_count: int = 1
    standard: Settings = STANDARD


class Claim(NamedTuple):
    name: str
    target: str
    measured: str
    is_met: bool


def measure_subject(config: ComparisonConfig, subject_id: SubjectId) -> Measurements:
    """Run the `config.parts` on one subject."""
    experiment = SubjectExperiment(subject_id, config.experiment)
    scale_paper = PRESETS["paper"].settings.scale_to_steps
    cloaks = {"paper": scale_paper(config.paper_steps), "standard": config.standard}
    plain, blurring = TrialConfig(config.lora), TrialConfig(add_paper_transforms(config.lora))
    trials = {"untouched": (plain, cloaks)}
    if "strength" in config.parts:
        trials["DreamBooth"] = TrialConfig(add_paper_transforms(config.dreambooth)), cloaks
        trials["LoRA"] = blurring, cloaks
    if "upload" in config.parts:
        trials |= {name: (plain._replace(purifier=name), cloaks) for name in UPLOAD_PURIFIERS}
    if "zoom" in config.parts:
        for scene in WIDE_SCENES:
            trials[scene] = plain._replace(scene=scene), {"standard": config.standard}
    if "length" in config.parts:
        step_counts = [round(factor * config.paper_steps) for factor in LENGTH_FACTORS]
        trials["length"] = blurring, {f"{count} steps": scale_paper(count) for count in step_counts}
    measurements: Measurements = {}
    for trial_name, (trial, trial_cloaks) in trials.items():
        for name, cloak in {"clean": "clean", **trial_cloaks}.items():
            means = compute_mean_scores(experiment, trial._replace(cloak=cloak), config.seed_count)
            measurements |= {f"{trial_name}/{name}/{key}": value for key, value in means.items()}
    for name, cloak in cloaks.items():
        distortion = experiment.measure_distortion(cloak)
        measurements |= {f"look/{name}/psnr": distortion.psnr, f"look/{name}/ssim": distortion.ssim}
    return measurements


def compute_mean_scores(
    experiment: SubjectExperiment, trial: TrialConfig, seed_count: int
) -> Measurements:
    """Return the mean `identity` and `face` scores of `trial`, and their product `score`."""
    identity, face = experiment.score_seeds(trial, range(seed_count)).values()
    return {"score": (identity * face).mean(), "identity": identity.mean(), "face": face.mean()}


class BootstrapMeans:
    """Means over subjects. Each is an array of the mean and then its bootstrap replicates."""

    def __init__(self, subjects: Sequence[Measurements]) -> None:
        self._subject_count = count = len(subjects)
        indices = np.random.default_rng(0).integers(count, size=(BOOTSTRAP_COUNT, count))
        indices[0] = range(count)
        self.means = {
            key: np.array([subject[key] for subject in subjects])[indices].mean(1)
            for key in subjects[0]
        }

    def has_trial(self, trial: str) -> bool:
        return f"{trial}/clean/score" in self.means

    def compute_effect(self, trial: str, cloak: str, key: str = "score") -> np.ndarray:
        """Return the fraction of the attacker's score on clean images that `cloak` removes."""
        return 1 - self.means[f"{trial}/{cloak}/{key}"] / self.means[f"{trial}/clean/{key}"]

    def compute_loss(self, trial: str, cloak: str) -> np.ndarray:
        """Return the fraction of the effect on untouched files that is lost in `trial`."""
        return 1 - self.compute_effect(trial, cloak) / self.compute_effect("untouched", cloak)

    def format_percent(self, values: np.ndarray) -> str:
        """Return the mean in `values` with its 90% interval."""
        low, high = 100 * np.quantile(values, [0.05, 0.95])
        interval = f" ({low:.0f} to {high:.0f})" if self._subject_count > 1 else ""
        return f"{values[0]:.0%}{interval}"


def iter_claims(subjects: Sequence[Measurements]) -> Iterator[Claim]:
    """Yield each claim for which `subjects` have measurements."""
    means = BootstrapMeans(subjects)

    def compare_presets(measure: Callable[[str], np.ndarray]) -> tuple[str, float, float]:
        standard, paper = measure("standard"), measure("paper")
        gap = means.format_percent(standard - paper)
        return f"{standard[0]:.0%} against {paper[0]:.0%}; gap {gap}", standard[0], paper[0]

    for trial in filter(means.has_trial, ["DreamBooth", "LoRA"]):
        text, standard, paper = compare_presets(partial(means.compute_effect, trial))
        yield Claim(f"Strength, {trial}", "≥ `paper`", text, standard >= paper)
    for trial in filter(means.has_trial, UPLOAD_PURIFIERS):
        text, standard, paper = compare_presets(partial(means.compute_effect, trial))
        yield Claim(f"Effect after `{trial}`", "≥ `paper`", text, standard >= paper)
        text, standard, paper = compare_presets(partial(means.compute_loss, trial))
        yield Claim(f"Loss to `{trial}`", "≤ half of `paper`'s", text, standard <= paper / 2)
    for scene in filter(means.has_trial, WIDE_SCENES):
        kept = 1 - means.compute_loss(scene, "standard")
        yield Claim(
            f"Zoom, {scene}", "≥ 50% of the effect", means.format_percent(kept), kept[0] >= 0.5
        )
    standard, paper = (1 - means.means[f"look/{name}/ssim"][0] for name in ("standard", "paper"))
    yield Claim(
        "1 - SSIM",
        "≤ half of `paper`'s",
        f"{standard:.3f} against {paper:.3f}",
        standard <= paper / 2,
    )
    standard, paper = (means.means[f"look/{name}/psnr"][0] for name in ("standard", "paper"))
    yield Claim(
        "PSNR", "≥ `paper` + 3 dB", f"{standard:.1f} dB against {paper:.1f}", standard >= paper + 3
    )


def format_comparison(subjects: Sequence[Measurements]) -> str:
    """Return a table of every effect and its two factors, and a table of the claims."""
    means, effect_rows = BootstrapMeans(subjects), []
    for trial, cloak, key in (name.split("/") for name in means.means):
        if key == "score" and cloak != "clean":
            clean_score = f"{means.means[f'{trial}/clean/score'][0]:.2f}"
            effects = [means.compute_effect(trial, cloak, k) for k in ("score", "identity", "face")]
            effect_rows.append([trial, cloak, clean_score, *map(means.format_percent, effects)])
    claim_rows = [
        (*claim[:3], "yes" if claim.is_met else "**no**") for claim in iter_claims(subjects)
    ]
    effect_header = "Attack", "Cloak", "Clean score", "Effect", "On identity", "On face"
    claim_table = format_table(["", "Target", "Measured", "Met"], claim_rows)
    return f"{format_table(effect_header, effect_rows)}\n\n{claim_table}"
