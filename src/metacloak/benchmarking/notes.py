"""The limitations of a run, which are printed below its table."""

from collections.abc import Sequence
from itertools import product

from metacloak.benchmarking.experiments import ExperimentConfig
from metacloak.benchmarking.grid import Grid
from metacloak.evaluation.planner import count_protected
from metacloak.evaluation.subject import Subject
from metacloak.purifiers.specs import LANCZOS, uses_upscaler


def list_notes(
    experiments: Sequence[ExperimentConfig],
    subjects: Sequence[Subject],
    miniature: bool,
    grid: Grid,
    upscaler: str,
) -> list[str]:
    """Return a sentence for each way in which the run departs from its description.

    Args:
        experiments: The experiments of `grid`.
        subjects: The selected subjects.
        miniature: Whether the model is a miniature.
        grid: The grid that runs.
        upscaler: The name of the purifiers' upscaler.
    """
    notes = []
    if miniature:
        note = "These results are the miniature's, and do not predict Stable Diffusion's."
        notes.append(f"{note} Training is shortened." if grid.shorten else note)
    if upscaler == LANCZOS and any(uses_upscaler(experiment.chain) for experiment in experiments):
        notes.append("The upscaler is Lanczos interpolation, a weaker attacker than a trained one.")
    image_counts = sorted({len(subject.training_images) for subject in subjects})
    for fraction, image_count in product(grid.shares, image_counts):
        protected_count = count_protected(fraction, image_count)
        if protected_count != fraction * image_count:
            notes.append(f"A share of {fraction} is {protected_count} of {image_count} images.")
    variants = (experiment.variant for experiment in experiments)
    labels = dict.fromkeys(v.label for v in variants if v.config and v.config.settings.reference)
    subject_count = sum(not subject.extra_images for subject in subjects)
    if labels and subject_count:
        notes.append(
            f"{', '.join(labels)} train on other clean images. {subject_count} subjects have no "
            "extra images, so their originals are used."
        )
    return notes
