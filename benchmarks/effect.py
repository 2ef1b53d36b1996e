"""Measure what the cloak does to the miniature's attackers, on subjects that were not tuned on.

Prints Markdown tables. An interrupted run resumes from DIRECTORY. Use a new one after a change to
the code.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from markdown_table import format_table
from study import (
    DREAMBOOTH,
    LORA,
    STANDARD,
    TEST_SUBJECTS,
    ExperimentConfig,
    SubjectExperiment,
    TrialConfig,
    add_paper_transforms,
    map_subjects,
)

from metacloak import PRESETS, PURIFIERS, VICTIMS
from metacloak.auditing.records import PurifierVerdict
from metacloak.auditing.verdict import (
    BASELINE_QUANTILE,
    combine_verdicts,
    compute_confidence_interval,
    compute_verdict,
)
from metacloak.config.miniature import scale_for_miniature
from metacloak.config.presets import PREVIOUS_PRESET_SETTINGS

Row = tuple[str, dict[str, float | str]]
SEEDS, OTHER_SEEDS = range(3), range(3, 6)
BASELINE = TrialConfig(LORA, cloak=None)


def measure_learning(experiment: SubjectExperiment) -> Iterator[Row]:
    """What each victim learns from clean images."""
    yield "untrained", _measure_trial(experiment, BASELINE._replace(seed=1000))
    for name in "lora", "dreambooth", "textual-inversion":
        yield name, _measure_trial(experiment, TrialConfig(scale_for_miniature(VICTIMS[name])))


def measure_identity(experiment: SubjectExperiment) -> Iterator[Row]:
    """The audit's verdict on `standard` after social, and the fractions that are recognized."""
    for name, victim in ("lora", LORA), ("dreambooth", DREAMBOOTH):
        verdict = _compute_verdict(experiment, TrialConfig(victim, STANDARD, "social"), SEEDS)
        cells = {
            "Clean": verdict.recognised_clean.mean,
            "Protected": verdict.recognised_protected.mean,
        }
        yield (
            name,
            cells | {"Fall in `mini-face`": verdict.quality_drop.mean, "Verdict": verdict.verdict},
        )


def measure_verdicts(experiment: SubjectExperiment) -> Iterator[Row]:
    """The audit's verdict against LoRA on `standard` and on two controls."""
    rows = {
        "clean, other seeds": ("clean", OTHER_SEEDS),
        "noise": ("noise", SEEDS),
        "standard": (STANDARD, SEEDS),
    }
    for name, (cloak, seeds) in rows.items():
        verdicts = {
            purifier: _compute_verdict(experiment, TrialConfig(LORA, cloak, purifier), seeds)
            for purifier in ("none", "social")
        }
        cells = {purifier: verdict.verdict for purifier, verdict in verdicts.items()}
        yield name, cells | {"Verdict": combine_verdicts(verdicts)[0]}


def measure_purifiers(experiment: SubjectExperiment) -> Iterator[Row]:
    """The fall in each score for LoRA, when clean and protected images are purified alike."""
    for name in "none", *PURIFIERS:
        clean = _measure_trial(experiment, TrialConfig(LORA, "clean", name))
        protected = _measure_trial(experiment, TrialConfig(LORA, STANDARD, name))
        cells = {key: clean[key] - protected[key] for key in clean}
        yield name, cells | {"Recognized, clean": clean["Recognized"]}


def measure_presets(experiment: SubjectExperiment) -> Iterator[Row]:
    """LoRA with the paper's blur and flips, on clean images and on three cloaks."""
    cloaks = {
        "clean": "clean",
        "`standard`": STANDARD,
        "denoising alone, full budget": PREVIOUS_PRESET_SETTINGS["standard"],
        "`paper`, 300 steps": PRESETS["paper"].settings.scale_to_steps(300),
    }
    for name, cloak in cloaks.items():
        cells = _measure_trial(experiment, TrialConfig(add_paper_transforms(LORA), cloak))
        yield name, cells | {"SSIM": experiment.measure_distortion(cloak).ssim}


TABLES = {
    "presets": measure_presets,
    "learning": measure_learning,
    "identity": measure_identity,
    "verdicts": measure_verdicts,
    "purifiers": measure_purifiers,
}


def _compute_verdict(
    experiment: SubjectExperiment, trial: TrialConfig, seeds: range
) -> PurifierVerdict:
    baseline = experiment.score_seeds(BASELINE, SEEDS)
    clean = experiment.score_seeds(trial._replace(cloak="clean"), SEEDS)
    protected = experiment.score_seeds(trial, seeds)
    identity_scores = (scores["mini-identity"] for scores in (baseline, clean, protected))
    return compute_verdict(*identity_scores, clean["mini-face"] - protected["mini-face"])


def _measure_trial(experiment: SubjectExperiment, trial: TrialConfig) -> dict[str, float]:
    scores = experiment.score_trial(trial)
    threshold = np.quantile(
        experiment.score_seeds(BASELINE, SEEDS)["mini-identity"], BASELINE_QUANTILE
    )
    means = {f"`{metric}`": np.mean(values) for metric, values in scores.items()}
    return {"Recognized": np.mean(scores["mini-identity"] > threshold), **means}


def _measure_subject(table_name: str, config: ExperimentConfig, subject_id: int) -> list[Row]:
    return list(TABLES[table_name](SubjectExperiment(subject_id, config)))


def _format_cell(values: list[float] | list[str]) -> str:
    if isinstance(values[0], str):
        return ", ".join(f"{count} {word}" for word, count in Counter(values).most_common())
    interval = compute_confidence_interval(values)
    return f"{interval.mean:.2f} ± {interval.high - interval.mean:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--subjects", type=int, nargs="+", default=TEST_SUBJECTS)
    parser.add_argument("--tables", choices=TABLES, nargs="+", default=TABLES)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for table_name in args.tables:
        columns_by_row = defaultdict(lambda: defaultdict(list))
        measure = partial(
            _measure_subject, table_name, ExperimentConfig(args.directory, args.device)
        )
        for subject_rows in map_subjects(measure, args.subjects, args.workers):
            for name, cells in subject_rows:
                for column, value in cells.items():
                    columns_by_row[name][column].append(value)
        header = ["", *next(iter(columns_by_row.values()))]
        rows = (
            [name, *map(_format_cell, columns.values())] for name, columns in columns_by_row.items()
        )
        print(f"{TABLES[table_name].__doc__}\n\n{format_table(header, rows)}\n", flush=True)


if __name__ == "__main__":
    main()
