"""Plot protection against visibility on the miniature, and print each cloak's denoising error.

An interrupted run resumes from DIRECTORY. Use a new one after a change to the code.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from markdown_table import format_table
from matplotlib.figure import Figure
from PIL import Image
from study import (
    LORA,
    STANDARD,
    TUNING_SUBJECTS,
    ExperimentConfig,
    SubjectExperiment,
    TrialConfig,
    map_subjects,
)

from metacloak.auditing.verdict import BASELINE_QUANTILE
from metacloak.config.adaptation import adapt_to_models
from metacloak.config.presets import VISIBILITY_FACTORS
from metacloak.config.settings import Settings
from metacloak.diffusion.loading import load_model
from metacloak.diffusion.trainer import make_subject_prompt
from metacloak.imaging.transforms import image_to_tensor

COLUMNS = "PSNR", "SSIM", "Recognized", "mini-identity", "mini-face", "Denoising error"
NOISE_SAMPLE_COUNT = 32


def list_cloaks(step_count: int) -> dict[str, Settings | str]:
    """Return the points of the plot by label."""
    standard = STANDARD.scale_to_steps(step_count)
    level = adapt_to_models(standard, ["mini"]).budget.level
    only_denoising = standard.apply_overrides(
        {"objectives.identity.weight": 0, "objectives.shift.weight": 0, "budget.level": level}
    )
    return {
        "clean": "clean",
        **{name: standard.scale_amplitude(factor) for name, factor in VISIBILITY_FACTORS.items()},
        "radius 24": standard.scale_amplitude(24 / standard.radius),
        "denoising alone": only_denoising,
    }


def measure_denoising_error(images: list[Image.Image], model_name: str) -> float:
    """Return the pretrained model's mean denoising error on `images`, with fixed noise."""
    model = load_model(model_name, torch.device("cpu"), dtype=torch.float32)
    moments = model.encode(torch.stack([image_to_tensor(image) for image in images]))
    moments = moments.repeat_interleave(NOISE_SAMPLE_COUNT, 0)
    noise = model.sample_noise(len(moments), torch.Generator().manual_seed(0))
    text = model.embed_prompts([make_subject_prompt("person")])
    return float(model.compute_denoising_error(moments, text, noise).mean())


def measure_subject(
    config: ExperimentConfig, step_count: int, subject_id: int
) -> list[list[float]]:
    """Return a row of `COLUMNS` for each cloak, against LoRA after `social`."""
    experiment, rows = SubjectExperiment(subject_id, config), []
    baseline = experiment.score_seeds(TrialConfig(LORA, None), range(3))["mini-identity"]
    for cloak in list_cloaks(step_count).values():
        scores = experiment.score_trial(TrialConfig(LORA, cloak, "social"))
        recognized = np.mean(scores["mini-identity"] > np.quantile(baseline, BASELINE_QUANTILE))
        distortion = experiment.measure_distortion(cloak)
        error = measure_denoising_error(experiment.load_images(cloak), config.surrogate)
        means = (np.mean(scores[name]) for name in ("mini-identity", "mini-face"))
        rows.append([distortion.psnr or np.nan, distortion.ssim, recognized, *means, error])
    return rows


def plot_frontier(labels: list[str], values: np.ndarray, path: Path) -> None:
    """Plot `values`, which have the shape subjects x cloaks x `COLUMNS`, with standard errors."""
    means, errors = values.mean(0), values.std(0, ddof=1) / np.sqrt(len(values))
    figure = Figure((9, 3.8), layout="constrained")
    for panel, name in zip(figure.subplots(1, 2), ("Recognized", "mini-face"), strict=True):
        column = COLUMNS.index(name)
        panel.axhline(means[0, column], color="gray", linestyle="--", label="clean")
        panel.plot(means[1:-1, 0], means[1:-1, column], color="lightgray")
        for label, mean, error in list(zip(labels, means, errors, strict=True))[1:]:
            panel.errorbar(mean[0], mean[column], error[column], fmt="o", label=label)
        panel.set(xlabel="PSNR in dB (higher is fainter)", ylabel=f"{name} (lower protects more)")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
    figure.suptitle("LoRA on the miniature, after social")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("plot", type=Path, metavar="PLOT.png")
    parser.add_argument("--subjects", type=int, nargs="+", default=TUNING_SUBJECTS)
    parser.add_argument("--steps", type=int, default=STANDARD.steps)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    measure = partial(measure_subject, ExperimentConfig(args.directory, args.device), args.steps)
    values = np.array(map_subjects(measure, args.subjects, args.workers))
    labels = list(list_cloaks(args.steps))
    plot_frontier(labels, values, args.plot)
    rows = ([label, *means.round(3)] for label, means in zip(labels, values.mean(0), strict=True))
    print(format_table(["Cloak", *COLUMNS], rows))


if __name__ == "__main__":
    main()
