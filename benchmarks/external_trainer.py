"""Attack `standard` on the miniature with diffusers' own trainer and pipeline.

SCRIPT is `examples/dreambooth/train_dreambooth_lora.py` from the diffusers repository, and needs
torchvision. It trains on the images after `social`. An interrupted run resumes from DIRECTORY.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline
from markdown_table import format_table
from PIL import Image
from scenes import load_portraits
from study import LORA, STANDARD, TEST_SUBJECTS, ExperimentConfig, SubjectExperiment, TrialConfig

import metacloak
from metacloak import mini
from metacloak.auditing.verdict import BASELINE_QUANTILE
from metacloak.config.victims import make_sampling_prompts

METRICS = "mini-identity", "mini-face"
PROMPTS = make_sampling_prompts("person")


def train_lora(script_path: Path, images: list[Image.Image], directory: Path) -> None:
    """Write to `directory` a LoRA of `images`, with the audit's steps and learning rate."""
    if any(directory.glob("*.safetensors")):
        return
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.save(directory / "images" / f"{index}.png")
    rate_scale = json.loads((mini.MODEL / "metacloak.json").read_text())["learning_rate_scale"]
    options = {
        "pretrained_model_name_or_path": mini.MODEL,
        "instance_data_dir": directory / "images",
        "output_dir": directory,
        "instance_prompt": PROMPTS[0],
        "resolution": images[0].width,
        "train_batch_size": 1,
        "max_train_steps": LORA.steps,
        "learning_rate": LORA.training.learning_rate * rate_scale,
        "lr_warmup_steps": 0,
        "seed": 0,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, script_path, *flags], check=True)


def sample_images(lora_directory: Path) -> list[Image.Image]:
    pipeline = StableDiffusionPipeline.from_pretrained(mini.MODEL, dtype=torch.float32)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
    pipeline.load_lora_weights(lora_directory, weight_name="pytorch_lora_weights.safetensors")
    options = {"num_images_per_prompt": LORA.pictures, "num_inference_steps": LORA.sampling_steps}
    return pipeline(PROMPTS, generator=torch.Generator().manual_seed(0), **options).images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", type=Path, metavar="SCRIPT")
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--subjects", type=int, nargs="+", default=TEST_SUBJECTS)
    args = parser.parse_args()
    cloaks, results = {"clean": "clean", "standard": STANDARD}, {}
    for subject_id in args.subjects:
        experiment = SubjectExperiment(subject_id, ExperimentConfig(args.directory))
        baseline = experiment.score_seeds(TrialConfig(LORA, None), range(3))["mini-identity"]
        for name, cloak in cloaks.items():
            trial = TrialConfig(LORA, cloak, "social")
            directory = args.directory / "external" / f"{subject_id}-{name}"
            train_lora(args.script, experiment.load_purified_images(trial), directory)
            references = load_portraits(subject_id, 64)[4:]
            mean_victim = LORA.apply_overrides({"training.posterior_mean": True})
            scores_by_trainer = {
                "diffusers": metacloak.score(
                    sample_images(directory), references, metrics=METRICS
                ).scores,
                "`lora`": experiment.score_trial(trial),
                "`lora-mean`": experiment.score_trial(trial._replace(victim=mean_victim)),
            }
            for trainer, scores in scores_by_trainer.items():
                recognized = scores["mini-identity"] > np.quantile(baseline, BASELINE_QUANTILE)
                means = [recognized.mean(), *(np.mean(scores[metric]) for metric in METRICS)]
                results.setdefault((trainer, name), []).append(means)
    rows = ([*key, *np.mean(values, 0).round(2)] for key, values in sorted(results.items()))
    print(format_table(["Trainer", "Images", "Recognized", *METRICS], rows))


if __name__ == "__main__":
    main()
